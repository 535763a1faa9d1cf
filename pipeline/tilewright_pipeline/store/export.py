"""What `tilewright export` does: find the program and the target that are meant, and write the files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from tilewright.errors import unknown
from tilewright.ir.module import IRModule
from tilewright.ir.program import PrimFunc
from tilewright.runtime.export import export as write_kernel
from tilewright.target import Target
from tilewright_pipeline.job.load import load_job
from tilewright_pipeline.job.spec import JobSpec
from tilewright_pipeline.store import jobs, lookup, parts, selection, summary
from tilewright_pipeline.store.files import Files, StoreError
from tilewright_pipeline.store.schema import Row
from tilewright_pipeline.store.standings import Standing
from tilewright_pipeline.store.winner import Winner, as_python


def export(
    store: str, wanted: str, out: Path, target: str | None, name: str | None, shapes: Mapping[str, str]
) -> list[str]:
    """Returns lines that say what was written."""
    files = parts.existing(store)
    standings = summary.standings(files)
    winners = [Winner(standing.best, files) for standing in standings if standing.best]
    program: PrimFunc | IRModule
    if named := selection.select(standings, wanted):
        if shapes:
            raise StoreError(f"--shape fixes the inputs of an ONNX model, and {wanted!r} is none")
        found = selection.winners(named, wanted)
        if len(keys := {s.workload[: selection.SHORT_KEY + 1] for s in found}) > 1:
            raise StoreError(f"{wanted!r} names several workloads; give one's key: {', '.join(sorted(keys))}")
        meant = [s.best for s in selection.select(found, None, target) if s.best]
        winner = Winner(_nearest(meant, wanted) if meant else found[0].best or {}, files)
        program, label = winner.func, wanted if wanted in found[0].names else found[0].name
        if meant or target is None:
            winners, target = [winner], str(winner.target)
    else:
        program, label, tuned_for = _load(files, standings, wanted, shapes)
        target = target or tuned_for
    kernel, chosen = lookup.choose(winners, program, Target.parse(target))
    written = write_kernel(kernel, name or label, out)
    paths = list(written.paths)
    if isinstance(program, PrimFunc):
        paths.append(out / f"{paths[0].stem}_schedule.py")
        python = as_python(program, chosen["main"].schedule.trace, kernel.target)
        Files(out).write(paths[-1].name, python.encode())
    return [f"{written.symbol} ({kernel.origin}) for {kernel.target}", *map(str, paths)]


def _nearest(rows: list[Row], wanted: str) -> Row:
    """Of one workload's winners, the one for the target most like this machine, or for the only target."""
    here = Target.parse("llvm").resolved()
    fitting = [(far, n) for n, row in enumerate(rows) if (far := lookup.distance(here, row)) is not None]
    if not fitting and len(targets := sorted({row["resolved_target"] for row in rows})) > 1:
        raise StoreError(
            f"{wanted!r} was tuned for several targets; choose with --target: {' '.join(targets)}"
        )
    return rows[min(fitting)[1] if fitting else 0]


def _load(
    files: Files, standings: list[Standing], wanted: str, shapes: Mapping[str, str]
) -> tuple[PrimFunc | IRModule, str, str]:
    """A model that a job tuned, or else an operator or a file; its name; and the target to assume."""
    records = jobs.all_jobs(files)
    models = {model["name"]: (record, model) for record in records for model in record.models}
    if wanted in models:
        record, model = models[wanted]
        if shapes and model["source"]:
            return _load(files, standings, model["source"], shapes)[0], wanted, model["target"]
        [found] = [m for m in JobSpec.from_data(record.spec).models if m.name == wanted]
        return found.module, wanted, model["target"]
    if not set(wanted) & set(":./"):
        raise StoreError(unknown("workload", wanted, {*models, *(n for s in standings for n in s.names)}))
    job = load_job([wanted], shapes=shapes)
    if len(job.models or job.workloads) > 1:
        raise StoreError(f"{wanted} holds several workloads; export one by name")
    return job.models[0].module if job.models else job.workloads[0].func, job.name, "llvm"
