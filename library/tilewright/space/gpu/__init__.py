"""The search space of `cuda` and `opencl`. Each rule takes the blocks that those before it left alone."""

from __future__ import annotations

from tilewright.space.gpu.contractions import TileContractions
from tilewright.space.gpu.finishing import BindUnbound, SpreadFetches, VerifyGpuLimits
from tilewright.space.gpu.maps import InlineForGpu, SpreadMaps
from tilewright.space.gpu.rows import ReduceRows
from tilewright.space.parts import Postproc, ScheduleRule


def rules(*special: ScheduleRule) -> list[ScheduleRule]:
    return [InlineForGpu(), *special, TileContractions(), ReduceRows(), SpreadMaps()]


def postprocs() -> list[Postproc]:
    return [SpreadFetches(), BindUnbound(), VerifyGpuLimits()]
