"""The search space of `llvm` and `hexagon`: the same rules, shaped by each CPU's vectors and caches."""

from __future__ import annotations

from tilewright.space.cpu.parts import AddRFactor, FuseAndTile, LimitUnrolling, ParallelizeVectorize
from tilewright.space.inlining import AutoInline
from tilewright.space.parts import Postproc, ScheduleRule


def rules() -> list[ScheduleRule]:
    return [AutoInline(), AddRFactor(), FuseAndTile()]


def postprocs() -> list[Postproc]:
    return [ParallelizeVectorize(), LimitUnrolling()]
