"""The store's format. Within a version, only nullable columns are ever added."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

VERSION = 1
Row = dict[str, Any]

# `trials/` has a row for each trial. `finals/` has a row for each second timing, under the trial's id.
SCHEMA = pa.schema(
    [
        ("trial_id", pa.string()),
        ("job_id", pa.string()),
        ("run_id", pa.string()),
        ("workload", pa.string()),
        ("workload_name", pa.string()),
        ("target", pa.string()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("latency_s", pa.float64()),
        ("spread", pa.float64()),
        ("is_default", pa.bool_()),
        ("origin", pa.string()),
        ("decisions", pa.string()),
        ("trace", pa.string()),
        ("created_at", pa.timestamp("us", tz="UTC")),
        ("elapsed_s", pa.float64()),
        ("resolved_target", pa.string()),
        ("hardware", pa.string()),
        ("device", pa.string()),
        ("threads", pa.int32()),
        ("warm_cache", pa.bool_()),
        ("compiler", pa.string()),
        ("family", pa.string()),
        ("shapes", pa.string()),
        ("flops", pa.float64()),
        ("blocks", pa.string()),
        ("script", pa.string()),
    ],
    metadata={"tilewright.version": str(VERSION)},
)

# Times are compared only among rows that agree in these.
GROUP = ("workload", "resolved_target", "hardware")
Group = tuple[str, str, str]


def group_of(row: Row) -> Group:
    return row["workload"], row["resolved_target"], row["hardware"]
