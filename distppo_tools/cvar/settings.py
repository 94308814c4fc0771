"""The constants of the method. `--cvar-options '{"max_aversion": 100}'` changes any of them.

The verdict's are not among them: what "met" means is not for a run to choose.
"""

import json
import math
from dataclasses import dataclass, fields

from ..interface import Script


@dataclass(frozen=True)
class CvarSettings:
    # What the policy follows
    shortfall_lambda: float = 0.3
    """of the policy's advantages under the shortfall; a longer trace would bury it in noise"""
    surprise_lambda: float = 0.8
    """and under the surprise, where a weak signal needs a trace that cancels the critics' errors"""
    least_slope: float = 0.25
    """times alpha, added to the predicted chance of a shortfall: no critic sees
    the farthest tail
    """
    surprise_from: float = 80
    """in episodes of more steps, the surprise begins to take the shortfall's place"""
    surprise_span: float = 120
    """its weight rises to 1 over so many further steps"""
    prize: float = 4
    """a gain of more std of the surprises is a prize, and is penalised no further"""
    gradient_steps: float = 4000
    """a run that would have fewer gets more minibatches, up to 16"""

    # Exploration
    narrowing_share: float = 0.1
    """the actions' noise falls in this last share of the run; a quiet policy stops learning"""
    entropy_coef: float = 0.02
    """for discrete actions, beside --ent-coef: the first cautious policy is seldom the best"""
    entropy_floor: float = 0.3
    """for discrete actions: a policy with less entropy gets a bonus of this weight; it fades"""
    last_action_decay: float = 0.2
    """share of the last action's weights that fades in each update, so that no habit locks in"""

    # The pairs (v, k) that training draws
    steered_share: float = 0.5
    """of the episodes; these play the pair that is steered to the limit"""
    alike_share: float = 0.35
    """of the others, under a limit; these share the steered v, so that
    selection can vary k alone
    """
    near_share: float = 0.7
    """of the rest, under a limit; their v lies just above it, and the others' among low returns"""
    headroom: float = 0.7
    """the best v lies up to so many std of the return above the limit"""
    neutral_share: float = 0.1
    """of the episodes that are not steered; these have k = 0. A frontier has four times as many"""
    drawn_aversion: float = 100
    """the highest k of the other episodes; stricter ones teach little of the task"""
    jitter: float = 0.1
    """noise on the steered v, in spreads of the tail, so that the network learns its neighbours"""
    aversion_jitter: float = 0.25
    """the same on the steered log k"""

    # Steering
    max_aversion: float = 1000
    """the highest k, at which the mean does little but break ties"""
    first_aversion: float = 10
    """the steered k starts here; from 0, caution would come when exploration has ended"""
    aversion_pace: float = 0.5
    """of log k, for each renewal of the recent episodes; faster, it would follow their noise"""
    threshold_pace: float = 0.2
    """the same for v"""
    least_spread: float = 0.01
    """of the tail, in std of the return, so that a policy with a sure return can be steered"""

    # Selection
    selection_cost: float = 2
    """the selection plays at most this many times the steps of training; native forms play more"""
    selection_episodes: float = 200_000
    """and at most so many episodes, since the checkpoint keeps every return"""
    selection_rounds: float = 6
    """each round gives more episodes to the pairs that may be the best"""
    selection_pairs: float = 24
    """candidates in the first round, at most"""


MAY_BE_OFF = {"shortfall_lambda", "surprise_lambda", "least_slope", "gradient_steps", "jitter"}
MAY_BE_OFF |= {"last_action_decay", "entropy_coef", "surprise_from", "aversion_jitter"}
MAY_BE_OFF |= {"alike_share", "near_share", "neutral_share", "entropy_floor"}


def read_settings(script: Script, options: str) -> CvarSettings:
    given = json.loads(options)
    names = [field.name for field in fields(CvarSettings)]
    for name, value in given.items():
        script.require(name in names, f"--cvar-options has no {name}, but {', '.join(names)}")
        highest = 1 if name.endswith(("_share", "_lambda", "_decay")) else math.inf
        fits = isinstance(value, int | float) and 0 <= value <= highest and value < math.inf
        lowest = "from 0" if name in MAY_BE_OFF else "above 0"
        problem = f"--cvar-options: {name} must be a number {lowest}, up to {highest}"
        script.require(fits and (value > 0 or name in MAY_BE_OFF), f"{problem}; got {value!r}")
    return CvarSettings(**given)
