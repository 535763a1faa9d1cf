"""Random programs on an OpenCL device, under its rules or under random steps: each result must be exact.

oclgrind --data-races --build-options -cl-opt-disable python fuzz/devices.py FIRST_SEED COUNT
"""

from __future__ import annotations

import contextlib
import random
import sys
import traceback
from pathlib import Path

import numpy as np
from programs import Program, random_steps, take

import tilewright as tw
from tilewright.space import Context, Postproc

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from gpu import checks, random_schedules


def mixed(func: tw.PrimFunc, rng: random.Random) -> tw.Schedule:
    """Steps of every kind among the GPU's own. Those that the GPU refuses are undone."""
    sch, verify = tw.Schedule(func, 0), Postproc.create("opencl")[-1]
    verify.initialize(Context(func, tw.Target.parse("opencl")))
    for _ in range(rng.randint(5, 40)):
        with contextlib.suppress(tw.ScheduleError, IndexError), sch.transaction():
            if rng.random() < 0.6:
                random_schedules.step(sch, rng)
            else:
                for step in random_steps(rng, sch.func):
                    take(sch, step)
            if not verify.apply(sch):
                raise tw.ScheduleError("refused")
    return sch


def check(seed: int) -> None:
    program = Program(rng := random.Random(seed))
    func, inputs = program.func, program.inputs()
    sch = mixed(func, rng) if seed % 2 else checks.sampled(func, "adreno", seed)
    np.testing.assert_equal(tw.build(sch, "opencl")(*inputs), tw.reference(func, *inputs))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = False
    for seed in range(first, first + count):
        print(f"seed {seed}", file=sys.stderr, flush=True)
        try:
            check(seed)
        except Exception:
            failed = True
            print(f"FAILED {seed}\n{traceback.format_exc(-3)}", file=sys.stderr)
    sys.exit(failed)
