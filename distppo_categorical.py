# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11",
#     "numpy>=2.0",
#     "gymnasium>=1.2.2",
#     "tyro>=1.0",
#     "tensorboard>=2.21",
#     "filelock>=4.7",
# ]
# ///
# SPDX-License-Identifier: MIT
"""Recurrent PPO with twin categorical critics, each value-clipped around its own old prediction.

    python distppo_categorical.py --clip-range-vf 0.2 --twin-critics

Sections: 1. settings, 2. training, 3. the equations, 4. the network, 5. playing,
6. spaces and environments, 7. evaluation and the run folder. The method is in 2 to 4.
Shapes: T steps, N environments, H hidden units, C critics, K atoms, P sampled returns.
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial, reduce
from importlib import import_module, metadata, util
from itertools import pairwise
from operator import getitem
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Self, TypeVar, cast, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import SoftFileLease, Timeout
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from numpy import ndarray as Array
from torch import Tensor, distributions, nn, optim
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from torch.utils.tensorboard import SummaryWriter

if TYPE_CHECKING:
    from distppo_tools.policy import Policy

Logs = dict[str, float]

SCRIPT = "distppo_categorical"
SOURCE = Path(globals().get("__file__", f"{SCRIPT}.py")).absolute()  # a notebook has no file

# ---- 1. Settings ---------------------------------------------------------------------------------


@dataclass
class Args:
    """Train recurrent PPO with twin categorical critics.

    A default of None is fitted to the task before training, where the text says so.
    Flags marked (tools) need the package distppo_tools.
    """

    __slots__ = ("__dict__", "given")  # `given` names the fields that the caller has set

    # PPO
    total_timesteps: float = 200_000
    """environment steps to train on, rounded up to a whole rollout"""
    num_envs: int | None = None
    """parallel environments; fitted: 32, or 16 in a short run"""
    num_steps: int = 64
    """steps of each environment in a rollout"""
    num_minibatches: int | None = None
    """gradient steps in an epoch, with a core at most one for each sequence; fitted: 4"""
    update_epochs: int | None = None
    """passes over each rollout; fitted: 4, or 8 in a short run with discrete actions"""
    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    gamma: float | None = None
    """discount factor; fitted: 0.99, but for Box actions it follows the time limit"""
    gae_lambda: float | None = None
    """how far advantages and targets follow real rewards; fitted: 0.99"""
    bootstrap_truncation: bool = True
    """treat a time limit as an interruption, and not as the end of the task; off at gamma 1"""
    clip_coef: float = 0.2
    """clip range of the policy's probability ratio"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float | None = None
    """weight of the critics' loss; fitted: 0.5"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this norm"""
    target_kl: float | None = None
    """end an update at the first minibatch whose KL divergence is above this"""

    # The critics
    twin_critics: bool = True
    """train two critics, and trust the one with the lower mean"""
    normalize_returns: bool = True
    """let the critics predict (return - mean) / std"""
    clip_range_vf: float | None = None
    """turn value clipping on, with this width in the critics' units"""
    vf_clip_reduction: Literal["per_critic", "joint"] = "per_critic"
    """take the worse of the plain and the clipped loss for each critic, or for their mean"""

    # The distribution of the return
    num_atoms: int = 51
    """values of the return over which each critic spreads its probability"""
    v_min: float | None = None
    """lowest atom, in the critics' units; by default -5, or the lowest return seen"""
    v_max: float | None = None
    """highest atom, in the critics' units; by default 5, or the highest return seen"""
    num_sampled_returns: int = 4
    """targets for each step; more make the loss less noisy, and cost time"""
    vf_clip_mode: ClipMode = "mean_only"
    """which statistic of the prediction the clip keeps near its old value"""
    vf_clip_std_factor: float = 2.0
    """under mean_and_variance, how many times wider a prediction may get in one update"""
    cvar_alpha: float = 0.05
    """the CVaR is the mean discounted return of this worst share of the episodes"""
    cvar_limit: float | None = None
    """keep the CVaR at or above this, in reward units (tools)"""
    cvar_frontier: bool = False
    """train for all limits at once, and pick one afterwards (tools)"""
    cvar_options: str = "{}"
    """JSON object that changes constants of that method; see distppo_tools/cvar/settings.py"""

    # Departures from textbook PPO
    advantage_memory: int = 10
    """rollouts over which the advantages' std is averaged; 1 is off"""
    anneal_ent: bool = True
    """lower the entropy bonus and the barrier linearly to zero"""
    std_decay: float = 1.5
    """over the run, the log std of Box actions falls by this, besides what it learns; 0 is off"""
    bounds_coef: float = 0.01
    """weight of a penalty on Box actions whose mean is out of bounds; 0 is off"""
    barrier_coef: float = 0.01
    """weight of a log barrier that keeps discrete actions from dying out; 0 is off"""
    novelty_coef: float | None = None
    """weight of a pull towards unusual states, gone by half of the run; fitted: 0.2; 0 is off"""
    noise_correlation: float = 0.0
    """of a Box action's noise from one step to the next, in training; 0 is independent"""
    settle_observations: float = 0.2
    """after this share of the run, an input's statistics may only widen; 1 is off"""

    # The network
    hidden_size: int = 64
    """width of every layer"""
    core: Literal["lstm", "none"] = "lstm"
    """the network's memory"""
    encoder: Literal["auto", "mlp", "cnn"] = "auto"
    """what first sees the observation; auto takes a CNN for images"""
    initial_std: float = 0.6
    """noise of Box actions before training, where 1 is half of their range"""
    normalize_observations: bool = True
    """standardise each number of a Box by its running mean and std"""
    observe_reward: bool = False
    """show the network its last reward"""

    # The environment
    env_id: str = "CartPole-v1"
    """Gymnasium id; module:Id imports the module first"""
    env_kwargs: str = "{}"
    """keyword arguments for the environment, as one JSON object"""
    env_wrappers: tuple[str, ...] = ()
    """each a module:callable that takes an environment and returns one; applied in order"""
    action_masks: bool = True
    """obey an action_mask in the info or the observation, or an action_masks() method"""
    native_envs: bool = False
    """use the task's own vector form, such as Atari's; it is faster, and skips make_env"""
    async_envs: bool = False
    """give each environment its own process, which pays only for slow ones (tools)"""

    # The run
    seed: int = 1
    """of the weights, the actions and the environments"""
    device: str = "auto"
    """as torch names it, such as cpu or cuda:1; auto takes a GPU for images and large runs"""
    threads: int = 1
    """CPU threads for torch"""
    image_memory: float = 1.0
    """GiB for an image encoder's activations; more are recomputed, which costs time"""
    bfloat16_images: bool = False
    """run the image encoder at half precision, which is faster on a recent CPU or GPU"""
    run_dir: str | None = None
    """new or empty folder for the logs, checkpoint and summary; by default under runs/"""
    exp_name: str = SOURCE.stem
    """names the run's folder, and groups runs in a comparison"""
    resume: bool = False
    """continue the run in --run-dir, whose settings become the defaults (tools)"""
    init_from: str | None = None
    """start a new run from this run's weights and statistics (tools)"""
    log_info: tuple[str, ...] = ()
    """numbers of the info to log as info/KEY; a.b is the key b within a"""
    track: bool = False
    """log to Weights & Biases too (tools)"""
    wandb_project_name: str = "distppo"
    """with --track"""
    wandb_entity: str | None = None
    """with --track: the team or user"""

    # Evaluation
    eval_episodes: int | None = None
    """episodes played after training; fitted: 32"""
    eval_greedy: bool = False
    """evaluate the likeliest action instead of sampling"""
    eval_env_kwargs: str = "{}"
    """laid over --env-kwargs in evaluations, for held-out settings"""
    eval_every: float | None = None
    """also evaluate every so many steps, and keep the best checkpoint in best/ (tools)"""
    eval_only: bool = False
    """evaluate the checkpoint in --run-dir, and print the result as JSON (tools)"""
    capture_video: bool = False
    """record one episode of the final policy (tools)"""

    def __new__(cls, *values: object, **named: object) -> Self:
        args = super().__new__(cls)
        args.given = frozenset(named)  # a resumed run takes all other settings from its checkpoint
        return args

    def __post_init__(self) -> None:
        self.given: frozenset[str]
        check_args(self)


ClipMode = Literal["per_quantile", "mean_only", "mean_and_variance", "disable"]


class FittedArgs(Args):
    """Tells a type checker that fit_defaults has filled these in."""

    num_envs: int
    num_minibatches: int
    update_epochs: int
    gamma: float
    gae_lambda: float
    vf_coef: float
    novelty_coef: float


def fit_defaults(args: Args, task: Task) -> FittedArgs:
    """All that is chosen from the task. It happens once, and the run prints the result."""
    chosen: dict = dict(num_envs=32, update_epochs=4, gamma=0.99, gae_lambda=0.99, vf_coef=0.5)
    chosen |= dict(num_minibatches=4, novelty_coef=0.2, eval_episodes=EVAL_EPISODES)
    is_control = isinstance(task.action_space, spaces.Box)
    if is_control and task.time_limit:
        chosen |= fit_horizon(task.time_limit)
    # One update moves the policy only so far, so a short run must get more out of its steps.
    updates = args.total_timesteps / (chosen["num_envs"] * args.num_steps)
    if is_control and updates < 180:
        chosen |= dict(num_envs=16)
    elif updates < 90:
        chosen |= dict(num_envs=16, update_epochs=8)
    unset = {name: value for name, value in chosen.items() if getattr(args, name) is None}
    fitted = cast(FittedArgs, replace(args, **unset))

    if fitted.gamma == 1:  # undiscounted values that looked past a time limit would add up for ever
        fitted.bootstrap_truncation = False
    if fitted.device == "auto":  # a small network is faster on the CPU
        is_large = task.pixels(args) > 0 or fitted.num_envs * args.hidden_size**2 >= 2**20
        fitted.device = "cuda" if is_large and torch.cuda.is_available() else "cpu"
    return fitted


def fit_horizon(time_limit: int) -> dict[str, float]:
    """Control looks ahead a fifth of an episode, but 40 to 200 steps.

    Hansen et al. 2024, arxiv.org/abs/2310.16828.
    """
    horizon = min(max(time_limit / 5, 40), 200)
    # Lambda stays high: this critic forgets rare failures soon, so it is trusted less.
    return {"gamma": 1 - 1 / horizon}


# ---- 2. Training ---------------------------------------------------------------------------------


def train(
    args: Args,
    callback: Callable[[int, Logs], object] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict:
    """Train, evaluate and return the summary. Schulman et al. 2017, arxiv.org/abs/1707.06347.

    `callback(step, logs)` ends training by returning True. `callbacks` can reach the whole run.
    """
    if args.eval_only:
        return tools("--eval-only").evaluate_saved(THIS, args)

    with ExitStack() as cleanup:  # the run saves, however this block ends
        run = Run(args, callbacks, cleanup)
        agent = run.agent
        args = agent.args
        with closing(run.envs) as envs:
            for each in run.callbacks:
                each.on_start(run)
            seed = cleanup.enter_context(isolated(args, TRAINING_STREAM, agent.global_step))
            collector = agent.Collector(agent, envs.num_envs, seed, evaluating=False)
            collector.reset(envs)
            run.start()

            while agent.global_step < args.total_timesteps:
                agent.anneal(agent.global_step / args.total_timesteps)
                if args.anneal_lr:
                    for group in run.optimizer.param_groups:
                        initial_lr = group.setdefault("initial_lr", group["lr"])
                        group["lr"] = (1 - agent.progress) * initial_lr

                rollout = collector.collect(envs, args.num_steps)
                episodes = finished_episodes(rollout)
                targets, logs = make_targets(agent, rollout, collector.next_features())
                logs |= update(agent, run.optimizer, rollout, targets)
                logs |= agent.after_update(rollout, episodes)
                agent.global_step += int(rollout.valid.sum())

                run.record(rollout, episodes, logs)
                del rollout  # or its images would be held beside those of the next
                for each in run.callbacks:
                    each.on_update(run, logs)
                if callback is not None and callback(agent.global_step, logs):
                    break

        if run.writer is None:  # a finished run was resumed, and had nothing left to do
            return json.loads((run.folder / "summary.json").read_text())
        for each in run.callbacks:
            each.on_end(run)
        return run.finish()


@dataclass
class Rollout:
    """What happened. Every tensor begins with the axes [T, N].

    Gymnasium spends the step after an episode's end on the reset. That step is not `valid` and has
    no loss, but it shows the final observation, whose value is the bootstrap at a time limit.
    """

    observation: list[Tensor]  # one for each part of a Dict or Tuple
    context: Tensor  # the network's other inputs, such as its last action
    allowed: Tensor  # the action mask
    state: Tensor  # the core's, before the step
    features: Tensor  # [T, N, H]
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    terminated: Tensor
    done: Tensor  # terminated, or cut off by a time limit
    valid: Tensor

    # The episode before this step. On the reset step, these are its totals.
    time: Tensor
    discounted_return: Tensor
    score: Tensor  # the sum of the rewards, or the task's own score once it reports one
    game_over: Tensor  # true on the reset step, unless only a life was lost
    info: Tensor  # [T, N, keys of --log-info], with NaN where one is missing


@dataclass
class Targets:
    """What the update learns from. It is fixed before the first gradient step."""

    advantages: Tensor  # [T, N]
    returns: Tensor  # [T, N, K], as probabilities of the atoms
    old_predictions: Tensor  # [T, N, C, K], around which each critic is clipped


@torch.no_grad()
def make_targets(agent: Agent, rollout: Rollout, next_features: Tensor) -> tuple[Targets, Logs]:
    args = agent.args
    valid = rollout.valid
    terminal = rollout.terminated if args.bootstrap_truncation else rollout.done
    features = torch.cat([rollout.features, next_features[None]])  # [T + 1, N, H]
    outcomes, probs = agent.predict(features)  # [T + 1, N, K], in reward units

    # The actor learns from the mean of the lower critic.
    values = (outcomes * probs).sum(-1)
    advantages = gae(rollout.rewards, values, terminal, rollout.done, args.gamma, args.gae_lambda)
    logs = describe_advantages(advantages[valid], values[:-1][valid])
    advantages = agent.objective(advantages, rollout, features)

    # The critics learn from sampled returns.
    picks = torch.multinomial(probs.flatten(0, 1), args.num_sampled_returns, replacement=True)
    draws = outcomes.gather(-1, picks.unflatten(0, values.shape))  # [T + 1, N, P]
    returns = sample_replacement(
        rollout.rewards, draws, terminal, rollout.done, args.gamma, args.gae_lambda
    )

    # They predict (return - mean) / std, so that no loss or clip depends on the unit of reward.
    old_units = agent.units()
    agent.return_stats.update(returns[valid].flatten())
    mean, std = agent.units()
    returns = ((returns - mean) / (std or 1)).float()  # the std is 0 until the first reward
    move_support(
        agent.critics, old_units, (mean, std), returns[valid].flatten(), rollout.features[valid]
    )
    logs |= describe_support(agent, returns[valid].flatten())

    advantages = normalize_advantages(
        advantages, valid, agent.return_stats.std, agent.advantage_stats, args.advantage_memory
    )
    if not advantages.any():
        logs["warn/advantages_uniform_skipped_normalization"] = 1
    if args.novelty_coef and agent.progress < 0.5:  # the second half is for the reward alone
        novelty = novelty_advantages(features, rollout, args.gamma, args.gae_lambda)
        advantages = advantages + args.novelty_coef * (1 - 2 * agent.progress) * novelty
    targets = Targets(
        advantages=advantages.float(),
        returns=agent.critics.target(returns),
        old_predictions=agent.critics(rollout.features).softmax(-1),
    )
    return targets, logs


def update(agent: Agent, optimizer: optim.Optimizer, rollout: Rollout, targets: Targets) -> Logs:
    """Train on one rollout. A minibatch holds whole sequences, so that the core can replay them."""
    args = agent.args
    if agent.core is None:  # without memory, each step is a sequence of its own
        rollout = map_fields(lambda x: x.flatten(0, 1)[None], rollout)
        targets = map_fields(lambda x: x.flatten(0, 1)[None], targets)
    sequences = rollout.valid.shape[1]

    records: list[dict] = []
    for _ in range(args.update_epochs):
        shuffled = torch.randperm(sequences, device=agent.device)
        for chosen in shuffled.tensor_split(min(args.num_minibatches, sequences)):
            select = partial(torch.index_select, dim=1, index=chosen)
            minibatch = map_fields(select, rollout)
            loss, log_ratio, logs = ppo_loss(agent, minibatch, map_fields(select, targets))
            if args.target_kl and records and args.target_kl < logs["approx_kl"] < math.inf:
                return describe_update(records)
            records.append(logs | gradient_step(agent, optimizer, loss, log_ratio))
    return describe_update(records)


def ppo_loss(
    agent: Agent, rollout: Rollout, targets: Targets
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The loss of a minibatch, its log probability ratios, and its logs."""
    args = agent.args
    features = agent.replay(rollout)  # [T, N, H]

    outputs = agent.policy(features, rollout.allowed)
    log_probs, entropy = agent.actions.log_prob_and_entropy(outputs, rollout.actions)
    log_ratio = (log_probs - rollout.log_probs) * rollout.valid
    surrogate = policy_loss(log_ratio, targets.advantages, args.clip_coef)
    bonus = agent.exploration_bonus(outputs, entropy)

    new = agent.critics(features)
    plain, clipped, moved = agent.critics.losses(new, targets.old_predictions, targets.returns)
    value = value_loss(plain, clipped, args.vf_clip_reduction)

    losses = (surrogate - bonus + args.vf_coef * value) * rollout.valid

    # Any term [T, N] that you add here is logged under train/.
    terms = {
        "policy_loss": surrogate,
        "value_loss": value,
        "entropy": entropy,
        "approx_kl": log_ratio.expm1() - log_ratio,  # joschu.net/blog/kl-approx.html
        "clip_fraction": log_ratio.expm1().abs() > args.clip_coef,
        "vf_clip_fraction": moved.float().mean(-1),
        "twin_gap": agent.critics.means(targets.old_predictions).diff().abs().sum(-1),
    }
    for number, loss in enumerate(plain.maximum(clipped).unbind(-1), start=1):
        terms[f"twin_critic_{number}_loss"] = loss
    loss = losses.sum() / rollout.valid.sum().clamp(min=1)
    return loss, log_ratio.detach(), valid_means(terms, rollout.valid)


def gradient_step(
    agent: Agent, optimizer: optim.Optimizer, loss: Tensor, log_ratio: Tensor
) -> Logs:
    """One step with a NaN would spoil every weight, so such a step is skipped and counted."""
    optimizer.zero_grad()
    loss.backward()
    core = agent.core.parameters() if agent.core else []
    core_norm = nn.utils.get_total_norm([p.grad for p in core if p.grad is not None])
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    total_norm = nn.utils.clip_grad_norm_(trained, agent.args.max_grad_norm)

    # The clip can hide an infinite ratio from the loss, so the ratio is checked as well.
    # One read serves for all numbers, because each read makes a GPU wait.
    checked = [total_norm, core_norm.to(loss), log_ratio.abs().max(), loss.detach()]
    numbers = torch.stack(checked).tolist()
    if not math.isfinite(sum(numbers)):
        return {"nans": int(log_ratio.isnan().sum()), "infs": int(log_ratio.isinf().sum())}
    optimizer.step()
    return {"grad_norm": numbers[0], "recurrent_grad_norm": numbers[1], "replay_error": numbers[2]}


def make_optimizer(agent: Agent) -> optim.Optimizer:
    return optim.Adam(agent.parameters(), agent.args.learning_rate, eps=1e-5, fused=True)


# ---- 3. The equations ----------------------------------------------------------------------------


def gae(
    rewards: Tensor, values: Tensor, terminal: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lambda A_(t+1), where `values` has T + 1 rows.

    A time limit is `done` but not `terminal`: it cuts the sum, and keeps the next value.
    Schulman et al. 2016, arxiv.org/abs/1506.02438.
    """
    advantages = rewards + gamma * values[1:] * ~terminal - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1] * ~done[t]
    return advantages


def sample_replacement(
    rewards: Tensor, draws: Tensor, terminal: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """Samples [T, N, P] of the lambda-return, from the critic's draws [T + 1, N, P].

    Each sample follows real rewards, and at each step switches to a draw with probability
    1 - lambda. An average over those horizons, as in `gae`, would shrink the spread.
    Nam et al. 2021, arxiv.org/abs/2105.11366.
    """
    use_critic = (torch.rand_like(draws[1:]) >= lam) | done[..., None]
    discounts = gamma * (~terminal[..., None]).to(draws)
    returns = draws.clone()
    for t in reversed(range(len(rewards))):
        future = torch.where(use_critic[t], draws[t + 1], returns[t + 1])
        returns[t] = rewards[t, :, None] + discounts[t] * future
    return returns[:-1]


def normalize_advantages(
    advantages: Tensor, valid: Tensor, return_std: float, stds: RunningStats, memory: int
) -> Tensor:
    """Centre the advantages, and divide by their std, averaged over the last `memory` rollouts.

    With its own std, a quiet rollout would count as much as one with a rare, large loss.
    """
    samples = advantages[valid]
    if len(samples) < 2 or samples.std(correction=0) <= 1e-6 * return_std:
        # All are equal, and the division would turn rounding errors into a learning signal.
        return torch.zeros_like(advantages)
    stds.update(samples.std(correction=0)[None], memory)
    return (advantages - samples.mean()) / stds.mean * valid


def novelty_advantages(features: Tensor, rollout: Rollout, gamma: float, lam: float) -> Tensor:
    """How unusual the states are that each action led to, with a mean of 0 and a std of 1.

    Until rewards differ, the advantages are only the critics' errors. Those lead nowhere in
    particular, and an unlucky policy never finds the goal. This gives it a direction meanwhile.
    """
    z = (features - features.mean((0, 1))) / (features.std((0, 1)) + 0.01)  # [T + 1, N, H]
    novelty = z.square().mean(-1).log1p()
    rewards = novelty[1:] - novelty[1:].mean()
    sums = gae(rewards, torch.zeros_like(novelty), rollout.done, rollout.done, gamma, lam)
    return F.layer_norm(sums * rollout.valid, sums.shape)


def policy_loss(log_ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """PPO's clipped surrogate."""
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages)


def value_loss(plain: Tensor, clipped: Tensor, reduction: str) -> Tensor:
    """The worse of the two losses [..., C], so that moving past the clip earns nothing.

    Engstrom et al. 2020, arxiv.org/abs/2005.12729.
    """
    if reduction == "joint":
        return torch.maximum(plain.mean(-1), clipped.mean(-1))
    return torch.maximum(plain, clipped).mean(-1)


def project(positions: Tensor, mass: Tensor, num_atoms: int) -> Tensor:
    """Share each mass between its two nearest atoms, which keeps the mean. [..., P] -> [..., K].

    Positions count in atoms: 2.25 gives three quarters to atom 2 and a quarter to atom 3. An end
    atom takes all that lies beyond it. Bellemare, Dabney and Munos 2017, arxiv.org/abs/1707.06887.
    """
    positions = positions.clamp(0, num_atoms - 1)
    left = positions.long().clamp(0, num_atoms - 2)  # a NaN must reach the loss, and not an index
    to_right = mass * (positions - left)
    projected = to_right.new_zeros(*positions.shape[:-1], num_atoms)
    return projected.scatter_add_(-1, left, mass - to_right).scatter_add_(-1, left + 1, to_right)


def cross_entropy(log_probs: Tensor, target: Tensor) -> Tensor:
    """[..., C, K], [..., K] -> [..., C]."""
    return -(target[..., None, :] * log_probs).sum(-1)


CDF_SLACK = 0.05  # probability that the per_quantile clip lets move any distance in one update


def clip_probabilities(
    new: Tensor, old: Tensor, delta: float | Tensor, mode: str, std_factor: float
) -> Tensor:
    """Pull distributions [..., K] back to within delta atoms of the old ones."""
    count = new.shape[-1]
    atoms = torch.arange(count, dtype=new.dtype, device=new.device)
    if mode == "per_quantile":
        # No quantile moves by more than delta while the CDF stays between the old one shifted
        # right and left. That band has no width where the old CDF is flat, hence the slack.
        lowest = project((atoms + delta).expand_as(old), old, count).cumsum(-1) - CDF_SLACK
        highest = project((atoms - delta).expand_as(old), old, count).cumsum(-1) + CDF_SLACK
        cdf = new.cumsum(-1)
        correction = cdf.clamp(lowest, highest) - cdf
        # Differences of the clipped CDF itself would round the tails away.
        return (new + F.pad(correction, (1, 0)).diff()).clamp(min=0)

    mean = (new @ atoms)[..., None]
    old_mean = (old @ atoms)[..., None]
    shift = mean.clamp(old_mean - delta, old_mean + delta) - mean
    if mode == "mean_only":
        return project(atoms + shift, new, count)

    variance = spread(new, atoms, mean)
    old_variance = spread(old, atoms, old_mean)
    allowed = (std_factor**2 * old_variance).clamp(min=delta**2)  # so that a spike can widen
    shrink = (allowed / variance.maximum(allowed)).sqrt()
    return project(atoms + (shift + (shrink - 1) * (atoms - mean)), new, count)


def spread(probs: Tensor, atoms: Tensor, center: Tensor) -> Tensor:
    """The mean squared distance from `center`. [..., K] -> [..., 1]."""
    return (probs * (atoms - center).square()).sum(-1, keepdim=True)


def limit_mean(new: Tensor, old: Tensor, atoms: Tensor, delta: float) -> Tensor:
    """Blend in the old distribution until the mean has moved by at most delta."""
    moved = ((new - old) @ atoms).abs()[..., None]
    return new.lerp(old, (moved - delta).relu() / moved.clamp(min=delta))


def limit_variance(
    new: Tensor, old: Tensor, atoms: Tensor, delta: float, std_factor: float
) -> Tensor:
    """Blend in the old distribution until the variance is within its bound."""
    old_variance = spread(old, atoms, (old @ atoms)[..., None])
    allowed = (std_factor**2 * old_variance).clamp(min=delta**2)
    # The spread around a fixed point is linear in the blend, and bounds its variance.
    mean = (new @ atoms)[..., None]
    wide = spread(new, atoms, mean)
    narrow = spread(old, atoms, mean)
    share = (wide - allowed).relu() / (wide - narrow).clamp(min=1e-30)
    return new.lerp(old, share.clamp(max=1))


def move_support(
    critics: Critics, old_units: Units, new_units: Units, returns: Tensor, features: Tensor
) -> None:
    """Express the atoms in new units, and move them only where they no longer fit the returns.

    No move keeps every prediction, and each costs a rare outcome some of its probability. So the
    atoms stay where they are in reward units, until their grid is far from the one it should be.
    """
    old_mean, old_std = old_units
    mean, std = new_units
    if old_std == 0 or std == 0 or len(returns) == 0:  # no predictions to keep, or nothing to fit
        critics.stretch(critics.atoms, returns)
        return
    critics.atoms = (old_mean - mean) / std + old_std / std * critics.atoms
    old_atoms = critics.atoms.clone()
    before = critics(features).softmax(-1).mean(0)  # [C, K]

    atoms = wanted_atoms(critics, before.mean(0))
    if not is_near(old_atoms, atoms):
        popart(critics, atoms)
    critics.stretch(critics.atoms, returns)
    if torch.equal(critics.atoms, old_atoms):
        return

    # Restore the mean prediction, or an end atom would carry its probability out to an outlier.
    wanted = before @ critics.target(old_atoms[:, None])
    after = critics(features).softmax(-1).mean(0)
    shifts = ((wanted + 1e-8) / (after + 1e-8)).log()
    for layer, shift in zip(critics.output_layers(), shifts, strict=True):
        layer.bias.data += shift / critics.LOGIT_GAIN


def wanted_atoms(critics: Critics, probs: Tensor) -> Tensor:
    """Even atoms over the support, whose ends keep any outlier that they have reached.

    The statistics remember early, large returns for long. Once the critics predict a far smaller
    spread, the atoms close in on that, and give up those ends.
    """
    args = critics.args
    atoms = torch.linspace(*critics.support, len(probs)).to(probs)
    if args.v_min is None and args.v_max is None:
        center = probs @ critics.atoms
        zoom = ZOOM_MARGIN * spread(probs, critics.atoms, center).sqrt()
        if zoom < 1:
            return (1 - zoom) * center + zoom.clamp(min=1 / MAX_ZOOM) * atoms
    is_far = critics.atoms.diff()[[0, -1]] > 1.5 * critics.spacing()
    critics.stretch(atoms, critics.atoms[[0, -1]][is_far])
    return atoms


ZOOM_MARGIN = 3  # times the predicted std, that the atoms leave room for
MAX_ZOOM = 100  # or the atoms would close in on a certain return for ever
TOLERANCE = 0.1  # of a grid's width, by which its edges may be off


def is_near(atoms: Tensor, wanted: Tensor) -> bool:
    """Of the even grids between the two end atoms."""
    errors = (atoms - wanted)[[1, -2]].abs()
    return bool(errors.max() <= TOLERANCE * (wanted[-2] - wanted[1]))


def popart(critics: Critics, atoms: Tensor) -> None:
    """Rewrite the last layers for new atoms, so that the predictions stay put.

    Each atom takes the logit found at its place among the old atoms. That is exact only for smooth
    predictions. Van Hasselt et al. 2016, arxiv.org/abs/1602.07714.
    """
    blend = critics.target(atoms[:, None])  # [K, K]
    # A straight line between two logits would cut off every peak, so bend it to a parabola.
    curvature = F.pad(torch.eye(len(atoms)).to(atoms).diff(n=2, dim=0), (0, 0, 1, 1))
    bend = (1 - blend.square().sum(-1, keepdim=True)) / 4
    blend = blend - bend * blend @ curvature
    critics.atoms = atoms
    for layer in critics.output_layers():
        layer.weight.data.copy_(blend @ layer.weight.data)
        layer.bias.data.copy_(blend @ layer.bias.data)


def sample_cvar(returns: Array, alpha: float, weights: Array | None = None) -> tuple[float, float]:
    """The mean of the worst share alpha, and its standard error if the samples are unweighted.

    Rockafellar and Uryasev 2000, doi.org/10.21314/JOR.2000.038.
    """
    threshold = np.quantile(returns, alpha, weights=weights, method="inverted_cdf")
    cvar = threshold - np.average((threshold - returns).clip(min=0), weights=weights) / alpha
    # An interpolated threshold, so that a tail of equal returns does not look exact.
    shortfalls = (np.quantile(returns, alpha) - returns).clip(min=0)
    return float(cvar), float(shortfalls.std() / alpha / math.sqrt(len(returns)))


# ---- 4. The network ------------------------------------------------------------------------------

MASKED = -1e9  # the logit of a forbidden action; -inf would make the entropy NaN
Units = tuple[float, float]  # (mean, std): a critic's output y is a return of mean + std * y


class Agent(nn.Module):
    """observation -> encoder -> core, with a skip connection -> one actor and the critics."""

    EXTRA_INPUTS = 0  # numbers that a subclass's Collector adds to the context

    def __init__(self, args: FittedArgs, task: Task) -> None:
        super().__init__()
        self.args = args
        self.task = task
        self.Collector = Collector
        self.device = torch.device(args.device)
        self.global_step = 0
        self.progress = 0.0  # from 0 to 1 over the run
        self.facts: dict = {}  # what the environment has shown, saved with the weights
        self.kept: dict = {}  # saved too, for your own tensors and plain values
        self.return_stats = RunningStats()
        self.reward_stats = RunningStats()
        self.advantage_stats = RunningStats()

        self.actions: BoxActions | DiscreteActions
        if isinstance(task.action_space, spaces.Box):
            self.actions = BoxActions(task.action_space, args.initial_std)
        else:
            self.actions = DiscreteActions(task.action_space)
        self.observation_encoder = ObservationEncoder(task, args)
        width = args.hidden_size
        seen = self.observation_encoder.width
        remembered = 0 if args.core == "none" else self.actions.width
        self.last_action = slice(seen, seen + remembered)  # its place among the inputs
        inputs = seen + remembered + int(args.observe_reward) + self.EXTRA_INPUTS
        self.encoder = linear(inputs, width, gain=math.sqrt(2 * max(1, width / inputs)))
        nn.init.zeros_(self.encoder.weight[:, self.last_action])  # the first actions are only noise
        nn.init.normal_(self.encoder.bias, std=0.5)  # or LayerNorm could not tell x from 2x
        self.core = LSTMCore(width, args.num_steps) if args.core == "lstm" else None
        self.actor = nn.Sequential(
            linear(width, width),
            nn.LayerNorm(width, elementwise_affine=False),
            nn.ReLU(),
            linear(width, self.actions.width * self.actions.OUTPUTS, gain=0.01),
        )
        self.critics = Critics(args)
        if self.device.type == "mps":  # Apple's GPUs have no float64 for the statistics
            self.float()
        self.to(self.device)

    def context(self, last_action: Tensor, last_reward: Tensor) -> Tensor:
        """The inputs besides the observation. The last action is a memory, so it needs a core."""
        context = last_action if self.core else last_action[:, :0]
        if self.args.observe_reward:
            unit = math.hypot(self.reward_stats.mean, self.reward_stats.std) or math.inf
            context = torch.cat([context, (last_reward[:, None] / unit).asinh().float()], dim=-1)
        return context

    def encode(self, observation: list[Tensor], context: Tensor) -> Tensor:
        return self.encoder(torch.cat([self.observation_encoder(observation), context], -1)).relu()

    def step(
        self, observation: list[Tensor], context: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For acting: the features [N, H] of one step, and the core's next state."""
        x = self.encode(observation, context)
        if self.core is None:
            return x, state
        recalled, state = self.core.step(x, state)
        return x + recalled, state

    def replay(self, rollout: Rollout) -> Tensor:
        """For learning: the features [T, N, H] of whole sequences, with their gradient."""
        steps = [part.flatten(0, 1) for part in rollout.observation]
        x = self.encode(steps, rollout.context.flatten(0, 1)).unflatten(0, rollout.valid.shape)
        if self.core is None:
            return x
        recalled, _ = self.core(x, rollout.state[0], (~rollout.valid).float())
        return x + recalled

    def policy(self, features: Tensor, allowed: Tensor) -> Tensor:
        """The logits of discrete actions, or what BoxActions.distribution takes."""
        return self.actor(features).where(allowed, MASKED)

    @torch.no_grad()
    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The lower critic's outcomes [..., K] in reward units, and their probabilities."""
        outcomes, probs = (x.to(self.return_stats.mean) for x in self.critics.lower(features))
        mean, std = self.units()
        return mean + std * outcomes, probs / probs.sum(-1, keepdim=True)

    def units(self) -> Units:
        if self.args.normalize_returns:
            return float(self.return_stats.mean), self.return_stats.std
        return 0.0, 1.0

    def anneal(self, progress: float) -> None:
        """The gradient alone would leave Box actions too noisy, so their std also decays."""
        self.progress = progress
        self.actions.noise_offset = -self.args.std_decay * progress

    def exploration_bonus(self, outputs: Tensor, entropy: Tensor) -> Tensor:
        bonus = self.args.ent_coef * entropy
        if isinstance(self.actions, DiscreteActions):
            bonus = bonus + self.args.barrier_coef * self.actions.log_barrier(outputs)
        if self.args.anneal_ent:
            bonus = (1 - self.progress) * bonus
        if isinstance(self.actions, BoxActions):
            bonus = bonus - self.args.bounds_coef * self.actions.overshoot(outputs)
        return bonus

    def objective(self, advantages: Tensor, rollout: Rollout, features: Tensor) -> Tensor:
        """The advantages that the policy follows. Override it to maximise other than the mean."""
        return advantages

    def after_update(self, rollout: Rollout, episodes: Episodes) -> Logs:
        """Input statistics change only now, so that the update has replayed what acting saw."""
        may_narrow = self.progress <= self.args.settle_observations
        self.observation_encoder.update(rollout, may_narrow)
        self.reward_stats.update(rollout.rewards[rollout.valid])
        return {"train/return_std": self.return_stats.std}

    def evaluate(self) -> dict:
        if self.args.eval_episodes == 0:
            return {"eval": None}
        return {"eval": describe_episodes(self, play_episodes(self))}

    def tensor(self, values: Array | Tensor) -> Tensor:
        """The same values on the agent's device."""
        x = torch.as_tensor(values)
        return x.to(self.return_stats.mean if x.dtype == torch.float64 else self.device)


class Critics(nn.Module):
    """One or two heads. Each predicts logits over K atoms of (return - mean) / std."""

    LOGIT_GAIN = 3  # a sharp prediction needs logits far apart, and Adam's steps have a fixed size

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        by_hand = args.v_min is not None and args.v_max is not None
        require(args.normalize_returns or by_hand, "--no-normalize-returns needs --v-min, --v-max")
        low = -5.0 if args.v_min is None else args.v_min
        high = 5.0 if args.v_max is None else args.v_max
        require(low < high, f"--v-min must be below --v-max, got {low} and {high}")
        self.support = (low, high)
        self.atoms: Tensor = nn.Buffer(torch.linspace(low, high, args.num_atoms))

        self.heads = nn.ModuleList()
        for _ in range(2 if args.twin_critics else 1):
            head = make_critic(args.hidden_size)
            self.heads.append(head.append(linear(args.hidden_size, args.num_atoms, gain=0.01)))
        # Start from a bell curve. A flat one is so wide that it would inflate the return's std.
        for layer in self.output_layers():
            layer.bias.data = -0.5 * torch.linspace(-5, 5, args.num_atoms) ** 2 / self.LOGIT_GAIN

    def forward(self, features: Tensor) -> Tensor:
        outputs = torch.stack([head(features) for head in self.heads], dim=-2)
        return self.LOGIT_GAIN * outputs  # [..., C, K]

    def output_layers(self) -> list[nn.Linear]:
        return [cast(nn.Linear, list(head.children())[-1]) for head in self.heads]

    def means(self, probs: Tensor) -> Tensor:
        return (probs * self.atoms).sum(-1)

    def lower(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Outcomes [..., K] and their probabilities, from the critic with the lower mean.

        Fujimoto et al. 2018, arxiv.org/abs/1802.09477.
        """
        both = self(features).softmax(-1)
        means = self.means(both)
        probs = torch.where(means[..., :1] <= means[..., -1:], both[..., 0, :], both[..., -1, :])
        return self.atoms.expand_as(probs), probs

    def target(self, returns: Tensor) -> Tensor:
        """Sampled returns [..., P] as probabilities of the atoms [..., K]."""
        left = torch.bucketize(returns, self.atoms[1:-1])
        positions = left + (returns - self.atoms[left]) / self.atoms.diff()[left]
        mass = torch.full_like(returns, 1 / returns.shape[-1])
        return project(positions, mass, len(self.atoms))

    def spacing(self) -> Tensor:
        """Of the even atoms between the two ends."""
        return self.atoms.diff()[(len(self.atoms) - 1) // 2]

    def stretch(self, atoms: Tensor, returns: Tensor) -> None:
        """Move the two end atoms out to these returns, so that a rare one counts in full."""
        lowest, highest = torch.cat([atoms, returns]).aminmax()
        if self.args.v_min is None:
            atoms[0] = lowest
        if self.args.v_max is None:
            atoms[-1] = highest

    def losses(self, logits: Tensor, old: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each critic's plain loss, its clipped loss, and whether the clip moved it. [..., C]."""
        args = self.args
        mode = args.vf_clip_mode
        loss = cross_entropy(logits.log_softmax(-1), target)
        if args.clip_range_vf is None or mode == "disable":
            return loss, loss, torch.zeros_like(loss)

        new = logits.softmax(-1)
        delta = args.clip_range_vf
        clipped = clip_probabilities(
            new, old, delta / self.spacing(), mode, args.vf_clip_std_factor
        )
        # That counts in atoms, but an end atom may lie far out. So hold the true moments too.
        clipped = limit_mean(clipped, old, self.atoms, delta)
        if mode == "mean_and_variance":
            clipped = limit_variance(clipped, old, self.atoms, delta, args.vf_clip_std_factor)
        # Where the floor matters it lowers this loss, so the plain one wins and keeps its gradient.
        clipped_loss = cross_entropy((clipped + 1e-8).log(), target)
        moved = (clipped != new).any(-1)
        if mode != "per_quantile":
            # With its mean held, a critic would widen to reach the target. So it gets no gradient.
            clipped_loss = torch.where(moved, clipped_loss.detach(), loss)
        return loss, clipped_loss, moved


def make_critic(width: int) -> nn.Sequential:
    """A critic's layers before its output. Without the norm, large inputs' values move fastest."""
    norm = nn.LayerNorm(width, elementwise_affine=False)
    return nn.Sequential(linear(width, width), norm, nn.ReLU())


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def chrono_biases(width: int, horizon: int) -> Tensor:
    """Gate biases with which the units start out remembering for 2 to `horizon` steps.

    Tallec and Ollivier 2018, arxiv.org/abs/1804.11188.
    """
    return torch.linspace(0, math.log(horizon), width)


class LSTMCore(nn.Module):
    """An LSTM that forgets at the end of an episode, and still replays a rollout in one call."""

    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.state_size = 2 * width
        self.cell = nn.LSTMCell(width, width)  # gates: input, forget, cell, output
        biases = chrono_biases(width, horizon)
        self.cell.bias_ih.data = torch.cat([-biases, biases, torch.zeros(2 * width)])
        self.cell.bias_hh.data.zero_()
        # A slow unit gets larger weights, so that an input can open its gates.
        self.cell.weight_ih.data *= 1 + 3 * biases.repeat(4)[:, None]

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = self.cell(x, state.chunk(2, dim=-1))
        return h, torch.cat([h, c], dim=-1)

    def forward(self, x: Tensor, state: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
        """The same as a loop over `step`, in one fused call.

        The reset is one more input, with weights so negative that it closes every gate. A step
        with closed gates leaves h = c = 0.
        """
        reset = reset[..., None].to(x)
        input_weights, *other_weights = self.cell.parameters()
        weights = [F.pad(input_weights, (0, 1), value=-1e4), *other_weights]
        # cuDNN wants all weights side by side in one block of memory.
        block = nn.utils.parameters_to_vector(weights).split([w.numel() for w in weights])
        outputs, h, c = torch.lstm(
            torch.cat([x * (1 - reset), reset], dim=-1),
            hx=[part.contiguous() for part in state[None].chunk(2, dim=-1)],
            params=[part.view_as(w) for part, w in zip(block, weights, strict=True)],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=True,
            bidirectional=False,
            batch_first=False,
        )
        return outputs, torch.cat([h[0], c[0]], dim=-1)


class RunningStats(nn.Module):
    """Mean and variance of a stream of samples. A module, so that checkpoints hold them."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64))

    @property
    def std(self) -> float:
        """Its floor follows the mean, so that it is above rounding errors in any unit."""
        return max(math.sqrt(self.variance), 1e-6 * abs(float(self.mean)))

    def update(self, samples: Tensor, memory: float = math.inf, may_narrow: bool = True) -> None:
        """Add samples. With a `memory`, the statistics cover about that many of the last ones."""
        if len(samples) == 0:
            return
        samples = samples.to(self.mean)
        self.count = (self.count + len(samples)).clamp(max=memory)
        weight = len(samples) / self.count
        if not may_narrow:
            weight = weight * ((samples - self.mean).square().mean(0) >= self.variance)
        shift = samples.mean(0) - self.mean
        within_groups = (1 - weight) * self.variance + weight * samples.var(0, correction=0)
        between_groups = weight * (1 - weight) * shift**2
        self.mean = self.mean + weight * shift
        self.variance = within_groups + between_groups


# ---- 5. Playing ----------------------------------------------------------------------------------


class Collector:
    """Runs an agent in N environments, and remembers where they stand between rollouts."""

    def __init__(self, agent: Agent, count: int, seed: int, evaluating: bool) -> None:
        self.agent = agent
        self.seed = seed
        self.greedy = evaluating and agent.args.eval_greedy
        self.noise_correlation = 0.0 if evaluating else agent.args.noise_correlation

        zeros = partial(torch.zeros, count, device=agent.device)
        self.state = zeros(agent.core.state_size if agent.core else 0)
        self.last_action = zeros(agent.actions.width)
        self.noise = zeros(agent.actions.width)
        self.allowed = zeros(agent.actions.width * agent.actions.OUTPUTS) == 0

        self.valid = np.ones(count, bool)
        self.terminated = ~self.valid
        self.last_reward, self.time, self.discounted_return, self.score = np.zeros((4, count))
        self.mask_method: Callable | None = None
        self.games = 0

    def reset(self, envs: VectorEnv) -> None:
        self.mask_method = getattr(envs, "action_masks", None)
        self.observe(*envs.reset(seed=self.seed))

    def collect(self, envs: VectorEnv, num_steps: int) -> Rollout:
        steps = [self.step(envs) for _ in range(num_steps)]
        return map_fields(lambda *column: self.agent.tensor(torch.stack(column)), *steps)

    def step(self, envs: VectorEnv) -> Rollout:
        """One step of each environment, without the axis T."""
        state = self.state
        context = self.context()
        features, actions, log_probs = self.act(context)
        observations, *outcome, infos = envs.step(self.agent.actions.for_envs(as_array(actions)))
        rewards, terminated, truncated = map(as_array, outcome)
        rewards = finite(rewards.astype(float), "reward", limit=1e30)
        done = np.logical_or(terminated, truncated)
        lost_life = self.terminated & infos.get("game_goes_on", False)
        game_over = ~self.valid & ~lost_life
        self.terminated = terminated.astype(bool)

        tensor = torch.from_numpy
        step = Rollout(
            observation=self.observation,
            context=context,
            allowed=self.allowed,
            state=state,
            features=features,
            actions=actions,
            log_probs=log_probs,
            rewards=tensor(rewards),
            terminated=tensor(self.terminated),
            done=tensor(done),
            valid=tensor(self.valid),
            time=tensor(self.time),
            discounted_return=tensor(self.discounted_return),
            score=tensor(self.score),
            game_over=tensor(game_over),
            info=tensor(self.logged_info(infos, game_over)),
        )
        self.receive(rewards)
        if "episode" in infos:
            self.take_scores(infos, done)
        if not self.valid.all():
            self.restart(~self.valid, game_over)
        self.valid = ~done
        self.observe(observations, infos)
        return step

    @torch.no_grad()
    def act(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the actions and their log probabilities. The memory moves on by a step."""
        agent = self.agent
        features, self.state = agent.step(self.observation, context, self.state)
        outputs = agent.policy(features, self.allowed)
        actions = agent.actions.sample(outputs, self.greedy)
        # Before any correlation, so that the network cannot read off the noise to come.
        self.last_action = agent.actions.squash(actions)
        if self.noise_correlation and isinstance(agent.actions, BoxActions):
            actions = self.correlate(agent.actions.distribution(outputs), actions)
        return features, actions, agent.actions.log_prob_and_entropy(outputs, actions)[0]

    def correlate(self, policy: distributions.Distribution, samples: Tensor) -> Tensor:
        """Independent pushes cancel out in a slow system, so each step keeps some of the last.

        Hollenstein et al. 2024, arxiv.org/abs/2312.11091.
        """
        keep = self.noise_correlation * self.agent.tensor(self.time > 0)[:, None]
        fresh = (samples - policy.mean) / policy.stddev
        self.noise = keep * self.noise + (1 - keep**2).sqrt() * fresh
        actions = policy.mean + policy.stddev * self.noise
        assert policy.support
        return torch.where(policy.support.check(actions), actions, samples)

    def context(self) -> Tensor:
        return self.agent.context(self.last_action, self.agent.tensor(self.last_reward))

    @torch.no_grad()
    def next_features(self) -> Tensor:
        return self.agent.step(self.observation, self.context(), self.state)[0]

    def observe(self, observations: object, infos: dict) -> None:
        agent = self.agent
        self.observation = list(map(agent.tensor, agent.task.split(observations)))
        if not (agent.args.action_masks and isinstance(agent.actions, DiscreteActions)):
            return
        masks = find_mask(observations, infos, self.mask_method)
        if masks is not None or agent.facts.get("masked"):
            agent.facts["masked"] = True
            # At an episode's last observation, no mask is needed.
            counts = self.valid & as_array(infos.get("_action_mask", masks is not None))
            self.allowed = agent.tensor(agent.actions.allowed(masks, counts))

    def receive(self, rewards: Array) -> None:
        self.last_reward = rewards
        self.discounted_return = self.discounted_return + self.agent.args.gamma**self.time * rewards
        self.score = self.score + rewards
        self.time = self.time + self.valid

    def restart(self, reset: Array, game_over: Array) -> None:
        """The reset step wipes the memory, so that the next episode starts afresh."""
        keep = self.agent.tensor(~reset)[:, None]
        self.state = self.state * keep
        self.last_action = self.last_action * keep
        self.last_reward = self.last_reward * ~reset
        self.time = self.time * ~game_over
        self.discounted_return = self.discounted_return * ~game_over
        self.score = self.score * ~game_over

    def take_scores(self, infos: dict, done: Array) -> None:
        """A task may report a score of its own, as Atari does when its rewards are clipped."""
        reported = numbers_in(infos).get("episode.r", np.nan)
        score = np.where(done & np.isfinite(reported), reported, self.score)
        if not np.allclose(score, self.score, rtol=1e-3, atol=1e-3 * self.agent.reward_stats.std):
            self.agent.facts["rescored"] = True
        self.score = score

    def logged_info(self, infos: dict, game_over: Array) -> Array:
        """The numbers of --log-info. A key that N whole episodes have not had is a mistake."""
        keys = self.agent.args.log_info
        values = np.full((len(game_over), len(keys)), np.nan)
        if keys:
            numbers = numbers_in(infos)
            seen = self.agent.facts["info"] = sorted({*self.agent.facts.get("info", ()), *numbers})
            self.games += game_over.sum()
            for column, key in enumerate(keys):
                values[:, column] = numbers.get(key, np.nan)
                is_early = self.games < len(game_over)
                require(key in seen or is_early, f"--log-info {key}: the info's numbers are {seen}")
        return values


@dataclass
class Episodes:
    """What is reported of the episodes that end in a rollout."""

    returns: Array  # the task's own score, if it reports one
    discounted_returns: Array
    lengths: Array
    truncated_at: Array  # the lengths of those that were truncated
    first_features: Array  # of the episodes that start in it
    infos: Array  # the numbers of --log-info, at each step
    final_infos: Array  # and at last steps


def finished_episodes(rollout: Rollout) -> Episodes:
    def rows(values: Tensor, chosen: Tensor) -> Array:
        return values[chosen].numpy(force=True)

    ends = rollout.valid & rollout.done
    return Episodes(
        returns=rows(rollout.score, rollout.game_over),
        discounted_returns=rows(rollout.discounted_return, rollout.game_over),
        lengths=rows(rollout.time.long(), rollout.game_over),
        truncated_at=rows(rollout.time + 1, ends & ~rollout.terminated),
        first_features=rows(rollout.features, rollout.valid & (rollout.time == 0)),
        infos=rows(rollout.info, rollout.valid),
        final_infos=rows(rollout.info, ends),
    )


def map_fields(function: Callable, *records: Record) -> Record:
    """A dataclass like the given ones, with function(field of each) in every field."""
    changed: dict = {}
    for name, first in vars(records[0]).items():
        values = [getattr(record, name) for record in records]
        if isinstance(first, list):
            changed[name] = list(map(function, *values))
        else:
            changed[name] = function(*values)
    return replace(records[0], **changed)


Record = TypeVar("Record", Rollout, Targets, Episodes)

# ---- 6. Spaces and environments ------------------------------------------------------------------

CHOICES = (spaces.Discrete, spaces.MultiDiscrete)
SIMPLE_SPACES = (spaces.Box, spaces.MultiBinary, *CHOICES)
CURE = "wrap it as Box, Discrete, MultiDiscrete or MultiBinary"


class BoxActions(nn.Module):
    """Independent continuous choices. The first three members define their distribution."""

    OUTPUTS = 1  # of the actor, for each entry of an action

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        std = (self.log_std + self.noise_offset).exp()
        # Without validation, because a NaN must reach the check in gradient_step.
        return distributions.Normal(outputs, std, validate_args=False)

    def squash(self, samples: Tensor) -> Tensor:
        return samples  # in units where -1 and 1 are the bounds of the space

    def __init__(self, space: spaces.Box, std: float = 1.0) -> None:
        super().__init__()
        self.space = space
        self.width = space.low.size
        self.log_std = nn.Parameter(torch.full([self.width], math.log(std)))
        self.noise_offset = 0.0  # see Agent.anneal
        self.bounds = np.array([space.low, space.high], float).reshape(2, -1)
        huge = 1e30 if space.low.dtype.kind == "f" else 2**31 - 1  # a bound that stands for none
        bounded = (abs(self.bounds) < huge).all(0)
        low, high = np.where(bounded, self.bounds, [[-1], [1]])
        self.center = ((high + low) / 2).clip(*self.bounds)
        self.radius = (high - low) / 2
        self.bounded: Tensor = nn.Buffer(torch.tensor(bounded), persistent=False)

    def sample(self, outputs: Tensor, greedy: bool) -> Tensor:
        policy = self.distribution(outputs)
        return policy.mean if greedy else policy.sample()

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.distribution(outputs)
        return policy.log_prob(actions).sum(-1), policy.entropy().sum(-1)

    def overshoot(self, outputs: Tensor) -> Tensor:
        """Beyond a bound all actions are clipped alike, so no reward would pull a mean back."""
        excess = (self.squash(self.distribution(outputs).mean).abs() - 1).relu()
        return (excess.square() * self.bounded).sum(-1)

    def for_envs(self, samples: Array) -> Array:
        scaled = self.center + self.radius * self.squash(torch.from_numpy(samples)).numpy()
        actions = scaled.clip(*self.bounds)
        if self.space.low.dtype.kind != "f":
            actions = actions.round()
        return actions.astype(self.space.dtype).reshape(-1, *self.space.shape)


class DiscreteActions(nn.Module):
    """Independent choices: one for Discrete, and several for MultiDiscrete or MultiBinary."""

    OUTPUTS = 1

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.space = space
        self.starts = np.ravel(getattr(space, "start", 0)).astype(int)
        self.sizes = choice_sizes(space)
        self.width = sum(self.sizes)
        self.noise_offset = 0.0

    def squash(self, samples: Tensor) -> Tensor:
        one_hots = [F.one_hot(samples[..., i], size) for i, size in enumerate(self.sizes)]
        return torch.cat(one_hots, dim=-1).float()

    def sample(self, logits: Tensor, greedy: bool) -> Tensor:
        parts = logits.split(self.sizes, dim=-1)
        if not greedy:  # with Gumbel noise added, the largest logit is a sample
            parts = tuple(part - torch.empty_like(part).exponential_().log() for part in parts)
        return torch.stack([part.argmax(-1) for part in parts], dim=-1)

    def log_prob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = torch.cat([part.log_softmax(-1) for part in logits.split(self.sizes, -1)], -1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return (log_probs * self.squash(actions)).sum(-1), entropy

    def log_barrier(self, logits: Tensor) -> Tensor:
        """The entropy's pull fades as an action dies out, but that of its log probability stays.

        So an action can come back when the task changes. Agarwal et al., arxiv.org/abs/1908.00261.
        """
        log_probs = torch.cat([part.log_softmax(-1) for part in logits.split(self.sizes, -1)], -1)
        return log_probs.where(logits > MASKED / 2, 0).mean(-1)

    def allowed(self, masks: object, counts: Array) -> Array:
        """Action masks as booleans [N, width]. Where one does not count, all is allowed."""
        allowed = np.ones((len(counts), self.width), bool)
        if counts.any():
            rows = as_array(masks).reshape(len(counts), -1)[counts] != 0
            parts = np.split(rows, np.cumsum(self.sizes)[:-1], axis=1)
            if rows.shape[1] != self.width or not all(part.any(1).all() for part in parts):
                needs = f"needs {self.width} entries, and must allow something"
                raise TrainingError(f"an action_mask {needs}: {masks}")
            allowed[counts] = rows
        return allowed

    def for_envs(self, samples: Array) -> Array:
        return (samples + self.starts).astype(self.space.dtype).reshape(-1, *shape_of(self.space))


def choice_sizes(space: gym.Space) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * spaces.flatdim(space)


def shape_of(space: gym.Space) -> tuple[int, ...]:
    return space.shape or ()


class ObservationEncoder(nn.Module):
    """Encodes each part of the observation on its own, and joins the results."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        encoders = nn.ModuleList(PartEncoder(space, args) for space in task.parts.values())
        self.parts = cast(Sequence[PartEncoder], encoders)
        self.width = sum(part.width for part in self.parts)

    def forward(self, observation: list[Tensor]) -> Tensor:
        pairs = zip(self.parts, observation, strict=True)
        return torch.cat([part(x.reshape(-1, *part.shape)) for part, x in pairs], dim=-1)

    def update(self, rollout: Rollout, may_narrow: bool = True) -> None:
        for part, x in zip(self.parts, rollout.observation, strict=True):
            if part.stats is not None:
                samples = x[rollout.valid].reshape(-1, *part.shape)
                part.stats.update(part.without_outliers(samples, part.stats), may_narrow=may_narrow)


class PartEncoder(nn.Module):
    """An image is scaled to 0..1, any other Box is standardised, and a choice becomes one-hot."""

    ACTIVATION_BYTES = 15  # that a CNN keeps for the backward pass, for each byte of an image

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__()
        self.args = args
        self.shape = shape_of(space) or (1,)
        self.image = is_image(space, args)
        self.scale = 1.0
        self.stats = None
        self.choices = None
        if isinstance(space, CHOICES):
            self.choices = DiscreteActions(space)
            self.starts: Tensor = nn.Buffer(torch.tensor(self.choices.starts), persistent=False)
        elif isinstance(space, spaces.Box) and self.image:
            brightest = float(abs(space.high).max())
            self.scale = 1 / brightest if 0 < brightest < 1e30 else 1.0
        elif isinstance(space, spaces.Box) and args.normalize_observations:
            self.stats = RunningStats(*self.shape)
        self.encoder = make_encoder(space, args)
        blank_shape = (self.choices.width,) if self.choices else self.shape
        self.width = self.encoder(torch.zeros(1, *blank_shape)).shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        if self.choices is not None:
            x = self.choices.squash(x.flatten(1).long() - self.starts)
        elif self.stats is not None:
            x = self.clip(self.standardize(x, self.stats))
        elif self.image:
            budget = self.args.image_memory * 2**30 / self.ACTIVATION_BYTES
            if torch.is_grad_enabled() and x.nbytes > budget:
                encode = partial(recompute_in_backward, self.encode_images, use_reentrant=False)
                return torch.cat([encode(piece) for piece in x.chunk(math.ceil(x.nbytes / budget))])
            return self.encode_images(x)
        return self.encoder(x.float())

    def encode_images(self, images: Tensor) -> Tensor:
        """Convolutions are fastest with channels last in memory, and bytes are cheap to move."""
        axes = [1 + axis for axis in image_axes(self.shape)]
        images = images.movedim(axes, [1, 2]).contiguous().movedim([1, 2], axes)
        dtype = torch.bfloat16 if self.args.bfloat16_images else torch.float32
        with torch.autocast(images.device.type, torch.bfloat16, self.args.bfloat16_images):
            return self.encoder(images.to(dtype, copy=True).mul_(self.scale)).float()

    def standardize(self, x: Tensor, stats: RunningStats) -> Tensor:
        # The tiny terms keep a constant input at 0, in any unit.
        std = (stats.variance + 1e-24 * stats.mean**2).sqrt() + 1e-37
        return (x - stats.mean) / std.where(stats.count > 0, 1)

    def clip(self, z: Tensor) -> Tensor:
        return z.clamp(-10, 10)

    def without_outliers(self, samples: Tensor, stats: RunningStats) -> Tensor:
        """One outlier must not flatten an input for good, so it counts as 100 std at most."""
        has_varied = stats.variance > (1e-12 * stats.mean) ** 2
        reach = torch.where(has_varied, 100 * stats.variance.sqrt(), math.inf)
        return samples.to(reach).clamp(stats.mean - reach, stats.mean + reach)


def make_encoder(space: gym.Space, args: Args) -> nn.Module:
    """The module that first sees a part of the observation: [B, *space.shape] -> [B, any]."""
    if is_image(space, args):
        return ImageEncoder(shape_of(space))
    return nn.Flatten()


def image_axes(shape: tuple[int, ...]) -> list[int]:
    """Height and width: the neighbouring axes with the largest square. The others are channels."""
    squares = [(min(height, width), height == width) for height, width in pairwise(shape)]
    first = squares.index(max(squares))
    return [first, first + 1]


def is_image(space: gym.Space, args: Args) -> bool:
    """For auto, a grid of at least 5 by 5: of bytes, of booleans, or of colours up to 1 or 255."""
    shape = shape_of(space)
    if args.encoder == "mlp" or isinstance(space, CHOICES) or len(shape) < 2:
        return False
    if args.encoder == "cnn":
        return True
    if min(shape[axis] for axis in image_axes(shape)) < 5:
        return False
    if not isinstance(space, spaces.Box) or space.dtype in (np.uint8, bool):
        return True
    return len(shape) > 2 and not space.low.any() and space.high.max() in (1, 255)


class ImageEncoder(nn.Module):
    """The three convolutions of DQN, or a single one for a small grid.

    Mnih et al. 2015, doi.org/10.1038/nature14236.
    """

    FIELD = 36  # pixels a side that one output of the three convolutions sees
    STRIDE = 8  # pixels from one such field to the next

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.axes = [1 + axis for axis in image_axes(shape)]
        height, width = (shape[axis] for axis in image_axes(shape))
        channels = math.prod(shape) // (height * width)
        self.padding = [0, 0, 0, 0]
        if min(height, width) >= self.FIELD:
            convolutions = [
                nn.Conv2d(channels, 32, kernel_size=8, stride=4),
                nn.Conv2d(32, 64, kernel_size=4, stride=2),
                nn.Conv2d(64, 64, kernel_size=3),
            ]
            # Up to a whole number of strides, or the last rows and columns would not be seen.
            self.padding[1] = (self.FIELD - width) % self.STRIDE
            self.padding[3] = (self.FIELD - height) % self.STRIDE
        else:
            convolutions = [nn.Conv2d(channels, 16, kernel_size=min(3, height, width))]
        self.layers = nn.Sequential()
        for layer in convolutions:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(cast(Tensor, layer.bias))
            self.layers.extend([layer, nn.ReLU(inplace=True)])

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim(self.axes, [-2, -1])
        images = images.unsqueeze(1).flatten(1, -3)  # [B, channels, height, width]
        if any(self.padding):
            images = F.pad(images, self.padding)
        features = self.layers(images.contiguous(memory_format=torch.channels_last)).flatten(1)
        # At a fixed size, or the next layer's biases would outweigh a dim image.
        size = features.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return features * (0.25 * math.sqrt(features.shape[1]) / size)


@dataclass
class Task:
    """What an agent must know of its environment."""

    parts: dict[tuple, gym.Space]  # the observation's simple spaces, under the keys that lead there
    action_space: gym.Space
    time_limit: int | None

    def pixels(self, args: Args) -> int:
        return sum(spaces.flatdim(part) for part in self.parts.values() if is_image(part, args))

    def split(self, observations: object) -> Iterator[Array]:
        """A copy of each part, because an environment may reuse its arrays."""
        for path, space in self.parts.items():
            part = as_array(reduce(getitem, path, cast(dict, observations))).astype(space.dtype)
            yield finite(part, ".".join(map(str, ("observation", *path))), limit=1e100)

    def outline(self) -> object:
        """What must stay the same for one agent: all but the bounds of a Box observation."""
        parts = [x.shape if isinstance(x, spaces.Box) else x for x in self.parts.values()]
        return list(self.parts), parts, self.action_space


def simple_parts(space: gym.Space, path: tuple = ()) -> dict[tuple, gym.Space]:
    """The simple spaces within a nested one. The text in a Dict is left out."""
    if isinstance(space, SIMPLE_SPACES):
        return {path: space}
    inner: dict = {}
    if isinstance(space, spaces.Tuple):
        inner = dict(enumerate(space))
    elif isinstance(space, spaces.Dict):
        inner = {key: part for key, part in space.items() if part.dtype != np.dtype(str)}
    require(inner, f"cannot observe {space}; {CURE}")
    parts: dict[tuple, gym.Space] = {}
    for key, part in inner.items():
        parts |= simple_parts(part, (*path, key))
    return parts


def as_array(value: object) -> Array:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def finite(values: Array, name: str, limit: float) -> Array:
    """The values of N environments, unless one is NaN or so large that a variance overflows."""
    if values.dtype.kind == "f" and not abs(values).max() <= np.float64(limit):
        env, *entry = np.argwhere(~(abs(values) <= np.float64(limit)))[0].tolist()
        raise TrainingError(f"environment {env}: {name}{entry or ''} is {values[env, *entry]}")
    return values


def numbers_in(infos: dict, prefix: str = "", present: Array | bool = True) -> dict[str, Array]:
    """Each number of a vector form's infos, with NaN for the environments that lack it."""
    numbers: dict[str, Array] = {}
    for key, value in infos.items():
        has_it = present & as_array(infos.get(f"_{key}", True))
        if isinstance(value, dict):
            numbers |= numbers_in(value, f"{prefix}{key}.", has_it)
        elif isinstance(value, Array | Tensor) and value.ndim == 1 and str(key)[:1] != "_":
            values = as_array(value)
            if values.dtype.kind in "biuf":
                numbers[f"{prefix}{key}"] = np.where(has_it, values, np.nan)
    return numbers


def stackable(info: dict) -> dict:
    """Gymnasium stacks each key in the type of its first value, which would round 0.5 after 0."""
    tidy: dict = {}
    for key, value in info.items():
        if isinstance(value, Array | Tensor | np.generic):
            value = value.squeeze().tolist()  # a number, or a list, whose length may vary
        if isinstance(value, dict):
            tidy[key] = stackable(value)
        elif value is not None:
            tidy[key] = float(value) if isinstance(value, int) else value
    return tidy


def find_mask(observation: object, info: dict, method: Callable | None) -> object:
    if "action_mask" in info:
        return info["action_mask"]
    if callable(method):
        return method()
    return observation.get("action_mask") if isinstance(observation, dict) else None


class Game(gym.Wrapper):
    """Lies under all other wrappers. If a reset does not get here, only a life has been lost."""

    resets = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.resets += 1
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and isinstance(result[-1], dict)):
            raise SettingError(f"reset must return (observation, info), and gave {result!r:.80}")
        return result


class TidyEnv(gym.Wrapper):
    """Lies over all other wrappers, and makes the info fit for stacking."""

    def __init__(self, env: gym.Env, game: Game, args: Args) -> None:
        super().__init__(env)
        self.game = game
        self.masked = args.action_masks and not isinstance(env.action_space, spaces.Box)
        self.mask_method = None
        if env.has_wrapper_attr("action_masks"):
            self.mask_method = env.get_wrapper_attr("action_masks")
        self.time_limit = env.spec.max_episode_steps if env.spec else None

        layers: list[gym.Env] = [self]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        for layer, inner in pairwise(layers):
            if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
                problem = f"{type(layer).__name__} would start blank in each evaluation"
                require(
                    not layer.update_running_mean, f"{problem}. Remove it: the script does that"
                )
            if (
                isinstance(layer, gym.wrappers.ClipAction)
                and layer.action_space == self.action_space
            ):
                self.action_space = inner.action_space  # the bounds that this wrapper hides
            inner.action_space.seed(random.getrandbits(32))  # an environment may sample its spaces
            inner.observation_space.seed(random.getrandbits(32))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        resets = self.game.resets
        observation, info = self.env.reset(seed=seed, options=options)
        info = self.tidy(observation, info, done=False)
        if 0 < resets == self.game.resets:
            info["game_goes_on"] = True
        return observation, info

    def step(self, action: object) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = self.tidy(observation, info or {}, done=terminated or truncated)
        return observation, as_array(reward).item(), terminated, truncated, info

    def tidy(self, observation: object, info: dict, done: bool) -> dict:
        tidy = stackable(info)
        tidy.pop("action_mask", None)
        mask = find_mask(observation, info, self.mask_method) if self.masked and not done else None
        if mask is not None:
            parts = mask if isinstance(mask, tuple | list) else [mask]
            tidy["action_mask"] = np.concatenate(list(map(as_array, parts)), axis=None) != 0
        return tidy


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """Training, evaluation and video all go through here. Add your wrappers."""
    for name in args.env_wrappers:
        env = build(f"--env-wrappers {name}", resolve("--env-wrappers", name), env)
    return env


def make_env(args: Args, step_limit: int = 0) -> gym.Env:
    env_id = registered_id(args.env_id)
    make = gym.make
    if env_id in gym.registry and gym.spec(env_id).entry_point is None:
        make = tools("a vector-only environment without --native-envs").make_single_env
    kwargs = {"disable_env_checker": True} | env_kwargs(args.env_kwargs)
    game = Game(build(f"--env-id {args.env_id} or its --env-kwargs", make, env_id, **kwargs))
    env = wrap_env(game, args)
    if step_limit:
        env = gym.wrappers.TimeLimit(env, step_limit)
    return TidyEnv(env, game, args)


def make_envs(args: Args, count: int, step_limit: int = 0) -> VectorEnv:
    if args.native_envs:
        return make_native_envs(args, count)
    if args.async_envs:
        return tools("--async-envs").make_async_envs(THIS, args, count, step_limit)
    return gym.vector.SyncVectorEnv([partial(make_env, args, step_limit)] * count, copy=False)


def make_native_envs(args: Args, count: int) -> VectorEnv:
    require(
        not (args.env_wrappers or args.async_envs), "--native-envs takes no wrappers or workers"
    )
    make = partial(gym.make_vec, registered_id(args.env_id), count, "vector_entry_point")
    envs = cast(VectorEnv, build("--native-envs", make, **env_kwargs(args.env_kwargs)))
    for name in ("single_observation_space", "single_action_space"):
        require(hasattr(envs, name), f"--native-envs: the vector form has no {name}")
    resets_next = envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.NEXT_STEP
    require(resets_next, "--native-envs needs a vector form whose autoreset_mode is NEXT_STEP")
    return envs


def read_task(args: Args) -> Task:
    with closing(make_envs(args, 1)) as envs:
        if envs.spec is not None:  # only a native form has one
            time_limit = envs.spec.kwargs.get("max_episode_steps")
        else:
            (time_limit,) = cast(gym.vector.SyncVectorEnv, envs).get_attr("time_limit")
    action_space = envs.single_action_space
    require(isinstance(action_space, SIMPLE_SPACES), f"cannot act in {action_space}; {CURE}")
    parts = simple_parts(envs.single_observation_space)
    return Task(parts, action_space, None if time_limit == -1 else time_limit)


def registered_id(env_id: str) -> str:
    """Import the module of module:Id. Its own namespace wins, as others may take the bare Id."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module, _, name = env_id.rpartition(":")
    if module:
        resolve("--env-id", f"{module}:")
    own = f"{module.split('.')[0]}/{name}"
    return own if own in gym.registry else name


def resolve(setting: str, name: str) -> Callable:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(f"{setting} {name}: {error}") from error


def build(setting: str, make: Callable, *args: object, **kwargs: object) -> gym.Env:
    """A call that does not fit is a bad setting. An error from within it keeps its traceback."""
    try:
        return make(*args, **kwargs)
    except gym.error.Error as error:
        raise SettingError(f"{setting}: {error}") from error
    except TypeError as error:
        trace = (error.__cause__ or error).__traceback__  # gym.make raises the error anew
        if trace and trace.tb_next:
            raise
        raise SettingError(f"{setting}: {error}") from error


# ---- 7. Evaluation and the run folder ------------------------------------------------------------

THIS = sys.modules[__name__]  # handed to the tools, so that they work on a changed copy too
FORMAT_VERSION = 7
CHECKPOINT_SECONDS = 15
LOCK_SECONDS = 10  # after which the lock of a run that died on another machine is taken over
EVAL_EPISODES = 32
EVAL_STEP_LIMIT = 10_000  # for an episode of a task that has no time limit
QUIET_STEPS = 50_000  # without a gain or a termination, after which the run suggests more noise
TRAINING_STREAM = 1  # of random numbers
EVALUATION_STREAM = 2
CALLBACK_FLAGS = ["resume", "init_from", "eval_every", "capture_video", "track"]
CALLBACK_FLAGS += ["cvar_limit", "cvar_frontier"]
RANGES = {
    (0, math.inf): "seed ent_coef vf_coef std_decay bounds_coef",
    (0, 1000): "barrier_coef novelty_coef",
    (0, 1): "gamma gae_lambda settle_observations",
    (0, 0.9999): "noise_correlation",
    (0, 10**7): "eval_episodes",
    (1e-30, math.inf): "learning_rate clip_coef max_grad_norm target_kl clip_range_vf initial_std",
    (1e-30, 1): "cvar_alpha",
    (1e-6, math.inf): "image_memory",
    (1, math.inf): "total_timesteps num_steps num_minibatches update_epochs eval_every",
    (1, 10**6): "advantage_memory vf_clip_std_factor",
    (1, 4096): "hidden_size threads num_sampled_returns",
    (2, 4096): "num_atoms",
    (1, 65_536): "num_envs",
    (-1e30, 1e30): "cvar_limit v_min v_max",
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
        clear_line = "\r\033[K" if sys.stderr.isatty() else ""
        print(clear_line + message, end=end, file=sys.stderr, flush=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def tools(needed_by: str) -> ModuleType:
    """All that reads a run's folder or runs beside training. Plain training does not import it."""
    cure = "run `pip install .` in a clone of distppo, or copy distppo_tools/ next to this file"
    require(util.find_spec("distppo_tools"), f"{needed_by} needs the package distppo_tools: {cure}")
    return import_module("distppo_tools.hooks")


@cache
def setting_types() -> dict:
    return get_type_hints(Args, globals())


def check_args(args: Args) -> None:
    """tyro checks the types and choices of flags, but a Python caller has only this."""
    for name, hint in setting_types().items():
        value = getattr(args, name)
        if name.endswith(("env_kwargs", "cvar_options")):
            setattr(args, name, as_json_object(name, value))
        elif hint == tuple[str, ...]:
            setattr(args, name, (value,) if isinstance(value, str) else tuple(value))
        elif isinstance(value, np.generic):
            setattr(args, name, value.item())
        elif get_origin(hint) is Literal:
            require(value in get_args(hint), f"{flag(name)} must be one of {get_args(hint)}")

    for (low, high), names in RANGES.items():
        for name in names.split():
            value = getattr(args, name)
            is_number = isinstance(value, setting_types()[name] | int)
            fits = is_number and (value is None or (low <= value <= high and value < math.inf))
            require(fits, f"{flag(name)} must be from {low:,} to {high:,}, got {value!r}")


def as_json_object(name: str, value: object) -> str:
    """Keyword arguments as JSON text, from that text, from Python's form of it or from a dict."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with suppress(ValueError, SyntaxError, TypeError):
                value = parse(value)
    require(isinstance(value, dict), f'{flag(name)} must be like {{"n": 5}}, got {value}')

    def convert(x: object) -> object:
        require(isinstance(x, Path | np.generic | Array), f"{flag(name)} cannot hold {x!r}")
        return plain(x)

    return json.dumps(value, default=convert)


def env_kwargs(*layers: str) -> dict:
    """JSON objects as one, in which the last wins. A time limit of null is lifted."""
    kwargs = {key: value for text in layers for key, value in json.loads(text).items()}
    limit = kwargs.get("max_episode_steps", -1)
    if limit != -1:
        fits = limit is None or (isinstance(limit, int | float) and limit >= 1 and limit % 1 == 0)
        require(fits, f"--env-kwargs: max_episode_steps must be a count or null, got {limit!r}")
        kwargs["max_episode_steps"] = int(limit or -1)
    return kwargs


def plain(value: object) -> object:
    """For JSON, a value of any other type."""
    return value.tolist() if isinstance(value, np.generic | Array) else str(value)


def settings(args: Args) -> dict:
    """The settings as strict JSON holds them."""
    return json.loads(json.dumps(asdict(args), default=plain), parse_constant=str)


def for_evaluation(args: FittedArgs) -> FittedArgs:
    return replace(args, env_kwargs=json.dumps(env_kwargs(args.env_kwargs, args.eval_env_kwargs)))


def make_agent(args: Args, task: Task) -> Agent:
    if args.cvar_limit is not None or args.cvar_frontier:
        return tools("a CVaR limit").cvar_agent(THIS)(args, task)
    return Agent(checked_size(fit_defaults(args, task), task), task)


def checked_size(args: FittedArgs, task: Task) -> FittedArgs:
    """Refuse at once what this machine cannot run."""
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError, ImportError) as error:  # the kind depends on the device
        raise SettingError(f"--device {args.device}: {error}") from error
    pixels = task.pixels(args)
    require(pixels or args.encoder != "cnn", f"--encoder cnn needs a grid, got {task.parts}")
    inputs = sum(map(spaces.flatdim, task.parts.values())) - pixels
    outputs = spaces.flatdim(task.action_space)
    widest = max(inputs, outputs)
    require(widest <= 10**6, f"a space has {widest:,} entries, and the limit is 1,000,000")

    step_bytes = 24 * (inputs + outputs) + 2 * pixels + 16 * args.hidden_size
    step_bytes += (60 + 160 // args.num_minibatches) * args.num_atoms
    steps = 0 if args.eval_only else args.num_envs * args.num_steps
    needed = steps * step_bytes + 48 * args.hidden_size**2
    if os.name == "posix":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        problem = f"--num-envs times --num-steps needs over {needed / 2**30:,.0f} GiB of memory"
        require(needed < memory, f"{problem}; lower them, or the size of the network")
    return args


@contextmanager
def isolated(args: Args, *keys: int) -> Iterator[int]:
    """Seed the global generators and set torch up for one block. Then undo all of that."""
    # Hashed, because Gymnasium seeds environment i with `seed + i`, so near seeds share streams.
    seed = int(np.random.SeedSequence((args.seed, *keys)).generate_state(1)[0] >> 1)
    gpus = range(torch.cuda.device_count()) if args.device != "cpu" else []
    with ExitStack() as undo, torch.random.fork_rng(gpus), chdir("."):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())

        # At a lower precision, learning would round otherwise than acting does.
        for kind in ("cpu", "cuda"):
            undo.enter_context(torch.autocast(kind, enabled=False))
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if gpus:
            undo.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield seed


def own_step_limit(agent: Agent) -> int:
    """Where an evaluation cuts an episode off, or 0 if the task has a time limit."""
    kwargs = env_kwargs(agent.args.env_kwargs, agent.args.eval_env_kwargs)
    time_limit = kwargs.get("max_episode_steps", agent.task.time_limit)
    return EVAL_STEP_LIMIT if time_limit in (None, -1) else 0


def evaluation_rollouts(agent: Agent, stream: int) -> Iterator[Rollout]:
    """Play on random numbers of its own, so that a call from anywhere leaves training as it is.

    Each environment plays its share of the episodes, as the first to end would be the short ones.
    """
    args = for_evaluation(agent.args)
    step_limit = own_step_limit(agent)
    shares = np.bincount(np.arange(args.eval_episodes or EVAL_EPISODES) % args.num_envs)
    with isolated(args, stream) as seed, closing(make_envs(args, len(shares), step_limit)) as envs:
        left = agent.tensor(shares)
        collector = agent.Collector(agent, len(shares), seed, evaluating=True)
        collector.reset(envs)
        while left.any():
            rollout = collector.collect(envs, 16)
            counted = rollout.game_over.cumsum(0) - rollout.game_over.long() < left
            rollout.valid &= counted
            rollout.game_over &= counted
            left = left - rollout.game_over.sum(0)
            # A vector form takes no wrapper that could cut an episode off.
            if step_limit and rollout.time.max() > 10 * step_limit:
                raise TrainingError("an episode of the evaluation does not end; set a time limit")
            yield rollout


def play_episodes(agent: Agent, stream: int = EVALUATION_STREAM) -> Episodes:
    parts = map(finished_episodes, evaluation_rollouts(agent, stream))
    return map_fields(lambda *arrays: np.concatenate(arrays), *parts)


def describe_episodes(agent: Agent, episodes: Episodes) -> dict:
    """The `eval` object of summary.json."""
    outcomes, probs = first_predictions(agent, episodes)
    cvar, cvar_stderr = sample_cvar(episodes.discounted_returns, agent.args.cvar_alpha)
    return {
        "returns": episodes.returns.tolist(),
        "discounted_returns": episodes.discounted_returns.tolist(),
        "lengths": episodes.lengths.tolist(),
        "stopped_episodes": int((episodes.truncated_at == own_step_limit(agent)).sum()),
        "mean": float(episodes.returns.mean()),
        "std": float(episodes.returns.std()),
        "predicted_mean": float(outcomes @ probs),
        "predicted_std": math.sqrt(np.cov(outcomes, aweights=probs, ddof=0)),
        "predicted_cvar": sample_cvar(outcomes, agent.args.cvar_alpha, probs)[0],
        "cvar": cvar,
        "cvar_stderr": cvar_stderr,
        "cvar_limit_met": None,
        **describe_infos(episodes, agent.args),
    }


def first_predictions(agent: Agent, episodes: Episodes) -> tuple[Array, Array]:
    """The predicted outcomes at the episodes' first steps, pooled, and their probabilities."""
    outcomes, probs = map(as_array, agent.predict(agent.tensor(episodes.first_features)))
    return outcomes.ravel(), probs.ravel() / probs.sum()


def describe_infos(episodes: Episodes, args: Args) -> Logs:
    logs = {}
    for kind, table in (("info", episodes.infos), ("final_info", episodes.final_infos)):
        for key, column in zip(args.log_info, table.T, strict=True):
            if np.isfinite(column).any():
                logs[f"{kind}/{key}"] = float(column[np.isfinite(column)].mean())
    return logs


def describe_advantages(advantages: Tensor, values: Tensor) -> Logs:
    if len(advantages) == 0:  # a rollout may be all resets
        return {}
    variance = float(advantages.var(correction=0))
    target_variance = float((advantages + values).var(correction=0))
    return {
        "train/advantages_std_raw": math.sqrt(variance),
        "train/explained_variance": 1 - variance / target_variance if target_variance else 0.0,
        "train/mean_error": -float(advantages.mean()),
    }


def describe_support(agent: Agent, returns: Tensor) -> Logs:
    """The share of returns beyond a support set by hand, and by how many std that shifts them."""
    atoms = agent.critics.atoms
    lost = returns - returns.clamp(atoms[0], atoms[-1])
    count = max(1, len(lost))
    shift = abs(float(lost.sum())) / count * agent.units()[1]
    return {
        "train/target_mass_outside_support": int(lost.count_nonzero()) / count,
        "train/support_error": shift / (agent.return_stats.std or 1),
    }


@torch.no_grad()
def valid_means(terms: dict[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
    stacked = torch.stack(torch.broadcast_tensors(*terms.values()))
    means = (stacked * valid).sum((1, 2)) / valid.sum().clamp(min=1)
    return dict(zip(terms, means, strict=True))


def describe_update(records: list[dict]) -> Logs:
    """Means over the minibatches that were applied, and counts for those that were skipped."""
    applied = [record for record in records if "nans" not in record]
    skipped = [record for record in records if "nans" in record]
    logs: Logs = {"train/minibatches": len(records)}
    if applied:
        for name in applied[0]:
            logs[f"train/{name}"] = float(sum(record[name] for record in applied) / len(applied))
        logs["train/replay_error"] = applied[0]["replay_error"]  # the weights that acted
    if skipped:
        nans = sum(record["nans"] for record in skipped)
        infs = sum(record["infs"] for record in skipped)
        logs["error/skipped_minibatches"] = len(skipped)
        logs["error/log_ratio_nan_samples"] = nans
        logs["error/log_ratio_inf_samples"] = infs
        logs["error/log_ratio_nan_count"] = nans + infs
        logs["error/log_ratio_nan_or_inf"] = int(nans + infs > 0)
    return logs


class Callback:
    """Runs beside training. It can reach `run.agent`, `run.optimizer` and `run.envs`."""

    def on_start(self, run: Run) -> None:
        """Before the environments' first reset."""

    def on_update(self, run: Run, logs: Logs) -> None:
        """After each update has been logged. `run.log` logs more."""

    def on_end(self, run: Run) -> None:
        """After training, and before the final evaluation."""


class Run:
    """Builds the agent, and writes the run's folder: settings, logs, checkpoint and summary."""

    def __init__(self, args: Args, callbacks: Sequence[Callback], cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.warn = cache(say)  # each message only once
        self.listeners: list[Callable[[Logs], object]] = []  # each gets all that is logged
        self.writer: SummaryWriter | None = None  # until the folder is opened
        self.reopen: Callable[[], None] = self.open  # how a resumed run opens it
        self.unsaved = b""  # the checkpoint of the last good update, until it is written
        self.failures = 0  # updates in a row in which every minibatch was skipped
        self.quiet_since = 0  # the step of the last gain or termination

        name = f"{args.env_id.split(':')[-1]}__{args.exp_name}__{args.seed}__{time.time_ns()}"
        new_folder = "runs/" + re.sub(r"[^\w.-]", "-", name)
        self.folder = Path(args.run_dir or new_folder).expanduser().absolute()
        self.callbacks = list(callbacks)
        needed = [flag(x) for x in CALLBACK_FLAGS if getattr(args, x) != getattr(Args, x)]
        if needed:
            args, builtin = tools(needed[0]).make_callbacks(THIS, args, cleanup)
            self.callbacks[:0] = builtin
        args = replace(args, run_dir=os.path.expanduser(args.run_dir or new_folder))

        cleanup.enter_context(isolated(args))
        self.agent = make_agent(args, read_task(args))
        self.optimizer = make_optimizer(self.agent)
        used = self.agent.args
        check_held_out(used, self.agent.task)
        self.counters: dict = dict(updates=0, train_seconds=0.0, skipped_minibatches=0)
        self.counters |= dict(recent_returns=[], worst_returns=[math.inf, math.inf])
        self.counters["fitted"] = [x for x in vars(args) if getattr(args, x) != getattr(used, x)]
        self.envs = make_envs(used, used.num_envs)

    def start(self) -> None:
        """A resumed run opens its folder only once it has trained a step."""
        args = self.agent.args
        if not args.resume:
            is_empty = not self.folder.is_file() and not any(self.folder.glob("[!.]*"))
            cure = "choose another, or add --resume"
            require(is_empty, f"--run-dir {self.folder} is not an empty folder; {cure}")
            self.cleanup.enter_context(folder_lock(self.folder))
            self.open()
            fitted = (f"{name}={getattr(args, name)}" for name in self.counters["fitted"])
            say(f"Fitted to the task: {', '.join(fitted) or 'nothing'}")
        self.quiet_since = self.agent.global_step
        self.clock = time.perf_counter()

    def open(self, first_step: int = 0, name_of_copy: str = SOURCE.name) -> None:
        """Write down what it takes to repeat the run, and a first checkpoint."""
        used = settings(self.agent.args)
        self.unsaved = serialize(self.checkpoint())
        self.save()
        self.cleanup.callback(self.save)  # so that an error loses only the update in progress
        packages = ("torch", "numpy", "gymnasium", "tyro", "tensorboard")
        versions = {name: metadata.version(name) for name in packages}
        write(self.folder / "settings.json", {"args": used, "script": SCRIPT, "versions": versions})
        write(self.folder / name_of_copy, SOURCE_CODE)
        for name in (used["env_id"], *used["env_wrappers"]):  # the code of the task
            module = name.rpartition(":")[0]
            file = getattr(sys.modules.get(module), "__file__", None)
            if file:
                write(self.folder / f"{module}.task", Path(file).read_bytes())
        self.writer = SummaryWriter(self.folder, purge_step=first_step, flush_secs=10)
        self.cleanup.callback(self.writer.close)
        lines = [f"    {name}: {value!r}\n" for name, value in used.items()]
        self.writer.add_text("hyperparameters", "".join(lines))

    def record(self, rollout: Rollout, episodes: Episodes, logs: Logs) -> None:
        """Count and log one update, and save a checkpoint if one is due."""
        self.count(rollout, episodes, logs)
        if self.writer is None:
            self.reopen()
        elif self.failures == 0:
            self.unsaved = serialize(self.checkpoint())

        logs["charts/SPS"] = self.agent.global_step / self.counters["train_seconds"]
        logs["charts/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        if len(episodes.returns):
            logs["charts/episodic_return"] = float(episodes.returns.mean())
            logs["charts/episodic_length"] = float(episodes.lengths.mean())
        logs |= describe_infos(episodes, self.agent.args)
        self.log(logs)
        if self.counters["updates"] % 10 == 1:
            self.log_histograms(episodes)
        self.check_health(logs)

        is_due = self.clock - self.saved_at > CHECKPOINT_SECONDS
        if is_due:
            self.save()
        step = self.agent.global_step
        share = min(1, step / self.agent.args.total_timesteps)
        redraws = sys.stderr.isatty() and share < 1
        if is_due or share == 1 or redraws:
            latest = np.mean(self.counters["recent_returns"][-20:] or math.nan)
            line = f"step {step:,}  return {latest:.4g}  {logs['charts/SPS']:,.0f} steps/s"
            say(f"[{'#' * int(20 * share):20}] {line}", end="" if redraws else "\n")

    def count(self, rollout: Rollout, episodes: Episodes, logs: Logs) -> None:
        counters = self.counters
        counters["updates"] += 1
        counters["train_seconds"] += time.perf_counter() - self.clock
        self.clock = time.perf_counter()
        counters["skipped_minibatches"] += logs.get("error/skipped_minibatches", 0)
        counters["recent_returns"] = (counters["recent_returns"] + episodes.returns.tolist())[-100:]
        self.remember_worst(episodes)
        self.failures = 0 if "train/grad_norm" in logs else self.failures + 1
        if (rollout.terminated | (rollout.rewards > 0)).any():
            self.quiet_since = self.agent.global_step

    def remember_worst(self, episodes: Episodes) -> None:
        """The lowest plain and discounted return, which a later verdict on risk must survive."""
        worst, worst_discounted = self.counters["worst_returns"]
        self.counters["worst_returns"] = [
            float(episodes.returns.min(initial=worst)),
            float(episodes.discounted_returns.min(initial=worst_discounted)),
        ]

    def check_health(self, logs: Logs) -> None:
        agent = self.agent
        if self.failures == 3:
            problem = "every minibatch of three updates in a row was non-finite"
            raise TrainingError(f"{problem}; try a lower --learning-rate")
        if logs["train/support_error"] > 0.05:
            self.warn("warning: the support cuts returns off; widen --v-min and --v-max")
        if "error/skipped_minibatches" in logs:
            self.warn("warning: skipping minibatches with a non-finite loss or gradient")
        if logs.get("train/replay_error", 0) > 0.01:
            self.warn("warning: acting and learning disagree; look for dropout or batch statistics")
        if agent.progress >= 0.5 and not (self.counters["recent_returns"] or agent.task.time_limit):
            self.warn("warning: no episode has ended; set max_episode_steps in --env-kwargs")
        if agent.global_step - self.quiet_since > QUIET_STEPS:
            is_box = isinstance(agent.actions, BoxActions)
            cure = "a higher --noise-correlation, such as 0.95" if is_box else "a higher --ent-coef"
            quiet = f"no positive reward and no termination in {QUIET_STEPS:,} steps"
            self.warn(f"note: {quiet}. If the task has a goal to find, try {cure}")

    def log(self, logs: Logs) -> None:
        assert self.writer
        for tag, value in logs.items():
            self.writer.add_scalar(tag, value, self.agent.global_step)
        for listener in self.listeners:
            listener(logs)

    def log_histograms(self, episodes: Episodes) -> None:
        if self.writer and len(episodes.returns) and len(episodes.first_features):
            outcomes, probs = first_predictions(self.agent, episodes)
            predicted = np.random.default_rng(0).choice(outcomes, 1000, p=probs)
            add = partial(self.writer.add_histogram, global_step=self.agent.global_step)
            add("returns/predicted", predicted.astype(np.float32), bins="sturges")
            add("returns/realised", episodes.discounted_returns.astype(np.float32), bins="sturges")

    def checkpoint(self) -> dict:
        """It holds only tensors and plain values, so that it loads without running any code."""
        agent = self.agent
        saved_spaces = {}
        for key, space in [*agent.task.parts.items(), ("action", agent.task.action_space)]:
            names = vars(space).keys() & {"low", "high", "n", "nvec", "start"}
            saved_spaces[key] = {name: torch.tensor(getattr(space, name)) for name in sorted(names)}
        return {
            "script": SCRIPT,
            "format_version": FORMAT_VERSION,
            "args": settings(agent.args),
            "agent": agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "counters": self.counters | {"global_step": agent.global_step},
            "progress": agent.progress,
            "spaces": saved_spaces,
            "time_limit": agent.task.time_limit,
            "facts": agent.facts,
            "kept": agent.kept,
        }

    def save(self) -> None:
        unsaved = self.unsaved
        if unsaved:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(unsaved))
            if unsafe:
                raise TrainingError(f"a checkpoint cannot hold {unsafe}; keep tensors and numbers")
            write(self.folder / "checkpoint.pt", unsaved)
        self.unsaved = b""
        self.saved_at = time.perf_counter()

    def finish(self) -> dict:
        agent = self.agent
        path = self.folder / "summary.json"
        self.save()
        recent = self.counters["recent_returns"]
        summary = {
            "args": settings(agent.args),
            "global_step": agent.global_step,
            "train_return": float(np.mean(recent)) if recent else None,
            "train_seconds": self.counters["train_seconds"],
            "skipped_minibatches": self.counters["skipped_minibatches"],
            "fitted": self.counters["fitted"],
            **agent.evaluate(),
        }
        write(path, summary)
        result = summary["eval"]
        if result:
            self.log({f"final/{key}": x for key, x in result.items() if isinstance(x, float)})
            print_result(result)
        print(f"Saved in {agent.args.run_dir}")
        print(f"View with: tensorboard --logdir {shlex.quote(str(agent.args.run_dir))}")
        return json.loads(path.read_text())


SOURCE_CODE = SOURCE.read_bytes() if SOURCE.is_file() else b"# Trained in a notebook.\n"


def check_held_out(args: FittedArgs, task: Task) -> None:
    """Fail now, and not after training."""
    if args.eval_env_kwargs != "{}":
        held_out = read_task(for_evaluation(args))
        require(held_out.outline() == task.outline(), "--eval-env-kwargs must keep the spaces")


def print_result(result: dict) -> None:
    print(f"Evaluation: return {result['mean']:.4g} +/- {result['std']:.3g} (std)")
    if result["stopped_episodes"]:
        count = result["stopped_episodes"]
        say(f"warning: {count} episodes were cut off after {EVAL_STEP_LIMIT:,} steps")


def folder_lock(folder: Path) -> SoftFileLease:
    """A marker file that its holder keeps fresh, so it needs no flock from the file system."""
    path = folder / ".running"
    return SoftFileLease(path, lease_duration=LOCK_SECONDS, timeout=1.2 * LOCK_SECONDS)


def serialize(checkpoint: dict) -> bytes:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def write(path: Path, data: bytes | dict) -> None:
    """Write a draft and rename it, so that a crash never leaves half a file."""
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("wb") as file:
        file.write(data if isinstance(data, bytes) else json.dumps(data).encode())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def saved_args(run_dir: str | Path, **changes: object) -> Args:
    """The settings of a saved run: train(saved_args(folder, resume=True)) continues it."""
    return tools("saved_args").saved_args(THIS, run_dir, **changes)


def load_policy(
    run_dir: str | Path, greedy: bool | None = None, seed: int = 0, cvar_limit: float | None = None
) -> Policy:
    """A saved policy for your own loop, on the CPU."""
    return tools("load_policy").load_policy(THIS, run_dir, greedy, seed, cvar_limit)


def parse_flags() -> Args:
    counts = [flag(name) for name, hint in setting_types().items() if hint in (int, int | None)]
    words = []
    given = []
    for previous, word in pairwise(sys.argv):
        if previous in counts and re.fullmatch(r"\d+e\d", word):  # such as 1e3
            word = f"{float(word):.0f}"
        elif word.startswith("--"):
            given.append(word[2:].split("=")[0].replace("-", "_").removeprefix("no_"))
        words.append(word)
    for name in ("env_kwargs", "eval_env_kwargs", "env_wrappers", "log_info"):
        require(given.count(name) < 2, f"{flag(name)} is given twice; give all its values at once")
    args = tyro.cli(Args, args=words)
    args.given = frozenset(given)
    return args


def main() -> None:
    # A cluster ends a job with a signal. As an exit, it lets the run save on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        args = parse_flags()
        if args.eval_only:
            tools("--eval-only").print_evaluation(THIS, args)
        else:
            train(args)
    except (SettingError, TrainingError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, SettingError | Timeout) else 1)


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train
    main()
