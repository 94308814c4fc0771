"""Memory tasks. A quiz's return is 1 with perfect memory, and 0 on average with none."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy import ndarray as Array

from benchmark.envs.batched import Rules

# For each step: the observation, and the right answer if one is due.
Script = list[tuple[int, int | None]]


class Quiz(gym.Env):
    """Plays a script that is drawn at reset.

    Wrong answers cost just enough to make guessing worth 0.
    """

    def __init__(self, observations: int, symbols: int) -> None:
        if symbols < 2:
            raise gym.error.Error(f"symbols must be at least 2, got {symbols}")
        self.observation_space, self.action_space = (
            spaces.Discrete(observations),
            spaces.Discrete(symbols),
        )
        self.symbols = symbols

    def write_script(self) -> Script:
        raise NotImplementedError

    def draw(self, count: int) -> list[int]:
        return self.np_random.integers(self.symbols, size=count).tolist()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.script, self.t = self.write_script(), 0
        self.prize = 1 / sum(answer is not None for _, answer in self.script)
        return self.script[0][0], {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        answer = self.script[self.t][1]
        reward = (
            0.0
            if answer is None
            else self.prize
            if action == answer
            else -self.prize / (self.symbols - 1)
        )
        self.t += 1
        done = self.t == len(self.script)
        return self.script[self.t - done][0], reward, done, False, {}


def at_least(minimum: int, name: str, value: int) -> int:
    if value < minimum:
        raise gym.error.Error(f"{name} must be at least {minimum}, got {value}")
    return value


class DelayedCue(Quiz):
    """A cue, then `delay` blank steps, then a prompt to name the cue."""

    def __init__(self, delay: int = 50, symbols: int = 2) -> None:
        super().__init__(symbols + 2, symbols)
        self.delay = at_least(0, "delay", delay)

    def write_script(self) -> Script:
        (cue,), blank, prompt = self.draw(1), self.symbols, self.symbols + 1
        return [(cue, None), *[(blank, None)] * self.delay, (prompt, cue)]


class Bandit(gym.Env):
    """Ten pulls. One of two arms pays `scale`, and only the reward shows which.

    The best mean is 9.5 times that.
    """

    def __init__(self, scale: float = 1.0) -> None:
        self.observation_space, self.action_space, self.scale = (
            spaces.Discrete(1),
            spaces.Discrete(2),
            scale,
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.arm, self.t = self.np_random.integers(2), 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.t += 1
        return 0, self.scale * (action == self.arm), self.t == 10, False, {}


class FirstSign(Rules):
    """Step 0 shows +1 or -1, and the next 21 show noise. At the last, which has a prompt, name that
    first sign.

    Nothing marks the cue but its being first, so a core must learn to write once and then shut its
    gate. A state is the sign and the number on show.
    """

    length = 22
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, noise: float = 1.5) -> None:
        self.noise = noise

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.choice([-1.0, 1.0], (count, 1)).repeat(2, 1)

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        signs = states[:, 0]
        rewards = (t == self.length - 1) * signs * (2 * actions - 1)
        return (
            np.column_stack([signs, rng.normal(0, self.noise, len(t))]),
            rewards,
            np.zeros(len(t), bool),
        )

    def observe(self, t: Array, states: Array) -> Array:
        return np.column_stack([states[:, 1], t == self.length - 1]).astype(np.float32)
