"""Rare outcomes that come at exactly their rate, so that a test measures bias and not luck."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmark.envs.batched import Many, Rules


class Deck(Rules):
    """After `delay` empty steps, each episode draws from a shuffled deck with one `payout`."""

    length = 99
    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, payout, odds, delay=0):
        self.cards, self.delay, self.left = np.eye(odds)[0] * payout, delay, np.zeros(0)

    def start(self, count, rng):
        return np.zeros((count, 0))

    def move(self, t, states, actions, rng):
        ends, rewards = t == self.delay, np.zeros(len(t))
        while len(self.left) < ends.sum():
            self.left = np.append(self.left, rng.permutation(self.cards))
        rewards[ends], self.left = np.split(self.left, [ends.sum()])
        return states, rewards, ends


gym.register(
    "Deck-v0", vector_entry_point=lambda num_envs, **kwargs: Many(Deck, num_envs, 99, **kwargs)
)
