"""MLflow's own web application, served by this process on loopback."""

from __future__ import annotations

import json
import logging
import os
import socket
import warnings
from typing import TYPE_CHECKING

from tilewright.errors import TilewrightError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from werkzeug.serving import BaseWSGIServer

HOST, USUAL_PORT = "127.0.0.1", 5000
LANDING = "/tilewright"
_NAME = "attributes.`Run Name`"
_LAYOUT = {
    "selectedColumns": [f"metrics.`{name}`" for name in ("latency_us", "gflops", "speedup", "trials")],
    "columnOrder": [_NAME],
    "columnWidths": {_NAME: 340},
}

# MLflow keeps its layout in the browser. Left alone, it shows no metric, and hides each job's workloads.
_LANDING = """<!doctype html><title>Tilewright</title><script>
const [key, usual, expanded, page] = %s;
try {
  const layout = {...usual, ...JSON.parse(localStorage.getItem(key))};
  localStorage.setItem(key, JSON.stringify({...layout, runsExpanded: {...expanded, ...layout.runsExpanded}}));
  localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
} finally {
  location.replace(page);
}
</script>"""


def listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise TilewrightError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from error


def runs_page(experiment_id: str) -> str:
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


def make_server(client: MlflowClient, experiment_id: str, listener: socket.socket) -> BaseWSGIServer:
    # What `mlflow server` hands to its workers. It must be there when `mlflow.server` is first imported:
    # only then does that refuse other sites' pages and host names.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = client.tracking_uri
    os.environ["_MLFLOW_SERVER_REGISTRY_STORE"] = os.environ.get("MLFLOW_REGISTRY_URI") or client.tracking_uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "mlflow-artifacts:/"
    warnings.filterwarnings("ignore", module="mlflow")
    from mlflow.server import app
    from werkzeug import serving

    def landing() -> str:
        latest = client.search_runs([experiment_id], max_results=100)
        expanded = {run.info.run_id: True for run in latest if "mlflow.parentRunId" not in run.data.tags}
        key = f"MLflowLocalStorage-1.1-ExperimentPage-{json.dumps([experiment_id])}-ReactComponentState"
        return _LANDING % json.dumps([key, _LAYOUT, expanded, runs_page(experiment_id)])

    app.add_url_rule(LANDING, view_func=landing)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return serving.make_server(HOST, listener.getsockname()[1], app, threaded=True, fd=listener.fileno())
