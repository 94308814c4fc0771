"""The exact best mean of a Gamble under a CVaR limit, over all policies that see the return so far.

CVaR(G) >= c holds when v - E[(v - G)+] / alpha >= c for some v, and the best v is a value that G
can take. For a fixed v, both that and the mean are linear in how often each action is taken at each
(round, return so far). So the optimum is the best of one linear programme for each v.
"""

import numpy as np
from scipy.optimize import linprog

from benchmark.envs.exact import Gamble


def occupancy_model(gamble: Gamble, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flow conservation [states, moves], the possible returns, and each move's chance of ending in
    each of them.
    """
    moves: list[tuple[int, float, int]] = []  # round, return so far, action
    # State -> (move, probability).
    arrivals: dict[tuple[int, float], list[tuple[int, float]]] = {(0, 0.0): []}
    for t, actions in enumerate(gamble.rounds):
        for so_far in [so_far for step, so_far in arrivals if step == t]:
            for action, outcomes in enumerate(actions):
                for probability, reward in outcomes:
                    state = (t + 1, round(so_far + gamma**t * reward, 9))
                    arrivals.setdefault(state, []).append((len(moves), probability))
                moves.append((t, so_far, action))

    inflow, outflow = np.zeros((2, len(arrivals), len(moves)))
    for row, (state, sources) in enumerate(arrivals.items()):
        for move, probability in sources:
            inflow[row, move] += probability
        outflow[row] = [move[:2] == state for move in moves]
    final = np.array([t == len(gamble.rounds) for t, _ in arrivals])
    returns = np.array([so_far for _, so_far in arrivals])
    return (outflow - inflow)[~final], returns[final], inflow[final]


def best_mean(gamble: Gamble, alpha: float, limit: float, gamma: float = 1.0) -> float | None:
    """The highest mean discounted return with CVaR at or above the limit, or None if no policy
    meets it.
    """
    flow, returns, endings = occupancy_model(gamble, gamma)
    start = np.eye(len(flow))[0]
    means = []
    for v in returns[returns >= limit]:
        shortfall = (v - returns).clip(min=0) @ endings / alpha
        solution = linprog(
            -returns @ endings, A_ub=[shortfall], b_ub=[v - limit], A_eq=flow, b_eq=start
        )
        if solution.success:
            means.append(-float(solution.fun))
    return max(means, default=None)
