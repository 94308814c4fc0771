"""The projection, and the three ways to clip probabilities. Positions and widths count in atoms."""

import numpy as np
import pytest
import torch
from support import CLIP_MODES, categorical, logged, train

ATOMS = torch.arange(51.0)


def bells(centres, widths):
    return (-0.5 * ((ATOMS - centres) / widths) ** 2).softmax(-1)


def random_bells():
    """Far enough from the edges that no shift between two of them pushes mass off the support."""
    return bells(20 + 10 * torch.rand(200, 1), 0.1 + 3 * torch.rand(200, 1))


def variance(probs):
    return (probs * (ATOMS - (probs @ ATOMS)[:, None]) ** 2).sum(-1)


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        (1.25, [0, 0.75, 0.25]),
        (1, [0, 1, 0]),
        (0, [1, 0, 0]),
        (2, [0, 0, 1]),
        (-7, [1, 0, 0]),
        (9, [0, 0, 1]),
    ],
)
def test_projecting_one_particle(position, expected):
    assert (
        categorical.project(torch.tensor([float(position)]), torch.ones(1), 3).tolist() == expected
    )


def test_projection_keeps_the_mass_and_the_mean_inside_the_support():
    positions, mass = 25 + 20 * torch.randn(300, 9), torch.rand(300, 9).softmax(-1)
    positions[::3] = positions[::3].round()
    projected = categorical.project(positions, mass, 51)
    assert projected.min() >= 0
    torch.testing.assert_close(projected.sum(-1), torch.ones(300))
    torch.testing.assert_close(projected @ ATOMS, (positions.clamp(0, 50) * mass).sum(-1))


def test_cross_entropy_of_a_particle_between_two_atoms():
    critics = categorical.Critics(categorical.Args(num_atoms=3, v_min=-2, v_max=2))
    probs = torch.tensor([[[0.5, 0.3, 0.2]]])
    loss, *_ = critics.losses(probs.log() + 7, probs, critics.target(torch.tensor([[0.5]])))
    assert loss.item() == pytest.approx(-0.75 * np.log(0.3) - 0.25 * np.log(0.2))


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_every_clip_returns_a_distribution(mode):
    new, old = (10 * torch.randn(2, 300, 51) * torch.rand(2, 300, 1)).softmax(-1)
    clipped = categorical.clip_probabilities(new, old, 0.7, mode, 2.0)
    assert clipped.min() >= 0
    torch.testing.assert_close(clipped.sum(-1), torch.ones(300))


@pytest.mark.parametrize("mode", ["mean_only", "mean_and_variance"])
def test_the_mean_stops_at_its_bound(mode):
    new, old = random_bells(), random_bells()
    clipped = categorical.clip_probabilities(new, old, 0.7, mode, 2.0)
    torch.testing.assert_close(
        (clipped - old) @ ATOMS, ((new - old) @ ATOMS).clamp(-0.7, 0.7), atol=1e-3, rtol=0
    )


def test_the_variance_meets_its_bound_up_to_a_quarter_atom_squared():
    """Sharing a mass between two neighbouring atoms adds a variance of at most 1/4."""
    new, old = random_bells(), random_bells()
    bound = (4 * variance(old)).clamp(min=0.7**2) + 0.25 + 1e-3
    assert (variance(new) > bound).any()
    assert (
        variance(categorical.clip_probabilities(new, old, 0.7, "mean_and_variance", 2.0)) <= bound
    ).all()


def test_the_cdf_stays_in_its_band_up_to_the_slack():
    new, old = random_bells(), random_bells()
    clipped = categorical.clip_probabilities(new, old, 1.3, "per_quantile", 2.0)
    for cdf, new_cdf, old_cdf in zip(
        *(x.cumsum(-1).numpy() for x in (clipped, new, old)), strict=True
    ):
        low, high = (np.interp(ATOMS + shift, ATOMS, old_cdf) for shift in (-1.3, 1.3))
        expected = new_cdf.clip(low - categorical.CDF_SLACK, high + categorical.CDF_SLACK)
        np.testing.assert_allclose(cdf, expected, atol=1e-5)


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_a_prediction_inside_the_bounds_keeps_its_tails_and_gradient(mode):
    old, new, direction = bells(25, 2), bells(25.3, 2.1).requires_grad_(), torch.randn(51)
    clipped = categorical.clip_probabilities(new, old, 1.0, mode, 2.0)
    assert torch.equal(clipped, new)
    torch.testing.assert_close(torch.autograd.grad(clipped, new, direction)[0], direction)


def test_gradient_flows_through_the_shift():
    """Once the mean is clipped, no change of the logits can move it."""
    logits = bells(30, 2).log().clamp(min=-50).requires_grad_()
    clipped = categorical.clip_probabilities(
        logits.softmax(-1), bells(25, 2), 0.7, "mean_only", 2.0
    )
    assert torch.autograd.grad(clipped @ ATOMS, logits, retain_graph=True)[0].abs().max() < 1e-4
    assert torch.autograd.grad(clipped[25], logits)[0].abs().max() > 1e-2


@pytest.mark.parametrize("mode", CLIP_MODES)
@pytest.mark.parametrize("peak", [5, 30])
def test_a_one_hot_past_and_a_distant_target_stay_finite(mode, peak):
    critics = categorical.Critics(categorical.Args(clip_range_vf=0.2, vf_clip_mode=mode))
    one_hot = torch.eye(51)[:, None, None]
    logits = (1000 * one_hot[peak]).requires_grad_()
    loss = categorical.value_loss(
        *critics.losses(logits, one_hot[5], one_hot[48, 0])[:2], "per_critic"
    )
    loss.backward()
    assert loss.item() == pytest.approx(1000)
    torch.testing.assert_close(logits.grad, one_hot[peak] - one_hot[48])


def test_targets_outside_the_support_are_logged_and_warned_about_once(capsys):
    train(
        categorical,
        env_id="Toy-v0",
        env_kwargs={"offset": 50},
        normalize_returns=False,
        v_min=0,
        v_max=10,
    )
    assert set(logged("train/target_mass_outside_support")) == {1}
    assert capsys.readouterr().err.count("widen --v-min and --v-max") == 1
