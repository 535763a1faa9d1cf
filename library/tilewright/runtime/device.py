"""What the runtime needs from each kind of device, and the one place that chooses by `target.kind`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilewright.codegen.binary import Binary, Param
from tilewright.errors import TilewrightError
from tilewright.runtime.arguments import Array
from tilewright.target import Target

GUARD_BYTES = 4096  # on each side of a staged buffer
# The first is NaN in every float type, so that a stray read shows. The second shows a stray `+=` too.
NAN_BYTE, GUARD_BYTE = 0xFF, 0xA5


class StrayWrite(TilewrightError):
    """A candidate wrote where it must not."""


class Loaded(Protocol):
    """A kernel, ready for users' calls."""

    def call(self, *values: Any) -> Any:
        """Run on every unbound parameter and return None, or on the inputs and return the output or a tuple.

        Returns NotImplemented for values that it cannot use as they are. Dense NumPy arrays always work.
        """

    def shortcut(self, general: Callable[..., Any]) -> Callable[..., Any]:
        """Something that behaves as `general` does, and may be faster for the calls that `call` takes."""


class Trial(Protocol):
    """A candidate, loaded on a stage."""

    def run(self, poison: Sequence[Array]) -> tuple[Sequence[Array], float]:
        """Run once, on spoilt scratch and outputs full of `poison`. Returns the outputs and the seconds."""

    def time(self, calls: int) -> float:
        """The seconds that `calls` calls in a row take."""

    def inspect(self) -> None:
        """Raise `StrayWrite` if an input or a guard zone has changed. The process is then replaced."""


class Stage(Protocol):
    """One set of inputs on the device, with room for the outputs."""

    def load(self, binary: Binary) -> Trial: ...


class Device(Protocol):
    def load(self, binary: Binary, bound: Mapping[str, Array]) -> Loaded:
        """Raises `TargetError` if this device cannot run `binary`."""

    def stage(self, params: Sequence[Param], inputs: Sequence[Array]) -> Stage: ...


def open_device(target: Target) -> Device:
    """The device that runs `target`'s code, or a `TargetError` that says what is missing."""
    if target.is_cpu:
        from tilewright.runtime.cpu import CpuDevice

        return CpuDevice(target)
    from tilewright.runtime.gpu import GpuDevice

    return GpuDevice(target)


def load(binary: Binary, bound: Mapping[str, Array]) -> Loaded:
    """`binary` on the devices that it names. Raises `TargetError` if one is missing."""
    if binary.plan is None:
        return open_device(Target.parse(binary.target)).load(binary, bound)
    from tilewright.runtime.gpu import PlanKernel

    return PlanKernel(binary, bound)
