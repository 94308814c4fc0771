"""From any mix of finished runs to learning curves and tables, with intervals over seeds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np

from ..saved.runs import SavedRun, ToolError
from . import groups, metrics, plots, statistics, tables
from .metrics import Axis

MAX_PAIRED = 12  # groups that are each held against all others; more are held against the best


@dataclass
class Options:
    metric: str = "mean"
    baseline: str | None = None
    x_axis: Axis = "steps"
    smoothing: float = 0.05


class MeasuredRun(SavedRun):
    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder)
        self.found = metrics.measure(self, options.metric, options.x_axis, options.smoothing)


Tasks = groups.Tasks[MeasuredRun]


def scores(runs: list[MeasuredRun]) -> np.ndarray:
    return np.array([run.found.value for run in runs])


def read_runs(folders: Sequence[Path], options: Options, notes: list[str]) -> list[MeasuredRun]:
    """The runs that have a score. A note names each of the others."""
    runs = []
    lacking = None
    for folder in folders:
        try:
            run = MeasuredRun(folder, options)
        except ToolError as error:
            notes.append(f"Left out: {error}.")
            continue
        if run.found.is_damaged:
            notes.append(f"An event file of {folder} is damaged or cut short, and so is its curve.")
        if not run.summary:
            notes.append(f"Left out: {folder} has not finished.")
        elif math.isfinite(run.found.value):
            runs.append(run)
        else:
            missing = "evaluation" if options.metric == "mean" else options.metric
            notes.append(f"Left out: {folder} has no {missing}.")
            lacking = run
    if not runs:
        choices = [f"--metric can be {metrics.available(lacking)}"] if lacking else []
        raise ToolError(" ".join(["no run has a final score.", *notes[:3], *choices]))
    return runs


def without_repeats(tasks: Tasks, notes: list[str]) -> Tasks:
    """A second run with the same seed would count as further evidence, and is none."""
    for runs in (runs for found in tasks.values() for runs in found.values()):
        first: dict[object, MeasuredRun] = {}
        for run in runs:
            twin = first.setdefault(run.args.get("seed", run.folder), run)
            if twin is not run:
                notes.append(
                    f"Left out: {run.folder} repeats the settings and seed of {twin.folder}."
                )
        runs[:] = first.values()
    return tasks


def find_baseline(tasks: Tasks, wanted: str) -> str:
    """A group's name, or words of it that no other group has."""
    names = list(dict.fromkeys(name for found in tasks.values() for name in found))

    def words(text: str) -> set[str]:
        pairs = (word.lstrip("-").partition("=") for word in text.split())
        return {f"{key.replace('-', '_')}={as_number(value)}" for key, _, value in pairs}

    matches = [wanted] if wanted in names else [x for x in names if words(wanted) <= words(x)]
    if len(matches) != 1:
        raise ToolError(f"--baseline {wanted} must name one of the groups: {'; '.join(names)}")
    return matches[0]


def as_number(text: str) -> str:
    try:
        return groups.as_text(float(text))
    except ValueError:
        return text.lower()


def final_scores(tasks: Tasks, baseline: str | None, notes: list[str]) -> list[dict]:
    rows = []
    for task, found in tasks.items():
        for name, runs in found.items():
            mean, low, high = statistics.mean(scores(runs))
            steps = [int(run.summary.get("global_step", 0)) for run in runs]
            row = dict(group=name, env_id=task, seeds=len(runs), mean=mean, low=low, high=high)
            row["steps"] = min(steps)
            if baseline is not None:
                gap = statistics.Estimate(0.0 if name == baseline else math.nan, math.nan, math.nan)
                if baseline in found and name != baseline:
                    gap = statistics.difference(scores(runs), scores(found[baseline]))
                row |= dict(difference=gap.value, difference_low=gap.low, difference_high=gap.high)
            rows.append(row)
            if min(steps) < 0.9 * max(steps):
                span = f"from {min(steps):,} to {max(steps):,} steps"
                notes.append(f"The runs of {name} on {task} range {span}.")
        if baseline is not None and baseline not in found:
            notes.append(f"The baseline has no run on {task}.")
    if any(row["seeds"] == 1 for row in rows):
        notes.append("A single seed gives no interval.")
    return rows


def over_tasks(tasks: Tasks, notes: list[str]) -> tuple[list[dict], list[dict]]:
    """Interquartile means and probabilities of improvement, of the groups that have every task."""
    normalised = defaultdict(list)
    for found in tasks.values():
        everyone = np.concatenate(list(map(scores, found.values())))
        for name, runs in found.items():
            shifted = scores(runs) - everyone.min()
            normalised[name].append(
                shifted / np.ptp(everyone) if np.ptp(everyone) else shifted + 0.5
            )
    complete = {name: x for name, x in normalised.items() if len(x) == len(tasks)}
    for name in normalised:
        if name not in complete:
            notes.append(f"{name} lacks a task, and so has no score over all tasks.")

    means = {name: statistics.interquartile_mean(x) for name, x in complete.items()}
    ranked = sorted(means, key=lambda name: -means[name].value)
    pairs = list(itertools.product(ranked[:1], ranked[1:]))
    if len(ranked) <= MAX_PAIRED:
        pairs = list(itertools.combinations(ranked, 2))
    improvements = []
    for ours, theirs in pairs:
        value, low, high = statistics.probability_of_improvement(complete[ours], complete[theirs])
        improvements.append(dict(group=ours, versus=theirs, probability=value, low=low, high=high))
    rows = [dict(group=x, iqm=means[x].value, low=means[x].low, high=means[x].high) for x in ranked]
    return rows, improvements


def draw(tasks: Tasks, tag: str, options: Options, output: Path, notes: list[str]) -> None:
    curves: dict = defaultdict(dict)
    for task, found in tasks.items():
        for name, runs in found.items():
            curves[task][name] = [run.found.curve for run in runs if run.found.curve is not None]
            missing = len(runs) - len(curves[task][name])
            if missing:
                notes.append(f"{missing} of the runs of {name} on {task} have no curve.")
    caption = "Thin lines are seeds; the band is their mean's 95% interval.\nNo smoothing."
    if options.smoothing:
        window = f"Smoothed by a moving average over {100 * options.smoothing:g}% of each run."
        caption = caption.replace("No smoothing.", window)
    with matplotlib.rc_context(plots.PLAIN_TEXT):
        xlabel = "seconds of training" if options.x_axis == "time" else "steps"
        ylabel = "return" if tag == metrics.RETURN else tag
        figure = plots.learning_curves(curves, xlabel=xlabel, ylabel=ylabel)
        figure.suptitle(caption, fontsize="small")
        figure.savefig(output / "curves.pdf")
        figure.savefig(output / "curves.png", dpi=min(150, 30_000 / figure.get_figheight()))


def write_table(output: Path, name: str, rows: list[dict], caption: str) -> list[str]:
    """As CSV and LaTeX. Returns the paragraphs of its Markdown form."""
    for kind in ("csv", "tex"):
        (output / f"{name}.{kind}").unlink(missing_ok=True)  # that of an earlier comparison
    if not rows:
        return []
    tables.write_csv(output / f"{name}.csv", rows)
    (output / f"{name}.tex").write_text(tables.latex(rows, caption), encoding="utf-8")
    return [tables.escaped(caption), tables.markdown(rows)]


def compare(folders: Sequence[Path], output: Path, options: Options) -> str:
    """Write the figures and the tables, and return the text of table.md."""
    if not 0 <= options.smoothing <= 1:
        raise ToolError("--smoothing is a share of the run, from 0 to 1")
    notes: list[str] = []
    runs = read_runs(folders, options, notes)
    tasks = without_repeats(groups.grouped(runs), notes)
    baseline = None if options.baseline is None else find_baseline(tasks, options.baseline)
    rows = final_scores(tasks, baseline, notes)
    means, improvements = over_tasks(tasks, notes) if len(tasks) > 1 else ([], [])
    output.mkdir(parents=True, exist_ok=True)
    draw(tasks, runs[0].found.tag, options, output, notes)

    is_tag = options.metric not in metrics.summary_numbers(runs[0])
    caption = f"The mean over seeds of {metrics.describe(options.metric, is_tag)}"
    if baseline is not None:
        caption += f", and its difference from {baseline}"
    scale = "where 0 and 1 are a task's lowest and highest run here"
    parts = [
        *write_table(output, "table", rows, f"{caption}. Intervals are 95%."),
        *write_table(output, "iqm", means, f"The interquartile mean over all tasks, {scale}."),
        *write_table(output, "improvement", improvements, "The chance that a run scores higher."),
    ]
    text = "\n\n".join([*parts, *map(tables.escaped, notes)]) + "\n"
    (output / "table.md").write_text(text, encoding="utf-8")
    appendix = write_table(
        output, "settings", groups.settings_table(tasks), "Each group's settings."
    )
    (output / "settings.md").write_text("\n\n".join(appendix) + "\n", encoding="utf-8")
    return text
