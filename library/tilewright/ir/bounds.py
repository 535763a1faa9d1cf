"""Keeping every load inside its buffer."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ProgramError
from tilewright.ir import points
from tilewright.ir.expr import Expr, Holds, IndexValue, Load, Op, Select
from tilewright.ir.index import Index, lookup
from tilewright.ir.program import Definition

Facts = frozenset[Index]
_MAX_CASES = 16
_MAX_VISITS = 20_000


def checked(definition: Definition) -> Definition:
    """`definition`, with each index in range under the selects above it, or else checked at run time.

    A load that is known to leave its buffer, with no select above it, is refused.
    """
    init = definition.init and _checked(definition.init)
    value = _checked(definition.value)
    same = value is definition.value and init is definition.init
    return definition if same else replace(definition, value=value, init=init)


def _checked(value: Expr) -> Expr:
    doubts = unproved(value)
    for (load, d), certain in doubts.items():
        if certain:
            name, extent = load.buffer.name, load.buffer.shape[d]
            raise ProgramError(
                f"{name} is read out of bounds: index {load.at[d]} leaves range({extent}) in dimension {d}"
            )
    suspects = {(load.buffer, d) for load, d in doubts}

    def guard(e: Expr) -> Expr:
        if not isinstance(e, Load):
            return e
        at = list(e.at)
        for d in _may_leave(e):
            if (e.buffer, d) in suspects:
                at[d] = lookup(IndexValue(at[d], "int64"), e.buffer.shape[d])
        return Load(e.buffer, tuple(at))

    return value.rewrite(guard) if doubts else value


def _may_leave(load: Load) -> list[int]:
    return [
        d for d, (index, n) in enumerate(zip(load.at, load.buffer.shape)) if index.lo < 0 or index.hi >= n
    ]


def unproved(value: Expr) -> dict[tuple[Load, int], bool]:
    """Each load and dimension not shown to be in range, and whether it certainly leaves the range."""
    risky = {load: dimensions for load in value.loads if (dimensions := _may_leave(load))}
    doubts: dict[tuple[Load, int], bool] = {}
    seen: set[tuple[int, Facts, bool]] = set()
    stack: list[tuple[Expr, Facts, bool]] = [(value, frozenset(), True)] if risky else []
    while stack:
        e, facts, bare = stack.pop()
        if (id(e), facts, bare) in seen:
            continue
        seen.add((id(e), facts, bare))
        if len(seen) > _MAX_VISITS:
            return {(load, d): False for load, dimensions in risky.items() for d in dimensions}
        if isinstance(e, Select):
            stack.append((e.condition, facts, bare))
            for side, truth in ((e.then, True), (e.otherwise, False)):
                if side.operands or isinstance(side, Load):
                    stack += [(side, facts | case, False) for case in cases(e.condition, truth)]
            continue
        stack += [(operand, facts, bare) for operand in e.operands]
        if isinstance(e, Load):
            for d in risky.get(e, ()):
                inside = points.within(e.at[d], e.buffer.shape[d], sorted(facts, key=lambda fact: fact.key))
                if not inside:
                    doubts[e, d] = doubts.get((e, d), False) or (bare and inside is False)
    return doubts


def cases(condition: Expr, truth: bool) -> list[Facts]:
    """Sets of indices, of which one at least is all `>= 0` wherever `condition` equals `truth`."""
    known: dict[tuple[int, bool], list[Facts]] = {}

    def visit(e: Expr, truth: bool) -> list[Facts]:
        if (found := known.get((id(e), truth))) is not None:
            return found
        match e:
            case Holds(test):
                found = [frozenset((test if truth else -test - 1,))]
            case Op("not", (inner,)):
                found = visit(inner, not truth)
            case Op("and" | "or" as name, (a, b)):
                left, right = visit(a, truth), visit(b, truth)
                found = [x | y for x in left for y in right] if (name == "and") == truth else left + right
            case _:
                found = [frozenset()]
        known[id(e), truth] = found if len(found) <= _MAX_CASES else [frozenset.intersection(*found)]
        return known[id(e), truth]

    return visit(condition, truth)
