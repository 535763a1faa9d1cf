import runpy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilewright as tw
from store.making import FIXTURE, add, assert_right, command, job, recording, row_squares, tiled
from support import needs
from tilewright.space import PostOrderApply, ScheduleRule
from tilewright.target import cpu
from tilewright_pipeline import Store
from tilewright_pipeline.cluster.devices import survey
from tilewright_pipeline.job.load import load_job
from tilewright_pipeline.store.recorder import Recorder

X86 = "llvm:triple=x86_64-linux-gnu,threads=2,cpu="


def tile_of(store, func, target="llvm"):
    return store.schedule(func, target).trace.named_decisions().get("tile")


def test_a_stored_trace_applies_under_other_names(store):
    job(store, {2: 2.0, 3: 1.0})
    job(store, {4: 0.5}, func=row_squares(names="abc"))
    func = row_squares(names="pqr")
    kernel = store.kernel(func, "llvm")
    assert kernel.origin == "tuned" and tile_of(store, func) == 4
    assert [param.name for param in kernel.params] == ["p", "r"]
    assert_right(kernel, func)
    [seed] = store.seeds(func, tw.Target.parse("llvm").resolved(), "test chip")
    assert (seed.trace.to_json(), seed.latency_s) == (tiled(func, 4).to_json(), 0.5)


def test_blocks_that_a_trace_makes_are_found_under_other_names(store):
    sch = tw.Schedule(row_squares())
    sch.cache_read(sch.get_block("y"), 0, "global")
    [made] = set(sch.func.blocks) - {"y"}
    sch.split(sch.get_loops(sch.get_block(made))[0], [None, 4])
    with recording(store) as recorder:
        recorder.add_trial(add(recorder, row_squares(), {}), sch.trace, "ok", latency_s=1.0)
    func = row_squares(names="pky")
    assert store.kernel(func).origin == "tuned"
    assert_right(store.kernel(func), func)


def test_what_was_never_tuned_gets_the_default(store):
    func = tw.ops.matmul(m=5, n=7, k=3)
    assert store.kernel(func).origin == "default"
    job(store, {2: 1.0})
    job(store, {2: "crash"}, func=func)
    assert store.kernel(func).origin == "default" and store.seeds(func, "llvm", "test chip") == []
    assert_right(store.kernel(func), func)


def test_another_shape_gets_the_nearest_shapes_decisions(store):

    target, decided = tw.Target.parse("llvm").resolved(), {}
    with recording(store) as recorder:
        for seed, n in enumerate((64, 512)):
            func = tw.ops.matmul(m=n, n=n, k=n)
            trace = PostOrderApply(ScheduleRule.create("llvm")).sample(func, target, seed=seed).trace
            recorder.add_trial(add(recorder, func, {}), trace, "ok", latency_s=1.0 / n)
            decided[n] = trace.named_decisions()
    func = tw.ops.matmul(m=67, n=61, k=59)
    kernel = store.kernel(func)
    assert kernel.origin == "adapted"
    assert_right(kernel, func)
    seeds = store.seeds(func, target, "test chip")
    assert [(s.decisions, s.trace, s.latency_s) for s in seeds] == [
        (decided[n], None, None) for n in (64, 512)
    ]
    taken = store.schedule(func).trace.named_decisions()
    agree = {n: sum(taken.get(name) == value for name, value in own.items()) for n, own in decided.items()}
    assert agree[64] > agree[512]


def test_only_what_fits_the_machine_is_used(store, monkeypatch):
    func = row_squares()
    job(store, {2: 1e-6}, target=X86 + "znver5")
    job(store, {5: 1e-7}, target="llvm:triple=aarch64-linux-gnu,cpu=neoverse-n1,threads=2")
    job(store, {6: 1e-8}, target="cuda:arch=sm_90")
    assert store.kernel(func, X86 + "haswell").origin == "default"
    assert [tile_of(store, func, f"cuda:arch={arch}") for arch in ("sm_90", "sm_80")] == [6, None]
    job(store, {3: 9e-6}, target=X86 + "skylake")
    assert (tile_of(store, func, X86 + "haswell"), tile_of(store, func, X86 + "znver5")) == (3, 2)

    haswell = tw.Target.parse(X86 + "haswell").cpu
    if cpu.host_cpu().runs(haswell):
        monkeypatch.setattr(
            cpu, "_host", lambda: (haswell.triple, "haswell", haswell.isa, 32 << 10, 256 << 10)
        )
        kernel = store.kernel(func, "llvm:threads=2")
        assert kernel.origin == "tuned" and tile_of(store, func, "llvm:threads=2") == 3
        assert "avx512" not in kernel.source and "avx512" not in kernel.target.cpu.isa
        assert_right(kernel, func)


def test_this_machines_own_rows_come_before_faster_ones_of_another(store):
    job(store, {2: 5.0}, hardware=survey(["llvm"]).devices[0].hardware)
    job(store, {3: 1.0}, hardware="a faster chip")
    job(store, {4: 0.1}, target="llvm:threads=77")
    assert tile_of(store, row_squares()) == 2
    assert store.kernel(row_squares(), "llvm:threads=5").origin == "adapted"


def test_a_trace_that_no_longer_replays_gives_a_warning_and_a_right_kernel(store):
    func = row_squares()
    with recording(store) as recorder:
        recorder.add_trial(add(recorder, func, {}), '[[["Gone", [], [], []]], []]', "ok", latency_s=1.0)
    with pytest.warns(UserWarning, match="does not replay"):
        kernel = store.kernel(func)
    assert kernel.origin != "tuned"
    assert_right(kernel, func)


def test_a_lookup_imports_nothing_heavy(store):
    job(store, {2: 1.0})
    shutil.rmtree(store.files.folder / "summary")
    code = f"""
import sys, tilewright as tw
from tilewright_pipeline import Store
from tilewright_pipeline.cli import main
for _ in range(2):
    print(Store(sys.argv[1]).kernel(tw.parse({row_squares().script()!r})).origin)
main(["best", "--store", sys.argv[1]])
print(sorted({{"ray", "mlflow", "pandas"}} & set(sys.modules)))
"""
    lines = subprocess.check_output([sys.executable, "-c", code, store.uri], text=True).splitlines()
    assert lines[:2] == ["tuned", "tuned"] and lines[-1] == "[]"


def test_show(store, capsys):
    job(store, {1: 2e-6, 8: 1e-6})
    status, text = command(capsys, store, "show", "squares")
    assert status == 0 and "1.00 us" in text and "sch.split(" in text and "define " in text
    loops = command(capsys, store, "show", store.best().workload[0][:8], "--only", "loops")[1]
    assert loops.strip() == store.schedule(row_squares()).func.script().strip()
    assert_right(tw.build(tw.Schedule(tw.parse(loops)), "llvm"), row_squares())


def test_export_links_with_c_and_its_schedule_runs(store, tmp_path, capsys):
    needs(shutil.which("cc"), "a C compiler")
    func, out = row_squares(names=["x'''\\", "k", "y"]), tmp_path / "out"
    job(store, {8: 1e-6}, func=func, name="../row squares")
    assert command(capsys, store, "export", "../row squares", "--out", out)[0] == 0
    assert sorted(p.name for p in out.iterdir()) == [
        "row_squares.h",
        "row_squares.o",
        "row_squares_schedule.py",
    ]
    (out / "main.c").write_text("""
        #include "row_squares.h"
        static float x[24 * 40], y[24];
        int main(void) { x[41] = 3; x[42] = 4; return row_squares(x, y) ? 1 : y[1]; }
    """)
    subprocess.run(["cc", "main.c", "row_squares.o", "-lm", "-lpthread"], cwd=out, check=True)
    assert subprocess.run([out / "a.out"]).returncode == 25

    script = out / "row_squares_schedule.py"
    assert runpy.run_path(str(script))["build"]().source == store.kernel(func).source
    script.write_text(script.read_text().replace("[None, 8]", "[None, 6]"))
    assert runpy.run_path(str(script))["build"]().source != store.kernel(func).source
    assert subprocess.check_output([sys.executable, script], text=True).startswith("right, in ")


def test_export_chooses_or_asks(store, tmp_path, capsys):
    def export(*words):
        return command(capsys, store, "export", *words, "--out", tmp_path)

    job(store, {8: 1e-6})
    job(store, {4: 1e-7}, target="llvm:triple=aarch64-linux-gnu,cpu=neoverse-n1,threads=77")
    assert "(tuned)" in export("squares")[1]
    assert export("squares", "--target", "llvm:cpu=neoverse-n1,threads=77", "--name", "arm")[0] == 0
    assert (tmp_path / "arm.o").read_bytes()[18] == 183  # ELF's number for AArch64
    assert "(default)" in export("matmul:m=3,n=5,k=7")[1]
    assert "did you mean 'squares'" in export("sqares")[1]
    job(store, {4: 1e-6}, func=row_squares(30))
    status, said = export("squares")
    assert status == 1 and all(key[:8] in said for key in store.best().workload)


def test_a_whole_model_takes_the_best_of_each_function(store, tmp_path, capsys):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[rows, 6] x) => (float[rows, 5] y) { h = MatMul(x, a)  g = Relu(h)  y = MatMul(g, b) }
    """)
    rng = np.random.default_rng(0)
    x, a, b = (rng.standard_normal(shape, np.float32) for shape in ((24, 6), (6, 7), (7, 5)))
    graph.graph.initializer.extend(
        [onnx.numpy_helper.from_array(a, "a"), onnx.numpy_helper.from_array(b, "b")]
    )
    onnx.save(graph, path := tmp_path / "net.onnx")
    spec = load_job([path], shapes={"x": (24, 6)})
    [model], origins = spec.models, []
    for workload in [None, *spec.workloads]:
        if workload:
            job(store, {4: 1e-6}, func=workload.func, name=workload.name)
        kernel = store.kernel(model.module)
        np.testing.assert_allclose(kernel(x=x)["y"], np.maximum(x @ a, 0) @ b, rtol=1e-4, atol=1e-4)
        origins.append(kernel.origin)
    assert origins == ["default", "mixed", "tuned"]

    recorder = Recorder.start(store, "net", spec.to_data(), track=False)
    recorder.add_model("net", "llvm", "test chip", 1e-5, 2e-5, model.path, model.shapes)
    recorder.close()
    assert list(store.models().latency_s) == [1e-5]
    for words, origin in (
        (["net"], "tuned"),
        ([path, "--shape", "x=24x6"], "tuned"),
        (["net", "--shape", "x=30x6"], "adapted"),
    ):
        status, said = command(capsys, store, "export", *words, "--out", tmp_path)
        assert status == 0 and f"net ({origin})" in said
    assert "float32 [30, 5]" in (tmp_path / "net.h").read_text()


def test_a_store_of_version_1_still_opens(tmp_path, capsys):
    store = Store(shutil.copytree(FIXTURE, tmp_path / "runs"))
    func, best = tw.ops.matmul(m=61, n=67, k=59), store.best().set_index("workload_name")
    target = best.resolved_target.iloc[0]
    assert len(store.trials()) == best.trials.sum() == 24 and best.retimed.all()
    assert store.kernel(func, target).origin == "tuned"
    assert_right(store.kernel(func), func)
    for name in best.index:
        assert command(capsys, store, "show", name)[0] == 0
    assert set(store.compare(*store.jobs().job_id).verdict) <= {"gain", "same", "regression"}
