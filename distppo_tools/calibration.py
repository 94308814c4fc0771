"""Whether a critic's distributions come true, at the start of an episode and along it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from .interface import Script, having
from .policy import Distribution

LEVELS = (0.05, 0.25, 0.5)
SLACK = 0.02  # a critic of 32 quantiles places a level no finer than this


class Check(NamedTuple):
    """The episodes that reached one step."""

    step: int
    count: int  # type: ignore[assignment]
    below: list[float]  # for each of LEVELS, the share of returns that fell below that predicted quantile
    predicted_cvar: float
    realised_cvar: float

    def margins(self) -> Array:
        """Three standard errors, and the critic's resolution."""
        return np.array([3 * math.sqrt(level * (1 - level) / self.count) + SLACK for level in LEVELS])

    def passes(self) -> bool:
        return bool((np.abs(np.subtract(self.below, LEVELS)) <= self.margins()).all())


def rank(values: Array, probs: Array, realised: float, rng: np.random.Generator) -> float:
    """Where a return falls in its predicted distribution, from 0 to 1. For a right prediction, that is uniform."""
    if (tied := np.isclose(values, realised, atol=0)).any():
        return probs[(values < realised) & ~tied].sum() + rng.random() * probs[tied].sum()
    order = values.argsort()
    return float(np.interp(realised, values[order], probs[order].cumsum() - probs[order] / 2))


def check(step: int, predicted: Distribution, realised: Array, alpha: float) -> Check:
    """Compare a Distribution for each episode with the return that followed. The CVaRs are those of all together."""
    rng = np.random.default_rng(step)
    ranks = np.array([rank(*episode, rng) for episode in zip(predicted.values, predicted.probs, realised, strict=True)])
    pooled = Distribution(predicted.values.ravel(), predicted.probs.ravel() / predicted.probs.sum())
    seen = Distribution(realised, np.full(len(realised), 1 / len(realised)))
    below = [float(np.mean(ranks < level)) for level in LEVELS]
    return Check(step, len(realised), below, float(pooled.cvar(alpha)), float(seen.cvar(alpha)))


def play(script: Script, agent: Any, count: int) -> list[tuple[Array, Array, Array]]:
    """For each of `count` episodes, the predicted values [T, K], their probabilities, and the returns from each step.

    Where the critic looks past a time limit, a draw from its last prediction stands for what would have followed.
    """
    agent = having(agent, eval_episodes=count, num_envs=min(count, 64), eval_env_kwargs="{}")
    rng = np.random.default_rng(0)
    steps: list[list[Any]] = [[] for _ in range(agent.args.num_envs)]
    cut_off: dict[int, Array] = {}  # for each environment whose episode a time limit has just ended, its returns
    episodes: list[Any] = []

    def add_future(returns: Array, future: float) -> None:
        returns += agent.args.gamma ** np.arange(len(returns), 0, -1) * future

    def watch(rollout: Any, gamma: float) -> Any:
        values, probs = agent.predict(agent.tensor(rollout.features))
        for t, env in np.ndindex(*rollout.valid.shape):
            if env in cut_off:  # this step shows the final observation
                add_future(cut_off.pop(env), rng.choice(values[t, env], p=probs[t, env]))
            if not rollout.valid[t, env]:
                continue
            steps[env].append((values[t, env].astype("f"), probs[t, env].astype("f"), rollout.rewards[t, env]))
            if rollout.done[t, env]:
                *predicted, returns = map(np.array, zip(*steps[env], strict=True))
                for i in reversed(range(len(returns) - 1)):
                    returns[i] += gamma * returns[i + 1]
                episodes.append((*predicted, returns))
                steps[env] = []
                if agent.args.bootstrap_truncation and gamma < 1 and not rollout.terminated[t, env]:
                    cut_off[env] = returns
        return script.Batch()

    script.play_episodes(agent, 20, watch)
    return [episode for episode in episodes if all(episode[-1] is not returns for returns in cut_off.values())]


def along_the_episode(script: Script, agent: Any, count: int) -> list[Check]:
    """Six steps up to the median length. Shares of each episode's own length would tell the check its future."""
    episodes = play(script, agent, count)
    length = int(np.median([len(returns) for *_, returns in episodes]))
    checks = []
    for step in np.unique(np.linspace(0, length - 1, 6).astype(int)).tolist():
        rows = [[x[step] for x in episode] for episode in episodes if len(episode[0]) > step]
        values, probs, realised = (np.array(x, float) for x in zip(*rows, strict=True))
        checks.append(check(step, Distribution(values, probs), realised, agent.args.cvar_alpha))
    return checks
