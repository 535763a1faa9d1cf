"""Where a store's MLflow is, and a client for it that sends no telemetry and gives up quickly."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from tilewright.errors import TilewrightError
from tilewright_pipeline.store.files import Files

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "tilewright"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


def home(files: Files) -> Files:
    """The local folder for the embedded database: the store itself, unless that is on S3."""
    if files.folder:
        return files
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return Files(data / "tilewright" / hashlib.sha256(files.uri.encode()).hexdigest()[:12])


def tracking_uri(files: Files) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _embedded(files)


def _embedded(files: Files) -> str:
    return f"sqlite:///{quote(home(files).root)}/mlflow.db"


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http:", "https:", "databricks"))


def public(text: str) -> str:
    """`text` without the passwords of its URIs."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1@", text)


def connect(files: Files) -> tuple[MlflowClient, str]:
    """A client, and the id of the experiment. Changes the environment, so it is for a process of our own."""
    os.environ.update(_IMPATIENT | dict(os.environ) | QUIET | {"MLFLOW_LOGGING_LEVEL": "CRITICAL"})
    from mlflow import MlflowClient, MlflowException

    logging.getLogger("alembic").setLevel(logging.ERROR)
    uri, name = tracking_uri(files), os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
    with home(files).lock("mlflow", wait=True):  # MLflow takes no lock while it makes a database
        client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
        experiment = client.get_experiment_by_name(name)
        artifacts = None if is_server(uri) else Path(home(files).root, "mlartifacts").as_uri()
        if experiment is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return client, client.create_experiment(name, artifacts, kind)
            except MlflowException:  # made by another job meanwhile?
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        if artifacts and experiment.artifact_location != artifacts and uri == _embedded(files):
            _relocate(Path(home(files).root, "mlflow.db"), experiment.artifact_location, artifacts)
    return client, experiment.experiment_id


def _relocate(database: Path, old: str, new: str) -> None:
    """MLflow keeps absolute paths, and has no call to change them: follow a moved or copied store."""
    paths = ["experiments.artifact_location", "runs.artifact_uri"]
    paths += ["model_versions.source", "model_versions.storage_location"]
    with contextlib.closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        for table, column in (path.split(".") for path in paths):
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))


@contextlib.contextmanager
def connected(files: Files) -> Iterator[tuple[MlflowClient, str]]:
    """As `connect`, for a command: any failure of MLflow's becomes one line."""
    try:
        yield connect(files)
    except (TilewrightError, BrokenPipeError):
        raise
    except Exception as error:
        raise TilewrightError(f"MLflow failed at {explain(tracking_uri(files), error)}") from error


def explain(uri: str, error: BaseException) -> str:
    """One line on why MLflow failed: its own messages bury the cause in a chain of exceptions."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return public(f"{uri}: {str(error).strip().partition(chr(10))[0][:200] or type(error).__name__}")
