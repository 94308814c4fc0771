"""The commands of docs/method.md give Stable-Baselines3's PPO, and the critics of the papers."""

import re
import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import make_proba_distribution
from stable_baselines3.common.logger import Logger
from support import (
    ROOT,
    categorical,
    gradient,
    loss_of,
    make_agent,
    make_batch,
    means,
    modes,
    perturb,
    quantile,
    rollouts,
    update,
)

PAGE = (ROOT / "docs/method.md").read_text().split("## Textbook PPO")[1].split("\n## ")[0]


def textbook_agent(script, **settings):
    (command,) = re.findall(rf"^python {script.SCRIPT}\.py (.*)", PAGE.replace("\\\n", ""), re.M)
    args = tyro.cli(script.Args, args=shlex.split(command))
    defaults = script.Args()
    flags = {name: x for name, x in vars(args).items() if x != getattr(defaults, name)}
    sizes = dict(num_envs=1, num_steps=60, num_minibatches=1, update_epochs=1)
    return make_agent(script, **flags | sizes | settings)


def peer_after_one_step(script, agent, rollout, values):
    """Stable-Baselines3 gets the rollout without its reset steps, and our network as its own."""
    args, valid = agent.args, rollout.valid[:, 0]
    count, space = int(valid.sum()), agent.task.action_space
    env = gym.make(args.env_id)
    env.observation_space = gym.spaces.Box(0, np.inf, (1,))  # an observation is a step's index
    settings = dict(gamma=args.gamma, gae_lambda=args.gae_lambda, ent_coef=args.ent_coef)
    settings |= dict(n_steps=count, batch_size=count, n_epochs=1, vf_coef=args.vf_coef)
    peer = PPO("MlpPolicy", env, normalize_advantage=False, learning_rate=0, **settings)
    peer.set_logger(Logger(None, []))

    starts = torch.cat([torch.tensor([True]), ~valid[:-1]])
    for t in np.flatnonzero(valid):
        cut_off = rollout.done[t] & ~rollout.terminated[t]  # its collect_rollouts does this
        reward = rollout.rewards[t] + args.gamma * values[t + 1] * cut_off
        step = np.array([[t]]), rollout.actions[t].numpy(), reward.numpy(), starts[t].numpy()
        peer.rollout_buffer.add(*step, values[t], rollout.log_probs[t])
    buffer = peer.rollout_buffer
    buffer.compute_returns_and_advantage(values[t + 1], rollout.done[t].numpy())
    buffer.advantages = (buffer.advantages - buffer.advantages.mean()) / buffer.advantages.std()

    def evaluate_actions(indices, actions):
        t = indices.long().flatten()
        features = agent.encode([x[t, 0] for x in rollout.observation], rollout.context[t, 0])
        std = [agent.actions.log_std] if isinstance(space, gym.spaces.Box) else []
        policy = make_proba_distribution(space).proba_distribution(agent.actor(features), *std)
        value = agent.critics(features) if script is modes else torch.zeros(len(t))
        return value, policy.log_prob(actions), policy.entropy()

    peer.policy.evaluate_actions = evaluate_actions
    peer.policy.parameters = agent.parameters
    agent.zero_grad()
    peer.train()
    return peer.logger.name_to_value


@pytest.mark.parametrize("env_id", ["BothEnds-v0", "BothEndsBox-v0"])
def test_losses_and_gradients_are_those_of_stable_baselines3(script, env_id):
    """It has no distributional critic, so for those scripts this covers the policy."""
    agent = textbook_agent(script, env_id=env_id, **{} if script is modes else {"vf_coef": 0.0})
    agent.anneal(0.7)
    _, (rollout, last) = rollouts(script, agent, 2)
    values = means(agent, torch.cat([rollout.features, last[None]]))
    batch = make_batch(script, agent, rollout, last)
    perturb(agent, 0.1)
    loss, *_ = loss_of(script, agent, batch)
    logs = update(script, agent, torch.optim.SGD(agent.parameters(), 0), batch)
    ours = [p.grad.clone() for p in agent.parameters()]

    theirs = peer_after_one_step(script, agent, rollout, values)
    assert rollout.terminated.any() and (rollout.done & ~rollout.terminated).any()
    assert logs["train/clip_fraction"] == pytest.approx(theirs["train/clip_fraction"])
    assert logs["train/clip_fraction"] > 0
    assert logs["train/policy_loss"] == pytest.approx(
        theirs["train/policy_gradient_loss"], abs=1e-5
    )
    assert loss.item() == pytest.approx(theirs["train/loss"], rel=1e-5, abs=1e-5)
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in agent.parameters()]
    torch.testing.assert_close(ours, found, atol=1e-5, rtol=0)


def critic_losses(script):
    """The critic's outputs, one step's sampled returns, and the loss that ppo_loss has of them."""
    agent = textbook_agent(script, env_id="BothEnds-v0", ent_coef=0.0, vf_coef=1.0)
    batch = make_batch(script, agent, *rollouts(script, agent)[0])
    returns = 60 * torch.randn(60, 1, 4) + 40 if script is categorical else torch.randn(60, 1, 4)
    batch.returns = agent.critics.target(returns) if script is categorical else returns
    batch.advantages = 0 * batch.advantages
    outputs = agent.critics(agent.replay(batch))[batch.valid][:, 0]
    return agent, outputs, returns[batch.valid], loss_of(script, agent, batch)[0]


def assert_same(agent, loss, expected):
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(loss, agent), gradient(expected, agent))


def test_the_quantile_loss_is_that_of_qr_dqn():
    """Equation 8 of Dabney et al. 2018, as a mean over the quantiles."""
    agent, quantiles, returns, loss = critic_losses(quantile)
    terms = [
        (z - q) * ((2 * i + 1) / 64 - float(z < q))
        for row, samples in zip(quantiles, returns, strict=True)
        for i, q in enumerate(row)
        for z in samples
    ]
    assert_same(agent, loss, torch.stack(terms).mean())


def test_the_categorical_loss_is_that_of_c51():
    """Equation 7 of Bellemare et al. 2017, and the cross-entropy."""
    agent, logits, returns, loss = critic_losses(categorical)
    low, high = agent.args.v_min, agent.args.v_max
    distances = (returns.clamp(low, high)[..., None] - torch.linspace(low, high, 51)).abs()
    target = (1 - distances / ((high - low) / 50)).clamp(0, 1).mean(1)
    assert_same(agent, loss, -(target * logits.log_softmax(-1)).sum(-1).mean())
