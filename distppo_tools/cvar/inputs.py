"""What the network sees of an episode's risk parameters, and of where it stands against them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

NUM_BUMPS = 25  # a third of a unit apart
NUM_TICKS = 12  # bumps over the logarithm of the steps left, which reach to 160
LEAD_ZOOM = 16  # a lead is resolved finely up to a 16th of the returns' std, and then by its log


@dataclass
class RiskInputs:
    WIDTH = NUM_TICKS + NUM_BUMPS + 2
    SEES_PAIRS = True

    gamma: float
    time_limit: int | None
    return_std: float
    detail: float  # of the lead and the countdown, which are only noise to the surprise penalty

    def __call__(self, time: Tensor, so_far: Tensor, risk: Tensor) -> Tensor:
        """[N], [N] and rows (v, k, ...) -> [N, WIDTH]."""
        # Without a clock, the critics would infer the time from the return so far.
        horizon = self.time_limit or math.inf
        clock = time.clamp(max=horizon)  # training never shows a later time
        discount = self.gamma**clock
        # Steps left, on a log scale: a loss that two steps can make up may be final with one.
        steps_left = (horizon - clock).clamp(min=1)
        countdown = self.detail * bumps(steps_left.log2() / 2 - 4, 1)[:, :NUM_TICKS]
        clocks = torch.stack([discount, clock / horizon], -1)
        return torch.cat([countdown, self.lead(so_far, risk, discount), clocks], -1).float()

    def lead(self, so_far: Tensor, risk: Tensor, discount: Tensor) -> Tensor:
        """How much risk is affordable depends on the lead over v.

        Pires et al. 2025, arxiv.org/abs/2501.13028.
        """
        lead = (so_far - risk[:, 0]) / discount.clamp(min=1e-9) / (self.return_std or math.inf)
        # Finest near zero, and as high as the episode is averse: at k = 0, v does not matter.
        return bumps((self.detail * LEAD_ZOOM * lead).asinh(), 4) * risk[:, 1:2].log1p() / 3


def bumps(x: Tensor, blur: float) -> Tensor:
    """[N] as overlapping bumps from -4 to 4. From one bare number, a network learns slowly."""
    distances = 3 * x.clamp(-4, 4)[:, None] - torch.arange(-12, NUM_BUMPS - 12)
    return (distances.square() / -blur).clamp(min=math.log(1e-6)).exp()  # subnormals would be slow
