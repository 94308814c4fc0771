"""Risky tasks that are too long to solve exactly. Each has a simple rule to beat."""

import numpy as np
from gymnasium import spaces
from numpy import ndarray as Array

from benchmark.envs.batched import Rules
from benchmark.envs.risky import numbers


class Long(Rules):
    """The observation is the state, without the day."""

    def observe(self, t: Array, states: Array) -> Array:
        return states.astype(np.float32)

    def simple_rule(self, observations: Array) -> Array:
        raise NotImplementedError


class Trade(Long):
    """On each of 200 days, hold a position of up to 10,000, long or short. Changing it costs 0.05%
    of the change.

    A day's return is 0.12% of a slow signal, plus Student's t noise whose std is 0.8%, or 2.5%
    while the market is volatile. A state is the signal, whether the market is volatile, and the
    position.
    """

    length = 200
    observation_space, action_space = numbers(3), spaces.Box(-1, 1, (1,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return np.column_stack([rng.normal(size=count), np.zeros((count, 2))])

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        signal, volatile, held = states.T
        position = actions[:, 0]
        noise = rng.standard_t(3, len(t)) / np.sqrt(3) * np.where(volatile, 0.025, 0.008)
        rewards = 10_000 * (position * (0.0012 * signal + noise) - 0.0005 * abs(position - held))
        signal = 0.95 * signal + 0.312 * rng.normal(size=len(t))
        volatile = rng.random(len(t)) < np.where(volatile, 0.9, 0.025)
        return np.column_stack([signal, volatile, position]), rewards, np.zeros(len(t), bool)

    def simple_rule(self, observations: Array) -> Array:
        """Follow the signal, with a tenth of the position while the market is volatile."""
        signal, volatile, _ = observations.T
        return (signal.clip(-1, 1) * np.where(volatile, 0.1, 1))[:, None]


class Insure(Long):
    """On each of 120 days, insure none, a third or all of one risk, for that share of a premium of
    1.

    A claim costs 30 for the whole risk. It comes one day in 50 on average, and more often the
    higher the risk's score, which is the state.
    """

    length = 120
    observation_space, action_space = numbers(1), spaces.Discrete(3)

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.normal(size=(count, 1))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        claims = rng.random(len(t)) < 0.02 * np.exp(0.8 * states[:, 0] - 0.32)
        return (
            self.start(len(t), rng),
            np.array([0, 1 / 3, 1])[actions] * (1 - 30 * claims),
            np.zeros(len(t), bool),
        )

    def simple_rule(self, observations: Array) -> Array:
        """Insure all of a low risk, a third of an ordinary one, and none of a high one."""
        return 2 - np.digitize(observations[:, 0], [-0.5, 0.5])


class Carry(Long):
    """On each of 150 days, hold 0 to 1 of a position that pays N(0.3, 1), and loses 15 more in a
    crash.

    A crash comes one day in 100 on average, and more often under stress. Stress moves slowly, and
    is seen through noise as large as itself. A state is the stress and what is seen of it.
    """

    length = 150
    observation_space, action_space = numbers(1), spaces.Box(0, 1, (1,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.normal(size=(count, 2)).cumsum(1)

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        crashes = rng.random(len(t)) < 0.01 * np.exp(states[:, 0] - 0.5)
        rewards = actions[:, 0] * (rng.normal(0.3, 1, len(t)) - 15 * crashes)
        stress = 0.95 * states[:, 0] + 0.312 * rng.normal(size=len(t))
        return (
            np.column_stack([stress, stress + rng.normal(size=len(t))]),
            rewards,
            np.zeros(len(t), bool),
        )

    def observe(self, t: Array, states: Array) -> Array:
        return states[:, 1:].astype(np.float32)

    def simple_rule(self, observations: Array) -> Array:
        """Hold less the more stress is seen."""
        return (0.35 - 0.25 * observations).clip(0, 1)


class Dive(Long):
    """On each of 40 days, dive to a depth from 0 to 1, and earn that much.

    An accident costs 30. Its chance is 0.4% times the squared depth, and higher in a rough sea,
    which is the state.
    """

    length = 40
    observation_space, action_space = numbers(1), spaces.Box(0, 1, (1,))

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.normal(size=(count, 1))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        depth = actions[:, 0]
        accidents = rng.random(len(t)) < 0.004 * depth**2 * np.exp(states[:, 0])
        return self.start(len(t), rng), depth - 30 * accidents, np.zeros(len(t), bool)

    def simple_rule(self, observations: Array) -> Array:
        """Stay shallower the rougher the sea is."""
        return (0.4 - 0.3 * observations).clip(0, 1)


class Harvest(Long):
    """On each of 160 days, work 0 to 3 plots.

    All pay the same: 0.1, plus a tenth of the forecast, which is the state, plus N(0, 1).
    """

    length = 160
    observation_space, action_space = numbers(1), spaces.Discrete(4)

    def start(self, count: int, rng: np.random.Generator) -> Array:
        return rng.normal(size=(count, 1))

    def move(
        self, t: Array, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        rewards = actions * rng.normal(0.1 + 0.1 * states[:, 0])
        return self.start(len(t), rng), rewards, np.zeros(len(t), bool)

    def simple_rule(self, observations: Array) -> Array:
        """Work one plot after an ordinary forecast, and two after a good one."""
        return np.digitize(observations[:, 0], [-0.5, 1])
