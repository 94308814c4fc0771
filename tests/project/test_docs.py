"""What the README and the docs say can be done: their commands, code, recipes, tables and links."""

import dataclasses
import functools
import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import tyro
from matplotlib.figure import Figure
from support import ALL, ROOT, command_line, quantile, train

from benchmark import run
from benchmark.report import __main__ as report
from distppo_tools import __main__ as tools

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {f"{script.__name__}.py": script for script in ALL}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    parts = (
        part
        for block in blocks(page.read_text(), "sh")
        for part in re.split(r"&&|\n", block.replace("\\\n", ""))
    )
    return [words[1:] for words in map(shlex.split, parts) if words[:1] == ["python"]]


def accepting(main):
    """A function with the flags of `main`, which does nothing."""
    return functools.wraps(main)(lambda *args, **kwargs: None)


def executed(block):
    exec(block, names := {})
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: page.name
)
@pytest.mark.usefixtures("brief_selection", "forked_jobs")
def test_every_command_runs(page, monkeypatch):
    """Scripts get one small rollout, and suites a dry run.

    The other benchmarks only parse their flags.
    """
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "max_episode_steps", 15)
    if page.name == "risky-task.md":
        Path("my_task.py").write_text(blocks(page.read_text(), "python")[0])
        monkeypatch.syspath_prepend(Path.cwd())
    for first, *flags in commands(page):
        if first in SCRIPTS:
            flags = [flag.replace("50000", "60") for flag in flags]
            flags = [x.replace("false}", 'false, "max_num_frames_per_episode": 99}') for x in flags]
            small = [
                "--total-timesteps",
                1,
                "--num-envs",
                2,
                "--num-steps",
                32,
                "--update-epochs",
                1,
            ]
            small = [] if "--eval-only" in flags else [*small, "--eval-episodes", 1]
            assert command_line(SCRIPTS[first], *flags, *small) == 0
        elif flags[:2] == ["distppo_tools", "sweep"]:
            shutil.copy(quantile.SOURCE, "my_ppo.py")
            shutil.copy(quantile.SOURCE, ".")
            small = " --total-timesteps 1 --num-envs 2 --num-steps 32 --eval-episodes 1"
            flags = [flag + small if flag.startswith("python") else flag for flag in flags]
            cheap = (
                ["--dry-run"]
                if "--submitit" in flags
                else ["--num-seeds", 1, "--env-ids", "CartPole-v1"]
            )
            assert command_line(tools, *flags[1:], *cheap) == 0
        elif flags[0] == "distppo_tools":
            assert command_line(tools, *flags[1:], *["--episodes", 2] * (flags[1] == "report")) == 0
        elif flags[0] == "benchmark.run":
            assert command_line(run, *flags[1:], "--dry-run") == 0
        else:
            assert first == "-m"
            module = importlib.import_module(
                flags[0] + ".__main__" * (flags[0] == "benchmark.report")
            )
            if flags[0] == "benchmark.images":
                tyro.cli(accepting(getattr(module, flags[1])), args=flags[2:])
            else:
                tyro.cli(accepting(module.main), args=flags[1:])
    if page.name == "experiments.md":  # its examples use the runs of its commands
        tuning, exported = (executed(block) for block in blocks(page.read_text(), "python"))
        assert [trial.state.name for trial in tuning["study"].trials] == ["COMPLETE", "PRUNED"]
        assert -17 * 15 < exported["total"] < 0


def test_the_python_example_runs():
    names = executed(blocks((ROOT / "docs/environments.md").read_text(), "python")[1])
    assert names["summary"]["eval"]["lengths"] == [20] * 32
    assert names["truncated"] and names["outlook"].cvar(0.05) < names["outlook"].mean()


def test_the_envpool_recipe_trains_with_the_runs_seed(monkeypatch):
    """The stand-in has EnvPool's interface: spaces of one environment, and a seed when made."""

    def make_gymnasium(task, num_envs, seed=None):
        envs = gym.make_vec(task, num_envs)
        seeds.append(seed)
        return SimpleNamespace(
            observation_space=envs.single_observation_space,
            action_space=envs.single_action_space,
            reset=lambda: envs.reset(seed=seed),
            step=envs.step,
        )

    seeds = []
    monkeypatch.setitem(sys.modules, "envpool", SimpleNamespace(make_gymnasium=make_gymnasium))
    executed(blocks((ROOT / "docs/environments.md").read_text(), "python")[0])
    task = dict(env_id="Pool-v0", native_envs=True, env_kwargs={"task": "CartPole-v1"})
    result = train(quantile, **task)["eval"]
    assert result["returns"] == result["lengths"] and len(set(seeds) - {None}) == 2


def test_the_readme_quotes_the_script():
    (quoted,) = blocks(PAGES[0].read_text(), "python")
    assert all(line.strip() in quantile.SOURCE.read_text() for line in quoted.splitlines())


def test_the_report_rebuilds_every_table_and_plot(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("plots"))
    copies = {page: tmp_path / page.relative_to(ROOT) for page in PAGES}
    for page, copy in copies.items():
        copy.write_text(report.BLOCK.sub(r"\1\4", page.read_text()))
    # Which would take most of the time.
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: path.touch())
    report.main(tmp_path)
    for page, copy in copies.items():
        assert copy.read_text() == page.read_text(), "run python -m benchmark.report"
    # By the example of compare.
    drawn = {plot.name for plot in tmp_path.glob("docs/plots/*")} | {"comparison.png"}
    assert drawn == {plot.name for plot in ROOT.glob("docs/plots/*")}


def test_the_reference_names_exactly_the_flags_and_the_manual_all_the_tags():
    reference = (ROOT / "docs/reference.md").read_text()
    flags = {script.flag(field.name) for script in ALL for field in dataclasses.fields(script.Args)}
    assert (
        set(re.findall(r"`(--[\w-]+)`", reference.split("| group |")[1].split("\n\n")[0])) == flags
    )
    manual = "".join(page.read_text() for page in PAGES)
    sources = "".join(Path(script.__file__).read_text() for script in ALL)
    assert all(
        f"`{tag}`" in manual
        for tag in re.findall(r'"((?:charts|train|warn|error|returns)/\w+)"', sources)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = path or page.name
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
