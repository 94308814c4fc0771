"""Correlated action noise in slow systems, and the number of environments."""

import numpy as np
import pytest
from support import (
    checkpoint,
    fresh_agent,
    play,
    quantile,
    rollouts,
    train,
)

SLOW = dict(env_id="MountainCarContinuous-v0", core="none", num_envs=16)


def unit_noise(rollout):
    return (rollout.actions - rollout.outputs)[..., 0] / 0.6


def autocorrelation(x):
    return (x[1:] * x[:-1]).mean() / (x**2).mean()


def test_every_second_environment_gets_correlated_noise_of_the_same_size(script):
    agent = fresh_agent(script, **SLOW | dict(num_envs=128, num_steps=100))
    agent.noise_correlation = 0.8
    noise = unit_noise(play(script, agent))
    assert autocorrelation(noise[:, ::2]) == pytest.approx(0.8, abs=0.03)
    assert autocorrelation(noise[:, 1::2]) == pytest.approx(0, abs=0.04)
    assert [noise[:, ::2].std(), noise[:, 1::2].std()] == pytest.approx([1, 1], abs=0.06)


def test_an_evaluation_and_a_new_episode_get_fresh_noise(script):
    for kwargs, evaluating in [({}, True), ({"max_episode_steps": 1}, False)]:
        agent = fresh_agent(script, **SLOW | dict(num_envs=64, env_kwargs=kwargs))
        agent.noise_correlation = 0.99
        rollout = play(script, agent, evaluating=evaluating)
        assert autocorrelation(unit_noise(rollout)[rollout.valid[:, 0], ::2]) == pytest.approx(0, abs=0.1)


def test_the_network_is_not_shown_the_correlated_noise(script):
    agent = fresh_agent(script, **SLOW | dict(core="lstm", num_envs=64))
    agent.noise_correlation = 0.99
    assert autocorrelation(play(script, agent).last_action[:, ::2]) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "turn", "step", "expected"),
    [
        (SLOW, 0.1, 0, np.cos(0.1) ** 4),
        (SLOW, 0.4, 0, 0),
        (SLOW, 0.0, 0, 0),
        (SLOW, 0.1, 100_000, 0),
        (dict(num_envs=16), 0.1, 0, 0),
    ],
    ids=["slow", "fast", "constant", "second half", "discrete"],
)
def test_the_correlation_follows_the_features(script, settings, turn, step, expected):
    """Features that turn by an angle in each step have its cosine as their autocorrelation."""
    agent = fresh_agent(script, **settings)
    rollout = play(script, agent)
    phases = turn * (np.arange(64)[:, None, None] + np.arange(16)[:, None] * 2 * np.pi / 16 / (turn or 1))
    rollout.features[:] = 3 + np.cos(phases)
    agent.global_step = step
    agent.after_update(rollout, script.finished_episodes(rollout, 0.99))
    assert agent.noise_correlation == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("limit", "expected"), [(None, 0.95), (0.0, 0.0)])
def test_a_slow_task_is_found_to_be_slow_but_a_cvar_limit_stays_on_policy(limit, expected):
    agent = fresh_agent(quantile, **SLOW, cvar_limit=limit)
    for _ in range(2):  # the first rollout has no input statistics
        rollout, _ = rollouts(quantile, agent, 3)[-1]
        agent.after_update(rollout, quantile.finished_episodes(rollout, 1))
    assert agent.noise_correlation == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 32),
        ({"total_timesteps": 1e5}, 16),
        ({"num_steps": 128}, 16),
        ({"env_id": "Pendulum-v1"}, 16),
        ({"env_id": "Pendulum-v1", "total_timesteps": 1e6}, 32),
        ({"env_id": "Pendulum-v1", "num_envs": 32}, 32),
    ],
)
def test_short_runs_get_fewer_environments(script, settings, expected):
    assert fresh_agent(script, **settings).args.num_envs == expected


def test_a_run_that_is_extended_keeps_its_environments(script):
    train(script, num_envs=None, num_steps=1, total_timesteps=16)
    script.train(script.saved_args("run", resume=True, total_timesteps=1e6), lambda *_: True)
    assert checkpoint()["args"]["num_envs"] == 16
