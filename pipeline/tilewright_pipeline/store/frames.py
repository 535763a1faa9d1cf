"""Rows as DataFrames, with tidy types and a column for each named decision."""

from __future__ import annotations

import json
from typing import Any

import pandas as pd
import pyarrow as pa

from tilewright.schedule.trace import frozen
from tilewright_pipeline.store.jobs import Job
from tilewright_pipeline.store.schema import SCHEMA
from tilewright_pipeline.store.standings import Standing

_NULLABLE = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}
_BEST_TYPES = {
    **dict.fromkeys(("latency_s", "spread", "gflops", "speedup", "default_latency_s"), pa.float64()),
    **dict.fromkeys(("trials", "failed"), pa.int64()),
    "retimed": pa.bool_(),
}


def trials_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas(types_mapper=_NULLABLE.get)
    if "created_at" in frame:
        frame = frame.sort_values("created_at", kind="stable", ignore_index=True)
    if "flops" in frame and "latency_s" in frame:
        frame.insert(frame.columns.get_loc("latency_s") + 1, "gflops", frame.flops / frame.latency_s / 1e9)
    if "decisions" not in frame:
        return frame
    decided = [json.loads(text) for text in frame.decisions.fillna("{}").tolist()]
    columns = {
        f"decisions.{name}" if name in (*SCHEMA.names, "gflops") else name: _column(
            [frozen(row.get(name)) for row in decided]
        )
        for name in sorted(set().union(*decided))
    }
    return pd.concat([frame, pd.DataFrame(columns, index=frame.index)], axis=1)


def jobs_frame(jobs: list[Job]) -> pd.DataFrame:
    frame = pd.DataFrame(map(vars, jobs), columns=["job_id", "name", "status", "created_at", "elapsed_s"])
    return frame.assign(created_at=pd.to_datetime(frame.created_at, unit="s", utc=True))


def models_frame(jobs: list[Job]) -> pd.DataFrame:
    rows = [model | {"job_id": job.job_id} for job in jobs for model in job.models]
    return pd.DataFrame(
        rows, columns=["name", "target", "hardware", "latency_s", "default_latency_s", "job_id"]
    )


def best_frame(standings: list[Standing]) -> pd.DataFrame:
    rows = [standing.describe() for standing in standings]
    names = Standing("", "", "", "", [""], [""]).describe()
    schema = pa.schema([(name, _BEST_TYPES.get(name) or SCHEMA.field(name).type) for name in names])
    return pa.Table.from_pylist(rows, schema).to_pandas()


def _column(values: list[Any]) -> pd.Series:
    kinds = frozenset(map(type, values)) - {type(None)}
    tidy = {
        (bool,): "boolean",
        (int,): "Int64",
        (float,): "Float64",
        (float, int): "Float64",
        (str,): "string",
    }
    return pd.Series(values, dtype=next((t for k, t in tidy.items() if kinds == frozenset(k)), object))
