"""Which standings a user means by a workload's name or key, and by a target."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.errors import unknown
from tilewright.target import Target
from tilewright_pipeline.store.files import StoreError
from tilewright_pipeline.store.standings import Standing

SHORT_KEY = 7


def select(
    standings: Iterable[Standing], workload: str | None = None, target: str | Target | None = None
) -> list[Standing]:
    """Sorted by name. A target means those written so; if none was, those that have the options it gives."""
    found = list(standings)
    if target is not None:
        wanted = Target.parse(target)
        written = [s for s in found if str(wanted) in s.targets]
        found = written or [s for s in found if _within(wanted, s.resolved_target)]
    if workload is not None:
        named = [s for s in found if workload in s.names]
        found = named or [s for s in found if len(workload) >= SHORT_KEY and s.workload.startswith(workload)]
    return sorted(found, key=lambda s: (s.name, s.workload, s.targets[0], s.hardware, s.resolved_target))


def winners(standings: list[Standing], workload: str, target: str | None = None) -> list[Standing]:
    """As `select`, but only those with a valid kernel, and at least one."""
    if not (named := select(standings, workload)):
        raise StoreError(unknown("workload", workload, {name for s in standings for name in s.names}))
    if not (found := select(named, None, target)):
        targets = ", ".join(sorted({name for s in named for name in s.targets}))
        raise StoreError(f"{workload!r} was not tuned for {target}, only for: {targets}")
    if not (valid := [s for s in found if s.best]):
        causes = ", ".join(f"{count} {cause}" for s in found for cause, count in s.failures.items())
        raise StoreError(f"{workload!r} has no valid kernel; its trials: {causes or 'failed when run again'}")
    return valid


def _within(wanted: Target, resolved: str) -> bool:
    kind, _, options = resolved.partition(":")
    return kind == wanted.kind and {f"{k}={v}" for k, v in wanted.options} <= set(options.split(","))
