"""Steps per second on a GPU, beside the same machine's CPU: python -m benchmark.devices"""

import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import tyro

from benchmark.measure import load_script, origin, train_quietly
from benchmark.storage import RESULTS, save

CASES: dict[str, dict] = {
    "CartPole": {},
    "Pendulum": dict(env_id="Pendulum-v1"),
    "CartPole, width 128": dict(hidden_size=128),
    "CartPole, width 256": dict(hidden_size=256),
    "CartPole, 256 environments": dict(num_envs=256),
    "MinAtar Breakout": dict(env_id="benchmark.envs.grids:MinAtar/Breakout-v1"),
    "Atari Pong": dict(env_id="ale_py:ALE/Pong-v5", native_envs=True, num_envs=8),
}


def speed(device: str, updates: int, settings: dict) -> float:
    """The median over updates, of which each includes its rollout.

    The first warms the device up, and is left out.
    """
    marks = []

    def mark(step: int, logs: dict) -> bool:
        marks.append((step, time.perf_counter()))
        return len(marks) > updates

    train_quietly(
        "quantile", mark, device=device, clip_range_vf=0.2, total_timesteps=1e9, **settings
    )
    return median(steps / seconds for steps, seconds in np.diff(marks, axis=0).tolist())


def chosen_device(settings: dict) -> str:
    script = load_script("quantile")
    args = script.Args(total_timesteps=1e9, **settings)
    return script.fit_defaults(args, script.read_task(args)).device


def main(updates: int = 3, repeats: int = 3, results: Path = RESULTS) -> None:
    """Time the quantile script on both devices, in turns.

    Args:
        updates: timed in each run
        repeats: runs on each device; the median is kept
        results: where devices.json goes
    """
    table: dict = {}
    for name, settings in CASES.items():
        rounds = [
            {device: speed(device, updates, settings) for device in ("cpu", "cuda")}
            for _ in range(repeats)
        ]
        table[name] = {device: median(speeds[device] for speeds in rounds) for device in rounds[0]}
        table[name]["auto"] = chosen_device(settings)
        print(name, table[name], flush=True)
    save(
        results / "devices.json",
        origin() | {"gpu": torch.cuda.get_device_name(), "steps_per_second": table},
    )


if __name__ == "__main__":
    tyro.cli(main)
