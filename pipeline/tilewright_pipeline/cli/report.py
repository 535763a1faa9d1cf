"""`tilewright report`: one HTML file that works offline."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from tilewright_pipeline.cli.options import command


def register(subparsers: Any) -> None:
    parser = command(subparsers, "report", "write one HTML file with plots, traces and source", run)
    parser.add_argument("--out", type=Path, help="the file (default: report.html in the store's folder)")
    parser.add_argument("--job", metavar="ID", help="only this job or MLflow run")
    parser.add_argument("--workload", help="only this workload")
    parser.add_argument("--target", help="only this target")
    parser.add_argument("--peak", type=rate, metavar="GFLOPS", help="the roofline's peak, in GFLOP/s")
    parser.add_argument("--bandwidth", type=rate, metavar="GBS", help="the roofline's bandwidth, in GB/s")


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.report.page import render
    from tilewright_pipeline.store import parts
    from tilewright_pipeline.store.files import Files

    files = parts.existing(args.store)
    out = args.out or files.folder or Path()
    out = out / "report.html" if out.is_dir() else out
    html = render(files, args.job, args.workload, args.target, args.peak, args.bandwidth)
    Files(out.parent).write(out.name, html.encode())
    print(out)
