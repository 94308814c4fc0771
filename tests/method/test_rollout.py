"""What a rollout records, and what crosses an episode boundary."""

import numpy as np
import pytest
import torch
from support import (
    checkpoint,
    logged,
    loss_of,
    make_agent,
    play,
    prepared,
    rollouts,
    train,
    weights,
)


def toy(**kwargs):
    return dict(env_id="Toy-v0", env_kwargs=kwargs)


def test_reset_steps_are_marked_also_across_rollouts(script):
    (first, _), (second, _) = rollouts(script, make_agent(script, num_steps=5, **toy(length=2)), 2)
    assert np.concatenate([first.valid, second.valid])[:, 0].tolist() == [True, True, False] * 3 + [
        True
    ]
    assert np.concatenate([first.time, second.time])[:, 0].tolist() == [0, 1, 2] * 3 + [0]


@pytest.mark.parametrize(
    ("end", "terminated"), [("terminated", True), ("truncated", False), ("both", True)]
)
def test_both_ends_at_once_mean_terminated(script, end, terminated):
    rollout = play(script, make_agent(script, **toy(length=3, end=end)))
    assert rollout.done[2].all()
    assert (rollout.terminated[2] == terminated).all()


def test_the_reset_step_shows_the_final_observation_with_memory_intact(script):
    short, long = (
        play(script, make_agent(script, **toy(length=n, end="truncated"))) for n in (3, 9)
    )
    assert np.array_equal(short.features[3], long.features[3])
    assert not np.allclose(short.features[4], long.features[4])


def test_every_episode_starts_with_a_blank_memory(script):
    rollout = play(script, make_agent(script, env_id="Venture-v0"))
    assert np.array_equal(rollout.features[0], rollout.features[7])
    assert not rollout.context[7].any()


def test_only_a_network_with_a_core_sees_its_last_action(script):
    rollout = play(script, make_agent(script, **toy(length=99)))
    assert rollout.context[1:].tolist() == np.eye(2)[rollout.actions[:-1, :, 0].numpy()].tolist()
    assert not play(script, make_agent(script, core="none", **toy())).context.numel()


@pytest.mark.parametrize("core", ["lstm", "none"])
@pytest.mark.parametrize(
    "settings", [toy(), toy(length=1), toy(length=99, act="matrix"), toy(act="multi_discrete")]
)
def test_the_update_replays_the_acting_log_probabilities(script, core, settings):
    agent, batch = prepared(script, core=core, **settings)
    assert loss_of(script, agent, batch)[1].abs().max() < 1e-4


def test_the_replay_error_stays_small_while_the_statistics_move(script):
    train(script, total_timesteps=500)
    assert max(logged("train/replay_error")) < 1e-4


def test_reset_steps_enter_no_loss(script):
    agent, batch = prepared(script, clip_range_vf=0.2, ent_coef=0.1, **toy())
    reset, spoiled = batch.valid == 0, script.map_fields(torch.clone, batch)
    for x in (*spoiled.observation, spoiled.advantages, spoiled.log_probs, spoiled.returns):
        x[reset] += 3
    assert reset.any()
    assert loss_of(script, agent, batch)[0] == loss_of(script, agent, spoiled)[0]


def test_reset_steps_enter_no_count_and_no_statistic(script):
    summary = train(script, total_timesteps=1, **toy(length=1, offset=7, scale=0))
    saved = checkpoint()["agent"]
    assert summary["global_step"] == saved["observation_encoder.parts.0.stats.count"] == 4 * 16 // 2
    assert saved["return_stats.mean"] == 7


def test_one_hot_parts_are_not_normalised(script):
    agent = make_agent(script, **toy(observe="nested"))
    rollout = play(script, agent)
    rollout.valid[:] = True
    agent.observation_encoder.update(rollout)
    seen = agent.observation_encoder(rollout.observation).numpy()
    z = seen[:, :2]
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[0, 0], [1, 1]], atol=1e-6)
    assert (seen[:, 2:5] == np.eye(3)[rollout.observation[1].ravel().numpy()]).all()
    assert (seen[:, 5:] == rollout.observation[2].reshape(64, 2).numpy()).all()


def test_the_stored_action_is_the_unclipped_sample(script):
    agent = make_agent(script, **toy(act="box"))
    rollout = play(script, agent)
    assert abs(rollout.actions).max() > 1.5
    assert abs(rollout.rewards).max() == 1


@pytest.mark.parametrize("length", [1, 5, 40])
def test_every_episode_is_counted_whole(script, length):
    agent = make_agent(script, **toy(length=length, offset=1, scale=0))
    agent.args.gamma = 0.5
    parts = [script.finished_episodes(rollout) for rollout, _ in rollouts(script, agent, 3)]
    episodes = [
        row for x in parts for row in zip(x.returns, x.discounted_returns, x.lengths, strict=True)
    ]
    assert episodes == [(length, 2 - 2 * 0.5**length, length)] * 4 * (48 // (length + 1))


def test_logged_returns_cover_every_environment(script):
    train(script, env_id="Uneven-v0", num_steps=20, total_timesteps=1)
    assert logged("charts/episodic_return") == pytest.approx([(10 * 1 + 2 * 9) / 12])


def test_logs_cover_every_minibatch_that_was_applied(script):
    records = [dict(clip_fraction=x, replay_error=x) for x in (0, 1, 0, 0)] + [dict(nans=1, infs=0)]
    logs = script.describe_update(records)
    assert (logs["train/clip_fraction"], logs["train/replay_error"], logs["train/minibatches"]) == (
        0.25,
        0,
        5,
    )


@pytest.mark.parametrize(
    ("envs", "steps", "minibatches"), [(2, 16, 8), (1, 1, 1), (1, 1, 4), (3, 1, 3)]
)
def test_tiny_rollouts_train(script, envs, steps, minibatches):
    """With one-step episodes and rollouts, every other update sees nothing but reset steps."""
    sizes = dict(num_envs=envs, num_steps=steps, num_minibatches=minibatches)
    summary = train(script, total_timesteps=8, clip_range_vf=0.2, **sizes, **toy(length=1))
    assert summary["skipped_minibatches"] == 0
    assert weights().isfinite().all()


def test_the_same_seed_gives_the_same_weights(script):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        train(script, seed=seed, run_dir=name)
    assert torch.equal(weights("a"), weights("b"))
    assert not torch.equal(weights("a"), weights("c"))


def test_neighbouring_seeds_and_evaluation_share_no_environment_stream(script, monkeypatch):
    seeds = []
    reset = script.TidyEnv.reset
    monkeypatch.setattr(
        script.TidyEnv,
        "reset",
        lambda self, **kw: seeds.append(kw.get("seed")) or reset(self, **kw),
    )
    for seed in (1, 2):
        train(script, seed=seed, run_dir=str(seed), **toy())
    assert len(set(seeds) - {None}) == 2 * (4 + 4)
