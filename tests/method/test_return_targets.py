"""The return scale, the lower critic, SR(lambda), and values that are known exactly."""

import numpy as np
import pytest
import torch
from support import (
    categorical,
    fit_returns,
    logged,
    make_agent,
    means,
    modes,
    quantile,
    rollouts,
    train,
    weights,
)

from distppo_tools.policy import Distribution


def test_running_statistics_equal_those_of_all_samples(script):
    samples, stats = 1e4 + np.random.default_rng(0).normal(size=(100, 3)), script.RunningStats(3)
    for part in np.split(samples, [1, 1, 40]):
        stats.update(torch.tensor(part))
    np.testing.assert_allclose([stats.mean, stats.variance], [samples.mean(0), samples.var(0)])


@pytest.mark.parametrize("script", [quantile, modes])
def test_popart_keeps_predictions_while_the_statistics_move(script):
    agent, features = make_agent(script), torch.randn(5, 16)
    agent.return_stats.update(torch.tensor([-40.0, 90]))
    units, before = agent.units(), means(agent, features)
    script.make_targets(agent, *rollouts(script, agent)[0])
    assert agent.units()[1] != pytest.approx(units[1], rel=0.1)
    np.testing.assert_allclose(means(agent, features), before, atol=1e-3)


def test_categorical_popart_keeps_a_smooth_prediction():
    """A fresh critic predicts N(0, 1), which is N(10, 2^2) in the old units."""
    critics = categorical.Critics(categorical.Args(hidden_size=4))
    for head in critics.heads:
        head[-1].weight.data.zero_()
    with torch.no_grad():
        categorical.move_support(
            critics, (10.0, 2.0), (10.7, 2.5), torch.zeros(1), torch.ones(1, 4)
        )
    probs = critics(torch.randn(4)).softmax(-1).detach().numpy()
    moved = Distribution(10.7 + 2.5 * critics.atoms.numpy(), probs)
    np.testing.assert_allclose([moved.mean(), moved.std()], [[10, 10], [2, 2]], atol=0.01)


def test_an_untrained_critic_bootstraps_from_zero_and_is_not_rescaled(script):
    agent = make_agent(script)
    ((rollout, last),), before = rollouts(script, agent), agent.critics.heads[0][-1].weight.clone()
    assert not means(agent, rollout.features).any()
    script.make_targets(agent, rollout, last)
    assert torch.equal(agent.critics.heads[0][-1].weight, before)


def test_the_prediction_is_all_of_the_lower_critics(script):
    agent, features = make_agent(script), torch.randn(40, 16)
    fit_returns(agent, 10, 2)
    values, probs = agent.critics(features).detach(), torch.full((40, 2, 32), 1 / 32)
    if script is categorical:
        values, probs = agent.critics.atoms.expand_as(values), values.softmax(-1)
    both = values if script is modes else (values * probs).sum(-1)
    np.testing.assert_allclose(means(agent, features), 10 + 2 * both.amin(-1), rtol=1e-5)
    if script is not modes:
        lower = range(40), both.argmin(-1)
        np.testing.assert_allclose(
            agent.predict(features), [10 + 2 * values[lower], probs[lower]], atol=1e-5
        )


def test_particles_at_termination_truncation_and_the_rollouts_end(distributional):
    """Three environments: terminated at step 0, truncated at step 0, and running on.

    With lambda 1, none is swapped.
    """
    draws = np.array([0.0, 10, 100])[:, None, None] * np.ones((3, 3, 1)) * [1, 2]
    terminal, done = np.array([[1, 0, 0], [0, 0, 0]], bool), np.array([[1, 1, 0], [0, 0, 0]], bool)
    particles = distributional.sample_replacement(
        *map(torch.tensor, (np.ones((2, 3)), draws, terminal, done)), 0.5, 1.0
    )
    assert particles[0].tolist() == [[1, 1], [6, 11], [1.5 + 25, 1.5 + 50]]


def test_the_mean_of_many_particles_is_the_lambda_return(distributional):
    rng = np.random.default_rng(0)
    rewards, values, done = (
        rng.normal(size=(12, 2)),
        rng.normal(size=(13, 2)),
        rng.random((12, 2)) < 0.2,
    )
    terminal, draws = done & [True, False], values[..., None] + rng.normal(size=(13, 2, 20_000))
    particles = distributional.sample_replacement(
        *map(torch.tensor, (rewards, draws, terminal, done)), 0.9, 0.7
    )
    expected = values[:-1] + distributional.gae(rewards, values, terminal, done, 0.9, 0.7)
    np.testing.assert_allclose(particles.mean(-1), expected, atol=0.05)


def test_particles_keep_the_spread_of_the_return(distributional):
    """Forty N(0, 1) rewards and an exact critic: std sqrt(40), where the lambda-return's is 3.2."""
    rng, done = np.random.default_rng(0), np.broadcast_to(np.arange(40)[:, None] == 39, (40, 4000))
    draws = np.sqrt(np.arange(40, -1, -1))[:, None, None] * rng.normal(size=(41, 4000, 2))
    particles = distributional.sample_replacement(
        *map(torch.tensor, (rng.normal(size=(40, 4000)), draws, done, done)), 1.0, 0.95
    )
    assert particles[0].std() == pytest.approx(40**0.5, rel=0.04)


def test_draws_follow_the_probabilities(distributional, monkeypatch):
    agent, draws = make_agent(distributional, num_envs=128), []
    predicted = [torch.tensor(x).double().expand(17, 128, 2) for x in ([3.0, 7], [0.9, 0.1])]
    monkeypatch.setattr(agent, "predict", lambda features: predicted)
    monkeypatch.setattr(
        distributional, "sample_replacement", lambda _, x, *rest: draws.append(x) or x[:-1]
    )
    distributional.make_targets(agent, *rollouts(distributional, agent)[0])
    assert draws[0].mean() == pytest.approx(3.4, abs=0.05)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_unit_of_reward_changes_nothing(script, scale):
    """Powers of two scale a float exactly, so any difference would be an absolute epsilon."""
    for name, factor in {"plain": 1, "scaled": scale}.items():
        train(
            script, env_id="Toy-v0", env_kwargs={"scale": factor}, clip_range_vf=0.01, run_dir=name
        )
    assert torch.equal(weights("plain"), weights("scaled"))
    assert logged("train/vf_clip_fraction", "plain") == logged("train/vf_clip_fraction", "scaled")
    assert logged("charts/episodic_return", "scaled") == [
        scale * x for x in logged("charts/episodic_return", "plain")
    ]


@pytest.mark.parametrize("reward", [0, 3])
def test_returns_without_spread_are_predicted(script, reward):
    summary = train(script, env_id="Toy-v0", env_kwargs={"length": 1, "scale": 0, "offset": reward})
    assert summary["skipped_minibatches"] == 0
    assert summary["eval"]["predicted_mean"] == pytest.approx(reward, abs=1e-4)


def test_a_difference_of_1_is_learned_beside_10_000(script):
    kwargs = {"length": 1, "offset": 1e4}
    summary = train(
        script, env_id="Toy-v0", env_kwargs=kwargs, total_timesteps=800, learning_rate=0.01
    )
    assert summary["eval"]["mean"] == 10_001


@pytest.mark.parametrize(
    ("script", "bootstrap", "value"),
    [*((x, True, 10) for x in (quantile, categorical, modes)), (modes, False, 4.095)],
)
def test_the_value_of_an_endless_stream(script, bootstrap, value):
    """Without the bootstrap, it is 1 + 0.9 + ... + 0.9^4."""
    settings = dict(
        gamma=0.9, bootstrap_truncation=bootstrap, num_steps=24, num_minibatches=1, update_epochs=4
    )
    summary = train(
        script, env_id="Endless-v0", total_timesteps=6400, learning_rate=0.02, **settings
    )
    assert summary["eval"]["predicted_mean"] == pytest.approx(value, rel=0.03)


def test_the_spread_and_tail_of_pure_noise(distributional):
    """Four N(0, 1) rewards: std 2, and CVaR at 0.1 of -1.755 * 2."""
    settings = dict(gamma=1.0, cvar_alpha=0.1, total_timesteps=30_000, learning_rate=0.01)
    settings |= dict(core="none", num_envs=64, num_steps=10)
    result = train(distributional, env_id="Noise-v0", env_kwargs={"length": 4}, **settings)["eval"]
    assert (result["predicted_std"], result["predicted_cvar"]) == pytest.approx((2, -3.51), rel=0.1)
