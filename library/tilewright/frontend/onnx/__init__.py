"""ONNX models. The `onnx` package is imported only when one is loaded."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.errors import ProgramError
from tilewright.ir.module import IRModule

if TYPE_CHECKING:
    from onnx import ModelProto


def load_onnx(
    model: str | os.PathLike[str] | ModelProto, shapes: Mapping[str, Sequence[int]] | None = None
) -> IRModule:
    """A model as a module of fused functions. `shapes` fixes the inputs' open dimensions.

    Inputs that share a named dimension need it given only once.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ProgramError("ONNX models need the onnx package: pip install onnx")
    from tilewright.frontend.onnx.convert import convert
    from tilewright.frontend.onnx.model import read

    return convert(read(model), shapes or {})
