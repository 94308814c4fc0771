"""Draws the risk parameters of training, and steers a share of them to the limit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from ..interface import Logs
from .mixing import MIN_TAIL
from .settings import CvarSettings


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
    worst: float = math.inf  # of all returns in training
    returns: list[float] = field(default_factory=list)  # of recent steered episodes
    others: list[float] = field(default_factory=list)  # of the other recent episodes
    settings: CvarSettings = field(default_factory=CvarSettings)

    def __post_init__(self) -> None:
        self.find_thresholds()

    def track_lengths(self, lengths: Array) -> None:
        if len(lengths):
            memory = MIN_TAIL / self.alpha if self.length else 0  # episodes
            self.length += float((lengths - self.length).sum()) / (len(lengths) + memory)

    def surprise_weight(self) -> float:
        """From 0 to 1. It grows with the episodes' length, because the shortfall's noise does."""
        beyond = self.length - self.settings.surprise_from
        return min(max(beyond / self.settings.surprise_span, 0), 1)

    def find_thresholds(self) -> None:
        """The best v is the alpha-quantile of the best policy, so it is among
        today's low returns.
        """
        returns = self.others + self.returns or [0.0]
        self.thresholds = np.quantile(returns, np.linspace(0, 1, 100) ** 2 * (1 + self.alpha) / 2)
        self.std = float(np.std(returns))

    def aversion(self, factor: float = 1.0) -> float:
        highest = self.settings.max_aversion
        return min(factor * min(self.multiplier / self.alpha, highest), highest)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rows (v, k, steered). Mild pairs teach the policy the task, and strict ones caution."""
        settings = self.settings
        steered = rng.random(count) < settings.steered_share
        steered_v = rng.normal(self.threshold, settings.jitter * self.spread, count)
        steered_k = rng.lognormal(0, settings.aversion_jitter, count) * self.multiplier / self.alpha

        v = rng.normal(rng.choice(self.thresholds, count), settings.jitter * self.thresholds.std())
        if self.limit is not None:
            # On a log scale, because the tighter the limit is, the closer the best v lies to it.
            near = self.limit + self.std * settings.headroom * 0.01 ** rng.random(count)
            v = np.where(rng.random(count) < settings.near_share, near, v)
            v = np.where(rng.random(count) < settings.alike_share, steered_v, v)
        # A frontier's steered pair pulls to the safe end, and would drown a rare bold one.
        neutral_share = settings.neutral_share * (4 if self.limit is None else 1)
        k = np.expm1(rng.uniform(0, math.log1p(settings.drawn_aversion), count))
        k[rng.random(count) < neutral_share] = 0

        v[steered] = steered_v[steered]
        k[steered] = steered_k[steered].clip(max=settings.max_aversion)
        return np.column_stack([v, k, steered])

    def candidates(self, rng: np.random.Generator) -> list[list[float]]:
        """The pairs to measure, most needed first: many k at the steered v, and some at lower ones.

        The actions' noise in training may have pushed the steered k up, and a tail that steering
        has not seen may have left it too low.
        """
        factors = (1, 4, 1 / 4, 16, 2, 1 / 2, 1 / 16, 1 / 64)
        ladder = [[self.threshold, self.aversion(factor)] for factor in factors]
        lowest = self.threshold - self.spread if self.limit is None else self.limit
        lower = [[lowest + part * (v - lowest), k] for part in (0.1, 0.5) for v, k in ladder[:4]]
        others = [[v, k] for v, k, steered in self.draw(rng, 200).tolist() if k and not steered]
        pairs = [*ladder[:2], [0.0, 0.0], *ladder[2:], *lower, *others]
        return [pair for i, pair in enumerate(pairs) if pair not in pairs[:i]]

    def steer(self, returns: Array, risk: Array, return_std: float, sample_cvar: Callable) -> Logs:
        """Learn from the episodes that have just ended, and the rows that they had drawn."""
        steered = risk[:, 2] > 0
        below = (returns < risk[:, 0])[steered].mean() if self.spread and steered.any() else None
        logs = self.update(returns[steered].tolist(), return_std, sample_cvar, below)
        self.others = self.recent(self.others, returns[~steered].tolist())
        self.find_thresholds()
        return logs

    def recent(self, old: list[float], new: list[float]) -> list[float]:
        """Enough episodes for two full tails; down to half a tail if they are long, and so few."""
        count = (2 - 1.5 * self.surprise_weight()) * MIN_TAIL / self.alpha
        return (old + new)[-max(math.ceil(count), len(new)) :]

    def update(
        self,
        new: list[float],
        return_std: float,
        sample_cvar: Callable,
        below: float | None = None,
    ) -> Logs:
        """Move k and v, given the steered episodes that have just ended and their share below v."""
        settings = self.settings
        self.returns = self.recent(self.returns, new)
        if not new or len(self.returns) * self.alpha < MIN_TAIL / 2 or not return_std:
            return {"train/cvar_multiplier": self.multiplier}
        cvar, stderr = sample_cvar(np.array(self.returns), self.alpha)
        new_share = len(new) / len(self.returns)  # as a rate, this counts each episode once
        if not (self.spread or self.integral) and self.limit is not None and cvar < self.limit:
            self.integral = settings.first_aversion * self.alpha

        # The scale comes from the lower tail, because a long upper one would inflate a std.
        beyond_tail = float(np.quantile(self.returns, min(1, 2 * self.alpha)))
        self.spread = max(beyond_tail - cvar, settings.least_spread * return_std)
        # It aims half a standard error above the limit, since selection will need that room.
        shortfall = self.spread if self.limit is None else self.limit + stderr / 2 - cvar
        error = shortfall / (abs(shortfall) + self.spread)
        self.integral += settings.aversion_pace * new_share * error * (self.alpha + self.integral)
        self.integral = min(max(self.integral, 0.0), settings.max_aversion * self.alpha)
        self.multiplier = self.integral * math.exp(error)

        if below is None:
            self.threshold = self.first_threshold(cvar)
        else:
            self.threshold = self.next_threshold(cvar, below, new_share, return_std)
        return {"train/cvar": cvar, "train/cvar_multiplier": self.multiplier}

    def first_threshold(self, cvar: float) -> float:
        """A policy adapts to a low v and keeps it low, so v starts halfway from limit to mean."""
        limit = cvar if self.limit is None else self.limit
        mean = float(np.mean(self.returns))
        return min((limit + mean) / 2, mean)

    def next_threshold(
        self, cvar: float, below: float, new_share: float, return_std: float
    ) -> float:
        """Follow the objective's slope in v, which is k (alpha - the share of returns below v)."""
        settings = self.settings
        slope = max(1 - below / self.alpha, -3)  # one bad rollout can put most episodes below v
        reach = max(self.threshold - cvar, 0) + 2 * settings.least_spread * return_std
        threshold = self.threshold + settings.threshold_pace * new_share * slope * reach
        if self.limit is None:
            return float(threshold)
        # The best v is not below the limit. But one above the mean would make risk look harmless.
        return float(max(threshold, min(self.limit, float(np.mean(self.returns)))))
