"""ONNX operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tilewright.errors import ProgramError
from tilewright.frontend import arrays, nn
from tilewright.frontend import value as v
from tilewright.frontend.onnx.model import dtype_of
from tilewright.frontend.onnx.node import Datum, Node, converts
from tilewright.frontend.tensor import Tensor
from tilewright.frontend.value import Value
from tilewright.ir import dtypes

_OPS = {
    **{name: name.lower() for name in ("Abs", "Neg", "Exp", "Log", "Tanh", "Erf", "Sigmoid", "Sin", "Cos")},
    **{name: name.lower() for name in ("Sqrt", "Floor", "Ceil", "Round", "Add", "Sub", "Mul", "Div")},
    **{f"{kind}{name}": name.lower() for kind in ("", "Bitwise") for name in ("And", "Or", "Xor", "Not")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le"},
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(v.apply, op) for name, op in _OPS.items()},
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSwish": nn.ACTIVATIONS["hardswish"],
    "IsNaN": lambda x: x != x,
    "PRelu": lambda x, slope: v.where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": nn.ACTIVATIONS["relu"],
    "Sign": lambda x: v.where(x > 0, 1, v.where(x < 0, -1, x) if x.dtype[0] != "u" else x),
    "Softplus": lambda x: v.maximum(x, 0) + _log1p(v.exp(-abs(x))),
    "Where": v.where,
}
BROADCASTING = frozenset((*_FUNCTIONS, "Sum", "Mean", "Min", "Max", "Pow", "Mod"))


def _log1p(x: Value) -> Value:
    return v.where(x < 1e-3, x * (1 - x * (0.5 - x * (1 / 3))), v.log(1 + x))


def _map(node: Node, function: Callable[..., v.Operand], *tensors: Tensor) -> Tensor:
    return arrays.elementwise(function, *(tensors or [node[0]]), name=node.stage)


@converts(*_FUNCTIONS)
def _plain(node: Node) -> Tensor:
    return _map(node, _FUNCTIONS[node.op], *node.tensors())


@converts("Sum", "Mean", "Min", "Max")
def _variadic(node: Node) -> Tensor:
    combine = functools.partial(v.apply, "add" if node.op in ("Sum", "Mean") else node.stage)
    total = functools.reduce(lambda a, b: _map(node, combine, a, b), node.tensors())
    return _map(node, lambda x: x / len(node.inputs), total) if node.op == "Mean" else total


@converts("Identity", "Dropout")
def _identity(node: Node) -> list[Datum]:
    node.ignore("ratio", "seed", 1)
    if (training := node.known(2)) is not None and training.any():
        raise ProgramError("training mode is not supported")
    return [node[0]] if node.version < 10 else [node[0], np.broadcast_to(True, node[0].shape)]


@converts("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats
    like = node.datum(1)
    return arrays.astype(node[0], dtype_of(node.get("to")) if like is None else dtypes.checked(like.dtype))


@converts("Pow")
def _pow(node: Node) -> Tensor:
    dtype, exponent = node[0].dtype, node.datum(1)
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in (1, 2, 3, 4):
        return _map(node, lambda x, _: x ** int(exponent.item()), node[0], node[1])
    if dtypes.is_float(dtype):
        return _map(node, lambda x, y: (x**y).astype(dtype), node[0], node[1])
    raise ProgramError("an integer base needs a constant exponent from 1 to 4")


@converts("Mod")
def _mod(node: Node) -> Tensor:
    return _map(node, functools.partial(v.apply, "mod" if node.get("fmod") else "floormod"), node[0], node[1])


@converts("Clip")
def _clip(node: Node) -> Tensor:
    x = node[0]
    for position, name, limit in ((1, "min", v.maximum), (2, "max", v.minimum)):
        if bound := node.optional(position):
            x = _map(node, limit, x, bound)
        elif name in node.attributes:
            x = _map(node, functools.partial(limit, b=node.get(name)), x)
    return x


@converts("Gelu")
def _gelu(node: Node) -> Tensor:
    return _map(node, nn.ACTIVATIONS[{"none": "gelu", "tanh": "gelu_tanh"}[node.get("approximate")]])


@converts("HardSigmoid")
def _hard_sigmoid(node: Node) -> Tensor:
    return _map(node, lambda x: v.clip(x * node.get("alpha") + node.get("beta"), 0, 1))


@converts("LeakyRelu")
def _leaky_relu(node: Node) -> Tensor:
    return _map(node, lambda x: v.where(x < 0, x * node.get("alpha"), x))


@converts("IsInf")
def _is_inf(node: Node) -> Tensor:
    above, below = bool(node.get("detect_positive")), bool(node.get("detect_negative"))
    return _map(node, lambda x: ((x == math.inf) & above) | ((x == -math.inf) & below))
