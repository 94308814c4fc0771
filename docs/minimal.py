"""Runs minimal/quantile.py with the value clip on: python docs/minimal.py"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from minimal import quantile
from minimal.quantile import Agent, Batch, critic_loss, gae, make_batch, ppo_loss, sr_lambda, update  # noqa: F401

Step = Batch


@dataclass
class Args(quantile.Args):
    clip_range_vf: float | None = 0.2
    num_particles: int = quantile.NUM_PARTICLES


def train(args: Args) -> dict[str, Any]:
    quantile.NUM_PARTICLES = args.num_particles
    return quantile.train(args)


if __name__ == "__main__":
    train(tyro.cli(Args))
