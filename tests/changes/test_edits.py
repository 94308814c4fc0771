"""Everyday edits to the network leave the reset, the actions and PopArt intact."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ALL,
    categorical,
    checkpoint,
    edited,
    logged,
    means,
    short_name,
    train,
)
from torch import nn

# The best return is 5, and guessing earns 2.5.
LEARN = dict(env_id="Toy-v0", total_timesteps=1000, learning_rate=0.01)
CRITICS = "        self.critics = Critics(args)\n"
EDITS = {
    "orthogonal": (CRITICS, f"{CRITICS}        nn.init.orthogonal_(self.core.cell.weight_ih)\n"),
    "l2": (
        "    loss = losses.sum() /",
        "    losses = losses + 1e-4 * sum(p.square().sum() for p in agent.parameters())\n"
        "    loss = losses.sum() /",
    ),
    "decay": ("eps=1e-5, fused=True", "weight_decay=0.5, decoupled_weight_decay=True"),
    "adafactor": (
        "optim.Adam(agent.parameters(), agent.args.learning_rate, eps=1e-5, fused=True)",
        "optim.Adafactor(agent.parameters(), 0.2)",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_leaves_the_reset_intact_and_trains(script, edit):
    assert train(edited(script, EDITS[edit]), **LEARN)["eval"]["mean"] >= 4
    assert max(logged("train/replay_error")) < 1e-4
    assert checkpoint()["agent"]["core.cell.weight_ih"].abs().max() < 10


def test_a_disagreement_of_acting_and_learning_is_said_once(script, monkeypatch, capsys):
    monkeypatch.setattr(
        script.Agent, "policy", lambda self, x, masks: self.actor(x) + torch.rand(*x.shape[:-1], 2)
    )
    train(script)
    assert capsys.readouterr().err.count("acting and learning disagree") == 1


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.layer(x).relu())


@pytest.mark.parametrize("script", ALL, ids=short_name)
def test_a_critic_of_ones_own_keeps_its_predictions_under_popart_and_trains(script, monkeypatch):
    monkeypatch.setattr(
        script, "make_critic", lambda width: nn.Sequential(Residual(width), Residual(width))
    )
    assert train(script, **LEARN)["eval"]["mean"] >= 4
    agent, features = script.load_policy("run").agent, torch.randn(5, 16)
    before, units = means(agent, features), agent.units()
    agent.return_stats.mean = agent.return_stats.mean + 0.3
    if script is categorical:
        atoms = agent.critics.atoms.clone()
        script.move_support(agent.critics, units, agent.units(), torch.zeros(1), features)
        assert not torch.equal(agent.critics.atoms, atoms)
    else:
        script.popart(agent.critics, units, agent.units())
    np.testing.assert_allclose(
        means(agent, features), before, atol=0.05 if script is categorical else 1e-5
    )


@pytest.mark.parametrize("anneal", [True, False])
def test_box_actions_narrow_with_the_annealing_also_across_a_resume(script, anneal):
    settings = dict(
        env_id="Toy-v0",
        env_kwargs={"act": "box", "length": 999},
        learning_rate=1e-9,
        eval_episodes=0,
    )
    args = script.Args(
        num_envs=4,
        num_steps=16,
        total_timesteps=256,
        run_dir="run",
        std_decay=1.5 * anneal,
        **settings,
    )
    script.train(args, lambda step, logs: step == 128)
    script.train(script.saved_args("run", resume=True))
    (policy := script.load_policy("run")).act(np.zeros(3))
    assert policy.probabilities()[1] == pytest.approx(
        [0.6 * np.exp(-1.5 * 0.75 * anneal)] * 3, abs=1e-5
    )
    assert json.loads(Path("run/summary.json").read_text())["global_step"] == 256


def test_a_mean_beyond_a_bound_is_pulled_back_and_an_unbounded_one_is_not(script):
    space = script.spaces.Box(np.float32([-1, -1, -np.inf]), np.float32([1, 1, np.inf]))
    assert script.BoxActions(space).overshoot(torch.tensor([[0.9, -3, 50]])).tolist() == [4]
