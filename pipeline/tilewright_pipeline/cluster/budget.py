"""A job's budget: the library's, for tasks that appear as hardware joins and that may have a past."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.search.budget import Budget, Grant, Key, _Task


class JobBudget(Budget[Key]):
    """`seconds` and `trials` are what is left, which may be nothing."""

    def __init__(self, seconds: float | None, trials: int | None, relative: bool, clock: Callable[[], float]):
        seconds = None if seconds is None else max(1e-9, seconds)
        super().__init__({}, seconds, None if trials is None else max(1, trials), relative, clock)
        if trials is not None:
            self._unclaimed = max(0, trials)

    def progress(self, seconds: float | None, trials: int | None) -> float:
        """The share that is spent of a job with these limits in all."""
        left = [self.seconds_left / seconds if seconds else 1.0, self._unclaimed / trials if trials else 1.0]
        return 1.0 - min(left)

    def add(self, key: Key, weight: float, trials: int, seconds: float, best_s: float | None) -> None:
        self._tasks[key] = _Task(weight, trials=trials, seconds=seconds, best=best_s)

    def trim(self, grant: Grant[Key], most: int) -> Grant[Key]:
        """Hand back what `grant` has over `most`."""
        if grant.trials > most:
            self.report(Grant(grant.task, grant.trials - most), 0, 0.0, None)
        return Grant(grant.task, min(most, grant.trials))
