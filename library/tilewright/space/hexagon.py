"""The search space of `hexagon`: the CPU's, with a choice of HVX or the scalar unit, and a VTCM limit."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.program import PrimFunc
from tilewright.lower.allocation import places
from tilewright.schedule import BlockRV, Schedule
from tilewright.space import cpu
from tilewright.space.cpu.nest import Nest, access_cost, ceil_div
from tilewright.space.cpu.parts import FuseAndTile
from tilewright.space.parts import Postproc, ScheduleRule
from tilewright.space.priors import decide

VTCM = "global.vtcm"
# What one access of a whole vector is worth in scalar ones, with its rotations and predicates.
VECTOR_COST = 4


class WideVectorTiling(FuseAndTile):
    """Tiles each block for 128-byte vectors, or for the scalar registers where those would not pay.

    That is where HVX lacks the block's arithmetic, or where its loops would leave most lanes empty.
    """

    def nest(self, sch: Schedule, block: BlockRV, label: str | None) -> Nest:
        wide = super().nest(sch, block, label)
        if wide.lanes > 1:
            odds = _gain(wide) / VECTOR_COST
            if (
                odds > 4
                or decide(sch if label else None, f"{label}.unit", ("hvx", "scalar"), (odds, 1)) == "hvx"
            ):
                return wide
        return Nest(sch, replace(wide.cpu, isa=frozenset()), block)


def _gain(nest: Nest) -> float:
    """How many elements an access moves, along the best loop. Strided ones are taken to be transposed."""
    runs = [*nest.contiguous_runs(reduces=False), *nest.contiguous_runs(reduces=True)]
    gains = [0.1]
    for n, axis in enumerate(nest.axes):
        extent = axis.extent
        for outer in next((run[:-1] for run in runs if run[-1] == n), ()):
            extent *= nest.axes[outer].extent
        irregular = access_cost(None, nest.lanes) if None in axis.strides else 1
        gains.append(extent / ceil_div(extent, nest.lanes) / irregular)
    return max(gains)


def vtcm_bytes(func: PrimFunc, threads: int) -> int:
    """What a function's "global.vtcm" buffers hold together. Each thread has those under a parallel loop."""
    return sum(
        place.flat.nbytes * (threads if any(loop.kind == "parallel" for loop in place.path) else 1)
        for place in places(func).values()
        if place.storage.scope == VTCM
    )


class VerifyVTCMLimit(Postproc):
    """Discards a candidate that puts more in "global.vtcm" than the target's `vtcm` option allows."""

    def apply(self, sch: Schedule) -> bool:
        device, func = self.context.target.cpu, sch.func
        uses = any(func.storage_of(buffer).scope == VTCM for buffer in func.intermediates)
        return not uses or vtcm_bytes(func, device.threads) <= device.vtcm


def rules() -> list[ScheduleRule]:
    return [WideVectorTiling() if type(rule) is FuseAndTile else rule for rule in cpu.rules()]


def postprocs() -> list[Postproc]:
    return [*cpu.postprocs(), VerifyVTCMLimit()]
