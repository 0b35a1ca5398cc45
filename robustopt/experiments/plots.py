"""Draws a report."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from robustopt.experiments.files import atomic_write
from robustopt.experiments.report import Report, interval

_LOGGED = {"loss": "training loss", "validation": "validation", "radius": "mean sharpness radius"}


def plot(report: Report, path: Path | str) -> None:
    """Save a figure with a panel for each curve of measures, the learning curves and the radius.

    Measures named ``curve=size`` form a curve. Bands are 95% intervals.
    """
    from matplotlib.figure import Figure

    curves: dict[str, dict[float, str]] = defaultdict(dict)
    for name in report.measures:
        if "=" in name:
            curve, size = name.rsplit("=", 1)
            curves[curve][float(size)] = name
    logs = {method: rows for method, rows in report.history.items() if len(rows) > 1}
    columns = [c for c in _LOGGED if any(row.get(c) for rows in logs.values() for row in rows)]
    count = len(curves) + len(columns)
    if not count:
        raise ValueError("There is nothing to plot: no training log and no curve of measures.")
    across = min(count, 3)
    down = -(-count // across)
    figure = Figure((4.2 * across, 3.2 * down + 0.4), layout="constrained")
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    colours = {method: f"C{index}" for index, method in enumerate(report.scores)}

    for panel, (curve, names) in zip(panels, curves.items(), strict=False):
        for method, scores in report.scores.items():
            points = {size: interval(scores[n]) for size, n in names.items() if n in scores}
            if points:
                rises = curve == "sharpness"
                if rises or not curve.startswith("by "):
                    points[0] = (0, 0) if rises else interval(scores[report.measures[0]])
                _band(panel, points, colours[method], method)
        label = "rise in query loss" if curve == "sharpness" else "accuracy, %"
        panel.set(xlabel="distance uphill" if curve == "sharpness" else curve, ylabel=label)
    for panel, column in zip(panels[len(curves) :], columns, strict=True):
        for method, rows in logs.items():
            points = {row["step"]: (row[column], 0) for row in rows if row.get(column) is not None}
            _band(panel, points, colours[method], method)
        panel.set(xlabel="meta-update", ylabel=_LOGGED[column])

    lines = {line.get_label(): line for panel in panels for line in panel.lines}
    figure.legend(
        handles=lines.values(), loc="outside upper center", ncols=2 * across, frameon=False
    )
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=110)


def _band(panel: Any, points: dict[float, Any], colour: str, label: str) -> None:
    sizes = sorted(points)
    mean, half = np.array([points[size] for size in sizes], dtype=float).reshape(-1, 2).T
    panel.plot(sizes, mean, ".-", color=colour, label=label)
    panel.fill_between(sizes, mean - half, mean + half, color=colour, alpha=0.12, linewidth=0)
    panel.spines[["top", "right"]].set_visible(False)
