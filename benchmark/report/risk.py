"""Tables of what a CVaR limit reaches, beside the exact optimum."""

from itertools import pairwise

from benchmark.envs.exact import Venture
from benchmark.optimum import best_mean
from benchmark.report.markdown import commands, each, judged, table, values
from benchmark.suites import CLIFF_LIMIT, DISTRIBUTIONAL, LIMITS, SLACK_LIMIT

ALPHA = 0.2


def reached(case: str, script: str, scale: float = 1) -> tuple[list[float], list[float]]:
    """The mean and the CVaR of the discounted return, for each seed."""
    means, cvars = ([x / scale for x in values("cvar", case, script, key)] for key in ("discounted_mean", "cvar"))
    return means, cvars


def optimum(limit: float, gamma: float = 1) -> float:
    best = best_mean(Venture(), ALPHA, limit, gamma)
    assert best is not None
    return best


def venture() -> str:
    cases = [(str(limit), f"Venture {limit}", limit, 1, 1.0, 93) for limit in LIMITS]
    cases += [(f"{limit}, all times 1,000", f"Venture {limit} scaled", limit, 1000, 1.0, 93) for limit in LIMITS]
    cases += [("0, gamma 0.9", "Venture discounted", 0, 1, 0.9, 93)]
    cases += [(f"{SLACK_LIMIT} (slack)", f"Venture {SLACK_LIMIT}", SLACK_LIMIT, 1, 1.0, 98)]
    rows = []
    for name, case, limit, scale, gamma, goal in cases:
        best, cells = optimum(limit, gamma), []
        for script in DISTRIBUTIONAL:
            means, cvars = reached(case, script, scale)
            percents = [100 * x / best for x in means]
            cells.append(judged(each(cvars, 2), all(x >= limit - 0.3 for x in cvars)))
            cells.append(judged(each(percents, 1), all(x >= goal for x in percents)))
        rows.append((name, f"{best:.2f}", *cells))
    header = [f"{script}: {what}" for script in DISTRIBUTIONAL for what in ("CVaR", "% of best")]
    return table(["limit", "best mean", *header], rows)


def headline() -> str:
    runs = [(c, *run) for c in LIMITS for s in DISTRIBUTIONAL for run in zip(*reached(f"Venture {c}", s), strict=True)]
    shares, kept = [mean / optimum(c) for c, mean, _ in runs], sum(cvar >= c - 0.3 for c, _, cvar in runs)
    return (
        f"- On a gamble with a known optimum, {kept} of {len(runs)} runs end no more than 0.3 below their CVaR limit, "
        f"with {min(shares):.0%} to {max(shares):.0%} of the best possible mean."
    )


def risky_share(histogram: dict[str, list[float]]) -> float:
    """In one bet, every episode is risky that does not return exactly 1."""
    bins = zip(histogram["counts"], pairwise(histogram["edges"]), strict=True)
    return 1 - sum(count for count, (low, high) in bins if low <= 1 <= high) / sum(histogram["counts"])


def small_gambles() -> str:
    def cells(script: str) -> list[str]:
        tight, hopeless = ([*map(risky_share, values("cvar", f"OneBet {c}", script, "histogram"))] for c in (-1.2, 2))
        met, luck = values("cvar", "OneBet 2", script, "cvar_limit_met"), values("cvar", "HiddenLuck", script, "cvar")
        return [
            judged(each(tight, 2), all(abs(share - 0.2) <= 0.05 for share in tight)),
            each(hopeless, 2),
            ", ".join(str(flag).lower() for flag in met),
            judged(each(luck, 2), all(x > 0.65 for x in luck)),
        ]

    names = ["One bet, limit -1.2: risky share", "One bet, limit 2: risky share", "One bet, limit 2: `cvar_limit_met`"]
    names.append("Hidden luck, limit 0.7: CVaR")
    goals = ["0.2 ± 0.05", "0", "false", "above 0.65"]
    return table(["", "goal", *DISTRIBUTIONAL], zip(names, goals, *map(cells, DISTRIBUTIONAL), strict=True))


def cliff() -> str:
    rows = [
        (script, limit or "none", *(each(found) for found in reached(f"Cliff {limit}", script)))
        for script in DISTRIBUTIONAL
        for limit in (None, CLIFF_LIMIT)
    ]
    return table(["script", "limit", "mean", "CVaR at 0.1"], rows) + "\n\n" + commands("cvar", f"Cliff {CLIFF_LIMIT}")


def venture_command() -> str:
    return commands("cvar", "Venture 3")
