"""The computations that the benchmarks time. The last parameter of each is its output."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

import tilewright as tw
from tilewright import compute, ops, placeholder, reduce_axis

Factory = Callable[[], tw.PrimFunc]


def capsule() -> tw.PrimFunc:
    x, w = placeholder((1, 16, 16, 4, 4, 32), name="X"), placeholder((3, 3, 4, 4, 32, 32), name="W")
    padded = compute(
        (1, 18, 18, 4, 4, 32),
        lambda n, h, v, i, k, c: tw.where(
            (h >= 1) & (h < 17) & (v >= 1) & (v < 17), x[n, h - 1, v - 1, i, k, c], 0.0
        ),
        name="padded",
    )
    r, s, k, c = axes = [reduce_axis(extent) for extent in (3, 3, 4, 32)]
    y = compute(
        (1, 8, 8, 4, 4, 32),
        lambda n, h, v, i, j, o: tw.sum(
            padded[n, 2 * h + r, 2 * v + s, i, k, c] * w[r, s, k, j, c, o], axis=axes
        ),
        name="Y",
    )
    return tw.prim_func([x, w, y])


def conv_norm_relu() -> tw.PrimFunc:
    x, w = placeholder((1, 56, 56, 64), name="X"), placeholder((3, 3, 64, 128), name="W")
    bias, offset, scale = (placeholder((128,), name=name) for name in ("bias", "offset", "scale"))
    padded = compute(
        (1, 58, 58, 64),
        lambda n, h, v, c: tw.where((h >= 1) & (h < 57) & (v >= 1) & (v < 57), x[n, h - 1, v - 1, c], 0.0),
        name="padded",
    )
    r, s, c = axes = [reduce_axis(extent) for extent in (3, 3, 64)]
    shape = (1, 28, 28, 128)
    conv = compute(
        shape,
        lambda n, h, v, o: tw.sum(padded[n, 2 * h + r, 2 * v + s, c] * w[r, s, c, o], axis=axes),
        name="conv",
    )
    y = compute(
        shape,
        lambda n, h, v, o: tw.maximum((conv[n, h, v, o] + bias[o]) * scale[o] + offset[o], 0.0),
        name="Y",
    )
    return tw.prim_func([x, w, bias, offset, scale, y])


def norm() -> tw.PrimFunc:
    x, i, j = placeholder((1, 1024, 1024), name="X"), reduce_axis(1024), reduce_axis(1024)
    total = compute((1,), lambda b: tw.sum(x[b, i, j] * x[b, i, j], axis=[i, j]), name="total")
    return tw.prim_func([x, compute((1,), lambda b: tw.sqrt(total[b]), name="Y")])


SUITE: dict[str, Factory] = {
    "gmm": partial(ops.batch_matmul, 1, 512, 512, 512),
    "matmul_prime": partial(ops.matmul, 509, 521, 503),
    "linear_gelu": partial(ops.dense, 128, 3072, 768, activation="gelu"),
    "gemv": partial(ops.dense, 1, 2048, 2048),
    "tbg": partial(tw.einsum, "bihd,bjhd->bhij", (1, 128, 12, 64), (1, 128, 12, 64)),
    "attention": partial(ops.attention, 12, 128, 64),
    "c1d": partial(ops.conv1d, w=64, ci=256, co=256, kernel=5, padding=2),
    "c2d": partial(ops.conv2d, h=14, w=14, ci=256, co=256, kernel=3, padding=1),
    "c3d": partial(ops.conv3d, d=16, h=56, w=56, ci=64, co=64, kernel=1),
    "dil": partial(ops.conv2d, h=224, w=224, ci=3, co=64, kernel=7, stride=2, padding=3, dilation=2),
    "grp": partial(ops.conv2d, h=56, w=56, ci=64, co=128, kernel=3, stride=2, padding=1, groups=4),
    "dep": partial(ops.depthwise_conv2d, h=112, w=112, c=32, kernel=3, padding=1),
    "t2d": partial(ops.conv2d_transpose, h=8, w=8, ci=256, co=128, kernel=4, stride=2, padding=1),
    "cap": capsule,
    "cbr": conv_norm_relu,
    "sfm": partial(ops.softmax, 1024, 1024),
    "layer_norm": partial(ops.layer_norm, 512, 768),
    "nrm": norm,
    "to_nhwc": partial(ops.layout_transform, (1, 96, 56, 56)),
}


def jacobi(m: int, n: int) -> tw.PrimFunc:
    x = placeholder((m + 2, n + 2), name="X")
    near = [(0, 1), (1, 0), (1, 1), (1, 2), (2, 1)]
    return tw.prim_func(
        [x, compute((m, n), lambda i, j: sum(x[i + a, j + b] for a, b in near) * 0.2, name="Y")]
    )


def min_plus(m: int, n: int, depth: int) -> tw.PrimFunc:
    a, b, k = placeholder((m, depth), name="A"), placeholder((depth, n), name="B"), reduce_axis(depth)
    return tw.prim_func([a, b, compute((m, n), lambda i, j: tw.min(a[i, k] + b[k, j], axis=k), name="Y")])


def distances(m: int, n: int, depth: int) -> tw.PrimFunc:
    a, b, k = placeholder((m, depth), name="A"), placeholder((n, depth), name="B"), reduce_axis(depth)
    y = compute((m, n), lambda i, j: tw.sum((a[i, k] - b[j, k]) * (a[i, k] - b[j, k]), axis=k), name="Y")
    return tw.prim_func([a, b, y])


def max_times(m: int, n: int, depth: int) -> tw.PrimFunc:
    a, b, k = placeholder((m, depth), name="A"), placeholder((depth, n), name="B"), reduce_axis(depth)
    return tw.prim_func([a, b, compute((m, n), lambda i, j: tw.max(a[i, k] * b[k, j], axis=k), name="Y")])


def erosion(m: int, n: int, side: int) -> tw.PrimFunc:
    x, r, s = placeholder((m + side - 1, n + side - 1), name="X"), reduce_axis(side), reduce_axis(side)
    return tw.prim_func([x, compute((m, n), lambda i, j: tw.min(x[i + r, j + s], axis=[r, s]), name="Y")])


def others(seed: int) -> dict[str, Factory]:
    """Other kinds of computation, at sizes drawn from `seed`."""
    size = random.Random(seed).randint
    side, first = size(15, 40), {"layout": "channels_first"}
    drawn = [
        ("jacobi", jacobi, (size(500, 1100), size(500, 1100)), {}),
        ("min_plus", min_plus, (size(150, 350), size(150, 350), size(150, 350)), {}),
        ("distances", distances, (size(300, 600), size(300, 600), size(30, 100)), {}),
        ("column_sum", ops.reduce, ((size(1000, 3000), size(300, 1100)), 0), {}),
        ("matmul_tn", ops.matmul, (size(200, 600), size(200, 600), size(200, 600)), {"transpose_a": True}),
        (
            "conv_nchw",
            ops.conv2d,
            (),
            {
                "h": side,
                "w": side,
                "ci": size(24, 80),
                "co": size(24, 100),
                "kernel": 3,
                "padding": 1,
                **first,
            },
        ),
        (
            "max_pool_nchw",
            ops.max_pool2d,
            (),
            {
                "h": 3 * side,
                "w": 3 * side,
                "c": size(32, 80),
                "kernel": 3,
                "stride": 2,
                "padding": 1,
                **first,
            },
        ),
        ("rms_norm", ops.rms_norm, (size(200, 700), size(500, 1300)), {}),
        ("max_times", max_times, (32 * size(4, 9), 64 * size(3, 6), 32 * size(4, 9)), {}),
        ("erosion", erosion, (size(400, 800), size(400, 800), 5), {}),
        ("transpose", ops.transpose, ((size(20, 60), size(50, 150), size(50, 150)), (2, 0, 1)), {}),
    ]
    return {f"{name}_{seed}": partial(make, *args, **named) for name, make, args, named in drawn}


LARGE: dict[str, Factory] = {
    "matmul_1024": partial(ops.matmul, 1024, 1024, 1024),
    "matmul_2039": partial(ops.matmul, 2039, 2053, 2029),
    "conv_56": partial(ops.conv2d, n=4, h=56, w=56, ci=64, co=128, kernel=3, padding=1),
    "conv_prime": partial(ops.conv2d, n=2, h=53, w=47, ci=131, co=127, kernel=3, padding=1),
}

TYPES: dict[str, Factory] = {
    "float32": partial(ops.matmul, 768, 768, 768),
    "bfloat16": partial(ops.matmul, 768, 768, 768, dtype="bfloat16"),
    "int8": partial(ops.matmul, 768, 768, 768, dtype="int8"),
    "uint8_int8": partial(ops.matmul, 768, 768, 768, dtype="uint8", b_dtype="int8"),
}

# The parameter that a user could declare constant.
WEIGHTS = dict.fromkeys(
    ("gmm", "matmul_prime", "linear_gelu", "gemv", "c1d", "c2d", "c3d", "dil", "grp", "t2d", "cap", "cbr"), 1
)
