"""Primitives that find blocks and loops, and notes that leave the computation alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.errors import ScheduleError, unknown
from tilewright.ir.program import Annotations, blocks_under
from tilewright.schedule.edit import swap, swap_block
from tilewright.schedule.instruction import BlockRV, LoopRV
from tilewright.schedule.state import State, primitive
from tilewright.schedule.trace import frozen


def _is_root(rv: object) -> bool:
    return isinstance(rv, BlockRV) and rv.name == "root"


@primitive("GetSBlock", attrs="name func_name", pure=True)
def get_block(sch: State, name: str, func_name: str | None = None) -> BlockRV:
    """The block called `name`, in the function being worked on unless another is named."""
    functions = sch.mod.functions
    if func_name is None or (len(functions) == 1 and func_name == "main"):
        func_name = sch.function
    if func_name not in functions:
        raise ScheduleError(unknown("function", func_name, functions))
    blocks = functions[func_name].blocks
    sch.record(func_name=func_name)
    if name == "root" or name in blocks:
        return BlockRV(func_name, name)
    stem = str(name).removesuffix("_update")  # TVM's name for what decompose_reduction leaves
    if stem in blocks and not blocks[stem].initialises:
        return BlockRV(func_name, stem)
    raise ScheduleError(unknown("block", name, ["root", *blocks]))


@primitive("GetLoops", "block", pure=True)
def get_loops(sch: State, block: BlockRV | str) -> list[LoopRV]:
    """The loops around a block, outermost first."""
    return [] if _is_root(block) else [sch.loop_rv(l.var) for l in sch.func.paths[sch.block(block).name]]


@primitive("GetChildBlocks", "block_or_loop", pure=True)
def get_child_blocks(sch: State, block_or_loop: BlockRV | LoopRV | str) -> list[BlockRV]:
    if isinstance(block_or_loop, LoopRV):
        return [sch.block_rv(block.name) for block in blocks_under(sch.loop(block_or_loop)[-1])]
    if _is_root(block_or_loop):
        return [sch.block_rv(name) for name in sch.func.blocks]
    sch.block(block_or_loop)
    return []


@primitive("GetProducers", "block", pure=True)
def get_producers(sch: State, block: BlockRV | str) -> list[BlockRV]:
    reads = () if _is_root(block) else sch.block(block).reads
    return [sch.block_rv(name) for name, other in sch.func.blocks.items() if other.buffer in reads]


@primitive("GetConsumers", "block", pure=True)
def get_consumers(sch: State, block: BlockRV | str) -> list[BlockRV]:
    readers = [] if _is_root(block) else sch.func.readers(sch.block(block).buffer)
    return [sch.block_rv(reader.name) for reader in readers]


@primitive("GetOutputBlocks", "scope_block", pure=True)
def get_output_blocks(sch: State, scope_block: BlockRV | str) -> list[BlockRV]:
    if not _is_root(scope_block):
        raise sch.refusal("blocks do not nest, so the only scope is the root", sch.block(scope_block))
    return [sch.block_rv(name) for name, block in sch.func.blocks.items() if block.buffer in sch.func.params]


def _annotate(sch: State, rv: object, key: object, value: Any) -> None:
    def changed(annotations: Annotations) -> Annotations:
        if value is None and key not in annotations:
            raise ScheduleError(unknown("annotation", key, annotations))
        return {k: v for k, v in {**annotations, str(key): value}.items() if v is not None}

    if not isinstance(key, str) or key == "tensorize":
        raise ScheduleError(f"{key!r:.40} cannot be an annotation's key")
    if isinstance(rv, LoopRV):
        *path, loop = sch.loop(rv)
        sch.func = swap(sch.func, tuple(path), loop, replace(loop, annotations=changed(loop.annotations)))
    elif _is_root(rv):
        sch.func = replace(sch.func, annotations=changed(sch.func.annotations))
    else:
        block = sch.block(rv)
        sch.func = swap_block(sch.func, block.name, replace(block, annotations=changed(block.annotations)))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if not isinstance(value, str | int | float):
        raise ScheduleError(f"an annotation is a number, text or a list of them, not {value!r:.40}")
    return int(value) if isinstance(value, int) else value


@primitive("Annotate", "block_or_loop ann_val", "ann_key")
def annotate(sch: State, block_or_loop: BlockRV | LoopRV | str, ann_key: str, ann_val: Any) -> None:
    """Attach a hint. No annotation changes the result."""
    _annotate(sch, block_or_loop, ann_key, _plain(frozen(ann_val)))


@primitive("Unannotate", "block_or_loop", "ann_key")
def unannotate(sch: State, block_or_loop: BlockRV | LoopRV | str, ann_key: str) -> None:
    _annotate(sch, block_or_loop, ann_key, None)


@primitive("EnterPostproc")
def enter_postproc(sch: State) -> None:
    """Mark where the postprocs' steps begin."""
