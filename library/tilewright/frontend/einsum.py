"""Einstein summation."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ProgramError
from tilewright.frontend import arrays
from tilewright.frontend.tensor import Axis, Tensor, placeholder, prim_func, reduce_axis
from tilewright.frontend.value import Value
from tilewright.ir.program import PrimFunc

MAX_OPERANDS = 26
Term = tuple[Tensor, list[str]]


def einsum(equation: str, *operands: Any, dtype: object = None) -> PrimFunc:
    """The function that `np.einsum(equation, ...)` computes, for operands given as shapes or as arrays.

    `dtype` is the operands' type: by default an array's own, and float32 for a shape.
    """
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise ProgramError(f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}")
    inputs = [
        placeholder(getattr(x, "shape", x), dtype or getattr(x, "dtype", "float32"), chr(ord("A") + n))
        for n, x in enumerate(operands)
    ]
    return prim_func([*inputs, contract(equation, inputs, "out")], "einsum")


def contract(equation: str, tensors: Sequence[Tensor], name: str = "einsum") -> Tensor:
    """`np.einsum` on tensors. Three or more are contracted in pairs, the cheapest pair first."""
    terms, output = _parse(equation, tensors)
    extents: dict[str, int] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape):
            known = extents.get(label, 1)
            diagonal = x.shape[labels.index(label)]
            if extent != diagonal or (extent != known and 1 not in (extent, known)):
                other = diagonal if extent != diagonal else known
                shown = label if label.isalpha() else "..."
                raise ProgramError(f"einsum {equation!r}: {shown!r} has the extents {other} and {extent}")
            extents[label] = max(known, extent)
    dtype = arrays.result_type(*(x.dtype for x in tensors))
    wide = arrays.accumulator(dtype)

    def labels_of(some: Sequence[Term]) -> list[str]:
        return list(dict.fromkeys(label for _, labels in some for label in labels))

    def product(some: Sequence[Term], kept: list[str], result: str, stage: str) -> Tensor:
        over = {a: reduce_axis(extents[a], a) for a in labels_of(some) if a not in kept}

        def body(*i: Axis) -> Value:
            at = {**dict(zip(kept, i)), **over}
            first, *rest = (arrays.element(x, [at[a] for a in labels]).astype(wide) for x, labels in some)
            return arrays.fold("add", first * rest[0] if rest else first, [*over.values()])

        return arrays.narrowed([extents[a] for a in kept], body, result, stage)

    while len(terms) > 2:
        pair = min(
            itertools.combinations(terms, 2), key=lambda p: math.prod(extents[a] for a in labels_of(p))
        )
        for term in pair:
            terms.remove(term)
        kept = [a for a in labels_of(pair) if a in output or a in labels_of(terms)]
        terms.append((product(pair, kept, wide, "partial"), kept))
    return product(terms, output, dtype, name)


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Term], list[str]]:
    """Each operand's labels and the output's. An ellipsis becomes numbers that count from its right end."""
    if not isinstance(equation, str):
        raise ProgramError(f"einsum starts with an equation such as 'ik,kj->ij', not {equation!r}")
    left, arrow, right = "".join(equation.split()).partition("->")
    texts = left.split(",")

    def refuse(reason: str) -> ProgramError:
        return ProgramError(f"einsum {equation!r}: {reason}")

    def expand(text: str, count: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(str(n) for n in range(count if dots else 0, 0, -1)), *after]

    for text in (*texts, right):
        if not re.fullmatch(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?", text):
            raise refuse(f"{text!r} must be letters, with at most one '...'")
    if len(texts) != len(tensors):
        raise refuse(f"it has {len(texts)} operand(s), but {len(tensors)} are given")
    terms = [(x, expand(text, x.ndim - len(text) + 3)) for x, text in zip(tensors, texts)]
    for (x, labels), text in zip(terms, texts):
        if len(labels) != x.ndim:
            raise refuse(f"{text!r} does not fit the shape {x.shape}")
    counts = Counter(label for _, labels in terms for label in labels)
    batch = sum(label.isdigit() for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(a for a, count in counts.items() if count == 1 and a.isalpha()))
    if batch and "..." not in right:
        raise refuse("the output lacks the operands' '...'")
    output = expand(right, batch)
    for label in output:
        if label not in counts or output.count(label) > 1:
            raise refuse(f"the output's {label!r} is {'repeated' if label in counts else 'in no operand'}")
    return terms, output
