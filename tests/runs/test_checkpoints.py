"""Saving, resuming, and refusing to load or overwrite the wrong thing."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ALL,
    checkpoint,
    command_line,
    events,
    folder_content,
    logged,
    tiny_flags,
    train,
    weights,
)


def test_resuming_continues_steps_learning_rate_and_curves(script):
    settings = dict(
        env_id="Toy-v0", env_kwargs={"length": 999}, learning_rate=0.01, eval_episodes=0
    )
    train(script, total_timesteps=128, **settings)
    assert command_line(script, "--resume", "--run-dir", "run", "--total-timesteps", 256) == 0
    assert [event.step for event in events().Scalars("train/policy_loss")] == [64, 128, 192, 256]
    assert logged("charts/learning_rate") == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    assert checkpoint()["optimizer"]["state"][0]["step"] == 4 * 4
    assert checkpoint()["agent"]["observation_encoder.parts.0.stats.count"] == 256


def test_resuming_a_finished_run_changes_no_weight(script):
    summary, before = train(script), weights()
    assert script.train(script.saved_args("run", resume=True))["eval"] == summary["eval"]
    assert torch.equal(weights(), before)


def test_a_new_run_never_overwrites_a_checkpoint(script, capsys):
    train(script)
    before = folder_content()
    assert command_line(script, *tiny_flags()) == 2
    assert "--resume" in capsys.readouterr().err
    assert folder_content() == before


@pytest.mark.parametrize(
    "flags",
    [
        *("--hidden-size 8", "--core none", "--no-twin-critics", "--initial-std 0.5"),
        *("--env-id Pendulum-v1", "--env-id Acrobot-v1"),
    ],
)
def test_a_change_of_network_is_refused(script, flags, capsys):
    train(script, total_timesteps=1)
    before = folder_content()
    assert command_line(script, "--resume", "--run-dir", "run", *flags.split()) == 2
    assert flags.split()[0].replace("no-", "") in capsys.readouterr().err
    assert folder_content() == before


@pytest.mark.parametrize(
    "fault", ["damaged", "newer format", "written by", "--my-flag", "no checkpoint"]
)
def test_an_unreadable_checkpoint_exits_with_2_and_stays_untouched(script, fault, capsys):
    train(ALL[ALL.index(script) - 1] if fault == "written by" else script, total_timesteps=1)
    path = Path("run/checkpoint.pt")
    if fault == "damaged":
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "newer format":
        torch.save(checkpoint() | {"format_version": script.FORMAT_VERSION + 1}, path)
    elif fault == "--my-flag":
        torch.save(checkpoint() | {"args": checkpoint()["args"] | {"my_flag": 1}}, path)
    elif fault == "no checkpoint":
        torch.save({"weights": torch.zeros(3)}, path)
    before = folder_content()
    for flag in ("--resume", "--eval-only"):
        assert command_line(script, flag, "--run-dir", "run") == 2
        assert fault in capsys.readouterr().err
    assert folder_content() == before


def test_a_full_disk_keeps_the_previous_checkpoint(script, monkeypatch, capsys):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(script)
    before = Path("run/checkpoint.pt").read_bytes()
    monkeypatch.setattr("os.fsync", fail)
    assert command_line(script, "--resume", "--run-dir", "run", "--total-timesteps", 500) == 1
    assert "No space left" in capsys.readouterr().err
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_zeroed_bytes_are_noticed(script):
    train(script, total_timesteps=1)
    path, weight = (
        Path("run/checkpoint.pt"),
        checkpoint()["agent"]["actor.0.weight"].numpy().tobytes(),
    )
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(ValueError, match="damaged"):
        script.load_policy("run")


def test_an_unreadable_file_is_not_called_damaged(script, monkeypatch):
    def refuse(_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(ValueError, match=r"cannot read .*: Permission denied"):
        script.load_policy("run")


def test_a_resume_that_crashes_on_its_new_setting_leaves_the_checkpoint(script):
    train(script, env_id="Pendulum-v1", eval_episodes=0)
    before = Path("run/checkpoint.pt").read_bytes()
    flags = ["--env-kwargs", '{"g": "3"}', "--total-timesteps", 999, "--eval-episodes", 1]
    with pytest.raises(TypeError):
        command_line(script, "--resume", "--run-dir", "run", *flags)
    assert Path("run/checkpoint.pt").read_bytes() == before and Path("run/summary.json").exists()


def test_numpy_scalars_are_numbers_in_settings(script):
    train(
        script,
        learning_rate=np.float64(0.01),
        seed=np.int64(3),
        twin_critics=np.True_,
        gamma=np.float32(0.5),
    )
    assert (
        script.train(script.saved_args("run", resume=True, total_timesteps=300))["global_step"]
        >= 300
    )


def test_a_resume_says_what_it_does_and_leaves_no_stale_summary(script, capsys):
    train(script, env_id="Toy-v0", env_kwargs={"length": 999}, total_timesteps=128, eval_episodes=0)
    script.train(script.saved_args("run", resume=True, total_timesteps=100))
    assert "nothing to train" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        script.train(script.saved_args("run", resume=True, total_timesteps=512), lambda *_: 1 / 0)
    assert "--total-timesteps from 128 to 512" in capsys.readouterr().err
    assert checkpoint()["counters"]["global_step"] == 192 and not Path("run/summary.json").exists()


def test_new_keywords_are_laid_over_the_saved_ones_and_every_change_is_noted(script, capsys):
    train(script, env_id="Toy-v0", env_kwargs={"offset": 10, "scale": 0}, total_timesteps=1)
    capsys.readouterr()
    assert (
        command_line(script, "--eval-only", "--run-dir", "run", "--env-kwargs", '{"length": 2}')
        == 0
    )
    out, err = capsys.readouterr()
    assert json.loads(out)["mean"] == 20 and "note: changing --env-kwargs" in err
