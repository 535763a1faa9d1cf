"""Whatever the CPU's rules decide, the result is right; and the default uses what the machine has."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import compute, ops, placeholder, reduce_axis
from tilewright.codegen import compile_program
from tilewright.codegen.llvm.machine import assembly
from tilewright.ir.dtypes import is_float, numpy_dtype
from tilewright.space import PostOrderApply, ScheduleRule
from tilewright.space.default import default_schedule

FIRST = {"layout": "channels_first"}


def clamped_filter():
    x, w, a, b = placeholder((21, 70)), placeholder((3, 5)), reduce_axis(3), reduce_axis(5)

    def pixel(i, j):
        return x[tw.minimum(tw.maximum(i, 0), 20), tw.minimum(tw.maximum(j, 0), 69)]

    return tw.prim_func(
        [x, w, compute((21, 70), lambda i, j: tw.sum(pixel(i + a - 1, j + b - 2) * w[a, b], axis=[a, b]))]
    )


def blur():
    x = placeholder((302, 402))
    rows = compute((302, 400), lambda i, j: x[i, j] + x[i, j + 1] * 2 + x[i, j + 2])
    return tw.prim_func(
        [x, compute((300, 400), lambda i, j: rows[i, j] + rows[i + 1, j] * 2 + rows[i + 2, j])]
    )


def min_plus():
    a, b, k = placeholder((31, 27)), placeholder((27, 43)), reduce_axis(27)
    return tw.prim_func([a, b, compute((31, 43), lambda i, j: tw.min(a[i, k] + b[k, j], axis=k))])


def self_distances():
    x, k = placeholder((45, 37)), reduce_axis(37)
    return tw.prim_func([x, compute((45, 45), lambda i, j: tw.sum(abs(x[i, k] - x[j, k]), axis=k))])


def wide_filter():
    x, w, a, b = placeholder((40, 75)), placeholder((11, 7)), reduce_axis(11), reduce_axis(7)
    return tw.prim_func(
        [x, w, compute((30, 69), lambda i, j: tw.sum(x[i + a, j + b] * w[a, b], axis=[a, b]))]
    )


def two_layers():
    a, b, c = placeholder((50, 33)), placeholder((33, 70)), placeholder((70, 19), constant=True)
    k, l = reduce_axis(33), reduce_axis(70)
    hidden = compute((50, 70), lambda i, j: tw.maximum(tw.sum(a[i, k] * b[k, j], axis=k), 0.0))
    return tw.prim_func([a, b, c, compute((50, 19), lambda i, j: tw.sum(hidden[i, l] * c[l, j], axis=l))])


def scalar():
    x = placeholder((1,))
    return tw.prim_func([x, compute((), lambda: x[0] + 1)])


COMPUTATIONS = {
    "matmul": lambda: ops.matmul(67, 83, 131),
    "matmul_tn": lambda: ops.matmul(45, 70, 64, transpose_a=True),
    "int8": lambda: ops.matmul(29, 53, 70, dtype="int8"),
    "uint8": lambda: ops.matmul(24, 64, 64, dtype="uint8", b_dtype="int8", transpose_b=True),
    "bfloat16": lambda: ops.matmul(17, 40, 33, dtype="bfloat16"),
    "float64": lambda: ops.dense(13, 37, 41, activation="relu", dtype="float64"),
    "gemv": lambda: ops.dense(1, 301, 517, activation="gelu"),
    "conv": lambda: ops.conv2d(h=9, w=11, ci=5, co=40, kernel=3, padding=1, bias=True, activation="relu"),
    "conv_first": lambda: ops.conv2d(h=10, w=13, ci=6, co=20, kernel=3, stride=2, padding=1, **FIRST),
    "pointwise_first": lambda: ops.conv2d(h=7, w=7, ci=24, co=18, kernel=1, bias=True, **FIRST),
    "grouped": lambda: ops.conv2d(h=8, w=8, ci=12, co=72, kernel=3, padding=1, groups=3),
    "transposed": lambda: ops.conv2d_transpose(
        h=5, w=6, ci=9, co=33, kernel=4, stride=2, padding=1, bias=True
    ),
    "depthwise": lambda: ops.depthwise_conv2d(h=12, w=19, c=24, kernel=3, padding=1),
    "pool": lambda: ops.max_pool2d(h=23, w=45, c=3, kernel=3, stride=2, padding=1, **FIRST),
    "softmax": lambda: ops.softmax(230, 301),
    "layer_norm": lambda: ops.layer_norm(37, 77),
    "attention": lambda: ops.attention(3, 21, 20, causal=True),
    "total": lambda: ops.reduce((301, 411)),
    "columns": lambda: ops.reduce((1001, 130), 0, "max"),
    "transpose": lambda: ops.transpose((3, 45, 37), (2, 0, 1)),
    "interleave": lambda: ops.transpose((3, 9, 37), (1, 2, 0)),
    "clamped_filter": clamped_filter,
    "blur": blur,
    "min_plus": min_plus,
    "self_distances": self_distances,
    "wide_filter": wide_filter,
    "short_rows": lambda: ops.reduce((3, 67, 11), 2, "max"),
    "integer_rows": lambda: ops.reduce((45, 70), 1, "sum", "int32"),
    "two_layers": two_layers,
    "scalar": scalar,
}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_every_draw_is_right(name, draws=3):
    func, rng = COMPUTATIONS[name](), np.random.default_rng(0)
    inputs = [
        (rng.standard_normal(p.shape) if is_float(p.dtype) else rng.integers(0, 256, p.shape)).astype(
            numpy_dtype(p.dtype)
        )
        for p in func.inputs
    ]
    expected = tw.reference(func, *inputs).astype(float)
    tolerance = {"bfloat16": 1e-2, "int32": 0}.get(func.outputs[0].dtype, 2e-5) * np.abs(expected).max()
    space = PostOrderApply(ScheduleRule.create("llvm"))
    for seed in range(draws):
        target = "llvm:threads=3" if seed % 3 < 2 else "llvm:cpu=x86-64" if _is_x86() else "llvm"
        sch = space.sample(func, target, seed, greedy=seed == 0)
        found = tw.build(sch, target)(*inputs).astype(float)
        assert np.abs(found - expected).max() <= tolerance, (seed, sch.trace.named_decisions())


def _is_x86():
    return tw.Target.parse("llvm").cpu.arch == "x86_64"


def _assembly(func, cpu):
    target = tw.Target.parse(f"llvm:triple=x86_64-linux-gnu,cpu={cpu},threads=2")
    source = compile_program(default_schedule(func, target).mod, target).source
    return source, assembly(source, target.cpu)


@pytest.mark.parametrize(("cpu", "register"), [("haswell", "ymm"), ("icelake-server", "zmm")])
def test_the_default_matmul_has_threads_and_a_register_tile(cpu, register):
    source, text = _assembly(ops.matmul(509, 521, 503), cpu)
    accumulators = {
        line.split()[-1] for line in text.splitlines() if "vfmadd231ps" in line and register in line
    }
    assert "call void %launch" in source
    assert len(accumulators) >= 8


@pytest.mark.parametrize(("dtype", "instruction"), [("int8", "vpdpbusd"), ("bfloat16", "vdpbf16ps")])
def test_narrow_matmuls_use_dot_products_where_the_cpu_has_them(dtype, instruction):
    func = ops.matmul(64, 64, 64, dtype=dtype)
    assert instruction in _assembly(func, "znver4")[1]
    assert instruction not in _assembly(func, "haswell")[1]
    padded = ops.conv2d(h=8, w=8, ci=32, co=32, kernel=3, padding=1, dtype=dtype)
    assert instruction in _assembly(padded, "znver4")[1]


def test_softmax_is_one_pass_over_rows_with_no_library_call():
    source, text = _assembly(ops.softmax(512, 1000), "znver4")
    assert source.count("call void %launch") == 1
    assert "expf" not in text


def test_constant_weights_are_packed_ahead_of_the_calls():
    assert compile_program(default_schedule(two_layers()).mod, tw.Target.parse("llvm")).state_bytes > 0


def test_decisions_are_blind_to_names():
    func = ops.matmul(96, 80, 64)
    renamed = tw.parse(func.script().replace('"C"', '"other"'))
    assert (
        default_schedule(func).trace.named_decisions()
        == default_schedule(renamed).trace.named_decisions()
        != {}
    )
