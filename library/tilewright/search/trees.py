"""Boosted trees over named decisions. Made in a child process: it changes what that process can import."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.search.trial import Decisions

# XGBoost imports each of these that is installed, which takes over a second, and needs none.
_UNWANTED = ("pandas", "pyarrow", "sklearn", "matplotlib", "polars", "dask")
_SETTINGS = {"max_depth": 4, "eta": 0.2, "min_child_weight": 0.5, "subsample": 0.8, "colsample_bynode": 0.6}
_ROUNDS = 40
MAX_SAMPLES = 600


class Trees:
    """Learns speed as a share of the best, so that telling good from very good matters most.

    It keeps the fastest and the latest samples, so that training costs no more as trials add up.
    """

    def __init__(self, seed: int) -> None:
        for name in _UNWANTED:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        import xgboost

        self._xgboost = xgboost
        self._settings = {**_SETTINGS, "seed": seed, "nthread": 1, "max_bin": 32, "verbosity": 0}
        self._columns: dict[tuple[object, ...], int] = {}
        self._samples: dict[int, tuple[dict[int, float], float]] = {}
        self._fresh = self._width = 0
        self._booster: Any = None

    def learn(self, samples: Sequence[tuple[int, Decisions, float]]) -> None:
        """Each sample is a key, decisions and a latency, and replaces an earlier one of that key."""
        for key, decisions, latency in samples:
            self._samples[key] = self._encode(decisions), latency
        self._fresh += len(samples)
        if len(self._samples) > MAX_SAMPLES:
            keys = list(self._samples)
            older = sorted(keys[: -MAX_SAMPLES // 2], key=lambda key: self._samples[key][1])
            for key in older[MAX_SAMPLES // 2 :]:
                del self._samples[key]

    def predict(self, pool: Sequence[Decisions]) -> list[float] | None:
        """Lower is better."""
        if self._fresh * 10 > len(self._samples):
            self._train()
        if self._booster is None:
            return None
        speeds = self._booster.inplace_predict(self._matrix([self._encode(point) for point in pool]))
        return [-float(speed) for speed in speeds]

    def _train(self) -> None:
        latencies = np.array([latency for _, latency in self._samples.values()])
        if self._columns and np.isfinite(latencies.min()):
            self._fresh, self._width = 0, len(self._columns)
            speed = latencies.min() / latencies
            rows = self._matrix([row for row, _ in self._samples.values()])
            data = self._xgboost.DMatrix(rows, speed**2, nthread=1)
            self._booster = self._xgboost.train(self._settings, data, _ROUNDS)

    def _encode(self, decisions: Decisions) -> dict[int, float]:
        columns = self._columns
        pairs = (pair for name, value in decisions.items() for pair in _features((name,), value))
        return {columns.setdefault(key, len(columns)): number for key, number in pairs}

    def _matrix(self, rows: Sequence[dict[int, float]]) -> NDArray[np.float32]:
        matrix = np.full((len(rows), len(self._columns)), np.nan, np.float32)
        for line, row in zip(matrix, rows):
            line[list(row)] = list(row.values())
        return matrix[:, : self._width]


def _features(key: tuple[object, ...], value: object) -> Iterator[tuple[tuple[object, ...], float]]:
    """A number as it is; a tile as its factors and the sizes of its inner tiles; anything else one-hot."""
    if isinstance(value, int | float):
        yield key, value
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from _features((*key, position), item)
        if all(isinstance(item, int) for item in value):
            for start in range(len(value) - 1):
                yield (*key, "product", start), math.prod(value[start:])
    else:
        yield (*key, "is", value), 1.0
