"""How a task stands, and what its search starts from. Rows give both, at a restart as at a resume."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from tilewright.search.trial import OK, Candidate, Decisions, Trial
from tilewright_pipeline.job.spec import Workload
from tilewright_pipeline.store import parts
from tilewright_pipeline.store.jobs import Task
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.store.schema import GROUP

FINALISTS = 4
DEFAULT = "default"
_TOLD = ("trace", "status", "latency_s", "spread", "error")
_BEST_INHERITED, _LATEST_INHERITED = 64, 128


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
    and `error` is that of its latest failed trial.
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

    def count(self, candidate: Candidate, trial_id: str, latency_s: float | None, error: str | None) -> None:
        self.trials += 1
        if latency_s is None:
            self.failed, self.error = self.failed + 1, error
        else:
            self.rank(Entry(latency_s, trial_id, candidate))

    def rank(self, entry: Entry) -> None:
        self.leaders = sorted([*self.leaders, entry], key=lambda leader: leader.latency_s)[:FINALISTS]
        if entry.candidate.origin == DEFAULT:
            self.default = entry

    def restore(self, recorder: Recorder) -> None:
        """Take in the rows of the job's earlier sittings."""
        for row in recorder.stored_for(self.task):
            candidate = Candidate(-1, row["trace"] or "", json.loads(row["decisions"] or "{}"), row["origin"])
            self.is_new(candidate)
            self.count(candidate, row["trial_id"], row["latency_s"], row["error"])

    def knowledge(self, recorder: Recorder) -> tuple[list[Trial], Sequence[Decisions]]:
        """Stored trials to learn from and not repeat, and stored schedules to measure first.

        The default and the best schedules of other jobs are measured again, so that this job's best is never
        worse than the store's and its gain is its own.
        """
        task, store = self.task, recorder.store
        seeds = store.seeds(self.workload.func, task.resolved_target, task.hardware)
        first = [seed.decisions for seed in seeds]
        if not self.trials and not any(seed.latency_s for seed in seeds):
            return [], first
        recorder.flush()
        alike = pc.field("blocks") == task.blocks
        for column, value in zip(GROUP, task.group):
            alike &= pc.field(column) == value
        columns = ["job_id", *_TOLD, "decisions", "is_default", "origin", "created_at"]
        table = parts.select(store.files, parts.TRIALS, alike & pc.field("trace").is_valid(), columns)
        ours = pc.field("job_id") == recorder.job_id
        others = table.filter(~ours & ~pc.field("is_default") & (pc.field("status") == OK))
        inherited = [
            others.take(pc.sort_indices(others, [order])[:count])
            for order, count in (
                (("latency_s", "ascending"), _BEST_INHERITED),
                (("created_at", "descending"), _LATEST_INHERITED),
            )
        ]
        rows = {row["trace"]: row for part in inherited for row in part.to_pylist()}
        kept = [row for row in rows.values() if json.loads(row["decisions"] or "{}") not in first]
        kept += table.filter(ours).sort_by("created_at").to_pylist()
        return [
            Trial(**{name: row[name] for name in _TOLD}, origin=row["origin"] or "") for row in kept
        ], first
