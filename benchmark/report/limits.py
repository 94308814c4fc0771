"""Tables of what a CVaR limit reaches, beside the exact optimum or the best constant action."""

from benchmark.report.cells import commands, values
from benchmark.storage import load
from benchmark.suites import DISTRIBUTIONAL, SUITES, UNTUNED
from distppo_tools.experiments.tables import layout

VERDICTS = {"met": "met", "not met": "missed", "too few episodes to say": "open"}


def judged(case: str, limit: float) -> list[dict]:
    """The quantile script's seeds, then the categorical script's."""
    return [
        limits[f"{limit:g}"]
        for script in DISTRIBUTIONAL
        for limits in values("cvar", case, script, "limits")
    ]


def measured() -> list[tuple[str, float]]:
    """Each case that has been run, with each of its limits."""
    cases = dict.fromkeys((job.case, x) for job in SUITES["cvar"] for x in job.limits)
    return [case for case in cases if judged(*case)]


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
    for case, limit in measured():
        task, steps, _ = case.split()
        if (task in load("yardsticks.json")["rules"]) != (kind == "long"):
            continue
        runs = judged(case, limit)
        digits = 0 if limit < -99 else 1
        marks = ["" if holds(run, limit) else "\\*" for run in runs]
        cvars = [f"{x['cvar']:z.{digits}f}{mark}" for x, mark in zip(runs, marks, strict=True)]
        means = [f"{run['mean']:.{4 if run['mean'] > 999 else 3}g}" for run in runs]
        verdicts = [VERDICTS[run["told"]] for run in runs]
        name = f"{task} frontier" if "frontier" in case else task
        row = [f"{name}, {float(steps) / 1e6:g}M", "no" if task in UNTUNED else "yes", limit]
        rows.append([*row, *map(", ".join, (cvars, verdicts, means)), yardstick(task, limit)])
    last = "simple rule" if kind == "long" else "best mean"
    return layout(["task, steps", "tuned on", "limit", "CVaR", "verdict", "mean", last], rows)


def headline() -> str:
    runs = [(run, limit) for case, limit in measured() for run in judged(case, limit)]
    met = sum(run["told"] == "met" for run, _ in runs)
    below = sum(run["cvar"] < limit for run, limit in runs)
    missed = sum(not holds(run, limit) for run, limit in runs)
    tasks = len({case.split()[0] for case, _ in measured()})
    return (
        f"- **A CVaR limit** is called met by the run itself in {met} of {len(runs)} cases. On "
        f"20,000 further episodes, {below} are below their limit, {missed} of them by "
        "more than two "
        f"standard errors. Of the {tasks} tasks, {tasks - len(UNTUNED)} had a part in tuning."
    )


def frontier_command() -> str:
    train = commands("cvar", "Venture 2e6 frontier").removesuffix(" --seed 1\n```")
    choose = "python distppo_quantile.py --eval-only --run-dir runs/venture --cvar-limit 3"
    return f"{train} --run-dir runs/venture\n{choose}\n```"
