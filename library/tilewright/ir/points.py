"""Facts about indices over all values of their variables: by algebra, or else by bounded counting."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ProgramError
from tilewright.ir import index as ix
from tilewright.ir.index import Atom, Div, Index, Lookup, Min, Mod, Var

MAX_POINTS = 1 << 24
Keys = NDArray[np.int64]


class TooManyPoints(ProgramError):
    def __init__(self) -> None:
        super().__init__(f"it cannot be shown to be right without visiting over {MAX_POINTS:,} points")


def size(variables: Iterable[Var]) -> int:
    return math.prod(var.extent for var in variables)


def without_lookups(index: Index) -> Index:
    """`index` with a new variable for each lookup, which may have any value in its range."""
    if not index.lookups():
        return index
    parts = [
        (
            Var("any", a.extent).index
            if isinstance(a, Lookup)
            else ix.rebuild(a, without_lookups, lambda v: v),
            c,
        )
        for a, c in index.terms
    ]
    return ix.linear(parts, index.const)


def edges(indices: Sequence[Index], shape: Sequence[int]) -> list[Index]:
    """What is `>= 0` just where `indices` are inside `shape`."""
    return [edge for index, n in zip(indices, shape) for edge in (index, n - 1 - index)]


def groups(indices: Sequence[Index]) -> list[list[int]]:
    """Positions in `indices`, grouped so that no two groups share a variable."""
    found: list[tuple[frozenset[Var], list[int]]] = []
    for position, index in enumerate(indices):
        joined = [group for group in found if group[0] & index.vars]
        found = [group for group in found if not group[0] & index.vars]
        members = [member for _, others in joined for member in others]
        found.append((index.vars.union(*(group[0] for group in joined)), sorted([*members, position])))
    return [members for _, members in found]


def values(index: Index, guards: Sequence[Index], over: Iterable[Var] = ()) -> Keys:
    """`index` at each point, of all the variables concerned, where every guard is `>= 0`."""
    variables = sorted(index.vars.union(over, *(guard.vars for guard in guards)), key=lambda var: var.key)
    if size(variables) > MAX_POINTS or any(max(-e.lo, e.hi) >> 63 for e in (index, *guards)):
        raise TooManyPoints
    at = dict(zip(variables, np.ix_(*(np.arange(var.extent) for var in variables))))
    shape = [var.extent for var in variables]
    live: Any = True
    for guard in guards:
        live = live & (guard.evaluate(at) >= 0)
    found = np.broadcast_to(np.asarray(index.evaluate(at), np.int64), shape)
    return found[np.broadcast_to(live, shape)] if guards else found.ravel()


def distinct(keys: Keys) -> Keys:
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])] if len(keys) else keys


def _floor(index: Index, facts: Sequence[Index], depth: int) -> int:
    """A lower bound, from the bounds of the atoms and from subtracting multiples of up to `depth` facts."""
    best = index.const + sum(abs(c) * _atom_floor(atom, c > 0, facts, depth) for atom, c in index.terms)
    terms = dict(index.terms)
    for fact in facts if depth else ():
        for atom, c in fact.terms:
            if terms.get(atom, 0) * c > 0:
                rest = _floor(index * abs(c) - fact * abs(terms[atom]), facts, depth - 1)
                best = max(best, -(-rest // abs(c)))
                break
    return best


def _atom_floor(atom: Atom, positive: bool, facts: Sequence[Index], depth: int) -> int:
    """A lower bound of the atom, or of its negation."""
    sign = 1 if positive else -1
    match atom:
        case Div(of, by) if depth:
            return sign * (sign * _floor(of * sign, facts, depth) // by)
        case Min(a, b) if depth:
            return (min if positive else max)(_floor(a * sign, facts, depth), _floor(b * sign, facts, depth))
    return atom.lo if positive else -atom.hi


def always(test: Index, facts: Sequence[Index] = ()) -> bool | None:
    """Whether `test >= 0` wherever every fact is. None if that is not known."""
    if test.lo >= 0 or test in facts:
        return True
    everything = [test, *facts]
    facts = [everything[i] for group in groups(everything) if 0 in group for i in group[1:]]
    if any(_floor(test, facts, depth) >= 0 for depth in range(1, 3 if len(facts) <= 8 else 2)):
        return True
    if any(e.lookups() for e in (test, *facts)):
        return None
    if not facts and all(isinstance(atom, Var) for atom, _ in test.terms):
        return False
    try:
        return bool((values(test, facts) >= 0).all())
    except TooManyPoints:
        return None


def within(index: Index, extent: int, facts: Sequence[Index] = ()) -> bool | None:
    """Whether `index` is in `range(extent)` wherever every fact is `>= 0`. None if that is not known."""
    if index.lo >= 0 and index.hi < extent:
        return True
    sides = always(index, facts), always(extent - 1 - index, facts)
    return False if False in sides else None if None in sides else True


def invert(indices: Sequence[Index], results: Sequence[Index]) -> dict[Var, Index] | None:
    """The variables of `indices` in terms of `results`, if they are laid out as digits. To be confirmed."""
    found: dict[Var, Index] = {}
    pending = list(zip(indices, results))
    while pending:
        wholes: dict[Index, Index] = {}
        for index, result in pending:
            rest = result - index.lo
            for atom, c in sorted(index.terms, key=lambda term: -abs(term[1])):
                digit = rest // c + atom.lo if c > 0 else atom.hi - rest // -c
                rest %= abs(c)
                match atom:
                    case Var():
                        found.setdefault(atom, digit)
                    case Div(of, by):
                        wholes[of] = wholes.get(of, ix.ZERO) + digit * by
                    case Mod(Index(terms=((Div(of, by), 1),), const=0)):
                        wholes[of] = wholes.get(of, ix.ZERO) + digit * by
                    case Mod(of):
                        wholes[of] = wholes.get(of, ix.ZERO) + digit
                    case _:
                        return None
        pending = list(wholes.items())
    return found


def one_to_one(indices: Sequence[Index]) -> bool:
    """Whether algebra shows that `indices` determine their variables, as after splits and fuses."""
    inverse = invert(indices, indices)
    return inverse is not None and all(inverse.get(v) == v.index for index in indices for v in index.vars)


class Image:
    """The points of a box of `shape` that `indices` reach where every guard is `>= 0`.

    Independent groups of variables are visited apart, so the cost is a sum rather than a product.
    """

    def __init__(self, indices: Sequence[Index], shape: Sequence[int], guards: Sequence[Index] = ()) -> None:
        self.indices, self.shape = list(map(without_lookups, indices)), shape
        self.guards = [g for g in dict.fromkeys([*guards, *edges(self.indices, shape)]) if g.lo < 0]

    def parts(self) -> Iterator[tuple[list[int], list[Index]]]:
        """The dimensions and guards of each independent group."""
        rank = len(self.indices)
        for group in groups([*self.indices, *self.guards]):
            yield [d for d in group if d < rank], [self.guards[g - rank] for g in group if g >= rank]

    def count(self) -> int:
        return math.prod(self._count(dimensions, guards) for dimensions, guards in self.parts())

    def _count(self, dimensions: list[int], guards: list[Index]) -> int:
        indices, shape = [self.indices[d] for d in dimensions], [self.shape[d] for d in dimensions]
        variables = frozenset().union(*(index.vars for index in indices))
        if one_to_one(indices):
            if not guards:
                return size(variables)
            fills_box = size(variables) == math.prod(e.hi + 1 for e in indices)
            clipped = {n - 1 - e for e, n in zip(indices, shape)}.issuperset(guards)
            if fills_box and clipped and all(e.lo == 0 for e in indices):  # splits that overshoot
                return math.prod(min(e.hi + 1, n) for e, n in zip(indices, shape))
        return len(distinct(values(ix.flatten(indices, shape), guards)))

    def keys(self, dimensions: Collection[int] | None = None) -> Keys:
        """The row-major position of each point, once. `dimensions` may choose some of the groups."""
        if math.prod(self.shape) >> 62:
            raise TooManyPoints
        keys, strides = np.zeros(1, np.int64), ix.strides(self.shape)
        for own, guards in self.parts():
            if dimensions is None or not own or own[0] in dimensions:
                part = distinct(values(ix.linear((self.indices[d], strides[d]) for d in own), guards))
                if len(keys) * len(part) > MAX_POINTS:
                    raise TooManyPoints
                keys = np.add.outer(keys, part).ravel()
        return keys

    def inside(self, other: Image) -> bool:
        """Whether `other`, in a box of the same shape, reaches every one of these points."""
        joint: list[set[int]] = [set()]
        for own, _ in (*self.parts(), *other.parts()):
            linked = [group for group in joint if group.intersection(own)]
            joint = [group for group in joint if group not in linked] + [set(own).union(*linked)]
        return all(np.isin(self.keys(group), other.keys(group)).all() for group in joint) or not self.count()
