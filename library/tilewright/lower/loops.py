"""Loop kinds made final: what a schedule asked for, in the form that a CPU can run."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir import dtypes
from tilewright.ir.expr import Cast, IndexValue
from tilewright.ir.index import Var
from tilewright.ir.program import Block, Call, Loop, LoopKind, PrimFunc, blocks_under, leaves
from tilewright.lower import hvx
from tilewright.schedule.edit import map_blocks, rebound
from tilewright.target.cpu import Cpu

MAX_UNROLLED_VECTORS = 8
MAX_AUTO_UNROLL = 64


def lanes_for(blocks: list[Block], cpu: Cpu) -> int:
    """How many lanes of the widest type in these blocks fill a vector."""
    if cpu.arch == "hexagon" and not all(hvx.computes(block, cpu) for block in blocks):
        return 1
    sizes = [
        4 if isinstance(e, IndexValue) else dtypes.itemsize(dtypes.arithmetic(e.dtype))
        for block in blocks
        for e in block.definition.value.walk()
        if e.dtype != "bool" or isinstance(e, Cast)
    ]
    return cpu.vector_bytes // max(sizes, default=1)


def for_cpu(func: PrimFunc, cpu: Cpu) -> PrimFunc:
    """On any path at most one loop is parallel, and one, inside it, is a vector of at most a register.

    A loop that cannot run as asked runs in order, which means the same.
    """

    def visit(node: Loop | Block, threaded: bool, auto: int) -> tuple[Loop | Block, ...]:
        if isinstance(node, Block):
            return (node,)
        auto = node.annotations.get("pragma_auto_unroll_max_step", auto)
        auto = min(auto, MAX_AUTO_UNROLL) if isinstance(auto, int) else 0
        kind: LoopKind = node.kind
        if node.extent == 1 or kind == "thread" or (kind == "parallel" and threaded):
            kind = "serial"
        body = tuple(new for child in node.body for new in visit(child, threaded or kind == "parallel", auto))
        if node.extent == 1:
            return body
        if kind == "vectorized":
            if _has_lanes(node.var, body):
                return (_registers_wide(replace(node, body=body), cpu),)
            kind = "serial"
        if kind == "serial" and auto and node.extent * _steps(body) <= auto:
            kind = "unroll"
        return (Loop(node.var, body, kind, None, node.annotations),)

    body = [(node,) if isinstance(node, Call) else visit(node, cpu.threads == 1, 0) for node in func.body]
    return replace(func, body=tuple(node for nodes in body for node in nodes))


def _steps(body: tuple[Loop | Block, ...]) -> float:
    costs = {"unroll": None, "vectorized": 1}
    return sum(math.prod(costs.get(l.kind, math.inf) or l.extent for l in path) for _, path in leaves(body))


def _has_lanes(var: Var, body: tuple[Loop | Block, ...]) -> bool:
    """Whether each block gives every lane an element of its own, or a term of one element."""
    return all(
        isinstance(block, Block)
        and (var in block.spatial_loops) != (var in block.reduce_loops)
        and var not in block.repeats
        and all(loop.kind in ("serial", "unroll") for loop in path)
        for block, path in leaves(body)
    )


def _registers_wide(loop: Loop, cpu: Cpu) -> Loop:
    lanes = lanes_for(blocks_under(loop), cpu)
    if lanes == 1 or (cpu.arch == "hexagon" and loop.extent <= hvx.MAX_SCALAR_STEPS):
        return replace(loop, kind="unroll" if loop.extent <= MAX_UNROLLED_VECTORS else "serial")
    if loop.extent <= lanes:
        return loop
    outer, lane = Var(loop.var.name, -(-loop.extent // lanes)), Var("lane", lanes)
    value = outer.index * lanes + lane.index
    values, guard = {loop.var: value}, loop.extent - 1 - value
    body = tuple(map_blocks(node, lambda block: rebound(block, values, (), guard)) for node in loop.body)
    kind: LoopKind = "unroll" if outer.extent <= MAX_UNROLLED_VECTORS else "serial"
    return Loop(outer, (Loop(lane, body, "vectorized"),), kind)
