"""The `tilewright` command. Each subcommand's module imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import tilewright
from tilewright.errors import TilewrightError, unknown

COMMANDS = (
    "tune",
    "submit",
    "targets",
    "best",
    "show",
    "export",
    "compare",
    "report",
    "ui",
    "sync",
    "compact",
)
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """A mistake gets one line, with the nearest valid name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, rest = super().parse_known_args(args, namespace)
        for word in rest:
            if word.startswith("-"):
                self.error(unknown("option", word.partition("=")[0], self._option_string_actions))
        if rest and isinstance(
            getattr(parsed, "sources", None), list
        ):  # workloads on both sides of an option
            parsed.sources += rest
            rest = []
        return parsed, rest

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="tilewright", description="An auto-tuner for tensor programs.")
    parser.add_argument("--version", action="version", version=f"tilewright {tilewright.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        parser.error(unknown("command", words[0], COMMANDS))
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        importlib.import_module(f"{__name__}.{name}").register(subparsers)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot show must not end a job
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser.parse_args(words or ["--help"])
    try:
        status = int(args.run(args) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `tilewright best | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TilewrightError, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"tilewright: error: {named or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
