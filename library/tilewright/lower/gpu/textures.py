"""Textures: a tensor whose last dimension is 4, kept as an array of RGBA images in the same element order."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir.expr import Buffer
from tilewright.lower.flat import Store
from tilewright.lower.gpu.statements import Kernel, Repeat, for_all_lanes, run_start, walk
from tilewright.target.gpu import Gpu

TEXEL = 4
# For each scope, the dimensions at which the height and the width start. Those before are layers.
SCOPES = {"global.texture-weight": (0, 1), "global.texture-nhwc": (1, 2), "global.texture": (-2, -1)}


@dataclass(frozen=True)
class Image:
    width: int
    height: int
    layers: int
    dtype: str


def image_of(buffer: Buffer, scope: str, gpu: Gpu) -> Image | None:
    """None if the tensor is no texture's shape or type, or is too large for the device's images."""
    if scope not in SCOPES or buffer.shape[-1:] != (TEXEL,) or buffer.dtype not in ("float32", "float16"):
        return None
    texels, (rows, columns) = buffer.shape[:-1], SCOPES[scope]
    layers, height, width = map(math.prod, (texels[:rows], texels[rows:columns], texels[columns:]))
    fits = max(width, height) <= gpu.image and layers <= gpu.layers
    return Image(width, height, layers, buffer.dtype) if fits else None


def writes_texels(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether the kernel writes the buffer only in whole texels, and then does not read it."""
    steps = list(walk(kernel.body))
    lanes = {s.body[0]: s.var for s in steps if isinstance(s, Repeat) and s.kind == "vector"}
    for store in (s for s in steps if isinstance(s, Store) and s.buffer is buffer):
        lane = lanes.get(store)
        if not lane or lane.extent != TEXEL or store.reducer or buffer in kernel.reads:
            return False
        if run_start(store.at, lane, TEXEL) is None or any(
            lane in for_all_lanes(g, lane).vars for g in store.guards
        ):
            return False
    return True
