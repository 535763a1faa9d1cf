"""Schedules: safe steps that change how a program runs, never what it computes."""

from __future__ import annotations

from typing import Any

from tilewright.schedule import (
    intrinsics,
    loops,
    placement,
    queries,
    reductions,
    refused,
    sampling,
    staging,
    tensor_cores,
)
from tilewright.schedule.instruction import BlockRV, ExprRV, Instruction, InstructionKind, LoopRV
from tilewright.schedule.state import State, method, primitive
from tilewright.schedule.trace import Choice, Trace

__all__ = ["BlockRV", "Choice", "ExprRV", "Instruction", "InstructionKind", "LoopRV", "Schedule", "Trace"]
__all__ += ["primitive", "refused", "tensor_cores"]


class Schedule(State):
    """A program and the steps taken on it. Method and argument names are those of TVM's Schedule."""

    choose = sampling.choose
    sample_categorical = sampling.sample_categorical
    sample_perfect_tile = sampling.sample_perfect_tile
    sample_compute_location = sampling.sample_compute_location

    get_block = get_sblock = queries.get_block
    get_loops = queries.get_loops
    get_child_blocks = queries.get_child_blocks
    get_producers = queries.get_producers
    get_consumers = queries.get_consumers
    get_output_blocks = queries.get_output_blocks
    annotate = queries.annotate
    unannotate = queries.unannotate
    enter_postproc = queries.enter_postproc

    split = loops.split
    fuse = loops.fuse
    reorder = loops.reorder
    add_unit_loop = loops.add_unit_loop
    loop_partition = loops.loop_partition
    parallel = loops.parallel
    vectorize = loops.vectorize
    unroll = loops.unroll
    bind = loops.bind

    compute_at = placement.compute_at
    reverse_compute_at = placement.reverse_compute_at
    compute_inline = placement.compute_inline
    reverse_compute_inline = placement.reverse_compute_inline

    cache_read = staging.cache_read
    cache_write = staging.cache_write
    reindex_cache_read = staging.reindex_cache_read
    reindex_cache_write = staging.reindex_cache_write
    set_scope = staging.set_scope
    storage_align = staging.storage_align
    transform_layout = staging.transform_layout

    decompose_reduction = reductions.decompose_reduction
    decompose_padding = reductions.decompose_padding
    rfactor = reductions.rfactor
    pad_einsum = reductions.pad_einsum
    tensorize = intrinsics.tensorize

    def __getattr__(self, name: str) -> Any:
        """The methods of kinds that users registered, and of those that are refused by name."""
        for kind in InstructionKind.registry.values():
            if kind.method == name:
                return method(kind).__get__(self)
        raise AttributeError(f"a Schedule has no {name!r}")
