import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from store.making import add, command, eventually, job, recording, row_squares
from support import ROOT
from tilewright_pipeline import Store
from tilewright_pipeline.store import compaction, parts
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.recorder import Recorder
from tilewright_pipeline.store.schema import SCHEMA

PRELUDE = """
import sys
from store.making import *
from tilewright_pipeline import Store
recorder = Recorder.start(Store(sys.argv[1]), "child", {}, track=False)
task = add(recorder, row_squares(), {1: 3e-6, 2: 2e-6})
"""


def child(store, code):
    words = [sys.executable, "-c", PRELUDE + code, store.uri]
    return subprocess.Popen(words, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True)


def plain(store):
    return pd.read_parquet(f"{store.uri}/trials")


def test_plain_pandas_reads_before_during_and_after_a_job(store):
    with recording(store) as recorder:
        assert list(plain(store).columns) == SCHEMA.names
        add(recorder, row_squares(), {1: 3e-6, 2: "crash", 3: 1e-6}, {3: 2e-6})
        eventually(lambda: len(plain(store)) == 3)  # with no flush
    rows = plain(store)
    assert rows.trial_id.is_unique and set(rows.job_id) == {recorder.job_id}
    assert list(rows.status) == ["ok", "crash", "ok"]
    assert list(rows.latency_s.isna()) == list(rows.error.notna()) == [False, True, False]
    assert [json.loads(text) for text in rows.decisions] == [{"tile": n} for n in (1, 2, 3)]
    assert rows.run_id.isna().all() and rows.compiler[0].startswith("tilewright ")
    assert abs(rows.created_at[0] - pd.Timestamp.now("UTC")) < pd.Timedelta(hours=1)
    assert list(store.trials(finals=True).trial_id) == [rows.trial_id[2]]


def test_jobs_write_at_once_while_others_read(store):
    func, done = row_squares(), threading.Event()

    def write(_):
        with recording(store) as recorder:
            task = add(recorder, func, {})
            for n in range(300):
                recorder.add_trial(task, "[]", "ok", latency_s=1.0 + n)
                if n % 30 == 0:
                    recorder.flush()

    def read():
        counts = []
        while not done.is_set():
            counts.append(len(plain(store)))
            assert store.best().trials.sum() >= counts[-1]
        return counts

    job(store, {1: 5.0})
    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(write, range(3)))
        finally:
            done.set()
    assert reader.result() == sorted(reader.result())
    assert plain(store).trial_id.nunique() == len(plain(store)) == store.best().trials.sum() == 901


def test_published_rows_survive_sigkill_and_the_job_resumes(store):
    with child(store, "print(recorder.job_id, flush=True); time.sleep(600)") as process:
        try:
            job_id = process.stdout.readline().strip()
            eventually(lambda: len(plain(store)) == 2)
            with pytest.raises(StoreError, match="still running"):
                Recorder.resume(store, job_id, track=False)
        finally:
            process.kill()
    recorder = Recorder.resume(store, f" {job_id[:-2].upper()} ", track=False)
    task = add(recorder, row_squares(names="abc"), {3: 1e-6})
    recorder.close()
    assert [row["latency_s"] for row in recorder.stored_for(task)] == [3e-6, 2e-6]
    assert recorder.job.tasks == [task] and recorder.job.name == "child"
    assert list(plain(store).job_id) == [job_id] * 3
    assert list(store.jobs().status) == ["finished"]
    with pytest.raises(StoreError, match="unknown job or run 'abcdef12'"):
        Recorder.resume(store, "abcdef12")


def test_a_disk_that_takes_no_more_gives_one_error_and_loses_nothing(store):
    code = """
import resource
from tilewright import TilewrightError
recorder.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))
added = 2
try:
    while True:
        added += 1
        recorder.add_trial(task, "[]", "ok", latency_s=1.0)
        time.sleep(0.01)
except TilewrightError as error:
    print(error)
print(Store(sys.argv[1]).best().trials[0])
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
recorder.close("failed")
print(added)
"""
    error, readable, added = child(store, code).communicate(timeout=120)[0].splitlines()
    assert error.startswith(f"cannot write {store.uri}/trials/") and error.endswith("File too large")
    assert readable == "2"
    assert plain(store).trial_id.nunique() == len(plain(store)) == int(added)
    assert not list(Path(store.uri).rglob("*.tmp"))


def test_a_newer_store_is_refused(store, capsys):
    job(store, {1: 1.0})
    store.files.write_json("format.json", {"version": 2})
    for attempt in (lambda: Store(store.uri), lambda: Recorder.start(store, "x", {})):
        with pytest.raises(StoreError, match=r"format version 2.*upgrade Tilewright"):
            attempt()
    assert command(capsys, store, "best")[0] == 1


def test_places_that_are_no_store(store, tmp_path, capsys):
    for name in ("best", "report", "compact", "compare", "sync", "ui"):
        status, said = command(capsys, store, name)
        assert status == 1 and "there is no store at" in said
    assert not Path(store.uri).exists()
    for location in ("gs://bucket/runs", "s3://"):
        with pytest.raises(StoreError, match="a folder or s3://"):
            Store(location)
    (tmp_path / "file").write_text("")
    with pytest.raises(StoreError, match="Not a directory"):
        Store(tmp_path / "file")


def test_a_damaged_file_is_named_and_does_not_fail_other_jobs(store):
    job(store, {1: 1.0})
    Path(store.uri, "trials", "9-broken.parquet").write_bytes(b"PAR1")
    job(store, {2: 1.0})
    for read in (store.best, store.trials):
        with pytest.raises(StoreError, match=r"9-broken\.parquet"):
            read()


def scattered(store):
    for n in range(1, 7):
        job(store, {n: 9.0 - n, n + 6: "timeout"}, {n: 9.5 - n}, func=row_squares(24 + n % 2))
    return store.trials(), store.best()


def assert_same(store, trials, best):
    pd.testing.assert_frame_equal(store.trials(), trials)
    pd.testing.assert_frame_equal(store.best(), best)


def test_compaction_keeps_every_row(store, capsys):
    trials, best = scattered(store)
    assert command(capsys, store, "compact") == (0, "12 files are now 2\n")
    assert_same(store, trials, best)
    assert sorted(plain(store).trial_id) == sorted(trials.trial_id)
    assert command(capsys, store, "compact") == (0, "nothing to merge\n")
    recorder = Recorder.resume(store, trials.job_id[0], track=False)
    recorder.close()
    assert [row["trial_id"] for row in recorder.stored] == list(trials.trial_id[:2])
    with store.files.lock("compact"):
        assert "another compaction" in command(capsys, store, "compact")[1]


def test_a_compaction_that_dies_doubles_nothing(store, monkeypatch):
    trials, best = scattered(store)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Files, "delete", lambda *_: 1 / 0)
        compaction.compact(store.files)
    assert_same(store, trials, best)
    store.files.delete("summary/standings-1.txt")
    assert_same(store, trials, best)
    compaction.compact(store.files)
    assert len(plain(store)) == len(trials)


def test_a_reader_outlasts_a_compaction_between_listing_and_opening(store, monkeypatch):
    trials, _ = scattered(store)
    scan = parts.scan
    monkeypatch.setattr(parts, "scan", lambda *args: (compaction.compact(store.files), scan(*args))[1])
    pd.testing.assert_frame_equal(store.trials(), trials)
