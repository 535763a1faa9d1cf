"""Code generation: a scheduled program becomes a Binary for its target."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.codegen.binary import Binary, Param

if TYPE_CHECKING:
    from tilewright.ir.module import IRModule
    from tilewright.ir.program import PrimFunc
    from tilewright.target import Target


def signature(func: PrimFunc) -> tuple[Param, ...]:
    return tuple(Param(p.name, p.shape, p.dtype, p in func.written, p.constant) for p in func.params)


def compile_program(program: PrimFunc | IRModule, target: Target) -> Binary:
    """Compile exactly as scheduled."""
    from tilewright.codegen.llvm.machine import compile_text
    from tilewright.codegen.llvm.module import Module
    from tilewright.ir.module import as_module, home

    module = as_module(program)
    homes = {home(func, target) for func in module.functions.values()} - {target}
    if not target.is_cpu or any(other.resolved() != target.resolved() for other in homes):
        from tilewright.codegen.planner import compile_plan

        return compile_plan(module, target)
    emitted = Module(module.functions, module.entry, target.cpu)
    text, entry = emitted.text(), emitted.entry
    return Binary(
        target=str(target.resolved()),
        params=signature(module[module.entry]),
        symbol=entry.symbol,
        code=compile_text(text, target.cpu),
        source=text,
        threads=target.cpu.threads,
        scratch_bytes=entry.scratch,
        state_bytes=entry.state,
    )
