"""A whole model's latency, with default schedules and with a job's best, on its real weights."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.codegen.binary import Binary
from tilewright.errors import TilewrightError
from tilewright.target import Target

Best = Mapping[str, tuple[str, str]]  # by workload key, its script and its best trace
TIMING_S = 0.5
MIN_ROUNDS = 3


@dataclass(frozen=True)
class ModelTiming:
    name: str
    target: str
    hardware: str
    latency_s: float
    default_latency_s: float


class ModelBench:
    """Lives in a child process, as all generated code does. Its first binary has the default schedules."""

    def compile(self, script: str, constants: Mapping[str, Any], target: str, best: Best) -> Binary:
        from tilewright.codegen import compile_program
        from tilewright.ir.key import workload_key
        from tilewright.ir.module import as_module
        from tilewright.search.tasks import assemble, load_trace

        module = replace(as_module(tw.parse(script)), constants=constants)
        known = {key: (tw.parse(like), load_trace(trace)) for key, (like, trace) in best.items()}
        keys = {name: workload_key(func) for name, func in module.functions.items() if func.blocks}
        traces = {name: known[key] for name, key in keys.items() if key in known}
        return compile_program(assemble(module, Target.parse(target), traces).mod, Target.parse(target))

    def load(self, binaries: Sequence[Binary], constants: Mapping[str, Any], target: str) -> None:
        """Integer inputs are zeros, the one value that every index may have."""
        from tilewright.runtime.kernel import Kernel

        self._calls = []
        for binary in binaries:
            kernel, rng = (
                Kernel(replace(binary, target=target), constants=constants),
                np.random.default_rng(0),
            )
            arrays = [
                (rng.normal(size=p.shape) * ("float" in p.dtype)).astype(p.dtype) for p in kernel.params
            ]
            kernel(*arrays)
            self._calls.append((kernel, arrays))
        for param, wanted, got in zip(kernel.params, self._calls[0][1], arrays):
            if param.is_output and "float" in param.dtype:
                wanted, got = np.nan_to_num(wanted.astype(np.float64)), np.nan_to_num(got.astype(np.float64))
                tolerance = 0.1 if param.dtype.endswith("16") else 1e-2
                if np.abs(got - wanted).max() > tolerance * np.abs(wanted).max():
                    raise TilewrightError(f"the tuned model's {param.name} differs from the default's")

    def time(self) -> list[float]:
        """Median latencies. The binaries take turns, each run after one that warms the caches."""
        samples: list[list[float]] = [[] for _ in self._calls]
        end = time.monotonic() + TIMING_S
        while len(samples[0]) < MIN_ROUNDS or time.monotonic() < end:
            for (kernel, arrays), times in zip(self._calls, samples):
                kernel(*arrays)
                start = time.perf_counter()
                kernel(*arrays)
                times.append(time.perf_counter() - start)
        return [statistics.median(times) for times in samples]
