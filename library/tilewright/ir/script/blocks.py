"""From a store as it is written to a block: find the reduction, and give each dimension its own axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import ProgramError
from tilewright.ir import bounds, expr, points
from tilewright.ir import index as ix
from tilewright.ir.expr import Const, Expr, Holds, Load, Op, Select
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Block, Definition
from tilewright.ir.script.limits import limit


@dataclass
class Store:
    """`target = value`. `names` are the subscripts that are bare names, which tell axes of extent 1 apart."""

    target: Load
    value: Expr
    names: tuple[str | None, ...]
    line: int


@dataclass
class Header:
    """What a block declares. Its stores may also use the `loops` around it directly."""

    loops: list[Var]
    guards: list[Index]
    bindings: dict[Var, Index] = field(default_factory=dict)
    reduce: set[Var] = field(default_factory=set)
    annotations: dict[str, Any] = field(default_factory=dict)


def conjuncts(condition: Expr) -> list[Index] | None:
    """Indices that are all `>= 0` just where `condition` holds, if it is that simple."""
    tests = []
    for e in condition.walk():
        match e:
            case Holds(test) if not e.operands:
                tests.append(test)
            case Const(truth):
                tests += [] if truth else [ix.const(-1)]
            case Op("and"):
                pass
            case _:
                return None
    return tests


def make_block(
    name: str, header: Header, store: Store, init: Store | None, earlier: Sequence[Block]
) -> Block:
    """`earlier` are the blocks that write the same buffer, one of which may hold the start value.

    Until the verifier has narrowed them, the block's `repeats` are all the loops around it.
    """
    buffer, at = store.target.buffer, store.target.at
    if any(isinstance(atom, ix.Lookup) for index in at for atom in index.atoms()):
        raise ProgramError(f"{buffer.name} is written at a computed index; scatters are not supported")
    for axis, binding in header.bindings.items():
        if not points.within(binding, axis.extent, header.guards):
            raise ProgramError(f"{axis.name} = {binding} is not shown to stay in range({axis.extent})")
    reducer, value = _reduction(store)
    if init and (reducer is None or init.target != store.target):
        raise ProgramError(
            f"T.init must set the element of {buffer.name} that the block then accumulates into"
        )
    start = init.value if init else None

    written = store.target.vars
    used = written | value.vars | (start.vars if start else frozenset())
    if reducer and not header.bindings:  # a plain store also adds up over loops that it does not mention
        outside = {var for block in earlier for var in block.repeats}
        used |= {var for var in header.loops if var not in outside and var.extent > 1}
    implied = {var: var.index for var in header.loops if var in used}
    bindings = header.bindings | implied
    reduce = [v for v in bindings if v in header.reduce or (v in implied and v not in written)]
    if clash := [v for v in reduce if v in written or (start and v in start.vars)]:
        raise ProgramError(
            f"the element written and its start value cannot depend on the reduce axis {clash[0]}"
        )
    if stray := [
        v for v in bindings if v.extent > 1 and v not in written and (v not in reduce or not reducer)
    ]:
        raise ProgramError(
            f"each value of {stray[0]} overwrites the same element of {buffer.name}; "
            "a reduction needs a reduce axis, and the form X[...] = X[...] + value"
        )
    if reducer and not reduce and not init:
        raise ProgramError(f"{buffer.name} is updated in place; write the result to another buffer")

    guards, known = [], []
    plain = {b.var: axis.index for axis, b in bindings.items() if b.var and b.var.extent == axis.extent}
    for guard in header.guards:
        test = guard.substitute(plain) if guard.vars <= plain.keys() else None
        if reducer and test and not test.vars.isdisjoint(reduce) and (implied or test.vars - set(reduce)):
            value = expr.select(expr.holds(test), value, expr.identity(reducer, buffer.dtype))
        else:
            guards.append(guard)
            known += [test] if test else []
    for axis, binding in header.bindings.items():
        known += [axis.index - binding.lo, binding.hi - axis.index]
    if any(bounds.unproved(value).values()) and not bounds.unproved(_only_where(known, value)):
        value = _only_where(known, value)  # loads that only the loops keep in range

    spatial = _own_axes(store, [v for v in header.bindings if v not in reduce])
    inverse, region = _invert(store.target, spatial, [v for v in bindings if v not in reduce])
    fresh = {axis: Var(f"v_{axis.name}", axis.extent) for axis in reduce if axis in implied}
    renamed = inverse | {old: new.index for old, new in fresh.items()}
    bound = {fresh.get(v, v): b for v, b in bindings.items() if v in spatial or (reducer and v in reduce)}
    if any(axis not in bound for axis in spatial):
        bound = {a: index.substitute(bindings) for a, index in zip(spatial, at)} | bound
    limit("axes in a block", len(bound))
    value = _only_where(region, value.substitute(renamed))
    start = start and _only_where(region, start.substitute(renamed))
    if reducer and start is None:
        start = _start(spatial, earlier, buffer.name)
    definition = bounds.checked(Definition(buffer, tuple(bound), spatial, value, reducer, start))
    definition = next((b.definition for b in earlier if _same(b.definition, definition)), definition)
    places = tuple(bound.values())
    return Block(
        name,
        definition,
        places,
        tuple(guards),
        frozenset(header.loops),
        bool(init or not reducer),
        header.annotations,
    )


def _only_where(tests: list[Index], value: Expr) -> Expr:
    inside = expr.all_of(map(expr.holds, tests))
    return expr.select(inside, value, expr.const(0, value.dtype)) if value.loads else value


def _reduction(store: Store) -> tuple[str | None, Expr]:
    """The reducer and what it adds to the target, if the value reads the target."""
    target, buffer = store.target, store.target.buffer

    def reads(e: Expr) -> bool:
        return any(load.buffer is buffer for load in e.loads)

    def added(e: Expr) -> tuple[str | None, Expr | None]:
        match e:
            case Load() if e == target:
                return None, None
            case Op(name, (a, b)) if name in (*expr.REDUCERS, "sub") and reads(a) != reads(b):
                mine, other = (a, b) if reads(a) else (b, a)
                reducer, (inner, rest) = "add" if name == "sub" else name, added(mine)
                if inner in (None, reducer) and (name != "sub" or mine is a):
                    alone = expr.op("neg", other) if name == "sub" else other
                    return reducer, expr.op(name, rest, other) if rest else alone
            case Select(test, a, b) if not reads(test) and target in (a, b):
                found, rest = added(b if a == target else a)
                if found and rest:
                    sides = rest, expr.identity(found, buffer.dtype)
                    return found, expr.select(test, *(sides[::-1] if a == target else sides))
        raise ProgramError(
            f"{buffer.name} is read where it is written, and not as a reduction in {buffer.dtype} "
            f"by one of {', '.join(expr.REDUCERS)}; in-place updates and scans are not supported"
        )

    if not reads(store.value):
        return None, store.value
    reducer, rest = added(store.value)
    if rest is None:
        raise ProgramError(f"{buffer.name} is copied onto itself")
    return reducer, rest


def _own_axes(store: Store, declared: list[Var]) -> tuple[Var, ...]:
    """An axis for each dimension written: a declared one if the subscript is just that, else a new one."""
    axes: list[Var] = []
    for d, (index, n, name) in enumerate(zip(store.target.at, store.target.buffer.shape, store.names)):
        fitting = [axis for axis in declared if axis.extent == n and axis.index == index and axis not in axes]
        fitting.sort(key=lambda axis: (axis.name != name, axis.name in store.names))
        axes.append(fitting[0] if fitting else Var(f"v_{(name or str(d)).removeprefix('v_')}", n))
    return tuple(axes)


def _invert(target: Load, spatial: tuple[Var, ...], old: list[Var]) -> tuple[dict[Var, Index], list[Index]]:
    """The `old` axes in terms of the `spatial` ones, and what is `>= 0` just at the elements written."""
    at, new, shape = target.at, [axis.index for axis in spatial], target.buffer.shape
    if list(at) == new:
        return {}, []
    forward = dict(zip(spatial, at))
    inside = all(points.within(index, n) for index, n in zip(at, shape))
    attempts = [(at, new), *([([ix.flatten(at, shape)], [ix.flatten(new, shape)])] if inside else [])]
    for indices, results in attempts:
        inverse = points.invert(indices, results) or {}
        errors = (inverse.get(var, ix.ZERO).substitute(forward) - var.index for var in old)
        # Where a subscript overshoots, the inverse was simplified for the elements that exist.
        if all(points.within(error, 1, points.edges(at, shape)) for error in errors):
            if inside and points.size(old) == target.buffer.size:
                return inverse, []
            gaps = [index.substitute(inverse) - axis for index, axis in zip(at, new)]
            edges = points.edges(list(inverse.values()), [var.extent for var in inverse])
            return inverse, edges + gaps + [-gap for gap in gaps]
    raise ProgramError(f"cannot show that each element of {target.buffer.name} is written once only")


def _start(spatial: tuple[Var, ...], earlier: Sequence[Block], name: str) -> Expr:
    """The start value that earlier blocks give a reduction."""
    starts = set()
    for of in (block.definition for block in earlier if block.initialises):
        starts.add((of.init or of.value).substitute({a: b.index for a, b in zip(of.spatial, spatial)}))
    if len(starts) != 1:
        how_many = "more than one" if starts else "no"
        raise ProgramError(f"the reduction into {name} has {how_many} start value; give it one with T.init")
    return starts.pop()


def _same(a: Definition, b: Definition) -> bool:
    def outline(of: Definition) -> object:
        return of.reducer, [axis.extent for axis in of.axes], [of.axes.index(axis) for axis in of.spatial]

    renamed = {old: new.index for old, new in zip(b.axes, a.axes)}
    nodes: dict[Expr, Expr] = {}

    def shared(e: Expr | None) -> Expr | None:
        return e and e.substitute(renamed).rewrite(lambda node: nodes.setdefault(node, node))

    return (
        outline(a) == outline(b) and shared(a.value) is shared(b.value) and shared(a.init) is shared(b.init)
    )
