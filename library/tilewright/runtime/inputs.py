"""Random inputs that suit a computation: indices in range, and roots, logarithms and products defined."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Expr, Load, Op
from tilewright.ir.index import Lookup
from tilewright.ir.program import PrimFunc
from tilewright.runtime.arguments import Array

_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "pow")


@dataclass(frozen=True)
class Recipe:
    """Floats have magnitudes in `floats`, and integers lie in `integers`, both ends included.

    An index takes the lowest `index_share` of its range, or with None is drawn as any integer is.
    """

    floats: tuple[float, float]
    signed: bool = True
    integers: tuple[int, int] = (-128, 255)
    index_share: float | None = 1.0
    whole: bool = False


class Domain:
    """What `func` needs of its inputs, as far as its definitions show."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self.definitions = list(dict.fromkeys(block.definition for block in func.blocks.values()))
        self._values: dict[Buffer, list[Expr]] = {}
        for d in self.definitions:
            self._values.setdefault(d.buffer, []).extend([d.value] if d.init is None else [d.value, d.init])
        nodes = [e for values in self._values.values() for value in values for e in value.walk()]
        self.operations = {e.name for e in nodes if isinstance(e, Op)}
        self.reducers = {d.reducer for d in self.definitions if d.reducer}
        roots = [e.args[0] for e in nodes if isinstance(e, Op) and e.name in _NEED_POSITIVE]
        self.positive = self._sources(roots, sign_only=True)
        self.extents: dict[Buffer, int] = {}
        for atom in {a for e in nodes for index in e.indices for a in index.atoms() if isinstance(a, Lookup)}:
            for buffer in self._sources([atom.value], sign_only=False):
                self.extents[buffer] = min(atom.extent, self.extents.get(buffer, atom.extent))
        self.positive |= self.extents.keys()

    def _sources(self, roots: list[Expr], sign_only: bool) -> set[Buffer]:
        """The buffers that `roots` are made from, or only those that may well make one negative."""
        stack, seen, found = list(roots), set[Expr](), set[Buffer]()
        while stack:
            if (e := stack.pop()) in seen:
                continue
            seen.add(e)
            if isinstance(e, Load):
                found.add(e.buffer)
                stack += self._values.get(e.buffer, ())
            elif not (sign_only and isinstance(e, Op) and _hides_sign(e)):
                stack += e.operands
        return found

    def _longest(self, reducer: str) -> int:
        found = (d for d in self.definitions if d.reducer == reducer)
        return max((math.prod(axis.extent for axis in d.reduce) for d in found), default=1)

    def recipes(self) -> Iterator[Recipe]:
        """From the most searching to the safest. The first that gives a finite reference is used."""
        if "mul" in self.reducers:
            spread = min(0.4, 2 / math.sqrt(self._longest("mul")))
            yield Recipe((1 / (1 + spread), 1 + spread))
        yield Recipe((1 / 8, 1))
        if any(p.dtype in dtypes.INTEGERS and p not in self.extents for p in self.func.inputs):
            yield Recipe((1 / 8, 1), integers=(0, 1))  # a mask
        yield Recipe((1 / 256, 1 / 32), True, (-3, 3), 0.5)
        yield Recipe((1 / 8, 1), False, (0, 1), None)
        yield Recipe((1 / 256, 1 / 32), False, (0, 0), None)
        yield Recipe((1, 2), False, (1, 1), None)

    def whole_recipe(self, like: Recipe) -> Recipe:
        """Small whole numbers, whose sums are exact. For a softmax all are equal: `exp(x - max)` is 1."""
        if "exp" in self.operations and "max" in self.reducers:
            return Recipe((1, 1), False, like.integers, like.index_share, whole=True)
        largest = 2 if self._longest("add") <= 1 << 20 else 1
        integers = (max(like.integers[0], -largest), min(like.integers[1], largest))
        return Recipe((1, largest), like.signed, integers, like.index_share, whole=True)

    def random_signs(self, recipe: Recipe) -> set[Buffer]:
        floats = {p for p in self.func.inputs if dtypes.is_float(p.dtype)}
        return floats - self.positive if recipe.signed else set()

    def draw(self, recipe: Recipe, seed: int) -> list[Array]:
        rng, signed = np.random.default_rng(seed % 2**64), self.random_signs(recipe)
        arrays = []
        for p in self.func.inputs:
            if dtypes.is_float(p.dtype):
                flat = _floats(rng, p, recipe, p in signed)
            else:
                flat = self._integers(rng, p, recipe)
            if self.reducers and self.reducers <= {"min", "max"} and flat.min() < 0:
                # Some stretches are all negative or all positive, so that a start or padding of 0 shows.
                part = flat.size // 8
                flat[:part] = -np.abs(flat[:part])
                flat[flat.size - part :] = np.abs(flat[flat.size - part :])
            arrays.append(flat.astype(dtypes.numpy_dtype(p.dtype), copy=False).reshape(p.shape))
        return arrays

    def _integers(self, rng: np.random.Generator, p: Buffer, recipe: Recipe) -> Array:
        low, high = recipe.integers
        if p in self.extents and recipe.index_share is not None:
            low, high = 0, int((self.extents[p] - 1) * recipe.index_share)
        least, most = map(int, dtypes.limits(p.dtype))
        flat: Array = rng.integers(max(low, least), min(high, most), p.size, np.dtype(p.dtype), True)
        if "mul" in self.reducers and p not in self.extents and p.dtype != "bool":
            flat |= 1  # enough even factors make any product 0
        return flat


def _floats(rng: np.random.Generator, p: Buffer, recipe: Recipe, signed: bool) -> Array:
    low, high = recipe.floats
    flat: Array = rng.random(p.size, np.float64 if p.dtype == "float64" else np.float32)
    flat -= 0.5
    sizes: Array = np.abs(flat) * (2 * (high - low)) + low
    if recipe.whole:
        np.rint(sizes, out=sizes)
    return np.copysign(sizes, flat, out=sizes) if signed else sizes


def _hides_sign(e: Op) -> bool:
    """Whether making the sources positive is needless, or of no help."""
    square = e.name == "mul" and e.args[0] == e.args[1]
    return square or e.name in ("abs", "exp", "sigmoid", "sub", "pow")
