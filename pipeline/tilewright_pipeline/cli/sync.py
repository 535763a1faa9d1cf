"""`tilewright sync`: rebuild what MLflow lacks from Parquet."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright_pipeline.cli.options import command


def register(subparsers: Any) -> None:
    command(subparsers, "sync", "bring MLflow up to date with the store, after an outage", run)


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.store import parts
    from tilewright_pipeline.tracking import connection, view

    files = parts.existing(args.store)
    with connection.connected(files) as (client, experiment_id):
        for job in view.catch_up(client, experiment_id, files):
            print(f"updated the runs of job {job.job_id}", flush=True)
    print(f"MLflow is up to date: {connection.public(connection.tracking_uri(files))}")
