"""compare, on made-up runs whose statistics are known."""

import csv
import json
import shutil
import subprocess
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from scipy import stats
from support import TINY, command_line, events, quantile, train
from torch.utils.tensorboard import SummaryWriter

from distppo_tools import __main__ as tools
from distppo_tools.experiments import metrics, plots, statistics
from distppo_tools.saved.curves import read_curves
from distppo_tools.saved.runs import SavedRun, code_hash


def made_up(score, seed, name="ppo", env_id="A", steps=100, fitted=(), curve=True, **settings):
    folder = Path("runs", str(len(list(Path().glob("runs/*")))).zfill(3))
    folder.mkdir(parents=True)
    args = dict(env_id=env_id, exp_name=name, seed=seed, run_dir=str(folder), **settings)
    (folder / "settings.json").write_text(json.dumps({"args": args}))
    if score is not None:
        summary = dict(
            args=args, global_step=steps, eval={"mean": score, "cvar": score - 9}, fitted=fitted
        )
        (folder / "summary.json").write_text(json.dumps(summary))
    if curve:
        with SummaryWriter(folder) as writer:
            for step in range(10, steps + 1, 10):
                writer.add_scalar("charts/episodic_return", (score or 0) * step / steps, step)
                writer.add_scalar("charts/SPS", 5, step)
    return folder


def compared(name="table", *flags):
    assert command_line(tools, "compare", "runs", "--output", "out", *flags) == 0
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


def test_indentation_is_code_and_a_file_has_one_hash_on_every_python():
    """Python 3.12 and 3.13 give these constructs other trees, or other text, than 3.11."""
    inside = "for x in y:\n    a()\n    b()\n"
    assert code_hash(inside) != code_hash(inside.replace("    b", "b"))
    assert code_hash("x = 'a b'") != code_hash("x = 'ab'")
    source = (
        "class A:\n    def f(self, x=1e3, *, y=None):\n        return f'{x:{y}} {y[\"k\"]!r}é'\n"
    )
    assert code_hash(source) == "203305c5934f"


def test_other_keywords_are_another_task_and_another_spelling_is_not():
    for seed, kwargs in enumerate(['{"pay": 1, "a": 2}', '{"a": 2, "pay": 1.0}', '{"pay": 100}']):
        made_up(1, seed, env_kwargs=kwargs)
    assert [(row["env_id"], row["seeds"]) for row in compared()] == [
        ('A env_kwargs={"a": 2, "pay": 1}', "2"),
        ('A env_kwargs={"pay": 100}', "1"),
    ]


def test_a_name_has_every_setting_that_differs_also_a_fitted_one():
    made_up(1, 1, num_envs=32, num_steps=66, fitted=["num_envs"])
    made_up(1, 1, num_envs=16, num_steps=128, fitted=["num_envs"])
    names = [row["group"] for row in compared()]
    assert names == ["num_envs=32 num_steps=66", "num_envs=16 num_steps=128"]


def test_a_run_that_was_resumed_with_other_settings_is_a_group_of_its_own():
    for seed, rate in (1, 0.01), (2, 0.01), (3, 0.02):
        args = quantile.Args(**TINY, total_timesteps=100, eval_episodes=2, learning_rate=rate)
        args.seed, args.run_dir = seed, f"runs/{seed}"
        quantile.train(args, lambda *_, seed=seed: seed > 1)
    for seed in (2, 3):
        quantile.train(quantile.saved_args(f"runs/{seed}", resume=True, learning_rate=0.01))
    plain, changed = compared()
    assert (plain["seeds"], changed["seeds"]) == ("2", "1")
    assert "learning_rate from 0.02 to 0.01" in changed["group"]


def test_an_edit_of_the_task_outside_a_sweep_is_another_group():
    for seed, pay in enumerate([1, 100]):
        (made_up(pay, seed) / "my_task.task").write_text(f"pay = {pay}")
    assert [row["mean"] for row in compared()] == ["1.0", "100.0"]
    train(quantile, env_id="toy_envs:Toy-v0", total_timesteps=1)
    assert b"class Toy" in Path("run/toy_envs.task").read_bytes()


@pytest.mark.parametrize("place", [0.01, 0.3, 0.5, 0.52, 0.99])
def test_a_flipped_bit_gives_the_table_and_a_note(place, capsys):
    (path,) = made_up(1, 1).glob("events*")
    made_up(3, 2)
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 4
    path.write_bytes(data)
    assert compared()[0]["mean"] == "2.0" and "runs/000 is damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("cvar", 1),
        ("eval.cvar", 1),
        ("global_step", 100),
        ("auc", 5.5),
        ("auc:charts/SPS", 5),
        ("charts/episodic_return", 9.5),
    ],
)
def test_any_tag_or_summary_key_is_a_metric(metric, expected):
    """The curve rises evenly from 1 at step 10 to 10 at step 100."""
    made_up(10, 1)
    assert float(compared("table", "--metric", metric)[0]["mean"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--metric cvra", "cvar, auc"), ("--baseline ppo", "lr=1; lr=2"), ("--smoothing 2", "0 to 1")],
)
def test_a_wrong_name_is_refused_with_the_right_ones(flags, words, capsys):
    made_up(1, 1, lr=1), made_up(1, 1, lr=2)
    assert command_line(tools, "compare", "runs", *flags.split()) == 2
    assert words in capsys.readouterr().err and not Path("comparison").exists()


@pytest.mark.parametrize("baseline", ["learning_rate=0.001", "learning-rate=1e-3"])
def test_the_difference_from_a_baseline(baseline):
    """Both standard errors are 0.577, and Student's t is 4.303."""
    for seed in (1, 2, 3):
        made_up(seed, seed, learning_rate=1e-3)
        made_up(10 + seed, seed, learning_rate=3e-3)
    base, other = compared("table", "--baseline", baseline)
    names = ["difference", "difference_low", "difference_high"]
    assert list(base) == ["group", "env_id", "seeds", "mean", "low", "high", "steps", *names]
    assert [base[name] for name in names] == ["0.0", "", ""]
    assert [float(other[name]) for name in names] == pytest.approx([10, 6.487, 13.513], abs=1e-3)


def test_time_is_that_of_training_and_smoothing_is_a_centred_mean(monkeypatch):
    curve = metrics.measure(SavedRun(made_up(10, 1)), "mean", "time", 0).curve
    np.testing.assert_allclose(curve, [[2 * x, x] for x in range(1, 11)])
    spike = np.column_stack([np.arange(5), [0, 0, 9, 0, 0]])
    assert metrics.smoothed(spike, 0.5)[:, 1].tolist() == [0, 3, 3, 3, 0]
    figures = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    compared("table", "--smoothing", 0.2, "--x-axis", "time")
    assert "over 20% of each run" in figures[0].get_suptitle()
    assert figures[0].axes[0].get_xlabel() == "seconds of training"


def test_the_settings_table_has_each_groups_values():
    for env_id, gamma in ("A", 0.99), ("B", 0.9):
        for lr in (1, 2):
            made_up(1, 1, env_id=env_id, lr=lr, gamma=gamma, width=64)
    rows = {row["setting"]: (row["lr=1"], row["lr=2"]) for row in compared("settings")}
    assert rows["lr"] == ("1", "2") and rows["width"] == ("64", "64")
    assert rows["gamma"] == ("0.99 (A); 0.9 (B)",) * 2


def test_names_stay_text_in_latex():
    made_up(-1, 1, name="[a_b & 5% \\input{x} $#~^é漢")
    compared()
    expected = r"{[}a\_b \& 5\% \textbackslash{}input\{x\} \$\#\textasciitilde{}\textasciicircum{}é"
    assert f"{expected}U+6F22 & A & 1 & $-$1 &" in Path("out/table.tex").read_text()
    if shutil.which("pdflatex"):
        document = (
            r"\documentclass{article}\begin{document}\input{table}\input{settings}\end{document}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", document], cwd="out", check=True)
