"""The conditions that a step can break, checked on the program that it would give.

Schedules keep one invariant by construction: in each iteration of a loop that a writer and a reader share,
the writer has finished every element that the reader truly needs in that iteration. What construction
cannot give is checked here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from tilewright.errors import ScheduleError
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Index
from tilewright.ir.program import Block, Call, Loop, PrimFunc
from tilewright.schedule import regions
from tilewright.schedule.edit import common, inner_vars
from tilewright.schedule.state import State

MAX_UNROLLED = 4096
MAX_DEPTH = 128
MAX_BLOCKS = 4096
MAX_NODES = 20_000
MAX_VALUE_DEPTH = 200
MAX_ATOMS = 512


def commit(sch: State, func: PrimFunc) -> None:
    """Make `func` the schedule's function, unless its loops would change the result."""
    if len(func.leaves) > MAX_BLOCKS and len(func.leaves) > len(sch.func.leaves):
        raise ScheduleError(f"a function may hold at most {MAX_BLOCKS} blocks")
    for block, path in func.leaves:
        if isinstance(block, Call):
            continue
        if len(path) > MAX_DEPTH:
            raise ScheduleError(f"loops may nest at most {MAX_DEPTH} deep")
        reducing, copies = None, 1
        for loop in path:
            if loop.var in block.reduce_loops:
                reducing = reducing or loop
            if reducing and loop.var in block.repeats:
                raise sch.refusal(
                    f"{block.name} is recomputed in each step of {loop.var}, so inside its reduce loop "
                    f"{reducing.var} it would count terms twice; keep {loop.var} outside",
                    loop,
                    block,
                )
            if loop.kind == "unroll" and (copies := copies * loop.extent) > MAX_UNROLLED:
                raise sch.refusal(
                    f"that makes {math.prod(l.extent for l in path if l.kind == 'unroll')} copies of "
                    f"{block.name}, and the limit is {MAX_UNROLLED}; split the loop and unroll one part",
                    loop,
                )
            if loop.kind in ("parallel", "thread"):
                _check_concurrent(sch, func, block, loop)
        if reducing:
            _check_reduction(sch, func, block, reducing)
    sch.func = func


def _check_reduction(sch: State, func: PrimFunc, block: Block, outermost: Loop) -> None:
    """Elements are started ahead of the `outermost` reduce loop, and get all their terms inside it."""
    init, path = block.definition.init, func.paths[block.name]
    for load in init.loads if init and block.initialises else ():
        for writer in func.writers(load.buffer):
            if outermost in func.paths[writer.name]:
                raise sch.refusal(
                    f"{block.name} takes its start value from {writer.name} before its reduce loop "
                    f"{outermost.var} begins; keep {writer.name} outside that loop",
                    outermost,
                    writer,
                )
    if mixed := block.reduce_loops & block.spatial_loops:
        shared = [e for e in block.at if e.vars & mixed]
        apart = regions.apart(regions.span(e, mixed) for e in shared)
        for depth, loop in enumerate(path):
            exposed = depth < path.index(outermost) or loop.kind in ("parallel", "thread")
            if exposed and loop.var not in apart | mixed and any(loop.var in e.vars for e in shared):
                raise sch.refusal(
                    f"{loop.var} comes from a fusion of spatial and reduce loops, and its steps may share an "
                    f"element of {block.buffer.name}; keep it serial and inside {outermost.var}",
                    loop,
                    block,
                )


def _check_concurrent(sch: State, func: PrimFunc, block: Block, loop: Loop) -> None:
    if loop.var in block.reduce_loops:
        all_reduce = (loop.thread or "").startswith("threadIdx") and loop.var not in block.spatial_loops
        if not all_reduce:
            raise sch.refusal(
                f"{loop.var} is a reduce loop of {block.name}, so its steps would race; rfactor it first",
                loop,
                block,
            )
    if loop.var in block.repeats:
        users = [path for leaf, path in func.leaves if block.buffer in (*leaf.reads, *leaf.writes)]
        if block.buffer in func.params or all(l.var is not loop.var for l in common(*users)):
            raise sch.refusal(
                f"different steps of {loop.var} may write the same element of {block.buffer.name}, which is "
                f"used outside that loop too; keep the loop serial, or all users of the buffer under it",
                loop,
                block,
            )


def check_indices(indices: Iterable[Index]) -> None:
    """Each fuse, and each inlined reshape, can double an index."""
    if any(next(itertools.islice(e.atoms(), MAX_ATOMS, None), None) for e in indices):
        raise ScheduleError(f"an index would have over {MAX_ATOMS} terms; fuse and inline less")


def check_value(block: Block) -> None:
    definition = block.definition
    level, nodes = {id(e): e for e in (definition.value, definition.init) if e}, set[int]()
    for _ in range(MAX_VALUE_DEPTH):
        check_indices(index for key, e in level.items() if key not in nodes for index in e.indices)
        nodes.update(level)
        level = {id(operand): operand for e in level.values() for operand in e.operands}
        if not level and len(nodes) <= MAX_NODES:
            return
    raise ScheduleError(
        f"{block.name} would have over {MAX_NODES} operations, or nest them over {MAX_VALUE_DEPTH} deep; "
        f"use compute_at"
    )


def check_order(sch: State, func: PrimFunc, name: str) -> None:
    """Block `name` must follow what it reads and precede its readers, outside their reduce loops."""
    block, path = func.blocks[name], func.paths[name]
    passed = False
    for other, other_path in func.leaves:
        passed = passed or other is block
        for writer, reader, in_order in ((other, block, not passed), (block, other, passed)):
            if other is block or set(writer.writes).isdisjoint(reader.reads):
                continue
            names = [leaf.name if isinstance(leaf, Block) else leaf.function for leaf in (writer, reader)]
            if not in_order:
                raise sch.refusal(
                    f"{names[1]} would read what {names[0]} has not yet written; choose a loop further out, "
                    f"or move the other block first",
                    writer,
                    reader,
                )
            for loop in common(path, other_path):
                if isinstance(writer, Block) and loop.var in writer.reduce_loops:
                    raise sch.refusal(
                        f"under its reduce loop {loop.var}, {names[0]} is unfinished when {names[1]} reads "
                        f"it; choose a loop outside {loop.var}",
                        loop,
                        reader,
                    )


def check_supplied(sch: State, func: PrimFunc, name: str, besides: Buffer | None = None) -> None:
    """All that block `name` reads from writers that share its loops must be written in the same iteration."""
    block, path = func.blocks[name], func.paths[name]
    for load in block.loads:
        for writer in func.writers(load.buffer) if load.buffer is not besides else ():
            if not (shared := common(path, func.paths[writer.name])):
                continue
            check_trusted(sch, func, writer)
            written = regions.tile(writer, inner_vars(func.paths[writer.name], len(shared)))
            alone = len(func.writers(load.buffer)) == 1 or not writer.initialises
            if not (alone and written and written.contains(load.at, block.guards, load.buffer.shape)):
                raise sch.refusal(
                    f"{name} would read parts of {load.buffer.name} that one step of {shared[-1].var} does "
                    f"not write; choose a loop further out",
                    shared[-1],
                    writer,
                )


def check_lookups(sch: State, func: PrimFunc, name: str) -> None:
    """The margin of a tile may be made from unwritten values, which must not serve as indices."""
    definition, path = func.blocks[name].definition, func.paths[name]
    values = [value for load in definition.loads for value in load.operands]
    sources = [writer for value in values for load in value.loads for writer in func.writers(load.buffer)]
    if sources:
        check_supplied(sch, func, name)
    for writer in sources:
        sources += [w for buffer in writer.reads for w in func.writers(buffer) if w not in sources]
        if not common(path, func.paths[writer.name]):
            tile = regions.tile(writer, inner_vars(func.paths[writer.name], 0))
            if not (tile and all(tile.is_whole(d, size) for d, size in enumerate(writer.buffer.shape))):
                raise sch.refusal(
                    f"{name} takes indices from {writer.buffer.name}, of which {writer.name} writes only a "
                    f"part; place {name} first, and {writer.name} after it",
                    writer,
                )


def check_trusted(sch: State, func: PrimFunc, block: Block) -> None:
    """A recomputed tile may have a margin that nobody needs, made from values that nobody wrote."""
    if block.repeats and any(func.writers(buffer) for buffer in block.reads):
        for writer in (w for buffer in block.reads for w in func.writers(buffer)):
            if writer.repeats or common(func.paths[block.name], func.paths[writer.name]):
                raise sch.refusal(
                    f"{block.name} is computed only for the readers it had when it was attached; "
                    f"attach it with compute_at after placing them",
                    block,
                )


def sole_writer(sch: State, block: Block) -> None:
    if len(writers := sch.func.writers(block.buffer)) > 1:
        raise sch.refusal(
            f"{block.buffer.name} is written by {len(writers)} blocks; take this step before decomposing "
            f"or partitioning",
            *writers,
        )


def is_private(func: PrimFunc, buffer: Buffer) -> bool:
    """Whether the buffer is seen by this function's blocks alone."""
    return buffer not in func.params and not any(isinstance(n, Call) and buffer in n.args for n in func.body)


def private(sch: State, buffer: Buffer, *at: Block) -> None:
    if not is_private(sch.func, buffer):
        raise sch.refusal(
            f"{buffer.name} is a parameter or an argument of a call, and must stay whole and as it is; "
            f"stage it with cache_read or cache_write, and take this step on the staged buffer",
            *at,
        )
