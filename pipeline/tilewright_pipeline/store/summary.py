"""The standings of the whole store, kept in one file that any reader brings up to date or rebuilds.

Its lines are: a digest of the files that it covers; their names; then `FAMILY<tab>STANDING` for each
workload, target and hardware, so that a look-up parses only those of its own family.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
from collections.abc import Collection, Iterable

from tilewright_pipeline.store import parts
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.standings import Standing, Standings, fold

PATH = "summary/standings-1.txt"


def standings(files: Files, families: Collection[str] | None = None) -> list[Standing]:
    """Up to date with every published row; only those of `families`, if given."""
    digest = _digest(parts.listed(files, parts.FINALS) + parts.listed(files, parts.TRIALS))
    with (
        contextlib.suppress(FileNotFoundError, ValueError, TypeError),
        io.BufferedReader(files.open(PATH), 1 << 20) as lines,
    ):
        if lines.readline().strip() == digest:
            lines.readline()
            return _parse(lines, families)
    return [standing for standing in refresh(files) if families is None or standing.family in families]


def refresh(files: Files) -> list[Standing]:
    return parts.consistently(lambda: _refresh(files))


def _refresh(files: Files) -> list[Standing]:
    paths = set(parts.live(files, parts.FINALS) + parts.live(files, parts.TRIALS))
    covered: set[str] = set()
    found: Standings = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        _, names, *lines = files.read(PATH).splitlines()
        covered, found = set(json.loads(names)), {s.group: s for s in _parse(lines, None)}
    for path in paths - covered:
        if (replaced := set(parts.replaced_by(files, path))) and replaced <= covered:
            covered = covered - replaced | {path}
    if not covered <= paths:
        covered, found = set(), {}
    fold(found, files, paths - covered)
    if paths:
        lines = [_digest(sorted(paths)), json.dumps(sorted(paths)).encode()]
        lines += [f"{s.family}\t{json.dumps(vars(s))}".encode() for s in found.values()]
        with contextlib.suppress(StoreError):  # a store that is read-only or full is still read
            files.write(PATH, b"\n".join([*lines, b"end"]), durable=False)
    return list(found.values())


def _parse(lines: Iterable[bytes], families: Collection[str] | None) -> list[Standing]:
    starts = b"" if families is None else tuple(f"{family}\t".encode() for family in families)
    found: list[Standing] = []
    for line in lines:
        if line == b"end":
            return found
        if line.startswith(starts):
            found.append(Standing(**json.loads(line.partition(b"\t")[2])))
    raise ValueError("the summary is cut short")


def _digest(paths: list[str]) -> bytes:
    return hashlib.sha256("\n".join(paths).encode()).hexdigest().encode()
