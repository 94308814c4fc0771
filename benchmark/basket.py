"""One setting on seventeen quick tasks: python -m benchmark.basket

Tune on two thirds of them, with --tuning. The others judge, and must have no part in any choice.
"""

import io
import shlex
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from numpy import ndarray as Array

from benchmark.storage import RESULTS, ROOT, add_to_suite, read_suite
from distppo_tools.experiments import statistics
from distppo_tools.saved.runs import code_hash
from distppo_tools.saved.scripts import import_file


class Task(NamedTuple):
    steps: int
    random: float  # about what a random policy earns, which scores 0
    good: float  # what scores 1


FIRST_TUNING_SEED = 101
TUNING = {
    "CartPole-v1": Task(50_000, 22, 500),
    "Acrobot-v1": Task(50_000, -500, -80),
    "LunarLander-v3": Task(150_000, -180, 250),
    "Hopper-v5": Task(150_000, 15, 1500),
    "HalfCheetah-v5": Task(150_000, -280, 1500),
    "InvertedPendulum-v5": Task(50_000, 6, 1000),
    "Taxi-v4": Task(80_000, -200, 8),
    "popgym:popgym-RepeatPreviousEasy-v0": Task(80_000, -0.5, 1),
    "InvertedDoublePendulum-v5": Task(200_000, 50, 9350),
    "MountainCarContinuous-v0": Task(200_000, -33, 95),
    "minigrid:MiniGrid-DoorKey-5x5-v0": Task(100_000, 0.05, 0.96),
}
JUDGING = {
    "benchmark.envs.grids:MinAtar/Breakout-v1": Task(60_000, 0.4, 10),
    "Reacher-v5": Task(60_000, -43, -4),
    "FrozenLake-v1": Task(60_000, 0.015, 0.74),
    "popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0": Task(60_000, 0.11, 1),
    "benchmark.envs:SparsePendulum-v0": Task(60_000, 0, 140),
    "minigrid:MiniGrid-LavaGapS6-v0": Task(60_000, 0.02, 0.94),
}


def returns(label: str, tasks: dict[str, Task], results: Path = RESULTS) -> Array:
    """[tasks, seeds]"""
    runs = read_suite(results / "basket.jsonl").values()
    return np.array(
        [
            [run["mean"] for run in runs if (run["label"], run["task"]) == (label, task)]
            for task in tasks
        ]
    )


def normalised(found: Array, tasks: dict[str, Task]) -> Array:
    _, random, good = np.array(list(tasks.values())).T[..., None]
    return (found - random) / (good - random)


def score(found: Array, tasks: dict[str, Task]) -> statistics.Estimate:
    return statistics.interquartile_mean(list(normalised(found, tasks)))


def run(script: Path, label: str, flags: str, env_id: str, seed: int, results: Path) -> None:
    """One run, unless this code has finished it with these flags."""
    path = results / "basket.jsonl"
    record = {"name": f"{label} {env_id} {seed}", "label": label, "task": env_id, "flags": flags}
    record["script_hash"] = code_hash(script.read_text("utf-8"))
    if record.items() <= read_suite(path).get(record["name"], {}).items():
        return
    module = import_file(script)
    steps = (TUNING | JUDGING)[env_id].steps
    given = tyro.cli(module.Args, args=shlex.split(flags))
    args = replace(given, env_id=env_id, total_timesteps=steps, seed=seed, device="cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(out),
    ):
        mean = module.train(replace(args, run_dir=folder, eval_episodes=64))["eval"]["mean"]
    add_to_suite(path, record | {"mean": mean})
    print(record["name"], mean, flush=True)


def main(
    script: Path = ROOT / "distppo_quantile.py",
    label: str = "defaults",
    flags: str = "",
    tuning: bool = False,
    seeds: int = 5,
    results: Path = RESULTS,
) -> None:
    """Score one setting of a script.

    Args:
        script: a script, or a changed or earlier copy of one; it is executed
        label: its name in basket.jsonl
        flags: for the script, as in --flags="--core none"
        tuning: run the tasks and seeds for tuning, and not those that judge
        seeds: runs of each task
        results: where basket.jsonl goes
    """
    tasks = TUNING if tuning else JUDGING
    first = FIRST_TUNING_SEED if tuning else 1
    for seed, env_id in product(range(first, first + seeds), tasks):
        run(script, label, flags, env_id, seed, results)
    print("score {:.2f} ({:.2f} to {:.2f})".format(*score(returns(label, tasks, results), tasks)))


if __name__ == "__main__":
    tyro.cli(main)
