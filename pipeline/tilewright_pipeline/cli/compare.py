"""`tilewright compare`: gains and regressions from one run to another."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from typing import Any

from tilewright_pipeline.cli.options import command, print_json, print_table
from tilewright_pipeline.units import duration

REGRESSED = 3


def register(subparsers: Any) -> None:
    parser = command(subparsers, "compare", "list gains and regressions from one run to another", run)
    parser.add_argument(
        "a", nargs="?", metavar="RUN_A", help="a job's or MLflow run's id (default: last but one)"
    )
    parser.add_argument("b", nargs="?", metavar="RUN_B", help="likewise (default: the last job)")
    parser.add_argument(
        "--baseline", metavar="STORE", help="take RUN_A (default: its last job) from this store"
    )
    parser.add_argument(
        "--threshold", type=percent, metavar="PERCENT", help="smaller changes are noise (default: 5)"
    )
    parser.add_argument("--fail-on-regression", action="store_true", help=f"then exit with {REGRESSED}")
    parser.add_argument("--json", action="store_true", help="print every column, as JSON")


def percent(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < math.inf:
        raise ValueError(text)
    return value / 100


def run(args: argparse.Namespace) -> int:
    from tilewright_pipeline.store import comparison, parts

    files = parts.existing(args.store)
    baseline = parts.existing(args.baseline) if args.baseline else files
    b = args.b or comparison.last_job(files)
    a = args.a or comparison.last_job(baseline, before=b if baseline.uri == files.uri else None)
    rows = comparison.compare(baseline, a, files, b, args.threshold)
    verdicts = Counter(row["verdict"] for row in rows)
    if args.json:
        print_json(rows)
    else:
        lines = [
            {
                "workload": row["workload_name"],
                "target": row["target"],
                "A": duration(row["a_latency_s"]),
                "B": duration(row["b_latency_s"]),
                "change": "-" if row["change"] is None else f"{row['change']:+.1%}",
                "noise": "-" if row["change"] is None else f"{row['noise']:.1%}",
                "verdict": row["verdict"],
                "hardware": row["hardware"],
            }
            for row in rows
        ]
        print(f"A: {a}\nB: {b}\n")
        print_table(lines, left=("workload", "target", "verdict", "hardware"))
        print("\n" + ", ".join(f"{verdict}: {count}" for verdict, count in sorted(verdicts.items())))
    return REGRESSED if args.fail_on_regression and verdicts["regression"] else 0
