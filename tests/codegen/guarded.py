"""Running a CPU binary so that stray accesses, reads of unwritten scratch and races show."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.codegen.binary import Binary
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.cpu import Entry
from tilewright.runtime.jit import Library

Array = NDArray[Any]
FENCE, CANARY = 1 << 20, 0xA5
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)
_Launch = ctypes.CFUNCTYPE(None, _Task, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@functools.lru_cache(maxsize=256)
def _fenced(slot: int, size: int) -> Array:
    """`size` bytes, with pages that fault on both sides."""
    whole = np.frombuffer(mmap.mmap(-1, size + 2 * FENCE, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, FENCE + size):
        failed = ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), FENCE, 0)
        assert not failed
    return whole[FENCE : FENCE + size]


def run(binary: Binary, inputs: Sequence[Array], sides: Sequence[bool] = (True, False)) -> list[Array]:
    """The outputs. The kernel runs with each buffer against the upper fence, and then against the lower."""
    symbols = [f"{binary.symbol}_prepare"] * (binary.state_bytes > 0) + [binary.symbol]
    library = Library(binary.code, symbols)
    results = [_call(binary, [library[name] for name in symbols], inputs, upper) for upper in sides]
    for first, last in zip(results[0], results[-1]):
        assert first.tobytes() == last.tobytes(), "the result depends on what memory held before"
    return results[0]


def _call(binary: Binary, entries: list[int], inputs: Sequence[Array], upper: bool) -> list[Array]:
    sizes = [int(np.prod(p.shape)) * numpy_dtype(p.dtype).itemsize for p in binary.params]
    areas, margins = [], []
    for slot, size in enumerate([*sizes, binary.state_bytes, binary.scratch_bytes]):
        pages = _fenced(slot, (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE)
        cut = len(pages) - size if upper else size
        areas.append(pages[cut:] if upper else pages[:cut])
        margins.append(pages[:cut] if upper else pages[cut:])
        areas[-1].fill(0xFF if upper else 0x7B)  # NaN or -1, then a large number
        margins[-1].fill(CANARY)
    given = [area for area, p in zip(areas, binary.params) if not p.is_output]
    for area, array in zip(given, inputs, strict=True):
        area[:] = np.frombuffer(array.tobytes(), np.uint8)
    written = [area for area, p in zip(areas, binary.params) if p.is_output] + areas[-2:]
    races = []

    def launch(task: Any, context: int, count: int, threads: int) -> None:
        """Two threads, neither of which sees what the other writes."""
        before = [area.copy() for area in written]
        for step in reversed(range(1, count, 2)):
            task(context, step, step + 1, threads - 1)
        theirs = [area.copy() for area in written]
        for area, old in zip(written, before):
            area[:] = old
        for step in range(0, count, 2):
            task(context, step, step + 1, 0)
        for area, old, other in zip(written, before, theirs):
            changed = other != old
            races.append((changed & (area != old) & (area != other)).any())
            area[changed] = other[changed]

    args, callback = np.array([area.ctypes.data for area in areas]), _Launch(launch)
    for entry in entries:
        if Entry(entry)(args.ctypes.data, int(args[-1]), ctypes.cast(callback, ctypes.c_void_p)):
            raise IndexError("the kernel reported an index out of range")
    assert not any(races), "two threads wrote one element"
    assert all(not margin.tobytes().strip(bytes([CANARY])) for margin in margins), "a guard zone was written"
    assert all(area.tobytes() == array.tobytes() for area, array in zip(given, inputs)), (
        "an input was written"
    )
    outputs = [p for p in binary.params if p.is_output]
    return [area.view(numpy_dtype(p.dtype)).reshape(p.shape).copy() for area, p in zip(written, outputs)]
