"""`tilewright export`: a kernel or a whole model for use outside Python, and its schedule as Python."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tilewright_pipeline.cli.options import command


def register(subparsers: Any) -> None:
    parser = command(subparsers, "export", "write NAME.o and NAME.h, or device source, and the schedule", run)
    parser.add_argument("workload", help="a stored name or key; or an operator, a script or an ONNX file")
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="the folder (default: this one)"
    )
    parser.add_argument("--target", help="what to compile for (default: what it was tuned for)")
    parser.add_argument("--name", help="of the files and of the C function (default: the workload's)")
    parser.add_argument(
        "--shape", action="append", default=[], metavar="NAME=1x128", help="fix an ONNX input's dimensions"
    )


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.store.export import export

    shapes = dict(text.rpartition("=")[::2] for text in args.shape)
    for line in export(args.store, args.workload, args.out, args.target, args.name, shapes):
        print(line)
