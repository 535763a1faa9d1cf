"""Edits of the loop skeleton. Each returns a new function and checks nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Block, Definition, Loop, Node, Path, PrimFunc


def splice(func: PrimFunc, path: Path, start: int, stop: int, nodes: Sequence[Node]) -> PrimFunc:
    """Put `nodes` in place of children `start:stop` of the last loop of `path`. Emptied loops go."""
    body: tuple[Any, ...] = path[-1].body if path else func.body
    body = (*body[:start], *nodes, *body[stop:])
    for depth in reversed(range(len(path))):
        loop = path[depth]
        new = (Loop(loop.var, body, loop.kind, loop.thread, loop.annotations),) if body else ()
        siblings = path[depth - 1].body if depth else func.body
        at = siblings.index(loop)
        body = (*siblings[:at], *new, *siblings[at + 1 :])
    return PrimFunc(func.params, body, func.name, func.storage, func.annotations, func.attrs)


def swap(func: PrimFunc, path: Path, old: Node, *new: Node) -> PrimFunc:
    """Put `new` in place of `old`, which lies directly under `path`."""
    at = (path[-1].body if path else func.body).index(old)
    return splice(func, path, at, at + 1, new)


def swap_block(func: PrimFunc, name: str, *new: Node) -> PrimFunc:
    return swap(func, func.paths[name], func.blocks[name], *new)


def child_index(func: PrimFunc, path: Path, leaf: Node, leaf_path: Path) -> int | None:
    """Which child of the last loop of `path` holds `leaf`."""
    depth = len(path)
    if depth and (len(leaf_path) < depth or leaf_path[depth - 1].var is not path[-1].var):
        return None
    return (path[-1].body if path else func.body).index(leaf_path[depth] if len(leaf_path) > depth else leaf)


def common(*paths: Path) -> Path:
    """The loops that all of `paths` start with."""
    depth = 0
    for loops in zip(*paths):
        if any(loop.var is not loops[0].var for loop in loops):
            break
        depth += 1
    return paths[0][:depth]


def inner_vars(path: Path, depth: int) -> frozenset[Var]:
    return frozenset(loop.var for loop in path[depth:])


def live(guards: Iterable[Index]) -> tuple[Index, ...]:
    """The guards that can fail, once each."""
    return tuple(dict.fromkeys(guard for guard in guards if guard.lo < 0))


def map_blocks(node: Loop | Block, change: Callable[[Block], Block]) -> Loop | Block:
    if isinstance(node, Block):
        return change(node)
    body = tuple(map_blocks(child, change) for child in node.body)
    return Loop(node.var, body, node.kind, node.thread, node.annotations)


def rebound(block: Block, values: Mapping[Var, Index], loops: Iterable[Var], *guards: Index) -> Block:
    """`block` after the loops in `values` gave way to `loops`."""
    repeats = block.repeats
    if not repeats.isdisjoint(values):
        repeats = repeats.difference(values).union(var for var in loops if var.extent > 1)
    bindings = tuple(e.substitute(values) for e in block.bindings)
    kept = live([*(guard.substitute(values) for guard in block.guards), *guards])
    return Block(block.name, block.definition, bindings, kept, repeats, block.initialises, block.annotations)


def with_loads(definition: Definition, buffer: Buffer, value: Callable[[Load], Expr]) -> Definition:
    """`definition` with `value(load)` in place of each load of `buffer`."""
    done: dict[Load, Expr] = {}

    def node(e: Expr) -> Expr:
        if isinstance(e, Load) and e.buffer is buffer:
            return done.get(e) or done.setdefault(e, value(e))
        return e

    init = definition.init and definition.init.rewrite(node)
    return replace(definition, value=definition.value.rewrite(node), init=init)


def redirect(
    func: PrimFunc, readers: Iterable[Block], buffer: Buffer, value: Callable[[Load], Expr]
) -> PrimFunc:
    for reader in readers:
        block = func.blocks[reader.name]
        func = swap_block(
            func, block.name, replace(block, definition=with_loads(block.definition, buffer, value))
        )
    return func


def fresh_name(func: PrimFunc, wanted: str, also: Iterable[str] = ()) -> str:
    """A name that no block or buffer has."""
    taken = {"root", *func.blocks, *(b.name for b in (*func.params, *func.written)), *also}
    names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
    return next(name for name in names if name not in taken)
