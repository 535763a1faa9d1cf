"""Cost models: ranking proposals before any of them is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.search.trial import Decisions
from tilewright.space import Part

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
    """Ranks `oversample` proposals for each one that is built.

    This base class is the default, and has no opinion: the rules' weights already carry their cost formulas.
    """

    oversample = 3

    def update(self, proposals: Sequence[Proposal], latencies_s: Sequence[float]) -> None:
        """Learn from trials. A failure's latency is infinite. A proposal that is timed again comes again."""

    def predict(self, proposals: Sequence[Proposal]) -> Sequence[float] | None:
        """A cost for each, lower being better, or None for no opinion yet."""
        return None

    def close(self) -> None:
        """Called when the search is over."""
