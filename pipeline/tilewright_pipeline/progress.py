"""What a job shows: a live table in a terminal, plain lines in a log, and a closing table."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from tilewright_pipeline.units import columns, duration

if TYPE_CHECKING:
    from tilewright_pipeline.cluster.models import ModelTiming
    from tilewright_pipeline.cluster.standing import Standing
    from tilewright_pipeline.job.spec import JobSpec

LOG_EVERY_S = 5.0


class Progress:
    """With `quiet`, nothing is shown. Drawing happens only in `update`, never from a thread of its own."""

    def __init__(self, job: JobSpec, quiet: bool = False, out: TextIO | None = None) -> None:
        self.standings: list[Standing] = []
        self.models: list[ModelTiming] = []
        self._job, self._quiet, self._out = job, quiet, out or sys.stdout
        self._live: Any = None
        self._shown_at = 0.0
        self._logged: dict[Standing, float | None] = {}

    def say(self, line: str) -> None:
        if self._live:
            self._live.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif not self._quiet:
            try:
                print(line, file=self._out, flush=True)
            except OSError:  # nobody is reading any more, which is no reason to stop tuning
                self._quiet = True

    def target(self, standing: Standing) -> str:
        """The target as written, and what tells it apart where it was found on several kinds of device."""
        task = standing.task
        rivals = {other.task.group[1:] for other in self.standings if other.task.target == task.target}
        if len(rivals) == 1:
            return task.target
        alike = Counter(hardware for _, hardware in rivals)[task.hardware] > 1
        return (
            f"{task.target} ({task.hardware}{f', threads={task.threads}' if alike and task.threads else ''})"
        )

    def title(self, standing: Standing) -> str:
        return f"{standing.task.workload_name} on {self.target(standing)}"

    def table(self, standings: Sequence[Standing]) -> str:
        rows = [("workload", "target", "latency", "GFLOP/s", "trials", "failed", "default", "gain")]
        targets = {s.task.group[1:]: s for s in standings}
        labels = {kind: self.target(standing) for kind, standing in targets.items()}
        for s in standings:
            rate = f"{s.task.flops / s.latency_s / 1e9:.1f}" if s.latency_s and s.task.flops else "-"
            versus = duration(s.default.latency_s if s.default else None), f"{s.gain:.2f}x" if s.gain else "-"
            name = s.task.workload_name, labels[s.task.group[1:]]
            rows.append((*name, duration(s.latency_s), rate, str(s.trials), str(s.failed), *versus))
        return columns(rows, (0, 1))

    def update(self, elapsed_s: float) -> None:
        terminal = self._out.isatty()
        if self._quiet or time.monotonic() - self._shown_at < (0.4 if terminal else LOG_EVERY_S):
            return
        self._shown_at = time.monotonic()
        trials, job = sum(standing.trials for standing in self.standings), self._job
        clock = f"{elapsed_s:.0f}{f' of {job.seconds:g}' if job.seconds else ''} s"
        status = f"{clock}, {trials}{f' of {job.trials}' if job.trials else ''} trials"
        if terminal:
            self._draw(status)
        elif trials:
            better = [s for s in self.standings if s.latency_s != self._logged.get(s)]
            self._logged |= {standing: standing.latency_s for standing in better}
            news = [f"{self.title(standing)} {duration(standing.latency_s)}" for standing in better[:8]]
            self.say(status + (": " if news else "") + ", ".join(news) + ", ..." * (len(better) > 8))

    def _draw(self, status: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(file=self._out), auto_refresh=False, transient=True)
            self._live.start()
        room = max(3, self._live.console.height - 6)
        shown = self.standings
        if len(shown) > room:
            shown = sorted(shown, key=lambda standing: -standing.trials)[:room]
        self._live.update(Text(f"\n{self.table(shown)}\n\n{status}", no_wrap=True), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        if any(standing.trials for standing in self.standings):
            self.say(f"\n{self.table(self.standings)}\n")
        if self.models:
            rows = [("model", "target", "latency", "default", "gain")]
            for m in self.models:
                times = duration(m.latency_s), duration(m.default_latency_s)
                rows.append((m.name, m.target, *times, f"{m.default_latency_s / m.latency_s:.2f}x"))
            self.say(columns(rows, (0, 1)) + "\n")
