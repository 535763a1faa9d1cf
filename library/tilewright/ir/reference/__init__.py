"""What a program means, worked out by NumPy from its definitions. The oracle for schedules and kernels."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import Block, Call, PrimFunc
from tilewright.ir.reference.definitions import compute
from tilewright.ir.reference.values import Array, Memory, chunks, coordinates


def reference(program: PrimFunc | IRModule, *inputs: Any) -> Any:
    """The outputs of `program` for `inputs`, in parameter order: one array, or a tuple if there are several.

    A module's constants may be left out. An index read from data and out of range raises IndexError.
    """
    module = as_module(program)
    arrays = evaluate(module, inputs, precise=False)
    outputs = [
        arrays[b].astype(dtypes.numpy_dtype(b.dtype), copy=False) for b in module[module.entry].outputs
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def evaluate(
    program: PrimFunc | IRModule, inputs: Sequence[Any], precise: bool = True
) -> dict[Buffer, Array]:
    """Every buffer of the entry function, with half types as float32, or if `precise` all floats as float64.

    Either way, values are rounded where the program casts to a narrower type or stores a half type.
    """
    module = as_module(program)
    func = module[module.entry]
    wanted = [p for p in func.inputs if len(inputs) == len(func.inputs) or p.name not in module.constants]
    if len(inputs) != len(wanted):
        names = ", ".join(p.name for p in wanted)
        raise ProgramError(f"{func.name} takes {len(wanted)} input(s) ({names}), not {len(inputs)}")
    given, memory = dict(zip(wanted, inputs)), Memory(precise)
    with np.errstate(all="ignore"):
        for p in func.inputs:
            array = np.asarray(given[p] if p in given else module.constants[p.name])
            if array.shape != p.shape or array.dtype.name != p.dtype:
                raise ProgramError(f"{p.name} must be {p.dtype} {p.shape}, not {array.dtype} {array.shape}")
            memory.arrays[p] = np.asarray(array, memory.held(p.dtype), order="C")
        _run(module, func, memory)
    return memory.arrays


def _run(module: IRModule, func: PrimFunc, memory: Memory) -> None:
    """Fill in each written buffer after those that it is made from, whatever loops they share."""
    writers: dict[Buffer, list[Block | Call]] = {}
    for leaf, _ in func.leaves:
        for buffer in leaf.writes:
            writers.setdefault(buffer, []).append(leaf)
    sources = {buffer: [b for leaf in leaves for b in leaf.reads] for buffer, leaves in writers.items()}
    for buffer in graphlib.TopologicalSorter(sources).static_order():
        if buffer in memory.arrays:
            continue
        if isinstance(first := writers[buffer][0], Call):
            _call(module, first, memory)
        else:
            memory.arrays[buffer] = _combine([w for w in writers[buffer] if isinstance(w, Block)], memory)


def _call(module: IRModule, call: Call, memory: Memory) -> None:
    callee, inner = module[call.function], Memory(memory.precise)
    passed = dict(zip(callee.params, call.args))
    inner.arrays.update({p: memory.arrays[passed[p]].reshape(p.shape) for p in callee.inputs})
    _run(module, callee, inner)
    memory.arrays.update({passed[p]: inner.arrays[p].reshape(passed[p].shape) for p in callee.outputs})


def _combine(blocks: list[Block], memory: Memory) -> Array:
    """Each element has the definition of the last block that writes it."""
    if len(blocks) == 2 and _reach(blocks[1]).all():
        return compute(blocks[1].definition, memory)
    computed = {of: compute(of, memory) for of in dict.fromkeys(block.definition for block in blocks)}
    result = computed[blocks[0].definition]
    for block in blocks[1:] if len(computed) > 1 else ():
        result = np.where(_reach(block), computed[block.definition], result)
    return result


def _reach(block: Block) -> Array:
    """Which elements the block writes."""
    guards = [g for g in block.guards if g.vars & block.spatial_loops or not g.vars & block.reduce_loops]
    loops = sorted(block.spatial_loops.union(*(guard.vars for guard in guards)), key=lambda var: var.key)
    reached = np.zeros(block.buffer.shape, bool)
    for box in chunks(loops):
        at = coordinates(box)
        flat, live = 0, np.True_
        for index, extent in zip(block.at, block.buffer.shape):
            flat = flat * extent + index.evaluate(at)
        for guard in guards:
            live = live & (guard.evaluate(at) >= 0)
        where, keep = np.broadcast_arrays(flat, live)
        reached.reshape(-1)[where[keep]] = True
    return reached
