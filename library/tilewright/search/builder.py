"""The builder: turns candidates into binaries, in child processes that may crash or hang."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from tilewright.codegen.binary import Binary
from tilewright.search.trial import (
    BUILD_CRASH,
    BUILD_ERROR,
    BUILD_TIMEOUT,
    RULE_ERROR,
    Built,
    Candidate,
    describe,
)
from tilewright.target import Target
from tilewright.target.cpu import host_cpu
from tilewright.worker import Worker, WorkerCrash, wait

MAX_PROCESSES = 16  # one generator cannot keep more busy
_MAX_GROWTH_BYTES = 96 << 20
_WARM_UP = """
@T.prim_func
def main(a: T.Buffer((1,), "int32")):
    with T.block("a"):
        a[0] = 0
"""


def default_processes() -> int:
    return min(host_cpu().threads, MAX_PROCESSES)


class _Compiler:
    """The child's side. It warms up first, so that imports count against no candidate's deadline."""

    def __init__(self, target: str) -> None:
        from tilewright import parse
        from tilewright.codegen import compile_program
        from tilewright.schedule import Schedule, Trace

        self._target = Target.parse(target)
        self._parse = functools.lru_cache(maxsize=64)(parse)
        self._schedule, self._trace, self._compile = Schedule, Trace, compile_program
        self.compile(_WARM_UP, "[[],[]]")

    def ping(self) -> None:
        pass

    def compile(self, script: str, trace: str) -> Binary:
        sch = self._schedule(self._parse(script))
        self._trace.from_json(json.loads(trace)).apply(sch)
        return self._compile(sch.func, self._target)


@dataclass
class _Slot:
    """A child, and the candidate that it is building. With a call pending and no job, it is starting."""

    worker: Worker
    greeted: int = 0
    job: tuple[int, Candidate] | None = None
    since: float = 0.0

    def free(self) -> bool:
        if not self.worker.pending and self.greeted != self.worker.generation:
            self.worker.submit("ping")
            self.greeted = self.worker.generation
        return not self.worker.pending

    def abandon(self) -> None:
        self.worker.close()
        self.job, self.greeted = None, 0


class Builder:
    """Builds for `target` on `processes` cores (all by default). A context manager; serves any workload.

    Construction returns at once, while the children start. One that has grown is replaced.
    """

    def __init__(self, target: Target | str, processes: int | None = None, timeout_s: float = 30.0) -> None:
        self.timeout_s = timeout_s
        self.processes = count = processes or default_processes()
        text = str(Target.parse(target))
        self._slots = [
            _Slot(Worker(_Compiler, text, max_growth_bytes=_MAX_GROWTH_BYTES)) for _ in range(count)
        ]

    @property
    def pids(self) -> list[int]:
        return [slot.worker.pid for slot in self._slots]

    def build(
        self, script: str, candidates: Iterable[Candidate], seconds: float | None = None
    ) -> list[Built]:
        """A result for each candidate, in order; a failure is a status. After `seconds`, the rest are lost.

        `candidates` is read one ahead of the children, so a lazy one proposes while they build. On return
        no child is running.
        """
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        source = enumerate(candidates)
        queued: deque[tuple[int, Candidate]] = deque()
        results: dict[int, Built] = {}
        more = True
        try:
            while (now := time.monotonic()) < end:
                for slot in self._slots:
                    if slot.job and (built := self._outcome(slot, slot.job[1], now)):
                        results[slot.job[0]], slot.job = built, None
                    elif not slot.job and slot.worker.ready():
                        slot.worker.collect()
                    if slot.free() and queued:
                        slot.job, slot.since = queued.popleft(), now
                        slot.worker.submit("compile", script, slot.job[1].trace)
                busy = [slot for slot in self._slots if slot.worker.pending]
                if more and len(queued) < len(self._slots):
                    if (job := next(source, None)) is None:
                        more = False
                    elif job[1].error is None:
                        queued.append(job)
                    else:
                        results[job[0]] = Built(job[1], None, RULE_ERROR, job[1].error)
                elif busy:
                    due = min([end] + [slot.since + self.timeout_s for slot in busy if slot.job])
                    wait([slot.worker for slot in busy], min(due - now, 60.0))
                else:
                    break
        finally:
            for slot in self._slots:
                if slot.worker.pending:
                    slot.abandon()
        return [results[position] for position in sorted(results)]

    def _outcome(self, slot: _Slot, candidate: Candidate, now: float) -> Built | None:
        took = now - slot.since
        if not slot.worker.ready():
            if took < self.timeout_s:
                return None
            slot.worker.close()
            slot.greeted = 0
            return Built(
                candidate, None, BUILD_TIMEOUT, f"not built within {self.timeout_s:.3g} s", None, took
            )
        try:
            binary = slot.worker.collect()
        except WorkerCrash as error:
            return Built(candidate, None, BUILD_CRASH, str(error), None, took)
        except Exception as error:
            return Built(candidate, None, BUILD_ERROR, describe(error), None, took)
        return Built(candidate, binary, digest=_digest(binary), build_s=took)

    def close(self) -> None:
        """End the child processes."""
        for slot in self._slots:
            slot.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _digest(binary: Binary) -> str:
    rest = repr(replace(binary, code=b"", params=(), source="" if binary.code else binary.source))
    return hashlib.blake2b(binary.code + rest.encode(), digest_size=12).hexdigest()
