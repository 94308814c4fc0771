"""Measuring pairs of risk parameters, and mixing the best two."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linprog
from support import fresh_agent, make_agent, quantile

from distppo_tools.cvar import selection
from distppo_tools.cvar.mixing import best_mix, choose, estimate, frontier
from distppo_tools.cvar.selection import Selection

# Mixed with a bold share p, the CVaR at 0.1 is 1 - 11 p.
SAFE, BOLD = [1.0] * 1000, [3.0] * 900 + [-10.0] * 100
BET = estimate([SAFE, BOLD], 0.1)


@pytest.mark.parametrize(("limit", "bold"), [(-1.2, 0.2), (1, 0), (5, 0), (-10, 1), (-np.inf, 1)])
def test_the_best_mix_of_a_safe_and_a_bold_pair(limit, bold):
    assert best_mix(BET.means, BET.floors, limit) == pytest.approx([1 - bold, bold])


@pytest.mark.parametrize("seed", range(5))
def test_no_mix_of_any_number_of_pairs_beats_the_best_two(seed):
    rng = np.random.default_rng(seed)
    means, floors = rng.normal(size=7), rng.normal(size=(7, 3))
    solutions = [linprog(-means, [-column], [-0.5], np.ones((1, 7)), [1]) for column in floors.T]
    shares = best_mix(means, floors, 0.5)
    assert shares @ means == pytest.approx(max(-x.fun for x in solutions if x.success))
    assert (shares @ floors).max() >= 0.5 - 1e-9 and shares.sum() == pytest.approx(1)


def test_a_choice_leaves_room_for_its_error_and_is_drawn_in_its_shares():
    shares = choose(BET, -1.2, wariness=0)
    drawn = Selection([[0, 9], [0, 0]], shares).draw(np.random.default_rng(0), 9000)
    assert 0.12 < shares[1] < 0.19 and np.mean(drawn[:, 1] == 0) == pytest.approx(
        shares[1], abs=0.015
    )


def test_a_choice_leaves_room_for_the_verdicts_error_too():
    """The selection knows the CVaR of a bold share well, but a verdict must draw bold episodes."""
    # Which a share of 0.01 just meets.
    bold = choose(estimate([10 * SAFE, 10 * BOLD], 0.1), 0.89, wariness=2)[1]
    assert 2 < (0.11 - 11 * bold) / (110 * np.sqrt(0.1 * bold / 40_000)) < 4


def test_a_pair_measured_to_miss_never_beats_one_measured_to_meet():
    assert choose(estimate([[-5.3] * 500 + [12.0] * 4500, [6.0] * 8], 0.05), -2.0).tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize(("others", "chosen"), [(300, True), (30_000, False)])
def test_a_brief_lucky_trial_needs_more_room_than_a_long_one(others, chosen):
    brief = np.random.default_rng(0).normal(size=300) + 1
    cvar, stderr = quantile.sample_cvar(brief, 0.1)
    # margins: 3.3 and 3.8
    shares = choose(estimate([brief, [0.0] * others], 0.1), cvar - 3.55 * stderr, wariness=2)
    assert (shares[0] == 1) == chosen


def test_the_frontier_of_one_bet_is_its_line():
    rows = frontier(BET, 0.1)
    assert [row["cvar"] for row in rows] == pytest.approx(np.linspace(-10, 1, 9))
    assert [row["mean"] for row in rows] == pytest.approx(np.linspace(1.7, 1, 9))


def test_a_frontier_has_no_row_from_few_episodes_and_no_near_duplicate():
    returns = np.random.default_rng(0).normal(size=(2, 400)) * [[1], [1.05]] + [[0], [0.02]]
    assert len(frontier(estimate(returns, 0.1), 0.1)) <= 2
    assert frontier(estimate(returns[:, :99], 0.1), 0.1) == []


def measured(monkeypatch, outcome, pairs, episodes=6000, **settings):
    """A selection at alpha 0.1, where outcome(v, k, rng) stands for an episode's return."""
    rng = np.random.default_rng(0)

    def play(script, agent, trial, count, stream):
        rows = trial.draw(rng, count)
        return SimpleNamespace(
            labels=rows[:, 2].astype(int), returns=np.array([outcome(*x[:2], rng) for x in rows])
        )

    monkeypatch.setattr(selection, "play", play)
    agent = make_agent(quantile, cvar_alpha=0.1, **settings)
    agent.constraint.candidates = lambda rng: pairs
    agent.selection = selection.measure(quantile, agent, episodes)
    agent.select()
    return agent.selection


def test_the_three_mildest_with_room_to_spare_are_loosened_by_it():
    pairs = [[5, 0], [5, 1], [5, 9], [6, 2], [7, 8], [8, 3]]
    noisy = [10.0] * 5 + [30.0] * 95  # a CVaR of 20, whose error is 200 * sqrt(0.05 * 0.95 / 100)
    returns = [[50.0] * 9, [1.0] * 9, [50.0] * 9, [4.0] * 9, [9.0] * 9, noisy]
    found = selection.loosened(quantile, Selection(pairs, returns=returns), 3.0, 0.1)
    np.testing.assert_allclose(found, [[5, 2], [8 - (17 - 4 * np.sqrt(4.75)), 3], [1, 8]])


def test_a_policy_that_keeps_its_distance_gets_a_threshold_below_the_limit(monkeypatch):
    """Its worst return is v + 8, and each unit of v costs one of mean.

    At the limit of 0, v = -8 is the best.
    """

    def outcome(v, k, rng):
        return v + 8 if rng.random() < 0.5 else 100 - 3 * v

    found = measured(monkeypatch, outcome, [[2.0, 1], [0.0, 5]], cvar_limit=0.0)
    assert np.dot(found.shares, found.pairs)[0] == pytest.approx(-8)


def test_neighbours_scatter_around_the_averse_pairs_that_have_weight():
    pairs, weights, rng = (
        [[100.0, 1.0], [5.0, 20.0], [0.0, 0.0]],
        np.array([0.0, 3.0, 1.0]),
        np.random.default_rng(0),
    )
    v, k = np.transpose(
        [new for _ in range(400) for new in selection.neighbours(pairs, weights, 8.0, rng)]
    )
    assert len(v) == pytest.approx(400 * 6 * 3 / 4, rel=0.05)
    assert [v.mean(), v.std(), np.median(k), np.log(k).std()] == pytest.approx(
        [5, 2, 20, 0.5], rel=0.06
    )


@pytest.mark.parametrize(("episodes", "searches"), [(48_000, True), (1200, False)])
def test_a_selection_with_many_episodes_finds_a_better_pair_between_two(
    monkeypatch, episodes, searches
):
    """Below k = 4 the limit is missed, and above that each unit of k costs one of mean."""

    def outcome(v, k, rng):
        return (-50.0 if k < 4 else 0.0) if rng.random() < 0.5 else 200.0 - 2 * k

    found = measured(monkeypatch, outcome, [[0.0, 1.0], [0.0, 8.0]], episodes, cvar_limit=0.0)
    assert 4 <= np.dot(found.shares, found.pairs)[1] < 6 if searches else len(found.pairs) == 2


def promise(returns, limit, doubt=0.0, alpha=0.1):
    args = quantile.Args(cvar_limit=limit, cvar_alpha=alpha)
    return selection.promise(estimate(returns, alpha), args, np.random.default_rng(0), doubt)


def test_a_brief_trial_needs_an_error_of_room_only_once_another_has_that():
    """The CVaRs are -1 and 0. Less their errors of 0.1 and about 6, the long trial is the safer."""
    returns = [[-10.0] * 100 + [0.0] * 9900, [-10.0] * 3 + [10.0] * 57]
    none_sure, one_sure = (promise(returns, limit) for limit in (0.0, -1.2))
    assert none_sure[0] == 0 < none_sure[1] and one_sure[0] > 0


def test_the_noisy_part_of_a_mix_gets_more_episodes_than_its_share():
    """The mix is about even. With stds of 0 and s, the weights are s / 10 and 11 s / 10."""
    calm, noisy = promise([[1.0] * 100_000, [3.0] * 95_000 + [-10.0] * 5000], -1.75)
    assert noisy / calm == pytest.approx(11, rel=0.05)


@pytest.mark.parametrize(("doubt", "played"), [(1.0, 4), (0.0, 1)])
def test_without_doubt_one_of_several_like_pairs_gets_all(doubt, played):
    returns = np.random.default_rng(0).normal(size=400) + np.arange(4)[:, None] / 1000
    assert np.count_nonzero(promise(returns, -99.0, doubt, 0.05)) == played


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"cvar_limit": 9.0}, 24),
        ({"cvar_frontier": True, "cvar_options": {"selection_pairs": 32}}, 32),
    ],
)
def test_the_first_round_has_as_many_pairs_as_the_settings_allow(monkeypatch, settings, count):
    pairs = [[0.0, k] for k in range(40)]
    assert (
        sum(
            x in pairs
            for x in measured(monkeypatch, lambda *_: 0.0, pairs, 24_000, **settings).pairs
        )
        == count
    )


@pytest.mark.parametrize(
    ("given", "played"),
    [({}, 512), ({"num_envs": 8}, 8), ({"num_envs": 600}, 600), ({"native_envs": False}, 64)],
)
def test_a_selection_widens_a_native_vector_form_unless_few_were_asked_for(given, played):
    assert (
        selection.widened(
            fresh_agent(quantile, cvar_limit=0.0, **{"native_envs": True} | given)
        ).args.num_envs
        == played
    )
