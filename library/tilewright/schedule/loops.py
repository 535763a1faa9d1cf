"""Primitives that reshape loops, or say how they run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.index import Index, Var, flatten, unflatten
from tilewright.ir.program import THREAD_AXES, Block, Loop, LoopKind, blocks_under
from tilewright.schedule.edit import fresh_name, map_blocks, rebound, swap, swap_block
from tilewright.schedule.instruction import BlockRV, LoopRV
from tilewright.schedule.legality import MAX_BLOCKS, MAX_DEPTH, check_indices, commit
from tilewright.schedule.state import State, integer, primitive

MAX_OVERSHOOT = 1 << 16


def _reshapable(sch: State, *loops: Loop) -> None:
    for loop in loops:
        if loop.kind == "thread" or "tensorize" in loop.annotations:
            raise sch.refusal(f"{loop.var} is bound or tensorized; reshape it before that step", loop)


def _sizes(sch: State, given: Sequence[int | None], most: int) -> tuple[list[int | None], list[int]]:
    """The sizes with their one gap, and without it."""
    if not 0 < len(given) <= most or sum(f is None for f in given) > 1:
        raise ScheduleError(f"it takes a list of 1 to {most} factors, at most one of them None")
    sizes = [f if f is None else integer(f, "a factor", 1) for f in given]
    sch.record(factors=tuple(given))
    return sizes, [size for size in sizes if size is not None]


def _note_units(sch: State, old: Sequence[Loop], new: Sequence[Var]) -> None:
    if units := [var for var in new if var.extent == 1]:
        reducing = sch.unit_reduce_loops.union(*(block.reduce_loops for block in blocks_under(old[0])))
        if any(loop.var in reducing for loop in old):
            sch.unit_reduce_loops.update(units)


@primitive("Split", "loop *factors", "preserve_unit_iters disable_predication")
def split(
    sch: State,
    loop: LoopRV,
    factors: Sequence[int | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> list[LoopRV]:
    """Nested loops of these extents, outermost first. Steps past the old extent are guarded."""
    path = sch.loop(loop)
    old = path[-1]
    _reshapable(sch, old)
    sizes, known = _sizes(sch, factors, MAX_DEPTH)
    extents = [size or -(-old.extent // math.prod(known)) for size in sizes]
    total = math.prod(extents)
    if not old.extent <= total <= old.extent * MAX_OVERSHOOT or total >= 1 << 62:
        raise sch.refusal(
            f"the factors {extents} make {total} steps and {old.var} has {old.extent}; they must cover it, "
            f"and at most {MAX_OVERSHOOT} times over. Leave one as None to have it worked out",
            old,
        )
    if disable_predication and total != old.extent:
        raise sch.refusal(f"{total} steps overshoot {old.extent}, so they need their guard", old)
    new = [Var(f"{old.var.name[-40:]}_{n}", extent) for n, extent in enumerate(extents)]
    value = flatten([var.index for var in new], extents)
    values, guard = {old.var: value}, old.extent - 1 - value
    body = tuple(map_blocks(node, lambda block: rebound(block, values, new, guard)) for node in old.body)
    keeps_kind = {"parallel": new[:1], "vectorized": new[-1:], "unroll": new}.get(old.kind, [])
    for var in reversed(new):
        notes = old.annotations if var is new[0] else {}
        body = (Loop(var, body, old.kind if var in keeps_kind else "serial", None, notes),)
    _note_units(sch, [old], new)
    commit(sch, swap(sch.func, path[:-1], old, *body))
    return [sch.loop_rv(var) for var in new]


@primitive("Fuse", "*loops", "preserve_unit_iters")
def fuse(sch: State, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
    """One loop for several that are directly nested, outermost first."""
    if not loops:
        raise ScheduleError("it needs at least one loop")
    path = sch.loop(loops[-1])
    if len(loops) == 1:
        return sch.loop_rv(path[-1].var)
    old = path[-len(loops) :]
    if [l.var for l in old] != [getattr(rv, "var", None) for rv in loops] or any(
        len(l.body) > 1 for l in old[:-1]
    ):
        raise sch.refusal(
            "each loop must be the only thing inside the one before it; reorder them first",
            *(sch.loop(rv)[-1] for rv in loops),
        )
    _reshapable(sch, *old)
    extents = [loop.extent for loop in old]
    if math.prod(extents) >= 1 << 62:
        raise sch.refusal("the fused loop would have more steps than an index can count", *old)
    var = Var("_".join(loop.var.name for loop in old)[-40:] + "_fused", math.prod(extents))
    values = dict(zip((loop.var for loop in old), unflatten(var.index, extents)))
    body = tuple(map_blocks(node, lambda block: rebound(block, values, [var])) for node in old[-1].body)
    check_indices(e for node in body for block in blocks_under(node) for e in block.bindings + block.guards)
    kind = old[0].kind if all(loop.kind == old[0].kind for loop in old) else "serial"
    notes = {key: value for loop in old for key, value in loop.annotations.items()}
    _note_units(sch, old, [var])
    commit(sch, swap(sch.func, path[: -len(old)], old[0], Loop(var, body, kind, None, notes)))
    return sch.loop_rv(var)


@primitive("Reorder", "*ordered_loops")
def reorder(sch: State, *ordered_loops: LoopRV) -> None:
    """Put these loops in this order. Loops between them stay where they are."""
    paths = [sch.loop(rv) for rv in ordered_loops]
    wanted = [path[-1] for path in paths]
    if len(set(wanted)) != len(wanted):
        raise sch.refusal("a loop is named twice", *wanted)
    if not paths:
        return
    top, deepest = min(map(len, paths)) - 1, max(paths, key=len)
    chain = deepest[top:]
    if not set(wanted) <= set(chain) or any(len(loop.body) > 1 for loop in chain[:-1]):
        raise sch.refusal(
            "the loops must lie in one nest with no block between them; reorder before attaching blocks",
            *wanted,
        )
    queue = iter(wanted)
    body = chain[-1].body
    for loop in reversed([next(queue) if loop in wanted else loop for loop in chain]):
        body = (Loop(loop.var, body, loop.kind, loop.thread, loop.annotations),)
    commit(sch, swap(sch.func, deepest[:top], chain[0], *body))


@primitive("AddUnitLoop", "block_or_loop")
def add_unit_loop(sch: State, block_or_loop: BlockRV | LoopRV | str) -> LoopRV:
    var = Var("u", 1)
    if isinstance(block_or_loop, LoopRV):
        path = sch.loop(block_or_loop)
        commit(sch, swap(sch.func, path[:-1], path[-1], Loop(var, (path[-1],))))
    else:
        block = sch.block(block_or_loop)
        commit(sch, swap_block(sch.func, block.name, Loop(var, (block,))))
    return sch.loop_rv(var)


@primitive("LoopPartition", "loop *factors", "preserve_unit_iters")
def loop_partition(
    sch: State, loop: LoopRV, factors: Sequence[int | None], preserve_unit_iters: bool = True
) -> list[LoopRV]:
    """Consecutive loops of these extents. None, or else a further loop, takes what is left."""
    path = sch.loop(loop)
    old = path[-1]
    _reshapable(sch, old)
    sizes, known = _sizes(sch, factors, max(1, MAX_BLOCKS // len(blocks_under(old))))
    rest = old.extent - sum(known)
    if rest < (None in sizes):
        raise sch.refusal(f"the sizes {sizes} leave nothing of {old.var}'s {old.extent} steps", old)
    extents = [size or rest for size in sizes] + [rest] * (None not in sizes and rest > 0)
    for block in blocks_under(old):
        if block.reduce_loops & block.spatial_loops:
            raise sch.refusal(f"{block.name} has a loop fused from spatial and reduce loops", old, block)
    names: list[str] = []

    def copied(
        node: Loop | Block, values: dict[Var, Index], loops: dict[Var, Var], part: int
    ) -> Loop | Block:
        if isinstance(node, Loop):
            var = loops.get(node.var) or Var(node.var.name, node.extent)
            values, loops = {node.var: var.index, **values}, {**loops, node.var: var}
            return replace(node, var=var, body=tuple(copied(n, values, loops, part) for n in node.body))
        names.append(fresh_name(sch.func, f"{node.name}_part{part}", names) if part else node.name)
        return replace(
            rebound(node, values, ()),
            name=names[-1],
            repeats=frozenset(loops.get(var, var) for var in node.repeats),
            initialises=node.initialises and not (part and old.var in node.reduce_loops),
        )

    new = [Var(f"{old.var.name[-40:]}{n}", extent) for n, extent in enumerate(extents)]
    starts = itertools.accumulate(extents, initial=0)
    parts = [
        copied(old, {old.var: var.index + start}, {old.var: var}, n)
        for n, (var, start) in enumerate(zip(new, starts))
    ]
    commit(sch, swap(sch.func, path[:-1], old, *parts))
    return [sch.loop_rv(var) for var in new]


def _set_kind(sch: State, rv: LoopRV, kind: LoopKind, thread: str | None = None) -> None:
    path = sch.loop(rv)
    old = path[-1]
    commit(sch, swap(sch.func, path[:-1], old, Loop(old.var, old.body, kind, thread, old.annotations)))


@primitive("Parallel", "loop")
def parallel(sch: State, loop: LoopRV) -> None:
    """Share a spatial loop among the CPU's threads."""
    _set_kind(sch, loop, "parallel")


@primitive("Vectorize", "loop")
def vectorize(sch: State, loop: LoopRV) -> None:
    """Run a loop in vector lanes. A reduce loop gets vector accumulators and one horizontal step."""
    _set_kind(sch, loop, "vectorized")


@primitive("Unroll", "loop")
def unroll(sch: State, loop: LoopRV) -> None:
    _set_kind(sch, loop, "unroll")


@primitive("Bind", "loop", "thread_axis")
def bind(sch: State, loop: LoopRV, thread_axis: str) -> None:
    """Give a loop to a GPU's blocks or threads. A reduce loop on `threadIdx` is an all-reduce."""
    thread_axis = "vthread.x" if thread_axis == "vthread" else thread_axis
    if thread_axis not in THREAD_AXES:
        raise ScheduleError(unknown("thread axis", thread_axis, THREAD_AXES))
    _set_kind(sch, loop, "thread", thread_axis)
