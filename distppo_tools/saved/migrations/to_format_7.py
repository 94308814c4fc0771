"""Format 6 had no settings for the departures from textbook PPO. They get the values it used."""

import math

from ...interface import is_risky
from .to_format_6 import NARROWING


def upgrade(checkpoint: dict) -> dict:
    args = checkpoint["args"]
    facts = checkpoint["facts"]
    annealed = args.get("anneal_lr", True)  # it moved the entropy bonus and the noise too
    args["anneal_ent"] = annealed
    args["std_decay"] = NARROWING if annealed else 0.0
    args["barrier_coef"] = 0.01 if is_risky(args) else 0.0
    args["novelty_coef"] = 0.0
    args["observation_clip"] = "hard" if facts.get("hard_clip") else "soft"
    checkpoint["progress"] = 1 - checkpoint["annealing"]

    facts.pop("scored", None)
    facts["cropped_images"] = True
    counters = checkpoint["counters"]
    counters["worst_returns"] = [min(counters["recent_returns"], default=math.inf), math.inf]
    return checkpoint
