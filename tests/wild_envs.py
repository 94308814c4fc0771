"""Environments as people really write them."""

import multiprocessing
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from toy_envs import Masked, Toy, box


class Differentiable(Toy):
    """Learns a weight of its own, changes a tensor that it keeps, and gives tensors."""

    weight = None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.weight = torch.ones(1, requires_grad=True) if self.weight is None else self.weight
        (self.weight**2).sum().backward()
        self.weight.grad.zero_()
        return (torch.tensor(observation) * self.weight).detach(), reward * self.weight.sum(), *rest


class Lonely(Toy):
    """Allows one live instance."""

    live: ClassVar = []

    def __init__(self):
        super().__init__(length=2)
        if self.live:
            raise RuntimeError("the simulator is in use")
        self.live.append(self)

    def close(self):
        self.live.clear()


class Entangled(Toy):
    """All instances share one clock."""

    clock: ClassVar = [0]

    def reset(self, **kwargs):
        self.clock[0] = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.clock[0] += 1
        return self.observe(), 1.0, self.clock[0] == 7, False, {}


class Parent(Toy):
    def __init__(self):
        super().__init__()
        child = multiprocessing.Process()
        child.start()
        child.join()


class MaskMethod(Masked):
    def show(self, done):
        return super().show(done)[0], {}

    def action_masks(self):
        return np.concatenate(self.parts) > 0


class Succeeding(Toy):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": result[2], "x": np.inf}


class Priced(Toy):
    """Shows a price near `level`, as entry 23 of one key."""

    def __init__(self, level=100.0):
        super().__init__()
        self.level = np.float32(level)
        self.observation_space = spaces.Dict(
            a=spaces.Discrete(3), market=box(-np.inf, np.inf, (30,))
        )

    def observe(self):
        return {
            "a": 0,
            "market": self.np_random.normal(np.where(np.arange(30) == 23, self.level, 0)),
        }


class LuckyStart(Toy):
    """Shows 0 or 1, and pays ten times that."""

    def __init__(self):
        super().__init__(observe="discrete")

    def observe(self):
        self.shown = super().observe()
        return self.shown

    def step(self, action):
        return 0, 10.0 * self.shown, True, False, {}


class Adapter(gym.Env):
    """Wraps without being a Wrapper."""

    def __init__(self, env):
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reset, self.step = env.reset, env.step


def skipping(env):
    return gym.wrappers.MaxAndSkipObservation(env, 4)


for kind in (Differentiable, Lonely, Entangled, Parent, MaskMethod, Succeeding, Priced, LuckyStart):
    gym.register(f"{kind.__name__}-v0", kind)
