"""Who may use a core or a device now, among all the jobs on a machine.

Timing takes a lock alone; building, proposing and MLflow share it. The locks are the kernel's, so a killed
process frees them. Whoever waits holds the lock's gate, so that sharers cannot starve a runner.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

FOLDER = "TILEWRIGHT_LOCKS"


def of_cores(cores: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"cpu{core}" for core in cores)


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def holding(names: Iterable[str], *, alone: bool) -> Iterator[None]:
    """Everyone takes locks in sorted order, so nobody deadlocks."""
    folder = Path(os.environ.get(FOLDER) or f"/tmp/tilewright-locks-{os.getuid()}")  # whatever TMPDIR says
    folder.mkdir(mode=0o700, exist_ok=True)
    with contextlib.ExitStack() as held:
        for name in sorted(set(names)):
            with _locked(folder / f"{name}.gate", fcntl.LOCK_EX):
                held.enter_context(_locked(folder / name, fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        yield
