"""Before training: whether the run will see enough episodes to find and judge a policy for its limit."""

import math
from contextlib import closing
from typing import Any

from ..interface import Script

TAIL = 100  # episodes in the tail of training, with which a CVaR is known to about a tenth of the tail's spread
PROBE_EPISODES = 4
PROBE_STEPS = 256  # of each environment, after which an episode that is still running counts as reaching the time limit


def episode_length(script: Script, agent: Any) -> float:
    """The mean over a few episodes of the policy as it is now."""
    count = min(PROBE_EPISODES, agent.args.num_envs)
    lengths: dict[int, int] = {}
    with script.isolated(agent.args, 4) as seed, closing(script.make_envs(agent.args, count)) as envs:
        collector = agent.Collector(agent, count, seed, evaluating=True)
        collector.observe(*envs.reset(seed=seed))
        for t in range(PROBE_STEPS):
            lengths = (
                dict.fromkeys(collector.step(envs).done.nonzero()[0].tolist(), t + 1) | lengths
            )  # the first counts
            if len(lengths) == count:
                break
    return (sum(lengths.values()) + (count - len(lengths)) * (agent.time_limit or PROBE_STEPS)) / count


def check_budget(script: Script, agent: Any) -> None:
    args = agent.args
    length = episode_length(script, agent)
    episodes = args.total_timesteps / length
    if (needed := math.ceil(TAIL / args.cvar_alpha * length)) > args.total_timesteps:
        script.say(
            f"warning: at about {length:,.0f} steps an episode, this run has {episodes:,.0f} episodes, and "
            f"{episodes * args.cvar_alpha:,.0f} in its tail. To decide a CVaR limit it needs {TAIL} there: "
            f"give --total-timesteps {needed} or more, or a larger --cvar-alpha"
        )
