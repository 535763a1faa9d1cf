"""MLflow as a view of the store: embedded, unreachable, and as a server."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np
import psutil
import pytest

from store.making import add, command, eventually, examples, free_ports, job, recording, row_squares
from support import ROOT
from tilewright_pipeline import Store
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.tracking import connection, registry, view


def runs_of(store, job_id):
    client, experiment = connection.connect(store.files)
    runs = client.search_runs([experiment], f"tags.job_id = '{job_id}'")
    return client, {run.data.tags.get("workload_name", "parent"): run for run in runs}


def curve(client, run):
    history = client.get_metric_history(run.info.run_id, "best_latency_us")
    return sorted((point.step, round(point.value)) for point in history)


def best_version(client):
    [model] = client.search_registered_models("name LIKE 'squares-%'")
    return client.get_model_version_by_alias(model.name, "best")


def assert_predicts(client, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    model = mlflow.pyfunc.load_model(f"models:/{best_version(client).name}@best")
    x = np.random.default_rng(0).standard_normal((24, 40), np.float32)
    for given in (x, [x], {"x": x}):
        np.testing.assert_allclose(model.predict(given), (x * x).sum(axis=1), rtol=1e-5)
    assert model.get_raw_model().origin == "tuned"


def test_a_job_is_followed_killed_and_resumed_in_the_same_runs(tmp_path, monkeypatch, capsys):
    store = Store(tmp_path / "50% of runs?")
    code = """
import sys
from store.making import *
from tilewright_pipeline import Store
recorder = Recorder.start(Store(sys.argv[1]), "night", {}, {"seed": 7})
add(recorder, row_squares(), {})
assert recorder.sync(180), recorder.tracker.problem
add(recorder, row_squares(), {1: 9e-6, 2: "crash", 3: 5e-6, 4: 6e-6})
recorder.flush()
assert recorder.sync(180) and "mlflow" not in sys.modules
print(recorder.job_id, flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code, store.uri], cwd=ROOT / "tests", stdout=PIPE) as driver:
        try:
            job_id = driver.stdout.readline().decode().strip()
            [helper] = psutil.Process(driver.pid).children()
            assert "updated" not in command(capsys, store, "sync")[1]
            client, before = runs_of(store, job_id)
        finally:
            driver.kill()
    eventually(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)
    assert Path(store.uri, "mlflow.db").exists()
    assert {run.info.status for run in before.values()} == {"RUNNING"}
    assert curve(client, before["squares"]) == [(1, 9), (3, 5), (4, 5)]
    assert job_id in command(capsys, store, "sync")[1]
    assert {run.info.status for run in runs_of(store, job_id)[1].values()} == {"KILLED"}

    recorder = Recorder.resume(store, before["squares"].info.run_id)
    assert recorder.sync(180)
    assert {run.info.status for run in runs_of(store, job_id)[1].values()} == {"RUNNING"}
    add(recorder, row_squares(), {5: 2e-6}, {1: 9e-6, 5: 3e-6})
    recorder.add_model("net", "llvm", "test chip", 1e-3, 2e-3)
    recorder.close(seconds=180)
    assert recorder.tracker.warning is None
    _, runs = runs_of(store, job_id)
    parent, child = runs["parent"], runs["squares"]
    assert {n: r.info.run_id for n, r in runs.items()} == {n: r.info.run_id for n, r in before.items()}
    assert (parent.info.status, child.info.status) == ("FINISHED", "FINISHED")
    assert list(store.trials().run_id) == [child.info.run_id] * 5
    assert len(store.trials(job=child.info.run_id)) == len(store.trials(job=parent.info.run_id)) == 5
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.params.items() >= {"seed": "7", "target": "llvm", "shapes": "24x40, 24"}.items()
    assert curve(client, child) == [(1, 9), (3, 5), (4, 5), (5, 2)]
    expected = {"latency_us": 3, "speedup": 3, "trials": 5, "failed_trials": 1}
    assert {name: child.data.metrics[name] for name in expected} == pytest.approx(expected)
    assert child.data.tags["best.tile"] == "5" and parent.data.metrics["model_latency_us"] == 1000
    artifacts = Path(client.download_artifacts(child.info.run_id, "", tmp_path))
    assert json.loads((artifacts / "trace.json").read_text()) == json.loads(store.best().trace[0])
    assert "define " in (artifacts / "source.ll").read_text()
    assert "updated" not in command(capsys, store, "sync")[1]

    moved = Store(Path(store.uri).rename(tmp_path / "runs"))
    assert command(capsys, moved, "sync")[0] == 0
    monkeypatch.chdir(tmp_path)
    try:
        exec(*examples("store.md"), names := {})
    finally:
        sys.modules["mlflow"].set_tracking_uri(None)
    assert list(names["output"]) == [40] * 24


def test_a_server_that_never_answers_holds_nothing_up(store, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        children = set(psutil.Process().children())
        recorder = Recorder.start(store, "test", {})
        add(recorder, row_squares(), {1: 1.0})
        assert not recorder.sync(0.01)
        recorder.close(seconds=0.1)
    assert store.trials().run_id.isna().all() and len(store.trials()) == 1
    assert "tilewright sync" in recorder.tracker.warning
    assert set(psutil.Process().children()) <= children


@pytest.fixture(scope="module")
def outage(tmp_path_factory, private_environment):
    """A job that ran while its MLflow server was down, and that server, since started."""
    folder, [port] = tmp_path_factory.mktemp("server"), free_ports(1)
    store, uri = Store(folder / "runs"), f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri.replace("//", "//me:secret@"))
        with recording(store, track=True) as recorder:
            add(recorder, row_squares(), {1: 9e-6, 2: 7e-6}, {2: 8e-6})
            assert not recorder.sync(180)
    words = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    words += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/server.db"]
    with subprocess.Popen(words, cwd=folder, stdout=DEVNULL, stderr=DEVNULL) as server:
        try:
            eventually(lambda: not socket.create_connection(("127.0.0.1", port)).close(), 240)
            yield store, recorder, uri
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


def test_the_view_is_rebuilt_after_an_outage(outage, monkeypatch, capsys):
    store, recorder, uri = outage
    assert "Connection refused" in recorder.tracker.warning and "secret" not in recorder.tracker.warning
    assert len(store.trials()) == 2 and store.trials().run_id.isna().all()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
    status, said = command(capsys, store, "sync")
    assert status == 1 and "Connection refused" in said and len(said.splitlines()) == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert command(capsys, store, "sync")[0] == 0
    client, runs = runs_of(store, recorder.job_id)
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 2
    assert curve(client, runs["squares"]) == [(1, 9), (2, 7)]
    assert len(store.trials(job=runs["parent"].info.run_id)) == 2
    assert_predicts(client, monkeypatch)
    assert f"{uri}/#/experiments/" in command(capsys, store, "ui")[1]


def test_the_alias_moves_only_to_a_faster_schedule(outage, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", outage[2])
    client, experiment = connection.connect(outage[0].files)

    def tune(microseconds, name="squares"):
        store = Store(tmp_path / str(microseconds))  # as on separate machines, with no lock in common
        job(store, {2: 1e-9}, {2: microseconds / 1e6}, name=name)
        assert list(view.catch_up(client, experiment, store.files))

    def aliased():
        return float(best_version(client).tags["latency_s"]) * 1e6

    tune(6)
    tune(7)
    assert aliased() == 6
    # A faster job does all its work after a slower one has decided to take the alias, and before it does.
    rivals, set_alias = [lambda: tune(4, name="renamed")], client.set_registered_model_alias
    with monkeypatch.context() as patch:
        patch.setattr(
            client, "set_registered_model_alias", lambda *a: (rivals and rivals.pop()(), set_alias(*a))
        )
        tune(5)
    assert not rivals and aliased() == 4
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tune, (2, 3)))
    assert aliased() == 2 and best_version(client).aliases == [registry.ALIAS]
