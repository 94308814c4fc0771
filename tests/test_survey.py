"""Where the survey spends its episodes, and which attitudes it adds."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import make_agent


def survey_of(script, monkeypatch, play, attitudes, episodes=6000, **settings):
    """take_survey at alpha 0.1, where play(v, k, rng) stands for an episode's return."""
    rng = np.random.default_rng(0)

    def play_episodes(agent, stream):
        rows = agent.survey.draw(rng, agent.args.eval_episodes).tolist()
        return [SimpleNamespace(attitude=row, discounted_return=play(*row[:2], rng)) for row in rows]

    monkeypatch.setattr(script, "play_episodes", play_episodes)
    agent = make_agent(script, cvar_alpha=0.1, **settings)
    constraint = script.CvarConstraint(agent.args.cvar_limit, 0.1)
    constraint.candidates = lambda rng: attitudes
    return script.take_survey(agent, constraint, episodes=episodes)


def test_the_three_mildest_with_room_to_spare_are_loosened_by_it(distributional):
    attitudes = [[5, 0], [5, 1], [5, 9], [6, 2], [7, 8], [8, 3]]
    noisy = [10.0] * 5 + [30.0] * 95  # a CVaR of 20, whose error is 200 * sqrt(0.05 * 0.95 / 100)
    returns = [[50.0] * 9, [1.0] * 9, [50.0] * 9, [4.0] * 9, [9.0] * 9, noisy]
    found = distributional.loosened(distributional.Survey(attitudes, returns=returns), 3.0, 0.1)
    np.testing.assert_allclose(found, [[5, 2], [8 - (17 - 4 * np.sqrt(4.75)), 3], [1, 8]])


def test_a_policy_that_keeps_its_distance_gets_a_threshold_below_the_limit(distributional, monkeypatch):
    """Its worst return is v + 8, and each unit of v costs one of mean. At the limit of 0, v = -8 is the best."""

    def play(v, k, rng):
        return v + 8 if rng.random() < 0.5 else 100 - 3 * v

    survey = survey_of(distributional, monkeypatch, play, [[2.0, 1], [0.0, 5]], cvar_limit=0.0)
    assert np.dot(survey.shares, survey.attitudes)[0] == pytest.approx(-8)


def test_neighbours_scatter_around_the_averse_attitudes_that_have_weight(distributional):
    constraint, rng = distributional.CvarConstraint(0.0, 0.1), np.random.default_rng(0)
    constraint.spread = 8.0
    attitudes, weights = [[100.0, 1.0], [5.0, 20.0], [0.0, 0.0]], np.array([0.0, 3.0, 1.0])
    v, k = np.transpose([new for _ in range(400) for new in constraint.neighbours(attitudes, weights, rng)])
    assert len(v) == pytest.approx(400 * 6 * 3 / 4, rel=0.05)
    assert [v.mean(), v.std(), np.median(k), np.log(k).std()] == pytest.approx([5, 2, 20, 0.5], rel=0.06)


@pytest.mark.parametrize(("episodes", "found"), [(24_000, True), (600, False)])
def test_a_survey_that_can_afford_it_finds_a_better_attitude_between_the_rungs(
    distributional, monkeypatch, episodes, found
):
    """Below k = 4 the limit is missed, and above that each unit of k costs one of mean."""

    def play(v, k, rng):
        return (-50.0 if k < 4 else 0.0) if rng.random() < 0.5 else 200.0 - 2 * k

    survey = survey_of(distributional, monkeypatch, play, [[0.0, 1.0], [0.0, 8.0]], episodes, cvar_limit=0.0)
    aversion = np.dot(survey.shares, survey.attitudes)[1]
    assert 4 <= aversion < 6 if found else len(survey.attitudes) == 2


def test_a_brief_trial_needs_an_error_of_room_only_once_another_has_that(distributional):
    """The CVaRs are -1 and 0. Less their errors of 0.1 and about 6, the long trial is the safer."""
    returns = [[-10.0] * 100 + [0.0] * 9900, [-10.0] * 3 + [10.0] * 57]
    survey, rng = distributional.Survey(returns=returns), np.random.default_rng(0)
    limits = [distributional.Args(cvar_limit=limit, cvar_alpha=0.1) for limit in (0.0, -1.2)]
    none_sure, one_sure = (distributional.episode_weights(survey, args, rng, 0.0) for args in limits)
    assert none_sure[0] == 0 < none_sure[1] and one_sure[0] > 0


def test_the_noisy_part_of_a_mix_gets_more_episodes_than_its_share(distributional):
    """The mix is about even. With stds of 0 and s, the weights are s / 10 and 11 s / 10."""
    returns = [[1.0] * 100_000, [3.0] * 95_000 + [-10.0] * 5000]
    survey, args = distributional.Survey(returns=returns), distributional.Args(cvar_limit=-1.75, cvar_alpha=0.1)
    calm, noisy = distributional.episode_weights(survey, args, np.random.default_rng(0), 0.0)
    assert noisy / calm == pytest.approx(11, rel=0.05)


@pytest.mark.parametrize(("doubt", "played"), [(1.0, 4), (0.0, 1)])
def test_without_doubt_one_of_several_like_attitudes_gets_all(distributional, doubt, played):
    rng = np.random.default_rng(0)
    survey = distributional.Survey(returns=(rng.normal(size=400) + np.arange(4)[:, None] / 1000).tolist())
    weights = distributional.episode_weights(survey, distributional.Args(cvar_limit=-99.0), rng, doubt)
    assert np.count_nonzero(weights) == played


def test_the_doubt_fades_from_round_to_round(distributional, monkeypatch):
    doubts = []
    monkeypatch.setattr(distributional, "episode_weights", lambda *given: doubts.append(given[-1]) or [1.0])
    survey_of(distributional, monkeypatch, lambda *_: 0.0, [[0.0, 1]], 60, cvar_limit=0.0)
    assert 6 * np.array(doubts) == pytest.approx([5, 4, 3, 2, 1, 0])


@pytest.mark.parametrize(("settings", "count"), [({"cvar_limit": 9.0}, 18), ({"cvar_frontier": True}, 32)])
def test_one_limit_needs_fewer_attitudes_than_a_frontier(distributional, monkeypatch, settings, count):
    attitudes = [[0.0, k] for k in range(40)]
    survey = survey_of(distributional, monkeypatch, lambda *_: 0.0, attitudes, 12_000, **settings)
    assert sum(attitude in attitudes for attitude in survey.attitudes) == count
