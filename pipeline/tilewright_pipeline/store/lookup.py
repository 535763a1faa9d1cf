"""Choosing a stored schedule for a function and a target.

Code is always generated anew, for the target that is asked for. Rows are ranked by how like that target
theirs is, never by comparing times from different hardware.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tilewright.codegen import compile_program
from tilewright.errors import TargetError, TilewrightError
from tilewright.ir.key import family_key, workload_key
from tilewright.ir.module import IRModule, as_module, home
from tilewright.ir.program import PrimFunc
from tilewright.runtime.kernel import Kernel
from tilewright.schedule import Schedule
from tilewright.space.default import default_schedule
from tilewright.target import Target
from tilewright_pipeline.cluster.devices import survey
from tilewright_pipeline.store.schema import Row
from tilewright_pipeline.store.winner import Winner

Origin = Literal["tuned", "adapted", "default"]
ADAPTATIONS_TRIED = 3


@dataclass(frozen=True)
class Found:
    schedule: Schedule
    origin: Origin


def distance(target: Target, row: Row) -> tuple[float, ...] | None:
    """How unlike `target` a row's is, or None if it does not fit. A first 0: its trace suits as it is."""
    try:
        other = Target.parse(row["resolved_target"])
        if other.kind != target.kind:
            return None
        if not target.is_cpu:
            return (0, other.gpu != target.gpu) if other.gpu.arch == target.gpu.arch else None
        here, there = target.cpu, other.cpu
    except TargetError:  # one that a later version knows
        return None
    if not here.runs(there):
        return None
    threads = abs(math.log(here.threads / there.threads))
    unlike = (here.vector_bytes, here.threads) != (there.vector_bytes, there.threads)
    return unlike, -there.vector_bytes, threads, -len(there.isa), here.name != there.name, here != there


def ranked(
    winners: Iterable[Winner], func: PrimFunc, target: Target, hardware: str | None
) -> list[tuple[Winner, bool]]:
    """Those of `func`'s family that fit, most promising first, each with whether it applies as it is."""
    key, family = workload_key(func), family_key(func)
    extents = [extent for param in func.params for extent in param.shape]
    found: list[tuple[Any, Winner, bool]] = []
    for winner in winners:
        row = winner.row
        if row["family"] == family and (unlike := distance(target, row)) is not None:
            theirs = (extent for shape in json.loads(row["shapes"]) for extent in shape)
            apart = sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(extents, theirs))
            other = row["workload"] != key
            order = other, unlike[0], apart, unlike, row["hardware"] != hardware, -row["created_at"]
            found.append((order, winner, not other and not unlike[0]))
    return [(winner, exact) for _, winner, exact in sorted(found, key=lambda item: item[0])]


@functools.cache
def _hardware(target: Target) -> str | None:
    """The model of the device that runs `target` here."""
    return next((device.hardware for device in survey([str(target)]).devices), None)


def schedules(winners: list[Winner], func: PrimFunc, target: Target) -> Iterator[Found]:
    """Ever less informed schedules of `func`, the default last."""
    target = home(func, target)
    hardware, target = _hardware(target) if winners else None, target.resolved()
    for winner, exact in ranked(winners, func, target, hardware)[:ADAPTATIONS_TRIED]:
        if exact:
            try:
                yield Found(winner.replay(func), "tuned")
                continue
            except TilewrightError as error:
                warnings.warn(f"trial {winner.row['trial_id']} does not replay: {error}", stacklevel=2)
        with contextlib.suppress(TilewrightError):
            yield Found(default_schedule(func, target, winner.decisions), "adapted")
    yield Found(default_schedule(func, target), "default")


def choose(
    winners: list[Winner], program: PrimFunc | IRModule, target: Target
) -> tuple[Kernel, dict[str, Found]]:
    """The kernel, and where each function's schedule came from."""
    module = as_module(program)
    options = {name: schedules(winners, f, target) for name, f in module.functions.items() if f.blocks}
    chosen = {name: next(option) for name, option in options.items()}

    def build() -> Kernel:
        functions = dict(module.functions) | {name: found.schedule.func for name, found in chosen.items()}
        binary = compile_program(replace(module, functions=functions), target)
        return Kernel(binary, constants=module.constants, named_outputs=program is module)

    try:
        kernel = build()
    except TilewrightError:  # some stored schedule does not build here: find which
        for name, option in options.items():
            while chosen[name].origin != "default" and not _builds(chosen[name], target):
                chosen[name] = next(option)
        kernel = build()
    origins = {found.origin for found in chosen.values()} or {"default"}
    kernel.origin = origins.pop() if len(origins) == 1 else "mixed"
    return kernel, chosen


def _builds(found: Found, target: Target) -> bool:
    try:
        compile_program(found.schedule.func, target)
    except TilewrightError:
        return False
    return True
