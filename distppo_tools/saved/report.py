"""One self-contained HTML page about one run or many."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from types import ModuleType

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..experiments import plots
from ..experiments.groups import grouped
from ..experiments.metrics import smoothed
from . import calibration
from .curves import read_curves
from .runs import SavedRun, ToolError, read_summary, trained_with
from .scripts import import_file, is_same_code, load_policy, script_for

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222 }
body { max-width: 62em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: left }
img { max-width: 100% } h2 { margin-top: 2em }
"""
TRAINING = "charts/episodic_return"
EVALUATION = "eval/mean"
SMOOTHING = 0.05


class ReportedRun(SavedRun):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.curves = read_curves(folder, TRAINING, EVALUATION, "charts/SPS")
        logged = self.curves["charts/SPS"][-1, 0] if "charts/SPS" in self.curves else 0
        self.steps = int(self.summary.get("global_step", logged))


def tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return tag(
            "td", f"{value:.4g}" if isinstance(value, float) else "" if value is None else value
        )

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table><tr>{''.join(tag('th', name) for name in header)}</tr>{body}</table>"


def picture(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, dpi=100)
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def each_group(runs: list[ReportedRun]) -> list[tuple[str, list[ReportedRun]]]:
    return [
        (f"{name}, {task}", group)
        for task, groups in grouped(runs).items()
        for name, group in groups.items()
    ]


def overview(runs: list[ReportedRun]) -> str:
    def row(run: ReportedRun) -> list[object]:
        result = run.summary.get("eval") or {}
        names = [run.folder, run.exp_name, run.env_id, run.args.get("seed"), f"{run.steps:,}"]
        return [
            *names,
            run.summary.get("train_return"),
            *map(result.get, ("mean", "cvar", "cvar_verdict")),
        ]

    header = [
        "run",
        "experiment",
        "environment",
        "seed",
        "steps",
        "training",
        "evaluation",
        "CVaR",
        "limit",
    ]
    return table(header, map(row, runs))


def curves(lines: dict[str, tuple[list[ReportedRun], str]], description: str) -> str:
    """For each label, one tag of some runs."""
    found = {
        label: [smoothed(run.curves[name], SMOOTHING) for run in runs if name in run.curves]
        for label, (runs, name) in lines.items()
    }
    if not any(found.values()):
        return tag("p", "No episode has been logged.")
    return picture(plots.learning_curves({"": found}, 9), description)


def learning(runs: list[ReportedRun]) -> Iterator[str]:
    yield tag("h2", "Learning curves")
    yield tag("p", f"Thin lines are seeds, smoothed over {SMOOTHING:.0%}. Bands are 95% intervals.")
    for env_id, groups in grouped(runs).items():
        yield tag("h3", env_id)
        yield curves(
            {label: (group, TRAINING) for label, group in groups.items()}, "training return"
        )


def held_out(runs: list[ReportedRun]) -> Iterator[str]:
    if evaluated := [run for run in runs if EVALUATION in run.curves]:
        yield tag("h2", "Training against held-out")
    for label, group in each_group(evaluated):
        settings = group[0].args["eval_env_kwargs"]
        name = (
            "evaluation, on the settings of training"
            if settings == "{}"
            else f"held-out: {settings}"
        )
        yield tag("h3", label)
        yield curves(
            {"training": (group, TRAINING), name: (group, EVALUATION)},
            "training and held-out return",
        )
        rows = []
        for run in group:
            best = read_summary(run.folder / "best")
            last = float(run.curves[EVALUATION][-1, 1])
            rows.append(
                [run.folder, last, (best.get("eval") or {}).get("mean"), best.get("global_step")]
            )
        yield table(["run", "last evaluation", "best/", "at step"], rows)


def frontiers(runs: list[ReportedRun]) -> Iterator[str]:
    if measured := [run for run in runs if run.summary.get("frontier")]:
        yield tag("h2", "The frontier")
    for label, group in each_group(measured):
        figure = plots.panels(1, 6)
        for index, run in enumerate(group):
            plots.draw_frontier(
                figure.axes[0], run.summary["frontier"], f"seed {run.args['seed']}", f"C{index}"
            )
        figure.axes[0].legend(frameon=False)
        yield tag("h3", f"{label}, at alpha {group[0].args['cvar_alpha']:g}")
        yield picture(figure, "the best mean at each CVaR")


def own_script(run: SavedRun, file: Path | None) -> ModuleType:
    """The named script if it is this run's, or else the installed one."""
    copy = trained_with(run.folder)
    is_named = file and copy and (is_same_code(copy, file) or (run.folder / file.name).exists())
    return script_for(run.folder, file if is_named else None)


def draw_calibration(checks: Sequence[calibration.Check], alpha: float) -> Figure:
    figure = plots.panels(2)
    shares, tails = figure.axes
    steps = [check.step for check in checks]
    for index, level in enumerate(calibration.LEVELS):
        below, margins = np.array(
            [(check.below[index], check.margins()[index]) for check in checks]
        ).T
        shares.plot(steps, below, marker="o", color=f"C{index}", label=f"{level:.0%} quantile")
        shares.fill_between(
            steps,
            (level - margins).clip(min=0),
            level + margins,
            color=f"C{index}",
            alpha=0.15,
            lw=0,
        )
    shares.set(xlabel="step of the episode", ylabel="share of returns below it")
    tails.plot(steps, [check.predicted_cvar for check in checks], marker="o", label="predicted")
    tails.plot(steps, [check.realised_cvar for check in checks], marker="o", label="realised")
    tails.set(xlabel="step of the episode", ylabel=f"CVaR at {alpha:g} of the return to come")
    for axes in figure.axes:
        axes.legend(frameon=False)
    return figure


def calibrations(runs: list[ReportedRun], script_file: Path | None, episodes: int) -> Iterator[str]:
    if judged := [run for run in runs if episodes and "cvar_alpha" in run.args]:
        yield tag("h2", "Calibration along the episode")
        source = f"From {episodes} fresh episodes, on the settings of training"
        yield tag("p", f"{source}. A right critic stays in the bands.")
    for run in judged:
        yield tag("h3", run.folder)
        try:
            script = own_script(run, script_file)
            agent = load_policy(run.folder, script).agent
            script.read_task(agent.args)
            checks = calibration.along_the_episode(script, agent, episodes)
        # A script's SettingError and TrainingError.
        except (ToolError, ValueError, RuntimeError) as error:
            yield tag("p", f"Not checked: {error}")
            continue
        failed = ", ".join(str(check.step) for check in checks if not check.passes())
        yield tag(
            "p",
            f"Miscalibrated at step {failed}." if failed else "Calibrated at every step checked.",
        )
        yield picture(draw_calibration(checks, agent.args.cvar_alpha), "calibration")
        header = [
            "step",
            "episodes",
            *(f"below {x:.0%}" for x in calibration.LEVELS),
            "predicted CVaR",
            "realised CVaR",
        ]
        yield table(
            header,
            ([c.step, c.episodes, *c.below, c.predicted_cvar, c.realised_cvar] for c in checks),
        )


def page(folders: Sequence[Path], script_file: Path | None, episodes: int) -> str:
    runs = [ReportedRun(folder) for folder in folders]
    if script_file:
        import_file(script_file)  # a wrong name is an error, even if no run needs it
    with matplotlib.rc_context(plots.PLAIN_TEXT):
        parts = [overview(runs), *learning(runs), *held_out(runs), *frontiers(runs)]
        parts += calibrations(runs, script_file, episodes)
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>Runs</title>'
    head += f"<style>{STYLE}</style>"
    return "\n".join([head, tag("h1", "Runs"), *parts, "</html>"])
