"""A module as distinct functions to tune, and their traces put back together."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from tilewright.ir.key import workload_key
from tilewright.ir.module import IRModule, home, unplaced
from tilewright.ir.program import PrimFunc
from tilewright.schedule import Schedule, Trace
from tilewright.space.default import default_schedule
from tilewright.target import Target


@dataclass(frozen=True)
class Task:
    """`func` stands for the module's functions `names`, which one run of the module calls `calls` times."""

    func: PrimFunc
    names: tuple[str, ...]
    calls: int


def call_counts(module: IRModule) -> dict[str, int]:
    """How often one run of the entry runs each function that it reaches."""
    callees = {name: func.callees for name, func in module.functions.items()}
    counts = Counter({module.entry: 1})
    for name in reversed(list(TopologicalSorter(callees).static_order())):
        for callee in callees.get(name, ()):
            counts[callee] += counts[name]
    return {name: counts[name] for name in module if counts[name]}


def tasks_of(module: IRModule, target: Target) -> list[Task]:
    """The distinct functions that can be timed alone on `target`: those that compute and call no other."""
    found: dict[str, Task] = {}
    for name, calls in call_counts(module).items():
        func = module[name]
        if func.blocks and not func.callees and home(func, target).resolved() == target.resolved():
            task = found.setdefault(key := workload_key(func), Task(unplaced(func), (), 0))
            found[key] = Task(task.func, (*task.names, name), task.calls + calls)
    return list(found.values())


def assemble(module: IRModule, target: Target, traces: Mapping[str, tuple[PrimFunc, Trace]]) -> Schedule:
    """The module, each function scheduled by the trace of one like it, or else by the default rules."""
    sch = Schedule(module)
    working = sch.function
    for name, func in module.functions.items():
        sch.work_on(name)
        if name in traces:
            _moved(translated(traces[name][1], traces[name][0], func), name).apply(sch)
        elif func.blocks:
            _moved(default_schedule(unplaced(func), home(func, target)).trace, name).apply(sch)
    sch.work_on(working)
    return sch


def translated(trace: Trace, like: PrimFunc, func: PrimFunc) -> Trace:
    """A trace of `like`, for the same computation under other names. Blocks that steps make count too."""
    names = dict(zip(like.blocks, func.blocks))
    for position, step in enumerate(trace.instructions):
        if step.kind.name == "GetSBlock" and step.attrs[0] not in ("root", *names):
            before = Trace(trace.instructions[:position], trace.decisions)
            theirs, ours = before.apply(Schedule(like)), before.renamed(names).apply(Schedule(func))
            names |= zip(theirs.func.blocks, ours.func.blocks)
    return trace.renamed(names)


def load_trace(text: str) -> Trace:
    return Trace.from_json(json.loads(text))


def _moved(trace: Trace, function: str) -> Trace:
    moved = Trace()
    for step in trace.instructions:
        if step.kind.name == "GetSBlock":
            moved.append(replace(step, attrs=(step.attrs[0], function)))
        elif step.kind.name != "EnterPostproc":
            moved.append(step, trace.decisions.get(step))
    return moved
