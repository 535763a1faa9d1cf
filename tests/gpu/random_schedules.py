"""Seeded schedules that bind, stage and attach at random. As a script, it checks a range of seeds."""

import contextlib
import random
import sys

import numpy as np

import tilewright as tw
from gpu.checks import normal, sampled
from tilewright.space import Context, Postproc

AXES = ["blockIdx.x", "blockIdx.y", "vthread.x", "threadIdx.x", "threadIdx.x", "threadIdx.x", "threadIdx.y"]


def workloads():
    return [
        tw.ops.dense(m=6, n=10, k=12, activation="relu"),
        tw.ops.conv1d(w=9, ci=3, co=4, kernel=3, padding=1, bias=True),
        tw.ops.softmax(5, 12),
        tw.ops.layer_norm(4, 10),
        tw.ops.attention(2, 4, 3),
        tw.ops.reduce((4, 6, 5), (0, 2), "max"),
    ]


def step(sch, rng):
    name = rng.choice(list(sch.func.blocks))
    loops = sch.get_loops(name) or [sch.add_unit_loop(name)]
    loop, scope = rng.choice(loops), rng.choice(["shared", "shared", "local"])
    hosts = [host for other in sch.get_consumers(name) for host in sch.get_loops(other)] or loops
    match rng.choice("sssbbbbbfrccaaawevupid"):
        case "s":
            sch.split(loop, [None, rng.randint(2, 5)])
        case "b":
            sch.bind(loop, rng.choice(AXES[:2] if loop is loops[0] and rng.random() < 0.7 else AXES[2:]))
        case "f":
            sch.fuse(*loops[(at := loops.index(loop)) : at + 2])
        case "r":
            sch.reorder(*rng.sample(loops, min(2, len(loops))))
        case "c":
            sch.compute_at(sch.cache_read(name, rng.randrange(2), scope), loop)
        case "a":
            sch.compute_at(name, rng.choice(hosts))
        case "w":
            sch.reverse_compute_at(sch.cache_write(name, 0, scope), loop)
        case "e":
            sch.reverse_compute_at(rng.choice(sch.get_consumers(name) or [name]), loop)
        case "v":
            sch.vectorize(loops[-1])
        case "u":
            sch.set_scope(name, 0, scope)
        case "p":
            sch.annotate(loop, "software_pipeline_stage", [0, rng.randint(1, 2)])
        case "i":
            sch.unroll(loop)
        case "d":
            sch.decompose_reduction(name, loop)


def schedule(func, target, seed):
    """Steps that a GPU refuses are undone, so that long schedules come out."""
    rng, sch = random.Random(seed), tw.Schedule(func, seed)
    verify = Postproc.create(target)[-1]
    verify.initialize(Context(func, tw.Target.parse(target)))
    for _ in range(rng.randint(10, 70)):
        with contextlib.suppress(tw.ScheduleError), sch.transaction():
            step(sch, rng)
            if not verify.apply(sch):
                raise tw.ScheduleError("refused")
    return sch


def wrong_seeds(seeds, target):
    """Every third seed is a candidate of the target's own space."""
    wrong, funcs = [], workloads()
    for seed in seeds:
        func = funcs[seed // 3 % len(funcs)]
        sch, inputs = (schedule if seed % 3 else sampled)(func, target, seed), normal(func, seed)
        if not np.allclose(tw.build(sch, target)(*inputs), tw.reference(func, *inputs), atol=1e-4):
            wrong.append(seed)
    return wrong


if __name__ == "__main__":
    print(tw.Target.parse("opencl").gpu.arch, wrong_seeds(range(*map(int, sys.argv[1:])), "opencl"))
