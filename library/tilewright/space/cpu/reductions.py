"""Reductions of every kind: a register tile, blocked for the caches, with packed operands and its epilogue.

batch, column strips and sweep chunks     the tasks; packing and padding go here
  passes over the reduction
    sweep, tiles of the strip
      the reduction, partly unrolled      accumulators live across these loops
        planes, rows, vectors             unrolled
"""

from __future__ import annotations

import math
from contextlib import suppress

from tilewright.errors import ScheduleError
from tilewright.ir import dtypes
from tilewright.ir.expr import Load
from tilewright.ir.index import Index, Var, flatten
from tilewright.schedule import BlockRV, LoopRV
from tilewright.space import stages
from tilewright.space.cpu import estimates
from tilewright.space.cpu.estimates import Reduction, Tile
from tilewright.space.cpu.maps import NONE
from tilewright.space.cpu.nest import Nest, ceil_div, extent_of, var_of
from tilewright.space.priors import decide

MAX_UNROLLED_UPDATES = 200


class Tiling:
    """Schedules one reduction. Afterwards `tasks` are the loops that threads may share, and `helpers` the
    copies, feeders and epilogue that it placed, each of which still needs its own loops scheduled."""

    def __init__(self, nest: Nest, label: str, threads: int) -> None:
        self.nest, self.sch, self.label, self.threads = nest, nest.sch, label, threads
        self.tasks: list[LoopRV] = []
        self.helpers: list[BlockRV] = []
        definition, func = nest.block.definition, nest.sch.func
        self.heavy = stages.is_contraction(definition)
        self.epilogue = stages.epilogue(func, nest.block)
        nest.split_periods()
        self._merge()
        if not nest.loops:
            return
        loads = nest.block.loads
        packable = [sum(l.buffer is load.buffer for l in loads) == 1 and not load.operands for load in loads]
        sizes = [
            dtypes.itemsize(buffer.dtype) for buffer in (*(load.buffer for load in loads), definition.buffer)
        ]
        cost = max(1, stages.operations(definition.value) - stages.has_borders(definition))
        self.shape = Reduction(nest.axes, tuple(sizes), tuple(packable), cost, nest.lanes, nest.cpu)
        row, compute = estimates.tiles(self.shape).draw(self.sch, label, Tile._fields)
        self.tile = Tile(*row)
        self.roles = estimates.roles(self.shape, self.tile)
        blockings = estimates.blockings(self.shape, self.tile, compute, threads)
        (self.width, self.chunks, self.passes), _ = blockings.draw(
            self.sch, label, ("strip", "chunks", "passes")
        )
        self.loads, self.at, self.vars = loads, nest.block.at, [var_of(loop) for loop in nest.loops]
        self._arrange()
        self._feed()
        self._finish()

    def decide(self, name: str, weights: dict[object, float]) -> object:
        offered = {option: weight for option, weight in weights.items() if weight}
        return decide(self.sch, f"{self.label}.{name}", tuple(offered), tuple(offered.values()))

    def _merge(self) -> None:
        nest = self.nest
        runs = [] if self.heavy else nest.contiguous_runs(reduces=True)
        if (spatial := nest.contiguous_runs(reduces=False)) and self.decide("merge", {0: 1, 1: 3}):
            runs += spatial
        self.before_merging = nest.block.at
        nest.merge(runs)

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
        self.swept = math.prod(map(extent_of, sweep))
        self.pieces = math.prod(map(extent_of, chunks))
        self.strips = math.prod(map(extent_of, strips))
        self.outer_passes: list[LoopRV] = []
        if self.passes > 1:
            size = ceil_div(nest.axes[roles.deepest].extent, self.passes)
            self.outer_passes, outer[roles.deepest] = divide(roles.deepest, size)
        reducing = [n for n, axis in enumerate(nest.axes) if axis.reduces]
        reducing.sort(key=lambda n: n == tile.vector)
        serial, unrolled = self._unroll([loop for n in reducing for loop in outer[n]])
        self.tasks = [loop for n in roles.batch for loop in outer[n]]
        self.tasks += chunks + strips if chunks and strips and self._sweep_first() else strips + chunks
        self.middle = sweep + strip
        copies = [loop for n, loops in within.items() if n != tile.vector for loop in loops]
        nest.arrange(
            *self.tasks, *self.outer_passes, *self.middle, *serial, *unrolled, *copies, *within[tile.vector]
        )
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
            if extent_of(loop) > 8:
                if extent_of(loop) % 2 == 0 and steps * updates <= 32 and self.heavy:
                    options[steps * 2] = 0.5
                break
            if (steps := steps * extent_of(loop)) * updates > MAX_UNROLLED_UPDATES:
                break
            options[steps] = 1 + len(options) / 4
        wanted = self.decide("unroll", dict(options.items()))
        assert isinstance(wanted, int)
        serial, unrolled = list(loops), list[LoopRV]()
        while wanted > 1:
            last = serial.pop()
            stays, goes = self.nest.split(last, wanted)
            serial, unrolled, wanted = serial + stays, goes + unrolled, wanted // extent_of(goes[0])
        return serial, unrolled

    def _feed(self) -> None:
        """Pack the operands that are worth it, and bring padding and other feeders into the tasks."""
        sch, tile, axes = self.sch, self.tile, self.shape.axes
        place = (self.tasks + self.outer_passes)[-1:]
        for n, load in enumerate(self.loads):
            func = sch.func
            source = next(iter(func.writers(load.buffer)), None)
            feeds = (
                source is not None and not source.definition.reducer and len(func.readers(load.buffer)) == 1
            )
            feeds = (
                feeds
                and source is not None
                and stages.untouched(func, source.name)
                and load.buffer not in func.params
            )
            constant = load.buffer.constant or (source is not None and stages.is_constant(func, source))
            again = (
                (self.pieces if axes[self.roles.column].strides[n] != 0 else self.strips)
                if self.roles.column != NONE
                else 1
            )
            local = (
                0.0
                if constant or not place or self._merged_in(load)
                else 2
                if again == 1
                else 0.7 / math.sqrt(again)
            )
            axis, need = self._packing(n, load, constant)
            if (
                axis is not None
                and (where := self.decide(f"pack{n}", {"no": 1 / need, "whole": 0.9, "task": local})) != "no"
            ):
                stage = (
                    sch.get_block(source.name)
                    if feeds and source
                    else sch.cache_read(self.nest.handle, load.buffer.name, "global", [self.nest.handle])
                )
                self._lay_out(stage, load, self.vars[axis], tile.sizes(self.nest.lanes)[axis])
            elif feeds and source and local:
                stage, where = (
                    sch.get_block(source.name),
                    self.decide(f"feed{n}", {"whole": 1, "task": local}),
                )
            else:
                continue
            if where == "task":
                sch.compute_at(stage, place[0], preserve_unit_loops=True)
            self.helpers.append(stage)

    def _merged_in(self, load: Load) -> bool:
        """Whether a merged loop moves this load, so that a task's share of it is no box."""
        return bool(self.nest.merged) and any(not isinstance(a, Var) for e in load.at for a, _ in e.terms)

    def _packing(self, n: int, load: Load, constant: bool) -> tuple[int | None, float]:
        """The axis whose tile should lie side by side in a copy of this operand, and the odds that it pays."""
        shape, tile = self.shape, self.tile
        vector, deepest = shape.axes[tile.vector], self.roles.deepest
        if not shape.packable[n] or vector.reduces or deepest == NONE:
            return None, 0
        axis = tile.vector if vector.strides[n] != 0 else tile.row
        if axis == NONE or sum(e.coefficient(self.vars[axis]) != 0 for e in load.at) != 1:
            return None, 0
        if not any(e.coefficient(self.vars[axis]) == 1 for e in load.at):
            return None, 0
        step = (
            min((abs(a.strides[n] or 0) for a in shape.axes if a.reduces and a.strides[n]), default=0)
            * shape.sizes[n]
        )
        reuse = math.prod(
            ceil_div(a.extent, tile.sizes(shape.lanes).get(m, 1))
            for m, a in enumerate(shape.axes)
            if a.strides[n] == 0
        )
        if axis == tile.row:
            return (axis, 0.5) if step >= 256 and reuse > 3 and self.heavy else (None, 0)
        if vector.strides[n] != 1:
            return axis, 50 if self.heavy or constant else 0.6
        width = min(vector.extent, tile.vectors * shape.lanes) * shape.sizes[n]
        if constant and step > width:
            return axis, 20
        if reuse < 3 or not self.heavy:
            return None, 0
        return axis, (0.7 if step <= width else 5 if reuse >= 10 else 1) * (2 if step % 1024 == 0 else 1)

    def _lay_out(self, stage: BlockRV, load: Load, var: Var, size: int) -> None:
        """Keep each tile along `var` innermost, and the tiles one after another where they line up."""
        d = next(d for d, e in enumerate(load.at) if e.coefficient(var))
        rest = load.at[d] - var.index
        panels = size < load.buffer.shape[d] and all(
            c % size == 0 for c in (rest.const, *(c for _, c in rest.terms))
        )
        reducing = {v for v, axis in zip(self.vars, self.shape.axes) if axis.reduces}
        inner = [m for m, e in enumerate(load.at) if m != d and e.vars & reducing]
        outer = [m for m in range(len(load.at)) if m != d and m not in inner]

        def place(*at: Index) -> tuple[Index, ...]:
            tiles, within = ([at[d] // size], at[d] % size) if panels else ([], at[d])
            return *(at[m] for m in outer), *tiles, *(at[m] for m in inner), within

        self.sch.transform_layout(stage, ("write", 0), place)

    def _finish(self) -> None:
        """Run the epilogue on each finished tile. A result that the lanes would scatter goes through a copy."""
        sch, nest, vector = self.sch, self.nest, self.shape.axes[self.tile.vector]
        scattered = not vector.reduces and vector.strides[-1] != 1
        if self.epilogue:
            stage = sch.get_block(self.epilogue.name)
        elif scattered:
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
