"""The loop's use of time, on a simulated clock: builds and measurements only move it forward."""

import math
import random
import time

import pytest

import tilewright as tw
from tilewright.runtime.runner import Measurement
from tilewright.search.generator import Generator, SearchParts
from tilewright.search.session import Session, Tuning
from tilewright.search.tasks import Task
from tilewright.search.trial import Built

FUNC = tw.ops.matmul(m=4, n=4, k=4)


def knobs(sch):
    sch.annotate("root", "knobs", [sch.choose(name, range(30)) for name in "ab"])


class Machine:
    """A builder and a runner. A binary is its own true latency; a single timing is off by `noise`."""

    processes, timeout_s = 2, 10.0

    def __init__(self, kernel_s, build_s, noise=0.0, hang_every=0):
        self.now, self.kernel_s, self.build_s = 0.3, kernel_s, build_s
        self.noise, self.hang_every, self.measured, self.rng = noise, hang_every, 0, random.Random(0)

    def build(self, script, candidates, seconds=None):
        built, end = [], self.now + (math.inf if seconds is None else seconds)
        for c in candidates:
            self.now = min(end, self.now + self.build_s / self.processes)
            if self.now < end:
                slower = 1 + (abs(c.decisions["a"] - 20) + abs(c.decisions["b"] - 9)) / 30
                built.append(Built(c, self.kernel_s * slower, digest=str(c.id), build_s=self.build_s))
        return built

    def measure(self, binaries, best_s=None, timeout_s=None):
        self.measured += 1
        if self.hang_every and self.measured % self.hang_every == 0:
            self.now += timeout_s or 2.0
            return [Measurement("timeout", "hung")]
        self.now += 0.004 + 3 * binaries[0]
        return [Measurement("ok", None, binaries[0] * self.rng.lognormvariate(0, self.noise))]

    def retime(self, binaries, seconds):
        self.now += max(seconds, sum(0.002 + 3 * binary for binary in binaries))
        return [Measurement("ok", None, binary) for binary in binaries]

    def ready(self, timeout_s=None):
        return True

    def switch(self, script):
        pass

    def close(self):
        pass


def search(monkeypatch, machine, seconds, calls=(1,)):
    parts = SearchParts(space=knobs, postprocs=[], baseline=False)
    tunings = [Tuning(Task(FUNC, ("f",), n), "", Generator(FUNC, "llvm", parts)) for n in calls]
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: machine.now)
        Session(machine, machine, seconds, None, 0.0).run(tunings, relinked=False)
    return tunings


@pytest.mark.parametrize(
    ("seconds", "kernel_s", "build_s", "hang_every"),
    [(1, 1e-5, 0.02, 0), (1, 2e-3, 0.1, 0), (3, 0.03, 0.03, 0), (10, 0.15, 0.5, 0), (3, 1e-5, 0.02, 25)],
)
def test_seconds_are_kept_within_a_tenth(monkeypatch, seconds, kernel_s, build_s, hang_every):
    machine = Machine(kernel_s, build_s, hang_every=hang_every)
    [tuning] = search(monkeypatch, machine, seconds)
    assert machine.now == pytest.approx(seconds, rel=0.1)
    assert tuning.winner and len(tuning.trials) > 2


def test_tasks_share_the_seconds_by_their_calls(monkeypatch):
    machine = Machine(1e-4, 0.03)
    rare, common = search(monkeypatch, machine, 3, calls=(1, 8))
    assert machine.now == pytest.approx(3, rel=0.1)
    assert rare.winner and len(common.trials) > 2 * len(rare.trials)


def test_the_winner_and_its_latency_come_from_the_last_timing(monkeypatch):
    [tuning] = search(monkeypatch, Machine(1e-4, 0.02, noise=0.1), 2)
    built, trial = tuning.winner
    assert trial.latency_s == built.binary > min(t.latency_s for t in tuning.trials)
    assert built.binary < 1.15e-4
