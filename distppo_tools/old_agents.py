"""What makes an agent from an earlier format act as it did. `agent.facts` names each trait, so it survives a resume."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy import ndarray as Array
from torch import Tensor, distributions, nn

from .cvar.collector import bumps
from .cvar.constraint import CvarConstraint
from .interface import Base, Json, extend

OF_THE_NETWORK = ("hard_clip", "tanh_actor", "bounded_as_a_whole")  # these pass to a run that starts from it


def adapt(agent: Any, format_version: int) -> None:
    if agent.facts.get("hard_clip"):  # formats 1 to 5
        for part in agent.observation_encoder.parts:
            part.soft_clip = partial(torch.clamp, min=-10, max=10)
    if agent.facts.get("tanh_actor"):  # formats 1 to 3
        agent.actor[1] = nn.Identity()
        agent.actor[2] = nn.Tanh()
    if agent.facts.get("one_pair"):  # the CVaR limit of formats 1 and 2
        agent.constraint.__class__ = OnePairConstraint
        agent.Collector = extend(agent.Collector, OnePairCollector)
    actions = agent.actions
    if agent.facts.get("bounded_as_a_whole") and isinstance(actions.space, spaces.Box) and not actions.bounded.all():
        actions.center = np.zeros(actions.width)  # minimal/ scaled actions only if every entry had bounds
        actions.radius = np.ones(actions.width)
    if format_version < 6 and agent.args.eval_only:
        agent.Collector = extend(agent.Collector, NumpyNoise)


def keep_unbounded_actions(actions: Any, saved: Any) -> None:
    """Formats 1 to 5 did not see the bounds that ClipAction hides, and so did not scale their actions to them."""
    both_boxes = isinstance(actions.space, spaces.Box) and isinstance(saved.space, spaces.Box)
    if both_boxes and actions.space.shape == saved.space.shape and not saved.bounded.any():
        vars(actions).update({name: vars(saved)[name] for name in ("space", "bounds", "bounded", "center", "radius")})


class OnePairConstraint(CvarConstraint):
    """Every episode plays the steered risk parameters, so there are no others to select from."""

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return np.tile([self.threshold, self.aversion(), 1], (count, 1))

    def candidates(self, rng: np.random.Generator) -> list[list[float]]:
        return []

    def steer(self, returns: Array, risk: Array, return_std: float, progress: float, sample_cvar: Any) -> Json:
        return self.update(returns.tolist(), return_std, progress, sample_cvar)


class OnePairCollector(Base):
    def lead(self, step: Any, discount: Tensor) -> Tensor:
        """With one threshold for all, the network sees the plain return so far."""
        return bumps(torch.as_tensor(step.discounted_return) / (self.agent.return_stats.std or np.inf), 1)


class NumpyNoise(Base):
    """Formats 1 to 5 drew an evaluation's actions from NumPy. With the same numbers, it repeats the saved score."""

    def __init__(self, agent: Any, count: int, seed: int, evaluating: bool) -> None:
        super().__init__(agent, count, seed, evaluating)
        self.rng = np.random.default_rng(seed + count)
        if not agent.args.eval_greedy:
            self.sample = self.sample_with_numpy

    def sample_with_numpy(self, outputs: Tensor) -> Tensor:
        actions = self.agent.actions
        if not isinstance(actions.space, spaces.Box):
            return actions.sample(outputs + self.agent.tensor(self.rng.gumbel(size=outputs.shape)), greedy=True)
        policy = actions.distribution(outputs)
        if not isinstance(policy, distributions.Normal):
            return policy.sample()
        return policy.loc + policy.scale * self.agent.tensor(self.rng.standard_normal(policy.batch_shape, np.float32))
