"""Steps per second on a GPU, beside one thread of the same machine's CPU: python -m benchmark.devices"""

from pathlib import Path
from statistics import median
from typing import Any

import torch
import tyro

from benchmark.measure import train_quietly
from benchmark.results import RESULTS, save, script_hash

ATARI = dict(env_kwargs='{"frameskip": 1}', env_wrappers=("benchmark.envs.wrappers:atari",), num_envs=8)
JOBS: dict[str, dict[str, Any]] = {
    "the main job": dict(total_timesteps=8000),
    "the same at width 512": dict(total_timesteps=2000, hidden_size=512),
    "MinAtar Breakout": dict(total_timesteps=4000, env_id="benchmark.envs.grids:MinAtar/Breakout-v1"),
    "Atari Pong": dict(total_timesteps=1000, env_id="ale_py:ALE/Pong-v5", **ATARI),
}


def speed(device: str, settings: dict[str, Any]) -> float:
    summary = train_quietly("quantile", device=device, clip_range_vf=0.2, **settings)
    return summary["global_step"] / summary["train_seconds"]


def main(repeats: int = 3, results: Path = RESULTS) -> None:
    """Time the quantile script on both devices, in turns.

    Args:
        repeats: timed runs on each device; the median is kept
        results: where devices.json goes
    """
    table = {}
    for name, settings in JOBS.items():
        speed("cuda", settings)  # warm up
        rounds = [{device: speed(device, settings) for device in ("cpu", "cuda")} for _ in range(repeats)]
        table[name] = {device: median(speeds[device] for speeds in rounds) for device in rounds[0]}
        print(name, table[name], flush=True)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    save(results / "devices.json", {"machine": machine, "script_hash": script_hash("quantile"), "speeds": table})


if __name__ == "__main__":
    tyro.cli(main)
