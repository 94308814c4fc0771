"""One step of a trained policy, as a torch.export program and as ONNX, with its layout described beside it."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, distributions, nn

from distppo_quantile import leaf_names

MEANINGS = {
    "observation": "as the environment gives it, after its wrappers",
    "parameter": "of the script's BoxActions.distribution; a sample then goes through its squash",
    "memory": "zeros at an episode's start, then the last step's new_memory",
    "reward": "the last step's reward; ignored at an episode's start",
    "last_action": "the last action: for a Box the sample before clipping, else each part's index from 0",
    "action_mask": "true where an action is allowed, part after part",
    "lot": "a uniform number from 0 to 1, drawn once for each episode: it picks the attitude to risk",
    "probabilities": "of each action, part after part",
    "mean": "the greedy action, flat and in the environment's units; clip it, or a sample, to the action space",
    "std": "of a Gaussian around it; under another distribution, sample from the outputs named parameter.*",
    "value": "the expected discounted return from this observation on",
    "return_values": "the values that this return may take",
    "return_probabilities": "their probabilities",
    "new_memory": "for the next step",
}


def one_hots(indices: Tensor, sizes: Any) -> Tensor:
    return torch.cat([indices[:, i, None] == torch.arange(size) for i, size in enumerate(sizes)], -1).float()


class Step(nn.Module):
    """One step of the script's Player, on tensors alone.

    The memory holds the core's state, and then the discounted return so far and the number of steps taken.
    """

    def __init__(self, script: Any, agent: Any) -> None:
        super().__init__()
        self.script = script
        self.agent = agent.requires_grad_(False)
        self.box = isinstance(agent.actions.space, spaces.Box)
        self.risky = bool(getattr(agent, "risk_width", 0))
        self.observed = leaf_names(agent.observation_space)

    def examples(self) -> dict[str, Tensor]:
        """Inputs for a batch of two. The policy takes only those that it uses."""
        agent = self.agent
        samples = (torch.tensor(np.array([part.sample()] * 2)) for part in agent.senses.parts)
        inputs = dict(zip(self.observed, samples, strict=True))
        inputs["memory"] = torch.zeros(2, agent.core.state_size + 2)
        if self.risky or agent.reward_stats:
            inputs["reward"] = torch.zeros(2)
        if agent.args.core != "none":
            size, dtype = (agent.actions.width, torch.float32) if self.box else (len(agent.actions.sizes), torch.int64)
            inputs["last_action"] = torch.zeros(2, size, dtype=dtype)
        if agent.heard.mask and agent.args.action_masks:
            inputs["action_mask"] = torch.ones(2, agent.actions.width, dtype=torch.bool)
        if self.risky and agent.survey.attitudes:
            inputs["lot"] = torch.zeros(2)
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        agent = self.agent
        state, so_far, time = inputs["memory"].split([agent.core.state_size, 1, 1], -1)
        started = time > 0
        reward = torch.where(started, inputs["reward"][:, None], 0) if "reward" in inputs else torch.zeros_like(time)
        so_far = so_far + agent.args.gamma ** (time - 1).clamp(min=0) * reward
        player = SimpleNamespace(
            agent=agent,
            last_actions=torch.where(started, self.action(inputs["last_action"]), 0) if "last_action" in inputs else 0,
            last_rewards=reward[:, 0],
            so_far=so_far[:, 0],
            discount=agent.args.gamma ** time[:, 0],
            time=time[:, 0],
            attitudes=self.attitudes(inputs["lot"]) if "lot" in inputs else time[:, :0],
        )
        numbers, pixels = self.observation(inputs)
        features, state = agent.step(self.script.Player.inputs(player, numbers, torch), state, pixels)

        policy = agent.policy(features, inputs.get("action_mask"))
        outputs = agent.actions.describe(policy) | self.prediction(features)
        return outputs | {"new_memory": torch.cat([state, so_far, time + 1], -1)} | self.parameters_of(policy)

    def observation(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        senses = self.agent.senses
        numbers = []
        pixels = []
        for name, part, image in zip(self.observed, senses.parts, senses.images, strict=True):
            x = inputs[name].unsqueeze(1).flatten(1)
            if image:
                pixels.append(x.float())
            elif isinstance(part, spaces.Box | spaces.MultiBinary):
                numbers.append(x.double())
            else:
                starts, sizes = self.script.choices(part)
                numbers.append(one_hots(x.long() - torch.tensor(starts), sizes.tolist()).double())
        rows = torch.cat(numbers, -1) if numbers else inputs["memory"][:, :0]
        return rows, torch.cat(pixels, -1) if pixels else None

    def action(self, last: Tensor) -> Tensor:
        actions = self.agent.actions
        if not self.box:
            return one_hots(last, actions.sizes)
        return (last - last.new_tensor(actions.center)) / last.new_tensor(np.where(actions.radius, actions.radius, 1))

    def attitudes(self, lot: Tensor) -> Tensor:
        survey = self.agent.survey
        played = np.flatnonzero(survey.shares)
        edges = torch.tensor(np.cumsum(np.array(survey.shares)[played])).float()
        picks = (lot[:, None] >= edges).sum(-1).clamp(max=len(played) - 1)
        return F.embedding(picks, torch.tensor(survey.attitudes)[played]).float()

    def prediction(self, features: Tensor) -> dict[str, Tensor]:
        mean, std = self.agent.units()
        lower = self.agent.critics.lower(features)
        if isinstance(lower, Tensor):
            return {"value": mean + std * lower}
        values = mean + std * lower[0]
        return {"value": (values * lower[1]).sum(-1), "return_values": values, "return_probabilities": lower[1]}

    def parameters_of(self, outputs: Tensor) -> dict[str, Tensor]:
        """Those of a Box's distribution, unless it is the plain Gaussian that `mean` and `std` describe."""
        if not self.box:
            return {}
        policy = self.agent.actions.distribution(outputs)
        if isinstance(policy, distributions.Normal) and self.agent.actions.squash(outputs) is outputs:
            return {}
        return {f"parameter.{name}": getattr(policy, name).clone() for name in policy.arg_constraints}


def describe(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: {
            "shape": ["batch", *x.shape[1:]],
            "dtype": re.sub(r"^torch\.", "", str(x.dtype)),
            "meaning": MEANINGS[name.split(".")[0]],
        }
        for name, x in tensors.items()
    }


def export(script: Any, agent: Any, folder: Path) -> list[Path]:
    """Write policy.pt2, policy.onnx and policy.json."""
    step = Step(script, agent).eval()
    inputs = step.examples()
    outputs = step(inputs)
    batch = torch.export.Dim("batch")
    shapes = ({name: {0: batch} for name in inputs},)
    program = torch.export.export(step, (inputs,), dynamic_shapes=shapes)
    model = torch.onnx.export(program, input_names=list(inputs), output_names=list(outputs), verbose=False)
    assert model
    layout: dict[str, Any] = {"inputs": describe(inputs), "outputs": describe(outputs)}
    layout["action_space"] = script.describe_space(agent.actions.space)
    if step.risky:
        layout |= {"cvar_limit": agent.args.cvar_limit, "cvar_alpha": agent.args.cvar_alpha}
    paths = [folder / f"policy.{kind}" for kind in ("pt2", "onnx", "json")]
    torch.export.save(program, paths[0])
    model.save(paths[1], external_data=False)
    paths[2].write_text(json.dumps(layout, indent=1) + "\n")
    return paths
