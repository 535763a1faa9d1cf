"""One job or run against another, workload by workload, on the same target and hardware only."""

from __future__ import annotations

from tilewright_pipeline.store import standings
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.jobs import all_jobs, find_job, find_run
from tilewright_pipeline.store.schema import GROUP, Row

THRESHOLD = 0.05


def results(files: Files, job_or_run_id: str) -> standings.Standings:
    """The standings of a job, or of the one workload that a child run stands for."""
    job, task_key = find_run(files, job_or_run_id)
    found = standings.of_job(files, job.job_id)
    return {group: s for group, s in found.items() if task_key in (None, " ".join(group))}


def last_job(files: Files, before: str | None = None) -> str:
    ids = [job.job_id for job in all_jobs(files)]
    if not (ids := ids[: ids.index(find_job(files, before).job_id)] if before else ids):
        raise StoreError(f"{files.uri} has no job{f' before {before}' if before else ''} to compare with")
    return ids[-1]


def compare(files_a: Files, run_a: str, files_b: Files, run_b: str, threshold: float | None) -> list[Row]:
    """`change` is B's latency over A's, less 1. It is noise up to `threshold`, or the two spreads added."""
    a, b = results(files_a, run_a), results(files_b, run_b)
    if a.keys().isdisjoint(b):
        raise StoreError(f"{run_a} and {run_b} have no workload in common on the same target and hardware")
    threshold = THRESHOLD if threshold is None else threshold
    rows = []
    for group, standing in (a | b).items():
        old, new = ((side[group].best if group in side else None) or {} for side in (a, b))
        noise = max(threshold, (old.get("spread") or 0.0) + (new.get("spread") or 0.0))
        change = new["latency_s"] / old["latency_s"] - 1 if old and new else None
        if group not in a or group not in b:
            verdict = "only in A" if group in a else "only in B"
        elif change is None:
            verdict = "regression" if old else "gain" if new else "same"
        else:
            verdict = "regression" if change > noise else "gain" if 1 / (1 + change) - 1 > noise else "same"
        times = {"a_latency_s": old.get("latency_s"), "b_latency_s": new.get("latency_s")}
        names = {"workload_name": standing.name, "target": standing.targets[0]}
        judged = {"change": change, "noise": noise, "verdict": verdict}
        rows.append(names | times | judged | dict(zip(GROUP, group)))
    return sorted(rows, key=lambda row: (row["workload_name"], row["target"], row["hardware"]))
