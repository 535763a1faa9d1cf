"""Parts of vectors on AArch64, which has no masks: as a few wide pieces, where LLVM would go lane by lane."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.codegen.llvm.builder import SIZES, Builder, Value
from tilewright.ir.expr import Buffer

_MAX_PIECE = 8


def _pieces(on: list[int], size: int) -> Iterator[tuple[int, int]]:
    """The first lane and the length of each run that is one lane of some wider type."""
    rest = set(on)
    while rest:
        first, count = min(rest), _MAX_PIECE // size
        while first % count or not rest.issuperset(range(first, first + count)):
            count //= 2
        rest.difference_update(range(first, first + count))
        yield first, count


def load(b: Builder, buffer: Buffer, pointer: Value, like: Value, on: list[int]) -> Value:
    """`like`, with the lanes `on` loaded."""
    value, size = like, SIZES[like.scalar]
    for first, count in _pieces(on, size):
        piece = b.read(buffer, b.offset(pointer, like.scalar, first), f"i{8 * size * count}", 1, 1)
        value = b.with_lane(
            b.convert("bitcast", value, piece.scalar, like.lanes // count), first // count, piece
        )
    return b.convert("bitcast", value, like.scalar, like.lanes)


def store(b: Builder, buffer: Buffer, pointer: Value, value: Value, on: list[int]) -> None:
    size = SIZES[value.scalar]
    for first, count in _pieces(on, size):
        wide = b.convert("bitcast", value, f"i{8 * size * count}", value.lanes // count)
        b.effect(
            f"store {b.lane(wide, first // count)}, {b.offset(pointer, value.scalar, first)}, align 1", buffer
        )
