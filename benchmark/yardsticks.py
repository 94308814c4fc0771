"""The exact frontiers, best constant actions and simple rules of the docs: python -m
benchmark.yardsticks
"""

from itertools import product

import numpy as np

from benchmark.dynamic import Tree
from benchmark.envs import exact, long, risky
from benchmark.envs.batched import Many, Rules
from benchmark.linear import best_mean
from benchmark.storage import RESULTS, save
from benchmark.suites import FAINT_LIMITS, MACHINE_LIMIT, RISKS
from distppo_quantile import sample_cvar


def best_constant(rules: type[Rules], count: int = 20_000) -> float:
    """The best mean of one Box action at every step that meets the task's limit, from a grid of
    about 400.
    """
    alpha, _, (limit,) = RISKS[rules.__name__]
    envs = Many(rules, count, rules.length)
    low, high = envs.single_action_space.low, envs.single_action_space.high  # type: ignore[attr-defined]
    means = []
    for action in product(*np.linspace(low, high, round(400 ** (1 / len(low))) + 1).T):
        envs.reset(seed=0)
        returns = np.sum(
            [envs.step(np.tile(action, (count, 1)))[1] for _ in range(rules.length)], 0
        )
        means += [returns.mean()] * (sample_cvar(returns, alpha)[0] >= limit)
    return float(max(means))


def simple_rule(rules: type[long.Long], count: int = 20_000) -> dict[str, float]:
    alpha, *_ = RISKS[rules.__name__]
    envs, returns = Many(rules, count, rules.length), np.zeros(count)
    observations, _ = envs.reset(seed=0)
    for _ in range(rules.length):
        observations, rewards, *_ = envs.step(rules().simple_rule(observations))
        returns += rewards
    return {"mean": float(returns.mean()), "cvar": sample_cvar(returns, alpha)[0]}


def main() -> None:
    frontiers = {
        "Venture": [
            (c, best_mean(exact.Venture(), 0.2, c)) for c in np.arange(-4, 6.1, 0.5).tolist()
        ]
    }
    tasks: list[tuple[risky.Coin, float, list[float]]] = [
        (risky.FaintEdge(), 0.05, sorted([-550, -400, -70, -20, *FAINT_LIMITS])),
        (risky.Betting(), 0.2, [-16, -8, -3, 0, 3, 6]),
        (risky.Machine(), 0.05, [MACHINE_LIMIT]),
    ]
    for task, alpha, limits in tasks:
        tree = Tree(task)
        frontiers[type(task).__name__] = [(limit, tree.best_mean(alpha, limit)) for limit in limits]
    constants = {
        rules.__name__: best_constant(rules)
        for rules in (risky.Newsvendor, risky.Hedge, risky.Portfolio)
    }
    simple = {rules.__name__: simple_rule(rules) for rules in long.Long.__subclasses__()}
    save(
        RESULTS / "yardsticks.json",
        {"frontiers": frontiers, "constants": constants, "rules": simple},
    )


if __name__ == "__main__":
    main()
