"""From any mix of finished runs to learning curves and tables, with intervals over seeds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np

from . import plots, statistics, tables
from .interface import Json
from .runs import Run, ToolError, group_names, read_curves

CURVE = "charts/episodic_return"
MAX_PAIRED = 12  # groups, each of which is held against all others; any more are held against the best alone
Tasks = dict[str, dict[str, list[Run]]]  # by task, and then by group


def score(run: Run) -> float:
    value = (run.summary.get("eval") or {}).get("mean")
    return float(value) if isinstance(value, int | float) else math.nan


def collect(folders: Sequence[Path], notes: list[str]) -> Tasks:
    """The runs that have a score. A note names each of the others."""
    runs = []
    for folder in folders:
        try:
            run = Run(folder)
        except ToolError as error:
            notes.append(f"Left out: {error}.")
            continue
        if math.isfinite(score(run)):
            runs.append(run)
        else:
            notes.append(f"Left out: {folder} {'has no evaluation' if run.summary else 'has not finished'}.")
    if not runs:
        raise ToolError(" ".join(["no run has a final score.", *notes[:5]]))

    tasks: Tasks = defaultdict(lambda: defaultdict(list))
    for run, name in zip(runs, group_names(runs), strict=True):
        group = tasks[run.env_id][name]
        twin = next((x for x in group if "seed" in x.args and x.args["seed"] == run.args.get("seed")), None)
        if twin:  # it would count as further evidence, and is none
            notes.append(f"Left out: {run.folder} repeats the settings and the seed of {twin.folder}.")
        else:
            group.append(run)
    return tasks


def final_scores(tasks: Tasks, notes: list[str]) -> list[Json]:
    rows = []
    for env_id, groups in tasks.items():
        for name, runs in groups.items():
            mean, low, high = statistics.mean([score(run) for run in runs])
            steps = [int(run.summary.get("global_step", 0)) for run in runs]
            rows.append(
                dict(group=name, env_id=env_id, seeds=len(runs), mean=mean, low=low, high=high, steps=min(steps))
            )
            if min(steps) < 0.9 * max(steps):
                notes.append(f"The runs of {name} on {env_id} range from {min(steps):,} to {max(steps):,} steps.")
    if any(row["seeds"] == 1 for row in rows):
        notes.append("A single seed gives no interval.")
    return rows


def over_tasks(tasks: Tasks, notes: list[str]) -> tuple[list[Json], list[Json]]:
    """Each group's interquartile mean, and the probabilities of improvement, for the groups that have every task."""
    scores = defaultdict(list)
    for groups in tasks.values():
        found = {name: np.array([score(run) for run in runs]) for name, runs in groups.items()}
        everyone = np.concatenate(list(found.values()))
        for name, seeds in found.items():
            scores[name].append((seeds - everyone.min()) / np.ptp(everyone) if np.ptp(everyone) else seeds * 0 + 0.5)
    complete = {name: x for name, x in scores.items() if len(x) == len(tasks)}
    notes += [f"{name} lacks a task, and so has no score over all tasks." for name in scores if name not in complete]

    means = {name: statistics.interquartile_mean(x) for name, x in complete.items()}
    ranked = sorted(means, key=lambda name: -means[name].value)
    pairs = itertools.combinations(ranked, 2) if len(ranked) <= MAX_PAIRED else [(ranked[0], x) for x in ranked[1:]]
    improvements = []
    for ours, theirs in pairs:
        value, low, high = statistics.probability_of_improvement(complete[ours], complete[theirs])
        improvements.append(dict(group=ours, versus=theirs, probability=value, low=low, high=high))
    return [
        dict(group=name, iqm=means[name].value, low=means[name].low, high=means[name].high) for name in ranked
    ], improvements


def draw(tasks: Tasks, output: Path, notes: list[str]) -> None:
    curves: Json = {env_id: {name: [] for name in groups} for env_id, groups in tasks.items()}
    for env_id, groups in tasks.items():
        for name, runs in groups.items():
            curves[env_id][name] = [x[CURVE] for run in runs if (x := read_curves(run.folder, CURVE))]
            if missing := len(runs) - len(curves[env_id][name]):
                notes.append(f"{missing} of the runs of {name} on {env_id} logged no episode, and have no curve.")
    with matplotlib.rc_context(plots.PLAIN_TEXT):
        figure = plots.learning_curves(curves)
        figure.savefig(output / "curves.pdf")
        figure.savefig(output / "curves.png", dpi=min(150, 30_000 / figure.get_figheight()))


def compare(folders: Sequence[Path], output: Path) -> str:
    """Write the figures and the tables, and return the text of table.md."""
    notes: list[str] = []
    tasks = collect(folders, notes)
    scores = final_scores(tasks, notes)
    means, improvements = over_tasks(tasks, notes) if len(tasks) > 1 else ([], [])
    output.mkdir(parents=True, exist_ok=True)
    draw(tasks, output, notes)

    parts = []
    for name, rows, caption in [
        ("table", scores, "Final evaluation: the mean over seeds, with its 95% Student-t interval."),
        ("iqm", means, "Interquartile mean over all tasks, where 0 and 1 are a task's worst and best run here."),
        ("improvement", improvements, "The probability that a run of one group beats a run of the other."),
    ]:
        (output / f"{name}.csv").unlink(missing_ok=True)  # that of an earlier comparison
        if rows:
            tables.write_csv(output / f"{name}.csv", rows)
            parts += [caption, tables.markdown(rows)]
    if means:
        parts.append("Over tasks, the 95% intervals are from a stratified bootstrap (Agarwal et al. 2021).")
    text = "\n\n".join([*parts, *map(tables.escaped, notes)]) + "\n"
    (output / "table.md").write_text(text, encoding="utf-8")
    return text
