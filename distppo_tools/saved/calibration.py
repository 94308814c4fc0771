"""Whether a critic's distributions come true, at the start of an episode and along it."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..interface import Agent, Script, having
from ..policy import Distribution

LEVELS = (0.05, 0.25, 0.5)
STREAM = 20
SLACK = 0.02  # a critic of 32 quantiles places a level no finer than this


class Check(NamedTuple):
    """The episodes that reached one step."""

    step: int
    episodes: int
    # For each of LEVELS, the share of returns that fell below that predicted quantile.
    below: list[float]
    predicted_cvar: float
    realised_cvar: float

    def margins(self) -> Array:
        """Three standard errors, and the critic's resolution."""
        return np.array(
            [3 * math.sqrt(level * (1 - level) / self.episodes) + SLACK for level in LEVELS]
        )

    def passes(self) -> bool:
        return bool((np.abs(np.subtract(self.below, LEVELS)) <= self.margins()).all())


def rank(values: Array, probs: Array, realised: float, rng: np.random.Generator) -> float:
    """Where a return falls in its predicted distribution, from 0 to 1.

    For a right prediction, that is uniform.
    """
    if (tied := np.isclose(values, realised, atol=0)).any():
        return probs[(values < realised) & ~tied].sum() + rng.random() * probs[tied].sum()
    order = values.argsort()
    return float(np.interp(realised, values[order], probs[order].cumsum() - probs[order] / 2))


def check(step: int, predicted: Distribution, realised: Array, alpha: float) -> Check:
    """Compare a Distribution for each episode with the return that followed.

    The CVaRs are those of all together.
    """
    rng = np.random.default_rng(step)
    ranks = np.array(
        [
            rank(*episode, rng)
            for episode in zip(predicted.values, predicted.probs, realised, strict=True)
        ]
    )
    pooled = Distribution(predicted.values.ravel(), predicted.probs.ravel() / predicted.probs.sum())
    seen = Distribution(realised, np.full(len(realised), 1 / len(realised)))
    below = [float(np.mean(ranks < level)) for level in LEVELS]
    return Check(step, len(realised), below, float(pooled.cvar(alpha)), float(seen.cvar(alpha)))


def play(script: Script, agent: Agent, count: int) -> list[tuple[Array, ...]]:
    """For each episode: the predicted values [T, K], their probabilities, and the returns to come.

    Where the critic looks past a time limit, a draw from its last prediction stands for the rest.
    """
    agent = having(agent, eval_episodes=count, num_envs=min(count, 64), eval_env_kwargs="{}")
    args = agent.args
    rng = np.random.default_rng(0)
    steps: list[list[tuple]] = [[] for _ in range(args.num_envs)]
    looks_past = np.zeros(args.num_envs, bool)
    episodes = []
    for rollout in script.evaluation_rollouts(agent, STREAM):
        values, probs = map(script.as_array, agent.predict(rollout.features))
        arrays = vars(script.map_fields(script.as_array, rollout))
        for t, env in np.ndindex(*rollout.valid.shape):
            if arrays["valid"][t, env]:
                predicted = (x[t, env].astype(np.float32) for x in (values, probs))
                steps[env].append((*predicted, arrays["rewards"][t, env]))
                looks_past[env] = args.bootstrap_truncation and not arrays["terminated"][t, env]
            elif steps[env]:  # the reset step, which shows the final observation
                future = rng.choice(values[t, env], p=probs[t, env]) if looks_past[env] else 0.0
                *columns, returns = map(np.array, zip(*steps[env], strict=True))
                for i in reversed(range(len(returns))):
                    future = returns[i] = returns[i] + args.gamma * future
                episodes.append((*columns, returns))
                steps[env] = []
    return episodes


def along_the_episode(script: Script, agent: Agent, count: int) -> list[Check]:
    """Six steps up to the median length.

    Shares of each episode's own length would tell the check its future.
    """
    episodes = play(script, agent, count)
    length = int(np.median([len(returns) for *_, returns in episodes]))
    checks = []
    for step in np.unique(np.linspace(0, length - 1, 6).astype(int)).tolist():
        rows = [[x[step] for x in episode] for episode in episodes if len(episode[0]) > step]
        values, probs, realised = (np.array(x, float) for x in zip(*rows, strict=True))
        checks.append(check(step, Distribution(values, probs), realised, agent.args.cvar_alpha))
    return checks
