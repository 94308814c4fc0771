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

CURVE = "charts/episodic_return"
MEASURES: dict[str, Callable[[dict], float]] = {
    "learning": lambda run: area(np.array(run[CURVE]), 0, run["global_step"]),
    "final": lambda run: run["mean"],
    "late rise": lambda run: late_rise(np.array(run[CURVE]), run["global_step"]),
}


def area(curve: Array, start: float, end: float) -> float:
    """The mean of a curve of (step, return) between two steps. It is flat beyond its ends."""
    return float(np.interp(np.linspace(start, end, 101), *curve.T).mean())


def late_rise(curve: Array, steps: float) -> float:
    """How far the last tenth of a run is above the tenth before it."""
    return area(curve, 0.9 * steps, steps) - area(curve, 0.8 * steps, 0.9 * steps)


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
    read = MEASURES.get(measure, lambda run: run[measure])
    return np.array([read(run) for run in runs(suite, task, arm)])


def curves(suite: str, task: str, arm: str) -> list[Array]:
    return [np.array(run[CURVE]) for run in runs(suite, task, arm)]


def points(task: str, arm: str, measure: str) -> Array:
    """A return of the main study, where a random policy has 0 and a good one 100."""
    random, good = study.TASKS[task].random, study.TASKS[task].good
    return 100 * (measured("critics", task, arm, measure) - random) / (good - random)


def effect(arm: str, measure: str, tasks: Iterable[str] = study.TASKS) -> Array:
    """An arm's points less the main job's, seed by seed and averaged over the tasks."""
    gaps = [points(task, arm, measure) - points(task, study.MAIN, measure) for task in tasks]
    return np.mean(gaps, axis=0)
