"""The arithmetic behind the study: its effects, its exact values and its edits."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import command_line, make_agent, modes, train

from benchmark import edits, study, values
from benchmark.report import ablations, effects


def test_an_effect_is_a_paired_difference_in_points_of_each_tasks_range(monkeypatch):
    """One critic adds a tenth of the range on the first seed, and three tenths on the second."""

    def measured(suite, task, arm, measure):
        random, good = study.TASKS[task].random, study.TASKS[task].good
        shares = np.array([0.5, 0.2]) + np.array([0.1, 0.3]) * (arm == "one critic")
        return random + (good - random) * shares

    monkeypatch.setattr(effects, "measured", measured)
    assert effects.points("Reacher", study.MAIN, "final") == pytest.approx([50, 20])
    assert effects.effect("one critic", "final") == pytest.approx([10, 30])
    assert effects.effect("no clip", "final") == pytest.approx([0, 0])


def test_learning_is_averaged_over_steps_and_not_over_logged_points():
    run = {effects.CURVE: [[0, 0], [1, 2], [2, 4], [100, 200]], "global_step": 100}
    assert effects.MEASURES["learning"](run) == pytest.approx(100)
    assert effects.MEASURES["late rise"](run) == pytest.approx(20)


def test_a_change_is_bold_only_if_its_interval_leaves_out_zero():
    """Two seeds that lie 2 apart have a half-width of 12.7."""
    assert ablations.change(np.array([11.0, 13])) == "+12 (-1 to +25)"
    assert ablations.change(np.array([-13.0, -15])) == "**-14 (-27 to -1)**"


def test_missing_runs_are_named_with_their_command(monkeypatch, tmp_path):
    monkeypatch.setattr(effects, "RESULTS", tmp_path)
    effects.runs.cache_clear()
    with pytest.raises(SystemExit, match="run critics"):
        ablations.critics()


def test_exact_values_of_a_chain():
    """State 0 leads to 1. There, one action of two ends with a reward of 3, and the other stays."""
    transitions = [[[(1, 1, 0, False)]] * 2, [[(1, 0, 3, True)], [(1, 1, 0, False)]]]
    exact, weights = values.solve(transitions, np.full((2, 2), 0.5), np.array([1, 0]), 0.5)
    assert exact == pytest.approx([1, 2]) and weights == pytest.approx([0.6, 0.4])


def test_a_critic_that_says_1_is_off_by_nearly_1_under_a_random_policy():
    train(
        modes,
        env_id="FrozenLake-v1",
        core="none",
        total_timesteps=1,
        eval_episodes=0,
        learning_rate=1e-9,
    )
    policy = modes.load_policy("run")
    policy.predict = lambda: 1.0
    assert list(values.value_errors(policy).values()) == pytest.approx([0.98, 0.98], abs=0.015)


def test_the_huber_edit_is_the_quantile_huber_loss():
    """Quantiles of 0 at the levels 1/4 and 3/4.

    A target of 0.5 costs 0.125 and one of -3 costs 2.5, half of each.
    """
    script = edits.patched(*edits.EDITS["huber"])
    assert script.critic_loss(
        torch.zeros(1, 2), None, torch.tensor([0.5, -3]), 1.0
    ) == pytest.approx((0.125 + 2.5) / 4)


def test_the_slow_critics_learn_at_a_fifth_of_the_rate():
    script = edits.patched(*edits.EDITS["slow-critics"])
    others, critics = script.make_optimizer(agent := make_agent(script)).param_groups
    assert others["lr"] == pytest.approx(5 * critics["lr"]) and set(critics["params"]) == {
        *agent.critics.parameters()
    }
    assert command_line(edits, "nope") == 2


@pytest.mark.parametrize("make", [gym.make_vec, lambda *x, **y: gym.make_vec(*x, "sync", **y)])
def test_both_forms_of_the_noisy_cartpole_have_their_noise(make):
    envs = make("NoisyCartPole-v0", 100, noise=3)
    envs.reset(seed=0)
    rewards = np.array([envs.step(np.full(100, t % 2))[1] for t in range(8)])
    assert (rewards.mean(), rewards.std()) == pytest.approx((1, 3), abs=0.3)
