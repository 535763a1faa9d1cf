"""How the store scales: `python benchmarks/store.py [TRIALS ...]`, by default one and ten million.

Rows are real candidates of 100 matmuls with made-up latencies. They go through the job's own writer, in jobs
of 100,000 trials and files of 2,000, as from a driver at 2,000 trials a second. Each reading runs in a new
process; the figure is the median of five, with the process's peak memory.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tilewright as tw
from tilewright.space import PostOrderApply, ScheduleRule
from tilewright_pipeline import Store
from tilewright_pipeline.store.recorder import Recorder

WORKLOADS, PER_JOB, PER_FILE = 100, 100_000, 2000
LOOKUP = """
import sys, time
import tilewright as tw
from tilewright_pipeline import Store
func = tw.ops.matmul(m={m}, n=256, k=256)
start = time.perf_counter()
kernel = Store(sys.argv[1]).kernel(func, "llvm")
print(time.perf_counter() - start)
assert kernel.origin == "{origin}"
"""
PEAK = """
import atexit, re, sys
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
"""
COMMAND = "from tilewright_pipeline.cli import main; sys.exit(main([{name!r}, '--store', sys.argv[1]]))"


def fill(store: Store, trials: int) -> float:
    """Returns rows a second."""
    target, rng = tw.Target.parse("llvm").resolved(), random.Random(0)
    funcs = [tw.ops.matmul(m=16 * (n + 1), n=256, k=256) for n in range(WORKLOADS)]
    space = PostOrderApply(ScheduleRule.create(target))
    traces = [[space.sample(func, target, seed).trace for seed in range(16)] for func in funcs]
    texts = [[(json.dumps(t.to_json()), json.dumps(t.named_decisions())) for t in own] for own in traces]
    start = time.perf_counter()
    for done in range(0, trials, PER_JOB):
        recorder = Recorder.start(store, "benchmark", {}, track=False)
        tasks = [recorder.add_task(f, f"matmul_{n}", "llvm", target, "made up") for n, f in enumerate(funcs)]
        for n in range(1, min(PER_JOB, trials - done) + 1):
            trace, decisions = rng.choice(texts[n % WORKLOADS])
            latency_s = rng.uniform(1e-4, 1e-3)
            recorder.add_trial(tasks[n % WORKLOADS], trace, "ok", latency_s=latency_s, decisions=decisions)
            if n % PER_FILE == 0:
                recorder.flush()
        for task, own in zip(tasks, texts):
            recorder.add_final(
                task, "final", own[0][0], latency_s=rng.uniform(1e-4, 1.1e-4), decisions=own[0][1]
            )
        recorder.close()
    return trials / (time.perf_counter() - start)


def measure(label: str, code: str, store: Store, repeats: int = 5, own_clock: bool = False) -> None:
    times = []
    for _ in range(repeats):
        start, before = time.perf_counter(), os.times()
        done = subprocess.run([sys.executable, "-c", PEAK + code, store.uri], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        times.append(float(done.stdout) if own_clock else time.perf_counter() - start)
        cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
    peak = int(done.stderr.split()[-1]) // 1024
    print(
        f"  {label:<44}{statistics.median(times):8.3f} s  (process: {cpu_s:.2f} s of CPU, {peak} MiB)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", type=lambda text: int(float(text)), default=[10**6, 10**7])
    for trials in parser.parse_args().trials:
        with tempfile.TemporaryDirectory() as folder:
            store = Store(folder)
            rate = fill(store, trials)
            size = sum(path.stat().st_size for path in Path(folder).rglob("*.parquet"))
            print(
                f"{trials:,} trials: written at {rate:,.0f} a second, {size / trials:.0f} bytes each",
                flush=True,
            )
            best = COMMAND.format(name="best")
            measure("tilewright best, the whole command", best, store)
            for m, origin in ((256, "tuned"), (250, "adapted")):
                code = LOOKUP.format(m=m, origin=origin)
                measure(f"Store.kernel, {origin}, first call", code, store, own_clock=True)
            shutil.rmtree(Path(folder, "summary"))
            measure("tilewright best, rebuilding the summary", best, store, repeats=1)
            measure("tilewright compact", COMMAND.format(name="compact"), store, repeats=1)


if __name__ == "__main__":
    main()
