"""The store on a real S3 server: SeaweedFS, on loopback, with its telemetry off."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from pyarrow import fs

from store.making import add, assert_right, command, eventually, free_ports, job, recording, row_squares
from support import needs
from tilewright_pipeline import Store
from tilewright_pipeline.store import parts
from tilewright_pipeline.store.files import StoreError


@pytest.fixture(scope="module")
def server(private_environment):
    weed = shutil.which("weed") or shutil.which("weed", path="/opt/seaweedfs/bin")
    needs(weed, "SeaweedFS's `weed`, from conda-forge")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY=secrets.token_hex(16))
    with tempfile.TemporaryDirectory() as folder:  # short, since it holds sockets
        os.environ.update(AWS_ENDPOINT_URL=endpoint, XDG_DATA_HOME=folder)
        options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.port.iceberg": 0}
        options |= {"master.telemetry": "false", "master.telemetry.url": ""}
        options |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.minFreeSpace": "10MiB"}
        options |= {f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("filer", "s3")}
        words = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with subprocess.Popen(
            words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as weed:
            try:
                eventually(lambda: not socket.create_connection(("127.0.0.1", ports["s3.port"])).close())
                s3 = fs.S3FileSystem(
                    endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
                )
                eventually(lambda: not s3.create_dir("tuning"))
                yield s3
                ends = [end for c in psutil.Process(weed.pid).net_connections() for end in (c.laddr, c.raddr)]
                assert {end.ip for end in ends if end} == {"127.0.0.1"}
            finally:
                weed.kill()


def test_jobs_write_at_once_and_everything_reads_back(server, capsys):
    store = Store("s3://tuning/team a/runs/")
    with ThreadPoolExecutor(3) as pool:
        ids = list(pool.map(lambda n: job(store, {1: 9.0, n: float(n)}, {n: n + 0.5}), (2, 3, 4)))
    assert len(pd.read_parquet("tuning/team a/runs/trials", filesystem=server)) == 6
    assert list(store.trials(job=ids[1]).tile) == [1, 3]
    assert json.loads(command(capsys, store, "best", "--json")[1])[0]["latency_s"] == 2.5
    store.files.write(lease := f"leases/{parts.new_name()}", b"")
    assert "another compaction" in command(capsys, store, "compact")[1]
    store.files.delete(lease)
    assert command(capsys, store, "compact") == (0, "6 files are now 2\n")
    assert store.trials().trial_id.nunique() == store.best().trials[0] == 6
    kernel = Store(store.uri).kernel(row_squares())
    assert kernel.origin == "tuned"
    assert_right(kernel, row_squares())


def test_mlflow_is_kept_in_a_local_folder(server):
    store = Store("s3://tuning/tracked")
    with recording(store, track=True) as recorder:
        add(recorder, row_squares(), {})
        assert recorder.sync(180)
        add(recorder, row_squares(), {1: 1.0})
    assert recorder.tracker.warning is None and store.trials().run_id.notna().all()
    assert recorder.tracker.uri.startswith(f"sqlite:///{os.environ['XDG_DATA_HOME']}/tilewright/")


def test_a_wrong_key_is_one_error(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match=r"cannot read s3://tuning/runs/format\.json.*ACCESS_DENIED"):
        Store("s3://tuning/runs")
