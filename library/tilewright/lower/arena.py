"""Scratch memory: buffers that are never alive together share bytes."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.expr import Buffer
from tilewright.lower.flat import Allocate, For, Invoke, Statement, Store

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Arena:
    offsets: dict[Buffer, int]
    size: int


def plan(body: tuple[Statement, ...]) -> tuple[Arena, Arena]:
    """The buffers that all threads see, and those declared under a parallel loop, which each thread has."""
    lives: dict[Buffer, tuple[int, int]] = {}
    private: set[Buffer] = set()
    clock = 0

    def visit(statements: tuple[Statement, ...], threaded: bool) -> set[Buffer]:
        """The buffers used here. One lives from the start of its first user to the end of its last."""
        nonlocal clock
        declared: set[Buffer] = set()
        used: set[Buffer] = set()
        for statement in statements:
            start = clock = clock + 1
            if isinstance(statement, Allocate) and statement.scope != "register":
                declared.add(statement.buffer)
                private.update([statement.buffer] * threaded)
                continue
            if isinstance(statement, Store):
                uses = {statement.buffer, *(load.buffer for load in statement.value.loads)}
            elif isinstance(statement, Invoke):
                uses = set(statement.args)
            else:
                uses = visit(
                    statement.body, threaded or (isinstance(statement, For) and statement.kind == "parallel")
                )
            for buffer in sorted(uses & declared, key=lambda buffer: buffer.name):
                lives[buffer] = (lives.get(buffer, (start,))[0], clock)
            used |= uses
        return used

    visit(body, False)
    shared, each = ({b: life for b, life in lives.items() if (b in private) == own} for own in (False, True))
    return _first_fit(shared), _first_fit(each)


def _first_fit(lives: dict[Buffer, tuple[int, int]]) -> Arena:
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for buffer in sorted(lives, key=lambda buffer: lives[buffer][0]):
        alive = sorted((b for b in alive if lives[b][1] >= lives[buffer][0]), key=offsets.__getitem__)
        offset = 0
        for other in alive:
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = max(offset, offsets[other] + aligned(other.nbytes))
        offsets[buffer] = offset
        alive.append(buffer)
    return Arena(offsets, max((offset + aligned(b.nbytes) for b, offset in offsets.items()), default=0))
