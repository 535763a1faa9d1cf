"""Grouping stages into functions.

A group has one result. It joins another only if that holds all readers of the result, so groups never form
a cycle. There are three kinds of stage: maps, contractions, and statistics (other reductions, and maps of
them). The rules run in turn, each from the last stage to the first.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontend.graph.stages import is_contraction, nodes, points, readers, weights
from tilewright.ir.expr import TRANSCENDENTALS, Buffer, Op
from tilewright.ir.index import Var
from tilewright.ir.program import Definition

MAX_STAGES = 48
Group = list[Definition]


def fuse(stages: Sequence[Definition], results: Sequence[Buffer]) -> list[Group]:
    """Groups in an order that runs, each with its stages in order and its result last."""
    rules, users = _Rules(stages), readers(stages)
    position = {stage: n for n, stage in enumerate(stages)}
    home = {stage: [stage] for stage in stages}
    for rule in (rules.maps, rules.epilogue, rules.rows, rules.row_products, rules.prologue):
        for stage in reversed(stages):
            if stage.buffer in results or home[stage][-1] is not stage:
                continue
            source, target = home[stage], home[users[stage.buffer][0]]
            if any(home[user] is not target for user in users[stage.buffer]):
                continue
            if len(source) + len(target) > MAX_STAGES:
                continue
            merged = sorted(source + target, key=position.__getitem__)
            if rule(source, target, merged) and not rules.nests_gathers(merged):
                home.update(dict.fromkeys(merged, merged))
    return [home[stage] for stage in stages if home[stage][-1] is stage]


class _Rules:
    """Each rule says whether `source` should join `target`, which reads it, to make `merged`."""

    def __init__(self, stages: Sequence[Definition]) -> None:
        self.heavy = set(filter(is_contraction, stages))
        self.row_counts: dict[Definition, set[int]] = {}
        self.gather_depths: dict[Definition, int] = {}
        statistics: set[Buffer] = set()
        depths: dict[Buffer, int] = {}
        for stage in stages:
            depths[stage.buffer] = max((depths.get(b, 0) for b in stage.reads), default=0) + _gathers(stage)
            if _gathers(stage):
                self.gather_depths[stage] = depths[stage.buffer]
            size = stage.buffer.size
            sizes = set() if stage in self.heavy else {b.size for b in stage.reads if b in statistics}
            reduces = stage.reducer is not None and stage not in self.heavy
            self.row_counts[stage] = {size} if reduces else {n for n in sizes if n < size}
            if reduces or size in sizes:
                statistics.add(stage.buffer)

    def nests_gathers(self, group: Group) -> bool:
        """Whether one gather may feed another. Inlined, a chain of them would grow exponentially."""
        return len({self.gather_depths[stage] for stage in group if stage in self.gather_depths}) > 1

    def rows_of(self, group: Group) -> set[int]:
        """The sizes of the statistics that `group` makes or broadcasts."""
        return set().union(*(self.row_counts[stage] for stage in group))

    def maps(self, source: Group, target: Group, merged: Group) -> bool:
        """Maps that pass element to element."""
        return _only_maps(merged) and _in_step(source[-1], target) and len(self.rows_of(merged)) < 2

    def epilogue(self, source: Group, target: Group, merged: Group) -> bool:
        """A contraction and the maps after it."""
        free = _only_maps(target) and not self.rows_of(target)
        return source[-1] in self.heavy and free and _in_step(source[-1], target)

    def rows(self, source: Group, target: Group, merged: Group) -> bool:
        """Statistics and maps that can be done a row at a time: softmax and the norms."""
        return self.heavy.isdisjoint(merged) and self.by_rows(merged)

    def row_products(self, source: Group, target: Group, merged: Group) -> bool:
        """Such rows with the contractions that make and use them, if those have no weights: attention."""
        heavy = self.heavy.intersection(merged)
        return len(heavy) <= 2 and not any(map(weights, heavy)) and self.by_rows(merged)

    def prologue(self, source: Group, target: Group, merged: Group) -> bool:
        """Cheap maps before a contraction, such as padding and casts, and any maps before maps."""
        if not _only_maps(source) or self.rows_of(source):
            return False
        users = [stage for stage in target if source[-1].buffer in stage.reads]
        return _only_maps(target) or (self.heavy.issuperset(users) and all(map(_is_cheap, source)))

    def by_rows(self, group: Group) -> bool:
        counts = self.rows_of(group)
        return len(counts) == 1 and counts == {points(a for a in group[-1].spatial if _spans(a, group))}


def _only_maps(group: Group) -> bool:
    return all(stage.reducer is None for stage in group)


def _gathers(stage: Definition) -> bool:
    return any(load.operands for load in stage.loads)


def _is_cheap(stage: Definition) -> bool:
    costly = any(isinstance(node, Op) and node.name in TRANSCENDENTALS for node in nodes(stage))
    return not costly and not _gathers(stage)


def _in_step(producer: Definition, group: Group) -> bool:
    """Whether each stage of `group` that reads `producer` uses one of its elements for each of its own."""
    return all(
        stage.buffer.size == producer.buffer.size and {e.var for e in load.at} == set(stage.spatial)
        for stage in group
        for load in stage.loads
        if load.buffer is producer.buffer
    )


def _spans(axis: Var, group: Group) -> bool:
    """Whether one step of the result's `axis` needs just one step of an axis of every stage in `group`."""
    inside = {stage.buffer: stage for stage in group}
    follows = {group[-1]: axis}
    for stage in reversed(group):
        for load in stage.loads:
            if producer := inside.get(load.buffer):
                found = [a for a, e in zip(producer.spatial, load.at) if e.var is follows[stage]]
                if len(found) != 1 or follows.setdefault(producer, found[0]) is not found[0]:
                    return False
    return True
