"""Attitudes to risk: drawing them, measuring them, picking by a limit, and the verdict."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from support import ROOT, checkpoint, command_line, events, make_agent, make_batch, quantile, rollouts, train

from benchmark.dynamic import Tree
from benchmark.envs.exact import Venture
from benchmark.envs.risky import Betting, Coin, numbers
from benchmark.optimum import best_mean

BET = dict(env_id="OneBet-v0", core="none", cvar_alpha=0.1, gamma=1.0, num_envs=256, num_steps=4, learning_rate=0.01)
SAFE, BOLD = [1.0] * 1000, [3.0] * 900 + [-10.0] * 100  # mixed with a bold share p, the CVaR at 0.1 is 1 - 11 p


def survey(script):
    return script.Survey([[0, 9], [0, 0]], returns=[SAFE, BOLD])


@pytest.mark.parametrize(("limit", "bold"), [(-1.2, 0.2), (1, 0), (5, 0), (-10, 1), (-np.inf, 1)])
def test_the_best_mix_of_a_safe_and_a_bold_attitude(distributional, limit, bold):
    means, floors, *_ = survey(distributional).estimates(0.1)
    assert distributional.best_mix(means, floors, limit) == pytest.approx([1 - bold, bold])


@pytest.mark.parametrize("seed", range(5))
def test_no_mix_of_any_number_of_attitudes_beats_the_best_pair(distributional, seed):
    rng = np.random.default_rng(seed)
    means, floors = rng.normal(size=7), rng.normal(size=(7, 3))
    solutions = [linprog(-means, [-column], [-0.5], np.ones((1, 7)), [1]) for column in floors.T]
    shares = distributional.best_mix(means, floors, 0.5)
    assert shares @ means == pytest.approx(max(-x.fun for x in solutions if x.success))
    assert (shares @ floors).max() >= 0.5 - 1e-9 and shares.sum() == pytest.approx(1)


def test_a_choice_leaves_room_for_the_surveys_error_and_is_drawn_in_its_shares(distributional):
    found = survey(distributional)
    found.choose(-1.2, 0.1)
    assert 0.12 < found.shares[1] < 0.19
    assert np.mean(found.draw(np.random.default_rng(0), 9000)[:, 1] == 0) == pytest.approx(found.shares[1], abs=0.015)


def test_the_frontier_of_one_bet_is_its_line(distributional):
    rows = survey(distributional).frontier(0.1)
    assert [row["cvar"] for row in rows] == pytest.approx(np.linspace(-10, 1, 9))
    assert [row["mean"] for row in rows] == pytest.approx(np.linspace(1.7, 1, 9))


def test_each_episodes_advantage_follows_its_own_attitude(distributional):
    """All end at -1 where 0 was expected. G - k (v - G)+ then falls by 1 + k, or by 1 if v is out of reach."""
    rollout = SimpleNamespace(
        so_far=np.array([[0.0] * 3, [-1] * 3]), discount=np.ones((2, 3)), ended=np.ones((1, 3), bool)
    )
    critic = distributional.Distribution(np.zeros((2, 3, 1)), np.ones((2, 3, 1)))
    attitudes = np.array([[[0, 0, 0], [0, 8, 0], [-5, 8, 0]]] * 2, float)
    mixed = distributional.CvarConstraint(0.0, 0.5).mix(-np.ones((1, 3)), rollout, critic, 0.9, attitudes)
    assert mixed[0] == pytest.approx([-1, -9 / 2, -1 / 2])


def test_an_attitude_lasts_one_episode_and_the_network_sees_it(distributional):
    agent = make_agent(distributional, env_id="Toy-v0", env_kwargs={"length": 3}, cvar_frontier=True, num_envs=16)
    agent.survey = distributional.Survey([[0, 0], [0, 9]], [0.5, 0.5])
    (rollout,) = rollouts(distributional, agent)
    aversions = rollout.attitudes[:-1, :, 1].reshape(4, 4, 16)
    assert (aversions == aversions[:, :1]).all() and (aversions[0] != aversions[1]).any()
    assert (rollout.inputs[..., -27:-2].any(-1).numpy() == (rollout.attitudes[:-1, :, 1] > 0)).all()


@pytest.mark.parametrize(
    ("cvar", "stderr", "count", "expected"),
    [
        (1, 0.4, 200, "met"),
        (0, 0, 200, "met"),
        (-1, 0.4, 4, "not met"),
        (1, 0.6, 200, "too few"),
        (1, 0, 199, "too few"),
    ],
)
def test_the_verdict(distributional, cvar, stderr, count, expected):
    assert distributional.verdict(cvar, stderr, count, distributional.Args(cvar_limit=0)).startswith(expected)


def test_one_run_serves_every_limit(distributional, capsys):
    summary = train(distributional, **BET, cvar_frontier=True, total_timesteps=20_000, hidden_size=64)
    rows = summary["frontier"]
    assert [row["cvar"] for row in rows] == sorted(row["cvar"] for row in rows)
    assert rows[0]["mean"] == pytest.approx(1.7, abs=0.35) and rows[-1]["cvar"] > 0
    assert "best mean" in capsys.readouterr().out and "frontier/text_summary" in events().Tags()["tensors"]
    before, flags = checkpoint()["survey"], ["--eval-only", "--run-dir", "run", "--eval-episodes", 3000]
    for limit, missed, lowest, highest in (-20, False, 0.9, 1), (-5, False, 0.2, 0.55), (2, True, 0, 0.1):
        assert command_line(distributional, *flags, "--cvar-limit", limit) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["cvar_verdict"] == "not met") == missed
        assert lowest <= np.mean(np.array(result["returns"]) != 1) <= highest
    policy, actions = distributional.load_policy("run", cvar_limit=-5), []
    for _ in range(200):
        policy.reset()
        actions.append(policy.act(0))
    assert 0.15 < np.mean(actions) < 0.6 and checkpoint()["survey"] == before


def test_a_limit_is_judged_on_fresh_episodes_within_its_share_of_the_cost(distributional, capsys):
    summary = train(distributional, **BET | {"gamma": 0.9}, cvar_limit=-4.0, total_timesteps=8192, eval_episodes=32)
    assert len(summary["eval"]["returns"]) == 8192 / 4
    assert sum(map(len, checkpoint()["survey"]["returns"])) == 8192 // 2 // 6 * 6
    assert summary["eval"]["undiscounted_cvar"] == summary["eval"]["cvar"]
    assert "discounted by 0.9; the undiscounted CVaR is" in capsys.readouterr().out
    assert command_line(distributional, "--eval-only", "--run-dir", "run", "--gamma", 1) == 2


def test_the_unit_of_reward_changes_nothing(distributional):
    settings = dict(env_id="Venture-v0", cvar_alpha=0.5, num_envs=16, total_timesteps=1000, eval_episodes=20)
    small, large = (
        train(distributional, **settings, env_kwargs={"scale": x}, cvar_limit=3 * x, run_dir=str(x)) for x in (1, 1024)
    )
    assert [1024 * x for x in small["eval"]["returns"]] == large["eval"]["returns"]


def test_a_run_without_a_limit_can_be_judged_but_has_nothing_to_choose(distributional, capsys):
    returns = train(distributional)["eval"]["returns"]
    capsys.readouterr()
    assert command_line(distributional, "--eval-only", "--run-dir", "run", "--cvar-limit", 1000) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["cvar_verdict"]) == (returns, "not met")
    with pytest.raises(ValueError, match="--cvar-frontier"):
        distributional.load_policy("run", cvar_limit=0)


def test_an_old_limit_resumes_with_the_inputs_it_had():
    shutil.copytree(ROOT / "tests/checkpoints/5e3fa94/distppo_quantile", "run")
    steps = checkpoint()["counters"]["global_step"]
    quantile.train(quantile.saved_args("run", resume=True, total_timesteps=steps + 200))
    assert not checkpoint()["survey"]["attitudes"] and "others" not in checkpoint()["controller"]
    assert Path("run/summary.json").exists()


def test_the_two_exact_solvers_agree():
    class Bets(Coin):
        length, chance, first_state = 6, 0.9, ()
        observation_space, action_space = numbers(1), Venture().action_space

        def toss(self, states, actions, won):
            return states, np.where(actions, np.where(won, 3.0, -10.0), 1.0), np.zeros_like(won)

    tree = Tree(Bets())
    for limit in (-9, -2, 0, 3, 5, 7):
        assert tree.best_mean(0.2, limit) == pytest.approx(best_mean(Venture(), 0.2, limit), abs=1e-3)


def test_the_bettors_best_mean_by_hand():
    """With two rounds left, staking all is best: 16 * 1.6 ** 2 - 16."""
    short = type("Short", (Betting,), {"length": 2})
    assert Tree(short()).best_mean(0.2, -16) == pytest.approx(24.96, abs=1e-3)


@pytest.mark.parametrize(("below", "sign"), [(0.0, 1), (0.25, 0), (0.5, -1)])
def test_the_threshold_moves_until_a_share_alpha_falls_below_it(distributional, below, sign):
    constraint = distributional.CvarConstraint(0.0, 0.25)
    constraint.threshold = 20.0
    constraint.update(list(range(100)), 30.0, 0.5, below)
    assert np.sign(constraint.threshold - 20) == sign


def test_the_network_sees_its_lead_over_the_threshold(distributional):
    """Only the lead counts, and the middle bump is the highest where it is zero."""
    agent = make_agent(distributional, env_id="Toy-v0", cvar_limit=0.0)
    agent.return_stats.update(np.array([-2.0, 2]))
    player = distributional.Player(agent, 3, 0)
    player.attitudes, player.so_far = np.array([[5.0, 9, 0], [7, 9, 0], [7, 9, 0]]), np.array([5.0, 7, 5])
    seen = player.inputs(np.zeros((3, 3)))[:, -27:-2]
    assert seen.argmax(1).tolist() == [12, 12, 12 - round(3 * np.arcsinh(16))] and (seen[0] == seen[1]).all()


def test_aversion_starts_high_only_if_the_limit_is_missed(distributional):
    missed, held = distributional.CvarConstraint(20.0, 0.25), distributional.CvarConstraint(0.0, 0.25)
    for constraint in (missed, held):
        constraint.update(list(range(100)), 30.0, 0.0)  # the CVaR is 12
    assert missed.aversion() > distributional.FIRST_AVERSION and held.aversion() == 0


@pytest.mark.parametrize(("progress", "gap"), [(0.4, 12.75), (0.6, 0)])
def test_at_the_cap_an_early_threshold_goes_where_a_met_limit_would_have_it(distributional, progress, gap):
    """The quantile 24.75 lies 12.75 above the CVaR."""
    constraint = distributional.CvarConstraint(20.0, 0.25)
    constraint.integral = 0.25 * distributional.MAX_AVERSION
    constraint.update(list(range(100)), 30.0, progress, below=1.0)
    assert constraint.threshold == pytest.approx(20 + gap)


@pytest.mark.parametrize(("threshold", "sign"), [(16.0, 1), (40.0, -1)])
def test_steering_counts_the_episodes_below_their_threshold(distributional, threshold, sign):
    """The returns are 0 to 99, and alpha is a quarter."""
    agent, constraint = make_agent(distributional, cvar_limit=5.0), distributional.CvarConstraint(5.0, 0.25)
    agent.return_stats.update(np.array([-30.0, 30]))
    constraint.load_state_dict(dict(threshold=threshold, spread=1.0, returns=list(range(100))))
    episodes = [SimpleNamespace(discounted_return=x, attitude=[threshold, 9, 1]) for x in range(100)]
    constraint.steer(agent, episodes, 0.5)
    assert np.sign(constraint.threshold - threshold) == sign


def test_the_multiplier_rests_where_the_cvar_is_half_an_error_above_the_limit(distributional):
    """A tenth of the returns are 0 and the rest 10: the CVaR at 0.25 is 6, with an error of 40 * 0.3 / 10."""
    constraint = distributional.CvarConstraint(6 - 1.2 / 2, 0.25)
    constraint.integral = 3.0
    assert constraint.update([0.0] * 10 + [10.0] * 90, 30.0, 0.5)["train/cvar_multiplier"] == pytest.approx(3)


@pytest.mark.parametrize(("limit", "alike", "neutral"), [(0.0, 0.35, 0.1), (None, 0.0, 0.4)])
def test_other_episodes_share_a_limits_steered_threshold_or_hold_a_frontiers_bold_end(
    distributional, limit, alike, neutral
):
    constraint = distributional.CvarConstraint(limit, 0.1)
    constraint.threshold = 77.0
    rows = constraint.draw(np.random.default_rng(0), 20_000)
    v, k, _ = rows[rows[:, 2] == 0].T
    assert [np.mean(v == 77), np.mean(k == 0)] == pytest.approx([alike, neutral], abs=0.02)


def test_a_survey_tries_an_aversion_far_above_the_steered_one(distributional):
    constraint = distributional.CvarConstraint(0.0, 0.1)
    constraint.threshold, constraint.multiplier = 10.0, 7.0
    assert [10, 1000] in constraint.candidates(np.random.default_rng(0))[:10]


def test_only_steered_episodes_reach_the_highest_aversion(distributional):
    constraint = distributional.CvarConstraint(0.0, 0.1)
    constraint.multiplier = 1e6
    _, aversions, steered = constraint.draw(np.random.default_rng(0), 2000).T
    assert (aversions[steered > 0] == 1000).all() and 90 < aversions[steered == 0].max() <= 100


def test_a_survey_of_five_attitudes_tries_a_threshold_near_the_limit(distributional):
    constraint = distributional.CvarConstraint(0.0, 0.1)
    constraint.threshold, constraint.multiplier = 10.0, 0.4
    assert constraint.candidates(np.random.default_rng(0))[:5] == [[10, 4], [10, 8], [0, 0], [1, 4], [1, 8]]


def test_the_countdown_tells_the_last_steps_apart(distributional):
    """The bump i peaks with 4 ** (i / 3) steps left. Without a time limit, nothing is shown."""
    for limit, peaks in (64, [9, 6, 3, 0, 0]), (None, None):
        agent = make_agent(distributional, cvar_limit=0.0, env_kwargs={"max_episode_steps": limit})
        player = distributional.Player(agent, 5, 0)
        player.time = np.array([0.0, 48, 60, 63, 99])
        seen = player.inputs(np.zeros((5, 4)))[:, -39:-27]
        assert seen.argmax(1).tolist() == peaks and seen.amax(1).min() > 0.99 if limit else seen.max() < 1e-5


def test_the_barrier_pulls_on_an_action_that_has_died_out_but_not_on_a_masked_one(distributional):
    """The slope of the mean log-probability of n actions is 1 / n - p, and the masked one of three adds nothing."""
    agent = make_agent(distributional, env_id="Acrobot-v1", cvar_limit=0.0)
    agent.annealing = 0.5
    logits = torch.tensor([[0, -30, -1e9]], requires_grad=True)
    distributional.open_mind(agent, logits, torch.zeros(1)).sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.005 / 3, 0.005 / 3, 0])


@pytest.mark.parametrize("limit", [0.0, None])
def test_the_barrier_enters_the_loss_under_a_limit_alone(distributional, limit, monkeypatch):
    agent = make_agent(distributional, cvar_limit=limit, vf_coef=0.5)
    (rollout,) = rollouts(distributional, agent)
    batch = make_batch(distributional, agent, rollout)
    loss, _ = distributional.ppo_loss(agent, batch, rollout.first_state)
    monkeypatch.setattr(distributional, "BARRIER_COEF", 0)
    bare, _ = distributional.ppo_loss(agent, batch, rollout.first_state)
    expected = -0.01 * rollout.policy.log_softmax(-1)[rollout.real].mean().item() * (limit is not None)
    assert (loss - bare).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("limit", "growth"), [(0.0, [0, 0, 0.75, 1.2]), (None, [0] * 4)])
def test_under_a_limit_the_logits_grow_in_the_last_tenth(distributional, limit, growth):
    agent = make_agent(distributional, cvar_limit=limit)
    features = torch.randn(3, agent.args.hidden_size)
    before = agent.policy(features)
    for share, exponent in zip([0.5, 0.1, 0.05, 0.02], growth, strict=True):
        agent.anneal(share)
        torch.testing.assert_close(agent.policy(features), before * np.exp(exponent))


@pytest.mark.parametrize(("annealing", "pulled"), [(1, [0.3, 0]), (0.2, [0, 0])])
def test_a_nearly_certain_policy_is_pulled_back_the_most_and_not_at_the_end(distributional, annealing, pulled):
    agent, entropy = make_agent(distributional, cvar_limit=0.0), torch.tensor([0.01, 0.6], requires_grad=True)
    agent.annealing = annealing
    distributional.open_mind(agent, torch.zeros(2, 2), entropy).sum().backward()
    assert entropy.grad.tolist() == pytest.approx(np.add(pulled, 0.02 * annealing))


def test_under_a_limit_box_actions_keep_their_noise_until_the_last_tenth(distributional):
    agent = make_agent(distributional, env_id="Pendulum-v1", cvar_limit=0.0)
    before = agent.actions.log_std.item()
    for share, fall in (0.5, 0), (0.1, 0), (0.05, 0.75), (0, 1.5):
        agent.anneal(share)
        assert agent.actions.log_std.item() == pytest.approx(before - fall)


@pytest.mark.parametrize(
    ("settings", "faded"),
    [({}, [4, 5]), ({"observe_reward": True}, [4, 5]), ({"core": "none"}, []), ({"cvar_limit": None}, [])],
)
def test_under_a_limit_only_the_weights_from_the_last_action_fade(distributional, settings, faded):
    """CartPole has four observations and two actions."""
    agent = make_agent(distributional, **{"cvar_limit": 0.0} | settings)
    expected = agent.encoder[0].weight.detach().clone()
    expected[:, faded] *= 0.9
    agent.anneal(0.5)
    torch.testing.assert_close(agent.encoder[0].weight.detach(), expected)


@pytest.mark.parametrize(("rate", "kept"), [(3e-4, 0.98), (3e-3, 0.8), (0.1, 0.8)])
def test_those_weights_fade_no_faster_than_they_are_learned(distributional, rate, kept):
    agent = make_agent(distributional, cvar_limit=0.0, learning_rate=rate)
    before = agent.encoder[0].weight[0, 4].item()
    agent.anneal(1)
    assert agent.encoder[0].weight[0, 4].item() == pytest.approx(kept * before)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (32, 4, 0.5)),
        ("--cvar-limit 0", (64, 2, 5)),
        ("--cvar-frontier --num-envs 32 --update-epochs 4 --vf-coef 0.5", (32, 4, 0.5)),
    ],
)
def test_a_limit_has_its_own_defaults(distributional, flags, expected, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script", *flags.split()])
    args = distributional.parse_args()
    assert (args.num_envs, args.update_epochs) == expected[:2]
    assert args.vf_coef == (expected[2] if distributional is quantile else 0.5)


@pytest.mark.parametrize(("given", "played"), [({}, 512), ({"num_envs": 8}, 8), ({"num_envs": 600}, 600)])
def test_a_survey_widens_a_native_vector_form_unless_few_were_asked_for(distributional, given, played):
    agent = distributional.new_agent(distributional.Args(cvar_limit=0.0, **given))
    agent.heard.native = True
    assert distributional.widened(agent).args.num_envs == played


def test_one_disaster_does_not_lift_the_threshold_to_the_mean(distributional):
    """One return of -400 among 99 of 100 has a std of 49.7, and puts the quantile 100 above the CVaR."""
    constraint = distributional.CvarConstraint(20.0, 0.05)
    constraint.integral = 0.05 * distributional.MAX_AVERSION
    constraint.update([-400.0] + [100.0] * 99, 30.0, 0.4, below=1.0)
    assert constraint.threshold == pytest.approx(20 + 0.7 * 500 * np.sqrt(0.01 * 0.99))


@pytest.mark.parametrize("seed", range(5))
def test_an_old_survey_keeps_its_two_errors_of_room_wherever_one_attitude_is_sure(distributional, seed):
    rng = np.random.default_rng(seed)
    found = distributional.Survey(returns=[rng.normal(i, 1 + i, 400).tolist() for i in range(4)])
    means, floors, _, errors = found.estimates(0.1)
    sure = floors - 2 * errors
    found.choose(limit := sure.max() - rng.random(), 0.1)
    assert found.shares == pytest.approx(distributional.best_mix(means, sure, limit))
