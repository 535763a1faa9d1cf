"""Sharing a budget of trials or seconds among weighted tasks, by the gain expected of each."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.search.trial import TuneError

Key = TypeVar("Key", bound=Hashable)
_MEMORY = 24  # trials over which a recent gain fades
_TYPICAL_GAIN = 0.15  # of the latency, each time a task's trials grow by a factor of e


@dataclass(frozen=True)
class Grant(Generic[Key]):
    """Leave to run up to `trials` trials of `task`."""

    task: Key
    trials: int


@dataclass
class _Task:
    weight: float
    trials: int = 0
    granted: int = 0
    seconds: float = 0.0
    best: float | None = None
    recent_gain: float = 0.0
    retired: bool = False


class Budget(Generic[Key]):
    """Hands out batches until `trials` are reported or `seconds` have passed, whichever comes first.

    Every task gets a first batch. After that, the next goes where it is expected to cut the weighted sum of
    latencies most, or with `relative`, their weighted geometric mean, which suits unrelated workloads.
    Several grants may be out at once; together they never exceed `trials`. A resumed job has already `spent`
    some seconds and trials.
    """

    def __init__(
        self,
        weights: Mapping[Key, float],
        seconds: float | None = None,
        trials: int | None = None,
        relative: bool = False,
        clock: Callable[[], float] = time.monotonic,
        spent: tuple[float, int] = (0.0, 0),
    ) -> None:
        check_limits(seconds, trials)
        self._tasks: dict[Key, _Task] = {}
        self._relative, self._timed, self._clock = relative, seconds is not None, clock
        self._seconds, self._trials = seconds, trials
        self._deadline = clock() + (math.inf if seconds is None else seconds - spent[0])
        self._unclaimed = math.inf if trials is None else max(0, int(trials) - spent[1])
        for key, weight in weights.items():
            self.add(key, weight)

    def add(
        self, key: Key, weight: float, trials: int = 0, seconds: float = 0.0, best_s: float | None = None
    ) -> None:
        """Take in a task, with what it has had so far."""
        if not 0 < weight < math.inf:
            raise TuneError(f"the weight of {key} must be a positive number, not {weight!r}")
        self._tasks[key] = _Task(weight, trials=trials, seconds=seconds, best=best_s)

    @property
    def progress(self) -> float:
        """The share that is spent."""
        limits = (self.seconds_left, self._seconds), (self._unclaimed, self._trials)
        return 1.0 - min(left / whole for left, whole in limits if whole)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - self._clock())

    @property
    def done(self) -> bool:
        """Whether no grant is out and none will follow."""
        tasks = self._tasks.values()
        spent = not self._unclaimed or not self.seconds_left or all(task.retired for task in tasks)
        return spent and not any(task.granted for task in tasks)

    def grant(self, most: int, among: Collection[Key] | None = None) -> Grant[Key] | None:
        """A batch of at most `most` trials for one of `among`, or None if there is none to give now."""
        live = {key: task for key, task in self._tasks.items() if not task.retired}
        free = [key for key in live if among is None or key in among]
        waiting = [key for key, task in live.items() if not task.trials + task.granted]
        if self._unclaimed <= len(waiting):
            free = [key for key in free if key in waiting]
        if not (free and self._unclaimed and self.seconds_left):
            return None
        key = max(free, key=lambda key: self._priority(live[key]))
        task = live[key]
        share = self._unclaimed / len(waiting) if key in waiting else self._unclaimed - len(waiting)
        if task.trials and task.seconds:
            share = min(share, self.seconds_left * task.trials / task.seconds)
        count = max(1, int(min(most, share)))
        task.granted += count
        self._unclaimed -= count
        return Grant(key, count)

    def report(self, grant: Grant[Key], trials: int, seconds: float, best_s: float | None) -> None:
        """Close a grant: the trials made, the time taken, and the task's best latency so far, if any."""
        task = self._tasks[grant.task]
        task.granted -= grant.trials
        self._unclaimed += grant.trials - trials
        task.trials += trials
        task.seconds += seconds
        if trials and best_s and task.best:
            kept = math.exp(-trials / _MEMORY)
            gain = max(0.0, 1 - best_s / task.best) / trials
            task.recent_gain = kept * task.recent_gain + (1 - kept) * gain
        task.best = best_s or task.best

    def trim(self, grant: Grant[Key], most: int) -> Grant[Key]:
        """Hand back what `grant` has over `most`."""
        if grant.trials > most:
            self.report(Grant(grant.task, grant.trials - most), 0, 0.0, None)
        return Grant(grant.task, min(most, grant.trials))

    def retire(self, task: Key) -> None:
        """Give `task` no more, as when its space is exhausted."""
        self._tasks[task].retired = True

    def _priority(self, task: _Task) -> tuple[bool, float]:
        count = task.trials + task.granted
        if not count:
            return True, task.weight
        known = [other.best for other in self._tasks.values() if other.best] if not task.best else []
        scale = 1.0 if self._relative else task.best or max(known, default=1.0)
        gain = task.weight * scale * (task.recent_gain / 2 + _TYPICAL_GAIN / count)
        if self._timed:
            timed = [task] if task.trials else self._tasks.values()
            gain *= max(1, sum(t.trials for t in timed)) / max(1e-6, sum(t.seconds for t in timed))
        return False, gain


def check_limits(seconds: float | None, trials: int | None) -> None:
    if seconds is None and trials is None:
        raise TuneError("give a budget: seconds=, trials= or both")
    for name, value, kind in (("seconds", seconds, numbers.Real), ("trials", trials, numbers.Integral)):
        valid = isinstance(value, kind) and not isinstance(value, bool) and 0 < float(value) < math.inf
        if value is not None and not valid:
            whole = "whole " * (name == "trials")
            raise TuneError(f"{name} must be a positive {whole}number, not {value!r}")
