"""Reading a whole script: its constants, its functions, and the module that they form."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.ir import verify
from tilewright.ir.builder import ModuleFrame, dummy_global_info, vdevice
from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.ir.script.expressions import Reader, data, integer, mapping, text
from tilewright.ir.script.functions import FunctionReader, assign, ignored
from tilewright.ir.script.limits import limit


def parse(text: str, filename: str = "<script>") -> Any:
    """The PrimFunc in a script, or the IRModule if it holds an `@I.ir_module` class or several functions.

    Nothing is executed. What is not supported raises a ProgramError that starts with `filename:line:`.
    """
    if not isinstance(text, str):
        raise TypeError(f"parse takes the text of a script, not {type(text).__name__}")
    reader, added = Reader(), 0
    try:
        limit("characters in a script", len(text))
        source = text.removeprefix("\ufeff")
        code = (line for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#"))
        added = next(code, "").startswith((" ", "\t"))
        return _ModuleReader(reader).script(_statements(source, added))
    except SyntaxError as error:
        line, cause = error.lineno or 1, error.msg
    except RecursionError:
        line, cause = reader.line, "the script is nested too deeply"
    except ProgramError as error:
        line, cause = reader.line, str(error)
    raise ProgramError(f"{filename}:{max(line - added, 1)}: {cause}")


def _statements(source: str, indented: bool) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse("if True:\n" * indented + source).body
    except MemoryError:  # how Python's parser reports that its stack is full
        raise RecursionError from None
    except ValueError as error:
        raise ProgramError(f"this is not Python text: {error}") from None
    return body[0].body + body[1:] if indented and isinstance(body[0], ast.If) else body


class _ModuleReader:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.frame = reader, ModuleFrame()
        self.sources: dict[str, ast.FunctionDef] = {}
        self.functions: dict[str, PrimFunc] = {}
        self.open: list[str] = []
        self.class_name = ""
        reader.functions |= {
            "vdevice": lambda target, vdevice_id=0, memory_scope="global": vdevice(
                text(target), integer(vdevice_id), text(memory_scope)
            ),
            "lookup_vdevice": lambda target_kind, device_index=0: self.frame.lookup_vdevice(
                text(target_kind), integer(device_index)
            ),
            "dummy_global_info": dummy_global_info,
        }

    def script(self, statements: list[ast.stmt]) -> PrimFunc | IRModule:
        self.gather(statements)
        if not self.sources:
            raise ProgramError("the script has no @T.prim_func")
        for func in [self.function(name) for name in self.sources]:
            self.frame.declare(func.name, func)
            self.frame.define(func.name, func)
        module = self.frame.finish()
        return module if self.class_name or len(module) > 1 else module[module.entry]

    def gather(self, statements: list[ast.stmt]) -> None:
        reader, frame = self.reader, self.frame
        commands = {
            "module_attrs": lambda attrs, allow_overwrite=False: frame.set_attrs(
                mapping(attrs), allow_overwrite
            ),
            "module_set_attr": lambda key, value, allow_overwrite=False: frame.set_attr(
                text(key), data(value), allow_overwrite
            ),
            "module_global_infos": lambda infos: frame.set_global_infos(mapping(infos)),
        }
        for node in statements:
            reader.line = node.lineno
            match node:
                case ast.Import(names) | ast.ImportFrom(_, names):
                    dialects = (alias for alias in names if alias.name.split(".")[-1] in reader.dialects)
                    reader.dialects |= {alias.asname for alias in dialects if alias.asname}
                case ast.FunctionDef(name, decorator_list=[mark]) if reader.spelling(mark) == "prim_func":
                    if self.sources.setdefault(name, node) is not node:
                        raise ProgramError(f"two functions are called {name}")
                case ast.ClassDef(name, decorator_list=[mark]) if reader.spelling(mark) == "ir_module":
                    if self.class_name or self.sources:
                        raise ProgramError("a script holds one module, and no function outside it")
                    self.class_name = name
                    self.gather(node.body)
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    raise ProgramError(
                        f"{name} must be marked @T.prim_func, or @I.ir_module if it is a class"
                    )
                case ast.Assign([target], value) if not self.sources:
                    assign(reader, target, reader.read(value))
                case ast.Expr(ast.Call() as call) if reader.spelling(call) in commands:
                    reader.apply(commands[reader.spelling(call)], call)  # type: ignore[arg-type]
                case _ if not ignored(node):
                    raise ProgramError(
                        "a script is read, not run: it holds imports, constants, then functions or a module"
                    )

    def function(self, name: str) -> PrimFunc:
        """Read a function, and first those that it calls, since a call must know what they write."""
        if name in self.open:
            raise ProgramError(f"recursion is not supported: {' -> '.join([*self.open, name])}")
        if len(self.open) >= verify.MAX_CALL_DEPTH:
            raise ProgramError(f"calls are nested more than {verify.MAX_CALL_DEPTH} deep")
        if name not in self.functions:
            reader, node, names = self.reader, self.sources[name], self.reader.names
            self.open.append(name)
            reader.names = type(names)(names.maps[-1])
            body = [statement for statement in node.body if not self.is_alias(statement)]
            self.functions[name] = FunctionReader(reader, self.callee).function(node, body)
            reader.names = names
            self.open.pop()
        return self.functions[name]

    def is_alias(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name("cls")], ast.Name(name)):
                return name == self.class_name
        return False

    def callee(self, spelling: str) -> tuple[str, PrimFunc] | None:
        owner, _, name = spelling.rpartition(".")
        if owner not in ("", "cls", self.class_name) or not (owner or name in self.sources):
            return None
        if name not in self.sources:
            raise ProgramError(unknown("function", name, self.sources))
        func = self.function(name)
        return func.name, func
