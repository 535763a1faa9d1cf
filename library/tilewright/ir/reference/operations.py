"""Each of `expr.OPS` on NumPy arrays."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir import dtypes

_ERF_STEPS, _ERF_END = 1024, 6


@cache
def _erf_series() -> list[NDArray[np.float64]]:
    """Taylor coefficients of erf at each multiple of the step, highest first, by Hermite's recurrence."""
    x = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    derivatives = [np.array([math.erf(at) for at in x]), 2 / math.sqrt(math.pi) * np.exp(-x * x)]
    for n in range(4):
        derivatives.append(-2 * x * derivatives[-1] - 2 * n * derivatives[-2])
    return [derivative / math.factorial(n) for n, derivative in enumerate(derivatives)][::-1]


def erf(x: Any) -> Any:
    size = np.minimum(np.abs(x, dtype=np.float64), _ERF_END)
    nearest = np.rint(np.fmin(size, _ERF_END) * _ERF_STEPS)
    offset, row = size - nearest / _ERF_STEPS, nearest.astype(np.intp)
    total = 0.0 * offset
    for coefficients in _erf_series():
        total = total * offset + coefficients.take(row)
    return np.copysign(total, x).astype(x.dtype)


def to_integer(x: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Truncated, saturating, and with NaN as 0."""
    low, high = dtypes.limits(dtype)
    wide = np.nan_to_num(x.astype(np.float64))
    over = wide >= float(high)
    return np.where(over, np.asarray(high, dtype), np.where(over, 0, np.maximum(wide, low)).astype(dtype))


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _count(b: Any) -> Any:
    return b & (b.dtype.itemsize * 8 - 1)


FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in "add abs sqrt floor ceil trunc exp log tanh sin cos".split()},  # noqa: SIM905
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "mod": np.fmod,
    "floordiv": np.floor_divide,
    "floormod": np.remainder,
    "shl": lambda a, b: a << _count(b),
    "shr": lambda a, b: a >> _count(b),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": np.rint,
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
}
