"""The CPU's schedule rules and postprocs."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from tilewright.errors import ScheduleError
from tilewright.ir.index import flatten
from tilewright.ir.program import Block
from tilewright.lower import place_in
from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.space import stages
from tilewright.space.cpu.chains import slabs
from tilewright.space.cpu.maps import schedule_map
from tilewright.space.cpu.nest import Nest, extent_of, share, var_of
from tilewright.space.cpu.reductions import Tiling
from tilewright.space.parts import Context, Postproc, ScheduleRule

# Work, in bytes of vector operations, below which waking other threads costs more than it saves.
PARALLEL_WORK = 250_000
MAX_COPIES = 1024
MIN_PREFETCHED = 256 << 10
MAX_AHEAD = 8192  # elements; what is fetched further ahead leaves L1 before its use


def _threads(context: Context, sch: Schedule, label: str, work: int) -> int:
    threads, odds = context.target.cpu.threads, work * 4 / PARALLEL_WORK
    if threads == 1 or not 1 / 4 < odds < 4:
        return threads if odds >= 4 else 1
    return int(sch.choose(f"{label}.threads", (1, threads), (1, odds)))


class AddRFactor(ScheduleRule):
    """Gives each thread a part of a long reduction that has too few results to share."""

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        func, cpu = sch.func, self.context.target.cpu
        found: Block = sch.get(block)
        definition = found.definition
        terms = stages.points(definition) // found.buffer.size
        worth = stages.work(definition) * 4 > 2 * PARALLEL_WORK and terms >= 64 * cpu.threads
        if (
            cpu.threads == 1
            or not worth
            or found.buffer.size > 4 * terms
            or not stages.untouched(func, found.name)
        ):
            return [sch]
        loops = [
            n
            for n, loop in enumerate(func.paths[found.name])
            if loop.var in found.reduce_loops and loop.extent >= cpu.threads
        ]
        if not loops or found.reduce_loops & found.spatial_loops:
            return [sch]
        # Where the reduction walks down the rows of its largest input, parts of it are consecutive bytes.
        largest = max(definition.loads, key=lambda load: load.buffer.size, default=None)
        leading = next((e for e in largest.at if e.terms), None) if largest else None
        down = (
            leading is not None
            and leading.vars <= set(definition.reduce)
            and not stages.is_contraction(definition)
        )
        few = found.buffer.size < cpu.threads * (64 if stages.is_contraction(definition) else 4)
        if not few and not down:
            return [sch]
        label = stages.label(self.context, sch, found.name)
        if parts := sch.choose(
            f"{label}.parts", (0, cpu.threads, 4 * cpu.threads), (0.2 if few else 0.8, 1, 0.5)
        ):
            loop = sch.get_loops(block)[loops[0]]
            sch.rfactor(sch.split(loop, [min(parts, sch.get(loop).extent), None])[0], 0)
        return [sch]


class FuseAndTile(ScheduleRule):
    """Fuses chains of blocks by slabs, tiles each for registers and caches, and shares the tiles out."""

    whole_function = True

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        self.done: set[str] = set()
        for name in reversed(list(sch.func.blocks)):
            if name not in self.done and stages.untouched(sch.func, name):
                self.chain(sch, name)
        return [sch]

    def chain(self, sch: Schedule, last: str) -> None:
        cpu, label = self.context.target.cpu, stages.label(self.context, sch, last)
        members: list[str] = []
        block = sch.func.blocks[last]
        depths = {loop.var: depth for depth, loop in enumerate(sch.func.paths[last])}
        plain = all(e.var or not e.terms for e in block.at)
        if plain and (found := slabs(sch.func, last, cpu)):
            (axis, lead, size), _ = found.table.draw(sch, label, ("slab_axis", "slab_lead", "slab"))
            members = found.members[axis, lead, size]
        if not members:
            return self.unit(sch, last, top=True)
        threads = _threads(
            self.context,
            sch,
            label,
            sum(stages.work(sch.func.blocks[n].definition) for n in (last, *members)),
        )
        old = sch.get_loops(sch.get_block(last))
        *loops, cut = (old[depths[e.var]] for e in (*block.at[:lead], block.at[axis]) if e.var)
        across, within = sch.split(cut, [None, size])
        sch.reorder(*loops, across, *(within if loop is cut else loop for loop in old if loop not in loops))
        loops.append(across)
        for name in members:
            sch.compute_at(sch.get_block(name), across, preserve_unit_loops=True)
        _prefetch(sch, label, [last, *members], loops)
        for name in (last, *members):
            if name not in self.done:
                self.unit(sch, name, top=False)
        if threads > 1:
            share(sch, cpu, loops, whole=True)

    def nest(self, sch: Schedule, block: BlockRV, label: str | None) -> Nest:
        """A block's loops, and the CPU to tile them for. With a `label`, a subclass may take decisions."""
        return Nest(sch, self.context.target.cpu, block)

    def unit(self, sch: Schedule, name: str, top: bool) -> None:
        """Schedule a block, or the reduction whose epilogue it is. At the `top`, threads share it."""
        func, cpu = sch.func, self.context.target.cpu
        block = func.blocks[name]
        for producer in (writer for buffer in block.reads for writer in func.writers(buffer)):
            beside = stages.untouched(func, producer.name) == top and producer.name not in self.done
            if beside and stages.epilogue(func, producer) is block:
                block = producer
                break
        label = stages.label(self.context, sch, block.name)
        threads = _threads(self.context, sch, label, stages.work(block.definition)) if top else 1
        nest = self.nest(sch, sch.get_block(block.name), label)
        self.done.add(block.name)
        if not block.definition.reducer:
            loops = schedule_map(nest, sch, label)
            return share(sch, cpu, loops) if threads > 1 else None
        tiling = Tiling(nest, label, threads)
        for helper in tiling.helpers:
            self.done.add(helper.name)
            inner = self.nest(sch, helper, None)
            loops = schedule_map(inner, None, "")
            if (
                not inner.hosts
                and stages.work(inner.block.definition) * 4 > PARALLEL_WORK / 4
                and cpu.threads > 1
            ):
                share(sch, cpu, loops)
        if threads > 1:
            share(sch, cpu, tiling.tasks, whole=True)
        if name not in self.done:
            self.unit(sch, name, top)


def _prefetch(sch: Schedule, label: str, chain: list[str], loops: list[LoopRV]) -> None:
    """Have the busiest block of a chain fetch the next slab, since the others would only wait for memory."""
    func, steps = sch.func, [var_of(loop) for loop in loops if extent_of(loop) > 1]
    blocks = [func.blocks[name] for name in chain]
    if not steps or any(stages.is_contraction(block.definition) for block in blocks):
        return
    hints: dict[str, list[tuple[int, int]]] = {}
    for n, param in enumerate(func.params):
        users = [m for m, block in enumerate(blocks) if param in (*block.reads, block.buffer)]
        # An output is best fetched while an earlier block runs, for this same slab.
        hosts = [b for b in blocks[param is blocks[0].buffer :] if place_in(b, param)]
        if users and hosts and param.nbytes >= MIN_PREFETCHED:
            host = max(hosts, key=lambda block: stages.work(block.definition))
            ahead = flatten(place_in(host, param) or (), param.shape).coefficient(steps[-1])
            if ahead:
                hints.setdefault(host.name, []).append((n, 0 if param is blocks[0].buffer else ahead))
    far = any(ahead > MAX_AHEAD for found in hints.values() for _, ahead in found)
    wanted = (
        sch.choose(f"{label}.prefetch", ("none", "inputs", "all"), (1 + far, 1, 1.5)) if hints else "none"
    )
    for name, found in hints.items() if wanted != "none" else ():
        if found := [hint for hint in found if hint[1] or wanted == "all"]:
            sch.annotate(sch.get_block(name), "prefetch", found)


def _attempt(step: Callable[[LoopRV], None], loop: LoopRV) -> None:
    with suppress(ScheduleError):
        step(loop)


def parallelize_and_vectorize(sch: Schedule, context: Context) -> None:
    """Give threads and vectors, where that is legal, to each nest that has no loop of either kind."""
    for name, path in sch.func.paths.items():
        block = sch.func.blocks[name]
        spatial = [n for n, loop in enumerate(path) if loop.var in block.spatial_loops - block.reduce_loops]
        if not spatial or any(loop.kind != "serial" for loop in sch.func.paths[name]):
            continue
        loops = sch.get_loops(sch.get_block(name))
        if (
            spatial[0] < len(path) - 1
            and stages.work(block.definition) * 4 > PARALLEL_WORK
            and context.target.cpu.threads > 1
        ):
            _attempt(sch.parallel, loops[spatial[0]])
        if len(path[-1].body) == 1 and path[-1].extent > 1:
            _attempt(sch.vectorize, loops[-1])


class ParallelizeVectorize(Postproc):
    """Finishes what the rules left serial, so that a user's rule need only reshape loops."""

    def apply(self, sch: Schedule) -> bool:
        parallelize_and_vectorize(sch, self.context)
        return True


class LimitUnrolling(Postproc):
    """Discards a candidate that would take long to compile."""

    def apply(self, sch: Schedule) -> bool:
        return all(
            math.prod(l.extent for l in path if l.kind == "unroll") <= MAX_COPIES
            for path in sch.func.paths.values()
        )
