"""Code for Hexagon and AArch64 gives the reference's results under qemu-user, next to pages that fault."""

import numpy as np
import pytest

import tilewright as tw
from codegen.kernels import elementwise
from cross.programs import ARM, N1, PROGRAMS, V66, V68, assert_right, gather, need_emulators, sampled
from tilewright.codegen import compile_program
from tilewright.ir import dtypes
from tilewright.ir.expr import OPS, cast, op
from tilewright.runtime import emulation
from tilewright.runtime.arguments import KernelIndexError
from tilewright.space import PostOrderApply, ScheduleRule

FLOAT = ["matmul", "softmax", "max", "transpose", "gather"]
SAMPLED = {
    V66: ["matmul", "matmul_i8", "conv_i8", "pool_u8", "sum_i16", "planes_i16"],
    V68: ["matmul", "softmax"],
    N1: ["matmul", "matmul_i8", "conv", "conv_i8", "softmax", "transpose"],
}
MODULE = """
@I.ir_module
class Module:
    @T.prim_func
    def main(X: T.Buffer((3, 50), "int32"), Y: T.Buffer((3, 50), "int32")):
        H = T.alloc_buffer((3, 50), "int32")
        Module.square(X, H)
        Module.square(H, Y)

    @T.prim_func
    def square(A: T.Buffer((150,), "int32"), B: T.Buffer((150,), "int32")):
        for i in range(150):
            B[i] = A[i] * A[i] - 1
"""


@pytest.fixture(autouse=True)
def emulators():
    need_emulators()


@pytest.mark.parametrize(
    "target, name",
    [
        *((target, name) for target in (V66, N1) for name in PROGRAMS),
        *((V68, name) for name in [*FLOAT, "matmul_u8i8"]),
        *((ARM, name) for name in ("matmul", "matmul_u8")),
    ],
)
def test_default_schedules(target, name):
    func = PROGRAMS[name]()
    assert_right(tw.build(func, target).binary, func)


@pytest.mark.parametrize("target, name", [(t, name) for t, names in SAMPLED.items() for name in names])
def test_sampled_schedules(target, name):
    func = PROGRAMS[name]()
    assert_right(sampled(func, target, seed=1), func)


@pytest.mark.parametrize("target", [V66, N1])
def test_a_module_with_calls(target):
    module, x = tw.parse(MODULE), np.arange(150, dtype="int32").reshape(3, 50)
    [found] = emulation.run(tw.build(module, target).binary, [x])
    np.testing.assert_array_equal(found, tw.reference(module, x))


@pytest.mark.parametrize("target", [V66, N1])
def test_parallel_loops_with_a_tile_for_each_thread(target):
    func = tw.ops.matmul(9, 40, 8, "int16")
    sch = tw.Schedule(func)
    rows, columns, _ = sch.get_loops("C")
    sch.compute_at(sch.cache_read("C", 0, "global"), rows)
    sch.parallel(rows)
    sch.vectorize(columns)
    binary = tw.build(sch, f"{target},threads=4").binary
    assert "%launch(" in binary.source and binary.scratch_bytes
    assert_right(binary, func)


@pytest.mark.parametrize("target", [V66, N1])
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_masks_that_are_known_only_at_run_time(target, dtype):
    x, keep = tw.placeholder((70,), dtype, "x"), tw.placeholder((73,), "bool", "keep")
    y = tw.compute((73,), lambda i: tw.if_then_else(keep[i] & (i >= 3), x[i - 3], 0), name="y")
    z = tw.compute((73,), lambda i: tw.if_then_else(i >= 3, x[i - 3], y[i]), name="z")
    sch = tw.Schedule(func := tw.prim_func([x, keep, z]))
    for block in "yz":
        outer, inner = sch.split(sch.fuse(*sch.split(sch.get_loops(block)[0], [None, 5])), [None, 24])
        sch.parallel(outer)
        sch.vectorize(inner)
    assert_right(tw.build(sch, f"{target},threads=2").binary, func)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
def test_every_integer_operation_and_cast_in_hvx(dtype):
    def make(x, y):
        names = [name for name in OPS if ("b" if dtype == "bool" else "i") in OPS[name][1]]
        casts = {f"to_{other}": cast(x, other) for other in ("bool", "int8", "uint16", "int32")}
        return {f"{name}_": op(name, *(x, y)[: OPS[name][0]]) for name in names} | casts

    low, high = map(int, dtypes.limits(dtype))
    edges = np.array([min(max(n, low), high) for n in (low, -7, -1, 0, 1, 3, 33, high)], dtype)
    arrays = [np.resize(grid, 131) for grid in np.meshgrid(edges, edges)]
    sch = elementwise(make, arrays, vector=True)
    found = emulation.run(compile_program(sch.mod, tw.Target.parse(V66)), arrays)
    for name, ours, right in zip(sch.func.blocks, found, tw.reference(sch.func, *arrays), strict=True):
        np.testing.assert_array_equal(ours, right, name)


def test_every_float_operation_in_hvx():
    def make(x, y):
        names = ["add", "sub", "mul", "neg", "abs", "min", "max", "lt", "le", "eq", "ne"]
        return {f"{name}_": op(name, *(x, y)[: OPS[name][0]]) for name in names}

    edges = np.array([-np.inf, -2.5, 1, 3, 1e30, np.nan], "float32")
    arrays = [np.resize(grid, 37) for grid in np.meshgrid(edges, edges)]
    sch = elementwise(make, arrays, vector=True)
    binary = compile_program(sch.mod, tw.Target.parse(V68))
    assert "fcmp une <32 x float>" in binary.source
    with np.errstate(all="ignore"):
        np.testing.assert_equal(emulation.run(binary, arrays), list(tw.reference(sch.func, *arrays)))


@pytest.mark.parametrize("target", [V66, N1])
def test_an_index_out_of_range_is_reported(target):
    binary = tw.build(gather("int32"), target).binary
    with pytest.raises(KernelIndexError):
        emulation.run(binary, [np.zeros(50, "int32"), np.full(77, 1 << 30, "int32")])


@pytest.mark.parametrize("target, instruction", [(V66, "vrmpy"), (N1, "sdot")])
def test_a_convolution_of_a_padded_copy_uses_dot_products(target, instruction):
    func = PROGRAMS["conv_i8"]()
    sch = PostOrderApply(ScheduleRule.create(target)).sample(func, target, 0, {"s0.inline": 0}, greedy=True)
    binary = tw.build(sch, target).binary
    assert instruction in binary.source
    assert_right(binary, func)
