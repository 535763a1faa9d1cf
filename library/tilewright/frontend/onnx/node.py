"""A node as its operator sees it, and the table of operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tilewright.errors import ProgramError
from tilewright.frontend.tensor import Tensor, compute, placeholder
from tilewright.frontend.value import const
from tilewright.ir import dtypes
from tilewright.ir.expr import Buffer

Array = NDArray[Any]
Datum = Tensor | Array
Converter = Callable[["Node"], Datum | Sequence[Datum]]
OPERATORS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(names, converter))
        return converter

    return register


class Constants:
    """Turns arrays into tensors, once each, and keeps their values."""

    def __init__(self) -> None:
        self.values: dict[Buffer, Array] = {}
        self.tensors: dict[int, tuple[Array, Tensor]] = {}

    def tensor(self, datum: Datum, name: str) -> Tensor:
        if isinstance(datum, Tensor):
            return datum
        if id(datum) not in self.tensors:
            self.tensors[id(datum)] = datum, self.make(datum, name or "constant")
        return self.tensors[id(datum)][1]

    def make(self, array: Array, name: str) -> Tensor:
        """A single number becomes part of the code. What an array only repeats is stored once."""
        if (dtype := array.dtype.name) not in dtypes.BITS:
            raise ProgramError(f"the type {dtype} of {name} is not supported")
        if not array.size:
            raise ProgramError(f"{name} has no elements, which is not supported")
        kept = [d for d, (n, stride) in enumerate(zip(array.shape, array.strides)) if n > 1 and stride]
        if not kept:
            return compute(array.shape, lambda *i: const(array.item(0), dtype))
        core = array[tuple(slice(None) if d in kept else 0 for d in range(array.ndim))]
        stored = placeholder(core.shape, dtype, name, constant=True)
        self.values[stored.buffer] = core
        return compute(array.shape, lambda *i: stored[[i[d] for d in kept]])


class Node:
    """It notes what its operator asks for, so that an input or attribute that is ignored can be refused.

    `pooled` says that the model's outputs see all the positions of its result together.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: Any,
        inputs: Sequence[Datum | None],
        constants: Constants,
        pooled: bool,
    ) -> None:
        self.proto, self.inputs, self.constants, self.pooled = proto, inputs, constants, pooled
        self.op, self.version, self.stage = proto.op_type, schema.since_version, proto.op_type.lower()
        self.defaults = {
            k: _value(a.default_value) for k, a in schema.attributes.items() if a.default_value.type
        }
        self.attributes = {attribute.name: _value(attribute) for attribute in proto.attribute}
        self.asked: set[int | str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or the standard's default for it, or `default`."""
        self.asked.add(name)
        return self.attributes.get(name, self.defaults.get(name, default))

    def ignore(self, *parts: int | str) -> None:
        self.asked.update(parts)

    def datum(self, position: int) -> Datum | None:
        self.asked.add(position)
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Tensor | None:
        datum = self.datum(position)
        return None if datum is None else self.constants.tensor(datum, self.proto.input[position])

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ProgramError(f"its input {position} is missing")
        return tensor

    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def known(self, position: int) -> Array | None:
        """An optional input that decides a shape, and so must be a constant."""
        if isinstance(datum := self.datum(position), Tensor):
            raise ProgramError(f"its input {self.proto.input[position]!r} must be a constant")
        return datum

    def ints(self, position: int, attribute: str = "") -> list[int] | None:
        """Such an input as a list; older versions of the operator have `attribute` for it."""
        found = self.known(position)
        found = self.get(attribute) if found is None else found
        return None if found is None else [int(n) for n in np.ravel(found)]

    def ignored(self) -> list[str]:
        inputs = [n for n, datum in enumerate(self.inputs) if datum is not None and n not in self.asked]
        changed = [
            k for k, value in self.attributes.items() if k not in self.asked and value != self.defaults.get(k)
        ]
        return [f"input {self.proto.input[n]!r}" for n in inputs] + [f"attribute {k!r}" for k in changed]


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
