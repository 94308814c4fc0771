"""Other people's environments: every supported space, and the usual untidiness."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from support import (
    checkpoint,
    command_line,
    fresh_agent,
    logged,
    make_agent,
    tiny_flags,
    train,
    weights,
)
from toy_envs import SPACES

DISCRETE = [
    "discrete_start",
    "multi_discrete",
    "multi_discrete_2d",
    "multi_binary",
    "multi_binary_2d",
]
BOXES = ["wide", "matrix", "unbounded", "half_bounded", "float64", "integer", "scalar"]
OBSERVATIONS = [*DISCRETE, "nested", "image", "scalar", "float64", "matrix"]


def fresh_actions(script, name, count=2000):
    actions = fresh_agent(script, env_id="Toy-v0", env_kwargs={"act": name}).actions
    return actions.for_envs(actions.sample(torch.zeros(count, actions.width), greedy=False).numpy())


@pytest.mark.parametrize("name", DISCRETE + BOXES)
def test_every_action_space_trains_and_its_policy_loads(script, name):
    """Toy asserts that each action is in the space, in its shape and dtype."""
    summary = train(script, env_id="Toy-v0", env_kwargs={"act": name}, total_timesteps=1)
    assert summary["skipped_minibatches"] == 0
    assert SPACES[name]().contains(script.load_policy("run").act(np.zeros(3)))


@pytest.mark.parametrize("name", DISCRETE)
def test_a_fresh_policy_reaches_every_discrete_action(script, name):
    space = SPACES[name]()
    count = (
        2 ** np.prod(space.shape)
        if isinstance(space, spaces.MultiBinary)
        else np.prod(getattr(space, "nvec", 3))
    )
    assert len(np.unique(fresh_actions(script, name), axis=0)) == count


def test_a_fresh_policy_covers_a_wide_box(script):
    assert np.histogram(fresh_actions(script, "wide"), bins=10, range=(0, 100))[0].min() > 100


def test_discrete_actions_match_torch_distributions(script):
    head, logits = (
        script.DiscreteActions(spaces.MultiDiscrete([2, 3])),
        torch.randn(1, 5).expand(20_000, 5),
    )
    picks = head.sample(logits, greedy=False)
    parts = [torch.distributions.Categorical(logits=part) for part in logits.split([2, 3], -1)]
    log_prob = sum(part.log_prob(pick) for part, pick in zip(parts, picks.T, strict=True))
    expected = log_prob, sum(part.entropy() for part in parts)
    torch.testing.assert_close(head.log_prob_and_entropy(logits, picks), expected)
    np.testing.assert_allclose(
        head.squash(picks).mean(0), torch.cat([part.probs[0] for part in parts]), atol=0.015
    )


def test_box_actions_match_torch_distributions(script):
    head, mean = script.BoxActions(SPACES["matrix"]()), torch.randn(1, 6).expand(20_000, 6)
    head.log_std.data = torch.linspace(-1, 0.5, 6)
    actions = head.sample(mean, greedy=False)
    normal = torch.distributions.Normal(mean, head.log_std.exp())
    expected = normal.log_prob(actions).sum(-1), normal.entropy().sum(-1)
    torch.testing.assert_close(head.log_prob_and_entropy(mean, actions), expected)
    torch.testing.assert_close(
        [actions.mean(0), actions.std(0)], [mean[0], normal.scale[0]], atol=0.05, rtol=0
    )


def test_the_initial_std_counts_in_half_ranges(script):
    """Pendulum's torque runs from -2 to 2, so 0.25 is a torque of 0.5.

    The bounds are then four stds away.
    """
    agent = fresh_agent(script, env_id="Pendulum-v1", initial_std=0.25, device="cpu")
    torques = agent.actions.for_envs(
        agent.actions.sample(torch.zeros(20_000, 1), greedy=False).numpy()
    )
    assert torques.std() == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_flatten_as_in_gymnasium_and_train(script, name):
    settings = dict(env_id="Toy-v0", env_kwargs={"observe": name})
    agent = make_agent(script, **settings, encoder="mlp", normalize_observations=False)
    space = SPACES[name]()
    space.seed(0)
    for observation in (space.sample() for _ in range(5)):
        batch = concatenate(space, [observation], create_empty_array(space))
        seen = agent.observation_encoder(list(map(torch.tensor, agent.task.split(batch))))
        assert seen[0].tolist() == pytest.approx(spaces.flatten(space, observation).tolist())
    assert train(script, **settings)["skipped_minibatches"] == 0


@pytest.mark.parametrize("async_envs", [False, True])
@pytest.mark.parametrize(
    ("env_id", "kwargs", "key"),
    [
        ("toy_envs:Toy-v0", {"observe": "with_text"}, "story"),
        ("minigrid:MiniGrid-Empty-5x5-v0", {"max_steps": 9}, "mission"),
    ],
)
def test_text_entries_are_ignored(script, env_id, kwargs, key, async_envs):
    train(
        script,
        env_id=env_id,
        env_kwargs=kwargs,
        async_envs=async_envs,
        num_envs=2,
        total_timesteps=1,
    )
    assert checkpoint()["spaces"] and (key,) not in checkpoint()["spaces"]


@pytest.mark.parametrize(
    ("kwargs", "name"),
    [
        ({"observe": "text"}, "Text"),
        ({"observe": "sequence"}, "Sequence"),
        ({"act": "tuple"}, "Tuple"),
    ],
)
def test_other_spaces_are_refused_by_name(script, kwargs, name, capsys, tmp_path):
    assert (
        command_line(
            script, *tiny_flags(), "--env-id", "Toy-v0", "--env-kwargs", json.dumps(kwargs)
        )
        == 2
    )
    assert f"{name}(" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_untidy_and_asynchronous_environments_give_the_same_weights(script):
    train(script, env_id="Toy-v0")
    train(script, env_id="Toy-v0", async_envs=True, run_dir="async")
    assert torch.equal(weights(), weights("async"))
    for quirk in ("same_array", "int_reward", "numpy_reward", "array_reward", "mixed_info"):
        train(script, env_id="Toy-v0", env_kwargs={"quirk": quirk}, run_dir=quirk)
        assert torch.equal(weights(), weights(quirk)), quirk


def test_an_observation_outside_its_discrete_space_is_an_error(script):
    with pytest.raises(RuntimeError, match="must be non-negative"):
        train(script, env_id="Toy-v0", env_kwargs={"observe": "discrete", "quirk": "outside"})


@pytest.mark.parametrize("quirk", ["broken_constructor", "broken_step"])
def test_the_users_own_exception_keeps_its_traceback(script, quirk):
    with pytest.raises((TypeError, ValueError), match="the user's own bug"):
        command_line(
            script,
            *tiny_flags(),
            "--env-id",
            "Toy-v0",
            "--env-kwargs",
            json.dumps({"quirk": quirk}),
        )


@pytest.mark.parametrize("async_envs", [False, True])
def test_max_episode_steps_sets_the_limit(script, async_envs):
    summary = train(script, env_kwargs={"max_episode_steps": 3}, async_envs=async_envs)
    assert set(summary["eval"]["lengths"]) == set(logged("charts/episodic_length")) == {3}


@pytest.mark.parametrize("limit", [-1, None])
def test_max_episode_steps_can_lift_the_limit(script, limit):
    assert min(train(script, env_kwargs={"max_episode_steps": limit})["eval"]["lengths"]) > 5
    train(
        script,
        env_id="Pendulum-v1",
        env_kwargs={"max_episode_steps": limit},
        num_envs=1,
        num_steps=250,
        eval_episodes=0,
        run_dir="endless",
    )
    with pytest.raises(KeyError):
        logged("charts/episodic_length", "endless")


def test_a_module_in_the_working_directory_is_found(script, tmp_path, monkeypatch):
    name = f"local_{script.__name__}"
    (tmp_path / f"{name}.py").write_text(
        f"import gymnasium, toy_envs\ngymnasium.register('{name}-v0', toy_envs.Toy)"
    )
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that sys.path is restored afterwards
    assert train(script, env_id=f"{name}:{name}-v0", async_envs=True)["eval"]["lengths"] == [5] * 4
