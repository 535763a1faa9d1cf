"""Where each buffer lives, how much of it exists at a time, and the address of an element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.expr import Buffer
from tilewright.ir.index import ZERO, Index, Var, linear
from tilewright.ir.program import Block, Call, Path, PrimFunc, Storage
from tilewright.schedule.edit import common
from tilewright.schedule.regions import Span, box


@dataclass(frozen=True)
class Place:
    """A buffer's storage: `flat`, made anew in each step of the last loop of `path`."""

    flat: Buffer
    path: Path
    storage: Storage
    starts: tuple[Index, ...]
    strides: tuple[int, ...]

    def address(self, at: tuple[Index, ...]) -> Index:
        physical = self.storage.layout(at) if self.storage.layout else at
        return linear([*zip(physical, self.strides), *((e, -s) for e, s in zip(self.starts, self.strides))])


def places(func: PrimFunc) -> dict[Buffer, Place]:
    """Parameters are whole. An intermediate lives under the innermost loop that holds all its users."""
    users: dict[Buffer, list[tuple[Block | Call, Path]]] = {}
    for leaf, path in func.leaves:
        for buffer in dict.fromkeys((*leaf.writes, *leaf.reads)):
            users.setdefault(buffer, []).append((leaf, path))
    found = {p: _place(p, (), Storage(), [(ZERO, size) for size in p.shape]) for p in func.params}
    return found | {b: _tile(b, func.storage_of(b), users[b]) for b in users if b not in found}


def _tile(buffer: Buffer, storage: Storage, users: list[tuple[Block | Call, Path]]) -> Place:
    shape = [e.hi + 1 for e in storage.layout.indices] if storage.layout else buffer.shape
    blocks = [leaf for leaf, _ in users if isinstance(leaf, Block)]
    writers = [block for block in blocks if block.buffer is buffer]
    path = common(*(loops for _, loops in users))
    for depth, loop in enumerate(path):  # partial results and lanes outlive one step
        if loop.kind == "vectorized" or any(loop.var in block.reduce_loops for block in writers):
            path = path[:depth]
            break
    if not path:
        return _place(buffer, (), storage, [(ZERO, size) for size in shape])
    inner: set[Var] = {loop.var for _, loops in users for loop in loops[len(path) :]}
    if storage.scope.startswith("shared"):  # one tile serves all of a block's threads
        inner.update(loop.var for loop in path if loop.thread and not loop.thread.startswith("blockIdx"))
    accesses = [block.at for block in writers]
    accesses += [load.at for block in blocks for load in block.loads if load.buffer is buffer]
    physical = [storage.layout(at) for at in accesses] if storage.layout else accesses
    return _place(buffer, path, storage, box(physical, frozenset(inner), shape))


def _place(buffer: Buffer, path: Path, storage: Storage, spans: Sequence[Span]) -> Place:
    align = {d: (factor, offset) for d, factor, offset in storage.align}
    strides, size = [], 1
    for d in reversed(range(len(spans))):
        factor, offset = align.get(d, (1, 0))
        size += (offset - size) % factor
        strides.append(size)
        size *= spans[d][1]
    flat = Buffer(buffer.name, (size,), buffer.dtype, buffer.constant)
    return Place(flat, path, storage, tuple(start for start, _ in spans), tuple(strides[::-1]))
