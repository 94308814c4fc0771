"""An environment that breaks its contract ends the run quickly, with the cause, a checkpoint and no
process left.
"""

import json
import multiprocessing
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from faulty_envs import FAULTS, Odd
from support import (
    ALL,
    checkpoint,
    command_line,
    logged,
    make_agent,
    play,
    quantile,
    tiny_flags,
    train,
)

from distppo_tools.training import video

CASES = [(fault, workers) for fault in FAULTS if fault != "block" for workers in (False, True)]
CASES.remove(("exit", False))


def run(script, workers, **kwargs):
    flags = [
        "--env-id",
        "faulty_envs:Faulty-v0",
        "--env-kwargs",
        json.dumps(kwargs),
        "--num-envs",
        2,
    ]
    return command_line(
        script, *tiny_flags(), *flags, "--total-timesteps", 999, *["--async-envs"] * workers
    )


@pytest.mark.parametrize(("fault", "workers"), CASES)
def test_one_fault_at_a_random_step(script, fault, workers, capfd):
    at = int(
        np.random.default_rng([CASES.index((fault, workers)), ALL.index(script)]).integers(1, 60)
    )
    # With the traceback of whoever noticed.
    if fault not in ("none", "nan", "huge") and not workers:
        with pytest.raises((Odd, ValueError, TypeError), match=FAULTS[fault][1]):
            run(script, workers, fault=fault, at=at)
    else:
        assert run(script, workers, fault=fault, at=at) == 1
        assert re.search(f"error: .*{FAULTS[fault][1]}", capfd.readouterr().err, re.DOTALL)
    assert not multiprocessing.active_children()
    assert checkpoint()["counters"]["updates"] == (at - 1 + (at - 1) // 5) // 16


def test_a_fault_in_a_workers_first_reset(script, capfd):
    assert run(script, True, fault="reset") == 1
    assert "my own words" in capfd.readouterr().err and not multiprocessing.active_children()


def test_workers_draw_distinct_and_repeatable_global_numbers(script):
    def rewards():
        agent = make_agent(
            script, env_id="faulty_envs:Faulty-v0", async_envs=True, num_envs=2, num_steps=3
        )
        with script.isolated(agent.args):
            return play(script, agent).rewards

    first = rewards()
    assert len(np.unique(first)) == 6 and (first == rewards()).all()


def once(kind, value):
    class Once(gym.Wrapper):
        steps = 0

        def step(self, action):
            result = list(self.env.step(action))
            self.steps += 1
            if self.steps == 20 and self.unwrapped.odd:
                result[kind] = result[kind] * 0 + value
            return tuple(result)

    return lambda env, args: Once(env)


def test_an_observation_that_would_overflow_the_statistics_stops_the_run(script, monkeypatch):
    monkeypatch.setattr(script, "wrap_env", once(0, 1e300))
    with pytest.raises(script.TrainingError, match=r"observation\[0\] is 1e\+300"):
        train(script, env_id="Toy-v0", env_kwargs={"observe": "float64", "length": 99})
    assert checkpoint()["agent"]["observation_encoder.parts.0.stats.variance"].isfinite().all()


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1, 1e20])
def test_observations_of_any_scale_look_the_same_and_a_constant_looks_like_zero(script, scale):
    part, rows = (
        script.PartEncoder(gym.spaces.Box(-1, 1, (2,)), script.Args()),
        scale * np.array([[1, 9.81], [3, 9.81]] * 49),
    )
    for _ in range(7):
        part.stats.update(torch.tensor(rows))
    assert part(torch.tensor(rows[:2])).ravel().tolist() == pytest.approx([-1, 0, 1, 0], abs=0.01)


def test_a_loaded_policy_rounds_observations_to_their_space_as_training_does(script, monkeypatch):
    constant = np.full(3, 9.81)
    monkeypatch.setattr(
        script,
        "wrap_env",
        lambda env, _: gym.wrappers.TransformObservation(env, lambda _: constant, None),
    )
    result, policy = train(script, env_id="Toy-v0")["eval"], script.load_policy("run")
    policy.act(constant)
    assert np.mean(getattr(policy.predict(), "mean", policy.predict)()) == pytest.approx(
        result["predicted_mean"], rel=1e-5
    )


def test_unbounded_integer_actions_are_moderate(script):
    actions = script.BoxActions(gym.spaces.Box(-np.inf, np.inf, (1,), np.int64))
    assert (
        1
        < np.abs(actions.for_envs(actions.sample(torch.zeros(999, 1), greedy=False).numpy())).max()
        < 6
    )


def test_a_video_has_a_bounded_length(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(video, "VIDEO_STEPS", 3)
    frames, render = [], gym.wrappers.OrderEnforcing.render
    monkeypatch.setattr(
        gym.wrappers.OrderEnforcing, "render", lambda env: frames.append(1) or render(env)
    )
    train(
        quantile,
        env_id="MountainCar-v0",
        env_kwargs={"max_episode_steps": None},
        capture_video=True,
        eval_episodes=0,
    )
    assert len(frames) == 1 + 1 + 3 and logged("charts/SPS")  # the check, the reset, the steps
