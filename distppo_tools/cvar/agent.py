"""An Agent that maximises the return less a penalty, under the risk parameters of each episode."""

import math
from dataclasses import asdict
from typing import cast

import numpy as np
from gymnasium import spaces
from numpy import ndarray as Array
from torch import Tensor

from ..interface import (
    Agent,
    Args,
    Episodes,
    Logs,
    Rollout,
    RunningStats,
    Script,
    Task,
    changed,
    extend,
)
from . import mixing, selection, verdict
from .advantages import LEAST_SLOPE, LONG_LAMBDA, POLICY_LAMBDA, surprise_penalty, tail_advantages
from .collector import CvarCollector, RiskRollout
from .constraint import CvarConstraint
from .inputs import RiskInputs

# A tail needs new episodes more than new passes over old ones, and a precise critic that sees real
# outcomes far ahead. A limit is on the plain sum.
DEFAULTS = dict(num_envs=64, update_epochs=2, vf_coef=5.0, gamma=1.0, gae_lambda=0.9)
DEFAULTS |= dict(novelty_coef=0.0)  # unusual states are where the tail is
NARROWING_SHARE = 0.1  # the last share of a run; earlier, a quiet policy would stop learning
ENTROPY_FLOOR = 0.3  # about one action in ten is not the favourite; also the weight of its bonus
FLOOR_DECAY = 1.3  # over the run, so that the floor is gone in time for the last quarter
ENTROPY_COEF = 0.02  # beside --ent-coef, since the first cautious policy is seldom the best
LAST_ACTION_DECAY = 0.2  # of its weights in each update; what really helps is learned again


def cvar_agent(script: Script) -> "type[CvarAgent]":
    """The script's own Agent, with CvarAgent laid over it."""
    return extend(script.Agent, CvarAgent, script=script)


class SteadyStats(RunningStats):
    """The network sees its lead in std of the return. If that drifted, so would every input."""

    def update(self, samples: Tensor, memory: float = math.inf, may_narrow: bool = True) -> None:
        super().update(samples)


class CvarAgent(Agent):
    script: Script
    EXTRA_INPUTS = RiskInputs.WIDTH

    def __init__(self, args: Args, task: Task) -> None:
        unset = {name: x for name, x in DEFAULTS.items() if getattr(args, name) is None}
        ends_at_limit = {"bootstrap_truncation": False}
        fitted = self.script.fit_defaults(changed(args, unset | ends_at_limit), task)
        fitted.eval_episodes = args.eval_episodes  # None is as many as the verdict needs
        super().__init__(self.script.checked_size(fitted, task), task)
        self.Collector = extend(self.Collector, CvarCollector)
        self.inputs_class = RiskInputs
        self.constraint = CvarConstraint(args.cvar_limit, args.cvar_alpha)
        self.return_stats.__class__ = extend(self.script.RunningStats, SteadyStats)
        self.selection = selection.Selection()
        self.noise_offset = 0.0
        self.is_box = isinstance(task.action_space, spaces.Box)

    def risk_inputs(self) -> RiskInputs:
        std = self.return_stats.std
        return self.inputs_class(self.args.gamma, self.task.time_limit, std, self.constraint.long)

    def draws_pairs(self) -> bool:
        """Whether the policy has risk parameters to draw, and sees them."""
        return bool(self.selection.pairs) and self.inputs_class is RiskInputs

    def objective(self, advantages: Tensor, rollout: Rollout, features: Tensor) -> Tensor:
        """The advantages of the return less its penalty. The critics learn the true return."""
        steps = self.script.map_fields(self.script.as_array, cast(RiskRollout, rollout))
        outcomes, probs = map(self.script.as_array, self.predict(features))
        values = np.vecdot(outcomes, probs)
        arrays = vars(steps)
        rewards, done, risk, time = (arrays[x] for x in ("rewards", "done", "risk", "time"))
        gamma = self.args.gamma
        aversion = risk[..., 1]
        if self.constraint.long:
            surprises = self.script.gae(rewards, values, done, done, gamma, 0.0) * arrays["valid"]
            penalty = surprise_penalty(surprises, aversion, self.return_stats.std)
            return self.mean_advantages(rollout, features, values, LONG_LAMBDA) - self.tensor(
                penalty
            )

        # With one more row, for where the last step leads.
        needed = risk[..., 0] - arrays["discounted_return"]  # to reach v
        needed = np.vstack([needed, needed[-1] - gamma ** time[-1] * rewards[-1]])
        discount = gamma ** np.vstack([time, time[-1] + 1])
        safety, chance = tail_advantages(self.script, needed, discount, (outcomes, probs), done)
        # Divide by the objective's expected slope, or very averse episodes would outweigh all.
        slope = 1 + aversion * (chance[:-1] + LEAST_SLOPE * self.args.cvar_alpha)
        gain = self.mean_advantages(rollout, features, values, POLICY_LAMBDA)
        return (gain + self.tensor(aversion * safety)) / self.tensor(slope)

    def mean_advantages(
        self, rollout: Rollout, features: Tensor, values: Array, lam: float
    ) -> Tensor:
        """Override this to maximise one quantity while the limit concerns another."""
        done = rollout.done
        return self.script.gae(
            rollout.rewards, self.tensor(values), done, done, self.args.gamma, lam
        )

    def anneal(self, progress: float) -> None:
        self.progress = progress
        self.set_noise()
        # A short trace would take the critics' errors about the last action for advantages, and
        # lock a habit in. So its weights decay, though no faster than they can be learned.
        pace = (1 - progress) * min(1, self.args.learning_rate / self.script.Args.learning_rate)
        self.encoder.weight.data[:, self.last_action] *= 1 - LAST_ACTION_DECAY * pace

    def set_noise(self) -> None:
        """Each random action can land in the tail, so all noise falls, but only at the end."""
        late = max(0, 1 - (1 - self.progress) / NARROWING_SHARE)
        self.noise_offset = -self.args.std_decay * late
        if isinstance(self.actions, self.script.BoxActions):
            # In long episodes the penalty would shrink the noise at once, and the rewards' own
            # noise would hide what an action does. So it is not learned there, and falls twice as
            # far.
            held = self.constraint.long and self.args.std_decay > 0
            self.actions.log_std.requires_grad_(not held)
            self.actions.noise_offset = 2 * self.noise_offset if held else self.noise_offset

    def policy(self, features: Tensor, allowed: Tensor) -> Tensor:
        outputs = super().policy(features, allowed)
        return outputs if self.is_box else outputs / math.exp(self.noise_offset)  # a temperature

    def exploration_bonus(self, outputs: Tensor, entropy: Tensor) -> Tensor:
        """Larger for discrete actions, or one that died out under one pair is lost to all."""
        bonus = super().exploration_bonus(outputs, entropy)
        if isinstance(self.actions, self.script.BoxActions):
            return bonus
        floor = ENTROPY_FLOOR * max(0, 1 - FLOOR_DECAY * self.progress)
        extra = ENTROPY_COEF * (1 - self.progress) * entropy
        return bonus + extra + ENTROPY_FLOOR * entropy.clamp(max=floor)

    def after_update(self, rollout: Rollout, episodes: Episodes) -> Logs:
        script = self.script
        script.require((rollout.valid | rollout.game_over).all(), verdict.LOST_LIVES)
        verdict.check_scores(script, self)
        risk = script.as_array(cast(RiskRollout, rollout).risk[rollout.game_over])
        returns = episodes.discounted_returns
        constraint = self.constraint
        constraint.worst = float(returns.min(initial=constraint.worst))
        constraint.track_lengths(episodes.lengths, self.args.total_timesteps, self.progress)
        std = self.return_stats.std
        logs = constraint.steer(returns, risk, std, self.progress, script.sample_cvar)
        self.selection = selection.Selection([[constraint.threshold, constraint.aversion()]], [1.0])
        return logs | super().after_update(rollout, episodes)

    def estimate(self, returns: list[list[float]]) -> mixing.Estimates:
        """What a policy is selected by, from the returns of each pair."""
        return mixing.estimate(returns, self.args.cvar_alpha)

    def select(self) -> None:
        """From now on, play the best measured mix for the limit."""
        found = self.selection
        shares = mixing.choose(self.estimate(found.returns), self.args.cvar_limit, found.wariness)
        found.shares = shares.tolist()

    def evaluate(self) -> dict:
        summary: dict = {}
        if self.selection.returns:
            self.select()
            if self.args.cvar_frontier and not self.args.eval_only:
                summary["frontier"] = selection.measure_frontier(self.script, self)
                print(verdict.frontier_table(summary["frontier"]))
        worst = min([self.constraint.worst, *map(min, self.selection.returns)])
        summary["eval"] = verdict.judge(self.script, self, worst)
        verdict.explain(self.script, self, summary["eval"] or {})
        return summary

    def get_extra_state(self) -> dict:  # torch saves this with the weights
        return {"constraint": asdict(self.constraint), "selection": vars(self.selection)}

    def set_extra_state(self, state: dict) -> None:
        settings = {"limit": self.args.cvar_limit, "alpha": self.args.cvar_alpha}
        self.constraint = CvarConstraint(**state["constraint"] | settings)
        self.selection = selection.Selection(**state["selection"])
        self.set_noise()  # which depends on the length of the episodes
