"""Values: typed, immutable, and free of side effects.

Build them with `const`, `op`, `cast`, `holds` and `select`, which check types and fold what is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.errors import ProgramError, unknown
from tilewright.ir import dtypes
from tilewright.ir.index import Index, Var, linear, rebuild


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major tensor. Equal only to itself. A `constant` parameter is the same on every call."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)


class Expr:
    """Nodes compare by structure. Hash, variables and loads are worked out once."""

    dtype: str

    def _fields(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in getattr(self, "__match_args__", ()))

    @cached_property
    def _hash(self) -> int:
        return hash(self._fields())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        same = isinstance(other, Expr) and type(other) is type(self) and self._hash == other._hash
        return same and isinstance(other, Expr) and self._fields() == other._fields()

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The values directly beneath, those that serve as indices included."""
        return tuple(a.value for e in self.indices for a in e.lookups())

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*(e.vars for e in self.indices), *(e.vars for e in self.operands))

    def walk(self) -> Iterator[Expr]:
        """Each distinct node once, parents first and left to right."""
        seen: set[int] = set()
        stack: list[Expr] = [self]
        while stack:
            if id(node := stack.pop()) not in seen:
                seen.add(id(node))
                yield node
                stack.extend(reversed(node.operands))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The distinct loads, in order of first appearance."""
        return tuple(dict.fromkeys(node for node in self.walk() if isinstance(node, Load)))

    def substitute(self, values: Mapping[Var, Index]) -> Expr:
        return self if self.vars.isdisjoint(values) else self.rewrite(index=lambda e: e.substitute(values))

    def rewrite(
        self, node: Callable[[Expr], Expr] | None = None, index: Callable[[Index], Index] | None = None
    ) -> Expr:
        """Rebuild from the leaves up, passing each index through `index` and each new node through `node`."""
        done: dict[int, Expr] = {}
        results: set[int] = set()

        def lookups(e: Index) -> Index:
            if node is None or not e.lookups():
                return e
            parts = [(rebuild(atom, lookups, lambda v: v.rewrite(node)), c) for atom, c in e.terms]
            return linear(parts, e.const)

        def at(e: Index) -> Index:
            return lookups(index(e) if index else e)

        def visit(e: Expr) -> Expr:
            if (new := done.get(id(e))) is not None:
                return new
            match e:
                case Load(buffer, where):
                    new = Load(buffer, tuple(map(at, where)))
                case Op(name, args, dtype):
                    new = _fold(name, tuple(map(visit, args)), dtype)
                case Cast(value, dtype):
                    new = cast(visit(value), dtype)
                case Select(condition, then, otherwise):
                    new = select(visit(condition), visit(then), visit(otherwise))
                case Holds(test):
                    new = holds(at(test))
                case IndexValue(of, dtype):
                    new = IndexValue(at(of), dtype)
                case _:
                    new = e
            if node and id(new) not in results:  # it may have folded to a child, which has had its turn
                new = node(new)
            results.add(id(new))
            done[id(e)] = new
            return new

        return visit(self)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: dtypes.Number
    dtype: str

    def _fields(self) -> tuple[object, ...]:
        return repr(self.value), self.dtype  # NaN equals NaN, and -0.0 differs from 0.0


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element. It is within the buffer wherever the selects above it let it be evaluated."""

    buffer: Buffer
    at: tuple[Index, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.buffer.dtype)

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """An index as an integer value."""

    of: Index
    dtype: str

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.of,)


@dataclass(frozen=True, eq=False)
class Holds(Expr):
    """Whether `test >= 0`. Every comparison of indices takes this form, so that borders can be found."""

    test: Index
    dtype = "bool"

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.test,)


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    """Integers wrap. A float becomes an integer by truncation, saturating, with NaN as 0."""

    value: Expr
    dtype: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """One of `OPS`, on arguments that all have one type."""

    name: str
    args: tuple[Expr, ...]
    dtype: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """Lazy: only the chosen side is evaluated."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.then.dtype)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise


TRUE, FALSE = Const(True, "bool"), Const(False, "bool")
COMPARISONS = ("lt", "le", "eq", "ne")
TRANSCENDENTALS = ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "pow")

# name: (arity, the kinds of type that it takes: float, integer, bool).
# `div` truncates on integers, and `mod` is its remainder. An integer divided by zero gives 0, as in NumPy.
# `min` and `max` pass NaN on. `round` takes halves to even. Shift counts are taken modulo the width.
OPS: dict[str, tuple[int, str]] = {
    **dict.fromkeys(("add", "sub", "mul", "div"), (2, "fi")),
    **dict.fromkeys(("min", "max", *COMPARISONS), (2, "fib")),
    **dict.fromkeys(("mod", "floordiv", "floormod", "shl", "shr"), (2, "i")),
    **dict.fromkeys(("and", "or", "xor"), (2, "ib")),
    **dict.fromkeys(("neg", "abs"), (1, "fi")),
    **dict.fromkeys(("sqrt", "rsqrt", "floor", "ceil", "round", "trunc", *TRANSCENDENTALS), (1, "f")),
    "pow": (2, "f"),
    "not": (1, "ib"),
}
REDUCERS = ("add", "mul", "min", "max", "and", "or", "xor")


def const(value: dtypes.Number, dtype: str) -> Const:
    return Const(dtypes.coerce(value, dtype), dtype)


def identity(reducer: str, dtype: str) -> Const:
    """The value that `reducer` ignores."""
    low, high = dtypes.limits(dtype)
    ones = -1 if dtypes.is_signed(dtype) else high
    return const({"mul": 1, "min": high, "max": low, "and": ones}.get(reducer, 0), dtype)


def op(name: str, *args: Expr) -> Expr:
    if name not in OPS:
        raise ProgramError(unknown("operation", name, OPS))
    arity, kinds = OPS[name]
    if len(args) != arity:
        raise ProgramError(f"{name} takes {arity} argument(s), not {len(args)}")
    dtype = args[0].dtype
    if args[-1].dtype != dtype:
        raise ProgramError(f"{name} of {dtype} and {args[-1].dtype}: cast one of them")
    if ("f" if dtypes.is_float(dtype) else "b" if dtype == "bool" else "i") not in kinds:
        raise ProgramError(f"{name} does not take {dtype}: cast the argument")
    return _fold(name, args, "bool" if name in COMPARISONS else dtype)


def _fold(name: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    if dtype == "bool" and name in ("and", "or"):
        for known, other in (args, args[::-1]):
            if isinstance(known, Const):
                return other if known.value == (name == "and") else known
    elif dtype == "bool" and name == "not":
        match args[0]:
            case Const(value):
                return FALSE if value else TRUE
            case Holds(test):
                return Holds(-test - 1)
    return Op(name, args, dtype)


def cast(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else Cast(value, dtype)


def holds(test: Index) -> Expr:
    """`test >= 0`."""
    return TRUE if test.lo >= 0 else FALSE if test.hi < 0 else Holds(test)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition.dtype != "bool":
        raise ProgramError(f"a condition must be bool, not {condition.dtype}")
    if then.dtype != otherwise.dtype:
        raise ProgramError(f"the sides of a condition are {then.dtype} and {otherwise.dtype}: cast one")
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Select(condition, then, otherwise)
