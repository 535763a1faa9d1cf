"""LLVM text to an object or to assembly. The text is already optimised, so only code generation runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding

from tilewright.target.cpu import Cpu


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


def compile_text(text: str, cpu: Cpu) -> bytes:
    with _parsed(text, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, cpu: Cpu) -> str:
    with _parsed(text, cpu) as (machine, module):
        return str(machine.emit_assembly(module))
