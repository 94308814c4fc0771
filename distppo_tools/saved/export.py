"""One step of a trained policy, as a torch.export program and as ONNX, with its layout described
beside it.
"""

import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, distributions, nn

from ..cvar import verdict
from ..cvar.agent import CvarAgent
from ..interface import Agent, BoxActions, is_risky
from ..policy import Policy, describe_actions
from .runs import read_json, read_summary

MEANINGS = {
    "observation": "as the environment gives it, after its wrappers",
    "parameter": "of the script's BoxActions.distribution; a sample then goes through its squash",
    "memory": "zeros at an episode's start, then the last step's new_memory",
    "reward": "the last step's reward; ignored at an episode's start",
    "last_action": "for a Box the last sample before clipping, else each part's last index from 0",
    "action_mask": "true where an action is allowed, part after part",
    "lot": "uniform from 0 to 1, drawn once for each episode; it picks one of two mixed policies",
    "probabilities": "of each action, part after part",
    "mean": "the greedy action, flat and in the environment's units; clip it to the action space",
    "std": "of a Gaussian around it; for another distribution, sample from the outputs parameter.*",
    "value": "the expected discounted return from this observation on",
    "return_values": "the values that this return may take",
    "return_probabilities": "their probabilities",
    "new_memory": "for the next step",
}


def with_constant_statistics(agent: Agent) -> Agent:
    """A copy whose scalar statistics are plain numbers.

    A trace cannot take a float out of a tensor.
    """
    agent = copy.deepcopy(agent).requires_grad_(False)
    agent.args.bfloat16_images = False  # few runtimes have convolutions in that type
    for name in ("return_stats", "reward_stats"):
        stats = getattr(agent, name)
        delattr(agent, name)
        setattr(agent, name, SimpleNamespace(mean=float(stats.mean), std=stats.std))
    return agent


class Step(nn.Module):
    """One step of the script's Collector, on tensors alone.

    The memory holds the core's state, the discounted return so far, and the number of steps taken.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.agent = with_constant_statistics(policy.agent)
        self.state_size = policy.collector.state.shape[1]
        self.box = isinstance(self.agent.task.action_space, spaces.Box)
        self.risky = is_risky(vars(self.agent.args))
        self.names = [".".join(map(str, ("observation", *path))) for path in self.agent.task.parts]

    def examples(self) -> dict[str, Tensor]:
        """Inputs for a batch of two. The policy takes only those that it uses."""
        agent = self.agent
        samples = (torch.tensor(np.array([x.sample()] * 2)) for x in agent.task.parts.values())
        inputs = dict(zip(self.names, samples, strict=True))
        inputs["memory"] = torch.zeros(2, self.state_size + 2)
        if self.risky or agent.args.observe_reward:
            inputs["reward"] = torch.zeros(2)
        if agent.core and self.box:
            inputs["last_action"] = torch.zeros(2, agent.actions.width)
        elif agent.core:
            inputs["last_action"] = torch.zeros(2, np.size(agent.task.action_space.sample())).long()
        if agent.facts.get("masked") and agent.args.action_masks:
            inputs["action_mask"] = torch.ones(2, agent.actions.width, dtype=torch.bool)
        if self.risky and cast(CvarAgent, agent).draws_pairs():
            inputs["lot"] = torch.zeros(2)
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        agent = self.agent
        state, so_far, time = inputs["memory"].split([self.state_size, 1, 1], -1)
        started = time > 0
        reward = torch.zeros_like(time)
        if "reward" in inputs:
            reward = torch.where(started, inputs["reward"][:, None], 0)
        so_far = so_far + agent.args.gamma ** (time - 1).clamp(min=0) * reward
        last_action = time[:, :0]
        if agent.core:
            last = torch.where(started, inputs["last_action"], 0)
            last_action = torch.where(started, self.action(last), 0)

        context = agent.context(last_action, reward[:, 0])
        if self.risky:
            risk = self.risk(inputs["lot"]) if "lot" in inputs else time.expand(-1, 2) * 0
            standing = cast(CvarAgent, agent).risk_inputs()(time[:, 0], so_far[:, 0], risk)
            context = torch.cat([context, standing], -1)
        features, state = agent.step([inputs[name] for name in self.names], context, state)

        policy = agent.policy(features, inputs.get("action_mask", torch.tensor(True)))
        outputs = describe_actions(agent, policy) | self.prediction(features)
        outputs["new_memory"] = torch.cat([state, so_far, time + 1], -1)
        return outputs | self.parameters_of(policy)

    def action(self, last: Tensor) -> Tensor:
        if not self.box:
            return self.agent.actions.squash(last)
        actions = cast(BoxActions, self.agent.actions)
        radius = np.where(actions.radius, actions.radius, 1)
        return (last - last.new_tensor(actions.center)) / last.new_tensor(radius)

    def risk(self, lot: Tensor) -> Tensor:
        selection = cast(CvarAgent, self.agent).selection
        played = np.flatnonzero(selection.shares)
        edges = torch.tensor(np.cumsum(np.array(selection.shares)[played])).float()
        picks = (lot[:, None] >= edges).sum(-1).clamp(max=len(played) - 1)
        return F.embedding(picks, torch.tensor(selection.pairs)[played]).float()

    def prediction(self, features: Tensor) -> dict[str, Tensor]:
        mean, std = self.agent.units()
        lower = self.agent.critics.lower(features)
        if isinstance(lower, Tensor):
            return {"value": mean + std * lower}
        outcomes, probs = lower
        values = mean + std * outcomes
        return {
            "value": (values * probs).sum(-1),
            "return_values": values,
            "return_probabilities": probs,
        }

    def parameters_of(self, outputs: Tensor) -> dict[str, Tensor]:
        """Those of a Box's distribution, unless it is the Gaussian that mean and std describe."""
        if not self.box:
            return {}
        actions = cast(BoxActions, self.agent.actions)
        policy = actions.distribution(outputs)
        if isinstance(policy, distributions.Normal) and actions.squash(outputs) is outputs:
            return {}
        return {
            f"parameter.{name}": getattr(policy, name).clone() for name in policy.arg_constraints
        }


def describe(tensors: dict[str, Tensor]) -> dict:
    return {
        name: {
            "shape": ["batch", *x.shape[1:]],
            "dtype": re.sub(r"^torch\.", "", str(x.dtype)),
            "meaning": MEANINGS[name.split(".")[0]],
        }
        for name, x in tensors.items()
    }


def describe_space(space: gym.Space) -> dict:
    layout = {
        "kind": type(space).__name__,
        "shape": list(space.shape or ()),
        "dtype": str(space.dtype),
    }
    names = [name for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)]
    return layout | {name: np.asarray(getattr(space, name)).tolist() for name in names}


def forget_source(program: torch.export.ExportedProgram) -> None:
    """Each node knows the lines that made it, and so the paths of this machine."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)


def own_verdict(agent: Agent, folder: Path) -> dict:
    """That of the policy which is exported, if it has one: a later selection has its own."""
    summary = read_summary(folder)
    if not summary.get("eval") or summary["args"]["cvar_limit"] != agent.args.cvar_limit:
        return {}
    survey = read_json(folder / "survey.json").get(str(agent.global_step))
    if survey:
        return survey.get("verdict", {})
    return {key: summary["eval"].get(key) for key in verdict.KEYS}


@torch.no_grad()
def export(policy: Policy, folder: Path) -> list[Path]:
    """Write policy.pt2, policy.onnx and policy.json."""
    agent = policy.agent
    step = Step(policy).eval()
    inputs = step.examples()
    outputs = step(inputs)
    batch = torch.export.Dim("batch")
    shapes = ({name: {0: batch} for name in inputs},)
    program = torch.export.export(step, (inputs,), dynamic_shapes=shapes)
    forget_source(program)
    model = torch.onnx.export(
        program, input_names=list(inputs), output_names=list(outputs), verbose=False
    )
    assert model
    for node in model.model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            # As an operation named mean can be.
            if value.name in outputs and not value.is_graph_output():
                value.name = f"inner_{value.name}"
    layout: dict = {
        "inputs": describe(inputs),
        "outputs": describe(outputs),
        "global_step": agent.global_step,
    }
    layout["action_space"] = describe_space(agent.task.action_space)
    if step.risky:
        layout |= {"cvar_limit": agent.args.cvar_limit, "cvar_alpha": agent.args.cvar_alpha}
        layout |= own_verdict(agent, folder)
    paths = [folder / f"policy.{kind}" for kind in ("pt2", "onnx", "json")]
    torch.export.save(program, paths[0])
    model.save(paths[1], external_data=False)
    paths[2].write_text(json.dumps(layout, indent=1) + "\n")
    return paths
