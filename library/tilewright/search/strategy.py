"""Search strategies: which decisions to try next."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.schedule import Choice, Trace
from tilewright.search.cost_model import CostModel, Proposal
from tilewright.search.trial import Candidate, Decisions, decisions_key
from tilewright.space import Mutator, Part, SpaceError
from tilewright.space.mutators import neighbours
from tilewright.space.parts import name_of

_DOUBT = 0.02  # how much a single timing is expected to flatter a candidate that leads


@dataclass(eq=False)
class Member:
    """A candidate that ran, with its latest timings."""

    candidate: Candidate
    proposal: Proposal
    timings: deque[float] = field(default_factory=lambda: deque(maxlen=4))

    @property
    def decisions(self) -> Decisions:
        return self.candidate.decisions

    @property
    def latency_s(self) -> float:
        return math.exp(sum(map(math.log, self.timings)) / len(self.timings))

    @property
    def score(self) -> float:
        return self.latency_s * (1 + _DOUBT / len(self.timings))

    @cached_property
    def trace(self) -> Trace:
        """With the options of its decisions, unless it was stored by rules that are no longer in use."""
        sch = self.proposal.schedule
        return sch.trace if sch else Trace.from_json(json.loads(self.candidate.trace))

    @cached_property
    def choices(self) -> dict[str, Choice]:
        return self.trace.choices


@dataclass
class Search:
    """What a strategy may read. It is kept up to date, between one proposal and the next too."""

    rng: random.Random
    mutators: Sequence[Mutator]
    cost_model: CostModel
    bind: Callable[[Proposal], Proposal]
    best: list[Member] = field(default_factory=list)
    """The fastest few dozen, fastest first."""
    trials: int = 0
    stalled: int = 0
    """Trials since the best last improved by more than the noise."""
    progress: float = 0.0
    """The share of the budget that is spent, where that is known."""
    barren: float = 0.0
    """Proposals in a row that gave nothing new."""
    recent: deque[Trace] = field(default_factory=lambda: deque(maxlen=96))
    """The latest schedules made, discarded ones too."""
    tried: set[int] = field(default_factory=set)

    def is_new(self, decisions: Decisions) -> bool:
        return decisions_key(decisions) not in self.tried

    def mutate(self, trace: Trace) -> Trace | None:
        """`trace` changed by one of the mutators, picked by weight among those that apply."""
        rng = self.rng
        for mutator in sorted(self.mutators, key=lambda m: rng.expovariate(max(m.weight, 1e-12))):
            if isinstance(changed := mutator.apply(trace), Trace):
                return changed
            if changed is not None:
                raise SpaceError(
                    f"mutator {name_of(mutator)} must return a Trace or None, not {changed!r:.60}"
                )
        return None

    def rank(self, proposals: Sequence[Proposal]) -> list[Proposal] | None:
        """Most promising first, or None if the cost model has no opinion."""
        costs = (
            self.cost_model.predict([self.bind(proposal) for proposal in proposals]) if proposals else None
        )
        if costs is None:
            return None
        if len(costs) != len(proposals):
            name = name_of(self.cost_model)
            raise SpaceError(f"cost model {name} gave {len(costs)} costs for {len(proposals)} proposals")
        return [proposals[n] for n in sorted(range(len(proposals)), key=costs.__getitem__)]


class SearchStrategy(Part):
    """Says which decisions to try. Repeats are skipped, and the search ends when nothing new comes."""

    def propose(self, search: Search) -> Iterable[Proposal | Decisions]:
        """Read lazily, and called again when it runs out. `{}` is a draw by the rules' own weights."""
        raise NotImplementedError(f"{type(self).__name__} must define propose(search)")


class RandomSampling(SearchStrategy):
    """Draws every decision by its weight, and learns nothing."""

    def propose(self, search: Search) -> Iterator[Proposal]:
        yield Proposal({}, "random")


class Evolution(SearchStrategy):
    """Draws by weight, breeds from the fastest, and descends from the best: more so once gains stall.

    Parents are picked by rank among many, so that one lucky timing does not steer the search.
    """

    round = 8
    _ranking = False

    def propose(self, search: Search) -> Iterator[Proposal]:
        if search.barren > 24:
            yield from self._sweep(search)
        if not search.best:
            yield from itertools.islice(self._descend(search), 1)
            yield self._explore(search)
            return
        exploring = 5 if search.trials < 32 else 0 if search.progress > 0.85 else 2
        finishing = search.progress > 0.85 or search.stalled > max(32, search.trials // 4)
        steps = list(itertools.islice(self._descend(search), self.round // 2 if finishing else 2))
        bred = self._breed(search, self.round - exploring - len(steps))
        yield from steps + bred
        for _ in range(self.round - len(steps) - len(bred)):
            yield self._explore(search)

    def _explore(self, search: Search) -> Proposal:
        """A fresh draw, or one decision changed and the later ones left to their heaviest options."""
        rng = search.rng
        trace = self._parent(search).trace if search.best else search.recent[0] if search.recent else None
        if trace is not None and rng.random() < 0.25 and (changed := search.mutate(trace)):
            before, kept = trace.named_decisions(), {}
            for name, value in changed.named_decisions().items():
                kept[name] = value
                if before.get(name) != value:
                    return Proposal(kept, "varied", greedy=True)
        return Proposal({}, "random")

    def _parent(self, search: Search) -> Member:
        width = 1.5 + 3.5 * (1 - search.progress) * min(1.0, search.trials / 64)
        return search.best[int(search.rng.expovariate(1 / width)) % len(search.best)]

    def _breed(self, search: Search, count: int) -> list[Proposal]:
        pool: dict[int, Proposal] = {}
        wanted = count * (max(1, search.cost_model.oversample) if self._ranking else 1)
        for _ in range(2 * wanted + 8):
            if len(pool) < wanted and (decisions := self._child(search)) and search.is_new(decisions):
                pool[decisions_key(decisions)] = Proposal(decisions, "evolved", greedy=True)
        ranked = search.rank(list(pool.values()))
        self._ranking = ranked is not None
        return (ranked or list(pool.values()))[:count]

    def _child(self, search: Search) -> Decisions | None:
        rng, parent = search.rng, self._parent(search)
        if rng.random() < 0.2 and (other := self._parent(search)) is not parent:
            donated = {name: value for name, value in other.decisions.items() if rng.random() < 0.5}
            return {**parent.decisions, **{n: v for n, v in donated.items() if n in parent.decisions}}
        trace = search.mutate(parent.trace)
        while trace is not None and rng.random() < 0.4:
            trace = search.mutate(trace) or trace
        return None if trace is None else trace.named_decisions()

    def _descend(self, search: Search) -> Iterator[Proposal]:
        """The untried neighbours of the best, or of the first, nearest first. The cost model has no say."""
        start = search.best[0].choices if search.best else search.recent[0].choices if search.recent else {}
        return (Proposal(step, "descent", greedy=True) for step in _steps(start, 4) if search.is_new(step))

    def _sweep(self, search: Search) -> Iterator[Proposal]:
        """When draws only repeat, every neighbour of what was made, so that a small space is covered."""
        while search.recent and search.barren:
            steps = _steps(search.recent.popleft().choices, None)
            yield from (Proposal(step, "swept") for step in steps if search.is_new(step))


def _steps(choices: dict[str, Choice], reach: int | None) -> Iterator[Decisions]:
    decisions = {name: choice.value for name, choice in choices.items()}
    # A rule's later decisions are its smaller ones, and change the meaning of no other.
    moves = [[(name, value) for value in neighbours(choices[name])[:reach]] for name in reversed(choices)]
    for move in itertools.chain.from_iterable(itertools.zip_longest(*moves)):
        if move is not None:
            yield {**decisions, move[0]: move[1]}
