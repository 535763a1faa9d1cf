"""Keys that identify a computation by its content. They are stored, so the hashed text must never change."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Iterable

from tilewright.ir.expr import Buffer, Cast, Const, Expr, Holds, IndexValue, Load, Op
from tilewright.ir.index import Atom, Div, Index, Lookup, Min, Mod, Var
from tilewright.ir.module import IRModule
from tilewright.ir.program import Annotations, Block, Call, Definition, Loop, Node, PrimFunc


def workload_key(program: PrimFunc | IRModule) -> str:
    """Equal for programs that differ only in names and function attributes, so a trace of one fits all."""
    return "w" + _Exact(program, {}).digest()


def family_key(program: PrimFunc | IRModule) -> str:
    """Equal for the same operations on the same ranks and types, whatever the sizes and constants."""
    return "f" + _Family(program, {}).digest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _list(head: str, parts: Iterable[object]) -> str:
    return f"{head}({','.join(map(str, parts))})"


def _notes(annotations: Annotations) -> str:
    return json.dumps(dict(annotations), sort_keys=True, default=str) if annotations else ""


class _Exact:
    """Writes a function out with things numbered by first use, and each value as the digest of its text."""

    def __init__(
        self, program: PrimFunc | IRModule, callees: dict[str, str], name: str | None = None
    ) -> None:
        self.module = program if isinstance(program, IRModule) else None
        self.func = program[name or program.entry] if isinstance(program, IRModule) else program
        self.callees = callees
        self.numbers: dict[Hashable, int] = {}
        self.axes: dict[Var, str] = {}
        self.values: dict[int, str] = {}

    def digest(self) -> str:
        params = _list("params", map(self.buffer, self.func.params))
        return _digest(params + self.body())

    def body(self) -> str:
        return _list("body", map(self.node, self.func.body)) + _notes(self.func.annotations)

    def number(self, thing: Hashable) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))

    def buffer(self, buffer: Buffer) -> str:
        text = _list(f"b{self.number(buffer)}:{buffer.dtype}{'!' * buffer.constant}", buffer.shape)
        if (storage := self.func.storage.get(buffer)) and storage != type(storage)():
            layout = storage.layout
            self.axes.update({axis: f"d{d}" for d, axis in enumerate(layout.axes if layout else ())})
            text += _list("layout", map(self.index, layout.indices if layout else ()))
            text += json.dumps([storage.scope, storage.align])
        return text

    def node(self, node: Node) -> str:
        if isinstance(node, Call):
            return _list(f"call:{self.callee(node.function)}", map(self.buffer, node.args))
        if isinstance(node, Loop):
            head = f"{node.thread or node.kind}:v{self.number(node.var)}<{node.extent}"
            return _list(head + _notes(node.annotations), map(self.node, node.body))
        places = _list("at", map(self.index, node.bindings))
        guards = _list("if", sorted(map(self.index, node.guards)))
        head = "block" if node.initialises else "update"
        return _list(head + _notes(node.annotations), (places, guards, self.definition(node.definition)))

    def callee(self, name: str) -> str:
        if self.module is None:
            return f"f{self.number(name)}"
        if name not in self.callees:
            self.callees[name] = type(self)(self.module, self.callees, name).digest()
        return self.callees[name]

    def definition(self, of: Definition) -> str:
        self.axes, self.values = {axis: f"a{n}" for n, axis in enumerate(of.axes)}, {}
        extents = _list("axes", (axis.extent for axis in of.axes))
        target = _list(self.buffer(of.buffer), (self.axes[axis] for axis in of.spatial))
        return _list(
            of.reducer or "set", (extents, target, self.value(of.value), of.init and self.value(of.init))
        )

    def value(self, e: Expr) -> str:
        if id(e) not in self.values:
            self.values[id(e)] = _digest(self.spell(e))
        return self.values[id(e)]

    def spell(self, e: Expr) -> str:
        match e:
            case Const(number, dtype):
                return f"const:{dtype}:{number.hex() if isinstance(number, float) else int(number)}"
            case Load(buffer, at):
                return _list(self.buffer(buffer), map(self.index, at))
            case IndexValue(of, dtype):
                return f"index:{dtype}:{self.index(of)}"
            case Holds(test):
                return f"holds:{self.index(test)}"
        head = e.name if isinstance(e, Op) else "cast" if isinstance(e, Cast) else "select"
        return _list(f"{head}:{e.dtype}", map(self.value, e.operands))

    def index(self, index: Index) -> str:
        return _list(str(index.const), sorted(f"{self.atom(atom)}*{c}" for atom, c in index.terms))

    def atom(self, atom: Atom) -> str:
        match atom:
            case Div(of, by):
                return f"div({self.index(of)},{by})"
            case Mod(of, by):
                return f"mod({self.index(of)},{by})"
            case Min(a, b):
                return _list("min", sorted((self.index(a), self.index(b))))
            case Lookup(value, extent):
                return f"lookup({self.value(value)},{extent})"
        assert isinstance(atom, Var)
        return self.axes.get(atom) or f"v{self.number(atom)}"


class _Family(_Exact):
    """An axis of extent 1 leaves no mark on an index, so indices are left out, but for one fact about a load:
    whether the reduction runs along its last dimension."""

    def body(self) -> str:
        leaves = (leaf for leaf, _ in self.func.leaves)
        return _list(
            "body", (self.definition(b.definition) if isinstance(b, Block) else self.node(b) for b in leaves)
        )

    def buffer(self, buffer: Buffer) -> str:
        return f"b{self.number(buffer)}:{buffer.dtype}:{len(buffer.shape)}"

    def definition(self, of: Definition) -> str:
        self.current, self.values = of, {}
        return _list(
            f"{of.reducer or 'set'}:{len(of.reduce)}", (self.buffer(of.buffer), self.value(of.value))
        )

    def spell(self, e: Expr) -> str:
        if isinstance(e, Load):
            return _list(self.buffer(e.buffer), (int(self.reduces_last(e)), *map(self.value, e.operands)))
        return super().spell(e) if e.loads else f"known:{e.dtype}"

    def reduces_last(self, load: Load) -> bool:
        of = self.current
        if load.at and load.at[-1].vars:
            return not load.at[-1].vars.isdisjoint(of.reduce)
        return any(axis.extent == 1 for axis in of.reduce) and of.buffer.shape[-1:] != (1,)
