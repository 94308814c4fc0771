"""Whether a policy meets its CVaR limit on fresh episodes, and if not, why."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..interface import Json, Script, having
from .constraint import MAX_AVERSION
from .mixing import MIN_TAIL, SURE
from .selection import Selection, play, widened

TAIL = 1000  # episodes in the tail that a first look has, if it can afford them
FIRST_COST = 0.25  # the steps of a first look, as a share of those of training
MOST_COST = 2.0  # and of all looks, while the verdict is open
LOOKS = 4  # at most, since each is another chance to err
MARGIN = 2.5  # standard errors, which a normal estimate exceeds with a chance of 2.5% / LOOKS
SKEW = 5  # over the root of the tail's size, the errors to add for an exponential tail, after Cornish and Fisher
PROBE = 4000  # episodes at most, for each trial that looks for the cause of a miss
LOST_LIVES = "a CVaR limit is on whole games, but this task ends an episode with each lost life; turn that off"
OPEN = "too few episodes to say"


def verdict(returns: Array, worst: float, limit: float, alpha: float, sample_cvar: Callable) -> str:
    """A sample that lacks its rare losses looks both safe and precise. So "met" must survive one more `worst`."""
    cvar, stderr = sample_cvar(returns, alpha)
    if not reaches(cvar + MARGIN * stderr, limit):
        return "not met"
    cvar, stderr = sample_cvar(np.append(returns, min(worst, returns.min())), alpha)
    tail = len(returns) * alpha
    return "met" if tail >= MIN_TAIL and reaches(cvar - (MARGIN + SKEW / math.sqrt(tail)) * stderr, limit) else OPEN


def reaches(value: float, limit: float) -> bool:
    return value >= limit or math.isclose(value, limit)


def agents_verdict(script: Script, agent: Any, episodes: Any) -> str:
    """With the worst return of training and selection. A run that was trained without a limit kept none."""
    seen = [agent.constraint.worst, *map(min, agent.selection.returns)] if hasattr(agent, "constraint") else [math.inf]
    args = agent.args
    return verdict(episodes.discounted_returns, min(seen), args.cvar_limit, args.cvar_alpha, script.sample_cvar)


def play_to_verdict(script: Script, agent: Any) -> Any:
    """Unless --eval-episodes is set, add episodes up to a full tail, and more while the verdict is open."""
    args = agent.args
    episodes = script.play_episodes(agent)
    if args.eval_episodes is not None:
        return episodes
    first, most = (max(1, cost * agent.global_step / episodes.lengths.mean()) for cost in (FIRST_COST, MOST_COST))
    for wanted in np.geomspace(min(first, TAIL / args.cvar_alpha), most, LOOKS).round().astype(int).tolist():
        if (more := wanted - len(episodes.returns)) > 0:
            added = script.play_episodes(having(widened(script, agent), eval_episodes=more), 100 + wanted - more)
            episodes = script.Batch(**{key: np.concatenate([x, vars(added)[key]]) for key, x in vars(episodes).items()})
        if args.cvar_limit is None or agents_verdict(script, agent, episodes) != OPEN:
            break
    return episodes


def judge(script: Script, agent: Any) -> Json | None:
    """The `eval` object of summary.json, with the verdict."""
    args = agent.args
    if args.eval_episodes == 0:
        return None
    episodes = play_to_verdict(script, agent)
    script.require(len(episodes.first_features) == len(episodes.returns), LOST_LIVES)
    result = script.describe_episodes(agent, episodes)
    cvar = result["cvar"]
    count = len(episodes.returns)
    if count * args.cvar_alpha >= MIN_TAIL:
        print(f"CVaR at {args.cvar_alpha:g}: {cvar:.4g} +/- {result['cvar_stderr']:.2g} (standard error)")
    if (limit := args.cvar_limit) is not None:
        result["cvar_limit_met"] = reaches(cvar, limit)
        result["cvar_verdict"] = agents_verdict(script, agent, episodes)
        if result["stopped_episodes"]:  # their worst may have been still to come, and so may their best
            result |= {"cvar_limit_met": False, "cvar_verdict": OPEN}
        result["undiscounted_cvar"], _ = script.sample_cvar(episodes.returns, args.cvar_alpha)
        discount = f" (discounted by {args.gamma:g}; the undiscounted CVaR is {result['undiscounted_cvar']:.4g})"
        print(f"CVaR limit of {limit:g}: {result['cvar_verdict']}{discount if args.gamma < 1 else ''}")
    return result


def explain(script: Script, agent: Any, result: Json) -> None:
    """Why the CVaR is below its limit, and what to do next."""
    args = agent.args
    constraint = agent.constraint
    if not constraint.multiplier and len(constraint.returns) * args.cvar_alpha < MIN_TAIL / 2:
        needed = f"{MIN_TAIL / args.cvar_alpha:,.0f}"
        script.say(f"warning: steering never started, which takes {needed} episodes; raise --total-timesteps")
    elif result.get("stopped_episodes"):
        script.say("Cause: episodes were cut off before their end. Raise max_episode_steps in --env-kwargs")
    elif result.get("cvar_limit_met") is False:
        script.say(f"Cause: {cause(script, agent, len(result['returns']))}")


def cause(script: Script, agent: Any, count: int) -> str:
    args = agent.args
    if agent.is_box and not args.eval_greedy:
        calm = script.play_episodes(having(agent, eval_greedy=True, eval_episodes=min(count, PROBE)))
        if script.sample_cvar(calm.discounted_returns, args.cvar_alpha)[0] >= args.cvar_limit:
            return "the noise of the actions, without which the limit held. Use --eval-greedy"
    if not aversion_helps(script, agent, min(count, PROBE)):
        found = f"on {min(count, PROBE):,} episodes each, caution was no safer than ignoring risk"
        return f"aversion changed nothing: {found}. Check that the agent can see the risk and avoid it"
    if agent.selection.returns and agent.estimate(agent.selection.returns).floors.max() >= args.cvar_limit:
        return "the selection measured too few episodes. Repeat it with --eval-only and more --eval-episodes"
    if agent.constraint.aversion() == MAX_AVERSION:
        return "the aversion is at its cap, so the limit may be out of reach. Loosen it, or train longer"
    return "nothing that was measured is safe enough. Train on, with --resume and more --total-timesteps"


def aversion_helps(script: Script, agent: Any, count: int) -> bool:
    """Whether the safest averse pair has a clearly higher CVaR than k = 0, both on fresh episodes.

    That need not be the most averse one, which can give up the gains that would cushion a loss.
    """
    found = agent.selection
    cvars = agent.estimate(found.returns).floors.max(1) if found.returns else np.zeros(len(found.pairs))
    ranked = [found.pairs[i] for i in np.argsort(-cvars)]
    pairs = [next((pair for pair in ranked if pair[1] > 0), [0.0, 0.0]), [0.0, 0.0]]
    trials = (play(script, widened(script, agent), Selection([pair], [1.0]), count, 4) for pair in pairs)
    (averse, error), (neutral, its_error) = (script.sample_cvar(x.returns, agent.args.cvar_alpha) for x in trials)
    return averse - neutral > SURE * math.hypot(error, its_error)


def frontier_table(rows: list[dict[str, float]]) -> str:
    if not rows:
        return f"No frontier: a CVaR needs {MIN_TAIL} episodes in its tail, and too few were played; train longer"
    lines = [f"| {row['cvar']:10.4g} | {row['cvar_stderr']:10.2g} | {row['mean']:10.4g} |" for row in rows]
    return "\n".join(["|       CVaR |  its error |  best mean |", "|" + " ---------: |" * 3, *lines])
