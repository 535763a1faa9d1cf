"""What the commands that read a store share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from tilewright_pipeline.units import columns


def command(
    subparsers: Any, name: str, summary: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(name, help=summary, description=summary)
    parser.add_argument("--store", default="runs", help="a folder or s3://BUCKET/PREFIX (default: runs)")
    parser.set_defaults(run=run)
    return parser


def print_table(rows: Sequence[dict[str, str]], left: Sequence[str]) -> None:
    names = list(rows[0])
    print(
        columns(
            [names, *(list(row.values()) for row in rows)],
            [n for n, name in enumerate(names) if name in left],
        )
    )


def print_json(rows: Sequence[dict[str, Any]]) -> None:
    def dated(row: dict[str, Any]) -> dict[str, Any]:
        if row.get("created_at") is None:
            return row
        return row | {"created_at": datetime.fromtimestamp(row["created_at"] / 1e6, UTC).isoformat()}

    print(json.dumps([dated(row) for row in rows], indent=2))
