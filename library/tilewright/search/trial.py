"""What passes between a generator, a builder and a runner. Plain data, so it travels between machines."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.codegen.binary import Binary
from tilewright.errors import TilewrightError

Decisions = Mapping[str, Any]

OK = "ok"
RULE_ERROR = "rule_error"
BUILD_ERROR = "build_error"
BUILD_CRASH = "build_crash"
BUILD_TIMEOUT = "build_timeout"


class TuneError(TilewrightError, ValueError):
    """A search that was asked for wrongly, or that found no valid kernel."""


@dataclass(frozen=True)
class Candidate:
    """A schedule to try. `trace` is JSON text, and `decisions` are its random choices by name.

    `id` is unique within one generator. `origin` says how it was found: "default" for the default schedule,
    "warm", "random", "evolved" and so on. With an `error`, a rule raised and there is nothing to build.
    """

    id: int
    trace: str
    decisions: Decisions = field(default_factory=dict)
    origin: str = ""
    error: str | None = None


@dataclass(frozen=True)
class Built:
    """A candidate's binary, or why there is none. Binaries of one `digest` behave alike."""

    candidate: Candidate
    binary: Binary | None
    status: str = OK
    error: str | None = None
    digest: str | None = None
    build_s: float = 0.0

    def trial(
        self,
        status: str | None = None,
        latency_s: float | None = None,
        spread: float | None = None,
        error: str | None = None,
    ) -> Trial:
        """The trial that ends with this measurement, or with no arguments, with this failed build."""
        c = self.candidate
        outcome = status or self.status, latency_s, spread, error or self.error
        return Trial(c.trace, *outcome, c.id, c.origin, self.digest, self.build_s)


@dataclass(frozen=True, slots=True)
class Trial:
    """One candidate's outcome. `status` is "ok", or the builder's or runner's name for the failure.

    A stored trial needs only `trace`, `status` and `latency_s`.
    """

    trace: str
    status: str = OK
    latency_s: float | None = None
    spread: float | None = None
    error: str | None = None
    id: int = -1
    origin: str = ""
    digest: str | None = None
    build_s: float = 0.0

    @property
    def ok(self) -> bool:
        return self.status == OK and self.latency_s is not None


def describe(error: BaseException) -> str:
    """An exception as the `error` of a trial."""
    return f"{type(error).__name__}: {getattr(error, 'reason', error)}"[:2000]


def decisions_key(decisions: Decisions) -> int:
    """Equal for equal decisions, within one process. Hashed as text, since -1 and -2 have one hash."""
    return hash(repr(sorted(decisions.items())))
