"""Which images of a model reach its outputs only with all their positions summed together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

# Operators that carry a NaN forward without picking positions, strides aside.
_CARRIERS = frozenset(
    (
        *("Conv", "BatchNormalization", "MaxPool", "AveragePool", "Concat", "Identity", "Dropout", "Pad"),
        *("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Gelu", "Erf", "Tanh"),
        *("Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Mish", "Softplus"),
    )
)


def pooled(backwards: Sequence[NodeProto], outputs: Sequence[str], known: Mapping[str, Any]) -> set[str]:
    """The names of such images, among the results of these nodes, which come last first."""
    exposed, summed, found = set(outputs), set[str](), set[str]()  # `summed`: along rows, by a dense layer
    for node in backwards:
        op, attributes = node.op_type, {a.name: a.ints or a.i for a in node.attribute}
        if hidden := exposed.isdisjoint(node.output) and summed.isdisjoint(node.output):
            found.update(node.output)
        axes = known.get(node.input[1]) if len(node.input) > 1 else np.array(attributes.get("axes", ()))
        over_image = op == "ReduceMean" and isinstance(axes, np.ndarray) and axes.dtype.kind == "i"
        over_image = over_image and {2, 3} <= {n % 4 for n in np.asarray(axes).flat}
        whole_rows = op == "Flatten" and attributes.get("axis", 1) == 1 and exposed.isdisjoint(node.output)
        if op in ("Gemm", "MatMul") and not attributes.get("transA"):
            summed.update(node.input[:1])
            exposed.update(node.input[1:])
        elif not (op.startswith("Global") or over_image or whole_rows or (hidden and op in _CARRIERS)):
            exposed.update(node.input)
    return found
