"""Statements of a flat kernel, as LLVM text."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce

from tilewright.codegen.llvm import arithmetic, dots, extremes, memory
from tilewright.codegen.llvm.builder import Value, constant
from tilewright.codegen.llvm.memory import ALL, Mask
from tilewright.codegen.llvm.values import Values
from tilewright.errors import BuildError
from tilewright.ir import dtypes
from tilewright.ir.expr import Expr, Load, Op, identity
from tilewright.ir.index import Index, const
from tilewright.lower.flat import Allocate, For, Invoke, Statement, Store, Switch

MAX_INSTRUCTIONS = 400_000
MAX_INTERLEAVED = 4


class Statements:
    """`outside` emits what needs another function: a parallel loop, or a call."""

    def __init__(self, values: Values, outside: Callable[[Statements, For | Invoke], None]) -> None:
        self.v, self.b, self.outside = values, values.b, outside
        self.untested: bool | None = None  # inside `extremes.watched`: which of its two runs this is

    def body(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            match statement:
                case Store():
                    self.store(statement)
                case For(kind="parallel") | Invoke():
                    self.outside(self, statement)
                case For():
                    self.loop(statement)
                case Switch():
                    self.switch(statement)
                case Allocate(buffer, "register", body):
                    self.v.registers.add(buffer)
                    self.body(body)
                    self.b.slots = {
                        slot: value for slot, value in self.b.slots.items() if slot[0] is not buffer
                    }

    def loop(self, loop: For) -> None:
        b, v, var = self.b, self.v, loop.var
        if loop.kind == "vectorized":
            v.lane, v.lanes = var, b.cpu.lanes(var.extent)
            self.body(loop.body)
            v.lane, v.lanes = None, 1
        elif loop.kind == "unroll":
            if (loop.intrinsic and dots.emit(v, loop)) or self.interleaved(loop) or self.totals(loop):
                return
            v.unrolled.append(var)
            self.unrolled(loop, range(var.extent))
            v.unrolled.pop()
        else:
            start, stop = map(v.index, loop.bounds or (const(0), const(var.extent)))
            if start.known is None or stop.known is None:
                b.branches([(b.compare("icmp slt", start, stop), partial(self.serial, loop, start, stop))])
            elif stop.known - start.known > 1:
                self.serial(loop, start, stop)
            else:
                self.unrolled(loop, range(int(start.known), int(stop.known)))

    def interleaved(self, loop: For) -> bool:
        """A few strided vector stores that fill each other's gaps, as whole vectors; or else False."""
        b, v, step, count = self.b, self.v, loop.var, loop.var.extent
        match loop.body:
            case (For(lane, "vectorized", (Store(buffer, at, value, guards, None),)),) if (
                count <= MAX_INTERLEAVED
            ):
                if buffer in v.registers or (at.coefficient(step), at.coefficient(lane)) != (1, count):
                    return False
            case _:
                return False
        v.lane, v.lanes, parts = lane, b.cpu.lanes(lane.extent), []
        masks: list[int] = []
        for v.known[step] in range(count):
            tests = [(1 << lane.extent) - 1, *map(v.fixed, guards)]
            masks += [] if None in tests else [reduce(operator.and_, (bits or 0 for bits in tests))]
        for v.known[step], bits in enumerate(masks if len(masks) == count else ()):
            v.memo, v.tests, v.mask = {}, None, Mask(bits)
            part = arithmetic.to_memory(b, v.value(value), buffer.dtype) if bits else None
            parts.append(b.splat(part or constant(0, arithmetic.stored_as(buffer.dtype)), v.lanes))
        if parts and any(masks):
            v.known[step], v.mask = 0, Mask(reduce(operator.or_, masks))
            memory.store_interleaved(b, buffer, v.pointer(buffer, v.resolve(at)), parts, masks)
        del v.known[step]
        v.lane, v.lanes = None, 1
        return bool(parts)

    def totals(self, loop: For) -> bool:
        """Rows of accumulators, each reduced across its lanes into consecutive elements; or else False."""
        b, v, row = self.b, self.v, loop.var
        match loop.body:
            case (
                *starts,
                For(lane, "vectorized", (Store(buffer, at, Load(source, (place,)), guards, str(how)),)),
            ):
                dtype, lanes = buffer.dtype, b.cpu.lanes(lane.extent)
                blank = identity(how, dtype)
            case _:
                return False
        match starts:
            case [Store(other, where, start, tests, None)] if (other, where, start, tests) == (
                buffer,
                at,
                blank,
                guards,
            ):
                pass
            case [_, *_]:
                return False
        along = (at.coefficient(row), at.coefficient(lane)) == (1, 0) and all(
            lane not in g.vars for g in guards
        )
        if not along or source not in v.registers or buffer in v.registers or "hvx" in b.cpu.isa:
            return False
        live = [set(map(v.fixed, guards)) for v.known[row] in range(row.extent)]
        steps = [step for step, found in enumerate(live) if 0 not in found]
        fits = len(steps) > 1 and steps[-1] - steps[0] < len(steps) and not any(None in t for t in live)
        used = memory.as_value(b, Mask((1 << lane.extent) - 1), lanes)
        for first in range(0, len(steps) * fits, lanes):
            v.lane = lane
            rows = [b.slots[source, v.resolve(place).offset] for v.known[row] in steps[first : first + lanes]]
            rows = rows if lanes == lane.extent else [b.select(used, terms, blank.value) for terms in rows]
            v.lane, v.known[row], mask = None, steps[first], Mask((1 << len(rows)) - 1)
            total, pointer = arithmetic.across_each(b, how, dtype, rows), v.pointer(buffer, v.resolve(at))
            if not starts:
                old = arithmetic.from_memory(b, memory.load(b, buffer, pointer, total.lanes, mask), dtype)
                total = arithmetic.operate(b, how, dtype, old, total)
            memory.store(b, buffer, pointer, arithmetic.to_memory(b, total, dtype), mask)
        del v.known[row]
        return fits

    def unrolled(self, loop: For, steps: range) -> None:
        for self.v.known[loop.var] in steps:
            self.body(loop.body)
        self.v.known.pop(loop.var, None)
        if self.b.count > MAX_INSTRUCTIONS:
            raise BuildError(f"the kernel would have over {MAX_INSTRUCTIONS} instructions; unroll less")

    def serial(self, loop: For, start: Value, stop: Value) -> None:
        def body(step: Value) -> None:
            self.v.running[loop.var] = step
            self.body(loop.body)
            del self.v.running[loop.var]

        def run(untested: bool) -> None:
            self.untested = untested
            self.b.loop(start, stop, loop.writes, body)
            self.untested = None

        if self.untested is None and extremes.worth_watching(self.b, loop, self.v.registers):
            return extremes.watched(self.b, loop.writes, run)
        self.b.loop(start, stop, loop.writes, body)

    def switch(self, switch: Switch) -> None:
        b, at = self.b, self.v.resolve(switch.on)
        on = Index(at.terms, at.offset)
        cases = [case for case in switch.cases if case.low <= on.hi and case.high >= on.lo]
        if len(cases) == 1 and cases[0].low <= on.lo and on.hi <= cases[0].high:
            return self.body(cases[0].body)
        arms: list[tuple[Value | None, Callable[[], None]]] = []
        value, reached = self.v.index(on), on.lo
        for case in cases:
            mask = ALL
            if case.low > reached:
                mask = Mask(-1, b.compare("icmp sge", value, case.low))
            else:
                reached = case.high + 1
            if case.high < on.hi:
                mask = memory.both(b, mask, Mask(-1, b.compare("icmp sle", value, case.high)))
            arms.append((mask.dynamic, partial(self.body, case.body)))
        if arms:
            b.branches(arms)

    def store(self, store: Store) -> None:
        b, v = self.b, self.v
        v.memo, v.tests = {}, store.guards
        v.mask = Mask((1 << v.lane.extent) - 1 if v.lane else 1)
        mask, uniform = v.mask, ALL
        for guard in store.guards:
            found = v.holds(guard)
            if found.dynamic and found.dynamic.lanes == 1:
                uniform = memory.both(b, uniform, found)
            elif not (mask := memory.both(b, mask, found)).bits:
                return
        v.mask = mask
        if store.padded and v.vanishes(store.value):
            return
        if uniform.dynamic:
            b.branches([(uniform.dynamic, partial(self.write, store))])
        else:
            self.write(store)

    def write(self, store: Store) -> None:
        b, v, buffer, reducer = self.b, self.v, store.buffer, store.reducer
        at, mask, dtype, lanes = v.resolve(store.at), v.mask, store.buffer.dtype, v.lanes
        for wanted, index in store.prefetch:
            if (place := v.resolve(index)).stride == 1:
                memory.prefetch(b, v.pointer(wanted, place))
        if buffer in v.registers:
            old = b.slots.get((buffer, at.offset))
            if reducer and old is None:  # under a guard that is never true
                return
            new = b.splat(self.combined(store, old), lanes)
            if old and not store.idle_lanes and not mask.is_full(v.lane.extent if v.lane else 1):
                new = b.select(memory.as_value(b, mask, lanes), new, old)
            b.slots[buffer, at.offset] = new
            return
        if at.stride == 0 and lanes > 1 and reducer:
            terms = b.splat(v.value(store.value), lanes)
            if not mask.is_full(lanes):
                terms = b.select(memory.as_value(b, mask, lanes), terms, identity(reducer, dtype).value)
            total = arithmetic.across_lanes(b, reducer, dtype, terms)

            def update() -> None:
                v.mask = ALL
                new = arithmetic.operate(b, reducer, dtype, v.load(buffer, store.at), total)
                memory.store(b, buffer, v.pointer(buffer, at), arithmetic.to_memory(b, new, dtype), ALL)

            if mask.dynamic:
                return b.branches([(b.any_lane(memory.as_value(b, mask, lanes)), update)])
            return update()
        v.tests, tests = None, v.tests
        old = v.load(buffer, store.at) if reducer else None
        v.tests = tests
        new = arithmetic.to_memory(b, b.splat(self.combined(store, old), lanes), dtype)
        memory.store(
            b,
            buffer,
            v.pointer(buffer, at) if at.stride == 1 or lanes == 1 else v.spread(buffer, at),
            new,
            mask,
        )

    def combined(self, store: Store, old: Value | None) -> Value:
        b, value = self.b, store.value
        if not store.reducer:
            return self.v.value(value)
        assert old is not None
        if self.untested:
            return extremes.untested(b, store.reducer, old, self.term(value))
        if (
            store.reducer == "add"
            and isinstance(value, Op)
            and value.name == "mul"
            and dtypes.is_float(value.dtype)
        ):
            return b.intrinsic("fmuladd", *map(self.v.value, value.args), old)
        return arithmetic.operate(b, store.reducer, value.dtype, old, self.term(value))

    def term(self, e: Expr) -> Value:
        """A reduction's term. On Zen the reducer fills the adders, so the idle multipliers take a sum."""
        match e:
            case Op("abs", (inner,), dtype):
                return arithmetic.operate(self.b, "abs", dtype, self.term(inner))
            case Op("add" | "sub" as name, (Load() as x, Load() as y), "float32" | "float64"):
                if self.b.cpu.has_separate_adders and max(self.v.value(x).lanes, self.v.value(y).lanes) >= 4:
                    return arithmetic.add_by_multiplier(
                        self.b, self.v.value(x), self.v.value(y), name == "sub"
                    )
        return self.v.value(e)
