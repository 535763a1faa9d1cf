"""Job files: TOML, in which every key is checked."""

from __future__ import annotations

import contextlib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import TilewrightError, unknown
from tilewright_pipeline.job.spec import JobError, JobSpec, Shapes, positive
from tilewright_pipeline.job.workloads import Collection, parse_shape, read_text, sweep

# For each table, what each of its keys holds.
Keys = Mapping[str, str]
JOB: Keys = {
    "name": "text",
    "targets": "a list of texts",
    "seconds": "a number",
    "trials": "a whole number",
    "seed": "a whole number",
    "store": "text",
    "workloads": "a list",
    "search": "a table",
    "cluster": "a table",
}
SOURCES = ("op", "script", "model")
WORKLOAD: Keys = dict.fromkeys((*SOURCES, "name"), "text") | {
    "weight": "a number",
    "shapes": "a table",
    "sweep": "a table",
}
SEARCH: Keys = {
    **dict.fromkeys(("rules", "postprocs", "mutators"), "a list of texts"),
    **dict.fromkeys(("space", "cost_model", "strategy"), "text"),
    "baseline": "true or false",
}
CLUSTER: Keys = {"labels": "a table", "wait_seconds": "a number"}
_TYPES = {
    "text": (str,),
    "a number": (int, float),
    "a whole number": (int,),
    "true or false": (bool,),
    "a table": (dict,),
    "a list": (list,),
    "a list of texts": (list,),
}
_SUFFIXES = {".py": "script", ".onnx": "model"}


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    try:
        yield
    except TilewrightError as error:
        raise JobError(f"{where}: {error}") from error


def checked(table: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, value in table.items():
        if (key := written.lower()) not in keys:
            misplaced = key in JOB and keys is not JOB
            hint = f". The job's own {key} goes above the first [table]." if misplaced else ""
            raise JobError(unknown("key", written, keys) + hint)
        if key in result:
            raise JobError(f"{key} is given twice")
        texts = keys[key] == "a list of texts"
        value = [value] if texts and isinstance(value, str) else value
        if type(value) not in _TYPES[keys[key]] or (texts and not all(isinstance(v, str) for v in value)):
            raise JobError(f"{key} must be {keys[key]}, not {value!r:.80}")
        if isinstance(value, str) and not (value := value.strip()):
            raise JobError(f"{key} is empty")
        result[key] = value
    return result


def read_job_file(path: Path, into: Collection, shapes: Shapes) -> JobSpec:
    """The file's settings. Its workloads go `into` the collection; `shapes` override its models' shapes."""
    text = read_text(path)
    with located(path):
        try:
            job = checked(tomllib.loads(text), JOB)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise JobError(f"not valid TOML: {error}") from error
        for number, entry in enumerate(job.pop("workloads", []), 1):
            with located(f"workload {number}"):
                add_entry(entry, path.parent, into, shapes)
        with located("[search]"):
            search = checked(job.pop("search", {}), SEARCH)
        with located("[cluster]"):
            cluster = checked(job.pop("cluster", {}), CLUSTER)
            labels = cluster.get("labels", {})
            checked({key.lower(): v for key, v in labels.items()}, {key.lower(): "text" for key in labels})
            wait_s = cluster.get("wait_seconds") and positive(cluster["wait_seconds"], "wait_seconds")
    settings = {"search": search, "node_labels": labels, "wait_s": wait_s}
    return JobSpec(job.pop("name", path.stem), [], folder=str(path.parent.absolute()), **job, **settings)


def add_entry(entry: object, folder: Path, into: Collection, shapes: Shapes) -> None:
    """Add a `[[workloads]]` table, or text as on the command line. Paths start from `folder`."""
    if isinstance(entry, str):
        suffix = Path(entry.strip()).suffix.lower()
        if suffix not in _SUFFIXES and ":" not in entry and (suffix or "/" in entry):
            raise JobError(f"{entry} is no job file (.toml), script (.py), model (.onnx) or operator")
        entry = {_SUFFIXES.get(suffix, "op"): entry}
    if not isinstance(entry, dict):
        raise JobError(f"a workload is text or a table, not {entry!r:.80}")
    table = checked(entry, WORKLOAD)
    if len(kinds := [kind for kind in SOURCES if kind in table]) != 1:
        raise JobError(f"give exactly one of {', '.join(SOURCES)}")
    kind, source = kinds[0], table[kinds[0]]
    if "shapes" in table and kind != "model":
        raise JobError("shapes belongs to a model; an operator's sizes go in its spec")
    if "sweep" in table and kind == "script":
        raise JobError("a script has fixed shapes, so it cannot be swept")
    weight = positive(table.get("weight", 1.0), "weight")
    path = folder / Path(source).expanduser() if kind != "op" else folder
    for point in sweep(table.get("sweep", {})):
        name = table.get("name", path.stem if kind == "model" else None)
        if name and point:
            name = "_".join([name, *(point.values() if kind == "model" else map("".join, point.items()))])
        if kind == "op":
            extra = "".join(f",{key}={value}" for key, value in point.items())
            into.add_op(source + (":" if extra and ":" not in source else "") + extra, name, weight)
        elif kind == "script":
            into.add_script(path, name, weight)
        else:
            given = {key: parse_shape(key, value) for key, value in (table.get("shapes", {}) | point).items()}
            into.add_onnx(path, given | shapes, name, weight)
