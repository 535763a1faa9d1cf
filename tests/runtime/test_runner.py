import pytest

import tilewright as tw
from handwritten import ADD, add, add_params, add_twice, load, loop_kernel, store
from tilewright.runtime import bench
from tilewright.runtime.runner import Runner

SHAPE, SIZE = (8, 16), 128


def function(shape, factor=1):
    a, b = (tw.placeholder(shape, "float32", name=name) for name in "AB")
    return tw.prim_func([a, b, tw.compute(shape, lambda *at: a[at] + b[at] * factor, name="C")])


def candidate(body=ADD, count=SIZE, **options):
    return loop_kernel(add_params(SHAPE), count, body, **options)


def forever():
    return candidate(before="br label %spin\nspin:\nfence seq_cst\nbr label %spin\nunreached:")


def segfault():
    return candidate(before="store volatile i32 0, ptr inttoptr (i64 8 to ptr)")


@pytest.fixture(scope="module")
def runner():
    with Runner(function(SHAPE), "llvm", timeout_s=120) as runner:
        yield runner


@pytest.fixture
def local():
    made = bench.Bench("llvm", 0)
    made.prepare(function(SHAPE).script())
    return made


def test_right_candidates_get_a_time(runner):
    for result in runner.measure([add(*SHAPE), add(*SHAPE, threads=2)], timeout_s=120):
        assert result.ok and result.error is None and result.latency_s > 0 and result.runs >= 1


def test_a_hang_and_a_crash_are_results_and_the_next_candidate_runs(runner):
    assert runner.measure([forever()], timeout_s=0.2)[0].status == "timeout"
    crashed, fine = runner.measure([segfault(), candidate()])
    assert (crashed.status, crashed.latency_s, fine.status) == ("crash", None, "ok")
    assert "SIGSEGV" in crashed.error


def test_retiming_blames_only_the_finalist_at_fault(runner):
    results = runner.retime([candidate(), candidate(count=SIZE - 1), segfault()], 0.02)
    assert [result.status for result in results] == ["ok", "wrong_result", "crash"]
    assert results[0].runs > 1 and results[0].spread >= 0


def test_one_child_serves_several_workloads(runner):
    for _ in range(2):
        runner.switch(function((64,), 2))
        assert [r.status for r in runner.measure([add_twice(), candidate()])] == ["ok", "runtime_error"]
        runner.switch("not a script")
        with pytest.raises(tw.ProgramError):
            runner.measure([candidate()])
        runner.switch("nor is this")
        runner.switch(function(SHAPE))
        assert runner.measure([candidate()])[0].ok


def test_a_device_that_is_absent_is_an_error():
    with Runner(function(SHAPE), "hexagon") as runner, pytest.raises(tw.TargetError, match="not hexagon"):
        runner.measure([candidate()])


SECOND_HALF = "%j = add i64 %i, 64\n" + ADD.replace("i64 %i", "i64 %j")
ZERO = "%z = fadd float 0.0, 0.0\n"
FAULTS = {
    "first half": (ADD, {"count": 64}, r"C[4, 0] is nan"),
    "second half": (SECOND_HALF, {"count": 64}, r"C[0, 0] is nan"),
    "subtracts": (ADD.replace("fadd", "fsub"), {}, "128 of 128 are wrong"),
    "past the end": (ADD + store("c", "C", 128).replace("%c.C", "%far"), {}, "past the end of C"),
    "before the start": (ADD + store("c", "C", -1).replace("%c.C", "%far"), {}, "before the start of C"),
    "changes an input": (ADD + ZERO + store("z", "B"), {}, "changed its input B"),
    "overruns scratch": (ADD + store("c", "scratch"), {"scratch_bytes": 508}, "past the end of its scratch"),
    "trusts scratch": (
        load("s", "scratch")
        + ADD.replace("%c =", "%t =").replace("%c.C.p =", "%c = fadd float %t, %s\n%c.C.p ="),
        {"scratch_bytes": 512},
        "is nan",
    ),
}


@pytest.mark.parametrize("body, options, message", FAULTS.values(), ids=FAULTS)
def test_a_faulty_candidate_is_rejected_after_a_right_one(local, body, options, message):
    right, wrong = local.measure([candidate(), candidate(body, **options)], None)
    assert right.ok and wrong.status == "wrong_result" and wrong.latency_s is None
    assert message in wrong.error
    assert local.spent == wrong.error.startswith("it ")


def test_a_failed_lookup_is_a_runtime_error(local):
    [result] = local.measure([candidate(before="ret i32 1\nunreached:")], None)
    assert result.status == "runtime_error" and "out of range" in result.error


def test_old_workloads_are_dropped(local, monkeypatch):
    monkeypatch.setattr(bench, "MAX_HELD_BYTES", 3 * local.held_bytes)
    for factor in range(2, 8):
        local.prepare(function(SHAPE, factor).script())
    assert local.held_bytes == bench.MAX_HELD_BYTES


class Steady:
    def __init__(self, seconds):
        self.seconds, self.calls = seconds, 1

    def time(self, calls):
        self.calls += calls
        return self.seconds * calls


@pytest.mark.parametrize(
    "seconds, best_s, least, most",
    [(1e-2, 1e-3, 1, 1), (2e-3, 1e-3, 2, 3), (1e-3, 1e-3, 4, 6), (1e-6, 1e-6, 1000, 3000), (1.0, 1.0, 2, 2)],
)
def test_losers_get_few_runs_and_contenders_more(seconds, best_s, least, most):
    trial = Steady(seconds)
    assert bench._time(trial, seconds, best_s).latency_s == pytest.approx(seconds)
    assert least <= trial.calls <= most
