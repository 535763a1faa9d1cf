"""What each part of the search earns: `python benchmarks/search.py [SECTION ...]`. Needs a quiet machine.

strategy   The default search, draws weighted by the cost formulas, and uniform draws, at equal wall time.
blind      The default search and uniform draws, in a large space that has no weights.
warm       A start from a nearby shape's result against a cold one, on a budget of one second.
clock      Trials a second, how well `seconds=` is kept, and the reported latency against a new process's.
endurance  Memory and the cost of proposing over 5,000 trials.

The winners that a table compares are timed again together, in turns.
"""

from __future__ import annotations

import argparse
import json
import pickle
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import tilewright as tw
from tilewright.errors import unknown
from tilewright.frontend.spec import from_spec
from tilewright.runtime.runner import Runner
from tilewright.search import RandomSampling
from tilewright.search.builder import Builder
from tilewright.search.generator import Generator
from tilewright.space import priors
from tilewright.space.cpu import chains, estimates

Row = dict[str, Any]

# Each workload, and a shape near it.
WORKLOADS = {
    "matmul:m=509,n=521,k=503": "matmul:m=448,n=576,k=512",
    "conv1d:w=96,ci=192,co=160,kernel=5,padding=2": "conv1d:w=80,ci=160,co=192,kernel=5,padding=2",
    "conv2d:h=23,ci=40,co=52,kernel=3,layout=NCHW": "conv2d:h=27,ci=48,co=44,kernel=3,layout=NCHW",
    "conv2d_transpose:h=9,ci=192,co=96,kernel=4,stride=2,padding=1": (
        "conv2d_transpose:h=11,ci=160,co=128,kernel=4,stride=2,padding=1"
    ),
    "attention:heads=8,seq=96,dim=48": "attention:heads=6,seq=112,dim=64",
    "softmax:m=9000,n=21": "softmax:m=7000,n=27",
}
CALL = """
import pickle, statistics, sys, timeit, numpy as np
kernel = pickle.load(sys.stdin.buffer)
arrays = [np.ones(p.shape, p.dtype) for p in kernel.params]
print(statistics.median(timeit.repeat(lambda: kernel(*arrays), number=10, repeat=100)) / 10)
"""


def compare(spec: str, seeds: int, variants: dict[str, Callable[[int], Any]]) -> Row:
    """Each variant's speed over the default schedule's, as a geometric mean over seeds, and its trials."""
    func = from_spec(spec)
    results = [(name, tune(seed)) for seed in range(seeds) for name, tune in variants.items()]
    binaries = [tw.build(func).binary, *(result.kernel.binary for _, result in results)]
    with Runner(func) as runner:
        default, *times = (m.latency_s or float("nan") for m in runner.retime(binaries, 0.2 * len(binaries)))
    row: Row = {"workload": spec}
    for name in variants:
        own = [(result, latency) for (other, result), latency in zip(results, times) if other == name]
        row[name] = statistics.geometric_mean(default / latency for _, latency in own)
        row[f"{name} trials"] = statistics.median_low(len(result.trials) for result, _ in own)
    return row


def tuner(spec: str, seconds: float, **options: Any) -> Callable[[int], Any]:
    return lambda seed: tw.tune(from_spec(spec), seconds=seconds, seed=seed, **options)


def unranked(spec: str, seconds: float) -> Callable[[int], Any]:
    """Random sampling that ignores the cost formulas: every tile that fits the registers is as likely."""

    def tune(seed: int) -> Any:
        forget_tables()
        with mock.patch.object(priors.Table, "__init__", flatten):
            result = tuner(spec, seconds, strategy=RandomSampling, baseline=False)(seed)
        forget_tables()
        return result

    def flatten(table: priors.Table, costs: Any) -> None:
        rng = random.Random(0)
        table.costs, table.best = {row: 1 + 1e-6 * rng.random() for row in costs}, 1

    return tune


def forget_tables() -> None:
    for cache in (estimates.tiles, estimates.blockings, chains._slabs):
        cache.cache_clear()


def strategy(args: argparse.Namespace) -> Iterator[Row]:
    for spec in args.workloads:
        variants = {
            "evolution": tuner(spec, args.seconds),
            "by formula": tuner(spec, args.seconds, strategy=RandomSampling),
            "uniform": unranked(spec, args.seconds),
        }
        yield compare(spec, args.seeds, variants)


def blind_tiles(sch: tw.Schedule) -> None:
    """A large space that knows nothing of the hardware, as a user's first rule might."""
    block = sch.get_output_blocks(sch.get_block("root"))[0]
    *spatial, reducing = (loop for loop in sch.get_loops(block) if sch.get(loop).extent > 1)
    tiles = [sch.split(loop, sch.sample_perfect_tile(loop, 3, 64)) for loop in spatial]
    k0, k1 = sch.split(reducing, sch.sample_perfect_tile(reducing, 2, 1024))
    outer, middle, inner = zip(*tiles)
    lanes = inner[sch.choose("lanes", range(len(inner)))]
    inner = sorted(inner, key=lambda loop: loop is lanes)
    sch.reorder(*outer, k0, *middle, k1, *inner)
    sch.parallel(sch.fuse(*outer))
    for loop in inner[:-1]:
        if sch.get(loop).extent <= 8:
            sch.unroll(loop)
    sch.vectorize(inner[-1])


def blind(args: argparse.Namespace) -> Iterator[Row]:
    for spec in ("batch_matmul:b=12,m=96,n=192,k=120", "batch_matmul:b=60,m=48,n=80,k=72"):
        search = partial(tuner, spec, args.seconds, space=blind_tiles, baseline=False)
        yield compare(spec, args.seeds, {"evolution": search(), "uniform": search(strategy=RandomSampling)})


def warm(args: argparse.Namespace) -> Iterator[Row]:
    for spec in (spec for spec in args.workloads if spec in WORKLOADS):
        near = tuner(WORKLOADS[spec], args.seconds)(0)
        yield compare(spec, args.seeds, {"warm": tuner(spec, 1, warm_start=near), "cold": tuner(spec, 1)})

    spec, near = "batch_matmul:b=12,m=96,n=192,k=120", "batch_matmul:b=10,m=120,n=128,k=96"
    options = {"space": blind_tiles, "baseline": False}
    found = tuner(near, args.seconds, **options)(0)
    variants = {"warm": tuner(spec, 1, warm_start=found, **options), "cold": tuner(spec, 1, **options)}
    yield compare(spec, args.seeds, variants) | {"workload": f"{spec}, blind"}


def clock(args: argparse.Namespace) -> Iterator[Row]:
    for spec in args.workloads:
        for seconds in (1.0, args.seconds):
            began = time.monotonic()
            result = tuner(spec, seconds)(0)
            took = time.monotonic() - began
            called = subprocess.check_output([sys.executable, "-c", CALL], input=pickle.dumps(result.kernel))
            yield {
                "workload": spec,
                "seconds": seconds,
                "took": took,
                "trials/s": len(result.trials) / took,
                "reported µs": result.latency_s * 1e6,
                "called µs": float(called) * 1e6,
            }


def endurance(args: argparse.Namespace) -> Iterator[Row]:
    """The bare ask and tell loop, in five stretches."""
    func, process = from_spec(args.workloads[0]), psutil.Process()
    script, total = func.script(), 0
    with Generator(func, "llvm") as generator, Builder("llvm") as builder, Runner(func) as runner:
        for stretch in range(1, 6):
            searching, first = 0.0, total
            while total < args.trials * stretch // 5 and not generator.exhausted:
                began = time.monotonic()
                candidates = generator.ask(16)
                searching += time.monotonic() - began
                for item in generator.screen(builder.build(script, candidates)):
                    trial = item.trial()
                    if item.binary:
                        [found] = runner.measure([item.binary], generator.best_s)
                        trial = item.trial(found.status, found.latency_s)
                    generator.tell([trial])
                    total += 1
            yield {
                "trials": total,
                "proposing ms/trial": 1e3 * searching / max(1, total - first),
                "tuner MB": process.memory_info().rss / 1e6,
                "children MB": sum(child.memory_info().rss for child in process.children()) / 1e6,
            }


def table(rows: Sequence[Row]) -> str:
    names = list(rows[0]) if rows else []
    cells = [[f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [names, ["---"] * len(names), *cells])


def main() -> None:
    sections = {section.__name__: section for section in (strategy, blind, warm, clock, endurance)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), metavar="SPEC")
    parser.add_argument("--seconds", type=float, default=5.0, help="the budget of each search")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=5000, help="for endurance")
    parser.add_argument("--out", type=Path, help="write the rows here, as JSON")
    args = parser.parse_args()
    for name in set(args.sections) - sections.keys():
        parser.error(unknown("section", name, sections))
    data = {}
    for name in args.sections or sections:
        data[name] = list(sections[name](args))
        print(f"\n## {name}\n\n{table(data[name])}", flush=True)
    if args.out:
        args.out.write_text(json.dumps(data, indent=1))


if __name__ == "__main__":
    main()
