"""Reading one `@T.prim_func`: its buffers, loops, blocks and calls."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.ir import dtypes, expr, verify
from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Index, Var
from tilewright.ir.program import (
    THREAD_AXES,
    Block,
    Call,
    Layout,
    Loop,
    LoopKind,
    Node,
    PrimFunc,
    Storage,
    nest,
)
from tilewright.ir.script import arithmetic
from tilewright.ir.script.arithmetic import Exact, describe
from tilewright.ir.script.blocks import Header, Store, conjuncts, make_block
from tilewright.ir.script.expressions import Reader, extent, index_of, integer, items, mapping, text
from tilewright.ir.script.limits import limit

NAME, NAMES, CONSTANTS = "tilewright.name", "tilewright.names", "tilewright.constants"
_IMPLIED = ("tir.noalias", "tirx.noalias", "global_symbol")
_ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer", "decl_buffer")
_KINDS: dict[str, LoopKind] = {kind: kind for kind in ("serial", "parallel", "vectorized", "unroll")}
_AXES = {"axis.spatial": "S", "axis.S": "S", "axis.reduce": "R", "axis.R": "R"}
_ATTRS = ("block_attr", "sblock_attr")
Opened = tuple[Loop, Exact, list[Index]]  # a loop with no body yet, the value of its name, and its guards


def assign(reader: Reader, target: ast.expr, value: Any) -> None:
    """Give a name, or a tuple of names, its meaning."""
    if isinstance(target, ast.Name):
        reader.names[target.id] = value
        return
    if not isinstance(target, ast.Tuple | ast.List) or len(target.elts) != len(items(value)):
        raise ProgramError(f"expected {len(items(value))} name(s) here")
    for part, item in zip(target.elts, items(value)):
        assign(reader, part, item)


def ignored(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


def _targets(target: ast.expr) -> list[str]:
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    if not all(isinstance(part, ast.Name) for part in parts):
        raise ProgramError("expected one or more names")
    return [part.id for part in parts if isinstance(part, ast.Name)]


def _values_in(thing: object) -> list[Expr]:
    if isinstance(thing, tuple | list):
        return [value for part in thing for value in _values_in(part)]
    value = arithmetic.value(thing) if isinstance(thing, Exact) else thing
    return [value] if isinstance(value, Expr) and value.loads else []


class FunctionReader:
    """`callee` gives the name and the function of the module that a dotted name stands for, if any."""

    def __init__(self, reader: Reader, callee: Callable[[str], tuple[str, PrimFunc] | None]) -> None:
        self.reader, self.callee = reader, callee
        self.attrs: dict[str, Any] = {}
        self.annotations: dict[str, Any] = {}
        self.params: dict[str, Buffer | None] = {}
        self.storage: dict[Buffer, Storage] = {}
        self.loops: list[Var] = []
        self.unrolled: set[Var] = set()
        self.guards: list[Index] = []
        self.writers: dict[Buffer, list[Block]] = {}
        self.held: list[tuple[str, Expr]] = []  # the names in scope that stand for values
        self.named: set[str] = set()
        self.lines: list[int] = []
        self.unnamed = 0
        self.plain = True  # no block and no kind of loop has been written out

    @contextmanager
    def scope(self) -> Iterator[None]:
        reader, loops, guards, held = self.reader, len(self.loops), len(self.guards), len(self.held)
        reader.names = reader.names.new_child()
        yield
        reader.names = reader.names.parents
        del self.loops[loops:], self.guards[guards:], self.held[held:]

    def function(self, node: ast.FunctionDef, statements: list[ast.stmt]) -> PrimFunc:
        reader, spec = self.reader, node.args
        reader.line = node.lineno
        if spec.vararg or spec.kwarg or spec.kwonlyargs or spec.defaults or spec.posonlyargs:
            raise ProgramError("parameters must be plain, with no defaults, *, or /")
        for statement in statements:
            match statement:
                case ast.Expr(ast.Call() as call) if reader.spelling(call) == "func_attr":
                    self.attrs |= reader.apply(mapping, call)
        with self.scope():
            for arg in spec.args:
                self.parameter(arg)
            body = self.body(statements)
        reader.line = node.lineno
        if unmatched := [name for name, buffer in self.params.items() if buffer is None]:
            raise ProgramError(f"the handle {unmatched[0]} has no T.match_buffer")
        params = tuple(buffer for buffer in self.params.values() if buffer)
        attrs = {
            key: item for key, item in self.attrs.items() if key not in (NAME, NAMES, CONSTANTS, *_IMPLIED)
        }
        func = PrimFunc(
            params, tuple(body), text(self.attrs.get(NAME, node.name)), self.storage, self.annotations, attrs
        )
        try:
            func = verify.verified(func)
        except verify.Unsound as error:
            reader.line = self.lines[error.position]
            raise
        return _renested(func) if self.plain else func

    def parameter(self, arg: ast.arg) -> None:
        reader, kind = self.reader, arg.annotation
        reader.line = arg.lineno
        if arg.arg in self.params:
            raise ProgramError(f"two parameters are called {arg.arg}")
        if isinstance(kind, ast.Subscript):  # the old T.Buffer[shape, dtype]
            parts = kind.slice.elts if isinstance(kind.slice, ast.Tuple) else [kind.slice]
            kind = ast.copy_location(ast.Call(kind.value, parts, []), kind)
        if reader.spelling(kind) == "handle":
            self.params[arg.arg] = None
        elif isinstance(kind, ast.Call) and reader.spelling(kind) == "Buffer":
            self.params[arg.arg] = self.declare(arg.arg, kind)
        else:
            raise ProgramError(
                f"{arg.arg} must be a T.Buffer(shape, dtype) or a T.handle; scalars are not supported"
            )

    def declare(self, name: str, node: ast.Call) -> Buffer:
        self.reader.names[name] = buffer = self.reader.apply(partial(self.buffer, name), node)
        return buffer  # type: ignore[no-any-return]

    def buffer(
        self, identifier: str, /, shape: Any, dtype: Any = "float32", *, scope: Any = "global",
        index_map: Any = None, storage_align: Any = (), align: Any = None, offset_factor: Any = None,
    ) -> Buffer:  # fmt: skip
        extents = tuple(map(extent, items(shape)))
        limit("dimensions in a buffer", len(extents))
        extent(math.prod(extents))
        name = text(mapping(self.attrs.get(NAMES)).get(identifier, identifier))
        buffer = Buffer(
            name, extents, dtypes.checked(dtype), identifier in items(self.attrs.get(CONSTANTS, ()))
        )
        layout = None if index_map is None else self.layout(buffer, index_map)
        padded = []
        for entry in items(storage_align):
            match [integer(n) for n in items(entry)]:
                case [d, factor, offset] if (
                    0 <= d < len(layout.indices if layout else extents) and offset >= 0
                ):
                    padded.append((d, extent(factor), extent(offset + 1) - 1))
                case _:
                    raise ProgramError("storage_align takes a list of (dimension, factor, offset)")
        if (storage := Storage(text(scope) or "global", layout, tuple(padded))) != Storage():
            self.storage[buffer] = storage
        return buffer

    def layout(self, buffer: Buffer, node: object) -> Layout:
        if not isinstance(node, ast.Lambda) or len(node.args.args) != len(buffer.shape):
            raise ProgramError(f"index_map must be a lambda with {len(buffer.shape)} parameter(s)")
        axes = tuple(Var(arg.arg, n) for arg, n in zip(node.args.args, buffer.shape))
        with self.scope():
            self.reader.names.update({axis.name: Exact(axis.index) for axis in axes})
            layout = Layout(axes, tuple(map(index_of, items(self.reader.read(node.body)))))
        if not all(index.vars <= set(axes) for index in layout.indices):
            raise ProgramError("index_map can use its own parameters only")
        verify.check_layout(buffer, layout)
        extent(math.prod(index.hi + 1 for index in layout.indices))
        return layout

    def body(self, statements: list[ast.stmt]) -> list[Node]:
        return [node for statement in statements for node in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[Node]:
        reader = self.reader
        reader.line = node.lineno
        match node:
            case ast.For(target, ast.Call() as call, body, []):
                return self.loop(target, call, body)
            case ast.With([ast.withitem(ast.Call() as call, None)], body) if self.is_block(call):
                return self.block(reader.apply(lambda name="", no_realize=False: text(name), call), body)
            case ast.If(test, body, []) if (
                tests := conjuncts(arithmetic.condition(reader.read(test)))
            ) is not None:
                with self.scope():
                    self.guards += tests
                    return self.body(body)
            case ast.Assign([ast.Name(name)], ast.Call() as call) if reader.spelling(call) in _ALLOCATIONS:
                self.declare(name, call)
            case ast.Assign([ast.Name(name)], ast.Call(_, [ast.Name(handle), *rest]) as call) if (
                reader.spelling(call) == "match_buffer"
            ):
                if self.params.get(handle, True) is not None:
                    raise ProgramError(f"{handle} is not a T.handle parameter that is still to be matched")
                self.params[handle] = self.declare(
                    name, ast.copy_location(ast.Call(call.func, rest, call.keywords), call)
                )
            case ast.Expr(ast.Call() as call):
                return self.command(call)
            case _:
                stores = self.stores([node])
                return self.emit("", Header(list(self.loops), list(self.guards)), stores, [])
        return []

    def is_block(self, call: ast.Call) -> bool:
        return self.reader.spelling(call) in ("block", "sblock")

    def command(self, call: ast.Call) -> list[Node]:
        reader, spelling = self.reader, self.reader.spelling(call)
        if spelling in _ATTRS and not self.loops:
            self.annotations |= reader.apply(mapping, call)
        elif found := self.callee(spelling):
            reader.line = call.lineno
            args = reader.sequence(call.args)
            if self.loops or self.guards or call.keywords or not all(isinstance(arg, Buffer) for arg in args):
                raise ProgramError(
                    "a call takes whole buffers, by position, and stands outside loops and conditions"
                )
            self.lines.append(call.lineno)
            return [verify.make_call(*found, args)]
        elif spelling not in ("func_attr", "reads", "writes"):
            raise ProgramError(f"{spelling or 'this call'} is not supported as a statement here")
        return []

    def loop(self, target: ast.expr, call: ast.Call, body: list[ast.stmt]) -> list[Node]:
        reader, names = self.reader, _targets(target)

        def counted(
            kind: LoopKind, start: Any, stop: Any = None, step: Any = 1, *, annotations: Any = None
        ) -> Opened:
            start, stop = (0, start) if stop is None else (start, stop)
            first, by = index_of(start), extent(step)
            steps = (index_of(stop) - first + (by - 1)) // by
            var = Var(names[len(self.loops) - outer], extent(steps.hi))
            self.loops.append(var)
            limit("nested loops", len(self.loops))
            if kind == "unroll":
                self.unrolled.add(var)
                limit(
                    "unrolled copies of a block",
                    math.prod(v.extent for v in self.loops if v in self.unrolled),
                )
            value = Exact(
                var.index * by + first, "int64" if getattr(stop, "dtype", "") == "int64" else "int32"
            )
            return Loop(var, (), kind, None, mapping(annotations)), value, [steps - 1 - var.index]

        def threads(start: Any, stop: Any = None, thread: Any = None, *, annotations: Any = None) -> Opened:
            stop, thread = (None, stop) if thread is None else (stop, thread)
            if (thread := "vthread.x" if thread == "vthread" else thread) not in THREAD_AXES:
                raise ProgramError(unknown("thread axis", text(thread), THREAD_AXES))
            loop, value, guards = counted("thread", start, stop, annotations=annotations)
            return replace(loop, thread=thread), value, guards

        kinds: dict[str, Callable[..., Opened]] = {
            name: partial(counted, kind) for name, kind in _KINDS.items()
        }
        kinds |= {"range": kinds["serial"], "thread_binding": threads}
        spelling, outer = reader.spelling(call), len(self.loops)
        if spelling not in (*kinds, "grid"):
            raise ProgramError(unknown("kind of loop", spelling, (*kinds, "grid")))
        extents = reader.apply(lambda *extents: extents, call) if spelling == "grid" else [None]
        if len(names) != len(extents) or not names:
            raise ProgramError(f"{len(names)} name(s) are given for {len(extents)} loop(s)")
        with self.scope():
            opened = [
                counted("serial", n) if spelling == "grid" else reader.apply(kinds[spelling], call)
                for n in extents
            ]
            for name, (loop, value, guards) in zip(names, opened):
                reader.names[name] = reader.admit(value)
                self.guards += [guard for guard in guards if guard.lo < 0]
                self.plain &= loop.kind == "serial" and not loop.annotations
            nodes = self.body(body)
        for loop, _, _ in reversed(opened if nodes else []):
            nodes = [replace(loop, body=tuple(node for node in nodes if not isinstance(node, Call)))]
        return nodes

    def block(self, name: str, statements: list[ast.stmt]) -> list[Node]:
        reader, line = self.reader, self.reader.line
        if not self.loops and (name == "root" or any(isinstance(s, ast.For) for s in statements)):
            with self.scope():
                return self.body(statements)
        self.plain = False
        header, stores, inits = Header(list(self.loops), list(self.guards)), [], []
        with self.scope():
            for statement in statements:
                reader.line = statement.lineno
                match statement:
                    case ast.Assign([target], ast.Call() as call) if reader.spelling(call).startswith(
                        "axis."
                    ):
                        self.axes(header, _targets(target), call)
                    case ast.Expr(ast.Call() as call) if reader.spelling(call) == "where":
                        if (tests := conjuncts(reader.apply(arithmetic.condition, call))) is None:
                            raise ProgramError("T.where takes comparisons of indices, joined by 'and'")
                        header.guards += [test.substitute(header.bindings) for test in tests]
                    case ast.Expr(ast.Call() as call) if reader.spelling(call) in _ATTRS:
                        header.annotations |= reader.apply(mapping, call)
                    case ast.Expr(ast.Call() as call) if reader.spelling(call) in ("reads", "writes"):
                        pass
                    case ast.With([ast.withitem(call, None)], body) if reader.spelling(call) == "init":
                        with self.scope():
                            inits += self.stores(body)
                    case _:
                        stores += self.stores([statement])
        reader.line = line
        if not stores or not {init.target.buffer for init in inits} <= {
            store.target.buffer for store in stores
        }:
            raise ProgramError(f"block {name!r} has no store, or none for what its T.init sets")
        if name in self.named or name == "root":
            raise ProgramError(f"two blocks are called {name!r}")
        return self.emit(name, header, stores, inits)

    def axes(self, header: Header, names: list[str], call: ast.Call) -> None:
        def single(
            kind: str, dom: Any, binding: Any, dtype: Any = "int32"
        ) -> list[tuple[str, int, int, Any]]:
            start, stop = dom if isinstance(dom, tuple | list) and len(dom) == 2 else (0, dom)
            return [(kind, integer(start), extent(integer(stop) - integer(start)), binding)]

        def remap(kinds: Any, bindings: Any, dtype: Any = "int32") -> list[tuple[str, int, int, Any]]:
            if len(text(kinds)) != len(items(bindings)) or set(kinds) - set("SR"):
                raise ProgramError("T.axis.remap takes an S or an R for each loop")
            spans = [index_of(binding) for binding in items(bindings)]
            return [(k, i.lo, extent(i.hi - i.lo + 1), b) for k, i, b in zip(kinds, spans, items(bindings))]

        spelling = self.reader.spelling(call)
        if spelling not in (*_AXES, "axis.remap"):
            raise ProgramError(unknown("kind of axis", spelling, (*_AXES, "axis.remap")))
        declared = self.reader.apply(partial(single, _AXES[spelling]) if spelling in _AXES else remap, call)
        if len(declared) != len(names):
            raise ProgramError(f"{len(names)} name(s) are given for {len(declared)} axes")
        for name, (kind, start, n, binding) in zip(names, declared):
            axis = Var(name, n)
            header.bindings[axis] = index_of(binding).substitute(header.bindings) - start
            limit("axes in a block", len(header.bindings))
            header.reduce |= {axis} if kind == "R" else set()
            self.reader.names[name] = self.reader.admit(
                Exact(axis.index + start, getattr(binding, "dtype", "int32"))
            )

    def stores(self, statements: list[ast.stmt]) -> list[Store]:
        """Straight-line code. A name stands for its expression, and an `if` becomes a select."""
        reader, found = self.reader, []
        for node in statements:
            reader.line = node.lineno
            match node:
                case ast.Assign([ast.Subscript() as target], value):
                    found.append(self.store(target, reader.read(value)))
                case ast.AugAssign(ast.Subscript() as target, operator, value):
                    found.append(
                        self.store(target, reader.operate(operator, reader.read(target), reader.read(value)))
                    )
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self.let(node, target, reader.read(value))
                case ast.AugAssign():
                    raise ProgramError("a name cannot change its value; accumulate in a buffer")
                case ast.If(test, then, otherwise):
                    found.append(self.branches(arithmetic.condition(reader.read(test)), then, otherwise))
                case ast.For() | ast.With():
                    raise ProgramError(
                        "a loop or block cannot stand here: blocks do not nest, and hold no loops"
                    )
                case _ if not ignored(node):
                    raise ProgramError(f"this {type(node).__name__} statement is not supported here")
        return found

    def let(self, node: ast.stmt, target: ast.expr, value: Any) -> None:
        for name in _targets(target):
            if isinstance(self.reader.names.parents.get(name), Expr | Exact | dtypes.Number):
                raise ProgramError(f"{name} cannot change its value here; accumulate in a buffer")
        if (
            isinstance(node, ast.AnnAssign)
            and (dtype := self.reader.spelling(node.annotation)) in dtypes.BITS
        ):
            whole = isinstance(value, Exact) and dtype in ("int32", "int64")
            value = Exact(value.of, dtype) if whole else self.reader.admit(arithmetic.cast(value, dtype))
        assign(self.reader, target, value)
        self.held += [(_targets(target)[0], part) for part in _values_in(value)]

    def store(self, node: ast.Subscript, value: object) -> Store:
        target = self.reader.read(node)
        if not isinstance(target, Load) or not isinstance(self.reader.read(node.value), Buffer):
            raise ProgramError(f"cannot store into {describe(target)}")
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        names = [part.id if isinstance(part, ast.Name) else None for part in parts] + [None] * len(target.at)
        stored = self.reader.admit(expr.cast(arithmetic.value(value, target.dtype), target.dtype))
        return Store(target, stored, tuple(names), node.lineno)

    def branches(self, test: Expr, then: list[ast.stmt], otherwise: list[ast.stmt]) -> Store:
        with self.scope():
            first = self.stores(then)
        with self.scope():
            second = self.stores(otherwise)
        if len(first) != 1 or [store.target for store in second] not in ([], [first[0].target]):
            raise ProgramError("each side of this 'if' must be one store, to the same element")
        value = expr.select(test, first[0].value, second[0].value if second else first[0].target)
        return replace(first[0], value=self.reader.admit(value))

    def emit(self, name: str, header: Header, stores: list[Store], inits: list[Store]) -> list[Node]:
        """A block for each store."""
        blocks: list[Node] = []
        for group in (stores, inits):
            if len({store.target.buffer for store in group}) < len(group):
                raise ProgramError(f"block {name!r} stores to one buffer twice")
        for store in stores:
            buffer, self.reader.line = store.target.buffer, store.line
            for held, value in self.held:
                if any(load.buffer is buffer for load in value.loads):
                    raise ProgramError(f"{buffer.name} changes while {held} holds one of its elements")
            label = name or buffer.name
            while label in self.named or label == "root":
                self.unnamed += 1
                label = f"{name or buffer.name}_{self.unnamed}"
            self.named.add(label)
            init = next((init for init in inits if init.target.buffer is buffer), None)
            earlier = self.writers.setdefault(buffer, [])
            limit("blocks that write one buffer", len(earlier) + 1)
            earlier.append(make_block(label, header, store, init, earlier))
            blocks.append(earlier[-1])
            self.lines.append(store.line)
        return blocks


def _renested(func: PrimFunc) -> PrimFunc:
    """Plain loops state no schedule, so give each definition a nest of its own, as rules expect."""
    body: list[Node] = []
    grouped: dict[Buffer, list[Block]] = {}
    for block in func.blocks.values():
        grouped.setdefault(block.buffer, []).append(block)
    for leaf, _ in func.leaves:
        if isinstance(leaf, Call):
            body.append(leaf)
            continue
        first, *rest = writers = grouped[leaf.buffer]
        if len(rest) > 1 or any(block.initialises for block in rest) or not verify.writes_all(writers[-1]):
            return func
        if leaf is writers[-1]:
            body.append(nest(first.name, leaf.definition))
    return replace(func, body=tuple(body))
