"""What makes an old network act as it did. `agent.facts` names each trait, so a resume keeps it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from numpy import ndarray as Array
from torch import Tensor, nn

from ...cvar.agent import CvarAgent
from ...cvar.constraint import CvarConstraint
from ...cvar.inputs import RiskInputs, bumps
from ...interface import Agent, BoxActions, Logs

OF_THE_NETWORK = {"hard_clip", "tanh_actor", "bounded_as_a_whole", "cropped_images"}
OF_THE_NETWORK |= {"soft_clip", "long_episodes"}


def inherit(agent: Agent, checkpoint: dict) -> None:
    """These traits also pass to a run that starts from the checkpoint."""
    agent.facts |= {name: x for name, x in checkpoint["facts"].items() if name in OF_THE_NETWORK}
    if agent.facts.get("cropped_images"):
        crop_images(agent)


def crop_images(agent: Agent) -> None:
    """Formats 1 to 6 did not pad an image, so the encoder has fewer inputs."""
    lost = 0
    for part in agent.observation_encoder.parts:
        padding = getattr(part.encoder, "padding", None)
        if isinstance(padding, list) and any(padding):
            padding[:] = [0] * len(padding)
            lost += (
                part.width - part.encoder(torch.zeros(1, *part.shape, device=agent.device)).numel()
            )
    agent.encoder.weight.data = agent.encoder.weight.data[:, lost:].clone()
    agent.last_action = slice(agent.last_action.start - lost, agent.last_action.stop - lost)


def soft_clip(z: Tensor) -> Tensor:
    return 5 * torch.asinh(z.clamp(-1000, 1000).float() / 5)


def adapt(agent: Agent) -> None:
    if agent.facts.get("soft_clip"):  # format 6
        for part in agent.observation_encoder.parts:
            vars(part)["clip"] = soft_clip
    if agent.facts.get("tanh_actor"):  # formats 1 to 3
        agent.actor[1] = nn.Identity()
        agent.actor[2] = nn.Tanh()
    if "long_episodes" in agent.facts:
        inputs = LongEpisodeInputs if agent.facts["long_episodes"] else ShortEpisodeInputs
        cast(CvarAgent, agent).inputs_class = inputs
    if agent.facts.get("one_pair"):  # the CVaR limit of formats 1 and 2
        risky = cast(CvarAgent, agent)
        risky.constraint.__class__ = OnePairConstraint
        risky.inputs_class = OnePairInputs
    if agent.facts.get("bounded_as_a_whole") and isinstance(agent.task.action_space, spaces.Box):
        actions = cast(BoxActions, agent.actions)
        if not actions.bounded.all():  # minimal/ scaled actions only if every entry had bounds
            actions.center = np.zeros(actions.width)
            actions.radius = np.ones(actions.width)


def restore_action_space(checkpoint: dict, agent: Agent, saved: Agent) -> None:
    """Formats 1 to 5 did not see the bounds that ClipAction hides, and did not scale to them."""
    ours = agent.task.action_space
    theirs = saved.task.action_space
    both_boxes = isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box)
    if not (checkpoint["facts"].get("hard_clip") and both_boxes and ours.shape == theirs.shape):
        return
    if not cast(BoxActions, saved.actions).bounded.any():
        agent.task.action_space = theirs
        for name in ("space", "bounds", "bounded", "center", "radius"):
            setattr(agent.actions, name, getattr(saved.actions, name))


class OnePairConstraint(CvarConstraint):
    """Every episode plays the steered risk parameters, so there are no others to select from."""

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return np.tile([self.threshold, self.aversion(), 1], (count, 1))

    def candidates(self, rng: np.random.Generator) -> list[list[float]]:
        return []

    def steer(self, returns: Array, risk: Array, return_std: float, sample_cvar: Callable) -> Logs:
        return self.update(returns.tolist(), return_std, sample_cvar)


@dataclass
class ShortEpisodeInputs(RiskInputs):
    """Formats 1 to 6 showed the lead and the countdown in full, or above 80 steps not at all."""

    def __post_init__(self) -> None:
        self.detail = 1


class LongEpisodeInputs(ShortEpisodeInputs):
    def __post_init__(self) -> None:
        self.detail = 0


class OnePairInputs(ShortEpisodeInputs):
    SEES_PAIRS = False

    def lead(self, so_far: Tensor, risk: Tensor, discount: Tensor) -> Tensor:
        """With one threshold for all, the network sees the plain return so far."""
        return bumps(so_far / (self.return_std or np.inf), 1)
