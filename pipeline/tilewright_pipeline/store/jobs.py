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
        data["tasks"] = [Task(**known(Task, task)) for task in data["tasks"]]
        return Job(**known(Job, data))
    except (TypeError, KeyError) as error:
        raise StoreError(f"{files.uri}/jobs/{job_id}.json is not a job's record") from error


def all_jobs(files: Files) -> list[Job]:
    """Oldest first."""
    return sorted((load_job(files, job_id) for job_id in job_ids(files)), key=lambda job: job.created_at)


def known_runs(files: Files, job_id: str) -> dict[str, str | None]:
    """Every MLflow run that a job has had, with its task's key, or None for a parent."""
    return dict(files.read_json(f"tracking/{job_id}.json") or {})


def note_runs(files: Files, job_id: str, runs: dict[str, str | None]) -> None:
    known = known_runs(files, job_id)
    if not runs.keys() <= known.keys():
        files.write_json(f"tracking/{job_id}.json", known | runs)


def find_run(files: Files, wanted: str) -> tuple[Job, str | None]:
    """The job with this id or with a run of this id, and a child run's task key. A unique start will do."""
    wanted, ids = wanted.strip().lower(), job_ids(files)
    found: dict[str, tuple[str, str | None]] = {j: (j, None) for j in ids if wanted and j.startswith(wanted)}
    if not found and re.fullmatch(r"[0-9a-f]{6,32}", wanted):
        runs = ((run, (job_id, key)) for job_id in ids for run, key in known_runs(files, job_id).items())
        found = {run: owner for run, owner in runs if run.startswith(wanted)}
    if len(found) > 1 and wanted not in found:
        raise StoreError(f"{wanted!r} is the start of several ids: {', '.join(sorted(found)[-10:])}")
    if not found:
        raise StoreError(f"{files.uri}: {unknown('job or run', wanted, ids)}")
    job_id, task_key = found.get(wanted) or found.popitem()[1]
    return load_job(files, job_id), task_key


def find_job(files: Files, wanted: str) -> Job:
    return find_run(files, wanted)[0]
