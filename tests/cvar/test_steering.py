"""Drawing risk parameters, and steering them to the limit."""

import numpy as np
import pytest
from support import checkpoint, logged, quantile, train

from distppo_tools.cvar.constraint import FIRST_AVERSION, MAX_AVERSION, CvarConstraint

BAD, GOOD, RAMP = [-10.0, 1, 2, 3] * 50, [5.0, 6, 7, 8] * 50, list(range(100))
LOSING = dict(
    env_id="Toy-v0", env_kwargs={"length": 1, "offset": -5}, cvar_limit=0.0, cvar_alpha=0.5
)


def update(constraint, returns, progress=0.5, below=None, return_std=30.0):
    constraint.update(returns, return_std, progress, quantile.sample_cvar, below)
    return constraint


def test_the_multiplier_rises_under_violation_and_falls_to_zero_under_slack():
    constraint = CvarConstraint(0.0, 0.25)
    rising = [update(constraint, BAD).multiplier for _ in range(5)]
    assert rising[0] > 0 and (np.diff(rising) > 0).all()
    for _ in range(30):
        update(constraint, GOOD)
    assert constraint.multiplier == constraint.integral == 0


def test_the_multiplier_holds_still_without_enough_finished_episodes():
    constraint = CvarConstraint(0.0, 0.25)
    assert update(constraint, []).multiplier == update(constraint, [-99.0]).multiplier == 0
    assert 0 < update(constraint, BAD).multiplier == update(constraint, []).multiplier


def test_the_multiplier_ignores_the_unit_of_reward():
    large = update(CvarConstraint(1000.0, 0.25), [1000 * x for x in BAD], return_std=30_000.0)
    assert update(CvarConstraint(1.0, 0.25), BAD).multiplier == pytest.approx(large.multiplier)


def test_the_multiplier_rests_where_the_cvar_is_half_an_error_above_the_limit():
    """A tenth of the returns are 0 and the rest 10: the CVaR at 0.25 is 6, with an error of 40 *
    0.3 / 10.
    """
    constraint = CvarConstraint(6 - 1.2 / 2, 0.25, integral=3.0)
    assert update(constraint, [0.0] * 10 + [10.0] * 90).multiplier == pytest.approx(3)


def test_aversion_starts_high_only_if_the_limit_is_missed():
    # The CVaR is 12.
    missed, held = (update(CvarConstraint(limit, 0.25), RAMP) for limit in (20.0, 0.0))
    assert missed.aversion() > FIRST_AVERSION and held.aversion() == 0


@pytest.mark.parametrize(
    ("limit", "progress", "threshold"),
    [
        (2, 0, (2 + 50) / 2),
        (2, 0.25, (26 + 20) / 2),
        (2, 0.5, 20),
        (2, 0.9, 20),
        (30, 0.9, 30),
        (500, 0.9, 50),
    ],
)
def test_the_first_threshold_moves_from_a_guess_to_the_quantile_within_limit_and_mean(
    limit, progress, threshold
):
    assert update(
        CvarConstraint(limit, 0.2), list(range(101)), progress
    ).threshold == pytest.approx(threshold)


@pytest.mark.parametrize(("threshold", "sign"), [(16.0, 1), (25.0, 0), (40.0, -1)])
def test_the_threshold_moves_until_a_share_alpha_falls_below_it(threshold, sign):
    constraint = CvarConstraint(5.0, 0.25, threshold=threshold, spread=1.0, returns=RAMP)
    constraint.steer(
        np.arange(100.0), np.tile([threshold, 9, 1], (100, 1)), 30.0, 0.5, quantile.sample_cvar
    )
    assert np.sign(constraint.threshold - threshold) == sign


@pytest.mark.parametrize(("progress", "gap"), [(0.4, 12.75), (0.6, 0)])
def test_at_the_cap_an_early_threshold_goes_where_a_met_limit_would_have_it(progress, gap):
    """The quantile 24.75 lies 12.75 above the CVaR."""
    constraint = CvarConstraint(20.0, 0.25, integral=0.25 * MAX_AVERSION)
    assert update(constraint, RAMP, progress, below=1.0).threshold == pytest.approx(20 + gap)


def test_one_disaster_does_not_lift_the_threshold_to_the_mean():
    """One return of -400 among 99 of 100 has a std of 49.7, and puts the quantile 100 above the
    CVaR.
    """
    constraint = update(
        CvarConstraint(20.0, 0.05, integral=0.05 * MAX_AVERSION), [-400.0] + [100.0] * 99, 0.4, 1.0
    )
    assert constraint.threshold == pytest.approx(20 + 0.7 * 500 * np.sqrt(0.01 * 0.99))


@pytest.mark.parametrize(("limit", "alike", "neutral"), [(0.0, 0.35, 0.1), (None, 0.0, 0.4)])
def test_other_episodes_share_a_limits_steered_threshold_or_hold_a_frontiers_bold_end(
    limit, alike, neutral
):
    rows = CvarConstraint(limit, 0.1, threshold=77.0).draw(np.random.default_rng(0), 20_000)
    v, k, _ = rows[rows[:, 2] == 0].T
    assert [np.mean(v == 77), np.mean(k == 0)] == pytest.approx([alike, neutral], abs=0.02)


def test_only_steered_episodes_reach_the_highest_aversion():
    _, aversions, steered = (
        CvarConstraint(0.0, 0.1, multiplier=1e6).draw(np.random.default_rng(0), 2000).T
    )
    assert (aversions[steered > 0] == 1000).all() and 90 < aversions[steered == 0].max() <= 100


def test_the_first_candidates_reach_near_the_limit_and_far_above_the_steered_aversion():
    candidates = CvarConstraint(0.0, 0.1, threshold=10.0, multiplier=0.4).candidates(
        np.random.default_rng(0)
    )
    assert (
        candidates[:5] == [[10, 4], [10, 8], [0, 0], [1, 4], [1, 8]] and [10, 64] in candidates[:10]
    )


@pytest.mark.parametrize(("budget", "kept"), [(1e6, 400), (8000, 200), (100, 100)])
def test_a_run_with_few_episodes_steers_by_fewer(budget, kept):
    assert len(CvarConstraint(0.0, 0.05, budget=budget).recent([0.0] * 999, [1.0])) == kept


def test_long_episodes_get_a_ladder_of_aversions_whose_first_rungs_span_it():
    constraint = CvarConstraint(0.0, 0.1, threshold=7.0, length=200)
    v, k = np.transpose(constraint.candidates(np.random.default_rng(0)))
    assert set(v) == {7} and k + 1 == pytest.approx(
        1001 ** (np.array([9, 6, 3, 0, 8, 5, 2, 7, 4, 1]) / 9)
    )


def test_the_method_follows_the_length_of_episodes_slowly_and_only_in_the_first_half():
    constraint = CvarConstraint(0.0, 0.1)
    steps = [
        ([], 0.0, 0),
        ([200] * 3, 0.1, 200),
        ([5], 0.2, 197),
        ([3] * 64, 0.3, 100),
        ([3] * 999, 0.5, 100),
    ]
    for lengths, progress, expected in steps:
        constraint.track_lengths(np.array(lengths), 1000, progress)
        assert constraint.length == pytest.approx(expected) and constraint.long == (expected > 0)
    assert constraint.budget == pytest.approx(10)


def test_a_limit_before_any_episode_has_ended(distributional):
    summary = train(distributional, env_id="Toy-v0", env_kwargs={"length": 99}, cvar_limit=1.0)
    assert set(logged("train/cvar_multiplier")) == {0} and summary["skipped_minibatches"] == 0


def test_a_limit_of_zero_is_a_limit_and_a_resumed_run_steers_on(distributional):
    summary = train(distributional, **LOSING)
    saved = checkpoint()["agent"]["_extra_state"]["constraint"]
    assert summary["eval"]["cvar_limit_met"] is False
    assert (
        saved["multiplier"] == pytest.approx(logged("train/cvar_multiplier")[-1])
        and saved["multiplier"] > 0
    )
    distributional.train(
        distributional.saved_args("run", resume=True, total_timesteps=summary["global_step"] + 1)
    )
    assert checkpoint()["agent"]["_extra_state"]["constraint"]["integral"] > saved["integral"]
