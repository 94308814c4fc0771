"""Each pitfall of the docs goes the way that they say, also in a shorter run."""

import re

import pytest
from support import ROOT

from benchmark import pitfalls


def both(name, **changes):
    """The first figure, in the right form and in the wrong one."""
    pitfall = pitfalls.PITFALLS[name]
    return [
        pitfalls.measure(pitfall, wrong, 1, **changes)[pitfall.shown[0]] for wrong in (False, True)
    ]


@pytest.mark.parametrize("name", ["shared-anchor", "first-only"])
def test_a_wrong_clip_cuts_gradients_before_anything_has_moved(name):
    right, wrong = both(name, total_timesteps=2000, eval_episodes=1)
    assert right == 0 and wrong > 2


def test_a_width_in_raw_units_cuts_most_gradients():
    right, wrong = both("raw-width", total_timesteps=4000, eval_episodes=1)
    assert wrong > right + 15


def test_scalar_targets_shrink_the_spread():
    right, wrong = both("scalar-targets", total_timesteps=12_000, eval_episodes=1)
    assert wrong < 0.7 * right


def test_cached_states_cannot_learn_what_to_keep():
    right, wrong = both("cached-states")
    assert wrong < 0.3 and right > 0.6


def test_uniform_advantages_need_their_guard():
    right, wrong = both("uniform-advantages", total_timesteps=128, eval_episodes=1)
    assert (right, wrong) == (0, 8)


def test_one_non_finite_ratio_ends_an_unguarded_run():
    pitfall = pitfalls.PITFALLS["non-finite-ratio"]
    right, wrong = (
        pitfalls.measure(pitfall, wrong, 1, total_timesteps=2000, eval_episodes=1)
        for wrong in (0, 1)
    )
    assert right["minibatches with a NaN"] == 4 and right["return"] > 0 and wrong["return"] is None


def test_a_time_limit_taken_for_an_ending_lowers_the_value():
    """1 + 0.9 + ... + 0.9^4 = 4.1, where the endless sum is 10."""
    right, wrong = both(
        "time-limit", total_timesteps=3000, learning_rate=0.01, hidden_size=16, eval_episodes=1
    )
    assert right > 8 and wrong == pytest.approx(4.1, abs=0.5)


def test_the_page_shows_each_patch_and_names_tests_that_exist():
    page = (ROOT / "docs/pitfalls.md").read_text()
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/*.py"))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", page))
    assert all(f"patches.show {name} " in page for name in pitfalls.PITFALLS)


def test_the_command_prints_both_forms(monkeypatch, capsys):
    monkeypatch.setattr(pitfalls, "measure", lambda pitfall, wrong, seed: {"x": 10 * wrong + seed})
    pitfalls.main("time-limit", seeds=2)
    assert "| x | 1, 2 | 11, 12 |" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        pitfalls.main("nope")
