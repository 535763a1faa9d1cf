"""Sending a job through the Ray Jobs API, packed with its scripts, models and the user's own modules."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tilewright_pipeline.cluster.session import ClusterError, check_lasting, variables
from tilewright_pipeline.job.plugins import load_plugins
from tilewright_pipeline.job.spec import JobError, JobSpec

MAX_UPLOAD_BYTES = 95 << 20  # Ray's API takes 100 MiB
PATIENCE_S = 300.0
# Settings, never secrets: a job's variables can be read from the dashboard.
_PASSED_ON = {"PYTHONUNBUFFERED": "1"}


def check_store(store: str) -> None:
    if "://" not in store.removeprefix("file://") and not store.removeprefix("file://").startswith("/"):
        raise JobError(
            f"the store {store!r} would lie in the job's temporary folder on the cluster, and vanish with "
            "it: give --store an s3:// URI, or an absolute path on a disk that the head node keeps"
        )
    if store.startswith("/"):
        check_lasting(store)


def pack(job: JobSpec, folder: Path, say: Callable[[str], None]) -> None:
    """Fill `folder` with the job as `job.json`, and all that it reads."""
    for module in map(Path, load_plugins(job)):
        if module.is_dir():
            shutil.copytree(module, folder / module.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(module, folder)
    data, room = job.to_data(), MAX_UPLOAD_BYTES
    data["folder"] = "."
    moved: dict[str, str] = {}
    for model in data["models"]:
        if model["path"] and model["path"] not in moved:
            path, home = Path(model["path"]), Path(f"_models/{len(moved)}")
            files = [path.name, *_weight_files(path)]
            if (size := sum((path.parent / name).stat().st_size for name in files)) > room:
                say(f"{path} is too large to upload: the head node must find it at that same path.")
                moved[model["path"]] = model["path"]
            else:
                room -= size
                moved[model["path"]] = str(home / path.name)
                for name in files:
                    (folder / home / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path.parent / name, folder / home / name)
        model["path"] = moved.get(model["path"])
    (folder / "job.json").write_text(json.dumps(data))


def _weight_files(path: Path) -> set[str]:
    """Those of a model that has loaded, so they lie under its folder."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


class Submitter:
    """A cluster's Jobs API. The token comes from where Ray looks for it, such as `RAY_AUTH_TOKEN`."""

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/") if "://" in address else f"http://{address}"
        if not self.address.startswith(("http://", "https://")):
            raise ClusterError(f"submit takes the dashboard's URL, such as http://head:8265, not {address}")
        from ray.job_submission import JobSubmissionClient

        for name in ("modules.dashboard_sdk", "modules.job.sdk"):
            logging.getLogger(f"ray.dashboard.{name}").setLevel(logging.WARNING)
        # Ray would let these variables override the address that the user typed.
        with self._reaching(), variables({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
            self._client: Any = JobSubmissionClient(self.address)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"the Ray Jobs API at {self.address}: {error}") from error

    def submit(self, job: JobSpec | None, arguments: Sequence[str], say: Callable[[str], None]) -> str:
        """Run `tilewright tune ARGUMENTS` in a folder that holds `job`, and return Ray's id for that."""
        words = ["python", "-m", "tilewright_pipeline", "tune", *arguments, "--address", "auto"]
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            if job:
                pack(job, Path(folder), say)
            environment = {"env_vars": _PASSED_ON} | ({"working_dir": folder} if os.listdir(folder) else {})
            with self._reaching():
                return str(self._client.submit_job(entrypoint=shlex.join(words), runtime_env=environment))

    def follow(self, submission: str, write: Callable[[str], object]) -> int:
        """Pass on the job's log until it ends, through a dropped connection too. Returns its status."""
        written, heard_at = 0, time.monotonic()

        def pass_on(text: str, at: int) -> None:
            nonlocal written
            if new := text[max(0, written - at) :]:
                write(new)
                written += len(new)

        async def tail() -> None:
            at = 0
            async for text in self._client.tail_job_logs(submission):
                pass_on(text, at)
                at += len(text)

        while True:
            with contextlib.suppress(Exception):  # whatever ended the stream, the status says what is so
                asyncio.run(tail())
            try:
                with self._reaching():
                    info, heard_at = self._client.get_job_info(submission), time.monotonic()
                    if info.status.is_terminal():
                        pass_on(self._client.get_job_logs(submission), 0)
                        break
            except ClusterError:
                if time.monotonic() - heard_at > PATIENCE_S:
                    raise
            time.sleep(1)
        if info.status == "SUCCEEDED":
            return 0
        if not info.driver_exit_code or info.driver_exit_code < 0:
            raise ClusterError(f"the Ray job {submission} is {info.status}: {(info.message or '')[:500]}")
        return int(info.driver_exit_code)
