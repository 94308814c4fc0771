"""Outcomes too rare for any one quantile, or too large for the atoms, still count in full."""

import numpy as np
import pytest
import rare_envs  # noqa: F401
import torch
import tricky_envs  # noqa: F401
from support import CLIP_MODES, categorical, logged, quantile, train

from distppo_tools.policy import Distribution


def fitted(script, returns, **settings):
    """What the critics predict of one state, after fitting these returns in their own units."""
    critics = script.Critics(script.Args(hidden_size=4, twin_critics=False, **settings))
    targets = torch.tensor(returns)[None].float()
    outputs = critics(torch.zeros(1, 4)).detach().requires_grad_()
    if script is categorical:
        critics.stretch(critics.atoms, targets[0])
        targets = critics.target(targets)
    optimizer = torch.optim.Adam([outputs], betas=(0.9, 0.9))
    for rate in np.geomspace(0.5, 0.002, 400):
        old = outputs.detach().softmax(-1) if script is categorical else outputs.detach().clone()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        script.value_loss(*critics.losses(outputs, old, targets)[:2], "per_critic").backward()
        optimizer.step()
    outputs = outputs[0, 0].detach().double()
    if script is categorical:
        return Distribution(critics.atoms.double().numpy(), outputs.softmax(-1).numpy())
    return Distribution(outputs.numpy(), np.full(32, 1 / 32))


@pytest.mark.parametrize(("mode", "sign"), list(zip(CLIP_MODES, (1, -1, 1), strict=True)))
def test_one_outcome_in_500_moves_the_mean_and_the_tail(distributional, mode, sign):
    """499 zeros and one -25: the mean is -0.05, and the worst 5% average -1."""
    values, probs = fitted(
        distributional, [0.0] * 499 + [-25.0 * sign], clip_range_vf=0.2, vf_clip_mode=mode
    )
    predicted = Distribution(sign * values, probs)
    assert predicted.mean() == pytest.approx(-0.05, abs=0.003)
    assert predicted.cvar(0.05) == pytest.approx(-1, abs=0.03)


def test_the_quantiles_between_the_ends_stay_quantiles():
    predicted = fitted(quantile, np.linspace(0, 1, 801))
    np.testing.assert_allclose(predicted.values, (np.arange(32) + 0.5) / 32, atol=0.01)


def moved(old_units, new_units, outlier=-30.0):
    """Fresh critics that have seen an outlier, after the statistics of the return have moved."""
    critics, features = categorical.Critics(categorical.Args()), torch.randn(9, 64)
    critics.stretch(critics.atoms, torch.tensor([outlier]))
    before = old_units[0] + old_units[1] * critics.atoms, critics(features).detach()
    with torch.no_grad():
        categorical.move_support(critics, old_units, new_units, torch.zeros(1), features)
    return before, (new_units[0] + new_units[1] * critics.atoms, critics(features).detach())


def test_a_small_drift_of_the_statistics_moves_no_atom_and_no_probability():
    before, after = moved((1.0, 2.0), (1.3, 2.2))
    torch.testing.assert_close(after[0], before[0])
    assert torch.equal(after[1], before[1])


def test_a_large_drift_moves_the_atoms_but_not_an_end_that_has_reached_an_outlier():
    _, (atoms, _) = moved((1.0, 2.0), (5.0, 4.0))
    assert atoms[[0, 1, -1]].tolist() == pytest.approx([1 - 2 * 30, 5 - 4 * 4.8, 5 + 4 * 5])


def test_the_atoms_close_in_on_a_prediction_that_is_far_narrower_than_the_statistics():
    """The critics predict N(0, 1), so the atoms span five times three of that to each side."""
    _, (atoms, _) = moved((0.0, 1.0), (0.0, 50.0))
    assert atoms[[0, -1]].tolist() == pytest.approx([-15, 15], abs=0.3)


SIZES = dict(core="none", num_envs=128, num_steps=16, num_minibatches=4, hidden_size=64)


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("payout", "odds", "delay", "steps"),
    [(100, 50, 0, 3e4), (300, 150, 0, 5e4), (-1000, 500, 2, 15e4)],
)
def test_the_mean_of_a_rare_prize_or_loss_is_predicted(
    distributional, payout, odds, delay, steps, seed
):
    task = dict(env_id="Deck-v0", env_kwargs=dict(payout=payout, odds=odds, delay=delay), gamma=1.0)
    summary = train(
        distributional, **task, **SIZES, native_envs=True, total_timesteps=steps, seed=seed
    )
    assert summary["eval"]["predicted_mean"] == pytest.approx(payout / odds, rel=0.1)


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_the_std_is_predicted_after_early_large_returns(distributional, seed, monkeypatch):
    """One arm pays N(0, 1), and the other -1,000.

    That arm is forbidden after a quarter of the run: one pull in 100,000 would make the true std 3.
    """

    def cautious(agent, features, allowed, policy=distributional.Agent.policy):
        return policy(agent, features, allowed & torch.tensor([True, agent.progress < 0.25]))

    monkeypatch.setattr(distributional.Agent, "policy", cautious)
    sizes = SIZES | dict(total_timesteps=1e5, update_epochs=4, native_envs=True, seed=seed)
    result = train(distributional, env_id="Arms-v0", **sizes)["eval"]
    assert result["predicted_std"] == pytest.approx(1, rel=0.15)


RARE = dict(
    env_id="RareOutcome-v0",
    native_envs=True,
    core="none",
    num_envs=512,
    num_steps=2,
    num_minibatches=1,
    learning_rate=0.01,
)


def test_a_rare_loss_reaches_the_prediction_and_draws_no_warning(distributional, capsys):
    """Mean -1.01 and std 20, so 30,000 episodes pin the mean to 0.12.

    Without the loss it would be +1.
    """
    result = train(distributional, **RARE, total_timesteps=30_000, clip_range_vf=0.2)["eval"]
    assert result["predicted_mean"] == pytest.approx(-1.01, abs=0.6)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "limit"), [(quantile, {"num_quantiles": 4}), (categorical, {"v_min": -2.0})]
)
def test_a_critic_that_cannot_reach_the_loss_shows_in_the_mean_error(script, limit):
    train(script, **RARE, **limit, total_timesteps=25_000)
    assert np.mean(logged("train/mean_error")[-20:]) == pytest.approx(1.8, abs=0.7)


def test_a_quiet_rollout_counts_for_less_than_one_with_a_disaster(script):
    stds, real = script.RunningStats(), torch.ones(2, dtype=bool)
    assert script.normalize_advantages(torch.tensor([-9.0, 9]), real, 1.0, stds, 10).tolist() == [
        -1,
        1,
    ]
    assert script.normalize_advantages(
        torch.tensor([-1.0, 1]), real, 1.0, stds, 10
    ).tolist() == pytest.approx([-0.2, 0.2])


@pytest.mark.parametrize("seed", range(3))
def test_quantile_and_cdf_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    values, probs, level = rng.normal(size=(4, 9)), rng.dirichlet(np.ones(9), 4), rng.random()
    predicted = Distribution(values, probs)
    expected = np.quantile(values, level, axis=1, weights=probs, method="inverted_cdf")
    assert predicted.quantile(level).tolist() == expected.tolist()
    assert predicted.quantile(1).tolist() == values.max(1).tolist()
    assert predicted.cdf(0.3) == pytest.approx((probs * (values <= 0.3)).sum(1))
    assert (predicted.cdf(expected) >= level).all() and (
        predicted.cdf(expected - 1e-9) < level
    ).all()


@pytest.mark.parametrize("level", [0, -0.1, 1.01, 5, np.nan])
@pytest.mark.parametrize("method", ["quantile", "cvar"])
def test_a_level_outside_0_to_1_is_refused(method, level):
    with pytest.raises(ValueError, match="level"):
        getattr(Distribution(np.zeros(2), np.full(2, 0.5)), method)(level)


@pytest.mark.parametrize("std", [4.0, 12.0, 90.0])
def test_an_outlier_does_not_carry_the_end_atoms_probability_along(std):
    critics, features = categorical.Critics(categorical.Args()), torch.randn(9, 64)
    critics.stretch(critics.atoms, torch.tensor([-7.5]))
    for *_, layer in critics.heads:
        layer.bias.data[0] = -0.45  # 2% of the probability, at -30
    before = 4 * (critics(features).softmax(-1) @ critics.atoms).mean().item()
    with torch.no_grad():
        categorical.move_support(
            critics, (0.0, 4.0), (0.0, std), torch.tensor([-4000 / std]), features
        )
    after = std * (critics(features).softmax(-1) @ critics.atoms).mean().item()
    assert before == pytest.approx(-0.6, abs=0.1) and after == pytest.approx(before, abs=0.02)


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_the_clip_holds_the_mean_when_probability_moves_to_a_far_atom(mode):
    critics = categorical.Critics(categorical.Args(clip_range_vf=0.2, vf_clip_mode=mode))
    critics.stretch(critics.atoms, torch.tensor([-500.0]))
    old = (-0.5 * torch.linspace(-5, 5, 51) ** 2).softmax(-1)
    new = 0.98 * old + 0.02 * torch.eye(51)[0]
    _, losses, _ = critics.losses(new.log().expand(51, 1, 51), old.expand(51, 1, 51), torch.eye(51))
    expected = -0.2
    # Which binds first: from 1 to 4, by probability that lies 500 away.
    if mode == "mean_and_variance":
        expected = -500 * (4 - 1) / 500**2
    assert ((-losses[:, 0]).exp() - old) @ critics.atoms == pytest.approx(expected, abs=1e-3)


def test_the_categorical_popart_keeps_a_bell_exactly_as_its_logits_are_a_parabola():
    critics = categorical.Critics(categorical.Args(twin_critics=False))
    layer = critics.heads[0][-1]
    categorical.popart(critics, critics.atoms + 0.1)  # half an atom
    expected = -0.5 * critics.atoms**2 / critics.LOGIT_GAIN
    torch.testing.assert_close(layer.bias[2:-2], expected[2:-2], atol=1e-4, rtol=0)
