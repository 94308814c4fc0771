"""Gives each episode its risk parameters, and shows the network where it stands against them."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from ..interface import Base

NUM_BUMPS = 25  # a third of a unit apart
NUM_TICKS = 12  # bumps over the logarithm of the steps left, which reach to 160
LEAD_ZOOM = 16  # a lead is resolved finely up to a 16th of the returns' std, and on a log scale beyond


class CvarCollector(Base):
    """Draws risk parameters for each episode, and shows them to the network. `memory.risk` has rows (v, k, label)."""

    INPUTS = NUM_TICKS + NUM_BUMPS + 2  # that `context` adds

    def __init__(self, agent: Any, count: int, seed: int, evaluating: bool) -> None:
        super().__init__(agent, count, seed, evaluating)
        rng = np.random.default_rng([seed + count, 1])  # the seeds below that are the environments'
        self.draw = partial((agent.selection if evaluating else agent.constraint).draw, rng, count)
        self.memory.risk = self.draw()

    def restart(self, which: Array) -> None:
        super().restart(which)
        self.memory.risk = np.where(which[:, None], self.draw(), self.memory.risk)

    def context(self, step: Any) -> list[Tensor]:
        """Without a clock, the critics would infer the time from the return so far."""
        horizon = self.agent.time_limit or math.inf
        clock = torch.as_tensor(step.time).clamp(max=horizon)  # training never shows a later time
        discount = self.agent.args.gamma**clock
        # Steps left, on a log scale: a loss that can be made up with two steps to go may be final with one.
        countdown = bumps((horizon - clock).clamp(min=1).log2() / 2 - 4, 1)[:, :NUM_TICKS]
        countdown *= not self.agent.constraint.long  # an input that does not matter only adds noise to the policy
        clocks = torch.stack([discount, clock / horizon], -1)
        return [*super().context(step), countdown, self.lead(step, discount), clocks]

    def lead(self, step: Any, discount: Tensor) -> Tensor:
        """How much risk is affordable depends on the lead over v: Pires et al., arxiv.org/abs/2501.13028."""
        lead = torch.as_tensor(step.discounted_return - step.risk[:, 0]) / discount.clamp(min=1e-9)
        lead = lead / (self.agent.return_stats.std or math.inf)
        lead *= not self.agent.constraint.long  # which leaves one bump, whose height shows k
        # Finest where the lead is near zero, and as high as the episode is averse: at k = 0, v does not matter.
        return bumps((LEAD_ZOOM * lead).asinh(), 4) * torch.as_tensor(step.risk[:, 1:2]).log1p() / 3


def bumps(x: Tensor, blur: float) -> Tensor:
    """[N] as overlapping bumps from -4 to 4. From one bare number, a network is slow to see where a risk pays."""
    distances = 3 * x.clamp(-4, 4)[:, None] - torch.arange(-12, NUM_BUMPS - 12)
    return (distances.square() / -blur).clamp(min=math.log(1e-6)).exp()  # subnormal floats would be slow
