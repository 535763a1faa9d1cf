"""This machine's limits, measured: multiply-adds a second, bytes a second for a working set, and a call."""

from __future__ import annotations

import functools
import timeit

import numpy as np
from contender import seconds_per_call

import tilewright as tw
from tilewright.runtime.arguments import aligned_empty


def _best(kernel: tw.Kernel, *arrays: np.ndarray) -> float:
    return min(seconds_per_call(lambda: kernel(*arrays), 0.05) for _ in range(5))


def fma_peak(target: str) -> float:
    """FLOP/s of a register tile whose operands stay in L1, on every thread."""
    cpu = tw.Target.parse(target).cpu
    rows, width, depth, repeats = 4, cpu.vector_bytes // 4 * (5 if cpu.registers == 32 else 3), 32, 4000
    a, b = tw.placeholder((depth, rows), name="a"), tw.placeholder((depth, width), name="b")
    r, k = tw.reduce_axis(repeats), tw.reduce_axis(depth)
    c = tw.compute(
        (cpu.threads, rows, width), lambda t, i, j: tw.sum(a[k, i] * b[k, j], axis=[r, k]), name="c"
    )
    sch = tw.Schedule(func := tw.prim_func([a, b, c]))
    thread, i, j, *reducing = sch.get_loops("c")
    sch.reorder(*reducing, i, j)
    sch.parallel(thread)
    sch.unroll(i)
    sch.vectorize(j)
    arrays = [aligned_empty(p.shape, p.dtype) for p in func.params]
    for array in arrays:
        array[...] = np.random.default_rng(0).standard_normal(array.shape)
    return 2 * cpu.threads * rows * width * depth * repeats / _best(tw.build(sch, target), *arrays)


def call_s(target: str) -> float:
    """Calling a tiny kernel from Python with NumPy arrays."""
    kernel, (a, b, c) = tw.build(tw.ops.add(8), target), np.ones((3, 8), np.float32)
    return min(timeit.repeat(lambda: kernel(a, b, c), number=10_000)) / 10_000


@functools.cache
def bandwidth(target: str, size: int) -> float:
    """Bytes a second when `size` bytes are read again and again, from whichever cache holds them."""
    func = tw.ops.reduce((max(1, size // 4096 // 16) * 16, 1024), axis=1)
    arrays = [np.ones(p.shape, np.float32) for p in func.params]
    return arrays[0].nbytes / _best(tw.build(func, target), *arrays)
