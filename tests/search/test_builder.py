import json
import os
import signal

import numpy as np
import psutil
import pytest

import tilewright as tw
from tilewright.search import builder as module
from tilewright.search.builder import Builder
from tilewright.search.trial import Candidate

FUNC = tw.ops.matmul(m=8, n=8, k=64)
SCRIPT = FUNC.script()


def candidate(factor, note=0):
    sch = tw.Schedule(FUNC)
    [block] = FUNC.blocks
    sch.choose("idle", [note])
    sch.unroll(sch.split(sch.get_loops(block)[-1], [None, factor])[1])
    return Candidate(factor, json.dumps(sch.trace.to_json()))


@pytest.fixture(scope="module")
def builder():
    with Builder("llvm", processes=2) as builder:
        yield builder


def test_results_come_in_order_and_failures_are_statuses(builder):
    foreign = Candidate(0, json.dumps([[["GetSBlock", [], ["absent", "main"], ["b0"]]], []]))
    raised = Candidate(1, "[[],[]]", error="rule Mine raised")
    candidates = [candidate(2), foreign, candidate(4), raised, candidate(2, note=1)]
    built = builder.build(SCRIPT, iter(candidates))
    assert [item.candidate for item in built] == candidates
    assert [item.trial().status for item in built] == ["ok", "build_error", "ok", "rule_error", "ok"]
    assert "absent" in built[1].error
    assert built[0].digest == built[4].digest != built[2].digest
    a, b = np.ones((8, 64), "float32"), np.ones((64, 8), "float32")
    assert np.array_equal(tw.Kernel(built[2].binary)(a, b), a @ b)


@pytest.mark.parametrize(
    ("fault", "status"), [(signal.SIGABRT, "build_crash"), (signal.SIGSTOP, "build_timeout")]
)
def test_a_compiler_that_aborts_or_hangs_costs_one_candidate(builder, monkeypatch, fault, status):
    builder.build(SCRIPT, [])
    with monkeypatch.context() as patch:
        patch.setattr(builder, "timeout_s", 0.2 if status == "build_timeout" else 30)
        os.kill(builder.pids[0], fault)
        assert [item.status for item in builder.build(SCRIPT, [candidate(2)])] == [status]
    assert [item.status for item in builder.build(SCRIPT, map(candidate, (2, 4, 8)))] == ["ok"] * 3


def test_a_build_past_the_deadline_is_dropped_and_left_no_core(builder):
    builder.build(SCRIPT, [])
    stuck = builder.pids[0]
    os.kill(stuck, signal.SIGSTOP)
    assert builder.build(SCRIPT, [candidate(2)], seconds=0.1) == []
    assert not psutil.pid_exists(stuck)
    assert builder.build(SCRIPT, [candidate(2)])[0].binary


def test_memory_stays_level_over_many_builds(builder):
    def resident():
        return sum(psutil.Process(pid).memory_info().rss for pid in builder.pids)

    candidates = [candidate(1 + n % 4) for n in range(40)]
    builder.build(SCRIPT, candidates)
    before = resident()
    assert all(item.binary for item in builder.build(SCRIPT, candidates * 4))
    assert resident() - before < 4 << 20


def test_a_child_that_has_grown_is_replaced(monkeypatch):
    monkeypatch.setattr(module, "_MAX_GROWTH_BYTES", 1)
    with Builder("llvm", processes=1) as builder:
        [first] = builder.pids
        assert [item.status for item in builder.build(SCRIPT, [candidate(2)])] == ["ok"]
        assert builder.pids != [first]
