"""The library's generator, builder and runner as Ray actors: pinned to cores, and holding their locks."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from tilewright.search.trial import Candidate
from tilewright.worker import Worker
from tilewright_pipeline.cluster import locks
from tilewright_pipeline.cluster.devices import Device, Machine, survey
from tilewright_pipeline.cluster.session import REAL_HOME

if TYPE_CHECKING:
    from tilewright.codegen.binary import Binary
    from tilewright.runtime.measurement import Measurement
    from tilewright.search.trial import Built, Decisions, Trial
    from tilewright_pipeline.cluster.models import Best

STUCK_S = 60.0
CHEAP_S = 2e-3
MODEL_S = 600.0
MAX_OPEN = 32


@dataclass(frozen=True)
class Kit:
    """What every actor of a job is made from.

    The last four stand in for the real things, as to replay recorded timings on devices that are not there.
    """

    search: dict[str, Any] = field(default_factory=dict)
    folder: str = "."
    seed: int = 0
    generator: Callable[..., Any] | None = None
    builder: Callable[..., Any] | None = None
    runner: Callable[..., Any] | None = None
    survey: Callable[[list[str], int], Machine] | None = None


class Actor:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._locks: tuple[str, ...] = ()
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        if kit.search and os.path.isdir(kit.folder):
            sys.path.insert(0, kit.folder)

    def _settle(self, machine: Machine, cores: Sequence[int]) -> None:
        self._locks = locks.of_cores(cores)
        if cores and machine.pinned and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cores)

    def _working(self) -> contextlib.AbstractContextManager[None]:
        return locks.holding(self._locks, alone=False)


class GeneratorActor(Actor):
    """Holds the generators of some of one target's workloads, each under its task's key."""

    def __init__(self, kit: Kit, machine: Machine) -> None:
        super().__init__(kit)
        self._settle(machine, machine.spare or machine.cores)
        self._generators: dict[str, Any] = {}

    def open(
        self,
        key: str,
        script: str,
        target: str,
        made: int,
        history: list[Trial],
        neighbours: list[str | Decisions],
    ) -> str | None:
        """To bound memory, this closes the longest unused if need be, and names it."""
        from tilewright.search.generator import Generator
        from tilewright.search.parts import SearchParts

        make, parts = self._kit.generator or Generator, SearchParts(**self._kit.search)
        with self._working(), _unless_stuck():
            seed = self._kit.seed + made  # so that a resumed search draws anew
            self._generators[key] = make(script, target, parts, seed, history, neighbours)
        if len(self._generators) <= MAX_OPEN:
            return None
        self._generators.pop(unused := next(iter(self._generators))).close()
        return unused

    def ask(
        self, key: str, count: int, seconds: float, progress: float
    ) -> tuple[list[Candidate], str | None]:
        """Candidates, and why no more will follow if that is so."""
        left, generator = _countdown(seconds), self._generators.pop(key)
        self._generators[key] = generator
        with self._working(), _unless_stuck():
            return generator.ask(count, left(), progress), generator.exhausted

    def screen(self, key: str, built: list[Built]) -> set[int]:
        return {b.candidate.id for b in self._generators[key].screen(built)}

    def tell(self, key: str, trials: list[Trial]) -> str | None:
        """Why the generator has nothing more to give, if these trials leave it so."""
        generator = self._generators[key]
        with self._working(), _unless_stuck():
            generator.tell(trials)
        return cast("str | None", generator.exhausted)


class BuilderActor(Actor):
    """One for each node. It is the first there, so it also finds the node's devices."""

    def __init__(self, kit: Kit, targets: list[str], cpus: int) -> None:
        super().__init__(kit)
        self._machine = (kit.survey or survey)(targets, cpus)
        self._cores = self._machine.spare or self._machine.cores
        self._settle(self._machine, self._cores)
        self._builders: dict[str, Any] = {}

    def machine(self) -> Machine:
        return self._machine

    def prepare(self, target: str) -> None:
        from tilewright.search.builder import MAX_PROCESSES, Builder

        if target not in self._builders:
            self._builders[target] = (self._kit.builder or Builder)(
                target, min(len(self._cores), MAX_PROCESSES)
            )

    def build(
        self, target: str, script: str, orders: list[tuple[int, str, str | None]], seconds: float
    ) -> list[tuple[Any, ...]]:
        """From each candidate's id, trace and error, its id and the other fields of its `Built`."""
        left = _countdown(seconds)
        self.prepare(target)
        candidates = [Candidate(number, trace, error=error) for number, trace, error in orders]
        with self._working():
            built = self._builders[target].build(script, candidates, left())
        return [
            (b.candidate.id, b.binary and _light(b.binary), b.status, b.error, b.digest, b.build_s)
            for b in built
        ]

    def build_model(self, script: str, constants: dict[str, Any], target: str, best: Best) -> list[Binary]:
        """With default schedules, and with the `best`."""
        with self._working(), _model_bench() as one, _model_bench() as other:
            one.submit("compile", script, constants, target, {})
            other.submit("compile", script, constants, target, best)
            return [_light(bench.collect(MODEL_S)) for bench in (one, other)]


class RunnerActor(Actor):
    """One for each device."""

    def __init__(self, kit: Kit, machine: Machine, device: Device) -> None:
        from tilewright.runtime.runner import Runner

        super().__init__(kit)
        self._settle(machine, device.cores)
        self._locks = self._locks or locks.of_cores(machine.spare or machine.cores)
        self._device = device
        self._runner = (kit.runner or Runner)(None, device.local, kit.seed)

    def prepare(self, script: str) -> None:
        """Work out the inputs and the right outputs, which must not disturb another job's timing."""
        with self._working():
            self._runner.switch(script)
            self._runner.ready(None)

    def measure(
        self, script: str, binaries: list[Binary], best_s: float | None, seconds: float
    ) -> list[Measurement]:
        """Results for the first binary and for as many more as start within `seconds`."""
        self.prepare(script)
        results: list[Measurement] = []
        with locks.holding(self._device.locks, alone=True):
            end = time.monotonic() + seconds
            for binary in binaries:
                [result] = self._runner.measure([binary], best_s)
                if best_s and result.latency_s and result.latency_s < min(best_s, CHEAP_S):
                    [result] = self._runner.measure([binary], best_s)  # keeps luck out of the lead
                if result.latency_s:
                    best_s = min(result.latency_s, best_s or result.latency_s)
                results.append(result)
                if time.monotonic() > end:
                    break
        return results

    def retime(self, script: str, binaries: list[Binary], seconds: float) -> list[Measurement]:
        self.prepare(script)
        with locks.holding(self._device.locks, alone=True):
            return list(self._runner.retime(binaries, seconds))

    def time_model(self, binaries: list[Binary], constants: dict[str, Any]) -> list[float]:
        with _model_bench() as bench:
            with locks.holding(self._locks + self._device.locks, alone=False):
                bench.call("load", binaries, constants, self._device.local, timeout_s=MODEL_S)
            with locks.holding(self._device.locks, alone=True):
                return list(bench.call("time", timeout_s=MODEL_S))


def _model_bench() -> Worker:
    from tilewright_pipeline.cluster.models import ModelBench

    return Worker(ModelBench, max_growth_bytes=sys.maxsize)


def _light(binary: Binary) -> Binary:
    return replace(binary, source="") if binary.code and binary.source else binary


def _countdown(seconds: float) -> Callable[[], float | None]:
    end = time.monotonic() + seconds
    return lambda: None if seconds == math.inf else max(0.0, end - time.monotonic())


@contextlib.contextmanager
def _unless_stuck() -> Iterator[None]:
    """Turn a user's rule that never returns into one that raises."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"the search did not return within {STUCK_S:g} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, STUCK_S, STUCK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
