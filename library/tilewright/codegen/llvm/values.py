"""Indices, conditions and values at one point of a kernel.

Unrolled loops are Python integers here, the vector loop is the lanes, and other loops are LLVM values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.codegen.llvm import arithmetic, memory
from tilewright.codegen.llvm.arithmetic import held_as, stored_as
from tilewright.codegen.llvm.builder import Builder, Value, constant, constants
from tilewright.codegen.llvm.memory import ALL, NONE, Mask
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, IndexValue, Load, Op, Select
from tilewright.ir.index import Atom, Div, Index, Lookup, Min, Mod, Terms, Var, const

MAX_SHUFFLED_STRIDE = 4
MIN_TRANSPOSED = 3


class Resolved(NamedTuple):
    """`terms + offset + stride * lane`. No stride: the lane is somewhere inside the terms."""

    terms: Terms
    offset: int
    stride: int | None


class Values:
    """`base` gives a buffer's address, and `status` the place where a bad index is reported."""

    def __init__(self, b: Builder, base: Callable[[Buffer], Value], status: Value) -> None:
        self.b, self.base, self.status = b, base, status
        b.base = base
        self.known: dict[Var, int] = {}
        self.running: dict[Var, Value] = {}
        self.unrolled: list[Var] = []
        self.registers: set[Buffer] = set()
        self.lane: Var | None = None
        self.lanes = 1
        self.mask = ALL
        self.tests: tuple[Index, ...] | None = ()  # what the mask comes from, unless that is more than tests
        self.memo: dict[tuple[int, Mask], Value] = {}
        self._paddings: dict[tuple[object, ...], Mask] = {}  # of `dynamic`, only its presence still holds

    # Indices

    def resolve(self, index: Index) -> Resolved:
        known, lane = self.known, self.lane
        terms: list[tuple[Atom, int]] = []
        offset, stride = index.const, 0
        for atom, c in index.terms:
            if type(atom) is Var:
                if atom in known:
                    offset += c * known[atom]
                elif atom is lane:
                    stride = c
                else:
                    terms.append((atom, c))
            elif not atom.vars.isdisjoint(known):
                return self.resolve(index.substitute({v: const(known[v]) for v in index.vars if v in known}))
            elif lane in atom.vars:
                rest = index.substitute({v: const(known[v]) for v in index.vars if v in known})
                return Resolved(rest.terms, rest.const, None) if rest is index else self.resolve(rest)
            else:
                terms.append((atom, c))
        return Resolved(tuple(terms), offset, stride)

    def index(self, index: Index) -> Value:
        """An `i64`, or a vector of `i32` where the range allows."""
        terms, offset, stride = self.resolve(index)
        if stride and self.lane:
            terms = (*terms, (self.lane, stride))
        return self._sum(terms, offset)

    def _sum(self, terms: Terms, offset: int) -> Value:
        b, total = self.b, None
        parts = sorted(((self._atom(atom), c) for atom, c in terms), key=lambda p: (p[0].lanes, p[0].depth))
        reach = abs(offset) + sum(abs(c) * max(-atom.lo, atom.hi, self.lanes) for atom, c in terms)
        for part, c in parts:
            if part.lanes > 1:
                scalar = "i32" if reach < 1 << 31 else "i64"
                part, total = _resized(b, part, scalar), total and _resized(b, total, scalar)
            part = part if c == 1 else b.binary("mul", part, c)
            total = b.binary("add", total, part) if total else part
        return (
            constant(offset, "i64") if total is None else b.binary("add", total, offset) if offset else total
        )

    def _atom(self, atom: Atom) -> Value:
        b = self.b
        match atom:
            case Var():
                return constants(range(self.lanes), "i32") if atom is self.lane else self.running[atom]
            case Div(of, by) | Mod(of, by):
                value, name = self.index(of), "floordiv" if isinstance(atom, Div) else "floormod"
                value = _resized(b, value, "i64") if by >= 1 << 31 else value
                return arithmetic.operate(
                    b, name, "uint64" if of.lo >= 0 else "int64", value, constant(by, value.scalar)
                )
            case Min(first, second):
                x, y = self.index(first), self.index(second)
                narrow = max(x.lanes, y.lanes) > 1 and max(-atom.lo, first.hi, second.hi) < 1 << 31
                return b.intrinsic("smin", *(_resized(b, v, "i32" if narrow else "i64") for v in (x, y)))
        assert isinstance(atom, Lookup)
        self.memo, memo = {}, self.memo
        value = arithmetic.cast(b, self.value(atom.value), atom.value.dtype, "int64")
        self.memo = memo
        bad = b.compare("icmp uge", value, atom.extent)
        on = memory.as_value(b, self.mask, self.lanes)
        raised = b.any_lane(b.binary("and", bad, on))
        if ("checked", raised.ref) not in b.cache:
            b.branches([(raised, lambda: b.effect(f"store i32 1, {self.status}"))])
            b.remember(("checked", raised.ref), raised, b.depth)
        return b.select(bad, constant(0, "i64"), value)

    def pointer(self, buffer: Buffer, at: Resolved) -> Value:
        """The address for lane 0, or of each lane where they are not evenly spaced."""
        b, element = self.b, stored_as(buffer.dtype)
        uniform, varying = at.terms, None
        if at.stride is None:
            uniform = tuple(term for term in at.terms if self.lane not in term[0].vars)
            varying = tuple(term for term in at.terms if self.lane in term[0].vars)
        if (pointer := b.cache.get((buffer, uniform))) is None:
            pointer = self.base(buffer)
            for part, c in sorted(((self._atom(atom), c) for atom, c in uniform), key=lambda p: p[0].depth):
                pointer = b.walk(pointer, element, part, c)
            if not Index(uniform, 0).lookups():
                b.remember((buffer, uniform), pointer, pointer.depth)
        pointer = b.offset(pointer, element, at.offset)
        return b.offset(pointer, element, self._sum(varying, 0)) if varying else pointer

    def spread(self, buffer: Buffer, at: Resolved) -> Value:
        """The address of each lane."""
        if at.stride is not None and self.lane:
            at = Resolved((*at.terms, (self.lane, at.stride)), at.offset, None)
        return self.pointer(buffer, at)

    # Conditions

    def fixed(self, test: Index) -> int | None:
        """The lanes for which `test >= 0`, as bits, if that is known now."""
        terms, offset, stride = self.resolve(test)
        if not terms and not stride:
            return -(offset >= 0)
        rest, lane = Index(terms, offset), self.lane
        if stride is not None:
            ends = (0, stride * (lane.extent - 1 if lane else 0))
            if rest.lo + min(ends) >= 0 or rest.hi + max(ends) < 0:
                return -(rest.lo + min(ends) >= 0)
        if lane and rest.vars <= {lane} and not rest.lookups():
            return sum(
                1 << n for n in range(lane.extent) if rest.evaluate({lane: n}) + (stride or 0) * n >= 0
            )
        return None

    def holds(self, test: Index) -> Mask:
        bits = self.fixed(test)
        return Mask(-1, self.b.compare("icmp sge", self.index(test), 0)) if bits is None else Mask(bits)

    def condition(self, e: Expr) -> Mask:
        match e:
            case Holds(test):
                return self.holds(test)
            case Const(value):
                return ALL if value else NONE
            case Op("and", (first, second)):
                return memory.both(self.b, self.condition(first), self.condition(second))
            case Op("not", (inner,)):
                return self._negated(self.condition(inner))
            case Op("or", (first, second)):
                neither = (self._negated(self.condition(part)) for part in (first, second))
                return self._negated(memory.both(self.b, *neither))
        return Mask(-1, self.value(e))

    def _negated(self, mask: Mask) -> Mask:
        if mask.dynamic is None or not mask.bits:
            return Mask(~mask.bits)
        return Mask(-1, self.b.binary("xor", memory.as_value(self.b, mask, self.lanes), -1))

    def vanishes(self, e: Expr) -> bool:
        """Whether a product is known to have a structural zero among its factors."""
        match e:
            case Const(value):
                return value == 0
            case Op("mul") | Cast():
                return any(map(self.vanishes, e.operands))
            case Select(condition, then, otherwise) if not condition.loads:
                key = condition, self.lane, *map(self.known.get, condition.vars)
                if (mask := self._paddings.get(key)) is None:
                    mask = self._paddings[key] = self.condition(condition)
                if not mask.bits & self.mask.bits:
                    return self.vanishes(otherwise)
                return mask.dynamic is None and not ~mask.bits & self.mask.bits and self.vanishes(then)
        return False

    # Values

    def value(self, e: Expr) -> Value:
        """A scalar if it is the same in all lanes. `memo` must be cleared whenever the point moves."""
        key = id(e), self.mask
        if (found := self.memo.get(key)) is None:
            found = self.memo[key] = self._value(e)
        return found

    def _value(self, e: Expr) -> Value:
        b = self.b
        match e:
            case Load(buffer, (at,)):
                return self.load(buffer, at)
            case Holds() | Op("and" | "or" | "not", _, "bool"):
                return memory.as_value(b, self.condition(e), self.lanes)
            case Op(name, args):
                return arithmetic.operate(b, name, args[0].dtype, *map(self.value, args))
            case Const(value, dtype):
                return constant(value, held_as(dtype))
            case Cast(value, dtype):
                return arithmetic.cast(b, self.value(value), value.dtype, dtype)
            case IndexValue(of, dtype):
                found = self.index(of)
                return arithmetic.cast(b, found, f"int{found.scalar[1:]}", dtype)
        assert isinstance(e, Select)
        chosen, outer, tests = self.condition(e.condition), self.mask, self.tests
        sides = []
        for side, mask in ((e.then, chosen), (e.otherwise, None)):
            mask = mask or (self._negated(chosen) if side.loads or not chosen.dynamic else ALL)
            self.mask, self.tests = memory.both(b, outer, mask), None
            if self.mask.bits:
                sides.append(self.value(side))
        self.mask, self.tests = outer, tests
        return b.select(memory.as_value(b, chosen, self.lanes), *sides) if len(sides) == 2 else sides[0]

    def load(self, buffer: Buffer, index: Index) -> Value:
        b, at, mask, lanes = self.b, self.resolve(index), self.mask, self.lanes
        if buffer in self.registers:
            return b.slots[buffer, at.offset]
        if at.stride == 0:
            pointer, span = self.pointer(buffer, at), Index(at.terms, at.offset)
            if mask.dynamic and (span.lo < 0 or span.hi >= buffer.size):
                pointer = b.select(b.any_lane(memory.as_value(b, mask, lanes)), pointer, self.base(buffer))
            raw = memory.load(b, buffer, pointer, 1, ALL)
        elif at.stride == 1:
            raw = memory.load(b, buffer, self.pointer(buffer, at), lanes, self.needed(buffer, at, lanes))
        elif at.stride and (column := self._column(buffer, index, at)):
            raw = column
        elif (
            at.stride
            and abs(at.stride) <= MAX_SHUFFLED_STRIDE
            and (not mask.dynamic or mask.dynamic.lanes == 1)
        ):
            raw = memory.load_strided(b, buffer, self.pointer(buffer, at), at.stride, lanes, mask)
        else:
            raw = memory.load(b, buffer, self.spread(buffer, at), lanes, mask)
        return arithmetic.from_memory(b, raw, buffer.dtype)

    def needed(self, buffer: Buffer, at: Resolved, count: int) -> Mask:
        """The mask for loading `count` elements. Only x86's are cheap: elsewhere, none if all exist."""
        if self.b.cpu.arch == "x86_64":
            return self.mask
        span = Index(at.terms, at.offset)
        return ALL if span.lo >= 0 and span.hi + count <= buffer.size else self.mask

    def _column(self, buffer: Buffer, index: Index, at: Resolved) -> Value | None:
        """A strided vector, where an unrolled loop walks along the rows: load them whole, and transpose."""
        b, lanes, lane = self.b, self.lanes, self.lane
        along = next((v for v in reversed(self.unrolled) if index.coefficient(v) == 1), None)
        if (
            along is None
            or along.extent < max(MIN_TRANSPOSED, lanes // 4)
            or self.tests is None
            or self.mask.dynamic
        ):
            return None
        assert lane is not None and at.stride is not None
        step = self.known[along]
        first, cells = step - step % lanes, []
        for column in range(first, min(first + lanes, along.extent)):
            self.known[along], bits = column, (1 << lane.extent) - 1
            for test in self.tests:
                if along in test.vars or lane in test.vars:
                    if (fixed := self.fixed(test)) is None:
                        self.known[along] = step
                        return None
                    bits &= fixed
            cells.append(bits)
        self.known[along] = step
        corner = self.pointer(buffer, at._replace(offset=at.offset - step + first))
        key = "column", corner.ref, at.stride, tuple(cells), b.versions.get(buffer)
        if (key, step) not in b.cache:
            element, rows = stored_as(buffer.dtype), []
            for row in range(lanes):
                wanted = sum(1 << n for n, bits in enumerate(cells) if bits >> row & 1)
                start = b.offset(corner, element, row * at.stride)
                rows.append(
                    memory.load(b, buffer, start, lanes, Mask(wanted))
                    if wanted
                    else constant(0, element, lanes)
                )
            for n, value in enumerate(memory.transpose(b, rows, dtypes.itemsize(buffer.dtype))):
                b.remember((key, first + n), value, value.depth)
        return b.cache[key, step]


def _resized(b: Builder, value: Value, scalar: str) -> Value:
    if value.known is not None:
        return constant(value.known, scalar, value.lanes)
    return b.convert("sext" if scalar == "i64" else "trunc", value, scalar)
