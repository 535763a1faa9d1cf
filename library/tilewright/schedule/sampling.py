"""Primitives that take a decision."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.schedule.edit import common
from tilewright.schedule.instruction import BlockRV, ExprRV, LoopRV
from tilewright.schedule.legality import is_private
from tilewright.schedule.state import State, integer, primitive
from tilewright.schedule.trace import frozen

ROOT, INLINE = -1, -2


@primitive("Choose", attrs="name")
def choose(
    sch: State, name: str, options: Sequence[Any] = (), weights: Any = None, decision: Any = None
) -> Any:
    """One of `options`, as a plain value that the calling rule may branch on.

    The trace notes the name and the value. The steps that follow hold what came of it, so another value
    takes effect by running the rule again with `Schedule(decisions=...)`.
    """
    if decision is not None and not options:
        return decision
    if None in options:
        raise ScheduleError("None cannot be an option, as it stands for no decision; use 0 or a word")
    return sch.decide(frozen(sch.pinned.get(name)) if decision is None else decision, options, weights)


@primitive("SampleCategorical", attrs="candidates probs", pure=True)
def sample_categorical(
    sch: State, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
) -> ExprRV:
    """One of `candidates`. The decision is its position."""
    values = [integer(value, "a candidate", -(1 << 62)) for value in candidates]
    if decision is not None:
        integer(decision, "the decision", 0, len(values) - 1)
    wanted = sch.pinned_decision("SampleCategorical") if decision is None else decision
    sch.record(candidates=tuple(values), probs=tuple(probs))
    return ExprRV(values[sch.decide(wanted, range(len(values)), probs)])


@functools.lru_cache(maxsize=4096)
def divisors(n: int) -> tuple[int, ...]:
    small = [d for d in range(1, min(math.isqrt(n), 1 << 16) + 1) if n % d == 0]
    return tuple(sorted({*small, *(n // d for d in small)}))


@primitive("SamplePerfectTile", "loop", "n max_innermost_factor", pure=True)
def sample_perfect_tile(
    sch: State, loop: LoopRV, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
) -> list[ExprRV]:
    """`n` factors whose product is the loop's extent. A decision that does not fit falls to the nearest."""
    extent = sch.loop(loop)[-1].extent
    n, cap = integer(n, "n", 1, 64), integer(max_innermost_factor, "max_innermost_factor", -1)
    if decision is not None and len(decision) != n:
        raise ScheduleError(f"the decision needs {n} factors, not {len(decision)}")
    wanted = sch.pinned_decision("SamplePerfectTile") if decision is None else decision
    factors: list[int] = []
    for level in range(n - 1, 0, -1):
        capped = level == n - 1 and cap > 0 and decision is None
        options = [d for d in divisors(extent) if not capped or d <= cap]
        if isinstance(wanted, Sequence) and len(wanted) == n:
            target = integer(wanted[level], "a factor", 1)
            factor = min(options, key=lambda d: abs(math.log(d / target)))
        else:  # leave the outer levels their share
            weights = [len(divisors(extent // d)) ** (level - 1) for d in options]
            factor = sch.rng.choices(options, weights)[0]
        factors.insert(0, factor)
        extent //= factor
    sch.record(decision=(extent, *factors))
    return [ExprRV(factor) for factor in (extent, *factors)]


@primitive("SampleComputeLocation", "block", pure=True)
def sample_compute_location(sch: State, block: BlockRV | str, decision: int | None = None) -> LoopRV:
    """A place for `compute_at`. The decision is a depth in the readers' loops, -1 (stay) or -2 (inline)."""
    found = sch.block(block)
    readers = sch.func.readers(found.buffer) if is_private(sch.func, found.buffer) else []
    loops = common(*(sch.func.paths[reader.name] for reader in readers)) if readers else ()
    options = [INLINE] * (bool(readers) and not found.definition.reducer) + [ROOT]
    for depth, loop in enumerate(loops):
        if decision is not None or (loop.extent > 1 and loop.kind != "vectorized"):
            options.append(depth)
        if decision is None and loop.var in readers[0].reduce_loops:
            break
    if decision is not None:
        decision = max([d for d in options if d <= integer(decision, "the decision", INLINE)], default=ROOT)
    wanted = sch.pinned_decision("SampleComputeLocation") if decision is None else decision
    depth = sch.decide(wanted, options, None)
    return LoopRV(sch.function, loops[depth].var if depth >= 0 else None, inline=depth == INLINE)
