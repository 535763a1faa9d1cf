"""What a script's operators and functions mean, with TVM's promotion of types.

A Python number takes the type of what it meets. Arithmetic on loops and axes stays `Exact` while it can.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import dtypes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Cast, Const, Expr, IndexValue, Op
from tilewright.ir.index import Index


@dataclass(frozen=True)
class Exact:
    """An index, and the type that it has if it is used as a value."""

    of: Index
    dtype: str = "int32"


Scalar = dtypes.Number | Exact | Expr
_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "lt", "le", "eq", "ne", "xor")
    },
    "div": operator.truediv,
    "floormod": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "pow": lambda a, b: a**b if isinstance(b, int) and 0 <= b <= 64 else math.pow(a, b),
    "shl": lambda a, b: a << min(b, 65),
    "shr": operator.rshift,
}


def describe(thing: object) -> str:
    if isinstance(thing, Buffer):
        return f"the buffer {thing.name}"
    if isinstance(thing, Expr | Exact):
        return "a computed value"
    return repr(thing)[:40] if isinstance(thing, str | dtypes.Number | None) else f"a {type(thing).__name__}"


def _fits(index: Index, dtype: str) -> bool:
    low, high = dtypes.limits(dtype)
    return low <= index.lo and index.hi <= high


def value(x: object, like: str | None = None) -> Expr:
    """`x` as a value. A Python number takes the type `like`, if that can hold it."""
    match x:
        case Expr():
            return x
        case Exact(of, dtype):
            dtype = dtype if _fits(of, dtype) else "int64"
            return IndexValue(of, dtype) if of.terms else expr.const(of.const, dtype)
        case bool():
            return expr.const(x, "bool")
        case int() | float() if like in dtypes.FLOATS:
            return expr.const(x, str(like))
        case int():
            fitting = (
                t for t in (like, "int32", "int64") if t in dtypes.INTEGERS and _fits(ix.const(x), str(t))
            )
            return expr.const(x, next(fitting, None) or "uint64")
        case float():
            return expr.const(x, "float32")
    raise ProgramError(f"expected a value, not {describe(x)}")


def exact(x: object) -> Index | None:
    match x:
        case Exact(of):
            return of
        case bool():
            return None
        case int(number) | Const(int(number), "int32" | "int64"):
            return ix.const(number)
    return None


def as_index(e: Expr, levels: int = 8) -> Index | None:
    """The index that equals the integer value `e`, if there is one."""
    found = None
    match e:
        case Const(number):
            found = ix.const(int(number))
        case IndexValue(of):
            found = of
        case Cast(inner) if levels and inner.dtype in dtypes.INTEGERS:
            found = as_index(inner, levels - 1)
        case Op(name, (a, b)) if levels and not e.loads:
            left, right = as_index(a, levels - 1), as_index(b, levels - 1)
            found = None if left is None or right is None else _on_indices(name, left, right)
    return found if found is not None and _fits(found, e.dtype) else None


def _on_indices(name: str, a: Index, b: Index) -> Index | None:
    divisor = 0 if b.terms else b.const
    match name:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul" if not (a.terms and b.terms):
            return b * a.const if b.terms else a * b.const
        case "floordiv" | "div" if divisor and (name == "floordiv" or (a.lo >= 0 < divisor)):
            return a // divisor
        case "floormod" | "mod" if divisor and (name == "floormod" or (a.lo >= 0 < divisor)):
            return a % divisor
        case "min" | "max":
            return (ix.minimum if name == "min" else ix.maximum)(a, b)
        case "shl" | "shr" if not b.terms and 0 <= b.const < 31:
            return a * (1 << b.const) if name == "shl" else a // (1 << b.const)
        case "and" if not b.terms and b.const >= 0 and not b.const & (b.const + 1):
            return a % (b.const + 1)
    return None


def _compare(name: str, gap: Index) -> Expr:
    """`a name b`, where `gap` is `b - a`."""
    if name == "eq":
        return expr.op("and", expr.holds(-gap), expr.holds(gap))
    if name == "ne":
        return expr.op("or", expr.holds(gap - 1), expr.holds(-gap - 1))
    return expr.holds(gap - (name == "lt"))


def promoted(a: object, b: object) -> tuple[Expr, Expr]:
    x = value(a, None if isinstance(b, dtypes.Number) else value(b).dtype)
    y = value(b, None if isinstance(a, dtypes.Number) else x.dtype)
    dtype = max(
        x.dtype, y.dtype, key=lambda t: (dtypes.is_float(t), t != "bool", dtypes.BITS[t], t[0] == "u")
    )
    if {x.dtype, y.dtype} == {"float16", "bfloat16"}:
        dtype = "float32"
    return expr.cast(x, dtype), expr.cast(y, dtype)


def binary(name: str, a: object, b: object) -> Scalar:
    if isinstance(a, dtypes.Number) and isinstance(b, dtypes.Number) and name in _ON_NUMBERS:
        try:
            number: dtypes.Number = _ON_NUMBERS[name](a, b)
        except (ArithmeticError, TypeError, ValueError) as cause:
            raise ProgramError(f"cannot work out {name} of {a} and {b}: {cause}") from None
        return number
    left, right = exact(a), exact(b)
    if left is not None and right is not None and not (isinstance(a, Const) and isinstance(b, Const)):
        if name in expr.COMPARISONS:
            return _compare(name, right - left)
        if name in ("floordiv", "floormod", "div", "mod") and right == ix.ZERO:
            raise ProgramError("an index is divided by zero")
        if (index := _on_indices(name, left, right)) is not None:
            return Exact(index, max(getattr(side, "dtype", "int32") for side in (a, b)))
    x, y = promoted(a, b)
    if dtypes.is_float(x.dtype) and name in ("floordiv", "floormod", "mod"):
        whole = expr.op("trunc" if name == "mod" else "floor", expr.op("div", x, y))
        return whole if name == "floordiv" else expr.op("sub", x, expr.op("mul", whole, y))
    if name == "pow" and isinstance(b, int) and b == 2:
        return expr.op("mul", x, x)
    return expr.op(name, x, y)


def divide(a: object, b: object) -> Scalar:
    """The `/` operator."""
    if not all(isinstance(x, dtypes.Number) for x in (a, b)) and not dtypes.is_float(promoted(a, b)[0].dtype):
        raise ProgramError("/ of integers is ambiguous: write //, T.truncdiv, or cast to a float type")
    return binary("div", a, b)


def unary(name: str, x: object) -> Scalar:
    if name == "neg" and isinstance(x, dtypes.Number | Exact):
        return Exact(-x.of, x.dtype) if isinstance(x, Exact) else -x
    if name == "abs" and isinstance(x, Exact):
        return Exact(ix.maximum(x.of, -x.of), x.dtype)
    only_floats = expr.OPS[name][1] == "f"
    e = value(x, "float32" if only_floats else None)
    if only_floats and not dtypes.is_float(e.dtype):
        return e if name in ("floor", "ceil", "round", "trunc") else expr.op(name, expr.cast(e, "float32"))
    return expr.op(name, e)


def condition(x: object) -> Expr:
    e = value(x)
    return e if e.dtype == "bool" else value(binary("ne", x, 0))


def select(test: object, then: object, otherwise: object) -> Expr:
    return expr.select(condition(test), *promoted(then, otherwise))


def cast(x: object, dtype: object) -> Expr:
    name = dtypes.checked(dtype)
    if isinstance(x, Exact) and name in dtypes.INTEGERS:
        return IndexValue(x.of, name)
    return expr.cast(value(x, name), name)


def constant(dtype: str, x: object) -> Expr:
    """`T.float32(x)` and its kin."""
    if isinstance(x, str) and dtypes.is_float(dtype) and x.lower().lstrip("+-") in ("inf", "nan"):
        x = float(x[-3:]) * (-1 if x[0] == "-" else 1)
    return expr.const(x, dtype) if isinstance(x, dtypes.Number) else cast(x, dtype)


def extreme(sign: int, dtype: object) -> Expr:
    """The least or greatest finite value, as in TVM."""
    name = dtypes.checked(dtype)
    if not dtypes.is_float(name):
        return expr.const(dtypes.limits(name)[sign > 0], name)
    return expr.const(
        sign * ((2 - 2**-7) * 2.0**127 if name == "bfloat16" else float(np.finfo(name).max)), name
    )


def _exp(x: object) -> Scalar:
    return unary("exp", x)


def _log1p(x: object) -> Scalar:
    """`log(u) * x / (u - 1)` for `u = 1 + x`, which cancels the rounding of `u`."""
    u = binary("add", x, 1.0)
    plain = binary("or", binary("eq", u, 1), binary("eq", u, math.inf))
    return select(plain, x, binary("mul", unary("log", u), binary("div", x, binary("sub", u, 1))))


def _expm1(x: object) -> Scalar:
    """`tanh(x / 2) * (exp(x) + 1)`, which stays accurate near zero."""
    return binary("mul", unary("tanh", binary("mul", x, 0.5)), binary("add", _exp(x), 1))


def _cosh(x: object) -> Scalar:
    return binary("mul", binary("add", _exp(x), _exp(unary("neg", x))), 0.5)


def _named(function: Callable[..., Scalar], name: str) -> Callable[..., Scalar]:
    return (lambda x: function(name, x)) if function is unary else (lambda a, b: function(name, a, b))


_ALIASES = {
    **{
        "fabs": "abs",
        "nearbyint": "round",
        "power": "pow",
        "fmod": "mod",
        "truncmod": "mod",
        "truncdiv": "div",
    },
    **{"indexdiv": "floordiv", "indexmod": "floormod", "shift_left": "shl", "shift_right": "shr"},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not")},
    **{name.title(): name for name in ("add", "sub", "mul", "div", "mod", "min", "max", "and", "or", "not")},
    **{"FloorDiv": "floordiv", "FloorMod": "floormod", "LT": "lt", "LE": "le", "EQ": "eq", "NE": "ne"},
}
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{
        spelling: _named(unary if expr.OPS[name][0] == 1 else binary, name)
        for spelling, name in ({name: name for name in expr.OPS} | _ALIASES).items()
    },
    "if_then_else": select,
    "Select": select,
    "cast": cast,
    "Cast": lambda dtype, value: cast(value, dtype),
    "IntImm": lambda dtype, value: constant(dtypes.checked(dtype), value),
    "FloatImm": lambda dtype, value: constant(dtypes.checked(dtype), value),
    "min_value": lambda dtype: extreme(-1, dtype),
    "max_value": lambda dtype: extreme(1, dtype),
    "infinity": lambda dtype: constant(dtypes.checked(dtype), math.inf),
    "likely": condition,
    "ceildiv": lambda a, b: binary("floordiv", binary("sub", binary("add", a, b), 1), b),
    "fma": lambda a, b, c: binary("add", binary("mul", a, b), c),
    "exp2": lambda x: binary("pow", 2.0, x),
    "exp10": lambda x: binary("pow", 10.0, x),
    "log2": lambda x: binary("mul", unary("log", x), 1 / math.log(2)),
    "log10": lambda x: binary("mul", unary("log", x), 1 / math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "tan": lambda x: binary("div", unary("sin", x), unary("cos", x)),
    "cosh": _cosh,
    "sinh": lambda x: binary("mul", unary("tanh", x), _cosh(x)),
    "isnan": lambda x: binary("ne", x, x),
    "isinf": lambda x: binary("eq", unary("abs", x), math.inf),
    "isfinite": lambda x: binary("lt", unary("abs", x), math.inf),
}
