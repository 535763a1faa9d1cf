"""Tails and padding, taken out of the hot path.

A guard or a padding test is a sum of loops known only at run time, and of unrolled and vector loops. As soon
as the first part is known, one branch picks a version of the code: the interior, where the test is gone, or
one of the few borders, where it has become a constant for each copy and lane.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.expr import Cast, Const, Expr, Holds, Op, holds
from tilewright.ir.index import Atom, Index, Min, Var, const, linear, maximum, minimum, rebuild
from tilewright.lower.flat import Allocate, Case, For, Invoke, Statement, Store, Switch, stores, walk

MAX_VERSIONS = 36
MAX_BORDERS = 3
Body = tuple[Statement, ...]


def specialise(body: Body) -> Body:
    static = frozenset(s.var for s in walk(body) if isinstance(s, For) and s.kind in ("unroll", "vectorized"))
    return _Borders(static).body(body, frozenset(), MAX_VERSIONS)


class _Borders:
    def __init__(self, static: frozenset[Var]) -> None:
        self.static = static
        self.splits: dict[Index, tuple[Index, int, Index] | None] = {}
        self.found: dict[Store, dict[Index, list[Index]]] = {}

    def split(self, test: Index) -> tuple[Index, int, Index] | None:
        """`key, scale, rest` with `test == key * scale + rest`; only `key` is unknown until run time."""
        if test not in self.splits:
            outer, inner = test.partition(self.static)
            self.splits[test] = None
            if outer.terms and inner.vars <= self.static and not test.lookups():
                scale = math.gcd(*(c for _, c in outer.terms)) * (1 if outer.terms[0][1] > 0 else -1)
                key = Index(tuple((atom, c // scale) for atom, c in outer.terms), 0)
                self.splits[test] = key, scale, inner + outer.const
        return self.splits[test]

    def tests(self, store: Store) -> dict[Index, list[Index]]:
        """The store's tests, by key."""
        if store not in self.found:
            found = self.found[store] = {}
            padding = [e.test for e in store.value.walk() if isinstance(e, Holds)]
            for test in (*store.guards, *padding, *_clamps(store.value)):
                if parts := self.split(test):
                    found.setdefault(parts[0], []).append(test)
        return self.found[store]

    def body(
        self, body: Body, bound: frozenset[Var], budget: int, done: frozenset[Index] = frozenset()
    ) -> Body:
        keys = [key for store in stores(body) for key in self.tests(store) if key not in done]
        if not keys:
            return body
        key = next((key for key in keys if key.vars <= bound), None)
        if key is None:
            return tuple(new for statement in body for new in self.inside(statement, bound, budget, done))
        hit = [n for n, s in enumerate(body) if any(key in self.tests(store) for store in stores([s]))]
        before, run, after = body[: hit[0]], body[hit[0] : hit[-1] + 1], body[hit[-1] + 1 :]
        if len(run) == 1 and not all(key in self.tests(store) for store in stores(run)):
            middle = self.inside(run[0], bound, budget, done)  # copy no more than the test concerns
        else:
            middle = self.versions(run, key, bound, budget, done | {key})
        return self.body(before, bound, budget, done) + middle + self.body(after, bound, budget, done)

    def inside(
        self, statement: Statement, bound: frozenset[Var], budget: int, done: frozenset[Index]
    ) -> Body:
        match statement:
            case For(var, _, body):
                return tuple(_peeled(replace(statement, body=self.body(body, bound | {var}, budget, done))))
            case Allocate(_, _, body):
                return (replace(statement, body=self.body(body, bound, budget, done)),)
            case Switch(on, cases):
                return (
                    Switch(on, tuple(replace(c, body=self.body(c.body, bound, budget, done)) for c in cases)),
                )
        return (statement,)

    def versions(
        self, body: Body, key: Index, bound: frozenset[Var], budget: int, done: frozenset[Index]
    ) -> Body:
        tests = {test: self.splits[test] for store in stores(body) for test in self.tests(store).get(key, ())}
        cuts = {key.lo, key.hi + 1}
        for _, scale, rest in filter(None, tests.values()):
            changes = [-(edge // scale) if scale > 0 else edge // -scale + 1 for edge in (rest.lo, rest.hi)]
            first, last = max(min(changes), key.lo), min(max(changes), key.hi + 1)
            cuts.update(range(first, last) if last - first <= MAX_BORDERS else (), changes)
        edges = sorted(cut for cut in cuts if key.lo <= cut <= key.hi + 1)
        cases = []
        for low, stop in itertools.pairwise(edges):
            values = {}
            for test, parts in tests.items():
                assert parts is not None
                ends = [parts[2] + parts[1] * value for value in (low, stop - 1)]
                known = low == stop - 1 or all(e.lo >= 0 for e in ends) or all(e.hi < 0 for e in ends)
                values[test] = ends[0] if known else test
            if version := _assuming(body, values):
                cases.append(Case(low, stop - 1, version))
        if len(cases) > budget:
            return self.body(body, bound, budget, done)
        share = budget // max(1, len(cases))
        # Settling one side of a clamp can bare the other, which has the same key.
        clamps = sum(len(_clamps(store.value)) for store in stores(body))
        for n, case in enumerate(cases):
            bared = sum(len(_clamps(store.value)) for store in stores(case.body)) < clamps
            cases[n] = replace(case, body=self.body(case.body, bound, share, done - {key} if bared else done))
        return (Switch(key, tuple(cases)),)


def _clamps(value: Expr) -> list[Index]:
    """For each minimum in an address, the test for its second side being the one."""
    return [atom.a - atom.b for load in value.loads for atom in load.at[0].atoms() if isinstance(atom, Min)]


def _is_zero(product: Expr) -> bool:
    if isinstance(product, Cast) or (isinstance(product, Op) and product.name == "mul"):
        return any(map(_is_zero, product.operands))
    return isinstance(product, Const) and product.value == 0


def _assuming(body: Body, values: dict[Index, Index]) -> Body:
    """`body` with each test replaced by its value. What can no longer run is dropped."""

    def node(e: Expr) -> Expr:
        return holds(values[e.test]) if isinstance(e, Holds) and e.test in values else e

    def settled(atom: Atom) -> Index:
        if isinstance(atom, Min) and (gap := values.get(atom.a - atom.b)) and (gap.lo >= 0 or gap.hi <= 0):
            return index(atom.b if gap.lo >= 0 else atom.a)
        return rebuild(atom, index, lambda value: value)

    def index(e: Index) -> Index:
        return linear([(settled(atom), c) for atom, c in e.terms], e.const)

    kept: list[Statement] = []
    for statement in body:
        match statement:
            case Store(_, _, value, guards):
                guards = tuple(g for g in (values.get(guard, guard) for guard in guards) if g.lo < 0)
                if all(guard.hi >= 0 for guard in guards):
                    tested = any(isinstance(e, Holds) and e.test in values for e in value.walk())
                    value = value.rewrite(node) if tested else value
                    value = value.rewrite(index=index) if _clamps(value) else value
                    if not (statement.padded and _is_zero(value)):
                        kept.append(replace(statement, guards=guards, value=value))
            case Switch(on, cases):
                if live := tuple(replace(c, body=new) for c in cases if (new := _assuming(c.body, values))):
                    kept.append(Switch(on, live))
            case Invoke() | Allocate(body=()):
                kept.append(statement)
            case _:
                if any(stores(new := _assuming(statement.body, values))):
                    kept.append(replace(statement, body=new))
    return tuple(kept)


def _peeled(loop: For) -> Iterator[For]:
    """A serial loop that only switches on its own steps becomes a loop for each case."""
    match loop.body:
        case (Switch(on, cases),) if loop.kind == "serial" and (step := on.coefficient(loop.var)):
            rest = on - loop.var.index * step
            for case in cases if step > 0 else cases[::-1]:
                low, high = (
                    (case.low - rest, case.high - rest) if step > 0 else (rest - case.high, rest - case.low)
                )
                start = maximum(-(-low // abs(step)), const(0))
                stop = minimum(high // abs(step) + 1, const(loop.var.extent))
                yield replace(loop, body=case.body, bounds=(start, stop))
        case _:
            yield loop
