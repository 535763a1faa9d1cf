"""The generator: proposes candidates for one function on one target, and learns from their trials.

The whole tuning loop is:

    candidates = generator.ask(n)
    built = generator.screen(builder.build(script, candidates))     # drops binaries seen before
    trials = [b.trial(<the runner's measurement>) if b.binary else b.trial() for b in built]
    generator.tell(trials)

until the budget ends or `generator.exhausted`; then `generator.finalists(k)` are timed again, interleaved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.program import PrimFunc
from tilewright.search.trial import Built, Candidate, Decisions, Trial
from tilewright.target import Target


@dataclass(frozen=True)
class SearchParts:
    """A user's own parts. None means the target's default.

    Each part is an object, a class that takes no arguments, or the import path of either ("package.module:Name").
    In the three lists, the text "default" stands for the whole default list.
    """

    rules: Sequence[Any] | None = None
    postprocs: Sequence[Any] | None = None
    mutators: Sequence[Any] | None = None
    space: Any = None
    cost_model: Any = None
    strategy: Any = None


class Generator:
    """`func` may be script text. `history` holds stored trials of this computation on this target: they are
    learnt from and never proposed again. `neighbours` holds traces (JSON text) or named decisions that did
    well on nearby shapes, best first: they are proposed right after the default schedule, which comes first.
    """

    exhausted: str | None
    """Why `ask` has nothing more to give, once that is so."""

    def __init__(
        self,
        func: PrimFunc | str,
        target: Target | str,
        parts: SearchParts | None = None,
        seed: int = 0,
        history: Iterable[Trial] = (),
        neighbours: Iterable[str | Decisions] = (),
    ) -> None:
        raise NotImplementedError

    def ask(self, count: int, seconds: float | None = None) -> list[Candidate]:
        """Up to `count` new candidates; fewer if exhausted or after `seconds`. Several asks may be out at once."""
        raise NotImplementedError

    def screen(self, built: Iterable[Built]) -> list[Built]:
        """`built` without the binaries seen before. Those are no trials. Only `digest` is read, not `binary`."""
        raise NotImplementedError

    def tell(self, trials: Iterable[Trial]) -> None:
        """Learn from trials, in any order. One that was told before counts as a second timing."""
        raise NotImplementedError

    @property
    def best_s(self) -> float | None:
        """The best latency so far, stored trials included."""
        raise NotImplementedError

    def finalists(self, count: int) -> list[Candidate]:
        """The best candidates of this search, best first, and then the default schedule if it ran."""
        raise NotImplementedError

    def close(self) -> None:
        """End the cost model's process."""
