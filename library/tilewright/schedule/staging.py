"""Primitives that stage a buffer through a copy, or say how a buffer is kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.expr import Buffer, Load, Select
from tilewright.ir.index import Var
from tilewright.ir.program import Block, Definition, PrimFunc
from tilewright.schedule.edit import common, fresh_name, redirect, swap_block
from tilewright.schedule.index_map import IndexMap, injective
from tilewright.schedule.instruction import BlockRV
from tilewright.schedule.legality import commit, is_private, private, sole_writer
from tilewright.schedule.placement import attach, follow
from tilewright.schedule.state import State, integer, primitive

SCOPES = (
    *("global", "local", "shared", "shared.dyn", "global.vtcm"),
    *("global.texture", "global.texture-weight", "global.texture-nhwc"),
    *("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"),
)
MapLike = IndexMap | str | Callable[..., Any]


def _stored(func: PrimFunc, buffer: Buffer, **changes: Any) -> PrimFunc:
    if "scope" in changes and changes["scope"] not in SCOPES:
        raise ScheduleError(unknown("scope", changes["scope"], SCOPES))
    return replace(func, storage={**func.storage, buffer: replace(func.storage_of(buffer), **changes)})


def _buffer(block: Block, which: object, buffers: Sequence[Buffer]) -> Buffer:
    """One of the buffers that a block reads, or the one it writes, by position or by name."""
    for buffer in buffers:
        if which is buffer or which == buffer.name:
            return buffer
    if isinstance(which, int) and 0 <= which < len(buffers):
        return buffers[which]
    known = ", ".join(f"{n} ({buffer.name})" for n, buffer in enumerate(buffers)) or "none"
    raise ScheduleError(f"{block.name} has no buffer {which!r:.40} here; it has {known}")


def _reads(block: Block) -> tuple[Buffer, ...]:
    """As in TVM, a reduction without a start value of its own counts its result as the first."""
    return (block.buffer, *block.reads) if block.definition.reducer and not block.initialises else block.reads


def _source(sch: State, block: Block, which: object) -> Buffer:
    if (source := _buffer(block, which, _reads(block))) is block.buffer:
        raise sch.refusal(f"buffer 0 is the running result of {block.name}; stage it with cache_write", block)
    sch.record(read_buffer_index=_reads(block).index(source))
    return source


def _staged(
    sch: State, of: Buffer, scope: str, shape: tuple[int, ...] | None = None
) -> tuple[PrimFunc, Buffer]:
    name = fresh_name(sch.func, f"{of.name}_{scope}")
    staged = Buffer(name, of.shape if shape is None else shape, of.dtype)
    return _stored(sch.func, staged, scope=scope), staged


def _copy(name: str, source: Buffer, target: Buffer) -> Block:
    axes = tuple(Var(f"v{d}", extent) for d, extent in enumerate(target.shape))
    return Block(name, Definition(target, axes, axes, Load(source, tuple(a.index for a in axes))), ())


def add_before(sch: State, func: PrimFunc, new: Block) -> PrimFunc:
    """Add a block ahead of its readers, as far out as what it reads allows."""
    readers = common(*(func.paths[reader.name] for reader in func.readers(new.buffer)))
    shared = [common(readers, func.paths[w.name]) for buffer in new.reads for w in func.writers(buffer)]
    return attach(sch, func, new, max(shared, key=len, default=()), unit_loops=True)


def add_after(sch: State, func: PrimFunc, new: Block, writer: str) -> PrimFunc:
    """Add a block behind `writer`, which it reads, as far out as its own readers allow."""
    shared = [common(func.paths[writer], func.paths[reader.name]) for reader in func.readers(new.buffer)]
    path = max(shared, key=len, default=())
    if path and is_private(func, new.buffer) and all(len(loops) == len(path) for loops in shared):
        return attach(sch, func, new, path, unit_loops=True)
    return follow(sch, func, new, path, unit_loops=True, index=-2)


def _chosen_readers(sch: State, buffer: Buffer, chosen: Sequence[BlockRV | str] | None) -> list[Block]:
    sch.record(consumer_blocks=chosen or ())
    readers = [sch.block(rv) for rv in chosen or ()]
    for reader in readers:
        if buffer not in reader.reads:
            raise sch.refusal(f"{reader.name} does not read {buffer.name}", reader)
    return readers


@primitive("CacheRead", "block consumer_blocks", "read_buffer_index storage_scope")
def cache_read(
    sch: State,
    block: BlockRV | str,
    read_buffer_index: int | str,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Copy one of a block's inputs, for `consumer_blocks` or else for all its readers. Returns the copy."""
    found = sch.block(block)
    source = _source(sch, found, read_buffer_index)
    readers = _chosen_readers(sch, source, consumer_blocks) or sch.func.readers(source)
    func, staged = _staged(sch, source, storage_scope)
    func = redirect(func, readers, source, lambda load: Load(staged, load.at))
    commit(sch, add_before(sch, func, _copy(staged.name, source, staged)))
    return sch.block_rv(staged.name)


@primitive("CacheWrite", "block consumer_blocks", "write_buffer_index storage_scope")
def cache_write(
    sch: State,
    block: BlockRV | str,
    write_buffer_index: int | str,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Have a block write a new buffer, which `consumer_blocks` read directly. Returns the copy back."""
    found = sch.block(block)
    target = _buffer(found, write_buffer_index, found.writes)
    sch.record(write_buffer_index=0)
    readers = _chosen_readers(sch, target, consumer_blocks)
    func, staged = _staged(sch, target, storage_scope)
    writers = func.writers(target)
    for writer in writers:
        func = swap_block(
            func, writer.name, replace(writer, definition=replace(writer.definition, buffer=staged))
        )
    func = redirect(func, readers, target, lambda load: Load(staged, load.at))
    commit(sch, add_after(sch, func, _copy(staged.name, staged, target), writers[-1].name))
    return sch.block_rv(staged.name)


@primitive("ReindexCacheRead", "block index_map", "read_buffer_index storage_scope")
def reindex_cache_read(
    sch: State, block: BlockRV | str, read_buffer_index: int | str, storage_scope: str, index_map: MapLike
) -> BlockRV:
    """Copy an input into a buffer that is laid out by `index_map`, a function of the block's axes.

    Of several loads of that input, this stages the one whose axes the map uses.
    """
    found = sch.block(block)
    source, axes = _source(sch, found, read_buffer_index), found.definition.axes
    sch.record(index_map=(index_map := IndexMap.of(index_map, len(axes))))
    places, loads = index_map(axes), [load for load in found.definition.loads if load.buffer is source]
    load, *others = [load for load in loads if load.vars == {v for e in places for v in e.vars}] or loads
    choices = (e for e in found.definition.value.walk() if isinstance(e, Select))
    lazy = load.operands and any(load in e.then.loads + e.otherwise.loads for e in choices)
    if others or lazy or any(e.lo < 0 or e.hi >= size for e, size in zip(load.at, source.shape)):
        raise sch.refusal(
            f"{found.name} must read {source.name} at one place, unconditionally; use cache_read, then "
            "transform_layout",
            found,
        )
    used = tuple(axis for axis in axes if axis in load.vars or any(axis in e.vars for e in places))
    func, staged = _staged(sch, source, storage_scope, tuple(axis.extent for axis in used))
    func = _stored(func, staged, layout=injective(used, places))
    copied = Load(staged, tuple(axis.index for axis in used))
    func = redirect(func, [found], source, lambda other: copied if other == load else other)
    init = found.definition.init
    if init and load in init.loads and not set(used) <= set(found.definition.spatial):
        raise sch.refusal("a start value cannot be laid out by reduce axes", found)
    commit(sch, add_before(sch, func, Block(staged.name, Definition(staged, used, used, load), ())))
    return sch.block_rv(staged.name)


@primitive("ReindexCacheWrite", "block index_map", "write_buffer_index storage_scope")
def reindex_cache_write(
    sch: State, block: BlockRV | str, write_buffer_index: int | str, storage_scope: str, index_map: MapLike
) -> BlockRV:
    """`cache_write` into a buffer that is laid out by `index_map`, a function of the block's axes."""
    found = sch.block(block)
    sole_writer(sch, found)
    definition = found.definition
    index_map = IndexMap.of(index_map, len(definition.axes))
    places = index_map(definition.axes)
    if any(axis in e.vars for axis in definition.reduce for e in places):
        raise sch.refusal("the place of a result cannot depend on a reduce axis", found)
    copy = cache_write(sch, block, write_buffer_index, storage_scope)
    sch.record(index_map=index_map, write_buffer_index=0)
    sch.func = _stored(sch.func, sch.block(block).buffer, layout=injective(definition.spatial, places))
    return copy


@primitive("SetScope", "block", "buffer_index storage_scope")
def set_scope(sch: State, block: BlockRV | str, buffer_index: int | str, storage_scope: str) -> None:
    """Choose the memory of the intermediate that a block writes. On a CPU all scopes are alike."""
    found = sch.block(block)
    private(sch, _buffer(found, buffer_index, found.writes), found)
    sch.record(buffer_index=0)
    sch.func = _stored(sch.func, found.buffer, scope=storage_scope)


@primitive("StorageAlign", "block", "buffer_index axis factor offset")
def storage_align(
    sch: State, block: BlockRV | str, buffer_index: int, axis: int, factor: int, offset: int
) -> None:
    """Pad the stride of one dimension until it is `offset` modulo `factor`."""
    found = sch.block(block)
    private(sch, _buffer(found, buffer_index, found.writes), found)
    sch.record(buffer_index=0)
    storage = sch.func.storage_of(found.buffer)
    rank = len(storage.layout.indices if storage.layout else found.buffer.shape)
    axis, factor = integer(axis, "axis", -rank, rank - 1) % rank, integer(factor, "factor", 1, 1 << 16)
    others = [entry for entry in storage.align if entry[0] != axis]
    align = tuple(sorted([*others, (axis, factor, integer(offset, "offset", 0) % factor)]))
    sch.func = _stored(sch.func, found.buffer, align=align)


@primitive("TransformLayout", "block index_map", "buffer pad_value assume_injective_transform")
def transform_layout(
    sch: State,
    block: BlockRV | str,
    buffer: Any,
    index_map: MapLike,
    pad_value: float | None = None,
    assume_injective_transform: bool = False,
) -> None:
    """Keep an intermediate, given as ("read", n), ("write", 0) or by name, in another layout.

    Blocks go on indexing it as before. Padding that the map leaves is never read, so `pad_value` is unused.
    """
    found = sch.block(block)
    match buffer:
        case ("read" | "write" as side, which):
            chosen = _buffer(found, which, _reads(found) if side == "read" else found.writes)
        case _:
            chosen = _buffer(found, buffer, (*found.reads, *found.writes))
    private(sch, chosen, found)
    old = sch.func.storage_of(chosen).layout
    shape = tuple(e.hi + 1 for e in old.indices) if old else chosen.shape
    index_map = IndexMap.of(index_map, len(shape))
    side = ("write", 0) if chosen is found.buffer else ("read", _reads(found).index(chosen))
    sch.record(index_map=index_map, buffer=side, pad_value=None)
    layout = index_map.layout(shape)
    layout = replace(old, indices=layout(old.indices)) if old else layout
    sch.func = _stored(sch.func, chosen, layout=layout, align=())
