"""`tilewright best`: a row for each workload and target."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright_pipeline.cli.options import command, print_json, print_table
from tilewright_pipeline.units import duration, number


def register(subparsers: Any) -> None:
    parser = command(subparsers, "best", "list the best result for each workload and target", run)
    parser.add_argument("--target", help="only this target")
    parser.add_argument("--json", action="store_true", help="print every column, as JSON")


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.store import parts, selection, summary

    files = parts.existing(args.store)
    rows = [s.describe() for s in selection.select(summary.standings(files), None, args.target)]
    if args.json:
        return print_json(rows)
    if not rows:
        return print(f"{files.uri} has no trials" + (f" for {args.target}" if args.target else " yet"))
    told_apart = len({(row["workload"], row["target"], row["hardware"]) for row in rows}) == len(rows)
    once = [row for row in rows if row["latency_s"] and not row["retimed"]]
    lines = [
        {
            "workload": row["workload_name"],
            "key": row["workload"][: selection.SHORT_KEY + 1],
            "target": row["target" if told_apart else "resolved_target"],
            "latency": "*" * (row in once) + duration(row["latency_s"]),
            "spread": "-" if row["spread"] is None else f"{row['spread']:.1%}",
            "GFLOP/s": number(row["gflops"]),
            "vs default": number(row["speedup"], "x"),
            "trials": str(row["trials"]),
            "failed": str(row["failed"]),
            "hardware": row["hardware"],
        }
        for row in rows
    ]
    print_table(lines, left=("workload", "key", "target", "hardware"))
    if once:
        print("* timed only once: its job is running, or ended before timing its finalists again")
    return None
