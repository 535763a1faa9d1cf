"""What the pipeline costs: `python benchmarks/driver.py [scale] [throughput]`.

scale       Trials a second that one driver sustains, Parquet and MLflow included. Generators, builders and
            runners replay a recorded search; first with devices that answer at once, which finds the limit,
            then with a fleet in which each device sleeps for as long as a trial took.
throughput  Trials a second of `tilewright tune` against `tw.tune`, and the time to the first stored trial.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.codegen.binary import Binary
from tilewright.frontend.spec import from_spec
from tilewright.runtime.runner import Measurement, Runner
from tilewright.search.builder import Builder
from tilewright.search.generator import Generator
from tilewright.search.trial import Built, Candidate
from tilewright_pipeline import Store
from tilewright_pipeline.cluster.actors import Kit
from tilewright_pipeline.cluster.devices import Machine, survey
from tilewright_pipeline.driver import execute
from tilewright_pipeline.job.load import load_job

SPEC = "matmul:m=509,n=521,k=503"


@dataclass(frozen=True)
class Tape:
    """Real traces, binaries and timings, and the mean time that the device spent on one."""

    built: list[Built]
    results: list[Measurement]
    device_s: float


def record(count: int = 48) -> Tape:
    func = from_spec(SPEC)
    with Generator(func, "llvm") as generator, Builder("llvm") as builder, Runner(func) as runner:
        built = [b for b in builder.build(func.script(), generator.ask(count)) if b.binary]
        runner.ready(None)
        start = time.monotonic()
        results = runner.measure([b.binary for b in built if b.binary])
        return Tape(built, results, (time.monotonic() - start) / len(built))


class ReplayGenerator:
    exhausted = None

    def __init__(self, tape: Tape, *_: Any) -> None:
        self._tape, self._ids = tape, itertools.count()

    def ask(self, count: int, *_: Any) -> list[Candidate]:
        """Trailing blanks make each trace a new one."""
        found = []
        for number in itertools.islice(self._ids, count):
            recorded = self._tape.built[number % len(self._tape.built)].candidate
            blanks = f"{number:b}".replace("0", " ").replace("1", "\t")
            found.append(replace(recorded, id=number, trace=recorded.trace + blanks, origin="replayed"))
        return found

    def screen(self, built: list[Built]) -> list[Built]:
        return built

    def tell(self, trials: object) -> None:
        pass


class ReplayBuilder:
    def __init__(self, tape: Tape, *_: Any) -> None:
        self._tape = tape

    def build(self, script: str, candidates: list[Candidate], *_: Any) -> list[Built]:
        """Each binary is a copy, so that it costs its full size on the way. Its symbol is its place."""
        found = []
        for candidate in candidates:
            built = self._tape.built[place := candidate.id % len(self._tape.built)]
            assert built.binary
            binary = replace(built.binary, symbol=str(place), code=bytes(bytearray(built.binary.code)))
            found.append(replace(built, candidate=candidate, binary=binary))
        return found


class ReplayRunner:
    def __init__(self, tape: Tape, *_: Any) -> None:
        self._tape = tape

    def switch(self, script: str) -> None:
        pass

    def ready(self, timeout_s: None) -> bool:
        return True

    def measure(self, binaries: list[Binary], *_: Any) -> list[Measurement]:
        if self._tape.device_s:
            time.sleep(self._tape.device_s * len(binaries))
        return [self._tape.results[int(binary.symbol)] for binary in binaries]

    retime = measure


def simulated(devices: int, targets: list[str], cpus: int) -> Machine:
    real = survey(targets, cpus)
    made = tuple(replace(real.devices[0], name=f"replay:{n}", cores=()) for n in range(devices))
    return replace(real, devices=made, spare=real.cores)


def steady_rate(store: str | Path) -> float:
    """Rows a second, between the first row and the last."""
    times = Store(store).trials(columns=["elapsed_s"])["elapsed_s"]
    return float((len(times) - 1) / (times.max() - times.min()))


def scale(seconds: float, fleets: list[int]) -> list[dict[str, float]]:
    real, rows = record(), []
    for devices, tape in [(2, replace(real, device_s=0.0)), *((size, real) for size in fleets)]:
        kit = Kit(
            generator=functools.partial(ReplayGenerator, tape),
            builder=functools.partial(ReplayBuilder, tape),
            runner=functools.partial(ReplayRunner, tape),
            survey=functools.partial(simulated, devices),
        )
        with tempfile.TemporaryDirectory() as store:
            cpu_s = time.process_time()
            done = execute(load_job([SPEC], seconds=seconds, store=store), None, quiet=True, kit=kit)
            cpu_s, rate = time.process_time() - cpu_s, steady_rate(store)
        busy = {"device_ms_per_trial": tape.device_s * 1e3, "devices_kept_busy": rate * real.device_s}
        cost = {"driver_cpu_us_per_trial": cpu_s / done.trials * 1e6}
        rows.append({"devices": devices, "trials_per_s": rate} | busy | cost)
    return rows


def throughput(seconds: float) -> list[dict[str, float]]:
    result = tw.tune(from_spec(SPEC), "llvm", seconds=seconds, seed=0)
    alone = len(result.trials) / seconds
    with tempfile.TemporaryDirectory() as store:
        command = ["-m", "tilewright_pipeline", "tune", SPEC, f"--seconds={seconds}", f"--store={store}"]
        start, first_s = time.monotonic(), 0.0
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as job:
            while not first_s and job.poll() is None:
                time.sleep(0.1)
                if any(Path(store).glob("trials/*.job.parquet")):
                    first_s = time.monotonic() - start
        wall_s = time.monotonic() - start
        if job.returncode:
            raise SystemExit(job.returncode)
        piped = len(Store(store).trials(columns=["trial_id"])) / seconds
        best_s = float(Store(store).best()["latency_s"].iloc[0])
    rates = {"tw_tune_trials_per_s": alone, "pipeline_trials_per_s": piped, "share": piped / alone}
    bests = {"tw_tune_best_us": result.latency_s * 1e6, "pipeline_best_us": best_s * 1e6}
    return [rates | bests | {"first_row_s": first_s, "command_s": wall_s}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="scale, throughput (default: both)")
    parser.add_argument("--seconds", type=float, default=20.0, help="of each job")
    parser.add_argument("--devices", type=int, nargs="*", default=[32], help="sizes of simulated fleets")
    args = parser.parse_args()
    parts = {
        "scale": lambda: scale(args.seconds, args.devices),
        "throughput": lambda: throughput(args.seconds),
    }
    for name in args.parts or parts:
        for row in parts[name]():
            print(name, json.dumps({key: round(value, 2) for key, value in row.items()}), flush=True)


if __name__ == "__main__":
    main()
