"""Vector loads, stores and reductions, with every buffer next to a page that faults."""

import numpy as np
import pytest

import tilewright as tw
from codegen.kernels import TARGETS, each_target, each_width, elementwise, run
from tilewright.codegen import compile_program
from tilewright.ir import dtypes
from tilewright.ir.expr import cast

WIDTHS = ["int8", "float16", "float32", "int64"]


def draw(func, high=100):
    rng = np.random.default_rng(0)
    return [rng.integers(-high, high, p.shape).astype(dtypes.numpy_dtype(p.dtype)) for p in func.inputs]


def assert_right(sch, target, inputs):
    expected = tw.reference(sch.func, *inputs)
    expected = expected if isinstance(expected, tuple) else [expected]
    for output, ours, right in zip(sch.func.outputs, run(sch, target, *inputs), expected, strict=True):
        np.testing.assert_array_equal(ours, right, output.name)


def vectorized(tensors):
    sch = tw.Schedule(tw.prim_func(tensors))
    for name in sch.func.blocks:
        sch.vectorize(sch.get_loops(name)[-1])
    return sch


@each_target
@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float64"])
@pytest.mark.parametrize("n", [2, 7, 9, 17, 33])
def test_tails_of_casts_stay_inside_their_buffers(n, dtype, target):
    x = np.arange(n).astype(dtype)
    sch = elementwise(
        lambda x: {f"to_{other}": cast(x, other) for other in [*WIDTHS, "int16", "int32"]}, [x], True
    )
    assert_right(sch, target, [x])


@each_target
@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("n", [5, 17, 64])
def test_strided_and_reversed_loads(n, dtype, target):
    tensors = []
    for step in (2, 3, 4, 7, -1, -2, -5):
        x, first = tw.placeholder((abs(step) * (n - 1) + 1,), dtype), max(0, -step * (n - 1))
        tensors += [x, tw.compute((n,), lambda i: x[first + step * i], f"by{step}")]  # noqa: B023
    sch = vectorized(tensors)
    assert_right(sch, target, draw(sch.func))


@each_target
@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize(("m", "n", "tile"), [(16, 16, 16), (19, 21, 8), (5, 3, 4)])
@pytest.mark.parametrize("along", ["loads", "stores"])
def test_transposes(along, m, n, tile, dtype, target):
    x = tw.placeholder((m, n), dtype)
    sch = tw.Schedule(tw.prim_func([x, tw.compute((n, m), lambda i, j: x[j, i], "y")]))
    (i0, i1), (j0, j1) = (sch.split(loop, [None, tile]) for loop in sch.get_loops("y"))
    unrolled, lanes = (i1, j1) if along == "loads" else (j1, i1)
    sch.reorder(i0, j0, unrolled, lanes)
    sch.unroll(unrolled) if along == "loads" else None
    sch.vectorize(lanes)
    assert_right(sch, target, draw(sch.func))


@each_target
@pytest.mark.parametrize("dtype", WIDTHS)
def test_padding_clamps_and_repeats(dtype, target):
    x = tw.placeholder((3, 19), dtype)
    pad = tw.compute(
        (5, 23), lambda i, j: tw.if_then_else((i > 0) & (i < 4) & (j > 1) & (j < 21), x[i - 1, j - 2], 9)
    )
    clamp = tw.compute((3, 25), lambda i, j: x[i, tw.clip(j - 3, 0, 18)], "clamp")
    sch = vectorized([x, pad, clamp, tw.compute((3, 38), lambda i, j: x[i, j // 2], "repeat")])
    assert_right(sch, target, draw(sch.func))


@each_target
@each_width
@pytest.mark.parametrize("bad", [-1, 10, 2**40])
def test_a_bad_index_is_reported_only_if_it_is_used(bad, vector, target):
    x, at = tw.placeholder((10,)), tw.placeholder((11,), "int64")
    eager = tw.compute((11,), lambda i: x[at[i]], "y")
    lazy = tw.compute((11,), lambda i: tw.if_then_else(at[i] != bad, x[at[i]], 0), "y")
    make = vectorized if vector else lambda tensors: tw.Schedule(tw.prim_func(tensors))
    inputs = [np.arange(10, dtype="float32"), np.array([*range(10), bad])]
    assert_right(make([x, at, lazy]), target, inputs)
    with pytest.raises(IndexError):
        run(make([x, at, eager]), target, *inputs)


@each_target
@pytest.mark.parametrize("dtype", [*WIDTHS, "uint8"])
def test_reductions_across_lanes(dtype, target):
    x, k = tw.placeholder((3, 37), dtype), tw.reduce_axis(37)

    def reduced(reducer):
        return tw.compute((3,), lambda i: reducer(x[i, k], axis=k), reducer.__name__)

    sch = vectorized([x, *map(reduced, (tw.sum, tw.min, tw.max, tw.prod))])
    values = np.random.default_rng(0).choice([-1, 1], (3, 37))
    values[0], values[1, 36] = -1, 3
    values = values.astype(dtype)
    if dtypes.is_float(dtype):
        values[2, 35] = np.nan
    assert_right(sch, target, [values])


DOTS = {
    "dot4_u8i8": ("uint8", "int8", "int32", "cascadelake", "vpdpbusd"),
    "dot4_i8i8": ("int8", "int8", "int32", "neoverse-n1,triple=aarch64-linux-gnu", "sdot"),
    "dot4_u8u8": ("uint8", "uint8", "int32", "neoverse-n1,triple=aarch64-linux-gnu", "udot"),
    "dot2_i16": ("int16", "int16", "int32", "cascadelake", "vpdpwssd"),
    "dot2_bf16": ("bfloat16", "bfloat16", "float32", "cooperlake", "dpbf16ps"),
}


def dot(name, n, k):
    """A matmul whose right operand is packed, so that each lane's terms lie together."""
    first, second, result = DOTS[name][:3]
    a, b, r, depth = (
        tw.placeholder((3, k), first),
        tw.placeholder((k, n), second),
        tw.reduce_axis(k),
        int(name[3]),
    )
    c = tw.compute((3, n), lambda i, j: tw.sum(a[i, r].astype(result) * b[r, j].astype(result), axis=r), "c")
    sch = tw.Schedule(tw.prim_func([a, b, c]))
    sch.transform_layout(
        sch.cache_read("c", 1, "global"), ("write", 0), lambda r, j: (r // depth, j, r % depth)
    )
    _, j, r = sch.get_loops("c")
    (j0, j1), (r0, r1) = sch.split(j, [None, 16]), sch.split(r, [None, depth])
    sch.reorder(j0, r0, j1, r1)
    sch.vectorize(j1)
    sch.tensorize(r1, name)
    return sch


@pytest.mark.parametrize("name", DOTS)
def test_dot_products(name):
    for n, k in [(32, 16), (21, 16), (21, 15)]:
        sch = dot(name, n, k)
        for target in TARGETS:
            assert_right(sch, target, draw(sch.func, 32768 if "i16" in name else 128))
    cpu, instruction = DOTS[name][3:]
    target = tw.Target.parse(f"llvm:cpu={cpu}" + ",triple=x86_64-linux-gnu" * ("triple" not in cpu))
    assert instruction in compile_program(dot(name, 32, 16).func, target).source
