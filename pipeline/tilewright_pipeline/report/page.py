"""What the report says. The template escapes everything but the plots."""

from __future__ import annotations

from collections import Counter, defaultdict
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
import pyarrow.compute as pc

from tilewright.errors import TilewrightError, unknown
from tilewright.ir.cost import traffic_bytes
from tilewright_pipeline import units
from tilewright_pipeline.report import plots
from tilewright_pipeline.store import comparison, jobs, parts, selection, summary
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import GROUP
from tilewright_pipeline.store.standings import Standing
from tilewright_pipeline.store.winner import Winner

MAX_DETAILED = 100
MAX_LISTING = 200_000


def render(
    files: Files,
    job: str | None = None,
    workload: str | None = None,
    target: str | None = None,
    peak: float | None = None,
    bandwidth: float | None = None,
) -> str:
    every = list(comparison.results(files, job).values()) if job else summary.standings(files)
    if workload is not None and not selection.select(every, workload):
        raise StoreError(unknown("workload", workload, {name for s in every for name in s.names}))
    if not (standings := selection.select(every, workload, target)):
        raise StoreError(f"{files.uri} has no trials to report on" + (f" for {target}" if target else ""))
    records = [jobs.find_job(files, job)] if job else jobs.all_jobs(files)
    where = pc.field("workload").isin([s.workload for s in standings[:MAX_DETAILED]])
    where = where & (pc.field("job_id") == records[0].job_id) if job else where
    columns = [*GROUP, "job_id", "status", "error", "latency_s", "elapsed_s", "created_at"]
    trials = parts.select(files, parts.TRIALS, where, columns).to_pandas(strings_to_categorical=True)
    by_group = dict(iter(trials.sort_values("created_at").groupby(list(GROUP), observed=True)))

    results = [standing.describe() | {"number": n} for n, standing in enumerate(standings, 1)]
    points, written = defaultdict(list), {}
    for result, standing in zip(results[:MAX_DETAILED], standings):
        result |= _details(files, standing, result, by_group.get(standing.group))
        if result.get("intensity") and result["gflops"]:
            point = result["number"], result["intensity"], result["gflops"]
            points[standing.hardware, standing.resolved_target].append(point)
            written[standing.resolved_target] = result["target"]
    causes = sum((Counter(standing.failures) for standing in standings), Counter[str]())
    errors = trials[trials.status != "ok"].groupby(["status", "error"], observed=True).size()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(duration=units.duration, number=units.number)
    return environment.from_string(
        resources.files(__package__).joinpath("page.html").read_text("utf-8")
    ).render(
        subject=f"job {records[0].job_id}" if job else files.uri.rpartition("/")[2],
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        results=results,
        detailed=results[:MAX_DETAILED],
        jobs=len(records),
        models=[]
        if workload
        else [m | {"job_id": record.job_id} for record in records for m in record.models],
        rooflines=[
            (hardware, written[on], plots.roofline(own, peak, bandwidth))
            for (hardware, on), own in points.items()
        ],
        failures=causes and plots.failures(causes),
        errors=list(errors.nlargest(6).items()),
    )


def _details(
    files: Files, standing: Standing, result: dict[str, Any], trials: pd.DataFrame | None
) -> dict[str, Any]:
    details: dict[str, Any] = {"causes": standing.failures, "listings": {}}
    if not standing.best:
        return details
    if trials is not None and (trials.status == "ok").any():
        spent = trials.groupby("job_id", observed=True, sort=False).elapsed_s.max().fillna(0)
        earlier = trials.job_id.map(spent.cumsum() - spent).astype(float)  # jobs are laid end to end
        timed = trials.assign(clock_s=trials.elapsed_s.fillna(0) + earlier)
        valid = timed[(timed.status == "ok") & (timed.latency_s > 0)].sort_values("clock_s", kind="stable")
        details["progress"] = plots.progress(valid, result["default_latency_s"])
        details["histogram"] = plots.spread(valid.latency_s, result["latency_s"], result["default_latency_s"])
    try:
        winner = Winner(standing.best, files)
        details["intensity"] = standing.best["flops"] / max(traffic_bytes(winner.func), 1)
        details["signature"] = ", ".join(f"{p.name}: {p.dtype}{list(p.shape)}" for p in winner.func.params)
        for title, part in (("Trace", "trace"), ("Scheduled loops", "loops"), ("Source", "source")):
            text = winner.text(part)
            cut = "\n... cut short: `tilewright show` prints it all" * (len(text) > MAX_LISTING)
            details["listings"][title] = text[:MAX_LISTING] + cut
    except TilewrightError as error:
        details["problem"] = str(error)
    return details
