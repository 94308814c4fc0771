"""95% intervals over seeds, and over tasks as in Agarwal et al. 2021, arxiv.org/abs/2108.13264.

A group's scores are a list with one array of seeds for each task. Their lengths may differ.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import stats

RESAMPLES = 1000
BATCH = 100  # resamples at a time, which bounds the memory
Samples = Sequence[float] | Array


class Estimate(NamedTuple):
    """With its 95% interval, which is NaN where one seed cannot give one."""

    value: float
    low: float
    high: float


def around(value: float, error: float, freedom: float) -> Estimate:
    margin = float(stats.t.ppf(0.975, freedom) * error)
    return Estimate(value, value - margin, value + margin)


def half_width(samples: Array) -> Array:
    """Of the Student-t interval of the mean, over the first axis."""
    return stats.t.ppf(0.975, len(samples) - 1) * samples.std(0, ddof=1) / math.sqrt(len(samples))


def mean(samples: Samples) -> Estimate:
    value = float(np.mean(samples))
    margin = float(half_width(np.asarray(samples))) if len(samples) > 1 else math.nan
    return Estimate(value, value - margin, value + margin)


def difference(ours: Samples, theirs: Samples) -> Estimate:
    """Of two means, with Welch's standard error.

    The smaller group gives the degrees of freedom. Welch's own are too many if it is the noisier.
    """
    value = float(np.mean(ours) - np.mean(theirs))
    fewest = min(len(ours), len(theirs))
    if fewest < 2:
        return Estimate(value, math.nan, math.nan)
    return around(
        value, math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in (ours, theirs))), fewest - 1
    )


def trimmed(*tasks: Array, axis: int = -1) -> Array:
    """The mean of the middle half of all runs. Each task weighs the same, whatever its seeds."""
    scores = np.concatenate(tasks, axis)
    weights = np.concatenate(
        [np.full(x.shape[axis], 1 / x.shape[axis] / len(tasks)) for x in tasks]
    )
    order = scores.argsort(axis)
    inside = np.diff(weights[order].cumsum(axis).clip(0.25, 0.75), prepend=0.25)
    return 2 * np.vecdot(np.take_along_axis(scores, order, axis), inside)


def interquartile_mean(scores: Sequence[Array]) -> Estimate:
    """Of scores that are normalised, so that tasks are comparable.

    A stratified bootstrap gives the standard error. Its percentiles are far too narrow at few
    seeds, so the interval is Student's. A bootstrap of n seeds shrinks a mean's error by the root
    of (n - 1) / n. The correction is twice that, because trimming leaves only half of the runs.
    """
    value = float(trimmed(*scores))
    fewest = min(map(len, scores))
    if fewest < 2:
        return Estimate(value, math.nan, math.nan)
    options = dict(n_resamples=RESAMPLES, batch=BATCH, method="percentile", vectorized=True)
    error = stats.bootstrap(scores, trimmed, axis=-1, rng=0, **options).standard_error
    return around(value, error * fewest / (fewest - 1), fewest - 1)


def probability_of_improvement(ours: Sequence[Array], theirs: Sequence[Array]) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half.

    On one task its variance is at most that of as many coin flips as the smaller group has seeds
    (Birnbaum and Klose 1957). So it gets Wilson's interval, which is not empty if we always win.
    """
    pairs = list(zip(ours, theirs, strict=True))
    wins = [stats.rankdata([*x, *y])[: len(x)].mean() - (len(x) + 1) / 2 for x, y in pairs]
    value = float(np.mean([won / len(y) for won, (_, y) in zip(wins, pairs, strict=True)]))
    seeds = np.array([min(len(x), len(y)) for x, y in pairs])
    if seeds.min() < 2:
        return Estimate(value, math.nan, math.nan)
    spread = stats.norm.ppf(0.975) ** 2 * (1 / seeds).sum() / len(pairs) ** 2
    center = (value + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * value * (1 - value) + spread**2 / 4) / (1 + spread)
    return Estimate(value, max(0.0, float(center - margin)), min(1.0, float(center + margin)))
