"""A job's MLflow runs, made from the store alone.

Every step can be repeated, so following a job, resuming it and rebuilding after an outage are one mechanism.
"""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from tilewright.errors import TilewrightError
from tilewright_pipeline.store import parts, standings
from tilewright_pipeline.store.files import Files
from tilewright_pipeline.store.jobs import Job, Task, all_jobs, load_job, note_runs
from tilewright_pipeline.store.schema import GROUP, Group
from tilewright_pipeline.tracking import registry
from tilewright_pipeline.units import slug

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PARENT = "job"
STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED", "running": "KILLED"}
Point = tuple[str, float, int, int]  # metric, value, milliseconds, step


@dataclass
class Curve:
    """A task's trials so far, and the improvements among them that are yet to be logged."""

    trials: int = 0
    failed: int = 0
    best_s: float = math.inf
    last_ms: int = 0
    unlogged: list[tuple[float, int, int]] = field(default_factory=list)


class View:
    def __init__(self, client: MlflowClient, experiment_id: str, files: Files, job_id: str) -> None:
        self.client, self.experiment_id, self.files = client, experiment_id, files
        self.job = load_job(files, job_id)
        runs = list(_search(client, experiment_id, f"tags.job_id = '{job_id}'"))
        self.run_ids = {run.data.tags.get("tilewright.task", PARENT): run.info.run_id for run in runs}
        self._logged = {run.info.run_id: int(run.data.metrics.get("trials", 0)) for run in runs}
        self._deleted = {run.info.run_id for run in runs if run.info.lifecycle_stage != "active"}
        self._ended = {run.info.run_id for run in runs if run.info.status != "RUNNING"} - self._deleted
        self._curves: dict[Group, Curve] = {}
        self._read: set[str] = set()

    def open_runs(self) -> None:
        """Make the runs that are missing, and reopen those of a job that is running again."""
        job = self.job = load_job(self.files, self.job.job_id)
        if PARENT not in self.run_ids:
            self._create(PARENT, f"{job.name} {job.job_id}", {}, job.params)
        for task in job.tasks:
            if task.key not in self.run_ids:
                tags = {"mlflow.parentRunId": self.run_ids[PARENT], "tilewright.task": task.key}
                tags |= {
                    "workload": task.workload,
                    "workload_name": task.workload_name,
                    "target": task.target,
                }
                shown = ("workload_name", "target", "resolved_target", "hardware", "threads", "compiler")
                params = job.params | {name: getattr(task, name) for name in shown}
                params["shapes"] = ", ".join("x".join(map(str, shape)) for shape in json.loads(task.shapes))
                name = f"{task.workload_name} on {task.target} ({job.job_id[-6:]})"
                self._create(task.key, name, tags, params)
        runs = {run_id: None if key == PARENT else key for key, run_id in self.run_ids.items()}
        note_runs(self.files, job.job_id, runs)
        while job.status == "running" and self._ended:
            self.client.update_run(self._ended.pop(), status="RUNNING")

    def update(self, until: float | None = None, dead: bool = False) -> bool:
        """Log what is new, and end the runs if the job has ended. False if the time `until` came first."""
        parts.consistently(self._read_rows)
        behind = []
        for task in self.job.tasks:
            curve, logged = self._curves.get(task.group, Curve()), self._logged[self.run_ids[task.key]]
            if curve.trials > logged:
                behind.append((logged / curve.trials, task, curve))
        for _, task, curve in sorted(behind, key=lambda item: item[0]):
            self._log_curve(task, curve)
            if until is not None and time.time() > until:
                return False
        parent, curves = self.run_ids[PARENT], self._curves.values()
        trials, failed = sum(curve.trials for curve in curves), sum(curve.failed for curve in curves)
        if trials > self._logged[parent]:
            now = max(curve.last_ms for curve in curves)
            self._log(parent, [("trials", trials, now, trials), ("failed_trials", failed, now, trials)])
            self._logged[parent] = trials
        if dead or self.job.status != "running":
            self._finish()
        return True

    def _create(self, key: str, name: str, tags: dict[str, str], params: Mapping[str, Any]) -> None:
        tags = tags | {"job_id": self.job.job_id, "mlflow.source.name": "tilewright"}
        run = self.client.create_run(self.experiment_id, int(self.job.created_at * 1000), tags, name[:250])
        self.run_ids[key], self._logged[run.info.run_id] = run.info.run_id, 0
        self._log(run.info.run_id, params=params)

    def _log(
        self,
        run_id: str,
        points: list[Point] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        def texts(values: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
            return iter({slug(k): str(v)[:5000] for k, v in (values or {}).items() if v is not None}.items())

        if run_id not in self._deleted:
            metrics = [Metric(key, _rounded(value), ms, step) for key, value, ms, step in points or ()]
            pairs = [Param(*pair) for pair in texts(params)], [RunTag(*pair) for pair in texts(tags)]
            self.client.log_batch(run_id, metrics, *pairs, synchronous=True)

    def _read_rows(self) -> None:
        paths = set(parts.of_job(parts.live(self.files, parts.TRIALS), self.job.job_id))
        if not self._read <= paths:  # compacted meanwhile
            self._read, self._curves = set(), {}
        ours, columns = pc.field("job_id") == self.job.job_id, [*GROUP, "status", "latency_s", "created_at"]
        table = parts.scan(self.files, sorted(paths - self._read), ours, columns).sort_by("created_at")
        table = table.set_column(len(columns) - 1, "created_at", table["created_at"].cast(pa.int64()))
        for batch in table.to_batches(1 << 16):
            for *group, status, latency_s, created_at in zip(*batch.to_pydict().values()):
                curve = self._curves.get(tuple(group)) or self._curves.setdefault(tuple(group), Curve())
                curve.trials += 1
                curve.failed += status != "ok"
                curve.last_ms = created_at // 1000
                if latency_s and latency_s < curve.best_s:
                    curve.best_s = latency_s
                    curve.unlogged.append((latency_s, curve.last_ms, curve.trials))
        self._read = paths

    def _log_curve(self, task: Task, curve: Curve) -> None:
        run_id, at = self.run_ids[task.key], (curve.last_ms, curve.trials)
        steps = {step for step in curve.unlogged if step[2] > self._logged[run_id]}
        steps |= {(curve.best_s, *at)} if curve.best_s < math.inf else set()
        points = [("best_latency_us", best_s * 1e6, ms, step) for best_s, ms, step in steps]
        points += [("best_gflops", task.flops / best_s / 1e9, ms, step) for best_s, ms, step in steps]
        self._log(run_id, [*points, ("failed_trials", curve.failed, *at), ("trials", curve.trials, *at)])
        curve.unlogged, self._logged[run_id] = [], curve.trials

    def _finish(self) -> None:
        job, parent = self.job, self.run_ids[PARENT]
        found, now = standings.of_job(self.files, job.job_id), int(time.time() * 1000)
        names = [task.workload_name for task in job.tasks]
        results: dict[str, float] = {"tuning_seconds": job.elapsed_s}
        for task in job.tasks:
            standing = found.get(task.group)
            if standing and standing.best and self.run_ids[task.key] not in self._deleted:
                self._log_winner(task, standing, now)
                if names.count(task.workload_name) == 1:
                    results[f"{slug(task.workload_name)}.latency_us"] = standing.best["latency_s"] * 1e6
        for model in job.models:
            prefix = "model" if len(job.models) == 1 else slug(f"model.{model['name']}.{model['target']}")
            for name in ("latency", "default_latency"):
                if model[f"{name}_s"]:
                    results[f"{prefix}_{name}_us"] = model[f"{name}_s"] * 1e6
        self._log(parent, [(name, value, now, self._logged[parent]) for name, value in results.items()])
        end_ms = max([int(job.created_at * 1000), *(curve.last_ms for curve in self._curves.values())])
        for run_id in set(self.run_ids.values()) - self._deleted:
            self.client.set_terminated(run_id, STATUS[job.status], end_ms)
            self._ended.add(run_id)
        self._log(parent, tags={"tilewright.synced": _state(job)})

    def _log_winner(self, task: Task, standing: standings.Standing, now: int) -> None:
        from tilewright_pipeline.store.winner import Winner

        assert standing.best
        run_id, row, winner = (
            self.run_ids[task.key],
            standing.describe(),
            Winner(standing.best, self.files),
        )
        metrics = {"gflops": row["gflops"], "speedup": row["speedup"], "spread": row["spread"]}
        metrics["latency_us"] = row["latency_s"] * 1e6
        tags = {f"best.{name}": value for name, value in json.loads(row["decisions"] or "{}").items()}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "trace.json").write_text(row["trace"] or "null", "utf-8")
            Path(folder, "workload.py").write_text(winner.script, "utf-8")
            try:
                Path(folder, "schedule.py").write_text(winner.as_python(), "utf-8")
                Path(folder, f"source{winner.source_suffix}").write_text(winner.source, "utf-8")
            except TilewrightError as error:  # say, a device's compiler that the driver's machine lacks
                Path(folder, "no-source.txt").write_text(str(error), "utf-8")
            self.client.log_artifacts(run_id, folder)
        tags["registered_model"] = registry.register(self.client, self.files, run_id, winner, row["retimed"])
        points = [(name, value, now, standing.trials) for name, value in metrics.items() if value is not None]
        self._log(run_id, points, tags=tags | {"best_trial_id": row["trial_id"]})


def catch_up(client: MlflowClient, experiment_id: str, files: Files) -> Iterator[Job]:
    """Bring every job's runs up to date, yielding those that were not. A live job looks after its own."""
    parents = _search(client, experiment_id, "tags.`tilewright.synced` != ''")
    synced = {run.data.tags["job_id"]: run.data.tags["tilewright.synced"] for run in parents}
    for job in all_jobs(files):
        if job.status != "running" and synced.get(job.job_id) == _state(job):
            continue
        with files.lock(job.job_id) as idle:
            if idle:
                view = View(client, experiment_id, files, job.job_id)
                view.open_runs()
                view.update(dead=files.folder is not None)
                yield job


def _rounded(value: float) -> float:
    """MLflow's tables show every digit."""
    return value if isinstance(value, int) else float(f"{value:.5g}")


def _state(job: Job) -> str:
    return f"{job.status} {job.elapsed_s}"


def _search(client: MlflowClient, experiment_id: str, condition: str) -> Iterator[Run]:
    from mlflow.entities import ViewType

    token = None
    while True:
        page = client.search_runs([experiment_id], condition, ViewType.ALL, page_token=token)
        yield from page
        if not (token := page.token):
            return
