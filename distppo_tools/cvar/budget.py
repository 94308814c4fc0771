"""Before training: whether the run will see enough episodes to find and judge a policy."""

import math

import numpy as np
from gymnasium.vector import VectorEnv

from ..interface import Agent, Script

TAIL = 100  # episodes in training's tail, with which a CVaR is known to a tenth of its spread
PROBE_STEPS = 256  # after which an episode that is still running counts as reaching the time limit
PROBE_STREAM = 4


def episode_length(script: Script, agent: Agent, envs: VectorEnv) -> float:
    """The mean over each environment's first episode, under the policy as it is now."""
    lengths = np.full(envs.num_envs, np.inf)
    with script.isolated(agent.args, PROBE_STREAM) as seed:
        collector = agent.Collector(agent, envs.num_envs, seed, evaluating=True)
        collector.reset(envs)
        for t in range(PROBE_STEPS):
            done = collector.step(envs).done.numpy()
            lengths[done] = lengths[done].clip(max=t + 1)
            if np.isfinite(lengths).all():
                break
    return float(np.nan_to_num(lengths, posinf=agent.task.time_limit or PROBE_STEPS).mean())


def check_budget(script: Script, agent: Agent, envs: VectorEnv) -> None:
    args = agent.args
    length = episode_length(script, agent, envs)
    episodes = args.total_timesteps / length
    needed = math.ceil(TAIL / args.cvar_alpha * length)
    if needed > args.total_timesteps:
        script.say(
            f"warning: at about {length:,.0f} steps an episode, this run has {episodes:,.0f} "
            f"episodes, and {episodes * args.cvar_alpha:,.0f} in its tail. To decide a CVaR limit "
            f"it needs {TAIL} there: give --total-timesteps {needed} or more, or a larger "
            "--cvar-alpha"
        )
