"""Tensors that are already on a GPU, borrowed through DLPack."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from tilewright.codegen.binary import Param
from tilewright.ir.dtypes import BITS
from tilewright.ir.index import strides
from tilewright.lower.gpu.statements import VECTOR_BYTES
from tilewright.runtime.arguments import ArgumentError, capsule_address

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_DEFAULT_STREAM = 1


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Borrowed:
    """The memory stays valid for as long as `capsule` is held."""

    param: Param
    address: int
    nbytes: int
    capsule: object

    def overlaps(self, other: Borrowed) -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes


def borrow(param: Param, value: Any) -> Borrowed:
    """Its owner orders the work that is pending on it ahead of the default stream's."""
    try:
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{param.name!r} cannot use this {type(value).__name__}: {error}") from error
    tensor = Tensor.from_address(capsule_address(capsule))
    kind, shape = _KINDS.get(tensor.code, "unknown"), tuple(tensor.shape[: tensor.ndim])
    dtype = kind if (kind, tensor.bits) == ("bool", BITS["bool"]) else f"{kind}{tensor.bits}"
    if dtype != param.dtype or tensor.lanes != 1:
        raise ArgumentError(f"{param.name!r} must be an array of {param.dtype}, not {dtype}")
    if shape != param.shape:
        raise ArgumentError(f"{param.name!r} must have shape {param.shape}, not {shape}")
    steps = tensor.strides[: tensor.ndim] if tensor.strides else strides(shape)
    address = tensor.data + tensor.offset
    if address % VECTOR_BYTES or any(n > 1 and a != b for n, a, b in zip(shape, steps, strides(shape))):
        raise ArgumentError(
            f"{param.name!r} is on the GPU, so it must be dense and aligned to {VECTOR_BYTES} bytes"
        )
    return Borrowed(param, address, param.nbytes, capsule)
