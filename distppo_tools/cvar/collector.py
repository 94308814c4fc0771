"""Gives each episode its risk parameters."""

from dataclasses import make_dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy import ndarray as Array
from torch import Tensor

from ..interface import Collector, Rollout

if TYPE_CHECKING:
    from .agent import CvarAgent


class RiskRollout(Rollout):
    risk: Tensor  # [T, N, 3]: rows of (v, k, label)


@cache
def with_risk(rollout_class: type) -> type:
    return make_dataclass("RiskRollout", [("risk", Tensor)], bases=(rollout_class,))


class CvarCollector(Collector):
    """Draws a row (v, k, label) for each episode, and shows it to the network."""

    agent: "CvarAgent"

    def __init__(self, agent: "CvarAgent", count: int, seed: int, evaluating: bool) -> None:
        super().__init__(agent, count, seed, evaluating)
        rng = np.random.default_rng([seed + count, 1])  # the seeds below are the environments'
        source = agent.selection if evaluating else agent.constraint
        self.draw = partial(source.draw, rng, count)
        self.risk = self.draw()

    def step(self, envs: VectorEnv) -> RiskRollout:
        risk = torch.from_numpy(self.risk)
        step = super().step(envs)
        plain_class: type = type(step)
        return with_risk(plain_class)(**vars(step), risk=risk)

    def restart(self, reset: Array, game_over: Array) -> None:
        super().restart(reset, game_over)
        self.risk = np.where(game_over[:, None], self.draw(), self.risk)

    def context(self) -> Tensor:
        standing = map(torch.from_numpy, (self.time, self.discounted_return, self.risk))
        inputs = self.agent.risk_inputs()(*standing)
        return torch.cat([super().context(), self.agent.tensor(inputs)], -1)
