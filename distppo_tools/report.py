"""One self-contained HTML page about one run or many."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from distppo_tools import calibration, plots
from distppo_tools.runs import load_policy, read_curves, read_summary, script_for

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: left }
img { max-width: 100% } h2 { margin-top: 2em }
"""
TRAINING, EVALUATION = "charts/episodic_return", "eval/mean"
PERSONAL = ("seed", "run_dir", "resume", "eval_only", "device", "threads")  # runs that differ only here are one group


class Run:
    def __init__(self, folder: Path, script_file: Path | None) -> None:
        self.folder = folder
        self.script = script_for(folder, script_file)
        self.agent = load_policy(folder, self.script).agent
        self.args = self.agent.args
        self.steps = self.agent.global_step
        self.summary = read_summary(folder)
        self.curves = read_curves(folder)


def tag(name: str, text: Any) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return tag("td", f"{value:.4g}" if isinstance(value, float) else "" if value is None else value)

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table><tr>{''.join(tag('th', name) for name in header)}</tr>{body}</table>"


def picture(figure: Figure, description: str) -> str:
    figure.savefig(png := io.BytesIO(), dpi=100)
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def grouped(runs: list[Run]) -> dict[str, list[Run]]:
    """By experiment. Where runs of one name differ in more than their seed, the label says in what."""
    groups = defaultdict(list)
    for run in runs:
        namesakes = [vars(other.args) for other in runs if other.args.exp_name == run.args.exp_name]
        differences = [
            f"{name}={value}"
            for name, value in vars(run.args).items()
            if name not in PERSONAL and any(other.get(name) != value for other in namesakes)
        ]
        groups[" ".join([run.args.exp_name, *differences])].append(run)
    return groups


def overview(runs: list[Run]) -> str:
    def row(run: Run) -> list[Any]:
        result = run.summary.get("eval") or {}
        names = [run.folder, run.args.exp_name, run.args.env_id, run.args.seed, f"{run.steps:,}"]
        return [*names, run.summary.get("train_return"), *map(result.get, ("mean", "cvar", "cvar_verdict"))]

    header = ["run", "experiment", "environment", "seed", "steps", "training", "evaluation", "CVaR", "limit"]
    return table(header, map(row, runs))


def curves(lines: dict[str, tuple[list[Run], str]], description: str) -> str:
    """For each label, one tag of some runs."""
    figure = plots.panels(1, 9)
    (axes,) = figure.axes
    for index, (label, (runs, name)) in enumerate(lines.items()):
        if found := [run.curves[name] for run in runs if name in run.curves]:
            plots.draw_seeds(axes, found, f" {label}", f"C{index}")  # a leading _ would hide a label
    if not axes.lines:
        return tag("p", "No episode has been logged.")
    axes.set_ylabel("return")
    axes.legend(frameon=False)
    return picture(figure, description)


def learning(runs: list[Run]) -> Iterator[str]:
    yield tag("h2", "Learning curves")
    yield tag("p", "Thin lines are seeds. Their mean has its 95% interval.")
    for env_id in dict.fromkeys(run.args.env_id for run in runs):
        groups = grouped([run for run in runs if run.args.env_id == env_id])
        yield tag("h3", env_id)
        yield curves({label: (group, TRAINING) for label, group in groups.items()}, "training return")


def held_out(runs: list[Run]) -> Iterator[str]:
    if evaluated := [run for run in runs if EVALUATION in run.curves]:
        yield tag("h2", "Training against held-out")
    for label, group in grouped(evaluated).items():
        settings = group[0].args.eval_env_kwargs
        name = "evaluation, on the settings of training" if settings == "{}" else f"held-out: {settings}"
        yield tag("h3", label)
        yield curves({"training": (group, TRAINING), name: (group, EVALUATION)}, "training and held-out return")
        rows = []
        for run in group:
            best = read_summary(run.folder / "best")
            last = float(run.curves[EVALUATION][-1, 1])
            rows.append([run.folder, last, (best.get("eval") or {}).get("mean"), best.get("global_step")])
        yield table(["run", "last evaluation", "best/", "at step"], rows)


def frontiers(runs: list[Run]) -> Iterator[str]:
    if surveyed := [run for run in runs if run.summary.get("frontier")]:
        yield tag("h2", "The frontier")
    for label, group in grouped(surveyed).items():
        figure = plots.panels(1, 6)
        for index, run in enumerate(group):
            plots.draw_frontier(figure.axes[0], run.summary["frontier"], f"seed {run.args.seed}", f"C{index}")
        figure.axes[0].legend(frameon=False)
        yield tag("h3", f"{label}, at alpha {group[0].args.cvar_alpha:g}")
        yield picture(figure, "the best mean at each CVaR")


def calibrations(runs: list[Run], episodes: int) -> Iterator[str]:
    if judged := [run for run in runs if episodes and hasattr(run.args, "cvar_alpha")]:
        yield tag("h2", "Calibration along the episode")
        yield tag(
            "p", f"From {episodes} fresh episodes, on the settings of training. A right critic stays in the bands."
        )
    for run in judged:
        yield tag("h3", run.folder)
        try:
            run.script.inspect_env(run.args)
            checks = calibration.along_the_episode(run.script, run.agent, episodes)
        except (run.script.SettingError, run.script.TrainingError) as error:
            yield tag("p", f"Not checked: {error}")
            continue
        failed = ", ".join(str(check.step) for check in checks if not check.passes())
        yield tag("p", f"Miscalibrated at step {failed}." if failed else "Calibrated at every step checked.")
        yield picture(plots.calibration(checks, run.args.cvar_alpha), "calibration")
        header = [
            "step",
            "episodes",
            *(f"below {x:.0%}" for x in calibration.LEVELS),
            "predicted CVaR",
            "realised CVaR",
        ]
        yield table(header, ([c.step, c.count, *c.below, c.predicted_cvar, c.realised_cvar] for c in checks))


def page(folders: Sequence[Path], script_file: Path | None, episodes: int) -> str:
    runs = [Run(folder, script_file) for folder in folders]
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a name is a $
        parts = [overview(runs), *learning(runs), *held_out(runs), *frontiers(runs), *calibrations(runs, episodes)]
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Runs</title><style>{STYLE}</style>'
    return "\n".join([head, tag("h1", "Runs"), *parts, "</html>"])
