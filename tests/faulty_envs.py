"""An environment that breaks its contract in one way, at one step."""

import os
import random
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

GOOD = {"x": np.zeros(3, np.float32)}
# For each fault: what `step` then gives or does, and words that the message must have.
FAULTS = {
    "shape": (lambda: ({"x": np.zeros(2)}, 0.0, False, False, {}), "shape"),
    "type": (lambda: ({"x": "abc"}, 0.0, False, False, {}), "shape|dimension"),
    "reward": (lambda: (GOOD, [1.0, 2.0], False, False, {}), "size 1"),
    "none": (lambda: (GOOD, None, False, False, {}), "reward is nan"),
    "nan": (lambda: (GOOD, np.nan, False, False, {}), "reward is nan"),
    "huge": (lambda: (GOOD, 1e39, False, False, {}), "reward is 1e.39"),
    "unpicklable": (lambda: fail(Odd(threading.Lock(), 2)), "my own words"),
    "exit": (lambda: os._exit(3), "worker process has died"),
    "block": (lambda: Path("blocked").touch() or time.sleep(600), ""),
}


class Odd(Exception):
    def __init__(self, lock, other):
        super().__init__("my own words", lock)


def fail(error):
    raise error


class Faulty(gym.Env):
    observation_space = spaces.Dict(x=spaces.Box(-np.inf, np.inf, (3,)))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, at=0):
        self.fault, self.at, self.steps = fault, at, 0
        if fault == "torch":
            torch.randn(300, 300).matmul(torch.randn(300, 300)).exp()

    def reset(self, *, seed=None, options=None):
        if self.fault == "reset":
            raise RuntimeError("my own words")
        return GOOD, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.at:
            return FAULTS[self.fault][0]()
        return (
            GOOD,
            random.random() + np.random.rand() + torch.rand(()).item(),
            self.steps % 5 == 0,
            False,
            {},
        )


gym.register("Faulty-v0", Faulty, max_episode_steps=50)
