"""The limits on a script, all far above real use."""

from __future__ import annotations

from tilewright.errors import ProgramError

LIMITS = {
    "characters in a script": 1_000_000,
    "levels in an expression": 200,
    "terms in an index": 1_000,
    "operations in a computed index": 1_000,
    "nested loops": 128,
    "unrolled copies of a block": 4096,
    "dimensions in a buffer": 16,
    "axes in a block": 32,
    "elements in a buffer or steps in a loop": 1 << 40,
    "blocks that write one buffer": 64,
    "items in a tuple": 10_000,
}


def limit(what: str, amount: int) -> None:
    if amount > LIMITS[what]:
        raise ProgramError(f"there are more than {LIMITS[what]:,} {what}")
