"""Programs: an immutable skeleton of loops whose leaves are declarative blocks.

Shapes are static and loops start at zero. What a program means is given by its definitions alone.
Allocation, accumulators, initialisation and vector lanes are not in the tree: lowering derives them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var

LoopKind = Literal["serial", "parallel", "vectorized", "unroll", "thread"]
Annotations = Mapping[str, Any]
THREAD_AXES = tuple(f"{level}.{axis}" for level in ("blockIdx", "threadIdx", "vthread") for axis in "xyz")


@dataclass(frozen=True, eq=False)
class Definition:
    """`buffer[spatial] = value`, or with a reducer, `init` combined with `value` over the other axes.

    `axes` holds every axis in the order that loops are made for them; `spatial` holds one axis for each
    dimension of the buffer, of the same extent. `init` is a value over the spatial axes, and counts once.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    spatial: tuple[Var, ...]
    value: Expr
    reducer: str | None = None
    init: Expr | None = None

    @cached_property
    def reduce(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis not in self.spatial)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(dict.fromkeys(self.value.loads + (self.init.loads if self.init else ())))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))


@dataclass(frozen=True, eq=False)
class Block:
    """A definition, evaluated at `bindings` (one for each of its axes) wherever every guard is `>= 0`.

    Two iterations of its loops reach the same point only if they differ in a loop among `repeats`, the
    loops that it is recomputed under. Several blocks may write one buffer: over disjoint regions, or one
    carrying on from another's start value or partial result, which it says with `initialises=False`.
    """

    name: str
    definition: Definition
    bindings: tuple[Index, ...]
    guards: tuple[Index, ...] = ()
    repeats: frozenset[Var] = frozenset()
    initialises: bool = True
    annotations: Annotations = field(default_factory=dict)

    @property
    def buffer(self) -> Buffer:
        return self.definition.buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.definition.reads

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.definition.buffer,)

    @cached_property
    def bound(self) -> dict[Var, Index]:
        return dict(zip(self.definition.axes, self.bindings))

    @cached_property
    def at(self) -> tuple[Index, ...]:
        """The element written, in terms of loops."""
        return tuple(self.bound[axis] for axis in self.definition.spatial)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The elements read, in terms of loops."""
        bound = self.bound
        return tuple(Load(l.buffer, tuple(e.substitute(bound) for e in l.at)) for l in self.definition.loads)

    @cached_property
    def spatial_loops(self) -> frozenset[Var]:
        return frozenset().union(*(e.vars for e in self.at))

    @cached_property
    def reduce_loops(self) -> frozenset[Var]:
        """The loops that pick a term, and those that only a guard ties to them."""
        found = frozenset[Var]().union(*(self.bound[axis].vars for axis in self.definition.reduce))
        while tied := {v for g in self.guards if g.vars & found for v in g.vars - found}:
            if not (tied := tied - self.spatial_loops - self.repeats):
                break
            found |= tied
        return found

    @property
    def element_guards(self) -> list[Index]:
        """The guards that say which elements exist, as against which terms count."""
        return [g for g in self.guards if g.vars & self.spatial_loops or not g.vars & self.reduce_loops]


@dataclass(frozen=True, eq=False)
class Loop:
    """`for var in range(var.extent)`. `thread` is one of `THREAD_AXES` when `kind` is "thread"."""

    var: Var
    body: tuple[Loop | Block, ...]
    kind: LoopKind = "serial"
    thread: str | None = None
    annotations: Annotations = field(default_factory=dict)

    @property
    def extent(self) -> int:
        return self.var.extent


@dataclass(frozen=True, eq=False)
class Call:
    """A call of another function of the module, outside all loops. `writes` are among `args`.

    An argument has its parameter's dtype and size but may have another shape, so a reshape costs nothing.
    """

    function: str
    args: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(arg for arg in self.args if arg not in self.writes)


@dataclass(frozen=True)
class Layout:
    """An injective map: the element at `axes` is kept at `indices`, none of which is negative."""

    axes: tuple[Var, ...]
    indices: tuple[Index, ...]

    def __call__(self, at: tuple[Index, ...]) -> tuple[Index, ...]:
        values = dict(zip(self.axes, at))
        return tuple(e.substitute(values) for e in self.indices)


@dataclass(frozen=True)
class Storage:
    """How an intermediate is kept. Applied at lowering, so that analysis stays logical.

    Each `(dimension, factor, offset)` in `align` pads that dimension's stride to `offset` modulo `factor`.
    """

    scope: str = "global"
    layout: Layout | None = None
    align: tuple[tuple[int, int, int], ...] = ()


Node = Loop | Block | Call
Path = tuple[Loop, ...]
_PLAIN = Storage()


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A function over buffers. Parameters that it writes are its outputs; other written buffers are private.

    Block names are unique. A buffer is written before it is read, and no block reads what it writes.
    `annotations` belong to the root block, `attrs` to the function.
    """

    params: tuple[Buffer, ...]
    body: tuple[Node, ...]
    name: str = "main"
    storage: Mapping[Buffer, Storage] = field(default_factory=dict)
    annotations: Annotations = field(default_factory=dict)
    attrs: Annotations = field(default_factory=dict)

    @cached_property
    def leaves(self) -> tuple[tuple[Block | Call, Path], ...]:
        """Blocks and calls in program order, each with the loops around it, outermost first."""
        return tuple(leaves(self.body))

    @cached_property
    def blocks(self) -> dict[str, Block]:
        return {leaf.name: leaf for leaf, _ in self.leaves if isinstance(leaf, Block)}

    @cached_property
    def paths(self) -> dict[str, Path]:
        return {leaf.name: path for leaf, path in self.leaves if isinstance(leaf, Block)}

    @cached_property
    def written(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for leaf, _ in self.leaves for buffer in leaf.writes))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(p for p in self.params if p in self.written)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(p for p in self.params if p not in self.written)

    @property
    def intermediates(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.written if buffer not in self.params)

    @property
    def callees(self) -> list[str]:
        """The function of each call, in order."""
        return [node.function for node in self.body if isinstance(node, Call)]

    def storage_of(self, buffer: Buffer) -> Storage:
        return self.storage.get(buffer, _PLAIN)

    def writers(self, buffer: Buffer) -> list[Block]:
        return [block for block in self.blocks.values() if block.definition.buffer is buffer]

    def readers(self, buffer: Buffer) -> list[Block]:
        return [block for block in self.blocks.values() if buffer in block.definition.reads]

    def script(self) -> str:
        """TVMScript text that `tw.parse` reads back."""
        from tilewright.ir.script import print_func

        return print_func(self)


def leaves(body: tuple[Node, ...], path: Path = ()) -> Iterator[tuple[Block | Call, Path]]:
    stack = [(node, path) for node in reversed(body)]
    while stack:
        node, around = stack.pop()
        if isinstance(node, Loop):
            around = (*around, node)
            for child in reversed(node.body):
                stack.append((child, around))
        else:
            yield node, around


def blocks_under(node: Loop | Block) -> list[Block]:
    return [leaf for leaf, _ in leaves((node,)) if isinstance(leaf, Block)]


def wrap(loops: list[Var] | tuple[Var, ...], node: Loop | Block) -> Loop | Block:
    """`node` under serial loops, the first of them outermost."""
    for var in reversed(loops):
        node = Loop(var, (node,))
    return node


def nest(name: str, definition: Definition) -> Loop | Block:
    """The unscheduled form of a definition: a loop for each axis."""
    loops = [Var(axis.name.removeprefix("v_"), axis.extent) for axis in definition.axes]
    return wrap(loops, Block(name, definition, tuple(var.index for var in loops)))
