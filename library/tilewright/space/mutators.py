"""The default mutators. Each changes one named decision, whatever rule or target it came from."""

from __future__ import annotations

import math
import random
from functools import cached_property
from typing import Any

from tilewright.schedule import Choice, Trace
from tilewright.schedule.sampling import divisors
from tilewright.schedule.trace import distance
from tilewright.space.parts import Mutator


class _OneDecision(Mutator):
    """Picks a decision that it `suits`, and gives it another value."""

    def suits(self, name: str, choice: Choice) -> bool:
        return len(choice.options) > 1 and not name.startswith("SampleComputeLocation#")

    def another(self, choice: Choice) -> Any:
        raise NotImplementedError

    @cached_property
    def _own_rng(self) -> random.Random:
        return random.Random(0)

    @property
    def rng(self) -> random.Random:
        return self.context.rng if hasattr(self, "context") else self._own_rng

    def apply(self, trace: Trace) -> Trace | None:
        suited = [(name, choice) for name, choice in trace.choices.items() if self.suits(name, choice)]
        if not suited:
            return None
        odds = [math.log2(max(2, len(choice.options))) for _, choice in suited]
        [(name, choice)] = self.rng.choices(suited, odds)
        value = self.another(choice)
        return None if value is None else trace.with_choice(name, value)


class MutateNeighbour(_OneDecision):
    """Takes an option close to the present one."""

    def another(self, choice: Choice) -> Any:
        near = neighbours(choice)[:4]
        return self.rng.choices(near, [4, 4, 1, 1][: len(near)])[0] if near else None


class MutateRedraw(_OneDecision):
    """Draws another option, by weights that are flattened since the formula behind them may be wrong."""

    def another(self, choice: Choice) -> Any:
        others = [pair for pair in zip(choice.options, choice.weights) if pair[0] != choice.value and pair[1]]
        return self.rng.choices(others, [math.sqrt(weight) for _, weight in others])[0][0] if others else None


class MutateTileSize(_OneDecision):
    """Moves a factor from one level of a perfect tile to another."""

    def suits(self, name: str, choice: Choice) -> bool:
        return name.startswith("SamplePerfectTile#") and len(choice.value) > 1 and max(choice.value) > 1

    def another(self, choice: Choice) -> Any:
        return self.rng.choice(neighbours(choice))


class MutateComputeLocation(MutateRedraw):
    """Picks another place to compute a block at."""

    weight = 0.3

    def suits(self, name: str, choice: Choice) -> bool:
        return name.startswith("SampleComputeLocation#") and len(choice.options) > 1


def mutators() -> list[Mutator]:
    return [MutateNeighbour(), MutateRedraw(), MutateTileSize(), MutateComputeLocation()]


def neighbours(choice: Choice) -> list[Any]:
    """The other values of a decision, nearest first. An option of no weight is not among them."""
    value = choice.value
    if choice.options:
        others = [pair for pair in zip(choice.options, choice.weights) if pair[0] != value and pair[1]]
        return [option for option, _ in sorted(others, key=lambda pair: (distance(pair[0], value), -pair[1]))]
    if not (isinstance(value, tuple) and all(isinstance(factor, int) and factor > 0 for factor in value)):
        return []
    moves = [
        (factor, source, sink)
        for source, size in enumerate(value)
        for factor in divisors(size)[1:]
        for sink in range(len(value))
        if sink != source
    ]
    return [
        tuple(n // factor if at == source else n * factor if at == sink else n for at, n in enumerate(value))
        for factor, source, sink in sorted(moves)
    ]
