"""Numbers, names and tables as people read them."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence


def duration(seconds: float | None) -> str:
    """Three significant digits, in a unit that suits."""
    if seconds is None:
        return "-"
    seconds = float(f"{seconds:.3g}")
    unit, scale = next((u for u in (("s", 1), ("ms", 1e-3), ("us", 1e-6)) if seconds >= u[1]), ("ns", 1e-9))
    return f"{number(seconds / scale)} {unit}"


def number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}{suffix}"


def columns(rows: Sequence[Sequence[str]], left: Container[int]) -> str:
    """Rows as lines, aligned right but for the columns in `left`. Nothing is cut, so `grep` works."""
    rows = [list(map(printable, row)) for row in rows]
    formats = [f"{'<' if n in left else '>'}{max(map(len, cells))}" for n, cells in enumerate(zip(*rows))]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def slug(name: str) -> str:
    """`name` as a file, an MLflow key or a registered model may be called."""
    return re.sub(r"[^A-Za-z0-9_.-]+|\.\.+", "_", name)[:200].strip("._-") or "_"


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
