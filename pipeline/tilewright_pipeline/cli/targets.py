"""`tilewright targets`: the devices here, or on a cluster."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright_pipeline.cluster.devices import Machine


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("targets", help="list the devices of this machine or of a cluster")
    parser.add_argument("--address", help="a running Ray cluster: auto or HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tilewright.target import KEYS
    from tilewright_pipeline.cluster.devices import survey
    from tilewright_pipeline.units import columns

    machines = _of_cluster(args.address, list(KEYS)) if args.address else {"here": survey(list(KEYS))}
    names = ("target", "node", "device", "hardware", "resolved")
    rows = [
        (d.target, node, d.name, d.hardware, d.resolved) for node, m in machines.items() for d in m.devices
    ]
    print(
        json.dumps([dict(zip(names, row)) for row in rows])
        if args.json
        else columns([names, *rows], range(5))
    )


def _of_cluster(address: str, kinds: list[str]) -> dict[str, Machine]:
    import asyncio
    import sys

    from tilewright_pipeline.cluster.session import check_address, session

    check_address(address)
    with session(address, [], private=False):
        from tilewright_pipeline.cluster.actors import Kit
        from tilewright_pipeline.cluster.fleet import Fleet

        fleet = Fleet(Kit(), kinds, {}, lambda line: print(line, file=sys.stderr))
        try:
            asyncio.run(fleet.refresh(wait=True))
        finally:
            fleet.close()
        return {node.label: node.machine for node in fleet.nodes.values()}
