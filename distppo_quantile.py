# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2.0", "gymnasium>=1.2.2", "tyro>=1.0", "tensorboard>=2.21", "filelock>=3.13"]
# ///
# SPDX-License-Identifier: MIT
"""Recurrent PPO with twin quantile critics, each value-clipped around its own old prediction.

    python distppo_quantile.py --clip-range-vf 0.2 --twin-critics

Sections: 1. the method, 2. statistics, spaces and environments, 3. settings, evaluation and the run folder.
Shapes: T steps, N environments, H hidden units, C critics, K quantiles, P sampled returns.
"""

from __future__ import annotations

import ast
import io
import json
import math
import os
import pkgutil
import random
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial, reduce
from importlib import import_module, metadata, util
from itertools import pairwise
from operator import attrgetter, getitem
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from gymnasium import Space, spaces
from numpy import ndarray as Array
from torch import Tensor, distributions, nn, optim
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from torch.utils.tensorboard import SummaryWriter

# ---- 1. The method ---------------------------------------------------------------------------------------------------

Json = dict[str, Any]
SCRIPT = "distppo_quantile"
SOURCE = Path(globals().get("__file__", f"{SCRIPT}.py")).absolute()  # a notebook has no file
NUM_PARTICLES = 4  # sampled returns for each step; the loss is unbiased for any number, and more cost time
NARROWING = 1.5  # over the run, the log std of Box actions falls by this much, besides what it learns
# A setting that is None is fitted to the task. It gets this value, unless make_agent or a CVaR limit has another.
USUAL: Json = dict(num_envs=32, update_epochs=4, gamma=0.99, gae_lambda=0.95, vf_coef=0.5, eval_episodes=32)


@dataclass
class Args:
    """Train recurrent PPO with twin quantile critics. Flags marked (tools) need the distppo_tools package."""

    __slots__ = ("__dict__", "given")  # so that vars() holds only the settings
    env_id: str = "CartPole-v1"  # Gymnasium id; module:Id imports the module first
    seed: int = 1  # of the weights, the actions and the environments
    total_timesteps: float = 200_000  # transitions to train on, rounded up to a whole rollout
    num_envs: int | None = None  # parallel environments; 32, or 16 in a short run
    num_steps: int = 64  # of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch; with a core, at most one for each sequence
    update_epochs: int | None = None  # passes over each rollout; usually 4
    learning_rate: float = 3e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate and the entropy bonus linearly to zero, and narrow Box actions
    gamma: float | None = None  # discount factor; usually 0.99, but for Box actions it follows the time limit
    gae_lambda: float | None = None  # how far advantages and targets follow real rewards; usually 0.95
    bootstrap_truncation: bool = True  # let values look past a time limit; never at gamma 1, where they would diverge
    clip_coef: float = 0.2  # clip range of the policy's probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float | None = None  # weight of the critics' loss; usually 0.5
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this norm
    target_kl: float | None = None  # end an update at the first minibatch whose KL divergence is above this
    hidden_size: int = 64  # width of every layer
    core: Literal["lstm", "none"] = "lstm"  # the network's memory
    initial_std: float = 0.6  # of Box actions before training, where 1 is half of their range

    twin_critics: bool = True  # train two critics and trust the lower one
    normalize_returns: bool = True  # let the critics predict (return - mean) / std
    clip_range_vf: float | None = None  # turn value clipping on, with this width in the critics' units
    vf_clip_reduction: Literal["per_critic", "joint"] = "per_critic"  # take the worse loss of each, or of their mean
    vf_clip_mode: Literal["per_quantile", "mean_only", "mean_and_variance", "disable"] = "per_quantile"  # what is held
    vf_clip_std_factor: float = 2.0  # under mean_and_variance, how many times wider a prediction may get in an update
    num_quantiles: int = 32  # that each critic predicts
    cvar_alpha: float = 0.05  # the CVaR is the mean of this worst share of the episodes' discounted returns
    cvar_limit: float | None = None  # keep the CVaR at or above this, in reward units (tools)
    cvar_frontier: bool = False  # train for all limits at once, and pick one afterwards (tools)

    env_kwargs: str = "{}"  # keyword arguments for the environment, as one JSON object
    env_wrappers: tuple[str, ...] = ()  # each a module:callable that takes an environment and returns one; in order
    encoder: Literal["auto", "mlp", "cnn"] = "auto"  # what first sees the observation; auto takes a CNN for images
    normalize_observations: bool = True  # standardise each number of a Box by its running mean and std
    action_masks: bool = True  # obey an action_mask in the info or in a Dict observation, or an action_masks()
    observe_reward: bool = False  # show the network its last reward
    async_envs: bool = False  # give each environment its own process; pays only for slow ones (tools)

    run_dir: str | None = None  # new or empty folder for the logs, checkpoint and summary; by default under runs/
    exp_name: str = SOURCE.stem  # names the run's folder, and groups runs in a report
    resume: bool = False  # continue the run in --run-dir; its settings become the defaults (tools)
    init_from: str | None = None  # start a new run from this run's weights and statistics (tools)
    device: Literal["auto", "cpu", "cuda"] = "auto"  # where the network runs; auto takes a GPU if there is one
    threads: int = 1  # CPU threads for torch
    log_info: tuple[str, ...] = ()  # keys of the info to log, as info/KEY
    track: bool = False  # log to Weights & Biases too (tools)
    wandb_project_name: str = "distppo"  # with --track
    wandb_entity: str | None = None  # with --track: the team or user

    eval_episodes: int | None = None  # played after training; usually 32
    eval_greedy: bool = False  # evaluate the likeliest action instead of sampling
    eval_env_kwargs: str = "{}"  # laid over --env-kwargs in evaluations, for held-out settings
    eval_every: float | None = None  # also evaluate every so many steps, and keep the best checkpoint in best/ (tools)
    eval_only: bool = False  # evaluate the checkpoint in --run-dir and print the result as JSON (tools)
    capture_video: bool = False  # record one episode of the final policy (tools)

    def __new__(cls, *values: Any, **named: Any) -> Args:
        args: Any = super().__new__(cls)
        args.given = frozenset(named)  # a resumed run takes all other settings from its checkpoint
        return args

    def __post_init__(self) -> None:
        check_args(self)


def train(args: Args, callback: Callable[[int, Json], object] | None = None) -> Json:
    """Train, evaluate and return the summary. PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347."""
    if args.eval_only:
        return tools("--eval-only").evaluate_saved(THIS, args)
    with ExitStack() as cleanup:
        needed = [flag(name) for name in NEED_TOOLS if getattr(args, name) != getattr(Args, name)]
        run = (tools(needed[0]).extended_run(THIS) if needed else Run)(args, cleanup)  # it saves however the run ends
        agent = run.agent
        seed = cleanup.enter_context(isolated(agent.args, 1, agent.global_step))
        with closing(make_envs(agent.args, agent.args.num_envs)) as envs:
            collector = agent.Collector(agent, envs.num_envs, seed, evaluating=False)
            collector.observe(*envs.reset(seed=seed))
            run.start()
            while (progress := agent.global_step / agent.args.total_timesteps) < 1:
                # Anneal the learning rate, the entropy bonus and the action noise.
                agent.anneal(1 - progress if agent.args.anneal_lr else 1.0)
                for group in run.optimizer.param_groups:
                    group["lr"] = group.setdefault("initial_lr", group["lr"]) * agent.annealing

                # Play, compute advantages and targets, then optimise the policy and the critics.
                rollout = collect_rollout(collector, envs, agent.args.num_steps)
                episodes = finished_episodes(rollout, agent.args.gamma)
                batch, logs = make_batch(agent, rollout, collector.peek())
                logs |= update(agent, run.optimizer, batch)
                logs |= agent.after_update(rollout, episodes)
                agent.global_step += int(rollout.valid.sum())

                # Log and save. A callback that returns True ends training early.
                run.record(episodes, logs)
                if callback and callback(agent.global_step, logs):
                    break
        return run.finish()


def collect_rollout(collector: Collector, envs: gym.vector.VectorEnv, num_steps: int) -> Batch:
    """Play on from where the last rollout stopped. Any array [N, ...] that you add to a step reaches ppo_loss."""
    for t in range(num_steps):
        step = collector.step(envs)
        if t == 0:  # stacking a list of steps would hold each image twice
            rollout = step.map(lambda x: np.empty((num_steps, *x.shape), x.dtype))
        for name, x in vars(step).items():
            np.copyto(vars(rollout)[name][t], x, casting="safe")
    return rollout


@torch.no_grad()
def make_batch(agent: Agent, rollout: Batch, last: Batch) -> tuple[Batch, Json]:
    """A rollout as tensors, with advantages and targets. `last` is the step that would come next."""
    args = agent.args
    valid = rollout.valid
    features = agent.tensor(np.concatenate([rollout.features, last.features[None]]))  # [T + 1, N, H]
    terminal = rollout.terminated if args.bootstrap_truncation and args.gamma < 1 else rollout.done

    # Advantages for the actor and sampled returns for the critics, both from the lower critic and in reward units.
    outcomes, probs = predicted = agent.predict(features)  # [T + 1, N, K] each
    values = np.vecdot(outcomes, probs)
    picks = torch.multinomial(torch.from_numpy(probs).flatten(0, 1), NUM_PARTICLES, replacement=True)
    draws = np.take_along_axis(outcomes, picks.unflatten(0, values.shape).numpy(), -1)  # [T + 1, N, P]
    advantages = gae(rollout.rewards, values, terminal, rollout.done, args.gamma, args.gae_lambda)
    returns = sample_replacement(rollout.rewards, draws, terminal, rollout.done, args.gamma, args.gae_lambda)
    logs = describe_advantages(advantages[valid], values[:-1][valid])
    advantages = agent.objective(advantages, rollout, last, predicted)

    # The critics predict (return - mean) / std, so that neither the loss nor the clip depends on the unit of reward.
    old_units = agent.units()
    agent.return_stats.update(returns[valid].ravel(), memory=10 * returns.size)  # early returns may be far larger
    mean, std = agent.units()
    batch = rollout.map(agent.tensor)
    batch.targets = agent.tensor((returns - mean) / (std or 1)).float()  # the std is 0 until the first reward
    popart(agent.critics, old_units, (mean, std))
    batch.old_predictions = agent.critics(batch.features)  # [T, N, C, K]

    advantages = normalize_advantages(advantages, valid, agent.return_stats.std, agent.advantage_stats)
    if not advantages.any():
        logs["warn/advantages_uniform_skipped_normalization"] = 1
    batch.advantages = agent.tensor(advantages).float()
    batch.old_log_probs, _ = agent.actions.log_prob_and_entropy(batch.outputs, batch.actions)
    batch.critic_weights = agent.tensor(critic_weights(valid, rollout.time == 0)).float()
    return batch, logs


def update(agent: Agent, optimizer: optim.Optimizer, batch: Batch) -> Json:
    """Train on one rollout. A minibatch holds whole sequences, so that the core can replay them."""
    args = agent.args
    if args.core == "none" and args.num_minibatches > args.num_envs:  # without memory, a step is a whole sequence
        batch = batch.map(lambda x: x.flatten(0, 1)[None])
    count = batch.valid.shape[1]
    records: list[Json] = []
    for _ in range(args.update_epochs):
        for chosen in torch.randperm(count).to(agent.device).tensor_split(min(args.num_minibatches, count)):
            minibatch = batch.map(partial(torch.index_select, dim=1, index=chosen))
            loss, log_ratio, logs = ppo_loss(agent, minibatch, minibatch.state[0])
            if args.target_kl and records and args.target_kl < logs["approx_kl"] < math.inf:
                return describe_update(records)
            records.append(logs | gradient_step(agent, optimizer, loss, log_ratio))
    return describe_update(records)


def ppo_loss(agent: Agent, batch: Batch, state: Tensor) -> tuple[Tensor, Tensor, Json]:
    """The loss of sequences that start in the core's `state`, their log probability ratios, and their logs."""
    args = agent.args
    features, _ = agent.features(batch, state)  # [T, N, H]
    outputs = agent.policy(features, batch.masks)
    log_probs, entropy = agent.actions.log_prob_and_entropy(outputs, batch.actions)
    log_ratio = (log_probs - batch.old_log_probs) * batch.valid
    surrogate = policy_loss(log_ratio, batch.advantages, args.clip_coef)
    bonus = agent.exploration_bonus(outputs, entropy)
    plain, clipped, moved = agent.critics.losses(agent.critics(features), batch.old_predictions, batch.targets)
    value = value_loss(plain, clipped, args.vf_clip_reduction)
    losses = (surrogate - bonus) * batch.valid + args.vf_coef * value * batch.critic_weights

    terms = dict(policy_loss=surrogate, value_loss=value, entropy=entropy)  # any term [T, N] here is logged
    logs = describe_loss(agent, batch, terms, log_ratio, plain.maximum(clipped), moved)
    return losses.sum() / batch.valid.sum().clamp(min=1), log_ratio.detach(), logs


def gradient_step(agent: Agent, optimizer: optim.Optimizer, loss: Tensor, log_ratio: Tensor) -> Json:
    """One step with a NaN would spoil every weight, so it is skipped. So is a ratio of 0 or inf that the clip hides."""
    optimizer.zero_grad()
    loss.backward()
    core_norm = math.hypot(*(p.grad.norm() for p in agent.core.parameters() if p.grad is not None)) if agent.core else 0
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(trained, agent.args.max_grad_norm)
    if not torch.isfinite(loss + norm + log_ratio.sum()):
        return dict(nans=int(log_ratio.isnan().sum()), infs=int(log_ratio.isinf().sum()))
    optimizer.step()
    return dict(grad_norm=norm.item(), recurrent_grad_norm=core_norm, replay_error=log_ratio.abs().max().item())


def make_optimizer(agent: Agent) -> optim.Optimizer:
    return optim.Adam(agent.parameters(), agent.args.learning_rate, eps=1e-5, fused=True)


def fit_horizon(time_limit: int) -> Json:
    """Control looks ahead a fifth of an episode, and 40 to 200 steps. Hansen et al. 2024, arxiv.org/abs/2310.16828."""
    gamma = 1 - 5 / min(max(time_limit, 200), 1000)
    return dict(gamma=gamma, gae_lambda=1 - 5 * (1 - gamma))


def gae(rewards: Array, values: Array, terminal: Array, done: Array, gamma: float, lam: float) -> Array:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lambda A_(t+1). Schulman et al. 2016, arxiv.org/abs/1506.02438."""
    advantages = rewards + gamma * values[1:] * ~terminal - values[:-1]  # a time limit is `done`, but not `terminal`
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1] * ~done[t]
    return advantages


def sample_replacement(rewards: Array, draws: Array, terminal: Array, done: Array, gamma: float, lam: float) -> Array:
    """z_t = r_t + gamma z', where z' is z_(t+1) with probability lambda, else a draw. arxiv.org/abs/2105.11366."""
    # Each of the P returns picks one horizon. An average over horizons, as in gae, would shrink their spread.
    use_critic = (torch.rand(draws[1:].shape).numpy() >= lam) | done[..., None]
    returns = draws.copy()
    for t in reversed(range(len(rewards))):
        future = np.where(use_critic[t], draws[t + 1], returns[t + 1])
        returns[t] = rewards[t, :, None] + gamma * future * ~terminal[t, :, None]
    return returns[:-1]


def normalize_advantages(advantages: Array, valid: Array, return_std: float, stds: RunningStats | None = None) -> Array:
    """Divide by the mean std of about ten rollouts, so that one with a rare large loss keeps its larger weight."""
    chosen = advantages[valid]
    if len(chosen) < 2 or chosen.std() <= 1e-6 * return_std:
        return np.zeros_like(advantages)  # dividing would turn rounding errors into a learning signal
    stds = stds or RunningStats()
    stds.update(chosen.std(keepdims=True), memory=10)
    return (advantages - chosen.mean()) / float(stds.mean) * valid


def critic_weights(valid: Array, first: Array) -> Array:
    """First steps are rare, but predict the whole episode's return, so together they get at least 5% of the loss."""
    return np.where(first, max(1, 0.05 * valid.sum() / max(1, first.sum())), valid)


def policy_loss(log_ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages)


def value_loss(plain: Tensor, clipped: Tensor, reduction: str) -> Tensor:
    """The worse loss, so that moving past the clip earns nothing. [..., C] -> [...]. arxiv.org/abs/2005.12729."""
    if reduction == "joint":
        return torch.maximum(plain.mean(-1), clipped.mean(-1))
    return torch.maximum(plain, clipped).mean(-1)


def pinball_loss(quantiles: Tensor, targets: Tensor, skip: int = 0) -> Tensor:
    """The mean of (z - q) (tau - [z < q]), without `skip` quantiles at each end. arxiv.org/abs/1710.10044."""
    count = quantiles.shape[-1]
    tau = (torch.arange(skip, count - skip, device=quantiles.device) + 0.5) / count
    q = quantiles[..., skip : count - skip].contiguous()
    # Each term is |z - q| / 2 + (tau - 1/2) (z - q). Summed, z drops out of the second part, and cdist makes it fast.
    distances = torch.cdist(q, targets[..., None].expand(*targets.shape, len(tau)), p=1)  # [..., C, P]
    return distances.mean(-1) / (2 * count) - q @ ((tau - 0.5) / count)


def critic_loss(quantiles: Tensor, old: Tensor, targets: Tensor) -> Tensor:
    """[..., C, K], [..., P] -> [..., C]. The pinball loss, and squared errors that keep the mean and tails right."""
    count = quantiles.shape[-1]
    size = count // 8
    if size == 0:  # too few quantiles to have tails
        return pinball_loss(quantiles, targets)

    # Quantiles miss outcomes rarer than 1 / K, so each outer eighth and the middle must also add up to their part of
    # the mean. The two outermost quantiles get no pinball loss, which leaves them free to make up the difference.
    z = targets[..., None, :]
    below = torch.minimum(z, old[..., size, None]).mean(-1) - (1 - size / count) * old[..., size]
    above = torch.maximum(z, old[..., -size - 1, None]).mean(-1) - (1 - size / count) * old[..., -size - 1]
    wanted = torch.stack([below, z.mean(-1) - below - above, above], -1)
    sums = torch.stack([part.sum(-1) for part in quantiles.split([size, count - 2 * size, size], -1)], -1) / count
    return pinball_loss(quantiles, targets, skip=1) + (sums - wanted).square().sum(-1)


def clip_quantiles(new: Tensor, old: Tensor, delta: float, mode: str, std_factor: float) -> Tensor:
    """Pull quantiles [..., K] back to within delta of the old ones. Those already there come back unchanged."""
    if mode == "per_quantile":
        return new.clamp(old - delta, old + delta)
    mean, old_mean = (x.mean(-1, keepdim=True) for x in (new, old))
    move = mean.clamp(old_mean - delta, old_mean + delta) - mean
    if mode == "mean_and_variance":
        variance, old_variance = (x.square().mean(-1, keepdim=True) for x in (new - mean, old - old_mean))
        allowed = (std_factor**2 * old_variance).clamp(min=delta**2)  # the floor lets a narrow prediction widen
        move = move + ((allowed / variance.maximum(allowed)).sqrt() - 1) * (new - mean)
    return new + move


def popart(critics: Critics, old_units: tuple[float, float], new_units: tuple[float, float]) -> None:
    """Rewrite the last layers for a new (mean, std), so that no prediction moves. arxiv.org/abs/1602.07714."""
    old_mean, old_std = old_units
    mean, std = new_units
    if old_std:  # an untrained critic has no predictions to keep
        for *_, layer in critics.heads:
            layer.weight.data.mul_(old_std / std)
            layer.bias.data.mul_(old_std / std).add_((old_mean - mean) / std)


class Critics(nn.Module):
    """One or two heads, each with K quantiles of the return in normalised units."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        bodies = (make_critic(args.hidden_size) for _ in range(1 + args.twin_critics))
        self.heads: Any = nn.ModuleList(x.append(linear(args.hidden_size, args.num_quantiles, 0.01)) for x in bodies)

    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([head(features) for head in self.heads], -2)  # [..., C, K]

    def lower(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Values and their probabilities [..., K], from the critic with the lower mean. arxiv.org/abs/1802.09477."""
        quantiles = self(features)
        means = quantiles.mean(-1)
        values = torch.where(means[..., :1] <= means[..., -1:], quantiles[..., 0, :], quantiles[..., -1, :])
        return values, torch.full_like(values, 1 / values.shape[-1])

    def losses(self, new: Tensor, old: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each critic's plain loss, its loss when clipped around its own old prediction, and whether that moved it."""
        args = self.args
        if args.clip_range_vf is None or args.vf_clip_mode == "disable":
            loss = critic_loss(new, old, targets)
            return loss, loss, torch.zeros_like(loss)
        clipped = clip_quantiles(new, old, args.clip_range_vf, args.vf_clip_mode, args.vf_clip_std_factor)
        loss, clipped_loss = critic_loss(torch.stack([new, clipped]), old, targets)
        moved = (clipped != new).any(-1)
        if args.vf_clip_mode != "per_quantile":  # with its mean held, a critic would widen to reach the target
            clipped_loss = clipped_loss.detach().where(moved, loss)
        return loss, clipped_loss, moved


class Agent(nn.Module):
    """inputs -> encoder -> core, with a skip connection around it -> one actor and the critics."""

    EXTRA_INPUTS = 0  # how many numbers a subclass's Collector adds to the network's inputs

    def __init__(self, args: Any, env: CheckedEnv) -> None:
        super().__init__()
        self.args = args  # Args, with nothing left to fit
        self.time_limit = env.time_limit
        self.Collector = Collector
        self.device = torch.device("cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu")
        self.tensor = partial(torch.as_tensor, device=self.device)
        self.global_step = 0
        self.annealing = 1.0  # falls from 1 to 0 over the run; every schedule is a function of it
        self.noise_correlation = 0.0  # from one step to the next; see Collector.correlate
        self.facts: Json = dict(masked=False, scored=False)  # saved with the weights: what the environment has shown
        self.kept: Json = {}  # saved too, for your own tensors and plain values
        self.return_stats = RunningStats()
        self.reward_stats = RunningStats()
        self.advantage_stats = RunningStats()
        space = env.action_space
        self.actions = BoxActions(space, args.initial_std) if isinstance(space, spaces.Box) else DiscreteActions(space)
        self.observation_encoder = ObservationEncoder(env.parts, args)

        width = args.hidden_size
        seen = self.observation_encoder.width
        self.last_action = slice(seen, seen + self.actions.width * (args.core != "none"))  # its place among the inputs
        inputs = self.last_action.stop + args.observe_reward + self.EXTRA_INPUTS
        self.encoder = linear(inputs, width, math.sqrt(2 * max(1, width / inputs)))  # unit variance from few inputs too
        self.encoder.weight.data[:, self.last_action] = 0  # early actions are random, and would only add noise
        self.encoder.bias.data.normal_(0, 0.5)  # or the heads' LayerNorm could not tell an input from twice that input
        self.core = LSTMCore(width, args.num_steps) if args.core == "lstm" else None
        body = linear(width, width, math.sqrt(2)), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()
        self.actor = nn.Sequential(*body, linear(width, self.actions.width * self.actions.OUTPUTS, 0.01))
        self.critics = Critics(args)
        self.to(self.device)

    def features(self, steps: Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the actor and the critics read, and the core's next state. For one step [N] or for sequences [T, N]."""
        x = self.encoder(torch.cat([self.observation_encoder(steps), steps.context], -1)).relu()
        if self.core is None:
            return x, state
        recalled, state = self.core.step(x, state) if x.dim() == 2 else self.core(x, state, (~steps.valid).float())
        return x + recalled, state

    def policy(self, features: Tensor, masks: Tensor) -> Tensor:
        """For acting and for learning: the logits of discrete actions, or what BoxActions.distribution takes."""
        return self.actor(features).where(masks, -1e9)  # -inf would make the entropy NaN

    @torch.no_grad()
    def predict(self, features: Tensor) -> tuple[Array, Array]:
        """The lower critic's distribution of the return: its values in reward units, and their probabilities."""
        values, probs = (x.double().numpy(force=True) for x in self.critics.lower(features))
        mean, std = self.units()
        return mean + std * values, probs / probs.sum(-1, keepdims=True)

    def units(self) -> tuple[float, float]:
        """A critic's output y means mean + std * y in reward units."""
        return (float(self.return_stats.mean), self.return_stats.std) if self.args.normalize_returns else (0.0, 1.0)

    def anneal(self, share: float) -> None:
        self.annealing = share
        self.actions.noise_offset = -NARROWING * (1 - share)  # the gradient alone would leave Box actions too noisy

    def exploration_bonus(self, outputs: Tensor, entropy: Tensor) -> Tensor:
        bonus = self.annealing * self.args.ent_coef * entropy
        if isinstance(self.actions, BoxActions):  # actions are clipped, so no reward pulls a mean back within bounds
            bonus = bonus - 0.01 * self.actions.overshoot(outputs)
        return bonus

    def objective(self, advantages: Array, rollout: Batch, last: Batch, predicted: Any) -> Array:
        """The advantages that the policy follows. Override this to maximise something other than the mean return."""
        return advantages

    def after_update(self, rollout: Batch, episodes: Batch) -> Json:
        """Input statistics change only now, so that the update has replayed the same inputs that acting saw."""
        self.observation_encoder.update(rollout, may_narrow=self.global_step <= self.args.total_timesteps / 5)
        self.reward_stats.update(rollout.rewards[rollout.valid])
        x = torch.from_numpy(rollout.features - rollout.features.mean((0, 1), float))
        inertia = float(F.cosine_similarity(x[1:].flatten(), x[:-1].flatten(), 0).clamp(max=1))  # an autocorrelation
        slow = isinstance(self.actions, BoxActions) and inertia > 0.96  # where a state lasts 25 steps or more
        self.noise_correlation = inertia**4 if slow and self.global_step < self.args.total_timesteps / 2 else 0.0
        return {"train/return_std": self.return_stats.std}

    def evaluate(self) -> Json:
        return {"eval": describe_episodes(self, play_episodes(self)) if self.args.eval_episodes else None}


def linear(inputs: int, outputs: int, gain: float = 1.0, bias: Tensor | float = 0.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    layer.bias.data[:] = bias
    return layer


def make_critic(width: int) -> nn.Sequential:
    """Any layers, before the linear one that popart moves. Without the norm, large inputs' values move fastest."""
    return nn.Sequential(linear(width, width, math.sqrt(2)), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU())


def chrono_biases(width: int, horizon: int) -> Tensor:
    """Gate biases with which units start out remembering for 2 to `horizon` steps. arxiv.org/abs/1804.11188."""
    return torch.linspace(0, math.log(horizon), width)


class LSTMCore(nn.Module):
    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = 2 * width
        self.cell = nn.LSTMCell(width, width)  # gates: input, forget, cell, output
        memory = chrono_biases(width, horizon)
        self.cell.weight_ih.data *= 1 + 3 * memory.repeat(4)[:, None]  # so that an input can open a slow unit's gates
        self.cell.bias_ih.data = torch.cat([-memory, memory, torch.zeros(2 * width)])
        self.cell.bias_hh.data.zero_()

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = self.cell(x, state.chunk(2, -1))
        return h, torch.cat([h, c], -1)

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        """A loop over `step` in one fused call. On a reset, an extra input shuts all gates, which wipes the state."""
        inputs = torch.cat([x * (1 - reset[..., None]), reset[..., None]], -1).to(x)
        input_weights, *others = self.cell.parameters()
        weights = [F.pad(input_weights, (0, 1), value=-1e4), *others]
        start = [part.contiguous() for part in state[None].chunk(2, -1)]
        outputs, h, c = torch.lstm(inputs, start, weights, True, 1, 0, True, bidirectional=False, batch_first=False)
        return outputs, torch.cat([h[0], c[0]], -1)


class Collector:
    """Runs an agent in N environments. `memory` is all that it carries from step to step within an episode."""

    def __init__(self, agent: Agent, count: int, seed: int, evaluating: bool) -> None:
        self.agent = agent
        self.sample = partial(agent.actions.sample, greedy=evaluating and agent.args.eval_greedy)
        self.explorers = (np.arange(count) % 2 == 0) & (not evaluating)  # the others correct their bias
        self.noise = agent.tensor(0.0)
        self.valid = np.ones(count, bool)
        self.nothing_forbidden = np.zeros((count, agent.actions.width * agent.actions.OUTPUTS), bool)
        self.lives_lost = zeros = np.zeros(count)
        self.memory = Batch(time=zeros, episode_return=zeros, discounted_return=zeros, last_reward=zeros)
        self.memory.last_action = np.zeros((count, agent.actions.width), np.float32)
        self.memory.state = np.zeros((count, agent.core.state_size if agent.core else 0), np.float32)

    def step(self, envs: gym.vector.VectorEnv) -> Batch:
        # Gymnasium spends the step after an episode's end on the reset. That step is not `valid`, and has no loss.
        # It still shows the final observation, whose value is the bootstrap at a time limit.
        step = self.act()
        observations, rewards, terminated, truncated, infos = envs.step(self.agent.actions.for_envs(step.actions))
        step.rewards = self.receive(rewards)
        step.terminated = np.array(terminated, bool)
        step.done = np.logical_or(terminated, truncated)
        read_scores(self, step, infos)
        self.observe(observations, infos)
        if not step.valid.all():
            self.restart(~step.valid)
        self.valid = ~step.done
        return step

    @torch.inference_mode()
    def act(self) -> Batch:
        step = self.peek()
        outputs = self.agent.policy(self.agent.tensor(step.features), self.agent.tensor(step.masks))
        actions = self.sample(outputs)
        step.outputs = outputs.numpy(force=True)
        step.actions = (self.correlate(outputs, actions) if self.agent.noise_correlation else actions).numpy(force=True)
        self.memory.state = vars(step).pop("next_state")
        self.memory.last_action = self.agent.actions.squash(actions).numpy(force=True)  # hides correlated noise
        return step

    def correlate(self, outputs: Tensor, samples: Tensor) -> Tensor:
        """Independent noise cancels out in a slow system, so an explorer keeps some. arxiv.org/abs/2312.11091."""
        policy: Any = cast(BoxActions, self.agent.actions).distribution(outputs)
        keep = self.agent.noise_correlation * self.agent.tensor(self.explorers & (self.memory.time > 0))[:, None]
        self.noise = keep * self.noise + (1 - keep**2).sqrt() * (samples - policy.mean) / policy.stddev
        return torch.where(policy.support.check(x := policy.mean + policy.stddev * self.noise), x, samples)

    @torch.inference_mode()
    def peek(self) -> Batch:
        """Run the network on the latest observations, without acting or changing the memory."""
        step = Batch(**vars(self.memory), **self.observed, valid=self.valid)
        step.context = torch.cat(self.context(step), -1).float().numpy(force=True)
        features, state = self.agent.features(step.map(self.agent.tensor), self.agent.tensor(step.state))
        step.features = features.numpy(force=True)
        step.next_state = state.numpy(force=True)
        return step

    def context(self, step: Batch) -> list[Tensor]:
        """The inputs besides the observation. Without a core the last action is left out, as it is a memory too."""
        inputs = [torch.as_tensor(step.last_action if self.agent.core else step.last_action[:, :0])]
        if self.agent.args.observe_reward:
            unit = math.hypot(self.agent.reward_stats.mean, self.agent.reward_stats.std) or math.inf
            inputs.append(torch.as_tensor(step.last_reward[:, None] / unit).asinh())
        return inputs

    def observe(self, observations: Any, infos: Json) -> None:
        self.observed = self.agent.observation_encoder.read(observations)
        self.observed["masks"] = ~infos.get("forbidden", self.nothing_forbidden)  # see CheckedEnv
        self.agent.facts["masked"] |= "forbidden" in infos

    def receive(self, rewards: Array) -> Array:
        memory = self.memory
        memory.last_reward = within(np.array(rewards, float), "reward", -1e30, 1e30)  # more would overflow a variance
        memory.episode_return = memory.episode_return + memory.last_reward
        memory.discounted_return = memory.discounted_return + self.agent.args.gamma**memory.time * memory.last_reward
        memory.time = memory.time + 1
        return memory.last_reward

    def restart(self, which: Array) -> None:
        self.memory = self.memory.map(lambda x: np.where(which, 0, x.T).T)


class Batch(SimpleNamespace):
    """Arrays or tensors by name: [N, ...] in one step, [T, N, ...] in a rollout."""

    def map(self, change: Callable[[Any], Any]) -> Batch:
        return Batch(**{name: change(x) for name, x in vars(self).items()})


# ---- 2. Statistics, spaces and environments --------------------------------------------------------------------------

DISCRETE = (spaces.Discrete, spaces.MultiDiscrete)
SIMPLE = (spaces.Box, spaces.MultiBinary, *DISCRETE)
BOUNDS = ("low", "high", "n", "nvec", "start")  # the attributes that define them, which a checkpoint keeps
CURE = "wrap it as Box, Discrete, MultiDiscrete or MultiBinary"
NUMBER = spaces.Box(-np.inf, np.inf, (), np.float64)
PIECE_BYTES = 2**23  # of images that are encoded at once; a CNN's activations take about 15 times as much
MAX_LIVES = 20  # ends in a row without a score that count as lost lives, so that an evaluation always ends


class RunningStats(nn.Module):
    """Mean and variance of all samples so far, or of about the last `memory`. A module, so that they are saved."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.zeros(()).double())
        self.mean: Tensor = nn.Buffer(torch.zeros(shape).double())
        self.variance: Tensor = nn.Buffer(torch.zeros(shape).double())

    def update(self, samples: Array | Tensor, memory: float = math.inf, may_narrow: bool = True) -> None:
        if len(x := torch.as_tensor(samples).to(self.mean)):
            self.count = (self.count + len(x)).clamp(max=memory)
            wider = (x - self.mean).square().mean(0) >= self.variance
            share = (wider | may_narrow) * len(x) / self.count  # narrowing magnifies the states that have become rare
            shift = x.mean(0) - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * x.var(0, correction=0)

    @property
    def std(self) -> float:
        return max(math.sqrt(self.variance), 1e-6 * abs(float(self.mean)))  # above rounding errors, in any unit


class BoxActions(nn.Module):
    """Independent continuous choices, from a distribution that the first three members define."""

    OUTPUTS = 1  # of the actor, for each entry of an action

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        std = (self.log_std + self.noise_offset).exp()
        return distributions.Normal(outputs, std, validate_args=False)  # a NaN must reach gradient_step's check

    def squash(self, samples: Tensor) -> Tensor:
        return samples  # in units where -1 and 1 are the bounds of the space

    def __init__(self, space: spaces.Box, std: float = 1.0) -> None:
        super().__init__()
        self.space = space
        self.width = space.low.size
        self.log_std = nn.Parameter(torch.full([self.width], math.log(std)))
        self.noise_offset = 0.0  # see Agent.anneal
        self.bounds = np.array([space.low, space.high], float).reshape(2, -1)
        self.bounded = (abs(self.bounds) < (1e30 if space.dtype.kind == "f" else 2**31 - 1)).all(0)  # huge is no bound
        low, high = np.where(self.bounded, self.bounds, [[-1], [1]])
        self.center = ((high + low) / 2).clip(*self.bounds)
        self.radius = (high - low) / 2

    def sample(self, outputs: Tensor, greedy: bool) -> Tensor:
        return self.distribution(outputs).mean if greedy else self.distribution(outputs).sample()

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.distribution(outputs)
        return policy.log_prob(actions).sum(-1), policy.entropy().sum(-1)

    def overshoot(self, outputs: Tensor) -> Tensor:
        excess = (self.squash(self.distribution(outputs).mean).abs() - 1).relu()
        return excess.square() @ excess.new_tensor(self.bounded)

    def for_envs(self, samples: Array) -> Array:
        actions = (self.center + self.radius * self.squash(torch.from_numpy(samples)).numpy()).clip(*self.bounds)
        actions = actions if self.space.dtype.kind == "f" else actions.round()
        return actions.astype(self.space.dtype).reshape(-1, *self.space.shape)


class DiscreteActions(nn.Module):
    """Independent choices, each an index from 0: one for Discrete, several for MultiDiscrete and MultiBinary."""

    OUTPUTS = 1

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.space = space
        self.starts = np.ravel(getattr(space, "start", 0)).astype(int)
        sizes = 2 if isinstance(space, spaces.MultiBinary) else space.nvec if space.shape else space.n
        self.sizes = np.broadcast_to(sizes, space.shape).ravel().tolist()
        self.width = sum(self.sizes)

    def squash(self, samples: Tensor) -> Tensor:
        one_hots = [samples[..., i, None] == torch.arange(n, device=samples.device) for i, n in enumerate(self.sizes)]
        return torch.cat(one_hots, -1).float()

    def sample(self, logits: Tensor, greedy: bool) -> Tensor:
        parts = logits.split(self.sizes, -1)  # with Gumbel noise added, the argmax of each is a sample
        scores = parts if greedy else [x - torch.empty_like(x).exponential_().log() for x in parts]
        return torch.stack([x.argmax(-1) for x in scores], -1)

    def log_prob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = torch.cat([part.log_softmax(-1) for part in logits.split(self.sizes, -1)], -1)
        return (log_probs * self.squash(actions)).sum(-1), -(log_probs * log_probs.exp()).sum(-1)

    def for_envs(self, samples: Array) -> Array:
        return (samples + self.starts).astype(self.space.dtype).reshape(-1, *self.space.shape)


class ObservationEncoder(nn.Module):
    """A step holds each part of the observation raw, as `observation` or `observation.KEY`. Only this reads them."""

    def __init__(self, parts: dict[tuple, Any], args: Args) -> None:
        super().__init__()
        self.spaces = parts
        self.names = [".".join(map(str, ("observation", *path))) for path in parts]
        self.parts = cast(Any, nn.ModuleList(PartEncoder(space, args) for space in parts.values()))
        self.width = sum(part(torch.zeros(1, *part.shape)).shape[-1] for part in self.parts)

    def read(self, observations: Any) -> Json:
        values = observations if type(observations) is tuple else [observations]  # a native vector form has one part
        parts: Any = zip(self.names, self.parts, values, strict=True)
        return {name: within(np.array(x), name, *part.range) for name, part, x in parts}  # a copy: envs reuse arrays

    def forward(self, steps: Batch) -> Tensor:
        seen = [x(vars(steps)[name].reshape(-1, *x.shape)) for name, x in zip(self.names, self.parts, strict=True)]
        return torch.cat(seen, -1).unflatten(0, steps.context.shape[:-1])

    def update(self, rollout: Batch, may_narrow: bool = True) -> None:
        for name, part in zip(self.names, self.parts, strict=True):
            if stats := part.stats:  # one outlier must not flatten an input for good, so it counts as 100 std at most
                x = torch.as_tensor(vars(rollout)[name][rollout.valid]).reshape(-1, *part.shape).to(stats.mean)
                reach = 100 * stats.variance.sqrt().where(stats.variance > (1e-12 * stats.mean) ** 2, math.inf)
                stats.update(x.clamp(stats.mean - reach, stats.mean + reach), may_narrow=may_narrow)


class PartEncoder(nn.Module):
    """One part of the observation. An image is scaled to 0..1, any other Box standardised, and a choice one-hot."""

    def __init__(self, space: Any, args: Args) -> None:
        super().__init__()
        box = isinstance(space, spaces.Box)
        self.shape = space.shape or (1,)
        self.image = is_image(space, args)
        brightest = float(abs(space.high).max()) if box and self.image else 1
        self.scale = 1 / brightest if 0 < brightest < 1e30 else 1
        self.choices = DiscreteActions(space) if isinstance(space, DISCRETE) else None
        self.range: Any = np.array([-1e100, 1e100])  # more would overflow a variance
        if self.choices:
            self.range = np.array([space.start, space.start + np.reshape(self.choices.sizes, space.shape) - 1])
        self.stats = RunningStats(*self.shape) if box and not self.image and args.normalize_observations else None
        self.encoder = make_encoder(space, args)

    def forward(self, x: Tensor) -> Tensor:
        if self.image and torch.is_grad_enabled() and x.nbytes > PIECE_BYTES and len(x) > 1:  # bound the memory
            pieces = x.split(max(1, PIECE_BYTES // x[0].nbytes))
            return torch.cat([recompute_in_backward(self, piece, use_reentrant=False) for piece in pieces])
        if self.choices:
            x = self.choices.squash(x.flatten(1).long() - torch.as_tensor(self.choices.starts, device=x.device))
        elif stats := self.stats:  # the tiny terms keep a constant input at 0, in any unit
            std = (stats.variance + 1e-24 * stats.mean**2 + 1e-100).sqrt().where(stats.count > 0, 1)
            x = self.soft_clip((x - stats.mean) / std)
        return self.encoder((x * self.scale if self.image else x).float())

    def soft_clip(self, z: Tensor) -> Tensor:
        return 5 * (z.clamp(-1000, 1000).float() / 5).asinh()  # a hard clip would make rare values look alike


def make_encoder(space: Space, args: Args) -> nn.Module:
    """The module that first sees a part of the observation: [B, *space.shape] -> [B, any width]."""
    return ImageEncoder(space.shape or ()) if is_image(space, args) else nn.Flatten()


def image_axes(shape: tuple[int, ...]) -> list[int]:
    """Height and width: the two neighbouring axes that hold the largest square. Others are channels or frames."""
    first = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), shape[i] == shape[i + 1]))
    return [first, first + 1]


def is_image(space: Any, args: Args) -> bool:
    """For auto, a grid of at least 5 by 5: of bytes or booleans, or of floats from 0 to 1 or 255 with channels."""
    if args.encoder == "mlp" or isinstance(space, DISCRETE) or len(space.shape) < 2:
        return False
    pixels = isinstance(space, spaces.MultiBinary) or space.dtype in (np.uint8, bool)
    pixels = pixels or (len(space.shape) > 2 and not space.low.any() and space.high.max() in (1, 255))
    return args.encoder == "cnn" or (pixels and min(space.shape[axis] for axis in image_axes(space.shape)) >= 5)


class ImageEncoder(nn.Module):
    """The three convolutions of Mnih et al. 2015, doi.org/10.1038/nature14236, or just one for a small grid."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.axes = [1 + axis for axis in image_axes(shape)]
        height, width = (shape[axis - 1] for axis in self.axes)
        channels = math.prod(shape) // (height * width)
        side = min(height, width)
        self.layers = nn.Sequential()
        for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if side >= 36 else [(16, min(3, side), 1)]:
            layer: Any = nn.Conv2d(channels, outputs, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels = outputs

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim(self.axes, [-2, -1]).unsqueeze(1).flatten(1, -3)  # [B, channels, height, width]
        features = self.layers(images.contiguous(memory_format=torch.channels_last)).flatten(1)  # the faster layout
        # Scale to a fixed norm, or the next layer's biases would outweigh a dim image such as a grid of small codes.
        return F.normalize(features) * (0.25 * math.sqrt(features.shape[1]))


def leaves(space: Any, path: tuple = ()) -> dict[tuple, Any]:
    """The simple spaces within an observation, each under the keys that lead to it. A Dict's text is left out."""
    if isinstance(space, SIMPLE):
        return {path: space}
    require(isinstance(space, spaces.Dict | spaces.Tuple), f"cannot observe {space}; {CURE}")
    keys = [key for key in space if space[key].dtype != np.dtype(str)] if isinstance(space, spaces.Dict) else None
    return {k: x for key in keys or range(len(space)) for k, x in leaves(space[key], (*path, key)).items()}


def conform(space: Any, value: Any, name: str) -> Array:
    """A value in the shape and dtype of its space, unless that would change its meaning."""
    x = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    fits = x.shape == space.shape or x.squeeze().shape == tuple(n for n in space.shape if n != 1)
    exact = x.dtype == space.dtype or space.dtype.kind == "f" or np.array_equal(x.astype(space.dtype), x)
    if not (fits and exact and x.dtype.kind in "biuf"):
        raise TrainingError(f"the {name} {value!r:.80} of shape {x.shape} and dtype {x.dtype} does not fit {space}")
    return x.astype(space.dtype, copy=False).reshape(space.shape)


def within(values: Array, name: str, low: Any, high: Any) -> Array:
    """The values of N environments, if all lie in this range. A NaN never does."""
    if not (inside := (values >= low) & (values <= high)).all():
        index, *entry = np.argwhere(~inside)[0].tolist()
        raise TrainingError(f"environment {index}: {name}{entry or ''} is {values[index, *entry]}, out of range")
    return values


class CheckedEnv(gym.Wrapper):
    """Gives the observation as a tuple of checked parts. Of the info it keeps what is used, which is sure to stack."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        require(isinstance(env.action_space, SIMPLE), f"cannot act in {env.action_space}; {CURE}")
        self.log_info = args.log_info
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self.parts = leaves(env.observation_space)
        self.observation_space = spaces.Tuple(self.parts.values())
        layer: Any = self
        while layer is not None:
            cure = "would start blank in each evaluation. Remove it: the script normalises, and saves its statistics"
            require(not vars(layer).get("_update_running_mean"), f"{type(layer).__name__} {cure}")
            if isinstance(layer, gym.wrappers.ClipAction) and layer.action_space == self.action_space:
                self.action_space = layer.env.action_space  # the bounds that it hides, to which actions are scaled
            for space in (layer.action_space, layer.observation_space):  # which an environment may sample from
                space.seed(random.getrandbits(32))
            layer = layer.env if isinstance(layer, gym.Wrapper) else None
        shapes = [(path, (x.shape, x.dtype) if isinstance(x, spaces.Box) else x) for path, x in self.parts.items()]
        self.outline = shapes, self.action_space  # what must stay the same for one agent
        maskable = args.action_masks and not isinstance(env.action_space, spaces.Box)
        self.sizes = DiscreteActions(env.action_space).sizes if maskable else None
        self.ask_mask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def reset(self, **kwargs: Any) -> tuple[Any, Json]:
        return self.read(*self.env.reset(**kwargs), done=False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Json]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        parts, info = self.read(observation, info or {}, terminated or truncated)
        return parts, float(conform(NUMBER, reward, "reward")), bool(terminated), bool(truncated), info

    def read(self, observation: Any, info: Json, done: bool) -> tuple[Any, Json]:
        used = {}
        mask = observation.get("action_mask") if isinstance(observation, dict) else None
        mask = info.get("action_mask", self.ask_mask() if callable(self.ask_mask) and not done else mask)
        if mask is not None and self.sizes and not done:
            used["forbidden"] = x = np.concatenate(mask if isinstance(mask, tuple | list) else [mask], None) == 0
            if len(x) != sum(self.sizes) or any(part.all() for part in np.split(x, np.cumsum(self.sizes)[:-1])):
                raise TrainingError(f"an action_mask needs {sum(self.sizes)} entries and must allow something: {mask}")
        score = info["episode"] if done and isinstance(info.get("episode"), dict) else {}
        if score or self.log_info:
            numbers = [score.get("r"), score.get("l"), *map(info.get, self.log_info)]
            used["reported"] = np.array([math.nan if x is None else conform(NUMBER, x, "info") for x in numbers])
        parts = [conform(x, reduce(getitem, path, observation), "observation") for path, x in self.parts.items()]
        return tuple(parts), used


def read_scores(collector: Collector, step: Batch, infos: Json) -> None:
    """If a task reports its own scores, as Atari does, a termination without one is a lost life and not `game_over`."""
    step.reported = np.full((len(step.done), 2 + len(collector.agent.args.log_info)), np.nan)  # score, length, infos
    if "reported" in infos:
        step.reported[infos["_reported"]] = infos["reported"][infos["_reported"]]
    scored = np.isfinite(step.reported[:, 0])
    collector.agent.facts["scored"] |= bool(scored.any())
    lost_life = step.terminated & ~scored & collector.agent.facts["scored"] & (collector.lives_lost < MAX_LIVES)
    collector.lives_lost = (collector.lives_lost + lost_life) * ~scored
    step.game_over = step.done & ~lost_life


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """Every environment goes through here. Add your wrappers."""
    for name in args.env_wrappers:
        env = pkgutil.resolve_name(name)(env)
    return env


def make_env(args: Args, step_limit: int = 0) -> CheckedEnv:
    if os.getcwd() not in sys.path:  # for module:Id and --env-wrappers
        sys.path.append(os.getcwd())
    module, _, name = args.env_id.rpartition(":")
    import_module(module or "gymnasium")
    name = own if (own := f"{module.split('.')[0]}/{name}") in gym.registry else name  # others may take a bare id
    vector_only = name in gym.registry and not gym.spec(name).entry_point
    make = tools("a vector-only environment").make_single_env if vector_only else gym.make
    env = wrap_env(make(name, **{"disable_env_checker": True} | env_kwargs(args.env_kwargs)), args)
    return CheckedEnv(gym.wrappers.TimeLimit(env, step_limit) if step_limit else env, args)


def inspect_env(args: Args) -> CheckedEnv:
    """An environment that is closed already, for its spaces and its time limit."""
    try:
        env = make_env(args)
    except Exception as error:
        misnamed = re.search("keyword argument|required positional|^module '|^invalid format|gymnasium.Env", str(error))
        if not (misnamed or isinstance(error, gym.error.Error | ImportError)):
            raise  # a bug in the environment, and no mistake in the settings
        raise SettingError(f"--env-id {args.env_id}, its --env-kwargs or --env-wrappers: {error}") from error
    with env, suppress(Exception):  # under a wrapper that skips frames, the time limit is fewer steps of the agent
        if env.time_limit and not isinstance(env.env, gym.wrappers.TimeLimit):
            env.reset(seed=0)
            frames = env.get_wrapper_attr("_elapsed_steps")
            env.step(env.action_space.sample())
            env.time_limit = math.ceil(env.time_limit / (env.get_wrapper_attr("_elapsed_steps") - frames))
    return env


def make_envs(args: Args, count: int, step_limit: int = 0) -> gym.vector.VectorEnv:
    """A native vector form, such as CartPole's, is much faster. It serves if nothing sets the single form apart."""
    if args.async_envs:
        return tools("--async-envs").make_async_envs(THIS, args, count, step_limit)
    kwargs = env_kwargs(args.env_kwargs)
    with suppress(Exception):  # wrap_env fails on None if it touches an environment; a native form may lack a keyword
        if not (step_limit or args.log_info or "max_episode_steps" in kwargs or wrap_env(cast(gym.Env, None), args)):
            with make_env(args) as env:
                spec: Any = env.env.spec
                require(spec.vector_entry_point and not spec.additional_wrappers and not env.reset()[1], "no match")
            with closing(gym.make_vec(spec.id, 1, **kwargs)) as one:
                same = (env.parts, env.action_space) == ({(): one.single_observation_space}, one.single_action_space)
            if same and one.metadata["autoreset_mode"] == gym.vector.AutoresetMode.NEXT_STEP:
                (envs := gym.make_vec(spec.id, count, **kwargs)).action_space.seed(random.getrandbits(32))
                return envs
    return gym.vector.SyncVectorEnv([partial(make_env, args, step_limit)] * count)


# ---- 3. Settings, evaluation and the run folder ----------------------------------------------------------------------

THIS = sys.modules[__name__]  # handed to distppo_tools, so that they work on a changed copy of this file too
FORMAT_VERSION = 6
CHECKPOINT_SECONDS = 15
EVAL_STEP_LIMIT = 10_000  # for an episode of an environment that has no time limit
NEED_TOOLS = ("resume", "init_from", "eval_every", "capture_video", "track", "cvar_limit", "cvar_frontier")
RANGES = {
    (1, math.inf): "total_timesteps num_steps num_minibatches update_epochs eval_every vf_clip_std_factor",
    (0, math.inf): "seed ent_coef vf_coef",
    (1e-30, math.inf): "learning_rate clip_coef max_grad_norm target_kl clip_range_vf initial_std",
    (0, 1): "gamma gae_lambda",
    (1e-30, 1): "cvar_alpha",
    (1, 4096): "hidden_size threads num_quantiles",
    (1, 65_536): "num_envs",
    (0, 10**7): "eval_episodes",
}


class SettingError(ValueError):
    """The run cannot start as asked: exit status 2."""


class TrainingError(RuntimeError):
    """The run cannot go on: exit status 1."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise SettingError(message)


def say(message: str, end: str = "\n") -> None:
    with suppress(OSError):  # if nobody is listening any more, training goes on
        print("\r\033[K" * sys.stderr.isatty() + message, end=end, file=sys.stderr, flush=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def tools(needed_by: str) -> Any:
    """The package for all that reads a run's folder or runs beside training. Plain training does not import it."""
    cure = "run `pip install .` in a clone of distppo, or copy its folder distppo_tools next to this file"
    require(util.find_spec("distppo_tools"), f"{needed_by} needs the package distppo_tools: {cure}")
    return import_module("distppo_tools.hooks")


def as_json(name: str, x: Any) -> Any:
    require(isinstance(x, Path | np.generic | Array), f"{flag(name)} cannot hold {x!r}")
    return str(x) if isinstance(x, Path) else x.tolist()


def check_args(args: Args) -> None:
    """Refuse what the annotations and RANGES do not allow. Paths, lists, dicts and NumPy's numbers become plain."""
    for name, hint in get_type_hints(Args, globals()).items():
        x = getattr(args, name)
        for parse in (json.loads, ast.literal_eval) if name.endswith("kwargs") else ():  # JSON, or Python's own form
            with suppress(ValueError, TypeError, SyntaxError):
                x = parse(x)
        require(isinstance(x, dict) or not name.endswith("kwargs"), f'{flag(name)} must be like {{"n": 5}}, got {x}')
        x = json.loads(json.dumps(x, default=partial(as_json, name)))
        x = json.dumps(x) if isinstance(x, dict) else x
        if get_origin(hint) is tuple:
            x = (x,) if isinstance(x, str) else tuple(x)
        elif get_origin(hint) is Literal:
            require(x in get_args(hint), f"{flag(name)} must be one of {', '.join(get_args(hint))}, got {x}")
        else:
            fits = isinstance(x, hint) or (isinstance(x, int) and isinstance(0.0, hint))
            require(fits and (not isinstance(x, float) or math.isfinite(x)), f"{flag(name)} cannot be {x!r}")
        for low, high in (bounds for bounds, names in RANGES.items() if name in names.split()):
            require(x is None or low <= x <= high, f"{flag(name)} must be from {low:,} to {high:,}, got {x}")
        setattr(args, name, x)
    env_kwargs(args.env_kwargs, args.eval_env_kwargs)


def env_kwargs(*layers: str) -> Json:
    """Objects as one, in which the last wins. A time limit of null is lifted."""
    kwargs = {key: value for text in layers for key, value in json.loads(text).items()}
    if (limit := kwargs.get("max_episode_steps", -1)) != -1:
        valid = limit is None or (isinstance(limit, int | float) and limit >= 1 and limit % 1 == 0)
        require(valid, f"--env-kwargs: max_episode_steps must be a positive integer or null, got {limit!r}")
        kwargs["max_episode_steps"] = int(limit or -1)
    return kwargs


def fit(args: Args, **defaults: Any) -> Any:
    return replace(args, **{name: x for name, x in (USUAL | defaults).items() if getattr(args, name) is None})


def make_agent(args: Args, env: CheckedEnv) -> Agent:
    require(args.device != "cuda" or torch.cuda.is_available(), "--device cuda: torch finds no GPU here")
    pixels = sum(spaces.flatdim(x) for x in env.parts.values() if is_image(x, args))
    require(pixels or args.encoder != "cnn", f"--encoder cnn needs a Box with a height and a width, got {env.parts}")
    widths = [sum(map(spaces.flatdim, env.parts.values())) - pixels, spaces.flatdim(env.action_space)]
    require(max(widths) <= 10**6, f"a space has {max(widths):,} entries, and the limit is 1,000,000")
    steps = 0 if args.eval_only else fit(args).num_envs * args.num_steps
    needed = steps * (24 * sum(widths) + 2 * pixels + 16 * args.hidden_size) + 48 * args.hidden_size**2  # at least
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf
    require(needed < memory, f"--num-envs times --num-steps needs over {needed / 2**30:,.0f} GiB of memory; lower them")
    if args.cvar_limit is not None or args.cvar_frontier:
        return tools("a CVaR limit").cvar_agent(THIS)(args, env)
    box = isinstance(env.action_space, spaces.Box)
    horizon = fit_horizon(env.time_limit) if box and env.time_limit and args.gamma is None else {}
    num_envs = 16 if args.total_timesteps < (6000 if box else 3000) * args.num_steps else 32  # for enough updates
    return Agent(fit(args, num_envs=num_envs, **horizon), env)


@contextmanager
def isolated(args: Args, *keys: int) -> Iterator[int]:
    """Seed the global generators and set torch up for one block, then put back what the caller had."""
    # Hashed, because Gymnasium gives environment i the seed `seed + i`: runs 1 and 2 would share most streams.
    seed = int(np.random.SeedSequence((args.seed, *keys)).generate_state(1)[0] >> 1)
    with torch.random.fork_rng(range(torch.cuda.is_initialized())), chdir("."), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        for x in attrgetter("backends", "backends.cuda.matmul", "backends.cudnn.conv", "backends.cudnn.rnn")(torch):
            if x.fp32_precision != "ieee":  # under TF32, the update would round more coarsely than acting does
                restore.callback(setattr, x, "fp32_precision", x.fp32_precision)
                x.fp32_precision = "ieee"
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        yield seed


def finished_episodes(rollout: Batch, gamma: float) -> Batch:
    """The totals of the episodes that end in a rollout, the features of those that start, and the logged infos."""
    last = rollout.map(lambda x: x[rollout.valid & rollout.game_over])
    score, length = last.reported[:, :2].T
    return Batch(
        returns=np.where(np.isfinite(score), score, last.episode_return + last.rewards),
        discounted_returns=last.discounted_return + gamma**last.time * last.rewards,
        lengths=np.where(length > 0, length, last.time + 1).astype(int),
        first_features=rollout.features[rollout.valid & (rollout.time == 0)],
        info=rollout.reported[rollout.valid, 2:],
        final_info=rollout.reported[rollout.valid & rollout.done, 2:],
    )


def play_episodes(agent: Agent, stream: int = 2, summarize: Callable = finished_episodes) -> Batch:
    """Evaluate on random numbers of its own, so that a call from anywhere leaves training as it is."""
    kwargs = env_kwargs(agent.args.env_kwargs, agent.args.eval_env_kwargs)
    args = fit(replace(agent.args, env_kwargs=json.dumps(kwargs)))
    step_limit = EVAL_STEP_LIMIT if kwargs.get("max_episode_steps", agent.time_limit) in (None, -1) else 0
    left = np.bincount(np.arange(args.eval_episodes) % args.num_envs)  # taking the first to end would favour short ones
    found = []
    with isolated(args, stream) as seed, closing(make_envs(args, len(left), step_limit)) as envs:
        collector = agent.Collector(agent, len(left), seed, evaluating=True)
        collector.observe(*envs.reset(seed=seed))
        while left.any():
            rollout = collect_rollout(collector, envs, 16)
            rollout.valid &= rollout.game_over.cumsum(0) - rollout.game_over < left  # no step after the last episode
            left = left - (rollout.game_over & rollout.valid).sum(0)
            stopped = rollout.valid & ~rollout.terminated & (rollout.time + 1 == step_limit)  # by our own limit
            found.append(vars(summarize(rollout, args.gamma)) | {"stopped": stopped[stopped]})
    return Batch(**{name: np.concatenate([part[name] for part in found]) for name in found[0]})


def sample_cvar(returns: Array, alpha: float, weights: Array | None = None) -> tuple[float, float]:
    """The CVaR of samples, and its standard error. Rockafellar and Uryasev 2000, doi.org/10.21314/JOR.2000.038."""
    v = np.quantile(returns, alpha, weights=weights, method="inverted_cdf")
    cvar = v - np.average((v - returns).clip(min=0), weights=weights) / alpha
    return float(cvar), float((np.quantile(returns, alpha) - returns).clip(min=0).std() / alpha / len(returns) ** 0.5)


def describe_episodes(agent: Agent, episodes: Batch) -> Json:
    """The `eval` object of summary.json."""
    result = {name: vars(episodes)[name].tolist() for name in ("returns", "discounted_returns", "lengths")}
    result["stopped_episodes"] = int(episodes.stopped.sum())
    result |= dict(mean=float(episodes.returns.mean()), std=float(episodes.returns.std()))
    values, probs = (x.ravel() for x in agent.predict(agent.tensor(episodes.first_features)))  # pooled over episodes
    result["predicted_mean"] = float(np.average(values, weights=probs))
    result["predicted_std"] = math.sqrt(np.cov(values, aweights=probs, ddof=0))
    result["predicted_cvar"], _ = sample_cvar(values, agent.args.cvar_alpha, probs)
    result["cvar"], result["cvar_stderr"] = sample_cvar(episodes.discounted_returns, agent.args.cvar_alpha)
    return result | {"cvar_limit_met": None} | describe_infos(episodes, agent.args)


def describe_infos(episodes: Batch, args: Args) -> Json:
    tags = [f"{kind}/{key}" for kind in ("info", "final_info") for key in args.log_info]
    columns = zip(tags, [*episodes.info.T, *episodes.final_info.T], strict=True)
    return {tag: float(x[np.isfinite(x)].mean()) for tag, x in columns if np.isfinite(x).any()}


def describe_advantages(advantages: Array, values: Array) -> Json:
    advantages, values = (x if len(x) else np.zeros(1) for x in (advantages, values))  # a rollout may be all resets
    explained = 1 - advantages.var() / variance if (variance := (advantages + values).var()) else 0.0
    logs = dict(advantages_std_raw=advantages.std(), explained_variance=explained, mean_error=-advantages.mean())
    return {f"train/{name}": float(x) for name, x in logs.items()}


@torch.no_grad()
def describe_loss(agent: Agent, batch: Batch, terms: Json, log_ratio: Tensor, losses: Tensor, moved: Tensor) -> Json:
    """Means over the valid steps. `terms` are [T, N]; the critics' `losses`, and what the clip `moved`, [T, N, C]."""
    terms["approx_kl"] = log_ratio.expm1() - log_ratio  # unbiased and never negative: joschu.net/blog/kl-approx.html
    terms["clip_fraction"] = log_ratio.expm1().abs() > agent.args.clip_coef
    terms["vf_clip_fraction"] = moved.float().mean(-1)
    terms["twin_gap"] = batch.old_predictions.mean(-1).diff().abs().sum(-1)
    terms |= {f"twin_critic_{number}_loss": loss for number, loss in enumerate(losses.unbind(-1), start=1)}
    sums = (torch.stack(torch.broadcast_tensors(*terms.values())) * batch.valid).sum((1, 2))
    return dict(zip(terms, (sums / batch.valid.sum().clamp(min=1)).tolist(), strict=True))


def describe_update(records: list[Json]) -> Json:
    """Averages over the minibatches that were applied, and counts for those that were not."""
    logs: Json = {"train/minibatches": len(records)}
    if applied := [record for record in records if "nans" not in record]:
        logs |= {f"train/{name}": sum(record[name] for record in applied) / len(applied) for name in applied[0]}
        logs["train/replay_error"] = applied[0]["replay_error"]  # only the first has the weights that acted
    if skipped := len(records) - len(applied):
        nans, infs = (sum(record.get(name, 0) for record in records) for name in ("nans", "infs"))
        counts = dict(nan_samples=nans, inf_samples=infs, nan_count=nans + infs, nan_or_inf=int(nans + infs > 0))
        logs |= {f"error/log_ratio_{name}": x for name, x in counts.items()} | {"error/skipped_minibatches": skipped}
    return logs


class Run:
    """Builds the agent, and writes its folder: settings, a copy of this file, logs, checkpoint.pt and summary.json."""

    def __init__(self, args: Args, cleanup: ExitStack) -> None:
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id.split(':')[-1]}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        args = replace(args, run_dir=(run_dir := os.path.expanduser(args.run_dir or f"runs/{name}")))
        self.folder = Path(run_dir).absolute()  # before a simulator can change the working folder
        self.cleanup = cleanup
        self.counters: Json = dict(updates=0, train_seconds=0.0, skipped_minibatches=0, recent_returns=[])
        self.counters["fitted"] = [name for name in USUAL if getattr(args, name) is None]
        self.failures = 0  # updates in a row in which every minibatch was skipped
        self.warn = cache(lambda message: say(f"warning: {message}"))  # each only once
        if not args.clip_range_vf and any(x != vars(Args)[k] for k, x in asdict(args).items() if "vf_clip" in k):
            self.warn("the flags --vf-clip-* have no effect without --clip-range-vf")
        cleanup.enter_context(isolated(args))
        self.agent = make_agent(args, env := inspect_env(args))
        self.optimizer = make_optimizer(self.agent)
        if env_kwargs(args.eval_env_kwargs):  # fail now, and not after training
            other = inspect_env(replace(args, env_kwargs=json.dumps(env_kwargs(args.env_kwargs, args.eval_env_kwargs))))
            require(env.outline == other.outline, "--eval-env-kwargs must leave the spaces as they are")

    def start(self) -> None:
        empty = not self.folder.is_file() and not any(self.folder.glob("[!.]*"))
        require(empty, f"--run-dir {self.folder} is not an empty folder; choose another, or add --resume")
        self.cleanup.enter_context(FileLock(self.folder / ".lock", timeout=0))
        self.open()
        self.clock = time.perf_counter()

    def open(self, first_step: int = 0, name_of_copy: str = SOURCE.name) -> None:
        """Write down what it takes to repeat the run, and a first checkpoint."""
        settings = asdict(self.agent.args)
        self.unsaved = self.snapshot()  # the checkpoint of the last good update, until it is written
        self.save()
        self.cleanup.callback(self.save)  # so that a signal or an error loses only the update in progress
        versions = {x: metadata.version(x) for x in ("torch", "numpy", "gymnasium", "tyro", "tensorboard")}
        write(self.folder / "settings.json", dict(args=settings, script=SCRIPT, versions=versions))
        write(self.folder / name_of_copy, SOURCE.read_bytes() if SOURCE.is_file() else b"# Trained in a notebook.")
        self.writer = self.cleanup.enter_context(SummaryWriter(self.folder, purge_step=first_step, flush_secs=10))
        self.writer.add_text("hyperparameters", "".join(f"    {name}: {x!r}\n" for name, x in settings.items()))

    def record(self, episodes: Batch, logs: Json) -> None:
        """Count and log one update, and save a checkpoint if one is due."""
        agent = self.agent
        counters = self.counters
        counters["updates"] += 1
        counters["train_seconds"] += time.perf_counter() - self.clock
        counters["skipped_minibatches"] += logs.get("error/skipped_minibatches", 0)
        counters["recent_returns"] = (counters["recent_returns"] + episodes.returns.tolist())[-100:]
        self.clock = time.perf_counter()
        self.failures = 0 if "train/grad_norm" in logs else self.failures + 1
        self.unsaved = self.unsaved if self.failures else self.snapshot()
        logs["charts/SPS"] = agent.global_step / counters["train_seconds"]
        logs["charts/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        if len(episodes.returns):
            logs["charts/episodic_return"] = float(episodes.returns.mean())
            logs["charts/episodic_length"] = float(episodes.lengths.mean())
        logs |= describe_infos(episodes, agent.args)
        self.log(logs)
        if counters["updates"] % 10 == 1 and len(episodes.returns) and len(episodes.first_features):
            values, probs = (x.ravel() for x in agent.predict(agent.tensor(episodes.first_features)))
            predicted = np.random.default_rng(0).choice(values, 1000, p=probs / probs.sum())
            for tag, x in dict(predicted=predicted, realised=episodes.discounted_returns).items():
                self.writer.add_histogram(f"returns/{tag}", x.astype(np.float32), agent.global_step, bins="sturges")

        progress = min(1, agent.global_step / agent.args.total_timesteps)
        if logs.get("train/replay_error", 0) > 0.01:
            self.warn("acting and learning disagree; look for dropout, batch statistics or a change to acting alone")
        if "error/skipped_minibatches" in logs:
            self.warn("skipping minibatches with a non-finite loss or gradient; the tags under error/ count them")
        if progress > 0.5 and not (counters["recent_returns"] or agent.time_limit):
            self.warn("no episode has ended; if none ever does, set max_episode_steps in --env-kwargs")
        if self.failures == 3:
            raise TrainingError("every minibatch of three updates in a row was non-finite; try a lower --learning-rate")
        if due := self.clock - self.saved_at > CHECKPOINT_SECONDS:
            self.save()
        if due or progress == 1 or sys.stderr.isatty():
            latest = np.mean(counters["recent_returns"][-20:] or math.nan)
            line = f"step {agent.global_step:,}  return {latest:.4g}  {logs['charts/SPS']:,.0f} steps/s"
            say(f"[{'#' * int(20 * progress):20}] {line}", end="" if sys.stderr.isatty() and progress < 1 else "\n")

    def log(self, logs: Json) -> None:
        for tag, value in logs.items():
            self.writer.add_scalar(tag, value, self.agent.global_step)

    def snapshot(self) -> Json:
        """A checkpoint. It holds only tensors and plain values, so that it loads without running any code."""
        agent = self.agent
        checkpoint = {name: vars(agent)[name] for name in ("annealing", "time_limit", "facts", "kept")}
        checkpoint |= dict(script=SCRIPT, format_version=FORMAT_VERSION, args=asdict(agent.args))
        checkpoint |= dict(agent=agent.state_dict(), optimizer=self.optimizer.state_dict())
        checkpoint |= dict(counters=self.counters | {"global_step": agent.global_step}, spaces={})
        for key, space in (agent.observation_encoder.spaces | {"action": agent.actions.space}).items():
            checkpoint["spaces"][key] = {name: torch.tensor(x) for name, x in vars(space).items() if name in BOUNDS}
        return tree_map_only(Tensor, Tensor.clone, checkpoint)  # as deepcopy does, and many times faster

    def save(self) -> None:
        if self.unsaved:
            write(self.folder / "checkpoint.pt", self.unsaved)
        self.unsaved = {}
        self.saved_at = time.perf_counter()

    def finish(self) -> Json:
        agent = self.agent
        self.save()
        summary = {"args": asdict(agent.args), "global_step": agent.global_step, **agent.evaluate()}
        summary |= {name: self.counters[name] for name in ("train_seconds", "skipped_minibatches", "fitted")}
        summary["train_return"] = float(np.mean(x)) if (x := self.counters["recent_returns"]) else None
        write(self.folder / "summary.json", summary)
        if result := summary["eval"]:
            self.log({f"final/{key}": x for key, x in result.items() if isinstance(x, float)})
            print(f"Evaluation: return {result['mean']:.4g} +/- {result['std']:.3g} (std)")
            if result["stopped_episodes"]:
                self.warn(f"{result['stopped_episodes']} episodes were cut off after {EVAL_STEP_LIMIT:,} steps")
        print(f"Saved in {agent.args.run_dir}\nView with: tensorboard --logdir {shlex.quote(agent.args.run_dir)}")
        return json.loads(json.dumps(summary))  # as the file has it


def write(path: Path, data: bytes | Json) -> None:
    """Whenever the process dies, `path` holds all of the old content or all of the new."""
    if path.suffix == ".pt" and isinstance(data, dict):
        torch.save(data, buffer := io.BytesIO())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data := buffer.getvalue())):
            raise TrainingError(f"a checkpoint cannot hold {', '.join(unsafe)}; keep tensors and plain Python values")
    with open(draft := path.with_name(f".{path.name}.partial"), "wb") as file:
        file.write(data if isinstance(data, bytes) else json.dumps(data).encode())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def saved_args(run_dir: str | Path, **changes: Any) -> Args:
    """The settings of a saved run, with changes: train(saved_args(folder, resume=True)) continues it."""
    return tools("saved_args").saved_args(THIS, run_dir, **changes)


def load_policy(run_dir: str | Path, greedy: bool | None = None, seed: int = 0, cvar_limit: Any = None) -> Any:
    """A saved policy for your own loop, on the CPU: see distppo_tools/policy.py."""
    return tools("load_policy").load_policy(THIS, run_dir, greedy, seed, cvar_limit)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # the run saves on the way out
    counts = [flag(name) for name, hint in get_type_hints(Args).items() if hint in (int, int | None)]  # may be 1e3
    words = [f"{float(x):.0f}" if y in counts and re.fullmatch(r"\d+e\d", x) else x for y, x in pairwise(sys.argv)]
    typed = [re.sub("^--(no[-_])?|=.*", "", word).replace("-", "_") for word in words if word.startswith("--")]
    try:
        for name in ("env_kwargs", "eval_env_kwargs", "env_wrappers", "log_info"):
            require(typed.count(name) < 2, f"{flag(name)} is given twice; give it once, with all its values")
        args: Any = tyro.cli(Args, args=words)
        args.given = frozenset(typed)
        (partial(tools("--eval-only").print_evaluation, THIS) if args.eval_only else train)(args)
    except (SettingError, TrainingError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, SettingError | Timeout) else 1)


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train
    main()
