"""Index maps as users write them: a lambda over indices, kept as text that a trace can store."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.ir.index import Atom, Index, Mod, Var, const
from tilewright.ir.program import Layout
from tilewright.schedule.regions import components, points

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_TVM_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"}
MAX_TEXT = 1000
_FORM = "an index map is a lambda from indices to a tuple of them, made with + - and, by constants, * // %"


class IndexMap:
    """Prints as the lambda that it is. Text is interpreted, never executed."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    @staticmethod
    def of(given: IndexMap | str | Callable[..., Any], rank: int) -> IndexMap:
        if isinstance(given, IndexMap | str):
            return _read(str(given), rank)
        axes = [Var(f"i{d}", 1 << 62) for d in range(rank)]
        try:
            inspect.signature(given).bind(*axes)
            result = given(*(axis.index for axis in axes))
            indices = [const(0) + e for e in (result if isinstance(result, Sequence) else [result])]
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ScheduleError(f"{_FORM}; here it takes {rank} indices ({error})") from None
        return _written(axes, indices)

    def __call__(self, axes: Sequence[Var]) -> tuple[Index, ...]:
        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(int(number)) if abs(number) < 1 << 62:
                    return number
                case ast.Name(name):
                    return names[name].index
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, op, right):
                    a, b = value(left), value(right)
                    if isinstance(op, ast.Mult) and isinstance(a, int):
                        a, b = b, a
                    if isinstance(b, int) or isinstance(op, ast.Add | ast.Sub):
                        return _OPERATORS[type(op)](a, b)
            raise TypeError

        try:
            match len(self.text) <= MAX_TEXT and ast.parse(self.text, mode="eval").body:
                case ast.Lambda(arguments, body) if len(arguments.args) == len(axes):
                    names = {argument.arg: axis for argument, axis in zip(arguments.args, axes)}
                    items = body.elts if isinstance(body, ast.Tuple | ast.List) else [body]
                    return tuple(const(0) + value(item) for item in items)
        except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
            pass
        raise ScheduleError(f"{_FORM}; here it takes {len(axes)} indices, unlike {self.text:.100}")

    def layout(self, shape: tuple[int, ...]) -> Layout:
        return _layout(self.text, shape)


def from_tvm(text: str) -> str:
    """The lambda for an IndexMap that TVM saved as a graph of objects."""

    def spelt(n: int) -> str:
        kind, data = nodes[n]["type"].rpartition(".")[2], nodes[n]["data"]
        if kind == "Var":
            return f"i{axes.index(n)}"
        if kind == "IntImm":
            return f"{nodes[data['value']]['data']:d}"
        if kind == "Cast":
            return spelt(data["value"])
        result = f"({spelt(data['a'])} {_TVM_SIGNS[kind]} {spelt(data['b'])})"
        if len(result) > MAX_TEXT:
            raise ValueError
        return result

    try:
        graph = json.loads(text if len(text) <= 100 * MAX_TEXT else "")
        nodes = graph["nodes"]
        root = nodes[graph["root_index"]]["data"]
        axes, indices = (nodes[root[key]]["data"][:64] for key in ("initial_indices", "final_indices"))
        return f"lambda {', '.join(map(spelt, axes))}: [{', '.join(map(spelt, indices))}]"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ScheduleError(f"this is no index map of TVM 0.27 that can be read; {_FORM}") from None


def _written(axes: Sequence[Var], indices: Sequence[Index]) -> IndexMap:
    body = ", ".join(map(repr, indices)) + "," * (len(indices) == 1)
    return IndexMap(f"lambda {', '.join(axis.name for axis in axes)}: ({body})")


@functools.lru_cache(maxsize=1024)
def _read(text: str, rank: int) -> IndexMap:
    """The map in our own words, so that nothing else in `text` reaches `Trace.as_python`."""
    axes = [Var(f"i{d}", 1 << 62) for d in range(rank)]
    return _written(axes, IndexMap(text)(axes))


@functools.lru_cache(maxsize=1024)
def _layout(text: str, shape: tuple[int, ...]) -> Layout:
    axes = tuple(Var(f"i{d}", extent) for d, extent in enumerate(shape))
    return injective(axes, IndexMap(text)(axes))


def _recovered(indices: Sequence[Index]) -> set[Atom]:
    """Atoms whose values follow from those of `indices`, as digits, or from a quotient and its remainder."""
    known: set[Atom] = set()
    given = list(indices)
    for e in given:
        reach = 1
        for atom, c in sorted(e.terms, key=lambda term: abs(term[1])):
            if abs(c) < reach:
                break
            reach += abs(c) * (atom.hi - atom.lo)
        else:
            known.update(atom for atom, _ in e.terms)
        for mod in (atom for atom in known if isinstance(atom, Mod) and atom.of not in given):
            given += [mod.of] * all(atom in known for atom, _ in (mod.of // mod.by).terms)
    return known


def injective(axes: tuple[Var, ...], indices: tuple[Index, ...]) -> Layout:
    """The layout that keeps the element at `axes` at `indices`, if no two elements share a place."""
    if any(e.lo < 0 for e in indices):
        raise ScheduleError(f"the index map gives negative indices: {indices}")
    if math.prod(e.hi + 1 for e in indices) > max(1 << 20, 256 * math.prod(axis.extent for axis in axes)):
        raise ScheduleError(f"the index map {indices} leaves the buffer almost empty; use smaller factors")
    for axis in axes:
        if axis.extent > 1 and not any(axis in e.vars for e in indices):
            raise ScheduleError(f"the index map drops {axis}, so elements would overwrite each other")
    known = _recovered(indices)
    for group in components(indices):
        found = [indices[d] for d in group]
        if not all(e.vars <= known for e in found):
            distinct, visited = points(found, ())
            if len(distinct) != visited:
                raise ScheduleError(f"the index map {indices} sends two elements to one place")
    own = {axis: Var(f"i{d}", axis.extent) for d, axis in enumerate(axes)}
    renamed = {axis: new.index for axis, new in own.items()}
    return Layout(tuple(own.values()), tuple(e.substitute(renamed) for e in indices))
