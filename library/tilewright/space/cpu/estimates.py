"""What a reduction costs with each register tile and each cache blocking, in vector instructions.

The estimates only rank options: they decide the default schedule, and where the search looks first.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from tilewright.space.cpu.maps import NONE, TRANSPOSE_COST
from tilewright.space.cpu.nest import Axis, access_cost, ceil_div, even_sizes
from tilewright.space.priors import Table
from tilewright.target.cpu import Cpu

LATENCY = 7  # instructions that could issue while one accumulator is updated
HORIZONTAL_COST = 7
SCATTER_COST = 40
MAX_VECTORS = 8
MAX_ROWS = 16
MAX_WINDOW = 16
FAR_BYTES = 12  # from beyond a core's own caches, in the time of one instruction
NEAR_BYTES = 300  # from L2, mostly hidden behind arithmetic
STREAM_START = 384  # what it costs to begin a new run of consecutive bytes, in bytes


class Reduction(NamedTuple):
    """`sizes` is each load's element size and then the store's. `packable` loads may be laid out anew."""

    axes: tuple[Axis, ...]
    sizes: tuple[int, ...]
    packable: tuple[bool, ...]
    constant: tuple[bool, ...]
    operations: int
    lanes: int
    cpu: Cpu
    threads: int
    dotted: bool  # each lane sums a few terms at a time, so the lanes must be spatial

    def window(self, tile: Tile, n: int) -> int:
        """The short reduce axis, if any, along which vector load `n` meets what the tile's next row loads."""
        apart = (
            self.axes[tile.row].strides[n] if tile.row != NONE and self.axes[tile.vector].strides[n] else 0
        )
        found = (
            m for m, a in enumerate(self.axes) if a.reduces and a.strides[n] == apart and m != tile.vector
        )
        return next((m for m in found if apart and self.axes[m].extent <= MAX_WINDOW), NONE)

    def windows(self, tile: Tile) -> set[int]:
        return {self.window(tile, n) for n in range(len(self.packable)) if tile.rows > 1} - {NONE}

    def footprint(self, n: int) -> int:
        """Bytes of access `n`. Windows that slide over the same elements count once."""
        steps = sorted((abs(a.strides[n] or 1), a.extent) for a in self.axes if a.strides[n] != 0)
        reach = count = 1
        for stride, extent in steps:
            count = (
                count * extent if stride >= reach else count + (extent - 1) * max(1, stride * count // reach)
            )
            reach += stride * (extent - 1)
        return count * self.sizes[n]


class Tile(NamedTuple):
    """`vectors` along the axis `vector`, by `rows` along `row`, by `planes` along `plane`."""

    vector: int
    row: int
    plane: int
    vectors: int
    rows: int
    planes: int

    def sizes(self, lanes: int) -> dict[int, int]:
        sizes = {self.plane: self.planes, self.row: self.rows, self.vector: self.vectors * lanes}
        return {axis: size for axis, size in sizes.items() if axis != NONE}


@functools.lru_cache(maxsize=512)
def tiles(r: Reduction) -> Table:
    costs: dict[tuple[int, ...], float] = {}
    spatial = [n for n, axis in enumerate(r.axes) if not axis.reduces]
    for v in spatial if r.dotted else range(len(r.axes)):
        vector = r.axes[v]
        others = sorted((n for n in spatial if n != v), key=lambda n: (-r.axes[n].strides[:-1].count(0), -n))
        counts = ceil_div(vector.extent, r.lanes)
        for row in others[:3] or [NONE]:
            extent = r.axes[row].extent if row != NONE else 1
            plane = next((n for n in others if n != row and (extent <= 8 or vector.reduces)), NONE)
            shapes = itertools.product(
                sorted({n for n in (1, 2, 3, 4, 6, 8) if n <= counts} | {min(counts, MAX_VECTORS)}),
                sorted({*even_sizes(extent, MAX_ROWS), *(n for n in (2, 4, 6, 8, 12) if n < extent)}),
                even_sizes(r.axes[plane].extent, 4) if plane != NONE else [1],
            )
            for vectors, rows, planes in shapes:
                if planes == 1 or rows == extent or vector.reduces:
                    tile = Tile(v, row, plane, vectors, rows, planes)
                    if vectors * rows * planes < r.cpu.registers and (cost := _tile_cost(r, tile)) < math.inf:
                        costs[tile] = cost
    return Table(costs)


def _tile_cost(r: Reduction, tile: Tile) -> float:
    vector, sizes = r.axes[tile.vector], tile.sizes(r.lanes)
    held = {**sizes, tile.vector: tile.vectors}
    steps = [ceil_div(a.extent, r.lanes) if n == tile.vector else a.extent for n, a in enumerate(r.axes)]
    counts = [ceil_div(a.extent, sizes.get(n, 1)) for n, a in enumerate(r.axes)]
    accumulators, updates, rounds = math.prod(held.values()), math.prod(steps), math.prod(counts)
    loads = copies = 0.0
    nested = [axis for axis, size in held.items() if size > 1]  # the tile's loops, outermost first
    if vector.reduces:
        nested.sort(key=lambda axis: (axis == tile.vector, -held[axis]))
    kept = 0
    for n, stride in enumerate(vector.strides[:-1]):
        moves = [axis.strides[n] != 0 for axis in r.axes]
        cost = access_cost(stride, r.lanes)
        fetched = math.prod(step if move else count for step, count, move in zip(steps, counts, moves))
        copying = math.prod(itertools.compress(steps, moves)) * (TRANSPOSE_COST + 2)
        if stride and r.packable[n] and not vector.reduces and copying + fetched < cost * fetched:
            cost, copies = 1, copies + copying
        operands = math.prod(size for axis, size in held.items() if moves[axis])
        apart = r.axes[tile.row].strides[n] if tile.row != NONE else 0
        if apart and tile.rows * math.gcd(apart * r.sizes[n], 4096) > 8 * 4096:  # the rows share a cache set
            cost *= 4
        if stride == 1 and any(a.reduces and a is not vector and a.strides[n] == 1 for a in r.axes):
            cost *= 1 + r.cpu.vector_bytes / 64  # most of these loads straddle two cache lines
        if (window := r.window(tile, n)) != NONE:  # what one row loaded stays in a register for the next
            kept += operands
            cost *= (tile.rows + r.axes[window].extent - 1) / (tile.rows * r.axes[window].extent)
        loads += cost * fetched
        inside = list(itertools.dropwhile(moves.__getitem__, nested))  # from the loop that reuses it
        kept += math.prod(held[axis] for axis in inside if moves[axis]) * any(moves[axis] for axis in inside)
    spare = r.cpu.registers - accumulators - kept - 1 - min(r.operations - 1, 6)
    if spare < 0 and accumulators > 1:
        return math.inf
    results = math.prod(step for step, axis in zip(steps, r.axes) if not axis.reduces)
    together = tile.rows if tile.row != NONE and r.axes[tile.row].strides[-1] == 1 else 1
    if vector.reduces:  # consecutive results share their shuffles
        stored = HORIZONTAL_COST * (0.4 + 0.6 / together) + tile.vectors
    else:
        stored = 1 if vector.strides[-1] == 1 else TRANSPOSE_COST + 3 if together > 1 else SCATTER_COST
    if tile.row != NONE and not vector.reduces:  # each row of a tile is a stream of its own
        gap = abs(r.axes[tile.row].strides[-1] or 0) * r.sizes[-1]
        stored += tile.rows * tile.planes * (0.25 if gap > 512 else 0.1) * (1 + (counts[tile.vector] > 1))
    # Rows that move an address irregularly are phases or gathers: each needs its own tests and pointers.
    irregular = any(
        None in r.axes[axis].strides for axis, size in held.items() if axis != tile.vector and size > 1
    )
    pieces = math.prod(count for count, axis in zip(counts, r.axes) if not axis.reduces)
    idle = ceil_div(pieces, r.threads) * r.threads / pieces
    ragged = sum(r.axes[axis].extent % size > 0 for axis, size in sizes.items() if r.axes[axis].extent > size)
    inner = max(updates * r.operations, loads, LATENCY * rounds) + 0.3 * loads + 0.5 * rounds
    return (
        (inner + copies + results * stored)
        * idle
        * (1 + 0.5 * irregular + 0.01 * ragged + 0.0004 * accumulators)
    )


class Roles(NamedTuple):
    """`column` is the axis that is blocked. One `panel` load serves all steps of the `sweep` axes."""

    column: int
    panel: int | None
    batch: tuple[int, ...]
    sweep: tuple[int, ...]
    deepest: int


def roles(r: Reduction, tile: Tile) -> Roles:
    column = tile.row if r.axes[tile.vector].reduces else tile.vector
    others = [n for n, axis in enumerate(r.axes) if not axis.reduces and n != column]
    reuse = {
        n: math.prod(r.axes[a].extent for a in others if r.axes[a].strides[n] == 0)
        for n in range(len(r.packable))
        if column != NONE and r.axes[column].strides[n] != 0
    }
    panel = max((n for n in reuse if reuse[n] > 1), key=reuse.__getitem__, default=None)
    sweep = tuple(a for a in others if panel is None or r.axes[a].strides[panel] == 0)
    deepest = max(
        (n for n, a in enumerate(r.axes) if a.reduces), key=lambda n: r.axes[n].extent, default=NONE
    )
    return Roles(column, panel, tuple(a for a in others if a not in sweep), sweep, deepest)


def cut(counts: list[int], chunks: int) -> list[int]:
    """How many steps of each loop stay in one task, when there are to be about `chunks` tasks."""
    sizes = []
    for count in counts:
        sizes.append(ceil_div(count, chunks))
        chunks = ceil_div(chunks, count)
    return sizes


@functools.lru_cache(maxsize=4096)
def blockings(r: Reduction, tile: Tile, compute: float) -> Table:
    """Rows of (tiles of the column in a task, tasks along the sweep, passes over the reduction)."""
    column, panel, batch, sweep, deepest = roles(r, tile)
    sizes, threads = tile.sizes(r.lanes), r.threads
    count = {n: ceil_div(axis.extent, sizes.get(n, 1)) for n, axis in enumerate(r.axes)} | {NONE: 1}
    batches, sweeps = math.prod(count[a] for a in batch), [count[a] for a in sweep]
    depth = math.prod(axis.extent for axis in r.axes if axis.reduces)
    bytes_of = [r.footprint(n) for n in range(len(r.sizes))]
    widths = {
        ceil_div(count[column], ceil_div(count[column], n)) for n in (1, 2, 3, 4, 8, 16, 64, count[column])
    }
    passes = {1}
    if deepest not in (NONE, tile.vector) and not r.windows(tile):
        passes |= {
            min(count[deepest], ceil_div(depth, n))
            for n in ((64, 128, 256, 512, 1024, 2048) if panel is not None else (4, 8, 16, 64))
        }
    tasks_of = {}
    for chunks in sorted({1, *(threads * n for n in (1, 2, 4, 8, 32, 128))}, reverse=True):
        kept = cut(sweeps, chunks)
        tasks_of[tuple(kept)] = chunks, math.prod(map(ceil_div, sweeps, kept)), math.prod(kept)
    costs = {}
    for width, (chunks, pieces, swept), steps in itertools.product(widths, tasks_of.values(), passes):
        strips, traffic = ceil_div(count[column], width), 0.0
        for n, total in enumerate(bytes_of):
            stride = r.axes[column].strides[n] if column != NONE else 0
            store = n == len(bytes_of) - 1
            speed = FAR_BYTES * (4 if sum(bytes_of) < r.cpu.l2 * threads * 0.7 else 1)
            run = (
                sizes.get(column, 1)
                * r.sizes[n]
                * (width if store or n == panel or depth <= 32 * steps else 1)
            )
            scattered = 1 + STREAM_START / run * (stride == 1 and run < r.axes[column].extent * r.sizes[n])
            if n == panel:
                block = total / batches / strips / steps
                again = (
                    0
                    if block < r.cpu.l1 * 0.7
                    else 1 / NEAR_BYTES
                    if block < r.cpu.l2 * 0.55
                    else 1 / FAR_BYTES
                )
                traffic += total * (pieces * scattered / speed + math.prod(sweeps) * again)
            elif stride == 0:
                near = total / batches / pieces < r.cpu.l2 * 0.4
                traffic += total * (
                    1 / speed + (strips - 1) / (NEAR_BYTES if near and pieces == 1 else 2 * speed)
                )
            else:
                traffic += total * scattered / speed
            if store and steps > 1:
                near = total / batches / strips / pieces < r.cpu.l2 * 0.4
                traffic += (steps - 1) * total * (1 / 7 if near else 2 * scattered / speed)
        tasks = batches * strips * pieces
        busiest = min(
            1.0, ceil_div(tasks, threads) * width * swept / (batches * count[column] * math.prod(sweeps))
        )
        costs[width, chunks, steps] = (compute + traffic) * busiest * (
            1 + 0.02 * (threads - 1) / tasks
        ) + 20 * tasks
    if panel is not None and r.constant[panel]:
        # Warm timings cannot see the cost of fetching cold weights once for each chunk, so offer no more
        # chunks than balance needs.
        enough = 1.05 * min(costs.values())
        fewest = min(row[1] for row, cost in costs.items() if cost <= enough)
        costs = {row: cost for row, cost in costs.items() if row[1] <= fewest}
    return Table(costs)
