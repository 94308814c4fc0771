"""The exact solvers behind the CVaR tables."""

import numpy as np
import pytest

from benchmark.dynamic import Tree
from benchmark.envs.exact import HiddenLuck, OneBet, Venture
from benchmark.envs.risky import Betting, Coin, numbers
from benchmark.linear import best_mean


@pytest.mark.parametrize(
    ("limit", "mean"), [(-9, 10.2), (-2, 9.547), (0, 8.458), (3, 7.157), (5, 6.386), (6, 6)]
)
def test_the_exact_optima_of_venture(limit, mean):
    assert best_mean(Venture(), 0.2, limit) == pytest.approx(mean, abs=1e-3)


def test_the_exact_optima_of_the_small_gambles():
    assert best_mean(OneBet(), 0.1, -1.2) == pytest.approx(0.8 * 1 + 0.2 * 1.7)
    assert best_mean(OneBet(), 0.1, 2) is best_mean(HiddenLuck(), 0.25, 0.76) is None
    assert best_mean(HiddenLuck(), 0.25, 0.75) == pytest.approx(1.3125)
    assert best_mean(Venture(3), 0.2, -99, gamma=0.9) == pytest.approx(1.7 * (1 + 0.9 + 0.81))


def test_the_two_exact_solvers_agree():
    class Bets(Coin):
        length, chance, first_state = 6, 0.9, ()
        observation_space, action_space = numbers(1), Venture().action_space

        def toss(self, states, actions, won):
            return states, np.where(actions, np.where(won, 3.0, -10.0), 1.0), np.zeros_like(won)

    tree = Tree(Bets())
    for limit in (-9, -2, 0, 3, 5, 7):
        assert tree.best_mean(0.2, limit) == pytest.approx(
            best_mean(Venture(), 0.2, limit), abs=1e-3
        )


def test_the_bettors_best_mean_by_hand():
    """With two rounds left, staking all is best: 16 * 1.6 ** 2 - 16."""
    short = type("Short", (Betting,), {"length": 2})
    assert Tree(short()).best_mean(0.2, -16) == pytest.approx(24.96, abs=1e-3)
