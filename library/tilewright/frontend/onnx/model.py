"""Reading a model's file, its weights and the types of its inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from tilewright.errors import ProgramError, unknown
from tilewright.frontend.onnx.node import Datum
from tilewright.frontend.tensor import checked_shape, placeholder
from tilewright.ir import dtypes


def read(source: str | os.PathLike[str] | ModelProto) -> ModelProto:
    """The model with all its weights in memory."""
    if isinstance(source, ModelProto):
        model, folder = source, None
    else:
        path = Path(source)
        try:
            model, folder = (
                onnx.load(path, format="protobuf", load_external_data=False),
                path.parent.resolve(),
            )
        except OSError as error:
            raise ProgramError(f"cannot read {path}: {error.strerror}") from None
        except Exception as error:  # protobuf's DecodeError
            raise ProgramError(f"{path} is not an ONNX model: {error}") from None
    if not model.graph.output:
        raise ProgramError(f"{'the input' if folder is None else source} is not an ONNX model with an output")
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            _load_external(tensor, folder)
    return model


def _tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
    elif not isinstance(message, ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from _tensors(child)


def _load_external(tensor: TensorProto, folder: Path | None) -> None:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    where = f"the weights of {tensor.name!r} are in {location!r}"
    if folder is None:
        raise ProgramError(f"{where}: pass the model's path, so that they can be found")
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder):
            raise ValueError("that leads outside the model's folder; copy the file there")
        if not path.is_file():
            raise ValueError(f"there is no such file in {folder}")
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ProgramError(f"{where}, but {error}") from None
    tensor.data_location = TensorProto.DEFAULT


def dtype_of(code: int) -> str:
    """The name of an ONNX element type."""
    known = code in TensorProto.DataType.values() and code != TensorProto.UNDEFINED
    if not known or (name := onnx.helper.tensor_dtype_to_np_dtype(code).name) not in dtypes.BITS:
        raise ProgramError(f"the type {TensorProto.DataType.Name(code) if known else code} is not supported")
    return name


def inputs(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, Datum]:
    """A placeholder for each input that is not a weight. One with no elements is known, so it is an array."""
    weights = {tensor.name for tensor in graph.initializer}
    infos = {info.name: info for info in graph.input if info.name not in weights}
    declared = {name: _declared(info) for name, info in infos.items()}
    given: dict[str, tuple[int, ...]] = {}
    symbols: dict[str, tuple[int, str]] = {}
    for name in shapes:
        if name not in infos:
            raise ProgramError(unknown("input", name, infos))
        shape = given[name] = _shape(shapes[name], name)
        wanted = declared[name]
        if wanted is None:
            continue
        if len(wanted) != len(shape) or any(isinstance(w, int) and w != n for w, n in zip(wanted, shape)):
            raise ProgramError(f"the model declares {name} as {_text(wanted)}, which {_text(shape)} is not")
        for symbol, n in zip(wanted, shape):
            if isinstance(symbol, str) and symbol != "?":
                first, other = symbols.setdefault(symbol, (n, name))
                if first != n:
                    raise ProgramError(f"the dimension {symbol!r} is {first} in {other} but {n} in {name}")
    unknowns: dict[str, str] = {}
    covered = set(symbols)
    for name, wanted in declared.items():
        if name not in given:
            extents = [symbols[w][0] if w in symbols else w for w in (["?"] if wanted is None else wanted)]
            opened = {extent for extent in extents if isinstance(extent, str)}
            if not opened:
                given[name] = _shape(extents, name)
            elif opened - covered:
                unknowns[name] = _text(extents)
                covered |= opened - {"?"}
    if unknowns:
        flags = " ".join(f"--shape {name}={text}" for name, text in unknowns.items())
        keywords = ", ".join(f"{name!r}: (...)" for name in unknowns)
        raise ProgramError(
            f"the shape of {', '.join(unknowns)} is open: fix it with {flags}, a number for each open "
            f"dimension; in Python, with shapes={{{keywords}}}"
        )
    tensors: dict[str, Datum] = {}
    for name, info in infos.items():
        try:
            shape, dtype = given[name], dtype_of(info.type.tensor_type.elem_type)
            empty = np.empty(shape, dtypes.numpy_dtype(dtype)) if 0 in shape else None
            tensors[name] = placeholder(shape, dtype, name) if empty is None else empty
        except ProgramError as error:
            raise ProgramError(f"the input {name}: {error}") from None
    return tensors


def _shape(extents: Any, name: str) -> tuple[int, ...]:
    if not isinstance(extents, tuple | list):
        return checked_shape(extents, name)
    checked = checked_shape([1 if n == 0 else n for n in extents], name)
    return tuple(0 if n == 0 else extent for n, extent in zip(extents, checked))


def _declared(info: ValueInfoProto) -> list[int | str] | None:
    if not info.type.HasField("tensor_type"):
        raise ProgramError(f"the input {info.name} is not a tensor")
    if not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in dims]


def _text(shape: Sequence[int | str]) -> str:
    return "x".join(str(n) if isinstance(n, int) else f"<{n}>" for n in shape) or "a scalar"
