"""A plot for each region, on a clear background and in colours for both light and dark pages."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from benchmarks.page.tables import SCALING, Entry, by_series, floor_share

_GREY = "#7d8590"
_COLOURS = _OURS, _PEER, _FLOOR, *_ = "#2f81f7", "#db6d28", "#2ea043", "#a371f7", "#db61a2"
_MARKERS = "osD^v"
_WIDTH, _ROW_HEIGHT, _MARGINS = 7.5, 0.24, 0.85  # Inches.
_TIMES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)


def fingerprint(entries: Sequence[Entry]) -> str:
    """A plot holds this of its rows. Its other bytes change with matplotlib's version."""
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def write_plot(path: Path, region: str, entries: Sequence[Entry]) -> None:
    with matplotlib.rc_context():
        matplotlib.rc("svg", fonttype="none", hashsalt=region)
        matplotlib.rc("font", size=9)
        matplotlib.rc("text", color=_GREY)
        matplotlib.rc("xtick", color=_GREY)
        matplotlib.rc("ytick", color=_GREY)
        matplotlib.rc("axes", edgecolor=_GREY, labelcolor=_GREY, grid=True, axisbelow=True)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("grid", color=_GREY, alpha=0.25)
        matplotlib.rc("legend", frameon=False)
        figure = _sweeps(entries) if region == SCALING else _comparison(entries)
        metadata = {"Description": fingerprint(entries), "Date": None, "Creator": None}
        # The margin allows for a reader's fonts being wider.
        figure.savefig(
            path, transparent=True, metadata=metadata, bbox_inches="tight", pad_inches=0.2
        )


def _comparison(entries: Sequence[Entry]) -> Figure:
    figure = Figure((_WIDTH, _MARGINS + _ROW_HEIGHT * len(entries)), layout="constrained")
    axes = figure.subplots()
    sides: dict[tuple[str, str, str], list[float | None]] = {
        ("floor", _FLOOR, ">"): [floor_share(x) for x in entries],
        ("peer", _PEER, "s"): [x["ratio"] for x in entries],
        ("ours", _OURS, "o"): [1] * len(entries),
    }
    shown: list[float] = []
    for (label, colour, marker), times in sides.items():
        if known := {row: time for row, time in enumerate(times) if time}:
            axes.plot(list(known.values()), list(known), marker, color=colour, label=label, ms=5)
            axes.hlines(list(known), 1, list(known.values()), colour, linewidth=1, zorder=1)
            shown += known.values()
    axes.set_xscale("log")
    axes.set_xticks(_TIMES, [f"{time:g}x" for time in _TIMES])
    axes.xaxis.set_minor_locator(NullLocator())
    names = (x["name"] + " (acceptance assumed)" * ("assumed_tokens" in x) for x in entries)
    axes.set_yticks(range(len(entries)), list(names))
    axes.set_xlim(min(0.5, *shown) / 1.15, max(2, *shown) * 1.15)
    axes.set_ylim(len(entries) - 0.5, -0.5)
    axes.set_xlabel("Time, as a multiple of ours; left is faster")
    figure.legend(loc="outside upper right", ncols=len(sides))
    return figure


def _sweeps(entries: Sequence[Entry]) -> Figure:
    figure = Figure((_WIDTH, 5), layout="constrained")
    for model, (time, memory) in zip(("wan", "qwen"), figure.subplots(2, 2), strict=True):
        series = by_series(x for x in entries if x["series"].startswith(model))
        for (name, rows), colour, marker in zip(series.items(), _COLOURS, _MARKERS, strict=False):
            tokens, style = [x["tokens"] for x in rows], f"-{marker}"
            shares = [floor_share(x) or float("nan") for x in rows]
            sizes = [x["peak_bytes_per_token"] / 1024 for x in rows]
            time.semilogx(tokens, shares, style, color=colour, lw=1, ms=3)
            memory.loglog(tokens, sizes, style, color=colour, lw=1, ms=3, label=name)
        time.set(xlabel="Tokens", ylabel="Floor over our time", ylim=(0, 1.05))
        time.yaxis.set_major_formatter(PercentFormatter(1))
        memory.set(xlabel="Tokens", ylabel="Peak KiB a token")
        if model == "wan":  # Within one power of ten.
            memory.set(yscale="linear", ylim=(0, None))
        for axis in time.xaxis, memory.xaxis, memory.yaxis:
            axis.set_major_formatter(
                FuncFormatter(lambda x, _: f"{x / 1000:g}k" if x >= 1000 else f"{x:g}")
            )
        if series:
            memory.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
