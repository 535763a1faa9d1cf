"""Constants, casts and operations in C, with the meanings of `ir.expr` and no undefined behaviour."""

from __future__ import annotations

import math

from tilewright.codegen.c.dialects import Dialect
from tilewright.ir import dtypes

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}
# These name an argument more than once.
REPEATING = ("min", "max", "abs", "div", "mod", "floordiv", "floormod")


def is_half(dtype: str) -> bool:
    return dtypes.arithmetic(dtype) != dtype


def held_as(c: Dialect, dtype: str) -> str:
    return c.types[dtypes.arithmetic(dtype)]


def literal(c: Dialect, value: dtypes.Number, dtype: str) -> str:
    if dtypes.is_float(dtype) and math.isfinite(value):
        return f"({value!r}{'f' * (dtype != 'float64')})"
    if dtypes.is_float(dtype):
        bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
        return f"(({held_as(c, dtype)}){c.from_bits}({bits:#x}u))"
    if dtype == "int32" and value > -(1 << 31):
        return f"({value})"
    return f"(({c.types[dtype]}){int(value) % (1 << 64 if dtypes.BITS[dtype] == 64 else 1 << 32)}u)"


def cast(c: Dialect, x: str, source: str, target: str) -> str:
    """`x` is a name where a float becomes an integer."""
    if target == "bool":
        return f"({x} != 0)"
    plain = f"(({held_as(c, target)}){x})"
    if is_half(target):
        return f"tw_from_{target}(tw_to_{target}({plain}))"
    if dtypes.is_float(target) or not dtypes.is_float(source):
        return plain
    low, high = dtypes.limits(target)
    under, over = (literal(c, float(end), source) for end in (low, high + 1))
    least, most, zero = (literal(c, end, target) for end in (low, high, 0))
    return f"({x} != {x} ? {zero} : {x} <= {under} ? {least} : {x} >= {over} ? {most} : {plain})"


def operation(c: Dialect, name: str, dtype: str, a: str, b: str = "") -> str:
    """`dtype` is the arguments'."""
    if name in ("min", "max"):
        nan = f" || {a} != {a}" * dtypes.is_float(dtype)
        return f"({a} {'<' if name == 'min' else '>'} {b}{nan} ? {a} : {b})"
    if name in _INFIX and (dtypes.is_float(dtype) or name not in ("add", "sub", "mul", "div")):
        return f"({a} {_INFIX[name]} {b})"
    if not dtypes.is_float(dtype):
        return f"(!{a})" if dtype == "bool" else f"(({c.types[dtype]})({_integer(c, name, dtype, a, b)}))"
    suffix, one = c.float_suffix * (dtype != "float64"), literal(c, 1.0, dtype)
    if name in ("neg", "sigmoid"):
        return f"(-{a})" if name == "neg" else f"({one} / ({one} + exp{suffix}(-{a})))"
    return f"{_FUNCTIONS.get(name, name)}{suffix}({a}{', ' * bool(b)}{b})"


def _integer(c: Dialect, name: str, dtype: str, a: str, b: str) -> str:
    """Unsigned arithmetic wraps, so whatever may overflow is done in it."""
    bits, signed = dtypes.BITS[dtype], dtypes.is_signed(dtype)
    wide = f"({c.types['uint64' if bits == 64 else 'uint32']})"
    negated = f"({c.types[dtype]})(0 - {wide}{a})"
    quotient = f"({b} == 0 ? 0 : {f'{b} == -1 ? {negated} : ' * signed}{a} / {b})"
    rest = f"({b} == 0{f' || {b} == -1' * signed} ? 0 : {a} % {b})"
    behind = f"({rest} != 0 && ({a} < 0) != ({b} < 0))" if signed else "0"
    return {
        "div": quotient,
        "mod": rest,
        "floordiv": f"{quotient} - {behind}",
        "floormod": f"{rest} + ({behind} ? {b} : 0)",
        "shl": f"{wide}{a} << ({b} & {bits - 1})",
        "shr": f"{a} >> ({b} & {bits - 1})",
        "neg": negated,
        "abs": f"{a} < 0 ? {negated} : {a}" if signed else a,
        "not": f"~{a}",
    }.get(name) or f"{wide}{a} {_INFIX[name]} {wide}{b}"
