"""An environment runs in the world that it expects, its conventions hold, and a run that cannot
work says so.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support import logged, train


@pytest.mark.parametrize("workers", [False, True])
def test_an_environment_may_use_autograd(script, workers):
    summary = train(
        script, env_id="Differentiable-v0", env_kwargs={"offset": 2, "scale": 0}, async_envs=workers
    )
    assert summary["eval"]["returns"] == [10] * 4


def test_one_live_instance_is_enough_for_a_survey(distributional):
    summary = train(
        distributional, env_id="Lonely-v0", num_envs=1, cvar_frontier=True, cvar_alpha=1.0
    )
    assert 0 <= summary["frontier"][0]["mean"] <= 2


@pytest.mark.parametrize("env_id", ["Lonely-v0", "Entangled-v0"])
def test_evaluating_beside_an_instance_that_cannot_bear_it_is_refused(script, env_id, tmp_path):
    with pytest.raises(script.SettingError, match="--eval-every opens a second"):
        train(script, env_id=env_id, num_envs=1, eval_every=32)
    assert not list(tmp_path.iterdir())


def test_evaluating_beside_an_ordinary_instance_is_not(script):
    train(script, env_id="Scored-v0", num_envs=1, eval_every=32, total_timesteps=40)
    assert logged("eval/mean") == [20, 20]


def test_our_step_limit_counts_the_agents_steps(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "EVAL_STEP_LIMIT", 20)
    settings = dict(
        env_id="Toy-v0", env_kwargs={"length": 10**9}, env_wrappers="wild_envs:skipping"
    )
    assert train(script, **settings)["eval"]["lengths"] == [20] * 4
    err = capsys.readouterr().err
    assert err.count("warning: no episode has ended") == 1


def test_a_wrapper_that_is_no_wrapper(script):
    assert (
        train(script, env_id="Scored-v0", env_wrappers="wild_envs:Adapter")["eval"]["returns"]
        == [20] * 4
    )


def test_a_workers_environment_may_start_a_process(script):
    assert (
        train(script, env_id="Parent-v0", async_envs=True, num_envs=2)["eval"]["lengths"] == [5] * 4
    )


@pytest.mark.parametrize("act", ["discrete_start", "multi_discrete"])
def test_a_mask_from_a_method_is_obeyed(script, act):
    settings = dict(
        env_id="MaskMethod-v0", env_kwargs={"act": act}, env_wrappers="toy_envs:doubled"
    )
    assert train(script, **settings)["eval"]["lengths"] == [5] * 4
    with pytest.raises(AssertionError, match="a masked action"):
        train(script, **settings, action_masks=False, run_dir="other")


def test_the_success_rate_of_episodes_and_an_infinite_info(script):
    train(
        script,
        env_id="Succeeding-v0",
        env_kwargs={"length": 8},
        log_info=["is_success", "x"],
        eval_every=64,
    )
    for folder in ("run", "run/best"):
        result = json.loads(Path(folder, "summary.json").read_text(), parse_constant=pytest.fail)[
            "eval"
        ]
        assert (result["info/is_success"], result["final_info/is_success"]) == (0.125, 1)
    assert set(logged("final_info/is_success")) == {1}


def test_a_nan_is_named_by_its_entry_and_key(script):
    with pytest.raises(script.TrainingError, match=r"observation\.market\[23\] is nan"):
        train(script, env_id="Priced-v0", env_kwargs={"level": "nan"})


def test_a_scaled_image_is_refused_and_whole_floats_are_not(script):
    train(script, env_id="Corner-v0", total_timesteps=1)
    policy = script.load_policy("run", greedy=True)
    image = np.kron([[0, 255]], np.ones((8, 4)))[..., None].repeat(3, -1)
    for scaled in (image / 255, image / 7):
        with pytest.raises(ValueError, match=r"do not scale|does not fit"):
            policy.act(scaled)
    action = policy.act(image)
    policy.reset()
    assert action == policy.act(image.astype(np.uint8))
