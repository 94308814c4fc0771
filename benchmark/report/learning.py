"""Tables of what the scripts learn on standard tasks."""

from collections import defaultdict
from statistics import mean, median

import numpy as np
from numpy import ndarray as Array

from benchmark import basket
from benchmark.report.markdown import each, table, values
from benchmark.results import SCRIPTS
from benchmark.suites import ABLATION_TASKS, CONTROL, SUITES, VARIANTS
from distppo_tools import statistics

PUBLISHED = {"HalfCheetah": 1443, "Hopper": 2383, "Walker2d": 2288}  # CleanRL's training return after 1M steps


def short(env_id: str) -> str:
    return env_id.split(":")[-1].removeprefix("popgym-").rsplit("-", 1)[0]


def headline() -> str:
    returns = values("basics", "CartPole-v1", "quantile")
    seconds = median(values("basics", "CartPole-v1", "quantile", "train_seconds"))
    above = sum(mean(values("mujoco", env, "quantile", "train_return")) > theirs for env, theirs in PUBLISHED.items())
    return (
        f"- With default flags, CartPole reaches 475 on {sum(x >= 475 for x in returns)} of {len(returns)} "
        f"seeds, in about {seconds:.0f} s a run. On {above} of {len(PUBLISHED)} MuJoCo tasks, their mean of "
        "three seeds beats CleanRL's published return."
    )


def basics() -> str:
    cartpole = values("basics", "CartPole-v1", "quantile")
    rows = [("CartPole", "0.2M", f"at least {min(cartpole):.0f} on {len(cartpole)} seeds")]
    for env_id, steps in CONTROL.items():
        found = values("basics", env_id, "quantile")
        rows.append((short(env_id), f"{float(steps) / 1e6:g}M", each(found, 2 if abs(mean(found)) < 10 else 0)))
    for env, theirs in PUBLISHED.items():
        rows.append((env, "1M", f"{each(values('mujoco', env, 'quantile', 'train_return'))} (CleanRL: {theirs})"))
    main_job = ", ".join(f"{each(values('basics', 'main', script))} ({script})" for script in SCRIPTS)
    return (
        table(["task", "steps", "return of each seed"], rows) + f"\n\nWith `--clip-range-vf 0.2`, CartPole: {main_job}."
    )


def judged() -> str:
    found = {label: basket.returns(label, basket.JUDGING) for label in ("defaults", "release")}
    rows = [
        [short(task), *(each([x[i].mean()], 0 if x[i].mean() > 99 else 2) for x in found.values())]
        for i, task in enumerate(basket.JUDGING)
    ]
    scores = ("{:.2f} ({:.2f} to {:.2f})".format(*basket.score(x, basket.JUDGING)) for x in found.values())
    return table(["", "defaults", "the last release"], [*rows, ["score", *scores]])


def estimate(groups: list[Array], weights: list[float]) -> statistics.Estimate:
    """A weighted sum of the groups' interquartile means."""
    return statistics.bootstrap(
        lambda drawn: np.tensordot(weights, [statistics.trimmed([x]) for x in drawn], 1), groups
    )


def ablation_scores(task: str) -> list[Array]:
    """For each variant, each seed's training return, averaged along its curve."""
    curves = (values("ablations", f"{task} {name}", "quantile", "charts/episodic_return") for name in VARIANTS)
    return [np.array([np.mean(curve, 0)[1] for curve in seeds]) for seeds in curves]


def ablations() -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    for task in ABLATION_TASKS:
        groups = ablation_scores(task)
        digits = 0 if abs(groups[0].mean()) > 10 else 3
        found = {name: estimate([group], [1]) for name, group in zip(VARIANTS, groups, strict=True)}
        effects = {"**gain from twin critics**": [-0.5, -0.5, 0.5, 0.5], "**gain from the clip**": [-0.5, 0.5] * 2}
        found |= {name: estimate(groups, weights) for name, weights in effects.items()}
        for name, figures in found.items():
            rows[name].append("{} ({} to {})".format(*(each([x], digits) for x in figures)))
    return table(["", *ABLATION_TASKS], [(name, *cells) for name, cells in rows.items()])


def pixels() -> str:
    """The cases that have been run."""
    rows = []
    for case in dict.fromkeys(job.case for job in SUITES["pixels"]):
        if steps := values("pixels", case, "quantile", "global_step"):
            returns = each(values("pixels", case, "quantile"), 2 if "MiniGrid" in case else 1)
            rows.append((case, f"{steps[0] / 1e6:.1f}M", returns))
    return table(["task", "steps", "return of each seed"], rows)
