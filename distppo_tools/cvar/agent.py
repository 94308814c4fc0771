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
    FittedArgs,
    Logs,
    Rollout,
    Script,
    Task,
    changed,
    extend,
)
from . import advice, mixing, selection, verdict
from .advantages import surprise_penalty, tail_advantages
from .collector import CvarCollector, RiskRollout
from .constraint import CvarConstraint
from .inputs import RiskInputs
from .settings import CvarSettings, read_settings


def fit_defaults(script: Script, args: Args, task: Task, settings: CvarSettings) -> FittedArgs:
    """A tail needs new episodes more than new passes over old ones, and a precise critic.

    A limit is on the plain sum of the rewards. There is no pull towards unusual states, because
    those are where the tail is.
    """
    chosen: dict = dict(num_envs=64, update_epochs=2, vf_coef=5.0, gamma=1.0, gae_lambda=0.9)
    chosen |= dict(novelty_coef=0.0)
    rollout = (args.num_envs or chosen["num_envs"]) * args.num_steps
    epochs = args.total_timesteps / rollout * (args.update_epochs or chosen["update_epochs"])
    chosen["num_minibatches"] = min(max(round(settings.gradient_steps / epochs), 4), 16)
    if script.SCRIPT == "distppo_categorical":  # whose cross-entropy is larger than a pinball loss
        del chosen["vf_coef"]
    unset = {name: x for name, x in chosen.items() if getattr(args, name) is None}
    fitted = script.fit_defaults(changed(args, unset | {"bootstrap_truncation": False}), task)
    fitted.eval_episodes = args.eval_episodes  # None is as many as the verdict needs
    return script.checked_size(fitted, task)


def cvar_agent(script: Script) -> "type[CvarAgent]":
    """The script's own Agent, with CvarAgent laid over it."""
    return extend(script.Agent, CvarAgent, script=script)


class CvarAgent(Agent):
    script: Script
    EXTRA_INPUTS = RiskInputs.WIDTH

    def __init__(self, args: Args, task: Task) -> None:
        settings = read_settings(self.script, args.cvar_options)
        super().__init__(fit_defaults(self.script, args, task, settings), task)
        self.settings = settings
        self.Collector = extend(self.Collector, CvarCollector)
        self.inputs_class = RiskInputs
        self.constraint = CvarConstraint(args.cvar_limit, args.cvar_alpha, settings=settings)
        self.selection = selection.Selection()
        self.noise_offset = 0.0
        self.is_box = isinstance(task.action_space, spaces.Box)

    def risk_inputs(self) -> RiskInputs:
        std = self.return_stats.std
        detail = 1 - self.constraint.surprise_weight()
        return self.inputs_class(self.args.gamma, self.task.time_limit, std, detail)

    def draws_pairs(self) -> bool:
        """Whether the policy has risk parameters to draw, and sees them."""
        return bool(self.selection.pairs) and self.inputs_class.SEES_PAIRS

    def objective(self, advantages: Tensor, rollout: Rollout, features: Tensor) -> Tensor:
        """The advantages of the return less its penalty. The critics learn the true return."""
        steps = self.script.map_fields(self.script.as_array, cast(RiskRollout, rollout))
        outcomes, probs = map(self.script.as_array, self.predict(features))
        values = np.vecdot(outcomes, probs)
        arrays = vars(steps)
        rewards, done, risk, time = (arrays[x] for x in ("rewards", "done", "risk", "time"))
        gamma = self.args.gamma
        settings = self.settings
        weight = self.constraint.surprise_weight()

        surprises = self.script.gae(rewards, values, done, done, gamma, 0.0) * arrays["valid"]
        penalty = surprise_penalty(surprises, risk[..., 1], self.return_stats.std, settings.prize)

        # With one more row, for where the last step leads.
        needed = risk[..., 0] - arrays["discounted_return"]  # to reach v
        needed = np.vstack([needed, needed[-1] - gamma ** time[-1] * rewards[-1]])
        discount = gamma ** np.vstack([time, time[-1] + 1])
        lam = settings.shortfall_lambda
        predicted = (outcomes, probs)
        safety, chance = tail_advantages(self.script, needed, discount, predicted, done, lam)
        aversion = (1 - weight) * risk[..., 1]
        # Divide by the objective's expected slope, or very averse episodes would outweigh all.
        slope = 1 + aversion * (chance[:-1] + settings.least_slope * self.args.cvar_alpha)

        lam += weight * (settings.surprise_lambda - lam)
        gain = self.mean_advantages(rollout, features, values, lam)
        return gain / self.tensor(slope) + self.tensor(aversion * safety / slope - weight * penalty)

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
        self.encoder.weight.data[:, self.last_action] *= 1 - self.settings.last_action_decay * pace

    def set_noise(self) -> None:
        """Each random action can land in the tail, so all noise falls, but only at the end."""
        late = max(0, 1 - (1 - self.progress) / self.settings.narrowing_share)
        self.noise_offset = -self.args.std_decay * late
        # Noise that was held high must fall further.
        self.actions.noise_offset = (1 + self.constraint.surprise_weight()) * self.noise_offset

    def hold_noise(self) -> None:
        """The surprise penalty would shrink a learned noise at once, and actions that hardly differ
        show nothing. So as far as it counts, the noise goes back to --initial-std.
        """
        if isinstance(self.actions, self.script.BoxActions):
            log_std = self.actions.log_std.data
            initial = math.log(self.args.initial_std)
            log_std += self.constraint.surprise_weight() * (initial - log_std)

    def policy(self, features: Tensor, allowed: Tensor) -> Tensor:
        outputs = super().policy(features, allowed)
        return outputs if self.is_box else outputs / math.exp(self.noise_offset)  # a temperature

    def exploration_bonus(self, outputs: Tensor, entropy: Tensor) -> Tensor:
        """Larger for discrete actions, or one that died out under one pair is lost to all."""
        bonus = super().exploration_bonus(outputs, entropy)
        if isinstance(self.actions, self.script.BoxActions):
            return bonus
        weight = self.settings.entropy_floor
        floor = weight * max(0, 1 - self.progress - self.settings.narrowing_share)
        extra = self.settings.entropy_coef * (1 - self.progress) * entropy
        return bonus + extra + weight * entropy.clamp(max=floor)

    def after_update(self, rollout: Rollout, episodes: Episodes) -> Logs:
        script = self.script
        script.require((rollout.valid | rollout.game_over).all(), verdict.LOST_LIVES)
        verdict.check_scores(script, self)
        risk = script.as_array(cast(RiskRollout, rollout).risk[rollout.game_over])
        returns = episodes.discounted_returns
        constraint = self.constraint
        constraint.worst = float(returns.min(initial=constraint.worst))
        constraint.track_lengths(episodes.lengths)
        self.hold_noise()
        self.set_noise()
        std = self.return_stats.std
        logs = constraint.steer(returns, risk, std, script.sample_cvar)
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
        result = summary["eval"] = verdict.judge(self.script, self, worst)
        if result and self.args.cvar_limit is not None and self.draws_pairs():
            result |= advice.price(self.script, self, result)
        advice.explain(self.script, self, result or {})
        return summary

    def get_extra_state(self) -> dict:  # torch saves this with the weights
        constraint = asdict(self.constraint)
        del constraint["settings"]  # they are among the run's
        return {"constraint": constraint, "selection": vars(self.selection)}

    def set_extra_state(self, state: dict) -> None:
        given = {"limit": self.args.cvar_limit, "alpha": self.args.cvar_alpha}
        self.constraint = CvarConstraint(**state["constraint"] | given, settings=self.settings)
        self.selection = selection.Selection(**state["selection"])
        self.set_noise()  # which depends on the length of the episodes
