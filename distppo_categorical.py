# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "numpy>=2.0", "gymnasium>=1.2.2", "tyro>=1.0", "tensorboard>=2.21", "filelock>=3.13"]
# ///
# SPDX-License-Identifier: MIT
"""Recurrent PPO with twin categorical critics, value clipping for each critic, and an optional CVaR limit.

    python distppo_categorical.py --clip-range-vf 0.2 --twin-critics

Each critic predicts probabilities p for K fixed values of the discounted return, and is fitted to sampled returns z:

    critic   L(p) = -sum over i of project(z)_i * log p_i
    clipped  max(L(p), L(clip(p, around this critic's old p)))
    policy   -min(r * A, clip(r, 1 - eps, 1 + eps) * A),  r = pi / pi_old,  A = GAE over min(V_1, V_2)
    limit    the highest E[G] such that CVaR_alpha(G) >= c, where G is an episode's discounted return

Contents: settings, the loop (a first reading can stop there), seams, equations, the network, risk, and then plumbing.

Seams, each the only way in. Change one, and training, evaluation, video and loading all follow.

    wrap_env         every environment goes through it
    make_encoder     the module that first sees the observation
    make_critic      the hidden layers of a critic
    Agent.policy     the logits of discrete actions
    BoxActions       the distribution of continuous actions, in its first three members
    make_optimizer   any torch optimiser
    play_episodes    the evaluation; call it anywhere, and training stays as it is

Shapes: T steps, N environments, B samples, H hidden units, C critics, K atoms, P sampled returns.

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
from numpy.typing import ArrayLike
from torch import Tensor, distributions, nn
from torch.optim import Adam, Optimizer
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from torch.utils.tensorboard import SummaryWriter

SOURCE = Path(globals().get("__file__", "distppo_categorical.py")).absolute()  # a notebook has no file
Logs = dict[str, float]
Units = tuple[float, float]  # the mean and the std of the return
Json = dict[str, Any]  # settings, infos, summaries and checkpoints
EMPTY = np.zeros(0)


class Default(float): ...  # marks a setting that nobody has given


class DefaultCount(int): ...  # likewise


@dataclass
class Args:
    """Train recurrent PPO with twin categorical critics on a Gymnasium environment."""

    # Run
    seed: int = 1  # seed of the weights, the actions and the environments
    run_dir: str | None = None  # folder for the logs, checkpoint and summary; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir; its settings become the defaults
    device: Literal["auto", "cpu", "cuda"] = "auto"  # where the network runs; auto takes a GPU if there is one
    threads: int = 1  # CPU threads for torch

    # Environment
    env_id: str = "CartPole-v1"  # Gymnasium id; module:Id imports the module first
    env_kwargs: str = "{}"  # keyword arguments for the environment, as one JSON object
    num_envs: int = DefaultCount(32)  # parallel environments; by default 64 with a CVaR limit or frontier
    async_envs: bool = False  # give each environment its own process; pays only for slow ones
    bootstrap_truncation: bool = True  # let values look past a time limit, instead of treating it as the end

    # PPO
    total_timesteps: float = 200_000  # transitions to train on, rounded up to a whole rollout
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = DefaultCount(4)  # passes over each rollout; by default 2 with a CVaR limit or frontier
    learning_rate: float = 3e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate and the entropy bonus linearly to zero, and narrow Box actions
    gamma: float = Default(0.99)  # discount factor; for Box actions, the default follows the time limit
    # Higher than for quantiles: this critic forgets rare failures sooner, so trust it less.
    gae_lambda: float = 0.99  # how far advantages and critic targets follow real rewards before they trust the critic
    clip_coef: float = 0.2  # clip range of the policy's probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the critics' loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this norm
    target_kl: float | None = None  # end an update at the first minibatch whose KL divergence is above this

    # Network
    hidden_size: int = 64  # width of every layer
    core: Literal["lstm", "none"] = "lstm"  # the network's memory

    # Critics
    twin_critics: bool = True  # train two critics and trust the lower one
    normalize_returns: bool = True  # let the critics predict (return - mean) / std
    clip_range_vf: float | None = None  # turn value clipping on, with this width in the critics' units
    vf_clip_reduction: Literal["per_critic", "joint"] = "per_critic"
    """take max(unclipped, clipped) for each critic, or after averaging the critics"""
    vf_clip_mode: Literal["per_quantile", "mean_only", "mean_and_variance", "disable"] = "mean_only"
    """what the clip holds near its old value; with disable, nothing, whatever --clip-range-vf says"""
    vf_clip_std_factor: float = 2.0
    """under mean_and_variance, how many times wider a prediction may become in one update"""
    num_atoms: int = 51  # return values that each critic spreads its probability over
    v_min: float | None = None  # lowest atom, in the critics' units; by default -5 standard deviations
    v_max: float | None = None  # highest atom, in the critics' units; by default +5 standard deviations

    # Risk
    cvar_alpha: float = 0.05  # CVaR is the mean of this worst share of the episodes' discounted returns
    cvar_limit: float | None = None
    """keep the CVaR at or above this, in reward units; a time limit then counts as the end"""

    # Evaluation
    eval_episodes: int = 32  # episodes played after training
    eval_greedy: bool = False  # evaluate the likeliest action instead of sampling
    eval_only: bool = False  # evaluate the checkpoint in --run-dir and print the result as JSON
    capture_video: bool = False  # record one episode of the final policy

    # PPO
    initial_std: float = 0.6  # of continuous actions before training, where 1 is half of their range

    # Risk
    cvar_frontier: bool = False  # train one policy for every attitude to risk, and pick the limit afterwards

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
        for name, value in RISK_DEFAULTS.items():
            if risk_width(self) and isinstance(getattr(self, name), Default | DefaultCount):
                setattr(self, name, value)
        check_types(self)
        require(self, "at least 1", lambda x: x >= 1, "threads num_envs total_timesteps num_steps num_minibatches")
        require(self, "at least 1", lambda x: x >= 1, "update_epochs hidden_size eval_every")
        require(self, "at least 0", lambda x: x >= 0, "seed ent_coef vf_coef eval_episodes")
        require(self, "above 0", lambda x: x > 0, "learning_rate clip_coef max_grad_norm target_kl clip_range_vf")
        require(self, "above 0", lambda x: x > 0, "initial_std")
        require(self, "between 0 and 1", lambda x: 0 <= x <= 1, "gamma gae_lambda")
        require(self, "above 0 and at most 1", lambda x: 0 < x <= 1, "cvar_alpha")
        require(self, "at least 1", lambda x: x >= 1, "vf_clip_std_factor")
        require(self, "at least 2", lambda x: x >= 2, "num_atoms")
        if not self.normalize_returns and None in (self.v_min, self.v_max):
            raise SettingError("--no-normalize-returns needs --v-min and --v-max, in reward units")
        if self.support[0] >= self.support[1]:
            raise SettingError(f"--v-min must be below --v-max, got {self.support}")

    @property
    def support(self) -> tuple[float, float]:
        return -5.0 if self.v_min is None else self.v_min, 5.0 if self.v_max is None else self.v_max


# ---- The loop --------------------------------------------------------------------------------------------------------


def train(args: Args, callback: Callable[[int, Logs], object] | None = None) -> Json:
    """Train an agent, evaluate it, and return the summary.

    callback(global_step, logs) is called after each update, and a true result ends training there.
    """
    if args.eval_only:
        return evaluate_checkpoint(args)
    with sparing_the_caller():
        agent = new_agent(args)
        constraint = CvarConstraint(args.cvar_limit, args.cvar_alpha) if agent.risk_width else None
        run = Run(agent, make_optimizer(agent), constraint)
        with run.opened():
            ppo(run, agent, run.controller, callback)
            if run.controller:
                survey_attitudes(run, run.controller)
            return run.finish()


def ppo(run: Run, agent: Agent, constraint: CvarConstraint | None, callback: Callable | None) -> None:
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
            batch, logs = make_batch(agent, rollout, constraint)
            records = update(agent, run.optimizer, batch, rollout.first_state)

            # 4. Only now change what the network will see, so that the update has replayed exactly what was played.
            agent.observation_stats.update(rollout.observations[rollout.real])
            if agent.reward_stats:
                agent.reward_stats.update(rollout.rewards[rollout.real])
            if constraint:
                logs |= constraint.steer(agent, rollout.episodes, progress)
            logs |= describe_update(records, args)
            run.record(rollout, logs)
            if callback and callback(run.global_step, logs):
                break


def collect_rollout(player: Player, envs: Envs, num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. An array [N, ...] that you add to `step` is logged, and in `own`."""
    first_state = player.state.clone()
    steps = Steps(num_steps + 1)
    episodes = []
    for _ in range(num_steps):
        step = dict(observations=envs.observations, real=~envs.ended, first=envs.lengths == 0, **player.standing())
        step |= dict(pixels=envs.pixels, masks=envs.masks)
        inputs, features, actions = player.act(envs.observations, envs.pixels, envs.masks)
        rewards, terminated = envs.step(actions)
        step |= dict(inputs=inputs, features=features, policy=player.policy, actions=player.samples)
        step |= dict(rewards=rewards, terminated=terminated, ended=envs.ended, infos=envs.infos)
        steps.append(step)

        player.receive(rewards)
        episodes += envs.finished_episodes(player.so_far, terminated, player.attitudes)
        if not step["real"].all():
            player.forget(~step["real"])
    steps.append(dict(features=player.peek(envs.observations, envs.pixels), **player.standing()))  # to bootstrap

    fields = steps.stacked()
    own = {name: fields.pop(name) for name in list(fields) if name not in Rollout._fields}
    log_probs, _ = player.agent.actions.log_prob_and_entropy(fields["policy"], player.agent.tensor(fields["actions"]))
    return Rollout(**fields, log_probs=log_probs.detach(), first_state=first_state, episodes=episodes, own=own)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, constraint: CvarConstraint | None) -> tuple[Batch, Logs]:
    """Compute advantages and targets in reward units, move the return scale, then express everything in it."""
    args = agent.args
    real = rollout.real
    terminal = rollout.terminated if args.bootstrap_truncation and not constraint else rollout.ended
    policy_lambda, critic_lambda = RISK_LAMBDAS if constraint else (args.gae_lambda, args.gae_lambda)

    # Advantages for the actor and sampled returns for the critics, both from the critic with the lower mean.
    critic = agent.predict(rollout.features)
    values = critic.mean()
    draws = critic.sample(NUM_PARTICLES)
    advantages = gae(rollout.rewards, values, terminal, rollout.ended, args.gamma, policy_lambda)
    returns = sample_replacement(rollout.rewards, draws, terminal, rollout.ended, args.gamma, critic_lambda)
    logs = describe_advantages(advantages[real], values[:-1][real])
    if constraint:
        advantages = constraint.mix(advantages, rollout, critic, policy_lambda, rollout.attitudes)

    # The critics predict (return - mean) / std.
    old_units = agent.units()
    agent.return_stats.update(returns[real].ravel())
    mean, std = agent.units()
    targets = agent.tensor((returns - mean) / (std or 1.0))
    reached = targets[agent.place(real)].ravel()
    move_support(agent.critics, old_units, agent.units(), reached, rollout.features)
    lost = reached - reached.clamp(agent.critics.atoms[0], agent.critics.atoms[-1])
    logs["train/target_mass_outside_support"] = lost.count_nonzero().item() / max(1, len(lost))
    logs["train/support_error"] = abs(lost.sum().item()) / max(1, len(lost)) * std / (agent.return_stats.std or 1)
    targets = agent.critics.target(targets)
    old_predictions = agent.critics(rollout.features[:-1]).softmax(-1)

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
    means = batch.old_predictions @ agent.critics.atoms  # [B, C]
    terms |= dict(unclipped=unclipped, clipped=clipped, moved=moved, twin_gap=means.amax(1) - means.amin(1))
    bonus = agent.annealing * args.ent_coef * entropy
    if isinstance(agent.actions, BoxActions):
        bonus = bonus - OVERSHOOT_COEF * agent.actions.overshoot(outputs)
    elif agent.risk_width:
        bonus = bonus + open_mind(agent, outputs, entropy)
    losses = (policy - bonus) * batch.real + args.vf_coef * value * batch.critic_weights  # [B]
    return losses.sum() / batch.real.sum().clamp(min=1), {name: term.detach() for name, term in terms.items()}


def update(agent: Agent, optimizer: Optimizer, batch: Batch, first_state: Tensor) -> list[dict[str, Tensor]]:
    """Train on one rollout, a few whole environments at a time. Returns a record of each minibatch."""
    args = agent.args
    if args.core == "none" and args.num_minibatches > len(first_state):  # without memory, a step is a whole sequence
        batch = batch.map(lambda x: x.flatten(0, 1)[None])
        first_state = first_state.new_zeros(batch.real.numel(), 0)
    records: list[dict[str, Tensor]] = []
    for envs in minibatches(len(first_state), args, agent.device):
        minibatch = batch.map(partial(torch.index_select, dim=1, index=envs))
        loss, terms = ppo_loss(agent, minibatch, first_state[envs])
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
    so_far: Array  # [T + 1, N], the episode's discounted return before each step
    discount: Array  # [T + 1, N], gamma^t
    first_state: Tensor  # [N, state size]
    episodes: list[Episode]  # those that ended
    policy: Tensor = torch.zeros(0)  # [T, N, the actor's outputs], as they acted
    log_probs: Tensor = torch.zeros(0)  # [T, N], of the actions under them
    attitudes: Array = EMPTY  # [T + 1, N, 3], to risk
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


# ---- The critics' equations ------------------------------------------------------------------------------------------


CDF_SLACK = 0.05  # probability that the per_quantile clip lets move any distance in one update
LOGIT_GAIN = 3  # a sharp prediction needs logits far apart, and Adam's steps are of a fixed size


def project(positions: Tensor, mass: Tensor, num_atoms: int) -> Tensor:
    """Share each mass between its two nearest atoms, which keeps the mean. [..., P] -> [..., K].

    Positions count in atoms: 2.25 gives three quarters to atom 2 and a quarter to atom 3. An edge takes all beyond it.
    Bellemare, Dabney and Munos 2017, arxiv.org/abs/1707.06887.
    """
    positions = positions.clamp(0, num_atoms - 1)
    left = positions.long().clamp(0, num_atoms - 2)  # a NaN must reach the loss, not an index
    to_right = mass * (positions - left)
    projected = to_right.new_zeros(*positions.shape[:-1], num_atoms)
    return projected.scatter_add_(-1, left, mass - to_right).scatter_add_(-1, left + 1, to_right)


def clip_probabilities(new: Tensor, old: Tensor, delta: float, mode: str, std_factor: float) -> Tensor:
    """Pull distributions [..., K] back to within delta atoms of the old ones. Those already there stay unchanged."""
    count = new.shape[-1]
    atoms = torch.arange(count, dtype=new.dtype, device=new.device)
    if mode == "per_quantile":
        # Quantiles move by at most delta when the CDF stays between the old one shifted right and shifted left.
        # That band has no width where the old CDF is flat, and without the slack it would freeze a narrow critic.
        lowest = project((atoms + delta).expand_as(old), old, count).cumsum(-1) - CDF_SLACK
        highest = project((atoms - delta).expand_as(old), old, count).cumsum(-1) + CDF_SLACK
        cdf = new.cumsum(-1)
        correction = cdf.clamp(lowest, highest) - cdf  # differencing the CDF itself would round the tails away
        return (new + F.pad(correction, (1, 0)).diff()).clamp(min=0)
    mean = (new @ atoms)[..., None]
    old_mean = (old @ atoms)[..., None]
    move = mean.clamp(old_mean - delta, old_mean + delta) - mean
    if mode == "mean_and_variance":
        variance = (new * (atoms - mean).square()).sum(-1, keepdim=True)
        old_variance = (old * (atoms - old_mean).square()).sum(-1, keepdim=True)
        move = move + (shrink_factor(variance, old_variance, delta, std_factor) - 1) * (atoms - mean)
    return project(atoms + move, new, count)


def shrink_factor(variance: Tensor, old_variance: Tensor, delta: float, std_factor: float) -> Tensor:
    """The factor, at most 1, that brings a std down to max(std_factor * old std, delta)."""
    allowed = (std_factor**2 * old_variance).clamp(min=delta**2)  # the floor lets a spike widen
    return (allowed / variance.maximum(allowed)).sqrt()


@torch.no_grad()
def popart(critics: Critics, old_units: Units, new_units: Units) -> None:
    """Rewrite each critic's last layer for a new (mean, std), so that its predictions in reward units stay put.

    Each atom takes the logit found at its new place among the old atoms. That is exact only for smooth predictions,
    but without it rare states would drift with the statistics, and the policy would follow that drift.
    van Hasselt et al. 2016, arxiv.org/abs/1602.07714.
    """
    old_mean, old_std = old_units
    mean, std = new_units
    if old_std:  # an untrained critic has no predictions to keep
        even = torch.linspace(*critics.args.support, len(critics.atoms)).to(critics.atoms)
        stretched = (old_mean - mean + old_std * critics.atoms[critics.atoms != even].double()) / std
        places = (mean - old_mean) / old_std + std / old_std * critics.stretch(even, stretched.float())
        blend = critics.target(places[:, None])  # [K, K]
        # A straight line between two logits cuts off every peak, and rare outcomes would gain. Bend it to a parabola.
        curvature = F.pad(torch.eye(len(even)).to(even).diff(n=2, dim=0), (0, 0, 1, 1))
        blend = blend - (1 - blend.square().sum(-1, keepdim=True)) / 4 * blend @ curvature
        critics.atoms = even
        for layer in critics.last_layers():
            layer.weight.copy_(blend @ layer.weight)
            layer.bias.copy_(blend @ layer.bias)


def move_support(critics: Critics, old: Units, new: Units, reach: Tensor, x: Tensor) -> None:
    """popart to new units, and end atoms that reach these values. The mean prediction for the features x stays put.

    Otherwise an end atom would carry its probability out to an outlier, and lend it to every new atom on the way.
    """
    before = critics(x).softmax(-1).flatten(0, -3).mean(0)  # [C, K]
    values = critics.atoms.double() * old[1] + old[0]
    popart(critics, old, new)
    critics.stretch(critics.atoms, reach)
    if old[1]:
        wanted = before @ critics.target(((values - new[0]) / new[1]).float()[:, None])
        after = critics(x).softmax(-1).flatten(0, -3).mean(0)
        for layer, shift in zip(critics.last_layers(), ((wanted + 1e-8) / (after + 1e-8)).log(), strict=True):
            layer.bias += shift / LOGIT_GAIN  # type: ignore[misc]


class Critics(nn.Module):
    """One or two heads, each with logits over K atoms in normalised units."""

    atoms: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.spacing = (args.support[1] - args.support[0]) / (args.num_atoms - 1)
        self.register_buffer("atoms", torch.linspace(*args.support, args.num_atoms))
        # Start from a bell curve. A flat start is so wide that its bootstraps would inflate the return scale.
        bell = -0.5 * torch.linspace(-5, 5, args.num_atoms).square() / LOGIT_GAIN
        bodies = (make_critic(args.hidden_size) for _ in range(1 + args.twin_critics))
        self.heads = nn.ModuleList(body.append(linear(args.hidden_size, args.num_atoms, 0.01, bell)) for body in bodies)

    def last_layers(self) -> list[nn.Linear]:
        return [head[-1] for head in self.heads]  # type: ignore[index]

    def forward(self, features: Tensor) -> Tensor:
        return LOGIT_GAIN * torch.stack([head(features) for head in self.heads], dim=-2)  # logits [..., C, K]

    def distribution(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The values that a prediction allows, and their probabilities."""
        return self.atoms.expand_as(logits), logits.softmax(-1)

    def lower(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The same, [..., K], from the critic with the lower mean. Twin critics: arxiv.org/abs/1802.09477."""
        values, probs = self.distribution(self(features))  # [..., C, K]
        means = (values * probs).sum(-1)
        first = means[..., :1] <= means[..., -1:]
        return values[..., 0, :].where(first, values[..., -1, :]), probs[..., 0, :].where(first, probs[..., -1, :])

    def target(self, particles: Tensor) -> Tensor:
        """Particles [..., P] as probabilities of the atoms [..., K]."""
        left = torch.bucketize(particles, self.atoms[1:-1])
        positions = left + (particles - self.atoms[left]) / self.atoms.diff()[left]
        return project(positions, torch.full_like(particles, 1 / particles.shape[-1]), len(self.atoms))

    def stretch(self, atoms: Tensor, values: Tensor) -> Tensor:
        """Move the two end atoms out, in place, until they reach these values. An end that was set by hand stays.

        Sharing a return between two atoms keeps its mean however far apart they are, so a rare outcome counts in full.
        """
        lowest, highest = torch.cat([atoms, values]).aminmax()
        atoms[0] = lowest if self.args.v_min is None else self.args.v_min
        atoms[-1] = highest if self.args.v_max is None else self.args.v_max
        return atoms

    def losses(self, logits: Tensor, old: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unclipped loss, the clipped loss, and how far the clip moved the prediction: [B, C] each."""
        args = self.args
        loss = -(target[:, None] * logits.log_softmax(-1)).sum(-1)
        if (delta := args.clip_range_vf) is None or args.vf_clip_mode == "disable":
            return loss, loss, torch.zeros_like(loss)
        new = logits.softmax(-1)
        clipped = clip_probabilities(new, old, delta / self.spacing, args.vf_clip_mode, args.vf_clip_std_factor)
        # That counts in atoms, and an end atom may lie far out. Back off until the true mean is held too.
        move = ((clipped - old) @ self.atoms).abs()[..., None]
        clipped = clipped.lerp(old, (move - delta).relu() / move.clamp(min=delta))
        # Where the floor matters it lowers the clipped loss, so the exact loss wins the max and keeps its gradient.
        clipped_loss = -(target[:, None] * (clipped + 1e-8).log()).sum(-1)
        return loss, clipped_loss, (clipped - new).detach().abs().sum(-1)


class Distribution(NamedTuple):
    """Distributions of the return in reward units: the possible values and their probabilities, both [..., K]."""

    values: Array
    probs: Array

    def mean(self) -> Array:
        return np.vecdot(self.values, self.probs)

    def std(self) -> Array:
        return np.sqrt(np.vecdot((self.values - self.mean()[..., None]) ** 2, self.probs))

    def cvar(self, alpha: float) -> Array:
        """The mean of the worst share alpha. A value that alpha cuts through counts with its part below the cut."""
        values, levels = self.ascending(alpha)
        return np.vecdot(values, np.diff(levels, prepend=0)) / alpha

    def quantile(self, level: float) -> Array:
        """The lowest value with at least this much probability at or below it."""
        values, levels = self.ascending(level)
        return np.where(levels >= level * (1 - 1e-9), values, np.inf).min(-1)

    def cdf(self, value: float | Array) -> Array:
        """The probability of a return at or below this value."""
        return np.vecdot(self.values <= np.expand_dims(value, -1), self.probs)

    def ascending(self, level: float) -> tuple[Array, Array]:
        """The values in order, and their cumulative probabilities up to a level."""
        if not 0 < level <= 1:
            raise ValueError(f"a level must be above 0 and at most 1, got {level}")
        values, probs = (np.take_along_axis(x, self.values.argsort(-1), -1) for x in self)
        return values, (probs.cumsum(-1) / probs.sum(-1, keepdims=True)).clip(max=level)

    def sample(self, count: int) -> Array:
        probs = torch.as_tensor(self.probs).flatten(end_dim=-2)
        picks = torch.multinomial(probs, count, replacement=True).reshape(*self.probs.shape[:-1], count)
        return np.take_along_axis(self.values, picks.numpy(), -1)  # [..., count]


NUM_PARTICLES = 4  # per step; the loss is unbiased for any number, and more cost time


def sample_replacement(rewards: Array, draws: Array, terminal: Array, ended: Array, gamma: float, lam: float) -> Array:
    """z_t = r_t + gamma z', where z' is z_(t+1) with probability lambda, and otherwise the critic's draw for t + 1.

    The lambda-return averages over horizons, which shrinks the spread. Here each particle picks one horizon instead.
    [T, N], [T + 1, N, P] -> [T, N, P]. SR(lambda): Nam, Kim and Park 2021, arxiv.org/abs/2105.11366.
    """
    replaced = (torch.rand(draws[1:].shape).numpy() >= lam) | ended[..., None]
    discounts = gamma * ~terminal
    particles = draws.copy()
    for t in reversed(range(len(rewards))):
        future = np.where(replaced[t], draws[t + 1], particles[t + 1])
        particles[t] = rewards[t, :, None] + discounts[t, :, None] * future
    return particles[:-1]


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
        self.risk_width = risk_width(args)
        self.survey = Survey()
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
        others = args.observe_reward + self.risk_width
        self.encoder = first_layer(self.senses.width, last_action, others, args.hidden_size)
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
        return x + self.core(x, state, reset)[0]

    def policy(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        """For acting and for learning: the logits of discrete actions, or what BoxActions.distribution takes."""
        outputs = self.actor(features)
        return outputs if masks is None else outputs.masked_fill(~masks, -1e9)  # -inf would make the entropy NaN

    @torch.no_grad()
    def predict(self, features: Tensor) -> Distribution:
        """In reward units, all that the critic with the lower mean predicts."""
        values, probs = (x.double().numpy(force=True) for x in self.critics.lower(features))
        mean, std = self.units()
        return Distribution(mean + std * values, probs / probs.sum(-1, keepdims=True))

    def anneal(self, share: float) -> None:
        if self.risk_width:
            sharpen(self, share)
        elif isinstance(self.actions, BoxActions):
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

    def __init__(self, agent: Agent, count: int, seed: int, greedy: bool = False, attitudes: Any = None) -> None:
        self.agent = agent
        self.rng: Chance = None if greedy else np.random.default_rng(seed)
        self.state = torch.zeros(count, agent.core.state_size, device=agent.device)
        self.last_actions = np.zeros((count, agent.actions.width), np.float32)
        self.last_rewards = np.zeros(count)
        self.so_far = np.zeros(count)  # the discounted return so far
        self.discount = np.ones(count)  # gamma^t
        self.time = np.zeros(count)  # t
        self.draw = partial((attitudes or agent.survey).draw, np.random.default_rng([seed, 1]))
        self.attitudes = self.draw(count)  # to risk, one for each episode

    def inputs(self, observations: Array, xp: ModuleType = np) -> Tensor:
        """What the network is shown. An export traces this with tensors, and torch for `xp`."""
        agent = self.agent
        normalize = agent.args.normalize_observations
        parts = [agent.observation_stats.normalize(observations, xp) if normalize else observations]
        if agent.args.core != "none":  # without a core, the last action would be a back door to memory
            parts.append(self.last_actions)
        if stats := agent.reward_stats:
            parts.append(xp.asinh(self.last_rewards[:, None] / (math.hypot(stats.mean, stats.std) or math.inf)))
        parts += risk_inputs(self, xp)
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

    def standing(self) -> dict[str, Array]:
        return dict(so_far=self.so_far, discount=self.discount, attitudes=self.attitudes)

    def receive(self, rewards: Array) -> None:
        self.last_rewards = rewards
        self.so_far = self.so_far + self.discount * rewards
        self.discount = self.discount * self.agent.args.gamma
        self.time = self.time + 1

    def forget(self, which: Array) -> None:
        self.state = self.state * self.agent.tensor(~which[:, None])
        self.last_actions = self.last_actions * ~which[:, None]
        self.last_rewards = self.last_rewards * ~which
        self.so_far = np.where(which, 0.0, self.so_far)
        self.discount = np.where(which, 1.0, self.discount)
        self.time = self.time * ~which
        self.attitudes = np.where(which[:, None], self.draw(len(which)), self.attitudes)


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


class NoCore(nn.Module):
    """No memory: the heads see the encoder alone."""

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = 0

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), state

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), state


CORES = {"lstm": LSTMCore, "none": NoCore}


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


# ---- Risk (skip this section unless you set --cvar-limit or --cvar-frontier) -----------------------------------------
#
# CVaR(G) is the highest v - E[(v - G)+] / alpha over thresholds v. So the best policy under any limit maximises
# E[G - k (v - G)+] for some v and some aversion k. Each episode draws such an attitude, and the network sees it: mild
# ones keep it learning the task while strict ones teach caution. After training, a survey measures attitudes on real
# episodes, and a limit picks the best mix of two. An attitude is a row (v, k, label).

NUM_BUMPS = 25  # a third of a unit apart
NUM_TICKS = 12  # bumps over the logarithm of the steps left, which reach to 160
RISK_DEFAULTS = dict(num_envs=64, update_epochs=2)  # a tail needs new luck more than new passes
RISK_LAMBDAS = (0.3, 0.9)  # for the policy and for the critics: luck drowns a tail's advantage over a longer trace
MAX_AVERSION = 1000  # the mean then does little but break ties, as in return capping: arxiv.org/abs/2504.20887
DRAWN_AVERSION = 100  # the most in an episode that is not steered: stricter ones teach little of the task
FIRST_AVERSION = 10  # once the limit is missed; from 0, caution would come when the policy has ceased to explore
DRAW_SHARES = (0.5, 0.35, 0.7, 0.1)  # steered; the rest may share its v, or have one near the limit, and have k = 0
FRONTIER_SHARES = (0.5, 0, 0, 0.4)  # the steered half pulls to the safe end, and would drown a rarely played bold one
HEADROOM = 0.7  # the best v lies up to so many std above the limit, and the closer the tighter the limit is
JITTER = 0.1  # of a drawn v, as a share of its spread, so that the network learns the neighbours too
PACES = (0.5, 0.2)  # of k and of v, for each renewal of the recent episodes; faster, they would follow the noise
ENTROPY_FLOOR = 0.3  # about one action in ten that is not the favourite; also the weight of its bonus
BARRIER_COEF = 0.01  # an action that is worse by one std of the advantages keeps a share of this order
EXTRA_COEF = 0.02  # of entropy, beside --ent-coef: the first cautious policy is seldom the best
SHARPENING = 0.1  # the last share of a run; earlier, a sharp policy would learn nothing but noise
FORGETTING = 0.2  # of the weights from the last action, in each update; what really helps is learned again
FEW = 10  # episodes in the tail: a CVaR from fewer says nothing, and twice as many count as recent
SURE = 2  # standard errors


def sample_cvar(returns: Array, alpha: float) -> tuple[float, float]:
    """The CVaR of samples, and its standard error. Rockafellar and Uryasev 2000, doi.org/10.21314/JOR.2000.038."""
    cvar = Distribution(returns, np.full(len(returns), 1 / len(returns))).cvar(alpha)
    shortfalls = (np.quantile(returns, alpha) - returns).clip(min=0) / alpha
    return float(cvar), float(shortfalls.std() / math.sqrt(len(returns)))


def bumps(x: Array, xp: ModuleType = np) -> Array:
    """Numbers [N] as overlapping bumps [N, NUM_BUMPS] from -4 to 4.

    A risk can pay when far behind or far ahead, and not in between. From one bare number, a network is slow to see it.
    """
    return xp.exp(-((3 * x.clip(-4, 4)[:, None] - xp.linspace(-12, 12, NUM_BUMPS)) ** 2))


def risk_width(args: Args) -> int:
    return (NUM_TICKS + NUM_BUMPS + 2) * (args.cvar_limit is not None or args.cvar_frontier)


def risk_inputs(player: Player, xp: ModuleType = np) -> list[Array]:
    """How much risk is affordable depends on the lead over v: the stock of Pires et al., arxiv.org/abs/2501.13028."""
    agent = player.agent
    if not agent.risk_width:
        return []
    unit = agent.return_stats.std or math.inf
    horizon = time_limit(agent) or math.inf  # in a longer episode the clock stops there, as the network knows no later
    discount = player.discount.clip(min=agent.args.gamma**horizon)
    if player.attitudes.shape[1]:
        lead = (player.so_far - player.attitudes[:, 0]) / unit / discount.clip(min=1e-9)
        # Finest where the lead is near zero, and as high as the episode is averse: at k = 0, v does not matter.
        seen = bumps(xp.asinh(16 * lead), xp).clip(min=1e-24) ** 0.25  # subnormal floats would cost a sixth of a run
        seen = seen * xp.log1p(player.attitudes[:, 1:2]) / 3
    else:  # one attitude, which the network need not see
        seen = bumps(player.so_far / unit, xp)
    # Without a clock, the critics would read one from the return so far, and take a loss for time well spent.
    # The last steps must stand apart: what can be made up for with two to go is lost with one.
    countdown = bumps(xp.log2((horizon - player.time).clip(min=1)) / 2 - 4, xp)[:, :NUM_TICKS].clip(min=1e-6)
    return [countdown, seen, discount[:, None], (player.time[:, None] / horizon).clip(max=1)]


def open_mind(agent: Agent, logits: Tensor, entropy: Tensor) -> Tensor:
    """Bonuses for discrete actions. Once certain under one attitude, a policy would try nothing under another."""
    floor = ENTROPY_FLOOR * max(0, 1 - 1.3 * (1 - agent.annealing))  # gone in time for the last quarter
    # Entropy's pull fades as an action dies out, but a log barrier's does not, so a rare state can still learn.
    barrier = agent.actions.describe(logits)["probabilities"].clamp(min=1e-30).log().mean(-1)  # flat where masked
    return ENTROPY_FLOOR * entropy.clamp(max=floor) + agent.annealing * (BARRIER_COEF * barrier + EXTRA_COEF * entropy)


def sharpen(agent: Agent, share: float) -> None:
    """A tail pays for each stray action, so at the end the noise falls, or the logits grow, by exp(NARROWING)."""
    step = NARROWING * max(0, min(agent.annealing, SHARPENING) - share) / SHARPENING
    if isinstance(agent.actions, BoxActions):
        agent.actions.log_std.data -= step
    else:
        for weights in agent.actor[-1].parameters():
            weights.data *= math.exp(step)
    # A short trace takes any error in what the critics make of the last action for an advantage, and a habit locks in.
    first, *_ = agent.encoder.parameters()
    pace = share * min(1, agent.args.learning_rate / Args.learning_rate)  # no faster than they can be learned
    first.data[:, agent.senses.width : -agent.risk_width - agent.args.observe_reward] *= 1 - FORGETTING * pace


def outcomes(rollout: Rollout, critic: Distribution) -> Array:
    """The episode's return G, as the critic sees it from each step: [T + 1, N, K]."""
    return rollout.so_far[..., None] + rollout.discount[..., None] * critic.values


def tail_advantages(rollout: Rollout, critic: Distribution, threshold: ArrayLike, alpha: float, lam: float) -> Array:
    """How much each action raised v - E[(v - G)+] / alpha. The threshold v is one number, or [T + 1, N]."""
    threshold = np.broadcast_to(threshold, rollout.so_far.shape)
    values = -np.vecdot((threshold[..., None] - outcomes(rollout, critic)).clip(min=0), critic.probs) / alpha
    final = -(threshold - rollout.so_far)[1:].clip(min=0) / alpha * rollout.ended  # the true value, at episode ends
    advantages = gae(final, values, rollout.ended, rollout.ended, 1.0, lam)
    return advantages / rollout.discount[:-1].clip(min=0.05)  # ordinary advantages do not carry the discount so far


class CvarConstraint:
    """Draws the attitudes of training: from the whole range, near one that it steers, and with that one's v at any k.

    The steered k is multiplier / alpha, and a PI controller raises the multiplier while its episodes fall short.
    Without a limit they always do, so it heads for the frontier's safe end, which is the hardest to learn.
    """

    def __init__(self, limit: float | None, alpha: float) -> None:
        self.limit = limit
        self.alpha = alpha
        self.multiplier = self.integral = self.threshold = 0.0
        self.returns: list[float] = []  # of recent steered episodes
        self.others: list[float] = []  # of the other recent episodes
        self.spread = 0.0  # of the steered episodes' lower tail; 0 until steering starts
        self.load_state_dict({})

    def aversion(self, factor: float | Array = 1.0) -> Any:
        return np.minimum(factor * self.multiplier / self.alpha, MAX_AVERSION).tolist()

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        shares = FRONTIER_SHARES if self.limit is None else DRAW_SHARES
        steered, alike, near_limit, neutral = (rng.random(count) < share for share in shares)
        noise = rng.normal(size=(2, count))  # for v and for log k
        threshold = rng.choice(self.thresholds, count) + JITTER * self.thresholds.std() * noise[0]
        if self.limit is not None:  # on a log scale, from a hundredth of a std
            threshold = np.where(near_limit, self.limit + self.std * HEADROOM / 70 ** rng.random(count), threshold)
        aversion = np.expm1(rng.uniform(0, math.log1p(DRAWN_AVERSION), count)) * ~neutral
        threshold = np.where(steered | alike, self.threshold + JITTER * self.spread * noise[0], threshold)
        return np.column_stack([threshold, np.where(steered, self.aversion(np.exp(noise[1] / 4)), aversion), steered])

    def steer(self, agent: Agent, episodes: list[Episode], progress: float) -> Logs:
        """Learn from the episodes that have just ended. Until the survey, the agent plays the steered attitude."""
        returns = np.array([episode.discounted_return for episode in episodes])
        thresholds, _, labels = np.reshape([episode.attitude for episode in episodes], (-1, 3)).T
        steered = labels > 0
        below = (returns < thresholds)[steered].mean() if self.spread and steered.any() else None
        logs = self.update(returns[steered].tolist(), agent.return_stats.std, progress, below)
        self.load_state_dict({"others": self.recent(self.others, returns[~steered].tolist())})
        agent.survey = Survey([[self.threshold, self.aversion()]], [1.0])
        return logs

    def candidates(self, rng: np.random.Generator) -> list[list[float]]:
        """For the survey, the most needed first: ladders of k at the steered and at lower v, k = 0, and others."""
        lowest = self.threshold - self.spread if self.limit is None else self.limit
        ladder = [[self.threshold, self.aversion(factor)] for factor in (1, 2, 0.5, 4, 0.25, 16, 0.1)]
        lower = [[lowest + share * (v - lowest), k] for share in (0.1, 0.5) for v, k in ladder[:5]]
        others = [[v, k] for v, k, steered in self.draw(rng, 200).tolist() if k and not steered]
        attitudes = [*ladder[:2], [0.0, 0.0], *lower[:2], *ladder[2:], *lower[2:], *others[:17]]
        return [attitude for i, attitude in enumerate(attitudes) if attitude not in attitudes[:i]]

    def neighbours(self, attitudes: list[list[float]], weights: Array, rng: np.random.Generator) -> list[list[float]]:
        """Six random steps from those that may be the best: a policy can turn from bold to idle between two rungs."""
        starts = [attitudes[i] for i in rng.choice(len(weights), 6, p=weights / weights.sum())]
        return [[rng.normal(v, self.spread / 4), k * rng.lognormal(0, 0.5)] for v, k in starts if k]

    def recent(self, old: list[float], new: list[float]) -> list[float]:
        return (old + new)[-max(math.ceil(2 * FEW / self.alpha), len(new)) :]

    def update(self, new_returns: list[float], return_std: float, progress: float, below: float | None = None) -> Logs:
        """Move the multiplier and v, given the steered episodes that have just ended, and their share below v."""
        self.returns = self.recent(self.returns, new_returns)
        if not new_returns or len(self.returns) * self.alpha < FEW / 2 or not return_std:
            return {"train/cvar_multiplier": self.multiplier}
        cvar, stderr = sample_cvar(np.array(self.returns), self.alpha)
        news = len(new_returns) / len(self.returns)  # as a rate, this counts each episode once
        if not (self.spread or self.integral) and self.limit is not None and cvar < self.limit:
            self.integral = FIRST_AVERSION * self.alpha

        # The scale comes from the lower tail: a long upper one would inflate a std, and the multiplier would creep.
        self.spread = max(float(np.quantile(self.returns, min(1, 2 * self.alpha))) - cvar, 0.01 * return_std)
        shortfall = self.spread if self.limit is None else self.limit + stderr / 2 - cvar  # a choice will need room
        error = shortfall / (abs(shortfall) + self.spread)
        self.integral += PACES[0] * news * error * (self.alpha + self.integral)
        self.integral = min(max(self.integral, 0.0), MAX_AVERSION * self.alpha)
        self.multiplier = self.integral * math.exp(error)

        if below is None:
            self.threshold = self.choose_threshold(progress)
        else:  # the Lagrangian's slope in v is k (alpha - below). The quantile would lag: returns pile up just above v.
            # But exploration puts many below any v. If k can rise no more, v must go where a met limit would have it.
            # A v that is too high makes the policy bolder and the gap wider, so that is bounded, and ends halfway.
            gap = float(min(np.quantile(self.returns, self.alpha) - cvar, HEADROOM * np.std(self.returns)))
            gap *= self.aversion() == MAX_AVERSION and progress < 0.5
            floor = -math.inf if self.limit is None else min(self.limit + gap, float(np.mean(self.returns)))
            reach = max(self.threshold - cvar, 0) + 0.02 * return_std  # never 0, or v could not leave a sure return
            slope = max(1 - below / self.alpha, -3)  # bounded, as one bad rollout can put many below
            self.threshold = float(max(self.threshold + PACES[1] * news * slope * reach, floor))
        return {"train/cvar": cvar, "train/cvar_multiplier": self.multiplier}

    def choose_threshold(self, progress: float) -> float:
        """A first v, from the alpha-quantile of recent returns. A policy adapts to any v, so a low one is a trap."""
        mean = float(np.mean(self.returns))
        limit = sample_cvar(np.array(self.returns), self.alpha)[0] if self.limit is None else self.limit
        guess = (limit + mean) / 2  # of where the quantile lies once the limit is met
        levels = np.linspace(0.5, 1.5, 11) * min(self.alpha, 2 / 3)  # several, since one may jump between outcomes
        quantile = np.quantile(self.returns, levels).mean()
        threshold = float(quantile + (guess - quantile) * max(0, 1 - 2 * progress))
        # The best policy's v is not below the limit. But one above the mean would make it indifferent to risk.
        return max(threshold, min(limit, mean))

    def mix(self, advantages: Array, rollout: Rollout, critic: Distribution, lam: float, attitudes: Any = ()) -> Array:
        """The advantages of G - k (v - G)+. Risk acts on the policy alone; the critics stay honest."""
        if not np.size(attitudes):  # all play the steered one
            tail = tail_advantages(rollout, critic, self.threshold, self.alpha, lam)
            return (advantages + self.multiplier * tail) / (1 + self.multiplier)
        tail = tail_advantages(rollout, critic, attitudes[..., 0], self.alpha, lam)
        # Divide by that function's expected slope, so that no attitude drowns the others. The best policy stays.
        behind = np.vecdot(outcomes(rollout, critic) < attitudes[..., :1], critic.probs)[:-1]
        aversion = attitudes[:-1, :, 1]
        return (advantages + aversion * self.alpha * tail) / (1 + aversion * (behind + self.alpha / 4))

    SAVED: tuple[str, ...] = ("multiplier", "integral", "threshold", "returns", "others", "spread")

    def state_dict(self) -> Json:
        return {name: vars(self)[name] for name in self.SAVED}

    def load_state_dict(self, state: Json) -> None:
        vars(self).update(state)
        # The best v is the alpha-quantile of some policy, and a safer policy's lies higher among today's returns.
        returns = self.others + self.returns or [0.0]
        self.thresholds = np.quantile(returns, np.linspace(0, 1, 100) ** 2 * (0.4 + 0.6 * self.alpha))
        self.std = float(np.std(returns))


def best_mix(means: Array, floors: Array, limit: float) -> Array:
    """The shares [M] of attitudes that give the highest mean under the limit; if none meets it, the safest alone.

    floors [M, V] holds v - E[(v - G)+] / alpha. At each v that is linear in the shares, as the CVaR itself is not, so
    the best mix has a safe attitude that meets the limit and as much of a bold one as it can carry.
    """
    room = floors[:, None] - min(limit, floors.max())  # [safe, 1, V]
    gaps = floors[:, None] - floors  # [safe, bold, V]
    carried = np.divide(room, gaps, np.ones_like(gaps), where=(room >= 0) & (room < gaps))
    mixed = np.where(room >= 0, means[:, None, None] + carried * (means - means[:, None])[..., None], -np.inf)
    safe, bold, _ = best = np.unravel_index(mixed.argmax(), mixed.shape)
    return np.bincount([safe, bold], [1 - carried[best], carried[best]], len(means))


@dataclass
class Survey:
    """Attitudes (v, k), the share of episodes that play each, and the returns that each was seen to give."""

    attitudes: Sequence[list[float]] = ()
    shares: Sequence[float] = ()
    returns: Sequence[list[float]] = ()
    wariness: float = 0  # of attitudes with a small share of the episodes: among many trials, one is lucky

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        if not self.attitudes:
            return np.zeros((count, 0))
        picks = rng.choice(len(self.shares), count, p=self.shares)
        return np.column_stack([np.array(self.attitudes)[picks], picks])

    def estimates(self, alpha: float) -> list[Array]:
        """The means [M] and floors [M, V] that best_mix takes, and then the standard errors of both."""
        levels = np.linspace(0, min(1, 3 * alpha), 13)
        thresholds = np.unique([np.quantile(returns, levels, method="lower") for returns in self.returns])
        rows = []
        for returns in map(np.array, self.returns):
            samples = (v - (v - returns).clip(min=0) / alpha for v in thresholds)  # all at once could take gigabytes
            floors, error = np.transpose([(x.mean(), x.std() / math.sqrt(len(x))) for x in samples])
            if len(returns) * alpha < 2 * FEW:  # so few may lack the tail, and the next may be the worst of all
                error = np.hypot(error, (thresholds - thresholds[0]) / alpha / len(returns))
            rows.append((returns.mean(), floors, returns.std() / math.sqrt(len(returns)), error))
        return [np.array(column) for column in zip(*rows, strict=True)]

    def choose(self, limit: float | None, alpha: float) -> None:
        """From now on, play the best mix that meets the limit with room for the survey's own error; else the safest."""
        means, floors, _, errors = self.estimates(alpha)
        limit = -math.inf if limit is None else limit
        counts = np.array([[len(returns)] for returns in self.returns])
        sure = floors - errors * np.sqrt(SURE**2 + self.wariness * np.log(counts.sum() / counts))
        shares = best_mix(means, sure, limit)
        # The verdict has an error of its own, though from more episodes. A rare bold attitude makes that the larger.
        variances = shares @ (errors**2 * counts + (floors - shares @ floors) ** 2)
        room = self.wariness * math.sqrt(variances[(shares @ sure).argmax()] / (2 * counts.sum()))
        shares = best_mix(means, sure, limit + room)
        if sure.max() < limit <= floors.max():  # never one that was seen to miss, while another was seen to meet it
            shares = np.eye(len(means))[np.where(floors >= limit, sure, -np.inf).max(1).argmax()]
        self.shares = shares.tolist()

    def frontier(self, alpha: float) -> list[dict[str, float]]:
        """The best mean at up to nine CVaRs, from the safest attitude's to the boldest's, at least one error apart."""
        means, floors, _, errors = self.estimates(alpha)
        counts = np.array([len(returns) for returns in self.returns])
        rows: list[dict[str, float]] = []
        for limit in np.linspace(floors[means.argmax()].max(), floors.max(), 9)[::-1]:
            shares = best_mix(means, floors, limit)
            best = (shares @ floors).argmax()
            cvar, stderr, mean = (float(shares @ x) for x in (floors[:, best], errors[:, best], means))
            if shares @ counts * alpha >= FEW and (not rows or cvar + stderr < rows[0]["cvar"]):
                rows.insert(0, {"cvar": cvar, "cvar_stderr": stderr, "mean": mean})
        return rows


# ======================================================================================================================
# The algorithm ends here. Below is plumbing: environments, logs, checkpoints, evaluation and the command line.
# ======================================================================================================================

SCRIPT = "distppo_categorical"
FORMAT_VERSION = 5
SUPPORT_SETTINGS = ("num_atoms", "v_min", "v_max")
NETWORK_SETTINGS = ("core", "hidden_size", "initial_std", "twin_critics", "normalize_returns", *SUPPORT_SETTINGS)
UNREMARKABLE_SETTINGS = ("run_dir", "resume", "eval_only", "device", "exp_name")
SIZE_LIMITS = {"num_envs": 65_536, "hidden_size": 4096, "eval_episodes": 10**7, "threads": 1024, "num_atoms": 4096}
MAX_WIDTH = 10**6  # of actions, and of an observation outside its images
PIECE_BYTES = 2**23  # of pixels; a CNN's activations and scratch memory take about 15 times as much
CHECKPOINT_SECONDS = 15
PROGRESS_SECONDS = 10
EVAL_STEP_LIMIT = 10_000  # for an episode of an environment that has no time limit
VIDEO_STEPS = 1000  # at most, since every frame is kept in memory
MAX_LIVES = 20  # ends in a row without a score that count as lost lives, so that an evaluation always ends
SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
MEAN_TOLERANCE = 0.05  # of the returns' std: a larger error in the critics' mean draws a warning
SURVEY_COST = 0.5  # the steps of the survey, as a share of those of training
VERDICT_COSTS = (0.25, 2.0)  # likewise for the final evaluation: at first, and at most while the verdict is open
MAX_ROUND = 50_000  # episodes in a round of the survey, since the checkpoint keeps every return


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
    attitude: Sequence[float] = ()  # to risk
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

    def finished_episodes(self, discounted: Array, terminated: Array, attitudes: Array = EMPTY) -> list[Episode]:
        """Where a task scores itself in info["episode"], that score counts, and an end without one is a lost life."""
        episodes = []
        for i in self.ended.nonzero()[0].tolist():
            score = self.totals.item(i)
            length = self.lengths.item(i)
            if "/score" in self.last_infos and self.last_infos["_/score"][i]:
                score = self.last_infos["/score"].item(i, 0)
                length = int(self.last_infos["/score"][i, 1]) or length
                self.unscored[i] = 0
                if self.agent.args.cvar_limit is not None and not math.isclose(score, self.totals[i], rel_tol=1e-4):
                    reason = "the task's own score differs, as under lost lives or clipped rewards"
                    warn_once(self.agent, "score", f"the limit is judged on the agent's rewards and ends; {reason}")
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
                attitude=attitudes[i].tolist() if attitudes.size else (),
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
        if cut and args.gamma == 1 and args.bootstrap_truncation and not risk_width(args):
            self.warn("sum", "with --gamma 1, values past a time limit add up for ever; use --no-bootstrap-truncation")

    def check_update(self, logs: Logs) -> None:
        run = self.run
        self.mean_errors.append(logs["train/mean_error"])
        if (error := logs["train/support_error"]) > MEAN_TOLERANCE:
            self.warn("support", f"the support shifts the mean by {error:.2g} std; widen --v-min and --v-max")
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

    def __init__(self, agent: Agent, optimizer: Optimizer, constraint: CvarConstraint | None) -> None:
        self.agent = agent
        self.args = args = agent.args
        self.optimizer = optimizer
        self.controller = constraint
        self.global_step = self.updates = self.skipped_minibatches = self.next_histogram = 0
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
        if self.controller:
            self.controller = saved_constraint(checkpoint, self.args)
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
            player = Player(agent, args.num_envs, seed + args.num_envs, attitudes=self.controller)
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
        if returns and self.updates >= self.next_histogram:
            with reporting_write_errors(self.folder):
                log_histograms(self.writer, self.agent, rollout.episodes, self.global_step)
            self.next_histogram = self.updates + 10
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
            "survey": vars(self.agent.survey),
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
    episodes = final_episodes(agent, run.global_step)
    summary = run.summary(run.name, result := describe_episodes(agent, episodes))
    if run.global_step == run.first_step:  # its new settings have worked
        run.save()
    if args.cvar_frontier and agent.survey.returns:
        summary["frontier"] = agent.survey.frontier(args.cvar_alpha)
        run.writer.add_text("frontier", frontier_table(summary["frontier"]), run.global_step)
        print(frontier_table(summary["frontier"]))
        print(f"Pick a limit with --eval-only --run-dir {shlex.quote(run.name)} --cvar-limit c")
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
    if run.controller:
        explain_miss(agent, run.controller, result or {})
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
    if version < 5 and checkpoint["controller"]:  # the countdown's inputs are new, and start with no effect
        layer = weights["encoder.0.weight"]
        states = (list(state.values()) for state in checkpoint["optimizer"]["state"].values())
        moments = ([x for x in state if np.shape(x) == layer.shape] for state in states)
        for x in [layer, *next(filter(None, moments), [])]:  # a later layer may have the same shape
            others, risk = x.tensor_split([-NUM_BUMPS - 2], 1)
            x.data = torch.cat([F.pad(others, (0, NUM_TICKS)), risk], 1)
    return checkpoint | {"defaults": defaults}


class OneAttitude(CvarConstraint):
    """The limit of formats 1 and 2: every episode plays the steered attitude, and no survey follows."""

    SAVED = CvarConstraint.SAVED[:4]
    draw = Survey().draw  # of no attitude

    def steer(self, agent: Agent, episodes: list[Episode], progress: float) -> Logs:
        return self.update([episode.discounted_return for episode in episodes], agent.return_stats.std, progress)


def saved_constraint(checkpoint: Json, args: Args) -> CvarConstraint:
    kind = CvarConstraint if "others" in checkpoint["controller"] else OneAttitude
    constraint = kind(args.cvar_limit, args.cvar_alpha)
    constraint.load_state_dict(checkpoint["controller"])
    return constraint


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
    if (finer := path.with_name("survey.json")).exists():  # from --eval-only, which leaves the checkpoint as it is
        checkpoint |= json.loads(finer.read_text()).get(str(checkpoint["counters"]["global_step"]), {})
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
    if other_run and not risk_width(saved):  # the inputs of risk are new, and start with no effect
        weights["encoder.0.weight"] = F.pad(weights["encoder.0.weight"], (0, agent.risk_width))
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
        agent.survey = Survey(**checkpoint["survey"])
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


def survey_attitudes(run: Run, constraint: CvarConstraint) -> None:
    """After training, measure the attitudes and choose among them, if there are any and their episodes end."""
    if run.agent.survey.attitudes and not run.agent.survey.returns and constraint.returns:
        run.agent.survey = take_survey(run.agent, constraint, steps=SURVEY_COST * run.global_step)
        run.save()


def take_survey(agent: Agent, constraint: CvarConstraint, steps: float = 0, episodes: int = 0) -> Survey:
    """Six rounds, of so many steps or episodes in all. One is even, and the rest go to those that may be the best."""
    args = agent.args
    rng = np.random.default_rng(args.seed)
    trial = widened(agent).having(eval_env_kwargs="{}", eval_episodes=16)  # held-out settings choose nothing
    count = episodes // 6 or min(episodes_within(steps / 6, play_episodes(trial, 5)), MAX_ROUND)
    measurable = max(1, int(2 * count * args.cvar_alpha / FEW))
    attitudes = constraint.candidates(rng)[: min(measurable, 32 if args.cvar_frontier else 18)]
    weights: Array = np.ones(len(attitudes))
    returns: dict[int, list[float]] = {}
    for number in range(6):
        trial.survey = Survey(attitudes, (weights / weights.sum()).tolist())
        played = play_episodes(trial.having(eval_episodes=max(count, 1)), stream=6 + number)
        count = episodes // 6 or min(episodes_within(steps / 6, played), MAX_ROUND)
        for episode in played:
            returns.setdefault(int(episode.attitude[2]), []).append(episode.discounted_return)
        survey = Survey([attitudes[label] for label in returns], returns=list(returns.values()), wariness=1)
        weights = np.bincount(list(returns), episode_weights(survey, args, rng, (5 - number) / 6), len(attitudes))
        if number < 3 and args.cvar_limit is not None:
            new = loosened(survey, args.cvar_limit, args.cvar_alpha) if number == 0 else []
            attitudes += (new + constraint.neighbours(attitudes, weights, rng))[: measurable // 8]  # so each has a tail
            weights = np.append(weights, [weights.sum() / 2] * (len(attitudes) - len(weights)))
    survey.choose(args.cvar_limit, args.cvar_alpha)
    return survey


def loosened(survey: Survey, limit: float, alpha: float) -> list[list[float]]:
    """A learned policy keeps its distance from v. So lower v by the room to spare, in the three mildest with any."""
    cvars, errors = np.transpose([sample_cvar(np.array(returns), alpha) for returns in survey.returns])
    rooms = (cvars - SURE * errors - limit).tolist()
    attitudes = [[v - room, k] for (v, k), room in zip(survey.attitudes, rooms, strict=True) if k and room > 0]
    return sorted(attitudes, key=lambda attitude: attitude[1])[:3]


def episode_weights(survey: Survey, args: Args, rng: np.random.Generator, doubt: float) -> Array:
    """Thompson sampling: from the best mixes in 45 worlds, which differ by `doubt` times the survey's errors."""
    means, floors, mean_errors, errors = survey.estimates(args.cvar_alpha)
    low, high = (floors[means.argmax()].max(), floors.max()) if args.cvar_frontier else [args.cvar_limit or 0] * 2
    stds = errors[range(len(means)), floors.argmax(1)] * np.sqrt([len(returns) for returns in survey.returns])
    luck = doubt * rng.normal(size=(45, 2, len(means)))
    room = (floors - errors).max() >= low  # ask for one error of room only if any has it, or brief trials starve
    floors = floors + (luck[:, 1, :, None] - room) * errors
    worlds = zip(means + luck[:, 0] * mean_errors, floors, np.linspace(low, high, 45), strict=True)
    shares = np.mean([best_mix(*world) for world in worlds], 0)
    return shares * (stds + (shares @ stds / 5 or 1))  # a noisy part of a mix needs more episodes, a calm one some


def widened(agent: Agent) -> Agent:
    """A native vector form steps many environments for the price of a few. Whoever asked for few has a reason."""
    cheap = agent.heard.native and not any(agent.senses.images) and Args.num_envs <= agent.args.num_envs < 512
    return agent.having(num_envs=512) if cheap else agent


def episodes_within(steps: float, like: list[Episode]) -> int:
    return int(steps / np.mean([episode.length for episode in like]))


def final_episodes(agent: Agent, trained_steps: int) -> list[Episode]:
    """Unless --eval-episodes is set, a CVaR gets 1,000 episodes of the tail, and more while its verdict is open."""
    args = agent.args
    if agent.survey.returns:  # the limit may have changed since the survey
        agent.survey.choose(args.cvar_limit, args.cvar_alpha)
    episodes = play_episodes(agent)
    if risk_width(args) and not is_given(args, "eval_episodes"):
        first, most = (episodes_within(cost * trained_steps, episodes) for cost in VERDICT_COSTS)
        wanted = min(first, math.ceil(1000 / args.cvar_alpha))
        while (more := min(wanted, most) - len(episodes)) > 0:
            episodes += play_episodes(widened(agent).having(eval_episodes=more), stream=100 + len(episodes))
            returns = np.array([episode.discounted_return for episode in episodes])
            if verdict(*sample_cvar(returns, args.cvar_alpha), len(returns), args) == "too few episodes to say":
                wanted *= 2
    return episodes


def verdict(cvar: float, stderr: float, count: int, args: Args) -> str | None:
    """A small sample tends to lack the worst episodes, so it can show that a limit is missed, but not that it holds."""
    if args.cvar_limit is None:
        return None
    room = 0 if math.isclose(cvar, args.cvar_limit) else cvar - args.cvar_limit
    if room < -SURE * stderr:
        return "not met"
    return "met" if room >= SURE * stderr and count * args.cvar_alpha >= FEW else "too few episodes to say"


def explain_miss(agent: Agent, constraint: CvarConstraint, result: Json) -> None:
    """Why the CVaR is below its limit, and what to do next."""
    args = agent.args
    if not constraint.multiplier and len(constraint.returns) * args.cvar_alpha < FEW / 2:
        needed = f"{FEW / args.cvar_alpha:,.0f}"
        say(f"warning: steering never started, which takes {needed} episodes; raise --total-timesteps or --cvar-alpha")
    elif result.get("cvar_limit_met") is False and args.cvar_limit is not None:
        greedy = agent.having(eval_greedy=True, eval_episodes=min(len(result["returns"]), 4000))
        calm = play_episodes(greedy) if isinstance(agent.actions, BoxActions) and not args.eval_greedy else []
        if (describe_episodes(greedy, calm) or {}).get("cvar_limit_met"):
            say("Cause: the noise of the actions, without which the limit held. Use --eval-greedy")
        elif agent.survey.returns and agent.survey.estimates(args.cvar_alpha)[1].max() >= args.cvar_limit:
            say("Cause: the survey was too coarse. Buy a finer one with --eval-only and more --eval-episodes")
        elif constraint.aversion() == MAX_AVERSION:
            say("Cause: the aversion is at its cap, so the limit may be out of reach. Loosen it, or train longer")
        else:
            say("Cause: nothing that was measured is safe enough. Train on, with --resume and more --total-timesteps")


def frontier_table(rows: list[dict[str, float]]) -> str:
    if not rows:
        return f"No frontier: a CVaR needs {FEW} episodes in its tail, which the survey lacked; raise --total-timesteps"
    lines = [f"| {row['cvar']:10.4g} | {row['cvar_stderr']:10.2g} | {row['mean']:10.4g} |" for row in rows]
    return "\n".join(["|       CVaR |  its error |  best mean |", "|" + " ---------: |" * 3, *lines])


def first_features(agent: Agent, episodes: list[Episode]) -> Tensor:
    features = []
    for start in range(0, len(episodes), 256):  # a few at a time, since images may be large
        some = episodes[start : start + 256]
        pixels = stack([episode.first_pixels for episode in some])
        features.append(Player(agent, len(some), start).peek(stack([e.first_observation for e in some]), pixels))
    return torch.cat(features)


def log_histograms(writer: SummaryWriter, agent: Agent, episodes: list[Episode], step: int) -> None:
    """What the critic expects at these episodes' starts, beside the discounted returns that they had."""
    with own_generators(step):
        predicted = agent.predict(first_features(agent, episodes)).sample(32)
    realised = np.array([episode.discounted_return for episode in episodes])
    for tag, returns in {"returns/predicted": predicted, "returns/realised": realised}.items():
        writer.add_histogram(tag, returns.astype(np.float32), step, bins="sturges")


def describe_episodes(agent: Agent, episodes: list[Episode]) -> Json | None:
    """The `eval` object of summary.json."""
    if not episodes:
        return None
    returns = [episode.total_reward for episode in episodes]
    discounted = [episode.discounted_return for episode in episodes]
    predicted = agent.predict(first_features(agent, episodes))
    pooled = Distribution(predicted.values.ravel(), predicted.probs.ravel() / len(episodes))  # as starts differ too
    limit = agent.args.cvar_limit
    cvar, stderr = sample_cvar(np.array(discounted), agent.args.cvar_alpha)
    result = {
        "returns": returns,
        "discounted_returns": discounted,
        "lengths": [episode.length for episode in episodes],
        "mean": float(np.mean(returns)),
        "std": float(np.std(returns)),
        "predicted_mean": float(predicted.mean().mean()),
        "predicted_std": float(pooled.std()),
        "predicted_cvar": float(pooled.cvar(agent.args.cvar_alpha)),
        "cvar": cvar,
        "cvar_stderr": stderr,
        "cvar_limit_met": None if limit is None else cvar >= limit or math.isclose(cvar, limit),
    }
    if limit is not None:
        result["cvar_verdict"] = verdict(cvar, stderr, len(episodes), agent.args)
        result["undiscounted_cvar"] = sample_cvar(np.array(returns), agent.args.cvar_alpha)[0]
    return result | describe_infos(np.sum([episode.infos for episode in episodes], 0), agent.args)


def report(result: Json, episodes: list[Episode], args: Args) -> str:
    realised = np.mean(result["discounted_returns"])
    lines = [
        f"Evaluation: return {result['mean']:.4g} +/- {result['std']:.3g} (std) over {len(episodes)} episodes",
        f"Discounted return: predicted {result['predicted_mean']:.4g}, realised {realised:.4g}",
    ]
    if args.bootstrap_truncation and not risk_width(args) and any(episode.truncated for episode in episodes):
        lines[-1] += " (episodes were truncated, and the prediction looks past the time limit)"
    cvar = f"{result['cvar']:.4g} +/- {result['cvar_stderr']:.2g} (standard error)"
    if len(episodes) * args.cvar_alpha < FEW:
        cvar = f"unknown: that takes --eval-episodes {math.ceil(FEW / args.cvar_alpha)} or more"
    lines.append(f"CVaR at {args.cvar_alpha:g}: predicted {result['predicted_cvar']:.4g}, realised {cvar}")
    if args.cvar_limit is not None:
        lines.append(f"CVaR limit of {args.cvar_limit:g}: {result['cvar_verdict']}")
        if args.gamma < 1:
            undiscounted = f"the undiscounted CVaR is {result['undiscounted_cvar']:.4g}"
            lines[-1] += f" (of the return discounted by {args.gamma:g}; {undiscounted})"
        if result["cvar_verdict"] == "not met":
            say("warning: the CVaR limit was not met")
    return "\n".join(lines)


def evaluate_checkpoint(args: Args) -> Json:
    with sparing_the_caller():
        trained = saved_args(str(args.run_dir))
        if risk_width(trained) and args.gamma != trained.gamma:
            raise SettingError(f"--gamma must stay {trained.gamma:g}: this policy acts on the discounted return so far")
        agent = new_agent(changed(args, cvar_limit=trained.cvar_limit, cvar_frontier=trained.cvar_frontier))
        checkpoint = load_into(agent)
        folder = agent.home / str(args.run_dir)
        steps = checkpoint["counters"]["global_step"]
        agent = agent.having(cvar_limit=args.cvar_limit)
        if args.cvar_limit != trained.cvar_limit:
            say(f"note: changing --cvar-limit from {trained.cvar_limit} to {args.cvar_limit}")
        surveyed = sum(map(len, agent.survey.returns))
        if agent.survey.attitudes and args.eval_episodes > max(trained.eval_episodes, surveyed + 5):  # 5 for rounding
            say(f"note: surveying the attitudes to risk anew, on {args.eval_episodes:,} episodes, into survey.json")
            as_trained = agent.having(env_kwargs=trained.env_kwargs, eval_greedy=trained.eval_greedy)
            agent.survey = take_survey(as_trained, saved_constraint(checkpoint, args), episodes=args.eval_episodes)
            write_atomically(folder / "survey.json", json.dumps({steps: {"survey": vars(agent.survey)}}).encode())
        elif agent.survey.attitudes and not agent.survey.returns:
            say("note: this run has not surveyed its attitudes to risk, so it plays the one that training steered")
        episodes = final_episodes(agent, steps)
        if result := describe_episodes(agent, episodes):
            say(report(result, episodes, args))
        if result and agent.risk_width:
            explain_miss(agent, saved_constraint(checkpoint, args), result)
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

    def predict(self) -> Distribution:
        """The lower critic's distribution of the discounted return from the last observation on, in reward units."""
        if self.features is None:
            raise ValueError("call act() before predict()")
        return self.agent.predict(self.features[0])


def load_policy(run_dir: str | Path, greedy: bool | None = None, seed: int = 0, cvar_limit: Any = None) -> Policy:
    """The policy of a saved run, on the CPU. It samples its actions, unless `greedy` or the run's --eval-greedy.

    With a `cvar_limit`, it is the best for that limit that the run's survey found, or else the safest.
    """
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
    if cvar_limit not in (None, agent.args.cvar_limit):
        if not agent.survey.returns:
            raise SettingError(f"{run_dir} has one policy only; to choose by a limit, finish a run of --cvar-frontier")
        agent = agent.having(cvar_limit=cvar_limit)
    if agent.survey.returns:
        agent.survey.choose(limit := agent.args.cvar_limit, agent.args.cvar_alpha)
        if limit is not None and (safest := agent.survey.estimates(agent.args.cvar_alpha)[1].max()) < limit:
            say(f"warning: nothing measured meets the CVaR limit of {limit:g}; the safest reaches {safest:.4g}")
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
    holds_variance = args.clip_range_vf is not None and args.vf_clip_mode == "mean_and_variance"
    return {
        "vf_clip_mode": (args.clip_range_vf is None and args.vf_clip_mode != "disable", "without --clip-range-vf"),
        "vf_clip_std_factor": (not holds_variance, "without --clip-range-vf and --vf-clip-mode mean_and_variance"),
        "bootstrap_truncation": (risk_width(args) > 0, "with a CVaR limit or frontier, where a time limit is the end"),
        "gae_lambda": (risk_width(args) > 0, "with a CVaR limit or frontier, which have traces of their own"),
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
    sequences = args.num_envs * (args.num_steps if args.core == "none" else 1)
    if args.num_minibatches > sequences:
        say(f"warning: --num-minibatches is lowered to {sequences}, the sequences in a rollout; raise --num-envs")
    if args.normalize_returns and not -50 <= args.support[0] < 0 < args.support[1] <= 50:
        say("warning: --v-min and --v-max count in standard deviations from the mean return; best leave them out")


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
    if isinstance(agent.actions, BoxActions) and (limit := time_limit(agent)) and not agent.risk_width:
        fit_horizon(args, limit)  # but a CVaR limit is stated in the discounted return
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
