"""The search: a generator proposes candidates, a builder compiles them, and `tune` drives both and a runner.

Names are imported when first used, so that a child process loads only the part that it serves.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.search.cost_model import CostModel, Proposal
    from tilewright.search.strategy import Evolution, RandomSampling, Search, SearchStrategy

__all__ = ["CostModel", "Evolution", "Proposal", "RandomSampling", "Search", "SearchStrategy"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "cost_model" if name in ("CostModel", "Proposal") else "strategy"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
