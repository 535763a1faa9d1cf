"""Reductions without reuse, and chains of them such as softmax: a group of threads works on each row."""

from __future__ import annotations

import math

from tilewright.ir.dtypes import itemsize
from tilewright.ir.index import Var
from tilewright.ir.program import Block, Call, PrimFunc
from tilewright.space import stages
from tilewright.space.gpu.common import (
    GpuRule,
    Stage,
    bind_grid,
    fused,
    is_texture,
    powers,
    runs_along,
    vector_lanes,
)

LONG_ROW = 1 << 14  # steps that one block should not take alone while other units idle
_APART = "tilewright.partial_results"
Rows = dict[str, tuple[Var, ...]]


class ReduceRows(GpuRule):
    """A block and the reductions that feed its rows become one kernel. Long rows may be split."""

    def schedule(self, stage: Stage) -> None:
        chain = _chain(stage)
        if len(chain) > 1:
            func, rows = stage.sch.func, math.prod(axis.extent for axis in chain[stage.name])
            steps = max(stages.points(func.blocks[name].definition) for name in chain) // rows
            if stage.either("fuse", 0.1 if steps > LONG_ROW and rows < stage.gpu.units else 0.9):
                return _schedule(stage, chain)
        if stage.block.definition.reducer:
            _split_long(stage)
            _schedule(stage, {stage.name: tuple(a for a in stage.block.definition.spatial if a.extent > 1)})


def _chain(stage: Stage) -> Rows:
    """The blocks that can share the stage's rows, readers first, each with its own axes for them."""
    func, anchor = stage.sch.func, stage.block
    free = [
        b
        for b in reversed(func.blocks.values())
        if b.buffer not in func.params and _APART not in b.annotations
    ]
    free = [b for b in free if stages.untouched(func, b.name) and func.storage_of(b.buffer).scope == "global"]
    passed = {arg for node in func.body if isinstance(node, Call) for arg in node.args}
    free = [b for b in free if b.buffer not in passed]
    first = next((b for b in free if b.definition.reducer and b.buffer in anchor.reads), None)
    if first is None or is_texture(func, anchor):
        return {}
    used = {e.var for load in anchor.definition.loads if load.buffer is first.buffer for e in load.at}
    chain = {anchor.name: tuple(axis for axis in anchor.definition.spatial if axis in used)}
    count, room = math.prod(axis.extent for axis in chain[anchor.name]), stage.gpu.shared // 4
    for block in free:
        if block is not anchor and (axes := _row_axes(func, block, chain)) is not None:
            if (room := room - block.buffer.nbytes // count) < 0:
                break
            chain[block.name] = axes
    return chain


def _row_axes(func: PrimFunc, block: Block, chain: Rows) -> tuple[Var, ...] | None:
    found = set()
    for reader in func.readers(block.buffer):
        if reader.name not in chain:
            return None
        for load in (load for load in reader.definition.loads if load.buffer is block.buffer):
            at = [e.var for e in load.at]
            if load.operands or any(axis not in at for axis in chain[reader.name]):
                return None
            found.add(tuple(block.definition.spatial[at.index(axis)] for axis in chain[reader.name]))
    return found.pop() if len(found) == 1 else None


def _split_long(stage: Stage) -> None:
    """Partial results in a kernel of their own, where the rows alone would leave units idle."""
    sch, block, loops = stage.sch, stage.block, stage.loops()
    length, rows = math.prod(var.extent for var in block.reduce_loops), block.buffer.size
    wanted = 4 * stage.gpu.units * (32 if _is_across(block) else 1) / rows
    options = powers(min(1024, length // 256))
    if length * 4 < LONG_ROW or wanted < 4 or _APART in block.annotations:
        return
    if (parts := stage.near("parts", options, min(wanted, length * 4 / LONG_ROW))) > 1:
        terms = [rv for var, rv in loops.items() if var in block.reduce_loops]
        sch.reorder(*(rv for rv in loops.values() if rv not in terms), *terms)
        outer, _ = sch.split(sch.fuse(*terms), [None, -(-length // parts // 64) * 64])
        sch.annotate(sch.rfactor(outer, 0), _APART, 1)


def _is_across(block: Block) -> bool:
    """Whether neighbouring results, and not a result's terms, lie side by side in what it mostly reads."""
    load = max(block.loads, key=lambda load: load.buffer.size, default=None)
    return load is not None and not any(runs_along(load, var) for var in block.reduce_loops)


def _schedule(stage: Stage, chain: Rows) -> None:
    sch, gpu, func = stage.sch, stage.gpu, stage.sch.func
    blocks, rows = [func.blocks[name] for name in chain], math.prod(axis.extent for axis in chain[stage.name])
    heaviest = max((b for b in blocks if b.definition.reducer), key=lambda b: stages.work(b.definition))
    length, across = (
        max(stages.points(b.definition) for b in blocks) // rows,
        rows > 1 and _is_across(heaviest),
    )
    filling = gpu.units * 512 / rows
    ideal = min(filling, length / 4, 16) if across else min(max(length / 16, filling), length / 2, 256)
    most = min(gpu.threads, 64 if across else 1024, 2 * length - 1)
    lanes = stage.near("lanes", powers(most), max(ideal, 1) if gpu.type == "gpu" else 1)
    kept = sum(b.buffer.nbytes // rows for b in blocks[1:])
    room = min(gpu.threads, gpu.shared // (4 * itemsize(heaviest.buffer.dtype) * len(blocks))) // lanes
    room = max(1, min(room, rows, gpu.shared // (2 * kept + 1)))
    together = stage.near("rows", [min(n, room) for n in powers(256)], max(32 * across, 128 / lanes, 1))
    row_axis, lane_axis = ("threadIdx.x", "threadIdx.y")[:: 1 if across or lanes == 1 else -1]
    widest = min(8, vector_lanes(*(load.buffer for b in blocks for load in b.loads), stage.block.buffer))
    width = 1 if across else stage.near("vector", powers(min(widest, length // lanes)), widest)

    loops, own = (
        stage.loops(),
        frozenset[Var]().union(*(stage.block.bound[a].vars for a in chain[stage.name])),
    )
    outer = [rv for var, rv in loops.items() if var in own]
    sch.reorder(*outer, *(rv for var, rv in loops.items() if var not in own))
    row = bind_grid(sch, fused(stage, outer), together, row_axis)
    for name in list(chain)[1:]:
        sch.compute_at(name, row)
    for name in chain:
        _spread_row(stage, name, lanes, lane_axis, width)


def _spread_row(stage: Stage, name: str, lanes: int, axis: str, width: int) -> None:
    """The lanes share a row's elements, or if it has just one, that element's terms."""
    sch, block = stage.sch, stage.sch.func.blocks[name]
    path = [loop.var for loop in sch.func.paths[name]]
    depth = max(d for d, loop in enumerate(sch.func.paths[name]) if loop.thread)
    loops = dict(list(zip(path, sch.get_loops(name)))[depth + 1 :])
    spread = [var for var in loops if var in block.spatial_loops] or [
        v for v in loops if v in block.reduce_loops
    ]
    if not spread:
        return
    sch.reorder(*(loops[v] for v in loops if v.extent == 1), *(loops[v] for v in spread),
                *(loops[v] for v in loops if v.extent > 1 and v not in spread))  # fmt: skip
    innermost = len(spread) == sum(var.extent > 1 for var in loops)
    width = math.gcd(width, spread[-1].extent) if innermost else 1
    steps, lane, vector = sch.split(sch.fuse(*(loops[var] for var in spread)), [None, lanes, width])
    sch.reorder(lane, steps)
    sch.vectorize(vector)
    if lanes > 1:
        sch.bind(lane, axis)
    if stage.gpu.type == "gpu" and innermost and sch.get(steps).extent <= 8:
        sch.unroll(steps)
