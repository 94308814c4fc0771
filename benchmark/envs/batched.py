"""Rules that are written once, for many episodes at a time, and serve as a single and as a vector
environment.
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from numpy import ndarray as Array


class Rules:
    """States are rows of numbers, and t counts each episode's steps.

    An episode ends after `length` steps at most.
    """

    length: ClassVar[int]
    observation_space: gym.Space
    action_space: gym.Space

    def start(self, count: int, rng: np.random.Generator) -> Array:
        raise NotImplementedError

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """The next states, the rewards, and which episodes are over."""
        raise NotImplementedError

    def observe(self, t: Array, states: Array) -> Array:
        return np.column_stack([t, states]).astype(np.float32)


class Many(gym.vector.VectorEnv):
    def __init__(
        self, rules: type[Rules], num_envs: int, max_episode_steps: int, **kwargs: object
    ) -> None:
        self.rules, self.num_envs, self.limit = rules(**kwargs), num_envs, max_episode_steps
        self.single_observation_space, self.single_action_space = (
            self.rules.observation_space,
            self.rules.action_space,
        )
        self.observation_space = gym.vector.utils.batch_space(
            self.single_observation_space, num_envs
        )
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        self.t, self.ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        self.states = self.rules.start(self.num_envs, self.np_random)
        return self.rules.observe(self.t, self.states), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict]:
        live, rewards, over = ~self.ended, np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        moved = self.rules.move(self.t[live], self.states[live], actions[live], self.np_random)
        self.states[live], rewards[live], over[live] = moved
        if self.ended.any():
            self.states[self.ended] = self.rules.start(self.ended.sum(), self.np_random)
        self.t = (self.t + 1) * live
        terminated, truncated = over | (self.t == self.rules.length), self.t == self.limit
        self.ended = terminated | truncated
        return self.rules.observe(self.t, self.states), rewards, terminated, truncated, {}


class One(gym.Env):
    def __init__(self, rules: type[Rules], **kwargs: object) -> None:
        self.rules = rules(**kwargs)
        self.observation_space, self.action_space = (
            self.rules.observation_space,
            self.rules.action_space,
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        self.t, self.states = np.zeros(1, int), self.rules.start(1, self.np_random)
        return self.rules.observe(self.t, self.states)[0], {}

    def step(self, action: np.ndarray) -> tuple[Array, float, bool, bool, dict]:
        self.states, rewards, over = self.rules.move(
            self.t, self.states, np.array([action]), self.np_random
        )
        self.t = self.t + 1
        terminated = bool(over[0] or self.t[0] == self.rules.length)
        return self.rules.observe(self.t, self.states)[0], float(rewards[0]), terminated, False, {}
