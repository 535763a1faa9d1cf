"""Edits of a flat kernel that give a tile several copies: for threads and for pipeline stages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from tilewright.errors import BuildError
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var
from tilewright.lower.flat import Allocate, For, Invoke, Statement, Store, Switch, stores

Body = tuple[Statement, ...]


def map_stores(body: Iterable[Statement], change: Callable[[Store], Store]) -> Body:
    def visit(s: Statement) -> Statement:
        if isinstance(s, Store | Invoke):
            return change(s) if isinstance(s, Store) else s
        if isinstance(s, Switch):
            return replace(s, cases=tuple(replace(c, body=map_stores(c.body, change)) for c in s.cases))
        return replace(s, body=map_stores(s.body, change))

    return tuple(map(visit, body))


def substituted(store: Store, values: Mapping[Var, Index]) -> Store:
    guards = tuple(guard.substitute(values) for guard in store.guards)
    return replace(store, at=store.at.substitute(values), value=store.value.substitute(values), guards=guards)


def shifted(body: Iterable[Statement], offsets: Mapping[Buffer, Index]) -> Body:
    def load(e: Expr) -> Expr:
        if isinstance(e, Load) and e.buffer in offsets:
            return Load(e.buffer, (e.at[0] + offsets[e.buffer],))
        return e

    def store(s: Store) -> Store:
        reads = any(found.buffer in offsets for found in s.value.loads)
        return replace(
            s, at=s.at + offsets.get(s.buffer, 0), value=s.value.rewrite(load) if reads else s.value
        )

    return map_stores(body, store) if offsets else tuple(body)


def mentions(store: Store, var: Var) -> bool:
    return var in store.at.vars or var in store.value.vars or any(var in g.vars for g in store.guards)


def varying(loop: For, own: Collection[Buffer]) -> set[Buffer]:
    """Those of `own`, which each step of `loop` has to itself, whose contents differ from step to step.

    A store to any other buffer must give each step its own element, or else be the same in all of them.
    """
    found: set[Buffer] = set()
    inside, count = list(stores(loop.body)), -1
    while count < len(found):
        count = len(found)
        for store in inside:
            if mentions(store, loop.var) or any(load.buffer in found for load in store.value.loads):
                if store.buffer in own:
                    found.add(store.buffer)
                elif loop.var not in store.at.vars:
                    raise BuildError(
                        f"threads would race on {store.buffer.name}: the steps of {loop.var} write the same "
                        f"elements from different values. Keep what it reads in shared scope too"
                    )
    return found


def interleaved(var: Var, body: Body) -> Body:
    """A virtual thread: its loop, unrolled, moves in to each store that depends on it."""

    def visit(s: Statement) -> Statement:
        if not any(mentions(store, var) for store in stores([s])):
            return s
        if isinstance(s, Switch):
            return replace(s, cases=tuple(replace(c, body=interleaved(var, c.body)) for c in s.cases))
        if isinstance(s, Allocate) or (isinstance(s, For) and s.kind not in ("vectorized", "parallel")):
            return replace(s, body=interleaved(var, s.body))
        return For(var, "unroll", (s,))

    return tuple(map(visit, body))
