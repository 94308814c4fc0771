"""The benchmark's environments follow their stated rules."""

import gymnasium as gym
import numpy as np
import pytest
import support  # noqa: F401
from gymnasium.utils.env_checker import check_env

# Each task's keyword arguments, its episode length, and a perfect player that looks only at the
# observations so far.
QUIZZES = {
    "DelayedCue-v0": ({"delay": 7}, 9, lambda seen: seen[0]),
}


def play(env, policy, episodes):
    """The rewards of each episode."""
    env.reset(seed=0)
    rewards = []
    for _ in range(episodes):
        seen, done = [env.reset()[0]], False
        rewards.append([])
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(seen))
            seen.append(observation)
            rewards[-1].append(reward)
            done = terminated or truncated
    return np.array(rewards)


@pytest.mark.parametrize(
    "name", [*QUIZZES, "Endless-v0", "Noise-v0", "OneBet-v0", "Venture-v0", "HiddenLuck-v0"]
)
def test_gymnasium_accepts_the_environment(name):
    assert check_env(gym.make(name).unwrapped) is None


@pytest.mark.parametrize("name", QUIZZES)
def test_memory_earns_1_and_guessing_0(name):
    kwargs, length, perfect = QUIZZES[name]
    env = gym.make(name, symbols=3, **kwargs)
    rewards = play(env, perfect, 20)
    assert rewards.shape[1] == length and rewards.sum(1) == pytest.approx(1)
    assert play(env, lambda seen: seen[-1] % 3, 1000).sum(1).mean() == pytest.approx(0, abs=0.08)


def test_the_gambles_pay_at_their_odds():
    assert play(gym.make("Venture-v0"), lambda _: 0, 2).tolist() == [[1] * 6] * 2
    assert play(gym.make("Venture-v0"), lambda _: 1, 3000).mean() == pytest.approx(1.7, abs=0.1)
    assert play(gym.make("HiddenLuck-v0"), lambda _: 1, 3000).mean(0) == pytest.approx(
        [0.5, 1.125], abs=0.04
    )


@pytest.mark.parametrize(("action", "means"), [(0, [0.5, 0.5]), (1, [0.5, 1.125])])
def test_the_vector_form_of_a_gamble_pays_the_same_and_resets_on_the_next_step(action, means):
    envs = gym.make_vec("HiddenLuck-v0", 4000)
    envs.reset(seed=0)
    observations, rewards, terminated, truncated, _ = zip(
        *(envs.step(np.full(4000, action)) for _ in range(6)), strict=True
    )
    assert np.mean(observations, 1).tolist() == [1, 2, 0] * 2
    assert np.mean(terminated, 1).tolist() == [0, 1, 0] * 2 and not np.any(truncated)
    assert np.mean(rewards, 1) == pytest.approx([*means, 0] * 2, abs=0.04)


@pytest.mark.parametrize(
    ("name", "action", "state", "mean", "std"),
    [
        ("Trade-v0", [1.0], [2, 0, 0.6], 24 - 2, 80),
        ("Trade-v0", [-0.5], [2, 1, -0.5], -12, 125),
        ("Insure-v0", 2, [0.4], 1 - 0.6, 30 * np.sqrt(0.02 * 0.98)),
        ("Carry-v0", [1.0], [0.5, 9], 0.3 - 0.15, np.sqrt(1 + 225 * 0.01 * 0.99)),
    ],
)
def test_a_day_of_a_long_task_pays_as_stated(name, action, state, mean, std):
    count, rules = 400_000, gym.make(name).unwrapped.rules
    rows = np.zeros(count), np.array([state]).repeat(count, 0), np.array([action]).repeat(count, 0)
    rewards = rules.move(*rows, np.random.default_rng(0))[1]
    assert rewards.mean() == pytest.approx(mean, rel=0.05) and rewards.std() == pytest.approx(
        std, rel=0.1
    )
