"""MLflow's own web application, served by this process on loopback."""

from __future__ import annotations

import os
import socket
from typing import Any

from tilewright.errors import TilewrightError

USUAL_PORT = 5000


def listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise TilewrightError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from error


def runs_page(experiment_id: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


def application(uri: str) -> Any:
    """Call after `connection.connect`, which switches MLflow's telemetry off."""
    from mlflow import server

    os.environ[server.BACKEND_STORE_URI_ENV_VAR] = uri
    os.environ[server.REGISTRY_STORE_URI_ENV_VAR] = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    os.environ[server.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
    from mlflow.server.fastapi_app import app

    return app


def serve(app: Any, listener: socket.socket) -> None:
    import uvicorn

    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)).run([listener])
