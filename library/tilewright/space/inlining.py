"""Folding cheap or once-used blocks into their readers."""

from __future__ import annotations

from tilewright.errors import ScheduleError
from tilewright.ir import dtypes
from tilewright.ir.program import Block, PrimFunc
from tilewright.schedule import BlockRV, Schedule
from tilewright.space import stages
from tilewright.space.parts import ScheduleRule

MAX_INLINED_OPERATIONS = 400


class AutoInline(ScheduleRule):
    """Inlines a block whose elements are used once. Where they are used more often, that is a decision."""

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        func = sch.func
        found = func.blocks[block.name]
        if found.definition.reducer or found.buffer in func.params or not stages.untouched(func, found.name):
            return [sch]
        odds = _odds(func, found)
        name = f"{stages.label(self.context, sch, found.name)}.inline"
        if odds == 1 or (odds and sch.choose(name, (0, 1), (1 - odds, odds))):
            try:
                sch.compute_inline(block)
            except ScheduleError:  # passed to a call, or too large
                return [sch]
        return [sch]


def _odds(func: PrimFunc, block: Block) -> float:
    """How likely it is that inlining pays."""
    definition, readers = block.definition, func.readers(block.buffer)
    uses = [(r, load) for r in readers for load in r.definition.loads if load.buffer is block.buffer]
    reuse = sum(stages.points(reader.definition) for reader, _ in uses) / block.buffer.size
    cost, borders = stages.operations(definition.value), stages.has_borders(definition)
    if (
        cost * len(uses) + max((stages.operations(r.definition.value) for r in readers), default=0)
        > MAX_INLINED_OPERATIONS
    ):
        return 0
    if cost and stages.is_constant(func, block) and not all(stages.is_constant(func, r) for r in readers):
        return 0
    # A value that the reader's innermost loop does not change is computed outside that loop.
    invariant = all(
        r.definition.axes[-1] not in load.vars and not stages.is_contraction(r.definition)
        for r, load in uses
        if r.definition.axes
    )
    if reuse <= 1 or not definition.loads or (invariant and not borders and cost < 30):
        return 1
    heavy = any(stages.is_contraction(reader.definition) for reader in readers)
    if borders and heavy and dtypes.itemsize(block.buffer.dtype) < 4:
        return 0.2  # a dot-product instruction needs plain loads
    if borders:
        return 0 if cost > 6 else 0.3 if len(uses) > 9 else 0.6 if reuse > 100 else 0.85
    if not cost:
        return 0.85
    recomputed = (cost + len(definition.loads) - 1) * (reuse - 1)
    return 0.2 if heavy and cost == 1 else 0 if heavy or recomputed > 60 else 0.7 if recomputed <= 4 else 0.25
