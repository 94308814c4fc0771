"""Bad settings are refused by name before anything is written."""

import math
import shlex
from pathlib import Path

import pytest
import torch
import tyro
from gymnasium.spaces import Discrete
from support import (
    ALL,
    DISTRIBUTIONAL,
    categorical,
    command_line,
    fresh_agent,
    modes,
    quantile,
    short_name,
    tiny_flags,
    train,
)

BAD = {
    ALL: [
        *(
            "--learning-rate nan",
            "--learning-rate inf",
            "--learning-rate 0",
            "--gamma 1.5",
            "--gae-lambda -0.1",
        ),
        *("--initial-std 0", "--initial-std -1", "--initial-std inf"),
        *(
            "--clip-range-vf -1",
            "--clip-range-vf 0",
            "--num-envs 0",
            "--seed -1",
            "--total-timesteps 0.5",
        ),
        *(
            "--target-kl 0",
            "--core transformer",
            "--eval-episodes -1",
            "--threads 0",
            "--env-kwargs {broken",
        ),
        *("--env-kwargs [1]", '--env-kwargs {"wheels":3}', '--env-kwargs {"max_episode_steps":0}'),
        *(
            "--env-id Nope-v0",
            "--env-id CartPole-v9",
            "--env-id no_module:Nope-v0",
            "--env-id a:b:c",
        ),
        *("--num-steps 1000000000000", "--num-envs 1000000000000", "--resume", "--eval-only"),
        *(
            "--hidden-size 16384",
            "--num-envs 200000",
            "--eval-episodes 1000000000",
            "--device nope",
        ),
        *("--eval-every 0", "--eval-every 9 --eval-episodes 0"),
        *([] if torch.cuda.is_available() else ["--device cuda"]),
    ],
    DISTRIBUTIONAL: [
        "--cvar-alpha 0",
        "--cvar-alpha 1.1",
        "--cvar-limit nan",
        "--vf-clip-mode other",
    ],
    (quantile,): ["--num-quantiles 0", "--num-quantiles 100000000", "--vf-clip-std-factor 0.5"],
    (categorical,): [
        "--num-atoms 1",
        "--num-atoms 100000",
        "--v-min 2 --v-max 2",
        "--v-min 9",
        "--no-normalize-returns",
    ],
    (modes,): ["--recurrent-mode other", "--bptt-steps 0", "--burn-in-steps -1"],
}


def cases(table):
    pairs = [
        (script, flags) for scripts, rows in table.items() for script in scripts for flags in rows
    ]
    return pytest.mark.parametrize(
        ("script", "flags"), pairs, ids=[f"{s.__name__} {flags}" for s, flags in pairs]
    )


@cases(BAD)
def test_a_bad_setting_exits_with_2_and_is_named(script, flags, capsys, tmp_path):
    assert command_line(script, *flags.split()) == 2
    assert flags.split()[0] in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags", ["--clip-range-vf 0.2 --twin-critics", "--env-id Pendulum-v1 --initial-std 0.5"]
)
def test_flags_that_take_effect_draw_no_warning(script, flags, capsys):
    assert command_line(script, *tiny_flags(), *flags.split()) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", [{"gamma": math.nan}, {"num_envs": 2.5}, {"core": "other"}, {"seed": None}]
)
def test_bad_args_raise_value_error(script, setting):
    with pytest.raises(ValueError, match=next(iter(setting)).replace("_", "-")):
        script.Args(**setting)


def test_a_field_assigned_later_is_checked_too():
    args = modes.Args()
    args.recurrent_mode = "other"
    with pytest.raises(ValueError, match=r"cached.*truncated.*full"):
        modes.train(args)


def test_an_oversized_rollout_is_refused_with_its_size(script):
    with pytest.raises(ValueError, match=r"needs over [\d,]+ GiB"):
        script.train(script.Args(num_envs=16, num_steps=10**12))


def test_a_run_dir_that_is_a_file_is_refused(script, tmp_path, capsys):
    (tmp_path / "run").write_text("mine")
    assert command_line(script, *tiny_flags()) == 2
    assert "--run-dir" in capsys.readouterr().err
    assert (tmp_path / "run").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--total-timesteps 1e6", "total_timesteps", 10**6),
        ("--total-timesteps 1_000_000", "total_timesteps", 10**6),
        ("--eval-episodes 1e3", "eval_episodes", 1000),
        ("--num_envs=25", "num_envs", 25),
        ("--no-twin-critics", "twin_critics", False),
        ("--exp-name 1e3", "exp_name", "1e3"),
        ('--env-kwargs={"a":"b=c"}', "env_kwargs", '{"a": "b=c"}'),
    ],
)
def test_flags_as_people_type_them(script, words, name, value, monkeypatch):
    seen = []
    monkeypatch.setattr(script, "train", seen.append)
    assert command_line(script, *words.split()) == 0
    assert getattr(seen[0], name) == value and seen[0].given == {name}


def test_a_folder_in_the_home_with_a_space(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command_line(script, *tiny_flags(), "--run-dir=~/my run") == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-1])[-1] == str(tmp_path / "my run")
    assert command_line(script, "--resume", "--run-dir=~/my run") == 0


def test_paths_in_keywords_become_text_and_objects_are_refused(script):
    assert script.Args(env_kwargs={"data": Path("a.csv")}).env_kwargs == '{"data": "a.csv"}'
    with pytest.raises(ValueError, match="--env-kwargs"):
        script.Args(env_kwargs={"data": object()})


@pytest.mark.parametrize("side", ["observation_space", "action_space"])
def test_a_vast_space_is_refused(script, side, monkeypatch):
    monkeypatch.setattr(
        script, "wrap_env", lambda env, _: setattr(env, side, Discrete(10**8)) or env
    )
    with pytest.raises(ValueError, match="100,000,000 entries, and the limit is 1,000,000"):
        script.train(script.Args())


@pytest.mark.parametrize(
    ("flags", "gamma", "trace"),
    [
        ("--env-id Pendulum-v1", 0.975, 0.875),
        ('--env-id Pendulum-v1 --env-kwargs {"max_episode_steps":10}', 0.975, 0.875),
        ('--env-id Pendulum-v1 --env-kwargs {"max_episode_steps":250}', 0.98, 0.9),
        ('--env-id Pendulum-v1 --env-kwargs {"max_episode_steps":5000}', 0.995, 0.975),
        ('--env-id Pendulum-v1 --env-kwargs {"max_episode_steps":null}', 0.99, 0.95),
        ("--env-id Pendulum-v1 --gamma 0.99", 0.99, 0.875),
        ("--env-id Pendulum-v1 --gae-lambda 0.95", 0.975, 0.95),
        ("--env-id MountainCar-v0", 0.99, 0.95),
    ],
)
@pytest.mark.parametrize("script", ALL, ids=short_name)
def test_the_default_horizon_of_box_actions_follows_the_time_limit(script, flags, gamma, trace):
    args = fresh_agent(script, **vars(tyro.cli(script.Args, args=flags.split()))).args
    trace = 0.99 if script is categorical and "lambda" not in flags else trace
    assert (args.gamma, args.gae_lambda) == pytest.approx((gamma, trace))


@pytest.mark.parametrize(
    ("first", "then", "gamma"),
    [({"gamma": 0.99}, {}, 0.99), ({}, {"gamma": 0.99}, 0.99), ({}, {}, 0.975)],
)
def test_a_resumed_run_keeps_its_discount_unless_one_is_given(script, first, then, gamma):
    settings = dict(env_id="Pendulum-v1", total_timesteps=64, eval_episodes=0)
    train(script, **settings, **first)
    assert (
        train(script, **settings | {"total_timesteps": 100}, **then, resume=True)["args"]["gamma"]
        == gamma
    )
