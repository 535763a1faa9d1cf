"""What kind of work a block is, read from its definition. Shared by the rules of every target."""

from __future__ import annotations

import math

from tilewright.ir.expr import TRANSCENDENTALS, Cast, Expr, Holds, Op, Select
from tilewright.ir.module import as_module
from tilewright.ir.program import Block, Definition, Path, PrimFunc
from tilewright.schedule import Schedule
from tilewright.space.parts import Context

_COSTS = {**dict.fromkeys(TRANSCENDENTALS, 14), "div": 5, "sqrt": 6, "rsqrt": 11}
_COSTS |= dict.fromkeys(("mod", "floordiv", "floormod"), 8)
MIN_REUSE = 4


def operations(value: Expr) -> int:
    """Roughly how many vector instructions a value takes, loads aside."""
    return sum(
        _COSTS.get(e.name, 1) if isinstance(e, Op) else 1
        for e in value.walk()
        if isinstance(e, Cast | Select) or (isinstance(e, Op) and e.dtype != "bool")
    )


def points(definition: Definition) -> int:
    return math.prod(axis.extent for axis in definition.axes)


def work(definition: Definition) -> int:
    """Operations and memory accesses over the whole of a block."""
    return points(definition) * (operations(definition.value) + len(definition.loads) + 1)


def has_borders(definition: Definition) -> bool:
    return any(isinstance(e, Holds) for e in definition.value.walk())


def is_contraction(definition: Definition) -> bool:
    """A reduction that uses every element of what it reads many times, as a matrix product does."""
    count, big = points(definition), [l for l in definition.loads if l.vars.intersection(definition.reduce)]
    return len(big) > 1 and all(count >= MIN_REUSE * load.buffer.size for load in big)


def epilogue(func: PrimFunc, block: Block) -> Block | None:
    """The one reader of a reduction, if it just maps each element to one of its own."""
    readers = func.readers(block.buffer)
    if not block.definition.reducer or block.buffer in func.params or len(readers) != 1:
        return None
    [reader] = readers
    loads = [load for load in reader.definition.loads if load.buffer is block.buffer]
    if reader.definition.reducer or len(loads) > 1 or reader.buffer.size != block.buffer.size:
        return None
    axes = [e.var for e in loads[0].at if e.terms]
    one_to_one = None not in axes and len(set(axes)) == sum(size > 1 for size in block.buffer.shape) == len(
        axes
    )
    later = list(func.blocks.values())[list(func.blocks).index(block.name) + 1 :]
    waits = any(other.buffer in reader.reads for other in later)
    return reader if one_to_one and not waits else None


def is_constant(func: PrimFunc, block: Block) -> bool:
    """Whether a block follows from constant parameters alone, and so runs once, ahead of the calls."""
    fixed = {param for param in func.params if param.constant}
    for other in func.blocks.values() if fixed else ():
        if other.reads and fixed.issuperset(other.reads) and other.buffer not in func.params:
            fixed.add(other.buffer)
    return block.buffer in fixed


def own_loops(func: PrimFunc, name: str) -> Path:
    """The loops around a block that hold nothing else."""
    path = func.paths[name]
    shared = [depth for depth, loop in enumerate(path) if len(loop.body) > 1]
    return path[shared[-1] + 1 :] if shared else path


def untouched(func: PrimFunc, name: str) -> bool:
    """Whether a block is still alone in a nest of serial loops."""
    path = func.paths[name]
    alone = len(own_loops(func, name)) == len(path) and len(func.writers(func.blocks[name].buffer)) == 1
    return alone and all(loop.kind == "serial" for loop in path)


def label(context: Context, sch: Schedule, name: str) -> str:
    """What a block's decisions are called: by its position in the program as given, blind to its name."""
    functions = as_module(context.func).functions
    names = list(functions[sch.function].blocks)
    stem = max((known for known in names if name.startswith(known)), key=len, default=None)
    position = (
        f"s{names.index(stem)}{name.removeprefix(stem)}" if stem else f"n{list(sch.func.blocks).index(name)}"
    )
    return position if len(functions) == 1 else f"f{list(functions).index(sch.function)}.{position}"
