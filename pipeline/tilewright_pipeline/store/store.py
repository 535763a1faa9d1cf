"""The store as users see it. Looking a kernel up imports neither pandas, Ray nor MLflow."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

# The CPU back end loads with this module, so that a program's first look-up is as quick as it can be.
import tilewright.codegen.llvm.machine
import tilewright.codegen.llvm.module
import tilewright.runtime.cpu
import tilewright.space.cpu  # noqa: F401
from tilewright.errors import TilewrightError, unknown
from tilewright.ir.key import family_key, workload_key
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import PrimFunc
from tilewright.target import Target
from tilewright_pipeline.store import comparison, jobs, lookup, parts, selection, summary
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import GROUP, SCHEMA, group_of
from tilewright_pipeline.store.winner import Winner

if TYPE_CHECKING:
    import pandas as pd
    from pyarrow.compute import Expression

    from tilewright.runtime.kernel import Kernel
    from tilewright.schedule import Schedule, Trace

Workload = str | PrimFunc


@dataclass(frozen=True)
class Seed:
    """A stored schedule to start a search from.

    `trace` is in the asker's block names. It is None for another shape or an unlike device: then pin
    `decisions` instead. `latency_s` is None unless measured for this very workload, target and hardware.
    """

    decisions: dict[str, Any]
    trace: Trace | None
    latency_s: float | None


class Store:
    """A folder or an `s3://` URI. Nothing is created until a job writes, and each call sees the latest rows.

    A `workload` is a name, a key or its start, or the function itself. A `job` is the id of a job or of one
    of its MLflow runs.
    """

    def __init__(self, location: str | os.PathLike[str] = "runs") -> None:
        self.files = Files(location)
        self.uri = self.files.uri
        parts.check_version(self.files)

    def __repr__(self) -> str:
        return f"Store({self.uri!r})"

    def kernel(self, program: PrimFunc | IRModule, target: str | Target = "llvm") -> Kernel:
        """The best kernel that fits `target`. Its `origin` is "tuned", "adapted" from the nearest stored
        schedule, or "default"; for a module whose functions differ in that, "mixed".
        """
        return lookup.choose(self._winners(program), program, Target.parse(target))[0]

    def schedule(self, func: PrimFunc, target: str | Target = "llvm") -> Schedule:
        """The schedule that `kernel` builds, to read or to take further."""
        return next(lookup.schedules(self._winners(func), func, Target.parse(target))).schedule

    def seeds(self, func: PrimFunc, resolved: str | Target, hardware: str, limit: int = 8) -> list[Seed]:
        """What is known of a workload and its neighbours, most promising first."""
        seeds, own = [], (workload_key(func), str(Target.parse(resolved)), hardware)
        for winner, exact in lookup.ranked(self._winners(func), func, Target.parse(resolved), hardware)[
            :limit
        ]:
            with contextlib.suppress(TilewrightError):
                latency_s = winner.row["latency_s"] if group_of(winner.row) == own else None
                seeds.append(Seed(winner.decisions, winner.trace_for(func) if exact else None, latency_s))
        return seeds

    def best(
        self, workload: Workload | None = None, target: str | Target | None = None, job: str | None = None
    ) -> pd.DataFrame:
        """A row for each workload, target and hardware."""
        from tilewright_pipeline.store import frames

        parts.require(self.files)
        found = comparison.results(self.files, job).values() if job else summary.standings(self.files)
        return frames.best_frame(selection.select(found, _key(workload), target))

    def trials(
        self,
        workload: Workload | None = None,
        target: str | Target | None = None,
        job: str | None = None,
        status: str | None = None,
        columns: Sequence[str] | None = None,
        where: Expression | None = None,
        finals: bool = False,
    ) -> pd.DataFrame:
        """Trials in order of time, or with `finals`, second timings. Every filter is pushed down to Parquet.

        `columns` are the store's own; "decisions" brings a column for each decision with it.
        """
        from pyarrow.compute import field, scalar

        from tilewright_pipeline.store import frames

        parts.require(self.files)
        for name in set(columns or ()) - set(SCHEMA.names):
            raise StoreError(unknown("column", name, SCHEMA.names))
        tests = [scalar(True) if where is None else where]
        if workload is not None or target is not None:
            chosen = selection.select(summary.standings(self.files), _key(workload), target)
            for name in ("workload", "resolved_target"):
                values = {getattr(standing, name) for standing in chosen}
                tests.append(field(name).isin(values) if values else scalar(False))
        if job is not None:
            record, task_key = jobs.find_run(self.files, job)
            tests.append(field("job_id") == record.job_id)
            tests += [
                field(name) == value for name, value in zip(GROUP, task_key.split(" ", 2) if task_key else ())
            ]
        if status is not None:
            tests.append(field("status") == status)
        folder = parts.FINALS if finals else parts.TRIALS
        return frames.trials_frame(
            parts.select(self.files, folder, functools.reduce(operator.and_, tests), columns)
        )

    def jobs(self) -> pd.DataFrame:
        """A row for each job, oldest first."""
        from tilewright_pipeline.store import frames

        return frames.jobs_frame(jobs.all_jobs(self.files))

    def models(self) -> pd.DataFrame:
        """The latencies that jobs measured for whole models, oldest first."""
        from tilewright_pipeline.store import frames

        return frames.models_frame(jobs.all_jobs(self.files))

    def compare(self, a: str, b: str, threshold: float | None = None) -> pd.DataFrame:
        """What `tilewright compare` lists. `threshold` is a share, 0.05 by default."""
        import pandas as pd

        return pd.DataFrame(comparison.compare(self.files, a, self.files, b, threshold))

    def _winners(self, program: PrimFunc | IRModule) -> list[Winner]:
        families = {family_key(func) for func in as_module(program).functions.values()}
        return [Winner(s.best, self.files) for s in summary.standings(self.files, families) if s.best]


def _key(workload: Workload | None) -> str | None:
    return workload_key(workload) if isinstance(workload, PrimFunc) else workload
