"""Loads and stores of scalars and vectors, under masks. A lane that is off never touches memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.codegen.llvm import hvx, neon
from tilewright.codegen.llvm.arithmetic import stored_as
from tilewright.codegen.llvm.builder import Builder, Value, constant, constants, suffix, vector_type
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer

_BYTE_LANES = 16  # x86 shuffles are cheapest within, or between, groups of this many bytes


class Mask(NamedTuple):
    """The lanes that are on: those in `bits` (lowest first, -1 for all) for which `dynamic` is true too."""

    bits: int = -1
    dynamic: Value | None = None

    def is_full(self, lanes: int) -> bool:
        return self.dynamic is None and ~self.bits & (1 << lanes) - 1 == 0

    def on(self, lanes: int) -> list[int]:
        return [n for n in range(lanes) if self.bits >> n & 1]


ALL, NONE = Mask(), Mask(0)


def both(b: Builder, first: Mask, second: Mask) -> Mask:
    x, y = first.dynamic, second.dynamic
    return Mask(first.bits & second.bits, b.binary("and", x, y) if x and y else x or y)


def as_value(b: Builder, mask: Mask, lanes: int) -> Value:
    """As `i1`s: a scalar where the lanes all agree."""
    if Mask(mask.bits).is_full(lanes):
        return mask.dynamic or constant(1, "i1")
    fixed = constants([mask.bits >> n & 1 for n in range(lanes)], "i1") if lanes > 1 else constant(0, "i1")
    return b.binary("and", mask.dynamic, fixed) if mask.dynamic else fixed


def _key(b: Builder, buffer: Buffer, pointer: Value, lanes: int, mask: Mask) -> tuple[object, ...]:
    return pointer.ref, lanes, ALL if mask.is_full(lanes) else mask, b.versions.get(buffer)


def _in_parts(b: Builder, pointer: Value, scalar: str, lanes: int, mask: Mask) -> str | None:
    """The architecture, if it makes this access in its own way."""
    whole = pointer.lanes == 1 and mask.is_full(lanes)
    if b.cpu.arch == "hexagon":
        return "hexagon" if lanes > 1 and (not whole or hvx.is_partial(scalar, lanes)) else None
    fixed = pointer.lanes == 1 and not mask.dynamic and not whole and len(mask.on(lanes)) > 1
    return "aarch64" if b.cpu.arch == "aarch64" and fixed else None


def load_parts(b: Builder, buffer: Buffer, pointer: Value, like: Value, mask: Mask) -> Value | None:
    """A masked load of `like`'s type, where LLVM's own would be slow or unsafe."""
    match _in_parts(b, pointer, like.scalar, like.lanes, mask):
        case "hexagon":
            return hvx.load(b, buffer, pointer, like, mask.on(like.lanes), mask.dynamic)
        case "aarch64":
            return neon.load(b, buffer, pointer, like, mask.on(like.lanes))
    return None


def load(b: Builder, buffer: Buffer, pointer: Value, lanes: int, mask: Mask) -> Value:
    """Consecutive elements from a scalar `pointer`, or one for each of its lanes. Lanes off hold junk."""
    scalar, align = stored_as(buffer.dtype), dtypes.itemsize(buffer.dtype)
    key, wide, depth = _key(b, buffer, pointer, lanes, mask), vector_type(scalar, lanes), pointer.depth
    if (found := b.cache.get(key)) is not None:
        return found
    if parts := load_parts(b, buffer, pointer, constant(0, scalar, lanes), mask):
        return parts
    if pointer.lanes == 1 and mask.is_full(lanes):
        text = f"load {wide}, {pointer}, align {align}"
    else:
        on = b.splat(as_value(b, mask, lanes), lanes)
        kind, depth = "gather" if pointer.lanes > 1 else "load", max(depth, on.depth)
        name = f"llvm.masked.{kind}.{suffix(scalar, lanes)}.{suffix('ptr', pointer.lanes)}"
        text = b.call_text(name, wide, [pointer, on, constant(0, scalar, lanes)])
    return b.make(text, scalar, lanes, b.read_depth(buffer, depth), key)


def load_strided(b: Builder, buffer: Buffer, pointer: Value, stride: int, lanes: int, mask: Mask) -> Value:
    """Every `stride`th element, picked out of a few whole vectors."""
    scalar, first = stored_as(buffer.dtype), min(0, stride * (lanes - 1))
    places = [stride * lane - first for lane in range(lanes)]
    on = [place for lane, place in enumerate(places) if mask.bits >> lane & 1]
    result = None
    for start in range(0, max(places) + 1, lanes):
        bits = sum(1 << n for n in range(lanes) if min(on) <= start + n <= max(on))
        if bits:
            part = load(b, buffer, b.offset(pointer, scalar, first + start), lanes, Mask(bits, mask.dynamic))
            order = [p - start if start <= p < start + lanes else lanes + n for n, p in enumerate(places)]
            result = b.shuffle(part, result or part, order)
    assert result is not None
    return result


def store(b: Builder, buffer: Buffer, pointer: Value, value: Value, mask: Mask) -> None:
    lanes = value.lanes
    if (arch := _in_parts(b, pointer, value.scalar, lanes, mask)) == "hexagon":
        hvx.store(b, buffer, pointer, value, mask.on(lanes), mask.dynamic)
    elif arch:
        neon.store(b, buffer, pointer, value, mask.on(lanes))
    elif pointer.lanes == 1 and mask.is_full(lanes):
        b.effect(f"store {value}, {pointer}, align {dtypes.itemsize(buffer.dtype)}", buffer)
    elif pointer.lanes == 1 and not mask.dynamic and (on := mask.bits & (1 << lanes) - 1).bit_count() == 1:
        # LLVM would make this a scalar store too, but of the type before a truncation, which is too wide.
        one = b.lane(value, on.bit_length() - 1)
        store(b, buffer, b.offset(pointer, value.scalar, on.bit_length() - 1), one, ALL)
    else:
        kind = "scatter" if pointer.lanes > 1 else "store"
        name = f"llvm.masked.{kind}.{suffix(value.scalar, lanes)}.{suffix('ptr', pointer.lanes)}"
        b.effect(
            b.call_text(name, "void", [value, pointer, b.splat(as_value(b, mask, lanes), lanes)]), buffer
        )
    b.remember(_key(b, buffer, pointer, lanes, mask), value, b.depth)


def prefetch(b: Builder, pointer: Value) -> None:
    """Ask for a line of data to be read into every level of cache. It cannot fault."""
    if (key := ("prefetched", pointer.ref)) not in b.cache:
        b.effect(b.call_text("llvm.prefetch.p0", "void", [pointer, *(constant(n, "i32") for n in (0, 3, 1))]))
        b.remember(key, pointer, b.depth)


def store_interleaved(
    b: Builder, buffer: Buffer, pointer: Value, parts: Sequence[Value], masks: Sequence[int]
) -> None:
    """Store lane 0 of every part, then lane 1 of every part, and so on. Each part has its own lanes on."""
    lanes, count = parts[0].lanes, len(parts)
    pairs = [b.shuffle(parts[n], parts[min(n + 1, count - 1)], range(2 * lanes)) for n in range(0, count, 2)]
    for start in range(0, count * lanes, lanes):
        cells = [divmod(place, count) for place in range(start, start + lanes)]
        if bits := sum((masks[part] >> lane & 1) << n for n, (lane, part) in enumerate(cells)):
            mixed = b.shuffle(pairs[0], pairs[-1], [part * lanes + lane for lane, part in cells])
            store(b, buffer, b.offset(pointer, mixed.scalar, start), mixed, Mask(bits))


@functools.cache
def _network(size: int, group: int) -> tuple[list[list[tuple[int, int, tuple[int, ...]]]], list[int]]:
    """Stages of two-input shuffles that transpose `size` vectors, and which result each column is."""
    rows = [[(row, column) for column in range(size)] for row in range(size)]
    stages = []
    for gap in (1 << n for n in range(size.bit_length() - 1)):
        stage = []
        for row in range(size):
            upper = bool(row & gap)
            if gap < group:  # interleave runs of `gap` elements, within each group
                starts = [
                    g + upper * group // 2 + r
                    for g in range(0, size, group)
                    for r in range(0, group // 2, gap)
                ]
                order = [side + start + n for start in starts for side in (0, size) for n in range(gap)]
            else:  # the even groups of both, or the odd ones
                order = [
                    start + n for start in range(upper * group, 2 * size, 2 * group) for n in range(group)
                ]
            stage.append((row & ~gap, row | gap, tuple(order)))
        rows = [[(rows[a] + rows[c])[n] for n in order] for a, c, order in stage]
        stages.append(stage)
    return stages, [rows.index([(row, column) for row in range(size)]) for column in range(size)]


def transpose(b: Builder, rows: Sequence[Value], itemsize: int) -> list[Value]:
    if b.cpu.arch == "hexagon":
        return hvx.transpose(b, rows)
    stages, places = _network(len(rows), min(len(rows), _BYTE_LANES // itemsize))
    for stage in stages:
        rows = [b.shuffle(rows[a], rows[c], order) for a, c, order in stage]
        if rows[0].scalar in ("float", "double") and b.cpu.arch == "x86_64":
            # LLVM would search all the stages together for better shuffles, slowly, and find none.
            rows = [b.intrinsic("arithmetic.fence", row) for row in rows]
    return [rows[place] for place in places]
