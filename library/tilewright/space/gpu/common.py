"""What the GPU rules share: decisions around an ideal, and the steps that most schedules take."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.errors import ScheduleError
from tilewright.ir.dtypes import itemsize
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Var, flatten
from tilewright.ir.program import Block, PrimFunc
from tilewright.lower.gpu.statements import VECTOR_BYTES
from tilewright.lower.gpu.textures import SCOPES
from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.space import stages
from tilewright.space.parts import ScheduleRule
from tilewright.space.priors import decide
from tilewright.target.gpu import Gpu

MAX_FUSED_OPERATIONS = 40


@dataclass(frozen=True)
class Stage:
    """A block being scheduled. Its decisions are named after `label`."""

    sch: Schedule
    gpu: Gpu
    name: str
    label: str

    @property
    def block(self) -> Block:
        return self.sch.func.blocks[self.name]

    def loops(self, name: str | None = None) -> dict[Var, LoopRV]:
        """The loops that hold this block, or the one named, and nothing else."""
        own = [loop.var for loop in stages.own_loops(self.sch.func, name or self.name) if not loop.thread]
        return {rv.var: rv for rv in self.sch.get_loops(name or self.name) if rv.var and rv.var in own}

    def near(self, name: str, options: Iterable[int], ideal: float) -> int:
        """One of `options`, the likelier the closer it is to `ideal`."""
        offered = sorted(set(options))
        weights = [0.35 ** abs(math.log2(option / ideal)) for option in offered]
        return int(decide(self.sch, f"{self.label}.{name}", offered, weights))

    def either(self, name: str, odds: float) -> bool:
        return bool(decide(self.sch, f"{self.label}.{name}", (0, 1), (1 - odds, odds)))

    def threads(self, work: int) -> int:
        """Threads in a block, for `work` of them in all: fewer where there would be too few blocks."""
        most = min(self.gpu.threads, 1024, work)
        options = [min(n, most) for n in powers(1024) if n >= 16]
        return self.near("threads", options, max(32, min(256, work / self.gpu.units)))


class GpuRule(ScheduleRule):
    """Offers `schedule` each block that is still as it was given, readers first. A refused step undoes it."""

    whole_function = True

    def schedule(self, stage: Stage) -> None:
        raise NotImplementedError

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        seen: set[str] = set()
        while name := next((name for name in reversed(sch.func.blocks) if name not in seen), None):
            seen.add(name)
            if stages.untouched(sch.func, name):
                with suppress(ScheduleError), sch.transaction():
                    self.schedule(
                        Stage(sch, self.context.target.gpu, name, stages.label(self.context, sch, name))
                    )
        return [sch]


def is_texture(func: PrimFunc, block: Block) -> bool:
    """Whether a block writes an image, and so must store whole texels."""
    return func.storage_of(block.buffer).scope in SCOPES


def powers(most: int) -> list[int]:
    return [1 << n for n in range(max(1, most).bit_length())]


def vector_lanes(*buffers: Buffer) -> int:
    return VECTOR_BYTES // max(itemsize(buffer.dtype) for buffer in buffers)


def runs_along(load: Load, var: Var, width: int = 2) -> bool:
    """Whether `width` steps of `var` from a multiple of it reach consecutive elements."""
    outer, lane = Var("outer", -(-var.extent // width)), Var("lane", width)
    at = flatten(load.at, load.buffer.shape).substitute({var: outer.index * width + lane.index})
    return at.coefficient(lane) == 1


def fused(stage: Stage, loops: Sequence[LoopRV]) -> LoopRV:
    """One loop for these. For none, a loop of one step around the block's own."""
    if loops:
        return stage.sch.fuse(*loops)
    return stage.sch.add_unit_loop(next(iter(stage.loops().values()), stage.name))


def bind_grid(sch: Schedule, loop: LoopRV, threads: int, axis: str = "threadIdx.x") -> LoopRV:
    """Give each step of `loop` a thread. Returns the loop over a block's threads."""
    blocks, inner = sch.split(loop, [None, threads])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(inner, axis)
    return inner


def inline_producer(sch: Schedule, buffer: Buffer) -> None:
    """Fold a cheap elementwise producer, such as padding, into its readers."""
    for writer in sch.func.writers(buffer):
        cheap = stages.operations(writer.definition.value) <= MAX_FUSED_OPERATIONS
        if cheap and stages.untouched(sch.func, writer.name) and not _follows(sch, writer):
            with suppress(ScheduleError):
                sch.compute_inline(writer.name)


def _follows(sch: Schedule, block: Block) -> bool:
    """Whether it is better done once, as the epilogue of a reduction."""
    producers = (writer for buffer in block.reads for writer in sch.func.writers(buffer))
    return any(stages.epilogue(sch.func, writer) is block for writer in producers)


def write_back(stage: Stage, loop: LoopRV, scope: str = "local", texels: bool = False) -> str:
    """Keep the results in registers under `loop`. Returns what stores them: its epilogue, or a copy."""
    sch, reader = stage.sch, stages.epilogue(stage.sch.func, stage.block)
    if reader and stages.untouched(sch.func, reader.name) and (texels or not is_texture(sch.func, reader)):
        with suppress(ScheduleError), sch.transaction():
            sch.reverse_compute_at(reader.name, loop)
            sch.set_scope(stage.name, 0, scope)
            return reader.name
    copy = sch.cache_write(stage.name, 0, scope)
    sch.reverse_compute_at(copy, loop)
    return copy.name


def in_registers(stage: Stage, name: str, lanes: int) -> None:
    """Unroll a small block's own loops, and move the last in vectors of at most `lanes`."""
    loops = [rv for var, rv in stage.loops(name).items() if var.extent > 1]
    if loops and (width := math.gcd(stage.sch.get(loops[-1]).extent, lanes)) > 1:
        loops[-1], lane = stage.sch.split(loops[-1], [None, width])
        stage.sch.vectorize(lane)
    for loop in loops:
        stage.sch.unroll(loop)
