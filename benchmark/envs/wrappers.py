"""Wrappers for --env-wrappers that need arguments, as in `--env-wrappers
benchmark.envs.wrappers:atari`.
"""

import gymnasium as gym
from gymnasium import wrappers


def atari(env: gym.Env) -> gym.Env:
    """The standard set, for a game made with a frameskip of 1.

    The score is recorded before rewards are clipped.
    """
    env = wrappers.RecordEpisodeStatistics(wrappers.AtariPreprocessing(env))
    return wrappers.FrameStackObservation(wrappers.ClipReward(env, -1, 1), 4)
