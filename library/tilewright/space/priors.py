"""Decisions drawn from a table of estimated costs, one column at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from tilewright.schedule import Schedule

SHARPNESS = 10  # an option estimated 10% slower is drawn less than half as often
FLOOR = 0.03  # and no option on offer is out of reach, as the estimates are rough
MAX_OPTIONS = 8
MAX_SLOWDOWN = 2.5
T = TypeVar("T")


class Table:
    """Rows of values with their costs. A value's weight follows the best row that it leaves possible."""

    def __init__(self, costs: Mapping[tuple[Any, ...], float]) -> None:
        self.costs = costs
        self.best = min(costs.values())

    @cached_property
    def branches(self) -> dict[Any, Table]:
        groups: dict[Any, dict[tuple[Any, ...], float]] = {}
        for row, cost in self.costs.items():
            groups.setdefault(row[0], {})[row[1:]] = cost
        tables = sorted(
            ((value, Table(rows)) for value, rows in groups.items()), key=lambda pair: pair[1].best
        )
        return dict(sorted(pair for pair in tables[:MAX_OPTIONS] if pair[1].best <= MAX_SLOWDOWN * self.best))

    def draw(self, sch: Schedule | None, label: str, names: Sequence[str]) -> tuple[tuple[Any, ...], float]:
        """A row and its cost. Without a schedule to decide, the cheapest."""
        table, row = self, []
        for name in names:
            options = tuple(table.branches)
            weights = [
                (table.best / t.best) ** SHARPNESS + FLOOR * table.best / t.best
                for t in table.branches.values()
            ]
            row.append(decide(sch, f"{label}.{name}", options, weights))
            table = table.branches[row[-1]]
        return tuple(row), table.best


def decide(sch: Schedule | None, name: str, options: Sequence[T], weights: Sequence[float]) -> T:
    """A named decision, unless there is nothing to decide or nobody to ask."""
    if sch is None or len(options) == 1:
        return options[max(range(len(options)), key=weights.__getitem__)]
    chosen: T = sch.choose(name, options, weights)
    return chosen
