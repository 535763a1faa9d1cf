"""Which elements a block touches in one iteration of a loop: a bound on reads, the exact tile of writes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import ScheduleError
from tilewright.ir.index import (
    ZERO,
    Atom,
    Div,
    Index,
    Min,
    Mod,
    Var,
    atom_index,
    const,
    flatten,
    linear,
    minimum,
)
from tilewright.ir.points import Keys, TooManyPoints, distinct, groups, values
from tilewright.ir.program import Block

Span = tuple[Index, int]  # a start in terms of outer loops, and an extent
Vars = frozenset[Var]


def span(index: Index, inner: Vars) -> Span:
    """A range that holds `index` while the `inner` loops run."""
    parts, start, extent = [], index.const, 1
    for atom, c in index.terms:
        base, size = _atom_span(atom, inner)
        parts.append((base, c))
        start += min(0, c * (size - 1))
        extent += abs(c) * (size - 1)
    return linear(parts, start), extent


def _atom_span(atom: Atom, inner: Vars) -> Span:
    if isinstance(atom, Var):
        return (ZERO, atom.extent) if atom in inner else (atom.index, 1)
    whole = const(atom.lo), atom.hi - atom.lo + 1
    if atom_index(atom).lookups() or atom.vars <= inner:
        return whole
    match atom:
        case Div(of, by):
            base, size = span(of, inner)
            return base // by, ((base % by).hi + size - 1) // by + 1
        case Mod(of, by):
            base, size = span(of, inner)
            return (base % by, size) if (base % by).hi + size <= by else whole
        case Min(a, b):
            (base_a, size_a), (base_b, size_b) = span(a, inner), span(b, inner)
            return minimum(base_a, base_b), max(size_a, size_b)
    return whole


def box(accesses: Iterable[Sequence[Index]], inner: Vars, shape: Sequence[int]) -> list[Span]:
    """For each dimension, a range that holds all the accesses that fall inside `shape`."""
    result = []
    for size, indices in zip(shape, zip(*accesses)):
        spans = [span(e, inner) for e in dict.fromkeys(indices)]
        terms = spans[0][0].terms
        start = min(base.const for base, _ in spans)
        stop = max(base.const + extent for base, extent in spans)
        if not terms:
            start = min(max(start, 0), size - 1)
            stop = max(min(stop, size), start + 1)
        whole = stop - start >= size or any(base.terms != terms for base, _ in spans)
        result.append((ZERO, size) if whole else (Index(terms, start), stop - start))
    return result


def apart(spans: Iterable[Span]) -> set[Var]:
    """Loops in whose different iterations these ranges are sure not to meet."""
    found: set[Var] = set()
    for base, reach in spans:
        if all(isinstance(atom, Var) for atom, _ in base.terms):
            for atom, c in sorted(base.terms, key=lambda term: abs(term[1])):
                if abs(c) < reach:
                    break
                reach += abs(c) * atom.hi
            else:
                found |= base.vars
    return found


def components(indices: Sequence[Index], links: Sequence[Index] = ()) -> list[list[int]]:
    """Positions in `indices`, grouped so that no two groups share a variable, directly or through `links`."""
    found = ([d for d in group if d < len(indices)] for group in groups([*indices, *links]))
    return [group for group in found if group]


def points(indices: Sequence[Index], guards: Sequence[Index]) -> tuple[Keys, int]:
    """The distinct values of non-negative `indices`, flattened by their ranges, and how many were visited."""
    loops = frozenset[Var]().union(*(e.vars for e in indices))
    try:
        visited = values(flatten(indices, [e.hi + 1 for e in indices]), guards, loops)
    except TooManyPoints as error:
        raise ScheduleError(f"{indices}: {error}") from None
    return distinct(visited), len(visited)


@dataclass(frozen=True)
class Tile:
    """The elements `starts + positions` for which every guard holds; guards also see the outer loops."""

    starts: tuple[Index, ...]
    positions: tuple[Var, ...]
    guards: tuple[Index, ...]

    def is_whole(self, d: int, size: int) -> bool:
        free = not any(self.positions[d] in guard.vars for guard in self.guards)
        return free and self.starts[d] == ZERO and self.positions[d].extent >= size

    def contains(self, at: Sequence[Index], guards: Sequence[Index], shape: Sequence[int]) -> bool:
        """Whether `at` is in the tile whenever it is inside `shape` and `guards` hold."""
        offsets = {p: e - start for p, e, start in zip(self.positions, at, self.starts)}
        given = {*guards, *at, *(size - 1 - e for size, e in zip(shape, at))}
        wanted = [guard.substitute(offsets) for guard in self.guards]
        wanted += [bound for p, e in offsets.items() for bound in (e, p.extent - 1 - e)]
        return all(e.lo >= 0 or any((e - fact).lo >= 0 for fact in given) for e in wanted)


def tile(block: Block, inner: Vars) -> Tile | None:
    """Exactly what `block` writes while the `inner` loops run, if that is a box."""
    parts = [e.partition(inner) for e in block.at]
    starts, offsets = [start + e.lo for start, e in parts], [e - e.lo for _, e in parts]
    if not all(e.vars <= inner for e in offsets):
        return None
    unused = dict.fromkeys(inner - block.spatial_loops, ZERO)
    if any(guard.vars & block.repeats & unused.keys() for guard in block.guards):
        return None  # it is recomputed in some steps of that loop, and the first need not be one
    guards = [g for g in (guard.substitute(unused) for guard in block.guards) if g.lo < 0]
    local = [g for g in guards if g.vars and g.vars <= inner]
    extents = [e.hi + 1 for e in offsets]
    for group in components(offsets, local):
        found = [offsets[d] for d in group]
        linked = [g for g in local if any(g.vars & e.vars for e in found)]
        if len(found) == 1 and not linked and _dense(found[0]):
            continue
        flat, _ = points(found, linked)
        if not len(flat):
            return None
        for d, digits in zip(group, np.unravel_index(flat, [extents[d] for d in group])):
            extents[d] = int(digits.max()) + 1
        if len(flat) != math.prod(extents[d] for d in group):
            return None
    positions = tuple(Var(f"ax{d}", extent) for d, extent in enumerate(extents))
    carried = [_by_position(g, inner, offsets, positions) for g in guards if g not in local]
    kept = tuple(g for g in carried if g is not None)
    return Tile(tuple(starts), positions, kept) if len(kept) == len(carried) else None


def _dense(offset: Index) -> bool:
    reach = 1
    for atom, c in sorted(offset.terms, key=lambda term: term[1]):
        if not isinstance(atom, Var) or not 0 < c <= reach:
            return False
        reach += c * atom.hi
    return True


def _by_position(guard: Index, inner: Vars, offsets: list[Index], positions: Sequence[Var]) -> Index | None:
    """`guard` in terms of a position in the tile, where it tests the leading digits of one offset."""
    outside, inside = guard.partition(inner)
    if not inside.terms:
        return guard
    atom, c = inside.terms[0]
    for offset, position in zip(offsets, positions):
        scale = abs(dict(offset.terms).get(atom, 0) // c)
        for sign in (1, -1):
            if scale and not (gap := inside - offset // scale * sign).terms:
                return outside + gap + position.index // scale * sign
    return None
