"""Element types, by their NumPy names."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.errors import ProgramError, unknown

FLOATS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
INTEGERS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
BITS = {**FLOATS, **INTEGERS, "bool": 8}
Number = bool | int | float


def checked(dtype: object) -> str:
    """The name of `dtype`, given as a name or as anything NumPy calls a dtype."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    if not isinstance(name, str) or name not in BITS:
        raise ProgramError(unknown("dtype", name, BITS))
    return name


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes

        half: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return half
    return np.dtype(dtype)


def itemsize(dtype: str) -> int:
    return BITS[dtype] // 8


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def arithmetic(dtype: str) -> str:
    """The type that values are computed in. Half types are storage: rounded at stores and casts only."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def limits(dtype: str) -> tuple[Number, Number]:
    """The least and greatest values, infinities included."""
    if is_float(dtype):
        return -math.inf, math.inf
    if dtype == "bool":
        return False, True
    bits = BITS[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def coerce(value: Number, dtype: str) -> Number:
    """`value` as `dtype` holds it: rounded if a float type, and refused if an integer type cannot."""
    if dtype == "bool":
        return bool(value)
    try:
        if is_float(dtype):
            with np.errstate(over="ignore"):
                return float(numpy_dtype(dtype).type(float(value)))
        low, high = limits(dtype)
        if low <= value <= high and value == int(value):
            return int(value)
    except OverflowError:
        pass
    raise ProgramError(f"{dtype} cannot hold the constant {value}")
