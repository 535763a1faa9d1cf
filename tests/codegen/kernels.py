"""Building small programs for each kind of CPU that this machine can stand in for."""

import pytest

import tilewright as tw
from codegen import guarded
from tilewright.codegen import compile_program
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.index import Var
from tilewright.ir.program import Definition, nest
from tilewright.target.cpu import host_cpu

OTHERS = ["llvm:cpu=haswell", "llvm:cpu=x86-64"] * (host_cpu().arch == "x86_64")
TARGETS = ["llvm", *(target for target in OTHERS if host_cpu().runs(tw.Target.parse(target).cpu))]
each_target = pytest.mark.parametrize("target", TARGETS)
each_width = pytest.mark.parametrize("vector", [False, True], ids=["scalar", "vector"])


def run(sch, target, *inputs):
    """The outputs, with every buffer next to a page that faults."""
    return guarded.run(compile_program(sch.mod, tw.Target.parse(target)), inputs)


def elementwise(make, arrays, vector):
    """A schedule with an output for each value in the dict that `make` gives for the arrays' elements."""
    i = Var("i", len(arrays[0]))
    inputs = [Buffer(f"x{n}", array.shape, array.dtype.name) for n, array in enumerate(arrays)]
    values = make(*(Load(buffer, (i.index,)) for buffer in inputs))
    outputs = {name: Buffer(name, (i.extent,), value.dtype) for name, value in values.items()}
    body = tuple(nest(name, Definition(outputs[name], (i,), (i,), value)) for name, value in values.items())
    sch = tw.Schedule(tw.PrimFunc((*inputs, *outputs.values()), body))
    for name in values if vector else ():
        sch.vectorize(sch.get_loops(name)[0])
    return sch
