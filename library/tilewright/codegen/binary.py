"""What a back end hands to the runtime. Plain data, so it travels between processes and machines."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.ir.dtypes import itemsize

if TYPE_CHECKING:
    from tilewright.codegen.plan import Plan


@dataclass(frozen=True)
class Param:
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_output: bool
    constant: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)


@dataclass(frozen=True)
class Binary:
    """Compiled code for one target.

    For `llvm` and `hexagon`, `code` is a relocatable object with one or two functions of this type:

        i32 SYMBOL(ptr args, ptr scratch, ptr launch)

    `args` is an array of data pointers, one for each parameter (dense, row-major, aligned to the element),
    and one more: `state_bytes` of state. `SYMBOL_prepare` exists when `state_bytes > 0`; it reads only the
    constant parameters and fills the state, which `SYMBOL` only reads. `scratch` is `scratch_bytes` that
    are private to the call. State and scratch are aligned to 64 bytes. The result is 0, or 1 after an index
    taken from data was out of range; no foreign memory is touched either way.

        void launch(ptr task, ptr context, i64 count, i64 threads)
        void task(ptr context, i64 begin, i64 end, i64 thread)

    `launch` covers `range(count)` with calls of `task` and returns when all have. Calls that run at the same
    time have distinct `thread < threads`. Tasks do not launch.

    For a GPU, or for a module whose functions are on several devices, `plan` is what runs.
    """

    target: str
    params: tuple[Param, ...]
    symbol: str
    code: bytes
    source: str
    threads: int = 1
    scratch_bytes: int = 0
    state_bytes: int = 0
    plan: Plan | None = None
