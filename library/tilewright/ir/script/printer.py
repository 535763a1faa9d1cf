"""Printing functions and modules in TVM 0.27's spelling."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from tilewright.ir.expr import Buffer
from tilewright.ir.index import ZERO, Var
from tilewright.ir.module import IRModule
from tilewright.ir.program import Block, Call, Loop, Node, PrimFunc
from tilewright.ir.script.functions import CONSTANTS, NAME, NAMES
from tilewright.ir.script.spelling import ATOM, Names, Speller, literal, tuple_of

_INDENT = "    "


def print_func(func: PrimFunc, point_at: Iterable[Var | str] = ()) -> str:
    """The text of `func`. The lines of the loops and the blocks named in `point_at` are underlined."""
    printer = _Printer(func, Names(), set(point_at))
    printer.function(func.name, Names().fresh(func.name), 0)
    return "\n".join(printer.lines) + "\n"


def print_module(module: IRModule) -> str:
    functions = Names()
    lines = ["@I.ir_module", "class Module:"]
    if module.attrs:
        lines.append(f"{_INDENT}I.module_attrs({literal(module.attrs)})")
    if module.global_infos:
        infos = {key: list(group) for key, group in module.global_infos.items()}
        lines.append(f"{_INDENT}I.module_global_infos({literal(infos)})")
    for name, identifier in [(name, functions.add(name)) for name in module]:
        printer = _Printer(module[name], functions, ())
        printer.function(name, identifier, 1)
        lines += [""] * (len(lines) > 2) + printer.lines
    return "\n".join(lines) + "\n"


class _Printer:
    def __init__(self, func: PrimFunc, functions: Names, marked: Collection[Var | str]) -> None:
        self.func, self.functions, self.marked = func, functions, marked
        self.lines: list[str] = []

    def write(self, depth: int, text: str, mark: bool = False) -> None:
        self.lines.append(_INDENT * depth + text)
        if mark:
            self.lines.append(_INDENT * depth + "^" * len(text))

    def function(self, name: str, identifier: str, depth: int) -> None:
        func, names = self.func, Names()
        spelt = {buffer: names.add(buffer) for buffer in (*func.params, *func.intermediates)}
        ours = {
            NAME: name if name != identifier else None,
            NAMES: {text: buffer.name for buffer, text in spelt.items() if text != buffer.name} or None,
            CONSTANTS: [text for buffer, text in spelt.items() if buffer.constant] or None,
        }
        attrs = {"tirx.noalias": True, **func.attrs, **{k: v for k, v in ours.items() if v is not None}}
        params = ", ".join(f"{spelt[p]}: T.Buffer({self.buffer(p)})" for p in func.params)
        self.write(depth, "@T.prim_func(s_tir=True)")
        self.write(depth, f"def {identifier}({params}):")
        depth += 1
        self.write(depth, f"T.func_attr({literal(attrs)})")
        if func.annotations or "root" in self.marked or isinstance(func.body[0], Block):
            self.write(depth, 'with T.sblock("root"):', "root" in self.marked)
            depth += 1
        if func.annotations:
            self.write(depth, f"T.sblock_attr({literal(func.annotations)})")
        for buffer in func.intermediates:
            self.write(depth, f"{spelt[buffer]} = T.sblock_alloc_buffer({self.buffer(buffer)})")
        for node in func.body:
            self.node(node, names, depth, [])

    def buffer(self, buffer: Buffer) -> str:
        storage, parts = self.func.storage_of(buffer), [literal(buffer.shape), literal(buffer.dtype)]
        if storage.scope != "global":
            parts.append(f"scope={literal(storage.scope)}")
        if layout := storage.layout:
            names = Names()
            axes = ", ".join(map(names.add, layout.axes))
            parts.append(
                f"index_map=lambda {axes}: {tuple_of(Speller(names).index(i)[0] for i in layout.indices)}"
            )
        if storage.align:
            parts.append(f"storage_align={literal(list(storage.align))}")
        return ", ".join(parts)

    def node(self, node: Node, names: Names, depth: int, loops: list[Var]) -> None:
        if isinstance(node, Call):
            callee = self.functions.of.get(node.function) or Names().fresh(node.function)
            self.write(depth, f"Module.{callee}({', '.join(names.of[arg] for arg in node.args)})")
        elif isinstance(node, Block):
            self.block(node, Names(names), depth, loops)
        else:
            self.loop(node, Names(names), depth, loops)

    def loop(self, loop: Loop, names: Names, depth: int, outer: list[Var]) -> None:
        def plain(node: Loop | Block) -> bool:
            return (
                isinstance(node, Loop)
                and node.kind == "serial"
                and not node.annotations
                and node.var not in self.marked
            )

        chain = [loop.var]
        while (
            plain(loop) and len(loop.body) == 1 and plain(inner := loop.body[0]) and isinstance(inner, Loop)
        ):
            chain.append((loop := inner).var)
        args = [str(var.extent) for var in chain]
        args += [f"thread={literal(loop.thread)}"] if loop.thread else []
        args += [f"annotations={literal(loop.annotations)}"] if loop.annotations else []
        kind = "T.thread_binding" if loop.kind == "thread" else f"T.{loop.kind}"
        if loop.kind == "serial" and not loop.annotations:
            kind = "T.grid" if len(chain) > 1 else "range"
        self.write(
            depth,
            f"for {', '.join(map(names.add, chain))} in {kind}({', '.join(args)}):",
            loop.var in self.marked,
        )
        for child in loop.body:
            self.node(child, names, depth + 1, outer + chain)

    def block(self, block: Block, names: Names, depth: int, loops: list[Var]) -> None:
        if block.definition.reducer and not block.definition.reduce and not block.initialises:
            wider = replace(block.definition, axes=(*block.definition.axes, Var("v_once", 1)))
            block = replace(block, definition=wider, bindings=(*block.bindings, ZERO))  # no update in place
        definition, speller = block.definition, Speller(names)
        self.write(depth, f"with T.sblock({literal(block.name)}):", block.name in self.marked)
        depth += 1
        axes, own = [names.add(axis) for axis in definition.axes], loops[-len(definition.axes) :]
        if axes and [(v.extent, v.index) for v in own] == [(a.extent, b) for a, b in block.bound.items()]:
            kinds = "".join("S" if axis in definition.spatial else "R" for axis in definition.axes)
            self.write(
                depth, f'{", ".join(axes)} = T.axis.remap("{kinds}", [{", ".join(names.of[v] for v in own)}])'
            )
        else:
            for name, (axis, binding) in zip(axes, block.bound.items()):
                kind = "spatial" if axis in definition.spatial else "reduce"
                self.write(depth, f"{name} = T.axis.{kind}({axis.extent}, {speller.index(binding)[0]})")
        if guards := [
            speller.test(g) if g.hi >= 0 else "False" for g in dict.fromkeys(block.guards) if g.lo < 0
        ]:
            self.write(depth, f"T.where({'False' if 'False' in guards else ' and '.join(guards)})")
        if block.annotations:
            self.write(depth, f"T.sblock_attr({literal(block.annotations)})")
        target = (
            f"{names.of[block.buffer]}[{', '.join(names.of[axis] for axis in definition.spatial) or '()'}]"
        )
        if definition.init and block.initialises:
            self.write(depth, "with T.init():")
            start = Speller(names, lambda line: self.write(depth + 1, line)).statement(definition.init)
            self.write(depth + 1, f"{target} = {start[0]}")
        value = Speller(names, lambda line: self.write(depth, line)).statement(definition.value)
        if definition.reducer:
            value = speller.combined(definition.reducer, block.buffer.dtype, [(target, ATOM), value])
        self.write(depth, f"{target} = {value[0]}")
