"""A GPU kernel: the statements that every thread runs. Loops and `When`s are the same for a whole block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tilewright.ir.dtypes import arithmetic, itemsize
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Index, Var
from tilewright.lower.flat import Store

WARP = 32
VECTOR_BYTES = 16
THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop. A "vector" loop means the same as the others; its loads and stores may move several lanes."""

    var: Var
    kind: Literal["serial", "unroll", "vector"]
    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class When:
    guards: tuple[Index, ...]
    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Prefetch:
    """One group of stores to shared memory, which may land as late as a barrier that waits for them."""

    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Holds the barriers that `buffers` need inside it."""

    buffers: frozenset[Buffer]
    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Barrier:
    """With `in_flight`, it also waits until no more than that many prefetches are unfinished."""

    in_flight: int | None = None


@dataclass(frozen=True, eq=False)
class Shuffle:
    """Reduces a private scalar across each run of `width` lanes of a warp."""

    buffer: Buffer
    reducer: str
    width: int


@dataclass(frozen=True, eq=False)
class Fragment:
    """A warp loads the matrix `value[row, depth]` into registers from `at` on, zero where guards fail."""

    buffer: Buffer
    at: Index
    value: Load
    row: Var
    depth: Var
    guards: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Mma:
    """A warp adds the product of two fragments to the four accumulators that each lane has."""

    buffer: Buffer
    at: tuple[Index, ...]
    left: Load
    right: Load
    dtype: str


Step = Store | Repeat | When | Prefetch | Pipeline | Barrier | Shuffle | Fragment | Mma
Nested = Repeat | When | Prefetch | Pipeline


@dataclass(frozen=True)
class Kernel:
    """`axes` has a variable for each hardware axis. `shared` and `private` give sizes in elements.

    Every other buffer is in global memory. Private halves are held in float32.
    """

    axes: Mapping[str, Var]
    body: tuple[Step, ...]
    shared: Mapping[Buffer, int]
    private: Mapping[Buffer, int]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.axes[axis].extent for axis in BLOCKS)

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(self.axes[axis].extent for axis in THREADS)

    @property
    def shared_bytes(self) -> int:
        return sum(whole_vectors(size, b) * itemsize(b.dtype) for b, size in self.shared.items())

    @property
    def private_bytes(self) -> int:
        return sum(size * itemsize(arithmetic(b.dtype)) for b, size in self.private.items())

    @property
    def writes(self) -> list[Buffer]:
        return self._global(step.buffer for step in walk(self.body) if isinstance(step, Store))

    @property
    def reads(self) -> list[Buffer]:
        return self._global(buffer for step in walk(self.body) for buffer in loaded(step))

    def _global(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        return [b for b in dict.fromkeys(buffers) if b not in self.shared and b not in self.private]


def whole_vectors(size: int, buffer: Buffer) -> int:
    lanes = VECTOR_BYTES // itemsize(buffer.dtype)
    return -(-size // lanes) * lanes


def walk(body: Iterable[Step]) -> Iterator[Step]:
    for step in body:
        yield step
        if isinstance(step, Nested):
            yield from walk(step.body)


def loaded(step: Step) -> list[Buffer]:
    return [load.buffer for load in step.value.loads] if isinstance(step, Store | Fragment) else []


def run_start(at: Index, lane: Var, aligned: int = 1) -> Index | None:
    """Where the elements `at` start, if they are consecutive along `lane` from a multiple of `aligned`."""
    start = at - lane.index
    return None if lane in start.vars or (start % aligned).hi else start


def for_all_lanes(test: Index, lane: Var) -> Index:
    """An index that is `>= 0` just where `test` is, and free of `lane` if all lanes agree."""
    coarse = test // lane.extent
    return coarse if lane in test.vars and lane not in coarse.vars else test
