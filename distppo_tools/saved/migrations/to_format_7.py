"""Format 6 had no settings for the departures from textbook PPO. They get the values it used."""

import math

from ...cvar.constraint import CvarConstraint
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
    facts["soft_clip"] = not facts.get("hard_clip")
    checkpoint["progress"] = 1 - checkpoint["annealing"]

    facts.pop("scored", None)
    facts["cropped_images"] = True
    counters = checkpoint["counters"]
    counters["worst_returns"] = [min(counters["recent_returns"], default=math.inf), math.inf]
    if is_risky(args):
        upgrade_risk(checkpoint)
    return checkpoint


def upgrade_risk(checkpoint: dict) -> None:
    """Episodes of over 80 steps had a method of their own, with other inputs and less noise."""
    constraint = checkpoint["agent"]["_extra_state"]["constraint"]
    constraint.pop("budget", None)
    length = constraint.get("length", 0)
    checkpoint["facts"]["long_episodes"] = length > 80
    if any(name.endswith("log_std") for name in checkpoint["agent"]):
        # The noise fell by std_decay, or twice that. Today's factor lies between the two.
        then = 2 if length > 80 else 1
        checkpoint["args"]["std_decay"] *= then / (
            1 + CvarConstraint(None, 1, length=length).surprise_weight()
        )
