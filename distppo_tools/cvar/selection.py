"""After training: measure pairs of risk parameters on real episodes, and spend most on those that
may be the best.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy import ndarray as Array

from ..interface import Args, Script, SomeAgent, having
from .collector import RiskRollout
from .mixing import MIN_TAIL, SURE, Estimates, best_mix, frontier, frontier_ends

if TYPE_CHECKING:
    from .agent import CvarAgent

WIDE = 512  # environments of a native vector form, which steps many for the price of a few
WIDE_SAVING = 3  # times as many steps, which so many environments play in the same time or less
FEW = 31  # environments, up to which their number stays as it is
WORLDS = 45  # that Thompson sampling draws
NEIGHBOURS = 6  # new pairs in each early round
FIRST_STREAM = 10**9  # of random numbers; the verdict's are far below
FRONTIER_STREAM = 2 * 10**9


@dataclass
class Selection:
    """Pairs (v, k), the share of episodes that play each, and the returns that each was seen to
    give.
    """

    pairs: list[list[float]] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    returns: list[list[float]] = field(default_factory=list)
    wariness: float = 1  # see mixing.choose; a saved run keeps its own

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rows (v, k, index of the pair)."""
        if not self.pairs:
            return np.zeros((count, 3))
        picks = rng.choice(len(self.shares), count, p=self.shares)
        return np.column_stack([np.array(self.pairs)[picks], picks])


class Played(NamedTuple):
    labels: Array  # the index of each episode's pair
    returns: Array
    lengths: Array


def widened(agent: SomeAgent) -> SomeAgent:
    """The agent with more environments, where they are cheap.

    Whoever asked for few has a reason.
    """
    args = agent.args
    is_cheap = args.native_envs and not agent.task.pixels(args)
    return having(agent, num_envs=WIDE) if is_cheap and FEW < args.num_envs < WIDE else agent


def play(
    script: Script, agent: "CvarAgent", selection: Selection, count: int, stream: int
) -> Played:
    """Episodes under these pairs. Held-out settings must not affect the selection."""
    trial = having(agent, eval_env_kwargs="{}", eval_episodes=max(count, 1))
    trial.selection = selection
    parts = []
    for rollout in script.evaluation_rollouts(trial, stream):
        labels = cast(RiskRollout, rollout).risk[..., 2].long()
        columns = (labels, rollout.discounted_return, rollout.time)
        parts.append([script.as_array(x[rollout.game_over]) for x in columns])
    return Played(*map(np.concatenate, zip(*parts, strict=True)))


def measure(script: Script, agent: "CvarAgent", episodes: int = 0) -> Selection | None:
    """Play so many episodes, or by default as many as the settings allow.

    The first round gives each pair the same share, and the later ones favour the likely best.
    """
    args = agent.args
    settings = agent.settings
    rng = np.random.default_rng(args.seed)
    pairs = agent.constraint.candidates(rng)
    if not pairs:
        return None
    wide = widened(agent)
    cost = settings.selection_cost * (1 if wide is agent else WIDE_SAVING)
    agent = wide
    if not episodes:
        length = play(script, agent, agent.selection, 16, FIRST_STREAM).lengths.mean()
        affordable = cost * agent.global_step / length
        episodes = int(min(affordable, settings.selection_episodes))
    rounds = math.ceil(settings.selection_rounds)
    count = episodes // rounds
    measurable = max(1, int(count * args.cvar_alpha / MIN_TAIL))  # pairs that get a full tail each
    pairs = pairs[: min(measurable, math.ceil(settings.selection_pairs))]

    weights: Array = np.ones(len(pairs))
    returns: dict[int, list[float]] = {}
    for number in range(1, rounds + 1):
        trial = Selection(pairs, (weights / weights.sum()).tolist())
        played = play(script, agent, trial, count, FIRST_STREAM + number)
        for label, value in zip(played.labels.tolist(), played.returns.tolist(), strict=True):
            returns.setdefault(label, []).append(value)
        found = Selection([pairs[label] for label in returns], returns=list(returns.values()))
        promises = promise(agent.estimate(found.returns), args, rng, doubt=1 - number / rounds)
        weights = np.bincount(list(returns), promises, len(pairs))
        if number <= rounds / 2 and args.cvar_limit is not None:
            new = loosened(script, found, args.cvar_limit, args.cvar_alpha) if number == 1 else []
            new += neighbours(pairs, weights, agent.constraint.spread, rng)
            pairs += new[: measurable // 8]  # so that each has a tail
            weights = np.append(weights, [weights.sum() / 2] * (len(pairs) - len(weights)))
    return found


def measure_frontier(script: Script, agent: "CvarAgent") -> list[dict[str, float]]:
    """Play each row's mix on fresh episodes.

    In those that chose it, the luckiest pair passes for the safest.
    """
    alpha = agent.args.cvar_alpha
    found = agent.estimate(agent.selection.returns)
    chosen = frontier(found, alpha)
    rows = []
    for number, row in enumerate(chosen):
        mix = Selection(
            agent.selection.pairs, best_mix(found.means, found.floors, row["cvar"]).tolist()
        )
        count = max(int(found.counts.sum()) // len(chosen), math.ceil(MIN_TAIL / alpha))
        returns = play(script, widened(agent), mix, count, FRONTIER_STREAM + number).returns
        cvar, stderr = script.sample_cvar(returns, alpha)
        rows.append({"cvar": cvar, "cvar_stderr": stderr, "mean": float(returns.mean())})
    return sorted(rows, key=lambda row: row["cvar"])


def promise(found: Estimates, args: Args, rng: np.random.Generator, doubt: float) -> Array:
    """Thompson sampling: weights from the best mixes in worlds that differ by `doubt` times the
    errors.
    """
    means, floors, mean_errors, errors, counts = found
    low, high = frontier_ends(found) if args.cvar_frontier else [args.cvar_limit or 0] * 2
    stds = errors[range(len(means)), floors.argmax(1)] * np.sqrt(counts)
    luck = doubt * rng.normal(size=(WORLDS, 2, len(means)))
    # Ask for one error of room only if any has it, or brief trials starve.
    room = (floors - errors).max() >= low
    floors = floors + (luck[:, 1, :, None] - room) * errors
    worlds = zip(
        means + luck[:, 0] * mean_errors, floors, np.linspace(low, high, WORLDS), strict=True
    )
    shares = np.mean([best_mix(*world) for world in worlds], 0)
    # A noisy part of a mix needs more episodes, a calm one some.
    return shares * (stds + (shares @ stds / 5 or 1))


def loosened(script: Script, found: Selection, limit: float, alpha: float) -> list[list[float]]:
    """A learned policy keeps its distance from v.

    So lower v by the room to spare, in the three mildest with any.
    """
    cvars, errors = np.transpose(
        [script.sample_cvar(np.array(returns), alpha) for returns in found.returns]
    )
    rooms = (cvars - SURE * errors - limit).tolist()
    pairs = [
        [v - room, k] for (v, k), room in zip(found.pairs, rooms, strict=True) if k and room > 0
    ]
    return sorted(pairs, key=lambda pair: pair[1])[:3]


def neighbours(
    pairs: list[list[float]], weights: Array, spread: float, rng: np.random.Generator
) -> list[list[float]]:
    """Random steps from those that may be the best: a policy can turn from bold to idle between two
    pairs.
    """
    starts = [pairs[i] for i in rng.choice(len(weights), NEIGHBOURS, p=weights / weights.sum())]
    return [[rng.normal(v, spread / 4), k * rng.lognormal(0, 0.5)] for v, k in starts if k]
