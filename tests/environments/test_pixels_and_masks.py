"""Images stay bytes and reach a CNN; masked actions are never taken."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import (
    categorical,
    gradient,
    logged,
    loss_of,
    modes,
    prepared,
    quantile,
    train,
)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *(
            ((84, 84), [0, 1]),
            ((210, 160, 3), [0, 1]),
            ((3, 64, 64), [1, 2]),
            ((4, 84, 84, 3), [1, 2]),
        ),
        *(
            ((4, 3, 40, 40), [2, 3]),
            ((10, 10, 10), [0, 1]),
            ((12, 8, 8), [1, 2]),
            ((7, 7, 20), [0, 1]),
        ),
    ],
)
def test_height_and_width_are_found(script, shape, axes):
    assert script.image_axes(shape) == axes
    assert script.ImageEncoder(shape)(torch.zeros(2, *shape)).ndim == 2


@pytest.mark.parametrize(
    ("space", "image"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), True),
        (spaces.Box(0, 1, (9, 9, 3)), True),
        (spaces.MultiBinary([6, 7]), True),
        (spaces.Box(0, 255, (4, 128), np.uint8), False),
        (spaces.Box(-np.inf, np.inf, (30, 8)), False),
    ],
)
def test_what_counts_as_an_image(script, space, image):
    assert [script.is_image(space, script.Args(encoder=x)) for x in ("auto", "mlp", "cnn")] == [
        image,
        False,
        True,
    ]


def test_channels_first_and_last_give_the_same_features(script):
    last, first, images = (
        script.ImageEncoder((9, 7, 3)),
        script.ImageEncoder((3, 9, 7)),
        torch.rand(2, 9, 7, 3),
    )
    first.load_state_dict(last.state_dict())
    torch.testing.assert_close(first(images.movedim(-1, 1)), last(images))


def test_pixels_stay_bytes_and_reach_the_encoder_scaled(script):
    agent, batch = prepared(script, env_id="Corner-v0", env_kwargs={"beside": True})
    assert batch.observation[0].dtype == torch.uint8
    seen = []
    agent.observation_encoder.parts[0].encoder.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0])
    )
    assert loss_of(script, agent, batch)[1].abs().max() < 1e-4
    assert seen[0].shape[1:] == (8, 8, 3) and seen[0].unique().tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize(
    ("script", "kwargs", "settings"),
    [
        (quantile, {"beside": True}, {}),
        (categorical, {"shape": [10, 10, 4], "dtype": "bool"}, {"core": "none"}),
        (
            modes,
            {"shape": [2, 6, 6], "axis": 2},
            {"recurrent_mode": "truncated", "bptt_steps": 4, "burn_in_steps": 2},
        ),
        (modes, {"dtype": "float32"}, {"recurrent_mode": "truncated", "adaptive_bptt": True}),
    ],
)
def test_an_image_is_learned_from_and_its_policy_loads(script, kwargs, settings):
    train(
        script,
        env_id="Corner-v0",
        env_kwargs=kwargs,
        total_timesteps=500,
        learning_rate=0.005,
        **settings,
    )
    policy, env = script.load_policy("run", greedy=True), gym.make("Corner-v0", **kwargs)
    for seed in range(6):
        policy.reset()
        assert policy.act(env.reset(seed=seed)[0]) == env.unwrapped.side


def test_a_cnn_needs_an_image(script):
    with pytest.raises(ValueError, match="--encoder cnn needs"):
        train(script, encoder="cnn")


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"where": "observation"},
        {"act": "multi_discrete"},
        {"act": "multi_discrete", "where": "tuple"},
    ],
)
def test_no_masked_action_is_sent_and_learning_sees_the_same_masks(script, kwargs):
    train(script, env_id="Masked-v0", env_kwargs=kwargs)
    assert max(logged("train/replay_error")) < 1e-5
    assert logged("train/entropy")[0] == pytest.approx(
        np.log(4 if "act" in kwargs else 2), abs=0.01
    )
    policy, env = script.load_policy("run"), gym.make("Masked-v0", **kwargs)
    observation, info = env.reset(seed=0)
    for _ in range(5):
        action = policy.act(observation, 0.0, info)
        assert ((policy.probabilities() > 0) == np.concatenate(env.unwrapped.parts)).all()
        observation, *_, info = env.step(action)


def test_taxi_is_never_fined_unless_masks_are_off(script):
    settings = dict(env_id="Taxi-v4", env_kwargs={"max_episode_steps": 9})
    assert train(script, **settings)["train_return"] >= -9
    assert train(script, **settings, action_masks=False, run_dir="off")["train_return"] < -15


@pytest.mark.parametrize(
    ("mask", "message"), [([1, 1], "needs 3 entries"), ([0, 0, 0], "must allow something")]
)
def test_a_bad_mask_is_a_clear_error(script, mask, message):
    with pytest.raises(script.TrainingError, match=message):
        train(script, env_id="Masked-v0", env_kwargs={"mask": mask}, run_dir="bad")
    train(script, env_id="Masked-v0", total_timesteps=1)
    with pytest.raises(ValueError, match=message):
        script.load_policy("run").act(0, info={"action_mask": mask})


def test_images_in_pieces_give_the_same_gradient_and_keep_no_floats_of_them(script):
    agent, batch = prepared(script, env_id="Corner-v0")
    kept = []

    def loss_and_gradient():
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.is_floating_point() and x.shape[1:] == (3, 8, 8)) or x,
            lambda x: x,
        ):
            loss = loss_of(script, agent, batch)[0]
        return loss, gradient(loss, agent)

    whole = loss_and_gradient()
    assert any(kept)
    agent.args.image_memory = 5 * batch.observation[0].nbytes / 2**30  # a third of what it needs
    torch.testing.assert_close(loss_and_gradient(), whole)
    assert not any(kept)


def test_an_image_is_seen_through_a_plain_flatten_too(script, monkeypatch):
    monkeypatch.setattr(script, "make_encoder", lambda *_: torch.nn.Flatten())
    part = script.PartEncoder(spaces.Box(0, 255, (5, 5), np.uint8), script.Args())
    assert part(torch.full((1, 5, 5), 51, dtype=torch.uint8))[0].tolist() == pytest.approx(
        [0.2] * 25
    )
