"""NaN and infinity never reach the weights, the optimiser, the statistics or the checkpoint."""

import copy
import math

import pytest
import torch
from support import adam, checkpoint, command_line, first_state, gradient, logged, prepared, tiny_flags, train, update


@pytest.mark.parametrize(
    ("field", "poison"),
    [
        ("old_log_probs", math.nan),
        ("old_log_probs", math.inf),  # a ratio of 0: the loss alone would look fine
        ("old_log_probs", -math.inf),
        ("advantages", math.inf),
        ("targets", math.nan),
        ("inputs", math.nan),
        ("gradient", math.inf),
    ],
)
def test_a_poisoned_minibatch_changes_nothing(script, field, poison):
    agent, rollout, batch = prepared(script, num_minibatches=1, clip_range_vf=0.2)
    optimizer = adam(agent)
    update(script, agent, optimizer, batch, rollout)
    before = copy.deepcopy((list(agent.parameters()), optimizer.state_dict()["state"]))
    batch = script.Batch(*(x.clone() for x in batch))
    if field == "gradient":
        agent.actor[0].bias.register_hook(lambda grad: grad * poison)
    else:
        getattr(batch, field)[3, batch.real[3].argmax()] = poison
    assert all(record["skipped"] for record in update(script, agent, optimizer, batch, rollout))
    torch.testing.assert_close((list(agent.parameters()), optimizer.state_dict()["state"]), before, atol=0, rtol=0)


@pytest.mark.parametrize("max_norm", [1e-3, 1e3])
def test_a_sound_minibatch_steps_with_the_clipped_gradient(script, max_norm):
    agent, rollout, batch = prepared(script, max_grad_norm=max_norm)
    optimizer, (loss, terms) = adam(agent), script.ppo_loss(agent, batch, first_state(rollout))
    plain, core = gradient(loss, agent), gradient(loss, agent.core)
    record = script.gradient_step(agent, optimizer, loss, terms["log_ratio"])
    momentum = torch.cat([optimizer.state[p]["exp_avg"].flatten() for p in agent.parameters()])
    torch.testing.assert_close(momentum, 0.1 * plain * min(1, max_norm / plain.norm()), atol=1e-10, rtol=1e-4)
    torch.testing.assert_close([record["norm"], record["core_norm"]], [plain.norm(), core.norm()])


def poison_batches(script, monkeypatch, columns):
    make_batch = script.make_batch

    def poisoned(*args):
        batch, logs = make_batch(*args)
        batch.old_log_probs[0, columns], batch.old_log_probs[1:3, columns] = math.nan, math.inf
        return batch, logs

    monkeypatch.setattr(script, "make_batch", poisoned)


def test_skips_are_counted_logged_and_said(script, monkeypatch, capsys):
    poison_batches(script, monkeypatch, 0)
    assert train(script, total_timesteps=1)["skipped_minibatches"] == 2  # one in each epoch
    counts = [logged(f"error/log_ratio_{tag}") for tag in ("nan_or_inf", "nan_samples", "inf_samples", "nan_count")]
    assert counts == [[1], [2], [4], [6]]
    assert math.isfinite(logged("train/policy_loss")[0])
    assert "skipped 2 minibatches" in capsys.readouterr().err


def test_training_stops_when_whole_updates_keep_failing(script, monkeypatch, capsys):
    poison_batches(script, monkeypatch, slice(None))
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    assert command_line(script, *tiny_flags(), "--total-timesteps", 1000) == 1
    assert "three updates in a row" in capsys.readouterr().err
    assert checkpoint()["counters"]["global_step"] == 0


@pytest.mark.parametrize("quirk", ["nan_reward", "inf_observation"])
def test_a_non_finite_environment_stops_the_run_and_keeps_the_checkpoint(script, quirk, monkeypatch, capsys):
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", 0)
    assert (
        command_line(
            script, *tiny_flags(), "--env-id", "Toy-v0", "--env-kwargs", f'{{"quirk": "{quirk}", "length": 99}}'
        )
        == 1
    )
    culprit = 1 - script.seed_everything(1, 1, 0) % 2  # the first environment with an odd seed
    assert f"environment {culprit} gave a non-finite {quirk[4:]} at its step 30" in capsys.readouterr().err
    assert checkpoint()["counters"]["global_step"] == 64
    assert checkpoint()["agent"]["observation_stats._extra_state"]["mean"].isfinite().all()
