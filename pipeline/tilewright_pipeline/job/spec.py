"""A checked job. As data it is complete, so a job resumes or travels to a cluster without its files."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilewright.errors import TilewrightError

if TYPE_CHECKING:
    from tilewright.ir.module import IRModule
    from tilewright.ir.program import PrimFunc

Shapes = dict[str, tuple[int, ...]]


class JobError(TilewrightError, ValueError):
    """A job that is described wrongly, or that could not be finished."""


@dataclass
class Workload:
    name: str
    func: PrimFunc
    weight: float = 1.0

    @cached_property
    def script(self) -> str:
        return self.func.script()

    @cached_property
    def key(self) -> str:
        from tilewright.ir.key import workload_key

        return workload_key(self.func)


@dataclass
class Model:
    """A module whose functions are among the job's workloads: an ONNX file at `path`, or else `script`."""

    name: str
    path: str | None = None
    shapes: Shapes = field(default_factory=dict)
    script: str | None = None

    @cached_property
    def module(self) -> IRModule:
        import tilewright as tw
        from tilewright.ir.module import as_module

        return as_module(tw.load_onnx(self.path, shapes=self.shapes) if self.path else tw.parse(self.script))


@dataclass
class JobSpec:
    """`search` holds the user's own parts by import path, to be looked for in `folder` first."""

    name: str
    workloads: list[Workload]
    models: list[Model] = field(default_factory=list)
    targets: list[str] = field(default_factory=lambda: ["llvm"])
    seconds: float | None = None
    trials: int | None = None
    seed: int = 0
    store: str = "runs"
    search: dict[str, Any] = field(default_factory=dict)
    folder: str = "."
    node_labels: dict[str, str] = field(default_factory=dict)
    wait_s: float | None = None

    def to_data(self) -> dict[str, Any]:
        workloads = [{"name": w.name, "script": w.script, "weight": w.weight} for w in self.workloads]
        models = [{k: v for k, v in vars(model).items() if k != "module"} for model in self.models]
        return vars(self) | {"workloads": workloads, "models": models}

    @staticmethod
    def from_data(data: dict[str, Any]) -> JobSpec:
        import tilewright as tw

        try:
            workloads = [Workload(w["name"], tw.parse(w["script"]), w["weight"]) for w in data["workloads"]]
            models = [Model(**model) for model in data["models"]]
            for model in models:
                model.shapes = {name: tuple(shape) for name, shape in model.shapes.items()}
            return replace(JobSpec(**data), workloads=workloads, models=models)
        except (KeyError, TypeError) as error:
            raise JobError(f"this is not the record of a job that can be run again: {error!r}") from error

    def limit(self, seconds: float | None, trials: int | None) -> None:
        """Replace the budget if either is given. With none at all: 15 s, and 4 s for each further task."""
        from tilewright.search.budget import check_limits

        if seconds is not None or trials is not None:
            self.seconds, self.trials = seconds, trials
        if self.seconds is None and self.trials is None:
            self.seconds = 11.0 + 4 * len(self.workloads) * len(self.targets)
        check_limits(self.seconds, self.trials)


def positive(value: float, what: str) -> float:
    if not 0 < value < math.inf:
        raise JobError(f"{what} must be a positive number, not {value!r}")
    return value
