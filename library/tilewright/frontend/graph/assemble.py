"""Making the module: a function for each distinct group, and an entry that calls them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.frontend.graph.fusion import fuse
from tilewright.frontend.graph.layout import lay_out
from tilewright.frontend.graph.stages import is_contraction
from tilewright.frontend.graph.tidy import Order, Tidied, reordered
from tilewright.frontend.tensor import Names, Tensor, function, identifier, redirect
from tilewright.ir import builder
from tilewright.ir.expr import Buffer, Load
from tilewright.ir.key import workload_key
from tilewright.ir.module import IRModule
from tilewright.ir.program import Definition, PrimFunc
from tilewright.ir.verify import make_call


def assemble(
    inputs: Sequence[Tensor], outputs: Mapping[str, Tensor], values: Mapping[Buffer, NDArray[Any]]
) -> IRModule:
    """A module whose entry takes `inputs`, then constants, then `outputs`. `values` holds the constants'."""
    graph = lay_out(list(outputs.values()))
    results = [Buffer(name, tensor.shape, tensor.dtype) for name, tensor in outputs.items()]
    held = graph.stands_for | dict(zip(graph.results, results))
    names, titles = Names([*(t.name for t in inputs), *outputs]), Names(["main"])
    weights: dict[tuple[Buffer, Order | None], Buffer] = {}
    constants: dict[str, NDArray[Any]] = {}
    functions: dict[str, PrimFunc] = {}
    calls = []

    def argument(origin: Buffer, order: Order | None) -> Buffer:
        if not origin.constant:
            return held[origin]
        if (origin, order) not in weights:
            name = names.unique(identifier(origin.name))
            constants[name] = np.require(reordered(values[held[origin]], order), requirements=["C", "A"])
            weights[origin, order] = Buffer(name, constants[name].shape, origin.dtype, constant=True)
        return weights[origin, order]

    for group in fuse(graph.stages, graph.results):
        tidied, result = Tidied(group), group[-1].buffer
        func = _function(tidied)
        if (key := workload_key(func)) not in functions:
            functions[key] = replace(func, name=titles.unique(_title(group, tidied.stages)))
        if result not in held:
            held[result] = replace(result, name=names.unique(result.name))
        args = [argument(origin, tidied.orders.get(origin)) for origin in tidied.inputs.values()]
        calls.append(make_call(functions[key].name, functions[key], [*args, held[result]]))
    main = builder.function([*inputs, *weights.values(), *results], *calls)
    with builder.ir_module() as frame:
        for func in (*functions.values(), main):
            builder.decl_function(func.name, func)
            builder.def_function(func.name, func)
    return replace(frame.module, constants=constants)


def _function(tidied: Tidied) -> PrimFunc:
    """Inputs get plain names, since the function serves every equal group."""
    plain = {buffer: replace(buffer, name="w" if buffer.constant else "x") for buffer in tidied.inputs}
    stages = [
        redirect(stage, lambda buffer, at: Load(plain.get(buffer, buffer), at)) for stage in tidied.stages
    ]
    return function("main", [*plain.values(), stages[-1].buffer], stages)


def _title(group: Sequence[Definition], stages: Sequence[Definition]) -> str:
    """Such as `matmul_add_128x384x1536`: the contractions, the result, and the axes of the main stage."""
    heavy = [stage for stage in stages if is_contraction(stage)]
    words = [stage.buffer.name for stage in heavy or [s for s in group if s.reducer][:1]]
    words += [stages[-1].buffer.name] * (stages[-1].reducer is None or not words)
    main = heavy[0] if heavy else stages[-1]
    return identifier("_".join([*words, "x".join(str(axis.extent) for axis in main.axes)]))
