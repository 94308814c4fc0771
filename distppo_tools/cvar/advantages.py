"""What an action did to the tail: to the shortfall, and to the surprise of its step.

The shortfall (v - G)+ is exact, and sees one large loss. But where many small losses add up, one
action hardly moves it, and its advantage is mostly noise. There the return's variance stands in
for the tail. It is the sum of the steps' squared surprises, and an action shows in its own at once.
"""

import math

import numpy as np
from numpy import ndarray as Array

from ..interface import Script
from .settings import CvarSettings


def tail_advantages(
    script: Script,
    needed: Array,
    discount: Array,
    predicted: tuple[Array, Array],
    done: Array,
    lam: float = CvarSettings.shortfall_lambda,
) -> tuple[Array, Array]:
    """How much each action lowered E[(v - G)+], [T, N], and the predicted chance that G < v.

    `needed` is v less the discounted return so far, and `discount` is gamma^t, both [T + 1, N].
    """
    values, probs = predicted
    gaps = needed[..., None] - discount[..., None] * values  # v - G, for each predicted value
    expected = np.vecdot(gaps.clip(min=0), probs)
    final = needed[1:].clip(min=0) * done  # the true shortfall, where an episode ends
    rise = script.gae(final, expected, done, done, 1.0, lam)
    # Like ordinary advantages, each is seen from its own step.
    return -rise / discount[:-1].clip(min=1e-9), np.vecdot(gaps > 0, probs)


def surprise_penalty(surprises: Array, aversion: Array, return_std: float, prize: float) -> Array:
    """beta / 2 times the square of each surprise r + gamma V' - V, with beta = k^(1/3) / std.

    For normal returns, a CVaR at 0.05 has beta = 2.06 / std, or k = 9.
    """
    z = surprises / (return_std or math.inf)
    # Or an averse policy would shun a goal that it has just found.
    z = z.clip(max=prize * z.std())
    # Beyond one std a loss counts linearly, or a few outliers would be all of the gradient.
    penalty = np.where(z > -1, z**2 / 2, -z - 1 / 2)
    return np.cbrt(aversion) * return_std * penalty
