"""What `tw.tune` returns, and how it is put together from finished searches."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import compile_program
from tilewright.errors import TilewrightError
from tilewright.ir.dtypes import numpy_dtype
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import PrimFunc
from tilewright.runtime.kernel import Kernel
from tilewright.schedule import Trace
from tilewright.search.session import Tuning
from tilewright.search.tasks import assemble, load_trace
from tilewright.search.trial import BUILD_TIMEOUT, RULE_ERROR, Trial, TuneError
from tilewright.target import Target


@dataclass(frozen=True, repr=False)
class TaskResult:
    """The search of one function. Latencies come from the last, interleaved timing.

    `trace` is None if the budget never reached it. `exhausted` says why it stopped short of the budget, if it
    did. `discarded` counts the proposals that each rule pruned and each postproc refused.
    """

    func: PrimFunc
    calls: int
    trace: Trace | None
    latency_s: float | None
    spread: float | None
    default_latency_s: float | None
    trials: list[Trial]
    exhausted: str | None
    discarded: Mapping[str, int]

    def __repr__(self) -> str:
        return f"<TaskResult {_outcome(self.latency_s, len(self.trials), self.exhausted)}>"


@dataclass(frozen=True, repr=False)
class TuneResult:
    """`trace` replays on the program that was tuned. `tasks` has each distinct function, by name."""

    kernel: Kernel
    trace: Trace
    latency_s: float
    tasks: Mapping[str, TaskResult]

    @property
    def trials(self) -> list[Trial]:
        """Every trial, failed ones too, in the order made for each function."""
        return [trial for task in self.tasks.values() for trial in task.trials]

    @property
    def speedup(self) -> float | None:
        """The gain over the default schedules, where those were timed."""
        tasks = [task for task in self.tasks.values() if task.latency_s and task.default_latency_s]
        tuned = sum(task.calls * (task.latency_s or 0) for task in tasks)
        return sum(task.calls * (task.default_latency_s or 0) for task in tasks) / tuned if tasks else None

    @property
    def exhausted(self) -> str | None:
        """Why the search stopped short of its budget, if it did."""
        reasons = [task.exhausted for task in self.tasks.values()]
        return "; ".join(dict.fromkeys(map(str, reasons))) if reasons and all(reasons) else None

    def __repr__(self) -> str:
        return f"<TuneResult {_outcome(self.latency_s, len(self.trials), self.exhausted)}>"


def _outcome(latency_s: float | None, trials: int, exhausted: str | None) -> str:
    latency = "not timed" if latency_s is None else f"{latency_s * 1e6:,.2f} µs"
    return f"{latency} after {trials} trials" + (f"; {exhausted}" if exhausted else "")


def conclude(program: PrimFunc | IRModule, target: Target, tunings: Sequence[Tuning]) -> TuneResult:
    module = as_module(program)
    results = {tuning.task.names[0]: _task_result(tuning, len(module) == 1) for tuning in tunings}
    if failed := [t.error for result in results.values() for t in result.trials if t.status == RULE_ERROR]:
        warnings.warn(f"{len(failed)} of the trials failed; in the first, {failed[0]}", stacklevel=3)
    if len(module) > 1:
        return _whole(module, target, tunings, results)
    assert tunings[0].winner is not None
    built, trial = tunings[0].winner
    assert built.binary is not None and trial.latency_s is not None
    kernel = Kernel(built.binary, "tuned", constants=module.constants, named_outputs=program is module)
    return TuneResult(kernel, load_trace(trial.trace), trial.latency_s, results)


def _task_result(tuning: Tuning, alone: bool) -> TaskResult:
    """In a module, a function that only lacked time keeps its default schedule."""
    task, generator, trials = tuning.task, tuning.generator, tuning.trials
    failed = (
        any(trial.status != BUILD_TIMEOUT for trial in trials) or generator.discarded or generator.exhausted
    )
    if tuning.winner is None and (failed or alone):
        raise TuneError(f"no valid kernel for {task.func.name}: {tuning.why_nothing_ran()}")
    best = tuning.winner[1] if tuning.winner else None
    trace, latency_s, spread = (load_trace(best.trace), best.latency_s, best.spread) if best else (None,) * 3
    return TaskResult(
        task.func,
        task.calls,
        trace,
        latency_s,
        spread,
        tuning.default_s,
        trials,
        generator.exhausted,
        dict(generator.discarded),
    )


def _whole(
    module: IRModule, target: Target, tunings: Sequence[Tuning], results: Mapping[str, TaskResult]
) -> TuneResult:
    """The module built from its functions' winners, and timed as a whole: their caches are colder there."""
    traces = {
        name: (result.func, result.trace)
        for tuning, result in zip(tunings, results.values())
        for name in tuning.task.names
        if result.trace
    }
    sch = assemble(module, target, traces)
    kernel = Kernel(compile_program(sch.mod, target), "tuned", constants=module.constants, named_outputs=True)
    arrays = [np.ones(param.shape, numpy_dtype(param.dtype)) for param in kernel.params]
    times: list[float] = []
    try:
        while len(times) < 3 or (len(times) < 200 and sum(times) < 0.01):
            began = time.perf_counter()
            kernel(*arrays)
            times.append(time.perf_counter() - began)
    except TilewrightError:  # ones are no valid indices for it, or a device is absent
        times = [sum(result.calls * (result.latency_s or 0.0) for result in results.values())]
    return TuneResult(kernel, sch.trace, statistics.median(times), results)
