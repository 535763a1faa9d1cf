"""LLVM in a child process. It aborts on code that a back end cannot select, which must not end the user's."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from tilewright.codegen.llvm import machine
from tilewright.errors import BuildError
from tilewright.target.cpu import Cpu
from tilewright.worker import Worker, WorkerError

TIMEOUT_S = 600.0


class _Compiler:
    def __init__(self) -> None:
        from llvmlite import binding

        # This pass realigns groups of HVX accesses by touching their neighbours.
        binding.set_option("tilewright", "-hexagon-vector-combine=false")

    def emit(self, kind: str, text: str, cpu: Cpu) -> Any:
        return machine.emit_here(kind, text, cpu)


_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _worker() -> Worker:
    return Worker(_Compiler)


def emit(kind: str, text: str, cpu: Cpu) -> Any:
    with _lock:
        try:
            return _worker().call("emit", kind, text, cpu, timeout_s=TIMEOUT_S)
        except WorkerError as error:
            raise BuildError(f"LLVM could not compile this schedule for {cpu.name}: {error}") from None
