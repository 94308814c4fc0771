"""The figures of the study."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray as Array

from benchmark import study
from benchmark.report import ablations
from benchmark.report.effects import curves, effect, measured
from distppo_tools.experiments import statistics
from distppo_tools.experiments.plots import learning_curves, panels


def intervals(axes: Axes, rows: dict[str, Array], title: str, mark: float | None = None) -> None:
    """A row for each name: the seeds, and their mean with its 95% interval.

    A line marks zero or the truth.
    """
    for place, samples in enumerate(rows.values()):
        mean, low, _ = statistics.mean(samples)
        axes.scatter(samples, np.full(len(samples), place), 8, "gray", alpha=0.4)
        axes.errorbar(mean, place, xerr=mean - low, marker="o", color="C0", capsize=3)
    if mark is not None:
        axes.axvline(mark, color="black", linewidth=0.8)
    axes.set(
        xlabel=title, yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5)
    )


def by_task(axes: Axes, word: str, baseline: str) -> None:
    rows = {task: 100 * effect(word, baseline, "learning", [task]) for task in study.TASKS}
    intervals(axes, rows, f"{word} less {baseline}: points of learning", 0)


def by_arm(task: str, arms: Iterable[str], measure: str) -> dict[str, Array]:
    return {arm: measured("mechanisms", task, arm, measure) for arm in arms}


def twins() -> Figure:
    left, right = (figure := panels(2)).axes
    by_task(left, "two", "one")
    intervals(
        right, by_arm("exact values", study.TWINS, "value_bias"), "predicted less exact value", 0
    )
    return figure


def clipping() -> Figure:
    left, right = (figure := panels(2, 5.4)).axes
    by_task(left, "clipped", "unclipped")
    intervals(
        right, by_arm("overfitting", study.CLIPPING, "final"), "final return on noisy CartPole"
    )
    return figure


def distribution() -> Figure:
    left, middle, right = (figure := panels(3, 4.2)).axes
    by_task(left, "quantile", "scalar")
    by_task(middle, "categorical", "scalar")
    tails = by_arm("rare loss", [arm for arm in study.LOSSES if arm != "scalar"], "predicted_cvar")
    intervals(right, tails, "predicted CVaR of a rare loss", study.RARE_CVAR)
    return figure


def modes() -> Figure:
    return learning_curves(
        {x: {arm: curves("modes", x, arm) for arm in study.MODES} for x in study.MEMORY_TASKS}, 3.8
    )


def memory() -> Figure:
    (axes,) = (figure := panels(1, 6)).axes
    for checkpointing, label in (False, "plain"), (True, "--gradient-checkpointing"):
        found = ablations.scaling("megabytes", checkpointing)
        means, lows, _ = np.transpose([statistics.mean(x) for x in found.values()])
        axes.errorbar(list(found), means, means - lows, marker="o", capsize=3, label=label)
    axes.set(xlabel="steps in a rollout", ylabel="peak memory, MB")
    axes.legend(frameon=False)
    return figure


def scripts(*kinds: str) -> Figure:
    """Twin clipped critics on the six quick tasks."""
    names = {kind: f"{kind} critics" for kind in kinds}
    found = {
        x: {names[kind]: curves("critics", x, f"{kind} two clipped") for kind in kinds}
        for x in study.TASKS
    }
    return learning_curves(found, 3.8)


def figures() -> dict[str, Figure]:
    pages = {"curves": scripts(*study.KINDS)}
    return pages | {
        draw.__name__: draw() for draw in (twins, clipping, distribution, modes, memory)
    }
