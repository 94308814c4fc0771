"""From the returns of M pairs of risk parameters to the best mix of two under a limit."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

MIN_TAIL = 10  # episodes: a CVaR from a smaller tail is too noisy to use
SURE = 2  # standard errors


class Estimates(NamedTuple):
    means: Array  # [M]
    floors: Array  # [M, V]: v - E[(v - G)+] / alpha at V thresholds; the highest is the CVaR
    mean_errors: Array  # standard errors of both
    errors: Array
    counts: Array  # [M], of episodes


def estimate(returns_of_each: list[list[float]], alpha: float) -> Estimates:
    levels = np.linspace(0, min(1, 3 * alpha), 13)
    thresholds = np.unique(
        [np.quantile(returns, levels, method="lower") for returns in returns_of_each]
    )
    rows = []
    for returns in map(np.array, returns_of_each):
        # All at once could take gigabytes.
        samples = (v - (v - returns).clip(min=0) / alpha for v in thresholds)
        floors, errors = np.transpose([(x.mean(), x.std() / math.sqrt(len(x))) for x in samples])
        # So few may lack the tail, and the next may be the worst of all.
        if len(returns) * alpha < 2 * MIN_TAIL:
            errors = np.hypot(errors, (thresholds - thresholds[0]) / alpha / len(returns))
        rows.append(
            (returns.mean(), floors, returns.std() / math.sqrt(len(returns)), errors, len(returns))
        )
    return Estimates(*map(np.array, zip(*rows, strict=True)))


def best_mix(means: Array, floors: Array, limit: float) -> Array:
    """The shares [M] of pairs that give the highest mean under the limit; if none meets it, the
    safest alone.

    At each v, `floors` is linear in the shares, as the CVaR itself is not. So the best mix has a
    safe pair that meets the limit, and as much of a bold one as it can carry.
    """
    room = floors[:, None] - min(limit, floors.max())  # [safe, 1, V]
    gaps = floors[:, None] - floors  # [safe, bold, V]
    carried = np.divide(room, gaps, np.ones_like(gaps), where=(room >= 0) & (room < gaps))
    mixed = np.where(
        room >= 0, means[:, None, None] + carried * (means - means[:, None])[..., None], -np.inf
    )
    safe, bold, _ = best = np.unravel_index(mixed.argmax(), mixed.shape)
    return np.bincount([safe, bold], [1 - carried[best], carried[best]], len(means))


def choose(found: Estimates, limit: float | None, wariness: float = 1) -> Array:
    """The best mix that meets the limit with room for the errors of measuring; else the safest.

    Among many brief trials one is lucky, so `wariness` asks more room of a pair with a small share
    of the episodes.
    """
    means, floors, _, errors, counts = found
    limit = -math.inf if limit is None else limit
    sure = floors - errors * np.sqrt(SURE**2 + wariness * np.log(counts.sum() / counts))[:, None]
    # Never one that was seen to miss, while another was seen to meet it.
    if sure.max() < limit <= floors.max():
        return np.eye(len(means))[np.where(floors >= limit, sure, -np.inf).max(1).argmax()]
    shares = best_mix(means, sure, limit)
    # The verdict has an error of its own, though from more episodes. A rare bold pair makes that
    # the larger.
    variances = shares @ (errors**2 * counts[:, None] + (floors - shares @ floors) ** 2)
    room = wariness * math.sqrt(variances[(shares @ sure).argmax()] / (2 * counts.sum()))
    return best_mix(means, sure, limit + room)


def frontier(found: Estimates, alpha: float) -> list[dict[str, float]]:
    """The best mean at up to nine CVaRs, from the safest pair's to the boldest's, at least one
    error apart.
    """
    means, floors, _, errors, counts = found
    rows: list[dict[str, float]] = []
    for limit in np.linspace(*frontier_ends(found), 9)[::-1]:
        shares = best_mix(means, floors, limit)
        best = (shares @ floors).argmax()
        cvar, stderr, mean = (float(shares @ x) for x in (floors[:, best], errors[:, best], means))
        if shares @ counts * alpha >= MIN_TAIL and (not rows or cvar + stderr < rows[0]["cvar"]):
            rows.insert(0, {"cvar": cvar, "cvar_stderr": stderr, "mean": mean})
    return rows


def frontier_ends(found: Estimates) -> tuple[float, float]:
    """The CVaRs of the pair with the best mean, and of the safest."""
    return found.floors[found.means.argmax()].max(), found.floors.max()
