"""`tilewright submit`: run a job on a cluster, through the Ray Jobs API."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from tilewright_pipeline.cli.tune import add_job_arguments, job_options


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("submit", help="send a job to a Ray cluster, and follow its log")
    add_job_arguments(parser)
    known = os.environ.get("RAY_API_SERVER_ADDRESS")
    parser.add_argument("--address", default=known, required=not known, help="such as http://head:8265")
    parser.add_argument("--no-wait", action="store_true", help="print the Ray job's id and return")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from tilewright_pipeline.cluster.submit import Submitter, check_store
    from tilewright_pipeline.job.load import load_job

    def say(line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    job = load_job(args.sources, **job_options(args)) if args.sources or not args.resume else None
    check_store(store := job.store if job else args.store or "runs")
    arguments = ["--submitted", "job.json"]
    if args.resume:
        given = {"resume": args.resume, "store": store, "seconds": args.seconds, "trials": args.trials}
        arguments = [f"--{name}={value}" for name, value in given.items() if value is not None]
    submitter = Submitter(args.address)
    submission = submitter.submit(job, arguments, say)
    if args.no_wait:
        print(submission)
        return 0
    say(f"Submitted as the Ray job {submission}.")
    try:
        return submitter.follow(submission, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        say(f"\nThe job goes on. To stop it: ray job stop --address {submitter.address} {submission}")
        raise
