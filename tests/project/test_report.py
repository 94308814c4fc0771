"""The arithmetic behind the tables of the docs."""

import numpy as np
import pytest

from benchmark.report import learning, markdown


@pytest.mark.parametrize(
    ("samples", "cell"), [([1, 2, 3], "2.00 ± 2.48"), ([-0.001], "0.00 (one seed)"), ([], "not run")]
)
def test_an_interval_over_seeds(samples, cell):
    """With three seeds, Student's t is 4.303; the standard error of 1, 2, 3 is 0.577."""
    assert markdown.interval(samples, 2) == cell


def test_an_effect_is_a_weighted_sum_of_interquartile_means():
    """The lowest and the highest quarter do not count, and equal scores leave nothing to resample."""
    assert learning.estimate([np.array([-99, 1, 2, 3, 4, 0, 99, 5.0]), np.full(8, 7.0)], [-1, 1])[0] == 4.5
    assert learning.estimate([np.full(8, 2.0), np.full(8, 7.0)], [-1, 1]) == (5, 5, 5, 0)
