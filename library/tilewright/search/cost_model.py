"""Cost models: ranking proposals before any of them is built."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.search.trees import MAX_SAMPLES, Trees
from tilewright.search.trial import Decisions, decisions_key
from tilewright.space import Part
from tilewright.worker import Worker, WorkerError

if TYPE_CHECKING:
    from tilewright.schedule import Schedule


@dataclass(eq=False)
class Proposal:
    """Decisions to pin. The others are drawn by their weights, or with `greedy`, take the heaviest option."""

    decisions: Decisions = field(default_factory=dict)
    origin: str = "proposed"
    greedy: bool = False
    make: Callable[[Proposal], Schedule | None] | None = field(default=None, repr=False)

    @cached_property
    def schedule(self) -> Schedule | None:
        """For cost models: what the rules make of it, or None if they refuse. A few milliseconds, once."""
        return self.make(self) if self.make else None


class CostModel(Part):
    """Ranks `oversample` proposals for each one that is built. This base class has no opinion."""

    oversample = 3
    progress = 0.0
    """The share of the budget that is spent, as of each `predict`."""

    def update(self, proposals: Sequence[Proposal], latencies_s: Sequence[float]) -> None:
        """Learn from trials. A failure's latency is infinite. A proposal that is timed again comes again."""

    def predict(self, proposals: Sequence[Proposal]) -> Sequence[float] | None:
        """A cost for each, lower being better, or None for no opinion yet."""
        return None

    def close(self) -> None:
        """Called when the search is over."""


class BoostedTrees(CostModel):
    """XGBoost over the named decisions, in a child process so that its imports stay out of this one.

    The child takes about 0.3 s to start, so a search gets it only once it has `min_samples` and has gone on
    for `patience_s`, and only with half its budget left. It works only while it is waited for, and so never
    while a kernel is being timed.
    """

    oversample = 12

    def __init__(self, min_samples: int = 32, patience_s: float = 1.5) -> None:
        self.min_samples, self.patience_s = min_samples, patience_s
        self._worker: Worker | None = None
        self._unsent: dict[int, tuple[int, Decisions, float]] = {}
        self._first: float | None = None

    def clone(self) -> BoostedTrees:
        return type(self)(self.min_samples, self.patience_s)

    def update(self, proposals: Sequence[Proposal], latencies_s: Sequence[float]) -> None:
        self._first = self._first or time.monotonic()
        for proposal, latency in zip(proposals, latencies_s):
            key = decisions_key(proposal.decisions)
            self._unsent[key] = key, proposal.decisions, latency
        if len(self._unsent) > 2 * MAX_SAMPLES:
            kept = sorted(self._unsent.values(), key=lambda sample: sample[2])
            self._unsent = {sample[0]: sample for sample in kept[:: len(kept) // MAX_SAMPLES]}

    def predict(self, proposals: Sequence[Proposal]) -> Sequence[float] | None:
        if self._worker is None:
            waited = time.monotonic() - (self._first or time.monotonic())
            if len(self._unsent) < self.min_samples or waited < self.patience_s or self.progress > 0.5:
                return None
            self._worker = Worker(Trees, self.context.rng.randrange(1 << 31))
        try:
            self._worker.call("learn", list(self._unsent.values()), timeout_s=60)
            self._unsent.clear()
            costs: list[float] | None = self._worker.call(
                "predict", [proposal.decisions for proposal in proposals], timeout_s=60
            )
        except WorkerError:
            return None
        return costs

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
