import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

import handwritten
import tilewright as tw
from support import ROOT
from tilewright.runtime.runner import Runner
from tilewright.search import CostModel
from tilewright.search.builder import Builder
from tilewright.space import Mutator, Postproc, ScheduleRule

MATMUL = tw.ops.matmul(m=37, n=53, k=29)


def add(size):
    a, b = (tw.placeholder((size,), "float32", name=name) for name in "AB")
    return tw.prim_func([a, b, tw.compute((size,), lambda i: a[i] + b[i], name="C")])


def inputs(func):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, p.shape).astype(p.dtype) for p in func.inputs]


def unrolls(sch):
    loop = sch.get_loops("C")[0]
    sch.unroll(sch.split(loop, [None, sch.choose("unroll", range(2, 20))])[1])


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_the_winner_is_right_replays_and_warms_a_nearby_shape():
    result = tw.tune(MATMUL, "llvm", trials=12)
    a, b = inputs(MATMUL)
    assert np.array_equal(result.kernel(a, b), a @ b)
    assert [trial.status for trial in result.trials] == ["ok"] * 12
    assert len({trial.digest for trial in result.trials}) == 12
    assert result.trials[0].origin == "default" and result.speedup >= 1 and result.latency_s > 0
    assert result.kernel.origin == "tuned" and result.exhausted is None
    assert tw.build(result.trace.apply(tw.Schedule(MATMUL))).source == result.kernel.source
    near = tw.tune(tw.ops.matmul(m=41, n=53, k=31), trials=3, warm_start=result)
    assert [trial.origin for trial in near.trials] == ["default", "warm", "warm"]


def test_a_budget_too_short_for_anything_still_gives_a_checked_kernel():
    result = tw.tune(MATMUL, seconds=1e-3)
    a, b = inputs(MATMUL)
    assert [trial.origin for trial in result.trials] == ["default"]
    assert np.array_equal(result.kernel(a, b), a @ b)


def test_an_int32_broadcast_is_exact():
    x = tw.placeholder((4, 3), "int32", name="x")
    func = tw.prim_func([x, tw.compute((4, 5, 3), lambda i, j, k: x[i, k], name="y")])
    data = np.arange(12, dtype="int32").reshape(4, 3) + (1 << 30)
    kernel = tw.tune(func, trials=6, seconds=60).kernel
    assert np.array_equal(kernel(data), np.broadcast_to(data[:, None], (4, 5, 3)))


def test_a_one_element_add_ends_early_with_the_reason():
    result = tw.tune(add(1), trials=1000)
    assert len(result.trials) < 10 and "tried" in result.exhausted


def test_a_postproc_that_rejects_everything_is_named():
    class RefusesAll(Postproc):
        def apply(self, sch):
            return False

    with pytest.raises(tw.TuneError, match="postproc RefusesAll discarded"):
        tw.tune(add(64), trials=1000, space=unrolls, postprocs=[RefusesAll()])


def test_a_rule_that_raises_on_one_candidate_is_a_failed_trial():
    class Flaky(ScheduleRule):
        calls = 0

        def apply(self, sch, block):
            self.calls += 1
            if self.calls == 2:
                raise RuntimeError("not this one")
            unrolls(sch)
            return [sch]

    with pytest.warns(UserWarning, match=r"1 of the trials failed.*Flaky raised RuntimeError: not this one"):
        result = tw.tune(add(64), trials=6, rules=[Flaky()])
    assert sorted(trial.status for trial in result.trials) == ["ok"] * 5 + ["rule_error"]


def test_a_few_trials_already_use_the_mutators_and_the_cost_model():
    class Grows(Mutator):
        def apply(self, trace):
            return trace.with_choice(
                "unroll", trace.named_decisions()["unroll"] + self.context.rng.randrange(1, 9)
            )

    class Counts(CostModel):
        ranked = 0

        def predict(self, proposals):
            self.ranked += len(proposals)

    model = Counts()
    tw.tune(add(64), trials=8, space=unrolls, mutators=[Grows], cost_model=model)
    assert model.ranked


def test_faulty_candidates_get_distinct_statuses_and_never_win(monkeypatch):
    def kernel(count, body, before=""):
        return handwritten.loop_kernel(handwritten.add_params((64,)), count, body, before=before)

    upper = "%j = add i64 %i, 32\n" + handwritten.ADD.replace("%i\n", "%j\n")
    faulty = {
        1: kernel(32, handwritten.ADD),
        2: kernel(32, upper),
        3: kernel(64, handwritten.ADD, "store volatile i32 0, ptr null"),
        4: kernel(1 << 62, "store volatile float 0.0, ptr %C"),
    }

    class Swaps(Builder):
        def build(self, *args):
            built = super().build(*args)
            return [replace(item, binary=faulty.get(item.candidate.id, item.binary)) for item in built]

    class Impatient(Runner):
        def measure(self, binaries, best_s=None, timeout_s=None):
            return super().measure(binaries, best_s, 0.3 if binaries[0] is faulty[4] else timeout_s)

    monkeypatch.setattr("tilewright.search.builder.Builder", Swaps)
    monkeypatch.setattr("tilewright.runtime.runner.Runner", Impatient)
    result = tw.tune(add(64), trials=6, space=unrolls, baseline=False)
    statuses = [trial.status for trial in result.trials]
    assert statuses == ["ok", "wrong_result", "wrong_result", "crash", "timeout", "ok"]
    a, b = inputs(add(64))
    assert np.array_equal(result.kernel(a, b), a + b)


MODULE = """
@I.ir_module
class Module:
    @T.prim_func
    def first(a: T.Buffer((32, 32), "float32"), b: T.Buffer((32, 32), "float32")):
        for i, j, k in T.grid(32, 32, 32):
            with T.block("square"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    b[vi, vj] = T.float32(0)
                b[vi, vj] = b[vi, vj] + a[vi, vk] * a[vk, vj]

    @T.prim_func
    def twin(p: T.Buffer((32, 32), "float32"), q: T.Buffer((32, 32), "float32")):
        for i, j, k in T.grid(32, 32, 32):
            with T.block("other"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    q[vi, vj] = T.float32(0)
                q[vi, vj] = q[vi, vj] + p[vi, vk] * p[vk, vj]

    @T.prim_func
    def halve(a: T.Buffer((32, 32), "float32"), b: T.Buffer((32, 32), "float32")):
        for i, j in T.grid(32, 32):
            with T.block("half"):
                vi, vj = T.axis.remap("SS", [i, j])
                b[vi, vj] = a[vi, vj] * T.float32(0.5)

    @T.prim_func
    def main(x: T.Buffer((32, 32), "float32"), y: T.Buffer((32, 32), "float32")):
        s = T.alloc_buffer((32, 32), "float32")
        t = T.alloc_buffer((32, 32), "float32")
        u = T.alloc_buffer((32, 32), "float32")
        Module.first(x, s)
        Module.halve(s, t)
        Module.twin(t, u)
        Module.first(u, y)
"""


@pytest.mark.parametrize(("trials", "reached"), [(12, 2), (1, 1)])
def test_a_module_tunes_each_distinct_function_and_runs_whole(trials, reached):
    program = tw.parse(MODULE)
    result = tw.tune(program, trials=trials)
    assert {name: task.calls for name, task in result.tasks.items()} == {"first": 3, "halve": 1}
    assert len(result.trials) == trials
    assert sum(task.trace is not None for task in result.tasks.values()) == reached
    x = np.random.default_rng(0).random((32, 32), "float32") / 16
    np.testing.assert_allclose(result.kernel(x)["y"], np.linalg.matrix_power(x @ x / 2, 4), rtol=1e-4)
    assert tw.build(result.trace.apply(tw.Schedule(program))).source == result.kernel.source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "lvm"}, "did you mean 'llvm'"),
        ({"target": "hexagon"}, "hexagon"),
        ({"trials": -1}, "trials must be"),
        ({"seed": "a"}, "seed must be"),
        ({"rules": []}, "empty"),
        ({"warm_start": 3}, "warm_start takes"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.tune(add(64), **{"trials": 2} | arguments)


def test_the_example_parts_work_in_main_and_nothing_heavy_is_imported(tmp_path):
    script = (ROOT / "examples" / "search_parts.py").read_text() + (
        "import sys\n"
        "assert {t.status for t in result.trials} == {'ok'}\n"
        "assert 'climbed' in {t.origin for t in result.trials}\n"
        "assert not {'pandas', 'pyarrow', 'scipy', 'ray', 'mlflow'} & set(sys.modules)\n"
    )
    (tmp_path / "unguarded.py").write_text(script)
    done = subprocess.run([sys.executable, "unguarded.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "'rows'" in done.stdout
