"""Whole models against ONNX Runtime: `python benchmarks/models.py [--seconds 120] [CASE ...]`.

Needs a quiet machine, and `pip install onnx onnxruntime huggingface_hub safetensors`.
A case is MODEL[:SHAPE]: `minilm:1x128`, `resnet18:1x3x224x224`, or a file, whose first input gets the shape.
Each is built untuned, then tuned for `--seconds` if that is given. The runtimes take turns, on equal threads.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw

CASES = ["minilm:1x128", "minilm:8x37", "resnet18:1x3x224x224", "resnet18:4x3x224x224"]
TOLERANCE = 1e-3


def fetch(name: str, folder: Path) -> Path:
    if name not in ("minilm", "resnet18"):
        return Path(name)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    if name == "minilm":
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = folder / "resnet18.onnx"
    onnx.save(resnet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))), path)
    return path


def resnet18(weights: dict[str, Any]) -> onnx.ModelProto:
    """The network around timm's weights, written out here so that PyTorch is not needed."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, name: str, norm: str, stride: int = 1) -> str:
        size = weights[f"{name}.weight"].shape[-1]
        x = add("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[size // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", conv("input", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{n}" for layer in range(1, 5) for n in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = add("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = conv(y, f"{block}.conv2", f"{block}.bn2")
        x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = add("Relu", add("Add", y, x))
    x = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def make_feeds(module: Any) -> dict[str, Any]:
    """Random images or tokens. The rows of a batch after the first are padded."""
    rng, feeds = np.random.default_rng(0), {}
    for p in (p for p in module["main"].inputs if not p.constant):
        if "mask" in p.name:
            array = np.arange(p.shape[-1]) < np.linspace(p.shape[-1], 1, p.shape[0])[:, None]
        elif "float" in p.dtype:
            array = rng.standard_normal(p.shape)
        else:
            array = rng.integers(0, 100 if p.name == "input_ids" else 1, p.shape)
        feeds[p.name] = array.astype(p.dtype)
    return feeds


def in_turns(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median seconds a call. Before each turn, the last runtime's threads get time to stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.2)
            call()
            end = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def measure(case: str, folder: Path, args: argparse.Namespace) -> bool:
    name, _, shape = case.partition(":")
    path, target = fetch(name, folder), f"llvm:threads={args.threads}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    shapes = {session.get_inputs()[0].name: tuple(map(int, shape.split("x")))} if shape else {}
    start = time.perf_counter()
    module = tw.load_onnx(path, shapes)
    kernels = {"untuned": tw.build(module, target)}
    built = time.perf_counter() - start
    if args.seconds:
        from tilewright_pipeline import Store, run_job

        store = args.store or tempfile.mkdtemp(dir=folder)
        run_job(str(path), targets=target, seconds=args.seconds, shapes=shapes, store=store, quiet=True)
        kernels["tuned"] = Store(store).kernel(module, target)
    feeds = make_feeds(module)
    calls = {label: lambda k=k: list(k(**feeds).values()) for label, k in kernels.items()}
    expected = session.run(None, feeds)
    error = float(np.max([abs(a - b).max() for call in calls.values() for a, b in zip(call(), expected)]))
    times = in_turns({"theirs": lambda: session.run(None, feeds), **calls}, args.rounds)
    ours = [f"{times[k] * 1e3:.2f} ms, {times['theirs'] / times[k]:.2f}×" for k in kernels]
    cells = [case, f"{built:.1f} s", f"{times['theirs'] * 1e3:.2f} ms", *[*ours, "-"][:2], f"{error:.1e}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return error <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--seconds", type=float, default=0, help="tuning time for each case")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--store", help="keep the trials here; by default each case starts from nothing")
    args = parser.parse_args()
    print(f"ONNX Runtime {onnxruntime.__version__}, {args.threads} thread(s)\n")
    print("| Model | Load and build | ONNX Runtime | Untuned | Tuned | Largest difference |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        agreed = [measure(case, Path(folder), args) for case in args.cases]
    if not all(agreed):
        sys.exit(f"an output differs from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
