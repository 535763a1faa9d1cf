"""The command on its private Ray cluster, as a user runs it: to the end, interrupted, killed and resumed."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import threading

import pandas as pd

import tilewright as tw
from support import ROOT, needs


def rows(store):
    return pd.read_parquet(store / "trials") if (store / "format.json").exists() else pd.DataFrame()


def test_a_job_runs_on_loopback_into_parquet_and_mlflow(tmp_path, project, command, until, mlflow_runs):
    needs(shutil.which("strace"), "strace")
    (project.folder / "kernel.py").write_text(tw.ops.softmax(m=8, n=100).script())
    job = project.job_file('trials = 48\nworkloads = ["matmul:m=37,n=41,k=43", "kernel.py"]')
    calls, home = tmp_path / "calls", tmp_path / "home"
    home.mkdir()
    strace = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,listen", "-yy", "-o", str(calls)]
    # MLflow switches its telemetry off under CI and pytest, which would hide a missing opt-out.
    plain = ["env", "-u", "CI", "-u", "PYTEST_CURRENT_TEST", "-u", "GITHUB_ACTIONS"]
    tune = command("tune", job, before=strace + plain, env={"HOME": str(home), "RAY_ADDRESS": "127.0.0.1:1"})
    log = tune.finish()
    assert tune.returncode == 0, log
    assert not tune.processes() and not (home / ".ray").exists()

    traced = calls.read_text()
    reached = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', traced))
    listening = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", traced))
    assert reached and listening
    assert reached | listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    trials = rows(tmp_path / "runs")
    assert len(trials) == trials.trial_id.nunique() == 48
    assert set(trials.workload_name) == {"matmul_m37_n41_k43", "kernel"}
    assert set(trials.status) == {"ok", "rule_error"}
    assert (
        trials[trials.status != "ok"].error.str.contains("Picky raised RuntimeError: not in the mood").all()
    )
    assert project.parts_used_outside(tune.pid) == {"rule", "postproc", "mutator", "cost_model", "strategy"}
    for name, own in trials.groupby("workload_name"):
        failed = (own.status != "ok").sum()
        assert re.search(
            rf"(?m)^{name} +llvm +[\d.]+ .s +[\d.]+ +{len(own)} +{failed} +[\d.]+ .s +[\d.]+x$", log
        )
    assert "\x1b" not in log

    runs = mlflow_runs(tmp_path / "runs")
    assert [run["status"] for run in runs.values()] == ["FINISHED"] * 3
    assert {run for run, fields in runs.items() if "mlflow.parentRunId" in fields} == set(trials.run_id)


def test_a_job_survives_ctrl_c_and_sigkill_and_resumes_without_its_file(
    tmp_path, command, until, mlflow_runs
):
    store, job = tmp_path / "runs", tmp_path / "job.toml"
    job.write_text('trials = 100_000\nworkloads = ["matmul:m=67,n=71,k=73"]')
    screen, terminal = pty.openpty()
    shown = []

    def watch():
        with open(screen, "rb", buffering=0) as file:
            try:
                shown.extend(iter(lambda: file.read(4096), b""))
            except OSError:
                return

    (watcher := threading.Thread(target=watch)).start()
    first = command("tune", job, stdout=terminal, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    until(lambda: first.poll() is not None or len(rows(store)))
    assert len(first.processes()) > 5, first.log.read_text()
    os.killpg(first.pid, signal.SIGINT)
    assert "Traceback" not in first.finish() and first.returncode == 130
    until(lambda: not first.processes(), 30)
    watcher.join()
    text, interrupted = b"".join(shown).decode(), rows(store)
    assert "\x1b[" in text and "of 100000 trials" in text
    assert re.search(rf"matmul_m67_n71_k73 +llvm +[\d.]+ .s +[\d.]+ +{len(interrupted)} ", text)
    run_ids = mlflow_runs(store).keys()

    job.unlink()
    second = command(*shlex.split(re.search(r"tilewright (tune --resume .*)", text)[1]))
    until(lambda: second.poll() is not None or len(rows(store)) > len(interrupted))
    [folder] = {p.environ()["RAY_TMPDIR"] for p in second.processes() if p.name() == "raylet"}
    published = rows(store)
    second.kill()
    until(lambda: not second.processes(), 60)
    assert not os.path.exists(folder)

    budget = len(rows(store)) + 20
    third = command("tune", "--resume", published.run_id.iloc[0], "--trials", budget)
    log = third.finish()
    assert third.returncode == 0, log
    trials = rows(store)
    assert len(trials) == trials.trial_id.nunique() == trials.trace.nunique() == budget
    assert set(published.trial_id) <= set(trials.trial_id)
    assert trials.job_id.nunique() == trials.run_id.nunique() == trials.is_default.sum() == 1
    assert {run: fields["status"] for run, fields in mlflow_runs(store).items()} == dict.fromkeys(
        run_ids, "FINISHED"
    )


def test_a_job_without_a_baseline_measures_only_the_users_rule(tmp_path, command):
    shutil.copy(ROOT / "examples" / "search_parts.py", tmp_path)
    workloads = 'trials = 6\nworkloads = ["matmul:m=48,n=64,k=32"]\n'
    search = '[search]\nrules = ["search_parts:TileAndVectorize"]\nbaseline = false'
    for text in (workloads, workloads + search):
        (tmp_path / "job.toml").write_text(text)
        log = (tune := command("tune", tmp_path / "job.toml")).finish()
        assert tune.returncode == 0, log
    own = rows(tmp_path / "runs").sort_values("created_at").tail(6)
    assert own.job_id.nunique() == 1 and not own.is_default.any()
    assert all("rows" in json.loads(decisions) for decisions in own.decisions)
    assert "matmul_m48_n64_k32" in command("compare").finish()
