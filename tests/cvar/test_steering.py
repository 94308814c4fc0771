"""Drawing risk parameters, and steering them to the limit."""

import numpy as np
import pytest
from support import checkpoint, logged, quantile, train

from distppo_tools.cvar.constraint import CvarConstraint

BAD, GOOD, RAMP = [-10.0, 1, 2, 3] * 50, [5.0, 6, 7, 8] * 50, list(range(100))
LOSING = dict(
    env_id="Toy-v0", env_kwargs={"length": 1, "offset": -5}, cvar_limit=0.0, cvar_alpha=0.5
)


def update(constraint, returns, below=None, return_std=30.0):
    constraint.update(returns, return_std, quantile.sample_cvar, below)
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
    assert missed.aversion() > 10 and held.aversion() == 0


@pytest.mark.parametrize(("limit", "threshold"), [(2, 26), (30, 40), (500, 50)])
def test_the_first_threshold_is_halfway_from_the_limit_to_the_mean_and_never_above(
    limit, threshold
):
    assert update(CvarConstraint(limit, 0.2), list(range(101))).threshold == threshold


@pytest.mark.parametrize(("limit", "lowest"), [(20.0, 20), (500.0, 49.5)])
def test_the_threshold_stays_above_the_limit_unless_that_is_above_the_mean(limit, lowest):
    assert update(CvarConstraint(limit, 0.25), RAMP, below=1.0).threshold == lowest


@pytest.mark.parametrize(("threshold", "sign"), [(16.0, 1), (25.0, 0), (40.0, -1)])
def test_the_threshold_moves_until_a_share_alpha_falls_below_it(threshold, sign):
    constraint = CvarConstraint(5.0, 0.25, threshold=threshold, spread=1.0, returns=RAMP)
    constraint.steer(
        np.arange(100.0), np.tile([threshold, 9, 1], (100, 1)), 30.0, quantile.sample_cvar
    )
    assert np.sign(constraint.threshold - threshold) == sign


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


def test_the_first_candidates_reach_near_the_limit_and_far_from_the_steered_aversion():
    constraint = CvarConstraint(0.0, 0.1, threshold=10.0, multiplier=6.4)
    candidates = constraint.candidates(np.random.default_rng(0))
    assert candidates[:3] == [[10, 64], [10, 256], [0, 0]]
    assert all(pair in candidates[:10] for pair in ([10, 1], [10, 1000], [1, 64]))


@pytest.mark.parametrize(("length", "new", "kept"), [(9, 1, 400), (200, 1, 100), (9, 500, 500)])
def test_steering_looks_at_a_tail_or_two_and_at_all_new_episodes(length, new, kept):
    assert len(CvarConstraint(0.0, 0.05, length=length).recent([0.0] * 999, [1.0] * new)) == kept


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
