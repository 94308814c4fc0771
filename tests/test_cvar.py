"""CVaR, the tail advantage and the multiplier."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import checkpoint, first_state, gradient, logged, make_agent, make_batch, rollouts, train

from benchmark.envs.exact import HiddenLuck, OneBet, Venture
from benchmark.optimum import best_mean

BAD, GOOD = [-10.0, 1, 2, 3] * 50, [5.0, 6, 7, 8] * 50


@pytest.mark.parametrize(("alpha", "expected"), [(0.01, 1), (0.25, 1), (0.3, (0.25 + 0.1) / 0.3), (0.5, 1.5), (1, 4)])
def test_cvar_of_samples_and_of_crossed_quantiles(distributional, alpha, expected):
    values = np.array([3.0, 10, 1, 2])
    assert distributional.sample_cvar(values, alpha)[0] == pytest.approx(expected)
    assert distributional.Distribution(values[None], np.full((1, 4), 0.25)).cvar(alpha) == pytest.approx([expected])


def test_cvar_of_atoms_is_one_minus_eleven_times_the_risky_share(distributional):
    p = np.linspace(0, 1, 6)
    bet = distributional.Distribution(np.tile([-10.0, 1, 3], (6, 1)), np.stack([0.1 * p, 1 - p, 0.9 * p], -1))
    assert bet.cvar(0.1) == pytest.approx(1 - 11 * p)


@pytest.mark.parametrize("seed", range(5))
def test_cvar_is_the_maximum_of_rockafellar_and_uryasev(distributional, seed):
    rng = np.random.default_rng(seed)
    values, probs, alpha = rng.normal(size=9), rng.dirichlet(np.ones(9)), rng.random()
    expected = max(v - probs @ np.maximum(v - values, 0) / alpha for v in values)
    assert distributional.Distribution(values, probs).cvar(alpha) == pytest.approx(expected)


def test_the_standard_error_is_the_spread_of_repeated_estimates(distributional):
    samples = np.random.default_rng(0).normal(size=(400, 1000))
    cvars, stderrs = np.array([distributional.sample_cvar(row, 0.1) for row in samples]).T
    assert stderrs.mean() == pytest.approx(cvars.std(), rel=0.1)


@pytest.mark.parametrize(("lam", "first"), [(0, -1 + 2), (1, -5 + 2)])
def test_tail_advantages_of_a_two_step_episode(distributional, lam, first):
    """Threshold 2, alpha 0.5, gamma 0.5, rewards 1 and -3; the critic says 0 or 4. Tail values: -2, -1, and -5."""
    so_far, discount, ended = np.array([[0], [1], [-0.5]]), np.array([[1], [0.5], [0.25]]), np.array([[False], [True]])
    critic = distributional.Distribution(np.tile([0.0, 4], (3, 1, 1)), np.full((3, 1, 2), 0.5))
    rollout = SimpleNamespace(so_far=so_far, discount=discount, ended=ended)
    assert distributional.tail_advantages(rollout, critic, 2.0, 0.5, lam).ravel().tolist() == [first, (-5 + 1) / 0.5]


def test_the_mix_adds_the_tail_advantage_in_the_multipliers_proportion(distributional):
    """One step that ends at -1, where the critic expected 2. Below a threshold of 2, at alpha 0.5, that costs 6."""
    rollout = SimpleNamespace(so_far=np.array([[0.0], [-1]]), discount=np.ones((2, 1)), ended=np.array([[True]]))
    critic = distributional.Distribution(np.full((2, 1, 1), 2.0), np.ones((2, 1, 1)))
    constraint = distributional.CvarConstraint(0.0, 0.5)
    constraint.threshold, constraint.multiplier = 2.0, 3.0
    assert constraint.mix(np.array([[-3.0]]), rollout, critic, 0.9).item() == (-3 + 3 * -6) / 4


def test_the_limit_acts_on_the_policy_and_not_on_the_critics(distributional):
    results = []
    for multiplier in (0.0, 3.0):
        agent = make_agent(distributional, env_id="Venture-v0", cvar_limit=0.0)
        (rollout,), constraint = rollouts(distributional, agent), distributional.CvarConstraint(0.0, 0.2)
        constraint.multiplier = multiplier
        batch = make_batch(distributional, agent, rollout, constraint)
        loss, terms = distributional.ppo_loss(agent, batch, first_state(rollout))
        results.append((gradient(loss, agent.actor), gradient(loss, agent.critics), terms["value"]))
    free, limited = results
    assert not torch.allclose(free[0], limited[0], atol=1e-3)
    assert torch.equal(free[1], limited[1]) and torch.equal(free[2], limited[2])


def test_the_multiplier_rises_under_violation_and_falls_to_zero_under_slack(distributional):
    constraint = distributional.CvarConstraint(0.0, 0.25)
    rising = [constraint.update(BAD, 5.0, 0.1)["train/cvar_multiplier"] for _ in range(5)]
    assert rising[0] > 0 and (np.diff(rising) > 0).all()
    for _ in range(30):
        constraint.update(GOOD, 5.0, 0.1)
    assert constraint.multiplier == constraint.integral == 0


def test_the_multiplier_holds_still_without_enough_finished_episodes(distributional):
    constraint = distributional.CvarConstraint(0.0, 0.25)
    assert constraint.update([], 5.0, 0.0) == constraint.update([-99.0], 5.0, 0.0) == {"train/cvar_multiplier": 0}
    multiplier = constraint.update(BAD, 5.0, 0.0)["train/cvar_multiplier"]
    assert constraint.update([], 5.0, 0.0) == {"train/cvar_multiplier": multiplier}


def test_the_multiplier_ignores_the_unit_of_reward(distributional):
    small, large = distributional.CvarConstraint(1.0, 0.25), distributional.CvarConstraint(1000.0, 0.25)
    small.update(BAD, 5.0, 0.5)
    large.update([1000 * x for x in BAD], 5000.0, 0.5)
    assert small.multiplier == pytest.approx(large.multiplier)


def test_a_limit_before_any_episode_has_ended(distributional):
    summary = train(distributional, env_id="Toy-v0", env_kwargs={"length": 99}, cvar_limit=1.0)
    assert set(logged("train/cvar_multiplier")) == {0}
    assert summary["skipped_minibatches"] == 0


def test_a_limit_of_zero_is_a_limit_and_its_multiplier_is_saved_and_resumed(distributional, capsys):
    settings = dict(env_id="Toy-v0", env_kwargs={"length": 1, "offset": -5}, cvar_limit=0.0, cvar_alpha=0.5)
    assert train(distributional, **settings)["eval"]["cvar_limit_met"] is False
    assert "warning: the CVaR limit was not met" in capsys.readouterr().err
    saved = checkpoint()["controller"]
    assert saved["multiplier"] == pytest.approx(logged("train/cvar_multiplier")[-1]) and saved["multiplier"] > 0
    distributional.train(distributional.saved_args("run", resume=True))
    assert checkpoint()["controller"] == saved


def test_the_return_so_far_crosses_rollouts_and_restarts_with_episodes(distributional):
    settings = dict(env_id="Toy-v0", env_kwargs={"length": 3, "offset": 4, "scale": 0}, gamma=0.5, num_steps=2)
    agent = make_agent(distributional, cvar_limit=0.0, **settings)
    agent.return_stats.update(np.array([-2.0, 2]))
    parts = rollouts(distributional, agent, 3)
    assert [part.so_far[:, 0].tolist() for part in parts] == [[0, 4, 6], [6, 7, 0], [0, 4, 6]]
    seen = parts[1].inputs[:, 0, -2 - distributional.NUM_BUMPS : -1]
    np.testing.assert_allclose(seen[:, :-1], distributional.bumps(np.array([6, 7]) / 2), atol=1e-7)
    assert seen[:, -1].tolist() == [0.25, 0.125]


def test_each_bump_peaks_a_third_of_a_standard_deviation_from_the_next(distributional):
    rows = distributional.bumps(np.array([-99, 0, 1 / 3, 4]))
    assert rows.argmax(1).tolist() == [0, 12, 13, 24]
    assert rows[1, 11:14] == pytest.approx([np.exp(-1), 1, np.exp(-1)])


@pytest.mark.parametrize(("progress", "threshold"), [(0, (2 + 50) / 2), (0.25, (26 + 20) / 2), (0.5, 20), (0.9, 20)])
def test_the_threshold_moves_from_a_guess_to_the_quantile(distributional, progress, threshold):
    constraint = distributional.CvarConstraint(2.0, 0.2)
    constraint.update(list(range(101)), 30.0, progress)
    assert constraint.threshold == pytest.approx(threshold)


@pytest.mark.parametrize(("limit", "threshold"), [(30.0, 30), (500.0, 50)])
def test_the_threshold_is_at_least_the_lower_of_the_limit_and_the_mean(distributional, limit, threshold):
    constraint = distributional.CvarConstraint(limit, 0.2)
    constraint.update(list(range(101)), 30.0, 0.9)  # the quantile is 20
    assert constraint.threshold == pytest.approx(threshold)


@pytest.mark.parametrize(
    ("kwargs", "clock"), [({"length": 99, "max_episode_steps": 4}, [0, 0.25, 0.5, 0.75, 1]), ({"length": 4}, [0] * 5)]
)
def test_with_a_limit_the_network_sees_how_much_of_the_time_limit_is_used(distributional, kwargs, clock):
    agent = make_agent(distributional, env_id="Toy-v0", env_kwargs=kwargs, cvar_limit=0.0)
    assert rollouts(distributional, agent)[0].inputs[:10, 0, -1].tolist() == clock * 2


def test_with_a_limit_a_time_limit_is_the_end(distributional):
    settings = dict(gamma=0.9, cvar_limit=0.0, total_timesteps=6000, learning_rate=0.01)
    result = train(distributional, env_id="Endless-v0", num_envs=32, num_steps=6, **settings)["eval"]
    assert result["predicted_mean"] == pytest.approx(4.095, rel=0.03)
    assert result["cvar_limit_met"] is True


@pytest.mark.parametrize(("limit", "mean"), [(-9, 10.2), (-2, 9.547), (0, 8.458), (3, 7.157), (5, 6.386), (6, 6)])
def test_the_exact_optima_of_venture(limit, mean):
    assert best_mean(Venture(), 0.2, limit) == pytest.approx(mean, abs=1e-3)


def test_the_exact_optima_of_the_small_gambles():
    assert best_mean(OneBet(), 0.1, -1.2) == pytest.approx(0.8 * 1 + 0.2 * 1.7)
    assert best_mean(OneBet(), 0.1, 2) is best_mean(HiddenLuck(), 0.25, 0.76) is None
    assert best_mean(HiddenLuck(), 0.25, 0.75) == pytest.approx(1.3125)
    assert best_mean(Venture(3), 0.2, -99, gamma=0.9) == pytest.approx(1.7 * (1 + 0.9 + 0.81))


def test_a_resumed_run_steers_on_from_its_saved_state(distributional):
    train(distributional, env_id="Toy-v0", env_kwargs={"length": 1, "offset": -5}, cvar_limit=0.0, cvar_alpha=0.5)
    saved = checkpoint()
    seen, steps = [], saved["counters"]["global_step"] + 1
    distributional.train(
        distributional.saved_args("run", resume=True, total_timesteps=steps), lambda _, x: seen.append(x)
    )
    assert checkpoint()["controller"]["integral"] > saved["controller"]["integral"]
    assert checkpoint()["controller"]["multiplier"] == seen[-1]["train/cvar_multiplier"]
