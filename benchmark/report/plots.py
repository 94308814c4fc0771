"""The plots of the docs."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.report.learning import PUBLISHED
from benchmark.report.risk import optimum, reached
from benchmark.suites import DISTRIBUTIONAL, LIMITS, results

COLORS = {"quantile": "tab:blue", "categorical": "tab:orange"}


def draw_seeds(axes: Axes, suite: str, env: str) -> None:
    for script in DISTRIBUTIONAL:
        for index, run in enumerate(results(suite, env, script)):
            steps, returns = np.array(run["charts/episodic_return"]).T
            label = None if index else script
            axes.plot(steps / 1000, returns, color=COLORS[script], linewidth=1, alpha=0.6, label=label)
    axes.set(title=env, xlabel="thousand steps")


def labelled(figure: Figure) -> Figure:
    figure.axes[0].set_ylabel("training return, each seed")
    figure.axes[0].legend(frameon=False, loc="lower right")
    return figure


def curves() -> Figure:
    figure = Figure((10, 2.8), layout="constrained")
    for axes, env in zip(figure.subplots(1, 3), ("CartPole", "Acrobot", "Pendulum"), strict=True):
        draw_seeds(axes, "basics", env)
    return labelled(figure)


def published() -> Figure:
    figure = Figure((12, 2.8), layout="constrained")
    for axes, (env, (suite, _, theirs, _)) in zip(figure.subplots(1, len(PUBLISHED)), PUBLISHED.items(), strict=True):
        draw_seeds(axes, suite, env)
        axes.axhline(theirs, color="black", linestyle=":", label="CleanRL, final")
    return labelled(figure)


def frontier() -> Figure:
    figure = Figure((6, 3.8), layout="constrained")
    axes, limits = figure.subplots(), np.linspace(-4.5, 6, 43)
    axes.plot(limits, [optimum(limit) for limit in limits], color="black", label="exact frontier")
    for script, marker in zip(DISTRIBUTIONAL, "ox", strict=True):
        means, cvars = np.hstack([reached(f"Venture {limit}", script) for limit in (*LIMITS, None)])
        axes.scatter(cvars, means, color=COLORS[script], marker=marker, label=script)
    for limit in LIMITS:
        axes.axvline(limit, color="gray", linestyle=":", label="limits" if limit == LIMITS[0] else None)
    axes.set(xlabel="CVaR at 0.2", ylabel="mean return", title="Venture")
    axes.legend(frameon=False)
    return figure


def histograms() -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for limit, label in {None: "no limit", 3: "limit 3"}.items():
        histogram = results("cvar", f"Venture {limit}", "quantile")[0]["histogram"]
        shares = np.array(histogram["counts"]) / sum(histogram["counts"])
        axes.stairs(shares, histogram["edges"], fill=True, alpha=0.6, label=label)
    axes.set(xlabel="return", ylabel="share of episodes", yscale="log", title="Venture, quantile critics, seed 1")
    axes.legend(frameon=False)
    return figure


def draw_all(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (curves, published, frontier, histograms):
        draw().savefig(folder / f"{draw.__name__}.png", dpi=110, metadata={"Software": None})
