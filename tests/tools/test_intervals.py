"""Every interval that is called 95% covers the truth in at least 93% of simulated cases."""

import numpy as np
import pytest
from scipy import stats

from distppo_tools.experiments import statistics

pytestmark = pytest.mark.parametrize("seeds", [3, 5, 10])


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


def test_the_mean_and_the_band_of_a_curve(seeds):
    trials = np.random.default_rng(seeds).normal(7, 3, (2000, seeds))
    assert 0.93 <= coverage(map(statistics.mean, trials), 7) < 0.97
    assert 0.93 <= np.mean(abs(trials.mean(1) - 7) <= statistics.half_width(trials.T)) < 0.97


@pytest.mark.parametrize(("std", "other_seeds"), [(1, None), (5, None), (5, 20)])
def test_the_difference(seeds, std, other_seeds):
    rng = np.random.default_rng(seeds)
    pairs = (
        (rng.normal(2, std, seeds), rng.normal(size=other_seeds or seeds)) for _ in range(1500)
    )
    assert 0.93 <= coverage((statistics.difference(*pair) for pair in pairs), 2) < 0.999


@pytest.mark.parametrize(
    ("means", "stds"), [([0, 0], [1, 1]), ([0, 3], [1, 0.2]), ([0, 0.5, 1, 1, 2, 4], [1] * 6)]
)
def test_the_interquartile_mean(seeds, means, stds):
    rng = np.random.default_rng(seeds)
    truth = stats.trim_mean(rng.normal(means, stds, (200_000, len(means))).ravel(), 0.25)
    trials = rng.normal(means, stds, (300, seeds, len(means)))
    estimates = [statistics.interquartile_mean(list(trial.T)) for trial in trials]
    assert coverage(estimates, truth) >= 0.93
    # It is no wider than three times what an oracle, who knows the estimate's spread, would give.
    values, lows, highs = np.transpose(estimates)
    assert np.median(highs - lows) < 3 * 2 * 1.96 * values.std()


@pytest.mark.parametrize("gaps", [[0, 0], [1, 2], [3, 3], [-2, 0, 0, 1, 2, 2]])
def test_the_probability_of_improvement(seeds, gaps):
    rng = np.random.default_rng(seeds)
    ours, theirs = rng.normal(size=(2, 400, len(gaps), seeds))
    estimates = map(statistics.probability_of_improvement, ours + np.array(gaps)[:, None], theirs)
    assert coverage(estimates, stats.norm.cdf(np.array(gaps) / 2**0.5).mean()) >= 0.93
