"""Tasks that invite a wrong result."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import Toy, box

from benchmark.envs.batched import Many, One, Rules


class Shop(gym.Env):
    """Working pays 1. Selling pays 2 and ends the episode. The observation is the day."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day += 1
        return self.day, 1.0 + action, bool(action), False, {}


class Arms(Rules):
    """One pull. Arm 0 pays N(0, 1), and arm 1 pays -1,000."""

    length = 1
    observation_space, action_space = box(0, 1, (1,)), spaces.Discrete(2)

    def start(self, count, rng):
        return np.zeros((count, 0))

    def move(self, t, states, actions, rng):
        return states, np.where(actions, -1000, rng.normal(size=len(t))), np.zeros(len(t), bool)


class Sampling(gym.Env):
    """Plays against an opponent who samples the action space, and shows a sample of the observation
    space.
    """

    def __init__(self):
        self.observation_space, self.action_space = box(0, 1, (2,)), box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return (
            self.observation_space.sample(),
            (action - self.action_space.sample()).item(),
            True,
            False,
            {},
        )


class Wide(Toy):
    def __init__(self):
        super().__init__(length=1)
        self.observation_space = box(-1, 1, (10_000,))


def frozen_normalizer(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


gym.register("Shop-v0", Shop, max_episode_steps=5)
gym.register(
    "Arms-v0", lambda: One(Arms), vector_entry_point=lambda num_envs: Many(Arms, num_envs, 1)
)
gym.register("Sampling-v0", Sampling)
gym.register("Wide-v0", Wide)
