"""Reductions of every kind: a register tile, blocked for the caches, with packed operands and its epilogue.

batch, column strips and sweep chunks     the tasks; packing and padding go here
  passes over the reduction
    sweep, tiles of the strip
      the reduction, partly unrolled      accumulators live across these loops
        planes, rows, vectors             unrolled
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from tilewright.codegen.llvm import dots
from tilewright.errors import ScheduleError
from tilewright.ir import dtypes
from tilewright.ir.index import flatten
from tilewright.schedule import BlockRV, LoopRV
from tilewright.schedule.intrinsics import INTRINSICS, same_form
from tilewright.space import stages
from tilewright.space.cpu import estimates, operands
from tilewright.space.cpu.estimates import Reduction, Tile
from tilewright.space.cpu.maps import NONE
from tilewright.space.cpu.nest import Nest, ceil_div, extent_of, var_of
from tilewright.space.priors import decide

MAX_UNROLLED_UPDATES = 200
T = TypeVar("T")


class Tiling:
    """Schedules one reduction. Afterwards `tasks` are the loops that threads may share, and `helpers` the
    copies, feeders and epilogue that it placed, each of which still needs its own loops scheduled."""

    def __init__(self, nest: Nest, label: str, threads: int) -> None:
        self.nest, self.sch, self.label = nest, nest.sch, label
        self.tasks: list[LoopRV] = []
        self.helpers: list[BlockRV] = []
        definition, func = nest.block.definition, nest.sch.func
        self.heavy = stages.is_contraction(definition)
        self.epilogue = stages.epilogue(func, nest.block)
        nest.split_periods()
        self._merge()
        self.dotted = self._dot_product()
        self.dot = var_of(self.dotted[0]) if self.dotted else None
        if not nest.loops:
            return
        loads = nest.block.loads
        packable = [operands.can_pack(definition, load) for load in definition.loads]
        sizes = [
            dtypes.itemsize(buffer.dtype) for buffer in (*(load.buffer for load in loads), definition.buffer)
        ]
        constant = [
            load.buffer.constant or any(stages.is_constant(func, w) for w in func.writers(load.buffer))
            for load in loads
        ]
        cost = max(1, stages.operations(definition.value) - stages.has_borders(definition))
        self.shape = Reduction(
            nest.axes,
            tuple(sizes),
            tuple(packable),
            tuple(constant),
            1 if self.dot else cost + (definition.reducer != "add"),
            nest.lanes,
            nest.cpu,
            threads,
            bool(self.dot),
        )
        row, compute = estimates.tiles(self.shape).draw(self.sch, label, Tile._fields)
        self.tile = Tile(*row)
        self.roles = estimates.roles(self.shape, self.tile)
        blockings = estimates.blockings(self.shape, self.tile, compute)
        (self.width, self.chunks, self.passes), _ = blockings.draw(
            self.sch, label, ("strip", "chunks", "passes")
        )
        self.at, self.vars = nest.block.at, [var_of(loop) for loop in nest.loops]
        self._arrange()
        self.place = next(reversed(nest.host_handles + self.tasks + self.outer_passes), None)
        self.helpers += filter(None, [operands.feed(self, n, load) for n, load in enumerate(loads)])
        self._finish()

    def decide(self, name: str, weights: Mapping[T, float]) -> T:
        offered = {option: weight for option, weight in weights.items() if weight}
        return decide(self.sch, f"{self.label}.{name}", tuple(offered), tuple(offered.values()))

    def _merge(self) -> None:
        nest = self.nest
        runs = [] if self.heavy else nest.contiguous_runs(reduces=True)
        spatial = nest.contiguous_runs(reduces=False)
        if spatial and self.decide("merge", {0: 1, 1: 3}) == 1:
            runs += spatial
        self.before_merging = nest.block.at
        nest.merge(runs)

    def _dot_product(self) -> tuple[LoopRV, str] | None:
        """Set aside the few consecutive terms that one of this CPU's instructions can sum, with its name."""
        nest, definition = self.nest, self.nest.block.definition
        if not self.heavy or definition.reducer != "add" or all(axis.reduces for axis in nest.axes):
            return None
        for name, intrinsic in INTRINSICS.items():
            meaning, depth = intrinsic.meaning, intrinsic.meaning.axes[-1].extent
            types = [load.dtype for load in meaning.loads]
            if (
                meaning.spatial
                or not same_form(definition.value, meaning.value)
                or not dots.available(nest.cpu, *types)
            ):
                continue
            for n, axis in reversed(list(enumerate(nest.axes))):
                if axis.reduces and 1 in axis.strides and axis.extent >= 2 * depth:
                    nest.loops[n], terms = self.sch.split(nest.loops[n], [None, depth])
                    nest.measure()
                    return terms, name
        return None

    def _arrange(self) -> None:
        nest, sch, tile, roles = self.nest, self.sch, self.tile, self.roles
        outer: dict[int, list[LoopRV]] = {n: [loop] for n, loop in enumerate(nest.loops)} | {NONE: []}
        within: dict[int, list[LoopRV]] = {}
        for n, size in tile.sizes(nest.lanes).items():
            outer[n], within[n] = nest.split(nest.loops[n], size)

        def divide(n: int, size: int) -> tuple[list[LoopRV], list[LoopRV]]:
            return nest.split(outer[n][0], size) if outer[n] else ([], [])

        strips, strip = divide(roles.column, self.width)
        counts = [math.prod(map(extent_of, outer[n])) for n in roles.sweep]
        parts = [divide(n, size) for n, size in zip(roles.sweep, estimates.cut(counts, self.chunks))]
        chunks, sweep = ([loop for part in parts for loop in part[side]] for side in (0, 1))
        self.pieces = math.prod(map(extent_of, chunks))
        self.strips = math.prod(map(extent_of, strips))
        self.outer_passes: list[LoopRV] = []
        if self.passes > 1:
            size = ceil_div(nest.axes[roles.deepest].extent, self.passes)
            self.outer_passes, outer[roles.deepest] = divide(roles.deepest, size)
        reducing = [n for n, axis in enumerate(nest.axes) if axis.reduces]
        # Outermost go the phases of a transposed convolution, whose tests must stay out of the hot loop.
        windows = self.shape.windows(tile)
        reducing.sort(key=lambda n: (n == tile.vector, None not in nest.axes[n].strides, n in windows))
        self.windows = {self.vars[n] for n in windows}
        serial, unrolled = self._unroll([loop for n in reducing for loop in outer[n]])
        self.tasks = [loop for n in roles.batch for loop in outer[n]]
        self.tasks += chunks + strips if chunks and strips and self._sweep_first() else strips + chunks
        self.middle = sweep + strip
        copies = [loop for n, loops in within.items() if n != tile.vector for loop in loops]
        if nest.axes[tile.vector].reduces:  # what the inner loop loads stays in registers
            copies.sort(key=extent_of, reverse=True)
        innermost = [*unrolled, *copies, *within[tile.vector], *(self.dotted or ())[:1]]
        nest.arrange(*self.tasks, *self.outer_passes, *self.middle, *serial, *innermost)
        if self.dotted:
            sch.tensorize(*self.dotted)
        for loop in unrolled + copies:
            sch.unroll(loop)
        for loop in within[tile.vector]:
            sch.vectorize(loop)

    def _sweep_first(self) -> bool:
        """Threads take consecutive tasks, so the larger operand should be the one that they divide."""
        sizes = [self.shape.footprint(n) for n in range(len(self.shape.sizes))]
        large = self.roles.panel is not None and 2 * sizes[self.roles.panel] >= sum(sizes[:-1])
        return self.decide("major", {"columns": 3 if large else 1, "sweep": 1 if large else 3}) == "sweep"

    def _unroll(self, loops: list[LoopRV]) -> tuple[list[LoopRV], list[LoopRV]]:
        """The reduce loops that stay, and the innermost steps that are unrolled."""
        tile = self.tile
        updates = tile.vectors * tile.rows * tile.planes * self.shape.operations
        options, steps = {1: 1.0}, 1
        for loop in reversed(loops):
            if extent_of(loop) > 8 and var_of(loop) not in self.windows:
                if extent_of(loop) % 2 == 0 and steps * updates <= 32 and self.heavy:
                    options[steps * 2] = 0.5
                break
            if (steps := steps * extent_of(loop)) * updates > MAX_UNROLLED_UPDATES or self._spills(loop):
                break
            options[steps] = 1 + len(options) / 4
        wanted = self.decide("unroll", options)
        serial, unrolled = list(loops), list[LoopRV]()
        while wanted > 1:
            last = serial.pop()
            stays, goes = self.nest.split(last, wanted)
            serial, unrolled, wanted = serial + stays, goes + unrolled, wanted // extent_of(goes[0])
        return serial, unrolled

    def _spills(self, loop: LoopRV) -> bool:
        """Whether unrolled steps of `loop` would share each row's broadcast, with no registers to spare."""
        tile, axes = self.tile, self.shape.axes
        held = tile.vectors * (tile.rows * tile.planes + 1) + tile.rows * tile.planes
        if tile.row == NONE or held <= self.shape.cpu.registers or var_of(loop) not in self.vars:
            return False
        window = axes[self.vars.index(var_of(loop))]
        strides = zip(axes[tile.vector].strides, axes[tile.row].strides, window.strides)
        return any(
            lane == 0 and row and step and row in range(0, step * window.extent, step)
            for lane, row, step in strides
        )

    def _finish(self) -> None:
        """Run the epilogue on each finished tile. A result that lanes would scatter goes through a copy.

        So may one that is revisited in many passes: threads would fight over the cache lines at its seams.
        """
        sch, nest, vector = self.sch, self.nest, self.shape.axes[self.tile.vector]
        scattered = not vector.reduces and vector.strides[-1] != 1
        contested = self.passes > 2 and self.strips > 1 and self.shape.threads > 1
        if self.epilogue:
            stage = sch.get_block(self.epilogue.name)
        elif scattered or (self.outer_passes and self.decide("stage", {0: 1, 1: 2 if contested else 0.4})):
            stage = sch.cache_write(nest.handle, 0, "global")
        else:
            return
        lanes = [
            d for d, e in enumerate(self.at) if self.vars[self.tile.vector] in e.vars and not vector.reduces
        ]
        groups = [
            [d for d, e in enumerate(self.before_merging) if e.vars.intersection(run)] for run in nest.merged
        ]
        order = [next((g for g in groups if d in g), [d]) for d in range(len(self.at))]
        order = sorted(
            (g for d, g in enumerate(order) if g[0] == d), key=lambda g: scattered and g[0] in lanes
        )
        if order != [[d] for d in range(len(self.at))]:
            shape = nest.block.buffer.shape
            sch.transform_layout(
                nest.handle,
                ("write", 0),
                lambda *at: [flatten([at[d] for d in g], [shape[d] for d in g]) for g in order],
            )
        places = self.tasks if self.outer_passes or vector.reduces else self.tasks + self.middle
        for loop in reversed(places):
            with suppress(ScheduleError):
                sch.reverse_compute_at(stage, loop, preserve_unit_loops=True)
                break
        self.helpers.append(stage)
