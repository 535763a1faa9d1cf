"""Changes of layout on Adreno, such as NCHW to NCHW4c: each side moves in vectors along its own axis."""

from __future__ import annotations

import math
from typing import Any

from tilewright.ir.expr import Buffer, Cast, Const, Expr, Load, Select
from tilewright.ir.index import Var
from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.lower.gpu.textures import TEXEL
from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.space import stages
from tilewright.space.gpu.common import (
    Stage,
    bind_grid,
    fused,
    in_registers,
    powers,
    runs_along,
    vector_lanes,
)
from tilewright.space.parts import Context, ScheduleRule
from tilewright.target import Target

BLOCK_NAME = "te_layout_transform"
MAX_WIDTH = 8


class LayoutTransform(ScheduleRule):
    """Schedules a function that is one copy block, found by name or, without `use_op_name`, by its accesses.

    A copy may cast, and may fill with a constant. `apply(program, target)` gives a Schedule, or None if the
    program or the target is not for this rule. Among a search's rules, the number of threads is a decision.
    """

    whole_function = True

    def __init__(self, use_op_name: bool = True) -> None:
        self.use_op_name = use_op_name

    def apply(self, sch: Schedule | PrimFunc | IRModule, block: BlockRV | Target | str = "adreno") -> Any:
        if isinstance(block, BlockRV):
            assert isinstance(sch, Schedule)
            self._schedule(sch, self.context)
            return [sch]
        sch = sch if isinstance(sch, Schedule) else Schedule(sch, greedy=True)
        was, sch.greedy = sch.greedy, True
        try:
            return sch if self._schedule(sch, Context(sch.mod, Target.parse(block))) else None
        finally:
            sch.greedy = was

    def _schedule(self, sch: Schedule, context: Context) -> bool:
        func = sch.func
        if context.target.kind != "adreno" or len(func.leaves) != 1 or not func.blocks:
            return False
        [(name, block)] = func.blocks.items()
        moving = [e.var for e in block.at if e.var]
        if (self.use_op_name and name != BLOCK_NAME) or block.definition.reducer or len(block.loads) != 1:
            return False
        [load] = block.loads
        plain = stages.untouched(func, name) and moving and len(moving) == len(block.spatial_loops)
        if not (plain and _is_copy(block.definition.value) and load.vars == block.spatial_loops):
            return False
        with sch.transaction():
            _tile(Stage(sch, context.target.gpu, name, stages.label(context, sch, name)), load, moving)
        return True


def _is_copy(value: Expr) -> bool:
    match value:
        case Cast(inner):
            return _is_copy(inner)
        case Select(condition, side, Const()) | Select(condition, Const(), side):
            return not condition.loads and _is_copy(side)
    return isinstance(value, Load) and not value.operands


def _width(buffer: Buffer, extent: int) -> int:
    """A last dimension of 4 is a texel. Otherwise 16 bytes, or as many lanes as there are."""
    return TEXEL if buffer.shape[-1] == TEXEL else powers(min(MAX_WIDTH, vector_lanes(buffer), extent))[-1]


def _tile(stage: Stage, load: Load, moving: list[Var]) -> None:
    sch, loops, written = stage.sch, stage.loops(), moving[-1]
    write_width = _width(stage.block.buffer, written.extent)
    read, read_width = written, 1
    for var in moving:
        for width in (n for n in powers(_width(load.buffer, var.extent))[1:] if n >= read_width):
            if runs_along(load, var, width):
                read, read_width = var, width
    sizes = {read: read_width} | {written: max(write_width, read_width if read is written else 1)}
    inner: list[LoopRV] = []
    for var, size in sizes.items():
        loops[var], part = sch.split(loops[var], [None, size])
        inner.append(part)
    # Neighbouring threads take neighbouring tiles of what is written.
    outer = [loops[var] for var in (*(var for var in loops if var not in moving), *moving)]
    sch.reorder(*outer, *inner)
    work = math.prod(sch.get(loop).extent for loop in outer)
    thread = bind_grid(sch, fused(stage, outer), stage.threads(work))
    if read_width > 1 and (read is not written or read_width != write_width):
        tile = sch.cache_read(stage.name, 0, "local")
        sch.compute_at(tile, thread)
        in_registers(stage, tile.name, read_width)
    in_registers(stage, stage.name, write_width)
