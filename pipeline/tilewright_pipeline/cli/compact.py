"""`tilewright compact`: merge a store's small files."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright_pipeline.cli.options import command


def register(subparsers: Any) -> None:
    command(subparsers, "compact", "merge a store's small files into large ones", run)


def run(args: argparse.Namespace) -> None:
    from tilewright_pipeline.store import compaction, parts

    before, after = compaction.compact(parts.existing(args.store))
    print(f"{before} files are now {after}" if after != before else "nothing to merge")
