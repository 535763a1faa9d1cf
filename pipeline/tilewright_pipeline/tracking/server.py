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
    """Call after `connection.connect`, which switches MLflow's telemetry off.

    These are the settings that `mlflow server` hands to its workers. They must be there when `mlflow.server`
    is first imported: only then does it refuse other sites' pages and host names.
    """
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
    os.environ["_MLFLOW_SERVER_REGISTRY_STORE"] = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "mlflow-artifacts:/"
    from mlflow.server.fastapi_app import app

    return app


def serve(app: Any, listener: socket.socket) -> None:
    import uvicorn

    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)).run([listener])
