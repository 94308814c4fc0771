"""What people bring: wrappers, scores, infos and native vector forms."""

import pytest
import torch
from support import (
    command_line,
    logged,
    make_agent,
    play,
    tiny_flags,
    train,
)


@pytest.mark.parametrize(("order", "total"), [("plus_one doubled", 44), ("doubled plus_one", 42)])
def test_wrappers_apply_in_order_and_are_saved(script, order, total):
    wrappers = [f"toy_envs:{name}" for name in order.split()]
    assert (
        command_line(script, *tiny_flags(), "--env-id", "Scored-v0", "--env-wrappers", *wrappers)
        == 0
    )
    assert set(logged("charts/episodic_return")) == {total}
    assert script.train(script.saved_args("run", eval_only=True))["eval"]["mean"] == total


@pytest.mark.parametrize(
    "name", ["nope:Wrap", "toy_envs:Nope", "gymnasium.wrappers:TimeLimit", "a b"]
)
def test_a_bad_wrapper_is_refused(script, name, capsys, tmp_path):
    assert command_line(script, "--env-wrappers", name) == 2
    assert "wrappers" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_score_is_the_tasks_own_and_learning_uses_the_clipped_reward(script):
    summary = train(script, env_id="Scored-v0", env_wrappers="toy_envs:clipped", gamma=0.5)
    assert set(logged("charts/episodic_return")) == set(summary["eval"]["returns"]) == {20}
    assert set(summary["eval"]["discounted_returns"]) == {1.5}


def test_a_lost_life_is_no_episode(script):
    result = train(script, env_id="Scored-v0", env_wrappers=["toy_envs:clipped", "toy_envs:Lives"])[
        "eval"
    ]
    assert (result["returns"], result["lengths"]) == ([20] * 4, [2] * 4)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "total"),
    [
        ("SameStep", {}, 3),
        ("VectorOnly", {}, 3),
        ("Lacking", {"pay": 2}, 6),
        ("WrappedSpec", {}, 1.5),
    ],
)
def test_an_odd_native_form_gives_the_right_return(script, env_id, kwargs, total):
    summary = train(script, env_id=f"{env_id}-v0", env_kwargs=kwargs)
    assert set(logged("charts/episodic_return")) == set(summary["eval"]["returns"]) == {total}


def test_atari_takes_its_single_form_with_its_own_spaces(script):
    agent = make_agent(script, env_id="ale_py:ALE/Pong-v5", num_envs=1, num_steps=2)
    assert play(script, agent).observation[0].shape == (2, 1, 210, 160, 3)


def test_infos_are_averaged_over_the_steps_that_have_them(script):
    result = train(script, env_id="Scored-v0", num_steps=15, log_info=["step", "success"])["eval"]
    assert set(logged("info/step")) == {result["info/step"]} == {1.5}
    assert set(logged("info/success")) == {result["info/success"]} == {1}
    with pytest.raises(script.SettingError, match="--log-info text"):
        train(script, env_id="Scored-v0", log_info="text", run_dir="other")


def test_observations_can_stay_as_they_are(script):
    agent = make_agent(
        script, env_id="Toy-v0", env_kwargs={"observe": "wide"}, normalize_observations=False
    )
    rollout = play(script, agent)
    assert torch.equal(
        agent.observation_encoder(rollout.observation), rollout.observation[0].flatten(0, 1)
    )


@pytest.mark.parametrize(("core", "steps"), [("none", 320), ("lstm", 10)])
def test_minibatches_with_one_environment(script, core, steps):
    train(
        script,
        core=core,
        num_envs=1,
        num_steps=32,
        num_minibatches=32,
        update_epochs=10,
        total_timesteps=1,
    )
    assert logged("train/minibatches") == [steps] and logged("train/replay_error")[0] < 1e-5


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_last_reward_is_an_input_in_any_unit_and_blank_at_a_start(script, scale):
    agent = make_agent(script, env_id="Bandit-v0", env_kwargs={"scale": scale}, observe_reward=True)
    agent.reward_stats.update(scale * torch.tensor([-2.0, 2]).double())
    rollout = play(script, agent)
    expected = (rollout.rewards[:-1] / scale / 2).asinh().float()
    torch.testing.assert_close(rollout.context[1:, :, -1], expected)
    assert expected.any() and not rollout.context[..., -1][rollout.time == 0].any()


def test_the_scale_of_rewards_is_learned_and_saved(script):
    train(script, env_id="Scored-v0", observe_reward=True)
    assert script.load_policy("run").agent.reward_stats.mean == 10
