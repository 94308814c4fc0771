"""The first edits that anyone makes to a copy take effect, everywhere."""

import copy
import math
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import (
    checkpoint,
    edited,
    gradient,
    logged,
    loss_of,
    make_agent,
    prepared,
    train,
    update,
    weights,
)
from torch import nn, optim

OPTIMISERS = [optim.RMSprop, optim.Adam, optim.AdamW, optim.SGD]


@pytest.mark.parametrize("async_envs", [False, True])
def test_a_reward_wrapper_reaches_training_and_evaluation(script, async_envs, monkeypatch):
    monkeypatch.setattr(
        script, "wrap_env", lambda env, args: gym.wrappers.TransformReward(env, lambda r: 3 * r)
    )
    result = train(script, async_envs=async_envs)["eval"]
    assert result["returns"] == [3 * length for length in result["lengths"]]
    assert logged("charts/episodic_return") == pytest.approx(
        [3 * x for x in logged("charts/episodic_length")]
    )


def test_an_observation_wrapper_reaches_video_and_loading(script, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        script, "wrap_env", lambda env, args: gym.wrappers.FrameStackObservation(env, 2)
    )
    train(script, capture_video=True, total_timesteps=1, env_kwargs={"max_episode_steps": 3})
    assert script.load_policy("run").act(np.zeros((2, 4))) in (0, 1)


def test_an_edit_to_make_env_counts_unless_the_native_form_is_asked_for(script):
    line = "    env = wrap_env(game, args)\n"
    copy = edited(
        script, (line, line + "    env = gym.wrappers.TransformReward(env, lambda r: 2 * r)\n")
    )
    for native, factor in (False, 2), (True, 1):
        result = train(copy, native_envs=native, run_dir=str(native))["eval"]
        assert result["returns"] == [factor * length for length in result["lengths"]]


@pytest.mark.parametrize(
    ("observe", "shapes"),
    [
        ("matrix", [(2, 3)]),
        ("image", [(6, 6, 3)]),
        ("scalar", [(1,)]),
        ("nested", [(2,), (3,), (2,)]),
    ],
)
def test_an_encoder_gets_its_part_in_its_own_shape_and_is_trained(
    script, observe, shapes, monkeypatch
):
    seen = []

    def make_encoder(space, args):
        encoder = nn.Sequential(nn.Flatten(), nn.Linear(gym.spaces.flatdim(space), 7))
        encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
        return encoder

    monkeypatch.setattr(script, "make_encoder", make_encoder)
    agent, batch = prepared(script, env_id="Toy-v0", env_kwargs={"observe": observe})
    loss, log_ratio, _ = loss_of(script, agent, batch)
    # A blank pass, two rollouts with their bootstraps, and the replay.
    assert seen == shapes * (1 + 2 * 17 + 1)
    assert all(gradient(loss, part).any() for part in agent.observation_encoder.parts)
    assert log_ratio.abs().max() < 1e-4


@pytest.mark.parametrize(("logits", "total"), [([0, 30], 5), ([30, 0], 0)])
def test_a_change_of_the_policy_holds_for_acting_and_learning(script, logits, total, monkeypatch):
    monkeypatch.setattr(
        script.Agent, "policy", lambda self, x, masks: self.actor(x) + torch.tensor(logits)
    )
    assert train(script, env_id="Toy-v0")["eval"]["returns"] == [total] * 4
    assert script.load_policy("run").act(np.zeros(3)) == total / 5
    assert max(logged("train/replay_error")) < 1e-4 and max(logged("train/entropy")) < 1e-6


def test_a_change_of_the_logits_while_acting_shows_as_replay_error(script):
    """Odds of 11 to 1 make the rare action six times less likely than the fresh, even policy has
    it.
    """
    line = "outputs = agent.policy(features, self.allowed)"
    train(
        edited(script, (line, line.replace("= ", "= torch.tensor([0, math.log(11)]) + "))),
        total_timesteps=1,
        num_envs=16,
    )
    assert logged("train/replay_error") == pytest.approx([math.log(6)], abs=0.05)


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_any_optimiser_trains_and_resumes(script, kind, monkeypatch):
    monkeypatch.setattr(script, "make_optimizer", lambda agent: kind(agent.parameters(), 0.01))
    train(script, total_timesteps=1, eval_episodes=0)
    before = weights()
    script.train(script.saved_args("run", resume=True, total_timesteps=100))
    assert weights().isfinite().all() and not torch.equal(weights(), before)


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_any_optimiser_gets_a_clipped_gradient_over_all_groups_and_never_a_nan(script, kind):
    agent, batch = prepared(script, max_grad_norm=0.01, num_minibatches=1, update_epochs=1)
    rest = [p for name, p in agent.named_parameters() if not name.startswith("actor")]
    optimizer, norms = kind([{"params": rest}, {"params": agent.actor.parameters()}], 0.01), []
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(torch.cat([p.grad.ravel() for p in agent.parameters()]).norm())
    )
    update(script, agent, optimizer, batch)
    assert norms == [pytest.approx(0.01, rel=1e-3)]
    before = copy.deepcopy((list(agent.parameters()), optimizer.state_dict()["state"]))
    batch.returns = batch.returns * math.nan
    assert update(script, agent, optimizer, batch)["error/skipped_minibatches"] == 1
    torch.testing.assert_close(
        (list(agent.parameters()), optimizer.state_dict()["state"]), before, atol=0, rtol=0
    )


def test_every_parameter_group_is_annealed_from_its_own_rate(script, monkeypatch):
    def two_groups(agent):
        return optim.Adam(
            [
                {"params": agent.critics.parameters()},
                {"params": agent.actor.parameters(), "lr": 0.4},
            ],
            0.1,
        )

    monkeypatch.setattr(script, "make_optimizer", two_groups)
    train(script, env_id="Toy-v0", env_kwargs={"length": 99}, total_timesteps=256, eval_episodes=0)
    assert [group["lr"] for group in checkpoint()["optimizer"]["param_groups"]] == pytest.approx(
        [0.025, 0.1]
    )


def test_a_frozen_core_stays_and_the_rest_trains(script):
    agent, batch = prepared(script)
    agent.core.requires_grad_(False)
    before = copy.deepcopy(agent)
    assert (
        update(script, agent, script.make_optimizer(agent), batch)["train/recurrent_grad_norm"] == 0
    )
    torch.testing.assert_close(agent.core.state_dict(), before.core.state_dict(), atol=0, rtol=0)
    assert not torch.equal(agent.encoder.weight, before.encoder.weight)


def test_neither_evaluating_nor_logging_changes_training(script, monkeypatch):
    """The environment draws from all three global generators."""

    def noisy(env, args):
        return gym.wrappers.TransformReward(
            env, lambda r: r + random.random() + np.random.rand() + torch.rand(()).item()
        )

    def record(run, *args, original=script.Run.record):
        script.play_episodes(run.agent)
        run.counters["updates"] = 0  # so that it logs histograms
        original(run, *args)

    monkeypatch.setattr(script, "wrap_env", noisy)
    train(script, env_id="Toy-v0")
    monkeypatch.setattr(script.Run, "record", record)
    train(script, env_id="Toy-v0", run_dir="watched")
    assert torch.equal(weights(), weights("watched"))


def test_a_new_field_from_the_info_reaches_the_minibatch_and_new_terms_the_log(script):
    """The info's `step` is 1 and then 2."""
    declared = "    valid: Tensor\n\n", "    valid: Tensor\n    age: Tensor\n\n"
    line = "            actions=actions,\n"
    filled = line, line + "            age=tensor(infos.get('step', 0 * rewards)),\n"
    line = "    terms = {\n"
    logs = line, line + "        'twice': 2 * rollout.age,\n        'seven': torch.tensor(7.0),\n"
    train(
        edited(script, declared, filled, logs), env_id="Scored-v0", num_steps=15, total_timesteps=1
    )
    assert [logged(f"train/{name}") for name in ("twice", "seven")] == [[3], [7]]


def test_the_stored_log_probabilities_are_those_that_acted(script):
    agent, batch = prepared(script)
    policy = torch.distributions.Categorical(logits=agent.actor(batch.features))
    torch.testing.assert_close(batch.log_probs, policy.log_prob(batch.actions[..., 0]))


def keep(script, monkeypatch, step):
    def record(run, *args, original=script.Run.record):
        run.agent.kept["count"] = run.agent.kept.get("count", 0) + step
        original(run, *args)

    monkeypatch.setattr(script.Run, "record", record)


def test_own_state_is_saved_and_resumed(script, monkeypatch):
    keep(script, monkeypatch, torch.ones(2))
    train(script, total_timesteps=1)
    script.train(script.saved_args("run", resume=True, total_timesteps=200))
    assert checkpoint()["kept"]["count"].tolist() == [checkpoint()["counters"]["updates"]] * 2


def test_own_state_that_would_not_load_is_refused_and_the_checkpoint_stays(script, monkeypatch):
    keep(script, monkeypatch, np.ones(2))
    with pytest.raises(script.TrainingError, match=r"cannot hold .*numpy"):
        train(script, total_timesteps=1)
    assert checkpoint()["counters"]["updates"] == 0


def test_a_field_that_changes_its_dtype_is_not_rounded(script):
    agent = make_agent(script)
    collector = agent.Collector(agent, 4, 0, evaluating=False)
    steps = (script.Targets(*[torch.tensor([x])] * 3) for x in (0, 0.5))
    collector.step = lambda envs: next(steps)
    assert collector.collect(None, 2).advantages.tolist() == [[0], [0.5]]
