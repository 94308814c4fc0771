"""Correlated action noise, and the number of environments."""

import pytest
import torch
from support import checkpoint, fresh_agent, play, train

SLOW = dict(env_id="MountainCarContinuous-v0", core="none", num_envs=64)


def unit_noise(agent, rollout):
    return (rollout.actions - agent.actor(rollout.features))[..., 0].detach() / 0.6


def autocorrelation(x):
    return float((x[1:] * x[:-1]).mean() / (x**2).mean())


@pytest.mark.parametrize("correlation", [0.0, 0.8])
@pytest.mark.parametrize("progress", [0, 0.9])
def test_all_environments_get_the_same_correlation_throughout(script, correlation, progress):
    agent = fresh_agent(script, **SLOW, num_steps=200, noise_correlation=correlation)
    agent.progress = progress
    rollout = play(script, agent)
    noise = unit_noise(agent, rollout)
    for half in (noise[:, ::2], noise[:, 1::2]):
        assert autocorrelation(half) == pytest.approx(correlation, abs=0.04)
        assert half.std().item() == pytest.approx(1, abs=0.06)
    torch.testing.assert_close(rollout.log_probs, -0.5 * noise**2 - 0.4081, atol=1e-3, rtol=0)


def test_an_evaluation_and_a_new_episode_get_fresh_noise(script):
    for kwargs, evaluating in [({}, True), ({"max_episode_steps": 1}, False)]:
        agent = fresh_agent(script, **SLOW, env_kwargs=kwargs, noise_correlation=0.99)
        rollout = play(script, agent, evaluating=evaluating)
        noise = unit_noise(agent, rollout)[rollout.valid[:, 0]]
        assert autocorrelation(noise) == pytest.approx(0, abs=0.1)


def test_the_network_is_not_shown_the_correlated_noise(script):
    agent = fresh_agent(script, **SLOW | dict(core="lstm"), noise_correlation=0.99)
    assert autocorrelation(play(script, agent).context) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("kwargs", "named"),
    [
        ({"act": "box", "end": "truncated"}, "--noise-correlation"),
        ({"end": "truncated"}, "--ent-coef"),
        ({"act": "box", "end": "truncated", "offset": 1}, None),
        ({"act": "box"}, None),
    ],
)
def test_a_long_search_in_vain_names_the_flag(script, kwargs, named, monkeypatch, capsys):
    monkeypatch.setattr(script, "QUIET_STEPS", 100)
    train(script, env_id="Toy-v0", env_kwargs={"scale": 0} | kwargs, total_timesteps=300)
    assert capsys.readouterr().err.count(named or "no positive reward") == bool(named)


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
