"""Merging many small files into few. The only code that rewrites or deletes rows.

A merged file names the files that it replaces, and is published before they are deleted. So a compaction
may be killed at any point, and jobs may write meanwhile.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator

import pyarrow as pa

from tilewright_pipeline.store import parts, summary
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import SCHEMA

ROWS = 1 << 15
LEASE_S = 600


def compact(files: Files, rows: int = ROWS) -> tuple[int, int]:
    """Merge files into ones of about `rows` rows. Returns how many files there were, and are."""

    def paths() -> list[str]:
        return parts.listed(files, parts.TRIALS) + parts.listed(files, parts.FINALS)

    with files.lock("compact") as alone, contextlib.closing(_Lease(files)) as lease:
        if not (alone and lease.renew()):
            raise StoreError(f"another compaction of {files.uri} is running")
        before = paths()
        summary.refresh(files)
        for path in before:
            with contextlib.suppress(FileNotFoundError):
                for leftover in set(parts.replaced_by(files, path)).intersection(before):
                    files.delete(leftover)
        for folder in (parts.TRIALS, parts.FINALS):
            for batch in _batches(files, parts.live(files, folder), rows):
                table = pa.concat_tables(batch.values(), promote_options="permissive")
                table = table.sort_by([("workload", "ascending"), ("created_at", "ascending")])
                metadata = SCHEMA.metadata | {parts.REPLACES: json.dumps(list(batch))}
                data = parts.encode(table.replace_schema_metadata(metadata))
                if not lease.renew():
                    raise StoreError(f"another compaction of {files.uri} has started")
                files.write(f"{folder}/{parts.new_name()}{parts.MERGED}", data)
                for path in batch:
                    files.delete(path)
        summary.refresh(files)
        return len(before), len(paths())


def _batches(files: Files, paths: list[str], rows: int) -> Iterator[dict[str, pa.Table]]:
    batch: dict[str, pa.Table] = {}
    count = 0
    for path in paths:
        with parts.opened(files, path) as part:
            if part.metadata.num_rows < rows // 2:
                batch[path] = part.read()
                count += part.metadata.num_rows
        if count >= rows or len(batch) >= 2000:
            yield batch
            batch, count = {}, 0
    if len(batch) > 1:
        yield batch


class _Lease:
    """S3 has no locks: a compaction writes a file of its own, and goes on only if it sees no other's."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._name: str | None = None

    def renew(self) -> bool:
        if self._files.folder:
            return True
        name = parts.new_name()
        self._files.write(f"leases/{name}", b"compact")
        self.close()
        self._name = name
        oldest = str(int((time.time() - LEASE_S) * 1e6))
        return [other for other in self._files.names("leases") if other > oldest] == [name]

    def close(self) -> None:
        if self._name:
            self._files.delete(f"leases/{self._name}")
