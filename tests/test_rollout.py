"""What a rollout records, and what crosses an episode boundary."""

import numpy as np
import pytest
import torch
from support import checkpoint, first_state, logged, make_agent, make_batch, prepared, rollouts, train, weights


def toy(**kwargs):
    return dict(env_id="Toy-v0", env_kwargs=kwargs)


def test_reset_steps_are_marked_also_across_rollouts(script):
    first, second = rollouts(script, make_agent(script, num_steps=5, **toy(length=2)), 2)
    assert np.concatenate([first.real, second.real])[:, 0].tolist() == [True, True, False] * 3 + [True]
    assert np.concatenate([first.first, second.first])[:, 0].tolist() == [True, False, False] * 3 + [True]


@pytest.mark.parametrize(("end", "terminated"), [("terminated", True), ("truncated", False), ("both", True)])
def test_both_ends_at_once_mean_terminated(script, end, terminated):
    (rollout,) = rollouts(script, make_agent(script, **toy(length=3, end=end)))
    assert rollout.ended[2].all()
    assert (rollout.terminated[2] == terminated).all()


def test_the_reset_step_shows_the_final_observation_with_memory_intact(script):
    short, long = (rollouts(script, make_agent(script, **toy(length=n, end="truncated")))[0] for n in (3, 9))
    assert torch.equal(short.features[3], long.features[3])
    assert not torch.allclose(short.features[4], long.features[4])


def test_every_episode_starts_with_a_blank_memory(script):
    (rollout,) = rollouts(script, make_agent(script, env_id="Venture-v0"))
    assert torch.equal(rollout.features[0], rollout.features[7])
    assert not rollout.inputs[7, :, -2:].any()


def test_only_a_network_with_a_core_sees_its_last_action(script):
    (rollout,) = rollouts(script, make_agent(script, **toy(length=99)))
    assert rollout.inputs[1:, :, 3:].tolist() == rollout.actions[:-1].tolist()
    assert rollouts(script, make_agent(script, core="none", **toy()))[0].inputs.shape[-1] == 3


@pytest.mark.parametrize("core", ["lstm", "none"])
@pytest.mark.parametrize("settings", [toy(), toy(length=1), toy(length=99, act="matrix"), toy(act="multi_discrete")])
def test_the_update_replays_the_acting_log_probabilities(script, core, settings):
    agent, rollout, batch = prepared(script, core=core, **settings)
    assert script.ppo_loss(agent, batch, first_state(rollout))[1]["log_ratio"].abs().max() < 1e-4


def test_the_replay_error_stays_small_while_the_statistics_move(script):
    train(script, total_timesteps=500)
    assert max(logged("train/replay_error")) < 1e-4


def test_reset_steps_enter_no_loss(script):
    agent, rollout, batch = prepared(script, clip_range_vf=0.2, ent_coef=0.1, **toy())
    reset, spoiled = batch.real == 0, script.Batch(*(x.clone() for x in batch))
    for x in (spoiled.inputs, spoiled.advantages, spoiled.old_log_probs, spoiled.targets):
        x[reset] += 3
    assert reset.any()
    assert (
        script.ppo_loss(agent, batch, first_state(rollout))[0]
        == script.ppo_loss(agent, spoiled, first_state(rollout))[0]
    )


def test_reset_steps_enter_no_count_and_no_statistic(script):
    summary = train(script, total_timesteps=1, **toy(length=1, offset=7, scale=0))
    saved = checkpoint()["agent"]
    assert summary["global_step"] == saved["observation_stats._extra_state"]["count"] == 4 * 16 // 2
    assert saved["return_stats._extra_state"]["mean"] == 7


def test_one_hot_parts_are_not_normalised(script):
    agent = make_agent(script, **toy(observe="nested"))
    observations = rollouts(script, agent)[0].observations.reshape(64, -1)
    agent.observation_stats.update(observations)
    normalised = agent.observation_stats.normalize(observations)
    np.testing.assert_allclose([normalised[:, :2].mean(0), normalised[:, :2].std(0)], [[0, 0], [1, 1]], atol=1e-6)
    assert (normalised[:, 2:] == observations[:, 2:]).all()


def test_the_stored_action_is_the_unclipped_sample(script):
    agent = make_agent(script, **toy(act="box"))
    (rollout,) = rollouts(script, agent)
    assert make_batch(script, agent, rollout).actions.abs().max() > 1.5
    assert np.abs(rollout.rewards).max() == 1


@pytest.mark.parametrize("length", [1, 5, 40])
def test_every_episode_is_counted_whole(script, length):
    agent = make_agent(script, gamma=0.5, **toy(length=length, offset=1, scale=0))
    episodes = [episode for rollout in rollouts(script, agent, 3) for episode in rollout.episodes]
    assert len(episodes) == 4 * (49 // (length + 1))
    assert {episode[1:4] for episode in episodes} == {(length, 2 - 2 * 0.5**length, length)}


def test_logged_returns_cover_every_environment(script):
    train(script, env_id="Uneven-v0", num_steps=20, total_timesteps=1)
    assert logged("charts/episodic_return") == pytest.approx([(10 * 1 + 2 * 9) / 12])


def test_logged_clip_fractions_cover_every_minibatch(script):
    agent, rollout, batch = prepared(script, **toy(length=99))
    record = script.ppo_loss(agent, batch, first_state(rollout))[1]
    record |= dict(norm=torch.tensor(1.0), core_norm=torch.tensor(1.0), skipped=torch.tensor(False))
    clipped = record | dict(log_ratio=torch.ones(64), moved=torch.ones(64, 2))
    logs = script.describe_update([record, clipped, record, record], agent.args)
    assert logs["train/clip_fraction"] == logs["train/vf_clip_fraction"] == 0.25


@pytest.mark.parametrize(("envs", "steps", "minibatches"), [(2, 16, 8), (1, 1, 1), (1, 1, 4), (3, 1, 3)])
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
    monkeypatch.setattr(script.Tidy, "reset", lambda self, **kw: seeds.append(kw.get("seed")) or self.env.reset(**kw))
    for seed in (1, 2):
        train(script, seed=seed, run_dir=str(seed), **toy())
    assert len(set(seeds) - {None}) == 2 * (4 + 4)
