"""One LLVM function as text. Each value is made once, in the outermost scope that has its operands.

That gives common subexpressions and loop-invariant code motion as the text is written, so none of LLVM's
middle end has to run.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ir.expr import Buffer
from tilewright.target.cpu import Cpu

SIZES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}


class Value(NamedTuple):
    """`depth` is the scope that defines it. `known` is its value in every lane, if it is a constant."""

    ref: str
    scalar: str
    lanes: int = 1
    depth: int = 0
    known: float | None = None

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    def __str__(self) -> str:
        return (
            f"{self.scalar} {self.ref}" if self.lanes == 1 else f"<{self.lanes} x {self.scalar}> {self.ref}"
        )


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix(scalar: str, lanes: int) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    name = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}.get(scalar, scalar)
    return name if lanes == 1 else f"v{lanes}{name}"


def constant(value: float, scalar: str, lanes: int = 1) -> Value:
    if scalar in ("float", "double"):
        rounded = struct.unpack("f", struct.pack("f", value))[0] if scalar == "float" else value
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        half = 1 << int(scalar[1:]) - 1
        text = str((int(value) + half) % (2 * half) - half)
    return Value(text if lanes == 1 else f"splat ({scalar} {text})", scalar, lanes, 0, value)


def constants(values: Sequence[int | str], scalar: str) -> Value:
    return Value(f"<{scalar} {f', {scalar} '.join(map(str, values))}>", scalar, len(values))


@functools.cache
def _signature(name: str, scalar: str, lanes: int, count: int) -> tuple[str, str]:
    """An intrinsic's declaration, and a call of it with a gap for each argument."""
    wide = vector_type(scalar, lanes)
    head = f"{wide} @llvm.{name}.{suffix(scalar, lanes)}"
    return f"declare {head}({', '.join([wide] * count)})", f"call {head}({', '.join([wide + ' {}'] * count)})"


Slot = tuple[object, int]


@dataclass
class _Scope:
    label: str
    floor: int  # the innermost scope that may not run at all; nothing that can fault leaves it
    writes: Collection[object] = ()
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    counter: tuple[Value, Value] | None = None  # a loop's step, and where it starts
    cursors: list[tuple[Value, Value, str]] = field(default_factory=list)  # pointer, first value, advance


class Builder:
    """`slots` are values kept in registers across loops and branches, by (buffer, offset)."""

    base: Callable[[Buffer], Value]  # a buffer's address

    def __init__(self, cpu: Cpu, declarations: dict[str, None]) -> None:
        self.cpu, self.declarations = cpu, declarations
        self.scopes = [_Scope("entry", 0)]
        self.cache: dict[Hashable, Value] = {}
        self.slots: dict[Slot, Value] = {}
        self.versions: dict[object, int] = {}
        self.effects = self.count = 0

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def text(self, header: str) -> str:
        return "\n".join([f"{header} #0 {{", "entry:", *self.scopes[0].lines, "}"])

    # Values

    def remember(self, key: Hashable, value: Value, depth: int) -> Value:
        self.cache[key] = value
        self.scopes[depth].keys.append(key)
        return value

    def make(self, text: str, scalar: str, lanes: int, depth: int, key: Hashable = None) -> Value:
        key = key or text
        if (found := self.cache.get(key)) is not None:
            return found
        self.count += 1
        scope = self.scopes[depth]
        scope.lines.append(f"  %v{self.count} = {text}")
        scope.keys.append(key)
        found = self.cache[key] = Value(f"%v{self.count}", scalar, lanes, depth)
        return found

    def read_depth(self, buffer: object, depth: int) -> int:
        """How far out a load from `buffer`, whose operands are ready at `depth`, may be made."""
        depth = max(depth, self.scopes[-1].floor)
        return next((d for d in range(self.depth, depth, -1) if buffer in self.scopes[d].writes), depth)

    def effect(self, text: str, buffer: object = None) -> None:
        self.scopes[-1].lines.append(f"  {text}")
        self.effects += 1
        self.touch([buffer])

    def alloca(self, kind: str) -> Value:
        """Room on the stack. It goes in the entry block, so that it is made once."""
        self.scopes[0].lines.insert(0, f"  {(ref := self.fresh())} = alloca {kind}")
        return Value(ref, "ptr")

    def touch(self, buffers: Collection[object]) -> None:
        for buffer in buffers:
            self.versions[buffer] = self.count = self.count + 1

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.scalar, lanes)
        if (found := self.cache.get(key := (value.ref, lanes))) is not None:
            return found
        wide = vector_type(value.scalar, lanes)
        one = self.make(f"insertelement {wide} poison, {value}, i32 0", value.scalar, lanes, value.depth)
        text = f"shufflevector {one}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.make(text, value.scalar, lanes, value.depth, key)

    def binary(self, name: str, a: Value, b: Value | float, result: str | None = None) -> Value:
        b = b if isinstance(b, Value) else constant(b, a.scalar, a.lanes)
        if a.lanes != b.lanes:
            a, b = (a, self.splat(b, a.lanes)) if b.lanes == 1 else (self.splat(a, b.lanes), b)
        return self.make(f"{name} {a}, {b.ref}", result or a.scalar, a.lanes, max(a.depth, b.depth))

    def compare(self, name: str, a: Value, b: Value | float) -> Value:
        return self.binary(name, a, b, "i1")

    def convert(self, name: str, value: Value, scalar: str, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        if (scalar, lanes) == (value.scalar, value.lanes):
            return value
        return self.make(f"{name} {value} to {vector_type(scalar, lanes)}", scalar, lanes, value.depth)

    def select(self, condition: Value, a: Value, b: Value | float) -> Value:
        b = b if isinstance(b, Value) else constant(b, a.scalar)
        lanes, depth = max(condition.lanes, a.lanes, b.lanes), max(condition.depth, a.depth, b.depth)
        return self.make(
            f"select {condition}, {self.splat(a, lanes)}, {self.splat(b, lanes)}", a.scalar, lanes, depth
        )

    def shuffle(self, a: Value, b: Value | None, order: Sequence[int]) -> Value:
        text = f"shufflevector {a}, {b or f'{a.type} poison'}, {constants(order, 'i32')}"
        return self.make(text, a.scalar, len(order), max(a.depth, b.depth if b else 0))

    def lane(self, value: Value, n: int) -> Value:
        return self.make(f"extractelement {value}, i32 {n}", value.scalar, 1, value.depth)

    def any_lane(self, value: Value) -> Value:
        return (
            self.call(f"llvm.vector.reduce.or.v{value.lanes}i1", "i1", 1, value) if value.lanes > 1 else value
        )

    def with_lane(self, value: Value, n: int, one: Value) -> Value:
        depth = max(value.depth, one.depth)
        return self.make(f"insertelement {value}, {one}, i32 {n}", value.scalar, value.lanes, depth)

    def read(self, buffer: Buffer, pointer: Value, scalar: str, lanes: int, align: int) -> Value:
        text = f"load {vector_type(scalar, lanes)}, {pointer}, align {align}"
        depth = self.read_depth(buffer, pointer.depth)
        return self.make(text, scalar, lanes, depth, (text, self.versions.get(buffer)))

    def call_text(self, name: str, result: str, args: Sequence[Value]) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(arg.type for arg in args)})"] = None
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, scalar: str, lanes: int, *args: Value) -> Value:
        text = self.call_text(name, vector_type(scalar, lanes), args)
        return self.make(text, scalar, lanes, max(arg.depth for arg in args))

    def intrinsic(self, name: str, first: Value, *rest: Value | float) -> Value:
        """`llvm.NAME`, on arguments and a result of one type."""
        scalar, lanes, depth = first.scalar, first.lanes, first.depth
        args = [first]
        for arg in rest:
            args.append(arg := arg if isinstance(arg, Value) else constant(arg, scalar))
            lanes, depth = max(lanes, arg.lanes), max(depth, arg.depth)
        declaration, call = _signature(name, scalar, lanes, len(args))
        self.declarations[declaration] = None
        refs = [arg.ref if arg.lanes == lanes else self.splat(arg, lanes).ref for arg in args]
        return self.make(call.format(*refs), scalar, lanes, depth)

    def offset(self, pointer: Value, element: str, by: Value | int) -> Value:
        if isinstance(by, int):
            if not by:
                return pointer
            return self.make(f"getelementptr {element}, {pointer}, i64 {by}", "ptr", 1, pointer.depth)
        return self.make(
            f"getelementptr {element}, {pointer}, {by}", "ptr", by.lanes, max(pointer.depth, by.depth)
        )

    def walk(self, pointer: Value, element: str, by: Value, scale: int) -> Value:
        """`pointer + by * scale`. Where `by` is a loop's step, that is a pointer which the loop advances."""
        scope = self.scopes[by.depth]
        if scope.counter is None or scope.counter[0] is not by or pointer.depth >= by.depth:
            return self.offset(pointer, element, by if scale == 1 else self.binary("mul", by, scale))
        key, start = (pointer.ref, element, by.ref, scale), scope.counter[1]
        if key not in self.cache:
            skipped = self.binary("mul", start, scale) if start.known is None else int(start.known) * scale
            cursor = self.remember(key, Value(self.fresh(), "ptr", 1, by.depth), by.depth)
            advance = f"getelementptr {element}, {cursor}, i64 {scale}"
            scope.cursors.append((cursor, self.offset(pointer, element, skipped), advance))
        return self.cache[key]

    # Control

    def _scoped(self, scope: _Scope, body: Callable[[], None]) -> _Scope:
        self.scopes.append(scope)
        body()
        for key in self.scopes.pop().keys:
            self.cache.pop(key, None)
        return scope

    def loop(
        self, start: Value, stop: Value, writes: Collection[object], body: Callable[[Value], None]
    ) -> None:
        """Run `body` over `range(start, stop)`, which is not empty. A loop that does nothing is dropped."""
        head, outer, effects, before = self.fresh("loop"), self.scopes[-1], self.effects, dict(self.slots)
        step, inner = Value(self.fresh(), "i64", 1, self.depth + 1), self.depth + 1
        phis = {s: Value(self.fresh(), v.scalar, v.lanes, inner) for s, v in before.items() if s[0] in writes}
        self.slots.update(phis)
        self.touch(writes)
        scope = self._scoped(_Scope(head, outer.floor, writes, counter=(step, start)), lambda: body(step))
        self.touch(writes)
        if self.effects == effects and all(self.slots[slot] is phi for slot, phi in phis.items()):
            self.slots = before
            return
        # `freeze` costs nothing, and hides the steps from LLVM's strength reduction. That work is done here,
        # and doing it again would take half of the compile time.
        moving = [(step, start, f"add {step}, 1"), *scope.cursors]
        edges = [(value, first, f"{value.ref}.next") for value, first, _ in moving]
        edges += [(phi, before[slot], self.slots[slot].ref) for slot, phi in phis.items()]
        lines = [f"  br label %{head}", f"{head}:"]
        for phi, first, then in edges:
            lines.append(
                f"  {phi.ref} = phi {phi.type} [{first.ref}, %{outer.label}], [{then}, %{scope.label}]"
            )
        lines += scope.lines
        for value, _, advance in moving:
            lines += [f"  {value.ref}.moved = {advance}", f"  {value.ref}.next = freeze {value}.moved"]
        lines.append(f"  %{head}.more = icmp ne {step}.next, {stop.ref}")
        outer.lines += [*lines, f"  br i1 %{head}.more, label %{head}, label %{head}.end", f"{head}.end:"]
        outer.label = f"{head}.end"
        self.slots = {
            slot: v._replace(depth=self.depth) if v.depth > self.depth else v
            for slot, v in self.slots.items()
        }

    def branches(self, arms: Sequence[tuple[Value | None, Callable[[], None]]]) -> None:
        """Run the first arm whose condition holds, if any. None always holds."""
        end, outer, before = self.fresh("join"), self.scopes[-1], self.slots
        exits: list[tuple[str, dict[Slot, Value]]] = []
        lines: list[str] = []
        label, effects = outer.label, self.effects
        for condition, body in arms:
            arm, self.slots = self.fresh("arm"), dict(before)
            scope = self._scoped(_Scope(arm, self.depth + 1), body)
            exits.append((scope.label, self.slots))
            label = f"{arm}.else"
            jump = f"{condition}, label %{arm}, label %{label}" if condition else f"label %{arm}"
            lines += [f"  br {jump}", f"{arm}:", *scope.lines, f"  br label %{end}", f"{label}:"]
        self.slots = dict(before)
        changed = {s: v for _, slots in exits for s, v in slots.items() if before.get(s) is not v}
        if self.effects == effects and not changed:
            return
        falls_through = arms[-1][0] is not None
        exits += [(label, before)] * falls_through
        outer.lines += [*lines, f"  br label %{end}" if falls_through else "  unreachable", f"{end}:"]
        outer.label = end
        for slot, like in changed.items():
            sources = ", ".join(
                f"[{slots[slot].ref if slot in slots else 'undef'}, %{at}]" for at, slots in exits
            )
            self.slots[slot] = phi = Value(self.fresh(), like.scalar, like.lanes, self.depth)
            outer.lines.append(f"  {phi.ref} = phi {like.type} {sources}")
