"""No figure says more than was measured, and a missed limit comes with its cause."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wild_envs  # noqa: F401
from support import CLIP_MODES, categorical, checkpoint, command_line, make_agent, train

BET = dict(env_id="OneBet-v0", core="none", cvar_alpha=0.1, gamma=1.0, num_envs=128, num_steps=4, learning_rate=0.01)


def test_an_attitude_measured_to_miss_never_beats_one_measured_to_meet(distributional):
    survey = distributional.Survey([[0, 1], [0, 9]], returns=[[-5.3] * 500 + [12.0] * 4500, [6.0] * 8])
    survey.choose(-2.0, 0.05)
    assert survey.shares == [0, 1]


def test_a_brief_lucky_trial_needs_more_room_than_a_long_one(distributional):
    rng = np.random.default_rng(0)
    brief = rng.normal(size=300) + 1
    cvar, stderr = distributional.sample_cvar(brief, 0.1)
    for others, chosen in (300, True), (30_000, False):
        survey = distributional.Survey([[0, 1], [0, 9]], returns=[brief.tolist(), [0.0] * others], wariness=2)
        survey.choose(cvar - 3.55 * stderr, 0.1)  # the margins are 3.3 and 3.8
        assert (survey.shares[0] == 1) == chosen


def test_a_frontier_has_no_row_from_few_episodes_and_no_near_duplicate(distributional):
    returns = np.random.default_rng(0).normal(size=(2, 400)) * [[1], [1.05]] + [[0], [0.02]]
    assert len(distributional.Survey([[0, 9], [0, 0]], returns=returns.tolist()).frontier(0.1)) <= 2
    assert distributional.Survey([[0, 9], [0, 0]], returns=returns[:, :99].tolist()).frontier(0.1) == []


def test_a_short_run_gives_no_figure_and_says_why(distributional, capsys):
    assert train(distributional, env_id="Venture-v0", cvar_frontier=True)["frontier"] == []
    out, err = capsys.readouterr()
    assert "No frontier: a CVaR needs 10" in out and "realised unknown: that takes --eval-episodes 200" in out
    assert "steering never started, which takes 200 episodes" in err


def test_a_frontier_runs_folder_agrees_with_itself(distributional, capsys):
    train(distributional, **BET, cvar_frontier=True, total_timesteps=3000)
    distributional.load_policy("run", cvar_limit=100)
    assert "nothing measured meets the CVaR limit of 100; the safest reaches" in capsys.readouterr().err
    assert command_line(distributional, "--resume", "--run-dir", "run", "--cvar-limit", 0.5) == 0
    agent, expected = distributional.load_policy("run").agent, distributional.load_policy("run", cvar_limit=0.5).agent
    assert (
        agent.args.cvar_limit == 0.5
        and agent.survey.shares == expected.survey.shares == checkpoint()["survey"]["shares"]
    )


def test_more_episodes_buy_a_finer_survey_which_then_holds(distributional):
    train(distributional, **BET, cvar_limit=-4.0, total_timesteps=1024)
    before = Path("run/checkpoint.pt").read_bytes()
    assert command_line(distributional, "--eval-only", "--run-dir", "run", "--eval-episodes", 1200) == 0
    assert sum(map(len, distributional.load_policy("run").agent.survey.returns)) == 1200
    assert Path("run/checkpoint.pt").read_bytes() == before
    distributional.train(distributional.saved_args("run", resume=True, total_timesteps=1280))
    assert sum(map(len, distributional.load_policy("run").agent.survey.returns)) == 1280 // 2 // 6 * 6


@pytest.mark.parametrize(("limit", "count"), [(-50.0, 250), (0.5, 2000)])
def test_the_verdict_plays_on_while_it_is_open_and_within_its_cost(distributional, limit, count):
    """A fresh policy earns 0 or 1 at even odds, and the CVaR at 1 is the mean."""
    settings = dict(env_id="Toy-v0", env_kwargs={"length": 1}, cvar_alpha=1.0, cvar_limit=limit, eval_episodes=32)
    agent = distributional.new_agent(distributional.Args(**settings))
    agent.actor[-1].weight.data.zero_()
    assert len(distributional.final_episodes(agent, 1000)) == count


def test_the_best_checkpoint_is_scored_on_episodes_that_did_not_pick_it(script):
    train(script, env_id="Noise-v0", env_kwargs={"length": 3}, eval_every=64)
    scored = json.loads(Path("run/best/summary.json").read_text())["eval"]
    assert scored == script.train(script.saved_args("run/best", eval_only=True))["eval"]
    assert scored["mean"] != checkpoint("run/best")["rank"][1]


def test_predictions_are_pooled_over_starts(distributional):
    settings = dict(core="none", num_envs=32, total_timesteps=5000, learning_rate=0.02, eval_episodes=200)
    result = train(distributional, env_id="LuckyStart-v0", **settings)["eval"]
    assert (result["predicted_std"], result["predicted_cvar"]) == pytest.approx((5, 0), abs=1.2)


@pytest.mark.parametrize("std", [4.0, 12.0, 90.0])
def test_an_outlier_does_not_carry_the_end_atoms_probability_along(std):
    critics, features = categorical.Critics(categorical.Args()), torch.randn(9, 64)
    critics.stretch(critics.atoms, torch.tensor([-7.5]))
    for layer in critics.last_layers():
        layer.bias.data[0] = -0.45  # 2% of the probability, at -30
    before = 4 * (critics(features).softmax(-1) @ critics.atoms).mean().item()
    with torch.no_grad():
        categorical.move_support(critics, (0.0, 4.0), (0.0, std), torch.tensor([-4000 / std]), features)
    after = std * (critics(features).softmax(-1) @ critics.atoms).mean().item()
    assert before == pytest.approx(-0.6, abs=0.1) and after == pytest.approx(before, abs=0.02)


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_the_clip_holds_the_mean_when_probability_moves_to_a_far_atom(mode):
    critics = categorical.Critics(categorical.Args(clip_range_vf=0.2, vf_clip_mode=mode))
    critics.stretch(critics.atoms, torch.tensor([-500.0]))
    old = (-0.5 * torch.linspace(-5, 5, 51) ** 2).softmax(-1)
    new = 0.98 * old + 0.02 * torch.eye(51)[0]
    _, losses, _ = critics.losses(new.log().expand(51, 1, 51), old.expand(51, 1, 51), torch.eye(51))
    assert ((-losses[:, 0]).exp() - old) @ critics.atoms == pytest.approx(-0.2, abs=1e-3)


def test_the_clock_stops_at_the_time_limit_of_training(distributional):
    agent = make_agent(distributional, env_id="Newsvendor-v0", cvar_limit=0.0, gamma=0.5)
    player = distributional.Player(agent, 1, 0)
    for _ in range(2000):
        player.receive(np.zeros(1))
    assert player.inputs(np.zeros((1, 1)))[0, -2:].tolist() == [0.5**10, 1]


def test_a_task_that_never_ends_gets_no_survey(distributional):
    train(distributional, env_id="Toy-v0", env_kwargs={"length": 10**9}, cvar_limit=0.0, eval_episodes=0)
    assert not checkpoint()["survey"]["returns"]


@pytest.mark.parametrize(("wrappers", "warnings"), [(["toy_envs:clipped", "toy_envs:Lives"], 1), ([], 0)])
def test_a_limit_judged_on_lives_draws_a_warning(distributional, wrappers, warnings, capsys):
    train(distributional, env_id="Scored-v0", env_wrappers=wrappers, cvar_limit=0.0)
    assert capsys.readouterr().err.count("as under lost lives") == warnings


def test_a_terminal_gets_no_list_of_episodes(script, monkeypatch, capsys):
    result = train(script, total_timesteps=1)["eval"]
    capsys.readouterr()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command_line(script, "--eval-only", "--run-dir", "run") == 0
    assert json.loads(capsys.readouterr().out) == {key: x for key, x in result.items() if not isinstance(x, list)}


@pytest.mark.parametrize(
    ("act", "surveyed", "multiplier", "cause"),
    [
        ("box", -9, 1, "the noise of the actions"),
        ("discrete", 9, 1, "the survey was too coarse"),
        ("discrete", -9, 500, "the aversion is at its cap"),
        ("discrete", -9, 1, "nothing that was measured is safe enough"),
    ],
)
def test_a_miss_comes_with_its_cause(distributional, act, surveyed, multiplier, cause, capsys):
    settings = dict(env_id="Toy-v0", env_kwargs={"act": act}, cvar_limit=-0.5, cvar_alpha=0.5)
    agent = distributional.new_agent(distributional.Args(**settings))
    agent.survey = distributional.Survey([[0, 1]], [1.0], [[surveyed] * 9])
    constraint = distributional.CvarConstraint(-0.5, 0.5)
    constraint.multiplier = multiplier
    distributional.explain_miss(agent, constraint, {"cvar_limit_met": False, "returns": [0] * 8})
    assert f"Cause: {cause}" in capsys.readouterr().err


def test_a_choice_leaves_room_for_the_verdicts_error_too(distributional):
    """A bold share p has the CVaR 1 - 11 p. The survey knows that well, but a verdict must draw bold episodes."""
    returns = [[1.0] * 10_000, [3.0] * 9000 + [-10.0] * 1000]
    survey = distributional.Survey([[0, 9], [0, 0]], returns=returns, wariness=2)
    survey.choose(0.89, 0.1)  # which p = 0.01 just meets
    bold = survey.shares[1]
    verdict_error = 110 * np.sqrt(0.1 * bold / 40_000)
    assert 2 < (0.11 - 11 * bold) / verdict_error < 4
