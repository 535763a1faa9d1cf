"""Tensor cores: an accumulator tile is spread over a warp's registers, and its operands loaded as fragments.

Lane `r % 8 * 4 + c % 8 // 2` holds the element in row `r` and column `c`, as PTX lays out `mma.m16n8`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.expr import Buffer, Const, Load
from tilewright.ir.index import Index, Var, const, flatten
from tilewright.ir.program import Block, Definition, Layout, Loop, Path, PrimFunc, Storage
from tilewright.lower.flat import Store
from tilewright.lower.gpu.ownership import bound
from tilewright.lower.gpu.statements import WARP, Fragment, Mma, Repeat, Step, run_start
from tilewright.schedule.edit import common, swap
from tilewright.schedule.intrinsics import same_form
from tilewright.schedule.tensor_cores import MMA


def with_fragments(func: PrimFunc) -> tuple[PrimFunc, dict[Buffer, Const]]:
    """The accumulators that can live in fragments, with their start values. The others stay plain loops."""
    starts = {}
    for name, block in func.blocks.items():
        path, start = func.paths[name], block.definition.init
        notes = {str(loop.annotations.get("tensorize")) for loop in path[-3:]}
        if len(path) < 4 or len(notes) > 1 or not _computes(block, path[-3:], MMA.get(notes.pop())):
            continue
        if not (isinstance(start, Const) and block.initialises and (dims := _dimensions(func, block))):
            continue
        axes = tuple(Var("any", 1 << 40) for _ in block.at)
        rows, columns = (axes[d].index for d in dims)
        rest = [axis.index for d, axis in enumerate(axes) if d not in dims]
        layout = Layout(axes, (*rest, rows // 8, columns // 8, columns % 2))
        node: Loop | Block = replace(block, initialises=False)
        for loop in reversed(path[-3:]):  # the lanes of a warp work on these loops together
            node = replace(loop, body=(node,), kind="parallel")
        func = swap(func, path[:-3], path[-3], node)
        func = replace(func, storage={**func.storage, block.buffer: Storage("local", layout)})
        starts[block.buffer] = start
    return func, starts


def _computes(block: Block, loops: Path, meaning: Definition | None) -> bool:
    """A script may put the annotation on any loop."""
    own = [(loop.extent, loop.var in block.reduce_loops, len(loop.body)) for loop in loops]
    return (
        meaning is not None
        and own == [(axis.extent, axis in meaning.reduce, 1) for axis in meaning.axes]
        and block.definition.reducer == meaning.reducer
        and same_form(block.definition.value, meaning.value)
        and not block.reduce_loops & block.spatial_loops
    )


def _dimensions(func: PrimFunc, block: Block) -> list[int] | None:
    """The accumulator's dimensions for rows and columns, if each reader asks only its own lane."""
    path, readers = func.paths[block.name], func.readers(block.buffer)
    row, column, depth = (loop.var for loop in path[-3:])
    dims = [d for var in (row, column) for d, e in enumerate(block.at) if var in e.vars]
    home = common(path, *(func.paths[reader.name] for reader in readers))
    lanes = [l for p in func.paths.values() if p[:1] == path[:1] for l in bound(p, "threadIdx.x")]
    if (
        len(dims) != len(set(dims))
        or len(dims) != 2
        or any(run_start(block.at[d], var, var.extent) is None for d, var in zip(dims, (row, column)))
        or block.buffer in func.params
        or not (readers and home)
        or len(func.writers(block.buffer)) > 1
        or bound(path, "threadIdx.x")
        or any(loop.thread or loop.var in block.repeats for loop in path[len(home) :])
        or any(loop.extent != WARP for loop in lanes)
        or sorted((row in l.vars, column in l.vars) for l in block.loads) != [(False, True), (True, False)]
        or any(load.operands for load in block.loads)
        or any(len(guard.vars & {row, column, depth}) > 1 for guard in block.guards)
    ):
        return None
    for reader in readers:
        own = bound(func.paths[reader.name][len(home) :])
        if [loop.thread for loop in own] != ["threadIdx.x"]:
            return None
        for at in (load.at for load in reader.loads if load.buffer is block.buffer):
            if at[dims[0]] % 8 * 4 + at[dims[1]] % 8 // 2 != own[0].var.index:
                return None
    return dims


def multiply(store: Store, loops: Sequence[Var], private: dict[Buffer, int]) -> list[Step]:
    """`store` under unrolled `loops`, the last three the instruction's. Each fragment is loaded once."""
    *tiles, row, column, depth = loops
    steps: list[Step] = []
    operands = []
    for own, other in ((row, column), (column, row)):
        [load] = [load for load in store.value.loads if own in load.vars]
        guards = tuple(guard for guard in store.guards if other not in guard.vars)
        used = [var for var in tiles if var in load.vars or any(var in guard.vars for guard in guards)]
        extents, registers = [var.extent for var in used], own.extent // 4
        buffer = Buffer("fragment", (math.prod(extents) * registers,), "uint32")
        private[buffer] = buffer.size
        at = flatten([var.index for var in used], extents) * registers
        steps.append(_unrolled(used, Fragment(buffer, at, load, own, depth, guards)))
        operands.append(Load(buffer, (at,)))
    held: list[Index] = [
        store.at.substitute({row: const(r), column: const(c)}) for r in (0, 8) for c in (0, 1)
    ]
    return [*steps, _unrolled(tiles, Mma(store.buffer, tuple(held), operands[0], operands[1], load.dtype))]


def _unrolled(loops: Sequence[Var], step: Step) -> Step:
    for var in reversed(loops):
        step = Repeat(var, "unroll", (step,))
    return step
