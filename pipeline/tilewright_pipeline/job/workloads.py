"""Workloads from catalogue specs, scripts and models, and sweeps over their shapes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.errors import unknown
from tilewright.frontend.spec import from_spec, workload_name
from tilewright.ir.module import IRModule, as_module
from tilewright.ir.program import PrimFunc
from tilewright.search.tasks import call_counts
from tilewright_pipeline.job.spec import JobError, Model, Shapes, Workload

MAX_WORKLOADS = 10_000
MAX_TEXT_BYTES = 16 << 20


class Collection:
    """A job's workloads. Equal computations become one, under the first name and the sum of the weights."""

    def __init__(self) -> None:
        self._by_key: dict[str, Workload] = {}
        self._names: set[str] = set()
        self.models: list[Model] = []

    @property
    def workloads(self) -> list[Workload]:
        return list(self._by_key.values())

    def add_op(self, spec: str, name: str | None = None, weight: float = 1.0) -> None:
        self.add_func(from_spec(spec), name or workload_name(spec), weight)

    def add_script(self, path: Path, name: str | None = None, weight: float = 1.0) -> None:
        self.add_program(tw.parse(read_text(path), filename=str(path)), name or path.stem, weight)

    def add_onnx(self, path: Path, shapes: Shapes, name: str | None = None, weight: float = 1.0) -> None:
        model = Model(self._fresh(name or path.stem), str(existing(path).absolute()), shapes)
        self._add_model(model, weight)

    def add_program(self, program: PrimFunc | IRModule, name: str | None, weight: float = 1.0) -> None:
        module = as_module(program)
        if any(func.callees for func in module.functions.values()):
            model = Model(self._fresh(name or "model"), script=module.script())
            model.module = module
            self._add_model(model, weight)
            return
        for own, func in module.functions.items():
            label = name or workload_name(func) if len(module) == 1 else f"{name or 'module'}_{own}"
            self.add_func(func, label, weight)

    def add_func(self, func: PrimFunc, name: str, weight: float) -> None:
        workload = Workload(name, func, weight)
        if workload.key in self._by_key:
            self._by_key[workload.key].weight += weight
            return
        if len(self._by_key) == MAX_WORKLOADS:
            raise JobError(f"a job has at most {MAX_WORKLOADS} workloads")
        workload.name = self._fresh(name)
        self._by_key[workload.key] = workload

    def _add_model(self, model: Model, weight: float) -> None:
        self.models.append(model)
        for own, count in call_counts(model.module).items():
            if (func := model.module[own]).blocks and not func.callees:
                self.add_func(func, f"{model.name}_{own}", weight * count)

    def _fresh(self, name: str) -> str:
        numbered = (f"{name}_{n}" if n > 1 else name for n in itertools.count(1))
        self._names.add(name := next(n for n in numbered if n not in self._names))
        return name


def existing(path: Path) -> Path:
    if path.is_dir():
        raise JobError(f"{path} is a folder, not a file")
    if not path.exists():
        alike = [p.name for p in path.parent.glob("*") if p.suffix.lower() == path.suffix.lower()]
        raise JobError(f"{path} does not exist" + (f": {unknown('file', path.name, alike)}" if alike else ""))
    return path


def read_text(path: Path) -> str:
    with existing(path).open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise JobError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise JobError(f"{path} is not UTF-8 text: {error}") from error


def as_text(value: Any) -> str:
    """A value as a spec writes it: a list is `3x3`."""
    if isinstance(value, bool):
        return str(value).lower()
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def parse_shape(name: str, value: Any) -> tuple[int, ...]:
    text = as_text(value).strip().lower()
    if not re.fullmatch(r"[1-9][0-9]{0,17}(\s*[x×,]\s*[1-9][0-9]{0,17})*", text):
        raise JobError(f"the shape of {name} is written like 1x128, not {value!r}")
    return tuple(map(int, re.findall("[0-9]+", text)))


def sweep(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, str]]:
    """Every combination of the axes' values. An axis called "m,n" gives both names the same value."""
    for axis, values in axes.items():
        if not isinstance(values, list) or not values:
            raise JobError(f"sweep.{axis} must be a list of one value or more, not {values!r}")
    if (size := math.prod(map(len, axes.values()))) > MAX_WORKLOADS:
        raise JobError(f"the sweep has {size} points, and a job has at most {MAX_WORKLOADS} workloads")
    for point in itertools.product(*axes.values()):
        yield {name.strip(): as_text(value) for axis, value in zip(axes, point) for name in axis.split(",")}
