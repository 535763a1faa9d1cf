"""Running candidates on this machine's CPU, between guard zones and through the call that users get."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat, starmap

import numpy as np

from tilewright.codegen.binary import Binary, Param
from tilewright.ir.dtypes import numpy_dtype
from tilewright.runtime.arguments import Array
from tilewright.runtime.cpu import CpuKernel
from tilewright.runtime.device import GUARD_BYTE, GUARD_BYTES, NAN_BYTE, StrayWrite

# malloc, and so NumPy, aligns to 16 bytes. Timing on anything better would flatter a kernel.
_AS_NUMPY_ALIGNS = 16


class _Guarded:
    """`size` bytes that start `offset` past a cache line, with a guard zone on each side."""

    def __init__(self, name: str, size: int, offset: int, guard: int) -> None:
        raw = np.empty(size + 2 * GUARD_BYTES + 128, np.uint8)
        start = (offset - raw.ctypes.data) % 64
        self.whole = raw[start : start + -(-size // 8) * 8 + 2 * GUARD_BYTES]
        self.name, self.data = name, self.whole[GUARD_BYTES : GUARD_BYTES + size]
        self.zones = self.whole[:GUARD_BYTES], self.whole[GUARD_BYTES + size :]
        self.guard = bytes([guard])
        for zone in self.zones:
            zone.fill(guard)
        self.sealed: int | None = None

    def checksum(self) -> int:
        return int(self.whole.view(np.uint64).sum())

    def inspect(self) -> None:
        for zone, where in zip(self.zones, ("before the start", "past the end")):
            if zone.tobytes() != self.guard * len(zone):
                raise StrayWrite(f"it wrote {where} of {self.name}")
        if self.sealed is not None and self.checksum() != self.sealed:
            raise StrayWrite(f"it changed its input {self.name}")


class CpuStage:
    def __init__(self, params: Sequence[Param], inputs: Sequence[Array]) -> None:
        self.buffers: list[_Guarded] = []
        self.arrays: list[Array] = []
        given = iter(inputs)
        for p in params:
            offset = 0 if p.constant else _AS_NUMPY_ALIGNS
            buffer = _Guarded(p.name, p.nbytes, offset, GUARD_BYTE if p.is_output else NAN_BYTE)
            array = buffer.data.view(numpy_dtype(p.dtype)).reshape(p.shape)
            if not p.is_output:
                array[...] = next(given)
                buffer.sealed = buffer.checksum()
            self.buffers.append(buffer)
            self.arrays.append(array)

    def load(self, binary: Binary) -> CpuTrial:
        return CpuTrial(self, binary)


class CpuTrial:
    # Called through a slot as a `Kernel` is, which is a good part of the time of the smallest kernels.
    __slots__ = ("__call__", "__dict__")
    __call__: Callable[..., None]

    def __init__(self, stage: CpuStage, binary: Binary) -> None:
        self._buffers = list(stage.buffers)
        pairs = list(zip(binary.params, stage.arrays))
        self._outputs = [array for p, array in pairs if p.is_output]
        self._arguments = tuple(array for p, array in pairs if not p.constant)
        self.__call__ = CpuKernel(binary, {p.name: a for p, a in pairs if p.constant}, self._allocate).call

    def _allocate(self, size: int) -> Array:
        self._buffers.append(buffer := _Guarded("its scratch", size, 0, GUARD_BYTE))
        buffer.data.fill(NAN_BYTE)
        return buffer.whole[GUARD_BYTES:]

    def run(self, poison: Sequence[Array]) -> tuple[Sequence[Array], float]:
        for output, values in zip(self._outputs, poison):
            output[...] = values
        return self._outputs, self.time(1)

    def time(self, calls: int) -> float:
        results = starmap(self, repeat(self._arguments, calls))  # no Python runs between calls
        start = time.perf_counter()
        deque(results, maxlen=0)
        return time.perf_counter() - start

    def inspect(self) -> None:
        for buffer in self._buffers:
            buffer.inspect()
