"""Primitives that take a reduction, or a padded block, apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.ir.expr import (
    Buffer,
    Cast,
    Const,
    Expr,
    Holds,
    Load,
    Op,
    Select,
    all_of,
    const,
    holds,
    identity,
    select,
)
from tilewright.ir.index import ZERO, Var
from tilewright.ir.program import Block, Definition, Loop, Path, blocks_under, nest, wrap
from tilewright.schedule.edit import common, fresh_name, live, swap, swap_block
from tilewright.schedule.instruction import BlockRV, LoopRV
from tilewright.schedule.legality import check_order, commit, sole_writer
from tilewright.schedule.staging import add_after
from tilewright.schedule.state import State, integer, primitive


def fill(name: str, block: Block, loops: Path, value: Expr) -> Loop | Block:
    """A nest that sets to `value` each element that `block` writes while `loops` run."""
    needed = block.spatial_loops.union(*(guard.vars & block.repeats for guard in block.guards))
    kept = {l.var: Var(f"{l.var.name}_init", l.extent) for l in loops if l.var in needed}
    values = {l.var: kept[l.var].index if l.var in kept else ZERO for l in loops}
    spatial = block.definition.spatial
    guards = block.element_guards
    node: Loop | Block = Block(
        name,
        Definition(block.buffer, spatial, spatial, value),
        tuple(e.substitute(values) for e in block.at),
        live(guard.substitute(values) for guard in guards),
        frozenset(
            kept.get(v, v)
            for v in block.repeats | (block.reduce_loops & set(kept))
            if v in kept or v not in values
        ),
    )
    for loop in reversed(loops):
        if loop.var in kept:
            node = Loop(kept[loop.var], (node,), loop.kind, loop.thread)
    return node


def _prefilled(sch: State, block: Block, loop: LoopRV, suffix: str, value: Expr, rest: Block) -> BlockRV:
    """Fill the block's elements ahead of `loop`, and have `rest` carry on in the block's place."""
    depth, target = len(sch.loop(loop)) - 1, sch.loop(loop)[-1]
    path = sch.func.paths[block.name]
    if target not in path:
        raise sch.refusal(f"{target.var} is not a loop around {block.name}", target, block)
    for outer in path[:depth]:
        if outer.var in block.reduce_loops:
            raise sch.refusal(
                f"under the reduce loop {outer.var} the start value would wipe out partial results; choose "
                f"{outer.var} or a loop outside it",
                outer,
                target,
            )
    name = fresh_name(sch.func, block.name + suffix)
    func = swap_block(sch.func, block.name, replace(rest, initialises=False))
    new = func.paths[block.name]
    func = swap(func, new[:depth], new[depth], fill(name, block, path[depth:], value), new[depth])
    check_order(sch, func, name)
    commit(sch, func)
    return sch.block_rv(name)


@primitive("DecomposeReduction", "block loop")
def decompose_reduction(sch: State, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Set the start value in a block of its own, ahead of `loop`. Returns that block."""
    found = sch.block(block)
    if found.definition.init is None or not found.initialises:
        raise sch.refusal(f"{found.name} is no reduction, or has no start value of its own any more", found)
    sole_writer(sch, found)
    for inner in sch.func.paths[found.name][len(sch.loop(loop)) - 1 :]:
        if inner.var in found.repeats:
            raise sch.refusal(
                f"{found.name} starts afresh in each step of {inner.var}; choose a loop inside that one",
                inner,
            )
    rest = found
    if not found.definition.reduce:  # after rfactor; a script needs one to show a reduction
        axes = (*found.definition.axes, Var("v_once", 1))
        rest = replace(
            found, definition=replace(found.definition, axes=axes), bindings=(*found.bindings, ZERO)
        )
    return _prefilled(sch, found, loop, "_init", found.definition.init, rest)


def conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Op) and condition.name == "and":
        for part in condition.args:
            yield from conjuncts(part)
    else:
        yield condition


@primitive("DecomposePadding", "block loop")
def decompose_padding(sch: State, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Fill with the padding value ahead of `loop`, then write only the interior. Returns the fill."""
    found = sch.block(block)
    sole_writer(sch, found)
    match found.definition.value:
        case Select(condition, _, Const() as padding) if not found.definition.reducer:
            tests = [part.test for part in conjuncts(condition) if isinstance(part, Holds) and not part.loads]
            if len(tests) == len(list(conjuncts(condition))):
                guards = live([*found.guards, *(test.substitute(found.bound) for test in tests)])
                return _prefilled(sch, found, loop, "_pad_const", padding, replace(found, guards=guards))
    raise sch.refusal(f"{found.name} is not `if_then_else(bounds on its axes, value, constant)`", found)


@primitive("RFactor", "loop", "factor_axis")
def rfactor(sch: State, loop: LoopRV, factor_axis: int) -> BlockRV:
    """Keep a partial result for each step of a reduce loop, as dimension `factor_axis`; combine them after.

    Returns the block of partial results, for which `loop` is spatial. The old name passes to the other.
    """
    chosen = sch.loop(loop)[-1]
    candidates = [
        block
        for block in blocks_under(chosen)
        if block.definition.reducer and chosen.var not in block.spatial_loops | block.repeats
    ]
    if not candidates:
        raise sch.refusal(
            f"{chosen.var} is not a reduce loop; choose one that only a reduction runs over", chosen
        )
    block = candidates[-1]
    sole_writer(sch, block)
    old, path = block.definition, sch.func.paths[block.name]
    assert old.reducer is not None
    factor_axis = integer(factor_axis, "factor_axis", -len(old.spatial) - 1, len(old.spatial))
    factor_axis %= len(old.spatial) + 1
    terms = block.reduce_loops | {chosen.var}
    for guard in block.guards * len(block.guards):
        terms |= guard.vars if guard.vars & terms else set()
    for reader in sch.func.readers(old.buffer):
        for shared in common(path, sch.func.paths[reader.name]):
            if shared.var in terms and shared.extent > 1:
                raise sch.refusal(
                    f"{reader.name} reads {old.buffer.name} under {shared.var}, before all its partial "
                    f"results would exist; choose a reduce loop inside that one",
                    shared,
                    reader,
                )
    if terms & (block.spatial_loops | block.repeats):
        raise sch.refusal(f"{block.name} has a loop fused from spatial and reduce loops", block)
    axes = {l.var: Var(f"v_{l.var.name}", l.extent) for l in path if l.var in terms | sch.unit_reduce_loops}
    renamed = {var: axis.index for var, axis in axes.items()}
    value = old.value.substitute({axis: block.bound[axis].substitute(renamed) for axis in old.reduce})
    counted = all_of(holds(guard.substitute(renamed)) for guard in block.guards if guard.vars & terms)
    nothing, kept = identity(old.reducer, old.buffer.dtype), axes.pop(chosen.var)

    def with_factor(axis: Var) -> tuple[Var, ...]:
        return (*old.spatial[:factor_axis], axis, *old.spatial[factor_axis:])

    name = fresh_name(sch.func, f"{block.name}_rf")
    buffer = Buffer(name, tuple(axis.extent for axis in with_factor(kept)), old.buffer.dtype)
    value = select(counted, value, nothing)
    partial = replace(
        block,
        name=name,
        definition=Definition(
            buffer, (kept, *old.spatial, *axes.values()), with_factor(kept), value, old.reducer, nothing
        ),
        bindings=(chosen.var.index, *block.at, *(var.index for var in axes)),
        guards=tuple(guard for guard in block.guards if not guard.vars & terms),
    )
    across = Var(kept.name, kept.extent)
    parts = Load(buffer, tuple(axis.index for axis in with_factor(across)))
    total = Block(block.name, replace(old, axes=(across, *old.spatial), value=parts), ())
    func = swap_block(sch.func, block.name, partial)
    if any(common(path, func.paths[reader.name]) for reader in func.readers(old.buffer)):
        func = add_after(sch, func, total, name)
    else:  # at the root the reduce loop goes innermost, as it was
        top = func.paths[name][0]
        loops = [Var(f"ax{n}", axis.extent) for n, axis in enumerate(total.definition.axes)]
        total = replace(total, bindings=tuple(var.index for var in loops))
        func = swap(func, (), top, top, wrap([*loops[1:], loops[0]], total))
    check_order(sch, func, name)
    check_order(sch, func, block.name)
    commit(sch, func)
    return sch.block_rv(name)


def factors(value: Expr) -> list[Load] | None:
    """The loads that `value` is the product of, casts aside; None if it is anything else."""
    match value:
        case Load():
            return [value]
        case Cast(inner):
            return factors(inner)
        case Op("mul", (a, b)):
            left, right = factors(a), factors(b)
            return left + right if left and right else None
    return None


@primitive("PadEinsum", "block", "padding")
def pad_einsum(sch: State, block: BlockRV | str, padding: Sequence[int]) -> None:
    """Round each axis of a sum of products up to a multiple, with zero-padded inputs and a crop after."""
    found, func = sch.block(block), sch.func
    sole_writer(sch, found)
    old, path = found.definition, func.paths[found.name]
    loads = factors(old.value)
    plain = loads and all(e.var or not e.terms for load in loads for e in load.at)
    if not loads or not plain or old.reducer != "add" or not isinstance(old.init, Const):
        raise sch.refusal(f"{found.name} must be a sum of products of elements indexed by its axes", found)
    if not path or len(blocks_under(path[0])) > 1:
        raise sch.refusal(f"{found.name} shares its loops; pad it before attaching blocks", found)
    if len(padding) != len(old.axes):
        raise ScheduleError(f"padding needs a multiple for each of {len(old.axes)} axes, not {len(padding)}")
    steps = [integer(step, "a multiple", 1, 1 << 12) for step in padding]
    sch.record(padding=tuple(steps))
    axes = {a: Var(a.name, -(-a.extent // step) * step) for a, step in zip(old.axes, steps)}
    grown = [axis for axis in old.axes if axes[axis].extent > axis.extent]
    # An axis of extent 1 has vanished from the loads, and one that no factor mentions would add terms.
    real = all_of(
        holds(a.extent - 1 - axes[a].index) for a in grown if a in old.reduce and a not in old.value.vars
    )
    names: list[str] = []
    nests: list[Loop | Block] = []
    wider = {axis: new.index for axis, new in axes.items()}

    def padded(load: Expr) -> Expr:
        if not isinstance(load, Load) or not load.vars.intersection(grown):
            return load.substitute(wider) if isinstance(load, Load) else load
        dims = [e.var for e in load.at]
        own = tuple(Var(f"v{d}", axes[a].extent if a else load.buffer.shape[d]) for d, a in enumerate(dims))
        names.append(fresh_name(func, f"{load.buffer.name}_pad", names))
        buffer = Buffer(names[-1], tuple(axis.extent for axis in own), load.dtype)
        inside = all_of(holds(a.extent - 1 - v.index) for a, v in zip(dims, own) if a)
        value = select(inside, Load(load.buffer, tuple(v.index for v in own)), const(0, load.dtype))
        nests.append(nest(buffer.name, Definition(buffer, own, own, value)))
        return Load(buffer, tuple(e.substitute(wider) for e in load.at))

    value = select(real, old.value.rewrite(padded), const(0, old.value.dtype))
    spatial, result = tuple(axes[axis] for axis in old.spatial), old.buffer
    if set(grown) & set(old.spatial):
        result = Buffer(
            fresh_name(func, f"{result.name}_pad", names), tuple(a.extent for a in spatial), result.dtype
        )
    nests.append(nest(found.name, Definition(result, tuple(axes.values()), spatial, value, "add", old.init)))
    if result is not old.buffer:
        crop = Load(result, tuple(axis.index for axis in old.spatial))
        nests.append(nest(result.name, Definition(old.buffer, old.spatial, old.spatial, crop)))
    commit(sch, swap(func, (), path[0], *nests))
