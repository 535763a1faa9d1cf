"""Tilewright: describe a computation, schedule or tune it, and get a fast, checked kernel.

Names are imported when first used, so that `import tilewright` costs almost nothing.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "BuildError ProgramError ScheduleError TargetError TilewrightError",
    "target": "Target",
    "ir.module": "IRModule",
    "ir.program": "PrimFunc",
    "ir.reference": "reference",
    "ir.script": "parse",
    "frontend": "ops",
    "frontend.einsum": "einsum",
    "frontend.onnx": "load_onnx",
    "frontend.tensor": "Tensor compute max min placeholder prim_func prod reduce_axis sum",
    "frontend.value": "ceil clip const cos erf exp floor if_then_else log maximum minimum power rint rsqrt "
    "sigmoid sin sqrt tanh trunc where",
    "schedule": "Schedule Trace",
    "building": "build",
    "search.tune": "tune",
    "search.result": "TuneResult",
    "search.trial": "TuneError",
    "runtime.kernel": "Kernel",
}
_HOME = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tilewright.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
