"""Best-so-far against wall time, for us and the peer: `python benchmarks/plot.py SUITE.json OUT.png`.

Trials are taken to be evenly spread over each search. Each curve is scaled to end at its winner's time in the
interleaved timing, so that the two searches' own ways of timing do not matter.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

COLUMNS = 6


def curve(progress: list[list[float]], trials: int, seconds: float, final: float) -> tuple[Any, Any]:
    counts, latencies = np.array([*progress, (trials, progress[-1][1])]).T
    return counts / trials * seconds, final * latencies[-1] / latencies


def main(source: str, picture: str) -> None:
    rows = [
        row for row in json.loads(Path(source).read_text())["rows"] if row.get("peer", {}).get("progress")
    ]
    lines = -(-len(rows) // COLUMNS)
    figure, panels = plt.subplots(
        lines, COLUMNS, figsize=(12, 1.9 * lines + 0.7), sharex=True, layout="constrained"
    )
    for panel in panels.flat[len(rows) :]:
        panel.set_visible(False)
    for row, panel in zip(rows, panels.flat):
        (label, ours), peer, seconds = next(iter(row["tuning"].items())), row["peer"], row["seconds"]
        gain = seconds["MetaSchedule"] / seconds[label]
        panel.step(
            *curve(ours["progress"], ours["trials"], ours["wall_s"], gain),
            where="post",
            marker="o",
            markevery=[-1],
            label="Tilewright",
        )
        panel.step(
            *curve(peer["progress"], peer["trials"], peer["tuning_s"], 1),
            where="post",
            marker="o",
            markevery=[-1],
            label="MetaSchedule",
        )
        panel.set(title=row["name"], xscale="log", ylim=(0, gain * 1.15 + 0.1))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("wall time, seconds")
    figure.supylabel("speed, relative to MetaSchedule's winner", fontsize="medium")
    figure.legend(
        *panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    figure.savefig(
        picture, dpi=80, metadata={"Software": None} if picture.endswith(".png") else {"Date": None}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
