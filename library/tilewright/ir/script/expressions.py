"""Reading a script's expressions: values, indices, and the plain data of shapes and annotations."""

from __future__ import annotations

import ast
import inspect
import itertools
import math
from collections import ChainMap
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.ir import dtypes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Const, Expr, Load
from tilewright.ir.index import Index
from tilewright.ir.script import arithmetic
from tilewright.ir.script.arithmetic import Exact, binary, condition, describe, unary
from tilewright.ir.script.limits import LIMITS, limit

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "floormod"},
    **{
        ast.Pow: "pow",
        ast.LShift: "shl",
        ast.RShift: "shr",
        ast.BitAnd: "and",
        ast.BitOr: "or",
        ast.BitXor: "xor",
    },
}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_DIALECTS = ("T", "I", "tir", "tirx", "ir")


def integer(x: object) -> int:
    """`x` as an integer that is known while reading."""
    index = (
        arithmetic.as_index(x) if isinstance(x, Expr) and x.dtype in dtypes.INTEGERS else arithmetic.exact(x)
    )
    if index is None or index.terms:
        raise ProgramError(f"expected a constant integer, not {describe(x)}")
    return index.const


def extent(x: object) -> int:
    if (n := integer(x)) < 1:
        raise ProgramError(f"an extent must be at least 1, not {n}")
    limit("elements in a buffer or steps in a loop", n)
    return n


def text(x: object) -> str:
    if not isinstance(x, str):
        raise ProgramError(f"expected a string, not {describe(x)}")
    return x


def items(x: object) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def index_of(x: object) -> Index:
    """`x` as an index that depends on no data."""
    index = (
        arithmetic.as_index(x) if isinstance(x, Expr) and x.dtype in dtypes.INTEGERS else arithmetic.exact(x)
    )
    if index is None or any(isinstance(atom, ix.Lookup) for atom in index.atoms()):
        raise ProgramError(
            "expected an index made of loops, axes and constants by +, -, *, //, %, min and max"
        )
    return index


def data(x: object) -> Any:
    """`x` with TVM's typed constants turned into Python's."""
    match x:
        case Const(number):
            return number
        case list() | tuple():
            return type(x)(map(data, x))
        case dict():
            return {text(key): data(item) for key, item in x.items()}
        case Expr() | Exact() | Buffer() | ast.Lambda():
            raise ProgramError(f"an attribute cannot hold {describe(x)}")
    return x


def mapping(x: object) -> dict[str, Any]:
    if not isinstance(x, dict | None):
        raise ProgramError(f"expected a dict, not {describe(x)}")
    return dict(data(x or {}))


class Reader:
    """Holds the names in scope, and the line being read, for errors."""

    def __init__(self) -> None:
        self.line = 1
        self.names: ChainMap[str, Any] = ChainMap()
        self.dialects = set(_DIALECTS)
        self.functions: dict[str, Callable[..., Any]] = {
            **arithmetic.FUNCTIONS,
            **{dtype: partial(arithmetic.constant, dtype) for dtype in dtypes.BITS},
            "float": partial(arithmetic.constant, "float32"),
            "checked_index": lambda value, n: Exact(self.lookup(value, extent(n)), "int64"),
            "meta_var": lambda value: value,
            "target": lambda target, host=None: data(target),
        }
        self._nodes: dict[Expr, Expr] = {}
        self._measures: dict[int, tuple[int, int]] = {}  # the depth of each node, and its size as a tree
        self._level = 0

    def spelling(self, node: ast.expr | None) -> str:
        """The dotted name of `node` or of what it calls, without the `T.`; empty if it has none."""
        parts, node = [], node.func if isinstance(node, ast.Call) else node
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return ""
        parts = [node.id, *reversed(parts)]
        while len(parts) > 1 and (parts[0] in self.dialects or parts[0] in ("tvm", "script")):
            parts.pop(0)
        return ".".join(parts)

    def apply(self, function: Callable[..., Any], node: ast.Call) -> Any:
        """Call one of our own functions with the arguments of `node`."""
        args = self.sequence(node.args)
        named = {keyword.arg or "**": self.read(keyword.value) for keyword in node.keywords}
        if "dtype" in named and "dtype" not in inspect.signature(function).parameters:
            del named["dtype"]  # older scripts repeat the type of a function's result
        self.line = node.lineno
        try:
            return function(*args, **named)
        except TypeError:
            try:
                inspect.signature(function).bind(*args, **named)
            except TypeError as cause:
                raise ProgramError(f"wrong arguments for {self.spelling(node)}: {cause}") from None
            raise

    def sequence(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += items(self.read(node.value)) if isinstance(node, ast.Starred) else [self.read(node)]
            limit("items in a tuple", len(found))
        return found

    def read(self, node: ast.expr) -> Any:
        self._level += 1
        limit("levels in an expression", self._level)
        self.line = node.lineno
        result = self._read(node)
        self._level -= 1
        return self.admit(result)

    def admit(self, result: Any) -> Any:
        """`result`, if it is within the limits."""
        if isinstance(result, Expr):
            return self._intern(result)
        if isinstance(result, Exact):
            limit(
                "terms in an index",
                sum(1 for _ in itertools.islice(result.of.atoms(), 1 + LIMITS["terms in an index"])),
            )
            if max(-result.of.lo, result.of.hi) >> 62:
                raise ProgramError("an index does not fit in 64 bits")
        elif isinstance(result, int) and abs(result) >> 64:
            raise ProgramError("an integer does not fit in 64 bits")
        elif isinstance(result, tuple | list | dict):
            limit("items in a tuple", _count(result))
        return result

    def _intern(self, e: Expr) -> Expr:
        """Equal values become one object, so that comparing them is never deep."""
        if id(e) in self._measures:
            return e
        operands = list(map(self._intern, e.operands))
        e = _with_operands(e, operands)
        if (known := self._nodes.setdefault(e, e)) is e:
            below = [self._measures[id(operand)] for operand in operands]
            depth = 1 + max((depth for depth, _ in below), default=0)
            limit("levels in an expression", depth)
            self._measures[id(e)] = depth, 1 + sum(size for _, size in below)
        return known

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | int() | float() | str() | None as constant):
                return constant
            case ast.Name(name):
                if name not in self.names:
                    raise ProgramError(unknown("name", name, self.names))
                return self.names[name]
            case ast.BinOp(left, operator, right):
                return self.operate(operator, self.read(left), self.read(right))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.read(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return unary("not", condition(self.read(operand)))
            case ast.UnaryOp(operator, operand):
                return unary("neg" if isinstance(operator, ast.USub) else "not", self.read(operand))
            case ast.BoolOp(operator, operands):
                name = "and" if isinstance(operator, ast.And) else "or"
                tests = map(condition, self.sequence(operands))
                return reduce(lambda a, b: self.admit(expr.op(name, a, b)), tests)
            case ast.Compare(first, operators, rest) if all(type(o) in _COMPARISONS for o in operators):
                result: Expr = expr.TRUE
                for o, pair in zip(operators, itertools.pairwise(map(self.read, [first, *rest]))):
                    a, b = pair[::-1] if isinstance(o, ast.Gt | ast.GtE) else pair
                    result = self.admit(
                        expr.op("and", result, condition(binary(_COMPARISONS[type(o)], a, b)))
                    )
                return result
            case ast.IfExp(test, then, otherwise):
                return arithmetic.select(self.read(test), self.read(then), self.read(otherwise))
            case ast.Subscript(base, where):
                return self.subscript(self.read(base), self.read(where))
            case ast.Tuple(parts):
                return tuple(self.sequence(parts))
            case ast.List(parts):
                return self.sequence(parts)
            case ast.Dict(keys, values) if None not in keys:
                return {text(self.read(key)): self.read(item) for key, item in zip(keys, values) if key}
            case ast.Lambda():
                return node
            case ast.Attribute(ast.Name(name), "data" | "shape" | "dtype" as part) if isinstance(
                buffer := self.names.get(name), Buffer
            ):
                return getattr(buffer, part, buffer)
            case ast.Attribute(ast.Name("math" | "np"), "pi" | "e" | "inf" | "nan" as constant):
                return getattr(math, constant)
            case ast.Call(ast.Attribute(operand, "astype"), [dtype], []):
                return arithmetic.cast(self.read(operand), self.read(dtype))
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as word)], []):
                return float(word)
            case ast.Call() if name := self.spelling(node):
                if name == "var" or (name in dtypes.INTEGERS and not node.args):
                    raise ProgramError("symbolic sizes are not supported: write each extent as a number")
                if name not in self.functions:
                    raise ProgramError(unknown("function", name, self.functions))
                return self.apply(self.functions[name], node)
        kind = "a slice" if isinstance(node, ast.Slice) else f"this {type(node).__name__} expression"
        raise ProgramError(f"{kind} is not supported")

    def operate(self, operator: ast.operator, a: object, b: object) -> Any:
        if isinstance(operator, ast.Div):
            return arithmetic.divide(a, b)
        if type(operator) not in _OPERATORS:
            raise ProgramError("the @ operator is not supported")
        return binary(_OPERATORS[type(operator)], a, b)

    def subscript(self, base: object, where: object) -> Any:
        if isinstance(base, tuple | list) and -len(base) <= integer(where) < len(base):
            return base[integer(where)]
        if not isinstance(base, Buffer):
            raise ProgramError(f"{describe(base)} has no such element")
        if len(at := items(where)) != len(base.shape):
            raise ProgramError(
                f"{base.name} has {len(base.shape)} dimension(s), but {len(at)} indices are given"
            )
        return Load(base, tuple(map(self.position, at, base.shape)))

    def position(self, x: object, n: int) -> Index:
        index = arithmetic.exact(x)
        if index is None and (e := arithmetic.value(x)).dtype in dtypes.INTEGERS:
            index = arithmetic.as_index(e)
        return self.lookup(x, n) if index is None else index

    def lookup(self, x: object, n: int) -> Index:
        e = self._intern(arithmetic.value(x))
        if e.dtype not in dtypes.INTEGERS:
            raise ProgramError(f"an index must be an integer, not {e.dtype}")
        limit("operations in a computed index", self._measures[id(e)][1])
        return ix.lookup(e, n)


def _count(x: object) -> int:
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, tuple | list) else ()
    total = 1
    for part in parts:
        limit("items in a tuple", total := total + _count(part))
    return total


def _with_operands(e: Expr, operands: list[Expr]) -> Expr:
    match e:
        case expr.Op(name, _, dtype):
            return expr.Op(name, tuple(operands), dtype)
        case expr.Cast(_, dtype):
            return expr.Cast(operands[0], dtype)
        case expr.Select():
            return expr.Select(*operands)
    return e
