"""Tables of what a CVaR limit reaches, beside the exact optimum or the best constant action."""

from benchmark.report.cells import commands, values
from benchmark.storage import load
from benchmark.suites import DISTRIBUTIONAL, LIMITS, RISKS
from distppo_tools.experiments.tables import layout

# A case, its task and one of its limits.
CASES: list[tuple[str, str, float]] = [("Venture frontier", "Venture", limit) for limit in LIMITS]
CASES += [(f"{task} {x}", task, x) for task, (_, _, limits) in RISKS.items() for x in limits]


def judged(case: str, limit: float) -> list[dict]:
    """The quantile script's seeds, then the categorical script's."""
    return [
        limits[f"{limit:g}"]
        for script in DISTRIBUTIONAL
        for limits in values("cvar", case, script, "limits")
    ]


def measured() -> list[tuple[str, str, float]]:
    return [(case, task, limit) for case, task, limit in CASES if judged(case, limit)]


def holds(run: dict, limit: float) -> bool:
    return run["cvar"] + 2 * run["cvar_stderr"] >= limit


def yardstick(task: str, limit: float) -> str:
    optima = load("yardsticks.json")
    if task in optima["rules"]:
        return "CVaR {cvar:.3g}, mean {mean:.4g}".format(**optima["rules"][task])
    if task in optima["frontiers"]:
        return f"{dict(optima['frontiers'][task])[limit]:.3g}"
    return f"({optima['constants'][task]:.3g})" if task in optima["constants"] else ""


def reached(kind: str) -> str:
    """Of the `long` tasks, which have a simple rule, or of the `short` ones."""
    rows = []
    for case, task, limit in measured():
        if (task in load("yardsticks.json")["rules"]) != (kind == "long"):
            continue
        runs = judged(case, limit)
        marks = ["" if holds(run, limit) else "\\*" for run in runs]
        cvars = (
            f"{run['cvar']:z.{0 if limit < -99 else 1}f}{mark}"
            for run, mark in zip(runs, marks, strict=True)
        )
        means = ", ".join(f"{run['mean']:.{4 if run['mean'] > 999 else 3}g}" for run in runs)
        name = case if "frontier" in case else task
        steps = 2e6 if "frontier" in case else float(RISKS[task][1])
        rows.append(
            (f"{name}, {steps / 1e6:g}M", limit, ", ".join(cvars), means, yardstick(task, limit))
        )
    return layout(
        ["task, steps", "limit", "CVaR", "mean", "simple rule" if kind == "long" else "best mean"],
        rows,
    )


def headline() -> str:
    held = [holds(run, limit) for case, _, limit in CASES for run in judged(case, limit)]
    tasks = len({task for _, task, _ in measured()})
    return (
        "- With no flags but the task's, a CVaR limit holds within two standard "
        f"errors in {sum(held)} of {len(held)} "
        f"cases on {tasks} tasks, each judged on 20,000 further episodes."
    )


def frontier_command() -> str:
    return commands("cvar", "Venture frontier").replace(
        " --seed 1\n```", " --run-dir runs/venture\n"
    ) + ("python distppo_quantile.py --eval-only --run-dir runs/venture --cvar-limit 3\n```")
