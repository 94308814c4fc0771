"""Twin critics, each clipped around its own old prediction."""

import dataclasses

import pytest
import torch
from support import (
    CLIP_MODES,
    categorical,
    fresh_agent,
    gradient,
    loss_of,
    make_agent,
    make_batch,
    modes,
    perturb,
    prepared,
    quantile,
    rollouts,
    train,
    weights,
)

CASES = [
    (modes, {}),
    *((s, {"vf_clip_mode": mode}) for s in (quantile, categorical) for mode in CLIP_MODES),
]
every_clip = pytest.mark.parametrize(
    ("script", "settings"),
    CASES,
    ids=[f"{s.__name__}-{'-'.join(extra.values())}" for s, extra in CASES],
)


def moved_critics(script, settings):
    """An agent whose critics have moved well away from the batch's old predictions."""
    agent, batch = prepared(script, clip_range_vf=0.05, **settings)
    perturb(agent.critics, 0.3)
    return agent, batch


def critic_losses(agent, batch):
    return agent.critics.losses(agent.critics(batch.features), batch.old_predictions, batch.returns)


@pytest.mark.parametrize(
    ("new", "loss", "slope"), [(0.5, 0.64, 0), (-0.5, 2.25, -3), (0.1, 0.81, -1.8)]
)
def test_squared_error_from_old_0_towards_target_1(new, loss, slope):
    values, critics = (
        torch.tensor([[new]], requires_grad=True),
        modes.Critics(modes.Args(clip_range_vf=0.2)),
    )
    result = modes.value_loss(
        *critics.losses(values, torch.zeros(1, 1), torch.ones(1))[:2], "per_critic"
    )
    result.backward()
    assert (result.item(), values.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize(("reduction", "expected"), [("per_critic", 3.5), ("joint", 2.5)])
def test_reductions(script, reduction, expected):
    assert (
        script.value_loss(torch.tensor([[1.0, 4]]), torch.tensor([[3.0, 2]]), reduction).item()
        == expected
    )


@pytest.mark.parametrize("reduction", ["per_critic", "joint"])
def test_the_max_is_taken_for_each_sample(script, reduction):
    assert script.value_loss(
        torch.tensor([[1.0], [4]]), torch.tensor([[3.0], [2]]), reduction
    ).tolist() == [3, 4]


@pytest.mark.parametrize("std", [1, 10, 100, 1000])
def test_the_clip_width_follows_the_return_std(std):
    """P(|N(0, 1)| > 0.2) = 0.841."""
    agent = fresh_agent(modes, clip_range_vf=0.2)
    changes = std * torch.randn(20_000, 1)
    agent.return_stats.update(changes.ravel())
    *_, moved = agent.critics.losses(
        changes / agent.units()[1], torch.zeros_like(changes), torch.zeros(20_000)
    )
    assert (moved > 0).float().mean().item() == pytest.approx(0.841, abs=0.01)


@every_clip
@pytest.mark.parametrize("reduction", ["per_critic", "joint"])
def test_both_critics_are_clipped_and_both_get_gradient(script, settings, reduction):
    agent, batch = moved_critics(
        script, settings | {"vf_clip_reduction": reduction, "num_envs": 64}
    )
    plain, clipped, _ = critic_losses(agent, batch)
    loss, _, logs = loss_of(script, agent, batch)
    assert (clipped != plain).flatten(0, 1).any(0).tolist() == [True, True]
    expected = script.value_loss(plain, clipped, reduction)[batch.valid].mean().item()
    assert (
        logs["value_loss"] == pytest.approx(expected, rel=1e-4)
        and expected > plain[batch.valid].mean()
    )
    assert all(gradient(loss, head).norm() > 1e-4 for head in agent.critics.heads)


@every_clip
def test_old_predictions_of_critic_2_concern_critic_2_alone(script, settings):
    agent, batch = moved_critics(script, settings)
    loss, _, logs = loss_of(script, agent, batch)
    old = batch.old_predictions = batch.old_predictions.clone()
    old[:, :, 1] = old[:, :, 1].roll(5, -1) if script is categorical else old[:, :, 1] + 1
    other_loss, _, other_logs = loss_of(script, agent, batch)
    assert logs["twin_critic_1_loss"] == other_logs["twin_critic_1_loss"]
    assert torch.equal(
        gradient(loss, agent.critics.heads[0]), gradient(other_loss, agent.critics.heads[0])
    )
    assert logs["value_loss"] != other_logs["value_loss"]


@every_clip
def test_nothing_is_clipped_before_the_first_step(script, settings):
    """Fails if the old predictions are the minimum's, the other critic's, or in the previous return
    scale.
    """
    agent, batch = prepared(script, clip_range_vf=1e-3, **settings)
    assert loss_of(script, agent, batch)[2]["vf_clip_fraction"] == 0


def test_each_mode_gives_its_own_loss(distributional):
    losses = set()
    for mode in CLIP_MODES:
        agent, batch = moved_critics(
            distributional, {"vf_clip_mode": mode, "vf_clip_std_factor": 1.0}
        )
        if distributional is categorical:  # narrow, so that the new predictions are too wide
            batch.old_predictions = (20 * batch.old_predictions.log()).softmax(-1)
        losses.add(round(loss_of(distributional, agent, batch)[0].item(), 5))
    assert len(losses) == 3


def test_clipping_is_off_by_default_and_one_critic_works(script):
    agent, batch = prepared(script, twin_critics=False)
    perturb(agent.critics, 0.3)
    plain, clipped, moved = critic_losses(agent, batch)
    assert plain.shape == (16, 4, 1) and torch.equal(plain, clipped) and not moved.any()


def test_critics_start_from_their_own_weights(script):
    first, second = script.Critics(script.Args()).heads
    assert not torch.allclose(first[0].weight, second[0].weight)


@pytest.mark.parametrize("mode", CLIP_MODES)
def test_no_mode_freezes_a_narrow_critic(distributional, mode):
    """From N(0, 0.3^2) to a target of 2, in updates of 16 steps that each start from new old
    predictions.
    """
    critics = distributional.Critics(distributional.Args(clip_range_vf=0.2, vf_clip_mode=mode))
    target = torch.full((1, 8), 2.0)
    if distributional is categorical:
        output, target, rate = -0.5 * (critics.atoms / 0.3) ** 2, critics.target(target), 0.1
    else:
        output, rate = 0.3 * torch.special.ndtri((torch.arange(32) + 0.5) / 32), 0.02
    output = output[None, None].requires_grad_()
    optimizer = torch.optim.Adam([output], rate)
    for _ in range(45):
        old = (
            output.detach().softmax(-1)
            if distributional is categorical
            else output.detach().clone()
        )
        for _ in range(16):
            optimizer.zero_grad()
            distributional.value_loss(
                *critics.losses(output, old, target)[:2], "per_critic"
            ).backward()
            optimizer.step()
    mean = output.softmax(-1) @ critics.atoms if distributional is categorical else output.mean()
    assert mean.item() == pytest.approx(2, abs=0.1)


@every_clip
@pytest.mark.parametrize("gap", [0, 0.1, 3])
def test_no_gradient_is_cut_in_the_first_minibatch_however_far_apart_the_twins_are(
    script, settings, gap
):
    agent = make_agent(script, clip_range_vf=0.2, **settings)
    perturb(agent.critics.heads[1], gap)
    _, batch = (make_batch(script, agent, *pair) for pair in rollouts(script, agent, 2))
    clipped = gradient(loss_of(script, agent, batch)[0], agent.critics)
    agent.critics.args = dataclasses.replace(agent.args, clip_range_vf=None)
    free = gradient(loss_of(script, agent, batch)[0], agent.critics)
    torch.testing.assert_close(clipped, free, atol=1e-3 * free.abs().max(), rtol=0)


def test_disable_keeps_a_given_width_from_clipping(distributional):
    results = []
    for settings in (
        {},
        {"clip_range_vf": 1e-3, "vf_clip_mode": "disable"},
        {"clip_range_vf": 1e-3},
    ):
        train(distributional, **settings, run_dir=str(len(results)))
        results.append(weights(str(len(results))))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_the_twins_gap_is_the_mean_distance_of_their_means(script):
    agent, batch = prepared(script)
    old = batch.old_predictions[batch.valid]
    both = (
        old
        if script is modes
        else old @ agent.critics.atoms
        if script is categorical
        else old.mean(-1)
    )
    gap = (both[:, 0] - both[:, 1]).abs().mean().item()
    assert (
        loss_of(script, agent, batch)[2]["twin_gap"] == pytest.approx(gap, rel=1e-4) and gap > 0.01
    )
