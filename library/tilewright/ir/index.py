"""Integer index arithmetic, kept in a normal form so that no simplifier pass is needed.

An index is a constant plus a sum of coefficient × atom. Division and remainder floor, as in Python.
Every index knows a range `[lo, hi]` that holds for all values of its variables.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.ir.expr import Expr

_serials = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()


class Atom:
    """A term's variable part. `key` orders the terms of an index."""

    __slots__ = ("hi", "key", "lo", "vars")
    lo: int
    hi: int
    key: tuple[Any, ...]
    vars: frozenset[Var]


class Var(Atom):
    """A loop or a block axis that runs over `range(extent)`. Equal only to itself."""

    __slots__ = ("extent", "index", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.lo, self.hi, self.key = 0, extent - 1, (0, next(_serials))
        self.vars = frozenset((self,))
        self.index: Index = _of(self)

    def __repr__(self) -> str:
        return self.name


class _Compound(Atom):
    __slots__ = ("_hash", "_parts")

    def _identify(self, *parts: object) -> None:
        self._parts = parts
        self._hash = hash((self.key[0], *parts))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and isinstance(other, _Compound) and self._parts == other._parts


class Div(_Compound):
    """`of // by`. Made only by `Index.__floordiv__`."""

    __slots__ = __match_args__ = ("of", "by")

    def __init__(self, of: Index, by: int) -> None:
        self.of, self.by, self.vars = of, by, of.vars
        self.lo, self.hi, self.key = of.lo // by, of.hi // by, (1, of.key, by)
        self._identify(of, by)

    def __repr__(self) -> str:
        return f"({self.of}) // {self.by}"


class Mod(_Compound):
    """`of % by`. Made only by `Index.__mod__`."""

    __slots__ = __match_args__ = ("of", "by")

    def __init__(self, of: Index, by: int) -> None:
        self.of, self.by, self.vars = of, by, of.vars
        self.lo, self.hi, self.key = 0, by - 1, (2, of.key, by)
        self._identify(of, by)

    def __repr__(self) -> str:
        return f"({self.of}) % {self.by}"


class Min(_Compound):
    """The smaller of two indices. Made only by `minimum`."""

    __slots__ = __match_args__ = ("a", "b")

    def __init__(self, a: Index, b: Index) -> None:
        self.a, self.b, self.vars = a, b, a.vars | b.vars
        self.lo, self.hi, self.key = min(a.lo, b.lo), min(a.hi, b.hi), (3, a.key, b.key)
        self._identify(a, b)

    def __repr__(self) -> str:
        return f"min({self.a}, {self.b})"


class Lookup(_Compound):
    """An integer value used as an index (a gather). Outside `range(extent)` it is an error at run time."""

    __slots__ = __match_args__ = ("value", "extent")

    def __init__(self, value: Expr, extent: int) -> None:
        self.value, self.extent, self.vars = value, extent, value.vars
        self.lo, self.hi, self.key = 0, extent - 1, (4, repr(value), extent)
        self._identify(value, extent)

    def __repr__(self) -> str:
        return f"lookup({self.value})"


Terms = tuple[tuple[Atom, int], ...]


class Index:
    """An integer expression in normal form. Build one from `Var.index`, `const` and the operators."""

    __slots__ = ("_hash", "const", "hi", "lo", "terms", "vars")

    def __init__(self, terms: Terms, const: int) -> None:
        self.terms, self.const = terms, const
        lo = hi = const
        found = _NO_VARS
        for atom, c in terms:
            found = found | atom.vars if found else atom.vars
            if c > 0:
                lo, hi = lo + c * atom.lo, hi + c * atom.hi
            else:
                lo, hi = lo + c * atom.hi, hi + c * atom.lo
        self.lo, self.hi, self.vars = lo, hi, found
        self._hash = 0

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple((atom.key, c) for atom, c in self.terms), self.const

    @property
    def var(self) -> Var | None:
        """The variable that this index is, if it is nothing more."""
        if len(self.terms) == 1 and self.const == 0:
            atom, c = self.terms[0]
            if c == 1 and isinstance(atom, Var):
                return atom
        return None

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((self.terms, self.const))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.const == other.const and self.terms == other.terms

    def __repr__(self) -> str:
        parts = [repr(atom) if c == 1 else f"{atom} * {c}" for atom, c in self.terms]
        return " + ".join(parts + [str(self.const)] * (self.const != 0 or not parts))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.const + other) if other else self
        return linear(((self, 1), (other, 1)))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other if isinstance(other, int) else linear(((self, 1), (other, -1)))

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, by: int) -> Index:
        if by == 1:
            return self
        return Index(tuple((atom, c * by) for atom, c in self.terms), self.const * by) if by else ZERO

    __rmul__ = __mul__

    def __floordiv__(self, by: int) -> Index:
        if by <= 1:
            return self if by == 1 else _negative_divisor(-self // -by if by else None)
        whole, rest = self._pull(by)
        if rest.lo // by == rest.hi // by:
            return whole + rest.lo // by
        if digit := rest._low_digit(by):
            size, high, _ = digit
            return whole + high // (by // size)
        if len(rest.terms) == 1 and rest.terms[0][1] == 1:
            match rest.terms[0][0]:
                case Div(of, inner):
                    return whole + (of + rest.const * inner) // (inner * by)
                case Mod(of, period) if period % by == 0 and rest.const == 0:
                    return whole + of // by % (period // by)
        return whole + _of(Div(rest, by))

    def __mod__(self, by: int) -> Index:
        if by <= 1:
            return ZERO if by == 1 else _negative_divisor(-(-self % -by) if by else None)
        rest = self._pull(by)[1]
        if rest.lo // by == rest.hi // by:
            return rest - rest.lo // by * by
        if digit := rest._low_digit(by):
            size, high, low = digit
            return _sum(((high % (by // size), size), (low, 1)), 0)
        for atom, c in rest.terms:
            if isinstance(atom, Mod) and atom.by * c % by == 0:
                return _sum(((rest, 1), (_of(atom), -c), (atom.of, c)), 0) % by
        return _of(Mod(rest, by))

    def _pull(self, by: int) -> tuple[Index, Index]:
        """`whole, rest` with `self == whole * by + rest`, and no multiple of `by` left in `rest`."""
        whole = tuple((atom, c // by) for atom, c in self.terms if c % by == 0)
        rest = tuple(term for term in self.terms if term[1] % by)
        return Index(whole, self.const // by), Index(rest, self.const % by)

    def _low_digit(self, by: int) -> tuple[int, Index, Index] | None:
        """`size, high, low` with `self == high * size + low`, `0 <= low < size`, and `size` dividing `by`."""
        for size in sorted({math.gcd(c, by) for _, c in self.terms} - {1}, reverse=True):
            high, low = self._pull(size)
            if (carry := low.lo // size) == low.hi // size:
                return size, high + carry, low - carry * size
        return None

    def coefficient(self, var: Var) -> int | None:
        """The step of this index for one step of `var`; None where that is not a constant."""
        step = 0
        if var in self.vars:
            for atom, c in self.terms:
                if atom is var:
                    step = c
                elif var in atom.vars:
                    return None
        return step

    def partition(self, inner: frozenset[Var] | set[Var]) -> tuple[Index, Index]:
        """The terms free of `inner` with the constant, and the terms that touch it."""
        if self.vars.isdisjoint(inner):
            return self, ZERO
        outside = tuple(term for term in self.terms if term[0].vars.isdisjoint(inner))
        inside = tuple(term for term in self.terms if not term[0].vars.isdisjoint(inner))
        return Index(outside, self.const), Index(inside, 0)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.vars.isdisjoint(values):
            return self

        def replace(atom: Atom) -> Index:
            if isinstance(atom, Var):
                return values.get(atom, atom.index)
            return rebuild(atom, lambda e: e.substitute(values), lambda v: v.substitute(values))

        return linear([(replace(atom), c) for atom, c in self.terms], self.const)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones too, short of those inside a lookup's value."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Div | Mod):
                yield from atom.of.atoms()
            elif isinstance(atom, Min):
                yield from atom.a.atoms()
                yield from atom.b.atoms()

    def lookups(self) -> Sequence[Lookup]:
        if not self.terms or type(self.terms[-1][0]) is Var:  # variables sort first
            return ()
        return [atom for atom in self.atoms() if isinstance(atom, Lookup)]

    def evaluate(self, values: Mapping[Var, Any], lookup: Callable[[Lookup], Any] | None = None) -> Any:
        """The value for integers or NumPy arrays of them."""
        total = self.const
        for atom, c in self.terms:
            match atom:
                case Var():
                    value = values[atom]
                case Div(of, by):
                    value = of.evaluate(values, lookup) // by
                case Mod(of, by):
                    value = of.evaluate(values, lookup) % by
                case Min(a, b):
                    x, y = a.evaluate(values, lookup), b.evaluate(values, lookup)
                    value = y + (x - y) * (x < y)
                case _:
                    assert lookup is not None and isinstance(atom, Lookup)
                    value = lookup(atom)
            total = total + value * c
        return total


def _negative_divisor(result: Index | None) -> Index:
    if result is None:
        raise ZeroDivisionError("an index is divided by zero")
    return result


def _of(atom: Atom) -> Index:
    return Index((), atom.lo) if atom.lo == atom.hi else Index(((atom, 1),), 0)


def const(value: int) -> Index:
    return Index((), value)


ZERO = const(0)


def atom_index(atom: Atom) -> Index:
    """The index that is `atom` alone."""
    return _of(atom)


def lookup(value: Expr, extent: int) -> Index:
    """`value` as an index into a dimension of `extent`. It stays, to be checked, even if only 0 fits."""
    return Index(((Lookup(value, extent), 1),), 0)


def rebuild(atom: Atom, index: Callable[[Index], Index], value: Callable[[Expr], Expr]) -> Index:
    """`atom` with its operands mapped, in normal form again."""
    match atom:
        case Div(of, by):
            return index(of) // by
        case Mod(of, by):
            return index(of) % by
        case Min(a, b):
            return minimum(index(a), index(b))
        case Lookup(inner, extent):
            return lookup(value(inner), extent)
    return _of(atom)


def _sum(parts: Iterable[tuple[Index, int]], constant: int) -> Index:
    total: dict[Atom, int] = {}
    for index, scale in parts:
        constant += index.const * scale
        for atom, c in index.terms:
            total[atom] = total.get(atom, 0) + c * scale
    terms = [term for term in total.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: term[0].key)
    return Index(tuple(terms), constant)


def linear(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """The sum of index × scale. `e // c * c + e % c` becomes `e`, so flattening an address cancels a fuse."""
    total = _sum(parts, constant)
    if len(total.terms) < 2 or type(total.terms[-1][0]) is Var:
        return total
    present = dict(total.terms)
    for atom, c in total.terms:
        if not isinstance(atom, Mod):
            continue
        high = atom.of // atom.by
        if high.terms and all(present.get(a) == k * c * atom.by for a, k in high.terms):
            return linear(((total, 1), (_of(atom), -c), (high, -c * atom.by), (atom.of, c)))
    return total


def minimum(a: Index, b: Index) -> Index:
    gap = a - b
    if gap.hi <= 0:
        return a
    if gap.lo >= 0:
        return b
    return _of(Min(a, b) if a.key < b.key else Min(b, a))


def maximum(a: Index, b: Index) -> Index:
    return -minimum(-a, -b)


def strides(shape: Iterable[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    extents = tuple(shape)
    return tuple(math.prod(extents[d + 1 :]) for d in range(len(extents)))


def flatten(indices: Iterable[Index], shape: Iterable[int]) -> Index:
    return linear(zip(indices, strides(shape)))


def unflatten(flat: Index, shape: Iterable[int]) -> tuple[Index, ...]:
    """The digits of `flat`. The first is not wrapped, so a `flat` past the end stays past the end."""
    extents = tuple(shape)
    digits = [flat // stride for stride in strides(extents)]
    return tuple(digit % extent if d else digit for d, (digit, extent) in enumerate(zip(digits, extents)))
