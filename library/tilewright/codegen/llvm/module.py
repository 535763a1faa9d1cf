"""A module's functions as one LLVM module, with the calling convention of `Binary`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.codegen.llvm.builder import Builder, Value, constant
from tilewright.codegen.llvm.dots import with_unsigned_operands
from tilewright.codegen.llvm.statements import Statements
from tilewright.codegen.llvm.values import Values
from tilewright.errors import BuildError
from tilewright.ir.expr import Buffer
from tilewright.ir.program import PrimFunc
from tilewright.lower import arena, lower
from tilewright.lower.borders import specialise
from tilewright.lower.flat import FlatFunc, For, Invoke, Statement, walk
from tilewright.lower.loops import for_cpu
from tilewright.target.cpu import Cpu

SYMBOL = "tw_kernel"
MAX_SCRATCH = 1 << 40
_SIGNATURE = "(ptr %args, ptr %scratch, ptr %launch)"
_ARGS, _SCRATCH, _STATUS = Value("%args", "ptr"), Value("%scratch", "ptr"), Value("%status", "ptr")


@dataclass
class Function:
    """An emitted function's symbol, and the memory that it and its callees need."""

    symbol: str
    flat: FlatFunc
    scratch: int = 0
    state: int = 0
    state_offsets: dict[Buffer | Invoke, int] = field(default_factory=dict)
    callees: dict[Invoke, Function] = field(default_factory=dict)


class Module:
    """No name from the program reaches the text: symbols and values are numbered."""

    def __init__(self, functions: Mapping[str, PrimFunc], entry: str, cpu: Cpu) -> None:
        self.functions, self.cpu = functions, cpu
        self.definitions: list[str] = []
        self.declarations: dict[str, None] = {}
        self.emitted: dict[tuple[str, tuple[bool, ...]], Function | None] = {}
        self.entry = self.function(entry, tuple(p.constant for p in functions[entry].params))

    def text(self) -> str:
        bits = self.cpu.vector_bytes * 8
        # x86 cores order instructions themselves. LLVM's models of them take longer, and cause spills.
        model = {"x86_64": "generic", "aarch64": self.cpu.name}.get(self.cpu.arch)
        tuning = f' "tune-cpu"="{model}"' if model else ""
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f"attributes #0 = {{ nounwind {widths}{tuning} }}"
        return "\n\n".join([*self.definitions, "\n".join(self.declarations), attributes]) + "\n"

    def function(self, name: str, constant: tuple[bool, ...]) -> Function:
        """The function, made for calls that pass constants for these parameters."""
        key = name, constant
        if key in self.emitted:
            if (done := self.emitted[key]) is None:
                raise BuildError(f"function {name!r} calls itself")
            return done
        if name not in self.functions:
            raise BuildError(f"function {name!r} is called but not defined; build the module that has it")
        symbol, self.emitted[key] = f"{SYMBOL}_{len(self.emitted)}" if self.emitted else SYMBOL, None
        func = for_cpu(self.functions[name], self.cpu)
        fixed = [param for param, flag in zip(func.params, constant) if flag and param not in func.written]
        made = Function(symbol, flat := lower(func, fixed))
        known = {*flat.state, *(p for p in flat.params if flat.origins[p] in fixed)}
        for call in (statement for statement in flat.body if isinstance(statement, Invoke)):
            made.callees[call] = self.function(call.function, tuple(arg in known for arg in call.args))
        sizes: list[tuple[Buffer | Invoke, int]] = [
            *((b, b.nbytes) for b in flat.state),
            *((call, f.state) for call, f in made.callees.items()),
        ]
        for owner, size in sizes:
            made.state_offsets[owner] = made.state
            made.state += arena.aligned(size)
        _Body(self, made, flat.body, "")
        if made.state:
            _Body(
                self,
                made,
                (*flat.prepare, *(call for call, f in made.callees.items() if f.state)),
                "_prepare",
            )
        if max(made.scratch, made.state) > MAX_SCRATCH:
            raise BuildError(
                f"function {name!r} needs {max(made.scratch, made.state)} bytes for its intermediates"
            )
        total = made.scratch + made.state + sum(p.nbytes for p in flat.params)
        if self.cpu.arch == "hexagon" and total >= 1 << 31:
            raise BuildError(f"function {name!r} needs 2 GiB or more, and Hexagon's addresses have 32 bits")
        self.emitted[key] = made
        return made


class _Body:
    """Emits an entry point and its tasks. Scratch holds shared buffers, each thread's, then the callees'."""

    def __init__(self, module: Module, function: Function, body: tuple[Statement, ...], suffix: str) -> None:
        self.module, self.function, self.suffix, self.tasks = module, function, suffix, 0
        self.shared, self.private = arena.plan(body)
        self.used = self.shared.size + self.private.size * module.cpu.threads
        needs = [function.callees[s].scratch for s in walk(body) if isinstance(s, Invoke)]
        function.scratch = max(function.scratch, self.used + max(needs, default=0))
        emit = self.start()
        emit.b.effect("%status = alloca i32")
        emit.b.effect("store i32 0, ptr %status")
        emit.body(specialise(with_unsigned_operands(body, module.cpu)))
        emit.b.effect("%result = load i32, ptr %status")
        emit.b.effect("ret i32 %result")
        linkage = "" if function.symbol == SYMBOL else "internal "
        module.definitions.append(emit.b.text(f"define {linkage}i32 @{function.symbol}{suffix}{_SIGNATURE}"))

    def start(self) -> Statements:
        b = Builder(self.module.cpu, self.module.declarations)
        params, bases = {p: n for n, p in enumerate(self.function.flat.params)}, dict[Buffer, Value]()

        def base(buffer: Buffer) -> Value:
            if buffer in bases:
                return bases[buffer]
            if buffer in params:
                found = _element(b, _ARGS, params[buffer], "ptr")
            elif buffer in self.function.state_offsets:
                found = self.state(b, buffer)
            elif buffer in self.private.offsets:
                mine = b.offset(_SCRATCH, "i8", b.binary("mul", Value("%thread", "i64"), self.private.size))
                found = b.offset(mine, "i8", self.shared.size + self.private.offsets[buffer])
            else:
                found = b.offset(_SCRATCH, "i8", self.shared.offsets.get(buffer, 0))
            return bases.setdefault(buffer, found)

        return Statements(Values(b, base, _STATUS), self.outside)

    def state(self, b: Builder, owner: Buffer | Invoke) -> Value:
        state = _element(b, _ARGS, len(self.function.flat.params), "ptr")
        return b.offset(state, "i8", self.function.state_offsets[owner])

    def outside(self, emit: Statements, statement: For | Invoke) -> None:
        b = emit.b
        if isinstance(statement, For):
            return self.launch(emit, statement)
        args = _array(b, [*map(emit.v.base, statement.args), self.state(b, statement)])
        callee, scratch, result = (
            self.function.callees[statement],
            b.offset(_SCRATCH, "i8", self.used),
            b.fresh(),
        )
        b.effect(f"{result} = call i32 @{callee.symbol}{self.suffix}({args}, {scratch}, ptr %launch)")
        b.touch(statement.writes)
        failed = b.compare("icmp ne", Value(result, "i32", 1, b.depth), 0)
        b.branches([(failed, lambda: b.effect(f"store i32 1, {_STATUS}"))])

    def launch(self, emit: Statements, loop: For) -> None:
        self.tasks += 1
        name, outer = f"{self.function.symbol}{self.suffix}_task{self.tasks}", emit.v.running
        task = self.start()
        context = Value("%context", "ptr")
        for n, value in enumerate((_ARGS, _SCRATCH, _STATUS)):
            task.b.effect(f"{value.ref} = load ptr, {task.b.offset(context, 'i64', n)}")
        task.v.known = dict(emit.v.known)
        task.v.running = {var: _element(task.b, context, 3 + n, "i64") for n, var in enumerate(outer)}
        begin, end = Value("%begin", "i64"), Value("%end", "i64")
        task.b.branches([(task.b.compare("icmp slt", begin, end), lambda: task.serial(loop, begin, end))])
        task.b.effect("ret void")
        header = f"define internal void @{name}(ptr %context, i64 %begin, i64 %end, i64 %thread)"
        self.module.definitions.append(task.b.text(header))
        captured = _array(emit.b, [_ARGS, _SCRATCH, _STATUS, *outer.values()], "i64")
        count, threads = constant(loop.var.extent, "i64"), constant(self.module.cpu.threads, "i64")
        emit.b.effect(f"call void %launch(ptr @{name}, {captured}, {count}, {threads})")
        emit.b.touch(loop.writes)


def _element(b: Builder, array: Value, n: int, scalar: str) -> Value:
    return b.make(f"load {scalar}, {b.offset(array, scalar, n)}", scalar, 1, 0)


def _array(b: Builder, values: list[Value], cell: str = "ptr") -> Value:
    array = b.alloca(f"[{len(values)} x {cell}]")
    for n, value in enumerate(values):
        b.effect(f"store {value}, {b.offset(array, cell, n)}")
    return array
