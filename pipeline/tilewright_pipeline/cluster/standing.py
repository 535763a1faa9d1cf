"""How a task stands, and what its search starts from."""

from __future__ import annotations

import asyncio
import bisect
import json
from collections import deque
from dataclasses import dataclass, field

from tilewright.search.trial import OK, Candidate, Decisions, Trial
from tilewright_pipeline.job.spec import Workload
from tilewright_pipeline.store import parts
from tilewright_pipeline.store.jobs import Task
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.store.schema import GROUP, Row

FINALISTS = 4
DEFAULT = "default"
_TOLD = ("trace", "status", "latency_s", "spread", "error")
_BEST, _LATEST = 64, 192  # the trials that a new generator learns from: of this job, and of earlier ones


@dataclass(frozen=True)
class Entry:
    """A trial that ran correctly."""

    latency_s: float
    trial_id: str
    candidate: Candidate


@dataclass(eq=False)
class Standing:
    """One workload on one kind of device. After the finals, `leaders` and `default` hold second timings.

    `note` says why its search ended early, `abandoned` that a fault was the cause,
    and `error` is that of its latest failed trial. `inherited` is what other jobs found, once that is read.
    """

    workload: Workload
    task: Task
    trials: int = 0
    failed: int = 0
    leaders: list[Entry] = field(default_factory=list)
    default: Entry | None = None
    note: str | None = None
    abandoned: bool = False
    error: str | None = None
    _proposed: set[int] = field(default_factory=set)
    _best: list[Trial] = field(default_factory=list)
    _latest: deque[Trial] = field(default_factory=lambda: deque(maxlen=_LATEST))
    inherited: tuple[list[Trial], list[Decisions]] | None = None

    @property
    def latency_s(self) -> float | None:
        return self.leaders[0].latency_s if self.leaders else None

    @property
    def gain(self) -> float | None:
        return self.default.latency_s / self.leaders[0].latency_s if self.default and self.leaders else None

    @property
    def finalists(self) -> list[Entry]:
        return self.leaders + ([self.default] if self.default and self.default not in self.leaders else [])

    def is_new(self, candidate: Candidate) -> bool:
        """True once for each schedule. A new generator does not know what the last one had sent out."""
        mark = hash(candidate.trace)
        new = mark not in self._proposed or candidate.error is not None
        self._proposed.add(mark)
        return new

    def count(self, candidate: Candidate, trial: Trial, trial_id: str) -> None:
        self.trials += 1
        self._latest.append(trial)
        if trial.latency_s is None:
            self.failed, self.error = self.failed + 1, trial.error
        elif len(self._best) < _BEST or trial.latency_s < _latency(self._best[-1]):
            bisect.insort(self._best, trial, key=_latency)
            del self._best[_BEST:]
        if trial.latency_s is not None:
            self.rank(Entry(trial.latency_s, trial_id, candidate))

    def rank(self, entry: Entry) -> None:
        self.leaders = sorted([*self.leaders, entry], key=lambda leader: leader.latency_s)[:FINALISTS]
        if entry.candidate.origin == DEFAULT:
            self.default = entry

    def restore(self, recorder: Recorder) -> None:
        """Take in the rows of the job's earlier sittings."""
        for row in recorder.stored_for(self.task):
            candidate = Candidate(-1, row["trace"] or "", json.loads(row["decisions"] or "{}"), row["origin"])
            self.is_new(candidate)
            self.count(candidate, _trial(row), row["trial_id"])

    async def knowledge(self, recorder: Recorder) -> tuple[list[Trial], list[Decisions]]:
        """Trials for a new generator to learn from and not repeat, and stored schedules to measure first."""
        self.inherited = self.inherited or await asyncio.to_thread(self._inherit, recorder)
        others, first = self.inherited
        return list(dict.fromkeys([*others, *self._best, *self._latest])), first

    def _inherit(self, recorder: Recorder) -> tuple[list[Trial], list[Decisions]]:
        """The default and the best schedules of other jobs are measured again, so that this job's best is
        never worse than the store's, and its gain is its own.
        """
        task, store = self.task, recorder.store
        seeds = store.seeds(self.workload.func, task.resolved_target, task.hardware)
        first: list[Decisions] = [seed.decisions for seed in seeds]
        if not any(seed.latency_s for seed in seeds):
            return [], first
        import pyarrow.compute as pc

        alike = (pc.field("job_id") != recorder.job_id) & ~pc.field("is_default")
        for column, value in zip((*GROUP, "blocks", "status"), (*task.group, task.blocks, OK)):
            alike &= pc.field(column) == value
        table = parts.select(store.files, parts.TRIALS, alike, [*_TOLD, "origin", "decisions", "created_at"])
        best = table.take(pc.sort_indices(table, [("latency_s", "ascending")])[:_BEST])
        latest = table.take(pc.sort_indices(table, [("created_at", "descending")])[:_LATEST])
        rows = {row["trace"]: row for row in best.to_pylist() + latest.to_pylist() if row["trace"]}
        return [
            _trial(row) for row in rows.values() if json.loads(row["decisions"] or "{}") not in first
        ], first


def _latency(trial: Trial) -> float:
    return trial.latency_s or 0.0


def _trial(row: Row) -> Trial:
    outcome = row["status"], row["latency_s"], row["spread"], row["error"]
    return Trial(row["trace"] or "", *outcome, origin=row["origin"])
