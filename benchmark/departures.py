"""What each departure from textbook PPO buys, when it alone is off: python -m benchmark.departures

Each is measured on the tuning tasks to which it applies, with seeds that judge nothing else.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from benchmark.measure import train_quietly
from benchmark.storage import RESULTS, add_to_suite, read_suite, script_hash
from distppo_tools.experiments import statistics

SEEDS = range(101, 106)


class Task(NamedTuple):
    settings: dict
    score: Callable[[dict], float]  # of the final evaluation; 1 is good


def by_return(env_id: str, steps: float, random: float, good: float, **settings: object) -> Task:
    given = dict(env_id=env_id, total_timesteps=steps, **settings)
    return Task(given, lambda result: (result["mean"] - random) / (good - random))


def by_tail(name: str, steps: float, cvar: float, **settings: object) -> Task:
    """1 less the relative error of the predicted CVaR. The actions do not matter in these tasks."""
    given = dict(env_id=f"benchmark.envs:{name}-v0", total_timesteps=steps, gamma=1.0, **settings)
    return Task(given, lambda result: max(0, 1 - abs(result["predicted_cvar"] / cvar - 1)))


# Evaluated without the ruin, the return is the share of bets, and the best share is 0.
RARE_RUIN: dict = dict(core="none", num_envs=32, update_epochs=4, eval_env_kwargs={"odds": 1e18})
TASKS = {
    "Acrobot": by_return("Acrobot-v1", 5e4, -500, -80),
    "LunarLander": by_return("LunarLander-v3", 6e4, -180, 250),
    "RepeatPrevious": by_return("popgym:popgym-RepeatPreviousEasy-v0", 5e4, -0.5, 1),
    "Switch": by_return(
        "benchmark.envs:Switch-v0", 4e4, 0.25, 1, num_envs=16, eval_env_kwargs={"after": 0}
    ),
    "RareRuin": by_return("benchmark.envs:RareRuin-v0", 1e5, 1, 0, **RARE_RUIN),
    "Hopper": by_return("Hopper-v5", 1e5, 15, 1500),
    "HalfCheetah": by_return("HalfCheetah-v5", 6e4, -280, 1500),
    "InvertedDoublePendulum": by_return("InvertedDoublePendulum-v5", 1e5, 50, 9350),
    "MountainCar": by_return("MountainCarContinuous-v0", 2e5, -33, 95, noise_correlation=0.97),
    "RareOutcome": by_tail("RareOutcome", 6e4, -39.2, native_envs=True, core="none"),
    "Noise": by_tail("Noise", 6e4, -2.063 * 100**0.5, env_kwargs={"length": 100}),
}  # fmt: skip
DISCRETE = ("Acrobot", "LunarLander", "RepeatPrevious")
CONTROL = ("Hopper", "HalfCheetah", "InvertedDoublePendulum")
TAILS = ("RareOutcome", "Noise")


class Departure(NamedTuple):
    off: dict  # the settings that turn it off
    tasks: tuple[str, ...]


DEPARTURES = {
    "novelty": Departure({"novelty_coef": 0.0}, DISCRETE + CONTROL),
    "bounds": Departure({"bounds_coef": 0.0}, (*CONTROL, "MountainCar")),
    "settle": Departure({"settle_observations": 1.0}, CONTROL),
    "barrier": Departure({"barrier_coef": 0.0}, ("Switch",)),
    "anneal": Departure({"anneal_ent": False}, (*DISCRETE, *CONTROL, "Switch")),
    "advantage memory": Departure({"advantage_memory": 1}, (*DISCRETE, "RareRuin")),
    "tail": Departure({"tail_coef": 0.0}, (*TAILS, "LunarLander")),
    "std decay": Departure({"std_decay": 0.0}, CONTROL),
    "horizon": Departure({"gamma": 0.99, "gae_lambda": 0.95}, CONTROL),
    "short runs": Departure({"num_envs": 32, "update_epochs": 4}, DISCRETE + CONTROL),
}


def run(name: str, task: str, seed: int, results: Path = RESULTS) -> None:
    """One run with a departure off, or with `defaults`. It is skipped if this code has done it."""
    path = results / "departures.jsonl"
    record = {"name": f"{name}, {task}, {seed}", "script_hash": script_hash("quantile")}
    if not record.items() <= read_suite(path).get(record["name"], {}).items():
        settings = TASKS[task].settings | (DEPARTURES[name].off if name in DEPARTURES else {})
        result = train_quietly("quantile", **settings, seed=seed, eval_episodes=32)["eval"]
        add_to_suite(path, record | {"score": TASKS[task].score(result)})


def gain(name: str, tasks: tuple[str, ...], results: Path = RESULTS) -> statistics.Estimate:
    """In points: the defaults less the run without it, seed by seed and averaged over the tasks."""
    runs = read_suite(results / "departures.jsonl")
    on, off = (
        np.array([[runs[f"{arm}, {task}, {seed}"]["score"] for task in tasks] for seed in SEEDS])
        for arm in ("defaults", name)
    )
    return statistics.mean(100 * (on - off).mean(1))


def main(results: Path = RESULTS) -> None:
    """Run what has no current result, and print each gain.

    Args:
        results: where departures.jsonl goes
    """
    for name, departure in DEPARTURES.items():
        for arm in ("defaults", name):
            for task in departure.tasks:
                for seed in SEEDS:
                    run(arm, task, seed, results)
        print(name, "{:+.0f} ({:+.0f} to {:+.0f})".format(*gain(name, departure.tasks, results)))


if __name__ == "__main__":
    tyro.cli(main)
