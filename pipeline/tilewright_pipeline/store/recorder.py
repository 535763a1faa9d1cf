"""All that a running job tells the store, and through it MLflow.

recorder = Recorder.start(store, "quickstart", spec, params)     # before Ray starts: MLflow loads meanwhile
task = recorder.add_task(func, "matmul", "llvm", resolved, hardware)
recorder.sync(10)                                                # makes the runs that rows refer to
recorder.start_clock()
trial_id = recorder.add_trial(task, trace, "ok", latency_s=1e-3)
recorder.sync(0.5)                                               # now and then, while nothing is being timed
recorder.add_final(task, trial_id, trace, latency_s=1e-3, spread=0.01)
recorder.close("finished")
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import secrets
import threading
import time
import uuid
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

import tilewright
from tilewright.target import Target
from tilewright_pipeline.store import parts, summary
from tilewright_pipeline.store.files import StoreError
from tilewright_pipeline.store.jobs import Job, Task, find_job, save_job
from tilewright_pipeline.store.schema import Group, Row, group_of
from tilewright_pipeline.store.writer import Writer
from tilewright_pipeline.tracking.tracker import Tracker

if TYPE_CHECKING:
    from tilewright.ir.program import PrimFunc
    from tilewright.schedule import Trace
    from tilewright_pipeline.store.store import Store

RUN_ID_WAIT_S = 4.0
MAX_ERROR = 4000


class Recorder:
    """`job` is the job's record. `stored` holds the rows of its earlier sittings, oldest first.

    Only `sync` and `close` wait for MLflow, and neither fails because of it. `StoreError` from any method
    means that the store cannot be written; `close` is still to be called.
    """

    def __init__(self, store: Store, job: Job, stored: list[Row], track: bool) -> None:
        self.store, self.job, self.job_id, self.stored = store, job, job.job_id, stored
        job.status = "running"
        job.elapsed_s = max([job.elapsed_s, *(row["elapsed_s"] or 0.0 for row in stored)])
        self._tasks = {task.group: task for task in job.tasks}
        self._stored: dict[Group, list[Row]] = {}
        for row in stored:
            self._stored.setdefault(group_of(row), []).append(row)
        self._started: float | None = None
        self._spent_s = job.elapsed_s
        self._saving, self._saved_tasks = threading.Lock(), len(job.tasks)
        self._closed = False
        self._held = contextlib.ExitStack()
        parts.create(store.files)
        if not self._held.enter_context(store.files.lock(job.job_id)):
            raise StoreError(f"job {job.job_id} is still running")
        save_job(store.files, job)
        self.tracker = Tracker(store.uri, job.job_id, enabled=track)
        self._writer = Writer(store.files, job.job_id, self._fill_run_ids)

    @staticmethod
    def start(
        store: Store, name: str, spec: Any, params: Mapping[str, Any] | None = None, track: bool = True
    ) -> Recorder:
        """A new job. `spec` is JSON data that `resume` gives back as `job.spec`."""
        job_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        return Recorder(store, Job(job_id, name, time.time(), spec, dict(params or {})), [], track)

    @staticmethod
    def resume(store: Store, job_or_run_id: str, track: bool = True) -> Recorder:
        job = find_job(store.files, job_or_run_id)
        rows = parts.job_rows(store.files, parts.TRIALS, job.job_id)
        return Recorder(store, job, rows.sort_by("created_at").to_pylist(), track)

    def start_clock(self) -> None:
        self._save_if_changed()
        self._started = time.monotonic()

    def stop_clock(self) -> None:
        self._started, self._spent_s = None, self.elapsed_s

    @property
    def elapsed_s(self) -> float:
        """Time on the job's clock, over all its sittings."""
        return self._spent_s + (0.0 if self._started is None else time.monotonic() - self._started)

    def add_task(
        self, func: PrimFunc, name: str, target: str | Target, resolved: str | Target, hardware: str
    ) -> Task:
        """`target` is as the user wrote it, `resolved` as it is compiled, `hardware` the device's model.

        A task that the job already has, from an earlier sitting too, is returned as it is.
        """
        from tilewright.ir.cost import flops
        from tilewright.ir.key import family_key, workload_key

        resolved, script, key = Target.parse(resolved), func.script().encode(), workload_key(func)
        if known := self._tasks.get((key, str(resolved), hardware)):
            return known
        task = Task(
            workload=key,
            workload_name=name.encode(errors="replace").decode(),
            target=str(Target.parse(target)),
            resolved_target=str(resolved),
            hardware=hardware,
            threads=resolved.cpu.threads if resolved.is_cpu else None,
            compiler=_compiler(),
            family=family_key(func),
            shapes=json.dumps([param.shape for param in func.params]),
            flops=float(flops(func)),
            blocks=json.dumps(list(func.blocks)),
            script=f"workloads/{key}-{hashlib.sha256(script).hexdigest()[:8]}.txt",
        )
        self.store.files.write(task.script, script)
        self.job.tasks.append(self._tasks.setdefault(task.group, task))
        return task

    def stored_for(self, task: Task) -> list[Row]:
        return self._stored.get(task.group, [])

    def add_trial(
        self,
        task: Task,
        trace: Trace | str | None,
        status: str,
        *,
        latency_s: float | None = None,
        spread: float | None = None,
        error: str | None = None,
        decisions: Mapping[str, Any] | str | None = None,
        is_default: bool = False,
        origin: str | None = None,
        device: str | None = None,
        warm_cache: bool = True,
        trial_id: str | None = None,
        folder: str = parts.TRIALS,
    ) -> str:
        """Add a row, and return its `trial_id`. `status` is "ok" or the kind of failure.

        `trace` may be its JSON text, and then `decisions` gives the named decisions, or their JSON text.
        `spread` is relative to `latency_s`. `origin` says how the search came by the candidate.
        """
        self._save_if_changed()
        if trace is not None and not isinstance(trace, str):
            decisions, trace = trace.named_decisions(), json.dumps(trace.to_json())
        if decisions is not None and not isinstance(decisions, str):
            decisions = json.dumps(dict(decisions))
        trial_id = trial_id or uuid.uuid4().hex
        row = vars(task) | {
            "trial_id": trial_id,
            "job_id": self.job_id,
            "status": status,
            "error": error[:MAX_ERROR].encode(errors="replace").decode() if error else None,
            "latency_s": float(latency_s) if status == "ok" and latency_s is not None else None,
            "spread": float(spread) if status == "ok" and spread is not None else None,
            "is_default": bool(is_default),
            "origin": origin,
            "decisions": decisions,
            "trace": trace,
            "created_at": time.time_ns() // 1000,
            "elapsed_s": self.elapsed_s,
            "device": device,
            "warm_cache": bool(warm_cache),
        }
        self._writer.add(folder, row)
        return trial_id

    def add_final(
        self, task: Task, trial_id: str, trace: Trace | str, status: str = "ok", **columns: Any
    ) -> None:
        """Add a finalist's second timing, with `add_trial`'s keywords. The best is chosen among these."""
        self.add_trial(task, trace, status, trial_id=trial_id, folder=parts.FINALS, **columns)

    def add_model(
        self,
        name: str,
        target: str | Target,
        hardware: str,
        latency_s: float,
        default_latency_s: float | None = None,
        source: str | None = None,
        shapes: Mapping[str, Any] | None = None,
    ) -> None:
        """Note a whole model's measured latency. `source` and `shapes` let `export NAME` load it again."""
        model = {"name": name, "target": str(target), "hardware": hardware}
        self.job.models = [old for old in self.job.models if not model.items() <= old.items()]
        times = {"latency_s": latency_s, "default_latency_s": default_latency_s}
        self.job.models.append(model | times | {"source": source, "shapes": dict(shapes or {})})
        save_job(self.store.files, self.job)

    def flush(self) -> None:
        """Publish every row now. Without this, each is published within about a second."""
        self._writer.flush()

    def sync(self, seconds: float) -> bool:
        """Let MLflow catch up with the published rows, for about `seconds` at most. True if it did.

        Apart from starting up, MLflow's process uses the CPU only from here. With 0 it works in the
        background, for a driver that has cores of its own. While MLflow is unreachable this returns at once.
        """
        self._save_if_changed()
        return self.tracker.sync(seconds)

    def close(self, status: str = "finished", seconds: float | None = None) -> None:
        """Publish what is left, and end the MLflow runs. `tracker.warning` says if they are incomplete."""
        if self._closed:
            return
        self._closed = True
        seconds = 60.0 + len(self.job.tasks) if seconds is None else seconds
        self.stop_clock()
        try:
            if self.tracker.busy:
                self.tracker.sync(min(seconds, RUN_ID_WAIT_S))
            self._writer.close()
            self.job.status, self.job.elapsed_s = status, self.elapsed_s
            save_job(self.store.files, self.job)
            with contextlib.suppress(StoreError):  # another job's damaged file is no failure of this one
                summary.refresh(self.store.files)
        finally:
            self.tracker.close(seconds)
            self._held.close()

    def _save_if_changed(self) -> None:
        with self._saving:
            if self._saved_tasks != (count := len(self.job.tasks)):
                save_job(self.store.files, self.job)
                self._saved_tasks = count
                self.tracker.open_runs()

    def _fill_run_ids(self, rows: list[Row], waited_s: float) -> bool:
        run_ids = self.tracker.run_ids
        for row in rows:
            row["run_id"] = run_ids.get(" ".join(group_of(row)))
        return waited_s > RUN_ID_WAIT_S or not self.tracker.busy or all(row["run_id"] for row in rows)


@functools.cache
def _compiler() -> str:
    return f"tilewright {tilewright.__version__}, llvmlite {metadata.version('llvmlite')}"
