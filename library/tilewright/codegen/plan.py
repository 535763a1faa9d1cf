"""What a program for GPUs, or for several devices, is at run time: memory, and steps to take in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.codegen.binary import Binary
    from tilewright.lower.gpu.textures import Image


@dataclass(frozen=True)
class Unit:
    """The kernels of one device. `code` is a cubin, or empty for OpenCL, whose driver compiles `source`."""

    target: str
    source: str
    code: bytes = b""
    registers: int = 0
    spill_bytes: int = 0


@dataclass(frozen=True)
class Slot:
    """Memory on a unit's device, or else on the host. Tensors whose lives are apart share one."""

    unit: int | None
    nbytes: int
    image: Image | None = None


@dataclass(frozen=True)
class Launch:
    """The kernel takes the slots `args`, and if it `checks_indices`, an int that it sets on a bad index."""

    unit: int
    kernel: str
    args: tuple[int, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    checks_indices: bool


@dataclass(frozen=True)
class Copy:
    source: int
    target: int
    nbytes: int


@dataclass(frozen=True)
class HostCall:
    binary: Binary
    args: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """`params` has the slot in which each input is expected and kept, and each output is left."""

    units: tuple[Unit, ...]
    slots: tuple[Slot, ...]
    params: tuple[int, ...]
    steps: tuple[Launch | Copy | HostCall, ...]
