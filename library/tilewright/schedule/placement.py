"""Primitives that move a block under another's loop, or fold it into another block."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.ir import dtypes
from tilewright.ir.expr import Cast, Const, Expr, Load, cast
from tilewright.ir.index import ZERO, Index, Var
from tilewright.ir.program import Block, Path, PrimFunc, wrap
from tilewright.schedule import regions
from tilewright.schedule.edit import (
    child_index,
    inner_vars,
    live,
    rebound,
    redirect,
    splice,
    swap_block,
    with_loads,
)
from tilewright.schedule.instruction import BlockRV, LoopRV
from tilewright.schedule.legality import (
    check_indices,
    check_lookups,
    check_order,
    check_supplied,
    check_trusted,
    check_value,
    commit,
    private,
    sole_writer,
)
from tilewright.schedule.state import State, integer, primitive


def _path_to(func: PrimFunc, var: Var) -> Path:
    paths = (path[: d + 1] for path in func.paths.values() for d, loop in enumerate(path) if loop.var is var)
    return next(paths, ())


def _insert(func: PrimFunc, path: Path, block: Block, loops: list[Var], index: int) -> PrimFunc:
    """Put `block` under `path`: -1 as late as its readers allow, -2 as early as its producers do."""
    first, last = 0, len(path[-1].body if path else func.body)
    for leaf, leaf_path in func.leaves:
        feeds, reads = not set(leaf.writes).isdisjoint(block.reads), block.buffer in leaf.reads
        if (feeds or reads) and (at := child_index(func, path, leaf, leaf_path)) is not None:
            first, last = max(first, at + 1) if feeds else first, min(last, at) if reads else last
    at = {-1: last, -2: min(first, last)}.get(index, index)
    if index >= 0:
        integer(index, "index", first, last)
    return splice(func, path, at, at, [wrap(loops, block)])


def _bound(
    block: Block, spans: dict[Var, regions.Span], unit_loops: bool, positions: dict[Var, Var] | None = None
) -> tuple[Block, list[Var]]:
    """`block` over these ranges of its axes and the whole of the others, with the new loops."""
    loops, bindings, guards = [], [], []
    for n, axis in enumerate(block.definition.axes):
        start, extent = spans.get(axis, (ZERO, axis.extent))
        loops.append((positions or {}).get(axis) or Var(f"ax{n}", extent))
        bindings.append(start + loops[-1].index)
        guards += [bindings[-1], axis.extent - 1 - bindings[-1]]
    check_indices(bindings)
    kept = [var for var in loops if unit_loops or var.extent > 1]
    return replace(block, bindings=tuple(bindings), guards=live(guards), repeats=frozenset()), kept


def attach(
    sch: State, func: PrimFunc, block: Block, path: Path, unit_loops: bool = False, index: int = -1
) -> PrimFunc:
    """Add `block` under `path`, computing there what its readers need in one iteration."""
    spans: list[regions.Span] = []
    idle: list[Index] = []  # the guards that switch off all readers for a whole iteration
    if path:
        readers = func.readers(block.buffer)
        inner = frozenset[Var]().union(*(inner_vars(func.paths[r.name], len(path)) for r in readers))
        if func.storage_of(block.buffer).scope.startswith("shared"):  # one tile for all of a block's threads
            inner |= {l.var for l in path if l.thread and not l.thread.startswith("blockIdx")}
        reads = [load.at for reader in readers for load in reader.loads if load.buffer is block.buffer]
        spans = regions.box(reads, inner, block.buffer.shape)
        idle = [g for g in readers[0].guards if not g.vars & inner and all(g in r.guards for r in readers)]
    new, loops = _bound(block, dict(zip(block.definition.spatial, spans)), unit_loops)
    repeats = frozenset(loop.var for loop in path if loop.extent > 1) - regions.apart(spans)
    func = _insert(func, path, replace(new, guards=live([*new.guards, *idle]), repeats=repeats), loops, index)
    check_order(sch, func, block.name)
    check_lookups(sch, func, block.name)
    return func


def follow(
    sch: State, func: PrimFunc, block: Block, path: Path, unit_loops: bool = False, index: int = -1
) -> PrimFunc:
    """Add `block` under `path`, consuming exactly the tile that a producer finishes in one iteration."""
    if not path:
        return attach(sch, func, block, path, unit_loops, -2)
    error = sch.refusal(f"nothing that {block.name} reads is written under {path[-1].var}", path[-1], block)
    for producer in reversed(func.blocks.values()):
        under = child_index(func, path, producer, func.paths[producer.name]) is not None
        if under and producer.buffer in block.reads:
            try:
                new, loops = _on_tile(sch, func, block, producer, path, unit_loops)
                moved = _insert(func, path, new, loops, index)
                check_order(sch, moved, block.name)
                check_supplied(sch, moved, block.name, besides=producer.buffer)
                return moved
            except ScheduleError as refused:
                error = refused
    raise error


def _on_tile(
    sch: State, func: PrimFunc, block: Block, producer: Block, path: Path, unit_loops: bool
) -> tuple[Block, list[Var]]:
    def refusal(why: str) -> ScheduleError:
        return sch.refusal(f"{why}; choose a loop further out, or use compute_at", path[-1], producer, block)

    check_trusted(sch, func, producer)
    writers = func.writers(producer.buffer)
    tile = regions.tile(producer, inner_vars(func.paths[producer.name], len(path)))
    if tile is None and len(writers) == 1 and (mirrored := _mirrored(func, block, producer, len(path))):
        return mirrored
    decomposed = len(writers) == 2 and not writers[0].definition.reducer and producer.definition.reducer
    if tile is None or not (len(writers) == 1 or decomposed):
        raise refusal(f"one step of {path[-1].var} does not write an exact box of {producer.buffer.name}")
    loads = [load.at for load in block.definition.loads if load.buffer is producer.buffer]
    spans: dict[Var, regions.Span] = {}
    positions: dict[Var, Var] = {}
    for d, (size, reads) in enumerate(zip(producer.buffer.shape, zip(*loads))):
        if tile.is_whole(d, size):
            continue
        read = reads[0]
        axis = (read - read.const).var
        if axis is None or axis in spans or len(set(reads)) > 1 or read.lo < 0 or read.hi >= size:
            if len(writers) == 1 and (mirrored := _mirrored(func, block, producer, len(path))):
                return mirrored
            raise refusal(f"{block.name} reads {producer.buffer.name} across the edges of its tiles")
        spans[axis], positions[axis] = (
            (tile.starts[d] - read.const, tile.positions[d].extent),
            tile.positions[d],
        )
    outer = frozenset(loop.var for loop in path)
    if producer.repeats and not set(spans).isdisjoint(block.definition.reduce):
        raise refusal(f"tiles of {producer.buffer.name} overlap, so {block.name} would count terms twice")
    if any(spans[axis][0].lo < 0 for axis in block.definition.reduce if axis in spans):
        raise refusal(f"the first tile of {producer.buffer.name} may hold no term of {block.name}")
    new, loops = _bound(block, spans, unit_loops, positions)
    return replace(new, guards=live(new.guards + tile.guards), repeats=producer.repeats & outer), loops


def _in_step(block: Block, producer: Block) -> Block | None:
    """`block` at the producer's element, if it maps elements one to one by its own axes."""
    loads = [load for load in block.definition.loads if load.buffer is producer.buffer]
    axes, bound = block.definition.axes, dict[Var, Index]()
    for e, at, size in zip(loads[0].at, producer.at, producer.buffer.shape):
        if e.const or e.hi >= size or (size > 1 and not e.terms):
            return None
        stride = 1
        for axis, c in sorted(e.terms, key=lambda term: term[1]):  # the digits of `at`
            if not isinstance(axis, Var) or axis in bound or c != stride:
                return None
            stride *= axis.extent
            bound[axis] = at // c if stride > e.hi else at // c % axis.extent
    if block.definition.reducer or len(loads) > 1 or len(bound) < sum(axis.extent > 1 for axis in axes):
        return None
    bindings = tuple(bound.get(axis, ZERO) for axis in axes)
    guards = live([*producer.guards, *(axis.extent - 1 - e for axis, e in zip(axes, bindings))])
    return replace(block, bindings=bindings, guards=guards, repeats=producer.repeats)


def _mirrored(func: PrimFunc, block: Block, producer: Block, depth: int) -> tuple[Block, list[Var]] | None:
    """Where a tile is no box, an elementwise block can still follow it, in copies of the producer's loops."""
    inner = [loop.var for loop in func.paths[producer.name][depth:]]
    new = _in_step(block, producer)
    if new is None or producer.reduce_loops & producer.spatial_loops or producer.repeats.intersection(inner):
        return None
    loops = {var: Var(f"ax{n}", var.extent) for n, var in enumerate(inner) if var in producer.spatial_loops}
    values = {var: loops[var].index if var in loops else ZERO for var in inner}
    terms = set(producer.guards).difference(producer.element_guards)
    new = replace(new, guards=tuple(guard for guard in new.guards if guard not in terms))
    return rebound(new, values, ()), list(loops.values())


def _lifted(sch: State, block: Block, loop: LoopRV) -> tuple[PrimFunc, Path]:
    """The function without `block`, and the path to `loop` in it."""
    target = sch.loop(loop)[-1]
    sole_writer(sch, block)
    func = swap_block(sch.func, block.name)
    if not (path := _path_to(func, target.var)):
        raise sch.refusal(
            f"{target.var} is a loop of {block.name} itself; choose another block's loop", target
        )
    return func, path


@primitive("ComputeAt", "block loop", "preserve_unit_loops index")
def compute_at(
    sch: State, block: BlockRV | str, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
) -> None:
    """Compute, in each step of `loop`, the part of a producer that its readers need there."""
    found = sch.block(block)
    if isinstance(loop, LoopRV) and loop.var is None:
        return compute_inline(sch, block) if loop.inline else None
    private(sch, found.buffer, found)
    func, path = _lifted(sch, found, loop)
    readers = func.readers(found.buffer)
    outside = [r for r in readers if child_index(func, path, r, func.paths[r.name]) is None]
    if outside or not readers:
        raise sch.refusal(
            f"every reader of {found.buffer.name} must be under {path[-1].var}, and "
            f"{outside[0].name + ' is not; move it there first' if outside else 'there is none'}",
            path[-1],
            *outside,
        )
    commit(sch, attach(sch, func, found, path, preserve_unit_loops, integer(index, "index", -2)))


@primitive("ReverseComputeAt", "block loop", "preserve_unit_loops index")
def reverse_compute_at(
    sch: State, block: BlockRV | str, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
) -> None:
    """Compute, in each step of `loop`, the part of a consumer whose input has just been finished."""
    found = sch.block(block)
    if isinstance(loop, LoopRV) and loop.var is None:
        return reverse_compute_inline(sch, block) if loop.inline else None
    func, path = _lifted(sch, found, loop)
    commit(sch, follow(sch, func, found, path, preserve_unit_loops, integer(index, "index", -2)))


def _value_at(block: Block, load: Load) -> Expr:
    """What `load` would have read."""
    value = block.definition.value.substitute(dict(zip(block.definition.spatial, load.at)))
    wide = dtypes.arithmetic(value.dtype)
    if wide != value.dtype and not isinstance(value, Load | Cast | Const):
        return cast(cast(value, wide), value.dtype)  # the store would have rounded it
    return value


def _inlinable(sch: State, block: Block) -> None:
    private(sch, block.buffer, block)
    sole_writer(sch, block)
    if block.definition.reducer:
        raise sch.refusal(
            f"{block.name} is a reduction, and must finish before it is read; attach it with compute_at, or "
            f"its reader with reverse_compute_at",
            block,
        )


@primitive("ComputeInline", "block")
def compute_inline(sch: State, block: BlockRV | str) -> None:
    """Put a block's value in place of each load of it."""
    found = sch.block(block)
    _inlinable(sch, found)
    readers = sch.func.readers(found.buffer)
    func = redirect(swap_block(sch.func, found.name), readers, found.buffer, lambda l: _value_at(found, l))
    for reader in readers:
        check_value(func.blocks[reader.name])
        check_lookups(sch, func, reader.name)
    commit(sch, func)


@primitive("ReverseComputeInline", "block")
def reverse_compute_inline(sch: State, block: BlockRV | str) -> None:
    """Fold an elementwise block into the last of its producers, which keeps its name and its loops."""
    found, func = sch.block(block), sch.func
    sole_writer(sch, found)
    producers = [other for other in func.blocks.values() if other.buffer in found.reads]
    if not producers or found.definition.reducer:
        raise sch.refusal(f"{found.name} must be elementwise and have a producer", found)
    producer = producers[-1]
    _inlinable(sch, producer)
    check_trusted(sch, func, producer)
    moved = _in_step(found, producer)
    if moved is None or len(func.readers(producer.buffer)) > 1:
        raise sch.refusal(
            f"{found.name} must be the only reader of {producer.buffer.name}, and read each element at most "
            f"once, by its own axes; use compute_inline on {producer.name} instead",
            producer,
            found,
        )
    fused = replace(
        producer,
        definition=with_loads(found.definition, producer.buffer, lambda load: _value_at(producer, load)),
        bindings=moved.bindings,
        guards=moved.guards,
    )
    check_value(fused)
    probe = swap_block(
        swap_block(func, found.name), producer.name, replace(fused, definition=found.definition)
    )
    check_supplied(sch, probe, producer.name, besides=producer.buffer)
    func = swap_block(swap_block(func, found.name), producer.name, fused)
    check_order(sch, func, producer.name)
    commit(sch, func)
