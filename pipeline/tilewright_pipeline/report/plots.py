"""The report's plots, as inline SVG. Users' names stay in the page: plots refer to workloads by number."""

from __future__ import annotations

import contextlib
import io
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from tilewright_pipeline.units import duration, printable

BLUE, GREY, ORANGE, RED = "#2563eb", "#94a3b8", "#d97706", "#dc2626"
MAX_DOTS = 500
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf2",
    "legend.frameon": False,
    "xtick.color": "#475569",
    "ytick.color": "#475569",
}


@contextlib.contextmanager
def _axes(svg: io.StringIO, width: float = 5.4, height: float = 2.9, left: float = 0.13) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": secrets.token_hex(4)}):  # type: ignore[arg-type]
        figure, text = Figure((width, height)), io.StringIO()
        figure.subplots_adjust(left, 0.5 / height, 0.97, 1 - 0.3 / height)
        axes = figure.add_subplot()
        yield axes
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1.2)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg.write(text.getvalue()[text.getvalue().index("<svg") :])


def _log_ticks(axis: Axis, label: Callable[[float], str]) -> None:
    low, high = axis.get_view_interval()
    steps = (1.0,) if high / low > 300 else (1.0, 2.0, 5.0)
    axis.set_major_locator(ticker.LogLocator(subs=steps) if high / low > 6 else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: label(value) if value > 0 else ""))
    axis.set_minor_locator(ticker.NullLocator())


def _time(seconds: float) -> str:
    value, unit = duration(seconds).split()
    return f"{float(value.replace(',', '')):g} {unit}"


def _ceiling(latencies: pd.Series, default_s: float | None) -> float:
    """Where a plot ends, so that a few hopeless candidates do not squash the rest."""
    best_s = latencies.min()
    return float(max(latencies.quantile(0.9), 1.5 * best_s, default_s or 0, latencies.iloc[0]) * 1.05)


def progress(valid: pd.DataFrame, default_s: float | None) -> str:
    """Valid trials against tuning time, `clock_s`, and the best so far."""
    svg, best = io.StringIO(), valid.latency_s.cummin()
    steps = best.ne(best.shift()) | (best.index == best.index[-1])
    dots = valid.iloc[:: -(-len(valid) // MAX_DOTS)]
    top = _ceiling(valid.latency_s, default_s)
    near, far = dots[dots.latency_s <= top], dots.clock_s[dots.latency_s > top]
    with _axes(svg) as axes:
        axes.plot(near.clock_s, near.latency_s, ".", color=GREY, markersize=4, label="a trial")
        if len(far):
            axes.plot(far, [top] * len(far), "^", color=GREY, markersize=4, label="slower")
        axes.plot(valid.clock_s[steps], best[steps], drawstyle="steps-post", color=BLUE, label="best so far")
        if default_s:
            axes.axhline(default_s, color=ORANGE, linestyle="--", linewidth=1, label="default schedule")
        axes.set(yscale="log", xlabel="tuning time (s)")
        _log_ticks(axes.yaxis, _time)
    return svg.getvalue()


def spread(latencies: pd.Series, best_s: float, default_s: float | None) -> str:
    svg = io.StringIO()
    with _axes(svg) as axes:
        top = min(_ceiling(latencies, default_s), latencies.max() * 1.02)
        bins, slower = np.geomspace(latencies.min() * 0.98, top, 36), (latencies > top).sum()
        axes.stairs(*np.histogram(latencies, bins), fill=True, color=GREY)
        axes.axvline(best_s, color=BLUE, label="winner")
        if default_s:
            axes.axvline(default_s, color=ORANGE, linestyle="--", linewidth=1, label="default schedule")
        axes.set(xscale="log", ylabel="candidates")
        axes.set_xlabel(f"latency ({slower} slower not shown)" if slower else "latency")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        _log_ticks(axes.xaxis, _time)
    return svg.getvalue()


def roofline(points: Sequence[tuple[int, float, float]], peak: float | None, bandwidth: float | None) -> str:
    """A point is a workload's number, FLOP per byte and GFLOP/s. A roof not given is the highest reached."""
    _, intensities, rates = (np.array(column) for column in zip(*points))
    top, slope = peak or rates.max(), bandwidth or (rates / intensities).max()
    xs = np.array(
        [min(intensities.min(), top / slope) / 4, top / slope, max(intensities.max(), top / slope) * 4]
    )
    svg = io.StringIO()
    with _axes(svg) as axes:
        named = f"{'peak' if peak else 'highest reached'}: {top:.4g} GFLOP/s"
        axes.plot(xs[1:], [top, top], color="#334155", linewidth=1.2, label=named)
        named = f"{'bandwidth' if bandwidth else 'highest reached'}: {slope:.3g} GB/s"
        axes.plot(xs[:2], xs[:2] * slope, color="#334155", linewidth=1.2, linestyle=":", label=named)
        axes.plot(intensities, rates, "o", color=BLUE, markersize=13, markeredgecolor="white")
        for label, x, y in points:
            axes.text(x, y, str(label), color="white", fontsize=7.5, ha="center", va="center_baseline")
        axes.set(xscale="log", yscale="log", xlabel="FLOP per byte of inputs and outputs", ylabel="GFLOP/s")
        axes.set_ylim(min(rates.min(), xs[0] * slope) / 1.5, max(top, rates.max()) * 1.8)
        for axis in (axes.xaxis, axes.yaxis):
            _log_ticks(axis, "{:g}".format)
    return svg.getvalue()


def failures(counts: Mapping[str, int]) -> str:
    svg, ranked = io.StringIO(), Counter(counts).most_common(10)[::-1]
    with _axes(svg, height=1.0 + 0.3 * len(ranked), left=0.22) as axes:
        causes = [printable(cause)[:18] for cause, _ in ranked]
        axes.bar_label(axes.barh(causes, [count for _, count in ranked], 0.6, color=RED), padding=3)
        axes.set(xlabel="trials", xmargin=0.1)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        axes.grid(False, axis="y")
    return svg.getvalue()
