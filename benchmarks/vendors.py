"""The suite in PyTorch, ONNX Runtime and NumPy: `vendors.py LIBRARY THREADS`.

Each takes the arrays that our kernel takes and gives its output in the same layout. Weights are inputs like
any other, so laying them out is inside the timing, as it is for us.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from contender import Call, serve


def torch_functions() -> dict[str, Callable[..., Any]]:
    import torch
    import torch.nn.functional as F

    def conv(x: Any, w: Any, transposed: bool = False, **options: Any) -> Any:
        rank = x.dim() - 2
        window = range(rank)
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        channels = (rank, rank + 1) if transposed else (rank + 1, rank)
        return (
            function(x.movedim(rank + 1, 1), w.permute(*channels, *window), **options)
            .movedim(1, rank + 1)
            .contiguous()
        )

    def capsule(x: Any, w: Any) -> Any:
        rows = x.permute(0, 3, 1, 2, 4, 5).reshape(4, 16, 16, 128)
        y = conv(rows, w.permute(0, 1, 2, 4, 3, 5).reshape(3, 3, 128, 128), stride=2, padding=1)
        return y.permute(1, 2, 0, 3).contiguous()

    def conv_norm_relu(x: Any, w: Any, bias: Any, offset: Any, scale: Any) -> Any:
        return torch.addcmul(offset, conv(x, w, bias=bias, stride=2, padding=1), scale).relu_()

    return {
        "gmm": torch.matmul,
        "matmul_prime": torch.matmul,
        "linear_gelu": lambda x, w, bias: F.gelu(F.linear(x, w, bias)),
        "gemv": F.linear,
        "tbg": lambda q, v: q.permute(0, 2, 1, 3) @ v.permute(0, 2, 3, 1),
        "attention": lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None]),
        "c1d": partial(conv, padding=2),
        "c2d": partial(conv, padding=1),
        "c3d": lambda x, w: x @ w[0, 0, 0],
        "dil": partial(conv, stride=2, padding=3, dilation=2),
        "grp": partial(conv, stride=2, padding=1, groups=4),
        "dep": partial(conv, padding=1, groups=32),
        "t2d": partial(conv, transposed=True, stride=2, padding=1),
        "cap": capsule,
        "cbr": conv_norm_relu,
        "sfm": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x, gamma, beta: F.layer_norm(x, (768,), gamma, beta),
        "nrm": torch.linalg.vector_norm,
        "to_nhwc": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    }


def load_torch(request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[Call, Call]:
    import torch

    torch.set_num_threads(int(sys.argv[2]))
    torch.set_grad_enabled(False)
    call = partial(torch_functions()[request["name"]], *(torch.from_numpy(a).clone() for a in arrays[:-1]))
    return call, call


def load_onnxruntime(request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[Call, Call]:
    import onnxruntime
    import torch

    class Model(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return torch_functions()[request["name"]](*inputs)

    feeds, model = {f"x{n}": array for n, array in enumerate(arrays[:-1])}, io.BytesIO()
    examples = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(Model(), examples, model, input_names=list(feeds), opset_version=20, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[2])
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model.getvalue(), options, providers=["CPUExecutionProvider"])
    call = partial(session.run, None, feeds)
    return call, call


NUMPY: dict[str, Callable[..., Any]] = {
    "gmm": np.matmul,
    "matmul_prime": np.matmul,
    "gemv": lambda x, w, bias, y: np.add(w @ x[0], bias, y[0]),
    "tbg": lambda q, v, y: np.matmul(q.transpose(0, 2, 1, 3), v.transpose(0, 2, 3, 1), y),
    "c3d": lambda x, w, y: np.matmul(x.reshape(-1, 64), w[0, 0, 0], y.reshape(-1, 64)),
    "nrm": lambda x, y: np.linalg.norm(x),
    "to_nhwc": lambda x, y: np.positive(x.transpose(0, 2, 3, 1), y),
}


def load_numpy(request: dict[str, Any], arrays: list[np.ndarray]) -> tuple[Call, Call]:
    call = partial(NUMPY[request["name"]], *arrays)
    return call, call


if __name__ == "__main__":
    serve({"PyTorch": load_torch, "ONNX Runtime": load_onnxruntime, "NumPy": load_numpy}[sys.argv[1]])
