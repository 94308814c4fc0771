"""The figures of the study."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray as Array

from benchmark import study
from benchmark.report import ablations
from benchmark.report.effects import curves, effect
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


def critics() -> Figure:
    """Each change to the main job, over all tasks."""
    figure = panels(2, 5.4)
    for axes, measure in zip(figure.axes, ("final", "learning"), strict=True):
        rows = {arm: effect(arm, measure) for arm in ablations.CHANGES}
        intervals(axes, rows, f"{measure}: points above the main job", 0)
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


def learning() -> Figure:
    arms = study.CRITICS
    found = {task: {arm: curves("critics", task, arm) for arm in arms} for task in study.TASKS}
    return learning_curves(found, 3.8)


def figures() -> dict[str, Figure]:
    return {draw.__name__: draw() for draw in (learning, critics, modes, memory)}
