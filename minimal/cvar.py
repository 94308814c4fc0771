# SPDX-License-Identifier: MIT
"""Recurrent PPO with twin quantile critics, for the highest mean return G such that CVaR_alpha(G) >= a limit.

    python -m minimal.cvar --env-id benchmark.envs:Venture-v0 --gamma 1 --cvar-alpha 0.2 --cvar-limit 0

CVaR(G), the mean of the worst share alpha of episodes, is the highest v - E[(v - G)+] / alpha over thresholds v
(Rockafellar and Uryasev 2000). So the best policy under the limit maximises E[G - k (v - G)+] for some v and some
aversion k. Each episode draws such an attitude, which the network sees, and after training a survey picks a mix of two.
`diff` with quantile.py shows all that this takes. distppo_quantile.py also steers the draws towards the limit.

Shapes: T steps, N environments, H hidden units, C critics, K quantiles, P sampled returns.
"""

from __future__ import annotations

import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace as Batch  # tensors by name: [N, ...] in one step, [T, N, ...] in a rollout
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, OneHotCategorical
from torch.utils.tensorboard import SummaryWriter

NUM_PARTICLES = 4  # sampled returns for each step
NUM_BUMPS = 25  # inputs that show the lead over v
MAX_AVERSION = 100  # the mean then does little but break ties
POLICY_LAMBDA = 0.3  # luck drowns a tail's advantage over a longer trace
CRITIC_LAMBDA = 0.9
LOTS = 20  # a mix of attitudes is so many lots, of which each episode draws one
NARROWING = 1.5  # over the run, the log std of continuous actions falls by this much, besides what it learns


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # Gymnasium id; module:Id imports the module first
    seed: int = 1
    run_dir: str | None = None  # folder for the logs, weights and summary; by default a new one under runs/
    total_timesteps: float = 200_000
    num_envs: int = 32
    num_steps: int = 64  # of each environment in a rollout
    num_minibatches: int = 4
    update_epochs: int = 4
    learning_rate: float = 3e-3  # falls linearly to zero, as does the entropy bonus
    gamma: float = 0.99
    gae_lambda: float = 0.95  # has no effect: a limit has traces of its own
    clip_coef: float = 0.2  # clip range of the policy's probability ratio
    ent_coef: float = 0.01
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5
    hidden_size: int = 64
    initial_std: float = 0.6  # of continuous actions, where 1 is half of their range
    twin_critics: bool = True  # train two critics and trust the lower one
    clip_range_vf: float | None = None  # turn value clipping on, with this width in standard deviations of the return
    num_quantiles: int = 32
    cvar_alpha: float = 0.05
    cvar_limit: float | None = None  # required; in reward units, of the discounted return
    eval_episodes: int = 32


def train(args: Args) -> dict[str, Any]:
    """PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347."""
    folder = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}").expanduser()
    if (folder / "summary.json").exists():
        raise SystemExit(f"{folder} already holds a run; choose another --run-dir.")
    if args.cvar_limit is None:
        raise SystemExit("Give a --cvar-limit, or use quantile.py.")
    torch.set_num_threads(1)
    Distribution.set_default_validate_args(False)  # a NaN must reach the guard in update, and not end the run
    seed_everything(args.seed)
    with gym.make(args.env_id) as env:
        agent = Agent(args, env)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    player = Player(agent, gym.make_vec(args.env_id, args.num_envs), seed_everything(args.seed, 1, 0))
    writer = SummaryWriter(folder)
    started = time.perf_counter()
    global_step = 0
    while global_step < args.total_timesteps:
        annealing = 1 - global_step / args.total_timesteps
        optimizer.param_groups[0]["lr"] = args.learning_rate * annealing
        agent.log_std.data -= NARROWING * (agent.annealing - annealing)
        agent.annealing = annealing

        # 1. Play. 2. Compute advantages and targets. 3. Learn.
        steps = [vars(player.step()) for _ in range(args.num_steps)]
        rollout = Batch(**{name: torch.stack([step[name] for step in steps]) for name in steps[0]})
        batch, logs = make_batch(args, agent, rollout, agent.step(player.inputs(), player.state)[0], player.standing)
        logs |= update(args, agent, optimizer, batch)

        # 4. Only now change what the network will see, so that the update has replayed exactly what was played.
        agent.observation_stats.update(rollout.observations[rollout.real].double())
        global_step += int(rollout.real.sum())
        logs["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
        logs["charts/SPS"] = global_step / (time.perf_counter() - started)
        if rollout.ended.any():
            logs["charts/episodic_return"], _, logs["charts/episodic_length"] = rollout.totals[rollout.ended].mean(0)
            print(f"step {global_step}  return {logs['charts/episodic_return']:.4g}")
        for tag, value in logs.items():
            writer.add_scalar(tag, value, global_step)
    player.envs.close()
    writer.close()

    agent.lots[:] = survey(args, agent, global_step)
    torch.save(agent.state_dict(), folder / "agent.pt")
    # The verdict comes from fresh episodes, by default 1,000 of the tail.
    count = math.ceil(1000 / args.cvar_alpha) if args.eval_episodes == Args.eval_episodes else args.eval_episodes
    result = evaluate(args, agent, count, agent.lots) if count else None
    summary = {"args": asdict(args), "global_step": global_step, "eval": result}
    (folder / "summary.json").write_text(json.dumps(summary))
    print(f"Saved in {folder}" + (f", with a final return {result['mean']:.3g}" if result else ""))
    if result:
        print(f"CVaR {result['cvar']:.3g} +/- {result['cvar_stderr']:.2g}: {result['cvar_verdict']}")
    return summary


@torch.no_grad()
def make_batch(args: Args, agent: Agent, rollout: Batch, last_features: Tensor, last: Tensor) -> tuple[Batch, dict]:
    real = rollout.real
    stats = agent.return_stats
    features = torch.cat([rollout.features, last_features[None]])  # [T + 1, N, H]

    # The distribution of the return in reward units, from the critic with the lower mean.
    quantiles = agent.predict(features)  # [T + 1, N, C, K]
    lower = quantiles.mean(-1, keepdim=True).argmin(-2, keepdim=True)
    predicted = stats.mean + stats.std * quantiles.take_along_dim(lower, -2).squeeze(-2).double()
    values = predicted.mean(-1)
    draws = predicted.gather(-1, Categorical(torch.ones_like(predicted)).sample([NUM_PARTICLES]).movedim(0, -1))

    # Advantages for the actor and sampled returns for the critics. For a CVaR, a time limit is the end.
    advantages = gae(rollout.rewards, values, rollout.ended, rollout.ended, args.gamma, POLICY_LAMBDA)
    advantages = add_risk(args, advantages, predicted, torch.cat([rollout.standing, last[None]]), rollout.ended)
    returns = sr_lambda(rollout.rewards, draws, rollout.ended, rollout.ended, args.gamma, CRITIC_LAMBDA)

    # The critics predict (return - mean) / std, so the unit of reward matters nowhere, not even in the clip.
    old_mean = stats.mean
    old_std = stats.std
    stats.update(returns[real].flatten())
    targets = ((returns - stats.mean) / (stats.std or 1.0)).float()  # the std is 0 until the first reward
    if old_std:
        popart(agent, old_std / stats.std, (old_mean - stats.mean) / stats.std)

    # Equal advantages differ by rounding errors, which a division would blow up into a confident signal.
    # Others are divided by the mean std of about ten rollouts, so that a quiet one counts less than a disaster.
    spread = advantages[real].std(correction=0)
    if spread > 1e-6 * stats.std:
        agent.advantage_stds.update(spread[None], memory=10)
        advantages = (advantages - advantages[real].mean()) / agent.advantage_stds.mean
    else:
        advantages = torch.zeros_like(advantages)

    # First steps are rare, yet they tell what an episode is worth: together they get at least 5% of the critics' loss.
    first = real & (rollout.totals[..., 2] == 1)
    weights = torch.where(first, (0.05 * real.sum() / first.sum()).clamp(min=1), real.float())
    batch = Batch(**vars(rollout), advantages=advantages.float(), critic_weights=weights)
    batch.old_predictions = agent.predict(rollout.features)  # [T, N, C, K]
    batch.targets = targets  # [T, N, P]
    return batch, {"train/advantages_std_raw": float(spread), "train/return_std": float(stats.std)}


def ppo_loss(args: Args, agent: Agent, batch: Batch, state: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of some sequences, replayed from the LSTM's `state`, and terms for each step to log."""
    x = agent.encoder(batch.inputs).relu()
    h, c = state.chunk(2, -1)
    memories = []
    for x_t, real in zip(x, batch.real[..., None], strict=True):
        h, c = agent.lstm(x_t, (h, c))
        memories.append(h)
        if not real.all():
            h, c = (part * real for part in (h, c))  # a reset wipes the memory
    features = x + torch.stack(memories)  # [T, N, H]

    policy = agent.policy(features)
    log_ratio = (policy.log_prob(batch.actions) - batch.log_probs) * batch.real
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages)
    entropy = policy.entropy()

    # Each critic is clipped around its own old prediction, and takes the worse of its own two losses.
    new = agent.predict(features)  # [T, N, C, K]
    old = batch.old_predictions
    losses = critic_loss(new, old, batch.targets)
    if args.clip_range_vf is not None:
        clipped = new.clamp(old - args.clip_range_vf, old + args.clip_range_vf)
        losses = torch.maximum(losses, critic_loss(clipped, old, batch.targets))
    value_loss = losses.mean(-1)

    loss = policy_loss - agent.annealing * args.ent_coef * entropy
    if not agent.continuous:  # once certain under one attitude, the policy would try nothing under another
        loss = loss - 0.3 * entropy.clamp(max=0.3 * max(0, 1.3 * agent.annealing - 0.3))  # a floor that fades
    if agent.bounded:  # beyond a bound all actions are alike, so nothing else would bring a mean back
        loss = loss + 0.01 * (policy.mean.abs() - 1).relu().square().sum(-1)
    loss = (loss * batch.real + args.vf_coef * value_loss * batch.critic_weights).sum() / batch.real.sum().clamp(min=1)
    means = old.mean(-1)
    terms = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, approx_kl=ratio - 1 - log_ratio)
    return loss, terms | dict(clip_fraction=ratio != clipped_ratio, twin_gap=means.amax(-1) - means.amin(-1))


def update(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch) -> dict[str, float]:
    """Train on one rollout, a few whole environments at a time. Returns the last minibatch's logs."""
    skipped = 0
    for _ in range(args.update_epochs):
        for chosen in torch.randperm(args.num_envs).tensor_split(min(args.num_minibatches, args.num_envs)):
            minibatch = Batch(**{name: x[:, chosen] for name, x in vars(batch).items()})
            loss, terms = ppo_loss(args, agent, minibatch, minibatch.states[0])
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            # One step with a NaN would spoil every weight. The KL also shows a ratio of 0 or inf that the clip hides.
            if torch.isfinite(loss + norm + terms["approx_kl"].sum()):
                optimizer.step()
            else:
                skipped += 1
    logs = {f"train/{name}": term[minibatch.real].float().mean().item() for name, term in terms.items()}
    return logs | {"train/grad_norm": norm.item(), "error/skipped_minibatches": skipped}


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lambda A_(t+1). Schulman et al. 2016, arxiv.org/abs/1506.02438."""
    advantages = rewards + gamma * values[1:] * ~terminated - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1] * ~ended[t]
    return advantages


def sr_lambda(rewards: Tensor, draws: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """z_t = r_t + gamma z', where z' is z_(t+1) with probability lambda, else a draw. arxiv.org/abs/2105.11366."""
    # Each of the P returns picks one horizon. An average over horizons, as in gae, would shrink their spread.
    use_critic = (torch.rand(draws[1:].shape) >= lam) | ended[..., None]
    returns = draws.clone()
    for t in reversed(range(len(rewards))):
        future = torch.where(use_critic[t], draws[t + 1], returns[t + 1])
        returns[t] = rewards[t, :, None] + gamma * future * ~terminated[t, :, None]
    return returns[:-1]


def critic_loss(quantiles: Tensor, old: Tensor, targets: Tensor) -> Tensor:
    """[..., C, K], [..., P] -> [..., C]. The pinball loss: Dabney et al. 2018, arxiv.org/abs/1710.10044."""
    count = quantiles.shape[-1]
    tau = (torch.arange(count) + 0.5) / count
    z = targets[..., None, :]
    errors = z[..., None] - quantiles[..., None, :]  # [..., C, P, K]
    pinball = (errors * (tau - (errors < 0).float())).mean(-2) / count
    size = count // 8
    if size == 0:  # too few quantiles to have tails
        return pinball.sum(-1)

    # A quantile is blind to rare outcomes, so each tail and the middle must also add up to their part of the mean.
    # The two outermost are left free to make it so.
    below = torch.minimum(z, old[..., size, None]).mean(-1) - (1 - size / count) * old[..., size]
    above = torch.maximum(z, old[..., -size - 1, None]).mean(-1) - (1 - size / count) * old[..., -size - 1]
    parts = zip(quantiles.tensor_split([size, -size], -1), [below, z.mean(-1) - below - above, above], strict=True)
    return pinball[..., 1:-1].sum(-1) + sum((part.sum(-1) / count - wanted) ** 2 for part, wanted in parts)


def popart(agent: Agent, scale: Tensor, shift: Tensor) -> None:
    """An old output y is now scale * y + shift. Rewrite the last layers to match: arxiv.org/abs/1602.07714."""
    for critic in agent.critics:
        critic[-1].weight.mul_(scale)
        critic[-1].bias.mul_(scale).add_(shift)


def draw_attitudes(args: Args, agent: Agent, count: int) -> Tensor:
    """Rows (v, k). No v below the limit can meet it, and the best lies the closer above it the tighter the limit is."""
    thresholds = (args.cvar_limit or 0) + agent.return_stats.std * torch.rand(count) ** 2
    aversions = (torch.rand(count) * math.log1p(MAX_AVERSION)).expm1()
    return torch.stack([thresholds, aversions], -1).double()


def risk_inputs(agent: Agent, standing: Tensor, steps: Tensor) -> Tensor:
    """How much risk is affordable depends on the lead over v: the stock of Pires et al., arxiv.org/abs/2501.13028."""
    so_far, discount, threshold, aversion = standing.split(1, -1)
    lead = (so_far - threshold) / (agent.return_stats.std or math.inf) / discount.clamp(min=1e-9)
    # Overlapping bumps, finest near zero, and as high as the episode is averse. One bare number is slow to learn from.
    distances = 3 * (16 * lead).asinh().clamp(-4, 4) - torch.linspace(-12, 12, NUM_BUMPS)
    bumps = (-distances.square() / 4).exp() * aversion.log1p() / 3
    return torch.cat([bumps, discount, steps[:, None] / (agent.time_limit or math.inf)], -1)


def add_risk(args: Args, advantages: Tensor, predicted: Tensor, standing: Tensor, ended: Tensor) -> Tensor:
    """From the advantages of G to those of G - k (v - G)+. Risk acts on the policy alone; the critics stay honest."""
    so_far, discount, threshold, aversion = standing.unbind(-1)  # [T + 1, N]
    gaps = (threshold - so_far)[..., None] - discount[..., None] * predicted  # v - G, as the critic sees it
    final = (threshold - so_far)[1:].relu() * ended  # the true shortfall, where an episode ends
    shortfall = gae(final, gaps.relu().mean(-1), ended, ended, 1.0, POLICY_LAMBDA)  # how much each action added to it
    shortfall = shortfall / discount[:-1].clamp(min=0.05)  # ordinary advantages do not carry the discount so far
    # Divide by that function's expected slope, so that no attitude drowns the others. The best policy stays.
    slope = 1 + aversion * ((gaps > 0).double().mean(-1) + args.cvar_alpha / 4)
    return (advantages - aversion[:-1] * shortfall) / slope[:-1]


def sample_cvar(returns: np.ndarray, alpha: float) -> tuple[float, float]:
    """v - E[(v - G)+] / alpha at its best v, which is the alpha-quantile, and the standard error of that."""
    threshold = np.quantile(returns, alpha, method="inverted_cdf")
    values = threshold - (threshold - returns).clip(min=0) / alpha
    return float(values.mean()), float(values.std() / math.sqrt(len(values)))


def survey(args: Args, agent: Agent, trained_steps: int) -> Tensor:
    """The mix of two attitudes with the best mean among those that surely meet the limit; else the safest.

    One attitude is not enough where a little more daring costs much CVaR at once. A mix dares in some episodes only.
    """
    attitudes = draw_attitudes(args, agent, 10)
    attitudes[:5, 1] = MAX_AVERSION  # a mix needs a safe part
    attitudes[-1, 1] = 0  # and a daring one
    length = np.mean(evaluate(args, agent, 16)["lengths"])
    count = math.ceil(trained_steps / 2 / len(attitudes) / length)  # half as many steps as training took
    returns = [evaluate(args, agent, count, row[None], stream=3)["discounted_returns"] for row in attitudes]

    def rank(mix: tuple[int, ...]) -> tuple[bool, float]:
        first, second, lots = mix
        cut = count * lots // LOTS
        mixed = np.array(returns[first][:cut] + returns[second][cut:])
        cvar, stderr = sample_cvar(mixed, args.cvar_alpha)
        sure = cvar - 3 * stderr >= (args.cvar_limit or 0)  # one error more than the verdict: of many, one is lucky
        return sure, mixed.mean() if sure else cvar

    first, second, lots = max(np.ndindex(len(attitudes), len(attitudes), LOTS), key=rank)
    return attitudes[[first] * lots + [second] * (LOTS - lots)]


class Agent(nn.Module):
    """inputs -> encoder -> LSTM, with a skip around it so that memory is optional -> one actor and the critics."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        super().__init__()
        for space in (env.observation_space, env.action_space):
            if not isinstance(space, Box | Discrete):
                raise SystemExit(f"This script takes Box and Discrete spaces; for {space}, use distppo_quantile.py.")
        self.args = args
        self.continuous = isinstance(env.action_space, Box)
        self.bounded = isinstance(env.action_space, Box) and env.action_space.is_bounded()
        self.time_limit = env.spec and env.spec.max_episode_steps
        self.annealing = 1.0  # the share of the learning rate and of the entropy bonus that is left
        observed = gym.spaces.flatdim(env.observation_space)
        actions = gym.spaces.flatdim(env.action_space)
        width = args.hidden_size
        self.observation_stats = RunningStats(observed)
        self.return_stats = RunningStats()
        self.advantage_stds = RunningStats()
        self.log_std = nn.Parameter(torch.full([actions], math.log(args.initial_std)))  # if they are continuous
        self.lots = nn.Buffer(torch.zeros(LOTS, 2).double())  # rows (v, k), once the survey has picked them

        inputs = observed + actions + NUM_BUMPS + 2  # the last action is an input too, and so are risk_inputs
        self.encoder = linear(inputs, width, math.sqrt(2 * max(1, width / inputs)))  # unit variance from few inputs too
        self.encoder.weight.data[:, observed : observed + actions] = 0  # early actions are noise, and drown memory
        self.encoder.bias.data.normal_(0, 0.5)  # or the heads' LayerNorm could not tell an input from twice that input

        # Units start out remembering for 2 to T steps (arxiv.org/abs/1804.11188), and a slow one can open at once.
        self.lstm = nn.LSTMCell(width, width)  # gates: input, forget, cell, output
        memory = torch.linspace(0, math.log(args.num_steps), width)
        self.lstm.weight_ih.data *= 1 + 3 * memory.repeat(4)[:, None]
        self.lstm.bias_ih.data = torch.cat([-memory, memory, torch.zeros(2 * width)])
        self.lstm.bias_hh.data.zero_()

        self.actor = head(width, actions)
        self.critics: Any = nn.ModuleList(head(width, args.num_quantiles) for _ in range(1 + args.twin_critics))

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = self.encoder(inputs).relu()
        h, c = self.lstm(x, state.chunk(2, -1))
        return x + h, torch.cat([h, c], -1)

    def policy(self, features: Tensor) -> Distribution:
        """Over one-hot choices, or over vectors whose bounds are -1 and 1."""
        if self.continuous:
            return Independent(Normal(self.actor(features), self.log_std.exp()), 1)
        return OneHotCategorical(logits=self.actor(features))

    def predict(self, features: Tensor) -> Tensor:
        return torch.stack([critic(features) for critic in self.critics], dim=-2)  # quantiles [..., C, K]


def linear(inputs: int, outputs: int, gain: float, bias: Tensor | float = 0.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    layer.bias.data[:] = bias
    return layer


def head(width: int, outputs: int, bias: Tensor | float = 0.0) -> nn.Sequential:
    """Normalised, because otherwise the outputs for large inputs move faster than others."""
    norm = nn.LayerNorm(width, elementwise_affine=False)
    return nn.Sequential(linear(width, width, math.sqrt(2)), norm, nn.ReLU(), linear(width, outputs, 0.01, bias))


class Player:
    """An agent in the middle of N episodes."""

    def __init__(self, agent: Agent, envs: Any, seed: int, lots: Tensor | None = None) -> None:
        self.agent = agent
        self.envs = envs
        self.observations = self.flatten(envs.reset(seed=seed)[0])
        self.actions = torch.zeros(envs.num_envs, len(agent.log_std))
        self.state = torch.zeros(envs.num_envs, 2 * agent.args.hidden_size)
        self.real = torch.ones(envs.num_envs, dtype=torch.bool)
        self.totals = torch.zeros(envs.num_envs, 3).double()  # each episode's return, discounted return and length
        self.lots = lots
        self.attitudes = self.draw(envs.num_envs)

    def draw(self, count: int) -> Tensor:
        if self.lots is None:
            return draw_attitudes(self.agent.args, self.agent, count)
        return self.lots[torch.randint(len(self.lots), [count])]

    @property
    def standing(self) -> Tensor:
        """[N, 4]: the discounted return so far, the discount so far, v and k."""
        return torch.column_stack([self.totals[:, 1], self.agent.args.gamma ** self.totals[:, 2], self.attitudes])

    def flatten(self, observations: np.ndarray) -> Tensor:
        return torch.tensor(np.array([gym.spaces.flatten(self.envs.single_observation_space, x) for x in observations]))

    def inputs(self) -> Tensor:
        stats = self.agent.observation_stats
        x = self.observations.double()
        if stats.count and isinstance(self.envs.single_observation_space, Box):
            x = (x - stats.mean) / stats.std.clamp(min=1e-50)
        risk = risk_inputs(self.agent, self.standing, self.totals[:, 2])
        return torch.cat([x.clamp(-10, 10), self.actions, risk], -1).float()

    def for_envs(self, actions: Tensor) -> np.ndarray:
        space = self.envs.single_action_space
        if isinstance(space, Discrete):
            return actions.argmax(-1).numpy() + space.start
        low, high = (space.low, space.high) if self.agent.bounded else (-1, 1)
        scaled = (high + low) / 2 + (high - low) / 2 * actions.double().numpy().reshape(-1, *space.shape)
        return scaled.clip(space.low, space.high).astype(space.dtype)

    @torch.no_grad()
    def step(self) -> Batch:
        """Gymnasium spends the step after an episode's end on the reset. It is not `real`, and enters no loss."""
        inputs = self.inputs()
        features, state = self.agent.step(inputs, self.state)
        policy = self.agent.policy(features)
        actions = policy.sample()
        with torch.enable_grad():  # the environment may use torch itself
            observations, rewards, terminated, truncated, _ = self.envs.step(self.for_envs(actions))
        step = Batch(
            observations=self.observations,
            inputs=inputs,
            states=self.state,  # of the LSTM, before the step
            features=features,
            actions=actions,
            log_probs=policy.log_prob(actions),
            rewards=torch.tensor(rewards).double(),
            terminated=torch.tensor(terminated),
            ended=torch.tensor(terminated | truncated),  # truly, or by a time limit
            real=self.real,
            standing=self.standing,
        )
        discounted = self.agent.args.gamma ** self.totals[:, 2] * step.rewards
        step.totals = self.totals + torch.stack([step.rewards, discounted, step.real], -1)
        self.totals = step.totals * step.real[:, None]
        self.observations = self.flatten(observations)
        self.actions = actions * step.real[:, None]
        self.state = state * step.real[:, None]  # a reset wipes the memory
        self.attitudes = torch.where(step.real[:, None], self.attitudes, self.draw(len(actions)))
        self.real = ~step.ended
        return step


def evaluate(args: Args, agent: Agent, count: int, lots: Tensor | None = None, stream: int = 2) -> dict[str, Any]:
    """Each environment plays a fixed number of episodes. Taking the first to finish would favour short ones."""
    envs = gym.make_vec(args.env_id, min(count, args.num_envs), "sync", max_episode_steps=agent.time_limit or 10_000)
    player = Player(agent, envs, seed_everything(args.seed, stream), lots)
    left = torch.bincount(torch.arange(count) % envs.num_envs)
    episodes = []
    while left.max() > 0:
        step = player.step()
        episodes += step.totals[step.ended & (left > 0)].tolist()
        left -= step.ended.long()
    envs.close()
    returns, discounted, lengths = map(list, zip(*episodes, strict=True))
    result: dict[str, Any] = dict(returns=returns, discounted_returns=discounted, lengths=list(map(int, lengths)))
    cvar, stderr = sample_cvar(np.array(discounted), args.cvar_alpha)
    room = cvar - (args.cvar_limit or 0)
    verdict = "not met" if room < -2 * stderr else "too few episodes to say"
    if room >= 2 * stderr and count * args.cvar_alpha >= 10:  # a smaller sample tends to lack the worst episodes
        verdict = "met"
    result |= dict(cvar=cvar, cvar_stderr=stderr, cvar_verdict=verdict)
    return result | dict(mean=float(np.mean(returns)), std=float(np.std(returns)))


def seed_everything(*keys: int) -> int:
    """Hashed, because Gymnasium gives environment i the seed `seed + i`: runs 1 and 2 would share most streams."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1)
    torch.manual_seed(seed)
    return seed


class RunningStats(nn.Module):
    """Mean and variance of all samples so far, or of about the last `memory`. A module, so that they are saved."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.zeros(()).double())
        self.mean: Tensor = nn.Buffer(torch.zeros(shape).double())
        self.variance: Tensor = nn.Buffer(torch.zeros(shape).double())

    def update(self, samples: Tensor, memory: float = math.inf) -> None:
        if len(samples):
            self.count = (self.count + len(samples)).clamp(max=memory)
            share = len(samples) / self.count
            shift = samples.mean(0) - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * samples.var(0, correction=0)

    @property
    def std(self) -> Tensor:
        return torch.maximum(self.variance.sqrt(), 1e-6 * self.mean.abs())  # above rounding errors, in any unit


if __name__ == "__main__":
    train(tyro.cli(Args))
