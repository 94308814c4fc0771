"""What the network sees under a limit, and the advantages that it follows."""

from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from support import (
    DISTRIBUTIONAL,
    fit_returns,
    fresh_agent,
    gradient,
    loss_of,
    make_agent,
    make_batch,
    play,
    quantile,
    rollouts,
    short_name,
    train,
)

from distppo_tools.cvar import advantages, inputs
from distppo_tools.cvar.constraint import CvarConstraint
from distppo_tools.cvar.selection import Selection
from distppo_tools.policy import Distribution


def context_of(agent, count, **standing):
    collector = agent.Collector(agent, count, 0, evaluating=True)
    vars(collector).update({name: np.array(x, float) for name, x in standing.items()})
    return collector.context()


def objective(agent, **fields):
    """Of a rollout with these fields, where the critics expect 0."""
    tensors = {name: torch.tensor(x) for name, x in fields.items()}
    steps, count = tensors["rewards"].shape
    certain = torch.ones(steps + 1, count, 1).double()
    agent.predict = lambda features: (0 * certain, certain)
    return agent.objective(None, make_dataclass("Rollout", tensors)(**tensors), None).numpy()


@pytest.mark.parametrize(
    ("alpha", "expected"), [(0.01, 1), (0.25, 1), (0.3, (0.25 + 0.1) / 0.3), (0.5, 1.5), (1, 4)]
)
def test_cvar_of_samples_and_of_crossed_quantiles(distributional, alpha, expected):
    values = np.array([3.0, 10, 1, 2])
    assert distributional.sample_cvar(values, alpha)[0] == pytest.approx(expected)
    assert Distribution(values[None], np.full((1, 4), 0.25)).cvar(alpha) == pytest.approx(
        [expected]
    )


@pytest.mark.parametrize("seed", range(5))
def test_cvar_is_the_maximum_of_rockafellar_and_uryasev(distributional, seed):
    rng = np.random.default_rng(seed)
    values, probs, alpha = rng.normal(size=9), rng.dirichlet(np.ones(9)), rng.random()
    expected = max(v - probs @ np.maximum(v - values, 0) / alpha for v in values)
    assert Distribution(values, probs).cvar(alpha) == pytest.approx(expected)
    assert distributional.sample_cvar(values, alpha, probs)[0] == pytest.approx(expected)


def test_the_standard_error_is_the_spread_of_repeated_estimates(distributional):
    samples = np.random.default_rng(0).normal(size=(400, 1000))
    cvars, stderrs = np.array([distributional.sample_cvar(row, 0.1) for row in samples]).T
    assert stderrs.mean() == pytest.approx(cvars.std(), rel=0.1)


def test_tail_advantages_of_a_two_step_episode():
    """Threshold 2, gamma 0.5, rewards 1 and -3; the critic says 0 or 4.

    The shortfalls are 1, 0.5, and truly 2.5.
    """
    needed, discount, done = (
        np.array([[2], [1], [2.5]]),
        np.array([[1], [0.5], [0.25]]),
        np.array([[False], [True]]),
    )
    predicted = np.tile([0.0, 4], (3, 1, 1)), np.full((3, 1, 2), 0.5)
    safety, chance = advantages.tail_advantages(quantile, needed, discount, predicted, done)
    assert safety.ravel() == pytest.approx([0.5 - 0.3 * 2, -2 / 0.5])
    assert chance.ravel().tolist() == [0.5, 0.5, 1]


def test_each_episodes_advantage_follows_its_own_risk_parameters(distributional):
    """All end at -1 where 0 was expected.

    G - k (v - G)+ then falls by 1 + k, or by 1 if v is out of reach.
    """
    agent = make_agent(distributional, cvar_limit=0.0, cvar_alpha=0.5)
    risk, zeros = np.array([[0.0, 0, 0], [0, 8, 0], [-5, 8, 0]]), np.zeros((1, 3))
    found = objective(
        agent,
        risk=risk[None],
        discounted_return=zeros,
        time=zeros,
        rewards=zeros - 1,
        done=zeros == 0,
        valid=zeros == 0,
    )
    assert found[0] == pytest.approx([-1, -9 / 2, -1 / 2])


def penalty(surprises, aversion, std=10):
    surprises = np.array(surprises, float)
    return advantages.surprise_penalty(surprises, aversion, std, prize=4)


def test_the_penalty_is_a_square_up_to_one_std_and_then_grows_linearly():
    """With k = 1 and a std of 10, beta is 0.1."""
    surprises = [-30, -2, 0, 2, 10]
    assert penalty(surprises, 1) == pytest.approx([25, 0.2, 0, 0.2, 5])
    assert penalty(surprises, 27) == pytest.approx([75, 0.6, 0, 0.6, 15])
    assert not penalty(surprises, 0).any()
    assert not penalty(surprises, 9, std=0).any()  # before the first reward


@pytest.mark.parametrize(("length", "weight"), [(0, 0), (80, 0), (110, 0.25), (999, 1)])
def test_the_penalty_grows_with_the_length_of_the_episodes(length, weight):
    assert CvarConstraint(0.0, 0.1, length=length).surprise_weight() == pytest.approx(weight)


def test_a_rare_prize_counts_as_four_usual_surprises_and_a_rare_loss_in_full():
    """The surprises have a std of 1, and beta is 0.1."""
    assert penalty([10, -10] + [0] * 198, 1)[:2] == pytest.approx([0.8, 5])


def test_training_measures_the_length_of_its_episodes(distributional):
    task = dict(env_id="Toy-v0", env_kwargs={"length": 20})
    train(distributional, **task, cvar_limit=0.0, cvar_alpha=1.0, total_timesteps=200)
    constraint = distributional.load_policy("run").agent.constraint
    assert constraint.length == 20
    constraint.track_lengths(np.full(10, 40))  # as many as it remembers
    assert constraint.length == 30


def test_the_policy_pays_for_the_surprises_beside_the_shortfall(distributional):
    """Rewards of -1 and -2 where 0 was expected, far above v.

    Each penalty has half the weight. So the slope is 1 + k / 16, lambda is 0.6, and beta is 1 / 2.
    """
    options = dict(surprise_from=1, surprise_span=2, shortfall_lambda=0.4)
    agent = make_agent(distributional, cvar_limit=0.0, cvar_alpha=0.5, cvar_options=options)
    fit_returns(agent, 0, 2)
    agent.constraint.length = 2
    time = np.array([[0.0], [1]])
    rollout = dict(risk=np.tile([-99, 1, 0], (2, 1, 1)), time=time, discounted_return=-time)
    rollout |= dict(rewards=-1 - time, done=time == 1, valid=time >= 0)
    gains, paid = np.array([-1 - 0.6 * 2, -2]) / (1 + 1 / 16), np.array([1 / 4, 4 / 4])
    assert objective(agent, **rollout).ravel() == pytest.approx(gains - paid / 2)
    # As for a separate cost: the penalty must still follow the rewards.
    agent.mean_advantages = lambda *_: 0
    assert objective(agent, **rollout).ravel() == pytest.approx(-paid / 2)


@pytest.mark.parametrize(("length", "weight"), [(2, 0), (110, 0.25), (200, 1)])
def test_the_longer_the_episodes_the_more_the_action_noise_is_held_until_the_end(
    distributional, length, weight
):
    task = dict(env_id="Toy-v0", env_kwargs={"act": "box", "length": 99})
    agent = make_agent(distributional, **task, cvar_limit=0.0, initial_std=1.0)
    agent.constraint.length = length
    agent.actions.log_std.data[:] = -2
    rollout = play(distributional, agent)
    agent.after_update(rollout, distributional.finished_episodes(rollout))
    assert agent.actions.log_std[0].item() == pytest.approx(-2 * (1 - weight))
    agent.anneal(1)
    assert agent.actions.noise_offset == pytest.approx(-1.5 * (1 + weight))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"max_aversoin": 9}, "has no max_aversoin, but shortfall_lambda"),
        ({"steered_share": 2}, "up to 1"),
        ({"prize": 0}, "above 0"),
        ({"jitter": "high"}, "must be a number"),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(distributional, options, problem):
    with pytest.raises(ValueError, match=problem):
        fresh_agent(distributional, cvar_limit=0.0, cvar_options=options)


@pytest.mark.usefixtures("brief_selection")
def test_a_changed_constant_is_saved_and_reaches_the_steering(distributional):
    train(distributional, env_id="Venture-v0", cvar_limit=0.0, cvar_options={"max_aversion": 7})
    agent = distributional.load_policy("run").agent
    agent.constraint.multiplier = 99
    assert agent.constraint.aversion() == 7


@pytest.mark.parametrize(("steps", "minibatches"), [(2e5, 16), (1e6, 8), (1e7, 4)])
def test_a_short_run_under_a_limit_gets_more_minibatches(distributional, steps, minibatches):
    agent = fresh_agent(distributional, cvar_limit=0.0, total_timesteps=steps)
    assert agent.args.num_minibatches == minibatches


@pytest.mark.parametrize(("length", "long"), [(60, False), (200, True)])
def test_in_long_episodes_the_network_sees_the_aversion_but_no_threshold(
    distributional, length, long
):
    agent = make_agent(distributional, env_id="Venture-v0", cvar_limit=0.0)
    fit_returns(agent, 0, 2)
    agent.constraint.length = length
    seen = context_of(agent, 3, risk=[[0, 9, 0], [1, 9, 0], [0, 99, 0]])
    countdown, (first, other_v, other_k) = seen[:, -39:-27], seen[:, -27:-2]
    assert torch.equal(first, other_v) == long and countdown.any() != long
    assert torch.allclose(other_k, 2 * first)  # log 100 is twice log 10


@pytest.mark.usefixtures("brief_selection")
def test_a_run_is_loaded_with_the_noise_that_its_verdict_had(distributional):
    settings = dict(
        env_id="Toy-v0", env_kwargs={"act": "box", "length": 121}, cvar_limit=0.0, eval_episodes=1
    )
    summary = train(
        distributional,
        **settings,
        num_envs=11,
        num_steps=122,
        total_timesteps=11 * 121 + 1,
        update_epochs=1,
    )
    agent = distributional.load_policy("run").agent
    assert agent.actions.noise_offset == pytest.approx(
        -1.5 * (1 + 41 / 120) * (1 - 10 / (11 * 121 + 1))
    )
    assert distributional.play_episodes(agent).returns.tolist() == summary["eval"]["returns"]


def test_the_limit_acts_on_the_policy_and_not_on_the_critics(distributional):
    results = []
    for aversion in (0.0, 30.0):
        agent = make_agent(distributional, env_id="Venture-v0", cvar_limit=0.0)
        ((rollout, last),) = rollouts(distributional, agent)
        rollout.risk[..., 1] = aversion
        loss, *_ = loss_of(distributional, agent, make_batch(distributional, agent, rollout, last))
        results.append((gradient(loss, agent.actor), gradient(loss, agent.critics)))
    free, limited = results
    assert not torch.allclose(free[0], limited[0], atol=1e-3) and torch.equal(free[1], limited[1])


def test_risk_parameters_last_one_episode_and_the_network_sees_them(distributional):
    agent = make_agent(
        distributional, env_id="Toy-v0", env_kwargs={"length": 3}, cvar_frontier=True, num_envs=16
    )
    agent.selection = Selection([[0, 0], [0, 9]], [0.5, 0.5])
    rollout = play(distributional, agent, evaluating=True)
    aversions = rollout.risk[..., 1].reshape(4, 4, 16)
    assert (aversions == aversions[:, :1]).all() and (aversions[0] != aversions[1]).any()
    assert (rollout.context[..., -27:-2].any(-1) == (rollout.risk[..., 1] > 0)).all()


def test_the_return_so_far_crosses_rollouts_and_restarts_with_episodes(distributional):
    settings = dict(
        env_id="Toy-v0", env_kwargs={"length": 3, "offset": 4, "scale": 0}, gamma=0.5, num_steps=2
    )
    parts = rollouts(distributional, make_agent(distributional, cvar_limit=0.0, **settings), 3)
    assert [rollout.discounted_return[:, 0].tolist() for rollout, _ in parts] == [
        [0, 4],
        [6, 7],
        [0, 4],
    ]
    assert parts[1][0].context[:, 0, -2].tolist() == [0.25, 0.125]


def test_each_bump_peaks_a_third_of_a_unit_from_the_next():
    rows = inputs.bumps(torch.tensor([-99, 0, 1 / 3, 4]), 1)
    assert rows.argmax(1).tolist() == [0, 12, 13, 24]
    assert rows[1, 11:14].tolist() == pytest.approx([np.exp(-1), 1, np.exp(-1)])


def test_the_network_sees_its_lead_over_the_threshold(distributional):
    """Only the lead counts, and the middle bump is the highest where it is zero."""
    agent = make_agent(distributional, env_id="Toy-v0", cvar_limit=0.0)
    fit_returns(agent, 0, 2)
    seen = context_of(
        agent, 3, risk=[[5, 9, 0], [7, 9, 0], [7, 9, 0]], discounted_return=[5, 7, 5]
    )[:, -27:-2]
    assert (
        seen.argmax(1).tolist() == [12, 12, 12 - round(3 * np.arcsinh(16))]
        and (seen[0] == seen[1]).all()
    )


@pytest.mark.parametrize(("limit", "peaks"), [(64, [9, 6, 3, 0, 0]), (None, None)])
def test_the_countdown_tells_the_last_steps_apart(distributional, limit, peaks):
    """The bump i peaks with 4 ** (i / 3) steps left. Without a time limit, nothing is shown."""
    agent = make_agent(distributional, cvar_limit=0.0, env_kwargs={"max_episode_steps": limit})
    seen = context_of(agent, 5, time=[0, 48, 60, 63, 99])[:, -39:-27]
    assert (
        seen.argmax(1).tolist() == peaks and seen.amax(1).min() > 0.99
        if limit
        else seen.max() < 1e-5
    )


def test_the_clock_stops_at_the_time_limit_of_training(distributional):
    agent = make_agent(distributional, env_id="Newsvendor-v0", cvar_limit=0.0, gamma=0.5)
    assert context_of(agent, 2, time=[5, 2000])[:, -2:].tolist() == [[0.5**5, 0.5], [0.5**10, 1]]


def test_with_a_limit_a_time_limit_is_the_end(distributional):
    settings = dict(gamma=0.9, cvar_limit=0.0, total_timesteps=12_000, learning_rate=0.01)
    result = train(distributional, env_id="Endless-v0", num_envs=32, num_steps=6, **settings)[
        "eval"
    ]
    assert (
        result["predicted_mean"] == pytest.approx(4.095, rel=0.03)
        and result["cvar_limit_met"] is True
    )


def test_the_barrier_pulls_on_an_action_that_has_died_out_but_not_on_a_masked_one(distributional):
    """The slope of the mean log-probability of n actions is 1 / n - p, and the masked one of three
    adds nothing.
    """
    agent = make_agent(distributional, env_id="Acrobot-v1", cvar_limit=0.0)
    agent.progress = 0.5
    logits = torch.tensor([[0, -30, -1e9]], requires_grad=True)
    agent.exploration_bonus(logits, torch.zeros(1)).sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.005 / 3, 0.005 / 3, 0])


@pytest.mark.parametrize(("annealing", "pulled"), [(1, [0.3, 0]), (0.1, [0, 0])])
def test_a_nearly_certain_policy_is_pulled_back_the_most_and_not_at_the_end(
    distributional, annealing, pulled
):
    agent = make_agent(distributional, cvar_limit=0.0, ent_coef=0.01)
    agent.progress = 1 - annealing
    entropy = torch.tensor([0.01, 0.6], requires_grad=True)
    agent.exploration_bonus(torch.zeros(2, 2), entropy).sum().backward()
    assert entropy.grad.tolist() == pytest.approx(np.add(pulled, 0.03 * annealing))


@pytest.mark.parametrize(("share", "fall"), [(0.5, 0), (0.1, 0), (0.05, 0.75), (0, 1.5)])
def test_under_a_limit_the_noise_falls_in_the_last_tenth(distributional, share, fall):
    discrete, box = (
        make_agent(distributional, env_id=x, cvar_limit=0.0) for x in ("CartPole-v1", "Pendulum-v1")
    )
    features, masks = torch.randn(3, 16), torch.tensor(True)
    logits, std = discrete.policy(features, masks), box.actions.distribution(torch.zeros(1)).stddev
    for agent in (discrete, box):
        agent.anneal(1 - share)
    torch.testing.assert_close(discrete.policy(features, masks), logits * np.exp(fall))
    torch.testing.assert_close(box.actions.distribution(torch.zeros(1)).stddev, std / np.exp(fall))


@pytest.mark.parametrize(
    ("settings", "faded", "kept"),
    [
        ({"observe_reward": True}, [4, 5], 0.9),
        ({"learning_rate": 3e-4}, [4, 5], 0.99),
        ({"learning_rate": 0.1}, [4, 5], 0.9),
        ({"core": "none"}, [], 1),
        ({"cvar_limit": None}, [], 1),
    ],
)
def test_under_a_limit_only_the_weights_from_the_last_action_fade(
    distributional, settings, faded, kept
):
    """CartPole has four observations and two actions."""
    agent = make_agent(distributional, **{"cvar_limit": 0.0} | settings)
    expected = agent.encoder.weight.detach().clone()
    expected[:, faded] *= kept
    agent.anneal(0.5)
    torch.testing.assert_close(agent.encoder.weight.detach(), expected)


@pytest.mark.parametrize("distributional", DISTRIBUTIONAL, ids=short_name)
def test_a_limit_has_its_own_defaults(distributional):
    limited = fresh_agent(distributional, cvar_limit=0.0).args
    assert (limited.num_envs, limited.update_epochs) == (64, 2)
    assert limited.vf_coef == (5 if distributional is quantile else 0.5)
    assert fresh_agent(distributional, cvar_frontier=True, num_envs=32).args.num_envs == 32


def test_the_unit_of_reward_changes_nothing(distributional):
    settings = dict(
        env_id="Venture-v0", cvar_alpha=0.5, num_envs=16, total_timesteps=1000, eval_episodes=20
    )
    small, large = (
        train(distributional, **settings, env_kwargs={"scale": x}, cvar_limit=3 * x, run_dir=str(x))
        for x in (1, 1024)
    )
    assert [1024 * x for x in small["eval"]["returns"]] == large["eval"]["returns"]
