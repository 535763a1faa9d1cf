"""Which blocks Hexagon's vector unit can compute. The others run on its scalar unit."""

from __future__ import annotations

from tilewright.ir import dtypes
from tilewright.ir.expr import Cast, Const, Expr, Op
from tilewright.ir.program import Block
from tilewright.target.cpu import Cpu

MAX_SCALAR_STEPS = 8  # a vector loop this short is quicker step by step
# HVX floats do not round as IEEE 754 does, which the code for exp, log and the half types relies on.
_FLOAT_OPERATIONS = ("add", "sub", "mul", "neg", "abs", "min", "max", "lt", "le", "eq", "ne")


def computes(block: Block, cpu: Cpu) -> bool:
    return "hvx" in cpu.isa and all(_fits(e, cpu) for e in block.definition.value.walk())


def _fits(e: Expr, cpu: Cpu) -> bool:
    types = {e.dtype, *(operand.dtype for operand in e.operands if isinstance(e, Op | Cast))}
    if any(dtypes.itemsize(dtype) > 4 for dtype in types):
        return False
    if floats := set(filter(dtypes.is_float, types)):
        known = e.name in _FLOAT_OPERATIONS if isinstance(e, Op) else not isinstance(e, Cast)
        return "hvxfloat" in cpu.isa and floats == {"float32"} and known
    return not (isinstance(e, Op) and e.name.endswith(("div", "mod"))) or isinstance(e.args[1], Const)
