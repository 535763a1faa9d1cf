"""Jobs on one multi-node Ray cluster, with token authentication, and with real processes killed."""

import contextlib
import functools
import itertools
import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import tilewright as tw
from support import needs
from tilewright.codegen.llvm.machine import compile_text
from tilewright.runtime.runner import Runner
from tilewright.search.builder import Builder
from tilewright_pipeline import Store, run_job
from tilewright_pipeline.cli import main
from tilewright_pipeline.cluster import session
from tilewright_pipeline.cluster.actors import Kit
from tilewright_pipeline.cluster.devices import allowed_cores
from tilewright_pipeline.driver import execute
from tilewright_pipeline.job.load import load_job
from tilewright_pipeline.job.spec import JobError
from tilewright_pipeline.store.files import Files, StoreError

MATMUL = "matmul:m=67,n=71,k=73"
ON_A = '[cluster]\nlabels = { name = "a" }\n'


def free_port(ports=itertools.count(20_000 + os.getpid() % 100 * 100)):  # noqa: B008
    """From below the range that the system hands out, so that nothing takes it before its server starts."""
    for port in ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Cluster:
    """A head that has no CPU to give, as in `infra/`, and nodes that are labelled with their names."""

    def __init__(self, home):
        from ray.cluster_utils import Cluster

        # A raylet waits for the ports that it is not given, and gives up on a busy machine.
        users = (
            "dashboard",
            "dashboard_agent_listen",
            "metrics_agent",
            "metrics_export",
            "runtime_env_agent",
        )
        ports = {f"{user}_port": free_port() for user in users}
        head = {"num_cpus": 0, "resources": {"TPU": 0}, "include_dashboard": True, "no_monitor": True}
        head["_system_config"] = {
            "enable_metrics_collection": False,
            "worker_niceness": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 3,
        }
        with session.variables({"HOME": home, "RAY_GRAFANA_HOST": "DISABLED"}):
            self.ray = Cluster(True, head_node_args=head | ports | {"dashboard_host": "127.0.0.1"})
        self.url = f"http://127.0.0.1:{ports['dashboard_port']}"

    def add(self, name, cpus=1):
        with session.lean_nodes(runtime_envs=True):
            return self.ray.add_node(
                num_cpus=cpus, resources={"TPU": 0}, labels={"name": name}, runtime_env_agent_port=free_port()
            )


@pytest.fixture(scope="module")
def cluster(own_locks):
    with session.short_folder() as folder:
        settings = session.private_environment(folder)
        home = settings.pop("HOME")
        settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        settings["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # agents end with their node
        with session.variables(settings), pytest.MonkeyPatch.context() as patch:
            import ray

            patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
            session.forget_token()
            made = Cluster(home)
            try:
                made.add("a")
                ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
                with session.connected(made.ray.address, []):
                    yield made
            finally:
                made.ray.shutdown()
                session.forget_token()


@pytest.fixture
def tune(cluster, tmp_path):
    """Run a job on node a, or with `labels={}` everywhere. MLflow is left out unless a test is about it."""

    def run(*sources, labels=None, kit=None, track=False, wait_s=None, **options):
        job = load_job(sources, **{"store": tmp_path / "runs"} | options)
        job.node_labels, job.wait_s = {"name": "a"} if labels is None else labels, wait_s
        return execute(job, None, kit=kit, track=track)

    return run


def rows(store):
    return (
        pd.read_parquet(store / "trials")
        if (store / "format.json").exists()
        else pd.DataFrame({"device": []})
    )


def actors(role):
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * process.cmdline()[0].startswith(f"ray::{role}")
        except (psutil.Error, IndexError):
            continue
    return found


def test_a_job_finishes_its_budget_while_actors_die_and_nodes_come_and_go(cluster, tune, tmp_path, until):
    needs(len(allowed_cores()) > 1, "two cores, for a node unlike the others")
    store, doomed, budget = tmp_path / "runs", cluster.add("b"), 200
    allowed = tmp_path / "allowed"

    class Paced(Runner):
        """Slow until the last fault is in, so that each finds the job still running."""

        def measure(self, *args):
            time.sleep(0 if allowed.exists() else 0.25)
            return super().measure(*args)

    def goes_on(condition):
        until(lambda: job.done() or condition(rows(store)))
        assert not job.done(), job.result()

    with ThreadPoolExecutor() as threads:
        job = threads.submit(tune, MATMUL, trials=budget, labels={}, kit=Kit(runner=Paced))
        try:
            goes_on(lambda trials: trials.device.nunique() == 2)
            for role in ("RunnerActor", "BuilderActor", "GeneratorActor"):
                for victim in until(functools.partial(actors, role)):
                    victim.kill()
            before = len(rows(store))
            goes_on(lambda trials: len(trials) > before + 8)
            cluster.ray.remove_node(doomed, allow_graceful=False)
            joined = cluster.add("c", cpus=2)
            goes_on(lambda trials: trials.device.nunique() == 3)
        finally:
            allowed.touch()
        result = job.result()
    cluster.ray.remove_node(joined)

    trials = rows(store)
    assert len(trials) == trials.trial_id.nunique() == result.trials == budget
    assert not trials.duplicated(["resolved_target", "trace"]).any()
    assert set(trials.status) <= {"ok", "timeout"}  # a busy machine can make a good kernel late
    assert trials.groupby("threads").device.nunique().to_dict() == {1: 2, 2: 1}
    assert set(result.store.best().resolved_target) == set(trials.resolved_target)


FAULTS = {
    1: "br label %again\nagain:\nbr label %again",
    2: "store volatile i32 0, ptr inttoptr (i64 8 to ptr)\nret i32 0",
    3: "%c = getelementptr ptr, ptr %args, i64 2\n%out = load ptr, ptr %c\n"
    "call void @llvm.memset.p0.i64(ptr %out, i8 0, i64 64, i1 false)\nret i32 0",
}


class Saboteur(Builder):
    def __init__(self, *args):
        super().__init__(*args)
        self.faults = dict(FAULTS)

    def build(self, script, candidates, seconds=None):
        built = super().build(script, candidates, seconds)
        for place, item in enumerate(built):
            if body := self.faults.pop(item.candidate.id, None):
                text = f"define i32 @{item.binary.symbol}(ptr %args, ptr %s, ptr %l) {{\n{body}\n}}"
                code = compile_text(text, tw.Target.parse(item.binary.target).cpu)
                built[place] = replace(item, binary=replace(item.binary, code=code), digest=body)
        return built


def test_bad_candidates_are_rows_and_the_next_job_starts_from_the_best(tune, tmp_path):
    first = tune(MATMUL, trials=24, kit=Kit(builder=Saboteur))
    counts = rows(tmp_path / "runs").status.value_counts().to_dict()
    assert counts.pop("timeout") >= 1 and counts.pop("ok") >= 16 and counts == {"crash": 1, "wrong_result": 1}

    second = tune(MATMUL, "matmul:m=67,n=71,k=80", trials=24)
    old, new = (first.store.trials(job=result.job_id) for result in (first, second))
    same = new[new.workload == old.workload.iloc[0]]
    best = first.standings[0].leaders[0].candidate
    assert set(same.trace) & set(old[old.status == "ok"].trace) == {best.trace, *old[old.is_default].trace}
    assert best.origin == "default" or (new.origin == "warm").sum() == 2


def test_a_job_that_can_find_nothing_more_ends_with_the_reason(tune, project, capsys, tmp_path):
    x = tw.placeholder((1,), "float32", name="x")
    one = tune(tw.prim_func([x, tw.compute((1,), lambda i: x[i] + 1, name="y")]), trials=1000)
    assert 0 < one.trials < 100 and one.standings[0].note in capsys.readouterr().out

    class Refuser(tw.space.Postproc):
        def apply(self, sch):
            return False

    with pytest.raises(JobError, match=r"no valid kernel.*Refuser discarded"):
        tune(MATMUL, trials=1000, kit=Kit({"postprocs": [Refuser]}))


def test_two_jobs_never_time_at_once_nor_build_while_the_other_times(tune, tmp_path):
    log = tmp_path / "log"

    def noted(base, method):
        def call(self, *args):
            start = time.monotonic()
            result = getattr(base, method)(self, *args)
            with log.open("a") as file:
                print(json.dumps([method, os.getpid(), start, time.monotonic()]), file=file)
            return result

        return type(base.__name__, (base,), {method: call})

    kit = Kit(builder=noted(Builder, "build"), runner=noted(Runner, "measure"))
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(tune, f"matmul:m={m},n=64,k=64", trials=80, kit=kit) for m in (48, 64)]
        assert [job.result().trials for job in jobs] == [80, 80]
    spans = pd.DataFrame(
        map(json.loads, log.read_text().splitlines()), columns=["what", "pid", "start", "end"]
    )
    timings = spans[spans.what == "measure"]
    lives = timings.groupby("pid").agg({"start": "min", "end": "max"})
    assert len(lives) == 2 and lives.start.max() < lives.end.min()
    for timing in timings.itertuples():
        assert ((spans.start < timing.end) & (spans.end > timing.start)).sum() == 1
    assert len(rows(tmp_path / "runs")) == 160


def test_a_target_that_no_node_offers_is_an_error_or_a_stated_wait(cluster, tune, capsys, until, monkeypatch):
    from tilewright_pipeline.cluster import tuning

    with pytest.raises(
        session.ClusterError, match=r"no node offers llvm:threads=64 .*1 cores for 64 threads"
    ):
        tune(MATMUL, targets=["llvm", "llvm:threads=64"], trials=4)
    assert "Waiting" not in capsys.readouterr().out

    monkeypatch.setattr(tuning, "scalable_resources", lambda: {"CPU": 8})
    with ThreadPoolExecutor() as threads:
        job = threads.submit(tune, MATMUL, labels={"name": "late"}, trials=4)
        until(lambda: job.done() or "Waiting up to 900 s for a node" in capsys.readouterr().out)
        late = cluster.add("late")
        assert job.result().trials == 4
    cluster.ray.remove_node(late)


def test_targets_lists_the_clusters_devices(cluster, capsys):
    assert main(["targets", "--address", "auto", "--json"]) == 0
    found = [row for row in json.loads(capsys.readouterr().out) if row["target"] == "llvm"]
    assert found and all("threads=1," in row["resolved"] for row in found)


def test_with_mlflow_unreachable_tuning_goes_on_until_the_disk_is_full(tune, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    write, store = Files.write, tmp_path / "runs"

    def until_full(files, path, *args, **options):
        if any(store.glob("trials/*.job.parquet")):
            with files._doing("write", path), open("/dev/full", "wb", buffering=0) as full:
                full.write(b"x")
        write(files, path, *args, **options)

    needs(os.path.exists("/dev/full"), "/dev/full")
    monkeypatch.setattr(Files, "write", until_full)
    with pytest.raises(StoreError, match="No space left on device"):
        tune(MATMUL, trials=100_000, track=True)
    trials, said = rows(store), capsys.readouterr().out
    assert len(trials) and trials.run_id.isna().all()
    assert "tilewright sync" in said and f"--resume {trials.job_id.iloc[0]}" in said


def two_layers(path):
    from onnx import TensorProto, helper, numpy_helper, save

    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.normal(size=(32, 32)).astype("float32"), f"w{n}") for n in (0, 1)]
    nodes = [
        helper.make_node(op, inputs, [output])
        for op, inputs, output in [
            ("MatMul", ["x", "w0"], "a"),
            ("Relu", ["a"], "b"),
            ("MatMul", ["b", "w1"], "c"),
            ("Relu", ["c"], "y"),
        ]
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 32]) for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "net", [x], [y], weights))
    save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def test_submit_ships_a_model_and_own_rules_and_reports_the_models_latency(
    cluster, project, tmp_path, capsys, mlflow_runs
):
    two_layers(project.folder / "net.onnx")
    job, store = project.job_file(f'trials = 12\nworkloads = ["net.onnx"]\n{ON_A}'), tmp_path / "runs"
    [layer] = load_job([job], shapes={"x": "6x32"}).workloads
    assert layer.weight == 2

    words = ["submit", str(job), "--shape", "x=6x32", "--address", cluster.url, "--store", str(store)]
    status, log = main(words), capsys.readouterr().out
    assert status == 0, log
    assert len(rows(store)) == 12 and log.count("Done in") == 1
    assert {"rule", "postproc"} <= project.parts_used_outside(os.getpid())
    assert "\nnet " in log, log
    [model] = Store(store).models().to_dict("records")
    assert model["latency_s"] > 0 and model["default_latency_s"] > 0
    [parent] = [run for run in mlflow_runs(store).values() if "mlflow.parentRunId" not in run]
    for name in ("latency_s", "default_latency_s"):
        assert pytest.approx(model[name] * 1e6, rel=1e-3) in [
            v for v in parent.values() if isinstance(v, float)
        ]


def test_submit_exits_with_the_jobs_status_and_needs_the_token(cluster, tmp_path, capsys, command):
    from ray.job_submission import JobSubmissionClient

    words = ["submit", "--resume", "nothing", "--address", cluster.url, "--store", str(tmp_path)]
    stranger = command(*words, env={"RAY_AUTH_TOKEN": "another"})
    assert main([*words, "--no-wait"]) == 0
    assert (
        "--resume=nothing"
        in JobSubmissionClient(cluster.url).get_job_info(capsys.readouterr().out.strip()).entrypoint
    )
    assert main(words) == 1
    assert "tilewright: error:" in capsys.readouterr().out
    said = stranger.finish()
    assert stranger.returncode == 1 and "token" in said and "Traceback" not in said


def test_run_job_keeps_to_its_seconds_on_several_targets(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright_pipeline.driver.execute", functools.partial(execute, track=False))
    func, targets = tw.ops.matmul(m=32, n=32, k=32), ["llvm", "llvm:l1=16"]
    result = run_job(func, targets=targets, seconds=1.5, store=tmp_path, quiet=True)
    assert sorted(result.store.best().target) == targets
    a = np.ones((32, 32), "float32")
    assert (result.store.kernel(func, "llvm:threads=1")(a, a) == 32).all()
