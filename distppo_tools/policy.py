"""A trained agent for your own loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from typing import NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from numpy import ndarray as Array
from torch import Tensor

from .interface import Agent, BoxActions, Script, is_risky


class Distribution(NamedTuple):
    """Returns in reward units: the possible values and their probabilities, both [..., K]."""

    values: Array
    probs: Array

    def mean(self) -> Array:
        return np.vecdot(self.values, self.probs)

    def std(self) -> Array:
        return np.sqrt(np.vecdot((self.values - self.mean()[..., None]) ** 2, self.probs))

    def cdf(self, value: float | Array) -> Array:
        """The probability of a return at or below this value."""
        return np.vecdot(self.values <= np.expand_dims(value, -1), self.probs)

    def quantile(self, level: float) -> Array:
        """The lowest value with at least this much probability at or below it."""
        if not 0 < level <= 1:
            raise ValueError(f"a level must be above 0 and at most 1, got {level}")
        return np.quantile(
            self.values, level * (1 - 1e-9), -1, weights=self.probs, method="inverted_cdf"
        )

    def cvar(self, alpha: float) -> Array:
        """The mean of the worst share alpha. A value that alpha cuts through counts in part."""
        v = self.quantile(alpha)
        return v - np.vecdot((np.expand_dims(v, -1) - self.values).clip(min=0), self.probs) / alpha


def describe_actions(agent: Agent, outputs: Tensor) -> dict[str, Tensor]:
    """Probabilities. For a Box, the greedy action and half the span of one std to each side."""
    if hasattr(agent.actions, "sizes"):
        parts = outputs.split(agent.actions.sizes, -1)
        return {"probabilities": torch.cat([part.softmax(-1) for part in parts], -1)}
    actions = cast(BoxActions, agent.actions)
    policy = actions.distribution(outputs)
    center = outputs.new_tensor(actions.center)
    radius = outputs.new_tensor(actions.radius)
    span = actions.squash(policy.mean + policy.stddev) - actions.squash(policy.mean - policy.stddev)
    return {"mean": center + radius * actions.squash(policy.mean), "std": radius * span / 2}


def conform(space: gym.Space, x: Array) -> Array:
    """A value in the shape and dtype of its space, unless that would change its meaning."""
    shape = space.shape or ()
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() > 1
    if is_bytes and x.dtype.kind == "f" and 0 < x.max() <= 1:
        raise ValueError(
            f"{space} holds bytes, and got floats up to {x.max():g}; do not scale them"
        )
    if x.dtype.kind in "biuf" and x.squeeze().shape == tuple(n for n in shape if n != 1):
        converted = x.astype(space.dtype).reshape(shape)
        is_exact = converted.dtype.kind == "f" or (converted == x.reshape(shape)).all()
        is_choice = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if is_exact and (not is_choice or space.contains(converted)):
            return converted
    raise ValueError(f"{x!r:.80} of shape {x.shape} does not fit {space}")


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """At full precision, whatever the caller has made torch's default."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        yield


class Policy:
    """Call reset() before each episode, then act() at each step."""

    def __init__(self, script: Script, agent: Agent, seed: int) -> None:
        self.script = script
        self.agent = agent
        self.collector = agent.Collector(agent, 1, seed - 1, evaluating=True)  # it adds its count
        self.generator = torch.Generator().manual_seed(seed).get_state()
        self.reset()

    @on_the_cpu()
    def reset(self) -> None:
        self.collector.restart(np.array([True]), np.array([True]))
        self.features: Tensor | None = None

    @on_the_cpu()
    def act(
        self, observation: object, reward: float | None = None, info: dict | None = None
    ) -> Array:
        """The action for an observation. `reward` and `info` are those of the last step."""
        agent = self.agent
        has_acted = self.features is not None
        if (
            has_acted
            and reward is None
            and (agent.args.observe_reward or is_risky(vars(agent.args)))
        ):
            raise ValueError("this policy acts on its rewards, so call act(observation, reward)")
        try:
            self.collector.observe(
                self.batch_of_one(observation), self.infos(observation, info or {})
            )
            if has_acted:
                self.collector.receive(self.rewards(0.0 if reward is None else reward))
        except (self.script.TrainingError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"cannot act on this observation, reward and info: {error}") from error

        with torch.random.fork_rng([]):  # torch's distributions know only its global generator
            torch.set_rng_state(self.generator)
            self.features, samples, _ = self.collector.act(self.collector.context())
            self.generator = torch.get_rng_state()
        actions = agent.actions.for_envs(samples.numpy())
        return (
            actions[0] if isinstance(agent.task.action_space, spaces.Discrete) else actions[0, ...]
        )

    def batch_of_one(self, observation: object) -> object:
        """The checked parts, nested as a vector environment would give them."""
        nested: dict = {}
        for path, space in self.agent.task.parts.items():
            part = self.script.as_array(reduce(getitem, path, cast(dict, observation)))
            *outer, key = ("root", *path)
            place = reduce(lambda level, key: level.setdefault(key, {}), outer, nested)
            place[key] = conform(space, part)[None]
        return nested["root"]

    def infos(self, observation: object, info: dict) -> dict:
        mask = self.script.find_mask(observation, info, None)
        if mask is not None:
            parts = mask if isinstance(mask, tuple | list) else [mask]
            return {
                "action_mask": np.concatenate(list(map(self.script.as_array, parts)), None)[None]
            }
        if self.agent.facts.get("masked") and self.agent.args.action_masks:
            cure = 'pass `info`, or {"action_mask": mask}'
            raise ValueError(f"this policy was trained with an action_mask; {cure}")
        return {}

    def rewards(self, reward: float) -> Array:
        rewards = self.script.as_array(reward).astype(float).reshape(1)
        if not np.isfinite(rewards).all():
            raise ValueError(f"the reward is {reward}")
        return rewards

    @on_the_cpu()
    def probabilities(self) -> Array | tuple[Array, ...]:
        """Of the last act(): one for each action. For a Box, the mean and std before clipping."""
        outputs = self.agent.policy(self.last_features(), self.collector.allowed[0])
        found = tuple(x.numpy() for x in describe_actions(self.agent, outputs).values())
        return found[0] if len(found) == 1 else found

    @on_the_cpu()
    def predict(self) -> Distribution | float:
        """The lower critic's view of the discounted return from the last observation on."""
        predicted = self.agent.predict(self.last_features())
        if isinstance(predicted, Tensor):  # of a scalar critic
            return float(predicted)
        return Distribution(*(x.numpy() for x in predicted))

    def last_features(self) -> Tensor:
        if self.features is None:
            raise ValueError("call act() first")
        return self.features[0]
