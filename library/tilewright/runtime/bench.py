"""The runner's other half, in the child process: it holds the workloads, and checks and times candidates."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.codegen import signature
from tilewright.codegen.binary import Binary, Param
from tilewright.errors import TilewrightError
from tilewright.ir.module import as_module
from tilewright.ir.script import parse
from tilewright.runtime.arguments import Array
from tilewright.runtime.device import Stage, StrayWrite, Trial, open_device
from tilewright.runtime.measurement import Measurement
from tilewright.runtime.oracle import Expected, make_cases
from tilewright.target import Target

MAX_HELD_BYTES = 1 << 30
_SAMPLE_S = 100e-6  # a sample is as many calls as fill this
_WINDOW_S = 2e-3  # a contender is timed for this long
_COLD_S = 300e-6  # what a first call may spend on waking threads and on page faults
_HOPELESS, _LOSER = 3.0, 1.25  # times the best: after the checked run, and after two more
_TURN_S, _MIN_TURNS = 4e-3, 3
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class _WrongResult(TilewrightError):
    pass


@dataclass(frozen=True)
class _Workload:
    params: tuple[Param, ...]
    cases: list[tuple[Stage, Sequence[Expected]]]
    nbytes: int


class Bench:
    def __init__(self, target: str, seed: int) -> None:
        self._stage, self._seed = self._open(Target.parse(target)), seed
        self._workloads: dict[str, _Workload] = {}  # the one in use is last
        self.spent = False

    def _open(self, target: Target) -> Callable[[Sequence[Param], Sequence[Array]], Stage]:
        return open_device(target).stage

    @property
    def held_bytes(self) -> int:
        return sum(workload.nbytes for workload in self._workloads.values())

    def prepare(self, script: str) -> None:
        known = script in self._workloads
        self._workloads[script] = self._workloads.pop(script) if known else self._make(script)
        while len(self._workloads) > 1 and self.held_bytes > MAX_HELD_BYTES:
            del self._workloads[next(iter(self._workloads))]

    def _make(self, script: str) -> _Workload:
        module = as_module(parse(script))
        func = module[module.entry]
        params = signature(func)
        cases = [(self._stage(params, c.inputs), c.outputs) for c in make_cases(func, self._seed)]
        nbytes = sum(p.nbytes for p in func.params) + 2 * sum(p.nbytes for p in func.outputs)
        return _Workload(params, cases, nbytes * len(cases))

    def measure(self, binaries: Sequence[Binary], best_s: float | None) -> list[Measurement]:
        def measured(binary: Binary) -> Measurement:
            trial, first_s = self._check(binary)
            result = _time(trial, first_s, best_s or math.inf)
            trial.inspect()
            return result

        return [self._guarded(measured, binary) for binary in binaries]

    def retime(self, binaries: Sequence[Binary], seconds: float) -> list[Measurement]:
        """Each takes short turns, so that drift and neighbours affect all alike."""
        end = time.perf_counter() + seconds
        checked = [self._guarded(self._check, binary) for binary in binaries]
        timers = {i: _Timer(*found) for i, found in enumerate(checked) if isinstance(found, tuple)}
        turn_s = min(_TURN_S, seconds / (_MIN_TURNS * max(1, len(timers))))
        turns = 0
        while timers and (turns < _MIN_TURNS or time.perf_counter() < end):
            for timer in timers.values():
                timer.take_turn(turn_s)
            turns += 1
            if time.perf_counter() > end + max(seconds, 0.05):
                break

        def finished(i: int) -> Measurement:
            timers[i].trial.inspect()
            return timers[i].summary()

        return [
            c if isinstance(c, Measurement) else self._guarded(finished, i) for i, c in enumerate(checked)
        ]

    def _guarded(self, action: Callable[[_In], _Out], argument: _In) -> _Out | Measurement:
        try:
            return action(argument)
        except (_WrongResult, StrayWrite) as error:
            self.spent |= isinstance(error, StrayWrite)
            return Measurement("wrong_result", str(error))
        except Exception as error:
            # After an error that is not ours, such as a driver's, the device may be unusable.
            self.spent |= not isinstance(error, TilewrightError)
            return Measurement("runtime_error", f"{type(error).__name__}: {error}")

    def _check(self, binary: Binary) -> tuple[Trial, float]:
        """The candidate on the first case's inputs, and its time there, once it has passed every case."""
        workload = self._workloads[next(reversed(self._workloads))]
        if _layout(binary.params) != _layout(workload.params):
            raise TilewrightError("the candidate's parameters are not the workload's")
        for position, (stage, expected) in reversed(list(enumerate(workload.cases))):
            trial = stage.load(binary)
            try:
                outputs, seconds = trial.run([output.poison for output in expected])
                for output, right in zip(outputs, expected):
                    if fault := right.fault(output):
                        raise _WrongResult(fault + " (on whole numbers)" * (position > 0))
            except TilewrightError:
                trial.inspect()
                raise
            if position:
                trial.inspect()
        return trial, seconds


def _layout(params: Sequence[Param]) -> list[object]:
    return [(p.shape, p.dtype, p.is_output) for p in params]


class _Timer:
    """Samples of one candidate's time for a call."""

    def __init__(self, trial: Trial, estimate_s: float) -> None:
        self.trial, self.estimate_s = trial, estimate_s
        self.samples: list[float] = []
        self.runs = 0

    def sample(self, keep: bool = True) -> float:
        """Returns the time spent."""
        calls = max(1, int(_SAMPLE_S / max(self.estimate_s, 1e-7)))
        seconds = self.trial.time(calls)
        self.estimate_s = min(self.estimate_s, seconds / calls)
        if keep:
            self.samples.append(seconds / calls)
            self.runs += calls
        return seconds

    def take_turn(self, seconds: float) -> None:
        """A short kernel first gets back the caches that the others took."""
        if self.estimate_s < 2 * _TURN_S:
            self.sample(keep=False)
        spent = self.sample()
        while spent < seconds:
            spent += self.sample()

    def summary(self) -> Measurement:
        ordered, median = sorted(self.samples), statistics.median_low(self.samples)
        quarter = len(ordered) // 4
        return Measurement("ok", None, median, (ordered[-1 - quarter] - ordered[quarter]) / median, self.runs)


def _time(trial: Trial, first_s: float, best_s: float) -> Measurement:
    if first_s > _HOPELESS * best_s + _COLD_S:
        return Measurement("ok", None, first_s, 0.0, 1)
    timer = _Timer(trial, first_s)
    long = first_s > _WINDOW_S
    if long:
        timer.samples, timer.runs = [first_s], 1
    spent = timer.sample(keep=long)
    enough = 2 if first_s > 10 * _WINDOW_S else 3
    while len(timer.samples) < enough or spent < _WINDOW_S:
        if timer.samples and timer.estimate_s > _LOSER * best_s and spent > 2 * _SAMPLE_S:
            break
        spent += timer.sample()
    return timer.summary()
