"""Tuning as jobs: Ray runs them, Parquet keeps every trial, and MLflow shows them.

Names are imported when first used, so that reading a store imports neither Ray nor MLflow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright_pipeline.driver import run_job
    from tilewright_pipeline.store.store import Store

_HOME = {"Store": "store.store", "run_job": "driver"}
__all__ = ["Store", "run_job"]


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
