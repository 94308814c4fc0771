"""The arithmetic behind the tables of the docs."""

import pytest

from benchmark.report import markdown, risk


@pytest.mark.parametrize(
    ("samples", "cell"), [([1, 2, 3], "2.00 ± 2.48"), ([-0.001], "0.00 (one seed)"), ([], "not run")]
)
def test_an_interval_over_seeds(samples, cell):
    """With three seeds, Student's t is 4.303; the standard error of 1, 2, 3 is 0.577."""
    assert markdown.interval(samples, 2) == cell


def test_only_a_measured_shortfall_is_a_miss():
    assert [markdown.judged("7", True), markdown.judged("7", False)] == ["7", "7 **miss**"]
    assert markdown.judged("not run", False) == "not run"


def test_the_risky_share_counts_every_return_but_1():
    assert risk.risky_share({"counts": [2, 80, 18], "edges": [-10, 0.5, 1.5, 3]}) == pytest.approx(0.2)
