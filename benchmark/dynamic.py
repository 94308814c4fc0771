"""The exact best mean under a CVaR limit, by dynamic programming, for tasks too large for
benchmark.linear.

For a threshold v and an aversion k, one backward pass over (step, state, return so far) gives the
most that any policy makes of G - k (v - G)+. Call that J(v, k). By duality, the best mean under a
limit c is the maximum over v of the minimum over k of J(v, k) + k alpha (v - c). The best v is a
value that G can take.
"""

import math
from itertools import product

import numpy as np
from numpy import ndarray as Array
from scipy.optimize import minimize_scalar

from benchmark.envs.risky import Coin


class Tree:
    """Every (state, return so far) that a task can reach at each step, and where each action and
    toss lead from it.
    """

    def __init__(self, task: Coin) -> None:
        self.chances = np.array([1 - task.chance, task.chance])
        # For each step: [nodes, state size + 1].
        self.nodes = [np.array([[*task.first_state, 0.0]])]
        self.leads = []  # for each step: [actions, 2, nodes]
        for _ in range(task.length):
            states, so_far = self.nodes[-1][:, :-1], self.nodes[-1][:, -1]
            reached = []
            for action, won in product(range(int(task.action_space.n)), (False, True)):  # type: ignore[attr-defined]
                after, rewards, _ = task.toss(
                    states, np.full(len(states), action), np.full(len(states), won)
                )
                reached.append(np.column_stack([after, so_far + rewards]))
            nodes, leads = np.unique(np.vstack(reached).round(9), axis=0, return_inverse=True)
            self.nodes.append(nodes)
            self.leads.append(leads.reshape(-1, 2, len(states)))
        self.returns = self.nodes[-1][:, -1]

    def most(self, worth: Array) -> float:
        """The highest expectation of something that is worth so much at each final node."""
        for leads in reversed(self.leads):
            worth = (self.chances @ worth[leads]).max(0)
        return float(worth[0])

    def best_mean(self, alpha: float, limit: float) -> float | None:
        """The highest mean with a CVaR at or above the limit, or None if no policy meets it."""

        def mean_at(v: float) -> float:
            slack = alpha * (v - limit) - (v - self.returns).clip(min=0)
            if self.most(slack) < -1e-9:
                return -math.inf
            dual = minimize_scalar(
                lambda x: self.most(self.returns + math.expm1(x) * slack), bounds=(0, 12)
            )
            return float(dual.fun)

        # The mean at v is not concave, so search a grid of the possible returns, then finer ones
        # around the best.
        candidates = np.unique(self.returns[self.returns >= limit])
        if not len(candidates):
            return None
        best = -math.inf
        places: Array | list[int] = np.unique(np.geomspace(1, len(candidates), 60).astype(int) - 1)
        while len(places):
            means = [mean_at(candidates[place]) for place in places]
            index, best = int(np.argmax(means)), max(best, *means)
            low, high = places[max(0, index - 1)], places[min(len(places) - 1, index + 1)]
            places = np.unique(np.linspace(low, high, 11).astype(int)) if high - low > 2 else []
        return best if best > -math.inf else None
