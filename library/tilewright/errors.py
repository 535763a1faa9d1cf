"""The errors that a user's input can cause."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable


class TilewrightError(Exception):
    """Base of every error whose message is meant for the user, without a traceback."""


class ProgramError(TilewrightError, ValueError):
    """A computation or module that is malformed, or that Tilewright does not support."""


class TargetError(TilewrightError, ValueError):
    """A target that is misspelt, or whose device or driver is absent."""


class BuildError(TilewrightError):
    """A scheduled program that the target cannot hold or express."""


class ScheduleError(TilewrightError):
    """A step that was refused. The program it points into is printed only when the error is shown."""

    def __init__(self, reason: str, listing: Callable[[], str] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.listing = listing

    def __str__(self) -> str:
        return f"{self.reason}\n\n{self.listing()}" if self.listing else self.reason

    def __reduce__(self) -> tuple[type[ScheduleError], tuple[str]]:
        return ScheduleError, (str(self),)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `what`, with the nearest valid name and the valid ones."""
    names = sorted(known)
    by_lower = {known.lower(): known for known in names}
    near = difflib.get_close_matches(str(name)[:200].lower(), by_lower, n=1, cutoff=0.5)
    hint = f"; did you mean {by_lower[near[0]]!r}?" if near else "."
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return f"unknown {what} {name!r}{hint} Known: {listed or 'none'}"
