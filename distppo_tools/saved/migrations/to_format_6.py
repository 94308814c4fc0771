"""Turns formats 1 to 5, and the folders of the former scripts in minimal/, into format 6.

`upgrade` converts all but the weights. Those wait for `upgrade_weights`, which needs an agent:
before format 3, only the environment can tell the spaces.
"""

import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from ...interface import Agent, is_risky

# Formats 1 and 2 may hold NumPy scalars, which are read as plain numbers.
SAFE_GLOBALS: list = [
    (lambda dtype, data: np.frombuffer(data, dtype).item(), "numpy._core.multiarray.scalar")
]
SAFE_GLOBALS += [np.dtype, np.dtypes.Float64DType]
NARROWING = 1.5  # by which the log std of Box actions fell over a run
MINIMAL = 0  # the format of a folder of minimal/, which has none of its own
RENAMED = {
    r"^senses\.encoders\.(\d+)\.": r"observation_encoder.parts.\1.encoder.",
    r"^encoder\.0\.": "encoder.",
    r"^core\.lstm\.(.*)_l0$": r"core.cell.\1",
    r"^(actor|critics\.heads\.\d)\.2\.": r"\1.3.",
}
RENAMED_IN_MINIMAL = {
    r"^lstm\.": "core.cell.",
    r"^critics\.": "critics.heads.",
    r"^atoms$": "critics.atoms",
    r"^log_std$": "actions.log_std",
    r"^advantage_stds": "advantage_stats",
}


def renamed(weights: dict, rules: dict[str, str]) -> dict:
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): x for name, x in weights.items()}
    return weights


def from_minimal(weights: dict, summary: dict) -> dict:
    args = summary["args"] | {"encoder": "mlp", "action_masks": False}
    script = "distppo_categorical" if "num_atoms" in args else "distppo_quantile"
    weights = renamed(weights, RENAMED_IN_MINIMAL)
    mean, variance = (weights[f"observation_stats.{name}"] for name in ("mean", "variance"))
    weights["observation_stats.variance"] = variance.maximum((1e-6 * mean) ** 2)  # their floor
    checkpoint = dict(
        format_version=MINIMAL, script="recurrent_ppo_modes" if "bptt_steps" in args else script
    )
    checkpoint |= dict(
        args=args, agent=weights, counters={"global_step": summary["global_step"]}, annealing=0.0
    )
    if "lots" in weights:
        pairs = weights.pop("lots").tolist()
        checkpoint |= dict(
            controller={"others": []}, survey=dict(attitudes=pairs, shares=[1 / 20] * 20)
        )
    return checkpoint


def upgrade(checkpoint: dict) -> dict:
    version = checkpoint["format_version"]
    if version < 6:
        checkpoint = {"kept": {}, "heard": [], "controller": None, "annealing": 1.0} | checkpoint
        checkpoint["args"] = upgrade_settings(checkpoint["args"])
        checkpoint["facts"] = upgrade_facts(checkpoint)
        checkpoint["counters"] |= {"recent_returns": checkpoint.pop("recent_returns", [])}
        if checkpoint.get("spaces"):
            observed, acted = map(upgrade_space, checkpoint["spaces"])
            checkpoint["spaces"] = observed | {"action": acted[()]}
        if is_risky(checkpoint["args"]):
            checkpoint["agent"]["_extra_state"] = {"constraint": checkpoint["controller"]}
            checkpoint["survey"] = {"wariness": 0} | checkpoint.get("survey", {})
    if is_risky(checkpoint["args"]) and "survey" in checkpoint:  # also that of survey.json
        checkpoint["agent"]["_extra_state"]["selection"] = renamed(
            checkpoint["survey"], {"attitudes": "pairs"}
        )
    return checkpoint


def upgrade_settings(args: dict) -> dict:
    """A run keeps the behaviour that it had before a setting existed."""
    args = {"initial_std": 1.0, "encoder": "mlp", "action_masks": False} | args
    if is_risky(args):
        # As they were used, whatever was saved.
        args |= {"gae_lambda": 0.9, "bootstrap_truncation": False}
        args["eval_episodes"] = None if args["eval_episodes"] == 32 else args["eval_episodes"]
    return args


def upgrade_facts(checkpoint: dict) -> dict:
    version = checkpoint["format_version"]
    heard = checkpoint["heard"]
    if version < 4:
        heard = {"mask": "/mask" in heard, "score": "/score" in heard}
    facts = dict(masked=heard["mask"], scored=heard["score"], hard_clip=True)
    controller = checkpoint["controller"] or {}
    if "length" in controller:
        facts["bptt_steps"] = controller["length"]
    if "threshold" in controller and "others" not in controller:
        facts["one_pair"] = True
    if checkpoint.get("tanh_actor", 1 <= version < 4):
        facts["tanh_actor"] = True
    if version == MINIMAL:
        facts["bounded_as_a_whole"] = True
    return facts


def upgrade_space(old: dict, path: tuple = ()) -> dict[tuple, dict]:
    """The attributes of each simple space, under the keys that lead to it."""
    if "parts" in old:
        return {
            k: x for key, part in old["parts"] for k, x in upgrade_space(part, (*path, key)).items()
        }
    names = old.keys() & {"low", "high", "n", "nvec", "start"}
    arrays = {name: np.array(old[name], old.get("dtype")) for name in names}
    return {
        path: {
            name: torch.tensor(np.resize(x, old.get("shape", x.shape)))
            for name, x in arrays.items()
        }
    }


def upgrade_weights(checkpoint: dict, agent: Agent) -> None:
    """Convert the weights and the optimiser's running averages, in place."""
    version = checkpoint["format_version"]
    weights = checkpoint["agent"] = renamed(checkpoint["agent"], RENAMED)
    upgrade_statistics(weights, agent, version)
    if not isinstance(agent.actions.space, spaces.Box):
        weights.pop("actions.log_std", None)  # minimal/ had one for any actions

    def reshaped(name: str, x: Tensor) -> Tensor:
        if name == "core.cell.weight_ih" and agent.args.core == "lstm" and version != MINIMAL:
            return x[:, :-1].clone()  # a spare column stood for the reset
        if name == "encoder.weight" and version < 5 and is_risky(checkpoint["args"]):
            # The 12 inputs of the countdown are new, and start with no effect.
            others, risk = x.tensor_split([-27], 1)
            return torch.cat([F.pad(others, (0, 12)), risk], 1)
        return x

    states = checkpoint.get("optimizer", {}).get("state", {})
    for index, (name, _) in enumerate(agent.named_parameters()):
        if name in weights:
            state = states.get(index, {})
            state |= {
                key: reshaped(name, x)
                for key, x in state.items()
                if np.shape(x) == weights[name].shape
            }
            weights[name] = reshaped(name, weights[name])
    remove_narrowing(checkpoint)


def upgrade_statistics(weights: dict, agent: Agent, version: int) -> None:
    """They are buffers now, and each part of the observation has its own."""
    for name in [name for name in weights if name.endswith("._extra_state")]:
        for key, x in weights.pop(name).items():
            weights[name.replace("_extra_state", key)] = torch.as_tensor(x, dtype=torch.float64)
    for name, blank in agent.state_dict().items():
        if name.startswith(("advantage_stats", "reward_stats")):
            weights.setdefault(name, blank)

    count, mean, variance = (
        weights.pop(f"observation_stats.{key}") for key in ("count", "mean", "variance")
    )
    if version in (1, 2):
        variance[variance < 1e-8] += 1e-16  # their fixed floor
    start = 0
    encoder = agent.observation_encoder
    for index, (space, part) in enumerate(
        zip(agent.task.parts.values(), encoder.parts, strict=True)
    ):
        end = start + (0 if part.image else spaces.flatdim(space))
        if part.stats and end <= len(mean):  # otherwise the spaces differ, which loading reports
            name = f"observation_encoder.parts.{index}.stats"
            weights[f"{name}.count"] = count
            weights[f"{name}.mean"] = mean[start:end].reshape(part.shape)
            weights[f"{name}.variance"] = variance[start:end].reshape(part.shape)
        start = end


def remove_narrowing(checkpoint: dict) -> None:
    """These formats lowered the noise in the weights. Now the agent does, by its progress."""
    weights = checkpoint["agent"]
    share = checkpoint["annealing"]
    risky = is_risky(checkpoint["args"])
    narrowing = NARROWING * (max(0, 1 - share / 0.1) if risky else 1 - share)
    if "actions.log_std" in weights:
        weights["actions.log_std"] = weights["actions.log_std"] + narrowing
    elif risky:
        for name in ("actor.3.weight", "actor.3.bias"):
            weights[name] = weights[name] / math.exp(narrowing)
