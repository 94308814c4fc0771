"""The program that calls a script keeps what is its own, and has no say in the run."""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import (
    TINY,
    checkpoint,
    command_line,
    tiny_flags,
    train,
    weights,
)

from benchmark.envs.exact import Venture


def seed_everything(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize("call", ["train", "evaluate", "load"])
def test_the_callers_generators_and_threads_go_on(script, call):
    train(script, total_timesteps=1)
    seed_everything(5)
    expected = draws()
    seed_everything(5)
    if call == "load":
        script.load_policy("run").act(np.zeros(4))
    else:
        train(
            script,
            total_timesteps=1,
            threads=2,
            **{"run_dir": "new"} if call == "train" else {"eval_only": True},
        )
    assert draws() == expected and torch.get_num_threads() == 1


def test_the_callers_command_line_has_no_say(distributional, monkeypatch, capsys):
    settings = dict(
        env_id="OneBet-v0",
        cvar_limit=-20.0,
        cvar_alpha=0.5,
        total_timesteps=256,
        eval_episodes=None,
    )
    monkeypatch.setattr(sys, "argv", ["host", "--eval-episodes", "7", "--initial-std", "3"])
    assert len(train(distributional, **settings)["eval"]["returns"]) == 256 / 4
    assert "--initial-std" not in capsys.readouterr().err


def test_a_typed_count_of_episodes_holds_even_if_it_is_the_default(distributional):
    flags = (
        "--env-id OneBet-v0 --cvar-limit -20 --cvar-alpha 0.5 --total-timesteps 256 "
        "--eval-episodes 32"
    )
    assert command_line(distributional, *tiny_flags(), *flags.split()) == 0
    assert len(json.loads(Path("run/summary.json").read_text())["eval"]["returns"]) == 32


@pytest.mark.parametrize("when", ["import", "constructor", "step"])
def test_a_simulator_that_changes_the_folder(script, when, tmp_path, monkeypatch):
    (simulator := tmp_path / "simulator").mkdir()
    name = f"wanderer_{when}_{script.__name__}"
    move = f"os.chdir({str(simulator)!r})"
    lines = [
        "import os, gymnasium, toy_envs",
        move if when == "import" else "",
        "class Env(toy_envs.Toy):",
    ]
    lines += [
        "    def __init__(self):",
        "        super().__init__()",
        f"        {move}" * (when == "constructor"),
    ]
    lines += [
        "    def step(self, action):",
        f"        {move}" * (when == "step"),
        "        return super().step(action)",
    ]
    Path(f"{name}.py").write_text("\n".join([*lines, f"gymnasium.register('{name}-v0', Env)"]))
    monkeypatch.syspath_prepend(tmp_path)
    train(script, env_id=f"{name}:{name}-v0", eval_every=64)
    steps = script.train(script.saved_args("run", resume=True, total_timesteps=200))["global_step"]
    assert script.train(script.saved_args("run", eval_only=True))["global_step"] == steps >= 200
    assert (
        Path.cwd() == tmp_path
        and Path("run/best/summary.json").exists()
        and not os.listdir(simulator)
    )


def test_pasted_into_a_notebook(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(Path(script.__file__).read_text(), cell := {"__name__": "__main__"})
    assert (
        cell["train"](cell["Args"](**TINY, total_timesteps=1, eval_episodes=1))["args"]["exp_name"]
        == script.__name__
    )


def with_workers(name):
    return command_line(sys.modules[name], *tiny_flags(), "--async-envs")


def test_workers_inside_a_pool_are_refused_with_the_cure(script, capfd):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(with_workers, [script.__name__]) == 2
    assert "ProcessPoolExecutor" in capfd.readouterr().err


@pytest.mark.parametrize("flag", ["--log-info", "--env-wrappers", "--env-kwargs"])
def test_a_flag_that_would_lose_its_first_value_is_refused(script, flag, capsys):
    assert command_line(script, flag, "a", f"{flag}=b") == 2
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_a_loaded_agent_plays_the_runs_environment(script):
    train(script, env_id="Scored-v0", env_wrappers="toy_envs:doubled")
    assert script.play_episodes(script.load_policy("run").agent).returns.tolist() == [40] * 4


def test_an_edit_of_the_optimiser_holds_on_resume(script, monkeypatch, capsys):
    train(script, total_timesteps=1)
    monkeypatch.setattr(
        script,
        "make_optimizer",
        lambda agent: torch.optim.Adam(agent.parameters(), betas=(0.5, 0.6)),
    )
    script.train(script.saved_args("run", resume=True, total_timesteps=100))
    assert (
        checkpoint()["optimizer"]["param_groups"][0]["betas"] == (0.5, 0.6)
        and weights().isfinite().all()
    )
    assert "make_optimizer has changed" in capsys.readouterr().err


def test_a_start_from_other_shapes_names_them_and_no_harmless_flag(script):
    train(script, total_timesteps=1)
    with pytest.raises(ValueError, match=r"(?s)\(6,\).*\(4,\)") as refusal:
        train(script, env_id="Acrobot-v1", init_from="run", run_dir="next", seed=9)
    assert "--seed" not in str(refusal.value)


def test_our_ids_survive_ataris(script):
    gym.registry["Venture-v0"] = gym.spec("CartPole-v1")  # as importing ale_py does
    assert isinstance(
        script.make_env(script.Args(env_id="benchmark.envs:Venture-v0")).unwrapped, Venture
    )


def test_the_help_explains_the_flags(script, capsys):
    assert command_line(script, "--help") == 0
    assert "discount factor" in capsys.readouterr().out
