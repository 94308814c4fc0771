"""How far a critic is from the exact values of its own policy, in a task that lists its
transitions.
"""

from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy import ndarray as Array

from distppo_tools.policy import Policy


def solve(transitions: dict, probs: Array, start: Array, gamma: float) -> tuple[Array, Array]:
    """Each state's value, and its share of the discounted visits.

    `transitions` is a toy-text task's P.
    """
    moves, rewards = np.zeros((len(probs), len(probs))), np.zeros(len(probs))
    for (state, action), share in np.ndenumerate(probs):
        for chance, following, reward, terminated in transitions[state][action]:
            rewards[state] += share * chance * reward
            moves[state, following] += share * chance * (not terminated)
    visits = np.linalg.inv(np.eye(len(probs)) - gamma * moves)
    return visits @ rewards, start @ visits / (start @ visits).sum()


def value_errors(policy: Policy) -> dict[str, float]:
    """For a scalar critic without a core: the mean error and the root mean square error over the
    visited states.
    """
    args = policy.agent.args
    env = cast(FrozenLakeEnv, gym.make(args.env_id).unwrapped)
    predicted, probs = [], []
    for state in env.P:
        policy.reset()
        policy.act(state)
        predicted.append(policy.predict())
        probs.append(policy.probabilities())
    exact, weights = solve(env.P, np.array(probs), env.initial_state_distrib, args.gamma)
    errors = np.array(predicted) - exact
    return {"value_bias": weights @ errors, "value_error": np.sqrt(weights @ errors**2)}
