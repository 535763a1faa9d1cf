"""`tilewright tune`: run a job, on this machine or on a Ray cluster."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """What `tune` and `submit` share. Each option overrides the job file."""
    add = parser.add_argument
    add("sources", nargs="*", metavar="WHAT", help="JOB.toml, matmul:m=64,n=64,k=64, SCRIPT.py or MODEL.onnx")
    add("--target", action="append", help="such as llvm:threads=1 or cuda; may be repeated (default: llvm)")
    add("--seconds", type=float, help="the whole job's time, from when Ray is up")
    add("--trials", type=int, help="the whole job's number of trials")
    add("--store", help="a folder or an s3:// URI (default: runs)")
    add(
        "--shape", action="append", type=_shape, metavar="NAME=1x128", help="a model's input; may be repeated"
    )
    add("--seed", type=int, help="of the search's random choices (default: 0)")
    add("--resume", metavar="ID", help="finish the job with this id, or with an MLflow run of this id")


def job_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("seconds", "trials", "store", "seed")}
    return options | {"targets": args.target, "shapes": dict(args.shape or ())}


def _shape(text: str) -> tuple[str, str]:
    name, _, shape = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"write it as NAME=1x128, not {text!r}")
    return name.strip(), shape


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("tune", help="tune workloads, and store every trial")
    add_job_arguments(parser)
    parser.add_argument("--address", help="a running Ray cluster: auto or HOST:PORT (default: a private one)")
    parser.add_argument("--submitted", type=Path, help=argparse.SUPPRESS)  # the job that `submit` packed
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.driver import execute, run_job
    from tilewright_pipeline.job.spec import JobSpec

    if args.submitted:
        execute(JobSpec.from_data(json.loads(args.submitted.read_bytes())), args.address)
    else:
        run_job(*args.sources, address=args.address, resume=args.resume, **job_options(args))
