"""Tasks in which a higher mean costs a worse tail."""

import numpy as np
from gymnasium import spaces
from numpy import ndarray as Array

from benchmark.envs.batched import Rules


def numbers(count: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (count,))


class Coin(Rules):
    """Each step's luck is one toss, won with a fixed probability. benchmark.dynamic solves such
    tasks exactly.
    """

    chance: float
    first_state: tuple[float, ...]

    def toss(self, states: Array, actions: Array, won: Array) -> tuple[Array, Array, Array]:
        raise NotImplementedError

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return np.tile(self.first_state, (count, 1))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        return self.toss(states, actions, rng.random(len(t)) < self.chance)


class FaintEdge(Coin):
    """On each of 60 days, hold 0 to 4 units.

    All gain 11 or all lose 10, at even odds. The observation is the day.
    """

    length, chance, first_state = 60, 0.5, ()
    observation_space, action_space = numbers(1), spaces.Discrete(5)

    def toss(self, states: Array, actions: Array, won: Array) -> tuple[Array, Array, Array]:
        return states, actions * np.where(won, 11.0, -10.0), np.zeros_like(won)


class Betting(Coin):
    """Mead et al. 2025: 16 tokens and six rounds.

    Stake some eighths, won four times in five, up to a total of 256.
    """

    length, chance, first_state = 6, 0.8, (16.0,)
    observation_space, action_space = numbers(2), spaces.Discrete(9)

    def toss(self, states: Array, actions: Array, won: Array) -> tuple[Array, Array, Array]:
        tokens = states[:, 0]
        gains = np.minimum(tokens * actions / 8, 256 - tokens) * np.where(won, 1, -1)
        return (tokens + gains)[:, None], gains, (tokens + gains) % 256 == 0


class Newsvendor(Rules):
    """On each of 10 days, stock 0 to 20 units at a cost of 2, and sell them at 3 up to a random
    demand of mean 10.
    """

    length = 10
    observation_space, action_space = numbers(1), spaces.Box(0, 20, (1,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return np.zeros((count, 0))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        stock = actions[:, 0]
        return (
            states,
            3 * np.minimum(stock, rng.exponential(10, len(t))) - 2 * stock,
            np.zeros(len(t), bool),
        )


class Machine(Coin):
    """On each of 20 days, rest, which removes all wear, or run at load 1 or 2, which earns that and
    adds it as wear.

    One day in ten brings a shock, which costs a quarter of the squared wear. A state is the wear.
    """

    length, chance, first_state = 20, 0.1, (0.0,)
    observation_space, action_space = numbers(2), spaces.Discrete(3)

    def toss(self, states: Array, actions: Array, won: Array) -> tuple[Array, Array, Array]:
        wear = (states[:, 0] + actions) * (actions > 0)
        return wear[:, None], actions - won * wear**2 / 4, np.zeros_like(won)


class Hedge(Rules):
    """On each of 20 days, hedge a share h of an exposure.

    The day pays 0.1 h + (1 - h) X, with X ~ N(0.5, 2^2).
    """

    length = 20
    observation_space, action_space = numbers(1), spaces.Box(0, 1, (1,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return np.zeros((count, 0))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        hedged = actions[:, 0]
        return (
            states,
            0.1 * hedged + (1 - hedged) * rng.normal(0.5, 2, len(t)),
            np.zeros(len(t), bool),
        )


class Portfolio(Rules):
    """On each of 12 days, hold 0 to 1 units of two assets.

    One pays N(0.3, 1); the other 0.5, or -5 one day in 20.
    """

    length = 12
    observation_space, action_space = numbers(1), spaces.Box(0, 1, (2,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return np.zeros((count, 0))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        payouts = np.column_stack(
            [rng.normal(0.3, 1, len(t)), np.where(rng.random(len(t)) < 0.05, -5, 0.5)]
        )
        return states, np.vecdot(actions, payouts), np.zeros(len(t), bool)


class Forecast(Rules):
    """The first of 9 days shows whether the season is stormy, as half are. On each later one, stay
    in port or sail.

    Sailing pays 1 in a calm season, or -2 one day in 20; in a stormy one 1.5, or -4 one day in 5.
    """

    length = 9
    observation_space, action_space = numbers(2), spaces.Discrete(2)

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.choice([-1.0, 1.0], (count, 1))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        luck = rng.random(len(t))
        catch = np.where(
            states[:, 0] > 0, np.where(luck < 0.2, -4, 1.5), np.where(luck < 0.05, -2, 1)
        )
        return states, catch * actions * (t > 0), np.zeros(len(t), bool)

    def observe(self, t: Array, states: Array) -> Array:
        return np.column_stack([t, states[:, 0] * (t == 0)]).astype(np.float32)
