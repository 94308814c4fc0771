"""The study's measures, and their differences between arms.

Each is an array with one number for each seed.
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from numpy import ndarray as Array

from benchmark import study
from benchmark.storage import RESULTS
from benchmark.suites import SUITES

Measure = Callable[[dict], float]
CURVE = "charts/episodic_return"
MEASURES: dict[str, Measure] = {
    "learning": lambda run: np.mean(run[CURVE], 0)[1],
    "final": lambda run: run["mean"],
    "mean error": lambda run: abs(run["predicted_mean"] - run["mean"]) / run["std"],
    "tail error": lambda run: abs(run["predicted_cvar"] - run["cvar"]) / run["std"],
    "seconds": lambda run: run["train_seconds"],
    "log seconds": lambda run: np.log(run["train_seconds"]),
}


@cache
def runs(suite: str, task: str, arm: str) -> list[dict]:
    """In the order of their seeds."""
    found = [job.result(RESULTS / suite) for job in SUITES[suite] if job.case == f"{task}: {arm}"]
    if not (found and all(found)):
        raise SystemExit(
            f"Runs of {task}: {arm} are missing; python -m benchmark.run {suite} makes them."
        )
    return [run for run in found if run]


def measured(suite: str, task: str, arm: str, measure: str) -> Array:
    """A name from MEASURES, or a key of the results."""
    return np.array(
        [
            MEASURES[measure](run) if measure in MEASURES else run[measure]
            for run in runs(suite, task, arm)
        ]
    )


def curves(suite: str, task: str, arm: str) -> list[Array]:
    return [np.array(run[CURVE]) for run in runs(suite, task, arm)]


def level(word: str, measure: str, tasks: Iterable[str]) -> Array:
    """The mean over these tasks and over all critics with this word in their name.

    Returns are normalised.
    """
    found = []
    for task in tasks:
        _, random, good = study.TASKS[task]
        for arm in study.CRITICS:
            if word in arm.split() and not (measure == "tail error" and "scalar" in arm):
                x = measured("critics", task, arm, measure)
                found.append(
                    (x - random) / (good - random) if measure in ("learning", "final") else x
                )
    return np.mean(found, 0)


def effect(word: str, baseline: str, measure: str, tasks: Iterable[str] = ()) -> Array:
    """Errors concern the tasks whose truth is known.

    Arms share their seeds, so the difference is paired.
    """
    tasks = list(tasks) or list(study.KNOWN if "error" in measure else study.TASKS)
    return level(word, measure, tasks) - level(baseline, measure, tasks)
