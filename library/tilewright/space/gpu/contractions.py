"""Matrix products and convolutions: a tile of registers for each thread, fed from tiles in shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.ir.dtypes import itemsize
from tilewright.ir.index import Var
from tilewright.lower.gpu import STAGES
from tilewright.lower.gpu.statements import WARP
from tilewright.schedule import LoopRV
from tilewright.schedule.tensor_cores import FIRST_CAPABILITY
from tilewright.space import stages
from tilewright.space.gpu.common import (
    GpuRule,
    Stage,
    fused,
    in_registers,
    inline_producer,
    vector_lanes,
    write_back,
)
from tilewright.space.priors import Table
from tilewright.target.gpu import Gpu

Extents = tuple[int, ...]
_REGISTERS, _RUN = (1, 2, 4, 8), 4
_THREADS = ((4, 8), (8, 8), (4, 32), (8, 16), (16, 8), (16, 16), (8, 32), (32, 8))
_DECISIONS = ("split_k", "row_registers", "column_registers", "threads")


class TileContractions(GpuRule):
    """Columns are the loops that share operands as the result's last does; rows are the others with reuse."""

    def schedule(self, stage: Stage) -> None:
        block = stage.block
        spatial = [e.var for e in block.at if e.var]
        if not (
            stages.is_contraction(block.definition) and spatial and len(spatial) == len(block.spatial_loops)
        ):
            return
        loads = [load for load in block.loads if load.vars & block.reduce_loops]
        users = {var: [var in load.vars for load in loads] for var in spatial}
        columns = [var for var in spatial if users[var] == users[spatial[-1]]]
        rows = [var for var in spatial if var not in columns and not all(users[var])]
        extents = [tuple(var.extent for var in side) for side in (rows, columns)]
        batch = block.buffer.size // math.prod(var.extent for var in (*rows, *columns))
        terms = [var for var in stage.loops() if var in block.reduce_loops]
        longest = max(terms, key=lambda var: var.extent)
        table = _table(
            extents[0], extents[1], batch, math.prod(v.extent for v in terms), longest.extent, stage.gpu
        )
        (parts, *registers, threads), _ = table.draw(stage.sch, stage.label, _DECISIONS)
        if parts > 1:
            outer, _ = stage.sch.split(stage.loops()[longest], [parts, None])
            stage = replace(stage, name=stage.sch.rfactor(outer, 0).name)
        _tile(
            stage, dict(zip((*rows, *columns), _factors(extents[0], extents[1], tuple(registers), threads)))
        )


@functools.lru_cache(maxsize=4096)
def spread(extents: Extents, wanted: int) -> Extents:
    """A factor for each extent, the last first, with a product near `wanted` and little overshoot."""
    factors: list[int] = []
    for extent in reversed(extents):
        worth = {n: n * (extent / (-(-extent // n) * n)) ** 4 for n in range(1, min(wanted, extent) + 1)}
        whole = not factors and extent % _RUN == 0  # the last can then move in whole vectors
        factors.insert(0, max(worth, key=lambda n: worth[n] * (1.3 if whole and n % _RUN == 0 else 1)))
        wanted //= factors[0]
    return tuple(factors)


def _left(extents: Extents, factors: Extents) -> Extents:
    return tuple(-(-extent // factor) for extent, factor in zip(extents, factors))


def _factors(rows: Extents, columns: Extents, registers: Extents, threads: Extents) -> list[Extents]:
    """For each row loop and column loop: its virtual threads, its threads, and its run of neighbours."""
    found: list[Extents] = []
    spare = 1
    for extents, count, wanted in zip((rows, columns), registers, threads):
        run = spread(extents, min(count, _RUN))
        spatial = spread(_left(extents, run), wanted * spare)
        virtual = spread(_left(_left(extents, run), spatial), count // max(math.prod(run), min(count, _RUN)))
        found += zip(virtual, spatial, run)
        spare = wanted // math.prod(spatial)
    return found


def time_on(gpu: Gpu, blocks: int, threads: int) -> float:
    """In units of one block's work: the rounds that the blocks take, slower where few warps hide latency."""
    rounds = -(-blocks // gpu.units)
    return rounds * (math.sqrt(max(1.0, 256 / (threads * rounds))) if gpu.type == "gpu" else 1.0)


@functools.lru_cache(maxsize=256)
def _table(rows: Extents, columns: Extents, batch: int, length: int, longest: int, gpu: Gpu) -> Table:
    costs: dict[tuple[object, ...], float] = {}
    seen = set()
    shapes = [shape for shape in _THREADS if math.prod(shape) <= gpu.threads] or [(1, 1)]
    for *registers, threads in itertools.product(_REGISTERS, _REGISTERS, shapes):
        factors = _factors(rows, columns, (registers[0], registers[1]), threads)
        if (key := tuple(factors)) in seen:
            continue
        seen.add(key)
        sides = factors[: len(rows)], factors[len(rows) :]
        m, n = (math.prod(v * r for v, _, r in side) for side in sides)
        height, width = (math.prod(map(math.prod, side)) for side in sides)
        count = math.prod(t for _, t, _ in factors)
        blocks = batch * math.prod(_left((*rows, *columns), tuple(map(math.prod, factors))))
        step = -(-count // WARP) * WARP * (m * n + 1.5 * (m + n) + 1) + 8 * (height + width)
        for parts in (p for p in (1, 2, 4, 8, 16, 32) if p == 1 or (longest % p == 0 and length >= 64 * p)):
            combining = (parts > 1) * (4e5 + 128 * parts * blocks * height * width / gpu.units)
            costs[parts, *registers, threads] = (
                time_on(gpu, blocks * parts, count) * step * length / parts + combining
            )
    return Table(costs)


def _tile(stage: Stage, factors: dict[Var, Extents]) -> None:
    sch, gpu, block, loops = stage.sch, stage.gpu, stage.block, stage.loops()
    terms = [var for var in loops if var in block.reduce_loops]
    depth = stage.near("depth", (4, 8, 16, 32), 16 if gpu.type == "gpu" else 8)
    steps = [
        sch.split(loops.pop(v), [None, n])
        for v, n in zip(terms, spread(tuple(v.extent for v in terms), depth))
    ]
    tiled = [
        sch.split(loops.pop(e.var), [None, *factors[e.var]]) for e in block.at if e.var and e.var in factors
    ]
    grid, virtual, threads, runs = zip(*tiled)
    outer, inner = zip(*steps)
    sch.reorder(*loops.values(), *grid, *virtual, *threads, *outer, *inner, *runs)
    thread = sch.fuse(*threads)
    last = write_back(stage, thread)
    sch.bind(fused(stage, [*loops.values(), *grid]), "blockIdx.x")
    for loop in virtual:
        sch.bind(loop, "vthread.x")
    sch.bind(thread, "threadIdx.x")
    for loop in (*inner * stage.either("unroll", 0.8 if gpu.type == "gpu" else 0.2), *runs):
        sch.unroll(loop)
    in_registers(stage, last, vector_lanes(sch.func.blocks[last].buffer))
    if stage.either("shared", 0.95 if gpu.type == "gpu" else 0.3):
        stage_operands(stage, sch.fuse(*outer), (1, 2, 3), 2 if gpu.capability >= FIRST_CAPABILITY else 1)
    for buffer in stage.block.reads:
        if all(stages.operations(writer.definition.value) < 2 for writer in sch.func.writers(buffer)):
            inline_producer(sch, buffer)


def stage_operands(stage: Stage, loop: LoopRV, depths: Sequence[int], ideal: int) -> None:
    """Fetch into shared memory, in each step of `loop`, the operands that fit, maybe some steps ahead."""
    sch, block, used = stage.sch, stage.block, 0
    for load in block.loads:
        buffer = load.buffer
        once = sum(other.buffer is buffer for other in block.loads) == 1
        if not once or load.operands or not load.vars & block.reduce_loops:
            continue
        with suppress(ScheduleError), sch.transaction():
            tile = sch.cache_read(stage.name, stage.block.reads.index(buffer), "shared", [stage.name])
            sch.compute_at(tile, loop)
            own, lanes = list(stage.loops(tile.name)), vector_lanes(buffer)
            count, row = math.prod(var.extent for var in own), own[-1].extent if own else 1
            if len(own) > 1 and row >= lanes and own[-1] in sch.get(tile).at[-1].vars:
                # An odd number of vectors from row to row puts neighbouring rows in different banks.
                sch.storage_align(tile, 0, -2, 2 * lanes, lanes)
                count += count // row * ((lanes - row) % (2 * lanes))
            size = (count + lanes) * itemsize(buffer.dtype)
            if used + size > stage.gpu.shared:
                raise ScheduleError("the tile does not fit")
            used += size
            inline_producer(sch, buffer)
    fitting = [n for n in depths if n * used <= stage.gpu.shared and n <= sch.get(loop).extent]
    if used and (count := stage.near("stages", fitting, ideal)) > 1:
        sch.annotate(loop, STAGES, [0, 0, count - 1])
