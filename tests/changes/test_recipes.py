"""Each recipe of the docs, applied as it stands there, and trained."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from exports import compare
from support import (
    ROOT,
    edited,
    gradient,
    logged,
    loss_of,
    prepared,
    quantile,
    train,
)

from distppo_tools import export

SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))
LEARN = dict(env_id="Toy-v0", total_timesteps=1200, learning_rate=0.01)  # the best return is 5, and guessing earns 2.5


def edits(title, sections=SECTIONS):
    return [
        tuple("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        for hunk in re.findall(r"```diff\n(.*?)```", sections[title], re.S)
    ]


def cook(title):
    return edited(quantile, *edits(title))


def test_the_auxiliary_loss_is_learned_and_logged():
    assert train(cook("An auxiliary loss"), **LEARN)["eval"]["mean"] >= 4.5
    errors = logged("train/reward_error")
    assert errors[-1] < 0.1 < errors[0]


def test_the_intrinsic_reward_is_learned_but_not_scored_and_its_counts_are_resumed():
    script = cook("An intrinsic reward")
    summary = train(script, env_id="Toy-v0", env_kwargs={"observe": "discrete", "scale": 0})
    assert summary["eval"]["mean"] == summary["train_return"] == 0 < summary["eval"]["predicted_mean"]
    steps = script.train(script.saved_args("run", resume=True, total_timesteps=400))["global_step"]
    assert sum(script.load_policy("run").agent.kept["visits"].values()) == steps


@pytest.mark.parametrize("core", ["lstm", "none"])
def test_separate_networks_share_no_gradient_and_learn(core):
    script = cook("Separate actor and critic networks")
    agent, batch = prepared(script, core=core, vf_coef=0.0)
    loss, *_ = loss_of(script, agent, batch)
    assert [bool(gradient(loss, part).any()) for part in agent.encoder.parts] == [True, False]
    assert train(script, core=core, **LEARN)["eval"]["mean"] >= 4.5
    assert max(logged("train/replay_error")) < 1e-4


def test_the_set_encoder_learns_and_ignores_order():
    script = cook("Your own encoder")
    assert train(script, env_kwargs={"observe": "matrix"}, **LEARN)["eval"]["mean"] >= 4.5
    encoder, items = script.load_policy("run").agent.observation_encoder.parts[0].encoder, torch.randn(1, 2, 3)
    torch.testing.assert_close(encoder(items), encoder(items.flip(1)))


def test_the_risk_measure_recipe():
    """On one bet with a risky share p, the CVaR at 0.4 is 1 - 2.75 p and the blend is 1 - 6.875 p (p up to 0.6)."""
    script = cook("Another risk measure")
    assert script.sample_cvar(np.arange(8.0), 0.5)[0] == pytest.approx((1.5 + 0) / 2)
    settings = dict(num_envs=512, num_steps=4, total_timesteps=40_000, eval_episodes=4000, learning_rate=0.01)
    result = train(script, env_id="OneBet-v0", core="none", cvar_alpha=0.4, cvar_limit=-1.0, **settings)["eval"]
    assert np.mean(np.array(result["returns"]) != 1) == pytest.approx(2 / 6.875, abs=0.1)


@pytest.mark.parametrize("title", ["A tanh-squashed Gaussian", "A std that depends on the state", "A Beta policy"])
def test_one_edit_changes_the_distribution_of_actions_everywhere(title):
    """The task pays its first action, from 0 to 100, five times."""
    script, kwargs = cook(title), {"act": "wide"}
    assert len(edits(title)) == 1 and train(script, **LEARN, env_kwargs=kwargs, eval_episodes=64)["eval"]["mean"] > 375
    assert max(logged("train/replay_error")) < 1e-3
    first, second = (script.load_policy("run", seed=3).act(np.zeros(3)) for _ in range(2))
    assert (first == second).all()

    step = export.Step(script, script.load_policy("run"))
    program = torch.export.export(step, ({name: x[:1] for name, x in step.examples().items()},)).module()
    players = [
        lambda inputs: {k: x.numpy() for k, x in program({k: torch.tensor(x) for k, x in inputs.items()}).items()}
    ]
    layout = {"inputs": export.describe(step.examples())}
    compare(script, script.load_policy("run"), gym.make("Toy-v0", **kwargs), players, layout)
    assert any(name.startswith("parameter.") for name in step(step.examples())) == ("std" not in title)


def test_a_cost_that_is_separate_from_the_reward():
    """A share p of fast trips has a CVaR of -12 p for the cost at 0.1, and earns 1 + 0.8 p."""
    page = (ROOT / "docs/risky-task.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    settings = dict(env_id="Delivery-v0", env_kwargs={"max_episode_steps": 1}, log_info="cost", core="none", gamma=1.0)
    settings |= dict(num_envs=64, num_steps=8, total_timesteps=24_000, eval_episodes=2000, learning_rate=0.01)
    result = train(edited(quantile, *edits(0, [page])), **settings, cvar_alpha=0.1, cvar_limit=-6.0)["eval"]
    assert set(result["discounted_returns"]) == {0, -12}
    assert 0.25 < np.mean(np.array(result["returns"]) != 1) < 0.55
