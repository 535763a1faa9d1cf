"""Establishing the invariants of `program.py` for a function that no schedule vouches for.

What cannot be shown is refused. Afterwards, running the loops gives what the definitions say.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tilewright.errors import ProgramError, unknown
from tilewright.ir import points
from tilewright.ir.bounds import checked
from tilewright.ir.expr import Buffer
from tilewright.ir.index import ZERO, Index, Var
from tilewright.ir.points import Image, Keys
from tilewright.ir.program import Block, Call, Layout, Loop, Node, PrimFunc

__all__ = ["Unsound", "check_calls", "check_layout", "checked", "make_call", "verified", "writes_all"]
MAX_CALL_DEPTH = 32
_UNWRITTEN = "are not written earlier, in the same iteration of any loops around both"


class Unsound(ProgramError):
    """`position` is that of the block or call at fault among the function's leaves."""

    position = 0


def verified(func: PrimFunc) -> PrimFunc:
    """`func` with `repeats` and `initialises` worked out. Its definitions must have been `checked`."""
    verifier = _Verifier(func)
    verifier.run()

    def rebuild(node: Node) -> Node:
        if isinstance(node, Loop):
            return replace(node, body=tuple(map(rebuild, node.body)))  # type: ignore[arg-type]
        if isinstance(node, Call):
            return node
        patches = node in verifier.amending and not node.definition.reducer
        return replace(node, repeats=verifier.repeats[node], initialises=node.initialises and not patches)

    return replace(func, body=tuple(map(rebuild, func.body)))


class _Verifier:
    def __init__(self, func: PrimFunc) -> None:
        self.func, self.paths = func, dict(func.leaves)
        self.order = {leaf: position for position, leaf in enumerate(self.paths)}
        self.writers: dict[Buffer, list[Block | Call]] = {}
        self.users: dict[Buffer, list[Block | Call]] = {}
        for leaf in self.paths:
            for buffer in leaf.writes:
                self.writers.setdefault(buffer, []).append(leaf)
            for buffer in (*leaf.reads, *leaf.writes):
                self.users.setdefault(buffer, []).append(leaf)
        self.repeats: dict[Block, frozenset[Var]] = {}
        self.final: dict[Buffer, list[Block]] = {}  # the writers, less one that only starts another
        self.whole: set[Buffer] = set()
        self.amending: set[Block] = set()  # blocks that change what an earlier block wrote

    @contextmanager
    def blaming(self, leaf: Block | Call) -> Iterator[None]:
        try:
            yield
        except ProgramError as cause:
            what = f"block {leaf.name!r}" if isinstance(leaf, Block) else f"the call of {leaf.function!r}"
            error = Unsound(f"{what}: {cause}")
            error.position = self.order[leaf]
            raise error from None

    def run(self) -> None:
        if not self.func.outputs:
            raise ProgramError(f"{self.func.name} writes none of its parameters")
        for leaf in self.paths:
            if isinstance(leaf, Block):
                with self.blaming(leaf):
                    self.check_loops(leaf)
        for buffer, writers in self.writers.items():
            with self.blaming(writers[-1]):
                self.check_writers(buffer, writers)
        for leaf in self.paths:
            with self.blaming(leaf):
                self.check_reads(leaf)
        sources = {b: [read for leaf in leaves for read in leaf.reads] for b, leaves in self.writers.items()}
        try:
            graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as cycle:
            with self.blaming(self.writers[cycle.args[1][0]][-1]):
                names = " -> ".join(buffer.name for buffer in cycle.args[1])
                raise ProgramError(f"buffers are made from each other: {names}") from None

    def shared(self, a: Block | Call, b: Block | Call) -> list[Var]:
        return [x.var for x, y in zip(self.paths[a], self.paths[b]) if x is y and x.extent > 1]

    def check_loops(self, block: Block) -> None:
        """Each point is reached once, short of whole recomputations, and no two threads write one element."""
        for axis, binding in block.bound.items():
            if not points.within(binding, axis.extent, block.guards):
                raise ProgramError(f"{axis.name} = {binding} is not shown to stay in range({axis.extent})")
        path, reducing = self.paths[block], block.reduce_loops
        self.repeats[block] = repeats = _repeats(block, [loop.var for loop in path])
        own = reducing - block.spatial_loops
        for guard in block.guards:
            tightens = own != reducing and all((guard.coefficient(var) or 1) < 0 for var in own & guard.vars)
            if guard.vars & own and guard.vars - own and not tightens:
                raise ProgramError("a condition mixes reduce loops with others; put it in the value instead")
        inside_reduction = False
        for loop in path:
            name = loop.var.name
            across = loop.kind == "parallel" or (loop.thread or "").startswith("blockIdx")
            inside_reduction |= loop.var in reducing
            if loop.var in reducing and across:
                raise ProgramError(f"loop {name} is a reduce loop, so it cannot be parallel")
            if loop.var in repeats and inside_reduction:
                raise ProgramError(f"loop {name} would count terms of the reduction more than once")
            in_order = (
                ("serial", "unroll") if block.definition.reducer else ("serial", "unroll", "vectorized")
            )
            if loop.var in repeats and loop.kind not in in_order:
                private = all(loop in self.paths[user] for user in self.users[block.buffer])
                if not private or block.buffer in self.func.params:
                    raise ProgramError(f"iterations of {loop.kind} loop {name} write the same elements")

    def check_writers(self, buffer: Buffer, writers: list[Block | Call]) -> None:
        blocks = [writer for writer in writers if isinstance(writer, Block)]
        if buffer.constant:
            raise ProgramError(f"{buffer.name} is constant, so it cannot be written")
        if len(blocks) < len(writers) > 1:
            raise ProgramError(f"{buffer.name} is written by a call, so nothing else may write it")
        self.final[buffer] = blocks
        if len(blocks) == 2 and self.is_start_of(*blocks):
            self.final[buffer] = blocks = blocks[1:]
        elif len(blocks) == 1 and not blocks[0].initialises:
            raise ProgramError(f"{buffer.name} is accumulated into without a start value")
        if len(blocks) == 1:
            _require_terms(blocks[0], self.count_terms(blocks[0]))
            tiled = all(self.shared(blocks[0], user) for user in self.users[buffer] if user not in writers)
            if tiled and buffer not in self.func.params:
                return  # each tile is checked against its readers instead
            written = _written(blocks[0], []).count()
        else:
            written = self.check_overlaps(blocks) if blocks else buffer.size
        if written == buffer.size:
            self.whole.add(buffer)
        elif buffer in self.func.params:
            raise ProgramError(f"only {written} of the {buffer.size} elements of {buffer.name} are written")

    def count_terms(self, block: Block) -> int:
        """How many terms each element gets, on average and rounded down."""
        if block.reduce_loops.isdisjoint(block.spatial_loops):
            return _terms(block).count()
        loops = [loop.var for loop in self.paths[block]]
        outer = list(itertools.takewhile(lambda var: var not in block.reduce_loops, loops))
        axes = [*outer, *block.definition.axes]
        indices = [*(var.index for var in outer), *block.bindings]
        reached = Image(indices, [axis.extent for axis in axes], block.guards).count()
        return reached // max(1, _written(block, outer).count())

    def is_start_of(self, first: Block, later: Block) -> bool:
        """Whether `first` does nothing but set the start value for `later`, tile by tile."""
        shared = self.shared(first, later)
        return (
            bool(later.definition.reducer and not later.initialises and not first.definition.reducer)
            and self.repeats[later] <= set(shared)
            and later.reduce_loops.isdisjoint(shared)
            and _supplies(first, later.at, later.element_guards, shared)
            and _supplies(later, first.at, first.guards, shared)
        )

    def check_overlaps(self, blocks: list[Block]) -> int:
        """Where blocks overlap, the later has the last word, and a reduction gets each term once."""
        complete = {
            b for b in blocks if b.initialises and self.count_terms(b) == points.size(b.definition.reduce)
        }
        if any(b.reduce_loops & b.spatial_loops for b in blocks if b not in complete):
            raise ProgramError(
                "a loop that is fused from spatial and reduce loops must run a whole reduction"
            )
        reach = {block: _written(block, []).keys() for block in blocks}
        for first, later in itertools.combinations(blocks, 2):
            same = first.definition is later.definition
            shared = self.shared(first, later)
            in_turn = all(loop.kind == "serial" for loop in self.paths[first] if loop.var in shared)
            in_turn &= (first.reduce_loops | later.reduce_loops).isdisjoint(shared)
            recomputes = same and (not first.definition.reducer or (in_turn and {first, later} <= complete))
            if recomputes or not np.isin(reach[first], reach[later]).any():
                continue
            if first.definition.reducer and (
                not same or later.initialises or np.isin(_terms(first).keys(), _terms(later).keys()).any()
            ):
                raise ProgramError(f"it changes the result of the reduction {first.name!r} in place")
            if not later.initialises and (
                self.repeats[later].difference(shared)
                or later.reduce_loops.intersection(shared) - first.reduce_loops
            ):
                raise ProgramError(f"{first.name!r} must start the reduction once, outside its reduce loops")
            self.amending.add(later)
            if not self.follows(later, _written(first, shared).keys(), shared, reach[later]):
                raise ProgramError(f"{first.name!r} overwrites its elements in another iteration")
        elements = points.distinct(np.concatenate(list(reach.values())))
        counted = np.zeros(len(elements), np.int64)
        reducing = [(b, np.searchsorted(elements, reach[b])) for b in blocks if b not in complete]
        for block, where in reducing:
            counted[where] += _terms(block).count()
        for block, where in reducing:
            _require_terms(block, int(counted[where].min(initial=points.size(block.definition.reduce))))
            if not block.initialises:
                self.require_written(block, block.buffer, block.at, block.element_guards)
        return len(elements)

    def follows(self, block: Block, keys: Keys, loops: list[Var], reach: Keys) -> bool:
        """Whether `block` writes, in the same iteration of `loops`, each of `keys` that it ever writes."""
        concerned = keys[np.isin(keys % block.buffer.size, reach)]
        return bool(np.isin(concerned, _written(block, loops).keys()).all())

    def check_reads(self, leaf: Block | Call) -> None:
        for buffer in leaf.args if isinstance(leaf, Call) else ():
            if (storage := self.func.storage_of(buffer)).layout or storage.align:
                raise ProgramError(f"{buffer.name} is an argument, so it cannot have its own layout")
        for buffer in leaf.reads:
            if buffer in leaf.writes:
                raise ProgramError(f"it reads {buffer.name}, which it also writes")
            if buffer not in self.writers:
                if buffer not in self.func.params:
                    raise ProgramError(f"{buffer.name} is read but never written")
                continue
            writers = self.writers[buffer]
            if self.order[writers[0]] > self.order[leaf]:
                raise ProgramError(f"{buffer.name} is read before it is written")
            done = all(self.order[w] < self.order[leaf] and not self.shared(w, leaf) for w in writers)
            if done and buffer in self.whole:
                continue
            if isinstance(leaf, Call):
                raise ProgramError(f"{buffer.name} is not completely written by then")
            for writer in writers:
                if isinstance(writer, Block) and writer.reduce_loops.intersection(self.shared(writer, leaf)):
                    raise ProgramError(f"it reads {buffer.name} inside a loop that is still reducing it")
            for load in (
                leaf.loads if leaf.initialises else leaf.definition.value.substitute(leaf.bound).loads
            ):
                if load.buffer is buffer:
                    self.require_written(leaf, buffer, load.at, leaf.guards)

    def require_written(
        self, reader: Block, buffer: Buffer, at: Sequence[Index], guards: Sequence[Index]
    ) -> None:
        """The elements `at` are written earlier in the same iteration, and finished unless by `reader`."""
        writers = [writer for writer in self.final[buffer] if writer is not reader]
        if len(writers) == 1 and self.order[writers[0]] < self.order[reader]:
            if _supplies(writers[0], at, guards, self.shared(writers[0], reader)):
                return
            raise ProgramError(f"it reads elements of {buffer.name} that {_UNWRITTEN}")
        indices = [*at, *guards, *(e for w in writers for e in (*w.at, *w.guards))]
        used = frozenset().union(*(e.vars for e in indices))
        shared = {w: [var for var in self.shared(w, reader) if var in used] for w in writers}
        loops = max(shared.values(), key=len, default=[])
        wanted = _image(loops, at, buffer, guards).keys()
        found = np.zeros(len(wanted), bool)
        for writer, outer in shared.items():
            steps, elements = np.divmod(wanted, buffer.size)
            keys = steps // points.size(loops[len(outer) :]) * buffer.size + elements
            earlier = self.order[writer] < self.order[reader]
            if earlier and writer.initialises:
                found |= np.isin(keys, _written(writer, outer).keys())
            if writer in self.amending and reader.buffer is not buffer:
                reach = _written(writer, []).keys()
                if not (
                    self.follows(writer, keys, outer, reach)
                    if earlier
                    else not np.isin(elements, reach).any()
                ):
                    raise ProgramError(f"it reads {buffer.name} before {writer.name!r} has finished it")
        if not found.all():
            raise ProgramError(f"it reads elements of {buffer.name} that {_UNWRITTEN}")


def _supplies(writer: Block, at: Sequence[Index], guards: Sequence[Index], shared: list[Var]) -> bool:
    """Whether, in each iteration of the `shared` loops, `writer` writes the elements `at`."""
    outer, buffer = frozenset(shared), writer.buffer
    common = {guard for guard in guards if guard.vars <= outer}.union(points.edges(writer.at, buffer.shape))
    own = [guard for guard in writer.element_guards if guard not in common]
    tile = [index.partition(index.vars - outer)[1] for index in writer.at]
    tile = [offset - offset.lo for offset in tile]
    if all(outer.isdisjoint(e.vars) for e in (*tile, *own)):  # every tile is alike, so look at one
        wanted, shape = (
            [e - index + offset for e, index, offset in zip(at, writer.at, tile)],
            [e.hi + 1 for e in tile],
        )
        fits = all(e.lo >= 0 and e.hi < n and outer.isdisjoint(e.vars) for e, n in zip(wanted, shape))
        local = [guard for guard in guards if outer.isdisjoint(guard.vars)]
        if fits and Image(wanted, shape, local).inside(Image(tile, shape, own)):
            return True
    loops = [var for var in shared if any(var in e.vars for e in (*at, *guards, *writer.at, *writer.guards))]
    return _image(loops, at, buffer, guards).inside(_written(writer, loops))


def _image(loops: list[Var], at: Sequence[Index], buffer: Buffer, guards: Sequence[Index]) -> Image:
    """The pairs of an iteration of `loops` and an element."""
    return Image(
        [*(var.index for var in loops), *at], [*(var.extent for var in loops), *buffer.shape], guards
    )


def _written(block: Block, loops: list[Var]) -> Image:
    return _image(loops, block.at, block.buffer, block.element_guards)


def writes_all(block: Block) -> bool:
    return _written(block, []).count() == block.buffer.size


def _terms(block: Block) -> Image:
    axes, guards = block.definition.reduce, [g for g in block.guards if g.vars & block.reduce_loops]
    return Image([block.bound[axis] for axis in axes], [axis.extent for axis in axes], guards)


def _require_terms(block: Block, count: int) -> None:
    if count != (expected := points.size(block.definition.reduce)):
        raise ProgramError(f"the loops reach {count} of the {expected} terms of the reduction")


def _repeats(block: Block, loops: list[Var]) -> frozenset[Var]:
    """The loops of which two iterations reach one point, within one iteration of the outer loops."""
    image = Image(block.bindings, [axis.extent for axis in block.definition.axes], block.guards)
    repeats = {var for var in loops if var.extent > 1}
    for dimensions, guards in image.parts():
        indices, shape = [image.indices[d] for d in dimensions], [image.shape[d] for d in dimensions]
        used = frozenset().union(*(e.vars for e in (*indices, *guards)))
        repeats -= used
        if all(any(var in e.vars for e in indices) for var in used) and points.one_to_one(indices):
            continue
        visits = len(points.values(ZERO, guards, used))
        reached = Image(indices, shape, guards).count()
        for var in (var for var in loops if var in used):
            if reached == visits:
                break
            indices, shape = [*indices, var.index], [*shape, var.extent]
            before, reached = reached, Image(indices, shape, guards).count()
            if reached > before:
                repeats.add(var)
    return frozenset(repeats)


def check_layout(buffer: Buffer, layout: Layout) -> None:
    if any(index.lo < 0 for index in layout.indices):
        raise ProgramError(f"the layout of {buffer.name} has an index that may be negative")
    if Image(layout.indices, [index.hi + 1 for index in layout.indices]).count() != buffer.size:
        raise ProgramError(f"the layout of {buffer.name} keeps two elements in one place")


def make_call(name: str, callee: PrimFunc, args: Sequence[Buffer]) -> Call:
    """A call of `callee` as `name`, if the arguments fit."""
    if len(args) != len(callee.params):
        names = ", ".join(param.name for param in callee.params)
        raise ProgramError(f"{name} takes {len(callee.params)} buffer(s) ({names}), not {len(args)}")
    for param, arg in zip(callee.params, args):
        if (param.dtype, param.size) != (arg.dtype, arg.size):
            wanted, given = (f"{b.dtype} {b.shape}" for b in (param, arg))
            raise ProgramError(f"{param.name} of {name} is {wanted}, but {arg.name} is {given}")
        if param.constant and not arg.constant:
            raise ProgramError(f"{param.name} of {name} is constant, but {arg.name} is not")
    writes = tuple(arg for param, arg in zip(callee.params, args) if param in callee.written)
    for buffer in writes:
        if args.count(buffer) > 1:
            raise ProgramError(f"{name} writes {buffer.name}, so it cannot also get it as another argument")
    return Call(name, tuple(args), writes)


def check_calls(functions: Mapping[str, PrimFunc]) -> None:
    """Every call fits a function of the module, and none leads back to its caller."""
    callees: dict[str, list[str]] = {name: [] for name in functions}
    for name, func in functions.items():
        for call in (node for node in func.body if isinstance(node, Call)):
            if call.function not in functions:
                raise ProgramError(f"{name} calls an {unknown('function', call.function, functions)}")
            if set(make_call(call.function, functions[call.function], call.args).writes) != set(call.writes):
                raise ProgramError(f"{call.function} writes other parameters than {name} expects it to")
            callees[name].append(call.function)
    depth: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            depth[name] = 1 + max((depth[callee] for callee in callees[name]), default=0)
    except graphlib.CycleError as cycle:
        raise ProgramError(f"recursion is not supported: {' -> '.join(reversed(cycle.args[1]))}") from None
    if max(depth.values(), default=0) > MAX_CALL_DEPTH:
        raise ProgramError(f"calls are nested more than {MAX_CALL_DEPTH} deep")
