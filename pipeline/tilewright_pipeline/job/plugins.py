"""The user's own parts of a search: checked in the driver, and found again by the actors."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from tilewright.target import Target
from tilewright_pipeline.job.spec import JobSpec


def load_plugins(job: JobSpec) -> list[str]:
    """Import the job's parts, and return the modules and packages that this took from the job's folder."""
    if not job.search:
        return []
    from tilewright.search.parts import SearchParts

    folder = Path(job.folder if Path(job.folder).is_dir() else ".").absolute()
    job.folder = str(folder)
    if job.folder not in sys.path:
        sys.path.insert(0, job.folder)
    importlib.invalidate_caches()
    for target in job.targets:
        SearchParts(**job.search).load(Target.parse(target))
    tops = {name.partition(".")[0] for name in sys.modules} - {"tilewright", "tilewright_pipeline"}
    found = (path for name in sorted(tops) for path in (folder / f"{name}.py", folder / name))
    return [str(path) for path in found if path.exists() and _is_loaded_from(path)]


def _is_loaded_from(path: Path) -> bool:
    module = vars(sys.modules.get(path.stem, sys))
    return str(path) in (module.get("__file__"), *module.get("__path__", ()))
