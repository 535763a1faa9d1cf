"""The work that a function must do, whatever its schedule."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, Load, Op, Select
from tilewright.ir.index import Div, Index, Mod, Var
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import Call, Definition, PrimFunc

_COUNTED_POINTS = 1 << 16


def flops(program: PrimFunc | IRModule) -> int:
    """Arithmetic operations, a multiply-add counting as two and any function as one.

    Products with the zeros that a stride inserts (a transposed convolution) do not count. Those with a
    padded border do, as is the custom.
    """
    return sum(count * sum(map(_operations, _definitions(func))) for func, count in _runs(program))


def traffic_bytes(program: PrimFunc | IRModule) -> int:
    """Compulsory traffic: each output written once, and what is used of each input read once."""
    total = 0
    for func, count in _runs(program):
        touched: Counter[Buffer] = Counter()
        for definition in _definitions(func):
            touched[definition.buffer] = definition.buffer.size
            for load in definition.loads:
                touched[load.buffer] += _footprint(load)
        total += count * sum(min(touched[p], p.size) * p.nbytes // p.size for p in func.params)
    return total


def _runs(program: PrimFunc | IRModule) -> Iterator[tuple[PrimFunc, int]]:
    """Each function that a call of `program` reaches, with the number of times that it runs."""
    module = as_module(program)
    level = Counter({module.entry: 1})
    for _ in module:
        below: Counter[str] = Counter()
        for name, count in level.items():
            yield module[name], count
            for leaf, _path in module[name].leaves:
                if isinstance(leaf, Call) and leaf.function in module:
                    below[leaf.function] += count
        level = below


def _definitions(func: PrimFunc) -> list[Definition]:
    return list(dict.fromkeys(block.definition for block in func.blocks.values()))


def _operations(definition: Definition) -> int:
    nodes = set(definition.value.walk())
    each = sum(isinstance(node, Op) and node.dtype != "bool" for node in nodes) + bool(definition.reducer)
    share = _nonzero_share(definition.value) if definition.reducer == "add" else 1.0
    return round(each * math.prod(axis.extent for axis in definition.axes) * share)


def _nonzero_share(value: Expr) -> float:
    match value:
        case Op("mul", (a, b)):
            return min(_nonzero_share(a), _nonzero_share(b))
        case Cast(inner):
            return _nonzero_share(inner)
        case Select(condition, _, Const(0)):
            return _periodic_share(condition)
    return 1.0


def _periodic_share(condition: Expr) -> float:
    """How often a conjunction's tests of remainders hold, taking them to be independent."""
    match condition:
        case Op("and", (a, b)):
            return _periodic_share(a) * _periodic_share(b)
        case Holds(test) if any(isinstance(atom, Mod) for atom in test.atoms()):
            axes = list(test.vars)
            countable = math.prod(axis.extent for axis in axes) <= _COUNTED_POINTS
            if countable and not test.lookups():
                grid = np.indices([axis.extent for axis in axes], sparse=True)
                return float(np.mean(test.evaluate(dict(zip(axes, grid))) >= 0))
    return 1.0


def _footprint(load: Load) -> int:
    """A bound on the number of distinct elements that `load` reads."""
    by_dimension = math.prod(min(extent, _distinct(e)) for extent, e in zip(load.buffer.shape, load.at))
    return min(by_dimension, _points(load.vars))


def _distinct(e: Index) -> int:
    counts = (a.hi - a.lo + 1 if isinstance(a, Var | Div | Mod) else _points(a.vars) for a, _ in e.terms)
    return min(e.hi - e.lo + 1, math.prod(counts))


def _points(axes: frozenset[Var]) -> int:
    return math.prod(axis.extent for axis in axes)
