"""Job records: what was asked for, so that a job resumes and its MLflow runs are rebuilt from the store."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import unknown
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import Group


@dataclass(frozen=True)
class Task:
    """A workload for one target on one kind of hardware. Its fields are the columns that its rows share."""

    workload: str
    workload_name: str
    target: str
    resolved_target: str
    hardware: str
    threads: int | None
    compiler: str
    family: str
    shapes: str
    flops: float
    blocks: str
    script: str

    @property
    def group(self) -> Group:
        return self.workload, self.resolved_target, self.hardware

    @property
    def key(self) -> str:
        return " ".join(self.group)


@dataclass
class Job:
    """`spec` is the driver's own description, as JSON data. `params` are shown in MLflow.

    `status` is "running" (so also after a SIGKILL), "finished", "interrupted" or "failed".
    """

    job_id: str
    name: str
    created_at: float
    spec: Any
    params: dict[str, Any]
    status: str = "running"
    elapsed_s: float = 0.0
    tasks: list[Task] = field(default_factory=list)
    models: list[dict[str, Any]] = field(default_factory=list)


def save_job(files: Files, job: Job) -> None:
    files.write_json(f"jobs/{job.job_id}.json", vars(job) | {"tasks": [vars(task) for task in job.tasks]})


def job_ids(files: Files) -> list[str]:
    return [name.removesuffix(".json") for name in files.names("jobs") if name.endswith(".json")]


def load_job(files: Files, job_id: str) -> Job:
    def known(kind: type, data: dict[str, Any]) -> dict[str, Any]:
        return {f.name: data[f.name] for f in dataclasses.fields(kind) if f.name in data}

    data = files.read_json(f"jobs/{job_id}.json")
    try:
        return Job(**known(Job, data) | {"tasks": [Task(**known(Task, task)) for task in data["tasks"]]})
    except (TypeError, KeyError) as error:
        raise StoreError(f"{files.uri}/jobs/{job_id}.json is not a job's record") from error


def find_job(files: Files, wanted: str) -> Job:
    """The job with this id, or with an MLflow run of this id. A unique start of either will do."""
    wanted, ids = wanted.strip().lower(), job_ids(files)
    if wanted in ids:
        return load_job(files, wanted)
    found = {job_id for job_id in ids if wanted and job_id.startswith(wanted)}
    if not found and re.fullmatch(r"[0-9a-f]{6,32}", wanted):
        for job_id in ids:
            runs = files.read_json(f"tracking/{job_id}.json") or {}
            if any(run_id.startswith(wanted) for run_id in runs.get("run_ids", ())):
                found.add(job_id)
    if len(found) > 1:
        raise StoreError(f"{wanted!r} starts the ids of several jobs: {', '.join(sorted(found))}")
    if not found:
        raise StoreError(f"{files.uri}: {unknown('job or run', wanted, ids)}")
    return load_job(files, found.pop())
