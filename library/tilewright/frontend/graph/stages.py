"""Questions about a single stage."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.index import Div, Index, Mod, Var
from tilewright.ir.program import Definition


def points(axes: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in axes)


def own_axes(e: Index) -> set[Var]:
    """The axes in `e`, short of those inside a lookup's value."""
    return {atom for atom in e.atoms() if isinstance(atom, Var)}


def divisions(*indices: Index) -> list[Div | Mod]:
    return [atom for e in indices for atom in e.atoms() if isinstance(atom, Div | Mod)]


def nodes(stage: Definition) -> Iterator[Expr]:
    yield from stage.value.walk()
    yield from stage.init.walk() if stage.init else ()


def substitute(stage: Definition, values: Mapping[Var, Index]) -> Definition:
    """`stage` with `values` put into its expressions. Its axes are the caller's to replace."""
    init = stage.init and stage.init.substitute(values)
    return replace(stage, value=stage.value.substitute(values), init=init)


def operands(stage: Definition) -> list[Load]:
    """The loads that move with a reduce axis."""
    return [load for load in stage.loads if not load.vars.isdisjoint(stage.reduce)]


def is_contraction(stage: Definition) -> bool:
    """Whether the stage is a reduction that uses elements many times: a product or a sliding window."""
    return any(
        not load.vars.issuperset(stage.spatial) or any(points(e.vars) > e.hi - e.lo + 1 for e in load.at)
        for load in operands(stage)
    )


def weights(stage: Definition) -> list[Load]:
    """The constant operands of a contraction."""
    return [load for load in operands(stage) if load.buffer.constant] if is_contraction(stage) else []


def readers(stages: Iterable[Definition]) -> dict[Buffer, list[Definition]]:
    found: dict[Buffer, list[Definition]] = {}
    for stage in stages:
        for buffer in stage.reads:
            found.setdefault(buffer, []).append(stage)
    return found
