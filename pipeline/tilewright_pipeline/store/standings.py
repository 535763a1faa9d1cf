"""Who is best, for each workload, target and hardware: a fold over files, in memory that rows do not grow.

The best is the fastest on its second timing. A job that ended before timing its finalists again has only
first timings, whose minimum is partly luck, so it takes the lead only by a clear margin.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tilewright_pipeline.store import parts
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import GROUP, SCHEMA, Group, Row

CLEAR_LEAD = 0.9
_KEYS = (*GROUP, "family", "job_id", "workload_name", "target", "status")
_NUMBERS = ("latency_s", "created_at", "is_default")


@dataclass
class Standing:
    """Plain JSON data. In rows, `created_at` is in microseconds."""

    workload: str
    resolved_target: str
    hardware: str
    family: str
    names: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    trials: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    default_s: dict[str, float] = field(default_factory=dict)  # by folder
    retimed: Row | None = None
    retimed_at: dict[str, int] = field(default_factory=dict)  # by job
    timed_once: dict[str, Row] = field(default_factory=dict)  # by job: its best since `retimed_at`

    @property
    def group(self) -> Group:
        return self.workload, self.resolved_target, self.hardware

    @property
    def best(self) -> Row | None:
        once = min(self.timed_once.values(), key=lambda row: row["latency_s"], default=None)
        if once and (not self.retimed or once["latency_s"] < CLEAR_LEAD * self.retimed["latency_s"]):
            return once
        return self.retimed

    @property
    def name(self) -> str:
        return str(self.best["workload_name"]) if self.best else self.names[0]

    def describe(self) -> Row:
        """A row of `Store.best`."""
        best = self.best or {}
        latency_s, flops = best.get("latency_s"), best.get("flops")
        default_s = self.default_s.get(parts.FINALS, self.default_s.get(parts.TRIALS))
        default_s = latency_s if best.get("is_default") else default_s
        kept = ("trial_id", "job_id", "run_id", "created_at", "shapes", "decisions", "trace")
        return {
            "workload_name": self.name,
            "target": best.get("target", self.targets[0]),
            "latency_s": latency_s,
            "spread": best.get("spread"),
            "gflops": flops / latency_s / 1e9 if flops and latency_s else None,
            "speedup": default_s / latency_s if default_s and latency_s else None,
            "default_latency_s": default_s,
            "trials": self.trials,
            "failed": sum(self.failures.values()),
            "retimed": bool(best) and best is self.retimed,
            **dict(zip(GROUP, self.group)),
            **{name: best.get(name) for name in kept},
        }


Standings = dict[Group, Standing]


def fold(standings: Standings, files: Files, paths: Iterable[str], job_id: str | None = None) -> None:
    """Count these files in, or only their rows of one job."""
    for path in sorted(paths):  # finals/ before trials/
        with parts.opened(files, path, dictionaries=_KEYS) as part:
            for name in {*_KEYS, *_NUMBERS} - set(part.schema_arrow.names):
                raise StoreError(f"{files.uri}/{path} is not a file of trials: it has no column {name}")
            start = 0
            for batch in part.iter_batches(1 << 16, columns=[*_KEYS, *_NUMBERS], use_threads=False):
                for key, count, default_s, last, fastest in _groups(batch):
                    if job_id in (None, key["job_id"]):
                        fastest["at"] = (path, start + fastest["at"])
                        _count(standings, path.partition("/")[0], key, count, default_s, last, fastest)
                start += len(batch)
    unread = defaultdict(list)
    for standing in standings.values():
        for row in filter(None, [standing.retimed, *standing.timed_once.values()]):
            if "at" in row:
                path, index = row.pop("at")
                unread[path].append((index, row))
    for path, rows in unread.items():
        _read_rows(files, path, rows)


def of_job(files: Files, job_id: str) -> Standings:
    def read() -> Standings:
        standings: Standings = {}
        paths = parts.live(files, parts.FINALS) + parts.live(files, parts.TRIALS)
        fold(standings, files, parts.of_job(paths, job_id), job_id)
        return standings

    return parts.consistently(read)


def _count(
    standings: Standings, folder: str, key: Row, count: int, default_s: float, last: int, fastest: Row
) -> None:
    group, job_id = (key["workload"], key["resolved_target"], key["hardware"]), key["job_id"]
    standing = standings.get(group) or standings.setdefault(group, Standing(*group, key["family"]))
    for known, value in ((standing.names, key["workload_name"]), (standing.targets, key["target"])):
        if value not in known:
            known.append(value)

    def beats(row: Row | None) -> bool:
        return key["status"] == "ok" and bool(fastest["latency_s"] < (row["latency_s"] if row else np.inf))

    if key["status"] == "ok" and default_s < standing.default_s.get(folder, np.inf):
        standing.default_s[folder] = default_s
    if folder == parts.FINALS:
        standing.retimed_at[job_id] = max(last, standing.retimed_at.get(job_id, 0))
        if job_id in standing.timed_once and standing.timed_once[job_id]["created_at"] <= last:
            del standing.timed_once[job_id]
        if beats(standing.retimed):
            standing.retimed = fastest
        return
    standing.trials += count
    if key["status"] != "ok":
        standing.failures[key["status"]] = standing.failures.get(key["status"], 0) + count
    if beats(standing.timed_once.get(job_id)) and fastest["created_at"] > standing.retimed_at.get(job_id, -1):
        standing.timed_once[job_id] = fastest


def _groups(batch: pa.RecordBatch) -> Iterator[tuple[Row, int, float, int, Row]]:
    """For rows of equal keys: the keys, their count, the default's latency, the last time, and the fastest.

    In NumPy, since pyarrow's grouping imports pandas, which takes longer than a look-up may.
    """
    if not len(batch):
        return
    labels = [[*(text or "" for text in batch[name].dictionary.to_pylist()), ""] for name in _KEYS]
    codes = np.stack([_values(batch[name].indices.cast(pa.int32()), np.int32, -1) for name in _KEYS])
    latency = _values(batch["latency_s"], np.float64, np.inf)
    latency = np.where(latency > 0, latency, np.inf)
    created = _values(_microseconds(batch["created_at"]), np.int64, 0)
    is_default = _values(batch["is_default"].cast(pa.int8()), np.int8, 0)
    combined = np.zeros(len(batch), np.int64)
    for code, names in zip(codes, labels):
        if len(names) > 2 or code.min() < 0:
            if combined.max() > 1 << 40:
                combined = np.unique(combined, return_inverse=True)[1]
            combined = combined * len(names) + (code + 1)
    order = np.argsort(combined, kind="stable")
    starts = np.flatnonzero(np.diff(combined[order], prepend=-1))
    counts = np.diff(starts, append=len(batch))
    lowest = np.flatnonzero(latency[order] == np.minimum.reduceat(latency[order], starts).repeat(counts))
    best = order[lowest[np.searchsorted(lowest, starts)]]
    defaults = np.minimum.reduceat(np.where(is_default, latency, np.inf)[order], starts)
    lasts = np.maximum.reduceat(created[order], starts)
    columns = (codes[:, best].T, counts, defaults, lasts, best, latency[best], created[best])
    for code, count, default_s, last, at, latency_s, created_at in zip(*(c.tolist() for c in columns)):
        key = {name: names[index] for name, names, index in zip(_KEYS, labels, code)}
        yield key, count, default_s, last, {"at": at, "latency_s": latency_s, "created_at": created_at}


def _values(array: pa.Array, dtype: type, null: float) -> NDArray[Any]:
    valid, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values: NDArray[Any] = np.frombuffer(data, dtype, rows.stop)[rows]
    if not array.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[rows], values, null)


def _microseconds(times: pa.Array) -> pa.Array:
    return times.cast(SCHEMA.field("created_at").type, safe=False).cast(pa.int64())


def _read_rows(files: Files, path: str, rows: list[tuple[int, Row]]) -> None:
    """Fill in each row from its place in the file."""
    with parts.opened(files, path) as part:
        sizes = (part.metadata.row_group(group).num_rows for group in range(part.num_row_groups))
        starts = [0, *itertools.accumulate(sizes)]
        names = [name for name in SCHEMA.names if name != "created_at"]
        rows = sorted(rows, key=lambda item: item[0])
        for group, within in itertools.groupby(rows, lambda item: bisect.bisect(starts, item[0]) - 1):
            batches = part.iter_batches(512, [group], names, use_threads=False)
            start, batch = starts[group], next(batches)
            for index, row in within:
                while index >= start + len(batch):
                    start, batch = start + len(batch), next(batches)
                row.update(dict.fromkeys(names) | batch.slice(index - start, 1).to_pylist()[0])
