"""Elementwise blocks on a GPU: folded into their readers, or given a thread for each vector."""

from __future__ import annotations

import math

from tilewright.ir.expr import Load
from tilewright.ir.index import Var
from tilewright.lower.gpu.textures import TEXEL
from tilewright.space import stages
from tilewright.space.gpu.common import (
    GpuRule,
    Stage,
    bind_grid,
    is_texture,
    powers,
    runs_along,
    vector_lanes,
)
from tilewright.space.inlining import MAX_INLINED_OPERATIONS

MAX_RECOMPUTED = 100  # operations that cost about as much as a round trip through global memory
MIN_TRANSPOSED = 8


class InlineForGpu(GpuRule):
    """Inlines what is cheaper to recompute than to store, but for the operands of contractions."""

    def schedule(self, stage: Stage) -> None:
        func, block = stage.sch.func, stage.block
        readers, cost = func.readers(block.buffer), stages.operations(block.definition.value)
        uses = [r.definition for r in readers for load in r.definition.loads if load.buffer is block.buffer]
        if not uses or block.definition.reducer or block.buffer in func.params:
            return
        recomputed = cost * (sum(map(stages.points, uses)) / block.buffer.size - 1)
        size = cost * len(uses) + max(stages.operations(use.value) for use in uses)
        plain = func.storage_of(block.buffer).scope == "global" and not any(map(stages.is_contraction, uses))
        if plain and recomputed <= MAX_RECOMPUTED and size <= MAX_INLINED_OPERATIONS:
            stage.sch.compute_inline(stage.name)


class SpreadMaps(GpuRule):
    """Consecutive threads write consecutive vectors. A transpose goes through a padded shared tile."""

    def schedule(self, stage: Stage) -> None:
        sch, block, loops = stage.sch, stage.block, stage.loops()
        moving = [e.var for e in block.at if e.var]
        if block.definition.reducer or not moving or len(moving) != len(block.spatial_loops):
            return
        last, texels = moving[-1], is_texture(sch.func, block)
        turned = None if texels else _transposed(stage, moving)
        if turned and stage.either("tiled", 0.8 if stage.gpu.type == "gpu" else 0.3):
            return _through_tile(stage, *turned, last)
        size, most = block.buffer.size, min(8, vector_lanes(block.buffer, *block.reads))
        same = all(load.at == block.at or not load.vars for load in block.loads)
        widths = [n for n in powers(most) if (size if same else last.extent) % n == 0]
        busy = size >= stage.gpu.units * 1024 or last.extent == TEXEL
        width = TEXEL if texels else stage.near("vector", widths, most if busy else 1)
        order = [loops[var] for var in (*(var for var in loops if var not in moving), *moving)]
        sch.reorder(*order)
        outer, lanes = sch.split(sch.fuse(*order), [None, width])
        sch.vectorize(lanes)
        bind_grid(sch, outer, stage.threads(-(-size // width)))


def _transposed(stage: Stage, moving: list[Var]) -> tuple[Load, Var] | None:
    """A load as large as the result that is contiguous along another loop than the store is."""
    block = stage.block
    for load in block.loads if moving[-1].extent >= MIN_TRANSPOSED else ():
        once = sum(other.buffer is load.buffer for other in block.loads) == 1
        if (
            once
            and not load.operands
            and load.vars == block.spatial_loops
            and not runs_along(load, moving[-1])
        ):
            for var in moving[:-1]:
                if var.extent >= MIN_TRANSPOSED and runs_along(load, var, MIN_TRANSPOSED):
                    return load, var
    return None


def _through_tile(stage: Stage, load: Load, read: Var, written: Var) -> None:
    sch, loops = stage.sch, stage.loops()
    side = stage.near("tile", [n for n in (8, 16, 32, 64) if n == 8 or 10 * n * n <= stage.gpu.shared], 32)
    sides = [min(side, var.extent) for var in (read, written)]
    (r0, r1), (w0, w1) = (sch.split(loops.pop(var), [None, n]) for var, n in zip((read, written), sides))
    sch.reorder(*loops.values(), r0, w0, r1, w1)
    sch.bind(grid := sch.fuse(*loops.values(), r0, w0), "blockIdx.x")
    count = math.prod(sides)
    threads = stage.near("tile_threads", powers(min(count, stage.gpu.threads, 512))[-4:], count / 4)
    steps, inner = sch.split(sch.fuse(r1, w1), [None, threads])
    sch.bind(inner, "threadIdx.x")
    sch.unroll(steps)
    tile = sch.cache_read(stage.name, stage.block.reads.index(load.buffer), "shared", [stage.name])
    sch.compute_at(tile, grid)
    sch.storage_align(tile, 0, max(d for d, e in enumerate(load.at) if written in e.vars), 2, 1)
