"""Tables of the study. A cell is the mean over seeds, with its 95% Student-t interval."""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray as Array

from benchmark import study
from benchmark.report.effects import effect, measured, points
from benchmark.storage import load
from distppo_tools.experiments import statistics
from distppo_tools.experiments.tables import layout

CHANGES = [arm for arm in study.CRITICS if arm != study.MAIN]


def cell(samples: Array, digits: int = 0, sign: str = "z") -> str:
    return "{} ({} to {})".format(*(f"{x:{sign},.{digits}f}" for x in statistics.mean(samples)))


def change(samples: Array, digits: int = 0) -> str:
    """In bold if the interval leaves out zero."""
    _, low, high = statistics.mean(samples)
    return f"**{cell(samples, digits, '+')}**" if low * high > 0 else cell(samples, digits, "+")


def critics() -> str:
    rows = []
    for arm in study.CRITICS:
        score = statistics.interquartile_mean([points(task, arm, "final") for task in study.TASKS])
        gaps = [change(effect(arm, x), 1) if arm in CHANGES else "" for x in ("final", "learning")]
        rows.append([arm, "{:.0f} ({:.0f} to {:.0f})".format(*score), *gaps])
    return layout(["points", "interquartile mean", "final", "learning"], rows)


def by_task() -> str:
    rows = [
        [
            task,
            cell(points(task, study.MAIN, "final")),
            *(change(effect(arm, "final", [task])) for arm in CHANGES),
        ]
        for task in study.TASKS
    ]
    return layout(["final points", study.MAIN, *CHANGES], rows)


def tasks() -> str:
    rows = []
    for name, task in study.TASKS.items():
        rises = np.concatenate([measured("critics", name, x, "late rise") for x in study.CRITICS])
        rise = 100 * rises.mean() / (task.good - task.random)
        steps = f"{float(task.steps):,.0f}"
        rows.append([name, f"`{task.env_id}`", steps, task.random, task.good, f"{rise:+z.1f}"])
    return layout(["task", "id", "steps", "0 points", "100 points", "late rise"], rows)


def against_first(
    suite: str, task: str, arms: Iterable[str], columns: dict[str, tuple[str, int]]
) -> str:
    """The first arm's figures, and each other's difference from them.

    A column is a measure and its digits.
    """
    first, *others = arms
    base = {name: measured(suite, task, first, measure) for name, (measure, _) in columns.items()}
    rows = [[first, *(cell(base[name], digits) for name, (_, digits) in columns.items())]]
    for arm in others:
        found = (
            change(measured(suite, task, arm, x) - base[name], digits)
            for name, (x, digits) in columns.items()
        )
        rows.append([arm, *found])
    return layout(["", *columns], rows)


def twins() -> str:
    columns = {
        "bias": ("value_bias", 4),
        "root mean square error": ("value_error", 4),
        "final": ("final", 2),
    }
    return against_first("mechanisms", "exact values", study.TWINS, columns)


def clipping() -> str:
    columns = {"learning": ("learning", 0), "final": ("final", 0)}
    return against_first("mechanisms", "overfitting", study.CLIPPING, columns)


def rare_loss() -> str:
    rows = [["the truth", f"{study.RARE_MEAN:.2f}", f"{study.RARE_CVAR:.1f}"]]
    for arm in study.LOSSES:
        tail = (
            ""
            if arm == "scalar"
            else cell(measured("mechanisms", "rare loss", arm, "predicted_cvar"), 1)
        )
        rows.append(
            [arm, cell(measured("mechanisms", "rare loss", arm, "predicted_mean"), 2), tail]
        )
    return layout(["", "predicted mean", "predicted CVaR"], rows)


def modes() -> str:
    rows = [
        [arm, *(cell(measured("modes", task, arm, "final"), 2) for task in study.MEMORY_TASKS)]
        for arm in study.MODES
    ]
    return layout(["", *study.MEMORY_TASKS], rows)


def scaling(key: str, checkpointing: bool) -> dict[int, Array]:
    """For each length of the rollout, the repeated measurements."""
    chosen = [run for run in load("scaling.json")["runs"] if run["checkpointing"] == checkpointing]
    return {
        run["length"]: np.array([x[key] for x in chosen if x["length"] == run["length"]])
        for run in chosen
    }


def memory() -> str:
    plain, saving, before, after = (
        scaling(key, on) for key in ("megabytes", "seconds") for on in (False, True)
    )
    rows = [
        [f"{n:,}", cell(plain[n]), cell(saving[n]), change(100 * (after[n] / before[n] - 1))]
        for n in plain
    ]
    return layout(
        ["steps in a rollout", "MB", "MB with checkpointing", "its time for an update, %"], rows
    )
