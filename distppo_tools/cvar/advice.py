"""After the verdict: what the limit cost, and if it was missed, why."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ..interface import Script, having
from .mixing import MIN_TAIL, SURE
from .selection import Selection, play, widened

if TYPE_CHECKING:
    from .agent import CvarAgent

PROBE = 4000  # episodes at most, for each trial
PROBE_STREAM = 4
NEUTRAL = [0.0, 0.0]  # the pair that ignores risk


def price(script: Script, agent: "CvarAgent", result: dict) -> dict[str, float]:
    """What the same network earns at k = 0, on the task of the verdict."""
    count = min(len(result["returns"]), PROBE)
    bold = having(widened(agent), eval_episodes=count)
    bold.selection = Selection([NEUTRAL], [1.0])
    episodes = script.play_episodes(bold, PROBE_STREAM)
    mean = float(episodes.returns.mean())
    cvar, _ = script.sample_cvar(episodes.discounted_returns, agent.args.cvar_alpha)
    if count * agent.args.cvar_alpha >= MIN_TAIL:
        print(f"With the limit: mean {result['mean']:.4g}, CVaR {result['cvar']:.4g}")
        print(f"Without it:     mean {mean:.4g}, CVaR {cvar:.4g}")
    return {"mean_without_limit": mean, "cvar_without_limit": cvar}


def explain(script: Script, agent: "CvarAgent", result: dict) -> None:
    """Why the CVaR is below its limit, and what to do next."""
    args = agent.args
    constraint = agent.constraint
    if not constraint.multiplier and len(constraint.returns) * args.cvar_alpha < MIN_TAIL / 2:
        problem = f"steering never started, which takes {MIN_TAIL / args.cvar_alpha:,.0f} episodes"
        script.say(f"warning: {problem}; raise --total-timesteps")
    elif result.get("stopped_episodes"):
        script.say("Cause: episodes were cut off. Raise max_episode_steps in --env-kwargs")
    elif result.get("cvar_limit_met") is False and args.cvar_limit is not None:
        count = min(len(result["returns"]), PROBE)
        script.say(f"Cause: {cause(script, agent, args.cvar_limit, count)}")


def cause(script: Script, agent: "CvarAgent", limit: float, count: int) -> str:
    args = agent.args
    if agent.is_box and not args.eval_greedy:
        calm = script.play_episodes(having(agent, eval_greedy=True, eval_episodes=count))
        if script.sample_cvar(calm.discounted_returns, args.cvar_alpha)[0] >= limit:
            return "the noise of the actions, without which the limit held. Use --eval-greedy"
    if not aversion_helps(script, agent, count):
        found = f"on {count:,} episodes each, caution was no safer than ignoring risk"
        cure = "It may need more --total-timesteps; also check that it can see and avoid the risk"
        return f"aversion has changed nothing so far: {found}. {cure}"
    if agent.selection.returns and agent.estimate(agent.selection.returns).floors.max() >= limit:
        cure = "Repeat it with --eval-only and more --eval-episodes"
        return f"the selection measured too few episodes. {cure}"
    if agent.constraint.aversion() == agent.settings.max_aversion:
        cure = "Loosen it, or train longer"
        return f"the aversion is at its cap, so the limit may be out of reach. {cure}"
    cure = "Train on, with --resume and more --total-timesteps"
    return f"nothing that was measured is safe enough. {cure}"


def aversion_helps(script: Script, agent: "CvarAgent", count: int) -> bool:
    """Whether the safest averse pair has a clearly higher CVaR than k = 0, both on fresh episodes.

    That need not be the most averse one, which can give up the gains that would cushion a loss.
    """
    found = agent.selection
    cvars = (
        agent.estimate(found.returns).floors.max(1) if found.returns else np.zeros(len(found.pairs))
    )
    ranked = [found.pairs[i] for i in np.argsort(-cvars)]
    pairs = [next((pair for pair in ranked if pair[1] > 0), NEUTRAL), NEUTRAL]
    trials = (
        play(script, widened(agent), Selection([pair], [1.0]), count, PROBE_STREAM)
        for pair in pairs
    )
    (averse, error), (neutral, its_error) = (
        script.sample_cvar(x.returns, agent.args.cvar_alpha) for x in trials
    )
    return averse - neutral > SURE * math.hypot(error, its_error)
