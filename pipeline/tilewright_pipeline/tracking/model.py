"""What `mlflow.pyfunc.load_model("models:/NAME@best")` loads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.runtime.kernel import Kernel
from tilewright.target import Target
from tilewright_pipeline.store import lookup
from tilewright_pipeline.store.winner import Winner


class KernelModel:
    """Built for the machine that loads it: as it was tuned where that fits, else by the default rules."""

    def __init__(self, winner: Winner) -> None:
        tuned = winner.target
        here = Target(tuned.kind).resolved()
        fits = tuned.is_cpu and here.cpu.runs(tuned.cpu) and tuned.cpu.threads <= here.cpu.threads
        self.kernel, _ = lookup.choose([winner], winner.func, tuned if fits else here)

    def get_raw_model(self) -> Kernel:
        return self.kernel

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Inputs by name, or in order, or the only one."""
        if isinstance(model_input, Mapping):
            return self.kernel(**model_input)
        return (
            self.kernel(*model_input) if isinstance(model_input, list | tuple) else self.kernel(model_input)
        )


def _load_pyfunc(path: str) -> KernelModel:
    saved = json.loads(Path(path).read_bytes())
    return KernelModel(Winner(saved["row"], saved["script"]))
