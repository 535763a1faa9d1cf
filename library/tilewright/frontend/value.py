"""What a computation's body is written with: indices and values under Python's operators.

Python numbers and indices take the type of the value beside them. Values of two types meet in the wider.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import dtypes, expr, index
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index

if TYPE_CHECKING:
    from tilewright.frontend.tensor import Tensor


def _operator(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: apply(name, b, a) if swap else apply(name, a, b)


class Value:
    """An element-level expression, with the tensors that it reads."""

    __array_ufunc__ = None  # so that `np.float32(2) * value` comes here

    def __init__(self, node: Expr, sources: tuple[Tensor, ...] = ()) -> None:
        self.node, self.sources = node, sources

    @property
    def dtype(self) -> str:
        return self.node.dtype

    def astype(self, dtype: object) -> Value:
        return Value(expr.cast(self.node, dtypes.checked(dtype)), self.sources)

    def __bool__(self) -> bool:
        raise ProgramError(
            "a tensor expression has no truth value: use tw.if_then_else, tw.maximum or tw.minimum, "
            "and write `&`, `|` and `~` for `and`, `or` and `not`"
        )

    def __float__(self) -> float:
        raise ProgramError(
            "a tensor expression is not a number: use tw.exp, tw.sqrt and the like, or .astype"
        )

    def __neg__(self) -> Value:
        return apply("sub", 0, self) if isinstance(self, Position) else apply("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("max", self, -self) if isinstance(self, Position) else apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __pow__(self, exponent: Operand) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return power(base, self)

    def __truediv__(self, other: Operand) -> Value:
        return _real("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _real("div", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)


class Position(Value):
    """An integer that depends on axes alone, kept as an index so that its range is known."""

    def __init__(self, at: Index) -> None:
        super().__init__(expr.IndexValue(at, "int32" if max(-at.lo, at.hi) < 1 << 31 else "int64"))
        self.at = at


Operand = Value | bool | int | float

_ON_INDICES: dict[str, Callable[[Index, Index], Index | Expr | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * b.const if not b.terms else None if a.terms else b * a.const,
    "floordiv": lambda a, b: None if b.terms else a // b.const,
    "floormod": lambda a, b: None if b.terms else a % b.const,
    "min": index.minimum,
    "max": index.maximum,
    "lt": lambda a, b: expr.holds(b - a - 1),
    "le": lambda a, b: expr.holds(b - a),
    "eq": lambda a, b: expr.op("and", expr.holds(a - b), expr.holds(b - a)),
    "ne": lambda a, b: expr.op("or", expr.holds(a - b - 1), expr.holds(b - a - 1)),
}


def operand(x: Any) -> Operand:
    if isinstance(x, np.generic | np.ndarray) and x.ndim == 0:
        x = x.item()
    if not isinstance(x, Value | bool | int | float):
        hint = ": index it, as in x[i, j]" if type(x).__name__ == "Tensor" else ""
        raise ProgramError(f"expected a tensor's element, an index or a number, not {type(x).__name__}{hint}")
    return x


def as_index(x: Operand) -> Index | None:
    return x.at if isinstance(x, Position) else index.const(x) if type(x) is int else None


def promote(a: str, b: str) -> str:
    """The type that two values meet in. Beside a float, an integer takes the float's type."""
    if a == b:
        return a
    if dtypes.is_float(a) != dtypes.is_float(b):
        return a if dtypes.is_float(a) else b
    if dtypes.is_float(a):
        return "float64" if "float64" in (a, b) else "float32"
    if dtypes.is_float(both := np.promote_types(a, b).name):
        raise ProgramError(f"no integer type holds both {a} and {b}: cast one of them")
    return both


def unify(*operands: Operand, real: bool = False) -> tuple[list[Expr], tuple[Tensor, ...]]:
    """The operands in one type, a float type if `real`, and the tensors that they read."""
    dtype = "bool"
    for x in operands:
        if isinstance(x, Value) and not isinstance(x, Position):
            dtype = promote(dtype, x.dtype)
    if not dtypes.is_float(dtype) and (real or any(isinstance(x, float) for x in operands)):
        dtype = "float32"
    for x in operands:
        if isinstance(x, Position) and not dtypes.is_float(dtype):
            low, high = dtypes.limits(dtype)
            dtype = (
                dtype if dtype != "bool" and low <= x.at.lo <= x.at.hi <= high else promote(dtype, x.dtype)
            )
    if dtype == "bool" and (whole := [x for x in operands if type(x) is int]):
        dtype = "int32" if max(map(abs, whole)) < 1 << 31 else "int64"
    nodes = [expr.cast(x.node, dtype) if isinstance(x, Value) else expr.const(x, dtype) for x in operands]
    return nodes, _sources(*operands)


def _sources(*operands: Operand) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys(t for x in operands if isinstance(x, Value) for t in x.sources))


def as_value(x: Operand) -> Value:
    return x if isinstance(x := operand(x), Value) else Value(unify(x)[0][0])


def const(number: dtypes.Number, dtype: object = "float32") -> Value:
    """A number of a given type."""
    return Value(expr.const(number, dtypes.checked(dtype)))


def apply(name: str, *operands: Operand) -> Value:
    """One of `expr.OPS`. On indices the result stays an index wherever it can."""
    operands = tuple(map(operand, operands))
    if name in _ON_INDICES:
        a, b = map(as_index, operands)
        if a is not None and b is not None:
            if name in ("floordiv", "floormod") and b == index.ZERO:
                raise ProgramError("an index is divided by zero")
            if (result := _ON_INDICES[name](a, b)) is not None:
                return Position(result) if isinstance(result, Index) else Value(result)
            if name == "mul" and max(-a.lo, a.hi) * max(-b.lo, b.hi) >= 1 << 31:
                operands = tuple(as_value(x).astype("int64") for x in operands)
    nodes, sources = unify(*operands)
    if name in ("floordiv", "floormod") and dtypes.is_float(nodes[0].dtype):
        raise ProgramError(f"`//` and `%` take integers, not {nodes[0].dtype}: use tw.floor(a / b)")
    if name in ("add", "mul") and nodes[0].dtype == "bool":
        name = "or" if name == "add" else "and"
    return Value(expr.op(name, *nodes), sources)


def _real(name: str, *operands: Operand) -> Value:
    nodes, sources = unify(*map(operand, operands), real=True)
    return Value(expr.op(name, *nodes), sources)


def if_then_else(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` where `condition` holds, else `otherwise`. Only the chosen side is evaluated."""
    test = as_value(condition)
    nodes, sources = unify(operand(then), operand(otherwise))
    return Value(expr.select(test.node, *nodes), tuple(dict.fromkeys(test.sources + sources)))


where = if_then_else


def maximum(a: Operand, b: Operand) -> Value:
    """The greater of two values or indices. NaN is passed on."""
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The lesser of two values or indices. NaN is passed on."""
    return apply("min", a, b)


def clip(x: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent`. Small whole exponents become products."""
    exponent = operand(exponent)
    if isinstance(exponent, Value) or exponent not in (1, 2, 3, 4):
        return _real("pow", base, exponent)
    x = as_value(base) if isinstance(exponent, int) else Value(*_single(base))
    square = x * x
    return (x, square, square * x, square * square)[int(exponent) - 1]


def _single(x: Operand) -> tuple[Expr, tuple[Tensor, ...]]:
    (node,), sources = unify(operand(x), real=True)
    return node, sources


def _function(name: str) -> Callable[[Operand], Value]:
    def function(x: Operand) -> Value:
        return _real(name, x)

    function.__name__ = function.__qualname__ = name
    return function


exp, log, tanh, erf, sigmoid = map(_function, ("exp", "log", "tanh", "erf", "sigmoid"))
sin, cos, sqrt, rsqrt = map(_function, ("sin", "cos", "sqrt", "rsqrt"))
floor, ceil, trunc, rint = map(_function, ("floor", "ceil", "trunc", "round"))
