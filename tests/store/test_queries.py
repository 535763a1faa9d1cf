import json
import random
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc
import pytest

from store.making import add, command, job, recording, row_squares
from tilewright_pipeline import Store
from tilewright_pipeline.store import summary
from tilewright_pipeline.store.files import StoreError
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.units import duration


def winner(store):
    [row] = store.best().itertuples()
    return json.loads(row.decisions)["tile"], row.latency_s, row.retimed


def test_the_best_is_chosen_on_the_second_timing(store):
    job(store, {1: 8.0, 2: 1.0, 3: 3.0, 4: 0.5}, {1: 9.0, 2: 4.0, 3: 3.0, 4: "wrong_result"})
    assert winner(store) == (3, 3.0, True)
    assert store.best().speedup[0] == 3.0 and store.best().trials[0] == 4
    job(store, {5: 2.9})  # as a killed job: a first timing within luck's reach
    assert winner(store) == (3, 3.0, True)
    killed = job(store, {6: 2.0})
    assert winner(store) == (6, 2.0, False)
    recorder = Recorder.resume(store, killed, track=False)
    add(recorder, row_squares(), {}, {6: 3.5})
    recorder.close()
    assert winner(store) == (3, 3.0, True)


def test_times_from_different_hardware_never_mix(store):
    job(store, {2: 1.0}, hardware="fast")
    job(store, {3: 5.0}, hardware="slow")
    job(store, {4: 7.0}, hardware="slow", target="llvm:threads=77")
    assert list(store.best().latency_s) == [1.0, 5.0, 7.0]


def test_the_summary_agrees_with_pandas_however_it_was_made(store):
    rng, funcs = random.Random(0), [row_squares(n) for n in (24, 25, 26)]
    for _ in range(3):
        with recording(store) as recorder:
            tasks = [
                add(recorder, f, {}, name=f"f{n}", hardware=h) for n, f in enumerate(funcs) for h in "ab"
            ]
            for n in range(5000):
                status = rng.choice(["ok", "ok", "crash"])
                recorder.add_trial(rng.choice(tasks), f"[{n}]", status, latency_s=rng.random())
                if n == 100:
                    recorder.flush()
                    store.best()
    rows = pd.read_parquet(f"{store.uri}/trials")
    groups = rows.groupby(["workload_name", "hardware"])
    expected = rows.loc[groups.latency_s.idxmin()]
    path = Path(store.uri, summary.PATH)
    for spoil in (lambda: None, path.unlink, lambda: path.write_bytes(path.read_bytes()[:-9]), path.touch):
        spoil()
        best = store.best()
        assert list(zip(best.trial_id, best.trace)) == list(zip(expected.trial_id, expected.trace))
        assert list(best.trials) == list(groups.size())
        assert best.failed.sum() == (rows.status == "crash").sum()
    for part in Path(store.uri, "trials").glob(f"*{recorder.job_id}*"):
        part.unlink()
    assert store.best().trials.sum() == 10000


def test_files_that_pandas_wrote_are_read_or_named(store):
    job(store, {2: 2.0})
    rows = pd.read_parquet(f"{store.uri}/trials").assign(trial_id="copy", latency_s=1.0, later="column")
    rows = rows.astype({"created_at": "datetime64[ns, UTC]", "status": "category"})
    rows.to_parquet(f"{store.uri}/trials/copy.parquet")
    assert list(store.best().trial_id) == ["copy"] and len(store.trials()) == 2
    assert store.kernel(row_squares()).origin == "tuned"
    rows.drop(columns="hardware").to_parquet(f"{store.uri}/trials/short.parquet")
    with pytest.raises(StoreError, match=r"short\.parquet .* no column hardware"):
        store.best()


def test_trials_are_tidy_and_filtered(store):
    first = job(store, {1: 4.0, 2: 2.0, 3: "timeout"})
    job(store, {2: 3.0}, func=row_squares(names="abc"), name="alias", target="llvm:threads=77")
    with recording(store) as recorder:
        task = add(recorder, row_squares(30), {}, name="other")
        recorder.add_trial(task, "[]", "ok", latency_s=1.0, decisions={"shape": (2, 3), "status": True})
    trials = store.trials()
    assert trials.groupby("tile").latency_s.min().dropna().to_dict() == {1: 4.0, 2: 2.0}
    assert trials.groupby("shape").size().to_dict() == {(2, 3): 1}
    assert (trials.tile.dtype, trials["decisions.status"].dtype) == ("Int64", "boolean")
    assert trials.gflops[0] == pytest.approx(2 * 24 * 40 / 4.0 / 1e9)
    for filters, count in [
        ({"workload": "other"}, 1),
        ({"workload": row_squares()}, 4),
        ({"workload": task.workload[:8]}, 1),
        ({"workload": "absent"}, 0),
        ({"target": "llvm"}, 4),
        ({"target": "LLVM: threads=77"}, 1),
        ({"workload": "squares", "target": "llvm", "status": "ok"}, 2),
        ({"job": first}, 3),
        ({"where": pc.field("latency_s") < 2.5}, 2),
    ]:
        assert len(store.trials(**filters)) == count, filters
    assert list(store.trials(columns=["status"]).columns) == ["status"]
    with pytest.raises(StoreError, match="did you mean 'latency_s'"):
        store.trials(columns=["latency"])
    assert store.best("absent").dtypes.equals(store.best().dtypes)


def test_best_prints_a_row_for_each_workload_and_target(store, capsys):
    job(store, {1: 4e-3, 2: 1.9e-3}, {1: 4e-3, 2: 2e-3}, name="a\x1b[2J")
    job(store, {1: "crash"}, func=row_squares(30), name="broken")
    status, text = command(capsys, store, "best")
    _, good, bad = text.splitlines()
    assert status == 0 and "2.00 ms" in good and "2.00x" in good and "\x1b" not in good
    assert bad.split()[3:9] == ["-", "-", "-", "-", "1", "1"]
    good, bad = json.loads(command(capsys, store, "best", "--json")[1])
    assert (good["latency_s"], bad["latency_s"]) == (2e-3, None)
    assert pd.Timestamp(good["created_at"]) == store.best().created_at[0]
    assert "did you mean 'broken'" in command(capsys, store, "show", "brokn")[1]
    assert "no valid kernel; its trials: 1 crash" in command(capsys, store, "show", "broken")[1]
    assert "only for: llvm" in command(capsys, store, "show", "broken", "--target", "cuda")[1]


@pytest.mark.parametrize(("seconds", "text"), [(9.996e-4, "1.00 ms"), (12.34, "12.3 s"), (8e-8, "80.0 ns")])
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_compare(store, tmp_path, capsys):
    def run(where, latencies):
        with recording(where) as recorder:
            for size, (name, value) in enumerate(latencies.items(), 24):
                if value:
                    add(recorder, row_squares(size), {2: 1e-9}, {2: value}, name=name)
        return recorder.job_id

    a = run(store, {"faster": 2.0, "noise": 1.0, "slower": 1.0, "broke": 1.0, "dropped": 1.0})
    assert "no job before" in command(capsys, store, "compare")[1]
    later = {"faster": 1.0, "noise": 1.04, "slower": 1.2, "broke": "crash", "dropped": None, "new": 1.0}
    b = run(store, later)
    assert store.compare(a, b).set_index("workload_name").verdict.to_dict() == {
        "faster": "gain",
        "noise": "same",
        "slower": "regression",
        "broke": "regression",
        "dropped": "only in A",
        "new": "only in B",
    }
    status, text = command(capsys, store, "compare", a, b)
    assert status == 0 and "+20.0%" in text and "regression: 2" in text
    assert command(capsys, store, "compare", "--fail-on-regression") == (3, text)
    assert command(capsys, store, "compare", a, a, "--fail-on-regression")[0] == 0
    strict = json.loads(command(capsys, store, "compare", "--threshold", "0%", "--json")[1])
    assert {(r["verdict"], r["noise"]) for r in strict if r["workload_name"] == "noise"} == {
        ("regression", 0.02)
    }
    other = Store(tmp_path / "other")
    run(other, later)
    assert "same: 5" in command(capsys, other, "compare", "--baseline", store.uri)[1]
    with pytest.raises(StoreError, match="no workload in common"):
        store.compare(a, job(store, {2: 1.0}, hardware="another chip"))
