"""TVM's instruction kinds that Tilewright does not have, each with what to use instead."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ScheduleError
from tilewright.schedule.instruction import InstructionKind

_INSTEAD = {
    ("SamplePartitionedTile", "sample_partitioned_tile"): "split, then sample_perfect_tile on each part",
    ("Merge", "merge"): "compute_at or reverse_compute_at, to bring blocks under one loop",
    ("ReorderBlockIterVar", "reorder_block_iter_var"): "reorder on the block's loops",
    ("CacheInplace", "cache_inplace"): "cache_read and cache_write; no block updates a buffer in place",
    ("CacheIndex", "cache_index"): "nothing: index arithmetic is hoisted out of loops when code is generated",
    ("ReIndex", "reindex"): "reindex_cache_read or reindex_cache_write",
    ("ReadAt", "read_at"): "cache_read, then compute_at",
    ("WriteAt", "write_at"): "cache_write, then reverse_compute_at",
    ("FuseReductionEpilogue", "fuse_reduction_epilogue"): "reverse_compute_at on the epilogue",
    ("UnsafeSetDType", "unsafe_set_dtype"): "a cast in the computation itself",
    ("Blockize", "blockize"): "tensorize on the loop itself; blocks do not nest",
    ("TransformBlockLayout", "transform_block_layout"): "split, fuse and reorder",
    ("RollingBuffer", "rolling_buffer"): "compute_at, which allocates only the tile",
    ("UnsafeHideBufferAccess", "unsafe_hide_buffer_access"): "nothing: accesses are derived, not declared",
    ("AnnotateBufferAccess", "annotate_buffer_access"): "nothing: regions are derived, not declared",
}


def _register(name: str, method: str, instead: str) -> None:
    def refuse(sch: Any, *arguments: Any, **named: Any) -> None:
        raise ScheduleError(f"{name} ({method}) is not supported; use {instead}")

    refuse.__name__ = method
    refuse.refused = True  # type: ignore[attr-defined]
    InstructionKind.register(name, refuse, inputs=("*arguments",), is_pure=name.startswith("Sample"))


for (_name, _method), _instead in _INSTEAD.items():
    _register(_name, _method, _instead)
