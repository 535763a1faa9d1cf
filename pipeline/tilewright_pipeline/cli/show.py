"""`tilewright show`: a workload's best trace, its scheduled loops and its source."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright_pipeline.cli.options import command
from tilewright_pipeline.units import duration, number, printable

PARTS = ("trace", "loops", "source")


def register(subparsers: Any) -> None:
    parser = command(subparsers, "show", "print a workload's best trace, scheduled loops and source", run)
    parser.add_argument("workload", help="a name or key that `tilewright best` lists")
    parser.add_argument("--target", help="only this target")
    parser.add_argument("--only", choices=PARTS, help="print just this part, with no heading")


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.store import parts, selection, summary
    from tilewright_pipeline.store.winner import Winner

    files = parts.existing(args.store)
    for standing in selection.winners(summary.standings(files), args.workload, args.target):
        assert standing.best
        row, winner = standing.describe(), Winner(standing.best, files)
        if args.only:
            print(winner.text(args.only))
            continue
        heading = (
            f"{row['workload_name']} ({row['workload']}) on {row['hardware']}",
            f"target {row['resolved_target']}",
            f"{duration(row['latency_s'])}, {number(row['gflops'])} GFLOP/s, best of {row['trials']} trials, "
            f"from job {row['job_id']}",
        )
        print("\n".join(f"# {printable(line)}" for line in heading))
        for part in PARTS:
            print(f"\n# --- {part} ---\n{winner.text(part)}", flush=True)
        print()
