"""Evaluating during training, keeping the best, starting from another run, and what a run leaves
behind.
"""

import json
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
    edited,
    events,
    logged,
    quantile,
    tiny_flags,
    train,
    weights,
)
from toy_envs import SPACES

from distppo_tools.saved.checkpoints import rebuild_space

TOY = dict(env_id="Toy-v0", env_kwargs={"length": 99, "max_episode_steps": 20}, total_timesteps=400)


def test_evaluating_does_not_change_the_weights(script):
    train(script, **TOY)
    train(script, **TOY, eval_every=100, eval_env_kwargs={"offset": 7}, run_dir="watched")
    assert torch.equal(weights(), weights("watched"))
    assert [event.step // 100 for event in events("watched").Scalars("eval/mean")] == [1, 2, 3, 4]
    assert (
        min(logged("eval/mean", "watched"))
        >= 7 * 20
        > max(logged("charts/episodic_return", "watched"))
    )


def test_the_best_checkpoint_is_the_peak_of_the_held_out_curve_even_across_a_resume(script):
    """Held out, the reward has the opposite sign, so the policy gets worse there as it learns."""
    train(script, **TOY, eval_every=64, eval_env_kwargs={"scale": -1}, learning_rate=0.01)
    script.train(script.saved_args("run", resume=True, total_timesteps=700))
    peak = max(events().Scalars("eval/mean"), key=lambda event: event.value)
    assert checkpoint("run/best")["counters"]["global_step"] == peak.step < 400
    assert checkpoint("run/best")["rank"] == [1, peak.value]


@pytest.mark.usefixtures("brief_selection")
def test_under_a_limit_the_best_is_the_final_policy_with_its_verdict(distributional):
    """Held out, the policy gets worse as it learns. So a few episodes would pick an early one."""
    settings = dict(cvar_limit=-99.0, cvar_alpha=1.0, eval_env_kwargs={"scale": -1})
    summary = train(distributional, **TOY, **settings, eval_every=64, learning_rate=0.01)
    assert json.loads(Path("run/best/summary.json").read_text())["eval"] == summary["eval"]
    assert Path("run/best/checkpoint.pt").read_bytes() == Path("run/checkpoint.pt").read_bytes()
    assert len(logged("eval/cvar")) > 3


@pytest.mark.parametrize("kwargs", ['{"observe": "wide"}', '{"wheels": 3}', "[]"])
def test_bad_held_out_settings_are_refused_before_training(script, kwargs, tmp_path):
    assert (
        command_line(script, *tiny_flags(), "--env-id", "Toy-v0", "--eval-env-kwargs", kwargs) == 2
    )
    assert not list(tmp_path.iterdir())


def test_settings_versions_and_the_script_are_there_from_the_start(script):
    copy = edited(script, ("RANGES = ", "RANGES  = "))

    def look(step, logs):
        (folder,) = Path("runs").glob(f"CartPole-v1__{copy.__name__}__1__*")
        settings = json.loads((folder / "settings.json").read_text())
        assert settings["args"]["exp_name"] == copy.__name__ and settings["versions"][
            "torch"
        ].startswith("2.")
        assert (folder / Path(copy.__file__).name).read_text() == Path(copy.__file__).read_text()
        return True

    folder = copy.train(copy.Args(**TINY, eval_episodes=0), look)["args"]["run_dir"]
    assert (
        b"num_envs: 4"
        in events(folder).Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    )


def test_a_callback_sees_each_update_and_can_end_the_run(script):
    seen = []
    args = script.Args(**TINY, **TOY, run_dir="run", eval_every=100, eval_episodes=2)
    summary = script.train(args, lambda step, logs: seen.append((step, logs)) or len(seen) == 2)
    assert summary["global_step"] == checkpoint()["counters"]["global_step"] == seen[-1][0] < 200
    assert ["eval/mean" in logs for _, logs in seen] == [False, True] and len(
        summary["eval"]["returns"]
    ) == 2
    assert [logs["train/entropy"] for _, logs in seen] == pytest.approx(logged("train/entropy"))


def test_tracking_offline(offline_wandb):
    train(quantile, track=True, wandb_project_name="my-project")
    offline_wandb.teardown()
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(
        x in record.read_bytes()
        for x in (b"my-project", b"train/entropy", b"num_quantiles", b"final/mean")
    )


def test_only_tracking_needs_wandb(script, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert [command_line(script, *tiny_flags(), *flags) for flags in (["--track"], [])] == [2, 0]
    assert "pip install wandb" in capsys.readouterr().err


def test_a_new_run_starts_from_anothers_weights_and_statistics(script):
    first = train(script)
    second = train(script, init_from="run", run_dir="next", learning_rate=1e-9, total_timesteps=1)
    torch.testing.assert_close(
        *(checkpoint(run)["agent"]["actor.0.weight"] for run in ("run", "next"))
    )
    count = checkpoint("next")["agent"]["observation_encoder.parts.0.stats.count"]
    assert count == first["global_step"] + second["global_step"] and second["global_step"] <= 64
    with pytest.raises(ValueError, match="--hidden-size from 16 to 8"):
        train(script, init_from="run", run_dir="narrow", hidden_size=8)


def test_a_limit_can_start_from_a_run_without_one(distributional):
    train(distributional, learning_rate=0.01)
    train(
        distributional,
        init_from="run",
        run_dir="next",
        cvar_limit=0.0,
        learning_rate=1e-9,
        total_timesteps=1,
    )
    old, new = (checkpoint(run)["agent"]["encoder.weight"] for run in ("run", "next"))
    torch.testing.assert_close(new, torch.cat([old, torch.zeros(16, 39)], 1))


@pytest.mark.parametrize(
    "name", sorted(SPACES.keys() - {"with_text", "text", "sequence", "nested", "tuple"})
)
def test_a_space_survives_a_checkpoint(name):
    space = SPACES[name]()
    train(
        quantile,
        env_id="Toy-v0",
        env_kwargs={"observe": name, "act": name},
        total_timesteps=1,
        eval_episodes=0,
    )
    assert [rebuild_space(x) for x in checkpoint()["spaces"].values()] == [space] * 2


def test_a_policy_loads_without_its_environment_and_tells_its_probabilities(script, monkeypatch):
    train(
        script,
        env_id="Toy-v0",
        env_kwargs={"act": "wide", "max_episode_steps": 4},
        initial_std=0.1,
        total_timesteps=1,
    )
    monkeypatch.delitem(gym.registry, "Toy-v0")
    policy = script.load_policy("run", greedy=True)
    action, (mean, std) = policy.act(np.zeros(3)), policy.probabilities()
    assert action == pytest.approx(mean) and std == pytest.approx([5, 5], rel=0.02)
    assert policy.agent.task.time_limit == 4


def reordered(env, args):
    env.observation_space = gym.spaces.Dict(list(env.observation_space.items())[::-1])
    return env


def rescaled(env, args):
    return gym.wrappers.RescaleAction(env, np.float32(-5), np.float32(5))


@pytest.mark.parametrize("change", [reordered, rescaled])
def test_changed_spaces_are_refused(script, change, monkeypatch, capsys):
    train(
        script, env_id="Toy-v0", env_kwargs={"observe": "nested", "act": "wide"}, total_timesteps=1
    )
    monkeypatch.setattr(script, "wrap_env", change)
    assert [
        command_line(script, flag, "--run-dir", "run") for flag in ("--resume", "--eval-only")
    ] == [2, 2]
    assert "in the checkpoint" in capsys.readouterr().err
