"""The pinball loss, and the three ways to clip quantiles."""

import pytest
import torch
from support import CLIP_MODES, quantile


def naive_pinball(quantiles, particles):
    count = quantiles.shape[-1]
    tau = ((torch.arange(count) + 0.5) / count)[:, None]
    errors = particles[:, None, None, :] - quantiles[..., None]
    return torch.where(errors < 0, (tau - 1) * errors, tau * errors).mean((-2, -1))


@pytest.mark.parametrize(
    ("batch", "count", "particles"), [(9, 1, 1), (9, 4, 7), (9, 32, 8), (5000, 4, 3)]
)
def test_pinball_equals_its_definition(batch, count, particles):
    quantiles, samples = (
        torch.randn(batch, 2, count, requires_grad=True),
        3 + 2 * torch.randn(batch, particles),
    )
    fast, naive = (
        quantile.pinball_loss(quantiles, samples).mean(-1),
        naive_pinball(quantiles, samples),
    )
    torch.testing.assert_close(fast, naive)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), quantiles) for loss in (fast, naive))
    )


def test_four_quantiles_of_a_uniform_distribution():
    quantiles, samples = torch.zeros(1, 1, 4, requires_grad=True), torch.linspace(0, 1, 1001)[None]
    for _ in range(200):
        quantiles.data -= torch.autograd.grad(
            quantile.pinball_loss(quantiles, samples).mean(), quantiles
        )[0]
    assert quantiles.flatten().tolist() == pytest.approx([0.125, 0.375, 0.625, 0.875], abs=0.002)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("per_quantile", [-1.5, 1.5]), ("mean_only", [-3.5, 4.5]), ("mean_and_variance", [-1.5, 2.5])],
)
def test_clipping_mean_2_std_4_around_mean_0_std_1(mode, expected):
    clipped = quantile.clip_quantiles(
        torch.tensor([-2.0, 6]), torch.tensor([-1.0, 1]), 0.5, mode, 2.0
    )
    assert clipped.tolist() == expected


def test_a_spike_may_widen_to_delta():
    clipped = quantile.clip_quantiles(
        torch.tensor([-3.0, 3]), torch.zeros(2), 0.5, "mean_and_variance", 2.0
    )
    assert clipped.tolist() == pytest.approx([-0.5, 0.5])


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_every_clip_meets_its_bound(mode):
    old, new = torch.randn(200, 8) * torch.rand(200, 1), 3 * torch.randn(200, 8)
    clipped = quantile.clip_quantiles(new, old, 0.2, mode, 2.0)
    assert (clipped - old).mean(-1).abs().max() <= 0.2 + 1e-5
    if mode == "per_quantile":
        assert (clipped - old).abs().max() <= 0.2 + 1e-5
    if mode == "mean_and_variance":
        assert (
            clipped.std(-1, correction=0) <= (2 * old.std(-1, correction=0)).clamp(min=0.2) + 1e-5
        ).all()


@pytest.mark.parametrize("mode", CLIP_MODES)
@pytest.mark.parametrize("spread", [0, 1])
def test_a_prediction_inside_the_bounds_keeps_its_value_and_gradient(mode, spread):
    old, direction = spread * torch.randn(50, 8), torch.randn(50, 8)
    new = (old + 0.1 * spread * torch.rand(50, 8)).requires_grad_()
    clipped = quantile.clip_quantiles(new, old, 0.2, mode, 2.0)
    assert torch.equal(clipped, new)
    torch.testing.assert_close(torch.autograd.grad(clipped, new, direction)[0], direction)
