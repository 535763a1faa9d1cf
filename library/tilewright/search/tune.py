"""`tw.tune`: from a program and a budget to the fastest kernel found on this machine."""

from __future__ import annotations

import contextlib
import itertools
import json
import numbers
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.ir.dtypes import numpy_dtype
from tilewright.ir.key import family_key
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import PrimFunc
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.runner import Runner
from tilewright.schedule import Trace
from tilewright.search.budget import check_limits
from tilewright.search.builder import MAX_PROCESSES, Builder
from tilewright.search.generator import Generator
from tilewright.search.parts import SearchParts
from tilewright.search.result import TaskResult, TuneResult
from tilewright.search.session import Session, Tuning
from tilewright.search.tasks import assemble, load_trace, tasks_of
from tilewright.search.trial import RULE_ERROR, Decisions, Trial, TuneError
from tilewright.target import Target
from tilewright.target.cpu import host_cpu

DEFAULT_SECONDS = 5.0
Hint = TuneResult | Trial | Trace | Decisions | str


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
    seconds = DEFAULT_SECONDS if seconds is None and trials is None else seconds
    check_limits(seconds, trials)
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise TuneError(f"seed must be a whole number of at least 0, not {seed!r:.40}")
    module, target = as_module(program), Target.parse(target)
    if not (tasks := tasks_of(module, target)):
        raise TuneError(f"there is nothing to tune: no function computes on {target} without calling another")
    relinked = len(module) > 1
    given = SearchParts(*map(_listed, (rules, postprocs, mutators)), space, cost_model, strategy)
    hints = [warm_start] if isinstance(warm_start, Mapping | str) else _listed(warm_start) or []
    hints = hints if isinstance(hints, list) else [hints]

    with contextlib.ExitStack() as stack:
        scripts = [task.func.script() for task in tasks]
        processes = min(host_cpu().threads, MAX_PROCESSES, trials or MAX_PROCESSES)
        builder = stack.enter_context(Builder(target.resolved(), processes))
        runner = stack.enter_context(Runner(scripts[0], target, int(seed)))
        tunings = []
        for task, script in zip(tasks, scripts):
            parts, near = given.load(target, clone=len(tasks) > 1), _neighbours(hints, task.func)
            generator = Generator(task.func, target, parts, int(seed), (), near, baseline)
            tunings.append(Tuning(task, script, stack.enter_context(generator)))
        Session(builder, runner, seconds, trials, started).run(tunings, relinked)

    results = {tuning.task.names[0]: _result(tuning) for tuning in tunings}
    if relinked:
        return _whole(module, target, tunings, results)
    assert tunings[0].winner is not None
    built, trial = tunings[0].winner
    assert built.binary is not None and trial.latency_s is not None
    kernel = Kernel(built.binary, "tuned", constants=module.constants, named_outputs=program is module)
    return TuneResult(kernel, load_trace(trial.trace), trial.latency_s, results)


def _listed(given: Any) -> Any:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else given


def _neighbours(hints: Sequence[Hint], func: PrimFunc) -> Iterator[str | Decisions]:
    """Each hint's best first, then each one's second best, and so on."""

    def ranked(hint: Hint) -> list[str | Decisions]:
        if isinstance(hint, TuneResult):
            tasks = [task for task in hint.tasks.values() if task.trace]
            alike = [task for task in tasks if len(tasks) == 1 or family_key(task.func) == family_key(func)]
            if not alike:
                return []
            near = min(alike, key=lambda task: abs(np.log(_size(task.func) / _size(func))))
            fast = sorted(
                (trial for trial in near.trials if trial.ok), key=lambda trial: trial.latency_s or 0
            )
            return [json.dumps((near.trace or Trace()).to_json()), *(trial.trace for trial in fast[:5])]
        if isinstance(hint, Trace | Trial):
            return [hint.named_decisions() if isinstance(hint, Trace) else hint.trace]
        if isinstance(hint, Mapping | str):
            return [hint]
        raise TuneError(f"warm_start takes results, trials, traces or dicts of decisions, not {hint!r:.60}")

    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(ranked, hints))))


def _size(func: PrimFunc) -> int:
    return 1 + sum(param.size for param in func.params)


def _result(tuning: Tuning) -> TaskResult:
    task, generator, trials = tuning.task, tuning.generator, tuning.trials
    if tuning.winner is None and (trials or generator.discarded or generator.exhausted):
        raise TuneError(f"no valid kernel for {task.func.name}: {tuning.why_nothing_ran()}")
    if raised := [trial.error for trial in trials if trial.status == RULE_ERROR]:
        warnings.warn(
            f"{len(raised)} of {len(trials)} trials failed; in the first, {raised[0]}", stacklevel=3
        )
    best = tuning.winner[1] if tuning.winner else None
    trace, latency_s, spread = (load_trace(best.trace), best.latency_s, best.spread) if best else (None,) * 3
    return TaskResult(
        task.func,
        task.calls,
        trace,
        latency_s,
        spread,
        tuning.default_s,
        trials,
        generator.exhausted,
        dict(generator.discarded),
    )


def _whole(
    module: IRModule, target: Target, tunings: Sequence[Tuning], results: Mapping[str, TaskResult]
) -> TuneResult:
    """The module built from its functions' winners, and timed as a whole: their caches are colder there."""
    from tilewright.codegen import compile_program

    traces = {
        name: (result.func, result.trace)
        for tuning, result in zip(tunings, results.values())
        for name in tuning.task.names
        if result.trace
    }
    sch = assemble(module, target, traces)
    kernel = Kernel(compile_program(sch.mod, target), "tuned", constants=module.constants, named_outputs=True)
    arrays = [np.ones(param.shape, numpy_dtype(param.dtype)) for param in kernel.params]
    times: list[float] = []
    try:
        while len(times) < 3 or (len(times) < 200 and sum(times) < 0.01):
            began = time.perf_counter()
            kernel(*arrays)
            times.append(time.perf_counter() - began)
    except TilewrightError:  # ones are no valid indices for it, or a device is absent
        times = [sum(result.calls * (result.latency_s or 0.0) for result in results.values())]
    return TuneResult(kernel, sch.trace, statistics.median(times), results)
