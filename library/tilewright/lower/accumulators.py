"""Reductions: where the start value is set, and which loops keep their partial results in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.expr import Buffer, Expr, Load, identity
from tilewright.ir.index import ZERO, Index, Var, flatten, linear
from tilewright.ir.program import Block, Loop, Path, blocks_under
from tilewright.lower.flat import Allocate, Case, For, Statement, Store, Switch

MAX_ACCUMULATORS = 256
MAX_PARTIAL_VECTORS = 8
STATIC = ("unroll", "vectorized")


@dataclass(frozen=True)
class Accumulator:
    """Registers that stand in for a block's elements while the loop `path[depth]` runs.

    There is one for each step of the `tile` loops. Under a vector reduce loop there is also one for each
    step of the `partial` loops, which end with that loop: its lanes, and chains that hide latency.
    """

    block: Block
    path: Path
    depth: int
    tile: tuple[Loop, ...]
    partial: tuple[Loop, ...]
    buffer: Buffer
    at: Index

    def around(self, loop: Statement, target: Buffer, address: Index, start: Expr | None) -> list[Statement]:
        """`loop` with the registers loaded before it and stored after. No `start`: carry on from memory."""
        block, reducer = self.block, self.block.definition.reducer
        assert reducer is not None
        inside = {loop.var: ZERO for loop in self.path[self.depth :] if loop not in self.tile}
        guards = [g.substitute(inside) for g in block.element_guards]
        steps = linear((l.var.index, 1) for l in self.path[: self.depth] if l.var in block.reduce_loops)

        tile = [loop for loop in self.tile if loop in self.path[self.depth :]]
        if self.partial:  # consecutive results are finished together
            tile.sort(key=lambda loop: address.coefficient(loop.var) == 1)

        def over_tile(*body: Statement) -> tuple[Statement, ...]:
            return _nest(tile, body)

        def set_to(value: Expr) -> tuple[Statement, ...]:
            return over_tile(Store(self.buffer, self.at, value, tuple(guards), idle_lanes=True))

        def at_first(then: tuple[Statement, ...], later: tuple[Statement, ...]) -> tuple[Statement, ...]:
            return (Switch(steps, (Case(0, 0, then), Case(1, steps.hi, later))),) if steps.terms else then

        if not self.partial:
            before = set_to(Load(target, (address,)))
            before = at_first(set_to(start), before) if start else before
            after = over_tile(Store(target, address, Load(self.buffer, (self.at,)), tuple(guards)))
        else:
            *chains, lanes = self.partial
            before = over_tile(
                *_nest(self.partial, [Store(self.buffer, self.at, identity(reducer, target.dtype))])
            )
            first = self.at.substitute({loop.var: ZERO for loop in chains})
            others = Var("chain", max(1, math.prod(loop.extent for loop in chains) - 1))
            rest = Load(self.buffer, (first + (others.index + 1) * lanes.extent,))
            merge = For(others, "unroll", _nest([lanes], [Store(self.buffer, first, rest, (), reducer)]))
            total = Store(target, address, Load(self.buffer, (first,)), tuple(guards), reducer)
            first_value = (Store(target, address, start, tuple(guards)),) if start else ()
            after = over_tile(merge) * bool(chains)
            if steps.terms:
                after += at_first(over_tile(*first_value), ()) * bool(start) + over_tile(
                    *_nest([lanes], [total])
                )
            else:
                after += over_tile(*first_value, *_nest([lanes], [total]))
        return [Allocate(self.buffer, "register", (*before, loop, *after))]


def _nest(loops: Sequence[Loop], body: Sequence[Statement]) -> tuple[Statement, ...]:
    for loop in reversed(loops):
        body = (For(loop.var, loop.kind, tuple(body)),)
    return tuple(body)


def accumulator(block: Block, path: Path) -> Accumulator | None:
    """The outermost reduce loop inside which only unrolled and vector loops move the block's element."""
    if not block.definition.reducer or block.reduce_loops & block.spatial_loops:
        return None
    depth, count = None, 1
    for d in reversed(range(len(path))):
        loop = path[d]
        if loop.var in block.spatial_loops:
            count *= 1 if loop.kind == "vectorized" else loop.extent
            if loop.kind not in STATIC or count > MAX_ACCUMULATORS:
                break
        elif loop.kind not in ("serial", *STATIC) or loop.var in block.repeats:
            break
        elif loop.var in block.reduce_loops:
            if sum(other.buffer is block.buffer for other in blocks_under(loop)) > 1:
                break
            depth = d
    vector = [loop for loop in path if loop.kind == "vectorized"]
    reducing = [loop for loop in vector if loop.var in block.reduce_loops]
    if depth is None or any(loop in path[:depth] for loop in reducing):
        return None
    tile = [loop for loop in path[depth:] if loop.var in block.spatial_loops]
    tile += [loop for loop in vector if loop in path[:depth]]
    partial = list(reducing)
    for loop in reversed(path[depth:] if reducing else ()):
        chains = math.prod(l.extent for l in partial[:-1]) * loop.extent
        if loop.kind == "serial" or (
            loop.var in block.reduce_loops and loop.kind == "unroll" and chains > MAX_PARTIAL_VECTORS
        ):
            break
        if loop.kind == "unroll" and loop.var in block.reduce_loops:
            partial.insert(0, loop)
    order = sorted(tile + partial, key=lambda loop: loop.kind == "vectorized")
    extents = [loop.extent for loop in order]
    buffer = Buffer(f"{block.buffer.name}_acc", (math.prod(extents),), block.buffer.dtype)
    at = flatten([loop.var.index for loop in order], extents)
    return Accumulator(block, path, depth, tuple(tile), tuple(partial), buffer, at)
