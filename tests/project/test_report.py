"""The arithmetic behind the tables of the docs."""

import numpy as np
import pytest

from benchmark.report import __main__ as report
from benchmark.report import learning, markdown


def test_an_effect_is_a_weighted_sum_of_interquartile_means():
    """The lowest and the highest quarter do not count, and equal scores leave nothing to resample."""
    assert learning.estimate([np.array([-99, 1, 2, 3, 4, 0, 99, 5.0]), np.full(8, 7.0)], [-1, 1])[0] == 4.5
    assert learning.estimate([np.full(8, 2.0), np.full(8, 7.0)], [-1, 1]) == (5, 5, 5)


def test_a_table_whose_suite_has_no_results_is_one_sentence(monkeypatch, tmp_path):
    monkeypatch.setattr(markdown, "RESULTS", tmp_path)
    with pytest.raises(SystemExit, match="The suite ablations has no results yet"):
        report.main(table="learning.ablations")
