"""Reductions across threads: each thread keeps a partial result, and these are then combined."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.errors import BuildError
from tilewright.ir.dtypes import arithmetic
from tilewright.ir.expr import Buffer, Load, identity
from tilewright.ir.index import ZERO, Var, flatten
from tilewright.ir.program import Block, PrimFunc, blocks_under
from tilewright.lower.flat import Store
from tilewright.lower.gpu.ownership import bound
from tilewright.lower.gpu.statements import THREADS, WARP, Repeat, Shuffle, Step
from tilewright.schedule.edit import fresh_name, live, map_blocks, swap, swap_block
from tilewright.schedule.reductions import fill

_FAN_IN = 16


@dataclass(frozen=True)
class AllReduce:
    reducer: str
    axes: frozenset[str]


def with_partials(func: PrimFunc) -> tuple[PrimFunc, dict[Buffer, AllReduce]]:
    """Each such reduction goes into a buffer that every thread has its own of. A load combines them."""
    partials = {}
    for name, block in func.blocks.items():
        path, old = func.paths[name], block.definition
        across = [loop for loop in bound(path, "threadIdx") if loop.var in block.reduce_loops]
        if not across or not old.reducer:
            continue
        depth = next(d for d, loop in enumerate(path) if loop.var in block.reduce_loops)
        axes = [loop.thread for loop in bound(path, "threadIdx")]
        mixed = block.reduce_loops & block.spatial_loops
        if not depth or mixed or bound(path[depth:], "blockIdx") or len(set(axes)) < len(axes):
            raise BuildError(
                f"to reduce {name} across threads, keep its reduce loops inside the blockIdx loops and apart "
                f"from its spatial loops, and bind each threadIdx axis once"
            )
        buffer = Buffer(fresh_name(func, f"{name}_partial"), old.buffer.shape, old.buffer.dtype)
        nothing = identity(old.reducer, buffer.dtype)
        partial = replace(block, definition=replace(old, buffer=buffer, init=nothing), initialises=False)
        start = fill(f"{buffer.name}.start", partial, path[depth:], nothing)
        total = fill(
            f"{buffer.name}.total", block, path[depth:], Load(buffer, tuple(a.index for a in old.spatial))
        )
        [copy] = blocks_under(total)
        definition = replace(copy.definition, reducer=old.reducer, init=old.init)
        combined: Block = replace(copy, definition=definition, initialises=block.initialises)
        func = swap_block(func, name, partial)
        path = func.paths[name]
        total = map_blocks(total, lambda _: combined)  # noqa: B023
        func = swap(func, path[:depth], path[depth], start, path[depth], total)
        partials[buffer] = AllReduce(old.reducer, frozenset(str(loop.thread) for loop in across))
    return func, partials


def combine(
    value: Buffer, how: AllReduce, axes: Mapping[str, Var], shuffles: bool, shared: dict[Buffer, int]
) -> list[Step]:
    """Steps after which the first thread of each group has the group's result in its private `value`."""
    members = [axes[axis] for axis in reversed(THREADS) if axis in how.axes]
    others = [axes[axis] for axis in reversed(THREADS) if axis not in how.axes]
    rank, group = (flatten([v.index for v in part], [v.extent for v in part]) for part in (members, others))
    count, groups = (math.prod(v.extent for v in part) for part in (members, others))
    steps: list[Step] = []
    width = math.gcd(axes[THREADS[0]].extent, WARP) if shuffles and THREADS[0] in how.axes else 1
    if width > 1 and count * groups % WARP == 0:
        steps.append(Shuffle(value, how.reducer, width))
    else:
        width = 1
    mine, count = Load(value, (ZERO,)), count // width
    while count > 1:
        exchange = Buffer("exchange", (groups * count,), arithmetic(value.dtype))
        shared[exchange] = exchange.size
        holders = live((count - 1 - rank // width, -(rank % width)))
        steps.append(Store(exchange, group * count + rank // width, mine, holders))
        readers = -(-count // _FAN_IN)
        term = Var("term", -(-count // readers))
        at = term.index * readers + rank
        part = Load(exchange, (group * count + at,))
        steps.append(Store(value, ZERO, identity(how.reducer, value.dtype)))
        guards = live((readers - 1 - rank, count - 1 - at))
        steps.append(Repeat(term, "unroll", (Store(value, ZERO, part, guards, how.reducer),)))
        count, width = readers, 1
    return steps
