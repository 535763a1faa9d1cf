"""Rows on their way to Parquet: adding one is cheap, and a thread publishes them every second."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import pyarrow as pa

from tilewright_pipeline.store import parts
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import SCHEMA, Row

INTERVAL_S = 1.0
PATIENCE_S = 30.0


class Writer:
    """`complete(rows, waited_s)` fills in what was unknown when rows were added, or says to wait for it.

    Rows that could not be written are kept and tried again, under the same file name, so that none is
    doubled. A folder that refuses them fails the next `add`; S3 is given `PATIENCE_S` to come back.
    """

    def __init__(self, files: Files, job_id: str, complete: Callable[[list[Row], float], bool]) -> None:
        self._files, self._job_id, self._complete = files, job_id, complete
        self._rows: dict[str, list[Row]] = {parts.TRIALS: [], parts.FINALS: []}
        self._unwritten: list[tuple[str, pa.Buffer]] = []
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        self._flushed_at = time.monotonic()
        self._error: StoreError | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._publish, name="tilewright-writer", daemon=True)
        self._thread.start()

    def add(self, folder: str, row: Row) -> None:
        with self._adding:
            self._rows[folder].append(row)
        if self._error:
            raise self._error

    def flush(self, may_wait: bool = False) -> None:
        with self._flushing:
            with self._adding:
                waited = time.monotonic() - self._flushed_at if may_wait else float("inf")
                if not all([self._complete(rows, waited) for rows in self._rows.values()]):  # noqa: C419
                    return
                taken, self._rows = self._rows, {folder: [] for folder in self._rows}
            for folder, rows in taken.items():  # trials first: a second timing never precedes its trial
                if rows:
                    path = f"{folder}/{parts.new_name()}.{self._job_id}.job.parquet"
                    self._unwritten.append((path, parts.encode(pa.Table.from_pylist(rows, SCHEMA))))
            while self._unwritten:
                self._files.write(*self._unwritten[0])
                del self._unwritten[0]
            self._flushed_at, self._error = time.monotonic(), None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.flush()

    def _publish(self) -> None:
        while not self._closed.wait(INTERVAL_S):
            try:
                self.flush(may_wait=True)
            except StoreError as error:
                if self._files.folder or time.monotonic() - self._flushed_at > PATIENCE_S:
                    self._error = error
