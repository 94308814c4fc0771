"""Drawing, for comparisons, reports and the project's docs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy import ndarray as Array

from .statistics import half_width

PLAIN_TEXT: Any = {"text.parse_math": False, "pdf.fonttype": 42}  # a $ in a name is a $, and publishers take the fonts


def panels(count: int, width: float = 4.6) -> Figure:
    """So many axes, in rows of up to three."""
    rows = math.ceil(count / 3)
    columns = math.ceil(count / rows)
    figure = Figure((width * columns, 3.2 * rows), layout="constrained")
    for number in range(count):
        figure.add_subplot(rows, columns, number + 1).spines[["top", "right"]].set_visible(False)
    return figure


def thinned(curve: Array, count: int) -> Array:
    """(step, value) rows, averaged down to at most `count`."""
    return np.array([chunk.mean(0) for chunk in np.array_split(curve, min(count, len(curve)))])


def draw_seeds(axes: Axes, curves: Sequence[Array], color: Any) -> None:
    """Each seed faintly, and over the steps that all have, their mean with its interval."""
    curves = [thinned(np.asarray(curve), 60) for curve in curves]
    style: dict[str, Any] = dict(linewidth=1.5) if len(curves) == 1 else dict(linewidth=0.6, alpha=0.3)
    for curve in curves:
        axes.plot(*curve.T, color=color, marker="." * (len(curve) == 1), **style)
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    if len(curves) > 1 and first < last:
        steps = np.linspace(first, last, 60)
        values = np.array([np.interp(steps, *curve.T) for curve in curves])
        axes.plot(steps, values.mean(0), color=color, linewidth=2)
        limits = axes.dataLim.frozen()
        axes.fill_between(steps, *values.mean(0) + np.outer([-1, 1], half_width(values)), color=color, alpha=0.15, lw=0)
        axes.dataLim.set(limits)  # few seeds make wide intervals, which must not squash the curves
    axes.set_xlabel("steps")
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))


def learning_curves(curves: Mapping[str, Mapping[str, Sequence[Array]]], width: float = 4.6) -> Figure:
    """A panel for each title, and in it each group's seeds. A group has the same colour in all panels."""
    names = list(dict.fromkeys(name for groups in curves.values() for name in groups))
    colors = (
        [f"C{i}" for i in range(len(names))] if len(names) <= 10 else colormaps["turbo"](np.linspace(0, 1, len(names)))
    )
    figure = panels(len(curves), width)
    for axes, (title, groups) in zip(figure.axes, curves.items(), strict=True):
        axes.set(title=title, ylabel="return")
        for name, seeds in groups.items():
            if seeds:
                draw_seeds(axes, seeds, colors[names.index(name)])
    labels = [textwrap.fill(name, int(11 * figure.get_figwidth())) for name in names]
    columns = max(1, int(9 * figure.get_figwidth()) // (8 + max(map(len, labels))))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(lines / columns))
    handles = [Line2D([], [], color=color) for color in colors]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def draw_frontier(axes: Axes, rows: Sequence[dict[str, float]], label: str | None, color: str) -> None:
    cvars, means, errors = ([row[key] for row in rows] for key in ("cvar", "mean", "cvar_stderr"))
    axes.errorbar(cvars, means, xerr=errors, marker="o", markersize=3, linewidth=1, color=color, label=label)
    axes.set(xlabel="CVaR", ylabel="mean return")


def calibration(checks: Sequence[Any], levels: Sequence[float], alpha: float) -> Figure:
    figure = panels(2)
    shares, tails = figure.axes
    steps = [check.step for check in checks]
    for index, level in enumerate(levels):
        below, margins = np.array([(check.below[index], check.margins()[index]) for check in checks]).T
        shares.plot(steps, below, marker="o", color=f"C{index}", label=f"{level:.0%} quantile")
        shares.fill_between(steps, (level - margins).clip(min=0), level + margins, color=f"C{index}", alpha=0.15, lw=0)
    shares.set(xlabel="step of the episode", ylabel="share of returns below it")
    tails.plot(steps, [check.predicted_cvar for check in checks], marker="o", label="predicted")
    tails.plot(steps, [check.realised_cvar for check in checks], marker="o", label="realised")
    tails.set(xlabel="step of the episode", ylabel=f"CVaR at {alpha:g} of the return to come")
    for axes in figure.axes:
        axes.legend(frameon=False)
    return figure
