"""Deciding what is stored, and in which order of dimensions.

A stage that only moves or scales elements is a view, folded into its readers' indices. Any other stage is
stored without the axes that it ignores, with its axes split until its indices need no division, and in the
order in which its main operand lies in memory. The output axes of a contraction's weights go last, so a
convolution is channels-last and what follows it stays so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.frontend.graph.stages import (
    divisions,
    is_contraction,
    nodes,
    operands,
    own_axes,
    points,
    readers,
    substitute,
    weights,
)
from tilewright.frontend.tensor import Tensor, compute, redirect, upstream
from tilewright.ir import expr, index
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Buffer, Const, Expr, IndexValue, Load, Op
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Definition

MAX_VIEW_DIVISIONS = 24


@dataclass(frozen=True)
class Graph:
    """Stages in an order that runs. `stands_for` maps their inputs and results to the tensors given."""

    stages: list[Definition]
    results: list[Buffer]
    stands_for: dict[Buffer, Buffer]


def lay_out(outputs: Sequence[Tensor]) -> Graph:
    """The stages that compute `outputs`. Each output gets a row-major buffer of its own."""
    placer, order = _Placer(), upstream(outputs)
    exact = _before_a_step(order)
    for tensor in order:
        placer.place(tensor, tensor in exact)
    results: list[Buffer] = []
    for tensor in outputs:
        results.append(placer.result(tensor, results))
    live, stages = set(results), []
    for stage in reversed(placer.stages.values()):
        if stage.buffer in live:
            live.update(stage.reads)
            stages.append(stage)
    return Graph(_suit_readers(stages[::-1], results), results, placer.stands_for)


class _Placer:
    def __init__(self) -> None:
        self.views: dict[Buffer, tuple[tuple[Var, ...], Expr]] = {}
        self.stages: dict[Buffer, Definition] = {}
        self.stands_for: dict[Buffer, Buffer] = {}
        self.by_content: dict[object, Buffer] = {}
        self.stock_axis = cache(lambda position, extent: Var("i", extent).index)

    def place(self, tensor: Tensor, exact: bool) -> None:
        if tensor.definition is None:
            axes = tuple(Var("i", extent) for extent in tensor.shape)
            stored = replace(tensor.buffer, shape=tuple(n for n in tensor.shape if n > 1))
            self.stands_for[stored] = tensor.buffer
            element: Expr = Load(stored, tuple(axis.index for axis in axes if axis.extent > 1))
        else:
            stage = redirect(tensor.definition, self.read)
            stage = stage if exact else replace(stage, value=stage.value.rewrite(_by_reciprocal))
            axes = stage.spatial
            is_view = stage.reducer is None and not tensor.ordered and _is_view(stage.value)
            element = stage.value if is_view else self.store(stage, tensor.ordered)
        self.views[tensor.buffer] = axes, element

    def read(self, buffer: Buffer, at: tuple[Index, ...]) -> Expr:
        axes, element = self.views[buffer]
        found = element.substitute(dict(zip(axes, at)))
        for axis, e in zip(axes, at):
            if axis not in element.vars and e.lookups():
                # The index no longer picks anything, but one that is out of range must still be an error.
                valid = expr.op("lt", IndexValue(e, "int64"), expr.const(axis.extent, "int64"))
                found = expr.select(valid, found, expr.const(0, found.dtype))
        return found

    def result(self, tensor: Tensor, taken: Sequence[Buffer]) -> Buffer:
        axes, element = self.views[tensor.buffer]
        row_major = index.flatten([axis.index for axis in axes], tensor.shape)
        if not (
            isinstance(element, Load)
            and element.buffer in self.stages
            and element.buffer not in taken
            and element.buffer.size == tensor.buffer.size
            and index.flatten(element.at, element.buffer.shape) == row_major
        ):
            copy = compute(tensor.shape, lambda *i: tensor[i], "copy").definition
            assert copy is not None
            element = self.store(redirect(copy, self.read), ordered=True)
        assert isinstance(element, Load)
        return element.buffer

    def store(self, stage: Definition, ordered: bool = False) -> Expr:
        """Add `stage`, and return its element in terms of its original axes."""
        used = stage.value.vars.union(stage.init.vars if stage.init else ())
        place = {a: a.index for a in stage.spatial if a.extent > 1 and (ordered or a in used)}
        spatial, over = list(place), list(stage.reduce)
        while division := _dividing_axis(stage):
            axis, by = division
            high, low = Var(f"{axis.name}o", axis.extent // by), Var(f"{axis.name}i", by)
            stage = substitute(stage, {axis: high.index * by + low.index})
            among = spatial if axis in place else over
            among[among.index(axis) : among.index(axis) + 1] = high, low
            if axis in place:
                place |= {high: place[axis] // by, low: place[axis] % by}
        stage = replace(stage, axes=(*spatial, *over), spatial=tuple(spatial))
        if not ordered:
            spatial, over = self.order(stage)
        term, factor = _scaled(stage.value) if _is_plain_sum(stage) else (stage.value, 1.0)
        if not _is_moderate(factor):
            term, factor = stage.value, 1.0
        buffer = Buffer(stage.buffer.name, tuple(axis.extent for axis in spatial), term.dtype)
        stage = replace(stage, buffer=buffer, axes=(*spatial, *over), spatial=tuple(spatial), value=term)
        buffer = buffer if ordered else self.by_content.setdefault(self.content(stage), buffer)
        self.stages.setdefault(buffer, stage)
        element = Load(buffer, tuple(place[axis] for axis in spatial))
        return element if factor == 1 else expr.op("mul", element, expr.const(factor, buffer.dtype))

    def content(self, stage: Definition) -> object:
        """Equal for stages that compute the same from the same buffers."""
        stock = substitute(stage, {a: self.stock_axis(n, a.extent) for n, a in enumerate(stage.axes)})
        return stage.buffer.shape, points(stage.reduce), stage.reducer, stock.value, stock.init

    def order(self, stage: Definition) -> tuple[list[Var], list[Var]]:
        spatial, over = list(stage.spatial), list(stage.reduce)
        data = [load for load in operands(stage) or stage.loads if not load.buffer.constant]
        if not data:
            return spatial, over
        main = max(data, key=lambda load: (points(load.vars), load.buffer in self.stages))
        address = index.flatten(main.at, main.buffer.shape)
        if len(data) == 1 or not is_contraction(stage):
            spatial = _sorted_where_known(spatial, address.coefficient)
        weighted = frozenset().union(*(load.vars for load in weights(stage)))
        spatial.sort(key=lambda axis: (axis in weighted, axis in weighted and axis not in main.vars))
        return spatial, _sorted_where_known(over, address.coefficient)


def _before_a_step(order: list[Tensor]) -> set[Tensor]:
    """The stages, back to the nearest contractions, whose last bit may decide a rounding or a test."""
    found: set[Tensor] = set()
    for tensor in reversed(order):
        if (stage := tensor.definition) is None:
            continue
        if any(_is_step(node) for node in nodes(stage)):
            found.add(tensor)
        if tensor in found and (stage.reducer != "add" or not is_contraction(stage)):
            found.update(tensor.sources)
    return found


def _is_step(node: Expr) -> bool:
    if isinstance(node, Op) and node.name in ("floor", "ceil", "round", "trunc"):
        return True
    return not is_float(node.dtype) and any(is_float(operand.dtype) for operand in node.operands)


def _by_reciprocal(node: Expr) -> Expr:
    match node:
        case Op("div", (a, Const(by)), "float32" | "float64") if 1e-30 < abs(by) < 1e30:
            return expr.op("mul", a, expr.const(1 / by, node.dtype))
    return node


def _is_moderate(factor: float) -> bool:
    """Whether a factor may move. A mask's huge one would swamp a reader that is checked on random data."""
    return 1e-8 < abs(factor) < 1e8


def _is_view(value: Expr) -> bool:
    match value:
        case Op("mul", (Load() as load, Const(by)) | (Const(by), Load() as load), "float32" | "float64"):
            return _is_moderate(by) and _is_view(load)
        case Load(_, at):
            return not value.operands and len(divisions(*at)) <= MAX_VIEW_DIVISIONS
    return isinstance(value, Const)


def _is_plain_sum(stage: Definition) -> bool:
    return stage.reducer == "add" and stage.init == expr.const(0, stage.buffer.dtype)


def _scaled(value: Expr) -> tuple[Expr, float]:
    """A product without its constant factors, and their product, which can wait until after a sum."""
    match value:
        case Op("mul", (rest, Const(number)) | (Const(number), rest), "float32" | "float64"):
            term, factor = _scaled(rest)
            return term, factor * number
        case Op("mul", (a, b), "float32" | "float64"):
            (a, first), (b, second) = _scaled(a), _scaled(b)
            return expr.op("mul", a, b), first * second
    return value, 1.0


def _dividing_axis(stage: Definition) -> tuple[Var, int] | None:
    """An axis and a factor to split it by. Part of a buffer is read as it is, if its address is linear."""
    for node in nodes(stage):
        match node:
            case Load(buffer, at) if points(node.vars) != buffer.size:
                if not divisions(index.flatten(at, buffer.shape)):
                    continue
        for atom in divisions(*node.indices):
            if (axis := atom.of.var) and axis.extent % atom.by == 0:
                return axis, atom.by
    return None


def _sorted_where_known(axes: list[Var], stride: Callable[[Var], int | None]) -> list[Var]:
    """`axes` by falling stride. Those with none keep their places."""
    strides = {axis: abs(step) for axis in axes if (step := stride(axis))}
    moved = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in strides else axis for axis in axes]


def _suit_readers(stages: list[Definition], results: list[Buffer]) -> list[Definition]:
    """Store side by side the dimensions that weights are contracted with, if the last one stays the last.

    The writer keeps the order of its loops. This is what merges the heads after attention.
    """
    users, moved, suited = readers(stages), dict[Buffer, tuple[Buffer, tuple[int, ...]]](), []

    def wanted(reader: Definition, load: Load) -> tuple[int, ...]:
        inner = [load in operands(reader) and own_axes(e) <= set(reader.reduce) for e in load.at]
        return tuple(sorted(range(len(inner)), key=lambda d: bool(weights(reader)) and inner[d]))

    def load(buffer: Buffer, at: tuple[Index, ...]) -> Expr:
        stored, order = moved.get(buffer, (buffer, range(len(at))))
        return Load(stored, tuple(at[d] for d in order))

    for stage in stages:
        buffer = stage.buffer
        stage = stage if moved.keys().isdisjoint(stage.reads) else redirect(stage, load)
        if buffer not in results:
            order, *others = {wanted(r, l) for r in users[buffer] for l in r.loads if l.buffer is buffer}
            if not others and list(order) != sorted(order) and order[-1] == max(order):
                moved[buffer] = replace(buffer, shape=tuple(buffer.shape[d] for d in order)), order
                stage = replace(
                    stage, buffer=moved[buffer][0], spatial=tuple(stage.spatial[d] for d in order)
                )
        suited.append(stage)
    return suited
