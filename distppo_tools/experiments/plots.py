"""Drawing, for comparisons, reports and the project's docs."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy import ndarray as Array

from .statistics import half_width

# A $ in a name is a $, and publishers take the fonts.
PLAIN_TEXT: dict = {"text.parse_math": False, "pdf.fonttype": 42}
MAX_FAINT = 30  # seeds that are drawn one by one; more would only be a blur
Color = str | tuple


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


def draw_seeds(axes: Axes, curves: Sequence[Array], color: Color) -> None:
    """Each seed faintly, and over the steps that all have, their mean with its interval."""
    is_alone = len(curves) == 1
    for curve in curves[:MAX_FAINT]:
        marker = "." if len(curve) == 1 else ""
        width, alpha = (1.5, 1) if is_alone else (0.6, 0.3)
        axes.plot(*curve.T, color=color, marker=marker, linewidth=width, alpha=alpha)
    first = max(curve[0, 0] for curve in curves)
    last = min(curve[-1, 0] for curve in curves)
    if is_alone or first >= last:
        return
    steps = np.linspace(first, last, 200)
    values = np.array([np.interp(steps, curve[:, 0], curve[:, 1]) for curve in curves])
    mean = values.mean(0)
    axes.plot(steps, mean, color=color, linewidth=2)
    limits = axes.dataLim.frozen()
    margin = half_width(values)
    axes.fill_between(steps, mean - margin, mean + margin, color=color, alpha=0.15, linewidth=0)
    axes.dataLim.set(limits)  # few seeds make wide intervals, which must not squash the curves


def learning_curves(
    curves: Mapping[str, Mapping[str, Sequence[Array]]],
    width: float = 4.6,
    xlabel: str = "steps",
    ylabel: str = "return",
) -> Figure:
    """A panel for each title, with each group's seeds. A group has one colour in all panels."""
    names = list(dict.fromkeys(name for groups in curves.values() for name in groups))
    colors: list[Color] = [f"C{i}" for i in range(len(names))]
    if len(names) > 10:
        colors = [colormaps["turbo"](place) for place in np.linspace(0, 1, len(names))]
    figure = panels(len(curves), width)
    for axes, (title, groups) in zip(figure.axes, curves.items(), strict=True):
        axes.set(title=textwrap.fill(title, int(9 * width)), xlabel=xlabel, ylabel=ylabel)
        axes.ticklabel_format(axis="x", scilimits=(-3, 4))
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


def draw_frontier(
    axes: Axes, rows: Sequence[dict[str, float]], label: str | None, color: str
) -> None:
    cvars, means, errors = ([row[key] for row in rows] for key in ("cvar", "mean", "cvar_stderr"))
    axes.errorbar(
        cvars, means, xerr=errors, marker="o", markersize=3, linewidth=1, color=color, label=label
    )
    axes.set(xlabel="CVaR", ylabel="mean return")
