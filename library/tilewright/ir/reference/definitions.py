"""One definition over its whole buffer, in bounded memory. Sums of products go through BLAS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from tilewright.ir import dtypes, expr
from tilewright.ir.expr import Const, Expr, Op, Select
from tilewright.ir.index import Div, Mod, Var
from tilewright.ir.program import Definition
from tilewright.ir.reference.operations import FUNCTIONS
from tilewright.ir.reference.values import Array, Box, Evaluator, Memory, boxes, chunks

_OPERAND = 1 << 21  # the most elements in a matrix handed to BLAS
_WINDOW = 64  # a reduction this short is stepped through, with whole arrays at each step
_EXPANSION = 3  # how many levels of a sum, and twice as many of a product, are taken apart


def compute(definition: Definition, memory: Memory) -> Array:
    buffer, reducer = definition.buffer, definition.reducer
    spatial = [axis for axis in definition.spatial if axis.extent > 1]
    reduce = [axis for axis in definition.reduce if axis.extent > 1]
    if reducer is None:
        result = _map(definition.value, spatial, memory)
    else:
        result = _map(definition.init or expr.identity(reducer, buffer.dtype), spatial, memory)
        if reducer == "add":
            for term in _terms(definition.value, _EXPANSION):
                result += _sum(term, spatial, reduce, memory)
        else:
            result = FUNCTIONS[reducer](result, _reduce(reducer, definition.value, spatial, reduce, memory))
    if dtypes.arithmetic(buffer.dtype) != buffer.dtype:
        result = memory.rounded(result, buffer.dtype)
    return np.asarray(result).reshape(buffer.shape)


def _size(axes: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in axes)


def _window(array: Array, box: Box, axes: list[Var]) -> Array:
    return array[(*(slice(box[axis].start, box[axis].stop) for axis in axes), ...)]  # type: ignore[arg-type]


def _map(value: Expr, spatial: list[Var], memory: Memory) -> Array:
    result = np.empty([axis.extent for axis in spatial], memory.held(value.dtype))
    for box in chunks(spatial):
        _window(result, box, spatial)[...] = Evaluator(memory, box)(value)
    return result


def _reduce(reducer: str, value: Expr, spatial: list[Var], reduce: list[Var], memory: Memory) -> Array:
    combine, held = FUNCTIONS[reducer], memory.held(value.dtype)
    wide = "float64" if dtypes.is_float(held) and reducer == "add" else held
    result = np.full([axis.extent for axis in spatial], expr.identity(reducer, held).value, wide)
    axes = reduce + spatial if _size(reduce) <= min(_WINDOW, _size(spatial)) else spatial + reduce
    over = tuple(map(axes.index, reduce))
    for box in chunks(axes):
        values = np.broadcast_to(Evaluator(memory, box)(value), [len(span) for span in box.values()])
        window = _window(result, box, spatial)
        combine(window, combine.reduce(values, over, wide), out=window)
    return result.astype(held, copy=False)


def _terms(value: Expr, levels: int) -> list[Expr]:
    """Values that add up to `value`, so that `a * b + c * d` is two products."""
    match value:
        case Op("add" | "sub" as name, (a, b)) if levels and any(
            isinstance(side, Op) and side.name == "mul" for side in (a, b)
        ):
            return _terms(a, levels - 1) + _terms(b if name == "add" else expr.op("neg", b), levels - 1)
    return [value]


def _factors(value: Expr, levels: int) -> list[Expr]:
    """Values whose product is `value`, if all are finite. A zeroing select moves to the likeliest factor."""
    match value:
        case Op("mul", (a, b)) if levels:
            return _factors(a, levels - 1) + _factors(b, levels - 1)
        case Op("neg", (a,)) if levels:
            first, *rest = _factors(a, levels - 1)
            return [expr.op("neg", first), *rest]
        case Op("div", (a, b), dtype) if levels and dtypes.is_float(dtype):
            first, *rest = _factors(a, levels - 1)
            return [expr.op("div", first, b), *rest]
        case Select(condition, then, Const(0) as zero) if levels and not _gathers(then):
            parts = _factors(then, levels - 1)
            first, *rest = sorted(parts, key=lambda part: _size(condition.vars - part.vars))
            return [expr.select(condition, first, zero), *rest]
    return [value]


def _gathers(value: Expr) -> bool:
    return any(i.lookups() for e in value.walk() for i in e.indices)


def _sum(value: Expr, spatial: list[Var], reduce: list[Var], memory: Memory) -> Array:
    split, outer, inner = _split_groups(value, spatial, reduce)
    factors = _factors(split, 2 * _EXPANSION)
    while len(factors) > 2:
        pairs = itertools.combinations(range(len(factors)), 2)
        i, j = min(pairs, key=lambda pair: _size(factors[pair[0]].vars | factors[pair[1]].vars))
        factors[i] = expr.op("mul", factors[i], factors[j])
        del factors[j]
    if len(factors) == 2 and inner:
        result = _contract(factors[0], factors[1], outer, inner, memory)
        if np.isfinite(result).all():  # otherwise the regrouping may have made a NaN, or lost one
            return result.reshape([axis.extent for axis in spatial])
    return _reduce("add", value, spatial, reduce, memory)


def _split_groups(value: Expr, spatial: list[Var], reduce: list[Var]) -> tuple[Expr, list[Var], list[Var]]:
    """Make two axes of one that is divided, as in `channel // group`, so that loads are linear again."""
    digits: dict[Var, list[Var]] = {}
    for atom in (atom for load in value.loads for index in load.at for atom in index.atoms()):
        if isinstance(atom, Div | Mod) and (axis := atom.of.var) and axis.extent % atom.by == 0:
            digits[axis] = [Var("high", axis.extent // atom.by), Var("low", atom.by)]
    value = value.substitute({axis: hi.index * lo.extent + lo.index for axis, (hi, lo) in digits.items()})
    outer, inner = ([d for axis in axes for d in digits.get(axis, [axis])] for axes in (spatial, reduce))
    return value, outer, inner


def _contract(a: Expr, b: Expr, spatial: list[Var], reduce: list[Var], memory: Memory) -> Array:
    result = np.zeros([axis.extent for axis in spatial], memory.held(a.dtype))
    steps = {axis: axis.extent for axis in spatial + reduce}
    for group in (a.vars, b.vars, frozenset(spatial)):
        while math.prod(steps[axis] for axis in group) > _OPERAND:
            longest = max((axis for axis in steps if axis in group), key=steps.__getitem__)
            steps[longest] = -(-steps[longest] // 2)
    for box in boxes(steps):
        evaluate, sizes = Evaluator(memory, box), [len(span) for span in box.values()]
        window = _window(result, box, spatial)
        window += _multiply(evaluate(a), evaluate(b), sizes, len(spatial))
    return result


def _multiply(a: Array, b: Array, sizes: list[int], kept: int) -> Array:
    """The sum of `a * b` over all but the first `kept` dimensions of a box of `sizes`."""
    dtype, summed = a.dtype, list(range(kept, len(sizes)))
    copies = np.asarray(math.prod(sizes[d] for d in summed if a.shape[d] == b.shape[d] == 1)).astype(dtype)
    only_a, only_b = (tuple(d for d in summed if x.shape[d] > y.shape[d]) for x, y in ((a, b), (b, a)))
    a = a.sum(only_a, dtype, keepdims=True) if only_a else a
    b = b.sum(only_b, dtype, keepdims=True) if only_b else b
    batch = [d for d in range(kept) if a.shape[d] == b.shape[d]]
    rows, columns = ([d for d in range(kept) if x.shape[d] > y.shape[d]] for x, y in ((a, b), (b, a)))
    depth = math.prod(a.shape[kept:])
    result: Array
    if not (rows and columns) and depth <= _WINDOW:
        every = list(range(len(sizes)))
        result = np.einsum(a, every, b, every, every[:kept])
        return np.asarray(result * copies)
    if dtype.kind != "f" and math.prod(max(-int(x.min()), int(x.max())) for x in (a, b)) * depth < 2**53:
        a, b = a.astype(np.float64), b.astype(np.float64)  # exact, and BLAS has no integers
    count = math.prod(a.shape[d] for d in batch)
    left = a.transpose(batch + rows + columns + summed).reshape(count, -1, depth)
    right = b.transpose(batch + summed + rows + columns).reshape(count, depth, -1)
    result = np.matmul(left, right)
    if result.dtype != dtype:
        result = result.astype(np.int64).astype(dtype)
    order = batch + rows + columns
    result = result.reshape([max(a.shape[d], b.shape[d]) for d in order])
    return np.asarray(result.transpose([order.index(d) for d in range(kept)]) * copies)
