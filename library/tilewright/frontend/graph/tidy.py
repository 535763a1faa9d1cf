"""Bringing a group to its simplest form: few stages, plain indices and as few dimensions as will do.

Inputs and the result may take any shape of their size, since a call's arguments are only memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from numpy.typing import NDArray

from tilewright.frontend.graph.stages import (
    divisions,
    is_contraction,
    nodes,
    own_axes,
    points,
    readers,
    substitute,
    weights,
)
from tilewright.frontend.tensor import redirect
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Definition

MAX_INLINED_NODES = 96
At = tuple[Index, ...]
Order = tuple[tuple[int, ...], tuple[int, ...]]


class Tidied:
    """`inputs` maps each buffer that the stages read to the one that it is a view of.

    A constant in `orders` is no view: it must be given the shape there, and then that order of dimensions.
    """

    def __init__(self, group: Sequence[Definition]) -> None:
        self.stages = _inlined(group)
        written = {stage.buffer for stage in self.stages}
        self.inputs = {b: b for stage in self.stages for b in stage.reads if b not in written}
        self.orders: dict[Buffer, Order] = {}
        for buffer in list(self.inputs):
            self.order_weights(self.fit_dimensions(buffer))
        self.merge_axes()

    def accesses(self, buffer: Buffer) -> list[tuple[Definition, At]]:
        return [(stage, at) for stage in self.stages for b, at in _accesses(stage) if b is buffer]

    def reshape(self, old: Buffer, shape: Sequence[int], move: Callable[[At], Sequence[Index]]) -> Buffer:
        new = replace(old, shape=tuple(shape))

        def load(buffer: Buffer, at: At) -> Expr:
            return Load(new, tuple(move(at))) if buffer is old else Load(buffer, at)

        for n, stage in enumerate(self.stages):
            if old in stage.reads:
                self.stages[n] = redirect(stage, load)
            elif stage.buffer is old:
                self.stages[n] = replace(stage, buffer=new)
        self.inputs = {new if view is old else view: origin for view, origin in self.inputs.items()}
        return new

    def join(self, buffer: Buffer, d: int) -> Buffer:
        """Make one dimension of `d` and the next."""
        shape, low = buffer.shape, buffer.shape[d + 1]
        joined = (*shape[:d], shape[d] * low, *shape[d + 2 :])
        return self.reshape(buffer, joined, lambda at: (*at[:d], at[d] * low + at[d + 1], *at[d + 2 :]))

    def cut(self, buffer: Buffer, d: int, low: int) -> Buffer:
        shape = (*buffer.shape[:d], buffer.shape[d] // low, low, *buffer.shape[d + 1 :])
        return self.reshape(buffer, shape, lambda at: (*at[:d], at[d] // low, at[d] % low, *at[d + 1 :]))

    def fit_dimensions(self, buffer: Buffer) -> Buffer:
        """Join an input's dimensions where that cancels a division, and cut them where that frees an axis."""
        for d in reversed(range(len(buffer.shape) - 1)):
            pairs = [at[d : d + 2] for _, at in self.accesses(buffer)]
            joined = [high * buffer.shape[d + 1] + low for high, low in pairs]
            if len(divisions(*joined)) < len(divisions(*(e for pair in pairs for e in pair))):
                buffer = self.join(buffer, d)
        for d in reversed(range(len(buffer.shape))):
            while low := _low_digit([at[d] for _, at in self.accesses(buffer)], buffer.shape[d]):
                buffer = self.cut(buffer, d, low)
        return buffer

    def order_weights(self, buffer: Buffer) -> None:
        """Order the dimensions of a contraction's constant by its reduce axes, then by the rest."""
        (stage, at), *others = self.accesses(buffer)
        if others or Load(buffer, at) not in weights(stage):
            return
        axes = stage.reduce + stage.spatial
        order = sorted(range(len(at)), key=lambda d: max(map(axes.index, at[d].vars), default=-1))
        if order != sorted(order):
            self.orders[self.inputs[buffer]] = buffer.shape, tuple(order)
            self.reshape(buffer, [buffer.shape[d] for d in order], lambda at: [at[d] for d in order])

    def merge_axes(self) -> None:
        """Make one axis of two that are neighbours wherever they appear."""
        for position in range(len(self.stages)):
            for access in range(len(_accesses(self.stages[position]))):
                for d in reversed(range(len(_accesses(self.stages[position])[access][1]) - 1)):
                    if found := self.neighbours(_accesses(self.stages[position])[access][0], d):
                        self.merge(*found)

    def neighbours(self, start: Buffer, first: int) -> tuple[dict[Buffer, int], dict[Var, Var]] | None:
        """All dimensions and axes that must merge with the next if `first` of `start` does, or None."""
        dimensions, pairs, work = {start: first}, dict[Var, Var](), [start]
        while work:
            d = dimensions[buffer := work.pop()]
            for stage, at in self.accesses(buffer):
                a, b = at[d].var, at[d + 1].var
                if not (a and b) or (a.extent, b.extent) != buffer.shape[d : d + 2]:
                    return None
                if pairs.get(a) is b:
                    continue
                bare = (e for node in nodes(stage) if not isinstance(node, Load) for e in node.indices)
                if (a in stage.spatial) != (b in stage.spatial) or any({a, b} & own_axes(e) for e in bare):
                    return None
                if a is b or {a, b} & {*pairs, *pairs.values()}:
                    return None
                pairs[a] = b
                for other, where in _accesses(stage):
                    if found := [n for n, e in enumerate(where) if {a, b} & own_axes(e)]:
                        n = found[0]
                        if found != [n, n + 1] or where[n].var is not a or dimensions.get(other, n) != n:
                            return None
                        if other not in dimensions:
                            dimensions[other] = n
                            work.append(other)
        return dimensions, pairs

    def merge(self, dimensions: dict[Buffer, int], pairs: dict[Var, Var]) -> None:
        for buffer, d in dimensions.items():
            self.join(buffer, d)
        both = {a: Var(a.name, a.extent * b.extent) for a, b in pairs.items()}
        values = {a: both[a].index // b.extent for a, b in pairs.items()}
        values |= {b: both[a].index % b.extent for a, b in pairs.items()}

        def merged(axes: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple(both.get(axis, axis) for axis in axes if axis in both or axis not in values)

        self.stages = [
            replace(substitute(s, values), axes=merged(s.axes), spatial=merged(s.spatial))
            for s in self.stages
        ]


def reordered(array: NDArray[Any], order: Order | None) -> NDArray[Any]:
    return array if order is None else array.reshape(order[0]).transpose(order[1])


def _accesses(stage: Definition) -> list[tuple[Buffer, At]]:
    written = stage.buffer, tuple(axis.index for axis in stage.spatial)
    return [written, *((load.buffer, load.at) for load in stage.loads)]


def _low_digit(indices: list[Index], extent: int) -> int | None:
    """A factor of `extent` such that each index is a multiple of it plus an axis of that extent."""
    for axis, step in indices[0].terms:
        if isinstance(axis, Var) and step == 1 and axis.extent < extent and extent % axis.extent == 0:
            by = axis.extent
            if all((e % by).var and (e // by).terms and not divisions(e // by) for e in indices):
                return by
    return None


def _inlined(group: Sequence[Definition]) -> list[Definition]:
    """`group` with each map put into its one user, unless that would compute an element twice."""
    stages = list(group)

    @cache
    def size(node: Expr) -> int:
        return 1 + len(divisions(*node.indices)) + sum(map(size, node.operands))

    for position in reversed(range(len(stages) - 1)):
        producer = stages[position]
        if not (users := readers(stages).get(producer.buffer)):  # behind a condition that turned out false
            del stages[position]
            continue
        user, *others = users
        if producer.reducer or others or is_contraction(user) or points(user.axes) > producer.buffer.size:
            continue
        if sum(load.buffer is producer.buffer for load in user.loads) == 1:
            combined = _inline(producer, user)
            if size(combined.value) <= MAX_INLINED_NODES:
                stages[stages.index(user)] = combined
                del stages[position]
    return stages


def _inline(producer: Definition, user: Definition) -> Definition:
    @cache
    def load(buffer: Buffer, at: At) -> Expr:
        if buffer is producer.buffer:
            return producer.value.substitute(dict(zip(producer.spatial, at)))
        return Load(buffer, at)

    return redirect(user, load)
