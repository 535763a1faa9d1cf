"""Running a job from start to end: check it, open its records, get a cluster, tune, and report."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import signal
import tempfile
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright_pipeline.cluster import session
from tilewright_pipeline.cluster.actors import Kit
from tilewright_pipeline.cluster.devices import survey
from tilewright_pipeline.job.load import Source, load_job
from tilewright_pipeline.job.plugins import load_plugins
from tilewright_pipeline.job.spec import JobError, JobSpec
from tilewright_pipeline.progress import Progress
from tilewright_pipeline.store.jobs import find_job
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.store.store import Store

if TYPE_CHECKING:
    from tilewright_pipeline.cluster.models import ModelTiming
    from tilewright_pipeline.cluster.standing import Standing


@dataclass(frozen=True)
class JobResult:
    """`standings` has an item for each workload and kind of device, and `models` one for each whole model."""

    job_id: str
    store: Store
    standings: list[Standing]
    models: list[ModelTiming]
    elapsed_s: float

    @property
    def trials(self) -> int:
        return sum(standing.trials for standing in self.standings)


def run_job(
    *sources: Source,
    targets: Sequence[str] | str | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    store: str | os.PathLike[str] | None = None,
    address: str | None = None,
    resume: str | None = None,
    seed: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> JobResult:
    """What `tilewright tune` does. A source is a job file, a spec, a script, a model, or a program.

    `search` is a job file's `[search]` table. With `resume`, `seconds` and `trials` set a new budget for the
    whole job. Raises `JobError`, once everything is stored, if a workload ends without a valid kernel.
    """
    if resume is None:
        given: dict[str, Any] = {
            "seconds": seconds,
            "trials": trials,
            "seed": seed,
            "shapes": shapes,
            "search": search,
        }
        return execute(load_job(sources, targets=targets, store=store, **given), address, quiet=quiet)
    if sources or targets or shapes or search or seed is not None:
        raise JobError("a resumed job keeps its workloads, targets and search: only its budget can change")
    found = Store("runs" if store is None else store)
    record = find_job(found.files, resume)
    job = JobSpec.from_data(record.spec)
    job.store = found.uri
    job.limit(seconds, trials)
    return execute(job, address, resume=record.job_id, quiet=quiet)


def execute(
    job: JobSpec,
    address: str | None,
    *,
    resume: str | None = None,
    quiet: bool = False,
    kit: Kit | None = None,
    track: bool = True,
) -> JobResult:
    """Run a checked job, or go on with the stored job `resume`. Without `track`, MLflow is left out."""
    modules = load_plugins(job)
    session.check_address(address)
    private = session.is_private(address)
    if private:
        for target, why in survey(job.targets).refusals.items():
            raise session.ClusterError(f"this machine cannot run {target}: {why}")
    store = Store(job.store)
    session.check_lasting(store.uri)
    record, progress, status = job.to_data(), Progress(job, quiet), "failed"
    for model in job.models:
        model.path = model.path and os.path.abspath(model.path)
    with contextlib.ExitStack() as cluster:
        if session.IN_RAY_JOB in os.environ:  # each node that shares the disk unpacks the job's folder anew
            cluster.enter_context(contextlib.chdir(tempfile.gettempdir()))
        if resume:
            recorder = Recorder.resume(store, resume, track)
            recorder.job.spec = record
        else:
            recorder = Recorder.start(store, job.name, record, _parameters(job), track)
        try:
            progress.say(f"Job {recorder.job_id}: {_summary(job)}, into {store.uri}")
            cluster.callback(_set_sigterm, _set_sigterm(_interrupt))
            cluster.enter_context(session.session(address, modules, private))
            _set_sigterm(_interrupt)  # Ray has put in its own
            from tilewright_pipeline.cluster.tuning import Tuning

            tuning = Tuning(job, kit or Kit(job.search, job.folder, job.seed), recorder, progress, private)
            _complete(tuning.run())
            if failures := tuning.failures + _empty_handed(progress):
                raise JobError("\n".join(failures))
            status = "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            _close(recorder, progress, status, address)
    return JobResult(recorder.job_id, store, progress.standings, progress.models, recorder.job.elapsed_s)


def _close(recorder: Recorder, progress: Progress, status: str, address: str | None) -> None:
    progress.close()
    try:
        recorder.close(status)
    except BaseException:
        status = "failed"
        raise
    finally:
        tracker, store = recorder.tracker, ["--store", recorder.store.uri]
        if tracker.warning or tracker.uri:
            progress.say(tracker.warning or f"MLflow: {tracker.uri}")
        if status == "finished":
            progress.say(f"Done in {recorder.job.elapsed_s:.1f} s. See: tilewright best {shlex.join(store)}")
        elif status == "interrupted" or any(standing.leaders for standing in progress.standings):
            again = ["--resume", recorder.job_id, *store, *(["--address", address] if address else [])]
            progress.say(f"The job is unfinished. To go on with it: tilewright tune {shlex.join(again)}")


def _empty_handed(progress: Progress) -> list[str]:
    """A task that the budget never reached is no failure, unless it reached none."""
    tried = any(standing.trials for standing in progress.standings)
    return [
        f"{progress.title(s)} has no valid kernel: {s.error or s.note or 'the budget ended first'}"
        for s in progress.standings
        if not s.leaders and not s.abandoned and (s.trials or s.note or not tried)
    ]


def _parameters(job: JobSpec) -> dict[str, Any]:
    budget = {"seconds": job.seconds, "trials": job.trials, "seed": job.seed}
    given = budget | {"targets": " ".join(job.targets), "workloads": len(job.workloads)} | job.search
    return {name: value for name, value in given.items() if value is not None}


def _summary(job: JobSpec) -> str:
    limits = [f"{job.seconds:g} s" if job.seconds else "", f"{job.trials} trials" if job.trials else ""]
    what = job.workloads[0].name if len(job.workloads) == 1 else f"{len(job.workloads)} workloads"
    return f"{what} on {' and '.join(job.targets)} for {' or '.join(filter(None, limits))}"


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _set_sigterm(handler: Any) -> Any:
    """SIGTERM, as from `ray job stop` or Kubernetes, ends a job as Ctrl-C does. Returns the old handler."""
    if handler is not None and threading.current_thread() is threading.main_thread():
        return signal.signal(signal.SIGTERM, handler)
    return None


def _complete(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` in a thread: a notebook has a loop already, and Ctrl-C must not land between two rows."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1, "tilewright-job") as thread:
            try:
                thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
    finally:
        if not loop.is_running():
            loop.close()
