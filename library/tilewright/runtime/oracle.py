"""The cases that a candidate must pass: inputs, and the range of right values for each output element."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer
from tilewright.ir.program import PrimFunc
from tilewright.ir.reference import evaluate
from tilewright.runtime.arguments import Array
from tilewright.runtime.inputs import Domain, Recipe
from tilewright.runtime.tolerance import Tolerance, hides_a_term

_ENOUGH = 0.98  # of the output elements have a finite reference and bound


class Expected:
    """One output. An element whose reference is NaN, or that has no finite bound, may be anything."""

    def __init__(self, buffer: Buffer, value: Array, bound: Array | None) -> None:
        self.name, dtype = buffer.name, dtypes.numpy_dtype(buffer.dtype)
        is_float = dtypes.is_float(buffer.dtype)
        free = np.isnan(value) if bound is None else ~np.isfinite(bound)
        self.low = self.high = np.asarray(value.astype(dtype))
        if bound is not None and is_float:
            self.low, self.high = (np.asarray(end.astype(dtype)) for end in (value - bound, value + bound))
            free |= np.isnan(value)
            if buffer.dtype == "float16":  # it may overflow within the bound
                free |= np.isinf(value)
        elif bound is not None:
            least, most = dtypes.limits(buffer.dtype)
            ends = np.ceil(value - bound), np.floor(value + bound)
            self.low, self.high = (
                np.where(bound > 0, np.clip(end, least, float(most)).astype(dtype), value) for end in ends
            )
            free |= (bound > 0) & (np.abs(ends[1]) + bound > 2**52)
        self.free = free if free.any() else None
        self.informative = 1 - np.count_nonzero(free | np.isinf(self.high) if is_float else free) / value.size
        self.poison = np.asarray(np.nan, dtype) if is_float else np.asarray(~value)
        self._low = _ordered(self.low)
        self._high = self._low if self.high is self.low else _ordered(self.high)

    def fault(self, output: Array) -> str | None:
        found = _ordered(output)
        fine = found == self._low if self._low is self._high else (found >= self._low) & (found <= self._high)
        if fine.all() or (self.free is not None and (fine := fine | self.free).all()):
            return None
        at = tuple(map(int, np.unravel_index(np.argmin(fine), output.shape)))
        low, high = self.low[at].item(), self.high[at].item()
        right = f"{low}" if low == high else f"between {low} and {high}"
        count = output.size - np.count_nonzero(fine)
        return (
            f"{self.name}{list(at)} is {output[at].item()}, not {right}; {count} of {output.size} are wrong"
        )


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Array]
    outputs: Sequence[Expected]

    @property
    def informative(self) -> float:
        return min(float(output.informative) for output in self.outputs)


def make_cases(func: PrimFunc, seed: int) -> list[Case]:
    """A case of real numbers, and one of whole numbers too if a sum is long enough to hide a term."""
    if func.callees:
        raise ProgramError(f"{func.name} calls other functions; check and time those one at a time")
    domain = Domain(func)
    best: tuple[Case, Recipe] | None = None
    for recipe in domain.recipes():
        with contextlib.suppress(IndexError):
            case = _case(domain, recipe, seed)
            if best is None or case.informative > best[0].informative + 0.05:
                best = case, recipe
            if best[0].informative >= _ENOUGH:
                break
    if best is None or not any(output.informative for output in best[0].outputs):
        why = "keep its indices in range" if best is None else "give a finite result"
        raise ProgramError(f"candidates for {func.name} cannot be checked: no inputs were found that {why}")
    cases = [best[0]]
    if any(map(hides_a_term, domain.definitions)):
        with contextlib.suppress(IndexError):
            cases.append(_case(domain, domain.whole_recipe(best[1]), seed + 1))
    return cases


def _case(domain: Domain, recipe: Recipe, seed: int) -> Case:
    inputs = domain.draw(recipe, seed)
    with np.errstate(all="ignore"):
        values = evaluate(domain.func, inputs)
        tolerance = Tolerance(domain.func, values, domain.random_signs(recipe), recipe.whole)
        return Case(inputs, [Expected(p, values[p], tolerance.of(p)) for p in domain.func.outputs])


def _ordered(array: Array) -> Array:
    """`array`, or for half types, which NumPy compares slowly, integers in the same order."""
    if array.dtype.itemsize != 2 or array.dtype.kind in "iu":
        return array
    bits = array.view(np.int16)
    sign = bits >> 15
    return np.asarray(((bits & 0x7FFF) ^ sign) - sign)
