"""Tables of the study. A cell is the mean over seeds, with its 95% Student-t interval."""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray as Array

from benchmark import study
from benchmark.report.effects import effect, measured
from benchmark.storage import load
from distppo_tools.experiments import statistics
from distppo_tools.experiments.tables import layout

CONTRASTS = {
    "two critics, against one": ("two", "one"),
    "clipped, against unclipped": ("clipped", "unclipped"),
    "quantile, against scalar": ("quantile", "scalar"),
    "categorical, against scalar": ("categorical", "scalar"),
    "categorical, against quantile": ("categorical", "quantile"),
}


def cell(samples: Array, digits: int = 0, sign: str = "z") -> str:
    return "{} ({} to {})".format(*(f"{x:{sign},.{digits}f}" for x in statistics.mean(samples)))


def change(samples: Array, digits: int = 0) -> str:
    """In bold if the interval leaves out zero."""
    _, low, high = statistics.mean(samples)
    return f"**{cell(samples, digits, '+')}**" if low * high > 0 else cell(samples, digits, "+")


def critics() -> str:
    rows = [
        [
            name,
            *(change(100 * effect(*pair, measure), 1) for measure in ("learning", "final")),
            change(effect(*pair, "mean error"), 3),
            "" if "scalar" in pair else change(effect(*pair, "tail error"), 3),
            change(100 * np.expm1(effect(*pair, "log seconds"))),
        ]
        for name, pair in CONTRASTS.items()
    ]
    return layout(
        ["", "learning, points", "final, points", "mean error", "tail error", "time, %"], rows
    )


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


def noise() -> str:
    rows = []
    for std in study.NOISES:
        scalar, *others = (
            measured("mechanisms", f"noise {std}", arm, "final") for arm in study.DISTRIBUTIONS
        )
        rows.append([std, cell(scalar), *(change(x - scalar) for x in others)])
    return layout(["std of the noise", *study.DISTRIBUTIONS], rows)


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
    def log_seconds(arm: str) -> Array:
        return np.mean(
            [measured("modes", task, arm, "log seconds") for task in study.MEMORY_TASKS], 0
        )

    rows = [
        [
            arm,
            *(cell(measured("modes", task, arm, "final"), 2) for task in study.MEMORY_TASKS),
            "" if arm == "full" else change(100 * np.expm1(log_seconds(arm) - log_seconds("full"))),
        ]
        for arm in study.MODES
    ]
    return layout(["", *study.MEMORY_TASKS, "time against full, %"], rows)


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
