"""MLflow's registry: a model for each workload, target and hardware, its fastest version named `best`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import tilewright
from tilewright_pipeline.store.files import Files
from tilewright_pipeline.store.schema import group_of
from tilewright_pipeline.store.standings import CLEAR_LEAD
from tilewright_pipeline.tracking.connection import home
from tilewright_pipeline.units import slug

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

    from tilewright_pipeline.store.winner import Winner

ALIAS = "best"


def register(client: MlflowClient, files: Files, run_id: str, winner: Winner, retimed: bool) -> str:
    """Add `winner` as a version if it is the fastest yet. Returns the model's name.

    Jobs that share a folder take turns. Others cannot, as MLflow has no compare-and-swap: so after setting
    the alias each looks again, until it has seen the alias on the fastest version.
    """
    row = winner.row
    with home(files).lock("registry", wait=True):
        name = _model(client, winner)
        tags = {key: str(row[key]) for key in ("latency_s", "trial_id", "job_id")} | {"retimed": str(retimed)}
        fastest = _fastest(client, name)
        if fastest is None or _score(tags) < _score(fastest.tags):
            path = f"model/{slug(row['trial_id'])}"
            _upload(client, run_id, path, winner)
            client.create_model_version(
                name, f"{client.get_run(run_id).info.artifact_uri}/{path}", run_id, tags
            )
        while True:
            aliased, fastest = client.get_registered_model(name).aliases.get(ALIAS), _fastest(client, name)
            if fastest is None or str(aliased) == str(fastest.version):
                return name
            client.set_registered_model_alias(name, ALIAS, fastest.version)


def _score(tags: dict[str, str]) -> float:
    return float(tags.get("latency_s", math.inf)) / (1.0 if tags.get("retimed") == "True" else CLEAR_LEAD)


def _fastest(client: MlflowClient, name: str) -> ModelVersion | None:
    versions = client.search_model_versions(f"name = '{name}'")
    return min(versions, key=lambda version: (_score(version.tags), int(version.version)), default=None)


def _model(client: MlflowClient, winner: Winner) -> str:
    """`WORKLOAD-KIND-DIGEST`. The digest identifies the model; the rest is as its first job named it."""
    from mlflow import MlflowException

    row = winner.row
    digest = hashlib.sha256(" ".join(group_of(row)).encode()).hexdigest()[:10]
    named = f"name LIKE '%-{digest}'"
    if not (models := list(client.search_registered_models(named))):
        name = f"{slug(row['workload_name'])[:100]}-{winner.target.kind}-{digest}"
        tags = {key: row[key] for key in ("workload", "resolved_target", "hardware")}
        with contextlib.suppress(MlflowException):  # made by another job meanwhile, or the search below fails
            client.create_registered_model(name, tags)
        models = list(client.search_registered_models(named)) or [client.get_registered_model(name)]
    return str(min(models, key=lambda model: (model.creation_timestamp, model.name)).name)


def _upload(client: MlflowClient, run_id: str, path: str, winner: Winner) -> None:
    """The model is data: a script, a trace, and the name of the module that loads them."""
    from mlflow.models import Model

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "winner.json").write_text(json.dumps({"row": winner.row, "script": winner.script}))
        Path(folder, "requirements.txt").write_text(f"tilewright=={tilewright.__version__}\n")
        loader = {"loader_module": "tilewright_pipeline.tracking.model", "data": "winner.json"}
        Model(run_id=run_id, flavors={"python_function": loader}).save(str(Path(folder, "MLmodel")))
        client.log_artifacts(run_id, folder, path)
