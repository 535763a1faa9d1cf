"""Checking and timing candidates, in a child process with a deadline."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from tilewright.codegen.binary import Binary
from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.runtime.measurement import Measurement
from tilewright.target import Target
from tilewright.worker import Worker, WorkerCrash, WorkerTimeout

__all__ = ["Measurement", "Runner"]

Workload = PrimFunc | IRModule | str
# Has glibc reuse freed blocks, so that each candidate's scratch is not paged in afresh.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def _bench(target: str, seed: int, emulate: bool) -> object:
    if emulate:
        from tilewright.runtime.emulation import EmulatedBench

        return EmulatedBench(target, seed)
    from tilewright.runtime.bench import Bench

    return Bench(target, seed)


class Runner:
    """Owns one device. A workload is a program or its script text; `switch` moves to another.

    Construction returns at once, while the child starts and works out the inputs and the right outputs.
    A candidate never raises: its failure is a `Measurement`. A missing device or a workload that cannot be
    evaluated raises, from `ready`, `measure` or `retime`. With `emulate`, candidates for another CPU are
    checked under qemu-user, and not timed.
    """

    def __init__(
        self,
        func: Workload | None,
        target: str | Target = "llvm",
        seed: int = 0,
        timeout_s: float = 10.0,
        emulate: bool = False,
    ) -> None:
        self.timeout_s, self._emulate = timeout_s, emulate
        self._worker = Worker(_bench, str(Target.parse(target)), seed, emulate, env=_KEEP_MEMORY)
        # On a GPU, the driver's compiling and the copies count against the deadline too.
        self._patience_s = 2.0 if Target.parse(target).is_cpu else timeout_s
        self._script: str | None = None
        self._prepared: tuple[int, str] | None = None
        if func is not None:
            self.switch(func)

    def switch(self, func: Workload) -> None:
        """Make `func` the workload. Recent ones are kept, so that coming back to one is free."""
        self._script = func if isinstance(func, str) else func.script()
        self._prepare()

    def ready(self, timeout_s: float | None = 0.0) -> bool:
        """Whether the workload is prepared, waiting up to `timeout_s` (None: for as long as it takes)."""
        end = None if timeout_s is None else time.monotonic() + timeout_s
        while self._prepare():
            if end is not None and not self._worker.ready(max(0.0, end - time.monotonic())):
                return False
            try:
                self._worker.collect()
            except BaseException as error:
                self._prepared = None
                superseded = self._worker.pending and isinstance(error, Exception)
                if not superseded:
                    raise
        return True

    def measure(
        self, binaries: Sequence[Binary], best_s: float | None = None, timeout_s: float | None = None
    ) -> list[Measurement]:
        """Check and time each binary. One that is clearly slower than `best_s` gets only a run or two.

        `timeout_s` is the deadline for each, by default the runner's, or less once a fast kernel is known.
        """
        results = []
        for binary in binaries:
            limit = self.timeout_s if best_s is None else min(self.timeout_s, self._patience_s) + 20 * best_s
            [result] = self._ask("measure", [binary], best_s, limit if timeout_s is None else timeout_s)
            if result.latency_s is not None:
                best_s = min(result.latency_s, best_s or result.latency_s)
            results.append(result)
        return results

    def retime(self, binaries: Sequence[Binary], seconds: float = 0.2) -> list[Measurement]:
        """Check finalists again, then time them in turns for about `seconds` in all."""
        results = self._ask("retime", binaries, seconds, seconds + self.timeout_s * len(binaries))
        if len(binaries) > 1 and results[0].status in ("timeout", "crash"):
            return [self.retime([binary], seconds / len(binaries))[0] for binary in binaries]
        return results

    def close(self) -> None:
        self._worker.close()
        self._prepared = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self) -> bool:
        """Ask the present child for the workload, unless it has been asked. Whether any answer is due."""
        if self._script is not None and self._prepared != (self._worker.generation, self._script):
            self._worker.submit("prepare", self._script)
            self._prepared = self._worker.generation, self._script
        return self._worker.pending > 0

    def _ask(
        self, method: str, binaries: Sequence[Binary], argument: float | None, timeout_s: float
    ) -> list[Measurement]:
        if self._script is None:
            raise ValueError("this runner has no workload yet: call switch(func)")
        self.ready(None)
        stripped = [replace(b, source="") if b.code and not self._emulate else b for b in binaries]
        try:
            return list(self._worker.call(method, stripped, argument, timeout_s=timeout_s))
        except (WorkerTimeout, WorkerCrash) as error:
            lost = Measurement("timeout" if isinstance(error, WorkerTimeout) else "crash", str(error))
            self._prepare()
            return [lost] * len(binaries)
        except BaseException:
            self._prepared = None
            raise
