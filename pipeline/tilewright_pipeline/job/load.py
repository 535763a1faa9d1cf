"""One checked job from whatever the user gave: a job file, specs, files, programs and overrides."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.target import Target
from tilewright_pipeline.job.file import SEARCH, add_entry, checked, located, read_job_file
from tilewright_pipeline.job.plugins import load_plugins
from tilewright_pipeline.job.spec import JobError, JobSpec
from tilewright_pipeline.job.workloads import Collection, parse_shape

Source = str | os.PathLike[str] | PrimFunc | IRModule


def load_job(
    sources: Sequence[Source],
    *,
    targets: Sequence[str] | str | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    seed: int | None = None,
    store: str | os.PathLike[str] | None = None,
    shapes: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
) -> JobSpec:
    """What is given here overrides the job file. Every mistake that needs no cluster to see is raised."""
    found, fixed = Collection(), {name: parse_shape(name, shape) for name, shape in (shapes or {}).items()}
    job: JobSpec | None = None
    for source in sources:
        if isinstance(source, PrimFunc | IRModule):
            found.add_program(source, None)
        elif not os.fspath(source).lower().endswith(".toml"):
            add_entry(os.fspath(source), Path(), found, fixed)
        elif job is None:
            job = read_job_file(Path(source).expanduser(), found, fixed)
        else:
            raise JobError(f"a job has one job file, and {source} is a second")
    if not found.workloads:
        raise JobError(
            "nothing to tune: give a job file with [[workloads]], an operator, a script or a model"
        )
    if fixed and not any(model.path for model in found.models):
        raise JobError("--shape fixes the inputs of an ONNX model, and this job has none")
    job = job or JobSpec((found.models or found.workloads)[0].name, [], folder=os.getcwd())
    job.workloads, job.models = found.workloads, found.models
    job.targets = check_targets([targets] if isinstance(targets, str) else (targets or job.targets))
    job.seed = job.seed if seed is None else seed
    job.store = job.store if store is None else os.fspath(store)
    job.search |= checked(search or {}, SEARCH)
    job.limit(seconds, trials)
    with located("[search]"):
        load_plugins(job)
    return job


def check_targets(targets: Sequence[str]) -> list[str]:
    if not targets:
        raise JobError("targets is empty")
    parsed = [Target.parse(target) for target in targets]
    for target in parsed:
        if target.is_cpu:
            target.resolved()
    return list(dict.fromkeys(map(str, parsed)))
