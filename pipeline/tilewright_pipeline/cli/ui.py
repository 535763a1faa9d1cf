"""`tilewright ui`: MLflow's pages for a store, on loopback."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from typing import Any

from tilewright_pipeline.cli.options import command


def register(subparsers: Any) -> None:
    parser = command(subparsers, "ui", "open the MLflow UI on the store's runs", run)
    parser.add_argument("--port", type=port, help="on 127.0.0.1 (default: 5000, or any that is free)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def port(text: str) -> int:
    if not 0 <= int(text) < 1 << 16:
        raise ValueError(text)
    return int(text)


def run(args: argparse.Namespace) -> None:
    import threading
    import webbrowser

    from tilewright_pipeline.store import parts
    from tilewright_pipeline.tracking import connection, server, view

    files = parts.existing(args.store)
    uri = connection.tracking_uri(files)
    with contextlib.ExitStack() as stack:
        listener = None if connection.is_server(uri) else stack.enter_context(server.listen(args.port))
        with connection.connected(files) as (client, experiment_id):
            list(view.catch_up(client, experiment_id, files))
        address = connection.public(uri).rstrip("/") + server.runs_page(experiment_id)
        if listener:
            web = server.make_server(client, experiment_id, listener)
            address = f"http://{server.HOST}:{web.port}{server.LANDING}"
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"MLflow: {address}" + "\nCtrl-C stops it." * bool(listener), flush=True)
        screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if screen and sys.stdout.isatty() and not args.no_browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=bool(listener)).start()
        if listener:
            web.serve_forever()
