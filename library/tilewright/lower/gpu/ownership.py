"""Which memory holds each buffer, and the proof that no two threads write one element of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from tilewright.errors import BuildError
from tilewright.ir.expr import Buffer
from tilewright.ir.program import Block, Loop, Path, PrimFunc
from tilewright.lower.allocation import Place
from tilewright.schedule.edit import swap_block

# "copies" is shared memory with a copy for each step of the thread loops around the buffer.
Memory = Literal["global", "shared", "copies", "private"]


def bound(path: Iterable[Loop], level: str = "") -> list[Loop]:
    """The loops on a thread axis whose name starts with `level`."""
    return [loop for loop in path if loop.thread and loop.thread.startswith(level)]


def users(func: PrimFunc, buffer: Buffer) -> list[Block]:
    return func.writers(buffer) + func.readers(buffer)


def memories(
    func: PrimFunc,
    places: Mapping[Buffer, Place],
    partials: Collection[Buffer],
    fragments: Collection[Buffer],
) -> dict[Buffer, Memory]:
    """A tile that several threads work on is in shared memory, whatever its scope."""
    found: dict[Buffer, Memory] = {}
    for buffer, place in places.items():
        inner = (loop for user in users(func, buffer) for loop in func.paths[user.name][len(place.path) :])
        if not place.path:
            found[buffer] = "global"
        elif buffer in partials or buffer in fragments:
            found[buffer] = "private"
        elif place.storage.scope.startswith("shared"):
            found[buffer] = "shared"
        else:
            combined = any(read in partials for writer in func.writers(buffer) for read in writer.reads)
            found[buffer] = "copies" if combined or bound(inner, "threadIdx") else "private"
    return found


def check_grid(paths: Iterable[Path]) -> None:
    """Blocks of threads cannot wait for each other, so all of a kernel's work must be under its grid."""
    first, *others = (bound(path, "blockIdx") for path in paths)
    for loops in others:
        for loop in set(first) ^ set(loops):
            raise BuildError(
                f"{loop.var} is bound to {loop.thread}, but part of its nest is outside it; bind a loop that "
                f"holds the whole nest"
            )
    if len({loop.thread for loop in first}) < len(first):
        raise BuildError("two nested loops are bound to one blockIdx axis; fuse them, or use another axis")


def check_writes(block: Block, path: Path, place: Place, memory: Memory) -> None:
    spanned = bound(place.path, "threadIdx") + bound(place.path, "vthread") if memory == "shared" else []
    one_copy = [*spanned, *path[len(place.path) :]]
    threads = bound(one_copy, "vthread" if memory == "private" else "")
    apart = any(loop.var in block.spatial_loops for loop in threads)
    for loop in one_copy:
        moves = loop.var in block.spatial_loops
        overlaps = apart and moves and loop.var in block.repeats
        races = loop in threads and loop.var in block.reduce_loops
        if overlaps or races or (not moves and bound([loop], "blockIdx")):
            raise BuildError(
                f"threads would race on {block.buffer.name}: different steps of {loop.var} may write one "
                f"element. Bind loops before compute_at, or keep that buffer in local scope"
            )


def one_thread_each(func: PrimFunc, buffer: Buffer) -> bool:
    """Whether each element that a kernel writes in this global buffer is used there by one thread alone."""
    tops = {func.paths[writer.name][:1] for writer in func.writers(buffer)}
    everyone = [path for path in func.paths.values() if path[:1] in tops]
    for user in (user for user in users(func, buffer) if func.paths[user.name][:1] in tops):
        loops = bound(func.paths[user.name], "threadIdx")
        for path in (path for path in everyone if path[:1] == func.paths[user.name][:1]):
            theirs = bound(path, "threadIdx")
            if theirs[: len(loops)] != loops or {l.thread for l in theirs} != {l.thread for l in loops}:
                return False
        if len({l.thread for l in loops}) < len(loops) or any(l.var not in user.spatial_loops for l in loops):
            return False
    return True


def without_idle_guards(
    func: PrimFunc, places: Mapping[Buffer, Place], memory: Mapping[Buffer, Memory]
) -> PrimFunc:
    """A reduction into registers runs past the edge of its tensor, where all it touches is within tiles."""
    for block in func.blocks.values():
        if not (block.guards and block.definition.reducer and memory[block.buffer] == "private"):
            continue
        place = places[block.buffer]
        physical = place.storage.layout(block.at) if place.storage.layout else block.at
        offsets = [(e - start) * stride for e, start, stride in zip(physical, place.starts, place.strides)]
        ranges = list(zip(offsets, (place.flat.size, *place.strides)))
        ranges += [(places[l.buffer].address(l.at), places[l.buffer].flat.size) for l in block.loads]
        gathers = any(load.operands for load in block.loads)
        if not gathers and all(e.lo >= 0 and e.hi < size for e, size in ranges):
            edges = {size - 1 - e for size, e in zip(block.buffer.shape, block.at)}
            guards = tuple(guard for guard in block.guards if guard not in edges)
            func = swap_block(func, block.name, replace(block, guards=guards))
    return func
