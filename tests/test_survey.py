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
    return script.take_survey(agent, SimpleNamespace(candidates=lambda rng: attitudes), episodes=episodes)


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


@pytest.mark.parametrize(("settings", "count"), [({"cvar_limit": 9.0}, 20), ({"cvar_frontier": True}, 32)])
def test_one_limit_needs_fewer_attitudes_than_a_frontier(distributional, monkeypatch, settings, count):
    attitudes = [[0.0, k] for k in range(40)]
    assert len(survey_of(distributional, monkeypatch, lambda *_: 0.0, attitudes, 12_000, **settings).returns) == count
