"""A trained agent for your own loop."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy import ndarray as Array
from torch import Tensor

from .checkpoints import load_into, read_checkpoint, saved_env, with_saved
from .interface import Json, Script, having, is_risky


class Distribution(NamedTuple):
    """Distributions of the return in reward units: the possible values and their probabilities, both [..., K]."""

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
        return np.quantile(self.values, level * (1 - 1e-9), -1, weights=self.probs, method="inverted_cdf")

    def cvar(self, alpha: float) -> Array:
        """The mean of the worst share alpha. A value that alpha cuts through counts with its part below the cut."""
        v = self.quantile(alpha)
        return v - np.vecdot((np.expand_dims(v, -1) - self.values).clip(min=0), self.probs) / alpha


def describe_actions(actions: Any, outputs: Tensor) -> dict[str, Tensor]:
    """Probabilities. For a Box, the greedy action and half the span from one std below it to one above."""
    if not isinstance(actions.space, spaces.Box):
        return {"probabilities": torch.cat([part.softmax(-1) for part in outputs.split(actions.sizes, -1)], -1)}
    policy = actions.distribution(outputs)
    center, radius = (outputs.new_tensor(x) for x in (actions.center, actions.radius))
    span = actions.squash(policy.mean + policy.stddev) - actions.squash(policy.mean - policy.stddev)
    return {"mean": center + radius * actions.squash(policy.mean), "std": radius * span / 2}


class Policy:
    """Call reset() before each episode, then act() at each step."""

    def __init__(self, script: Script, agent: Any, env: Any, seed: int) -> None:
        self.script = script
        self.agent = agent
        self.env = env  # it only checks observations and reads masks
        self.collector = agent.Collector(agent, 1, seed - 1, evaluating=True)  # which adds its count to the seed
        self.generator = torch.Generator().manual_seed(seed).get_state()
        self.reset()

    def reset(self) -> None:
        self.collector.restart(np.array([True]))
        self.step: Any = None

    def act(self, observation: Any, reward: float | None = None, info: Json | None = None) -> Any:
        """The action for an observation, both in the environment's spaces. `reward` and `info` are the last step's."""
        agent = self.agent
        if self.step and reward is None and (agent.args.observe_reward or is_risky(vars(agent.args))):
            raise ValueError("this policy acts on its rewards, so pass the last step's: act(observation, reward)")
        try:
            parts, used = self.env.read(observation, info or {}, done=False)
            self.check_scale(observation)
            if agent.facts["masked"] and agent.args.action_masks and "forbidden" not in used:
                raise ValueError('this policy was trained with an action_mask; pass `info`, or {"action_mask": mask}')
            self.collector.observe(tuple(x[None] for x in parts), {key: x[None] for key, x in used.items()})
            if self.step:
                self.collector.receive(np.ravel(0.0 if reward is None else reward))
        except (self.script.TrainingError, LookupError, TypeError) as error:
            raise ValueError(f"cannot act on this observation, reward and info: {error}") from error
        with torch.random.fork_rng([]):  # torch's distributions know only its global generator
            torch.set_rng_state(self.generator)
            self.step = self.collector.act()
            self.generator = torch.get_rng_state()
        actions = agent.actions.for_envs(self.step.actions)
        return actions[0] if isinstance(agent.actions.space, spaces.Discrete) else actions[0, ...]

    def check_scale(self, observation: Any) -> None:
        for path, space in self.env.parts.items():
            x = np.asarray(reduce(getitem, path, observation))
            is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() > 1
            if is_bytes and x.dtype.kind == "f" and 0 < x.max() <= 1:
                raise ValueError(f"expected bytes as in {space}, and got floats up to {x.max():g}; do not scale them")

    @torch.no_grad()
    def probabilities(self) -> Any:
        """Of the last act(): one for each action, part after part. For a Box, the mean and std before clipping."""
        outputs = self.agent.tensor(self.last_step().outputs[0])
        found = [x.numpy(force=True) for x in describe_actions(self.agent.actions, outputs).values()]
        return found[0] if len(found) == 1 else tuple(found)

    def predict(self) -> Any:
        """The lower critic's Distribution of the discounted return from the last observation on, or just its mean."""
        predicted = self.agent.predict(self.agent.tensor(self.last_step().features[0]))
        return Distribution(*predicted) if isinstance(predicted, tuple) else float(predicted)

    def last_step(self) -> Any:
        if self.step is None:
            raise ValueError("call act() first")
        return self.step


def load_policy(
    script: Script, run_dir: str | Path, greedy: bool | None = None, seed: int = 0, cvar_limit: float | None = None
) -> Policy:
    """It samples its actions, unless `greedy` or the run's --eval-greedy.

    With a `cvar_limit`, it is the best for that limit among the risk parameters that the run has measured.
    """
    checkpoint = read_checkpoint(script, run_dir)
    changes = {"eval_only": True, "device": "cpu"} | ({} if greedy is None else {"eval_greedy": greedy})
    args = with_saved(script, checkpoint, run_dir, changes)
    with script.isolated(args):
        env = saved_env(script, checkpoint, args)
        env.ask_mask = None  # that of a real environment would tell of another state than the caller's
        agent = script.make_agent(args, env)
    load_into(script, agent, checkpoint)
    measured = is_risky(vars(args)) and agent.selection.returns
    if cvar_limit is not None and (measured or cvar_limit != args.cvar_limit):
        script.require(measured, f"{run_dir} has one policy only; to choose by a limit, finish a --cvar-frontier run")
        safest = agent.estimate(agent.selection.returns).floors.max()
        message = f"nothing measured meets the CVaR limit of {cvar_limit:g}; the safest reaches {safest:.4g}"
        script.require(safest >= cvar_limit or np.isclose(safest, cvar_limit, atol=0), message)
        agent = having(agent, cvar_limit=cvar_limit)
    if measured:
        agent.select()
    return Policy(script, agent, env, seed)
