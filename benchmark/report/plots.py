"""The plots of the docs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmark.report import study_plots
from benchmark.report.learning import short
from benchmark.report.limits import judged, measured
from benchmark.storage import load
from distppo_tools.experiments.plots import panels


def prediction() -> Figure:
    """The picture of the README."""
    found = load("prediction.json")
    real, predicted = np.array(found["real"]), np.array(found["predicted"])
    figure = Figure((7, 2.7), layout="constrained")
    axes = figure.add_subplot(
        xlabel="episodes of slippery FrozenLake, from the worst to the best, in %",
        ylabel="discounted return",
    )
    levels = np.linspace(0, 100, len(real))
    axes.fill_between(levels, real, color="tab:blue", alpha=0.3, linewidth=0, label="what happened")
    levels = 100 * (np.arange(len(predicted)) + 0.5) / len(predicted)
    axes.plot(levels, predicted, "o", color="tab:orange", markersize=4, label="predicted quantiles")
    axes.axhline(predicted.mean(), color="gray", linestyle="--", label="a mean alone")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure


def race() -> Figure:
    runs = load("race.json")["runs"]
    figure = Figure((9, 2.9), layout="constrained")
    axes = figure.add_subplot(
        xlabel="seconds to the goal; a point for each seed, and an arrow if it did not get there"
    )
    sides = {
        "ours": ("our defaults", "tab:blue", -0.2),
        "peer": ("Stable-Baselines3, tuned", "tab:orange", 0.2),
    }
    for side, (label, color, offset) in sides.items():
        seconds = np.array([[pair[side]["seconds"] for pair in pairs] for pairs in runs.values()])
        solved = np.array(
            [[pair[side]["solved"] for pair in pairs] for pairs in runs.values()], bool
        )
        places = np.arange(len(runs)) + offset
        axes.barh(places, np.median(seconds, 1), 0.36, color=color, alpha=0.6, label=label)
        for marker, chosen in ("o", solved), (">", ~solved):
            axes.scatter(seconds[chosen], places[chosen.nonzero()[0]], 16, "black", marker=marker)
    axes.set_yticks(range(len(runs)), map(short, runs))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def frontier() -> Figure:
    """From episodes that had no part in choosing a policy."""
    tasks = ("Venture", "FaintEdge", "Betting")
    figure = panels(len(tasks), 3.8)
    for axes, task in zip(figure.axes, tasks, strict=True):
        axes.plot(
            *np.array(load("yardsticks.json")["frontiers"][task]).T,
            color="black",
            label="exact frontier",
        )
        runs = [run for case, limit in measured() if task in case for run in judged(case, limit)]
        axes.scatter(
            [run["cvar"] for run in runs],
            [run["mean"] for run in runs],
            label="learned, on fresh episodes",
        )
        axes.set(title=task, xlabel="CVaR", ylabel="mean return")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        frameon=False,
        loc="outside lower center",
        ncols=2,
    )
    return figure


def update() -> Figure:
    """The picture of docs/quantile.md."""
    figure = Figure((10, 2.9), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 10), ylim=(0, 3))
    axes.set_axis_off()
    phases = {
        "1. Play": (
            "observation [T, N, 4]\nactions, rewards [T, N]\nlog_probs [T, N]\nfeatures [T, N, H]"
        ),
        "2. make_targets": (
            "old_predictions [T, N, C, K]\nadvantages [T, N]\nreturns [T, N, P]\nPopArt "
            "moves the scale"
        ),
        "3. update": (
            "16 minibatches [T, N / 4]\nreplay the LSTM\npolicy and critic losses\none "
            "Adam step each"
        ),
    }
    for x, (title, text) in zip((1.5, 5, 8.5), phases.items(), strict=True):
        axes.text(x, 2.7, title, ha="center", weight="bold", size=12)
        box = dict(boxstyle="round,pad=0.7", facecolor="aliceblue", edgecolor="tab:blue")
        axes.text(
            x, 1.75, text, ha="center", va="center", family="monospace", linespacing=1.6, bbox=box
        )
    for x, name in (3.2, "Rollout"), (6.8, "Targets"):
        axes.annotate("", (x + 0.35, 1.75), (x - 0.35, 1.75), arrowprops=dict(arrowstyle="->"))
        axes.text(x, 1.88, name, ha="center")
    axes.annotate(
        "",
        (1.5, 0.95),
        (8.5, 0.95),
        arrowprops=dict(arrowstyle="->", connectionstyle="bar,fraction=-0.06"),
    )
    axes.text(5, 0.2, "new weights, then new observation statistics", ha="center")
    return figure


def draw_all(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in (
        {draw.__name__: draw() for draw in (prediction, race, frontier, update)}
        | study_plots.figures()
    ).items():
        figure.savefig(folder / f"{name}.png", dpi=90, metadata={"Software": None})
