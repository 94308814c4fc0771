"""compare, on made-up runs whose statistics are known."""

import csv
import json
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from scipy import stats
from support import command_line, events
from torch.utils.tensorboard import SummaryWriter

from distppo_tools import __main__ as tools
from distppo_tools.experiments import metrics, plots, statistics
from distppo_tools.saved.curves import read_curves


def made_up(score, seed, name="ppo", env_id="A", steps=100, fitted=(), curve=True, **settings):
    folder = Path("runs", str(len(list(Path().glob("runs/*")))).zfill(3))
    folder.mkdir(parents=True)
    args = dict(env_id=env_id, exp_name=name, seed=seed, run_dir=str(folder), **settings)
    (folder / "settings.json").write_text(json.dumps({"args": args}))
    if score is not None:
        summary = dict(args=args, global_step=steps, eval={"mean": score}, fitted=fitted)
        (folder / "summary.json").write_text(json.dumps(summary))
    if curve:
        with SummaryWriter(folder) as writer:
            for step in range(10, steps + 1, 10):
                writer.add_scalar("charts/episodic_return", (score or 0) * step / steps, step)
    return folder


def compared(name="table"):
    assert command_line(tools, "compare", "runs", "--output", "out") == 0
    with open(f"out/{name}.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_table_has_each_groups_mean_and_interval():
    """With three seeds, Student's t is 4.303; the standard error of 1, 2, 3 is 0.577."""
    for seed in (1, 2, 3):
        made_up(seed, seed, clip=None, total=1e5 if seed == 1 else 100_000)
        made_up(10, seed, clip=0.2, total=1e5, device=f"device {seed}")
    plain, clipped = compared()
    assert (plain["group"], clipped["group"], plain["env_id"], plain["seeds"]) == (
        "clip=None",
        "clip=0.2",
        "A",
        "3",
    )
    assert [float(plain[key]) for key in ("mean", "low", "high")] == pytest.approx(
        [2, -0.484, 4.484], abs=1e-3
    )
    assert [Path(f"out/curves.{kind}").read_bytes()[1:4] for kind in ("pdf", "png")] == [
        b"PDF",
        b"PNG",
    ]
    assert "| clip=0.2 | A | 3 | 10 | 10 | 10 | 100 |" in Path("out/table.md").read_text()


@pytest.mark.parametrize("seeds", [5, 10])
def test_the_interval_covers_a_known_mean(seeds):
    trials = np.random.default_rng(seeds).normal(7, 3, (1000, seeds))
    assert (
        0.93 < np.mean([low <= 7 <= high for _, low, high in map(statistics.mean, trials)]) < 0.97
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_statistics_over_tasks_agree_with_scipy(seed):
    ours, theirs = np.random.default_rng(seed).integers(9, size=(2, 3, 8)).astype(float)
    mean, chance = (
        statistics.interquartile_mean(list(ours)),
        statistics.probability_of_improvement(ours, theirs),
    )
    assert (
        mean.value == pytest.approx(stats.trim_mean(ours.ravel(), 0.25))
        and mean.low < mean.value < mean.high
    )
    assert chance.value == pytest.approx(
        stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 64
    )
    assert statistics.interquartile_mean([np.tile(ours[0], 5), *ours[1:]]).value == pytest.approx(
        mean.value
    )


def test_the_bootstrap_resamples_within_each_task():
    assert statistics.interquartile_mean([np.zeros(5), np.ones(5)]) == pytest.approx(
        (0.5, 0.5, 0.5)
    )


def test_groups_match_across_tasks_that_fit_their_own_settings():
    for env_id, gamma, scale in ("A", 0.99, 1), ("B", 0.975, 1000):
        for seed in (1, 2):
            made_up(scale * seed, seed, env_id=env_id, gamma=gamma, fitted=["gamma"], total=scale)
            made_up(scale * (seed + 2), seed, env_id=env_id, gamma=0.99, total=scale)
    assert [(row["group"], float(row["iqm"])) for row in compared("iqm")] == [
        ("gamma=0.99", pytest.approx(5 / 6)),
        ("gamma=default", pytest.approx(1 / 6)),
    ]
    assert [list(row.values()) for row in compared("improvement")] == [
        ["gamma=0.99", "gamma=default", "1.0", ANY, "1.0"]
    ]


def test_an_edit_under_the_same_name_is_another_group_and_is_not_executed():
    for seed, code in enumerate(["x = 1", "x = 1  # reworded", "raise SystemExit(9)"]):
        (made_up(1, seed) / "ppo.py").write_text(code)
    assert [(row["group"][:5], row["seeds"]) for row in compared()] == [
        ("code=", "2"),
        ("code=", "1"),
    ]


def test_odd_runs_give_a_result_and_a_note_each(capsys):
    made_up(None, 1)
    made_up(float("nan"), 2)
    (made_up(1, 3) / "summary.json").write_text("{")
    for seed, steps in (4, 100), (5, 50), (5, 50):
        made_up(seed, seed, steps=steps)
    made_up(9, 1, env_id="B", name="lonely", curve=False)
    (best := Path("runs/003/best")).mkdir()
    (best / "summary.json").write_text(Path("runs/006/summary.json").read_text())
    assert [(row["seeds"], row["mean"], row["low"] == "") for row in compared()] == [
        ("2", "4.5", False),
        ("1", "9.0", True),
    ]
    notes = [
        "000 has not finished",
        "001 has no evaluation",
        "is damaged",
        "005 repeats",
        "from 50 to 100 steps",
    ]
    out = capsys.readouterr().out
    assert all(
        note in out for note in [*notes, "single seed", "lonely lacks a task", "have no curve"]
    )


def test_without_a_finished_run_there_is_a_message_and_no_output(capsys):
    made_up(None, 1)
    assert [
        command_line(tools, "compare", name, "--output", "out") for name in ("runs", "nowhere")
    ] == [2, 2]
    err = capsys.readouterr().err
    assert "has not finished" in err and "no run in nowhere" in err and not Path("out").exists()


def test_names_stay_text():
    name = '=cmd|"x",\n<b>$\\nope{$ `_a_`'
    made_up(1, 1, name=name, env_id="$\\nope{$")
    made_up(1, 1, name="_hidden", env_id="$\\nope{$")
    assert compared()[0]["group"] == f"'{name}"
    assert r'| =cmd\|"x", \<b\>\$\\nope{\$ \`\_a\_\` |' in Path("out/table.md").read_text()
    (legend,) = plots.learning_curves({"": {"_hidden": [np.ones((2, 2))]}}).legends
    assert [text.get_text() for text in legend.texts] == ["_hidden"]


def test_the_axis_shows_every_group_but_not_all_of_a_wide_interval():
    near = {
        level: [np.array([[0, level + seed], [9, level + seed]]) for seed in (0, 2)]
        for level in (0, 100)
    }
    low, high = (
        plots.learning_curves({"": {str(level): x for level, x in near.items()}}).axes[0].get_ylim()
    )
    assert -6 < low <= 0 and 102 <= high < 108


def test_curves_are_read_as_tensorboard_reads_them_after_a_kill_and_a_resume():
    with SummaryWriter("run") as writer:
        for step in range(1, 9):
            writer.add_scalar(metrics.RETURN, -step, step)
            writer.add_scalar(f"{metrics.RETURN}_of_another_kind", 5, step)
    (first,) = Path("run").iterdir()
    first.write_bytes(first.read_bytes()[:-9])
    with SummaryWriter("run", purge_step=4) as writer:
        for step in range(4, 7):
            writer.add_scalar(metrics.RETURN, step, step)
    expected = [[event.step, event.value] for event in events().Scalars(metrics.RETURN)]
    assert (
        read_curves(Path("run"), metrics.RETURN)[metrics.RETURN].tolist() == expected
        and len(expected) == 6
    )
