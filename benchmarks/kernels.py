"""Our kernels against MetaSchedule's winners, vendor libraries and the machine's limits.

    python benchmarks/kernels.py suite --peer FOLDER --tvm TVM_PYTHON --out docs/data

FOLDER holds NAME.py and NAME.json for each of MetaSchedule's winners. With --tune-peer, missing ones are
tuned first, which takes minutes each. Every contender is checked, then all are timed in turns.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import machine  # noqa: E402
import numpy as np  # noqa: E402
import workloads  # noqa: E402
from contender import Contender, seconds_per_call  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.ir.cost import flops, traffic_bytes  # noqa: E402
from tilewright.ir.dtypes import is_float, numpy_dtype  # noqa: E402

HERE = Path(__file__).parent
VENDORS = ("PyTorch", "ONNX Runtime", "NumPy")
PEER = "MetaSchedule"
TURNS, TURN_S = 5, 0.03
Row = dict[str, Any]


def peer_record(name: str, func: tw.PrimFunc, args: argparse.Namespace, threads: str) -> Row | None:
    if not args.peer:
        return None
    script, path = args.peer / f"{name}.py", args.peer / f"{name}.json"
    if args.tune_peer and not path.exists():
        args.peer.mkdir(parents=True, exist_ok=True)
        if not script.exists():
            script.write_text(func.script())
        command = [args.tvm, HERE / "peer.py", "tune", args.peer, name, threads]
        subprocess.run(command, env=os.environ | {"TVM_NUM_THREADS": threads}, capture_output=True)
    record = json.loads(path.read_text()) if path.exists() else {}
    if "tuning_s" not in record:
        return None
    text = script.read_text()
    return record | {
        "request": {
            "script": text,
            "shapes": [p.shape for p in tw.parse(text).params],
            "trace": record["traces"][0],
        }
    }


def with_constant(func: tw.PrimFunc, position: int) -> tw.PrimFunc:
    marked = f'T.func_attr({{"tilewright.constants": ["{func.params[position].name}"], '
    return tw.parse(func.script().replace("T.func_attr({", marked, 1))


def measure(name: str, func: tw.PrimFunc, args: argparse.Namespace, rivals: dict[str, Contender]) -> Row:
    rng, threads = np.random.default_rng(0), str(tw.Target.parse(args.target).cpu.threads)
    scale = [1 if is_float(p.dtype) else 20 for p in func.params]
    arrays = [
        (rng.standard_normal(p.shape) * s).astype(int if s > 1 else float).astype(numpy_dtype(p.dtype))
        for p, s in zip(func.params, scale)
    ]
    expected = tw.reference(func, *arrays[:-1])
    record = peer_record(name, func, args, threads)
    row: Row = {"name": name, "flops": flops(func), "bytes": traffic_bytes(func), "tuning": {}}
    time.sleep(0.2)  # until the reference's BLAS threads sleep
    calls = {"default": partial(tw.build(func, args.target), *arrays)}
    for divisor in args.fractions:
        budget, began = (record["tuning_s"] if record else args.seconds * 30) / divisor, time.perf_counter()
        result = tw.tune(func, args.target, seconds=budget, seed=args.seed)
        row["tuning"][f"1/{divisor}"] = {
            "budget_s": budget,
            "wall_s": time.perf_counter() - began,
            "reported_s": result.latency_s,
            "trials": len(result.trials),
            "progress": improvements([trial.latency_s for trial in result.trials]),
        }
        calls[f"1/{divisor}"] = partial(result.kernel, *arrays)
    if args.constants and (position := workloads.WEIGHTS.get(name)):
        kernel = tw.tune(with_constant(func, position), args.target, seconds=budget, seed=args.seed).kernel
        bound = kernel.bind(**{func.params[position].name: arrays[position]})
        calls["constant"] = partial(bound, *arrays[:position], *arrays[position + 1 :])
    for label, call in calls.items():
        call()
        error = (
            np.abs(arrays[-1].astype(float) - expected.astype(float)).max()
            / np.abs(expected.astype(float)).max()
        )
        assert error <= (1e-2 if expected.itemsize == 2 else 1e-4), f"{name}, {label}: off by {error}"
    timers = {label: partial(seconds_per_call, call, TURN_S) for label, call in calls.items()}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(saved := f"{folder}/arrays.npz", *arrays[:-1], expected)
        for label, rival in rivals.items():
            if label == PEER and not record:
                continue
            extra = record["request"] if label == PEER else {}
            if "error" not in (reply := rival.ask(name=name, arrays=saved, **extra)):
                timers[label] = lambda rival=rival: rival.ask(seconds=TURN_S)["seconds"]
            elif not reply["error"].startswith("KeyError"):
                print(f"{name}: {label} is left out: {reply['error']}", file=sys.stderr)
    turns = [{label: timer() for label, timer in timers.items()} for _ in range(TURNS)]
    row["seconds"] = {label: statistics.median(turn[label] for turn in turns) for label in timers}
    row["bandwidth"] = machine.bandwidth(args.target, row["bytes"])
    if record:
        row["peer"] = {key: record[key] for key in ("cpu", "trials", "tuning_s")}
        row["peer"]["progress"] = improvements(record.get("latencies_s", []))
    return row


def improvements(latencies: list[float | None]) -> list[tuple[int, float]]:
    """(trials made, best latency) each time that the best improved."""
    best = list(itertools.accumulate((latency or np.inf for latency in latencies), min))
    return [(n + 1, value) for n, value in enumerate(best) if value < (best[n - 1] if n else np.inf)]


def ratios(row: Row, peak: float) -> dict[str, float | None]:
    """The table's columns for one workload."""
    seconds, peer = row["seconds"], row.get("peer")
    first, tuning = next(iter(row["tuning"].items()))
    ours, vendor = seconds[first], min((seconds[v] for v in VENDORS if v in seconds), default=None)
    return {
        "µs": ours * 1e6,
        "GFLOP/s": row["flops"] / ours / 1e9 or None,
        "roofline": max(row["flops"] / peak, row["bytes"] / row["bandwidth"]) / ours,
        **{
            f"peer at {label}": seconds[PEER] / seconds[label] if PEER in seconds else None
            for label in row["tuning"]
        },
        "vendor": vendor and vendor / ours,
        "default": ours / seconds["default"],
        "constant": ours / seconds["constant"] if "constant" in seconds else None,
        "trial rate": peer and tuning["trials"] / tuning["wall_s"] / (peer["trials"] / peer["tuning_s"]),
        "time used": tuning["wall_s"] / tuning["budget_s"],
        "reported": tuning["reported_s"] / ours,
    }


def line(name: str, cells: Any) -> str:
    texts = [
        "" if c is None else c if isinstance(c, str) else f"{c:,.0f}" if c >= 10 else f"{c:.2f}"
        for c in cells
    ]
    return f"| {name:16} | " + " | ".join(f"{text:>8}" for text in texts) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("group", choices=("suite", "others", "large", "types"))
    parser.add_argument("names", nargs="*", help="only these workloads")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--peer", type=Path, help="the folder of MetaSchedule's winners")
    parser.add_argument("--tvm", help="the Python of an environment that has TVM")
    parser.add_argument("--tune-peer", action="store_true")
    parser.add_argument(
        "--fractions", type=int, nargs="+", default=[30], help="tune for 1/N of the peer's time"
    )
    parser.add_argument("--seconds", type=float, default=8, help="stands for 1/30 where there is no winner")
    parser.add_argument(
        "--constants", action="store_true", help="also tune with the weights declared constant"
    )
    parser.add_argument(
        "--seed", type=int, default=int(time.time()) % 100_000, help="of the search and drawn sizes"
    )
    parser.add_argument("--out", type=Path, help="a folder for GROUP.json")
    args = parser.parse_args()
    if bool(args.peer) != bool(args.tvm):
        parser.error("--peer and --tvm go together")
    groups = {
        "suite": workloads.SUITE,
        "others": workloads.others(args.seed),
        "large": workloads.LARGE,
        "types": workloads.TYPES,
    }
    target = tw.Target.parse(args.target).resolved()
    threads = str(target.cpu.threads)
    env = dict.fromkeys(("TVM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    commands = {
        v: [sys.executable, str(HERE / "vendors.py"), v, threads] for v in VENDORS if args.group == "suite"
    }
    commands |= {PEER: [args.tvm, str(HERE / "peer.py"), "serve", threads]} if args.tvm else {}
    rivals = {label: Contender(command, env) for label, command in commands.items()}
    try:
        for rival in rivals.values():
            rival.ask(seconds=0)  # returns once it has started
        data: Row = {
            "target": str(target),
            "seed": args.seed,
            "peak": machine.fma_peak(args.target),
            "call_s": machine.call_s(args.target),
            "rows": [],
        }
        print(
            f"{target}: FMA peak {data['peak'] / 1e9:.0f} GFLOP/s, a tiny call {data['call_s'] * 1e6:.2f} µs"
        )
        table = []
        for name, make in groups[args.group].items():
            if name in args.names or not args.names:
                data["rows"].append(measure(name, make(), args, rivals))
                data["peak"] = max(
                    data["peak"], machine.fma_peak(args.target)
                )  # a shared host has slow spells
                table.append(ratios(data["rows"][-1], data["peak"]))
                if len(table) == 1:
                    print(line("workload", table[0]), line("-", "-" * len(table[0])), sep="\n")
                print(line(name, table[-1].values()), flush=True)
    finally:
        for rival in rivals.values():
            rival.close()
    columns = [[row[key] for row in table if row[key]] for key in list(table[0])[2:]]
    for label, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        print(line(label, [None, None, *(summary(column) if column else None for column in columns)]))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / f"{args.group}.json").write_text(json.dumps(data) + "\n")


if __name__ == "__main__":
    main()
