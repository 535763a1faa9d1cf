"""Barriers: wherever a thread may touch what another wrote, or overwrite what another still reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tilewright.ir.expr import Buffer
from tilewright.lower.flat import Store
from tilewright.lower.gpu.statements import Barrier, Nested, Pipeline, Repeat, Step, When, loaded

# A buffer, and the store that writes it or None for a read. A store always gives an element the same thread.
Accesses = frozenset[tuple[Buffer, Store | None]]
_NONE: Accesses = frozenset()


@dataclass(frozen=True)
class _Synced:
    """`head` holds the accesses before the first barrier, and `tail` those after the last."""

    body: tuple[Step, ...]
    head: Accesses = _NONE
    tail: Accesses = _NONE
    waits: bool = False


def with_barriers(body: Iterable[Step], contested: Callable[[Buffer], bool]) -> tuple[Step, ...]:
    return _sequence(body, contested).body


def _conflict(earlier: Accesses, later: Accesses) -> bool:
    return any(a is b and first is not second for a, first in earlier for b, second in later)


def _sequence(body: Iterable[Step], contested: Callable[[Buffer], bool]) -> _Synced:
    steps: list[Step] = []
    head, tail, waits = _NONE, _NONE, False
    for part in (_step(step, contested) for step in body):
        if _conflict(tail, part.head):
            steps.append(Barrier())
            tail, waits = _NONE, True
        steps += part.body
        head = head if waits else head | part.head
        tail, waits = part.tail if part.waits else tail | part.tail, waits or part.waits
    return _Synced(tuple(steps), head, tail, waits)


def _step(step: Step, contested: Callable[[Buffer], bool]) -> _Synced:
    if isinstance(step, Barrier):
        return _Synced((step,), waits=True)
    if not isinstance(step, Nested):
        written = [(step.buffer, step)] if isinstance(step, Store) else []
        found = frozenset(a for a in (*written, *((b, None) for b in loaded(step))) if contested(a[0]))
        return _Synced((step,), found, found)
    if isinstance(step, Pipeline):
        inner = _sequence(step.body, lambda buffer: contested(buffer) and buffer not in step.buffers)
        whole = _sequence(step.body, contested)
        head = inner.head | {access for access in whole.head if access[0] in step.buffers}
        return _Synced(inner.body, head, inner.tail | {(buffer, None) for buffer in step.buffers}, True)
    inner = _sequence(step.body, contested)
    if isinstance(step, Repeat) and _conflict(inner.tail, inner.head):
        inner = _Synced((Barrier(), *inner.body), _NONE, inner.tail, True)
    sure = inner.waits and not isinstance(step, When)
    return _Synced((replace(step, body=inner.body),), inner.head, inner.tail, sure)
