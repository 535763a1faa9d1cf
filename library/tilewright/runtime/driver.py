"""What the runtime needs from OpenCL and from CUDA. Work is queued in order; a download waits for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tilewright.codegen.plan import Launch, Slot, Unit
from tilewright.errors import TargetError
from tilewright.runtime.arguments import Array
from tilewright.target import Target
from tilewright.target.gpu import Attached, choose

Memory = Any
Launcher = Callable[[Launch, Sequence[Memory]], Any]
_opening = threading.Lock()


class Driver(Protocol):
    """One device. Arrays are dense bytes. Everything happens inside `current()`."""

    dlpack_device: tuple[int, int] | None
    """Tensors on this device are passed by their address."""

    def current(self) -> AbstractContextManager[object]: ...

    def allocate(self, slot: Slot) -> Memory: ...

    def part(self, memory: Memory, offset: int, nbytes: int) -> Memory: ...

    def upload(self, memory: Memory, array: Array) -> None: ...

    def download(self, memory: Memory, array: Array) -> None: ...

    def copy(self, source: Memory, target: Memory, nbytes: int) -> None: ...

    def load(self, unit: Unit, launches: Sequence[Launch]) -> Launcher: ...

    def finish(self) -> None: ...

    def time(self, call: Callable[[], list[Any]], calls: int, flush: bool) -> float:
        """Seconds on the device's clock for `calls` calls. Each returns what its launches did."""


def open_driver(target: Target) -> Driver:
    """The device for `target`, or a `TargetError` that says what is missing."""
    check_runs(target, device := choose(target.kind, dict(target.options)))
    with _opening:
        return _driver(device.gpu.api, device.number)


def check_runs(target: Target, device: Attached) -> None:
    """A cubin runs on its own architecture and on later ones of the same generation."""
    ours, theirs = device.gpu.capability, target.gpu.capability
    if ours // 10 != theirs // 10 or ours < theirs:
        raise TargetError(
            f"code for {target.gpu.arch} does not run on {device.name}; build for {device.gpu.arch}"
        )


@functools.cache
def _driver(api: str, number: int) -> Driver:
    if api == "cuda":
        from tilewright.runtime.cuda import Cuda

        return Cuda(number)
    from tilewright.runtime.opencl import OpenCl

    return OpenCl(choose(api, {"device": str(number)}).handle)
