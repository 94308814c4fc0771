"""One step of a trained policy, as a torch.export program and as ONNX, with its layout described beside it."""

import copy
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

from .interface import Json, Script, is_risky
from .policy import Policy, describe_actions
from .runs import read_summary

MEANINGS = {
    "observation": "as the environment gives it, after its wrappers",
    "parameter": "of the script's BoxActions.distribution; a sample then goes through its squash",
    "memory": "zeros at an episode's start, then the last step's new_memory",
    "reward": "the last step's reward; ignored at an episode's start",
    "last_action": "the last action: for a Box the sample before clipping, else each part's index from 0",
    "action_mask": "true where an action is allowed, part after part",
    "lot": "a uniform number from 0 to 1, drawn once for each episode: it picks one of the two mixed policies",
    "probabilities": "of each action, part after part",
    "mean": "the greedy action, flat and in the environment's units; clip it, or a sample, to the action space",
    "std": "of a Gaussian around it; under another distribution, sample from the outputs named parameter.*",
    "value": "the expected discounted return from this observation on",
    "return_values": "the values that this return may take",
    "return_probabilities": "their probabilities",
    "new_memory": "for the next step",
}


def with_constant_statistics(agent: Any) -> Any:
    """A copy whose scalar statistics are plain numbers. A trace cannot take a float out of a tensor."""
    agent = copy.deepcopy(agent).requires_grad_(False)
    for name in ("return_stats", "reward_stats"):
        stats = getattr(agent, name)
        delattr(agent, name)
        setattr(agent, name, SimpleNamespace(mean=float(stats.mean), std=stats.std))
    return agent


class Step(nn.Module):
    """One step of the script's Collector, on tensors alone.

    The memory holds the core's state, and then the discounted return so far and the number of steps taken.
    """

    def __init__(self, script: Script, policy: Policy) -> None:
        super().__init__()
        self.script = script
        self.agent = agent = with_constant_statistics(policy.agent)
        self.collector = agent.Collector(agent, 1, 0, evaluating=True)
        self.state_size = self.collector.memory.state.shape[1]
        self.box = isinstance(agent.actions.space, spaces.Box)
        self.risky = is_risky(vars(agent.args))

    def examples(self) -> dict[str, Tensor]:
        """Inputs for a batch of two. The policy takes only those that it uses."""
        agent = self.agent
        encoder = agent.observation_encoder
        samples = (torch.tensor(np.array([part.sample()] * 2)) for part in encoder.spaces.values())
        inputs = dict(zip(encoder.names, samples, strict=True))
        inputs["memory"] = torch.zeros(2, self.state_size + 2)
        if self.risky or agent.args.observe_reward:
            inputs["reward"] = torch.zeros(2)
        if agent.core:
            size, dtype = (agent.actions.width, torch.float32) if self.box else (len(agent.actions.sizes), torch.int64)
            inputs["last_action"] = torch.zeros(2, size, dtype=dtype)
        if agent.facts["masked"] and agent.args.action_masks:
            inputs["action_mask"] = torch.ones(2, agent.actions.width, dtype=torch.bool)
        if self.risky and agent.selection.pairs and not agent.facts.get("one_pair"):
            inputs["lot"] = torch.zeros(2)
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        agent = self.agent
        state, so_far, time = inputs["memory"].split([self.state_size, 1, 1], -1)
        started = time > 0
        reward = torch.where(started, inputs["reward"][:, None], 0) if "reward" in inputs else torch.zeros_like(time)
        so_far = so_far + agent.args.gamma ** (time - 1).clamp(min=0) * reward
        step = self.script.Batch(**inputs, time=time[:, 0], discounted_return=so_far[:, 0], last_reward=reward[:, 0])
        step.last_action = torch.where(started, self.action(inputs["last_action"]), 0) if agent.core else time
        step.risk = self.risk(inputs["lot"]) if "lot" in inputs else time.expand(-1, 3) * 0
        step.context = torch.cat(self.collector.context(step), -1).float()
        features, state = agent.features(step, state)

        policy = agent.policy(features, inputs.get("action_mask", torch.tensor(True)))
        outputs = describe_actions(agent.actions, policy) | self.prediction(features)
        return outputs | {"new_memory": torch.cat([state, so_far, time + 1], -1)} | self.parameters_of(policy)

    def action(self, last: Tensor) -> Tensor:
        actions = self.agent.actions
        if not self.box:
            return actions.squash(last)
        return (last - last.new_tensor(actions.center)) / last.new_tensor(np.where(actions.radius, actions.radius, 1))

    def risk(self, lot: Tensor) -> Tensor:
        selection = self.agent.selection
        played = np.flatnonzero(selection.shares)
        edges = torch.tensor(np.cumsum(np.array(selection.shares)[played])).float()
        picks = (lot[:, None] >= edges).sum(-1).clamp(max=len(played) - 1)
        return F.embedding(picks, torch.tensor(selection.pairs)[played]).float()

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


def describe_space(space: Any) -> Json:
    layout = {"kind": type(space).__name__, "shape": list(space.shape), "dtype": str(space.dtype)}
    names = [name for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)]
    return layout | {name: np.asarray(getattr(space, name)).tolist() for name in names}


def forget_source(program: torch.export.ExportedProgram) -> None:
    """Each node knows the lines that made it, and so the paths of this machine."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)


@torch.no_grad()
def export(script: Script, policy: Policy, folder: Path) -> list[Path]:
    """Write policy.pt2, policy.onnx and policy.json."""
    agent = policy.agent
    step = Step(script, policy).eval()
    inputs = step.examples()
    outputs = step(inputs)
    batch = torch.export.Dim("batch")
    shapes = ({name: {0: batch} for name in inputs},)
    program = torch.export.export(step, (inputs,), dynamic_shapes=shapes)
    forget_source(program)
    model = torch.onnx.export(program, input_names=list(inputs), output_names=list(outputs), verbose=False)
    assert model
    for node in model.model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            if value.name in outputs and not value.is_graph_output():  # as an operation named mean can be
                value.name = f"inner_{value.name}"
    layout: Json = {"inputs": describe(inputs), "outputs": describe(outputs), "global_step": agent.global_step}
    layout["action_space"] = describe_space(agent.actions.space)
    if step.risky:
        layout |= {"cvar_limit": agent.args.cvar_limit, "cvar_alpha": agent.args.cvar_alpha}
        summary = read_summary(folder)
        if summary.get("eval") and summary["args"]["cvar_limit"] == agent.args.cvar_limit:
            layout |= {key: summary["eval"].get(key) for key in ("cvar_verdict", "cvar", "cvar_stderr")}
    paths = [folder / f"policy.{kind}" for kind in ("pt2", "onnx", "json")]
    torch.export.save(program, paths[0])
    model.save(paths[1], external_data=False)
    paths[2].write_text(json.dumps(layout, indent=1) + "\n")
    return paths
