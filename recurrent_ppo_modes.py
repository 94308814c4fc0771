# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2.0", "gymnasium>=1.2.2", "tyro>=1.0", "tensorboard>=2.21", "filelock>=3.13"]
# ///
# SPDX-License-Identifier: MIT
"""Recurrent PPO with cached, truncated or full backpropagation through time, and twin clipped scalar critics.

    python recurrent_ppo_modes.py --recurrent-mode truncated --bptt-steps 16 --clip-range-vf 0.2

The update replays the rollout in windows, each from the state that the memory core really had there. The gradient
stops at a window's start, so a mode is a window length: 1 step (cached), --bptt-steps (truncated) or all (full).

    critic   L(V) = (V - lambda-return)^2
    clipped  max(L(V), L(clip(V, around this critic's old V)))
    policy   -min(r * A, clip(r, 1 - eps, 1 + eps) * A),  r = pi / pi_old,  A = GAE over min(V_1, V_2)

Contents: settings, the loop (a first reading can stop there), seams, windows, equations, the network, and plumbing.

Seams, each the only way in. Change one, and training, evaluation, video and loading all follow.

    wrap_env         every environment goes through it
    make_encoder     the module that first sees the observation
    make_critic      the hidden layers of a critic
    Agent.policy     the logits of discrete actions
    BoxActions       the distribution of continuous actions, in its first three members
    make_optimizer   any torch optimiser
    play_episodes    the evaluation; call it anywhere, and training stays as it is

Shapes: T steps, N environments, B samples, S windows, H hidden units, C critics.

An episode's end. Gymnasium spends the next step on the reset, and ignores its action. That step enters no loss and no
statistic, but it shows the final observation, whose value is the bootstrap at a time limit.

    observation   s_0   s_1   s_2   final   s_0
    first          1     0     0      0      1
    real           1     1     1      0      1
    ended          0     0     1      0      0
    terminated     0     0     1      0      0     all 0 if a time limit ended the episode
"""

from __future__ import annotations

import copy
import importlib.util
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import pkgutil
import random
import re
import reprlib
import shlex
import signal
import sys
import threading
import time
import traceback
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, make_dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from numpy import ndarray as Array
from torch import Tensor, distributions, nn
from torch.optim import Adam, Optimizer
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from torch.utils.tensorboard import SummaryWriter

SOURCE = Path(globals().get("__file__", "recurrent_ppo_modes.py")).absolute()  # a notebook has no file
Logs = dict[str, float]
Units = tuple[float, float]  # the mean and the std of the return
Json = dict[str, Any]  # settings, infos, summaries and checkpoints
EMPTY = np.zeros(0)


class Default(float): ...  # marks a setting that nobody has given


@dataclass
class Args:
    """Train recurrent PPO with cached, truncated or full backpropagation through time on a Gymnasium environment."""

    # Run
    seed: int = 1  # seed of the weights, the actions and the environments
    run_dir: str | None = None  # folder for the logs, checkpoint and summary; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir; its settings become the defaults
    device: Literal["auto", "cpu", "cuda"] = "auto"  # where the network runs; auto takes a GPU if there is one
    threads: int = 1  # CPU threads for torch

    # Environment
    env_id: str = "CartPole-v1"  # Gymnasium id; module:Id imports the module first
    env_kwargs: str = "{}"  # keyword arguments for the environment, as one JSON object
    num_envs: int = 32  # parallel environments
    async_envs: bool = False  # give each environment its own process; pays only for slow ones
    bootstrap_truncation: bool = True  # let values look past a time limit, instead of treating it as the end

    # PPO
    total_timesteps: float = 200_000  # transitions to train on, rounded up to a whole rollout
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 3e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate and the entropy bonus linearly to zero, and narrow Box actions
    gamma: float = Default(0.99)  # discount factor; for Box actions, the default follows the time limit
    gae_lambda: float = Default(0.95)  # how far advantages and targets follow real rewards; the default follows gamma's
    clip_coef: float = 0.2  # clip range of the policy's probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the critics' loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this norm
    target_kl: float | None = None  # end an update at the first minibatch whose KL divergence is above this

    # Network
    hidden_size: int = 64  # width of every layer
    core: Literal["lstm", "gru", "ssm", "lru", "attention", "none"] = "lstm"
    """the network's memory; lru is a bank of fixed oscillators, and not the LRU of Orvieto et al."""

    # Backpropagation through time
    recurrent_mode: Literal["cached", "truncated", "full"] = "full"
    """how far back the gradient reaches: one step, a window of --bptt-steps, or the whole rollout"""
    bptt_steps: int = 16  # window length in truncated mode; with --adaptive-bptt, the first one
    burn_in_steps: int = 0  # steps replayed without gradient before each window, to refresh its stored state
    adaptive_bptt: bool = False  # in truncated mode, fit the window to how far back the policy looks
    gradient_checkpointing: bool = False
    """recompute the core's and the critics' activations in the backward pass: less memory, more time"""

    # Critics
    twin_critics: bool = True  # train two critics and trust the lower one
    normalize_returns: bool = True  # let the critics predict (return - mean) / std
    clip_range_vf: float | None = None  # turn value clipping on, with this width in the critics' units
    vf_clip_reduction: Literal["per_critic", "joint"] = "per_critic"
    """take max(unclipped, clipped) for each critic, or after averaging the critics"""

    # Evaluation
    eval_episodes: int = 32  # episodes played after training
    eval_greedy: bool = False  # evaluate the likeliest action instead of sampling
    eval_only: bool = False  # evaluate the checkpoint in --run-dir and print the result as JSON
    capture_video: bool = False  # record one episode of the final policy

    # PPO
    initial_std: float = 0.6  # of continuous actions before training, where 1 is half of their range

    # Environment
    env_wrappers: tuple[str, ...] = ()  # each a module:callable that takes an environment and returns one; in order
    encoder: Literal["auto", "mlp", "cnn"] = "auto"  # what first sees the observation; auto takes a CNN for images
    normalize_observations: bool = True  # standardise each number of a Box by its running mean and std
    action_masks: bool = True  # obey an action_mask in the info or in a Dict observation
    log_info: tuple[str, ...] = ()  # keys of the info to log, as info/KEY
    observe_reward: bool = False  # show the network its last reward

    # Experiments
    exp_name: str = SOURCE.stem  # names the run's folder, and groups runs in a report
    init_from: str | None = None  # start a new run from this run's weights and statistics
    eval_every: float | None = None  # also evaluate every so many steps, and keep the best checkpoint in best/
    eval_env_kwargs: str = "{}"  # laid over --env-kwargs in evaluations, for held-out settings
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "distppo"  # with --track
    wandb_entity: str | None = None  # with --track: the team or user

    typed = frozenset[str]()  # no flag: the settings that a command line named, even if at their defaults

    def __post_init__(self) -> None:
        check_types(self)
        require(self, "at least 1", lambda x: x >= 1, "threads num_envs total_timesteps num_steps num_minibatches")
        require(self, "at least 1", lambda x: x >= 1, "update_epochs hidden_size eval_every")
        require(self, "at least 0", lambda x: x >= 0, "seed ent_coef vf_coef eval_episodes")
        require(self, "above 0", lambda x: x > 0, "learning_rate clip_coef max_grad_norm target_kl clip_range_vf")
        require(self, "above 0", lambda x: x > 0, "initial_std")
        require(self, "between 0 and 1", lambda x: 0 <= x <= 1, "gamma gae_lambda")
        require(self, "at least 1", lambda x: x >= 1, "bptt_steps")
        require(self, "at least 0", lambda x: x >= 0, "burn_in_steps")


# ---- The loop --------------------------------------------------------------------------------------------------------


def train(args: Args, callback: Callable[[int, Logs], object] | None = None) -> Json:
    """Train an agent, evaluate it, and return the summary.

    callback(global_step, logs) is called after each update, and a true result ends training there.
    """
    if args.eval_only:
        return evaluate_checkpoint(args)
    with sparing_the_caller():
        agent = new_agent(args)
        run = Run(agent, make_optimizer(agent), Window(args))
        with run.opened():
            ppo(run, agent, run.controller, callback)
            return run.finish()


def ppo(run: Run, agent: Agent, window: Window, callback: Callable | None) -> None:
    """Schulman et al. 2017, arxiv.org/abs/1707.06347."""
    args = agent.args
    first_rates = [group["lr"] for group in run.optimizer.param_groups]
    with run.training() as (envs, player):
        while (progress := run.global_step / args.total_timesteps) < 1:
            agent.anneal(1 - progress if args.anneal_lr else 1)
            for group, rate in zip(run.optimizer.param_groups, first_rates, strict=True):
                group["lr"] = rate * agent.annealing

            # 1. Play. 2. Compute advantages and targets. 3. Learn.
            rollout = collect_rollout(player, envs, args.num_steps)
            batch, logs = make_batch(agent, rollout)
            records = update(agent, run.optimizer, batch, rollout.states, window.length)

            # 4. Only now change what the network will see, so that the update has replayed exactly what was played.
            agent.observation_stats.update(rollout.observations[rollout.real])
            if agent.reward_stats:
                agent.reward_stats.update(rollout.rewards[rollout.real])
            logs["train/bptt_steps"] = window.length
            if window.adaptive:
                logs |= window.adapt(agent, batch, rollout.states)
            logs |= describe_update(records, args)
            run.record(rollout, logs)
            if callback and callback(run.global_step, logs):
                break


def collect_rollout(player: Player, envs: Envs, num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. An array [N, ...] that you add to `step` is logged, and in `own`."""
    steps = Steps(num_steps + 1)
    episodes = []
    for _ in range(num_steps):
        step = dict(observations=envs.observations, real=~envs.ended, first=envs.lengths == 0, states=player.state)
        step |= dict(pixels=envs.pixels, masks=envs.masks)
        inputs, features, actions = player.act(envs.observations, envs.pixels, envs.masks)
        rewards, terminated = envs.step(actions)
        step |= dict(inputs=inputs, features=features, policy=player.policy, actions=player.samples)
        step |= dict(rewards=rewards, terminated=terminated, ended=envs.ended, infos=envs.infos)
        steps.append(step)

        player.receive(rewards)
        episodes += envs.finished_episodes(player.so_far, terminated)
        if not step["real"].all():
            player.forget(~step["real"])
    steps.append(dict(features=player.peek(envs.observations, envs.pixels)))  # to bootstrap

    fields = steps.stacked()
    own = {name: fields.pop(name) for name in list(fields) if name not in Rollout._fields}
    log_probs, _ = player.agent.actions.log_prob_and_entropy(fields["policy"], player.agent.tensor(fields["actions"]))
    return Rollout(**fields, log_probs=log_probs.detach(), episodes=episodes, own=own)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout) -> tuple[Batch, Logs]:
    """Compute advantages and targets in reward units, move the return scale, then express everything in it."""
    args = agent.args
    real = rollout.real
    terminal = rollout.terminated if args.bootstrap_truncation else rollout.ended

    # Advantages for the actor and lambda-returns for the critics, both from the lower critic.
    values = agent.predict(rollout.features)
    advantages = gae(rollout.rewards, values, terminal, rollout.ended, args.gamma, args.gae_lambda)
    returns = values[:-1] + advantages
    logs = describe_advantages(advantages[real], values[:-1][real])

    # The critics predict (return - mean) / std.
    old_units = agent.units()
    agent.return_stats.update(returns[real].ravel())
    popart(agent.critics, old_units, agent.units())
    mean, std = agent.units()
    targets = agent.tensor((returns - mean) / (std or 1.0))
    old_predictions = agent.critics(rollout.features[:-1])

    advantages = normalize_advantages(advantages, real, agent.return_stats.std, agent.advantage_stats)
    if not advantages.any():
        logs["warn/advantages_uniform_skipped_normalization"] = 1.0
    batch = Batch(
        inputs=rollout.inputs,
        actions=agent.tensor(rollout.actions),
        real=agent.tensor(real),
        advantages=agent.tensor(advantages),
        old_log_probs=rollout.log_probs,
        old_predictions=old_predictions,
        targets=targets,
        critic_weights=agent.tensor(critic_weights(real, rollout.first)),
        pixels=agent.place(rollout.pixels),
        masks=agent.place(rollout.masks),
        own=Own({name: agent.place(x) for name, x in rollout.own.items()}),
    )
    return batch, logs


def ppo_loss(agent: Agent, batch: Batch, state: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of some sequences, replayed from the core's `state`. A term that you add to `terms` is logged."""
    args = agent.args
    features = agent.replay(batch.inputs, state, 1 - batch.real, batch.pixels).flatten(0, 1)  # [B, H]
    batch = batch.map(lambda x: x.flatten(0, 1))

    outputs = agent.policy(features, batch.masks)
    log_probs, entropy = agent.actions.log_prob_and_entropy(outputs, batch.actions)
    log_ratio = (log_probs - batch.old_log_probs) * batch.real
    policy = policy_loss(log_ratio, batch.advantages, args.clip_coef)

    unclipped, clipped, moved = agent.critics.losses(agent.critics(features), batch.old_predictions, batch.targets)
    value = value_loss(unclipped, clipped, args.vf_clip_reduction)

    terms = dict(real=batch.real, log_ratio=log_ratio, policy=policy, entropy=entropy, value=value)
    means = batch.old_predictions  # [B, C]
    terms |= dict(unclipped=unclipped, clipped=clipped, moved=moved, twin_gap=means.amax(1) - means.amin(1))
    bonus = agent.annealing * args.ent_coef * entropy
    if isinstance(agent.actions, BoxActions):
        bonus = bonus - OVERSHOOT_COEF * agent.actions.overshoot(outputs)
    losses = (policy - bonus) * batch.real + args.vf_coef * value * batch.critic_weights  # [B]
    return losses.sum() / batch.real.sum().clamp(min=1), {name: term.detach() for name, term in terms.items()}


def update(agent: Agent, optimizer: Optimizer, batch: Batch, states: Tensor, length: int) -> list[dict[str, Tensor]]:
    """Train on one rollout, a few windows of `length` steps at a time. Returns a record of each minibatch."""
    args = agent.args
    num_steps, num_envs = batch.real.shape
    windows = torch.cartesian_prod(torch.arange(0, num_steps, length), torch.arange(num_envs)).to(agent.device)
    records: list[dict[str, Tensor]] = []
    for chosen in minibatches(len(windows), args, agent.device):
        state = burn_in(agent, batch, states, windows[chosen], args.burn_in_steps * (length < num_steps))
        loss, terms = ppo_loss(agent, cut_windows(batch, windows[chosen], length), state)
        if args.target_kl and records and args.target_kl < approx_kl(terms["log_ratio"], terms["real"]) < math.inf:
            break
        records.append(terms | gradient_step(agent, optimizer, loss, terms["log_ratio"]))
    return records


# ---- Seams and records -----------------------------------------------------------------------------------------------


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """The environment to use. Put your wrappers here."""
    for name in args.env_wrappers:
        env = find_wrapper(name)(env)
    return env


def make_encoder(space: spaces.Space, args: Args) -> nn.Module:
    """The module that first sees an observation: [B, *space.shape] -> [B, any width].

    Each part of a Dict or Tuple gets its own. An image comes scaled to 0..1, any other Box standardised, and a
    Discrete or MultiDiscrete one-hot.
    """
    return ImageEncoder(space.shape or ()) if is_image(space, args) else nn.Flatten()


def make_critic(width: int) -> nn.Sequential:
    """Any layers, [B, width] -> [B, width]. Critics adds the linear one that gives the outputs, which popart moves."""
    return nn.Sequential(linear(width, width, gain=math.sqrt(2)), NormalizedReLU())


def make_optimizer(agent: Agent) -> Optimizer:
    """Any optimiser, with any parameter groups: annealing, clipping and the guard against NaN hold for all."""
    return Adam(agent.parameters(), agent.args.learning_rate, eps=1e-5, fused=True)


class Rollout(NamedTuple):
    """T steps of N environments."""

    observations: Array  # [T, N, observation size]
    inputs: Tensor  # [T, N, input size]
    actions: Array  # [T, N, action size]
    rewards: Array  # [T, N]
    real: Array  # [T, N]
    first: Array  # [T, N]
    terminated: Array  # [T, N]
    ended: Array  # [T, N]
    features: Tensor  # [T + 1, N, H]
    states: Tensor  # [T, N, state size], before each step
    episodes: list[Episode]  # those that ended
    policy: Tensor = torch.zeros(0)  # [T, N, the actor's outputs], as they acted
    log_probs: Tensor = torch.zeros(0)  # [T, N], of the actions under them
    pixels: Array = EMPTY  # [T, N, size of the images], in their own dtype
    masks: Array = EMPTY  # [T, N, the actor's outputs], true where an action is allowed
    infos: Array = EMPTY  # [T, N, info_tags], NaN where a step has none
    own: Mapping[str, Array] = {}  # what you add to a step


class Own(dict[str, Tensor]):
    def clone(self) -> Own:  # as every other field of a Batch can
        return copy.deepcopy(self)


class Batch(NamedTuple):
    """What the gradient steps need, each [T, N, ...]. Predictions and targets are in the critics' units."""

    inputs: Tensor
    actions: Tensor
    real: Tensor
    advantages: Tensor
    old_log_probs: Tensor
    old_predictions: Tensor
    targets: Tensor
    critic_weights: Tensor
    pixels: Tensor | None = None
    masks: Tensor | None = None
    own: Own = Own()

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        own = Own({name: change(x) for name, x in self.own.items()})
        return Batch._make([*(x if x is None else change(x) for x in self[:-1]), own])


class Steps:
    """Copies each step into arrays that are made once. A list of small ones would fragment the memory."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.fields: Json = {}
        self.counts: dict[str, int] = {}

    def append(self, step: Mapping[str, Array | Tensor]) -> None:
        for name, x in step.items():
            t = self.counts.get(name, 0)
            if t == 0:
                shape = (self.length, *x.shape)
                self.fields[name] = x.new_empty(shape) if isinstance(x, Tensor) else np.empty(shape, x.dtype)
            elif x.dtype != self.fields[name].dtype:
                raise TypeError(f"a step's {name} changed from {self.fields[name].dtype} to {x.dtype}")
            self.fields[name][t] = x
            self.counts[name] = t + 1

    def stacked(self) -> Json:
        return {name: self.fields[name][:count] for name, count in self.counts.items()}


# ---- Backpropagation through time ------------------------------------------------------------------------------------


def window_length(args: Args) -> int:
    """All that tells the three modes apart."""
    lengths = {"cached": 1, "truncated": args.bptt_steps, "full": args.num_steps}
    if args.core == "none" and args.num_minibatches > args.num_envs:  # without memory, a step is a whole sequence
        return 1
    return min(lengths[args.recurrent_mode], args.num_steps)


def cut_windows(batch: Batch, windows: Tensor, length: int) -> Batch:
    """Cut windows [S, 2], each a first step and an environment, out of a batch: [T, N, ...] -> [length, S, ...]."""
    num_steps, num_envs = batch.real.shape
    steps = windows[:, 0] + torch.arange(length, device=windows.device)[:, None]  # [length, S]
    rows = (steps.clamp(max=num_steps - 1) * num_envs + windows[:, 1]).flatten()
    cut = batch.map(lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, steps.shape))
    inside = steps < num_steps  # the last window may hang over the rollout's end
    return cut._replace(real=cut.real * inside, critic_weights=cut.critic_weights * inside)


@torch.no_grad()
def burn_in(agent: Agent, batch: Batch, states: Tensor, windows: Tensor, count: int) -> Tensor:
    """The state to start each window from: the one stored `count` steps earlier, replayed under the current weights.

    Kapturowski et al. 2019, openreview.net/forum?id=r1lyTjAqYX.
    """
    starts, envs = windows.T
    state = states[(starts - count).clamp(min=0), envs]  # [S, state size]
    for back in range(min(count, len(states) - 1), 0, -1):
        steps = (starts - back).clamp(min=0)
        pixels = None if batch.pixels is None else batch.pixels[steps, envs]
        advanced = agent.step(batch.inputs[steps, envs], state, pixels)[1] * batch.real[steps, envs, None]
        state = torch.where(starts[:, None] >= back, advanced, state)  # nothing precedes the rollout's first step
    return state


def run_checkpointed(core: nn.Module, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
    """Run a core in chunks of sqrt(T) steps, and keep only the states between chunks for the backward pass."""
    size = math.ceil(math.sqrt(len(x)))
    outputs = []
    for x_chunk, reset_chunk in zip(x.split(size), reset.split(size), strict=True):
        # Only the reentrant form frees the fused LSTM's workspace, which is most of the memory.
        output, state = recompute_in_backward(core, x_chunk, state, reset_chunk, use_reentrant=True)
        outputs.append(output)
    return torch.cat(outputs), state


@torch.no_grad()
def memory_share(agent: Agent, windows: Batch, state: Tensor) -> float:
    """The share of the policy's variance at the windows' last step that goes if all start from the same state.

    The gradient at that state is about as large on any task: it says only that the core can remember. This says whether
    the policy uses what is remembered.
    """
    starts = state, state.mean(0).expand_as(state)
    lasts = (agent.replay(windows.inputs, start, 1 - windows.real, windows.pixels)[-1] for start in starts)
    outputs, blind = map(agent.policy, lasts)
    deviations = outputs - outputs.mean(0)  # [S, action size]
    return float((((outputs - blind) * deviations).sum() / deviations.square().sum()).nan_to_num(0))


class Window:
    """The window length, which --adaptive-bptt tunes after each update."""

    def __init__(self, args: Args) -> None:
        self.length = window_length(args)
        self.adaptive = args.adaptive_bptt and args.recurrent_mode == "truncated"

    def adapt(self, agent: Agent, batch: Batch, states: Tensor) -> Logs:
        """Lengthen the window while the policy still leans on what came before it, and shorten it once it does not."""
        num_steps, num_envs = batch.real.shape
        starts = torch.arange(0, num_steps - self.length + 1, self.length)
        windows = torch.cartesian_prod(starts, torch.arange(num_envs)).to(agent.device)
        share = memory_share(agent, cut_windows(batch, windows, self.length), burn_in(agent, batch, states, windows, 0))
        change = max(1, self.length // 4) * ((share > 0.1) - (share < 0.03))
        self.length = min(max(self.length + change, 1), num_steps)
        return {"train/memory_share": share}

    def state_dict(self) -> Json:
        return {"length": self.length}

    def load_state_dict(self, state: Json) -> None:
        if self.adaptive:
            self.length = state["length"]


# ---- The critics' equations ------------------------------------------------------------------------------------------


@torch.no_grad()
def popart(critics: Critics, old_units: Units, new_units: Units) -> None:
    """Rewrite each critic's last layer for a new (mean, std), so that its predictions in reward units stay put.

    van Hasselt et al. 2016, arxiv.org/abs/1602.07714.
    """
    old_mean, old_std = old_units
    mean, std = new_units
    if old_std:  # an untrained critic has no predictions to keep
        for layer in critics.last_layers():
            layer.weight.mul_(old_std / std)
            layer.bias.mul_(old_std / std).add_((old_mean - mean) / std)


class Critics(nn.Module):
    """One or two heads, each with the expected return in normalised units."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        bodies = (make_critic(args.hidden_size) for _ in range(1 + args.twin_critics))
        self.heads = nn.ModuleList(body.append(linear(args.hidden_size, 1, 0.01)) for body in bodies)

    def last_layers(self) -> list[nn.Linear]:
        return [head[-1] for head in self.heads]  # type: ignore[index]

    def values(self, features: Tensor) -> Tensor:
        return torch.cat([head(features) for head in self.heads], dim=-1)  # [..., C]

    def forward(self, features: Tensor) -> Tensor:
        if self.args.gradient_checkpointing and features.requires_grad:  # else the heads outweigh a checkpointed core
            return torch.cat([recompute_in_backward(self.values, x, use_reentrant=False) for x in features.split(512)])
        return self.values(features)

    def lower(self, features: Tensor) -> Tensor:
        """The lower of the predictions. Twin critics: arxiv.org/abs/1802.09477."""
        return self(features).amin(-1)

    def losses(self, values: Tensor, old: Tensor, returns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unclipped loss, the clipped loss, and how far the clip moved the prediction: [B, C] each."""
        delta = self.args.clip_range_vf
        loss = (values - returns[:, None]).square()
        if delta is None:
            return loss, loss, torch.zeros_like(loss)
        clipped = values.clamp(old - delta, old + delta)
        return loss, (clipped - returns[:, None]).square(), (clipped - values).detach().abs()


# ---- PPO's equations -------------------------------------------------------------------------------------------------


def gae(rewards: Array, values: Array, terminal: Array, ended: Array, gamma: float, lam: float) -> Array:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lambda A_(t+1), with no V_(t+1) if terminal and no A_(t+1) if ended.

    [T, N], [T + 1, N] -> [T, N]. Schulman et al. 2016, arxiv.org/abs/1506.02438.
    """
    advantages = rewards + gamma * ~terminal * values[1:] - values[:-1]
    carry = gamma * lam * ~ended
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


def fit_horizon(args: Args, time_limit: int) -> None:
    """Control looks ahead a fifth of an episode, and 40 to 200 steps. Hansen et al. 2024, arxiv.org/abs/2310.16828."""
    if isinstance(args.gamma, Default):
        args.gamma = 1 - 5 / min(max(time_limit, 200), 1000)
        if isinstance(args.gae_lambda, Default):
            args.gae_lambda = 1 - 5 * (1 - args.gamma)


def normalize_advantages(advantages: Array, real: Array, return_std: float, stds: RunningStats | None = None) -> Array:
    """Centre the real steps' advantages, and divide by the mean std of the last ten rollouts or so, kept in `stds`.

    A rollout's own std would make one in which nothing happened count as much as one with a disaster. The policy would
    then take bets that rarely lose, and would follow the critic's noise once the task is solved.
    """
    chosen = advantages[real]
    if len(chosen) < 2 or chosen.std() <= 1e-6 * return_std:  # nothing but rounding errors
        return np.zeros_like(advantages)
    stds = stds or RunningStats()
    stds.update(chosen.std(keepdims=True), memory=10)
    return (advantages - chosen.mean()) / stds.mean * real


def critic_weights(real: Array, first: Array) -> Array:
    """Each step's weight in the critics' loss: 1, but episodes' first steps together weigh at least 5% of all steps.

    When episodes are long, first steps are rare and their blank memory is like no other state, so the critics would
    neglect the very prediction that tells what an episode is worth. Weighting by state does not bias a prediction.
    """
    return np.where(first, max(1, 0.05 * real.sum() / max(1, first.sum())), real)


def policy_loss(log_ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """The clipped surrogate, for each sample. Schulman et al. 2017, arxiv.org/abs/1707.06347."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages)


def value_loss(unclipped: Tensor, clipped: Tensor, reduction: str) -> Tensor:
    """The worse loss, so that moving past the clip earns nothing. [B, C] -> [B]. See arxiv.org/abs/2005.12729."""
    if reduction == "joint":
        return torch.maximum(unclipped.mean(-1), clipped.mean(-1))
    return torch.maximum(unclipped, clipped).mean(-1)


def approx_kl(log_ratio: Tensor, real: Tensor) -> Tensor:
    """KL(old || new) as the mean of r - 1 - log r: unbiased, and never negative. joschu.net/blog/kl-approx.html."""
    return (log_ratio.expm1() - log_ratio).sum() / real.sum().clamp(min=1)


def minibatches(count: int, args: Args, device: torch.device) -> Iterator[Tensor]:
    """Shuffled indices of `count` sequences, for every epoch. Each sequence is used once in an epoch."""
    for _ in range(args.update_epochs):
        yield from torch.randperm(count).to(device).tensor_split(min(args.num_minibatches, count))


def gradient_step(agent: Agent, optimizer: Optimizer, loss: Tensor, log_ratio: Tensor) -> dict[str, Tensor]:
    """One step with a clipped gradient. If anything is not finite, weights and optimiser stay as they are."""
    optimizer.zero_grad()
    loss.backward()
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    core_norm = nn.utils.get_total_norm([p.grad for p in agent.core.parameters() if p.grad is not None])
    norm = nn.utils.clip_grad_norm_(trained, agent.args.max_grad_norm)
    skipped = ~(norm + loss.detach() + log_ratio.sum()).isfinite()
    if not skipped:
        optimizer.step()
    return dict(norm=norm, core_norm=core_norm, skipped=skipped)


# ---- The network -----------------------------------------------------------------------------------------------------


class Agent(nn.Module):
    """inputs -> encoder -> core -> actor and critics, with a skip past the core so that memory is optional."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        self.args = args
        self.device = pick_device(args)
        self.env_spec = env.spec
        self.observation_space = env.observation_space
        numbers = [part for part, _ in leaves(env.observation_space) if not is_image(part, args)]
        self.observation_stats = ObservationStats(spaces.Tuple(numbers))
        self.return_stats = ReturnStats()
        self.advantage_stats = RunningStats()
        self.reward_stats = ReturnStats() if args.observe_reward else None
        self.annealing = 1.0  # the share of the learning rate and of the entropy bonus that is left
        self.kept: Json = {}  # your own state, such as visit counts: a checkpoint saves and restores it
        self.heard = Heard()
        self.tanh_actor = False  # see migrate
        self.warned: set[str] = set()
        self.home = Path.cwd()  # where the paths of the settings start

        space = env.action_space
        self.actions = BoxActions(space, args.initial_std) if isinstance(space, spaces.Box) else DiscreteActions(space)
        self.senses = Senses(env.observation_space, args)
        last_action = self.actions.width * (args.core != "none")  # see Player.inputs
        self.encoder = first_layer(self.senses.width, last_action, args.observe_reward, args.hidden_size)
        self.core: Any = CORES[args.core](args.hidden_size, args.num_steps)
        self.actor = mlp(args.hidden_size, self.actions.width * self.actions.OUTPUTS, NormalizedReLU())
        self.critics = Critics(args)
        self.to(self.device)

    def step(self, inputs: Tensor, state: Tensor, pixels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features [N, H] for the heads, and the core's next state."""
        x = self.encoder(self.senses(inputs, pixels))
        memory, state = self.core.step(x, state)
        return x + memory, state

    def replay(self, inputs: Tensor, state: Tensor, reset: Tensor, pixels: Tensor | None = None) -> Tensor:
        """The same features for whole sequences: [T, N, H]."""
        x = self.encoder(self.senses.in_pieces(inputs, pixels))
        if self.args.gradient_checkpointing and self.core.state_size:
            return x + run_checkpointed(self.core, x, state, reset)[0]
        return x + self.core(x, state, reset)[0]

    def policy(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        """For acting and for learning: the logits of discrete actions, or what BoxActions.distribution takes."""
        outputs = self.actor(features)
        return outputs if masks is None else outputs.masked_fill(~masks, -1e9)  # -inf would make the entropy NaN

    @torch.no_grad()
    def predict(self, features: Tensor) -> Array:
        """The lower critic's expected return, in reward units."""
        mean, std = self.units()
        return mean + std * self.critics.lower(features).double().numpy(force=True)

    def anneal(self, share: float) -> None:
        if isinstance(self.actions, BoxActions):
            self.actions.log_std.data -= NARROWING * max(0, self.annealing - share)
        self.annealing = share

    def units(self) -> Units:
        """A critic's output y means mean + std * y in reward units. Both are 0 until the first reward."""
        return (float(self.return_stats.mean), self.return_stats.std) if self.args.normalize_returns else (0.0, 1.0)

    def having(self, **changes: object) -> Agent:
        """The same network and statistics, under other settings."""
        other = copy.copy(self)
        other.args = changed(self.args, **changes)
        return other

    def tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def place(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)  # in its own dtype


# Training draws from torch's generator. Other players bring their own, and a greedy one has none.
Chance = torch.Generator | np.random.Generator | None
Acted = tuple[Tensor, Tensor, Array]


class Player:
    """An agent in the middle of N episodes, with all that it remembers of each."""

    def __init__(self, agent: Agent, count: int, seed: int, greedy: bool = False) -> None:
        self.agent = agent
        self.rng: Chance = None if greedy else np.random.default_rng(seed)
        self.state = torch.zeros(count, agent.core.state_size, device=agent.device)
        self.last_actions = np.zeros((count, agent.actions.width), np.float32)
        self.last_rewards = np.zeros(count)
        self.so_far = np.zeros(count)  # the discounted return so far
        self.discount = np.ones(count)  # gamma^t

    def inputs(self, observations: Array, xp: ModuleType = np) -> Tensor:
        """What the network is shown. An export traces this with tensors, and torch for `xp`."""
        agent = self.agent
        normalize = agent.args.normalize_observations
        parts = [agent.observation_stats.normalize(observations, xp) if normalize else observations]
        if agent.args.core != "none":  # without a core, the last action would be a back door to memory
            parts.append(self.last_actions)
        if stats := agent.reward_stats:
            parts.append(xp.asinh(self.last_rewards[:, None] / (math.hypot(stats.mean, stats.std) or math.inf)))
        return torch.cat([agent.tensor(part) for part in parts], 1)

    @torch.inference_mode()
    def act(self, observations: Array, pixels: Array | None = None, masks: Array | None = None) -> Acted:
        """The network's inputs, its features, and actions for the environments."""
        agent = self.agent
        inputs = self.inputs(observations)
        features, self.state = agent.step(inputs, self.state, None if pixels is None else agent.place(pixels))
        self.policy = agent.policy(features, None if masks is None or masks.all() else agent.place(masks))
        self.samples, actions = agent.actions.sample(self.policy, self.rng)
        self.last_actions = agent.actions.squash(torch.from_numpy(self.samples)).numpy()
        return inputs, features, actions

    @torch.no_grad()
    def peek(self, observations: Array, pixels: Array | None = None) -> Tensor:
        """The features that `act` would compute, without remembering anything."""
        images = None if pixels is None else self.agent.place(pixels)
        return self.agent.step(self.inputs(observations), self.state, images)[0]

    def receive(self, rewards: Array) -> None:
        self.last_rewards = rewards
        self.so_far = self.so_far + self.discount * rewards
        self.discount = self.discount * self.agent.args.gamma

    def forget(self, which: Array) -> None:
        self.state = self.state * self.agent.tensor(~which[:, None])
        self.last_actions = self.last_actions * ~which[:, None]
        self.last_rewards = self.last_rewards * ~which
        self.so_far = np.where(which, 0.0, self.so_far)
        self.discount = np.where(which, 1.0, self.discount)


class Senses(nn.Module):
    """Takes an observation apart into numbers and pixels, and hands each part to its module from make_encoder."""

    def __init__(self, space: spaces.Space, args: Args) -> None:
        super().__init__()
        self.space = space
        self.parts = [part for part, _ in leaves(space)]
        self.images = [is_image(part, args) for part in self.parts]
        self.encoders = nn.ModuleList(make_encoder(part, args) for part in self.parts)
        self.sizes = [spaces.flatdim(part) for part in self.parts]
        self.shapes = [(isinstance(p, ARRAY_SPACES) and p.shape) or (spaces.flatdim(p),) for p in self.parts]
        blanks = (torch.zeros(1, *shape) for shape in self.shapes)
        self.width = sum(encoder(blank).shape[-1] for encoder, blank in zip(self.encoders, blanks, strict=True))

    def read(self, observations: object, count: int) -> tuple[Array, Array]:
        """A row of numbers and a row of pixels for each of `count` observations. Bytes stay bytes."""
        numbers = [np.zeros((count, 0))]
        pixels: list[Array] = [np.zeros((count, 0), np.uint8)]
        for (part, value), image in zip(leaves(self.space, observations), self.images, strict=True):
            if image:
                pixels.append(np.asarray(value, pixel_type(part)).reshape(count, -1))
            else:
                numbers.append(flatten(part, value, count))
        return np.hstack(numbers), np.hstack(pixels)

    def forward(self, inputs: Tensor, pixels: Any = None) -> Tensor:
        """[..., input size], [..., size of the images] -> [..., width + the inputs that follow the observation]."""
        if not any(self.images) and all(type(encoder) is nn.Flatten for encoder in self.encoders):
            return inputs  # the loop below would give the same, and cost 3% of a run
        rest = inputs.flatten(end_dim=-2)
        seen = []
        for part, shape, image, encoder in zip(self.parts, self.shapes, self.images, self.encoders, strict=True):
            if image:
                x, pixels = pixels.flatten(end_dim=-2).tensor_split([math.prod(shape)], -1)
                x = x * (1 / brightest(part))
            else:
                x, rest = rest.tensor_split([math.prod(shape)], -1)
            seen.append(encoder(x.unflatten(-1, shape)))
        return torch.cat([*seen, rest], -1).unflatten(0, inputs.shape[:-1])

    def in_pieces(self, inputs: Tensor, pixels: Tensor | None) -> Tensor:
        """The same for sequences. Many images go in pieces that the backward pass recomputes, to bound the memory."""
        if pixels is None or pixels.nbytes <= PIECE_BYTES:
            return self(inputs, pixels)
        count = math.ceil(pixels.nbytes / PIECE_BYTES)
        pieces = zip(inputs.flatten(0, 1).chunk(count), pixels.flatten(0, 1).chunk(count), strict=True)
        seen = [recompute_in_backward(self, *piece, use_reentrant=False) for piece in pieces]
        return torch.cat(seen).unflatten(0, inputs.shape[:2])


def image_axes(shape: Sequence[int]) -> list[int]:
    """Height and width: the two neighbouring axes that hold the largest square. Others are channels or frames."""
    first = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), shape[i] == shape[i + 1]))
    return [first, first + 1]


def is_image(space: spaces.Space, args: Args) -> bool:
    """For auto, a grid of at least 5 by 5: of bytes or booleans, or of floats from 0 to 1 or 255 with channels."""
    if args.encoder == "mlp" or not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) < 2:
        return False
    box: Any = space
    pixels = pixel_type(box) is np.uint8 or (len(box.shape) > 2 and not box.low.any() and box.high.max() in (1, 255))
    return args.encoder == "cnn" or (pixels and min(space.shape[axis] for axis in image_axes(space.shape)) >= 5)


def pixel_type(space: spaces.Space) -> type:
    return np.uint8 if isinstance(space, spaces.MultiBinary) or space.dtype in (np.uint8, bool) else np.float32


def brightest(space: spaces.Space) -> float:
    high = float(np.abs(space.high).max()) if isinstance(space, spaces.Box) else 1.0
    return high if 0 < high < 1e30 else 1.0


class ImageEncoder(nn.Module):
    """The three convolutions of Mnih et al. 2015, doi.org/10.1038/nature14236, or just one for a small grid."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.axes = [1 + axis for axis in image_axes(shape)]
        height, width = (shape[axis - 1] for axis in self.axes)
        channels = math.prod(shape) // (height * width)
        side = min(height, width)
        self.layers = nn.Sequential()
        for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if side >= 36 else [(16, min(3, side), 1)]:
            layer = nn.Conv2d(channels, outputs, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels = outputs

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim(self.axes, [-2, -1]).unsqueeze(1).flatten(1, -3)  # [B, channels, height, width]
        features = self.layers(images.contiguous(memory_format=torch.channels_last)).flatten(1)  # the faster layout
        # A fixed size, or a dim image such as a grid of small codes would be drowned by the next layer's biases.
        return F.normalize(features) * (0.25 * math.sqrt(features.shape[1]))


def linear(inputs: int, outputs: int, gain: float = 1.0, bias: Tensor | float = 0.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    layer.bias.data[:] = bias
    return layer


def first_layer(observed: int, last_action: int, others: int, width: int) -> nn.Sequential:
    inputs = observed + last_action + others
    layer = linear(inputs, width, gain=math.sqrt(2 * max(1, width / inputs)))  # unit variance from few inputs too
    layer.weight.data[:, observed : observed + last_action] = 0  # early actions are noise, and would drown memory
    layer.bias.data.normal_(0, 0.5)  # without biases, NormalizedReLU could not tell an input from twice that input
    return nn.Sequential(layer, nn.ReLU())


def mlp(width: int, outputs: int, activation: nn.Module, bias: Tensor | float = 0.0) -> nn.Sequential:
    """A head that starts out close to `bias`."""
    return nn.Sequential(linear(width, width, gain=math.sqrt(2)), activation, linear(width, outputs, 0.01, bias))


class NormalizedReLU(nn.Module):
    """The heads' activation. ReLU, because tanh is odd and slow to learn an even function such as CartPole's value.

    Normalised, because otherwise large inputs get values that move faster than others, and the policy chases that gap.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]).relu()


# A core is a module with a `state_size` and two methods. To add one, write these and list it in CORES and in Args.
#     step(x [N, H], state [N, size]) -> output [N, H], state                          one step, for acting
#     forward(x [T, N, H], state [N, size], reset [T, N]) -> outputs [T, N, H], state  the state is zero after a reset


def chrono_biases(width: int, horizon: int) -> Tensor:
    """Gate biases that make units remember for 2 to `horizon` steps, on a log scale. arxiv.org/abs/1804.11188."""
    return torch.linspace(0, math.log(horizon), width)


class LSTMCore(nn.Module):
    """An LSTM that replays whole sequences in one call, resets included: many times faster than a masked loop.

    `forward` adds an input that shuts all the gates on reset steps. That leaves the state, and any
    gradient through it, at exactly zero. The weights only keep a place for its column, which is never read.
    """

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = 2 * width
        self.lstm = nn.LSTM(width, width)
        w_input, _, bias, other_bias = (p.data for p in self.lstm.parameters())  # gates: input, forget, cell, output
        memory = chrono_biases(width, horizon)
        w_input *= 1 + 3 * memory.repeat(4)[:, None]  # a slow unit must be able to open for one input
        bias.copy_(torch.cat([-memory, memory, torch.zeros(2 * width)]))
        other_bias.zero_()
        self.lstm.input_size += 1
        self.lstm.weight_ih_l0 = nn.Parameter(F.pad(w_input, (0, 1)))

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The same weights as one cell: nn.LSTM's set-up costs more than a single step does.
        h, c = torch.lstm_cell(F.pad(x, (0, 1)), state.chunk(2, -1), *self.lstm.all_weights[0])
        return h, torch.cat([h, c], -1)

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        h, c = (part.contiguous() for part in state[None].chunk(2, -1))
        reset = reset[..., None].to(x)
        weight, *_ = self.lstm.parameters()
        shut = torch.cat([weight[:, :-1], weight.new_full((len(weight), 1), -1e4)], 1)
        inputs = torch.cat([x * (1 - reset), reset], -1)
        outputs, (h, c) = torch.func.functional_call(self.lstm, {"weight_ih_l0": shut}, (inputs, (h, c)))
        return outputs, torch.cat([h[0], c[0]], -1)


class GRUCore(nn.Module):
    """The plain way to train a recurrent network: a loop over time that masks the state. Clear, and slow."""

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = width
        self.cell = nn.GRUCell(width, width)
        memory = chrono_biases(width, horizon)
        self.cell.bias_ih.data[width : 2 * width] = memory  # gates: recall, keep, candidate
        self.cell.weight_ih.data *= 1 + 3 * memory.repeat(3)[:, None]  # a slow unit must be able to open for one input

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self.cell(x, state)
        return state, state

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        cell = self.cell
        width = self.state_size
        # The inputs' part of the cell does not depend on the state, so it is taken for all steps at once.
        gates, candidates = F.linear(x, cell.weight_ih, cell.bias_ih).split(2 * width, -1)
        biases = F.pad(gates, (0, width)) + cell.bias_hh
        weights = cell.weight_hh.T
        outputs = []
        for bias, candidate, alive in zip(biases, candidates, 1 - reset[..., None], strict=True):
            recall, keep, recalled = torch.addmm(bias, state, weights).chunk(3, -1)
            candidate = torch.addcmul(candidate, recall.sigmoid(), recalled).tanh()
            state = torch.lerp(candidate, state, keep.sigmoid()) * alive
            outputs.append(state)
        return torch.stack(outputs), state


def linear_scan(a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """Every h_t = a_t * h_(t-1) + b_t of a sequence [T, ...], in log2(T) rounds instead of T."""
    a, b = torch.broadcast_tensors(a, b.to(torch.result_type(a, b)))
    return LinearScan.apply(a, b, state)


def scan_in_place(a: Tensor, h: Tensor) -> Tensor:
    """h_t += a_t * h_(t-1), in order. Two steps in a row are one step of the same form, so the odd ones go first."""
    if len(h) > 1:
        h[1::2].addcmul_(a[1::2], h[:-1:2])
        scan_in_place(a[1::2] * a[:-1:2], h[1::2])
        h[2::2].addcmul_(a[2::2], h[1:-1:2])
    return h


class LinearScan(torch.autograd.Function):
    """The gradient of a scan is a scan backwards in time, which is cheaper than letting autograd retrace each round."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
        h = b.clone(memory_format=torch.contiguous_format)
        h[0] += a[0] * state
        scan_in_place(a, h)
        ctx.save_for_backward(a, h, state)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        a, h, state = ctx.saved_tensors
        following = a.index_select(0, -torch.arange(len(a), device=a.device) % len(a))  # a_(t+1), latest first
        grad = scan_in_place(following.conj_physical_(), grad.flip(0)).flip(0)
        grad_a = grad * torch.cat([state[None], h[:-1]]).conj() if ctx.needs_input_grad[0] else None
        return grad_a, grad, grad[0] * a[0].conj()


class SSMCore(nn.Module):
    """h = a(x) * h + b(x). The gates do not look at h, so a sequence is one scan. minGRU: arxiv.org/abs/2410.01201."""

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = width
        self.keep = linear(width, width)
        self.write = linear(width, width)
        self.keep.bias.data = memory = chrono_biases(width, horizon)
        self.keep.weight.data *= 1 + 1.7 * memory[:, None]  # a slow unit must be able to open for one input

    def coefficients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        a = self.keep(x).sigmoid()
        return a, (1 - a) * self.write(x)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.coefficients(x)
        state = a * state + b
        return state, state

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.coefficients(x)
        keep = 1 - reset[..., None]
        outputs = linear_scan(a * keep, b * keep, state)
        return outputs, outputs[-1]


class LRUCore(nn.Module):
    """A bank of fixed oscillators, h = lambda h + sqrt(1 - |lambda|^2) b(x). Phases tell how long ago things came.

    Beside them, the gated units of an SSMCore hold on to single things. The state has those last, after each
    oscillator's real and imaginary part. It is not the LRU of arxiv.org/abs/2303.06349, which learns its lambdas.
    """

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        count = 3 * width // 2
        self.state_size = 2 * count + width
        times = torch.linspace(math.log(16), math.log(128), count).exp()[torch.randperm(count)]
        radii = (-1 / times).exp()
        angles = (torch.arange(count) + 0.5) * math.pi / count
        self.lambdas = nn.Buffer(radii * torch.stack([angles.cos(), angles.sin()]))  # real and imaginary parts
        self.gains = nn.Buffer((1 - radii**2).sqrt())
        self.write = linear(width, count)
        self.read = nn.Linear(2 * count, width, bias=False)
        self.gated = SSMCore(width, horizon)

    def parts(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pairs, gated = state.tensor_split([-self.gated.state_size], -1)
        return pairs[:, ::2], pairs[:, 1::2], gated

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        real, imaginary, gated = self.parts(state)
        cos, sin = self.lambdas
        b = self.gains * self.write(x)
        pairs = torch.stack([cos * real - sin * imaginary + b, sin * real + cos * imaginary], -1).flatten(1)
        held, gated = self.gated.step(x, gated)
        return self.read(pairs) + held, torch.cat([pairs, gated], -1)

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        real, imaginary, gated = self.parts(state)
        keep = 1 - reset[..., None]
        b = self.gains * self.write(x) * keep
        h = linear_scan(torch.complex(*self.lambdas) * keep, b, torch.complex(real, imaginary))
        pairs = torch.view_as_real(h).flatten(2)
        held, gated = self.gated(x, gated, reset)
        return self.read(pairs) + held, torch.cat([pairs[-1], gated], -1)


class AttentionCore(nn.Module):
    """Linear attention that forgets: S = keep(x) S + k v^T, and the output reads q^T S. arxiv.org/abs/2006.16236.

    A key has two parts. One is a clock, orthogonal to those of the 127 steps before, so that a linear query can ask for
    "five steps ago" or "the mirror of now". The other is a soft choice of a slot, to look things up by their content.
    The state is S and then the episode's step.
    """

    CLOCK = 128  # numbers: a cosine and a sine for each angle
    SLOTS = 32
    VALUE = 8  # numbers
    CHUNK = 128  # steps that are replayed in one product, whose cost grows with their square

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = (self.CLOCK + self.SLOTS) * self.VALUE + 1
        self.angles = nn.Buffer((torch.arange(self.CLOCK // 2) + 0.5) * 2 * math.pi / self.CLOCK)
        self.when = linear(width + self.CLOCK, self.CLOCK, gain=0.1)
        self.slots = linear(width, 2 * self.SLOTS)
        self.value = linear(width, self.VALUE)
        self.keep = linear(width, 1, gain=0.1, bias=6)  # at first, things fade over e^6 = 400 steps
        self.read = linear(self.VALUE, width, gain=2)  # through an asinh, since a slot may hold a large sum

    def project(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The query, the key, the value, and the log of the share of S that is kept."""
        phases = time * self.angles
        clock = torch.cat([phases.cos(), phases.sin()], -1) / math.sqrt(len(self.angles))
        wanted, written = (part.softmax(-1) for part in self.slots(x).chunk(2, -1))
        query = torch.cat([self.when(torch.cat([F.normalize(x, dim=-1), clock], -1)), wanted], -1)
        return query, torch.cat([clock, written], -1), self.value(x), F.logsigmoid(self.keep(x))

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        matrix, time = state.tensor_split([-1], -1)
        query, key, value, log_keep = self.project(x, time)
        matrix = (log_keep.exp() * matrix).unflatten(-1, (-1, self.VALUE)) + key[:, :, None] * value[:, None]
        found = (query[:, None] @ matrix)[:, 0]
        return self.read(found.asinh()), torch.cat([matrix.flatten(1), time + 1], -1)

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for x_chunk, reset_chunk in zip(x.split(self.CHUNK), reset.split(self.CHUNK), strict=True):
            output, state = self.chunk(x_chunk.transpose(0, 1), state, reset_chunk.T[..., None])
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs), state

    def chunk(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        """Every step reads the first S and the earlier steps of its own episode at once. [N, T, H], [N, T, 1]."""
        matrix, time = state.tensor_split([-1], -1)
        matrix = matrix.unflatten(-1, (-1, self.VALUE))
        resets = reset.cumsum(1)
        seen = ((resets == resets.mT) * (1 - reset.mT)).tril()  # [N, T, T]: whether step t remembers step s
        lasts = resets == 0  # whether it remembers the first state
        age = seen.sum(-1, keepdim=True) + lasts * time[:, None]
        query, key, value, log_keep = self.project(x, age - 1)
        faded = seen @ log_keep
        weights = seen * (faded - faded.mT).clamp(max=0).exp()
        carried = lasts * faded.exp()
        found = (weights * (query @ key.mT)) @ value + carried * (query @ matrix)
        matrix = carried[:, -1:] * matrix + key.mT @ (weights[:, -1, :, None] * value)
        return self.read(found.asinh()) * (1 - reset), torch.cat([matrix.flatten(1), age[:, -1]], -1)


class NoCore(nn.Module):
    """No memory: the heads see the encoder alone."""

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = 0

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), state

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), state


CORES = {"lstm": LSTMCore, "gru": GRUCore, "ssm": SSMCore, "lru": LRUCore, "attention": AttentionCore, "none": NoCore}


class DiscreteActions(nn.Module):
    """Independent categorical choices: one for a Discrete space, several for MultiDiscrete and MultiBinary."""

    OUTPUTS = 1

    def squash(self, samples: Tensor) -> Tensor:
        return samples

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.space = space
        self.starts, sizes = choices(space)
        self.sizes = sizes.tolist()
        self.width = int(sizes.sum())
        self.offsets = sizes.cumsum() - sizes

    def sample(self, logits: Tensor | Array, rng: Chance) -> tuple[Array, Array]:
        """An action as the loss takes it, one-hot, and as the environment does."""
        scores = as_array(logits)
        if isinstance(rng, np.random.Generator):
            scores = scores + rng.gumbel(size=scores.shape)  # the argmax is then a softmax sample
        elif rng:  # the same noise from torch
            noise = [torch.empty(len(scores), n).exponential_(generator=rng) for n in self.sizes]
            scores = scores - torch.cat(noise, 1).log().numpy()
        picks = np.array([scores[:, i : i + n].argmax(1) for i, n in zip(self.offsets, self.sizes, strict=True)]).T
        return one_hot(picks + self.offsets, self.width), as_member(self.space, picks + self.starts)

    def log_prob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = torch.cat([part.log_softmax(-1) for part in logits.split(self.sizes, -1)], -1)
        return (log_probs * actions).sum(-1), -(log_probs * log_probs.exp()).sum(-1)

    def describe(self, logits: Tensor) -> dict[str, Tensor]:
        return {"probabilities": torch.cat([part.softmax(-1) for part in logits.split(self.sizes, -1)], -1)}


# Over the run, the log std falls by this much, besides what it learns. Noise that costs a little at every step, or
# much but rarely, is lost in the advantages' own, so the gradient alone would leave the final policy clumsy.
NARROWING = 1.5
OVERSHOOT_COEF = 0.01  # beyond a bound all actions are alike, so nothing else would bring a mean back


class BoxActions(nn.Module):
    """Independent continuous choices, from a distribution that the first three members define."""

    OUTPUTS = 1  # of the actor, for each entry of an action

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Normal(outputs, self.log_std.exp(), validate_args=False)  # a NaN must reach the guard

    def squash(self, samples: Tensor) -> Tensor:
        return samples  # in units where -1 and 1 are the bounds of the space

    def __init__(self, space: spaces.Box, std: float = 1.0) -> None:
        super().__init__()
        self.space = space
        self.width = space.low.size
        self.low = space.low.astype(float).ravel()
        self.high = space.high.astype(float).ravel()
        infinity = 1e30 if np.issubdtype(space.dtype, np.floating) else 2**31 - 1  # a dtype's largest number means that
        self.bounded = (self.low > -infinity) & (self.high < infinity)
        low, high = np.where(self.bounded, [self.low, self.high], [[-1], [1]])
        self.center = ((high + low) / 2).clip(self.low, self.high)
        self.radius = (high - low) / 2
        self.log_std = nn.Parameter(torch.full([self.width], math.log(std)))

    @torch.no_grad()
    def sample(self, mean: Tensor | Array, rng: Chance) -> tuple[Array, Array]:
        """An action as the loss takes it, before squashing and clipping, and as the environment does."""
        policy = self.distribution(torch.as_tensor(mean, device=self.log_std.device))
        if not isinstance(rng, np.random.Generator):
            samples = policy.sample() if rng else policy.mean
        elif isinstance(policy, distributions.Normal):
            samples = policy.loc + policy.scale * policy.loc.new_tensor(rng.standard_normal(policy.batch_shape, "f"))
        else:  # torch's distributions know only its global generator
            with own_generators(int(rng.integers(2**31))):
                samples = policy.sample()
        actions = self.center + self.radius * self.squash(samples).numpy(force=True)
        return samples.numpy(force=True), as_member(self.space, actions.clip(self.low, self.high))

    def log_prob_and_entropy(self, mean: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.distribution(mean)
        return policy.log_prob(actions).sum(-1), policy.entropy().sum(-1)

    def overshoot(self, outputs: Tensor) -> Tensor:
        """The squared distance of the mean from the space."""
        excess = (self.squash(self.distribution(outputs).mean).abs() - 1).relu()
        return excess.square() @ excess.new_tensor(self.bounded)

    def describe(self, outputs: Tensor) -> dict[str, Tensor]:
        """In the environment's units: the greedy action, and half the span from one std below it to one above."""
        policy = self.distribution(outputs)
        center, radius = (outputs.new_tensor(x) for x in (self.center, self.radius))
        span = self.squash(policy.mean + policy.stddev) - self.squash(policy.mean - policy.stddev)
        return {"mean": center + radius * self.squash(policy.mean), "std": radius * span / 2}


class RunningStats(nn.Module):
    """Mean and variance of all samples so far, in float64. A module, so that they are saved with the weights."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: float = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, samples: Array, memory: float = math.inf) -> None:
        """With a `memory`, older samples fade, so that about that many count."""
        if len(samples):
            self.count = min(self.count + len(samples), memory)
            share = len(samples) / self.count
            shift = samples.mean(0) - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * samples.var(0)

    def get_extra_state(self) -> Json:
        return {"count": self.count, "mean": torch.tensor(self.mean), "variance": torch.tensor(self.variance)}

    def set_extra_state(self, state: Json) -> None:
        self.count = state["count"]
        self.mean = state["mean"].numpy()
        self.variance = state["variance"].numpy()


class ReturnStats(RunningStats):
    @property
    def std(self) -> float:
        """Zero until the first reward. The floor is relative, so that the unit of reward never matters."""
        return max(math.sqrt(self.variance), 1e-6 * abs(float(self.mean)))


class ObservationStats(RunningStats):
    def __init__(self, space: spaces.Space) -> None:
        super().__init__(spaces.flatdim(space))
        self.numeric = is_numeric(space)

    def normalize(self, observations: Array, xp: ModuleType = np) -> Array:
        if not self.count:
            return observations.clip(-10, 10)
        std = np.sqrt(self.variance + 1e-24 * self.mean**2 + 1e-100)  # the floor is above rounding errors, in any unit
        scaled = ((observations - xp.asarray(self.mean)) / xp.asarray(std)).clip(-10, 10)
        return xp.where(xp.asarray(self.numeric), scaled, observations)  # one-hot and binary parts stay as they are


# ======================================================================================================================
# The algorithm ends here. Below is plumbing: environments, logs, checkpoints, evaluation and the command line.
# ======================================================================================================================

SCRIPT = "recurrent_ppo_modes"
FORMAT_VERSION = 5
NETWORK_SETTINGS = ("core", "hidden_size", "initial_std", "twin_critics", "normalize_returns")
UNREMARKABLE_SETTINGS = ("run_dir", "resume", "eval_only", "device", "exp_name")
SIZE_LIMITS = {"num_envs": 65_536, "hidden_size": 4096, "eval_episodes": 10**7, "threads": 1024}
MAX_WIDTH = 10**6  # of actions, and of an observation outside its images
PIECE_BYTES = 2**23  # of pixels; a CNN's activations and scratch memory take about 15 times as much
CHECKPOINT_SECONDS = 15
PROGRESS_SECONDS = 10
EVAL_STEP_LIMIT = 10_000  # for an episode of an environment that has no time limit
VIDEO_STEPS = 1000  # at most, since every frame is kept in memory
MAX_LIVES = 20  # ends in a row without a score that count as lost lives, so that an evaluation always ends
SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
MEAN_TOLERANCE = 0.05  # of the returns' std: a larger error in the critics' mean draws a warning


class SettingError(ValueError):
    """The run cannot start as asked: exit status 2."""


class TrainingError(RuntimeError):
    """The run cannot go on: exit status 1."""


class Interrupted(KeyboardInterrupt):
    """One of SIGNALS arrived; the argument is its number."""


def say(message: str, end: str = "\n") -> None:
    """Wipes the progress bar first. If nobody is listening any more, training goes on."""
    with suppress(OSError):
        print(("\r\033[K" if sys.stderr.isatty() else "") + message, end=end, file=sys.stderr, flush=True)


def warn_once(agent: Agent, kind: str, message: str) -> None:
    if kind not in agent.warned:
        agent.warned.add(kind)
        say(f"warning: {message}")


def stack(items: Any) -> Any:
    return torch.stack(items) if isinstance(items[0], Tensor) else np.array(items)


# ---- Spaces and environments -----------------------------------------------------------------------------------------

ARRAY_SPACES = (spaces.Box, spaces.MultiBinary)
SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
OLD_GYM = "seems to follow the old Gym. Gymnasium has its own spaces, and its reset gives 2 values, its step 5"


def children(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def leaves(space: spaces.Space, value: Any = None) -> list[tuple[Any, Any]]:
    """The simple spaces inside a space, each with its part of `value`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(space, value)]
    return [leaf for key, part in children(space) for leaf in leaves(part, None if value is None else value[key])]


def leaf_names(space: spaces.Space, name: str = "observation") -> list[str]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [name]
    return [leaf for key, part in children(space) for leaf in leaf_names(part, f"{name}.{key}")]


def name_entry(senses: Senses, column: int, image: bool = False) -> str:
    """What a column of the numbers, or of the pixels, is in the environment's observation."""
    parts = zip(leaf_names(senses.space), senses.sizes, senses.images, strict=True)
    entries = (f"entry {i} of {name}" for name, size, kind in parts if kind == image for i in range(size))
    return next(itertools.islice(entries, column, None))


def describe_space(space: Any) -> Json:
    """A space in plain values, as a checkpoint holds it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"kind": kind, "parts": [[key, describe_space(part)] for key, part in children(space)]}
    if isinstance(space, spaces.Box):
        low, high = ((x.ravel()[:1] if (x == x.flat[0]).all() else x).tolist() for x in (space.low, space.high))
        return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.array(space.n).tolist()}
    kind, name = ("Discrete", "n") if isinstance(space, spaces.Discrete) else ("MultiDiscrete", "nvec")
    return {"kind": kind, name: getattr(space, name).tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}


def rebuild_space(kind: str, **fields: Any) -> spaces.Space:
    if kind in ("Dict", "Tuple"):
        parts = [(key, rebuild_space(**part)) for key, part in fields["parts"]]
        return spaces.Dict(parts) if kind == "Dict" else spaces.Tuple(part for _, part in parts)
    if kind == "Box":
        fields |= {end: np.resize(np.array(fields[end], fields["dtype"]), fields["shape"]) for end in ("low", "high")}
    return {space.__name__: space for space in SIMPLE_SPACES}[kind](**fields)


def as_seen(space: spaces.Space, args: Args) -> object:
    """What matters of an observation space: the order of its keys does, and the bounds of a Box only in an image."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [(key, as_seen(part, args)) for key, part in children(space)]
    return (space.shape, is_image(space, args) and brightest(space)) if isinstance(space, spaces.Box) else space


def check_spaces(agent: Agent, observation_space: spaces.Space, action_space: spaces.Space, source: str) -> None:
    mine = agent.observation_space
    if as_seen(mine, agent.args) != as_seen(observation_space, agent.args):
        raise SettingError(f"the observation space is {mine}, but {observation_space} {source}")
    if agent.actions.space != action_space:
        raise SettingError(f"the action space is {agent.actions.space}, but {action_space} {source}")


def readable(space: spaces.Space, ignored: list[str]) -> spaces.Space:
    """An observation space without its text entries, whose keys are added to `ignored`."""
    if isinstance(space, spaces.Dict):
        text = [key for key, part in space.items() if isinstance(part, spaces.Text) or part.dtype == np.dtype(str)]
        ignored += text
        if parts := [(key, readable(part, ignored)) for key, part in space.items() if key not in text]:
            return spaces.Dict(parts)
    elif isinstance(space, spaces.Tuple) and space:
        return spaces.Tuple(readable(part, ignored) for part in space)
    elif isinstance(space, SIMPLE_SPACES):
        return space
    raise unsupported(space, "observe", "gives one or several of")


def unsupported(space: object, verb: str, cure: str) -> SettingError:
    cure = f"Wrap the environment so that it {cure} Box, Discrete, MultiDiscrete or MultiBinary"
    old = type(space).__module__.startswith("gym.")
    return SettingError(f"cannot {verb} a {type(space).__name__} space: {space}. {f'It {OLD_GYM}' if old else cure}")


def is_numeric(space: spaces.Space) -> Array:
    """Which columns of a flattened observation come from a Box."""
    parts = [part for part, _ in leaves(space)]
    return np.repeat([isinstance(part, spaces.Box) for part in parts], [spaces.flatdim(part) for part in parts]) > 0


def choices(space: Any) -> tuple[Array, Array]:
    """The first value, and the number of values, of each entry of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int).ravel(), np.full(space.shape, 2).ravel()
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(sizes).astype(int)


def one_hot(columns: Array, width: int) -> Array:
    rows = np.zeros((len(columns), width), np.float32)
    rows[np.arange(len(columns))[:, None], columns] = 1
    return rows


def as_member(space: Any, rows: Array) -> Array:
    """Flat actions [N, size] in the shape and dtype of their space."""
    return (rows if space.dtype.kind == "f" else rows.round()).astype(space.dtype).reshape(len(rows), *space.shape)


def flatten(space: spaces.Space, observations: Any, count: int) -> Array:
    """gymnasium.spaces.flatten for `count` observations at once, and with a check of discrete values."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.hstack([flatten(part, observations[key], count) for key, part in children(space)])
    rounded = isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float16)  # as a vector environment does
    rows = np.asarray(observations, space.dtype if rounded else float).astype(float).reshape(count, -1)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows
    starts, sizes = choices(space)
    if (outside := ~((starts <= rows) & (rows < starts + sizes)).all(1)).any():
        raise TrainingError(f"environment {outside.argmax()} gave the observation {rows[outside][0]}, outside {space}")
    return one_hot(rows.astype(int) - starts + sizes.cumsum() - sizes, sizes.sum()).astype(float)


def read_mask(space: spaces.Space, observation: object, info: Json) -> Array | None:
    """The actions that are allowed, as one row of booleans, if the info or the observation says."""
    mask = info.get("action_mask", observation.get("action_mask") if isinstance(observation, dict) else None)
    if mask is None or isinstance(space, spaces.Box):
        return None
    mask = np.hstack([np.ravel(part) for part in mask] if isinstance(mask, tuple | list) else [np.ravel(mask)]) != 0
    _, sizes = choices(space)
    if len(mask) != (size := sizes.sum()):
        raise ValueError(f"an action_mask of {len(mask)} entries, where {space} needs {size}; see --no-action-masks")
    if not np.logical_or.reduceat(mask, sizes.cumsum() - sizes).all():
        raise ValueError(f"an action_mask that allows nothing, at a step that needs an action: {mask.astype(int)}")
    return mask


def as_array(value: object) -> Array:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def conform(space: Any, value: Any) -> Any:
    """An observation in the shapes and dtypes of its space, unless that would change its meaning."""
    if isinstance(space, spaces.Dict):
        if missing := [key for key in space if not isinstance(value, Mapping) or key not in value]:
            raise ValueError(f"an observation without the key {missing[0]!r}, where {space} is declared")
        return {key: conform(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple | list | Array) and len(value) == len(space):
        return tuple(map(conform, space, value))
    array = as_array(value)
    if array.dtype == space.dtype and array.shape == space.shape:
        return array
    if array.dtype.kind in "biuf" and space.dtype and array.squeeze().shape == tuple(n for n in space.shape if n != 1):
        cast = array.astype(space.dtype)
        if space.dtype.kind == "f" or (cast == array).all():
            return cast.reshape(space.shape)
    came = f"{type(value).__name__} of shape {array.shape} and dtype {array.dtype}"
    raise ValueError(f"the observation {reprlib.repr(value)} ({came}), where {space} is declared")


class Tidy(gym.Wrapper):
    """Holds an environment to its contract, and keeps what is used of its infos: the rest could crash a vector loop."""

    def __init__(self, env: gym.Env, main_pid: int, args: Args | None = None) -> None:
        super().__init__(env)
        self.ignored: list[str] = []
        self.observation_space = self.seen = readable(env.observation_space, self.ignored)
        self.args = args or Args()
        self.in_worker = os.getpid() != main_pid
        self.ask_mask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def reset(self, **kwargs: Any) -> tuple[object, Json]:
        observation, _, _, _, info = self.checked("reset", **kwargs)
        return observation, info

    def step(self, action: object) -> tuple[object, float, bool, bool, Json]:
        return self.checked("step", action)

    def checked(self, method: str, *action: object, **kwargs: object) -> tuple[object, float, bool, bool, Json]:
        """Faults become Gymnasium's plain errors: a worker that raises what cannot be pickled would hang the run."""
        try:
            result: Any = getattr(self.env, method)(*action, **kwargs)
        except Exception as error:
            if "unpack (expected 5" in str(error) or "reset() got an unexpected keyword" in str(error):
                raise gym.error.Error(f"{self.args.env_id}: {method}() {OLD_GYM}") from error
            if self.in_worker:
                raise gym.error.Error(f"{self.args.env_id}: {method}() raised\n{traceback.format_exc()}") from None
            raise
        if type(result) not in (tuple, list) or len(result) != (5 if action else 2):
            raise gym.error.Error(f"{self.args.env_id}: {method}() gave {reprlib.repr(result)}, and so {OLD_GYM}")
        observation, reward, terminated, truncated, info = result if action else (result[0], 0.0, 0, 0, result[1])
        info = info if isinstance(info, dict) else {}
        try:
            ends = bool(terminated), bool(truncated)
            used = self.used(observation, info, any(ends))
            return conform(self.seen, observation), number(reward, "reward"), *ends, used
        except ValueError as error:
            raise gym.error.Error(f"{self.args.env_id}: {method}() gave {error}") from None

    def used(self, observation: object, info: Json, ended: bool) -> Json:
        used: Json = {}
        for key in self.args.log_info:
            if info.get(key) is not None and math.isfinite(value := number(info[key], f"info[{key!r}]")):
                used |= {f"info/{key}": value} | ({f"final_info/{key}": value} if ended else {})
        if ended and isinstance(score := info.get("episode"), dict) and "r" in score:
            used["/score"] = np.array([number(score["r"], "score"), number(score.get("l", 0), "length")])
        if self.args.action_masks and not ended:
            info = {"action_mask": self.ask_mask()} | info if callable(self.ask_mask) else info  # sb3-contrib's way
            if (mask := read_mask(self.action_space, observation, info)) is not None:
                used["/mask"] = mask
        return used


def number(value: object, name: str) -> float:
    try:
        return float(value if isinstance(value, float | int) else as_array(value).item())
    except (TypeError, ValueError):
        raise ValueError(f"the {name} {reprlib.repr(value)}, where one number is needed") from None


class OneOfVector(gym.Env):
    """An environment that is registered in vector form alone, as a single one that can take wrappers."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = vector
        self.spec = vector.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def first(self, observations: object, infos: Json) -> tuple[object, Json]:
        info = {key: x[0] for key, x in infos.items() if isinstance(x, Array) and np.all(infos.get(f"_{key}", True))}
        if isinstance(infos.get("episode"), dict):
            info["episode"] = infos["episode"]
        return info.get("final_obs", next(gym.vector.utils.iterate(self.vector.observation_space, observations))), info

    def reset(self, **kwargs: Any) -> tuple[object, Json]:
        return self.first(*self.vector.reset(**kwargs))

    def step(self, action: object) -> tuple[object, float, bool, bool, Json]:
        observations, rewards, terminated, truncated, infos = self.vector.step(np.array([action]))
        observation, info = self.first(observations, infos)
        return observation, rewards[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self.vector.close()


def find_wrapper(name: str) -> Callable:
    """A --env-wrappers entry, which must take an environment and nothing else."""
    try:
        wrapper = pkgutil.resolve_name(name)
        inspect.signature(wrapper).bind("env")
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SettingError(f"--env-wrappers {name}: {error}. Name a module:callable of one argument.") from error
    return wrapper


def env_kwargs(args: Args, name: str = "env_kwargs") -> Json:
    try:
        kwargs = json.loads(text := getattr(args, name))
        limit = kwargs.get("max_episode_steps", 1)
    except (ValueError, AttributeError):
        raise SettingError(f'{flag(name)} must be one JSON object, like {{"n": 5}}, got {text}') from None
    if limit in (None, -1):
        return kwargs | {"max_episode_steps": -1}
    if type(limit) is not int or limit < 1:
        raise SettingError(f"{flag(name)}: max_episode_steps must be a positive integer or null, got {limit}")
    return kwargs


def laid_over(below: str, above: str) -> str:
    """Two JSON objects as one, in which the upper wins."""
    both = json.loads(below) | json.loads(above)
    return above if both == json.loads(above) else json.dumps(both)


def make_env(args: Args, **extra: Any) -> Tidy:
    """One environment. Mistakes in the settings become SettingErrors; its own exceptions pass through."""
    limit = extra.pop("max_episode_steps", -1)  # ours counts the agent's steps, so it goes outside of the wrappers
    if (":" in args.env_id or args.env_wrappers) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        if args.env_id.count(":") > 1 or args.env_id.startswith((":", ".")):
            raise gym.error.Error("expected Id or module:Id")
        module, _, name = args.env_id.rpartition(":")
        importlib.import_module(module or "gymnasium")
        if (own := f"{module.split('.')[0]}/{name}") in gym.registry:  # another package may have taken the bare id
            name = own
        if name in gym.registry and not gym.spec(name).entry_point:
            env: gym.Env = OneOfVector(gym.make_vec(name, 1, **env_kwargs(args)))
        else:
            env = gym.make(name, **{"disable_env_checker": True} | env_kwargs(args) | extra)
    except (gym.error.Error, ImportError) as error:
        raise SettingError(f"cannot make --env-id {args.env_id}: {error}") from error
    except TypeError as error:
        reason = str(error).split(" was raised from")[0]
        if "unexpected keyword argument" in reason or "required positional" in reason or "takes no arg" in reason:
            raise SettingError(f"--env-kwargs do not fit {args.env_id}: {reason}") from error
        raise
    if not isinstance(wrapped := wrap_env(env, args), gym.Env):
        raise SettingError(f"--env-wrappers and wrap_env must return an environment, and gave {wrapped!r}")
    return Tidy(gym.wrappers.TimeLimit(wrapped, limit) if limit > 0 else wrapped, os.getpid(), args)


def become_worker(seed: int) -> None:
    """Outlive Ctrl-C, until the main process has saved, but never the main process. Draw numbers of one's own."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()
    torch.set_num_threads(1)  # a forked process has lost torch's other threads, and would wait for them for ever
    seed_everything(seed)


def make_vector_env(agent: Agent, count: int, **extra: Any) -> VectorEnv:
    """The environment's native vector form, which is much faster, if that is the same environment; else Gymnasium's."""
    args = agent.args
    spec = agent.env_spec
    registered = gym.registry.get(spec.id if spec else args.env_id)
    main_pid = os.getpid()

    def make_one(seed: int = 0) -> gym.Env:
        if os.getpid() != main_pid:
            become_worker(seed)
            if registered:  # a spawned worker lacks what your code has registered
                gym.registry.setdefault(registered.id, registered)
        return Tidy(make_env(args, **extra).env, main_pid, args)

    if args.async_envs:
        if multiprocessing.current_process().daemon:
            raise SettingError("--async-envs cannot start workers inside a Pool; use a ProcessPoolExecutor instead")
        makers = [partial(make_one, random.getrandbits(64)) for _ in range(count)]
        return gym.vector.AsyncVectorEnv(makers, daemon=False)  # a daemon may start no process of its own
    if spec and registered and registered.vector_entry_point and not (extra or args.env_wrappers or args.log_info):
        bare = len(spec.additional_wrappers) <= 1 and spec.max_episode_steps == registered.max_episode_steps
        with suppress(TypeError, gym.error.Error):  # a native form may lack some of the keywords
            native = partial(gym.make_vec, spec.id, **env_kwargs(args))
            if bare and Trial.of(native(num_envs=1)).matches(Trial.of(gym.vector.SyncVectorEnv([make_one]))):
                agent.heard.native = True
                return native(num_envs=count)
    return gym.vector.SyncVectorEnv([make_one] * count)


class Trial(NamedTuple):
    """What a vector of one environment answers to a seed and 100 actions."""

    kind: tuple[object, ...]
    answers: list[Array]

    @staticmethod
    def of(env: VectorEnv, meanwhile: Callable[[], object] = list) -> Trial:
        with closing(env):
            keys = {key for key in env.reset(seed=0)[1] if key.startswith("/")}  # masks and scores, which Tidy reads
            env.action_space.seed(0)
            meanwhile()
            answers = []
            for _ in range(100):
                observation, *outcome, infos = env.step(env.action_space.sample())
                answers.append(np.append(flatten(env.single_observation_space, observation, 1), outcome))
                keys |= {key for key in infos if key.startswith("/")}
        return Trial((env.observation_space, env.action_space, env.metadata.get("autoreset_mode"), keys), answers)

    def matches(self, other: Trial) -> bool:
        return self.kind == other.kind and np.allclose(self.answers, other.answers, atol=0)


class Episode(NamedTuple):
    env: int
    total_reward: float
    discounted_return: float
    length: int
    truncated: bool
    first_observation: Array
    first_pixels: Array = EMPTY
    infos: Array = EMPTY  # [2, info_tags]: their sums, and how many steps had each


@dataclass
class Heard:
    """What the environment has shown so far."""

    mask: bool = False
    score: bool = False
    native: bool = False  # vector form


class Envs:
    """A vector environment that flattens and checks what it returns, and keeps each episode's score."""

    def __init__(self, agent: Agent, count: int, seed: int, signals: list[int], **extra: Any) -> None:
        self.agent = agent
        self.count = count
        self.signals = signals
        self.steps = 0
        self.ended = np.zeros(count, bool)
        self.totals = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.unmasked = np.ones((count, agent.actions.width * agent.actions.OUTPUTS), bool)
        self.infos = np.zeros((count, len(info_tags(agent.args))))
        self.info_totals = np.stack([self.infos, self.infos], 1)
        self.unscored = np.zeros(count, int)  # ends in a row that had no info["episode"]
        self.vector: Any = None
        self.vector = self.call(make_vector_env, agent, count, **extra)
        observations, infos = self.call(self.vector.reset, seed=seed)
        self.observe(observations, self.totals, infos)
        self.first_observations = self.observations.copy()
        self.first_pixels = self.pixels.copy()

    def call(self, function: Callable, *args: object, **kwargs: object) -> Any:
        """After any fault, kill the workers: asked to close, a dead or a stuck one would never answer."""
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            for process in getattr(self.vector, "processes", ()):
                process.kill()
                process.join()
                self.vector.closed = True
            if self.agent.args.async_envs and isinstance(error, EOFError | ConnectionError):
                died = TrainingError(f"a worker process of {self.agent.args.env_id} has died")
                raise Interrupted(self.signals[0]) if self.signals else died from None
            if type(error) is gym.error.Error:
                raise TrainingError(str(error)) from error
            raise

    def observe(self, observations: object, rewards: Array, infos: Json | None = None) -> None:
        self.observations, self.pixels = self.agent.senses.read(observations, self.count)
        floats = self.pixels if self.pixels.dtype.kind == "f" else self.pixels[:, :0]
        checks = ("reward", rewards, 1e30), ("observation", self.observations, 1e100), ("image", floats, 1e9)
        for name, x, most in checks:  # anything larger would overflow a statistic or a float32
            if x.size and not np.vdot(x, x) < most**2:
                index, *_ = place = np.unravel_index(np.abs(x).argmax(), x.shape)
                kind = "too large" if np.isfinite(x[place]) else "non-finite"
                entry = f" in {name_entry(self.agent.senses, place[-1], x is floats)}" if x.ndim > 1 else ""
                found = f"a {kind} {name} at its step {self.steps}: {x[place]:g}{entry}"
                raise TrainingError(f"environment {index} gave {found}")
        self.last_infos = infos = infos or {}
        self.agent.heard.mask |= "/mask" in infos
        self.agent.heard.score |= "/score" in infos
        self.masks = infos["/mask"] | ~infos["_/mask"][:, None] if "/mask" in infos else self.unmasked

    def step(self, actions: Array) -> tuple[Array, Array]:
        if self.signals:
            raise Interrupted(self.signals[0])
        observations, rewards, terminated, truncated, infos = self.call(self.vector.step, actions)
        rewards = np.array(rewards, float)
        self.steps += 1
        self.observe(observations, rewards, infos)
        self.totals += rewards
        self.lengths += 1
        if tags := info_tags(self.agent.args):
            columns = [np.where(infos.get(f"_{tag}", False) & ~self.ended, infos.get(tag, 0), np.nan) for tag in tags]
            self.infos = np.column_stack(columns)
            self.info_totals += np.stack([np.nan_to_num(self.infos), ~np.isnan(self.infos)], 1)
            self.info_totals[self.ended] = 0
        if self.ended.any():  # those were reset
            self.totals[self.ended] = self.lengths[self.ended] = 0
            self.first_observations[self.ended] = self.observations[self.ended]
            self.first_pixels[self.ended] = self.pixels[self.ended]
        self.ended = np.logical_or(terminated, truncated)
        return rewards, np.array(terminated, bool)

    def finished_episodes(self, discounted: Array, terminated: Array) -> list[Episode]:
        """Where a task scores itself in info["episode"], that score counts, and an end without one is a lost life."""
        episodes = []
        for i in self.ended.nonzero()[0].tolist():
            score = self.totals.item(i)
            length = self.lengths.item(i)
            if "/score" in self.last_infos and self.last_infos["_/score"][i]:
                score = self.last_infos["/score"].item(i, 0)
                length = int(self.last_infos["/score"][i, 1]) or length
                self.unscored[i] = 0
            elif self.agent.heard.score and terminated[i] and self.unscored[i] < MAX_LIVES:
                self.unscored[i] += 1
                continue
            episode = Episode(
                env=i,
                total_reward=score,
                discounted_return=discounted.item(i),
                length=length,
                truncated=not terminated[i],
                first_observation=self.first_observations[i].copy(),
                first_pixels=self.first_pixels[i].copy(),
                infos=self.info_totals[i].copy(),
            )
            episodes.append(episode)
        return episodes

    def close(self) -> None:
        self.call(self.vector.close)


# ---- Logs and the run ------------------------------------------------------------------------------------------------


def describe_advantages(advantages: Array, values: Array) -> Logs:
    spread, return_variance = (advantages.std(), (advantages + values).var()) if len(values) else (0.0, 0.0)
    explained = 1 - spread**2 / return_variance if return_variance else 0.0
    error = -advantages.mean() if len(values) else 0.0
    return {"train/advantages_std_raw": spread, "train/explained_variance": explained, "train/mean_error": error}


def info_tags(args: Args) -> list[str]:
    """Each key of --log-info is averaged over all steps that have it, and over the last steps of episodes."""
    return [f"{kind}/{key}" for kind in ("info", "final_info") for key in args.log_info]


def describe_infos(totals: Array, args: Args) -> Logs:
    return {tag: float(x / count) for tag, x, count in zip(info_tags(args), *totals, strict=True) if count}


def describe_update(records: list[dict[str, Tensor]], args: Args) -> Logs:
    """Averages over the real samples of all minibatches that were applied, and counts for those that were not."""
    skipped = stack([record["skipped"] for record in records]).tolist()
    logs: Logs = {"train/minibatches": len(records)}
    if any(skipped):
        log_ratio = torch.cat([record["log_ratio"] for record in records])
        logs["error/log_ratio_nan_samples"] = nans = int(log_ratio.isnan().sum())
        logs["error/log_ratio_inf_samples"] = infs = int(log_ratio.isinf().sum())
        logs["error/log_ratio_nan_count"] = nans + infs
        logs["error/log_ratio_nan_or_inf"] = int(nans + infs > 0)
        logs["error/skipped_minibatches"] = sum(skipped)
    if not (applied := [record for record, skip in zip(records, skipped, strict=True) if not skip]):
        return logs
    terms = {name: torch.cat([torch.atleast_1d(r[name]) for r in applied]) for name in applied[0] if name != "skipped"}
    real = terms.pop("real")
    log_ratio = terms.pop("log_ratio")
    for number, loss in enumerate(terms.pop("unclipped").maximum(terms.pop("clipped")).T, start=1):
        terms[f"twin_critic_{number}_loss"] = loss
    terms["vf_clip_fraction"] = terms.pop("moved") > 0
    terms["clip_fraction"] = log_ratio.expm1().abs() > args.clip_coef
    terms["approx_kl"] = approx_kl(log_ratio, real)
    terms["replay_error"] = applied[0]["log_ratio"].abs().max()
    tags = dict(policy="policy_loss", value="value_loss", norm="grad_norm", core_norm="recurrent_grad_norm")
    for name, term in terms.items():
        chosen = term[real > 0] if term.shape[:1] == real.shape else term
        logs[f"train/{tags.get(name, name)}"] = chosen.float().sum().item() / max(1, chosen.numel())
    return logs


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Note a signal instead of dying: Envs.step raises at the next step, between updates. A second one raises."""
    outer = getattr(signal.getsignal(signal.SIGINT), "signals", None)  # an evaluation within a run shares its list
    signals: list[int] = [] if outer is None else outer

    def note(number: int, frame: object) -> None:
        signals.append(number)
        if len(signals) > 1:
            raise Interrupted(signals[0])
        with suppress(OSError):
            os.write(2, b"\nStopping after this step. If it is stuck, a second signal stops at once.\n")

    note.signals = signals  # type: ignore[attr-defined]
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, note))  # which returns the old handler
        yield signals


class Log:
    """TensorBoard, and Weights & Biases."""

    def __init__(self, run: Run, opened: ExitStack) -> None:
        self.run = run
        self.tracker: Any = None
        self.tags: set[str] = set()
        args = run.args
        if args.track:
            import wandb

            names: Json = dict(project=args.wandb_project_name, entity=args.wandb_entity, group=args.exp_name)
            names |= dict(name=run.folder.name, id=run.run_id, dir=run.folder)
            self.tracker = opened.enter_context(wandb.init(**names, config=asdict(args), resume="allow"))
        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(run.folder, purge_step=run.global_step + 1, max_queue=1000, flush_secs=10)
        opened.callback(self.close)
        rows = "".join(f"\n| {name} | `{value}` |" for name, value in asdict(args).items())
        self.writer.add_text("hyperparameters", f"| setting | value |\n| --- | --- |{rows}", run.global_step)

    def add(self, logs: Logs) -> None:
        self.tags |= logs.keys()
        with reporting_write_errors(self.run.folder):
            for tag, value in logs.items():
                self.writer.add_scalar(tag, value, self.run.global_step)
        if self.tracker:
            self.tracker.log(logs | {"global_step": self.run.global_step})

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self.writer.close()


class Watch:
    """Says when training cannot work as it stands."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.warn = partial(warn_once, run.agent)
        self.largest: dict[str, Array] = {}
        self.mean_errors: deque[float] = deque(maxlen=20)
        self.failed_updates = 0

    def check_rollout(self, rollout: Rollout) -> None:
        """Looks for a value 10,000 times the size of nearly all others, and of all before it."""
        for name, values in {"reward": rollout.rewards, "observation": rollout.observations}.items():
            sizes = np.abs(values)
            known = self.largest.get(name, np.zeros(values.shape[2:]))
            self.largest[name] = np.maximum(known, sizes.max((0, 1)))
            if (self.largest[name] > 1e4 * known).any():
                usual = np.maximum(known, np.quantile(sizes, 0.9, axis=(0, 1), method="lower"))
                for t, env, *entry in np.argwhere((sizes > 1e4 * usual) & (usual > 0))[:1]:
                    step = self.run.global_step + rollout.real[:t].sum()
                    found = f"near step {step:,}, environment {env} gave the {name} {values[t, env, *entry]:g}"
                    self.warn(name, f"{found}. It dwarfs the others, whose differences are lost; clip it in a wrapper")
        args = self.run.args
        cut = time_limit(self.run.agent) or (rollout.ended & ~rollout.terminated).any()
        if cut and args.gamma == 1 and args.bootstrap_truncation:
            self.warn("sum", "with --gamma 1, values past a time limit add up for ever; use --no-bootstrap-truncation")

    def check_update(self, logs: Logs) -> None:
        run = self.run
        self.mean_errors.append(logs["train/mean_error"])
        if (error := logs.get("train/replay_error", 0)) > 0.01:  # rounding stays far below that
            causes = "dropout, batch statistics, a change to acting alone, or a core whose step and forward differ"
            self.warn("replay", f"acting and learning disagree (train/replay_error is {error:.2g}); look for {causes}")
        if not (run.recent_returns or time_limit(run.agent)) and run.global_step > run.args.total_timesteps / 2:
            cure = """if none ever does, set a time limit: --env-kwargs '{"max_episode_steps": 1000}'"""
            self.warn("endless", f"no episode has ended, so there is no return to show; {cure}")
        skipped = int(logs.get("error/skipped_minibatches", 0))
        run.skipped_minibatches += skipped
        self.failed_updates = self.failed_updates + 1 if skipped == logs["train/minibatches"] else 0
        if skipped:
            say(f"warning: step {run.global_step:,}: skipped {skipped} minibatches with a non-finite loss or gradient")
        if self.failed_updates == 3:
            raise TrainingError("every minibatch of three updates in a row was non-finite; try a lower --learning-rate")

    def check_mean(self) -> None:
        """Warn if the last 20 rollouts were predicted too high or too low, by more than chance explains."""
        errors = np.array(self.mean_errors)
        if len(errors) == self.mean_errors.maxlen and self.run.updates > 2 * len(errors):
            chance = 3 * errors.std() / math.sqrt(len(errors))
            if abs(errors.mean()) > max(chance, MEAN_TOLERANCE * self.run.agent.return_stats.std):
                say(f"warning: the critics' mean ended {errors.mean():+.3g} off the returns; see train/mean_error")


@contextmanager
def claiming_folder(run: Run) -> Iterator[None]:
    """Lock the run's folder, and write down what it takes to repeat the run."""
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(run.folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise SettingError(f"another run is using {run.name}; wait, or choose another --run-dir") from None
    except OSError as error:
        raise SettingError(f"cannot write to --run-dir {run.name}: {error}") from error
    with held:
        if not (run.args.resume or run.global_step) and (run.folder / "checkpoint.pt").exists():
            raise SettingError(f"{run.name} already holds a run; add --resume, or choose another --run-dir")
        versions = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium", "tyro", "tensorboard")}
        versions["python"] = sys.version.split()[0]
        settings = {"args": asdict(run.args), "script": SCRIPT, "versions": versions}
        write_atomically(run.folder / "settings.json", json.dumps(settings, indent=1).encode())
        if SOURCE.is_file():
            kept = run.folder / SOURCE.name
            if kept.exists() and kept.read_bytes() != SOURCE.read_bytes():
                kept = kept.with_stem(f"{kept.stem}_from_step_{run.global_step}")
            write_atomically(kept, SOURCE.read_bytes())
        yield


class Run:
    """A run's counters and checkpoints. Its folder, signals, log, warnings and ending each have their own keeper."""

    def __init__(self, agent: Agent, optimizer: Optimizer, window: Window) -> None:
        self.agent = agent
        self.args = args = agent.args
        self.optimizer = optimizer
        self.controller = window
        self.global_step = self.updates = self.skipped_minibatches = 0
        self.train_seconds = 0.0
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.run_id = os.urandom(4).hex()
        self.watch = Watch(self)
        self.is_open = False
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id.split(':')[-1]}__{args.exp_name}__{args.seed}")
        self.name = str(Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}_{self.run_id[:4]}"))
        self.folder = agent.home / self.name
        self.checkpoint = load_into(agent) if args.resume else {}
        if args.resume:
            self.resume(self.checkpoint)
        elif args.init_from:
            load_into(agent, args.init_from)
        self.first_step = self.global_step

    def resume(self, checkpoint: Json) -> None:
        vars(self).update(checkpoint["counters"])
        self.agent.annealing = checkpoint["annealing"]
        self.recent_returns.extend(checkpoint["recent_returns"])
        self.controller.load_state_dict(checkpoint["controller"])
        saved, now = (state["param_groups"] for state in (checkpoint["optimizer"], self.optimizer.state_dict()))
        pairs = itertools.zip_longest(saved, now, fillvalue={"params": None})
        if all((old | {"lr": new.get("lr")}).items() <= new.items() for old, new in pairs):
            self.optimizer.load_state_dict(checkpoint["optimizer"] | {"param_groups": now})
        else:
            say("note: make_optimizer has changed; its new settings hold, and its running averages start afresh")
        totals = checkpoint["args"]["total_timesteps"], self.args.total_timesteps
        if self.global_step >= self.args.total_timesteps:
            say(f"note: nothing to train, as the run has {self.global_step:,} steps; raise --total-timesteps for more")
        elif totals[0] != totals[1] and self.args.anneal_lr:
            old, new = (self.args.learning_rate * max(0, 1 - self.global_step / total) for total in totals)
            say(f"note: the learning rate is annealed over the new total, so it jumps from {old:.2g} to {new:.2g}")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder and the log, unless an outer block does."""
        with ExitStack() as opened:
            if not self.is_open:
                opened.enter_context(claiming_folder(self))
                self.log = Log(self, opened)
                self.writer = self.log.writer
                self.is_open = True
                opened.callback(setattr, self, "is_open", False)
            yield

    @contextmanager
    def training(self) -> Iterator[tuple[Envs, Player]]:
        """Open the environments. Save a checkpoint at the end, whatever ends the run."""
        agent = self.agent
        args = self.args
        seed = seed_everything(args.seed, 1, self.global_step)
        if args.resume:
            torch.set_rng_state(self.checkpoint["random_state"])
            if agent.device.type == "cuda" and self.checkpoint["cuda_random_state"] is not None:
                torch.cuda.set_rng_state(self.checkpoint["cuda_random_state"])
        with self.opened(), noting_signals() as signals, closing(Envs(agent, args.num_envs, seed, signals)) as envs:
            player = Player(agent, args.num_envs, seed + args.num_envs)
            player.rng = torch.default_generator
            self.saved = self.shown = time.perf_counter()
            self.started = self.saved - self.train_seconds
            try:
                if not args.resume:
                    self.save()
                yield envs, player
                if args.eval_every and self.global_step > self.first_step:
                    self.log.add(self.evaluate())
                if signals:
                    raise Interrupted(signals[0])
            finally:  # a resumed run saves its new settings only once they have worked
                if self.global_step > self.first_step and self.watch.failed_updates < 3:
                    self.save()
                if signals:
                    folder = shlex.quote(self.name)
                    say(f"Interrupted at step {self.global_step:,}. Continue with --resume --run-dir {folder}")

    def evaluate(self) -> Logs:
        """Evaluate, and keep the checkpoint in best/ if it beats the one there. That takes none of training's time."""
        started = time.perf_counter()
        result = describe_episodes(self.agent, play_episodes(self.agent, stream=4)) or {}  # not the episodes of a score
        rank = [0, result["cvar"]] if result.get("cvar_limit_met") is False else [1, result["mean"]]
        best = self.folder / "best"
        if not (best / "checkpoint.pt").exists() or rank > read_checkpoint(best).get("rank", []):
            write_atomically(best / "checkpoint.pt", self.snapshot() | {"rank": rank})
            write_atomically(best / "summary.json", json.dumps(self.summary(f"{self.name}/best", None)).encode())
        self.started += time.perf_counter() - started
        return {f"eval/{key}": result[key] for key in ("mean", "cvar") if key in result}

    def record(self, rollout: Rollout, logs: Logs) -> None:
        """Count, log and, when it is time, save after one update."""
        self.watch.check_rollout(rollout)
        before = self.global_step
        self.global_step += int(rollout.real.sum())
        self.updates += 1
        self.train_seconds = time.perf_counter() - self.started
        logs["charts/SPS"] = self.global_step / self.train_seconds
        logs["charts/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        logs["train/return_std"] = self.agent.return_stats.std
        logs |= {f"train/{name}": float((1.0 * x[rollout.real]).mean()) for name, x in rollout.own.items()}
        logs |= describe_infos(np.nansum([rollout.infos, np.isfinite(rollout.infos)], (1, 2)), self.args)
        if returns := [episode.total_reward for episode in rollout.episodes]:
            self.recent_returns.extend(returns)
            logs["charts/episodic_return"] = float(np.mean(returns))
            logs["charts/episodic_length"] = float(np.mean([episode.length for episode in rollout.episodes]))
        every = self.args.eval_every
        if every and before // every < self.global_step // every and self.global_step < self.args.total_timesteps:
            logs |= self.evaluate()
        self.log.add(logs)
        self.warn(logs)
        self.show_progress()
        if not self.watch.failed_updates and time.perf_counter() - self.saved >= CHECKPOINT_SECONDS:
            self.save()

    def warn(self, logs: Logs) -> None:
        self.watch.check_update(logs)

    def show_progress(self) -> None:
        share = min(1, self.global_step / self.args.total_timesteps)
        terminal = sys.stderr.isatty()
        if share == 1 or time.perf_counter() - self.shown > (0.2 if terminal else PROGRESS_SECONDS):
            self.shown = time.perf_counter()
            latest = list(self.recent_returns)[-20:]
            line = f"{share:4.0%}  step {self.global_step:,}  return {f'{np.mean(latest):.4g}' if latest else '-'}"
            line += f"  {self.global_step / self.train_seconds:,.0f} steps/s"
            bar = f"[{'#' * int(20 * share):20}] " if terminal else ""
            say(bar + line, end="" if terminal and share < 1 else "\n")

    def snapshot(self) -> Json:
        counters = ("global_step", "updates", "train_seconds", "skipped_minibatches", "run_id")
        return {
            "format_version": FORMAT_VERSION,
            "script": SCRIPT,
            "args": json.loads(json.dumps(asdict(self.args))),  # plain Python values, for weights_only=True
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "controller": self.controller.state_dict() if self.controller else None,
            "counters": {name: vars(self)[name] for name in counters},
            "recent_returns": list(self.recent_returns),
            "random_state": torch.get_rng_state(),
            "cuda_random_state": torch.cuda.get_rng_state() if self.agent.device.type == "cuda" else None,
            "annealing": self.agent.annealing,
            "kept": self.agent.kept,
            "tanh_actor": self.agent.tanh_actor,
            "heard": vars(self.agent.heard),
            "spaces": [describe_space(self.agent.observation_space), describe_space(self.agent.actions.space)],
            "time_limit": time_limit(self.agent),
        }

    def save(self) -> None:
        write_atomically(self.folder / "checkpoint.pt", self.snapshot())
        with reporting_write_errors(self.folder):
            if self.global_step > self.first_step:
                (self.folder / "summary.json").unlink(missing_ok=True)  # it tells of an earlier checkpoint
            self.writer.flush()
        self.saved = time.perf_counter()

    def summary(self, run_dir: str, evaluation: Json | None) -> Json:
        return {
            "args": json.loads(json.dumps(asdict(self.args))) | {"run_dir": run_dir},
            "global_step": self.global_step,
            "train_seconds": self.train_seconds,
            "skipped_minibatches": self.skipped_minibatches,
            "train_return": float(np.mean(self.recent_returns)) if self.recent_returns else None,
            "eval": evaluation,
        }

    def finish(self) -> Json:
        with self.opened():
            return conclude(self)


def conclude(run: Run) -> Json:
    """Evaluate, write summary.json and tell the user."""
    agent = run.agent
    args = run.args
    run.watch.check_mean()
    episodes = play_episodes(agent)
    summary = run.summary(run.name, result := describe_episodes(agent, episodes))
    if run.global_step == run.first_step:  # its new settings have worked
        run.save()
    write_atomically(run.folder / "summary.json", json.dumps(summary, allow_nan=False).encode())
    if args.eval_every and (path := run.folder / "best" / "summary.json").exists():  # on episodes that did not pick it
        best = load_policy(path.parent).agent
        best.warned = agent.warned
        scored = json.loads(path.read_text()) | {"eval": describe_episodes(best, play_episodes(best))}
        write_atomically(path, json.dumps(scored).encode())
    for key in args.log_info:
        if f"info/{key}" not in run.log.tags | (result or {}).keys():
            say(f"warning: --log-info {key}: no step's info had a finite number under that key")
    if result:
        run.log.add({f"final/{key}": x for key, x in result.items() if isinstance(x, float)})
        print(report(result, episodes, args))
    if args.capture_video:
        record_video(agent, run.folder)
    print(f"Saved in {run.name}\nView with: tensorboard --logdir {shlex.quote(run.name)}")
    return summary


# ---- Checkpoints -----------------------------------------------------------------------------------------------------


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"cannot write {path}: {error}. The last checkpoint is intact.") from error


def write_atomically(path: Path, data: bytes | Json) -> None:
    """Whenever the process dies, `path` holds all of the old content or all of the new. A dict is a checkpoint."""
    if isinstance(data, dict):
        torch.save(data, buffer := io.BytesIO())
        data = buffer.getvalue()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)):
            raise TrainingError(f"a checkpoint cannot hold {', '.join(unsafe)}; keep tensors and plain Python values")
    draft = path.with_suffix(".partial")
    with reporting_write_errors(path), ExitStack() as cleanup:
        cleanup.callback(draft.unlink, missing_ok=True)
        path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


# Formats 1 and 2 may hold NumPy scalars, which are read as plain numbers.
NUMPY_SCALARS: Any = [(lambda dtype, data: np.frombuffer(data, dtype).item(), "numpy._core.multiarray.scalar")]
NUMPY_SCALARS += [np.dtype, np.dtypes.Float64DType]


def migrate(checkpoint: Json, version: int) -> Json:
    """An earlier format as today's. Under "defaults" go the settings that it keeps, unless the user gives others."""
    weights = checkpoint["agent"]
    defaults = {name: checkpoint["args"][name] for name in ("gamma", "gae_lambda")}
    if version < 2:
        checkpoint["args"]["initial_std"] = 1.0
    if version < 3:
        weights["advantage_stats._extra_state"] = RunningStats().get_extra_state()
        variance = weights["observation_stats._extra_state"]["variance"]
        variance[variance < 1e-8] += 1e-16  # their fixed floor
        defaults |= {"encoder": "mlp", "action_masks": False}
        checkpoint = {"kept": {}, "heard": [], "survey": {}, "spaces": None} | checkpoint
    if version < 4:
        if "core.lstm.weight_ih_l0" in weights:
            weights["core.lstm.weight_ih_l0"][:, -1] = 0  # it held the reset
        checkpoint["heard"] = {"mask": "/mask" in checkpoint["heard"], "score": "/score" in checkpoint["heard"]}
        checkpoint |= {"cuda_random_state": None, "annealing": 0.0, "tanh_actor": True}  # which it keeps
        defaults |= {name: checkpoint["args"][name] for name in ("learning_rate", "ent_coef", "initial_std")}
    return checkpoint | {"defaults": defaults}


def read_checkpoint(run_dir: str | Path) -> Json:
    path = Path(run_dir).expanduser() / "checkpoint.pt"
    try:
        data = io.BytesIO(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise SettingError(f"there is no checkpoint at {path}; check --run-dir, or start a new run there") from None
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    try:
        if part := zipfile.ZipFile(data).testzip():
            raise zipfile.BadZipFile(f"{part} has a wrong checksum")
        data.seek(0)
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            checkpoint = torch.load(data, map_location="cpu", weights_only=True)
        version = int(checkpoint["format_version"])
    except Exception as error:  # torch raises many kinds, depending on where the file is broken
        raise SettingError(f"{path} is damaged or is no checkpoint; restore a copy, or start a new run") from error
    if version > FORMAT_VERSION:
        raise SettingError(f"{path} has the newer format {version}; update this script, which reads {FORMAT_VERSION}")
    if checkpoint.get("script") != SCRIPT:
        raise SettingError(f"{path} was written by {checkpoint.get('script')}, not {SCRIPT}; open it with that script")
    if unknown := [flag(name) for name in checkpoint["args"] if not hasattr(Args, name)]:
        raise SettingError(f"{path} was written by a changed copy, with {', '.join(unknown)}; open it with that copy")
    return migrate(checkpoint, version)


def saved_args(run_dir: str | Path, **changes: object) -> Args:
    """The settings of a saved run, with changes: train(saved_args(folder, resume=True)) continues it."""
    checkpoint = read_checkpoint(run_dir)
    saved = checkpoint["defaults"] | checkpoint["args"]
    args = Args(**saved | {"run_dir": str(run_dir), "resume": False} | changes)
    args.env_kwargs = laid_over(saved["env_kwargs"], args.env_kwargs)
    args.typed = frozenset(changes)
    return args


def load_into(agent: Agent, other_run: str | None = None) -> Json:
    """Give the agent the weights and statistics in its --run-dir, or another, if they fit. Returns the checkpoint."""
    checkpoint = read_checkpoint(agent.home / (other_run or str(agent.args.run_dir)))
    saved = Args(**checkpoint["defaults"] | checkpoint["args"])
    changes = {
        name: f"{flag(name)} from {vars(saved)[name]} to {value}"
        for name, value in asdict(agent.args).items()
        if value != vars(saved)[name] and name not in UNREMARKABLE_SETTINGS
    }
    if changes and not other_run:
        say(f"note: changing {', '.join(changes.values())}")
    weights = checkpoint["agent"]
    fixed = (*NETWORK_SETTINGS, "normalize_observations", "observe_reward")
    if misfits := [change for name, change in changes.items() if name in fixed]:
        raise SettingError(f"the saved network cannot take a change of {', '.join(misfits)}; start a new run")
    if checkpoint["spaces"]:
        observation_space, action_space = (rebuild_space(**space) for space in checkpoint["spaces"])
        check_spaces(agent, observation_space, action_space, "in the checkpoint")
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:  # torch names each weight that does not fit, with both sizes
        causes = [change for name, change in changes.items() if re.match("env|encoder|cvar_[lf]", name)]
        raise SettingError(f"the saved network does not fit {', '.join(causes) or 'this script'}. {error}") from error
    if checkpoint["tanh_actor"]:
        agent.tanh_actor = True
        agent.actor[1] = nn.Tanh()
    if not other_run:
        agent.kept.update(checkpoint["kept"])
        agent.heard = Heard(**checkpoint["heard"])
    return checkpoint


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def time_limit(agent: Agent) -> int | None:
    return agent.env_spec.max_episode_steps if agent.env_spec else None


def step_limit(agent: Agent) -> dict[str, int]:
    """Keyword arguments that make sure that every episode ends."""
    limit = env_kwargs(agent.args).get("max_episode_steps", time_limit(agent) or -1)
    return {} if limit > 0 else {"max_episode_steps": EVAL_STEP_LIMIT}


def held_out(agent: Agent) -> Agent:
    return agent.having(env_kwargs=laid_over(agent.args.env_kwargs, agent.args.eval_env_kwargs))


def play_episodes(agent: Agent, stream: int = 2) -> list[Episode]:
    """Play a fixed number of episodes in each environment. Taking the first to finish would favour short ones."""
    agent = held_out(agent)
    args = agent.args
    if not args.eval_episodes:
        return []
    count = min(args.num_envs, args.eval_episodes)
    left = [len(range(i, args.eval_episodes, count)) for i in range(count)]
    limit = step_limit(agent)
    episodes: list[Episode] = []
    stats = agent.observation_stats
    far = np.zeros(len(stats.mean))  # steps beyond 5 std, where at most 4% of those of training can lie
    with (
        own_generators(args.seed, stream) as seed,
        noting_signals() as signals,
        closing(Envs(agent, count, seed, signals, **limit)) as envs,
    ):
        player = Player(agent, count, seed + count, args.eval_greedy)
        shown = time.perf_counter()
        while any(left):
            if time.perf_counter() - shown > PROGRESS_SECONDS:
                shown = time.perf_counter()
                say(f"evaluating: {len(episodes):,} of {args.eval_episodes:,} episodes, {envs.steps * count:,} steps")
            rollout = collect_rollout(player, envs, 16)
            far += (np.abs(stats.normalize(rollout.observations)) > 5).sum((0, 1)) * stats.numeric
            for episode in rollout.episodes:
                if left[episode.env]:
                    left[episode.env] -= 1
                    episodes.append(episode)
    if stats.count and args.normalize_observations and far.max(initial=0) > envs.steps * count / 4:
        entry = name_entry(agent.senses, int(far.argmax()))
        warn_once(agent, "far", f"{entry} often lies far outside the inputs of training, and beyond 10 std is clipped")
    if limit and (cut := sum(episode.truncated and episode.length == EVAL_STEP_LIMIT for episode in episodes)):
        say(f"note: {cut} episodes were stopped at the step limit of {EVAL_STEP_LIMIT:,}; max_episode_steps sets it")
    return episodes


def first_features(agent: Agent, episodes: list[Episode]) -> Tensor:
    features = []
    for start in range(0, len(episodes), 256):  # a few at a time, since images may be large
        some = episodes[start : start + 256]
        pixels = stack([episode.first_pixels for episode in some])
        features.append(Player(agent, len(some), start).peek(stack([e.first_observation for e in some]), pixels))
    return torch.cat(features)


def describe_episodes(agent: Agent, episodes: list[Episode]) -> Json | None:
    """The `eval` object of summary.json."""
    if not episodes:
        return None
    returns = [episode.total_reward for episode in episodes]
    discounted = [episode.discounted_return for episode in episodes]
    predicted = agent.predict(first_features(agent, episodes))
    result = {
        "returns": returns,
        "discounted_returns": discounted,
        "lengths": [episode.length for episode in episodes],
        "mean": float(np.mean(returns)),
        "std": float(np.std(returns)),
        "predicted_mean": float(predicted.mean()),
    }
    return result | describe_infos(np.sum([episode.infos for episode in episodes], 0), agent.args)


def report(result: Json, episodes: list[Episode], args: Args) -> str:
    realised = np.mean(result["discounted_returns"])
    lines = [
        f"Evaluation: return {result['mean']:.4g} +/- {result['std']:.3g} (std) over {len(episodes)} episodes",
        f"Discounted return: predicted {result['predicted_mean']:.4g}, realised {realised:.4g}",
    ]
    if args.bootstrap_truncation and any(episode.truncated for episode in episodes):
        lines[-1] += " (episodes were truncated, and the prediction looks past the time limit)"
    return "\n".join(lines)


def evaluate_checkpoint(args: Args) -> Json:
    with sparing_the_caller():
        agent = new_agent(args)
        checkpoint = load_into(agent)
        folder = agent.home / str(args.run_dir)
        steps = checkpoint["counters"]["global_step"]
        episodes = play_episodes(agent)
        if result := describe_episodes(agent, episodes):
            say(report(result, episodes, args))
        if args.capture_video:
            record_video(agent, folder)
        return {"args": asdict(agent.args), "global_step": steps, "eval": result}


class Policy:
    """A trained agent for your own loop. Call reset() before each episode, then act() at each step."""

    def __init__(self, agent: Agent, greedy: bool, seed: int) -> None:
        self.agent = agent
        self.player = Player(agent, 1, seed, greedy)
        self.reset()

    def reset(self) -> None:
        self.player.forget(np.array([True]))
        self.features: Tensor | None = None

    def act(self, observation: object, reward: float = 0.0, info: Json | None = None) -> Any:
        """The action for an observation, both in the environment's spaces. `reward` and `info` are the last step's."""
        agent = self.agent
        try:
            row, pixels = agent.senses.read(observation, 1)
            fits = row.size == len(agent.observation_stats.mean) and row.size + pixels.size == sum(agent.senses.sizes)
        except (LookupError, TypeError):
            fits = False
        if not (fits and np.isfinite(row).all() and np.isfinite(pixels).all() and np.isfinite(reward)):
            raise ValueError(f"expected a finite reward and one finite observation of {agent.observation_space}")
        for part, value in leaves(agent.observation_space, observation):
            x = np.asarray(value)
            if part.dtype == np.uint8 and x.dtype.kind == "f" and ((x % 1).any() or 0 < x.max() <= 1 < brightest(part)):
                raise ValueError(f"expected bytes as in {part}, and got floats up to {x.max():g}; do not scale them")
        mask = read_mask(agent.actions.space, observation, info or {}) if agent.args.action_masks else None
        if mask is None and agent.heard.mask:
            cure = """pass the step's `info`, or {"action_mask": mask}"""
            warn_once(agent, "mask", f"this policy was trained with an action_mask, and may break it; {cure}")
        if self.features is not None:
            self.player.receive(np.ravel(reward))
        _, self.features, actions = self.player.act(row, pixels, None if mask is None else mask[None])
        return actions[0] if isinstance(self.agent.actions.space, spaces.Discrete) else actions[0, ...]

    def probabilities(self) -> Any:
        """Of the last act(): one for each action, part after part. For a Box, the mean and std before clipping."""
        if self.features is None:
            raise ValueError("call act() before probabilities()")
        found = [x[0].numpy(force=True) for x in self.agent.actions.describe(self.player.policy).values()]
        return found[0] if len(found) == 1 else tuple(found)

    def predict(self) -> float:
        """The lower critic's expected discounted return from the last observation on, in reward units."""
        if self.features is None:
            raise ValueError("call act() before predict()")
        return float(self.agent.predict(self.features[0]))


def load_policy(run_dir: str | Path, greedy: bool | None = None, seed: int = 0) -> Policy:
    """The policy of a saved run, on the CPU. It samples its actions, unless `greedy` or the run's --eval-greedy."""
    args = saved_args(run_dir, device="cpu", eval_only=True)
    checkpoint = read_checkpoint(run_dir)
    with sparing_the_caller():
        if checkpoint["spaces"]:
            outline: gym.Env = gym.Env()
            outline.observation_space, outline.action_space = (rebuild_space(**space) for space in checkpoint["spaces"])
            outline.spec = gym.envs.registration.EnvSpec("Saved-v0", max_episode_steps=checkpoint["time_limit"])
            agent = Agent(args, outline)
        else:  # only the environment can tell
            agent, _ = build_agent(args)
    load_into(agent)
    return Policy(agent, agent.args.eval_greedy if greedy is None else greedy, seed)


def check_video(args: Args) -> None:
    if not importlib.util.find_spec("moviepy"):
        raise SettingError('--capture-video needs moviepy: pip install moviepy "gymnasium[classic-control]"')
    with closing(make_env(args)) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise SettingError(f"--capture-video: {args.env_id} has no rgb_array render mode")
    with closing(make_env(args, render_mode="rgb_array")) as env:
        env.reset()
        try:
            env.render()
        except Exception as error:  # each renderer fails in its own way
            cure = "Without a display, try xvfb-run, or set MUJOCO_GL=egl or osmesa for MuJoCo."
            raise SettingError(f"--capture-video: {error}\n{cure}") from error


def record_video(agent: Agent, run_dir: Path) -> None:
    folder = next(path for n in itertools.count(1) if not (path := run_dir / "videos" / str(n)).exists())
    env: gym.Env = make_env(held_out(agent).args, render_mode="rgb_array")
    env = gym.wrappers.RecordVideo(env, str(folder), name_prefix="policy")
    with env, own_generators(agent.args.seed, 3) as seed:
        policy = Policy(agent, agent.args.eval_greedy, seed + 1)
        observation, info = env.reset(seed=seed)
        reward: Any = 0.0
        for _ in range(VIDEO_STEPS):
            action = policy.act(observation, reward, {"action_mask": info.get("/mask")})
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
    say(f"Video saved in {folder}")


# ---- Settings and the command line -----------------------------------------------------------------------------------


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed(args: Args, **changes: Any) -> Args:
    """dataclasses.replace, which validates again, and what was typed."""
    other = replace(args, **changes)
    other.typed = args.typed
    return other


def plain(value: object) -> Any:
    """Paths and NumPy's values as Python's own."""
    if isinstance(value, np.generic | Array):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def check_types(args: Args) -> None:
    """Refuse what the annotations of Args do not allow, and NaN and infinity. What has a plain form gets it."""
    for name, hint in get_type_hints(Args, globals()).items():
        value = plain(getattr(args, name))
        options = get_args(hint) or (hint,)
        if name.endswith("kwargs") and isinstance(value, dict):
            with suppress(ValueError):  # what JSON cannot hold is refused below
                value = json.dumps(value, default=plain)
        if get_origin(hint) is tuple and isinstance(value, str | list | tuple):
            value = (value,) if isinstance(value, str) else tuple(value)
            options = (tuple,) if all(isinstance(word, str) for word in value) else (str,)
        if name in ("run_dir", "init_from") and isinstance(value, str):
            value = os.path.expanduser(value)
        setattr(args, name, value)
        if get_origin(hint) is Literal:
            require(args, f"one of {', '.join(options)}", options.__contains__, name)
        elif not isinstance(value, (*options, int) if float in options else options):
            raise SettingError(f"{flag(name)} must be of type {options[0].__name__}, got {value!r}")
        elif isinstance(value, float):
            require(args, "finite", math.isfinite, name)
        if name in SIZE_LIMITS:
            require(args, f"at most {SIZE_LIMITS[name]:,}", SIZE_LIMITS[name].__ge__, name)
    require(args, "a whole number", lambda x: x == int(x), "total_timesteps eval_every")
    args.total_timesteps = int(args.total_timesteps)
    env_kwargs(args)
    env_kwargs(args, "eval_env_kwargs")
    if (args.resume or args.eval_only) and not args.run_dir:
        raise SettingError("--resume and --eval-only need --run-dir")


def require(args: Args, wanted: str, holds: Callable, names: str) -> None:
    for name in names.split():
        if (value := getattr(args, name)) is not None and not holds(value):
            raise SettingError(f"{flag(name)} must be {wanted}, got {value}")


def idle_settings(args: Args, discrete: bool = False) -> dict[str, tuple[bool, str]]:
    """For settings that depend on another, or on the kind of actions: whether they are idle, and the reason."""
    if args.eval_only:
        used = "eval_(?!every)|env|cvar|seed|run|device|threads|num_envs|async|gamma|capture|log_info|action_masks"
        return {name: (not re.match(used, name), "with --eval-only") for name in args.typed}
    return {
        "recurrent_mode": (args.core == "none", "on the gradient with --core none"),
        "bptt_steps": (args.recurrent_mode != "truncated", "without --recurrent-mode truncated"),
        "adaptive_bptt": (args.recurrent_mode != "truncated", "without --recurrent-mode truncated"),
        "burn_in_steps": (window_length(args) == args.num_steps or args.core == "none", "on whole rollouts or no core"),
        "gradient_checkpointing": (window_length(args) == 1 or args.core == "none", "on single steps or no core"),
        "vf_clip_reduction": (args.clip_range_vf is None or not args.twin_critics, "without two clipped critics"),
        "eval_greedy": (not args.eval_episodes and not args.capture_video, "with --eval-episodes 0"),
        "initial_std": (discrete, "on discrete actions"),
        "eval_env_kwargs": (not args.eval_episodes and not args.capture_video, "with --eval-episodes 0"),
        **dict.fromkeys(["wandb_project_name", "wandb_entity"], (not args.track, "without --track")),
    }


def is_given(args: Args, name: str) -> bool:
    value, default = (vars(x)[name] for x in (args, Args))
    return name in args.typed or value != default or isinstance(value, Default) != isinstance(default, Default)


def was_typed(name: str) -> bool:
    return flag(name) in {word.split("=")[0].replace("_", "-").replace("--no-", "--") for word in sys.argv}


def pick_device(args: Args) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SettingError("--device cuda: torch finds no GPU here; use --device cpu")
    if args.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.allow_tf32 = False  # else the update's LSTM would round more coarsely than acting does
    return torch.device("cuda")


def check_memory(args: Args, observation_size: int, pixels: int = 0) -> None:
    """Refuse at once what would otherwise be killed minutes later. The estimate is on the low side."""
    steps = 0 if args.eval_only else args.num_envs * args.num_steps
    needed = steps * (24 * observation_size + 2 * pixels + 16 * args.hidden_size) + 48 * args.hidden_size**2
    if hasattr(os, "sysconf") and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        sizes = f"needs over {needed / 2**30:,.0f} GiB of memory, and this machine has {memory / 2**30:.0f} GiB"
        raise SettingError(f"a rollout of {steps:,} steps {sizes}; lower --num-envs, --num-steps or --hidden-size")


def seed_everything(*keys: int) -> int:
    """Seed the global generators, and return a seed for environments.

    Hashed, because Gymnasium gives environment i the seed `seed + i`: runs 1 and 2 would share most of their streams.
    """
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


@contextmanager
def own_generators(*keys: int) -> Iterator[int]:
    """seed_everything for one block, after which the global generators go on as if it had not run."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        yield seed_everything(*keys)


@contextmanager
def sparing_the_caller() -> Iterator[None]:
    """Afterwards, the calling program has its generators, its working folder and its threads back."""
    with own_generators(0), chdir("."), ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        yield


def build_agent(args: Args) -> tuple[Agent, list[str]]:
    """An untrained agent for the environment, and the observation keys that it ignores."""
    home = Path.cwd()  # before a simulator can change it
    with closing(make_env(args)) as env:
        if not isinstance(env.action_space, SIMPLE_SPACES):
            raise unsupported(env.action_space, "act in", "takes one of")
        size = spaces.flatdim(env.observation_space)
        pixels = sum(spaces.flatdim(part) for part, _ in leaves(env.observation_space) if is_image(part, args))
        widths = [size - pixels, spaces.flatdim(env.action_space)]
        for space, width in zip([env.observation_space, env.action_space], widths, strict=True):
            if width > MAX_WIDTH:
                raise SettingError(f"the space {space} has {width:,} entries, and the limit is {MAX_WIDTH:,}")
        if args.encoder == "cnn" and not pixels:
            raise SettingError(f"--encoder cnn needs a Box with a height and a width, got {env.observation_space}")
        check_memory(args, size - pixels, pixels)
        layer: Any = env
        while isinstance(layer := layer.env, gym.Wrapper):
            if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
                say(f"warning: {layer.class_name()} starts blank in each evaluation. Remove it: the script normalises")
        agent = Agent(args, env)
    agent.home = home
    return agent, env.ignored


def check_training(agent: Agent) -> None:
    args = agent.args
    if args.eval_every and not args.eval_episodes:
        raise SettingError("--eval-every needs --eval-episodes above 0")
    if args.track and not importlib.util.find_spec("wandb"):
        raise SettingError("--track needs Weights & Biases: pip install wandb")
    if args.eval_every and args.num_envs == 1:  # perhaps because its simulator allows no second instance
        make = partial(make_vector_env, agent, 1)
        alone = Trial.of(make())
        try:
            beside = Trial.of(make(), meanwhile=lambda: Trial.of(make()))
            disturbed = not alone.matches(beside) and alone.matches(Trial.of(make()))
        except Exception:  # each simulator refuses in its own way
            disturbed = True
        if disturbed:
            raise SettingError(f"--eval-every opens a second {args.env_id}, which it does not bear; leave the flag out")
    sequences = args.num_envs * math.ceil(args.num_steps / (1 if args.core == "none" else window_length(args)))
    if args.num_minibatches > sequences:
        say(f"warning: --num-minibatches is lowered to {sequences}, the sequences in a rollout; raise --num-envs")


def new_agent(args: Args) -> Agent:
    """Check all that can be checked before training starts, seed, and build the agent."""
    args = changed(args)  # in case a field was assigned later
    kept = {}
    if source := args.run_dir if args.resume or args.eval_only else args.init_from:
        kept = {name: x for name, x in read_checkpoint(source)["defaults"].items() if not is_given(args, name)}
        if source == args.init_from:  # a new run keeps only what shapes the network
            kept = {name: x for name, x in kept.items() if name in (*NETWORK_SETTINGS, "encoder", "action_masks")}
    vars(args).update(kept)
    torch.set_num_threads(args.threads)
    seed_everything(args.seed)
    agent, ignored = build_agent(args)
    if isinstance(agent.actions, BoxActions) and (limit := time_limit(agent)):
        fit_horizon(args, limit)
    for name, (idle, reason) in idle_settings(args, isinstance(agent.actions, DiscreteActions)).items():
        if idle and (name in args.typed if args.resume else is_given(args, name) and name not in kept):
            say(f"warning: {flag(name)} has no effect {reason}")
    if ignored:
        say(f"note: ignoring the text in observation key {', '.join(map(repr, ignored))}")
    if args.capture_video:
        check_video(args)
    if json.loads(args.eval_env_kwargs):
        with closing(make_env(held_out(agent).args)) as env:
            check_spaces(agent, env.observation_space, env.action_space, "under --eval-env-kwargs")
    if not args.eval_only:
        check_training(agent)
    return agent


def plain_words(words: list[str]) -> list[str]:
    """The command line with `--flag=value` in two words, 1e3 as an integer, and `--flag False` as `--no-flag`."""
    hints = {flag(name): hint for name, hint in get_type_hints(Args).items()}
    plain: list[str] = []
    for word in (part for typed in words for part in typed.split("=", typed.startswith("--"))):
        last = plain[-1].replace("_", "-") if plain else ""
        if hints.get(last) is bool and word.lower() in ("true", "false"):
            plain[-1] = last if word.lower() == "true" else f"--no-{last[2:]}"
        elif hints.get(last) is int and re.fullmatch(r"\d+(\.\d*)?e\d\d?", word.lower()) and float(word).is_integer():
            plain.append(str(int(float(word))))
        else:
            plain.append(word)
    return plain


def grouped_args() -> type:
    """Args for --help, with each field under the heading that it has in the source."""
    groups: dict[str, list[Any]] = {}
    for heading, text in re.findall(r"\n\n    # (.*)((?:\n.+)+)", inspect.getsource(Args)):
        for name, meaning in re.findall(r'^    (\w+): .*?(?:  # |\n    """|$)([^"\n]*)', text, re.MULTILINE):
            hint = Annotated[get_type_hints(Args)[name], tyro.conf.arg(help=meaning)]  # type: ignore[valid-type]
            groups.setdefault(heading.split()[0], []).append((name, hint, vars(Args)[name]))
    fields = [(name, make_dataclass(name, group, namespace={"__doc__": " "})) for name, group in groups.items()]
    return make_dataclass("Help", fields, namespace={"__doc__": Args.__doc__})


def parse_args() -> Args:
    """With --resume or --eval-only, the checkpoint's settings are the defaults."""
    words = plain_words(sys.argv[1:])
    if {"-h", "--help"} & set(words):
        tyro.cli(grouped_args(), args=["--help"], config=(tyro.conf.OmitArgPrefixes,))
    flags = [word.replace("_", "-") for word in words]
    for name in ("--log-info", "--env-wrappers", "--env-kwargs", "--eval-env-kwargs"):
        if flags.count(name) > 1:
            raise SettingError(f"{name} is given twice, and the first would be lost; give it once, with all its values")
    run_dir = dict(zip(flags, words[1:], strict=False)).get("--run-dir")
    saved = saved_args(run_dir) if run_dir and {"--resume", "--eval-only"} & set(flags) else Args()
    args = tyro.cli(Args, args=words, default=saved)
    args.typed = frozenset(filter(was_typed, asdict(args)))
    if args.eval_only and "env_kwargs" in args.typed and args.eval_env_kwargs == saved.eval_env_kwargs != "{}":
        args.eval_env_kwargs = laid_over(args.eval_env_kwargs, args.env_kwargs)  # what was typed wins
    return changed(args, env_kwargs=laid_over(saved.env_kwargs, args.env_kwargs))


def main() -> None:
    try:
        args = parse_args()
        with redirect_stdout(sys.stderr if args.eval_only else sys.stdout):  # an environment's prints are no JSON
            result = train(args)["eval"]
        if args.eval_only:
            if result and sys.stdout.isatty():  # only a pipe gets every episode
                result = {key: value for key, value in result.items() if not isinstance(value, list)}
            print(json.dumps(result))
    except (SettingError, TrainingError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, SettingError) else 1)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train
    main()
