"""The builder: turns candidates into binaries, in child processes that may crash or hang."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.search.trial import Built, Candidate
from tilewright.target import Target


class Builder:
    """Builds for `target` on `processes` cores (all by default). A context manager; serves any workload."""

    def __init__(self, target: Target | str, processes: int | None = None, timeout_s: float = 10.0) -> None:
        raise NotImplementedError

    def build(
        self, script: str, candidates: Iterable[Candidate], seconds: float | None = None
    ) -> list[Built]:
        """A result for each candidate, in order; a failure is a status. After `seconds`, the rest are left out."""
        raise NotImplementedError

    def close(self) -> None:
        """End the child processes."""
