"""`tw.build`: from a program or a schedule to a kernel."""

from __future__ import annotations

from tilewright.codegen import compile_program
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import PrimFunc
from tilewright.runtime.kernel import Kernel
from tilewright.schedule import Schedule
from tilewright.target import Target


def build(program: Schedule | PrimFunc | IRModule, target: str | Target = "llvm") -> Kernel:
    """Compile a `Schedule` exactly as it is, or a function or module as the default rules schedule it.

    A module's kernel has the module's constants bound, and returns its outputs as a dict.
    """
    target = Target.parse(target)
    if isinstance(program, Schedule):
        module, origin = program.mod, "scheduled"
        named_outputs = len(module) > 1 or bool(module.constants)
    else:
        from tilewright.space.default import default_schedule

        as_module(program)
        module, origin = default_schedule(program, target).mod, "default"
        named_outputs = isinstance(program, IRModule)
    binary = compile_program(module, target)
    return Kernel(binary, origin, constants=module.constants, named_outputs=named_outputs)
