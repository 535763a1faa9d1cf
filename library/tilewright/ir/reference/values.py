"""Values over a box of points, as arrays with a dimension for each axis, of length 1 where they ignore it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, IndexValue, Load, Op, Select
from tilewright.ir.index import Index, Lookup, Var
from tilewright.ir.reference.operations import FUNCTIONS, to_integer

Array = NDArray[Any]
Box = dict[Var, range]
CHUNK = 1 << 16


@dataclass
class Memory:
    """The buffers that are known so far, each contiguous and of the type that it is computed in."""

    precise: bool
    arrays: dict[Buffer, Array] = field(default_factory=dict)

    def held(self, dtype: str) -> str:
        return "float64" if self.precise and dtypes.is_float(dtype) else dtypes.arithmetic(dtype)

    def rounded(self, value: Any, dtype: str) -> Array:
        return np.asarray(value).astype(dtypes.numpy_dtype(dtype)).astype(self.held(dtype), copy=False)


def boxes(steps: dict[Var, int]) -> Iterator[Box]:
    for corner in itertools.product(*(range(0, var.extent, step) for var, step in steps.items())):
        yield {var: range(at, min(at + steps[var], var.extent)) for var, at in zip(steps, corner)}


def chunks(axes: Sequence[Var]) -> Iterator[Box]:
    """Boxes of at most `CHUNK` points that cover `axes`, whole along the last ones."""
    steps, room = dict.fromkeys(axes, 1), CHUNK
    for axis in reversed(axes):
        steps[axis] = min(axis.extent, room)
        room //= steps[axis]
    return boxes(steps)


def coordinates(box: Box) -> dict[Var, Array]:
    return dict(zip(box, np.ix_(*(np.arange(span.start, span.stop) for span in box.values()))))


class Evaluator:
    """Both sides of a select are computed, with indices clipped. A bad lookup counts only if it is chosen."""

    def __init__(self, memory: Memory, box: Box) -> None:
        self.memory, self.box, self.at = memory, box, coordinates(box)
        self.values: dict[int, Any] = {}
        self.faults: dict[int, Any] = {}
        self.complaint = ""

    def __call__(self, e: Expr) -> Array:
        value = np.asarray(self.value(e))
        if np.any(self.faults.get(id(e), False)):
            raise IndexError(self.complaint)
        return value if value.ndim else value.reshape((1,) * len(self.box))

    def value(self, e: Expr) -> Any:
        if id(e) in self.values:
            return self.values[id(e)]
        operands = list(map(self.value, e.operands))
        if self.faults:
            faults = [self.faults.get(id(operand), np.False_) for operand in e.operands]
            if isinstance(e, Select):
                faults = [faults[0], np.where(operands[0], faults[1], faults[2])]
            for fault in faults:
                self.blame(e, fault)
        result: Any
        match e:
            case Const(number, dtype):
                result = np.asarray(number, self.memory.held(dtype))
            case Load():
                result = self.load(e)
            case IndexValue(of, dtype):
                result = np.asarray(self.index(e, of)).astype(dtype)
            case Holds(test):
                result = np.asarray(self.index(e, test) >= 0)
            case Cast(source, dtype):
                result = self.cast(np.asarray(operands[0]), source.dtype, dtype)
            case Op(name):
                result = FUNCTIONS[name](*operands)
            case _:
                result = np.where(*operands)
        self.values[id(e)] = result
        return result

    def blame(self, e: Expr, where: Any) -> None:
        if np.any(where):
            self.faults[id(e)] = self.faults.get(id(e), False) | where

    def cast(self, value: Array, source: str, dtype: str) -> Array:
        if dtypes.is_float(source) and dtype in dtypes.INTEGERS:
            return to_integer(value, dtype)
        if dtypes.is_float(source) and dtypes.is_float(dtype) and dtypes.BITS[dtype] > dtypes.BITS[source]:
            return value.astype(self.memory.held(dtype), copy=False)
        return self.memory.rounded(value, dtype)

    def index(self, e: Expr, index: Index) -> Any:
        def look_up(atom: Lookup) -> Array:
            found = np.asarray(self.value(atom.value))
            bad = (found < 0) | (found >= atom.extent)
            if bad.any():
                self.blame(e, bad)
                into = f" into {e.buffer.name}" if isinstance(e, Load) else ""
                self.complaint = f"an index{into} is outside range({atom.extent})"
            return np.where(bad, 0, found.astype(np.int64))

        return index.evaluate(self.at, look_up)

    def load(self, e: Load) -> Any:
        """A strided view where the indices are linear and in range; otherwise a gather."""
        array = self.memory.arrays[e.buffer]
        inside = [index.lo >= 0 and index.hi < extent for index, extent in zip(e.at, array.shape)]
        if all(inside) and all(isinstance(atom, Var) for index in e.at for atom, _ in index.terms):
            corner = {var: span.start for var, span in self.box.items()}
            offset = sum(index.evaluate(corner) * stride for index, stride in zip(e.at, array.strides))
            steps = [sum((i.coefficient(v) or 0) * s for i, s in zip(e.at, array.strides)) for v in self.box]
            shape = [len(span) if var in e.vars else 1 for var, span in self.box.items()]
            return np.ndarray(shape, array.dtype, array.data, offset, steps)
        at = [self.index(e, index) for index in e.at]
        return array[tuple(i if ok else np.clip(i, 0, n - 1) for i, ok, n in zip(at, inside, array.shape))]
