"""The search space of `cuda-tensorcore`. What tensor cores cannot take falls to the `cuda` rules."""

from __future__ import annotations

import functools
import itertools
import math

from tilewright.ir.index import Var
from tilewright.lower.gpu.statements import WARP
from tilewright.schedule import LoopRV
from tilewright.schedule.intrinsics import same_form
from tilewright.schedule.tensor_cores import COLUMNS, FIRST_CAPABILITY, MMA, ROWS
from tilewright.space import gpu, stages
from tilewright.space.gpu import postprocs
from tilewright.space.gpu.common import GpuRule, Stage, write_back
from tilewright.space.gpu.contractions import stage_operands, time_on
from tilewright.space.parts import ScheduleRule
from tilewright.space.priors import Table
from tilewright.target.gpu import Gpu

__all__ = ["UseTensorCores", "postprocs", "rules"]

MIN_EXTENT = 4
_WARPS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))


def rules() -> list[ScheduleRule]:
    return gpu.rules(UseTensorCores())


class UseTensorCores(GpuRule):
    """A warp multiplies fragments along one row, one column and one reduce loop. Edges are padded."""

    def schedule(self, stage: Stage) -> None:
        sch, block, definition = stage.sch, stage.block, stage.block.definition
        name = next((name for name, mma in MMA.items() if same_form(definition.value, mma.value)), None)
        able = stage.gpu.capability >= FIRST_CAPABILITY and definition.reducer == "add"
        if not (able and name and len(block.loads) == 2 and stages.is_contraction(definition)):
            return
        spatial, (a, b) = [e.var for e in block.at if e.var], (load.vars for load in block.loads)
        sides = [
            [var for var in reversed(spatial) if var in mine - other] for mine, other in ((a, b), (b, a))
        ]
        loops = stage.loops()
        sides.append([var for var in reversed(loops) if var in a & b & block.reduce_loops])
        if not all(sides) or (definition.init and definition.init.loads):
            return
        *pair, k = (max(side, key=lambda var: var.extent) for side in sides)
        m, n = sorted(pair, key=spatial.index)
        if min(m.extent, n.extent, k.extent) < MIN_EXTENT:
            return
        # A side with a second loop, such as a convolution's height, spreads its warps along that one.
        others = [[v for side in sides if var in side for v in side if v is not var] for var in (m, n)]
        second = [max(side, key=lambda var: var.extent, default=None) for side in others]
        extents = tuple((var.extent, more.extent if more else 1) for var, more in zip((m, n), second))
        table = _table(extents, block.buffer.size // math.prod(map(math.prod, extents)), stage.gpu)
        (down, across, warps), _ = table.draw(
            sch, stage.label, ("row_fragments", "column_fragments", "warps")
        )
        depth = MMA[name].reduce[0].extent
        steps = stage.near("fragment_steps", [s for s in (1, 2, 4) if s == 1 or s * depth <= k.extent], 2)

        def tiled(var: Var, more: Var | None, count: int, *tile: int) -> list[LoopRV]:
            if more is None:
                return sch.split(loops.pop(var), [None, count, *tile])
            loops[more], spread = sch.split(loops[more], [None, count])
            grid, *rest = sch.split(loops.pop(var), [None, *tile])
            return [grid, spread, *rest]

        m0, m1, m2, m3 = tiled(m, second[0], warps[0], down, ROWS)
        n0, n1, n2, n3 = tiled(n, second[1], warps[1], across, COLUMNS)
        k0, k1, k2 = sch.split(loops.pop(k), [None, steps, depth])
        terms = [loops.pop(var) for var in list(loops) if var in block.reduce_loops]
        sch.reorder(*loops.values(), m0, n0, m1, n1, *terms, k0, k1, m2, n2, m3, n3, k2)
        warp = sch.fuse(m1, n1)
        last = write_back(stage, warp, "wmma.accumulator")
        sch.bind(sch.fuse(*loops.values(), m0, n0), "blockIdx.x")
        sch.bind(warp, "threadIdx.y")
        _by_lanes(stage, last, [[e.var for e in block.at].index(var) for var in (m, n)])
        stage_operands(stage, sch.fuse(*terms, k0), (1, 2, 3, 4), 3)
        for loop in (k1, m2, n2):
            sch.unroll(loop)
        sch.tensorize(m3, name)


def _by_lanes(stage: Stage, name: str, dims: list[int]) -> None:
    """Each lane stores the elements that it holds."""
    sch, loops = stage.sch, stage.loops(name)
    [load] = [load for load in sch.func.blocks[name].loads if load.buffer is stage.block.buffer]
    own: list[Var] = [next(var for var in loops if var in load.at[d].vars) for d in dims]
    high, row = sch.split(loops[own[0]], [None, 8])
    wide, word, pair = sch.split(loops[own[1]], [None, 4, 2])
    sch.reorder(row, word, high, wide, pair)
    sch.bind(sch.fuse(row, word), "threadIdx.x")
    sch.unroll(high)
    sch.unroll(wide)
    sch.vectorize(pair)


def _blocks(first: int, second: int, warps: int, tile: int, least: int) -> int | None:
    """How many blocks cover a side, or None if its tile is needlessly larger than the side."""
    along, beside = (tile, warps) if second > 1 else (tile * warps, 1)
    return None if along > max(first, least) or beside > second else -(-first // along) * -(-second // beside)


@functools.lru_cache(maxsize=256)
def _table(extents: tuple[tuple[int, int], ...], batch: int, gpu: Gpu) -> Table:
    """In a step, an instruction costs 1, loading a fragment about as much, and a fetched row a quarter."""
    costs: dict[tuple[object, ...], float] = {}
    for down, across, warps in itertools.product((1, 2, 4), (1, 2, 4, 8), _WARPS):
        rows = _blocks(*extents[0], warps[0], down * ROWS, ROWS)
        columns = _blocks(*extents[1], warps[1], across * COLUMNS, COLUMNS)
        if rows and columns:
            count, fetched = math.prod(warps), warps[0] * down * ROWS + warps[1] * across * COLUMNS
            step = count * (down * across + down + across / 2 + 1) + fetched / 4
            costs[down, across, warps] = time_on(gpu, batch * rows * columns, count * WARP) * step
    return Table(costs)
