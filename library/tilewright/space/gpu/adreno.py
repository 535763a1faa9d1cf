"""The search space of `adreno`. What no texture rule takes falls to the `opencl` rules."""

from __future__ import annotations

from tilewright.ir.expr import Buffer
from tilewright.lower.gpu.textures import SCOPES, TEXEL, image_of
from tilewright.space import gpu, stages
from tilewright.space.gpu import postprocs
from tilewright.space.gpu.common import GpuRule, Stage, in_registers, inline_producer, write_back
from tilewright.space.gpu.layout import LayoutTransform
from tilewright.space.parts import ScheduleRule

__all__ = ["TileTexels", "postprocs", "rules"]


def rules() -> list[ScheduleRule]:
    return gpu.rules(LayoutTransform(use_op_name=False), TileTexels())


class TileTexels(GpuRule):
    """Convolution and pooling in NCHW4c: a thread makes a few texels of a row, from operands in images."""

    def schedule(self, stage: Stage) -> None:
        sch, block = stage.sch, stage.block
        shape, loops = block.buffer.shape, stage.loops()
        lane, pixel = (block.at[-1].var, block.at[-2].var) if len(shape) == 5 else (None, None)
        if not (block.reduce_loops and lane and lane.extent == TEXEL):
            return
        for buffer in block.reads:
            _in_image(stage, buffer)
        terms = [loops.pop(var) for var in list(loops) if var in block.reduce_loops]
        inner = [loops.pop(lane)]
        if pixel:
            count = stage.near(
                "texels", [n for n in (1, 2, 4, 8) if n <= pixel.extent], 4 if len(block.loads) > 1 else 1
            )
            loops[pixel], run = sch.split(loops[pixel], [None, count])
            inner.insert(0, run)
        # An operand whose texel is reduced over is read whole, ahead of the four terms that use it.
        summed = [
            l
            for l in stage.block.loads
            if l.buffer.shape[-1:] == (TEXEL,) and l.at[-1].vars & block.reduce_loops
        ]
        channels = [rv for rv in terms if summed and rv.var in summed[0].at[-1].vars][-1:]
        for channel in channels:
            terms[terms.index(channel)], part = sch.split(channel, [None, TEXEL])
            inner.insert(0, part)
        sch.reorder(*loops.values(), *terms, *inner)
        outer = sch.fuse(*loops.values())
        blocks, thread = sch.split(outer, [None, stage.threads(sch.get(outer).extent)])
        last = write_back(stage, thread, texels=True)
        sch.bind(blocks, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
        for loop in inner[:-1]:
            sch.unroll(loop)
        sch.vectorize(inner[-1])
        in_registers(stage, last, TEXEL)
        if channels and sum(load.buffer is summed[0].buffer for load in stage.block.loads) == 1:
            texels = sch.cache_read(
                stage.name, stage.block.reads.index(summed[0].buffer), "local", [stage.name]
            )
            sch.compute_at(texels, terms[-1])
            in_registers(stage, texels.name, TEXEL)
        for buffer in block.reads:
            if sch.func.storage_of(buffer).scope not in SCOPES:
                inline_producer(sch, buffer)


def _in_image(stage: Stage, buffer: Buffer) -> None:
    """Stage an operand in an image, which pays where it is read often, unless it comes from one."""
    sch, func, block = stage.sch, stage.sch.func, stage.block
    sources = [buffer, *(read for writer in func.writers(buffer) for read in writer.reads)]
    placed = getattr(func.attrs.get("vdevice"), "memory_scope", None) in SCOPES
    if placed or any(func.storage_of(source).scope in SCOPES for source in sources):
        return
    weights = all(block.at[-2].vars.isdisjoint(load.vars) for load in block.loads if load.buffer is buffer)
    scopes = sorted(
        SCOPES, key=lambda scope: scope != ("global.texture-weight" if weights else "global.texture")
    )
    scope = next(
        (scope for scope in scopes if len(buffer.shape) > 2 and image_of(buffer, scope, stage.gpu)), None
    )
    often = stages.points(block.definition) >= stages.MIN_REUSE * buffer.size
    if scope and stage.either(f"image{block.reads.index(buffer)}", 0.8 if often else 0.3):
        sch.cache_read(stage.name, block.reads.index(buffer), scope, [stage.name])
        inline_producer(sch, buffer)
