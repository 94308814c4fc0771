"""Draws the risk parameters of training, and steers half of them to the limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from ..interface import Logs
from .mixing import MIN_TAIL

# The mean then does little but break ties, as in return capping: arxiv.org/abs/2504.20887.
MAX_AVERSION = 1000
# The most in an episode that is not steered: stricter ones teach little of the task.
DRAWN_AVERSION = 100
# Once the limit is missed; from 0, caution would come when the policy has ceased to explore.
FIRST_AVERSION = 10
# steered; the rest may share its v, or have one near the limit, and have k = 0
LIMIT_SHARES = (0.5, 0.35, 0.7, 0.1)
# The steered half pulls to the safe end, and would drown a rarely played bold one.
FRONTIER_SHARES = (0.5, 0, 0, 0.4)
# The best v lies up to so many std above the limit, and the closer the tighter the limit is.
HEADROOM = 0.7
# Of a drawn v, as a share of its spread, so that the network learns the neighbours too.
JITTER = 0.1
NEAREST = 70  # a v near the limit is drawn on a log scale, down to a 70th of HEADROOM
# Any other v comes from this lower share of the returns; the bold end of a frontier has k = 0.
LOW_SHARE = 0.4
AVERSION_JITTER = 0.25  # of the steered log k, for the same reason as JITTER
LONG_EPISODE = 80  # steps, beyond which one action moves the shortfall too little to learn from
LENGTH_MEMORY = 64  # episodes, so that a few which end early do not change the method
# Aversions to measure in long episodes; every third comes first, in case few can be afforded.
RUNGS = 10
# Of the recent episodes in a run, at least; with fewer, k could not cross its range in time.
RENEWALS = 20
# Of the returns' std, so that a policy whose tail is one sure return can still be steered.
LEAST_SPREAD = 0.01
STEEPEST = -3  # slope in v, as one bad rollout can put many episodes below it
AVERSION_PACE = 0.5  # for each renewal of the recent episodes; faster, k would follow the noise
THRESHOLD_PACE = 0.2  # likewise for v


@dataclass
class CvarConstraint:
    """A PI controller raises the steered k while its episodes fall short of the limit.

    Without a limit they always do, so it heads for the frontier's safe end, which is the hardest to
    learn.
    """

    limit: float | None
    alpha: float
    threshold: float = 0.0  # the steered v
    multiplier: float = 0.0  # the steered k, times alpha
    integral: float = 0.0  # of the PI controller
    spread: float = 0.0  # of the steered episodes' lower tail; 0 until steering starts
    length: float = 0.0  # the mean of recent episodes
    budget: float = math.inf  # episodes in the whole run, at that length
    worst: float = math.inf  # of all returns in training
    returns: list[float] = field(default_factory=list)  # of recent steered episodes
    others: list[float] = field(default_factory=list)  # of the other recent episodes

    def __post_init__(self) -> None:
        self.find_thresholds()

    @property
    def long(self) -> bool:
        """Whether the surprise teaches caution, in place of the shortfall.

        Then only k matters, and v does not.
        """
        return self.length > LONG_EPISODE

    def track_lengths(self, lengths: Array, total_steps: float, progress: float) -> None:
        """Skill can make episodes longer or shorter.

        A new method needs time, so only the run's first half counts.
        """
        if len(lengths) and progress < 0.5:
            share = len(lengths) / (len(lengths) + LENGTH_MEMORY) if self.length else 1
            self.length += share * (float(lengths.mean()) - self.length)
            self.budget = total_steps / self.length

    def find_thresholds(self) -> None:
        """The best v is the alpha-quantile of some policy, and a safer policy's lies higher among
        today's returns.
        """
        returns = self.others + self.returns or [0.0]
        self.thresholds = np.quantile(
            returns, np.linspace(0, 1, 100) ** 2 * (LOW_SHARE + (1 - LOW_SHARE) * self.alpha)
        )
        self.std = float(np.std(returns))

    def aversion(self, factor: float = 1.0) -> float:
        return min(factor * self.multiplier / self.alpha, MAX_AVERSION)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rows (v, k, steered).

        Mild ones keep the policy learning the task, while strict ones teach it caution.
        """
        shares = FRONTIER_SHARES if self.limit is None else LIMIT_SHARES
        steered, alike, near_limit, neutral = (rng.random(count) < share for share in shares)
        noise = rng.normal(size=(2, count))  # for v and for log k
        v = rng.choice(self.thresholds, count) + JITTER * self.thresholds.std() * noise[0]
        if self.limit is not None:
            v = np.where(
                near_limit, self.limit + self.std * HEADROOM / NEAREST ** rng.random(count), v
            )
        k = np.expm1(rng.uniform(0, math.log1p(DRAWN_AVERSION), count)) * ~neutral
        v = np.where(steered | alike, self.threshold + JITTER * self.spread * noise[0], v)
        jittered = np.exp(AVERSION_JITTER * noise[1]) * self.multiplier / self.alpha
        k = np.where(steered, jittered.clip(max=MAX_AVERSION), k)
        return np.column_stack([v, k, steered])

    def candidates(self, rng: np.random.Generator) -> list[list[float]]:
        """The pairs to measure, most needed first: a range of k at the steered and at lower v, k =
        0, and others.
        """
        # The whole range of k, since the actions' noise in training has pushed the steered one too
        # high.
        if self.long:
            aversions = np.expm1(np.linspace(math.log1p(MAX_AVERSION), 0, RUNGS)).tolist()
            return [
                [self.threshold, aversions[i]] for i in sorted(range(RUNGS), key=lambda i: i % 3)
            ]
        lowest = self.threshold - self.spread if self.limit is None else self.limit
        ladder = [
            [self.threshold, self.aversion(factor)] for factor in (1, 2, 0.5, 4, 0.25, 16, 0.1)
        ]
        lower = [[lowest + share * (v - lowest), k] for share in (0.1, 0.5) for v, k in ladder[:5]]
        others = [[v, k] for v, k, steered in self.draw(rng, 200).tolist() if k and not steered]
        pairs = [*ladder[:2], [0.0, 0.0], *lower[:2], *ladder[2:], *lower[2:], *others]
        return [pair for i, pair in enumerate(pairs) if pair not in pairs[:i]]

    def steer(
        self, returns: Array, risk: Array, return_std: float, progress: float, sample_cvar: Callable
    ) -> Logs:
        """Learn from the episodes that have just ended, and the rows that they had drawn."""
        steered = risk[:, 2] > 0
        below = (returns < risk[:, 0])[steered].mean() if self.spread and steered.any() else None
        logs = self.update(returns[steered].tolist(), return_std, progress, sample_cvar, below)
        self.others = self.recent(self.others, returns[~steered].tolist())
        self.find_thresholds()
        return logs

    def recent(self, old: list[float], new: list[float]) -> list[float]:
        """Enough episodes for two full tails; in a run with few, down to half a tail."""
        count = np.clip(
            LIMIT_SHARES[0] * self.budget / RENEWALS,
            MIN_TAIL / 2 / self.alpha,
            2 * MIN_TAIL / self.alpha,
        )
        return (old + new)[-max(math.ceil(count), len(new)) :]

    def update(
        self,
        new: list[float],
        return_std: float,
        progress: float,
        sample_cvar: Callable,
        below: float | None = None,
    ) -> Logs:
        """Move k and v, given the steered episodes that have just ended, and
        their share below v.
        """
        self.returns = self.recent(self.returns, new)
        if not new or len(self.returns) * self.alpha < MIN_TAIL / 2 or not return_std:
            return {"train/cvar_multiplier": self.multiplier}
        cvar, stderr = sample_cvar(np.array(self.returns), self.alpha)
        new_share = len(new) / len(self.returns)  # as a rate, this counts each episode once
        if not (self.spread or self.integral) and self.limit is not None and cvar < self.limit:
            self.integral = FIRST_AVERSION * self.alpha

        # The scale comes from the lower tail: a long upper one would inflate a std, and the
        # multiplier would creep.
        self.spread = max(
            float(np.quantile(self.returns, min(1, 2 * self.alpha))) - cvar,
            LEAST_SPREAD * return_std,
        )
        # Selection will need room.
        shortfall = self.spread if self.limit is None else self.limit + stderr / 2 - cvar
        error = shortfall / (abs(shortfall) + self.spread)
        self.integral += AVERSION_PACE * new_share * error * (self.alpha + self.integral)
        self.integral = min(max(self.integral, 0.0), MAX_AVERSION * self.alpha)
        self.multiplier = self.integral * math.exp(error)

        if below is None:
            self.threshold = self.first_threshold(cvar, progress)
        else:
            self.threshold = self.next_threshold(cvar, progress, below, new_share, return_std)
        return {"train/cvar": cvar, "train/cvar_multiplier": self.multiplier}

    def first_threshold(self, cvar: float, progress: float) -> float:
        """A policy adapts to a low v and keeps it low, so start where the alpha-quantile should end
        up.
        """
        mean = float(np.mean(self.returns))
        limit = cvar if self.limit is None else self.limit
        # several, since one may jump between outcomes
        levels = np.linspace(0.5, 1.5, 11) * min(self.alpha, 2 / 3)
        quantile = np.quantile(self.returns, levels).mean()
        threshold = float(quantile + ((limit + mean) / 2 - quantile) * max(0, 1 - 2 * progress))
        # The best policy's v is not below the limit. But one above the mean would make it
        # indifferent to risk.
        return max(threshold, min(limit, mean))

    def next_threshold(
        self, cvar: float, progress: float, below: float, new_share: float, return_std: float
    ) -> float:
        """Follow the Lagrangian's slope in v, k (alpha - below).

        The quantile would lag, as returns pile up above v.
        """
        slope = max(1 - below / self.alpha, STEEPEST)
        reach = max(self.threshold - cvar, 0) + 2 * LEAST_SPREAD * return_std
        # Exploration puts many episodes below any v. If k can rise no more, v must go where a met
        # limit would have it. A v that is too high makes the policy bolder and the gap wider, so
        # the gap is bounded, and ends halfway.
        gap = float(
            min(np.quantile(self.returns, self.alpha) - cvar, HEADROOM * np.std(self.returns))
        )
        gap *= self.aversion() == MAX_AVERSION and progress < 0.5
        floor = (
            -math.inf if self.limit is None else min(self.limit + gap, float(np.mean(self.returns)))
        )
        return float(max(self.threshold + THRESHOLD_PACE * new_share * slope * reach, floor))
