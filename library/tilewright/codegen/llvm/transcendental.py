"""Transcendental functions as vector code. docs/schedules.md states their bounds in ULP.

The float32 coefficients, lowest power first, are minimax fits of the relative error on the stated ranges.
The float64 ones are Taylor's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.codegen.llvm.builder import Builder, Value, constant, constants, suffix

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
# (sin(r) - r) / r³ in r², for |r| <= 1.66
_SIN = (-0.166666552, 0.00833295751, -0.000198015929, 2.58812065e-06)
_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)  # as a sum of three floats
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class _Format(NamedTuple):
    """A float type. Beyond `exp_range`, `exp` is 0 or infinite."""

    integer: str
    mantissa: int
    bias: int
    exp_range: tuple[float, float]
    exp: Sequence[float]
    ln2_low: float


_FORMATS = {
    "float": _Format("i32", 23, 127, (-104.5, 89.0), (1, 1, *_EXP), math.log(2) - _LN2_HIGH),
    "double": _Format(
        "i64",
        52,
        1023,
        (-746.0, 710.0),
        [1 / math.factorial(n) for n in range(14)],
        -2.1219444005469058e-4,
    ),
}


def _fma(b: Builder, x: Value, y: Value | float, z: Value | float) -> Value:
    return b.intrinsic("fmuladd", x, y, z)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.scalar)
    for coefficient in coefficients[-2::-1]:
        total = _fma(b, x, total, coefficient)
    return total


def _clamp(b: Builder, x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    x = b.select(b.compare("fcmp olt", x, low), constant(low, x.scalar), x)
    return b.select(b.compare("fcmp ogt", x, high), constant(high, x.scalar), x)


def _exp(b: Builder, x: Value) -> Value:
    if "avx512" in b.cpu.isa and (x.scalar, x.lanes) == ("float", 16):
        return _exp_by_table(b, x)
    form = _FORMATS[x.scalar]
    x, rounder = _clamp(b, x, *form.exp_range), 1.5 * 2**form.mantissa
    shifted = _fma(b, x, 1 / math.log(2), rounder)
    n = b.binary("fsub", shifted, rounder)
    power = _polynomial(b, _fma(b, n, -form.ln2_low, _fma(b, n, -_LN2_HIGH, x)), form.exp)
    # Two factors, so that each is a normal number even where the result is not.
    rounder_bits = (2 * (form.bias + form.mantissa) + 1) << form.mantissa - 1
    biased = b.binary("add", b.convert("bitcast", shifted, form.integer), 2 * form.bias - rounder_bits)
    half = b.binary("lshr", biased, 1)
    for exponent in (half, b.binary("sub", biased, half)):
        factor = b.convert("bitcast", b.binary("shl", exponent, form.mantissa), x.scalar)
        power = b.binary("fmul", power, factor)
    return power


def _exp_by_table(b: Builder, x: Value) -> Value:
    """2ⁿ × 2^(j/16) × a cubic. The last instruction gives 0 or infinity, so only the remainder is clamped."""
    every, rounding = constant(-1, "i16"), constant(4, "i32")
    shifted = _fma(b, x, 1 / math.log(2), _ROUNDER / 16)
    n = b.binary("fsub", shifted, _ROUNDER / 16)
    table = constants([constant(2 ** (j / 16), "float").ref for j in range(16)], "float")
    power = b.call("llvm.x86.avx512.permvar.sf.512", "float", 16, table, b.convert("bitcast", shifted, "i32"))
    r = _fma(b, n, _LN2_HIGH - math.log(2), _fma(b, n, -_LN2_HIGH, x))
    limit, smaller = constant(0.03, "float", 16), constant(2, "i32")
    r = b.call("llvm.x86.avx512.mask.range.ps.512", "float", 16, r, limit, smaller, r, every, rounding)
    power = _fma(b, b.binary("fmul", power, r), _polynomial(b, r, (1, 0.500016, 1 / 6)), power)
    return b.call("llvm.x86.avx512.mask.scalef.ps.512", "float", 16, power, n, power, every, rounding)


def _log(b: Builder, x: Value) -> Value:
    form, scalar = _FORMATS[x.scalar], x.scalar
    tiny = b.compare("fcmp olt", x, 2.0 ** (1 - form.bias))
    bits = b.convert("bitcast", b.select(tiny, b.binary("fmul", x, 2.0**form.mantissa), x), form.integer)
    two_thirds = (form.bias - 1 << form.mantissa) + (1 << form.mantissa) // 3 + 1
    exponent = b.binary("ashr", b.binary("sub", bits, two_thirds), form.mantissa)
    mantissa = b.convert("bitcast", b.binary("sub", bits, b.binary("shl", exponent, form.mantissa)), scalar)
    f = b.binary("fsub", mantissa, 1)  # from -1/3 to 1/3
    n = b.convert("sitofp", b.convert("trunc", exponent, "i32"), scalar)
    n = b.binary("fsub", n, b.select(tiny, constant(form.mantissa, scalar), 0))
    if scalar == "float":
        result = _fma(b, b.binary("fmul", f, f), _polynomial(b, f, _LOG), f)
    else:  # 2 atanh(s), in which 2s = f - s f
        s = b.binary("fdiv", f, b.binary("fadd", f, 2))
        series = _polynomial(b, z := b.binary("fmul", s, s), [2 / (2 * k + 3) for k in range(11)])
        result = _fma(b, s, b.binary("fsub", b.binary("fmul", z, series), f), f)
    result = _fma(b, n, math.log(2), result)
    edge = b.select(b.compare("fcmp oeq", x, 0), constant(-math.inf, scalar), math.nan)
    return b.select(
        b.compare("fcmp ogt", x, 0), b.select(b.compare("fcmp oeq", x, math.inf), x, result), edge
    )


def _wave(phase: float, b: Builder, x: Value) -> tuple[Value, Value]:
    """sin(x + phase × π), and the lanes whose argument is too large for this reduction."""
    shifted = b.binary("fadd", _fma(b, x, 1 / math.pi, phase), _ROUNDER)
    r, n = x, b.binary("fsub", b.binary("fsub", shifted, _ROUNDER), phase)
    for part in _PI:
        r = b.intrinsic("fma", n, -part, r)
    square = b.binary("fmul", r, r)
    sine = b.binary("fmul", r, _fma(b, square, _polynomial(b, square, _SIN), 1))
    sign = b.binary("shl", b.convert("bitcast", shifted, "i32"), 31)
    result = b.convert("bitcast", b.binary("xor", b.convert("bitcast", sine, "i32"), sign), "float")
    result = result if phase else b.select(b.compare("fcmp oeq", x, 0), x, result)
    return result, b.compare("fcmp uge", b.intrinsic("fabs", x), 2.0**17)


def _power(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """exp(y log x) in float64, and the lanes that have a sign or a special case to settle."""
    product = b.binary("fmul", b.convert("fpext", y, "double"), _log(b, b.convert("fpext", x, "double")))
    result = b.convert("fptrunc", _exp(b, product), "float")
    negative = b.compare("icmp slt", b.convert("bitcast", x, "i32"), 0)
    return result, b.binary("or", negative, b.compare("fcmp uno", result, result))


def _mostly(name: str, usual: Callable[..., tuple[Value, Value]], b: Builder, *args: Value) -> Value:
    """`usual`, or the C library for a vector with a rare lane. As a function, the branch can be hoisted."""
    lanes = max(arg.lanes for arg in args)
    symbol, inner = f"tw.{name}.{suffix('float', lanes)}", Builder(b.cpu, b.declarations)
    params = [Value(f"%a{n}", "float", lanes) for n in range(len(args))]
    result, rare = usual(inner, *params)
    inner.slots[symbol, 0] = result

    def exactly() -> None:
        inner.slots[symbol, 0] = inner.intrinsic(name, *(p._replace(depth=inner.depth) for p in params))

    inner.branches([(inner.any_lane(rare), exactly)])
    inner.effect(f"ret {inner.slots[symbol, 0]}")
    b.declarations[inner.text(f"define internal {result.type} @{symbol}({', '.join(map(str, params))})")] = (
        None
    )
    wide = [b.splat(arg, lanes) for arg in args]
    text = f"call {result.type} @{symbol}({', '.join(map(str, wide))})"
    return b.make(text, "float", lanes, max(arg.depth for arg in args))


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


_FLOAT32 = {"erf": _saturating(4, *_ERF), "tanh": _saturating(9.1, *_TANH)}
_MOSTLY: dict[str, Callable[..., tuple[Value, Value]]] = {
    "sin": partial(_wave, 0),
    "cos": partial(_wave, 0.5),
    "pow": _power,
}


def emit(b: Builder, name: str, *args: Value) -> Value | None:
    """The function's value, or None to leave it to LLVM and the C library."""
    x, lanes = args[0], max(arg.lanes for arg in args)
    if name in ("exp", "log"):
        return (_exp if name == "exp" else _log)(b, x)
    if x.scalar != "float":
        return None
    if name in _FLOAT32:
        return _FLOAT32[name](b, x)
    if name in _MOSTLY and lanes > 2 and not b.cpu.isa.isdisjoint(("avx2", "neon")):
        return _mostly(name, _MOSTLY[name], b, *args)
    return None
