"""A CUDA device, through pycuda. It works in the primary context and the default stream, as PyTorch does."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.codegen.plan import Launch, Slot, Unit
from tilewright.errors import TargetError
from tilewright.runtime.arguments import Array
from tilewright.runtime.driver import Launcher, Memory

MAX_QUEUED = 16
_DL_CUDA = 2
_WITHOUT_OPTING_IN = 48 << 10
_FLUSH_BYTES = 256 << 20


def pycuda() -> Any:
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError as error:
        raise TargetError(f"running on CUDA needs pycuda: pip install pycuda ({error})") from None


class Cuda:
    """A fault spoils the context for good. It is no `TilewrightError`, so a runner replaces its process."""

    def __init__(self, number: int) -> None:
        self.cuda = cuda = pycuda()
        cuda.init()
        self.context = cuda.Device(number).retain_primary_context()
        self.dlpack_device: tuple[int, int] | None = _DL_CUDA, number
        self._flush: Memory = None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.context.push()
        try:
            yield
        finally:  # a process that ends with a context pushed aborts
            self.cuda.Context.pop()

    def allocate(self, slot: Slot) -> Memory:
        return self.cuda.mem_alloc(slot.nbytes)

    def part(self, memory: Memory, offset: int, nbytes: int) -> Memory:
        return int(memory) + offset

    def upload(self, memory: Memory, array: Array) -> None:
        self.cuda.memcpy_htod(int(memory), array)

    def download(self, memory: Memory, array: Array) -> None:
        self.cuda.memcpy_dtoh(array, int(memory))

    def copy(self, source: Memory, target: Memory, nbytes: int) -> None:
        self.cuda.memcpy_dtod(int(target), int(source), nbytes)

    def load(self, unit: Unit, launches: Sequence[Launch]) -> Launcher:
        module, functions = self.cuda.module_from_buffer(unit.code), {}
        for name, launch in {launch.kernel: launch for launch in launches}.items():
            functions[name] = function = module.get_function(name)
            function.prepare("P" * (len(launch.args) + launch.checks_indices))
            if launch.shared_bytes > _WITHOUT_OPTING_IN:
                function.set_attribute(
                    self.cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
                )

        def run(launch: Launch, args: Sequence[Memory]) -> Any:
            function = functions[launch.kernel]
            function.prepared_call(
                launch.grid, launch.block, *map(int, args), shared_size=launch.shared_bytes
            )
            return module  # which must outlive its functions

        return run

    def finish(self) -> None:
        self.cuda.Context.synchronize()

    def time(self, call: Callable[[], list[Any]], calls: int, flush: bool) -> float:
        """Clearing L2 also keeps the device busy while launches queue up, so Python's time is not counted."""
        if self._flush is None:
            self._flush = self.cuda.mem_alloc(_FLUSH_BYTES)
        start, end, milliseconds = self.cuda.Event(), self.cuda.Event(), 0.0
        batch = 1 if flush else MAX_QUEUED
        for done in range(0, calls, batch):
            self.cuda.memset_d8(int(self._flush), 0, _FLUSH_BYTES)
            if not flush:
                call()
            start.record()
            for _ in range(min(batch, calls - done)):
                call()
            end.record()
            end.synchronize()
            milliseconds += end.time_since(start)
        return max(milliseconds * 1e-3, calls * 1e-9)
