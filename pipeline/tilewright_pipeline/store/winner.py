"""A stored row made into a program again."""

from __future__ import annotations

import contextlib
import json
import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.codegen import compile_program
from tilewright.ir.program import PrimFunc
from tilewright.ir.script import parse
from tilewright.schedule import Schedule, Trace
from tilewright.schedule.trace import frozen
from tilewright.search.tasks import translated
from tilewright.target import Target
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import Row

_SUFFIXES = {"llvm": ".ll", "hexagon": ".ll", "cuda": ".cu", "cuda-tensorcore": ".cu"}
_PYTHON = '''\
"""A schedule by Tilewright. Edit `schedule`, then run this file to check and time the result."""

import tilewright as tw

TARGET = {target}
WORKLOAD = \'\'\'
{script}
\'\'\'


def schedule(sch):
{steps}


def build(target=TARGET):
    sch = tw.Schedule(tw.parse(WORKLOAD))
    schedule(sch)
    return tw.build(sch, target)


if __name__ == "__main__":
    from tilewright.runtime.runner import Runner

    with Runner(WORKLOAD, TARGET) as runner:
        [result] = runner.retime([build().binary])
    if not result.ok:
        raise SystemExit(f"{{result.status}}: {{result.error}}")
    print(f"right, in {{result.latency_s * 1e6:.4g}} us")
'''


@dataclass(frozen=True)
class Winner:
    """`home` is the store that holds the row's script, or the script itself."""

    row: Row
    home: Files | str

    @cached_property
    def script(self) -> str:
        if isinstance(self.home, str):
            return self.home
        path = str(self.row["script"])
        with contextlib.suppress(FileNotFoundError):
            if path.rpartition("/")[0] == "workloads":
                return self.home.read(path).decode("utf-8-sig")
        raise StoreError(f"{self.home.uri} lacks {path}, the script of {self.row['workload_name']!r}")

    @property
    def decisions(self) -> dict[str, Any]:
        return {name: frozen(value) for name, value in json.loads(self.row["decisions"] or "{}").items()}

    @cached_property
    def target(self) -> Target:
        return Target.parse(self.row["resolved_target"])

    @cached_property
    def func(self) -> PrimFunc:
        func = parse(self.script, filename=self.row["script"])
        if not isinstance(func, PrimFunc):
            raise StoreError(f"{self.row['script']} holds a module, not a function")
        return func

    @cached_property
    def schedule(self) -> Schedule:
        return self.replay(self.func)

    @cached_property
    def source(self) -> str:
        return compile_program(self.schedule.func, self.target).source

    @property
    def source_suffix(self) -> str:
        return _SUFFIXES.get(self.target.kind, ".cl")

    def text(self, part: str) -> str:
        """The "trace" as Python, the scheduled "loops", or the "source"."""
        if part == "source":
            return self.source.rstrip()
        return (self.schedule.trace.as_python() if part == "trace" else self.schedule.func.script()).rstrip()

    def as_python(self) -> str:
        return as_python(self.func, self.schedule.trace, self.target)

    def trace_for(self, func: PrimFunc) -> Trace:
        """The trace in the names of `func`, which is the same computation."""
        try:
            data = json.loads(self.row["trace"])
        except (TypeError, ValueError) as error:
            raise StoreError(f"trial {self.row['trial_id']} has no readable trace") from error
        trace = Trace.from_json(data)
        return trace if func.script() == self.script else translated(trace, self.func, func)

    def replay(self, func: PrimFunc) -> Schedule:
        self.trace_for(func).apply(sch := Schedule(func))
        return sch


def as_python(func: PrimFunc, trace: Trace, target: Target) -> str:
    """A program that needs no store: the workload, and the steps that schedule it."""
    script = func.script().strip().replace("\\", "\\\\").replace("'", "\\'")
    acting = [step for step in trace.instructions if step.kind.name != "Choose"]  # editing one does nothing
    steps = textwrap.indent(Trace(acting, trace.decisions).as_python().strip() or "pass", "    ")
    return _PYTHON.format(target=json.dumps(str(target)), script=script, steps=steps)
