"""Two ways to tell an action what it did to the tail: the shortfall, and in long episodes the
surprise.

The shortfall (v - G)+ is exact, but in a long episode one action hardly moves it, and its advantage
is mostly noise. The return's variance is the sum of the steps' squared surprises, so a penalty on
those teaches caution at every step. That is only a proxy for the tail, and cannot learn to be bold
when ahead. So only long episodes use it.
"""

import math

import numpy as np
from numpy import ndarray as Array

from ..interface import Script

# With a longer trace, the noise of rare outcomes would hide the tail's advantage.
POLICY_LAMBDA = 0.3
# Times alpha, added to the predicted chance of a shortfall: a critic cannot see the farthest tail.
LEAST_SLOPE = 0.25
LEAST_DISCOUNT = 0.05  # so that a late step's advantage is magnified 20 times at most
# Beside a weak signal the critic's errors are large, and a longer trace cancels them.
LONG_LAMBDA = 0.8
PRIZE = 4  # std of the surprises, which ordinary noise seldom exceeds


def tail_advantages(
    script: Script, needed: Array, discount: Array, predicted: tuple[Array, Array], done: Array
) -> tuple[Array, Array]:
    """How much each action lowered the shortfall E[(v - G)+], [T, N], and the predicted chance that
    G < v.

    `needed` is v less the discounted return so far, and `discount` is gamma^t, both [T + 1, N].
    """
    values, probs = predicted
    # v - G, for each value that the critic allows
    gaps = needed[..., None] - discount[..., None] * values
    final = needed[1:].clip(min=0) * done  # the true shortfall, where an episode ends
    shortfall = script.gae(
        final, np.vecdot(gaps.clip(min=0), probs), done, done, 1.0, POLICY_LAMBDA
    )
    # Like ordinary advantages, seen from their own step.
    shortfall = shortfall / discount[:-1].clip(min=LEAST_DISCOUNT)
    return -shortfall, np.vecdot(gaps > 0, probs)


def surprise_penalty(surprises: Array, aversion: Array, return_std: float) -> Array:
    """beta / 2 times the square of each surprise r + gamma V' - V, with beta = k^(1/3) / std.

    For normal returns, a CVaR at 0.05 has beta = 2.06 / std, or k = 9. Beyond one std of the
    return, a loss counts linearly, or a few outliers would be all of the gradient. A gain far
    beyond the usual surprise is a prize, and adds nothing more. Otherwise an averse policy would
    shun a goal that it has just found.
    """
    z = surprises / (return_std or math.inf)
    z = z.clip(max=PRIZE * z.std())
    return np.cbrt(aversion) * return_std * np.where(z > -1, z**2 / 2, -z - 1 / 2)
