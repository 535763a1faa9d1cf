"""LLVM text to an object or to assembly. The text is already optimised, so only code generation runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding

from tilewright.target.cpu import Cpu, host_cpu


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


@contextmanager
def _parsed(text: str, cpu: Cpu) -> Iterator[tuple[binding.TargetMachine, binding.ModuleRef]]:
    machine = _machine(cpu.triple, cpu.llvm_cpu, cpu.llvm_features)
    header = f'target triple = "{cpu.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    # A context keeps its constants for life, so each module gets its own.
    with binding.create_context() as context, binding.parse_assembly(header + text, context) as module:
        module.verify()
        yield machine, module


def emit_here(kind: str, text: str, cpu: Cpu) -> Any:
    with _parsed(text, cpu) as (machine, module):
        return machine.emit_object(module) if kind == "object" else machine.emit_assembly(module)


def _emit(kind: str, text: str, cpu: Cpu) -> Any:
    if cpu.arch == host_cpu().arch:
        return emit_here(kind, text, cpu)
    from tilewright.codegen.llvm import isolated

    return isolated.emit(kind, text, cpu)


def compile_text(text: str, cpu: Cpu) -> bytes:
    return bytes(_emit("object", text, cpu))


def assembly(text: str, cpu: Cpu) -> str:
    return str(_emit("assembly", text, cpu))
