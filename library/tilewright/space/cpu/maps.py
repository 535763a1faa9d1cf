"""Blocks without a reduction: elementwise work, stencils, copies and transposes."""

from __future__ import annotations

from tilewright.ir.program import Block
from tilewright.schedule import LoopRV, Schedule
from tilewright.space import stages
from tilewright.space.cpu.nest import Axis, Nest, access_cost, ceil_div, extent_of
from tilewright.space.priors import Table, decide

TRANSPOSE_COST = 5
NONE = -1


def schedule_map(nest: Nest, ask: Schedule | None, label: str) -> list[LoopRV]:
    """Vectorise a block. Returns the loops left outside, for threads to share. `ask` takes decisions."""
    nest.split_periods()
    nest.merge(nest.contiguous_runs(reduces=False))
    if not nest.loops:
        return []
    (vector, rows), _ = _orientations(nest.axes, nest.lanes).draw(ask, label, ("vector", "rows"))
    loops, sch, lanes = nest.loops, nest.sch, nest.lanes
    outer: list[list[LoopRV]] = [[loop] for loop in loops]
    inner: list[LoopRV] = []
    if rows != NONE:
        short = nest.axes[rows].extent < lanes
        outer[rows], copies = nest.split(loops[rows], lanes)
        outer[vector], vectors = nest.split(loops[vector], lanes)
        # Walking along the rows that are read keeps few of them open; along those written, few of these.
        if not short and decide(ask, f"{label}.walk", ("reads", "writes"), (1.2, 1)) == "reads":
            inner, outer[rows] = outer[rows], []
            if inner and (width := decide(ask, f"{label}.block", (2, 4, 16, 1024), (1, 2, 1, 1))) < extent_of(
                inner[0]
            ):
                outer[rows], inner = nest.split(inner[0], width)
        else:
            inner, outer[vector] = outer[vector], []
    else:
        cost = stages.operations(nest.block.definition.value) + len(nest.block.loads)
        count = decide(
            ask,
            f"{label}.vectors",
            (1, 2, 4),
            (1, 1, 2) if cost < 8 else (1, 2, 1) if cost < 40 else (4, 1, 0.2),
        )
        copies = []
        if vector and _overlaps(nest.block, nest, vector - 1):
            height = decide(ask, f"{label}.height", (1, 2, 4), (1, 1.5, 1) if cost < 40 else (2, 1, 0.5))
            outer[vector - 1], copies = nest.split(loops[vector - 1], height)
        whole = nest.axes[vector].extent <= 4 * lanes and cost < 40
        inner, vectors = nest.split(loops[vector], lanes * (4 if whole else count))
        outer[vector] = []
    outside = [loop for group in outer for loop in group] + inner
    nest.arrange(*outside, *copies, *vectors)
    for loop in copies:
        sch.unroll(loop)
    for loop in vectors:
        sch.vectorize(loop)
    return outside


def _overlaps(block: Block, nest: Nest, axis: int) -> bool:
    """Whether one step of this loop reads what the next step reads too."""
    reads = {(load.buffer, e) for load, e in zip(block.loads, nest.addresses)}
    steps = zip(block.loads, nest.addresses, nest.axes[axis].strides)
    return any(stride and (load.buffer, e + stride) in reads for load, e, stride in steps)


def _orientations(axes: tuple[Axis, ...], lanes: int) -> Table:
    """The loop that becomes the lanes, and the loop, if any, along which strided accesses are transposed."""
    costs = {}
    for v, vector in enumerate(axes):
        waste = ceil_div(vector.extent, lanes) * lanes / vector.extent
        across = [r for r, axis in enumerate(axes) if r != v and 1 in axis.strides]
        for r in (NONE, *across):
            total, helps = 1.0, r == NONE
            for n, stride in enumerate(vector.strides):
                store = n == len(vector.strides) - 1
                cost = access_cost(stride, lanes) if stride == 1 or not store else 3 * lanes
                if r != NONE and stride not in (0, 1, None) and axes[r].strides[n] == 1:
                    extent = axes[r].extent
                    if store and stride == extent <= 4:
                        cost, helps = 3, True
                    elif not store and extent >= max(3, lanes // 4):
                        cost, helps = TRANSPOSE_COST * ceil_div(extent, lanes) * lanes / extent, True
                total += cost
            if helps:
                costs[v, r] = total * waste
    return Table(costs)
