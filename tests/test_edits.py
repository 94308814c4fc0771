"""Everyday edits to the network leave the reset, the actions and PopArt intact."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import categorical, checkpoint, edited, logged, modes, perturb, train
from torch import nn

LEARN = dict(env_id="Toy-v0", total_timesteps=1000, learning_rate=0.01)  # the best return is 5, and guessing earns 2.5
CRITICS = "        self.critics = Critics(args)\n"
EDITS = {
    "orthogonal": (CRITICS, f"{CRITICS}        nn.init.orthogonal_(self.core.lstm.weight_ih_l0)\n"),
    "l2": (
        "    return losses.sum() /",
        "    losses = losses + 1e-4 * sum(p.square().sum() for p in agent.parameters())\n    return losses.sum() /",
    ),
    "decay": ("eps=1e-5, fused=True", "weight_decay=0.5, decoupled_weight_decay=True"),
    "adafactor": (
        "Adam(agent.parameters(), agent.args.learning_rate, eps=1e-5, fused=True)",
        "torch.optim.Adafactor(agent.parameters(), 0.2)",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_leaves_the_reset_intact_and_trains(script, edit):
    assert train(edited(script, EDITS[edit]), **LEARN)["eval"]["mean"] >= 4
    assert max(logged("train/replay_error")) < 1e-4
    assert checkpoint()["agent"]["core.lstm.weight_ih_l0"].abs().max() < 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_reset_is_exact_in_any_precision_and_for_any_weights(script, dtype):
    core = script.LSTMCore(8, 16)
    perturb(core, 3)
    x, state, reset = 50 * torch.randn(3, 2, 8), torch.randn(2, 16), torch.tensor([[0.0, 0], [0, 0], [1, 0]])
    with torch.backends.mkldnn.flags(enabled=False):
        _, state = core.to(dtype)(x.to(dtype), state.to(dtype), reset)
    assert state.isfinite().all() and state.any(-1).tolist() == [False, True]


def test_a_disagreement_of_acting_and_learning_is_said_once(script, monkeypatch, capsys):
    monkeypatch.setattr(script.Agent, "policy", lambda self, x, masks: self.actor(x) + torch.rand(*x.shape[:-1], 2))
    train(script)
    assert capsys.readouterr().err.count("acting and learning disagree") == 1


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.layer(x).relu())


def test_a_critic_of_ones_own_keeps_its_predictions_under_popart_and_trains(script, monkeypatch):
    monkeypatch.setattr(script, "make_critic", lambda width: nn.Sequential(Residual(width), Residual(width)))
    assert train(script, **LEARN)["eval"]["mean"] >= 4
    agent, features = script.load_policy("run").agent, torch.randn(5, 16)
    before, units = agent.predict(features), agent.units()
    agent.return_stats.mean = agent.return_stats.mean + 0.3
    script.popart(agent.critics, units, agent.units())
    means = [x if script is modes else x.mean() for x in (before, agent.predict(features))]
    np.testing.assert_allclose(*means, atol=0.05 if script is categorical else 1e-5)


def test_the_categorical_popart_keeps_a_bell_exactly_as_its_logits_are_a_parabola():
    critics = categorical.Critics(categorical.Args(twin_critics=False))
    (layer,) = critics.last_layers()
    categorical.popart(critics, (0.0, 1.0), (0.1, 1.0))  # half an atom
    expected = -0.5 * (critics.atoms + 0.1) ** 2 / categorical.LOGIT_GAIN
    torch.testing.assert_close(layer.bias[2:-2], expected[2:-2], atol=1e-4, rtol=0)


def test_the_oscillators_tell_how_long_ago_something_came():
    """Their answers to one input, 1 to 20 steps later, are nearly orthogonal. Decay alone would keep them parallel."""
    core = modes.LRUCore(64, 64)
    core.write.weight.data.fill_(1)
    state, states = core.step(torch.ones(1, 64), torch.zeros(1, core.state_size))[1], []
    for _ in range(20):
        state = core.step(torch.zeros(1, 64), state)[1]
        states.append(nn.functional.normalize(state[:, : -core.gated.state_size]))
    assert (torch.cat(states) @ torch.cat(states).T - torch.eye(20)).abs().max() < 0.3


def test_the_twins_gap_is_the_mean_distance_of_their_means(script, monkeypatch):
    gaps, make_batch = [], script.make_batch

    def watched(agent, rollout, *rest):
        perturb(agent.critics, 0.1)
        batch, logs = make_batch(agent, rollout, *rest)
        outputs = agent.critics(rollout.features[:-1])[rollout.real]
        means = outputs if script is modes else torch.mul(*agent.critics.distribution(outputs)).sum(-1)
        gaps.append((means[:, 0] - means[:, 1]).abs().mean().item())
        return batch, logs

    monkeypatch.setattr(script, "make_batch", watched)
    train(script)
    assert logged("train/twin_gap") == pytest.approx(gaps, rel=1e-4) and min(gaps) > 0.01


@pytest.mark.parametrize("anneal", [True, False])
def test_box_actions_narrow_with_the_annealing_also_across_a_resume(script, anneal):
    settings = dict(env_id="Toy-v0", env_kwargs={"act": "box", "length": 999}, learning_rate=1e-9, eval_episodes=0)
    args = script.Args(num_envs=4, num_steps=16, total_timesteps=256, run_dir="run", anneal_lr=anneal, **settings)
    script.train(args, lambda step, logs: step == 128)
    script.train(script.saved_args("run", resume=True))
    expected = np.log(0.6) - script.NARROWING * 0.75 * anneal
    assert checkpoint()["agent"]["actions.log_std"].tolist() == pytest.approx([expected] * 3, abs=1e-5)
    assert json.loads(Path("run/summary.json").read_text())["global_step"] == 256


def test_a_mean_beyond_a_bound_is_pulled_back_and_an_unbounded_one_is_not(script):
    space = script.spaces.Box(np.float32([-1, -1, -np.inf]), np.float32([1, 1, np.inf]))
    assert script.BoxActions(space).overshoot(torch.tensor([[0.9, -3, 50]])).tolist() == [4]
