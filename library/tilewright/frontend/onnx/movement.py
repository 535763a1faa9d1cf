"""ONNX operators that move elements."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tilewright.errors import ProgramError
from tilewright.frontend import arrays
from tilewright.frontend import value as v
from tilewright.frontend.arrays import dimension, dimensions, from_end, without
from tilewright.frontend.onnx.node import Datum, Node, converts
from tilewright.frontend.tensor import Axis, Tensor, compute
from tilewright.frontend.value import Value
from tilewright.ir import dtypes


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x, literal = node[0], node.get("allowzero")
    shape = [x.shape[d] if n == 0 and not literal else n for d, n in enumerate(node.ints(1) or [])]
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0 and x.buffer.size % rest == 0:
        shape[shape.index(-1)] = x.buffer.size // rest
    return arrays.reshape(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis")
    cut = axis if axis == x.ndim else dimension(axis, x.ndim)
    return arrays.reshape(x, (math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.ints(1, "axes")
    gone = [d for d, n in enumerate(x.shape) if n == 1] if axes is None else dimensions(axes, x.ndim)
    return arrays.reshape(x, without(x.shape, gone))


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, axes = node[0], node.ints(1, "axes") or []
    new, old = dimensions(axes, x.ndim + len(axes)), iter(x.shape)
    return arrays.reshape(x, [1 if d in new else next(old) for d in range(x.ndim + len(axes))])


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    return arrays.transpose(node[0], node.get("perm"))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    return arrays.broadcast_to(node[0], node.ints(1) or [])


@converts("Tile")
def _tile(node: Node) -> Tensor:
    x = node[0]
    shape = [n * count for n, count in zip(x.shape, node.ints(1) or [], strict=True)]
    return compute(shape, lambda *i: x[[a % n for a, n in zip(i, x.shape)]], "tile")


@converts("Slice")
def _slice(node: Node) -> Datum:
    x, starts, ends = node[0], node.ints(1, "starts") or [], node.ints(2, "ends") or []
    axes = dimensions(node.ints(3, "axes") or range(len(starts)), x.ndim)
    ranges = [range(n) for n in x.shape]
    for d, start, end, step in zip(axes, starts, ends, node.ints(4) or [1] * len(axes), strict=True):
        ranges[d] = ranges[d][max(start, -x.shape[d]) : end : step]
    return _part(x, ranges)


def _part(x: Tensor, ranges: list[range]) -> Datum:
    """An empty part is a constant, which a concatenation can drop."""
    shape = [len(r) for r in ranges]
    return arrays.take_ranges(x, ranges) if all(shape) else np.empty(shape, dtypes.numpy_dtype(x.dtype))


@converts("Split")
def _split(node: Node) -> list[Datum]:
    x, count = node[0], node.get("num_outputs", len(node.proto.output))
    d = dimension(node.get("axis"), x.ndim)
    n, each = x.shape[d], -(-x.shape[d] // count)
    sizes = node.ints(1, "split") or [max(0, min(each, n - k * each)) for k in range(count)]
    if sum(sizes) != n or min(sizes) < 0:
        raise ProgramError(f"the parts {sizes} do not add up to {n}")
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_part(x, [range(*b) if e == d else range(m) for e, m in enumerate(x.shape)]) for b in bounds]


@converts("Concat")
def _concat(node: Node) -> Tensor:
    data = [node.datum(n) for n in range(len(node.inputs))]
    parts = [node[n] for n, datum in enumerate(data) if datum is None or 0 not in datum.shape]
    return arrays.concatenate(parts, node.get("axis"))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, mode, amounts = node[0], node.get("mode"), node.ints(1, "pads") or []
    axes = dimensions(node.ints(3), x.ndim)
    given = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    pads = [given.get(d, (0, 0)) for d in range(x.ndim)]
    fill = node.optional(2)
    if mode == "constant":
        return arrays.pad(x, pads, fill[[0] * fill.ndim] if fill else node.get("value", 0))
    if min(amounts, default=0) < 0 or mode not in ("edge", "wrap", "reflect"):
        raise ProgramError(f"the mode {mode!r} with the pads {amounts} is not supported")

    def source(i: Value, n: int) -> v.Operand:
        if mode == "reflect" and n > 1:
            return v.minimum(i % (2 * n - 2), 2 * n - 2 - i % (2 * n - 2)) % n
        return i % n if mode == "wrap" else v.clip(i, 0, n - 1)

    def body(*i: Axis) -> Value:
        return x[[source(a - pad[0], n) if any(pad) else a for a, pad, n in zip(i, pads, x.shape)]]

    return compute([n + sum(pad) for n, pad in zip(x.shape, pads)], body, "pad")


def _check_indices(node: Node, extents: int | tuple[int, ...]) -> None:
    indices = node.datum(1)
    if isinstance(indices, np.ndarray) and ((indices < -np.array(extents)) | (indices >= extents)).any():
        raise ProgramError(f"its constant indices are out of range for an extent of {extents}")


@converts("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node[0], node.datum(1)
    d = dimension(node.get("axis"), x.ndim)
    _check_indices(node, x.shape[d])
    if isinstance(indices, np.ndarray) and indices.size:
        flat = indices.ravel() % x.shape[d]
        if len(steps := np.unique(np.diff(flat))) < 2 and steps.all():  # evenly spaced, so a view
            step = int(steps[0]) if len(steps) else 1
            run = range(int(flat[0]), int(flat[-1]) + step, step)
            part = arrays.take_ranges(x, [run if e == d else range(n) for e, n in enumerate(x.shape)])
            return arrays.reshape(part, x.shape[:d] + indices.shape + x.shape[d + 1 :])
    return arrays.take(x, node[1], d)


@converts("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x, indices = node[0], node[1]
    d = dimension(node.get("axis"), x.ndim)
    _check_indices(node, x.shape[d])
    if any(m > n for m, n in without(list(zip(indices.shape, x.shape, strict=True)), [d])):
        raise ProgramError(f"the indices' shape {indices.shape} does not fit {x.shape}")
    return compute(
        indices.shape, lambda *i: x[(*i[:d], from_end(indices[i], x.shape[d]), *i[d + 1 :])], "gather"
    )


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, indices, shared = node[0], node[1], node.get("batch_dims", 0)
    *lead, depth = indices.shape
    if indices.shape[:shared] != x.shape[:shared] or shared + depth > x.ndim:
        raise ProgramError(f"the indices' shape {indices.shape} does not fit {x.shape}")
    _check_indices(node, x.shape[shared : shared + depth])

    def body(*i: Axis) -> Value:
        picked = [from_end(indices[(*i[: len(lead)], k)], x.shape[shared + k]) for k in range(depth)]
        return x[(*i[:shared], *picked, *i[len(lead) :])]

    return compute((*lead, *x.shape[shared + depth :]), body, "gather")


@converts("Trilu")
def _trilu(node: Node) -> Tensor:
    x, (k,), sign = node[0], node.ints(1) or [0], 1 if node.get("upper") else -1
    zero = v.const(0, x.dtype)
    return compute(x.shape, lambda *i: v.where((i[-1] - i[-2] - k) * sign >= 0, x[i], zero), "trilu")
