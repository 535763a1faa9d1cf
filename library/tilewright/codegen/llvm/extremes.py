"""Float minima and maxima that pass NaN on. x86's instructions pass on only a NaN in their second operand."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from tilewright.codegen.llvm.builder import SIZES, Builder, Value, constant
from tilewright.ir.dtypes import is_float
from tilewright.lower.flat import For, Statement, Store, stores

MIN_WATCHED_UPDATES = 1024  # reading the flag takes as long as a few dozen


def extreme(b: Builder, name: str, x: Value, y: Value) -> Value:
    """One more test finds a NaN in `y`, or in both terms of two steps in a row."""
    x, y = (y, x) if x.known is not None else (x, y)
    if y.known == (-math.inf if name == "max" else math.inf):
        return x
    if b.cpu.arch == "aarch64":
        return b.intrinsic(f"{name}imum", x, y)

    def pick(kept: Value, other: Value) -> Value:
        return b.select(b.compare("fcmp ogt" if name == "max" else "fcmp olt", other, kept), other, kept)

    if y.known is not None and not math.isnan(y.known):
        return pick(x, y)
    # If `x` is itself a first step, its own test becomes dead code.
    start, earlier = (b.cache.get((name, x.ref, part)) for part in ("start", "term"))
    chosen = pick(pick(start, earlier) if start and earlier else x, y)
    ordered = b.compare("fcmp ord", earlier or y, y)
    if chosen.lanes == ordered.lanes > 1 and "avx512" not in b.cpu.isa:  # all bits set is a NaN
        integer = f"i{8 * SIZES[x.scalar]}"
        failed = b.convert("sext", b.compare("fcmp uno", earlier or y, y), integer)
        result = b.convert("bitcast", b.binary("or", b.convert("bitcast", chosen, integer), failed), x.scalar)
    else:
        result = b.select(ordered, chosen, math.nan if earlier else y)
    if not earlier:
        b.remember((name, result.ref, "start"), x, result.depth)
        b.remember((name, result.ref, "term"), y, result.depth)
    return result


def untested(b: Builder, name: str, kept: Value, term: Value) -> Value:
    """The bare instruction, which answers a NaN in `term` only by raising the invalid-operation flag."""
    kind, bits = "ps" if kept.scalar == "float" else "pd", 8 * SIZES[kept.scalar] * kept.lanes
    family = {128: "sse" if kind == "ps" else "sse2", 256: "avx", 512: "avx512"}[bits]
    intrinsic = f"llvm.x86.{family}.{name}.{kind}" + f".{bits}" * (bits > 128)
    rounding = [constant(4, "i32")] * (bits == 512)
    return b.call(intrinsic, kept.scalar, kept.lanes, b.splat(term, kept.lanes), kept, *rounding)


def worth_watching(b: Builder, loop: For, registers: Collection[object]) -> bool:
    """Whether this is a long loop that only keeps minima or maxima in vector registers."""
    if b.cpu.arch != "x86_64" or not all(w in registers and is_float(w.dtype) for w in loop.writes):
        return False
    held = [value for slot, value in b.slots.items() if slot[0] in loop.writes]
    wide = bool(held) and all(SIZES[value.scalar] * value.lanes >= 16 for value in held)
    extremal = all(store.reducer in ("min", "max") for store in stores(loop.body))
    return wide and extremal and _updates(loop) >= MIN_WATCHED_UPDATES


def _updates(statement: Statement) -> int:
    if isinstance(statement, For) and statement.kind != "vectorized":
        return statement.var.extent * sum(map(_updates, statement.body))
    return 1 if isinstance(statement, Store) else max(map(_updates, statement.body), default=0)


def watched(b: Builder, writes: Collection[object], run: Callable[[bool], None]) -> None:
    """`run(True)` uses untested instructions. If they raise the flag, `run(False)` follows, with the tests.

    That gives the right result, since a minimum is none the worse for seeing each term twice.
    """

    def pin() -> None:  # LLVM does not know that the flag depends on these values
        for slot, value in b.slots.items():
            if slot[0] in writes:
                b.slots[slot] = pinned = Value(b.fresh(), value.scalar, value.lanes, b.depth)
                b.effect(f'{pinned.ref} = call {value.type} asm sideeffect "", "=v,0"({value})')

    def again() -> None:
        run(False)
        pin()
        b.effect(f"store {b.binary('and', flags, -2)}, {cell}")
        b.effect(b.call_text("llvm.x86.sse.ldmxcsr", "void", [cell]))

    pin()
    run(True)
    pin()
    cell, flags = b.alloca("i32"), Value(b.fresh(), "i32", 1, b.depth)
    b.effect(b.call_text("llvm.x86.sse.stmxcsr", "void", [cell]))
    b.effect(f"{flags.ref} = load i32, {cell}")
    b.branches([(b.convert("trunc", flags, "i1"), again)])
