"""What `tw.tune` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.program import PrimFunc
from tilewright.runtime.kernel import Kernel
from tilewright.schedule import Trace
from tilewright.search.trial import Trial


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
