"""Whether a policy meets its CVaR limit on fresh episodes."""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np
from gymnasium.vector import VectorEnv
from numpy import ndarray as Array

from ..experiments import tables
from ..interface import Agent, Episodes, Script, having
from .mixing import MIN_TAIL
from .selection import widened

TAIL = 1000  # episodes in the tail that a first look has, if it can afford them
FIRST_COST = 0.25  # the steps of a first look, as a share of those of training
MOST_COST = 2.0  # and of all looks, while the verdict is open
LOOKS = 4  # at most, since each is another chance to err
MARGIN = 2.5  # standard errors, which a normal estimate exceeds with a chance of 2.5% / LOOKS
# Over the root of the tail's size, the errors to add for an exponential tail, after Cornish and
# Fisher.
SKEW = 5
LOST_LIVES = "a CVaR limit is on whole games, but each lost life ends an episode; turn that off"
OPEN = "too few episodes to say"
KEYS = ("cvar_verdict", "cvar", "cvar_stderr")
REPEAT_STREAM = 5


def verdict(returns: Array, worst: float, limit: float, alpha: float, sample_cvar: Callable) -> str:
    """A sample that lacks its rare losses looks both safe and precise.

    So "met" must survive one more `worst`.
    """
    cvar, stderr = sample_cvar(returns, alpha)
    if not reaches(cvar + MARGIN * stderr, limit):
        return "not met"
    cvar, stderr = sample_cvar(np.append(returns, min(worst, returns.min())), alpha)
    tail = len(returns) * alpha
    return (
        "met"
        if tail >= MIN_TAIL and reaches(cvar - (MARGIN + SKEW / math.sqrt(tail)) * stderr, limit)
        else OPEN
    )


def reaches(value: float, limit: float) -> bool:
    return value >= limit or math.isclose(value, limit)


def check_scores(script: Script, agent: Agent) -> None:
    problem = (
        "a CVaR limit is on the rewards that the agent gets, but the task reports another score"
    )
    cure = "remove the wrappers that change the rewards, or the one that records the score"
    script.require(not agent.facts.get("rescored"), f"{problem}; {cure}")


def repeats_episodes(script: Script, agent: Agent, steps: int) -> bool:
    """Whether the task is random by a generator of its own, which starts alike in each instance.

    Then all environments play the same episodes, and their number says nothing.
    """
    args = script.for_evaluation(agent.args)

    def rewards(envs: VectorEnv, env_seed: int) -> Array:
        with script.isolated(args, REPEAT_STREAM) as seed:  # the policy's luck is always the same
            collector = agent.Collector(agent, 1, seed, evaluating=True)
            collector.seed = env_seed
            collector.reset(envs)
            return np.array([collector.step(envs).rewards.item() for _ in range(steps)])

    with script.isolated(args), closing(script.make_envs(args, 1)) as envs:
        first = rewards(envs, 0)
        if np.array_equal(first, rewards(envs, 0)):
            return False  # the seed decides all
    with script.isolated(args, 1), closing(script.make_envs(args, 1)) as envs:
        return np.array_equal(first, rewards(envs, 1))


def play_to_verdict(script: Script, agent: Agent, worst: float) -> Episodes:
    """Unless --eval-episodes is set, add episodes up to a full tail, and more while it is open."""
    args = agent.args
    episodes = script.play_episodes(agent)
    if args.eval_episodes is not None:
        return episodes
    trained = agent.global_step / episodes.lengths.mean()  # episodes
    first = min(max(1, FIRST_COST * trained), TAIL / args.cvar_alpha)
    for wanted in np.geomspace(first, max(1, MOST_COST * trained), LOOKS).round().astype(int):
        played = len(episodes.returns)
        if wanted > played:
            more = having(widened(agent), eval_episodes=int(wanted) - played)
            added = script.play_episodes(more, 100 + played)
            episodes = script.map_fields(lambda *arrays: np.concatenate(arrays), episodes, added)
        if args.cvar_limit is None:
            break
        returns = episodes.discounted_returns
        if verdict(returns, worst, args.cvar_limit, args.cvar_alpha, script.sample_cvar) != OPEN:
            break
    return episodes


def judge(script: Script, agent: Agent, worst: float) -> dict | None:
    """The `eval` object of summary.json, with the verdict. `worst` is of all that the run saw."""
    args = agent.args
    if args.eval_episodes == 0:
        return None
    episodes = play_to_verdict(script, agent, worst)
    check_scores(script, agent)
    result = script.describe_episodes(agent, episodes)
    count = len(episodes.returns)
    if count * args.cvar_alpha >= MIN_TAIL:
        figure = f"{result['cvar']:.4g} +/- {result['cvar_stderr']:.2g}"
        print(f"CVaR at {args.cvar_alpha:g}: {figure} (standard error)")
    limit = args.cvar_limit
    if limit is None:
        return result

    returns = episodes.discounted_returns
    result["cvar_limit_met"] = reaches(result["cvar"], limit)
    result["cvar_verdict"] = verdict(returns, worst, limit, args.cvar_alpha, script.sample_cvar)
    result["undiscounted_cvar"], _ = script.sample_cvar(episodes.returns, args.cvar_alpha)
    if result["stopped_episodes"]:  # their worst may have been still to come
        result |= {"cvar_limit_met": False, "cvar_verdict": OPEN}
    steps = math.ceil((episodes.lengths + 1).sum() / min(count, widened(agent).args.num_envs))
    if result["cvar_verdict"] == "met" and repeats_episodes(script, agent, steps):
        result["cvar_verdict"] = OPEN
        cure = "Draw from self.np_random, which reset(seed=...) seeds"
        script.say(f"Cause: every instance of the environment plays the same episodes. {cure}")

    line = f"CVaR limit of {limit:g}: {result['cvar_verdict']}"
    if args.gamma < 1:
        undiscounted = f"the undiscounted CVaR is {result['undiscounted_cvar']:.4g}"
        line += f" (discounted by {args.gamma:g}; {undiscounted})"
    print(line)
    return result


def frontier_table(rows: list[dict[str, float]]) -> str:
    if not rows:
        return f"No frontier: a CVaR needs {MIN_TAIL} episodes in its tail; train longer"
    names = {"cvar": "CVaR", "cvar_stderr": "its error", "mean": "best mean"}
    return tables.markdown([{names[key]: row[key] for key in names} for row in rows])
