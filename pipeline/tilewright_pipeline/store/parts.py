"""The Parquet files of `trials/` and `finals/`: naming, publishing and reading them."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import SCHEMA, VERSION

if TYPE_CHECKING:
    from pyarrow.compute import Expression

T = TypeVar("T")
TRIALS, FINALS = "trials", "finals"
EMPTY = "0-schema.parquet"  # no rows; it sorts first, so it gives plain readers the columns at any moment
MERGED = ".merged.parquet"
REPLACES = b"tilewright.replaces"
ROW_GROUP = 4096


def check_version(files: Files) -> bool:
    """Whether a store is there. One from a newer version is refused."""
    found = files.read_json("format.json")
    if found is None:
        return bool(files.names(TRIALS))
    version = found.get("version") if isinstance(found, dict) else None
    if not isinstance(version, int):
        raise StoreError(f"{files.uri}/format.json is not a Tilewright store's: it gives no version")
    if version > VERSION:
        raise StoreError(
            f"the store {files.uri} has format version {version}, and this Tilewright reads up to "
            f"version {VERSION}: upgrade Tilewright"
        )
    return True


def create(files: Files) -> None:
    check_version(files)
    if files.read_json("format.json") is None:
        for folder in (TRIALS, FINALS):
            files.write(f"{folder}/{EMPTY}", encode(SCHEMA.empty_table()))
        files.write_json("format.json", {"format": "tilewright-store", "version": VERSION})


def encode(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    statistics = [name for name in table.column_names if name not in ("trace", "decisions", "error")]
    pq.write_table(table, sink, compression="zstd", row_group_size=ROW_GROUP, write_statistics=statistics)
    return sink.getvalue()


def new_name() -> str:
    """Unique, and sorting in order of time."""
    return f"{time.time_ns() // 1000}-{uuid.uuid4().hex[:12]}"


@contextlib.contextmanager
def opened(files: Files, path: str, dictionaries: Sequence[str] | None = None) -> Iterator[pq.ParquetFile]:
    try:
        with files.open(path) as file:
            metadata = pq.read_metadata(file)
            present = set(metadata.schema.names).intersection(dictionaries or ())
            yield pq.ParquetFile(file, metadata=metadata, read_dictionary=present or None)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise StoreError(f"cannot read {files.uri}/{path}: {error}") from error


def listed(files: Files, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in files.names(folder) if name.endswith(".parquet") and name != EMPTY]


def replaced_by(files: Files, path: str) -> list[str]:
    """The files whose rows a compaction merged into this one."""
    if not path.endswith(MERGED):
        return []
    with opened(files, path) as part:
        return list(json.loads(part.metadata.metadata[REPLACES]))


def live(files: Files, folder: str) -> list[str]:
    """The files that hold each row once: those that a compaction has yet to delete are left out.

    A listing is no snapshot, so it counts only if nothing has vanished since the one before.
    """
    before, paths = listed(files, folder), listed(files, folder)
    if not set(before) <= set(paths):
        raise FileNotFoundError(folder)
    replaced = {old for path in paths for old in replaced_by(files, path)}
    return [path for path in paths if path not in replaced]


def consistently(read: Callable[[], T]) -> T:
    """`read()`, which lists files and then opens them, repeated if a compaction deletes one in between."""
    for _ in range(20):
        with contextlib.suppress(FileNotFoundError):
            return read()
        time.sleep(0.05)
    raise StoreError("the store's files keep vanishing while they are read; is a compaction running?")


def scan(
    files: Files, paths: Sequence[str], where: Expression | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    """Rows of these files, with the filter and the choice of columns pushed down to Parquet."""
    from pyarrow import dataset

    sources = [f"{files.root}/{path}" for path in paths]
    try:
        found = dataset.dataset(sources, SCHEMA, "parquet", files.system)
        return found.to_table(columns=columns and list(columns), filter=where)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise StoreError(f"cannot read the store {files.uri}: {error}") from error


def select(
    files: Files, folder: str, where: Expression | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    return consistently(lambda: scan(files, live(files, folder), where, columns))


def of_job(paths: Sequence[str], job_id: str) -> list[str]:
    """The files that may hold rows of a job. A job's own are named `TIME-RANDOM.JOB.job.parquet`."""
    return [p for p in paths if p.endswith(f".{job_id}.job.parquet") or not p.endswith(".job.parquet")]


def job_rows(files: Files, folder: str, job_id: str) -> pa.Table:
    from pyarrow.compute import field

    return consistently(lambda: scan(files, of_job(live(files, folder), job_id), field("job_id") == job_id))


def existing(location: str) -> Files:
    """A store's files, for a command that would have nothing to do without them."""
    files = Files(location)
    require(files)
    return files


def require(files: Files) -> None:
    if not check_version(files):
        raise StoreError(f"there is no store at {files.uri}; `tilewright tune --store` makes one")
