"""Spelling names, data, indices and values as Python text."""

from __future__ import annotations

import json
import keyword
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, IndexValue, Load, Op, Select
from tilewright.ir.index import Atom, Div, Index, Lookup, Min, Mod, Var
from tilewright.ir.module import DummyGlobalInfo, VDevice
from tilewright.ir.script.arithmetic import as_index, extreme

# How tightly text binds, as in Python.
_OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SIGN, ATOM = range(8)
_INFIX = {
    **{"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT)},
    **{"floordiv": ("//", _PRODUCT), "floormod": ("%", _PRODUCT), "and": ("and", _AND), "or": ("or", _OR)},
    **{"lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE), "ne": ("!=", _COMPARE)},
}
_ON_INTEGERS = {
    **{"div": "truncdiv", "mod": "truncmod", "shl": "shift_left", "shr": "shift_right"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
_RESERVED = ("T", "I", "range", "cls", "Module", "__debug__")
_SHARE_ABOVE = 80  # characters: a longer value that is used twice gets a name
Text = tuple[str, int]


class Names:
    """Distinct identifiers, as close as may be to what things are called."""

    def __init__(self, outer: Names | None = None) -> None:
        self.of: dict[Buffer | Var | str, str] = dict(outer.of) if outer else {}
        self.taken: set[str] = set(outer.taken if outer else _RESERVED)

    def fresh(self, name: str) -> str:
        base = unicodedata.normalize("NFKC", name)
        if not base.isidentifier():
            base = re.sub(r"^(?=\d|$)", "_", re.sub(r"\W", "_", base, flags=re.ASCII))
        found, n = base, 0
        while found in self.taken or keyword.iskeyword(found):
            n += 1
            found = f"{base}_{n}"
        self.taken.add(found)
        return found

    def add(self, thing: Buffer | Var | str) -> str:
        self.of[thing] = self.fresh(thing if isinstance(thing, str) else thing.name)
        return self.of[thing]


def tuple_of(parts: Iterable[str]) -> str:
    texts = list(parts)
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def literal(x: object) -> str:
    match x:
        case str():
            return json.dumps(x, ensure_ascii=False) if x.isprintable() else ascii(x)
        case np.generic():
            return literal(x.item())
        case float() if not math.isfinite(x):
            return f'float("{x}")'
        case bool() | int() | float() | None:
            return repr(x)
        case tuple():
            return tuple_of(map(literal, x))
        case list():
            return f"[{', '.join(map(literal, x))}]"
        case Mapping():
            return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in x.items()) + "}"
        case VDevice(target, number, scope):
            return f"I.vdevice({literal(target)}, {number}, {literal(scope)})"
        case DummyGlobalInfo():
            return "I.dummy_global_info()"
    raise ProgramError(f"a script cannot hold an attribute of type {type(x).__name__}")


def _within(text: Text, level: int) -> str:
    return text[0] if text[1] >= level else f"({text[0]})"


def _constant(value: dtypes.Number, dtype: str) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'T.{dtype}("{value}")'
    if isinstance(value, float) and extreme(1, dtype) == Const(abs(value), dtype):
        return f'T.{"max" if value > 0 else "min"}_value("{dtype}")'
    if isinstance(value, float):
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        value = next((x for x in shorter if dtypes.coerce(x, dtype) == value), value)
    return f"T.{dtype}({value!r})"


class Speller:
    """Spells the values of one statement. `define` is given the assignments that must come before it."""

    def __init__(self, names: Names, define: Callable[[str], None] | None = None) -> None:
        self.names, self.define = names, define
        self.nodes: dict[Expr, Expr] = {}
        self.uses: Counter[Expr] = Counter()
        self.texts: dict[Expr, Text] = {}

    def statement(self, e: Expr) -> Text:
        e = e.rewrite(lambda node: self.nodes.setdefault(node, node))
        self.uses.update(operand for node in e.walk() for operand in node.operands)
        return self.value(e)

    def value(self, e: Expr) -> Text:
        if e not in self.texts:
            text = self.spell(e)
            if self.define and self.uses[e] > 1 and len(text[0]) > _SHARE_ABOVE:
                name = self.names.fresh("t")
                self.define(f"{name}: T.{e.dtype} = {text[0]}")
                text = name, ATOM
            self.texts[e] = text
        return self.texts[e]

    def combined(self, name: str, dtype: str, args: list[Text]) -> Text:
        """The operation `name` on arguments of type `dtype`."""
        if name in _ON_INTEGERS and (dtype in dtypes.INTEGERS or name == "xor"):
            name = _ON_INTEGERS[name]
        elif name in _INFIX:
            symbol, level = _INFIX[name]
            return (
                f"{_within(args[0], level + (level == _COMPARE))} {symbol} {_within(args[1], level + 1)}",
                level,
            )
        elif name in ("neg", "not"):
            return (
                (f"-{_within(args[0], ATOM)}", _SIGN)
                if name == "neg"
                else (f"not {_within(args[0], _SUM)}", _NOT)
            )
        return f"T.{name}({', '.join(text for text, _ in args)})", ATOM

    def spell(self, e: Expr) -> Text:
        match e:
            case Const(value, dtype):
                return _constant(value, dtype), ATOM
            case Load(buffer, at):
                where = ", ".join(map(self.position, at, buffer.shape))
                return f"{self.names.of.get(buffer, buffer.name)}[{where or '()'}]", ATOM
            case IndexValue(of, dtype) if not of.terms:
                return f'T.Cast("{dtype}", T.int64({of.const}) + 0)', ATOM
            case IndexValue(of, dtype):
                return f'T.Cast("{dtype}", {self.index(of)[0]})', ATOM
            case Holds(test):
                return self.test(test), _COMPARE
            case Cast(inner, dtype):
                return f'T.Cast("{dtype}", {self.value(inner)[0]})', ATOM
            case Op(name, args):
                return self.combined(name, args[0].dtype, list(map(self.value, args)))
        assert isinstance(e, Select)
        return f"T.if_then_else({', '.join(text for text, _ in map(self.value, e.operands))})", ATOM

    def position(self, index: Index, extent: int) -> str:
        match index:
            case Index(terms=((Lookup(value, n), 1),), const=0) if n == extent and as_index(value) is None:
                return self.value(value)[0]
        return self.index(index)[0]

    def test(self, test: Index) -> str:
        """`test >= 0`."""
        moving = test - test.const
        if all(c < 0 for _, c in test.terms):
            bound = f"== {test.const}" if test.hi == 0 else f"< {test.const + 1}"
            return f"{self.index(-moving)[0]} {bound}"
        return f"{self.index(moving)[0]} >= {-test.const}"

    def index(self, index: Index) -> Text:
        """Terms go by sign, size and text, never by age, so that equal indices read the same."""
        terms = sorted((c < 0, -abs(c), self.atom(atom)) for atom, c in index.terms)
        parts = [(minus, text if c == -1 else (f"{text[0]} * {-c}", _PRODUCT)) for minus, c, text in terms]
        if not parts or parts[0][0]:
            parts.insert(0, (False, (str(index.const), _SIGN)))
        elif index.const:
            parts.append((index.const < 0, (str(abs(index.const)), ATOM)))
        rest = "".join(f" {'-' if minus else '+'} {text}" for minus, (text, _) in parts[1:])
        return (parts[0][1][0] + rest, _SUM) if rest else parts[0][1]

    def atom(self, atom: Atom) -> Text:
        match atom:
            case Div(of, by) | Mod(of, by):
                return (
                    f"{_within(self.index(of), _PRODUCT)} {'//' if isinstance(atom, Div) else '%'} {by}",
                    _PRODUCT,
                )
            case Min(a, b):
                return f"T.min({', '.join(sorted((self.index(a)[0], self.index(b)[0])))})", ATOM
            case Lookup(value, extent):
                return f"T.checked_index({self.value(value)[0]}, {extent})", ATOM
        assert isinstance(atom, Var)
        return self.names.of.get(atom, atom.name), ATOM
