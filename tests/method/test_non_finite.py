"""NaN and infinity never reach the weights, the optimiser, the statistics or the checkpoint."""

import copy
import math
import re

import pytest
import torch
from support import (
    adam,
    checkpoint,
    command_line,
    gradient,
    logged,
    loss_of,
    prepared,
    tiny_flags,
    train,
    update,
)


@pytest.mark.parametrize(
    ("field", "poison"),
    [
        ("log_probs", math.nan),
        ("log_probs", math.inf),  # a ratio of 0: the loss alone would look fine
        ("log_probs", -math.inf),
        ("advantages", math.inf),
        ("returns", math.nan),
        ("context", math.nan),
        ("gradient", math.inf),
    ],
)
def test_a_poisoned_minibatch_changes_nothing(script, field, poison):
    agent, batch = prepared(script, num_minibatches=1, clip_range_vf=0.2)
    optimizer = adam(agent)
    update(script, agent, optimizer, batch)
    before = copy.deepcopy((list(agent.parameters()), optimizer.state_dict()["state"]))
    batch = script.map_fields(torch.clone, batch)
    if field == "gradient":
        agent.actor[0].bias.register_hook(lambda grad: grad * poison)
    else:
        getattr(batch, field)[3, batch.valid[3].int().argmax()] = poison
    assert update(script, agent, optimizer, batch)["error/skipped_minibatches"] == 2
    torch.testing.assert_close(
        (list(agent.parameters()), optimizer.state_dict()["state"]), before, atol=0, rtol=0
    )


@pytest.mark.parametrize("max_norm", [1e-3, 1e3])
def test_a_sound_minibatch_steps_with_the_clipped_gradient(script, max_norm):
    agent, batch = prepared(script, max_grad_norm=max_norm)
    optimizer, (loss, log_ratio, _) = adam(agent), loss_of(script, agent, batch)
    plain, core = gradient(loss, agent), gradient(loss, agent.core)
    record = script.gradient_step(agent, optimizer, loss, log_ratio)
    momentum = torch.cat([optimizer.state[p]["exp_avg"].flatten() for p in agent.parameters()])
    torch.testing.assert_close(
        momentum, 0.1 * plain * min(1, max_norm / plain.norm()), atol=1e-10, rtol=1e-4
    )
    assert [record["grad_norm"], record["recurrent_grad_norm"]] == pytest.approx(
        [plain.norm().item(), core.norm().item()], rel=1e-5
    )


def poison_batches(script, monkeypatch, columns):
    make_targets = script.make_targets

    def poisoned(agent, rollout, features):
        rollout.log_probs[0, columns], rollout.log_probs[1:3, columns] = math.nan, math.inf
        return make_targets(agent, rollout, features)

    monkeypatch.setattr(script, "make_targets", poisoned)


def test_skips_are_counted_logged_and_said(script, monkeypatch, capsys):
    poison_batches(script, monkeypatch, 0)
    assert train(script, total_timesteps=1)["skipped_minibatches"] == 2  # one in each epoch
    counts = [
        logged(f"error/log_ratio_{tag}")
        for tag in ("nan_or_inf", "nan_samples", "inf_samples", "nan_count")
    ]
    assert counts == [[1], [2], [4], [6]]
    assert math.isfinite(logged("train/policy_loss")[0])
    assert "skipping minibatches" in capsys.readouterr().err


def test_training_stops_when_whole_updates_keep_failing(script, monkeypatch, capsys):
    poison_batches(script, monkeypatch, slice(None))
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    assert command_line(script, *tiny_flags(), "--total-timesteps", 1000) == 1
    assert "three updates in a row" in capsys.readouterr().err
    assert checkpoint()["counters"]["global_step"] == 0


@pytest.mark.parametrize("quirk", ["nan_reward", "inf_observation"])
def test_a_non_finite_environment_stops_the_run_and_keeps_the_checkpoint(
    script, quirk, monkeypatch, capsys
):
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    assert (
        command_line(
            script,
            *tiny_flags(),
            "--env-id",
            "Toy-v0",
            "--env-kwargs",
            f'{{"quirk": "{quirk}", "length": 99}}',
        )
        == 1
    )
    assert re.search(
        rf"environment \d: {quirk[4:]}(\[1\])? is {quirk[:3]}", capsys.readouterr().err
    )
    assert checkpoint()["counters"]["global_step"] == 64
    assert checkpoint()["agent"]["observation_encoder.parts.0.stats.mean"].isfinite().all()
