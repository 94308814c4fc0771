"""distppo_tools: an export plays as the loaded policy does, and the report tells what the runs
hold.
"""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from exports import compare
from scipy import stats
from support import (
    ROOT,
    categorical,
    command_line,
    edited,
    make_agent,
    modes,
    perturb,
    quantile,
    train,
)

from distppo_tools import __main__ as tools
from distppo_tools.policy import Distribution
from distppo_tools.saved import calibration, export

FRONTIER = dict(cvar_frontier=True, cvar_alpha=0.5, total_timesteps=400, gamma=0.9)
EXPORTS = {
    "lstm nested box limit": (
        quantile,
        dict(env_kwargs={"observe": "nested", "act": "wide"}, **FRONTIER),
    ),
    "none image": (categorical, dict(env_id="Corner-v0", env_kwargs={"beside": True}, core="none")),
    "gru mask": (modes, dict(env_id="Masked-v0", env_kwargs={"act": "multi_discrete"}, core="gru")),
    "lru and ssm, reward": (
        modes,
        dict(env_kwargs={"observe": "multi_discrete"}, core="lru", observe_reward=True),
    ),
    "attention raw": (
        modes,
        dict(core="attention", normalize_observations=False, twin_critics=False),
    ),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_both_exports_agree_with_the_loaded_policy(case):
    script, settings = EXPORTS[case]
    settings = dict(env_id="Toy-v0", env_kwargs={}, learning_rate=0.02) | settings
    summary, limit = train(script, **settings), {}
    if "frontier" in summary:
        limit = {"cvar_limit": summary["frontier"][len(summary["frontier"]) // 2]["cvar"]}
    assert command_line(tools, "export", "run", *(f"--cvar-limit={x}" for x in limit.values())) == 0
    layout, program = (
        json.loads(Path("run/policy.json").read_text()),
        torch.export.load("run/policy.pt2").module(),
    )
    assert layout.get("cvar_limit") == limit.get("cvar_limit")
    assert layout.get("cvar_alpha") == settings.get("cvar_alpha")
    for path in Path("run").glob("policy.*"):  # no path of this machine
        assert not [
            name
            for name in (ROOT, Path.cwd(), Path(torch.__file__).parent)
            if bytes(name) in path.read_bytes()
        ]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("run/policy.onnx", options)
    players = [
        lambda inputs: dict(
            zip(layout["outputs"], session.run(list(layout["outputs"]), inputs), strict=True)
        ),
        lambda inputs: {
            k: x.numpy(force=True)
            for k, x in program({k: torch.tensor(x) for k, x in inputs.items()}).items()
        },
    ]
    env = gym.make(settings["env_id"], **settings["env_kwargs"], disable_env_checker=True)
    compare(script, script.load_policy("run", **limit), env, players, layout)

    def fill(name):
        """A value within the space. That of multi_discrete starts at 1."""
        return name != "observation" or settings["env_kwargs"].get("observe") == "multi_discrete"

    batch = {
        name: np.full([3, *x["shape"][1:]], fill(name), x["dtype"])
        for name, x in layout["inputs"].items()
    }
    assert [len(player(batch)["value"]) for player in players] == [3, 3]


def test_the_step_of_an_old_limit_agrees_too():
    shutil.copytree(ROOT / "tests/checkpoints/5e3fa94/distppo_quantile", "run")
    policy = quantile.load_policy("run")
    perturb(policy.agent, 0.1)
    step = export.Step(policy)
    players = [
        lambda inputs: {
            k: x.numpy() for k, x in step({k: torch.tensor(x) for k, x in inputs.items()}).items()
        }
    ]
    compare(
        quantile,
        policy,
        gym.make("Venture-v0"),
        players,
        {"inputs": export.describe(step.examples())},
    )


@pytest.mark.parametrize(("spread", "passes"), [(1, True), (0.5, False), (2, False)])
def test_the_check_passes_a_right_critic_and_flags_a_wrong_spread(spread, passes):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(500, 1))
    values = centres + spread * stats.norm.ppf((np.arange(32) + 0.5) / 32)
    found = calibration.check(
        0, Distribution(values, np.full((500, 32), 1 / 32)), rng.normal(centres[:, 0]), 0.1
    )
    assert found.passes() == passes
    assert found.predicted_cvar == pytest.approx(-1.755 * np.hypot(1, spread), rel=0.1)


def test_the_check_passes_a_right_critic_of_a_coin():
    predicted = Distribution(np.tile([0.0, 1], (500, 1)), np.full((500, 2), 0.5))
    assert calibration.check(0, predicted, np.arange(500) % 2.0, 0.1).passes()


def test_the_returns_to_come_are_discounted_and_aligned():
    train(quantile, env_id="Scored-v0", gamma=0.5, total_timesteps=1)
    agent = quantile.load_policy("run").agent
    assert [returns.tolist() for *_, returns in calibration.play(quantile, agent, 70)] == [
        [15, 10]
    ] * 70


def test_the_report_has_every_part_and_names_stay_text():
    name = "<script>alert($_x$)</script>"
    for seed in (1, 2):
        settings = dict(exp_name=name, eval_every=200, eval_env_kwargs={"offset": 1}, seed=seed)
        train(quantile, env_id="Toy-v0", **FRONTIER, **settings, run_dir=f"runs/{seed}")
    train(modes, env_id="Toy-v0", run_dir="runs/other", eval_episodes=0)
    assert command_line(tools, "report", "runs", "--episodes", 20) == 0
    page = Path("report.html").read_text()
    assert (
        "<script" not in page
        and "&lt;script&gt;alert($_x$)" in page
        and "http" not in page.split("base64")[0]
    )
    assert [
        page.count(f'alt="{x}"') for x in ("training return", "training and held-out return")
    ] == [2, 1]
    assert [page.count(f'alt="{x}"') for x in ("the best mean at each CVaR", "calibration")] == [
        1,
        2,
    ]


def test_a_changed_copy_is_reported_beside_the_original_and_its_code_runs_only_when_named(capsys):
    flag = ("    seed: int = 1", "    mine: int = 0\n    seed: int = 1")
    copy = edited(quantile, flag, ("\nSCRIPT =", "\nprint('it ran')\nSCRIPT ="))
    train(copy, run_dir="runs/mine")
    train(quantile, run_dir="runs/plain")
    for flags, calibrations in ([], 1), (["--script", copy.SOURCE], 2):
        capsys.readouterr()
        assert command_line(tools, "report", "runs", "--episodes", 4, *flags) == 0
        page = Path("report.html").read_text()
        assert (
            ("it ran" in capsys.readouterr().out)
            == bool(flags)
            == ("name that file with --script" not in page)
        )
        assert (
            page.count('alt="calibration"') == calibrations
            and page.count('alt="training return"') == 1
        )


@pytest.mark.parametrize(
    ("command", "package"), [("export", "onnxscript"), ("report", "matplotlib")]
)
def test_a_missing_extra_or_run_is_named(command, package, monkeypatch, capsys):
    assert command_line(tools, command, "nowhere") == 2
    assert "no checkpoint" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, package, None)
    assert command_line(tools, command, "nowhere") == 2
    assert 'pip install ".[tools]"' in capsys.readouterr().err


def test_past_a_time_limit_the_critic_stands_for_the_returns_to_come():
    """Five rewards of 1 and then a predicted 2, at gamma 0.5, are worth 2 from every step."""
    agent = make_agent(quantile, env_id="Endless-v0", gamma=0.5)
    agent.predict = lambda x: (torch.full((*x.shape[:-1], 1), 2.0), torch.ones((*x.shape[:-1], 1)))
    assert [returns.tolist() for *_, returns in calibration.play(quantile, agent, 9)] == [
        [2] * 5
    ] * 9


def test_an_export_refuses_weights_that_other_code_trained(capsys):
    train(
        edited(quantile, ("        return samples  #", "        return samples.tanh()  #")),
        env_id="Pendulum-v1",
        eval_episodes=0,
    )
    assert command_line(tools, "export", "run") == 2 and "--script" in capsys.readouterr().err
