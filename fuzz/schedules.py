"""Random programs under random steps: each step is refused and changes nothing, or keeps the result.

python fuzz/schedules.py --count 100000      # accepted schedules of five or more steps
python fuzz/schedules.py --show SEED         # one seed's failure, with needless steps taken out
python fuzz/schedules.py --hypothesis 200    # the same property under Hypothesis, seeded
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import multiprocessing
import random
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from programs import Program, Step, exists, random_steps, take

import tilewright as tw
import tilewright.codegen.llvm.module
import tilewright.ir.script
from tilewright.codegen import compile_program
from tilewright.ir.key import workload_key
from tilewright.target.cpu import host_cpu

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from codegen import guarded

TARGETS = [tw.Target.parse("llvm:threads=2")]
if host_cpu().arch == "x86_64":
    others = [tw.Target.parse(f"llvm:cpu={cpu},threads=2") for cpu in ("haswell", "x86-64")]
    TARGETS += [target for target in others if host_cpu().runs(target.cpu)]
COUNTS = Counter[str]()
MIN_STEPS, PER_PROGRAM, CPU_SECONDS = 5, 8, 20


class Case:
    """A program and its right result. The seed gives the program by its high bits, and the steps by all."""

    def __init__(self, rng: random.Random) -> None:
        program = Program(rng)
        self.func, self.inputs = program.func, program.inputs()
        expected = tw.reference(self.func, *self.inputs)
        self.expected = expected if isinstance(expected, tuple) else (expected,)
        self.steps: list[Step] = []

    def attempt(self, sch: tw.Schedule, step: Step) -> None:
        if exists(before := sch.func, step):
            self.steps.append(step)
            try:
                take(sch, step)
            except tw.ScheduleError:
                assert sch.func is before, "a refused step changed the program"
                self.steps.pop()

    def schedule(self, rng: random.Random, func: tw.PrimFunc | None = None) -> tw.Schedule:
        sch, wanted, self.steps = tw.Schedule(func or self.func), rng.choice((5, 6, 8, 10, 13, 18)), []
        for _ in range(5 * wanted):
            for step in random_steps(rng, sch.func) if len(self.steps) < wanted else ():
                self.attempt(sch, step)
        return sch

    def check(self, sch: tw.Schedule, target: tw.Target, round_trips: bool) -> None:
        self.compare(sch.func, target)
        if round_trips:
            key, data = workload_key(sch.func), json.loads(json.dumps(sch.trace.to_json()))
            assert workload_key(tw.Trace.from_json(data).apply(tw.Schedule(self.func)).func) == key, "JSON"
            exec(sch.trace.as_python(), {"sch": (again := tw.Schedule(self.func))})
            assert workload_key(again.func) == key, "as_python"
            try:
                parsed = tw.parse(sch.func.script())
            except tw.ProgramError:  # the parser refuses what it cannot prove from the text alone
                COUNTS["scripts refused"] += 1
                return
            assert workload_key(parsed) == key, "script"
            COUNTS["scripts read back"] += 1
            self.compare(copy.copy(self).schedule(random.Random(key), parsed).func, target)

    def compare(self, func: tw.PrimFunc, target: tw.Target) -> None:
        for found, right in zip(guarded.run(compile_program(func, target), self.inputs), self.expected):
            assert np.array_equal(found, right), "wrong result"


def _signature(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {str(error).splitlines()[0][:130] if str(error) else ''}"


def _work(progress: Any, count: int, every: int) -> None:
    """`progress` is the current seed, the schedules that passed, their steps, and the failures."""
    case = None
    while progress[1] < count:
        seed = progress[0]
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            case = case if case and seed % PER_PROGRAM else Case(random.Random(seed // PER_PROGRAM))
            sch = case.schedule(random.Random(-seed))
            if len(case.steps) >= MIN_STEPS:
                case.check(sch, TARGETS[seed % len(TARGETS)], bool(every) and seed % every == 0)
                progress[1], progress[2] = progress[1] + 1, progress[2] + len(case.steps)
                COUNTS.update(step[0] for step in case.steps)
        except Exception as error:
            progress[3] += 1
            print(f"seed {seed}: {_signature(error)}", flush=True)
        progress[0] += 1
    print(dict(COUNTS.most_common()), flush=True)


def fuzz(first: int, count: int, every: int) -> int:
    context = multiprocessing.get_context("fork")
    progress = context.RawArray("q", [first, 0, 0, 0])
    while progress[1] < count:
        (child := context.Process(target=_work, args=(progress, count, every), daemon=True)).start()
        while child.exitcode is None:
            child.join(60)
            print("next seed {}; {} schedules right, with {} steps; {} failed".format(*progress), flush=True)
        if child.exitcode:
            print(f"seed {progress[0]}: the process ended with {child.exitcode}", flush=True)
            progress[0], progress[3] = progress[0] + 1, progress[3] + 1
    return int(progress[3])


def _failure(action: Callable[[], object]) -> int | None:
    """A number for the way in which `action` fails."""

    def quietly() -> None:
        try:
            action()
        except Exception as error:
            sys.exit(1 + hash(_signature(error)[:26]) % 250)

    (child := multiprocessing.get_context("fork").Process(target=quietly)).start()
    child.join()
    return child.exitcode


def show(seed: int, every: int) -> None:
    case, target = Case(random.Random(seed // PER_PROGRAM)), TARGETS[seed % len(TARGETS)]
    with contextlib.suppress(Exception):
        case.schedule(random.Random(-seed))

    def replay(steps: list[Step], loud: bool = False) -> None:
        sch = tw.Schedule(case.func)
        for step in steps:
            case.attempt(sch, step)
        if loud:
            print(sch.func.script(), flush=True)
        case.check(sch, target, bool(every) and seed % every == 0)

    steps = list(case.steps)
    compile_program(case.func, target)  # so that the children find everything loaded
    failure = _failure(lambda: replay(steps))
    for n in reversed(range(len(steps))):
        fewer = steps[:n] + steps[n + 1 :]
        steps = fewer if _failure(lambda: replay(fewer)) == failure else steps  # noqa: B023
    print(target, *steps, sep="\n", flush=True)
    replay(steps, loud=True)


def under_hypothesis(examples: int) -> None:
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True), st.randoms(use_true_random=True), st.sampled_from(TARGETS))
    def keeps_the_result(program: random.Random, steps: random.Random, target: tw.Target) -> None:
        case = Case(program)
        case.check(case.schedule(steps), target, round_trips=steps.random() < 0.3)

    keeps_the_result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--round-trips", type=int, default=50, help="of one schedule in so many; 0 for none")
    parser.add_argument("--show", type=int)
    parser.add_argument("--hypothesis", type=int)
    options = parser.parse_args()
    if options.show is not None:
        show(options.show, options.round_trips)
    elif options.hypothesis:
        under_hypothesis(options.hypothesis)
    else:
        sys.exit(min(1, fuzz(options.seed, options.count, options.round_trips)))
