"""Lowering: one walk from a scheduled program to a flat kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tilewright.ir.expr import Buffer, Cast, Const, Expr, Load, Op, Select, op
from tilewright.ir.index import Index, Var
from tilewright.ir.program import Block, Call, Loop, Node, Path, PrimFunc, leaves
from tilewright.lower.accumulators import Accumulator, accumulator
from tilewright.lower.allocation import places
from tilewright.lower.flat import Allocate, FlatFunc, For, Invoke, Statement, Store
from tilewright.schedule.reductions import fill


def lower(func: PrimFunc, constants: Collection[Buffer] = ()) -> FlatFunc:
    """Derive storage, start values and accumulators. Work that reads only `constants` goes to `prepare`."""
    return _Lowering(func).function(constants)


def place_in(block: Block, buffer: Buffer) -> tuple[Index, ...] | None:
    """Where a block is in `buffer`: its access to it, or else to another of the same shape."""
    accesses = [*(load for load in block.loads if not load.operands), Load(block.buffer, block.at)]
    alike = [access for access in accesses if access.buffer.shape == buffer.shape]
    return min(alike, key=lambda access: access.buffer is not buffer).at if alike else None


def _has_structural_zero(value: Expr) -> bool:
    match value:
        case Select(_, then, otherwise):
            return any(
                (isinstance(e, Const) and e.value == 0) or _has_structural_zero(e) for e in (then, otherwise)
            )
        case Op("mul") | Cast():
            return any(map(_has_structural_zero, value.operands))
    return False


class _Lowering:
    def __init__(self, func: PrimFunc) -> None:
        self.func, self.places = func, places(func)
        self.accumulators: dict[Block, Accumulator] = {}
        self.fills: dict[Loop, list[Loop | Block]] = {}
        for name, block in func.blocks.items():
            path = func.paths[name]
            outermost = next((d for d, loop in enumerate(path) if loop.var in block.reduce_loops), None)
            if found := accumulator(block, path):
                self.accumulators[block] = found
            elif block.definition.init and block.initialises and outermost is not None:
                start = fill(name, block, path[outermost:], block.definition.init)
                self.fills.setdefault(path[outermost], []).append(start)

    def function(self, constants: Collection[Buffer]) -> FlatFunc:
        known, once = set(constants), []
        for node in self.func.body if constants else ():
            inside = [leaf for leaf, _ in leaves((node,))]
            writes = {buffer for leaf in inside for buffer in leaf.writes}
            reads = {buffer for leaf in inside for buffer in leaf.reads} - writes
            alone = all(leaf in inside for leaf, _ in self.func.leaves if writes.intersection(leaf.writes))
            if (
                reads <= known
                and alone
                and writes.isdisjoint(self.func.params)
                and not isinstance(node, Call)
            ):
                known |= writes
                once.append(node)
        roots = [b for b in self.func.intermediates if not self.places[b].path]
        every = [node for node in self.func.body if node not in once]
        return FlatFunc(
            params=tuple(self.places[p].flat for p in self.func.params),
            body=self.body(every, [b for b in roots if b not in known]),
            prepare=self.body(once, []),
            state=tuple(self.places[b].flat for b in roots if b in known),
            origins={place.flat: buffer for buffer, place in self.places.items()},
        )

    def body(self, nodes: Sequence[Node], owned: Sequence[Buffer]) -> tuple[Statement, ...]:
        """`nodes`, and before them an empty Allocate for each buffer that they own."""
        statements: list[Statement] = [
            Allocate(self.places[b].flat, self.places[b].storage.scope, ()) for b in owned
        ]
        for node in nodes:
            if isinstance(node, Call):
                args, writes = ([self.places[b].flat for b in group] for group in (node.args, node.writes))
                statements.append(Invoke(node.function, tuple(args), tuple(writes)))
            elif isinstance(node, Block):
                statements.append(self.store(node))
            else:
                statements += self.body(self.fills.get(node, ()), ())
                statements += self.loop(node)
        return tuple(statements)

    def loop(self, loop: Loop) -> list[Statement]:
        owned = [b for b, place in self.places.items() if place.path and place.path[-1] is loop]
        body = self.body(loop.body, owned)
        result: list[Statement] = [
            For(loop.var, loop.kind, body, None, loop.thread, loop.annotations.get("tensorize"))
        ]
        for block, found in self.accumulators.items():
            if found.path[found.depth] is loop:
                place, init = self.places[block.buffer], block.definition.init
                start = self.value(block, init) if init and block.initialises else None
                result = found.around(result[0], place.flat, place.address(block.at), start)
        return result

    def value(self, block: Block, value: Expr) -> Expr:
        def flat(e: Expr) -> Expr:
            if not isinstance(e, Load):
                return e
            place = self.places[e.buffer]
            return Load(place.flat, (place.address(e.at),))

        return value.rewrite(flat, lambda e: e.substitute(block.bound))

    def store(self, block: Block) -> Store:
        definition, place = block.definition, self.places[block.buffer]
        value, reducer = self.value(block, definition.value), definition.reducer
        padded = reducer == "add" and _has_structural_zero(definition.value)
        ahead = tuple(self.prefetches(block))
        if found := self.accumulators.get(block):
            idle = not any(g.vars & block.reduce_loops and g.vars & _lanes(found.path) for g in block.guards)
            return Store(found.buffer, found.at, value, block.guards, reducer, idle, padded, ahead)
        if reducer and definition.init and block.initialises and not block.reduce_loops:
            value, reducer = op(reducer, self.value(block, definition.init), value), None
        padded = padded and bool(reducer)
        return Store(place.flat, place.address(block.at), value, block.guards, reducer, False, padded, ahead)

    def prefetches(self, block: Block) -> Iterator[tuple[Buffer, Index]]:
        """The annotation "prefetch" lists (a parameter's position, elements past this block's place)."""
        hints = block.annotations.get("prefetch")
        for hint in hints if isinstance(hints, tuple | list) else ():
            match hint:
                case (int(n), int(distance)) if 0 <= n < len(self.func.params) and abs(distance) < 1 << 40:
                    param = self.func.params[n]
                    if (at := place_in(block, param)) is not None:
                        yield self.places[param].flat, self.places[param].address(at) + distance


def _lanes(path: Path) -> set[Var]:
    return {loop.var for loop in path if loop.kind == "vectorized"}
