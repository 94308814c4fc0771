"""Saving, resuming, and refusing to load or overwrite the wrong thing."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ALL, ROOT, checkpoint, command_line, events, logged, quantile, tiny_flags, train, weights


def folder_content():
    return {path: path.read_bytes() for path in Path("run").iterdir()}


def test_resuming_continues_steps_learning_rate_and_curves(script):
    settings = dict(env_id="Toy-v0", env_kwargs={"length": 999}, learning_rate=0.01, eval_episodes=0)
    train(script, total_timesteps=128, **settings)
    assert command_line(script, "--resume", "--run-dir", "run", "--total-timesteps", 256) == 0
    assert [event.step for event in events().Scalars("train/policy_loss")] == [64, 128, 192, 256]
    assert logged("charts/learning_rate") == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    assert checkpoint()["optimizer"]["state"][0]["step"] == 4 * 4
    assert checkpoint()["agent"]["observation_stats._extra_state"]["count"] == 256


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


@pytest.mark.parametrize("fault", ["damaged", "newer format", "written by", "--my-flag", "no checkpoint"])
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
    assert not list(Path("run").glob("*.partial"))


FIXTURES = {f"format_{version}": version for version in range(1, quantile.FORMAT_VERSION + 1)} | {"5e3fa94": 2}


@pytest.mark.parametrize(("folder", "version"), FIXTURES.items())
def test_a_checkpoint_of_every_format_opens_whole(script, folder, version, monkeypatch):
    """These files are never rewritten: every later version must load them as they are."""
    shutil.copytree(ROOT / "tests" / "checkpoints" / folder / script.__name__, "run")
    saved, recorded = checkpoint(), json.loads(Path("run/eval.json").read_text())
    assert saved["format_version"] == version
    assert script.read_checkpoint("run")["args"] == {"initial_std": 1.0} | saved["args"]
    result = script.train(script.saved_args("run", eval_only=True))["eval"]
    assert result["returns"] == pytest.approx(recorded["returns"], rel=1e-4)  # continuous actions round by machine
    assert result["predicted_mean"] == pytest.approx(recorded["predicted_mean"], rel=1e-4)
    with monkeypatch.context() as patch:  # write back what was loaded
        patch.setattr(script.Run, "finish", script.Run.save)
        script.train(script.saved_args("run", resume=True))
    assert checkpoint()["format_version"] == script.FORMAT_VERSION
    assert checkpoint()["controller"] == saved["controller"]
    states = checkpoint()["optimizer"]["state"]
    if version < 5 and "threshold" in (saved["controller"] or ()):  # the first layer has gained 12 columns of zeros
        (state,) = (
            x for i, x in states.items() if x["exp_avg"].shape != saved["optimizer"]["state"][i]["exp_avg"].shape
        )
        for name in "exp_avg", "exp_avg_sq":
            assert not state[name][:, -39:-27].any()
            state[name] = torch.cat([state[name][:, :-39], state[name][:, -27:]], 1)
    torch.testing.assert_close(states, saved["optimizer"]["state"])
    more = saved["counters"]["global_step"] + 200
    assert script.train(script.saved_args("run", resume=True, total_timesteps=more))["global_step"] >= more


def test_zeroed_bytes_are_noticed(script):
    train(script, total_timesteps=1)
    path, weight = Path("run/checkpoint.pt"), checkpoint()["agent"]["actor.0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(ValueError, match="damaged"):
        script.load_policy("run")


def test_an_unreadable_file_is_not_called_damaged(script, monkeypatch):
    def refuse(_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(ValueError, match=r"cannot read .*: Permission denied"):
        script.load_policy("run")


@pytest.mark.parametrize("total", [150, 999])
def test_a_resume_that_crashes_on_its_new_setting_leaves_the_checkpoint(script, total):
    train(script, env_id="Pendulum-v1", eval_episodes=0)
    before = Path("run/checkpoint.pt").read_bytes()
    flags = ["--env-kwargs", '{"g": "3"}', "--total-timesteps", total, "--eval-episodes", 1]
    with pytest.raises(TypeError):
        command_line(script, "--resume", "--run-dir", "run", *flags)
    assert Path("run/checkpoint.pt").read_bytes() == before and Path("run/summary.json").exists()


def test_numpy_scalars_are_numbers_in_settings_and_in_old_checkpoints(script):
    train(script, learning_rate=np.float64(0.01), seed=np.int64(3), twin_critics=np.True_, gamma=np.float32(0.5))
    saved = checkpoint()
    saved["optimizer"]["param_groups"][0]["lr"] = np.float64(0.125)
    torch.save(saved, "run/checkpoint.pt")
    assert repr(script.read_checkpoint("run")["optimizer"]["param_groups"][0]["lr"]) == "0.125"
    assert script.train(script.saved_args("run", resume=True, total_timesteps=300))["global_step"] >= 300


def test_a_resume_says_what_it_does_and_leaves_no_stale_summary(script, capsys):
    train(script, env_id="Toy-v0", env_kwargs={"length": 999}, total_timesteps=128, eval_episodes=0)
    script.train(script.saved_args("run", resume=True, total_timesteps=100))
    assert "nothing to train" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        script.train(script.saved_args("run", resume=True, total_timesteps=512), lambda *_: 1 / 0)
    assert "jumps from 0 to 0.0023" in capsys.readouterr().err
    assert checkpoint()["counters"]["global_step"] == 192 and not Path("run/summary.json").exists()


def test_new_keywords_are_laid_over_the_saved_ones_and_every_change_is_noted(script, capsys):
    train(script, env_id="Toy-v0", env_kwargs={"offset": 10, "scale": 0}, total_timesteps=1)
    capsys.readouterr()
    assert command_line(script, "--eval-only", "--run-dir", "run", "--env-kwargs", '{"length": 2}') == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["mean"] == 20 and "note: changing --env-kwargs" in err
    script.train(script.Args(eval_only=True, run_dir="run", env_id="Toy-v0", hidden_size=16))
    err = capsys.readouterr().err
    assert "--env-kwargs" in err and "--num-envs from 4 to 32" in err


@pytest.mark.parametrize("given", [{}, {"learning_rate": 0.5}])
def test_an_old_run_keeps_the_defaults_that_it_had_and_its_activation(script, given):
    shutil.copytree(ROOT / "tests/checkpoints/format_3" / script.__name__, "run")
    saved = checkpoint()["args"]
    fresh = {name: x for name, x in saved.items() if name not in ("learning_rate", "ent_coef", "initial_std")}
    script.train(script.Args(**fresh | given | {"resume": True, "run_dir": "run"}))
    assert checkpoint()["args"] == saved | given | {"resume": True, "run_dir": "run"}
    assert isinstance(script.load_policy("run").agent.actor[1], torch.nn.Tanh)
