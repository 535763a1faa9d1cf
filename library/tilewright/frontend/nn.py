"""The operators of neural networks, from tensors to tensors. The catalogue and ONNX both use these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilewright.errors import ProgramError, unknown
from tilewright.frontend import arrays
from tilewright.frontend import value as v
from tilewright.frontend.arrays import along, element, fold, narrowed, wide, without
from tilewright.frontend.tensor import Axis, Tensor, compute, reduce_axis
from tilewright.frontend.value import Value
from tilewright.ir import dtypes

T = TypeVar("T")

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: v.maximum(x, 0),
    "relu6": lambda x: v.clip(x, 0, 6),
    "gelu": lambda x: x * 0.5 * (1 + v.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * 0.5 * (1 + v.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi))),
    "hardswish": lambda x: x * v.clip(x * (1 / 6) + 0.5, 0, 1),
    "sigmoid": v.sigmoid,
    "silu": lambda x: x * v.sigmoid(x),
    "tanh": v.tanh,
}


def _real(x: Tensor, what: str) -> None:
    if not dtypes.is_float(x.dtype):
        raise ProgramError(f"{what} takes a float type, not {x.dtype}")


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: str | None = None,
    name: str = "matmul",
) -> Tensor:
    """`np.matmul`, as `dtype` if one is given."""
    if not a.ndim or not b.ndim:
        raise ProgramError(f"matmul takes no scalar, but the shapes are {a.shape} and {b.shape}")
    inner_a = a.ndim - 2 if transpose_a and a.ndim > 1 else a.ndim - 1
    inner_b = b.ndim - 1 if transpose_b or b.ndim == 1 else b.ndim - 2
    if a.shape[inner_a] != b.shape[inner_b]:
        raise ProgramError(f"matmul cannot multiply the shapes {a.shape} and {b.shape}")
    batch = arrays.broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = without(a.shape, [inner_a])[-1:], without(b.shape, [inner_b])[-1:]
    k = reduce_axis(a.shape[inner_a])
    natural = arrays.result_type(a.dtype, b.dtype)

    def factor(x: Tensor, inner: int, i: Sequence[Axis], own: Sequence[Axis]) -> Value:
        at = [*arrays.spread(x.shape[:-2], i[: len(batch)]), *own]
        return x[(*at[:inner], k, *at[inner:])].astype(arrays.accumulator(natural))

    def body(*i: Axis) -> Value:
        split = len(batch) + len(rows)
        return fold(
            "add", factor(a, inner_a, i, i[len(batch) : split]) * factor(b, inner_b, i, i[split:]), [k]
        )

    return narrowed((*batch, *rows, *columns), body, dtype or natural, name)


def epilogue(x: Tensor, bias: Tensor | None, activation: str | None, dtype: str, axis: int = -1) -> Tensor:
    """`activation(x + bias)` as `dtype`, with `bias` along `axis`."""
    if activation is not None and activation not in ACTIVATIONS:
        raise ProgramError(unknown("activation", activation, ACTIVATIONS))
    if activation not in (None, "relu", "relu6"):
        _real(x, activation)
    biased = x
    if bias is not None:
        if bias.shape != (x.shape[axis],):
            raise ProgramError(f"the bias has the shape {bias.shape}, not {(x.shape[axis],)}")
        kept = x.dtype if activation else dtype
        biased = compute(x.shape, lambda *i: (x[i] + bias[i[axis]]).astype(kept), "add")
    if activation is None:
        return arrays.astype(biased, dtype, "out")
    return compute(x.shape, lambda *i: ACTIVATIONS[activation](biased[i]).astype(dtype), activation)


@dataclass(frozen=True)
class Window:
    """A sliding window: each field has an entry for each spatial dimension."""

    size: Sequence[int]
    stride: Sequence[int]
    pads: arrays.Pads
    dilation: Sequence[int]
    channels_last: bool = True

    def __post_init__(self) -> None:
        if len({len(self.size), len(self.stride), len(self.pads), len(self.dilation)}) > 1:
            raise ProgramError("kernel, stride, padding and dilation must cover the same dimensions")
        if min((*self.size, *self.stride, *self.dilation), default=0) < 1:
            raise ProgramError("kernel, stride and dilation must be at least 1")

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation)]

    def split(self, items: Sequence[T]) -> tuple[T, Sequence[T], T]:
        """The batch, the spatial part and the channel of a shape or of an element's indices."""
        if len(items) != len(self.size) + 2:
            raise ProgramError(
                f"a {len(self.size)}-D window needs {len(self.size) + 2} dimensions, not {len(items)}"
            )
        return (items[0], items[1:-1], items[-1]) if self.channels_last else (items[0], items[2:], items[1])

    def join(self, batch: T, spatial: Sequence[T], channel: T) -> tuple[T, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def outputs(self, extents: Sequence[int], ceil: bool = False) -> list[int]:
        """How many windows fit. With `ceil`, the last may hang over, if it starts before the end padding."""
        counts = []
        for n, span, stride, (before, after) in zip(extents, self.spans, self.stride, self.pads):
            whole, rest = divmod(n + before + after - span, stride)
            counts.append(whole + 1 + (ceil and rest > 0 and (whole + 1) * stride < n + before))
            if counts[-1] < 1:
                raise ProgramError(
                    f"a window that spans {span} does not fit an extent of {n + before + after}"
                )
        return counts

    def same(self, extents: Sequence[int], odd_first: bool = False) -> Window:
        """This window, padded so that there are `ceil(extent / stride)` outputs."""
        totals = [max(0, (n - 1) // s * s + span - n) for n, s, span in zip(extents, self.stride, self.spans)]
        return replace(self, pads=[((t + odd_first) // 2, t - (t + odd_first) // 2) for t in totals])

    def axes(self) -> list[Axis]:
        return [reduce_axis(size, f"r{d}") for d, size in enumerate(self.size)]

    def at(self, outputs: Sequence[Axis], taps: Sequence[Axis]) -> list[Value]:
        return [
            o * stride + r * step for o, r, stride, step in zip(outputs, taps, self.stride, self.dilation)
        ]

    def padded(self, x: Tensor, pads: arrays.Pads, fill: dtypes.Number = 0) -> Tensor:
        return arrays.pad(x, self.join((0, 0), pads, (0, 0)), fill)


def conv(x: Tensor, w: Tensor, window: Window, groups: int = 1, dtype: str | None = None) -> Tensor:
    """Cross-correlation. `w` is (*kernel, in/groups, out) channels last, else (out, in/groups, *kernel)."""
    batch, extents, channels = window.split(x.shape)
    depth, filters = w.shape[-2:] if window.channels_last else w.shape[1::-1]
    if depth * groups != channels or filters % groups:
        raise ProgramError(f"weights {w.shape} in {groups} group(s) do not fit {channels} input channel(s)")
    source, taps, c = window.padded(x, window.pads), window.axes(), reduce_axis(depth, "rc")
    natural = arrays.result_type(x.dtype, w.dtype)
    total = arrays.accumulator(natural)

    def body(*i: Axis) -> Value:
        n, o, f = window.split(i)
        pixel = source[window.join(n, window.at(o, taps), f // (filters // groups) * depth + c)]
        weight = w[(*taps, c, f) if window.channels_last else (f, c, *taps)]
        return fold(
            "add",
            pixel.astype(total) * weight.astype(total),
            [*taps, c] if window.channels_last else [c, *taps],
        )

    return narrowed(window.join(batch, window.outputs(extents), filters), body, dtype or natural, "conv")


def conv_transpose(
    x: Tensor, w: Tensor, window: Window, extra: Sequence[int], groups: int = 1, dtype: str | None = None
) -> Tensor:
    """The gradient of `conv`, with `extra` more outputs at each end.

    `w` is (*kernel, in, out / groups) channels last, else (in, out / groups, *kernel).
    """
    batch, extents, channels = window.split(x.shape)
    inputs, width = w.shape[-2:] if window.channels_last else w.shape[:2]
    if inputs != channels or channels % groups:
        raise ProgramError(f"weights {w.shape} in {groups} group(s) do not fit {channels} input channel(s)")
    outputs, pads, shifts = [], [], []
    for n, span, stride, (before, after), more in zip(
        extents, window.spans, window.stride, window.pads, extra
    ):
        outputs.append((n - 1) * stride + span - before - after + more)
        left = max(0, -((before - span + 1) // stride))
        pads.append((left, max(0, (outputs[-1] - 1 + before) // stride - n + 1)))
        shifts.append(before - span + 1 + left * stride)
    source, taps, c = window.padded(x, pads), window.axes(), reduce_axis(channels // groups, "rc")
    natural = arrays.result_type(x.dtype, w.dtype)
    total = arrays.accumulator(natural)

    def body(*i: Axis) -> Value:
        n, outer, f = window.split(i)
        channel = f // width * (channels // groups) + c
        hit, at = v.const(True, "bool"), []
        for o, r, stride, step, shift in zip(outer, taps, window.stride, window.dilation, shifts):
            hit = hit & ((o + r * step + shift) % stride == 0)
            at.append((o + r * step + shift) // stride)
        pixel = v.if_then_else(hit, source[window.join(n, at, channel)].astype(total), 0)
        flipped = [size - 1 - r for size, r in zip(window.size, taps)]
        weight = w[(*flipped, channel, f % width) if window.channels_last else (channel, f % width, *flipped)]
        return fold("add", pixel * weight.astype(total), [*taps, c] if window.channels_last else [c, *taps])

    return narrowed(window.join(batch, outputs, width * groups), body, dtype or natural, "conv_transpose")


def pool(x: Tensor, op: str, window: Window, ceil: bool = False, count_padding: bool = True) -> Tensor:
    """The "max" or the "avg" of each window. The average of integers truncates."""
    batch, extents, channels = window.split(x.shape)
    outputs = window.outputs(extents, ceil)
    pads = [
        (before, max(after, (count - 1) * stride + span - n - before))
        for n, count, span, stride, (before, after) in zip(
            extents, outputs, window.spans, window.stride, window.pads
        )
    ]
    source, taps = window.padded(x, pads, dtypes.limits(x.dtype)[0] if op == "max" else 0), window.axes()
    shape = window.join(batch, outputs, channels)

    def tap(i: Sequence[Axis]) -> Value:
        n, o, c = window.split(i)
        return source[window.join(n, window.at(o, taps), c)]

    if op == "max":
        return compute(shape, lambda *i: fold("max", tap(i), taps), "max_pool")
    total = compute(shape, lambda *i: fold("add", wide(tap(i)), taps), "total")

    def average(*i: Axis) -> Value:
        at = window.at(window.split(i)[1], taps)
        if count_padding:
            inside = arrays.within(at, [n + sum(both) for n, both in zip(extents, window.pads)])
        else:
            inside = arrays.within([a - before for a, (before, _) in zip(at, pads)], extents)
        count = fold("add", inside.astype(total.dtype), taps) if inside.node.vars else math.prod(window.size)
        return v.apply("div", total[i], count).astype(x.dtype)

    return compute(shape, average, "avg_pool")


def softmax(x: Tensor, axis: int | Sequence[int] = -1, log: bool = False) -> Tensor:
    _real(x, "softmax")
    axes = arrays.dimensions(axis, x.ndim)
    peak = along("max", x.shape, axes, lambda i: wide(x[i]), "peak")
    weights = compute(x.shape, lambda *i: v.exp(x[i] - peak[without(i, axes)]), "exp")
    total = along("add", x.shape, axes, lambda i: weights[i], "total")

    def body(*i: Axis) -> Value:
        row = without(i, axes)
        return (x[i] - peak[row] - v.log(total[row]) if log else weights[i] / total[row]).astype(x.dtype)

    return compute(x.shape, body, "log_softmax" if log else "softmax")


def moments(
    x: Tensor, axes: Sequence[int], centre: bool = True
) -> Callable[[Sequence[Axis]], tuple[Value, Value]]:
    """A function from an element's indices to the mean and the variance along `axes`, in two passes."""
    _real(x, "a norm")
    share = 1 / math.prod(x.shape[d] for d in axes)
    total = along("add", x.shape, axes, lambda i: wide(x[i]), "total")

    def mean(i: Sequence[Axis]) -> Value:
        return total[without(i, axes)] * share

    squares = along(
        "add", x.shape, axes, lambda i: (x[i] - mean(i) if centre else wide(x[i])) ** 2, "squares"
    )
    return lambda i: (mean(i), squares[without(i, axes)] * share)


def norm(
    x: Tensor,
    axes: Sequence[int],
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centre: bool = True,
) -> Tensor:
    """Layer norm along `axes`, or without `centre`, RMS norm. `scale` and `bias` are broadcast to `x`."""
    statistics = moments(x, axes, centre)
    if arrays.broadcast_shape(*(t.shape for t in (x, scale, bias) if t)) != x.shape:
        raise ProgramError(f"the scale and the bias must broadcast to the shape {x.shape}")

    def body(*i: Axis) -> Value:
        mean, variance = statistics(i)
        y = (x[i] - mean if centre else x[i]) * v.rsqrt(variance + epsilon)
        y = y * element(scale, i) if scale else y
        return (y + element(bias, i) if bias else y).astype(x.dtype)

    return compute(x.shape, body, "layer_norm" if centre else "rms_norm")


def attention(
    q: Tensor, k: Tensor, values: Tensor, scale: float | None = None, causal: bool = False
) -> Tensor:
    """`softmax(q @ k.T * scale) @ values`. If `causal`, query `i` sees the keys up to `i`."""
    _real(q, "attention")
    scores = matmul(q, k, transpose_b=True, dtype=arrays.accumulator(q.dtype), name="scores")
    factor = q.shape[-1] ** -0.5 if scale is None else scale

    def scaled(*i: Axis) -> Value:
        return v.if_then_else(i[-1] <= i[-2] if causal else True, scores[i] * factor, -math.inf)

    return matmul(softmax(compute(scores.shape, scaled, "scaled")), values, dtype=q.dtype, name="attention")
