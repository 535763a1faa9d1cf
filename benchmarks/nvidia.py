"""Checks every CUDA feature against the reference, then times tuned kernels against the vendor's.

    pip install '.[cuda]' torch        # torch is needed only for the timings
    python benchmarks/nvidia.py [--seconds 30] [--checks-only]
    python benchmarks/nvidia.py --compile-only sm_90      # no GPU: the checks' kernels are compiled, not run

It imports neither Ray nor MLflow. Both sides are timed alike: events around a batch of calls, with a warm L2.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tilewright as tw
from tilewright.codegen import compile_program
from tilewright.runtime.devices import accelerators
from tilewright.runtime.runner import Runner
from tilewright.space import Context, PostOrderApply, Postproc, ScheduleRule
from tilewright.space.default import default_schedule

ops = tw.ops
CHECKS = {
    "shared tiles, asynchronous copies": ops.matmul(m=512, n=512, k=512),
    "tiles that do not divide": ops.matmul(m=509, n=521, k=503),
    "split-K": ops.matmul(m=16, n=16, k=16384),
    "matrix-vector": ops.matmul(m=1009, n=1, k=1013),
    "padded convolution, epilogue": ops.conv2d(h=14, ci=32, co=32, kernel=3, padding=1, activation="relu"),
    "warp shuffles": ops.softmax(256, 1000),
    "a partial warp": ops.reduce((1024, 11), 1, "max"),
    "a reduction in two kernels": ops.reduce((1000, 1001)),
    "layer norm in float16": ops.layer_norm(128, 768, dtype="float16"),
    "transpose": ops.transpose((500, 700)),
    "float64": ops.attention(2, 32, 16, causal=True, dtype="float64"),
    "tensor cores: float16": ops.matmul(m=256, n=256, k=256, dtype="float16"),
    "tensor cores: bfloat16, transposed": ops.matmul(m=128, n=128, k=256, dtype="bfloat16", transpose_a=True),
    "tensor cores: int8": ops.dense(m=128, n=128, k=256, dtype="int8"),
    "tensor cores: padded, epilogue": ops.dense(m=77, n=101, k=93, dtype="float16", activation="gelu"),
    "tensor cores: convolution": ops.conv2d(h=14, ci=32, co=32, kernel=3, padding=1, dtype="float16"),
    "tensor cores: batch 1 falls back": ops.dense(m=1, n=1000, k=512, dtype="float16"),
}


def candidates(func: tw.PrimFunc, target: tw.Target, samples: int) -> Iterator[tw.Schedule]:
    yield default_schedule(func, target)
    postprocs = Postproc.create(target)
    for postproc in postprocs:
        postproc.initialize(Context(func, target))
    for seed in range(samples):
        sch = PostOrderApply(ScheduleRule.create(target)).sample(func, target, seed)
        if sch and all(postproc.apply(sch) for postproc in postprocs):
            yield sch


def check(target: tw.Target, samples: int, run: bool) -> bool:
    """The runner holds each kernel to error bounds around `tw.reference`, between guard zones."""
    passed = True
    with Runner(None, target) as runner:
        for name, func in CHECKS.items():
            binaries = [compile_program(sch.func, target) for sch in candidates(func, target, samples)]
            faults = []
            if run:
                runner.switch(func)
                results = runner.measure(binaries)
                faults = [r.error for r in results if not r.ok and "not launched" not in str(r.error)]
            verdict = f"FAILED: {faults[0]}" if faults else "right" if run else "compiled"
            print(f"{name:40} {len(binaries):3} kernels  {verdict}", flush=True)
            passed &= not faults
    return passed


def rivals(torch: Any) -> Iterator[tuple[str, tw.PrimFunc, Callable[..., Any], float]]:
    """A name, our function, theirs, and the ratio of speeds that is aimed at on an H100."""
    nn = torch.nn.functional
    for dtype, aim in (("float32", 0.9), ("float16", 0.6)):
        yield (
            f"matmul 4096³ {dtype} (cuBLAS)",
            ops.matmul(m=4096, n=4096, k=4096, dtype=dtype),
            torch.matmul,
            aim,
        )
    conv = ops.conv2d(n=32, h=56, ci=64, co=64, kernel=3, padding=1, layout="nchw")
    yield "conv 32×64×56×56 (cuDNN)", conv, functools.partial(nn.conv2d, padding=1), 0
    yield "softmax 8192×1024", ops.softmax(8192, 1024), lambda x: torch.softmax(x, -1), 1.2
    yield "layer norm 8192×1024", ops.layer_norm(8192, 1024), lambda x, *w: nn.layer_norm(x, (1024,), *w), 1.2


def time_rival(torch: Any, call: Callable[[], Any], batch: int = 16) -> float:
    busy, samples = torch.empty(256 << 20, dtype=torch.uint8, device="cuda"), []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(12):
        busy.zero_()
        call()
        start.record()
        for _ in range(batch):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e-3 / batch)
    return float(statistics.median(samples[2:]))


def compare(target: tw.Target, seconds: float) -> bool:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = passed = True
    for name, func, rival, aim in rivals(torch):
        result = tw.tune(func, target, seconds=seconds)
        *inputs, output = (
            torch.randn(p.shape, dtype=getattr(torch, p.dtype), device="cuda") for p in func.params
        )
        result.kernel(*inputs, output)  # through DLPack
        wanted = rival(*inputs)
        agrees = bool((output - wanted).abs().max() <= 1e-2 * wanted.abs().max())
        theirs = time_rival(torch, functools.partial(rival, *inputs))
        times = f"{result.latency_s * 1e6:10.1f} µs against {theirs * 1e6:10.1f} µs"
        note = f" (aim {aim}×)" * bool(aim) + "  FAILED: the results differ" * (not agrees)
        print(f"{name:40} {times}  {theirs / result.latency_s:.2f}×{note}", flush=True)
        passed &= agrees
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=30, help="tuning time for each timed workload")
    parser.add_argument("--samples", type=int, default=8, help="random candidates for each check")
    parser.add_argument("--checks-only", action="store_true")
    parser.add_argument("--compile-only", metavar="ARCH")
    args = parser.parse_args()
    try:
        if args.compile_only:
            return int(
                not check(tw.Target.parse(f"cuda-tensorcore:arch={args.compile_only}"), args.samples, False)
            )
        device = accelerators("cuda-tensorcore")[0]
        print(f"{device.hardware}: {device.local}")
        passed = check(device.local, args.samples, True)
        return int(not (passed and (args.checks_only or compare(device.local, args.seconds))))
    except tw.TilewrightError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
