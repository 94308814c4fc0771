"""An Agent that maximises the return less a penalty, under the risk parameters of each episode."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from ..interface import Base, Json, Script, extend
from . import mixing, selection, verdict
from .advantages import LEAST_SLOPE, LONG_LAMBDA, POLICY_LAMBDA, surprise_penalty, tail_advantages
from .collector import CvarCollector
from .constraint import CvarConstraint

# A tail needs new episodes more than new passes over the old ones, and a precise critic. A limit is on the plain sum.
DEFAULTS = dict(num_envs=64, update_epochs=2, vf_coef=5.0, gamma=1.0, eval_episodes=None)
CRITIC_LAMBDA = 0.9  # the critics must see real outcomes far ahead to learn a tail
NARROWING_SHARE = 0.1  # the last share of a run; earlier, a policy with little noise would stop learning
ENTROPY_FLOOR = 0.3  # about one action in ten that is not the favourite; also the weight of its bonus
FLOOR_DECAY = 1.3  # over the run, so that the floor is gone in time for the last quarter
BARRIER_COEF = 0.01  # an action that is worse by one std of the advantages keeps a probability of this order
ENTROPY_COEF = 0.02  # beside --ent-coef, since the first cautious policy is seldom the best
LAST_ACTION_DECAY = 0.2  # of the weights from the last action, in each update; what really helps is learned again


def cvar_agent(script: Script) -> Any:
    """The script's own Agent, with CvarAgent laid over it."""
    return extend(script.Agent, CvarAgent, script=script)


class SteadyStats(Base):
    """The network sees its lead in units of the returns' std. If that followed the policy, so would every input."""

    def update(self, samples: Array, memory: float = math.inf) -> None:
        super().update(samples)


class CvarAgent(Base):
    script: Script
    EXTRA_INPUTS = CvarCollector.INPUTS

    def __init__(self, args: Any, env: Any) -> None:
        if args.gae_lambda not in (None, CRITIC_LAMBDA):
            self.script.say("warning: --gae-lambda has no effect with a CVaR limit or frontier")
        args = replace(args, gae_lambda=CRITIC_LAMBDA, bootstrap_truncation=False)  # a time limit ends an episode
        super().__init__(self.script.fit(args, **DEFAULTS), env)
        self.Collector: Any = extend(self.Collector, CvarCollector)
        self.constraint = CvarConstraint(args.cvar_limit, args.cvar_alpha)
        self.return_stats = extend(self.script.RunningStats, SteadyStats)().to(self.device)
        self.selection = selection.Selection()
        self.noise_offset = 0.0
        self.is_box = isinstance(self.actions, self.script.BoxActions)

    def objective(self, advantages: Array, rollout: Any, last: Any, predicted: tuple[Array, Array]) -> Array:
        """The advantages of the return less its penalty. Only the policy pays: the critics learn the true return."""
        aversion = rollout.risk[..., 1]
        if self.constraint.long:
            values = np.vecdot(*predicted)
            surprises = self.script.gae(rollout.rewards, values, rollout.done, rollout.done, self.args.gamma, 0.0)
            penalty = surprise_penalty(surprises * rollout.valid, aversion, self.return_stats.std)
            return self.mean_advantages(rollout, last, predicted, LONG_LAMBDA) - penalty
        names = ("risk", "discounted_return", "time")
        risk, so_far, time = (np.concatenate([vars(rollout)[name], vars(last)[name][None]]) for name in names)
        needed = risk[..., 0] - so_far  # to reach v
        safety, chance_below = tail_advantages(self.script, needed, self.args.gamma**time, predicted, rollout.done)
        # Divide by the objective's expected slope, or very averse episodes would outweigh all others.
        slope = 1 + aversion * (chance_below[:-1] + LEAST_SLOPE * self.args.cvar_alpha)
        return (self.mean_advantages(rollout, last, predicted, POLICY_LAMBDA) + aversion * safety) / slope

    def mean_advantages(self, rollout: Any, last: Any, predicted: tuple[Array, Array], lam: float) -> Array:
        """Override this to maximise one quantity while the limit concerns another."""
        return self.script.gae(rollout.rewards, np.vecdot(*predicted), rollout.done, rollout.done, self.args.gamma, lam)

    def anneal(self, share: float) -> None:
        self.annealing = share
        self.set_noise()
        # A short trace would mistake the critics' errors about the last action for advantages, and lock a habit in.
        # So its weights decay before each rollout, though no faster than they can be learned.
        pace = share * min(1, self.args.learning_rate / self.script.Args.learning_rate)
        self.encoder.weight.data[:, self.last_action] *= 1 - LAST_ACTION_DECAY * pace

    def set_noise(self) -> None:
        """Each random action can land in the tail, so the noise of all kinds of actions falls, but only at the end."""
        self.noise_offset = -self.script.NARROWING * max(0, 1 - self.annealing / NARROWING_SHARE)
        if self.is_box:
            # In long episodes the penalty would shrink the noise at once, and the rewards' own noise would then hide
            # what an action does. So it is not learned there, and falls twice as far at the end.
            held = self.constraint.long and self.args.anneal_lr
            self.actions.log_std.requires_grad_(not held)
            self.actions.noise_offset = self.noise_offset * (1 + held)

    def policy(self, features: Tensor, masks: Tensor) -> Tensor:
        outputs = super().policy(features, masks)
        return outputs if self.is_box else outputs / math.exp(self.noise_offset)  # a temperature

    def exploration_bonus(self, outputs: Tensor, entropy: Tensor) -> Tensor:
        """Larger for discrete actions: a policy that is certain under some risk parameters tries none under others."""
        bonus = super().exploration_bonus(outputs, entropy)
        if self.is_box:
            return bonus
        floor = ENTROPY_FLOOR * max(0, 1 - FLOOR_DECAY * (1 - self.annealing))
        # Entropy's pull fades as an action dies out, but a log barrier's does not, so a rare state can still learn.
        probs = torch.cat([part.softmax(-1) for part in outputs.split(self.actions.sizes, -1)], -1)
        barrier = probs.clamp(min=1e-30).log().mean(-1)  # flat where masked
        extra = BARRIER_COEF * barrier + ENTROPY_COEF * entropy
        return bonus + ENTROPY_FLOOR * entropy.clamp(max=floor) + self.annealing * extra

    def after_update(self, rollout: Any, episodes: Any) -> Json:
        self.script.require(not (rollout.done & ~rollout.game_over).any(), verdict.LOST_LIVES)
        risk = rollout.risk[rollout.valid & rollout.game_over]
        progress = self.global_step / self.args.total_timesteps
        returns = episodes.discounted_returns
        self.constraint.worst = float(returns.min(initial=self.constraint.worst))
        self.constraint.track_lengths(episodes.lengths, self.args.total_timesteps, progress)
        logs = self.constraint.steer(returns, risk, self.return_stats.std, progress, self.script.sample_cvar)
        self.selection = selection.Selection([[self.constraint.threshold, self.constraint.aversion()]], [1.0])
        logs |= super().after_update(rollout, episodes)
        self.noise_correlation = 0.0  # the limit is steered by the returns of training, so they must be the policy's
        return logs

    def estimate(self, returns: list[list[float]]) -> mixing.Estimates:
        """What a policy is selected by, from the returns of each pair."""
        return mixing.estimate(returns, self.args.cvar_alpha)

    def select(self) -> None:
        """From now on, play the best measured mix for the limit."""
        found = self.selection
        found.shares = mixing.choose(self.estimate(found.returns), self.args.cvar_limit, found.wariness).tolist()

    def evaluate(self) -> Json:
        summary: Json = {}
        if self.selection.returns:
            self.select()
            if self.args.cvar_frontier and not self.args.eval_only:
                summary["frontier"] = selection.measure_frontier(self.script, self)
                print(verdict.frontier_table(summary["frontier"]))
        summary["eval"] = verdict.judge(self.script, self)
        verdict.explain(self.script, self, summary["eval"] or {})
        return summary

    def get_extra_state(self) -> Json:  # torch saves this with the weights
        return {"constraint": asdict(self.constraint), "selection": vars(self.selection)}

    def set_extra_state(self, state: Json) -> None:
        settings = {"limit": self.args.cvar_limit, "alpha": self.args.cvar_alpha}
        self.constraint = CvarConstraint(**state["constraint"] | settings)
        self.selection = selection.Selection(**state["selection"])
        self.set_noise()  # which depends on the length of the episodes
