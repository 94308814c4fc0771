"""Intervals over seeds, and over several tasks as in Agarwal et al. 2021, arxiv.org/abs/2108.13264.

A group's scores are a list with one array of seeds for each task. Tasks may differ in their number of seeds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    """With its 95% interval, which is NaN where one seed cannot give one."""

    value: float
    low: float
    high: float


def half_width(samples: Any) -> Any:
    """Of the 95% Student-t interval of the mean, over the first axis. At few seeds, a bootstrap would be too narrow."""
    return stats.t.ppf(0.975, len(samples) - 1) * np.std(samples, axis=0, ddof=1) / np.sqrt(len(samples))


def mean(samples: Sequence[float] | Array) -> Estimate:
    value = float(np.mean(samples))
    margin = float(half_width(samples)) if len(samples) > 1 else math.nan
    return Estimate(value, value - margin, value + margin)


def bootstrap(statistic: Callable[[list[Array]], Array], strata: Sequence[Array]) -> Estimate:
    """A stratified bootstrap: each array is resampled on its own. `statistic` reduces their last axes."""
    value = float(statistic(list(strata)))
    if min(map(len, strata)) < 2:
        return Estimate(value, math.nan, math.nan)
    rng = np.random.default_rng(0)
    drawn = statistic([rng.choice(seeds, (RESAMPLES, len(seeds))) for seeds in strata])
    return Estimate(value, *np.quantile(drawn, [0.025, 0.975]).tolist())


def trimmed(tasks: list[Array]) -> Array:
    """The mean of the middle half of all runs. Each task weighs the same, however many seeds it has."""
    scores = np.concatenate(tasks, -1)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(tasks)) for x in tasks])
    order = scores.argsort(-1)
    inside = np.diff(weights[order].cumsum(-1).clip(0.25, 0.75), prepend=0.25)
    return 2 * np.vecdot(np.take_along_axis(scores, order, -1), inside)


def interquartile_mean(scores: Sequence[Array]) -> Estimate:
    """The scores must be normalised, so that tasks are comparable."""
    return bootstrap(trimmed, scores)


def probability_of_improvement(ours: Sequence[Array], theirs: Sequence[Array]) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half."""

    def statistic(strata: list[Array]) -> Array:
        pairs = zip(strata[: len(ours)], strata[len(ours) :], strict=True)
        return np.mean([np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs], 0) / 2 + 0.5

    return bootstrap(statistic, [*ours, *theirs])
