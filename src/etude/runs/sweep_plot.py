"""A sweep's plot: each setting's mean over steps, and its last score with each seed's."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from etude.runs.sweep_table import label_of
from etude.system.files import atomic_write
from etude.system.text import printable

Rows = Sequence[Mapping[str, Any]]


def draw_sweep(path: Path, rows: Rows) -> None:
    measure = " or ".join(dict.fromkeys(row["measure"] for row in rows if row["measure"]))
    with rc_context({"text.parse_math": False}):  # a setting may hold dollar signs
        figure = Figure(figsize=(11, max(4, 0.4 * len(rows))), layout="constrained")
        if any(len(row["curve"]) > 1 for row in rows):
            curves, finals = figure.subplots(1, 2)
            _draw_curves(curves, rows, measure)
        else:
            finals = figure.subplots()
        _draw_finals(finals, rows, measure)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        figure.suptitle("Means over seeds, with 95% intervals")
        with atomic_write(path) as partial:
            figure.savefig(partial, format="png", dpi=130)


def _draw_curves(axes: Axes, rows: Rows, measure: str) -> None:
    for i, row in enumerate(rows):
        steps = [point["step"] for point in row["curve"]]
        axes.plot(steps, [point["mean"] for point in row["curve"]], ".-", color=f"C{i}")
        if row["interval"] and steps:
            low, high = zip(*(point["interval"] for point in row["curve"]), strict=True)
            axes.fill_between(steps, low, high, color=f"C{i}", alpha=0.15, linewidth=0)
    axes.set(xlabel="step", ylabel=measure)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_finals(axes: Axes, rows: Rows, measure: str) -> None:
    labels = []
    for i, row in enumerate(rows):
        scores = [run["score"] for run in row["runs"] if run["score"] is not None]
        axes.plot(scores, [i] * len(scores), "|", color=f"C{i}", markersize=12)
        if row["interval"]:
            axes.hlines(i, *row["interval"], color=f"C{i}")
        if scores:
            axes.plot(row["mean"], i, "o", color=f"C{i}")
        label = textwrap.fill(printable(label_of(row)), 40, max_lines=3)
        labels.append(f"{label} ({row['failed']} failed)" if row["failed"] else label)
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel=f"last {measure}; a tick is one seed", ylim=(len(rows) - 0.5, -0.5))
