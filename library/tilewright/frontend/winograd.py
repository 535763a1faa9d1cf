"""Winograd's minimal filtering: 3×3 convolutions with known weights, in up to four times fewer products.

Each tile of the input is evaluated at a few points, multiplied there by the weights (a batch of matmuls over
the channels), and interpolated back. Every step is an ordinary stage.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.frontend import arrays
from tilewright.frontend.nn import Window
from tilewright.frontend.tensor import Tensor, compute, reduce_axis
from tilewright.frontend.value import Value

Array = NDArray[Any]
TAPS = 3
# For each size of tile, the finite points. Those near 1 in size keep the rounding errors small.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
# In multiply-adds: fetching a weight from memory, and transforming an element there or back.
_WEIGHT_COST, _TRANSFORM_COST = 8, 25
_LEAST_GAIN = 1.2


def best_tile(x: Tensor, w: Array, window: Window) -> int | None:
    """The size of tile that is clearly cheaper than the direct sum, if there is one. Channels come first."""
    fits = list(window.size) == [TAPS, TAPS] and {*window.stride, *window.dilation} == {1}
    if (
        not fits
        or x.ndim != 4
        or x.shape[1] != w.shape[1]
        or (x.dtype, w.dtype.name) != ("float32", "float32")
    ):
        return None
    filters, channels, extents = len(w), x.shape[1], window.outputs(x.shape[2:])

    def cost(tile: int) -> int:
        count = x.shape[0] * math.prod(-(-n // tile) for n in extents)
        transforms = _TRANSFORM_COST * count * (channels + filters) if tile > 1 else 0
        return (tile + TAPS - 1) ** 2 * (channels * filters * (count + _WEIGHT_COST) + transforms)

    tile = min(_POINTS, key=cost)
    return tile if cost(tile) * _LEAST_GAIN < cost(1) and np.isfinite(w).all() else None


def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """`back, weights, data` such that `back @ ((weights @ g) * (data @ d))` correlates `d` with `g`."""
    span = tile + TAPS - 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return evaluation(tile).T, evaluation(TAPS), np.linalg.inv(evaluation(span)).T


def conv(x: Tensor, w: Array, window: Window, tile: int, constant: Callable[[Array], Tensor]) -> Tensor:
    """What `nn.conv` gives for one group, up to rounding."""
    batch, (filters, channels), span = x.shape[0], w.shape[:2], tile + TAPS - 1
    extents = window.outputs(x.shape[2:])
    rows, columns = (-(-n // tile) for n in extents)
    matrices = _matrices(tile)
    both = np.kron(matrices[1], matrices[1]).astype(w.dtype) @ w.transpose(2, 3, 1, 0).reshape(TAPS**2, -1)
    back, data, weights = (
        constant(np.ascontiguousarray(array, np.float32))
        for array in (matrices[0], matrices[2], both.reshape(span, span, channels, filters))
    )
    pads = [(before, after + -n % tile) for (before, after), n in zip(window.pads, extents)]
    padded = arrays.pad(arrays.transpose(x, (0, 2, 3, 1)), [(0, 0), *pads, (0, 0)])
    padded, grid = replace(padded, ordered=True), (batch, rows, columns)

    def summed(name: str, shape: tuple[int, ...], extent: int, term: Callable[..., Value]) -> Tensor:
        r = reduce_axis(extent, "r")
        return replace(compute(shape, lambda *i: arrays.fold("add", term(*i, r), [r]), name), ordered=True)

    down = summed(
        "tiles_down",
        (batch, rows, span, padded.shape[2], channels),
        span,
        lambda n, i, a, j, c, r: data[a, r] * padded[n, i * tile + r, j, c],
    )
    across = summed(
        "tiles_across",
        (span, span, *grid, channels),
        span,
        lambda a, b, n, i, j, c, r: data[b, r] * down[n, i, a, j * tile + r, c],
    )
    products = summed(
        "conv_tiles",
        (span, span, *grid, filters),
        channels,
        lambda a, b, n, i, j, f, c: across[a, b, n, i, j, c] * weights[a, b, c, f],
    )
    up = summed(
        "pixels_down",
        (tile, span, *grid, filters),
        span,
        lambda p, b, n, i, j, f, r: back[p, r] * products[r, b, n, i, j, f],
    )
    pixels = summed(
        "pixels_across",
        (batch, rows, tile, columns, tile, filters),
        span,
        lambda n, i, p, j, q, f, r: back[q, r] * up[p, r, n, i, j, f],
    )
    shape = (batch, filters, *extents)
    return compute(shape, lambda n, f, h, k: pixels[n, h // tile, h % tile, k // tile, k % tile, f], "conv")
