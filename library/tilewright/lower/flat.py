"""The flat kernel: loops and stores over one-dimensional buffers, with nothing left to derive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.index import Index, Var
from tilewright.ir.program import LoopKind


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[at] = value`, or `reducer(buffer[at], value)`, wherever every guard is `>= 0`.

    Under a vector loop that `at` ignores, the lanes are reduced into the one element. With `idle_lanes`,
    nothing reads the lanes that guards switch off. `padded` says that the value is a product in which a
    factor may be a structural zero, and then adds nothing.
    """

    buffer: Buffer
    at: Index
    value: Expr
    guards: tuple[Index, ...] = ()
    reducer: str | None = None
    idle_lanes: bool = False
    padded: bool = False
    prefetch: tuple[tuple[Buffer, Index], ...] = ()  # places to ask the cache for; they need not exist

    @property
    def body(self) -> tuple[Statement, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Invoke:
    function: str
    args: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]

    @property
    def body(self) -> tuple[Statement, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class For:
    """A loop over `range(*bounds)`, or all of `var`. `intrinsic` names what it was tensorized with."""

    var: Var
    kind: LoopKind
    body: tuple[Statement, ...]
    bounds: tuple[Index, Index] | None = None
    thread: str | None = None
    intrinsic: str | None = None

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in stores(self.body))


@dataclass(frozen=True, eq=False)
class Allocate:
    """Declares `buffer` for the statements that follow it, or, in scope "register", for `body`.

    Only unrolled and vector loops move an address in a register buffer.
    """

    buffer: Buffer
    scope: str
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Case:
    low: int
    high: int
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Switch:
    """Runs the case with `low <= on <= high`, if there is one. Cases ascend and do not overlap."""

    on: Index
    cases: tuple[Case, ...]

    @property
    def body(self) -> tuple[Statement, ...]:
        return tuple(statement for case in self.cases for statement in case.body)


Statement = Store | Invoke | For | Allocate | Switch


@dataclass(frozen=True)
class FlatFunc:
    """`prepare` reads only constant parameters and writes `state`; it runs once, ahead of many `body`s.

    `origins` maps each flat buffer to the program's buffer.
    """

    params: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    prepare: tuple[Statement, ...]
    state: tuple[Buffer, ...]
    origins: Mapping[Buffer, Buffer]


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    stack = list(body)[::-1]
    while stack:
        yield (statement := stack.pop())
        stack.extend(statement.body[::-1])


def stores(body: Iterable[Statement]) -> Iterator[Store]:
    return (statement for statement in walk(body) if isinstance(statement, Store))
