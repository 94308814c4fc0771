"""No figure says more than was measured, and a missed limit comes with its cause."""

import json
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    command_line,
    events,
    folder_content,
    fresh_agent,
    play,
    quantile,
    train,
)

from distppo_tools.cvar import advice, selection, verdict
from distppo_tools.cvar.selection import Selection

BET = dict(
    env_id="OneBet-v0",
    native_envs=True,
    core="none",
    cvar_alpha=0.1,
    gamma=1.0,
    num_envs=256,
    num_steps=4,
    learning_rate=0.01,
)


def measured_episodes(script):
    return sum(map(len, script.load_policy("run").agent.selection.returns))


@pytest.mark.parametrize(
    ("returns", "worst", "expected"),
    [
        ([1.3, 3.3] * 50, 9, "met"),
        ([0.0] * 10, 9, "met"),
        ([-1.0] * 4, 9, "not met"),
        ([-0.68, 1.32] * 50, 9, "met"),
        ([-0.7, 1.3] * 50, 9, "too few"),
        ([-1.23, 0.77] * 50, 9, "too few"),
        ([-1.27, 0.73] * 50, 9, "not met"),
        ([1.0] * 9, 9, "too few"),
        ([1.0] * 1000, -250, "met"),
        ([1.0] * 1000, -300, "too few"),
    ],
)
def test_the_verdict(returns, worst, expected):
    """At alpha 1 the CVaR is the mean.

    One loss of L among n moves it by L / n, with an error of as much.
    """
    assert verdict.verdict(np.array(returns), worst, 0, 1, quantile.sample_cvar).startswith(
        expected
    )


Z = NormalDist().inv_cdf(0.95)


@pytest.mark.parametrize("steps", [800, 3200])
@pytest.mark.parametrize(
    ("draw", "cvar", "allowed"),
    [
        (lambda rng, n: rng.normal(size=n), -NormalDist().pdf(Z) / 0.05, 0.025),
        (
            lambda rng, n: -rng.lognormal(size=n),
            -np.exp(0.5) * NormalDist().cdf(1 - Z) / 0.05,
            0.05,
        ),
    ],
    ids=["normal", "lognormal"],
)
def test_a_cvar_at_the_limit_is_seldom_met_over_all_looks(draw, cvar, allowed, steps, monkeypatch):
    rng = np.random.default_rng(0)

    def play_episodes(agent, *_):
        returns = draw(rng, agent.args.eval_episodes or 32)
        return quantile.Episodes(returns, returns, *[np.ones(len(returns))] * 5)

    monkeypatch.setattr(quantile, "play_episodes", play_episodes)
    monkeypatch.setattr(
        verdict,
        "having",
        lambda _, eval_episodes: SimpleNamespace(args=SimpleNamespace(eval_episodes=eval_episodes)),
    )
    monkeypatch.setattr(verdict, "widened", lambda agent: agent)
    agent = SimpleNamespace(
        args=SimpleNamespace(cvar_limit=cvar, cvar_alpha=0.05, eval_episodes=None),
        global_step=steps,
    )
    samples = (verdict.play_to_verdict(quantile, agent, np.inf).returns for _ in range(300))
    told = [verdict.verdict(x, np.inf, cvar, 0.05, quantile.sample_cvar) for x in samples]
    assert told.count("met") <= allowed * len(told) and told.count(verdict.OPEN) > 0.7 * len(told)


def test_a_rare_loss_that_the_run_has_seen_is_seldom_overlooked():
    """One episode in 1,000 loses 1,000, so the CVaR at 0.05 is -20."""
    rng = np.random.default_rng(0)
    for count in (500, 4000):
        samples = -1000.0 * (rng.random((300, count)) < 0.001)
        told = [
            verdict.verdict(returns, -1000, -20, 0.05, quantile.sample_cvar) for returns in samples
        ]
        assert told.count("met") <= 0.05 * len(told)


def test_a_loss_that_only_training_saw_keeps_the_verdict_open(distributional):
    agent = fresh_agent(
        distributional,
        env_id="Toy-v0",
        env_kwargs={"length": 1},
        cvar_limit=-1.0,
        eval_episodes=400,
    )
    assert agent.evaluate()["eval"]["cvar_verdict"] == "met"
    rollout = play(distributional, agent)
    rollout.discounted_return[1, 0] = -1000
    agent.after_update(rollout, distributional.finished_episodes(rollout))
    agent.load_state_dict(agent.state_dict())
    assert agent.evaluate()["eval"]["cvar_verdict"] == verdict.OPEN


def test_a_frontier_does_not_repeat_the_luck_of_its_selection(distributional):
    """A fresh policy earns 0 or 1 at even odds."""
    agent = fresh_agent(
        distributional,
        env_id="Toy-v0",
        env_kwargs={"length": 1},
        cvar_frontier=True,
        cvar_alpha=1.0,
    )
    agent.selection = Selection([[0, 1]], [1.0], [[1.0] * 900])
    (row,) = agent.evaluate()["frontier"]
    assert [row["cvar"], row["mean"]] == pytest.approx([0.5, 0.5], abs=0.06)


@pytest.mark.parametrize(("gamma", "expected"), [(None, "not met"), (0.99, "met")])
def test_a_run_without_a_limit_is_judged_on_the_plain_sum_unless_it_was_given_a_discount(
    gamma, expected
):
    """50 losses of 2 are -100, or -79 when discounted."""
    train(
        quantile, env_id="Toy-v0", env_kwargs={"length": 50, "scale": 0, "offset": -2}, gamma=gamma
    )
    args = quantile.saved_args(
        "run", eval_only=True, cvar_limit=-90.0, cvar_alpha=1.0, eval_episodes=12
    )
    assert quantile.train(args)["eval"]["cvar_verdict"] == expected


def test_one_run_serves_every_limit(distributional, capsys):
    summary = train(
        distributional, **BET, cvar_frontier=True, total_timesteps=20_000, hidden_size=64
    )
    rows = summary["frontier"]
    assert [row["cvar"] for row in rows] == sorted(row["cvar"] for row in rows)
    assert rows[0]["mean"] == pytest.approx(1.7, abs=0.35) and rows[-1]["cvar"] > 0
    assert (
        "best mean" in capsys.readouterr().out
        and "frontier/text_summary" in events().Tags()["tensors"]
    )
    before, flags = folder_content(), ["--eval-only", "--run-dir", "run", "--eval-episodes", 3000]
    for limit, missed, lowest, highest in (
        (-20, False, 0.9, 1),
        (-5, False, 0.2, 0.55),
        (2, True, 0, 0.1),
    ):
        assert command_line(distributional, *flags, "--cvar-limit", limit) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["cvar_verdict"] == "not met") == missed
        assert lowest <= np.mean(np.array(result["returns"]) != 1) <= highest
    policy, actions = distributional.load_policy("run", cvar_limit=-5), []
    for _ in range(200):
        policy.reset()
        actions.append(policy.act(0))
    assert 0.15 < np.mean(actions) < 0.6 and folder_content() == before


def test_a_limit_is_judged_on_fresh_episodes_within_its_share_of_the_cost(distributional, capsys):
    settings = BET | dict(gamma=0.9, cvar_alpha=0.5, total_timesteps=4096, eval_episodes=None)
    summary = train(distributional, **settings, cvar_limit=-20.0)
    assert (
        len(summary["eval"]["returns"]) == 4096 / 4
        and measured_episodes(distributional) == 6 * 4096
    )
    assert summary["eval"]["undiscounted_cvar"] == summary["eval"]["cvar"]
    assert "discounted by 0.9; the undiscounted CVaR is" in capsys.readouterr().out


@pytest.mark.parametrize(("limit", "count"), [(-50.0, 250), (0.5, 2000)])
def test_the_verdict_plays_on_while_it_is_open_and_within_its_cost(distributional, limit, count):
    """A fresh policy earns 0 or 1 at even odds, and the CVaR at 1 is the mean."""
    agent = fresh_agent(
        distributional, env_id="Toy-v0", env_kwargs={"length": 1}, cvar_alpha=1.0, cvar_limit=limit
    )
    agent.actor[-1].weight.data.zero_()
    agent.global_step = 1000
    assert len(verdict.play_to_verdict(distributional, agent, np.inf).returns) == count


def test_a_run_without_a_limit_can_be_judged_but_has_nothing_to_choose(distributional, capsys):
    returns = train(distributional)["eval"]["returns"]
    capsys.readouterr()
    assert (
        command_line(distributional, "--eval-only", "--run-dir", "run", "--cvar-limit", 1000) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["cvar_verdict"]) == (returns, "not met")
    with pytest.raises(ValueError, match="--cvar-frontier"):
        distributional.load_policy("run", cvar_limit=0)


def test_a_short_run_gives_no_figure_and_says_why(distributional, capsys):
    assert train(distributional, env_id="Venture-v0", cvar_frontier=True)["frontier"] == []
    out, err = capsys.readouterr()
    assert "No frontier: a CVaR needs 10" in out and "CVaR at" not in out
    assert "steering never started, which takes 200 episodes" in err


@pytest.mark.parametrize(("steps", "measured"), [(900, 600), (40, 240)])
def test_a_selection_in_a_native_form_costs_six_times_the_training_up_to_its_most_episodes(
    distributional, steps, measured
):
    agent = fresh_agent(
        distributional,
        **BET | {"cvar_alpha": 0.5},
        cvar_limit=0.0,
        cvar_options={"selection_episodes": 600},
    )
    agent.global_step = steps
    assert sum(map(len, selection.measure(distributional, agent).returns)) == measured


@pytest.mark.parametrize(("steps", "warns"), [(2000, False), (1999, True)])
def test_a_budget_that_cannot_decide_the_limit_is_named_before_training(
    distributional, steps, warns, capsys
):
    """A tail of 100 at 0.5 takes 200 episodes of 10 steps.

    The time limit of 500 is never reached.
    """
    kwargs = {"length": 10, "max_episode_steps": 500}
    args = distributional.Args(
        env_id="Toy-v0", env_kwargs=kwargs, cvar_limit=0, cvar_alpha=0.5, total_timesteps=steps
    )
    args.eval_episodes, args.num_envs = 0, 2
    distributional.train(args, lambda *_: True)
    assert ("give --total-timesteps 2000 or more" in capsys.readouterr().err) == warns


def test_more_episodes_buy_a_finer_selection_which_holds_until_the_run_trains_on(distributional):
    train(
        distributional,
        **BET,
        cvar_limit=-4.0,
        total_timesteps=1024,
        cvar_options={"selection_cost": 1 / 6},
    )
    before = Path("run/checkpoint.pt").read_bytes()
    assert (
        command_line(distributional, "--eval-only", "--run-dir", "run", "--eval-episodes", 1200)
        == 0
    )
    assert (
        measured_episodes(distributional) == 1200
        and Path("run/checkpoint.pt").read_bytes() == before
    )
    distributional.train(distributional.saved_args("run", resume=True, total_timesteps=1536))
    assert measured_episodes(distributional) == 1536 // 2 // 6 * 6


def test_a_task_that_never_ends_gets_no_selection(distributional):
    train(
        distributional,
        env_id="Toy-v0",
        env_kwargs={"length": 10**9},
        cvar_limit=0.0,
        eval_episodes=0,
    )
    assert measured_episodes(distributional) == 0


@pytest.mark.parametrize(
    ("act", "measured", "multiplier", "cause"),
    [
        ("box", -9, 1, "the noise of the actions"),
        ("discrete", 9, 1, "the selection measured too few"),
        ("discrete", -9, 500, "the aversion is at its cap"),
        ("discrete", -9, 1, "nothing that was measured is safe enough"),
    ],
)
def test_a_miss_comes_with_its_cause(
    distributional, act, measured, multiplier, cause, capsys, monkeypatch
):
    monkeypatch.setattr(advice, "aversion_helps", lambda *_: True)
    agent = fresh_agent(
        distributional, env_id="Toy-v0", env_kwargs={"act": act}, cvar_limit=-0.5, cvar_alpha=0.5
    )
    agent.selection = Selection([[0, 1]], [1.0], [[measured] * 9])
    agent.constraint.multiplier = multiplier
    advice.explain(distributional, agent, {"cvar_limit_met": False, "returns": [0] * 8})
    assert f"Cause: {cause}" in capsys.readouterr().err


@pytest.mark.parametrize("careful", [False, True])
def test_a_miss_says_if_aversion_changed_nothing(distributional, careful, capsys):
    """The policy always takes the bet, unless it is careful and k is that of the pair that was
    measured safest.
    """
    agent = fresh_agent(distributional, **BET, cvar_limit=2.0)
    agent.selection = Selection(
        [[0, 0], [0, 9], [0, 99]], [0.0, 1.0, 0.0], [[x] * 9 for x in (-1.0, -2.0, -9.0)]
    )
    agent.constraint.multiplier = 1

    class Fixed(agent.Collector):
        def act(self, context):
            features, _, log_probs = super().act(context)
            return features, torch.tensor(1 - careful * (self.risk[:, 1:2] == 9)), log_probs

    agent.Collector = Fixed
    advice.explain(distributional, agent, {"cvar_limit_met": False, "returns": [0] * 1000})
    assert ("Cause: aversion has changed nothing so far" in capsys.readouterr().err) != careful


def test_a_run_ends_with_the_price_of_its_limit(distributional, capsys):
    """The safe arm pays 1. The bet pays 3, or -10 one time in ten."""
    agent = fresh_agent(distributional, **BET, cvar_limit=0.5, eval_episodes=4000)
    agent.selection = Selection([[0, 9]], [1.0])

    class Fixed(agent.Collector):
        def act(self, context):
            features, _, log_probs = super().act(context)
            return features, torch.tensor(self.risk[:, 1:2] == 0).long(), log_probs

    agent.Collector = Fixed
    result = agent.evaluate()["eval"]
    assert result["mean_without_limit"] == pytest.approx(1.7, abs=0.2)
    assert result["cvar_without_limit"] == pytest.approx(-10, abs=1.5)
    *_, limited, free = capsys.readouterr().out.splitlines()
    assert limited == "With the limit: mean 1, CVaR 1"
    assert f"mean {result['mean_without_limit']:.4g}, CVaR" in free
