"""`tw.ops`: common operators by their sizes. Each gives a PrimFunc whose last parameter is the result.

Half types accumulate in float32 and are rounded once. Products of narrow integers give int32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ProgramError, unknown
from tilewright.frontend import arrays, nn
from tilewright.frontend.catalogue import Body, Operator, operator
from tilewright.frontend.tensor import Tensor, placeholder

Sizes = int | Sequence[int]
Padding = Sizes | str
Params = list[Tensor | None]


@operator
def matmul(
    m: int,
    n: int,
    k: int,
    dtype: str = "float32",
    b_dtype: str | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Params:
    """C[m, n] = A[m, k] @ B[k, n]. A transposed operand is A[k, m] or B[n, k]."""
    return _matmul((), m, n, k, dtype, b_dtype, out_dtype, transpose_a, transpose_b)


@operator
def batch_matmul(
    b: int,
    m: int,
    n: int,
    k: int,
    dtype: str = "float32",
    b_dtype: str | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Params:
    """C[b, m, n] = A[b, m, k] @ B[b, k, n]."""
    return _matmul((b,), m, n, k, dtype, b_dtype, out_dtype, transpose_a, transpose_b)


def _matmul(
    batch: tuple[int, ...],
    m: int,
    n: int,
    k: int,
    dtype: str,
    other: str | None,
    out: str | None,
    *flip: bool,
) -> Params:
    a = placeholder((*batch, k, m) if flip[0] else (*batch, m, k), dtype, "A")
    b = placeholder((*batch, n, k) if flip[1] else (*batch, k, n), other or dtype, "B")
    return [a, b, nn.matmul(a, b, flip[0], flip[1], out, "C")]


@operator
def dense(
    m: int,
    n: int,
    k: int,
    bias: bool = True,
    activation: str | None = None,
    dtype: str = "float32",
    w_dtype: str | None = None,
    out_dtype: str | None = None,
) -> Params:
    """activation(X[m, k] @ W[n, k].T + bias[n])."""
    x, w = placeholder((m, k), dtype, "X"), placeholder((n, k), w_dtype or dtype, "W")
    natural = arrays.result_type(x.dtype, w.dtype)
    offset = placeholder(n, natural, "bias") if bias else None
    product = nn.matmul(x, w, transpose_b=True, dtype=arrays.accumulator(natural), name="dense")
    return [x, w, offset, nn.epilogue(product, offset, activation, out_dtype or natural)]


def _each(value: Sizes, rank: int, what: str) -> list[int]:
    values = [value] * rank if isinstance(value, int) else list(value)
    if len(values) != rank or min(values) < 0:
        raise ProgramError(f"{what} must be one number or {rank}, none of them negative, not {value}")
    return values


def _window(
    size: Sequence[int], kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, layout: str
) -> nn.Window:
    rank = len(size)
    layouts = {"channels_last": True, "channels_first": False}
    for letters in (("w", "l"), ("hw",), ("dhw",))[rank - 1]:
        layouts |= {f"n{letters}c": True, f"nc{letters}": False}
    if layout.lower() not in layouts:
        raise ProgramError(unknown("layout", layout, layouts))
    sizes, strides = _each(kernel, rank, "kernel"), _each(stride, rank, "stride")
    window = nn.Window(
        sizes, strides, [(0, 0)] * rank, _each(dilation, rank, "dilation"), layouts[layout.lower()]
    )
    if isinstance(padding, str):
        return window.same(size)
    both = not isinstance(padding, int) and len(padding) == 2 * rank
    pads = _each(padding, 2 * rank if both else rank, "padding")
    return replace(window, pads=list(zip(pads[:rank], pads[-rank:])))


def _conv(
    *,
    n: int = 1,
    size: Sequence[int],
    ci: int,
    co: int,
    kernel: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_last",
    bias: bool = False,
    activation: str | None = None,
    dtype: str = "float32",
    w_dtype: str | None = None,
    out_dtype: str | None = None,
    transposed: bool,
) -> Params:
    """activation(convolution of X with W + bias).

    Channels last, X is [n, *size, ci] and W is [*kernel, ci/groups, co], or transposed,
    [*kernel, ci, co/groups]. Channels first, the shapes are PyTorch's.
    `padding` gives each dimension's, or all starts and then all ends.
    """
    window = _window(size, kernel, stride, padding, dilation, layout)
    if ci % groups or co % groups:
        raise ProgramError(f"groups={groups} must divide ci={ci} and co={co}")
    if transposed and padding == "same":
        raise ProgramError("give the padding in numbers")
    pair = (ci, co // groups) if transposed else (ci // groups, co)
    shape = (
        (*window.size, *pair) if window.channels_last else (*pair[:: 1 if transposed else -1], *window.size)
    )
    x, w = placeholder(window.join(n, size, ci), dtype, "X"), placeholder(shape, w_dtype or dtype, "W")
    natural = arrays.result_type(x.dtype, w.dtype)
    offset = placeholder(co, natural, "bias") if bias else None
    if transposed:
        extra = _each(output_padding, len(size), "output_padding")
        y = nn.conv_transpose(x, w, window, extra, groups, arrays.accumulator(natural))
    else:
        y = nn.conv(x, w, window, groups, arrays.accumulator(natural))
    axis = -1 if window.channels_last else 1
    return [x, w, offset, nn.epilogue(y, offset, activation, out_dtype or natural, axis)]


def _depthwise(
    *,
    n: int = 1,
    size: Sequence[int],
    c: int,
    kernel: Sizes,
    multiplier: int = 1,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    layout: str = "channels_last",
    bias: bool = False,
    activation: str | None = None,
    dtype: str = "float32",
) -> Params:
    """A convolution with a group for each of the `c` input channels, and `c * multiplier` outputs."""
    return _conv(
        n=n, size=size, ci=c, co=c * multiplier, kernel=kernel, stride=stride, padding=padding, groups=c,
        dilation=dilation, layout=layout, bias=bias, activation=activation, dtype=dtype, transposed=False,
    )  # fmt: skip


def _pool(
    *,
    n: int = 1,
    size: Sequence[int],
    c: int,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    layout: str = "channels_last",
    dtype: str = "float32",
    op: str,
) -> Params:
    """The maximum or the average of each window. `stride` defaults to `kernel`."""
    window = _window(size, kernel, kernel if stride is None else stride, padding, dilation, layout)
    if any(max(pads) >= span for pads, span in zip(window.pads, window.spans)):
        raise ProgramError("the padding must be smaller than the window")
    x = placeholder(window.join(n, size, c), dtype, "X")
    return [x, nn.pool(x, op, window, ceil_mode, count_padding)]


def _ranks(body: Body, name: str, **fixed: object) -> list[Operator]:
    return [operator(body, name.format(len(letters)), letters, **fixed) for letters in ("w", "hw", "dhw")]


conv1d, conv2d, conv3d = _ranks(_conv, "conv{}d", transposed=False, output_padding=0)
conv1d_transpose, conv2d_transpose, conv3d_transpose = _ranks(_conv, "conv{}d_transpose", transposed=True)
depthwise_conv1d, depthwise_conv2d, depthwise_conv3d = _ranks(_depthwise, "depthwise_conv{}d")
max_pool1d, max_pool2d, max_pool3d = _ranks(_pool, "max_pool{}d", op="max", count_padding=True)
avg_pool1d, avg_pool2d, avg_pool3d = _ranks(_pool, "avg_pool{}d", op="avg")


@operator
def softmax(m: int, n: int, log: bool = False, dtype: str = "float32") -> Params:
    """The softmax of each row of X[m, n], or its logarithm."""
    x = placeholder((m, n), dtype, "X")
    return [x, nn.softmax(x, -1, log)]


@operator
def layer_norm(m: int, n: int, epsilon: float = 1e-5, dtype: str = "float32") -> Params:
    """Each row of X[m, n] brought to mean 0 and variance 1, times gamma[n], plus beta[n]."""
    x, gamma, beta = (
        placeholder((m, n), dtype, "X"),
        placeholder(n, dtype, "gamma"),
        placeholder(n, dtype, "beta"),
    )
    return [x, gamma, beta, nn.norm(x, [1], gamma, beta, epsilon)]


@operator
def rms_norm(m: int, n: int, epsilon: float = 1e-5, dtype: str = "float32") -> Params:
    """Each row of X[m, n] over its root mean square, times gamma[n]."""
    x, gamma = placeholder((m, n), dtype, "X"), placeholder(n, dtype, "gamma")
    return [x, gamma, nn.norm(x, [1], gamma, None, epsilon, centre=False)]


@operator
def attention(
    heads: int,
    seq: int,
    dim: int,
    batch: int | None = None,
    kv_seq: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    dtype: str = "float32",
) -> Params:
    """softmax(Q @ K.T * scale) @ V, for Q[heads, seq, dim] and K, V[heads, kv_seq, dim], after `batch`."""
    lead = (heads,) if batch is None else (batch, heads)
    q = placeholder((*lead, seq, dim), dtype, "Q")
    k, v = (placeholder((*lead, kv_seq or seq, dim), dtype, name) for name in "KV")
    return [q, k, v, nn.attention(q, k, v, scale, causal)]


@operator
def reduce(shape: Sizes, axis: Sizes | None = None, op: str = "sum", dtype: str = "float32") -> Params:
    """The sum, mean, prod, max or min of X along `axis`; by default along all."""
    x = placeholder(shape, dtype, "X")
    return [x, arrays.reduce(x, op, axis)]


@operator
def transpose(shape: Sizes, axes: Sizes | None = None, dtype: str = "float32") -> Params:
    """`np.transpose(X, axes)`."""
    x = placeholder(shape, dtype, "X")
    return [x, arrays.transpose(x, [axes] if isinstance(axes, int) else axes)]


@operator
def layout_transform(shape: Sizes, src: str = "NCHW", dst: str = "NHWC", dtype: str = "float32") -> Params:
    """X, which has `shape` in the layout `src`, in the layout `dst`. Layouts may be blocked, like NCHW16c."""
    x = placeholder(shape, dtype, "X")
    return [x, arrays.relayout(x, src, dst)]


@operator
def add(shape: Sizes, activation: str | None = None, dtype: str = "float32") -> Params:
    """activation(A + B)."""
    a, b = placeholder(shape, dtype, "A"), placeholder(shape, dtype, "B")
    total = arrays.elementwise(lambda x, y: x + y, a, b, name="add")
    return [a, b, nn.epilogue(total, None, activation, dtype)]
