"""A tiled reduction's operands: packed where that pays, and with their padding brought into the tasks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tilewright.ir.expr import Load
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Definition
from tilewright.schedule import BlockRV
from tilewright.space import stages
from tilewright.space.cpu.maps import NONE
from tilewright.space.cpu.nest import access_cost, ceil_div

if TYPE_CHECKING:
    from tilewright.space.cpu.reductions import Tiling


def _alone(definition: Definition, load: Load) -> bool:
    return sum(other.buffer is load.buffer for other in definition.loads) == 1


def can_pack(definition: Definition, load: Load) -> bool:
    """Where a buffer is read at several places, a copy can serve one that has axes of its own."""
    plain = all(e.var and e.var.extent == size for e, size in zip(load.at, load.buffer.shape))
    rivals = [other for other in definition.loads if other.buffer is load.buffer and other.vars == load.vars]
    apart = plain and len(load.vars) == len(load.at) and len(rivals) == 1
    return not load.operands and (_alone(definition, load) or apart)


def _copy(t: Tiling, n: int) -> BlockRV:
    definition = t.nest.block.definition
    load = definition.loads[n]
    if _alone(definition, load):
        return t.sch.cache_read(t.nest.handle, load.buffer.name, "global", [t.nest.handle])
    order = [definition.axes.index(e.var) for e in load.at]
    return t.sch.reindex_cache_read(
        t.nest.handle, load.buffer.name, "global", lambda *at: [at[d] for d in order]
    )


def feed(t: Tiling, n: int, load: Load) -> BlockRV | None:
    """Decide how load `n` is supplied. Returns the block that now does so, if one was made or placed."""
    sch, func = t.sch, t.sch.func
    source = next(iter(func.writers(load.buffer)), None)
    constant = t.shape.constant[n]
    stage = None
    if source and not source.definition.reducer and load.buffer not in func.params:
        mine = len(func.readers(load.buffer)) == 1 and stages.untouched(func, source.name)
        mine = mine and _alone(t.nest.block.definition, load) and not load.operands
        stage = sch.get_block(source.name) if mine else None
    # Under a merged loop, a task's share of the operand is no box.
    boxed = not t.nest.merged or all(isinstance(atom, Var) for e in load.at for atom, _ in e.terms)
    column = t.roles.column
    copies = 1 if column == NONE else t.pieces if t.shape.axes[column].strides[n] != 0 else t.strips
    windows = (a for a in t.shape.axes if a.reduces and a.strides[n])
    batches = [t.shape.axes[m].strides[n] for m in t.roles.batch]
    copies *= math.prod(a.extent for a in windows if a.strides[n] in batches)  # neighbouring tasks overlap
    local = 2 if copies == 1 else 0.7 / math.sqrt(copies)
    local *= t.place is not None and boxed and not constant
    axis, odds = _packing(t, n, load)
    where = (
        t.decide(f"pack{n}", {"no": min(3, 1 / odds), "whole": 0.9, "task": local * 0.6}) if odds else "no"
    )
    if where != "no":
        stage = stage or _copy(t, n)
        _lay_out(t, stage, load, axis)
    elif stage and local:
        where = t.decide(f"feed{n}", {"whole": 1, "task": local})
    else:
        return None
    if where == "task" and t.place:
        sch.compute_at(stage, t.place, preserve_unit_loops=True)
    return stage


def _packing(t: Tiling, n: int, load: Load) -> tuple[int, float]:
    """The axis whose tile should lie side by side in a copy of this operand, and the odds that it pays."""
    shape, tile, constant = t.shape, t.tile, t.shape.constant[n]
    vector, sizes = shape.axes[tile.vector], tile.sizes(shape.lanes)
    axis = tile.vector if vector.strides[n] != 0 else tile.row
    if not shape.packable[n] or vector.reduces or NONE in (axis, t.roles.deepest):
        return NONE, 0
    if [c for e in load.at if (c := e.coefficient(t.vars[axis])) != 0] != [1]:
        return NONE, 0
    step = shape.sizes[n] * min(
        (abs(a.strides[n] or 0) for a in shape.axes if a.reduces and a.strides[n]), default=0
    )
    reuse = math.prod(
        ceil_div(a.extent, sizes.get(m, 1)) for m, a in enumerate(shape.axes) if a.strides[n] == 0
    )
    if axis == tile.row:
        return axis, 0.5 * (step >= 256 and reuse > 3 and t.heavy and not t.dot)
    # Constants are timed warm but mostly met cold, in a model, where only consecutive bytes arrive in time.
    if t.dot or (constant and t.heavy):
        return axis, math.inf
    if (
        stride := vector.strides[n]
    ) != 1:  # unpacked, it is shuffled, transposed by unrolled steps, or gathered
        short = any(a.reduces and a.strides[n] == 1 and 4 <= a.extent <= 8 for a in shape.axes)
        gathered = not short and access_cost(stride, shape.lanes) > shape.lanes
        return axis, 50 if t.heavy or constant or reuse > 2 else 3 if gathered else 0.6
    width = min(vector.extent, sizes[axis]) * shape.sizes[n]
    if constant:
        return axis, 20
    if reuse < 3 or not t.heavy:
        return NONE, 0
    # Rows a power of two apart fall into few cache sets, and a caller's rows need not be aligned.
    near = shape.footprint(n) < shape.cpu.l2 * shape.threads
    return axis, reuse / (100 if step <= width else 20 if step % 1024 == 0 else 70 if near else 25)


def _lay_out(t: Tiling, stage: BlockRV, load: Load, axis: int) -> None:
    """Keep each tile along `axis` innermost, and the tiles one after another where they line up."""
    var, size = t.vars[axis], t.tile.sizes(t.shape.lanes)[axis]
    d = next(d for d, e in enumerate(load.at) if e.coefficient(var))
    rest = load.at[d] - var.index
    panels = size < load.buffer.shape[d] and all(
        c % size == 0 for c in (rest.const, *dict(rest.terms).values())
    )
    reducing = {v for v, a in zip(t.vars, t.shape.axes) if a.reduces} | {t.dot}
    inner = [m for m, e in enumerate(load.at) if m != d and e.vars & reducing]
    outer = [m for m in range(len(load.at)) if m != d and m not in inner]
    dotted = [m for m in inner if t.dot in load.at[m].vars][:1]
    depth = t.dot.extent if t.dot else 1

    def place(*at: Index) -> tuple[Index, ...]:
        tiles, within = ([at[d] // size], at[d] % size) if panels else ([], at[d])
        steps = [at[m] // depth if m in dotted else at[m] for m in inner]
        return *(at[m] for m in outer), *tiles, *steps, within, *(at[m] % depth for m in dotted)

    t.sch.transform_layout(stage, ("write", 0), place)
