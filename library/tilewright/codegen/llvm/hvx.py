"""Moving data in HVX vectors. For a short or masked vector LLVM would read a whole one, past a buffer's end.

An aligned vector lies in one page. So the two that hold the first and the last byte wanted are safe to
touch, and rotating them by the address gives the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.llvm.builder import SIZES, Builder, Value, constant, constants
from tilewright.ir.expr import Buffer

BYTES, WORDS = 128, 32
_SINK = Value("@tw_sink", "ptr")  # where lanes that are off load and store


def is_partial(scalar: str, lanes: int) -> bool:
    return 1 < lanes < BYTES // SIZES[scalar]


def _call(b: Builder, name: str, *args: Value) -> Value:
    return b.call(f"llvm.hexagon.V6.{name}.128B", "i32", WORDS, *args)


def _words(b: Builder, value: Value) -> Value:
    """`value`, and zeros after it, as one register."""
    lanes = BYTES // SIZES[value.scalar]
    if value.lanes < lanes:
        value = b.shuffle(
            value, constant(0, value.scalar, value.lanes), [min(n, value.lanes) for n in range(lanes)]
        )
    return b.convert("bitcast", value, "i32", WORDS)


def _blocks(
    b: Builder, buffer: Buffer, pointer: Value, size: int, on: list[int], certain: bool
) -> tuple[Value, list[Value]]:
    """The address, and the aligned vectors of the end lanes. Unless `certain`, those may be off."""
    address = b.convert("ptrtoint", pointer, "i32")
    ends = [b.binary("add", address, on[0] * size), b.binary("add", address, (on[-1] + 1) * size - 1)]
    if not certain:
        low = b.convert("ptrtoint", b.base(buffer), "i32")
        high = b.binary("add", low, buffer.nbytes - 1)
        ends = [b.intrinsic("umin", b.intrinsic("umax", end, low), high) for end in ends]
    return address, [b.convert("inttoptr", b.binary("and", end, -BYTES), "ptr") for end in ends]


def _places(b: Builder, pointers: Value, on: list[int], dynamic: Value | None) -> list[Value]:
    """Each lane's address. HVX gathers and scatters only within VTCM."""
    if dynamic:
        b.declarations[f"{_SINK.ref} = internal global i64 0"] = None
        pointers = b.select(dynamic, pointers, _SINK)
    return [b.lane(pointers, n) for n in on]


def load(
    b: Builder, buffer: Buffer, pointer: Value, like: Value, on: list[int], dynamic: Value | None
) -> Value:
    """A value of `like`'s type, with the lanes `on` for which `dynamic` holds. The others hold anything."""
    scalar, lanes = like.scalar, like.lanes
    if pointer.lanes > 1:
        for n, place in zip(on, _places(b, pointer, on, dynamic)):
            like = b.with_lane(like, n, b.read(buffer, place, scalar, 1, SIZES[scalar]))
        return like
    address, blocks = _blocks(b, buffer, pointer, SIZES[scalar], on, not dynamic)
    low, high = (b.read(buffer, block, "i32", WORDS, BYTES) for block in blocks)
    whole = b.convert("bitcast", _call(b, "valignb", high, low, address), scalar, BYTES // SIZES[scalar])
    return whole if whole.lanes == lanes else b.shuffle(whole, None, range(lanes))


def store(
    b: Builder, buffer: Buffer, pointer: Value, value: Value, on: list[int], dynamic: Value | None
) -> None:
    size = SIZES[value.scalar]
    if pointer.lanes > 1:
        for n, place in zip(on, _places(b, pointer, on, dynamic)):
            b.effect(f"store {b.lane(value, n)}, {place}", buffer)
        return
    kept, zero = constants([-(n // size in on) for n in range(BYTES)], "i8"), constant(0, "i32", WORDS)
    kept = _words(b, kept)
    if dynamic and dynamic.lanes == 1:
        kept = b.binary("and", kept, b.convert("sext", dynamic, "i32"))
    elif dynamic:
        kept = b.binary("and", kept, _words(b, b.convert("sext", dynamic, f"i{8 * size}")))
    address, blocks = _blocks(b, buffer, pointer, size, on, not dynamic)
    rotated = _call(b, "vlalignb", *[_words(b, value)] * 2, address)
    for block, halves in zip(blocks, ((kept, zero), (zero, kept))):
        chosen = _call(b, "vlalignb", *halves, address)
        predicate = b.call("llvm.hexagon.V6.vandvrt.128B", "i1", BYTES, chosen, constant(-1, "i32"))
        text = b.call_text("llvm.hexagon.V6.vS32b.qpred.ai.128B", "void", [predicate, block, rotated])
        b.effect(text, buffer)


def transpose(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Each round interleaves the first half of the rows with the second, a pair at a time."""
    count, scalar = len(rows), rows[0].scalar
    bits, cell = f"i{8 * SIZES[scalar]}", f"i{8 * BYTES // count}"  # narrower elements fill a cell each
    rows = [_words(b, b.convert("zext", b.convert("bitcast", row, bits), cell)) for row in rows]
    for _ in range(count.bit_length() - 1):
        pairs = [
            b.call("llvm.hexagon.V6.vshuffvdd.128B", "i32", 2 * WORDS, y, x, constant(-BYTES // count, "i32"))
            for x, y in zip(rows, rows[count // 2 :])
        ]
        rows = [_call(b, half, pair) for pair in pairs for half in ("lo", "hi")]
    cells = (b.convert("bitcast", row, cell, count) for row in rows)
    return [b.convert("bitcast", b.convert("trunc", row, bits), scalar) for row in cells]
