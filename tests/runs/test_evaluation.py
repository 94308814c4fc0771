"""What a run reports, and using the trained agent."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support import (
    ALL,
    TINY,
    checkpoint,
    command_line,
    events,
    make_agent,
    modes,
    play,
    short_name,
    tiny_flags,
    train,
)

TAGS = {
    "charts": "episodic_return episodic_length SPS learning_rate",
    "train": """policy_loss entropy approx_kl clip_fraction explained_variance advantages_std_raw
        value_loss return_std twin_critic_1_loss twin_critic_2_loss vf_clip_fraction grad_norm
        recurrent_grad_norm replay_error""",
}


@pytest.mark.parametrize("script", ALL, ids=short_name)
def test_the_run_folder_and_the_closing_lines(script, capsys):
    summary = script.train(
        script.Args(**TINY, total_timesteps=150, eval_episodes=3, env_id="Endless-v0", gamma=0.5)
    )
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "summary.json").read_text(), parse_constant=pytest.fail) == summary
    assert summary["args"].keys() == asdict(script.Args()).keys()
    expected = dict(
        returns=[5] * 3,
        discounted_returns=[1.9375] * 3,
        lengths=[5] * 3,
        mean=5,
        std=0,
        stopped_episodes=0,
    )
    expected |= (
        {}
        if script is modes
        else dict(cvar=pytest.approx(1.9375), cvar_stderr=0, cvar_limit_met=None)
    )
    assert {
        key: value for key, value in summary["eval"].items() if "predicted" not in key
    } == expected
    tags = events(folder).Tags()
    assert {f"{group}/{name}" for group, names in TAGS.items() for name in names.split()} <= set(
        tags["scalars"]
    )
    assert len(tags["histograms"]) == (0 if script is modes else 2)
    out, err = capsys.readouterr()
    assert all(text in out for text in ("Evaluation: return 5", f"tensorboard --logdir {folder}"))
    assert "return 5" in err and "\r" not in err


def test_no_evaluation_episodes(script):
    assert train(script, eval_episodes=0)["eval"] is None


def test_each_environment_plays_a_fixed_share_of_the_episodes(script):
    assert (
        sorted(train(script, env_id="Uneven-v0", eval_episodes=12)["eval"]["lengths"])
        == [1] * 6 + [9] * 6
    )


def test_evaluation_leaves_the_statistics_alone(script):
    agent = make_agent(script, eval_episodes=5)
    assert len(script.play_episodes(agent).returns) == 5
    assert agent.observation_encoder.parts[0].stats.count == agent.return_stats.count == 0


def test_an_episode_that_never_ends_is_stopped(script, monkeypatch):
    monkeypatch.setattr(script, "EVAL_STEP_LIMIT", 50)
    assert train(script, env_id="CliffWalking-v1", eval_greedy=True)["eval"]["lengths"] == [50] * 4


def test_eval_only_takes_other_environment_settings(script, capsys):
    train(script, env_id="Toy-v0")
    capsys.readouterr()
    assert (
        command_line(
            script,
            "--eval-only",
            "--run-dir",
            "run",
            "--env-kwargs",
            '{"length": 2}',
            "--num-steps",
            9,
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert json.loads(out)["lengths"] == [2] * 4
    assert "--num-steps from 16 to 9" in err


@pytest.mark.parametrize("script", ALL, ids=short_name)
def test_a_loaded_policy_acts_and_predicts_as_in_training(script):
    settings = {} if script is modes else {"cvar_limit": 0.0}
    kwargs = {"observe": "nested", "act": "wide"}
    summary = train(
        script, env_id="Toy-v0", env_kwargs=kwargs, num_envs=1, eval_greedy=True, **settings
    )
    policy, env, returns, predictions = (
        script.load_policy("run"),
        gym.make("Toy-v0", **kwargs),
        [],
        [],
    )
    # The seed of the evaluation.
    first = int(np.random.SeedSequence((1, 2)).generate_state(1)[0] >> 1)
    for seed in (first, None, None, None):
        policy.reset()
        # A reward left over from the last episode is ignored.
        observation, rewards = env.reset(seed=seed)[0], [123.0]
        for t in range(5):
            observation, reward, *_ = env.step(policy.act(observation, rewards[-1]))
            rewards.append(reward)
            if t == 0:
                predictions.append(policy.predict() if script is modes else policy.predict().mean())
        returns.append(sum(rewards[1:]))
    assert returns == pytest.approx(summary["eval"]["returns"], rel=1e-7)
    assert np.mean(predictions) == pytest.approx(summary["eval"]["predicted_mean"], rel=1e-5)


def test_predictions_are_those_at_the_first_observation(script):
    rollout = play(script, make_agent(script, env_id="Toy-v0"))
    found = script.finished_episodes(rollout).first_features
    assert np.array_equal(found, np.concatenate(rollout.features[[0, 6, 12]].numpy()))


@pytest.mark.parametrize("observation", [np.zeros(3), np.full(4, np.nan)])
def test_a_loaded_policy_refuses_a_bad_observation(script, observation):
    train(script, total_timesteps=1)
    with pytest.raises(ValueError, match="observation"):
        script.load_policy("run").act(observation)


def test_videos_are_recorded_and_never_overwritten(script, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train(script, capture_video=True, env_kwargs={"max_episode_steps": 4})
    assert command_line(script, "--eval-only", "--run-dir", "run", "--capture-video") == 0
    assert [path.read_bytes()[4:8] for path in Path("run").rglob("*.mp4")] == [b"ftyp"] * 2


def test_a_video_that_cannot_be_made_is_refused_before_training(script, monkeypatch, capsys):
    assert command_line(script, *tiny_flags(), "--capture-video", "--env-id", "Toy-v0") == 2
    assert "rgb_array" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "moviepy", None)
    assert command_line(script, *tiny_flags(), "--capture-video") == 2
    assert "pip install moviepy" in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_renderer_without_a_display_is_refused_with_the_cure(script, monkeypatch, capsys):
    def render(env):
        raise RuntimeError("an OpenGL platform library has not been loaded")

    monkeypatch.setattr(gym.wrappers.OrderEnforcing, "render", render)
    assert command_line(script, *tiny_flags(), "--capture-video") == 2
    assert re.search("OpenGL platform.*MUJOCO_GL=egl", capsys.readouterr().err, re.DOTALL)


def test_the_best_checkpoint_is_scored_on_episodes_that_did_not_pick_it(script):
    train(script, env_id="Noise-v0", env_kwargs={"length": 3}, eval_every=64)
    scored = json.loads(Path("run/best/summary.json").read_text())["eval"]
    assert scored == script.train(script.saved_args("run/best", eval_only=True))["eval"]
    assert scored["mean"] != checkpoint("run/best")["rank"][1]


def test_predictions_are_pooled_over_starts(distributional):
    settings = dict(
        core="none", num_envs=32, total_timesteps=5000, learning_rate=0.02, eval_episodes=200
    )
    result = train(distributional, env_id="LuckyStart-v0", **settings)["eval"]
    assert (result["predicted_std"], result["predicted_cvar"]) == pytest.approx((5, 0), abs=1.2)


def test_a_terminal_gets_no_list_of_episodes(script, monkeypatch, capsys):
    result = train(script, total_timesteps=1)["eval"]
    capsys.readouterr()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command_line(script, "--eval-only", "--run-dir", "run") == 0
    assert json.loads(capsys.readouterr().out) == {
        key: x for key, x in result.items() if not isinstance(x, list)
    }
