"""Default schedules: what `tw.build(func)` runs when nothing has been measured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.ir.module import IRModule, as_module, home
from tilewright.ir.program import PrimFunc
from tilewright.schedule import Schedule
from tilewright.space.inlining import AutoInline
from tilewright.space.parts import Context, Postproc, ScheduleRule
from tilewright.space.post_order import PostOrderApply
from tilewright.target import Target

# Tried in order. A list of rules declines by a refused step, or by leaving what a postproc rejects.
_RULES: tuple[Callable[[Target], list[ScheduleRule]], ...] = (ScheduleRule.create, lambda _: [AutoInline()])


def default_schedule(
    program: PrimFunc | IRModule, target: str | Target = "llvm", decisions: Mapping[str, Any] | None = None
) -> Schedule:
    """The likeliest decisions of the first rules that take the program; at worst, the postprocs alone.

    `decisions` are kept where they are on offer, which adapts the schedule of a nearby shape. A function on a
    virtual device gets the rules of that device.
    """
    context = Context(program, Target.parse(target).resolved())
    module = as_module(program)
    homes = {name: home(func, context.target).resolved() for name, func in module.functions.items()}
    if len(module) > 1 and (set(homes.values()) != {context.target} or not context.target.is_cpu):
        scheduled = {name: default_schedule(module[name], place).func for name, place in homes.items()}
        return Schedule(replace(module, functions=scheduled))
    context = replace(context, target=next(iter(homes.values()), context.target))

    def finished(sch: Schedule) -> bool:
        sch.enter_postproc()
        working, verdicts = sch.function, []
        for function in sch.mod.functions:
            sch.work_on(function)
            for postproc in Postproc.create(context.target):
                postproc.initialize(context)
                verdicts.append(postproc.apply(sch))
        sch.work_on(working)
        return all(verdicts)

    for rules in _RULES:
        with suppress(ScheduleError):
            sch = PostOrderApply(rules(context.target)).sample(
                program, context.target, 0, decisions, greedy=True
            )
            if sch is not None and finished(sch):
                return sch
    finished(sch := Schedule(program, 0, greedy=True))
    return sch
