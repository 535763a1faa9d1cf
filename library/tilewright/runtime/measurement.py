"""What became of one candidate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "wrong_result", "timeout", "crash", "runtime_error"]


@dataclass(frozen=True)
class Measurement:
    """`latency_s` is the median of `runs` calls with warm caches, and is None unless the status is "ok".

    Under an emulator it is always None.
    `spread` is the samples' interquartile range as a share of the median.
    """

    status: Status
    error: str | None = None
    latency_s: float | None = None
    spread: float = 0.0
    runs: int = 0

    @property
    def ok(self) -> bool:
        return self.status == "ok"
