"""Ways to describe a computation: tensor expressions, einsum, the operator catalogue and ONNX."""

from tilewright.frontend import ops

__all__ = ["ops"]
