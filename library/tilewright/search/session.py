"""The tuning loop on one machine: build a batch on every core, then time it with nothing else running."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.runtime.runner import Measurement, Runner
from tilewright.search.budget import Budget, Grant
from tilewright.search.builder import Builder
from tilewright.search.generator import DEFAULT, Generator
from tilewright.search.tasks import Task
from tilewright.search.trial import Built, Candidate, Trial

_BATCH_PER_PROCESS = 8
_MAX_BATCH = 48
_FINALISTS = 5
_FINAL_SHARE = 0.05  # of the time, for the finalists' turns
_CHEAP_S = 2e-3  # a leader faster than this is timed again at once
_LOAD_S = 0.02  # for loading the winner and ending the children
_FIRST_BUILD_S = 0.03  # a guess, until one has been made


@dataclass(eq=False)
class Tuning:
    """One task's search. It holds the binaries of the leaders alone."""

    task: Task
    script: str
    generator: Generator
    trials: list[Trial] = field(default_factory=list)
    leaders: dict[int, Built] = field(default_factory=dict)
    build_s: float = _FIRST_BUILD_S
    measure_s: float = 0.0
    winner: tuple[Built, Trial] | None = None
    default_s: float | None = None

    def why_nothing_ran(self) -> str:
        failures = Counter(f"{trial.status}: {trial.error}" for trial in self.trials if not trial.ok)
        reasons = [f"{count} × {text}" for text, count in failures.most_common(3)]
        stopped = self.generator.discards() or self.generator.exhausted
        return "; ".join(filter(None, [*reasons, stopped])) or "the budget ended first"


class Session:
    """Runs tunings to a budget. `seconds` count from `started`, and include what is kept back for the end."""

    def __init__(
        self, builder: Builder, runner: Runner, seconds: float | None, trials: int | None, started: float
    ) -> None:
        self._builder, self._runner = builder, runner
        self._seconds, self._trials, self._started = seconds, trials, started
        self._end = started + (seconds or math.inf)
        self._tunings: Sequence[Tuning] = ()
        self._relinked = False
        self._begun = self._timed = False
        self._slack_s = 0.0  # too little for another trial, so it goes to the finalists

    def run(self, tunings: Sequence[Tuning], relinked: bool) -> None:
        """Search, then choose each winner. `relinked` keeps time back to build and time a whole module."""
        self._tunings, self._relinked = tunings, relinked
        budget = Budget(
            {tuning: tuning.task.calls for tuning in tunings},
            self._seconds,
            self._trials,
            clock=time.monotonic,
        )
        grant = budget.grant(self._batch()) or Grant(
            tunings[0], 1
        )  # the shortest budget still gives a kernel
        while True:
            tuning, began, before = grant.task, time.monotonic(), len(grant.task.trials)
            self._round(tuning, grant.trials)
            budget.report(
                grant, len(tuning.trials) - before, time.monotonic() - began, tuning.generator.best_s
            )
            if tuning.generator.exhausted or self._too_late(tuning):
                budget.retire(tuning)
            if (following := budget.grant(self._batch())) is None:
                break
            grant = following
        self._builder.close()
        if any(self._too_late(tuning) for tuning in tunings):
            self._slack_s = min(self._left(), (self._seconds or 0) / 4)
        for tuning in tunings:
            tuning.generator.close()
            self._choose(tuning)

    # The search

    def _batch(self) -> int:
        """Small until every task has had a turn. Then it grows, as cores idle at the end of a batch."""
        processes, made = self._builder.processes, [len(tuning.trials) for tuning in self._tunings]
        if len(made) > 1 and not all(t.trials or t.generator.exhausted for t in self._tunings):
            return processes
        most = min(_MAX_BATCH, max(2, (self._trials or 2 * _MAX_BATCH) // 2))  # so that there is feedback
        return min(most, max(_BATCH_PER_PROCESS * processes, sum(made) // (4 * len(made))))

    def _round(self, tuning: Tuning, count: int) -> None:
        self._runner.switch(tuning.script)
        generator = tuning.generator
        if self._begun:
            built = self._builder.build(tuning.script, self._asked(tuning, count), self._left())
        else:
            built = self._first_builds(tuning, count)
        if times := [item.build_s for item in built if item.binary]:
            tuning.build_s = statistics.median(times)
        for item in generator.screen(built):
            if trial := self._measure(tuning, item) if item.binary else item.trial():
                tuning.trials.append(trial)
                tuning.leaders[trial.id] = item
                generator.tell([trial])
        tuning.leaders = {c.id: tuning.leaders[c.id] for c in generator.finalists(len(tuning.leaders))}
        if (generator.best_s or math.inf) < _CHEAP_S:
            again = [
                self._measure(tuning, tuning.leaders[candidate.id]) for candidate in generator.doubtful(2)
            ]
            generator.tell(filter(None, again))

    def _first_builds(self, tuning: Tuning, count: int) -> list[Built]:
        """The very first candidate has no deadline. The others are proposed while the children start."""
        self._begun, builder = True, self._builder
        first, others = tuning.generator.ask(1), tuning.generator.ask(count - 1, self._left() / 4)
        built = builder.build(tuning.script, first)
        if self._seconds and built:
            builder.timeout_s = min(builder.timeout_s, max(1.0, self._seconds / 5, 10 * built[0].build_s))
        return built + builder.build(tuning.script, self._within(others, self._left() / 3), self._left())

    @staticmethod
    def _within(candidates: list[Candidate], seconds: float) -> Iterator[Candidate]:
        end = time.monotonic() + seconds
        return itertools.takewhile(lambda _: time.monotonic() < end, candidates)

    def _asked(self, tuning: Tuning, count: int) -> Iterator[Candidate]:
        """Proposed while the children build, for as long as there will be time to measure them."""
        for waiting in range(count):
            left = self._left() - (waiting + 1) * tuning.measure_s - tuning.build_s
            if not (found := tuning.generator.ask(1, left, self._progress())):
                return
            yield from found

    def _measure(self, tuning: Tuning, item: Built) -> Trial | None:
        """None if there is no time for it. There is always time until one kernel has been timed."""
        assert item.binary is not None
        runner, best_s, limit = self._runner, tuning.generator.best_s, None
        runner.ready(self._left() if self._timed and self._seconds else None)
        began = time.monotonic()
        if self._timed and self._left() <= tuning.measure_s:
            return None
        if self._timed and self._end - began < min(runner.timeout_s, 2 + 20 * (best_s or math.inf)):
            limit = self._end - began
        [result] = runner.measure([item.binary], best_s, limit)
        if limit and result.status == "timeout":
            return None
        if result.ok:
            self._timed = True
            tuning.measure_s += (time.monotonic() - began - tuning.measure_s) * (
                0.2 if tuning.measure_s else 1
            )
        return _trial(item, result)

    # Time

    def _left(self) -> float:
        """Seconds until the search must give way to the last steps."""
        if not self._seconds:
            return math.inf
        kept = _LOAD_S + self._relink_s() + sum(map(self._final_s, self._tunings))
        return max(0.0, self._end - time.monotonic() - kept)

    def _too_late(self, tuning: Tuning) -> bool:
        return self._left() <= tuning.build_s + tuning.measure_s

    def _progress(self) -> float:
        spent = time.monotonic() - self._started
        by_trials = sum(len(tuning.trials) for tuning in self._tunings) / (self._trials or math.inf)
        return max(by_trials, spent / (spent + self._left()))

    def _relink_s(self) -> float:
        if not self._relinked:
            return 0.0
        return sum(
            len(t.task.names) * t.build_s + 4 * t.task.calls * (t.generator.best_s or 0)
            for t in self._tunings
        )

    def _final_s(self, tuning: Tuning) -> float:
        """For checking the finalists again and timing them."""
        if not (tuning.trials and (entrants := self._entrants(tuning))):
            return 0.0
        share = min(0.4, _FINAL_SHARE * (self._seconds or 3.0)) / len(self._tunings)
        return max(share, 1.5 * entrants * tuning.measure_s) + self._slack_s / len(self._tunings)

    def _entrants(self, tuning: Tuning) -> int:
        """How many finalists, the default among them, are worth their time. Fewer than two are not."""
        share = 2 * _FINAL_SHARE * (self._seconds or math.inf) / len(self._tunings)
        count = int(min(_FINALISTS + 1, share / max(tuning.measure_s, 1e-9)))
        return count if count > 1 else 0

    # The winner

    def _choose(self, tuning: Tuning) -> None:
        """Time the finalists in turns, or with no time for that, go by their first timings."""
        generator, seconds = tuning.generator, self._final_s(tuning)
        entrants = [tuning.leaders[c.id] for c in generator.finalists(max(0, self._entrants(tuning) - 1))]
        spare = self._end - time.monotonic() - self._relink_s()
        results = []
        if seconds and entrants and spare > seconds / 2:
            self._runner.switch(tuning.script)
            if self._runner.ready(spare / 2 if self._seconds else None):
                binaries = [item.binary for item in entrants if item.binary]
                results = list(map(_trial, entrants, self._runner.retime(binaries, min(seconds, spare))))
        failed = {trial.id: trial for trial in results if not trial.ok}
        tuning.trials = [failed.get(trial.id, trial) for trial in tuning.trials]
        generator.tell(failed.values())
        first = {trial.id: trial for trial in tuning.trials}
        results = [trial for trial in results if trial.ok] or [first[c.id] for c in generator.finalists(1)]
        if results:
            best = min(results, key=lambda trial: trial.latency_s or math.inf)
            tuning.winner = tuning.leaders[best.id], best
            tuning.default_s = next((trial.latency_s for trial in results if trial.origin == DEFAULT), None)


def _trial(item: Built, result: Measurement) -> Trial:
    return item.trial(result.status, result.latency_s, result.spread if result.ok else None, result.error)
