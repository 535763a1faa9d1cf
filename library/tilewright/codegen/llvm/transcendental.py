"""float32 exp, log, erf and tanh as straight-line vector code, within 2, 2, 7 and 6 ULP.

The coefficients, lowest power first, are minimax fits of the relative error on the stated ranges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.codegen.llvm.builder import Builder, Value, constant

# (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.166665196, 0.0416683927, 0.00836877339, 0.00138145045)
# (log(1 + f) - f) / f², for |f| <= 1/3
_LOG = (
    -0.5,
    0.333332092,
    -0.249995098,
    0.2001075,
    -0.166894585,
    0.140011325,
    -0.120785996,
    0.140048638,
    -0.133101851,
)
# erf(x) / x for |x| <= 4 and tanh(x) / x for |x| <= 9.1, as ratios of polynomials in x²
_ERF = (
    (1.12837911, 0.193545878, 0.05310186, 0.00388338137, 0.000284567213, 1.98678208e-06),
    (1.0, 0.504858136, 0.115350343, 0.0152073242, 0.0011855812, 3.74202427e-05),
)
_TANH = (
    (1.0, 0.133744746, 0.00348781026, 2.04811749e-05, 1.31775106e-08),
    (1.0, 0.467077881, 0.0258473847, 0.000327291898, 7.70404085e-07),
)
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _fma(b: Builder, x: Value, y: Value | float, z: Value | float) -> Value:
    return b.intrinsic("fmuladd", x, y, z)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], "float")
    for coefficient in coefficients[-2::-1]:
        total = _fma(b, x, total, coefficient)
    return total


def _clamp(b: Builder, x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    x = b.select(b.compare("fcmp olt", x, low), constant(low, "float"), x)
    return b.select(b.compare("fcmp ogt", x, high), constant(high, "float"), x)


def exp(b: Builder, x: Value) -> Value:
    x = _clamp(b, x, -104.5, 89.0)
    shifted = _fma(b, x, 1 / math.log(2), _ROUNDER)
    n = b.binary("fsub", shifted, _ROUNDER)
    r = _fma(b, n, _LN2_HIGH - math.log(2), _fma(b, n, -_LN2_HIGH, x))
    power = _polynomial(b, r, (1.0, 1.0, *_EXP))
    if "avx512" in b.cpu.isa and x.lanes == 16:
        every, rounding = constant(-1, "i16"), constant(4, "i32")
        return b.call("llvm.x86.avx512.mask.scalef.ps.512", "float", 16, power, n, power, every, rounding)
    # Two factors, so that each is a normal number even where the result is not.
    biased = b.binary("add", b.convert("bitcast", shifted, "i32"), 254 - 0x4B400000)
    half = b.binary("lshr", biased, 1)
    for exponent in (half, b.binary("sub", biased, half)):
        power = b.binary("fmul", power, b.convert("bitcast", b.binary("shl", exponent, 23), "float"))
    return power


def log(b: Builder, x: Value) -> Value:
    tiny = b.compare("fcmp olt", x, 2.0**-126)
    bits = b.convert("bitcast", b.select(tiny, b.binary("fmul", x, 2.0**23), x), "i32")
    exponent = b.binary("ashr", b.binary("sub", bits, 0x3F2AAAAB), 23)  # leaves a mantissa in [2/3, 4/3)
    f = b.binary(
        "fsub", b.convert("bitcast", b.binary("sub", bits, b.binary("shl", exponent, 23)), "float"), 1
    )
    n = b.binary("fsub", b.convert("sitofp", exponent, "float"), b.select(tiny, constant(23, "float"), 0))
    result = _fma(b, n, math.log(2), _fma(b, b.binary("fmul", f, f), _polynomial(b, f, _LOG), f))
    edge = b.select(b.compare("fcmp oeq", x, 0), constant(-math.inf, "float"), math.nan)
    return b.select(
        b.compare("fcmp ogt", x, 0), b.select(b.compare("fcmp oeq", x, math.inf), x, result), edge
    )


def _saturating(
    limit: float, above: Sequence[float], below: Sequence[float]
) -> Callable[[Builder, Value], Value]:
    """An odd function that is exactly ±1 from `limit` on."""

    def function(b: Builder, x: Value) -> Value:
        square = b.binary("fmul", x, x)
        square = b.select(b.compare("fcmp ogt", square, limit**2), constant(limit**2, "float"), square)
        ratio = b.binary("fdiv", _polynomial(b, square, above), _polynomial(b, square, below))
        return _clamp(b, b.binary("fmul", x, ratio), -1, 1)

    return function


INLINE = {"exp": exp, "log": log, "erf": _saturating(4, *_ERF), "tanh": _saturating(9.1, *_TANH)}
