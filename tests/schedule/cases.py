"""Small computations, and the checks that every accepted and every refused step must pass."""

import json

import numpy as np
import pytest

import tilewright as tw
from codegen import guarded
from tilewright.codegen import compile_program
from tilewright.ir.key import workload_key


def matmul(m=12, n=20, k=28, after=None, a="float32", b="float32", c="float32"):
    """C, and then D = after(C) if that is given."""
    A, B, r = tw.placeholder((m, k), a, "A"), tw.placeholder((k, n), b, "B"), tw.reduce_axis(k)
    C = tw.compute((m, n), lambda i, j: tw.sum(A[i, r].astype(c) * B[r, j].astype(c), axis=r), "C")
    return tw.prim_func([A, B, after(C) if after else C])


def relu(C):
    return tw.compute(C.shape, lambda i, j: tw.maximum(C[i, j], 0), "D")


def stencil(n=16):
    A = tw.placeholder((n + 2, 6), name="A")
    B = tw.compute(A.shape, lambda i, j: A[i, j] * 2, "B")
    return tw.prim_func([A, tw.compute((n, 6), lambda i, j: B[i, j] + B[i + 2, j], "C")])


def chain():
    A = tw.placeholder((8, 6), name="A")
    B = tw.compute((8, 6), lambda i, j: A[i, j] * 2, "B")
    return tw.prim_func([A, tw.compute((6, 8), lambda i, j: B[j, i] + 1, "C")])


def padded():
    A = tw.placeholder((10,), name="A")
    return tw.prim_func(
        [A, tw.compute((14,), lambda i: tw.if_then_else((i >= 2) & (i < 12), A[i - 2], 7), "P")]
    )


def rows(m, n, reducer=tw.sum):
    A, k = tw.placeholder((m, n), name="A"), tw.reduce_axis(n)
    return tw.prim_func([A, tw.compute((m,), lambda i: reducer(A[i, k], axis=k), "S")])


def started_from(start):
    """A row product of a 2 x 8 matrix, whose start value is this expression."""
    return tw.parse(f"""
@T.prim_func
def main(A: T.Buffer((2, 8), "float32"), B: T.Buffer((2,), "float32"), P: T.Buffer((2,), "float32")):
    for i, k in T.grid(2, 8):
        with T.block("P"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                P[vi] = {start}
            P[vi] = P[vi] * A[vi, vk]
""")


def extents(sch, block):
    return [sch.get(loop).extent for loop in sch.get_loops(block)]


def run(sch, *inputs, target="llvm:threads=2"):
    return guarded.run(compile_program(sch.mod, tw.Target.parse(target)), inputs)[-1]


def assert_right(sch, func):
    """The result is the reference's, and the trace's JSON and Python and the script all give the program."""
    rng, key = np.random.default_rng(0), workload_key(sch.func)
    inputs = [rng.integers(0 if "int" in p.dtype else -3, 4, p.shape).astype(p.dtype) for p in func.inputs]
    np.testing.assert_array_equal(run(sch, *inputs), tw.reference(func, *inputs))
    data = json.loads(json.dumps(sch.trace.to_json()))
    replayed = tw.Trace.from_json(data).apply(tw.Schedule(func))
    assert workload_key(replayed.func) == key
    assert replayed.trace.to_json() == data
    exec(sch.trace.as_python(), {"sch": (again := tw.Schedule(func))})
    assert workload_key(again.func) == key
    assert workload_key(tw.parse(sch.func.script())) == key


def refused(sch, advice, step, *args, **named):
    """The step is refused with this advice, shows the program, and changes nothing."""
    func, trace = sch.func, sch.trace.to_json()
    with pytest.raises(tw.ScheduleError, match=advice) as caught:
        getattr(sch, step)(*args, **named)
    assert "@T.prim_func" in str(caught.value)
    assert sch.func is func and sch.trace.to_json() == trace
    return caught.value
