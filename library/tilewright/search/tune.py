"""`tw.tune`: from a program and a budget to the fastest kernel found on this machine.

The rest of the library is imported inside the call: on its clock, and while its children start.
"""

from __future__ import annotations

import contextlib
import numbers
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.ir.module import IRModule
    from tilewright.ir.program import PrimFunc
    from tilewright.search.result import TuneResult
    from tilewright.search.warm import Hint
    from tilewright.target import Target

DEFAULT_SECONDS = 5.0


def tune(
    program: PrimFunc | IRModule,
    target: str | Target = "llvm",
    *,
    seconds: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    rules: Sequence[Any] | None = None,
    postprocs: Sequence[Any] | None = None,
    mutators: Sequence[Any] | None = None,
    space: Any = None,
    cost_model: Any = None,
    strategy: Any = None,
    warm_start: Hint | Iterable[Hint] = (),
    baseline: bool = True,
) -> TuneResult:
    """Search for `seconds` of wall time, all included, or for `trials`; with neither, for five seconds.

    The default schedule is tried first, so the result is never slower; `baseline=False` leaves it out.
    `warm_start` holds earlier results, traces or named decisions, of this shape or a nearby one.
    A module's distinct functions share the budget, by their calls and the gain expected of them.
    """
    started = time.monotonic()
    from tilewright.ir.module import as_module
    from tilewright.runtime.runner import Runner
    from tilewright.search.budget import check_limits
    from tilewright.search.builder import Builder, default_processes
    from tilewright.search.trial import TuneError
    from tilewright.target import Target
    from tilewright.target.cpu import host_cpu

    seconds = DEFAULT_SECONDS if seconds is None and trials is None else seconds
    check_limits(seconds, trials)
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise TuneError(f"seed must be a whole number of at least 0, not {seed!r:.40}")
    module, target = as_module(program), Target.parse(target)
    if target.is_cpu and not host_cpu().runs(target.cpu):
        from tilewright.runtime.cpu import require_runnable

        require_runnable(target)

    with contextlib.ExitStack() as stack:
        processes = min(default_processes(), trials or default_processes())
        builder = stack.enter_context(Builder(target.resolved(), processes))
        runner = stack.enter_context(Runner(None, target, int(seed)))

        from tilewright.search import warm
        from tilewright.search.generator import Generator, SearchParts
        from tilewright.search.result import conclude
        from tilewright.search.session import Session, Tuning
        from tilewright.search.tasks import tasks_of

        if not (tasks := tasks_of(module, target)):
            raise TuneError(f"nothing to tune: no function computes on {target} without calling another")
        given = SearchParts(rules, postprocs, mutators, space, cost_model, strategy, baseline)
        hints, tunings = warm.listed(warm_start), []
        for task in tasks:
            parts, near = given.load(target, clone=len(tasks) > 1), warm.neighbours(hints, task.func)
            generator = Generator(task.func, target, parts, int(seed), (), near)
            tunings.append(Tuning(task, task.func.script(), stack.enter_context(generator)))
        Session(builder, runner, seconds, trials, started).run(tunings, relinked=len(module) > 1)
    return conclude(program, target, tunings)
