"""ONNX operators that reduce: products, convolutions, pools, norms and statistics."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto

from tilewright.errors import ProgramError
from tilewright.frontend import arrays, nn, winograd
from tilewright.frontend import value as v
from tilewright.frontend.arrays import along, dimension, dimensions, elementwise, without
from tilewright.frontend.einsum import contract
from tilewright.frontend.onnx.node import Array, Node, converts
from tilewright.frontend.tensor import Axis, Tensor, compute, reduce_axis
from tilewright.frontend.value import Value
from tilewright.ir import dtypes

MAX_CUMSUM = 4096


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return nn.matmul(node[0], node[1], dtype=node[0].dtype)


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    a, c, alpha, beta = node[0], node.optional(2), node.get("alpha"), node.get("beta")
    product = nn.matmul(a, node[1], node.get("transA"), node.get("transB"), arrays.accumulator(a.dtype))

    def finish(x: Value, offset: Value | None = None) -> Value:
        x = x if alpha == 1 else x * alpha
        return (x if offset is None else x + (offset if beta == 1 else offset * beta)).astype(a.dtype)

    return elementwise(finish, product, *([c] if c and beta else []), name="add")


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    return arrays.astype(contract(node.get("equation"), node.tensors()), node[0].dtype)


def _window(node: Node, size: Sequence[int]) -> nn.Window:
    rank, mode = len(size), node.get("auto_pad")
    pads = node.get("pads", [0] * 2 * rank)
    if list(size) != node.get("kernel_shape", list(size)) or len(pads) != 2 * rank or min(pads) < 0:
        raise ProgramError(f"its kernel_shape and pads do not fit a kernel of {tuple(size)}")
    stride, dilation = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    window = nn.Window(size, stride, list(zip(pads[:rank], pads[rank:])), dilation, channels_last=False)
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        return window.same(node[0].shape[2:], odd_first=mode == "SAME_LOWER")
    if mode not in ("NOTSET", "VALID") or (mode == "VALID" and any(pads)):
        raise ProgramError(f"auto_pad {mode!r} with the pads {pads} is not supported")
    return window


@converts("Conv")
def _conv(node: Node) -> Tensor:
    x, w, known, groups = node[0], node[1], node.datum(1), node.get("group")
    window = _window(node, w.shape[2:])
    allowed = node.pooled and groups == 1  # Winograd's method spreads a NaN over its tile
    if allowed and isinstance(known, np.ndarray) and (tile := winograd.best_tile(x, known, window)):
        y = winograd.conv(x, known, window, tile, lambda array: node.constants.tensor(array, w.name))
    else:
        y = nn.conv(x, w, window, groups, arrays.accumulator(x.dtype))
    return nn.epilogue(y, node.optional(2), None, x.dtype, axis=1)


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, w, mode = node[0], node[1], node.get("auto_pad")
    window, extents = _window(node, w.shape[2:]), x.shape[2:]
    extra = node.get("output_padding", [0] * len(extents))
    same = [n * stride for n, stride in zip(extents, window.stride)] if mode.startswith("SAME") else None
    if wanted := node.get("output_shape", same):
        full = [
            (n - 1) * s + span + more for n, s, span, more in zip(extents, window.stride, window.spans, extra)
        ]
        totals = [a - b for a, b in zip(full, wanted, strict=True)]
        firsts = [max(0, total + (mode != "SAME_UPPER")) // 2 for total in totals]
        window = replace(window, pads=[(first, total - first) for first, total in zip(firsts, totals)])
    y = nn.conv_transpose(x, w, window, extra, node.get("group"), arrays.accumulator(x.dtype))
    return nn.epilogue(y, node.optional(2), None, x.dtype, axis=1)


@converts("MaxPool", "AveragePool")
def _pool(node: Node) -> Tensor:
    node.ignore("storage_order")  # it concerns the indices, which are refused
    window, op = _window(node, node.get("kernel_shape")), "max" if node.op == "MaxPool" else "avg"
    ceil = node.get("ceil_mode") and node.get("auto_pad") == "NOTSET"
    counted = bool(node.get("count_include_pad"))
    y = nn.pool(node[0], op, window, bool(ceil), counted)
    if counted and ceil:
        ends = [(n - 1) * stride + span for n, stride, span in zip(y.shape[2:], window.stride, window.spans)]
        if any(end > n + sum(pads) for end, n, pads in zip(ends, node[0].shape[2:], window.pads)):
            raise ProgramError(
                "runtimes disagree on count_include_pad for a window that hangs over the padding"
            )
    return y


def _kept(y: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`y`, a reduction of `x`, with `axes` back at extent 1."""
    return arrays.reshape(y, [1 if d in axes else n for d, n in enumerate(x.shape)])


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    x, axes = node[0], range(2, node[0].ndim)
    return _kept(arrays.reduce(x, "max" if "Max" in node.op else "mean", axes), x, axes)


# name: (what is done to each element, the reduction, what is done to the result)
_REDUCTIONS: dict[str, tuple[Callable[[Value], Value] | None, str, Callable[[Value], Value] | None]] = {
    **{f"Reduce{op.title()}": (None, op, None) for op in arrays.REDUCTIONS},
    "ReduceL1": (abs, "sum", None),
    "ReduceL2": (lambda x: x * x, "sum", v.sqrt),
    "ReduceLogSum": (None, "sum", v.log),
    "ReduceSumSquare": (lambda x: x * x, "sum", None),
}


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    (before, op, after), x = _REDUCTIONS[node.op], node[0]
    nothing = node.get("noop_with_empty_axes")
    axes = dimensions(node.ints(1, "axes") or ([] if nothing else None), x.ndim)
    y = arrays.reduce(
        elementwise(lambda a: before(arrays.wide(a)), x, name="term") if before else x, op, axes
    )
    y = arrays.astype(elementwise(after, y, name=node.stage) if after else y, x.dtype)
    return _kept(y, x, axes) if node.get("keepdims") else y


@converts("ArgMax", "ArgMin")
def _arg(node: Node) -> Tensor:
    x, last = node[0], node.get("select_last_index")
    d = dimension(node.get("axis"), x.ndim)
    best = arrays.reduce(x, node.stage[3:], d)

    def place(i: list[Axis]) -> Value:
        found = (x[i] == best[without(i, [d])]) | (x[i] != x[i])
        return v.where(found, i[d].astype("int64"), 0 if last else x.shape[d] - 1)

    y = along("max" if last else "min", x.shape, [d], place, node.stage)
    return _kept(y, x, [d]) if node.get("keepdims") else y


@converts("CumSum")
def _cumsum(node: Node) -> Tensor:
    x, (axis,), sign = node[0], node.ints(1) or [], -1 if node.get("reverse") else 1
    d = dimension(axis, x.ndim)
    if x.shape[d] > MAX_CUMSUM:
        raise ProgramError(f"it runs over {x.shape[d]} elements; the limit is {MAX_CUMSUM}")
    r = reduce_axis(x.shape[d])

    def body(*i: Axis) -> Value:
        counts = (i[d] - r) * sign >= node.get("exclusive")
        return arrays.fold("add", v.where(counts, x[(*i[:d], r, *i[d + 1 :])], 0), [r])

    return compute(x.shape, body, "cumsum")


def _from_axis(node: Node) -> range:
    return range(dimension(node.get("axis"), node[0].ndim), node[0].ndim)


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Tensor:
    return nn.softmax(node[0], _from_axis(node) if node.version < 13 else node.get("axis"), "Log" in node.op)


@converts("LayerNormalization", "RMSNormalization")
def _norm(node: Node) -> list[Tensor]:
    x, axes, epsilon, centre = node[0], _from_axis(node), node.get("epsilon"), "Layer" in node.op
    y = nn.norm(x, axes, node[1], node.optional(2), epsilon, centre)
    if not any(node.proto.output[1:]):
        return [y if centre else arrays.astype(y, node[1].dtype)]
    moments, shape = nn.moments(x, axes), [1 if d in axes else n for d, n in enumerate(x.shape)]
    mean = compute(shape, lambda *i: moments(i)[0].astype("float32"), "mean")
    return [y, mean, compute(shape, lambda *i: v.rsqrt(moments(i)[1] + epsilon).astype("float32"), "rsqrt")]


def _by_channel(node: Node, tensor: Tensor) -> Tensor:
    channels = node[0].shape[1:2] or (1,)
    return arrays.reshape(tensor, channels + (1,) * (node[0].ndim - 2))


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    scale, bias = _by_channel(node, node[1]), _by_channel(node, node[2])
    return nn.norm(node[0], range(2, node[0].ndim), scale, bias, node.get("epsilon"))


def _affine(parameters: Sequence[Array], epsilon: float) -> tuple[Array, Array]:
    """A batch norm as a factor and an offset."""
    scale, bias, mean, variance = (a.astype(np.float64) for a in parameters)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + epsilon)
        return factor, bias - mean * factor


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    node.ignore("momentum")
    x, epsilon, given = node[0], node.get("epsilon"), [node.datum(n) for n in range(1, 5)]
    if len(known := [a for a in given if isinstance(a, np.ndarray)]) == 4:
        both = (a.astype(dtypes.arithmetic(x.dtype)) for a in _affine(known, epsilon))
        factor, offset = (_by_channel(node, node.constants.tensor(a, node.proto.input[1])) for a in both)
    else:
        scale, bias, mean, variance = (_by_channel(node, node[n]) for n in range(1, 5))
        factor = elementwise(
            lambda s, var: s * v.rsqrt(arrays.wide(var) + epsilon), scale, variance, name="factor"
        )
        offset = elementwise(lambda b, m, f: b - m * f, bias, mean, factor, name="offset")
    return elementwise(lambda a, f, o: (a * f + o).astype(x.dtype), x, factor, offset, name="batch_norm")


def fold_batch_norm(conv: NodeProto, norm: NodeProto, scope: MutableMapping[str, Any]) -> NodeProto | None:
    """One convolution that does both, with its weights added to `scope`; None unless all are constants."""
    given = [scope.get(name) for name in (*norm.input[1:], *filter(None, conv.input[1:]))]
    known = [a for a in given if isinstance(a, np.ndarray)]
    settings = {a.name: a.f or a.i for a in norm.attribute if a.name != "momentum"}
    epsilon = settings.pop("epsilon", 1e-5)
    ordinary = settings.items() <= {("training_mode", 0), ("spatial", 1)} and not any(norm.output[1:])
    if not ordinary or conv.domain or norm.domain or not 5 <= len(known) == len(given):
        return None
    w, *start = known[4:]
    if w.dtype not in (np.float32, np.float64) or {a.shape for a in known if a is not w} != {w.shape[:1]}:
        return None
    factor, offset = _affine(known[:4], epsilon)
    names = [f"{norm.output[0]}\0{part}" for part in ("weight", "bias")]
    scope[names[0]] = w * factor.astype(w.dtype).reshape(-1, *[1] * (w.ndim - 1))
    scope[names[1]] = (offset + sum(start) * factor).astype(w.dtype)
    inputs = [conv.input[0], *names]
    return NodeProto(
        op_type="Conv", name=conv.name, input=inputs, output=norm.output[:1], attribute=conv.attribute
    )
