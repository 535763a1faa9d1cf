"""Operators that map, move or reduce elements, from tensors to tensors, with NumPy's meanings."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.errors import ProgramError, unknown
from tilewright.frontend import tensor as te
from tilewright.frontend.tensor import Axis, Tensor, compute, reduce_axis
from tilewright.frontend.value import Operand, Position, Value, apply, const, if_then_else, promote
from tilewright.ir import dtypes, index

T = TypeVar("T")
Pads = Sequence[tuple[int, int]]
REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


def accumulator(dtype: str) -> str:
    """The type that sums of products are kept in: float32 for half types, int32 for narrow integers."""
    return dtypes.arithmetic(dtype) if dtypes.is_float(dtype) or dtypes.BITS[dtype] >= 32 else "int32"


def result_type(*operands: str) -> str:
    """The type of a contraction's result: the operands' float type, or the integers' accumulator."""
    dtype = functools.reduce(promote, operands)
    return dtype if dtypes.is_float(dtype) else accumulator(dtype)


def wide(x: Value) -> Value:
    return x.astype(accumulator(x.dtype))


def fold(reducer: str, body: Value, axes: Sequence[Axis]) -> Value:
    """A reduction that spends no loop on an axis of extent 1."""
    return te.reduce(reducer, body, [axis for axis in axes if axis.var.extent > 1])


def narrowed(shape: Sequence[int], body: Callable[..., Value], dtype: str, name: str) -> Tensor:
    """A stage of `dtype`; where `body` has another type, that is computed in a stage before it."""
    stage = compute(shape, body, name)
    if stage.dtype == dtype:
        return stage
    return astype(compute(shape, body, f"{name}_wide"), dtype, name)


def dimension(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ProgramError(f"axis {axis} is out of range for {rank} dimension(s)")
    return axis % rank


def dimensions(axes: int | Sequence[int] | None, rank: int) -> list[int]:
    """`axes` counted from the front; all of them for None."""
    given = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    found = [dimension(axis, rank) for axis in given]
    if len(set(found)) < len(found):
        raise ProgramError(f"the axes {tuple(given)} name a dimension twice")
    return found


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        extents = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(extents) > 1:
            raise ProgramError(f"the shapes {', '.join(str(tuple(s)) for s in shapes)} do not broadcast")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def spread(shape: Sequence[int], at: Sequence[Operand]) -> list[Operand]:
    """The indices into `shape` that broadcasting pairs with `at`."""
    return [0 if extent == 1 else i for extent, i in zip(shape, at[len(at) - len(shape) :])]


def element(x: Tensor, at: Sequence[Operand]) -> Value:
    return x[spread(x.shape, at)]


def elementwise(function: Callable[..., Operand], *tensors: Tensor, name: str = "map") -> Tensor:
    """`function` of the elements of `tensors`, broadcast against each other."""
    shape = broadcast_shape(*(x.shape for x in tensors))
    return compute(shape, lambda *i: function(*(element(x, i) for x in tensors)), name)


def astype(x: Tensor, dtype: str, name: str = "cast") -> Tensor:
    return x if x.dtype == dtype else elementwise(lambda a: a.astype(dtype), x, name=name)


def broadcast_to(x: Tensor, shape: Sequence[int], name: str = "expand") -> Tensor:
    return compute(broadcast_shape(x.shape, shape), lambda *i: element(x, i), name)


def transpose(x: Tensor, axes: Sequence[int] | None = None, name: str = "transpose") -> Tensor:
    order = list(range(x.ndim))[::-1] if axes is None else dimensions(axes, x.ndim)
    if len(order) != x.ndim:
        raise ProgramError(f"the axes {tuple(order)} are no permutation of {x.ndim} dimension(s)")
    return compute(
        [x.shape[d] for d in order], lambda *i: x[[i[order.index(d)] for d in range(x.ndim)]], name
    )


def reshape(x: Tensor, shape: Sequence[int], name: str = "reshape") -> Tensor:
    if math.prod(shape) != x.buffer.size:
        raise ProgramError(f"cannot reshape {x.shape} to {tuple(shape)}")

    def body(*i: Axis) -> Value:
        return x[[Position(e) for e in index.unflatten(index.flatten([a.at for a in i], shape), x.shape)]]

    return compute(shape, body, name)


def take_ranges(x: Tensor, ranges: Sequence[range], name: str = "slice") -> Tensor:
    """The elements whose indices lie in `ranges`, one for each dimension."""
    return compute(
        [len(r) for r in ranges], lambda *i: x[[a * r.step + r.start for a, r in zip(i, ranges)]], name
    )


def concatenate(parts: Sequence[Tensor], axis: int = 0, name: str = "concat") -> Tensor:
    d = dimension(axis, parts[0].ndim)
    if len({(x.ndim, x.shape[:d], x.shape[d + 1 :]) for x in parts}) > 1:
        raise ProgramError(f"cannot join the shapes {', '.join(str(x.shape) for x in parts)} on axis {axis}")

    def pick(i: Sequence[Axis], among: Sequence[Tensor], start: int) -> Value:
        if len(among) == 1:
            return among[0][(*i[:d], i[d] - start, *i[d + 1 :])]
        half = len(among) // 2
        middle = start + sum(x.shape[d] for x in among[:half])
        return if_then_else(i[d] < middle, pick(i, among[:half], start), pick(i, among[half:], middle))

    shape = (*parts[0].shape[:d], sum(x.shape[d] for x in parts), *parts[0].shape[d + 1 :])
    return compute(shape, lambda *i: pick(i, parts, 0), name)


def within(at: Sequence[Value], shape: Sequence[int]) -> Value:
    inside = const(True, "bool")
    for i, extent in zip(at, shape):
        inside = inside & (i >= 0) & (i < extent)
    return inside


def pad(x: Tensor, pads: Pads, fill: Operand = 0, name: str = "pad") -> Tensor:
    """`x` with `fill` before and after each dimension; `x` itself where nothing is added."""
    if not any(before or after for before, after in pads):
        return x

    def body(*i: Axis) -> Value:
        at = [a - before for a, (before, _) in zip(i, pads)]
        return if_then_else(
            within(at, x.shape), x[at], fill if isinstance(fill, Value) else const(fill, x.dtype)
        )

    return compute([n + before + after for n, (before, after) in zip(x.shape, pads)], body, name)


def from_end(i: Value, extent: int) -> Value:
    """An index taken from data, counted from the end where it is negative."""
    return if_then_else(i < 0, i + extent, i) if dtypes.is_signed(i.dtype) else i


def take(x: Tensor, indices: Tensor, axis: int = 0, name: str = "gather") -> Tensor:
    d = dimension(axis, x.ndim)
    end = d + indices.ndim
    shape = x.shape[:d] + indices.shape + x.shape[d + 1 :]
    return compute(shape, lambda *i: x[(*i[:d], from_end(indices[i[d:end]], x.shape[d]), *i[end:])], name)


def along(
    reducer: str, shape: Sequence[int], axes: Sequence[int], body: Callable[[list[Axis]], Value], name: str
) -> Tensor:
    """`body` over all of `shape`, reduced along `axes`, which the result lacks."""
    over = {d: reduce_axis(shape[d], f"r{d}") for d in sorted(axes)}

    def stage(*i: Axis) -> Value:
        kept = iter(i)
        return fold(
            reducer, body([over[d] if d in over else next(kept) for d in range(len(shape))]), [*over.values()]
        )

    return compute(without(shape, axes), stage, name)


def without(items: Sequence[T], axes: Sequence[int]) -> list[T]:
    return [item for d, item in enumerate(items) if d not in axes]


def reduce(
    x: Tensor, op: str = "sum", axis: int | Sequence[int] | None = None, name: str | None = None
) -> Tensor:
    """One of `REDUCTIONS`. Sums and products of narrow integers are int32; a mean of integers truncates."""
    if op not in REDUCTIONS:
        raise ProgramError(unknown("reduction", op, REDUCTIONS))
    axes, name = dimensions(axis, x.ndim), name or op
    if op in ("max", "min"):
        return along(op, x.shape, axes, lambda at: x[at], name)
    dtype = result_type(x.dtype)
    if op != "mean" and dtype == accumulator(dtype):
        return along(REDUCTIONS[op], x.shape, axes, lambda at: wide(x[at]), name)
    total = along(REDUCTIONS[op], x.shape, axes, lambda at: wide(x[at]), "total")
    count = math.prod(x.shape[d] for d in axes)
    return elementwise(
        lambda t: (apply("div", t, count) if op == "mean" else t).astype(dtype), total, name=name
    )


def relayout(x: Tensor, source: str, target: str, name: str = "relayout") -> Tensor:
    """`x` moved between layouts such as NCHW, NHWC and NCHW16c. A block that is not full holds zeros."""
    old, new = _layout(source), _layout(target)
    if len(old) != x.ndim or any(size not in (0, n) for size, n in zip(old.values(), x.shape)):
        raise ProgramError(f"the shape {x.shape} does not fit the layout {source}")
    full = {a: n * old.get(a.lower(), 1) for a, n in zip(old, x.shape) if a.isupper()}
    if set(full) != {a for a in new if a.isupper()}:
        raise ProgramError(f"the layouts {source} and {target} have different axes")

    def body(*i: Axis) -> Value:
        given = dict(zip(new, i))
        at = {a: given[a] * new.get(a.lower(), 1) + given.get(a.lower(), 0) for a in full}
        found = x[
            [at[a.upper()] % size if size else at[a] // old.get(a.lower(), 1) for a, size in old.items()]
        ]
        return if_then_else(within([*at.values()], [*full.values()]), found, const(0, x.dtype))

    return compute([size or -(-full[a] // new.get(a.lower(), 1)) for a, size in new.items()], body, name)


def _layout(text: str) -> dict[str, int]:
    """Each letter of a layout with its block size, which is 0 for a capital."""
    parts = re.findall(r"[A-Z]|[1-9][0-9]{0,8}[a-z]", text)
    sizes = {part[-1]: int(part[:-1] or 0) for part in parts}
    if "".join(parts) != text or len(sizes) < len(parts) or any(a.upper() not in sizes for a in sizes):
        raise ProgramError(f"{text!r} is no layout: write one like NCHW, NHWC or NCHW16c")
    return sizes
