"""Importing this package registers its environments: use them as `--env-id
benchmark.envs:Venture-v0`.
"""

from collections.abc import Callable
from functools import partial

import gymnasium as gym

from benchmark.envs import batched, exact, long, memory, risky, variants


def register(name: str, entry_point: str | Callable, **options: object) -> None:
    """In our namespace, where the scripts look first, and under the bare id if that is free: Atari
    has a Venture-v0.
    """
    add: Callable = gym.register
    add(f"benchmark/{name}-v0", entry_point, **options)
    if f"{name}-v0" not in gym.registry:
        add(f"{name}-v0", entry_point, **options)


def make_vector(
    gamble: Callable[..., exact.Gamble], num_envs: int, **kwargs: object
) -> gym.vector.VectorEnv:
    return exact.GambleVector(gamble(**kwargs), num_envs)


for module, names in {
    exact: ["Endless", "Noise", "Switch", "RareRuin"],
    memory: ["DelayedCue", "Bandit"],
    variants: ["CartPoleNoVel"],
}.items():
    for name in names:
        register(name, f"{module.__name__}:{name}")

register("SparsePendulum", variants.SparsePendulum, max_episode_steps=200)
register(
    "NoisyCartPole",
    variants.NoisyCartPole,
    vector_entry_point=variants.NoisyCartPoleVector,
    max_episode_steps=500,
)
register("CartPoleCents", variants.ScaledReward, kwargs={"scale": 100})

for gamble in (exact.OneBet, exact.Venture, exact.HiddenLuck, exact.RareOutcome):
    entry_point = f"{exact.__name__}:{gamble.__name__}"
    register(gamble.__name__, entry_point, vector_entry_point=partial(make_vector, gamble))

for rules in (
    *(risky.FaintEdge, risky.Betting, risky.Newsvendor, risky.Machine, risky.Hedge),
    *(risky.Portfolio, risky.Forecast, long.Trade, long.Insure, long.Carry, memory.FirstSign),
    *(long.Dive, long.Harvest),
):
    one, many = partial(batched.One, rules), partial(batched.Many, rules)
    register(rules.__name__, one, vector_entry_point=many, max_episode_steps=rules.length)
