"""The store as users see it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright_pipeline.store import parts
from tilewright_pipeline.store.files import Files

if TYPE_CHECKING:
    from tilewright.ir.program import PrimFunc
    from tilewright.schedule import Trace
    from tilewright.target import Target


@dataclass(frozen=True)
class Seed:
    """A stored schedule to start a search from.

    `trace` is in the asker's block names, and None for another shape: then pin `decisions` instead.
    `latency_s` is None unless it was measured for this very workload, target and hardware.
    """

    decisions: dict[str, Any]
    trace: Trace | None
    latency_s: float | None


class Store:
    """A folder or an `s3://` URI. Nothing is created until a job writes."""

    def __init__(self, location: str | os.PathLike[str] = "runs") -> None:
        self.files = Files(location)
        self.uri = self.files.uri
        parts.check_version(self.files)

    def seeds(self, func: PrimFunc, resolved: str | Target, hardware: str, limit: int = 8) -> list[Seed]:
        """What is known of a workload and its neighbours, most promising first."""
        return []
