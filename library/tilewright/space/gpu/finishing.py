"""The postprocs of every GPU kind."""

from __future__ import annotations

import math
from contextlib import suppress

from tilewright.errors import BuildError, ScheduleError
from tilewright.ir.program import Block, Call, Loop, blocks_under, leaves
from tilewright.lower.gpu import between_calls, lower_gpu
from tilewright.lower.gpu.ownership import bound
from tilewright.lower.gpu.statements import THREADS
from tilewright.schedule import Schedule
from tilewright.space import stages
from tilewright.space.gpu.common import bind_grid, powers, vector_lanes
from tilewright.space.parts import Postproc

FETCH_WIDTH = "meta_schedule.cooperative_fetch"
MAX_UNROLLED_FETCHES = 8


class SpreadFetches(Postproc):
    """All of a block's threads fill each tile in shared memory together, a vector at a time."""

    def apply(self, sch: Schedule) -> bool:
        for name, block in sch.func.blocks.items():
            func = sch.func
            path, own = func.paths[name], stages.own_loops(func, name)
            shared = func.storage_of(block.buffer).scope.startswith("shared") and not block.definition.reducer
            whole = not any(loop.var in block.spatial_loops for loop in bound(path, "threadIdx"))
            if (
                shared
                and whole
                and own
                and len(own) < len(path)
                and all(loop.kind == "serial" for loop in own)
            ):
                with suppress(ScheduleError), sch.transaction():
                    self._spread(sch, block, path[0], own)
        return True

    def _spread(self, sch: Schedule, block: Block, nest: Loop, own: tuple[Loop, ...]) -> None:
        threads = [loop for _, path in leaves((nest,)) for loop in bound(path, "threadIdx")]
        sizes = {a: max((l.extent for l in threads if l.thread == a), default=1) for a in reversed(THREADS)}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        last, count = own[-1].var, math.prod(loop.extent for loop in own)
        start = block.at[-1] - last.index
        asked = block.annotations.get(FETCH_WIDTH)
        most = min(
            vector_lanes(block.buffer),
            asked if isinstance(asked, int) else 2 * count // math.prod(sizes.values()),
        )
        width = max(
            n for n in powers(most) if not (last.extent % n or block.buffer.shape[-1] % n or (start % n).hi)
        )
        loops = sch.get_loops(block.name)[-len(own) :]
        steps, *spread, lanes = sch.split(sch.fuse(*loops), [None, *sizes.values(), width])
        for loop, axis in zip(spread, sizes):
            sch.bind(loop, axis)
        sch.vectorize(lanes)
        if sch.get(steps).extent <= MAX_UNROLLED_FETCHES:
            sch.unroll(steps)


class BindUnbound(Postproc):
    """Gives the leading spatial loops of a nest that has no threads to blocks and threads."""

    def apply(self, sch: Schedule) -> bool:
        for nest in sch.func.body:
            if not isinstance(nest, Loop) or any(bound(path) for _, path in leaves((nest,))):
                continue
            blocks, count = blocks_under(nest), 0
            if any(sch.func.storage_of(block.buffer).scope.startswith("shared") for block in blocks):
                continue
            for loop in sch.func.paths[blocks[0].name]:
                if loop.kind == "vectorized" or any(loop.var in block.reduce_loops for block in blocks):
                    break
                count += 1
                if len(loop.body) > 1:
                    break
            if count:
                with suppress(ScheduleError), sch.transaction():
                    loop_rv = sch.fuse(*sch.get_loops(blocks[0].name)[:count])
                    bind_grid(
                        sch, loop_rv, min(256, self.context.target.gpu.threads, sch.get(loop_rv).extent)
                    )
        return True


class VerifyGpuLimits(Postproc):
    """Rejects, before any compiler runs, what exceeds the device's limits or could race."""

    def apply(self, sch: Schedule) -> bool:
        try:
            for part in between_calls(sch.func):
                if not isinstance(part, Call):
                    lower_gpu(part, self.context.target.gpu)
        except BuildError:
            return False
        return True
