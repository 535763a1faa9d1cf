"""From what a caller passes to the dense arrays that a kernel needs, or to an error naming the parameter."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.codegen.binary import Param
from tilewright.errors import TilewrightError, unknown
from tilewright.ir.dtypes import numpy_dtype

Array = NDArray[Any]
_OVERLAP_EFFORT = 100_000
_DL_UINT, _DL_BFLOAT = 1, 4
# Where a DLPack capsule keeps its dtype's code: 20 bytes into the tensor, which the newer struct has at 32.
_DL_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArgumentError(TilewrightError, TypeError, ValueError):
    """An argument that does not fit its parameter. Nothing has been run or written."""


class KernelIndexError(TilewrightError, IndexError):
    """An index that a kernel read from its data was out of range. The outputs are undefined."""


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Array:
    """An uninitialised array that starts on a cache line."""
    kind = numpy_dtype(dtype)
    raw = np.empty(math.prod(shape) * kind.itemsize + 63, np.uint8)
    return np.ndarray(shape, kind, raw, -raw.ctypes.data % 64)


class Signature:
    """A kernel's parameters. A call gives all of them, or only the inputs."""

    def __init__(self, params: Sequence[Param]) -> None:
        self.params = tuple(params)
        self.inputs = tuple(p for p in params if not p.is_output)
        self.outputs = tuple(p for p in params if p.is_output)

    def __str__(self) -> str:
        def listed(params: Sequence[Param]) -> str:
            return ", ".join(f"{p.name}: {p.dtype}{list(p.shape)}" for p in params)

        return f"({listed(self.inputs)}) -> ({listed(self.outputs)})"

    def order(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Sequence[Param], Sequence[Any]]:
        """The parameters that a call gives, and their values in the same order."""
        params = self.params if len(args) + len(named) == len(self.params) else self.inputs
        try:
            if len(args) + len(named) == len(params):
                return params, [*args, *[named[p.name] for p in params[len(args) :]]] if named else args
        except KeyError:
            pass
        names = [p.name for p in self.params]
        for name in named:
            if name not in names:
                raise ArgumentError(unknown("parameter", name, names))
        if len(args) > len(self.inputs) or any(p.name in named for p in self.outputs):
            params = self.params
        twice = [p.name for p in params[: len(args)] if p.name in named]
        missing = [p.name for p in params[len(args) :] if p.name not in named]
        problem = f"{len(args) + len(named)} arguments are too many"
        if twice or missing:
            problem = f"{twice[0]!r} is given twice" if twice else f"{missing[0]!r} is missing"
        raise ArgumentError(
            f"{problem}: pass the inputs ({', '.join(p.name for p in self.inputs)}) "
            f"or every parameter ({', '.join(names)})"
        )


def as_array(param: Param, value: object) -> Array:
    """`value` as an array of the parameter's shape and dtype, sharing its memory. It may be strided."""
    dtype = numpy_dtype(param.dtype)
    try:
        if isinstance(value, np.ndarray):
            array = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            array = _from_dlpack(value, param.dtype)
        elif param.is_output:
            array = np.asarray(value, copy=False)
        else:
            array = np.asarray(value)
            literal = type(value) in (bool, int, float, list, tuple)
            if literal and array.dtype.kind in {"b": "b", "i": "bi", "u": "bi"}.get(dtype.kind, "bif"):
                array = np.asarray(value, dtype)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"{param.name!r} cannot use this {type(value).__name__}: {reason}") from error
    if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
        given = type(value).__name__ if array.dtype == object else array.dtype.name
        raise ArgumentError(f"{param.name!r} must be an array of {param.dtype}, not {given}")
    if array.shape != param.shape:
        raise ArgumentError(f"{param.name!r} must have shape {param.shape}, not {array.shape}")
    if param.is_output and not array.flags.writeable:
        raise ArgumentError(f"{param.name!r} is an output, but the array is read-only")
    return array


def densify(params: Sequence[Param], arrays: Sequence[Array]) -> list[Array]:
    """Each array itself where it is dense, and otherwise a dense stand-in. Refuses outputs that overlap."""
    for i, (param, array) in enumerate(zip(params, arrays)):
        if not param.is_output:
            continue
        if _overlaps_itself(array):
            raise ArgumentError(f"{param.name!r} is an output, but its elements share memory")
        for j, other in enumerate(arrays):
            if i != j and _overlap(array, other):
                raise ArgumentError(f"the output {param.name!r} overlaps {params[j].name!r}")
    return [_dense(param, array) for param, array in zip(params, arrays)]


def _dense(param: Param, array: Array) -> Array:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        dtype = numpy_dtype(param.dtype)
        return array if array.dtype.type is dtype.type else array.view(dtype)
    copy = aligned_empty(param.shape, param.dtype)
    if not param.is_output:
        copy[...] = array
    return copy


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """Two elements that share memory first differ along some axis. Shifted, one of them is at 0 there."""
    if array.flags.forc:
        return False
    rests = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_overlap(rest[:1], rest[1:]) for rest in rests)


class _Bfloat16AsBits:
    """NumPy's DLPack has no bfloat16, so relabel the exported tensor as unsigned integers."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.relabelled = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        code = ctypes.c_uint8.from_address(
            capsule_address(capsule) + _DL_CODE_OFFSETS[_capsule_name(capsule)]
        )
        if code.value == _DL_BFLOAT:
            code.value, self.relabelled = _DL_UINT, True
        return capsule


def _from_dlpack(tensor: Any, dtype: str) -> Array:
    if dtype != "bfloat16":
        return np.from_dlpack(tensor)
    bits = _Bfloat16AsBits(tensor)
    array = np.from_dlpack(bits)
    return array.view(numpy_dtype(dtype)) if bits.relabelled else array
