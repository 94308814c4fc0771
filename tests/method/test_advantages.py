"""GAE, advantage normalisation, the policy loss and minibatches."""

import math

import numpy as np
import pytest
import torch
from support import (
    TINY,
    adam,
    fit_returns,
    logged,
    loss_of,
    make_agent,
    make_batch,
    means,
    prepared,
    rollouts,
    train,
    update,
)


def naive_gae(rewards, values, terminal, done, gamma, lam):
    result = np.zeros_like(rewards)
    for start, env in np.ndindex(*rewards.shape):
        for t in range(start, len(rewards)):
            future = 0 if terminal[t, env] else values[t + 1, env]
            result[start, env] += (gamma * lam) ** (t - start) * (
                rewards[t, env] + gamma * future - values[t, env]
            )
            if done[t, env]:
                break
    return result


@pytest.mark.parametrize("seed", range(5))
def test_gae_equals_the_sum_of_td_errors(script, seed):
    rng = np.random.default_rng(seed)
    done = rng.random((20, 3)) < 0.2
    inputs = (
        rng.normal(size=(20, 3)),
        rng.normal(size=(21, 3)),
        done & (rng.random((20, 3)) < 0.5),
        done,
    )
    gamma, lam = rng.random(2)
    np.testing.assert_allclose(
        script.gae(*map(torch.tensor, inputs), gamma, lam),
        naive_gae(*inputs, gamma, lam),
        atol=1e-12,
    )


def test_truncation_bootstraps_and_termination_does_not(script):
    rewards, values = np.array([[1.0, 1], [50, 50]]), np.array([[2.0, 2], [10, 10], [0, 0]])
    terminal, done = (
        np.array([[True, False], [False, False]]),
        np.array([[True, True], [False, False]]),
    )
    assert script.gae(rewards, values, terminal, done, 0.9, 1.0)[0].tolist() == [1 - 2, 1 + 9 - 2]


def test_the_batch_holds_the_advantages_of_the_runs_gamma_and_lambda(script):
    agent = make_agent(
        script,
        gamma=0.8,
        gae_lambda=0.6,
        novelty_coef=0.0,
        env_id="Toy-v0",
        env_kwargs={"end": "truncated"},
    )
    fit_returns(agent, 2, 2)
    ((rollout, last),) = rollouts(script, agent)
    values = means(agent, torch.cat([rollout.features, last[None]]))
    inputs = (x.numpy() for x in (rollout.rewards, values, rollout.terminated, rollout.done))
    expected = naive_gae(*inputs, 0.8, 0.6)[rollout.valid]
    found = make_batch(script, agent, rollout, last).advantages[rollout.valid]
    np.testing.assert_allclose(found, (expected - expected.mean()) / expected.std(), atol=1e-5)


def normalized(script, advantages, valid, return_std):
    inputs = torch.tensor(advantages), torch.tensor(valid), return_std
    return script.normalize_advantages(*inputs, script.RunningStats(), 1).numpy()


def test_advantages_are_normalised_over_real_steps_alone(script):
    result = normalized(script, np.array([1.0, 3, 1000]), np.array([True, True, False]), 1.0)
    assert result.tolist() == [-1, 1, 0]


@pytest.mark.parametrize(
    "advantages", [np.full(100, 0.1, np.float32), np.array([5.0]), np.array([0, 1e-7])]
)
def test_advantages_without_spread_become_zero(script, advantages):
    assert not normalized(script, advantages, np.ones(len(advantages), bool), 1.0).any()


def test_the_guard_is_relative_to_the_return_scale(script):
    result = normalized(script, np.array([0, 1e-9]), np.ones(2, bool), 1e-9)
    assert result == pytest.approx([-1, 1])


def test_uniform_advantages_are_logged(script):
    train(script, env_id="Toy-v0", env_kwargs={"scale": 0})
    assert set(logged("warn/advantages_uniform_skipped_normalization")) == {1}
    assert set(logged("train/advantages_std_raw")) == {0}


def test_clipped_surrogate(script):
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = script.policy_loss(log_ratio, torch.tensor([1.0, -1, 1, -1]), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert log_ratio.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0])


def test_the_logged_kl_and_clip_fraction_count_valid_steps_alone(script):
    agent, batch = prepared(script, env_id="Toy-v0")
    batch.log_probs = batch.log_probs - math.log(2) * (torch.arange(4) == 0)
    *_, logs = loss_of(script, agent, batch)
    assert not batch.valid.all()
    assert [logs["approx_kl"], logs["clip_fraction"]] == pytest.approx(
        [(2 - 1 - math.log(2)) / 4, 1 / 4], abs=1e-5
    )


@pytest.mark.parametrize(("sequences", "minibatches", "sizes"), [(7, 3, [3, 2, 2]), (2, 8, [1, 1])])
def test_every_sequence_is_used_once_in_an_epoch(
    script, sequences, minibatches, sizes, monkeypatch
):
    agent, batch = prepared(
        script, num_envs=sequences, num_minibatches=minibatches, update_epochs=1
    )
    batch.score = torch.arange(sequences).expand(16, -1)
    parts, ppo_loss = [], script.ppo_loss
    monkeypatch.setattr(
        script, "ppo_loss", lambda *given: parts.append(given[1].score[0]) or ppo_loss(*given)
    )
    update(script, agent, adam(agent), batch)
    assert [len(part) for part in parts] == sizes
    assert sorted(torch.cat(parts).tolist()) == list(range(sequences))


def test_target_kl_ends_an_update_at_the_minibatch(script):
    train(script, target_kl=1e-12, run_dir="strict")
    train(script, target_kl=10.0, run_dir="loose")
    assert set(logged("train/minibatches", "strict")) == {1}
    assert set(logged("train/minibatches", "loose")) == {
        TINY["num_minibatches"] * TINY["update_epochs"]
    }


@pytest.mark.parametrize("total", [1, 100, 130])
def test_learning_rate_falls_linearly_and_stays_positive(script, total):
    settings = dict(
        env_id="Toy-v0", env_kwargs={"length": 999}, learning_rate=0.01, eval_episodes=0
    )
    summary = train(script, **settings, total_timesteps=total)
    starts = range(0, total, 64)
    assert summary["global_step"] == 64 * len(starts)
    assert logged("charts/learning_rate") == pytest.approx(
        [0.01 * (1 - start / total) for start in starts]
    )


@pytest.mark.parametrize(("progress", "weight"), [(0, 0.2), (0.25, 0.1), (0.5, 0), (0.9, 0)])
def test_novelty_is_added_to_the_advantages_until_half_of_the_run(script, progress, weight):
    task = dict(env_id="Toy-v0", env_kwargs={"scale": 0}, gamma=0.8, gae_lambda=0.6)
    agent = make_agent(script, **task)
    agent.progress = progress
    ((rollout, last),) = rollouts(script, agent)
    features = torch.cat([rollout.features, last[None]]).double().numpy()
    z = (features - features.mean((0, 1))) / (features.std((0, 1), ddof=1) + 0.01)
    rewards = np.log(1 + (z**2).mean(-1))[1:]
    done = rollout.done.numpy()
    sums = naive_gae(rewards - rewards.mean(), np.zeros((17, 4)), done, done, 0.8, 0.6)
    sums *= rollout.valid.numpy()
    # The task pays nothing, so novelty is all that the advantages hold.
    found = make_batch(script, agent, rollout, last).advantages
    np.testing.assert_allclose(found, weight * (sums - sums.mean()) / sums.std(), atol=1e-3)
