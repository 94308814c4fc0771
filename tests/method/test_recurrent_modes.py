"""How far back the gradient reaches in each mode, and from which state each window starts."""

from operator import itemgetter

import pytest
import torch
from support import (
    adam,
    checkpoint,
    gradient,
    logged,
    modes,
    perturb,
    prepared,
    train,
    update,
    weights,
)

CORES = ["lstm", "gru", "ssm", "lru"]
# With 16 steps, the last truncated window has one step.
MODES = {"cached": 1, "truncated": 5, "full": 16}


def prepared_in_mode(mode, length=7, **settings):
    window = {"bptt_steps": 5} if mode == "truncated" else {}
    return prepared(
        modes,
        env_id="Toy-v0",
        env_kwargs={"length": length},
        recurrent_mode=mode,
        **window,
        **settings,
    )


def all_windows(length):
    return torch.cartesian_prod(torch.arange(0, 16, length), torch.arange(4))


def features_by_window(agent, batch):
    length = modes.window_length(agent)
    cut = modes.map_fields(lambda x: modes.cut_windows(x, all_windows(length), length), batch)
    return agent.replay(cut)  # [length, windows, H]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(
    ("mode", "length", "earliest"),
    [
        ("cached", 99, 13),
        ("truncated", 99, 10),
        ("full", 99, 0),
        ("full", 19, 4),
        ("truncated", 27, 12),
    ],
)
def test_the_gradient_reaches_exactly_as_far_as_the_mode_says(core, mode, length, earliest):
    """From step 13 of the second rollout.

    Episodes of 19 and 27 steps have successors that start at steps 4 and 12.
    """
    agent, batch = prepared_in_mode(mode, length, core=core)
    inputs, (window, offset) = batch.context.requires_grad_(), divmod(13, MODES[mode])
    features_by_window(agent, batch)[offset, 4 * window].sum().backward()
    assert inputs.grad[:, 0].any(-1).tolist() == [earliest <= t <= 13 for t in range(16)]
    assert not inputs.grad[:, 1:].any()


def step_loop_loss(agent, batch, length):
    """PPO's loss, one step at a time, taking the stored state without gradient at each window's
    start.
    """
    total = 0
    for t in range(16):
        if t % length == 0:
            state = batch.state[t]
        features, state = agent.step([x[t] for x in batch.observation], batch.context[t], state)
        state = state * batch.valid[t, :, None]
        policy = torch.distributions.Categorical(logits=agent.actor(features))
        ratio = (policy.log_prob(batch.actions[t, :, 0]) - batch.log_probs[t]).exp()
        surrogate = torch.min(
            ratio * batch.advantages[t], ratio.clamp(0.8, 1.2) * batch.advantages[t]
        )
        errors = (agent.critics(features) - batch.returns[t, :, None]).square().mean(-1)
        bonus = 0.1 * policy.entropy() + 0.01 * policy.logits.mean(-1)  # and the barrier
        total += (-surrogate - bonus + 0.5 * errors) @ batch.valid[t].float()
    return total / batch.valid.sum()


@pytest.mark.parametrize("core", [*CORES, "none"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_loss_and_gradient_equal_a_step_loop(core, mode, checkpointing, monkeypatch):
    settings = dict(
        num_minibatches=1,
        update_epochs=1,
        ent_coef=0.1,
        vf_coef=0.5,
        gradient_checkpointing=checkpointing,
    )
    agent, batch = prepared_in_mode(mode, core=core, **settings)
    perturb(agent, 0.05)
    expected, losses = step_loop_loss(agent, batch, MODES[mode]), []
    monkeypatch.setattr(
        modes,
        "gradient_step",
        lambda agent, optimizer, loss, _: losses.append(loss) or {"replay_error": 0},
    )
    update(modes, agent, None, batch)
    losses[0].backward()
    torch.testing.assert_close(losses, [expected])
    torch.testing.assert_close(
        torch.cat([p.grad.flatten() for p in agent.parameters()]), gradient(expected, agent)
    )


@pytest.mark.parametrize("core", [*CORES, "none"])
@pytest.mark.parametrize(
    ("mode", "burn_in"),
    [("cached", 0), ("cached", 3), ("truncated", 0), ("truncated", 7), ("full", 0)],
)
def test_the_replay_invariant(core, mode, burn_in):
    agent, batch = prepared_in_mode(mode, core=core, burn_in_steps=burn_in, num_minibatches=1)
    assert update(modes, agent, adam(agent), batch)["train/replay_error"] < 1e-4


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("count", [3, 99])
def test_burn_in_gives_the_state_of_a_replay_under_the_new_weights(core, count):
    agent, batch = prepared_in_mode("truncated", 19, core=core)
    perturb(agent, 0.1)
    states = modes.burn_in(agent, batch, all_windows(5), count).unflatten(0, (4, 4))
    assert torch.equal(states[0], batch.state[0]) and not states.requires_grad
    for start, state in zip((5, 10, 15), states[1:], strict=True):
        span = modes.map_fields(itemgetter(slice(max(0, start - count), start)), batch)
        x = agent.encode(span.observation, span.context.flatten(0, 1)).unflatten(
            0, span.valid.shape
        )
        torch.testing.assert_close(state, agent.core(x, span.state[0], (~span.valid).float())[1])
        assert not torch.allclose(state, batch.state[start], atol=1e-3)


def test_the_update_starts_each_window_from_its_burnt_in_state(monkeypatch):
    agent, batch = prepared_in_mode(
        "truncated", 99, burn_in_steps=3, num_minibatches=1, update_epochs=1
    )
    perturb(agent, 0.1)
    expected, ppo_loss, states = modes.burn_in(agent, batch, all_windows(5), 3), modes.ppo_loss, []
    monkeypatch.setattr(
        modes, "ppo_loss", lambda *args: states.append(args[1].state[0]) or ppo_loss(*args)
    )
    update(modes, agent, adam(agent), batch)
    torch.testing.assert_close(states[0].sort(0).values, expected.sort(0).values)


@pytest.mark.parametrize(("mode", "window"), [("cached", 1), ("full", 16), ("full", 1000)])
def test_cached_and_full_are_the_two_ends_of_truncated(mode, window):
    train(modes, recurrent_mode=mode)
    train(modes, recurrent_mode="truncated", bptt_steps=window, run_dir="truncated")
    assert torch.equal(weights(), weights("truncated"))
    assert set(logged("train/bptt_steps")) == {min(window, 16)}


@pytest.mark.parametrize("mode", MODES)
def test_two_environments_with_eight_minibatches(mode):
    train(modes, recurrent_mode=mode, num_envs=2, num_minibatches=8, update_epochs=1)
    assert set(logged("train/minibatches")) == {8 if mode == "cached" else 2}
    assert weights().isfinite().all()


@pytest.mark.parametrize(("keep_bias", "grows"), [(4.0, True), (-9.0, False)])
def test_the_window_grows_for_a_core_that_remembers_and_shrinks_for_one_that_forgets(
    keep_bias, grows
):
    agent, batch = prepared_in_mode("truncated", 99, core="ssm", adaptive_bptt=True, num_envs=64)
    agent.core.keep.weight.data.zero_()
    agent.core.keep.bias.data.fill_(keep_bias)
    batch.state = 3 * torch.randn_like(batch.state)
    for _ in range(30):
        modes.adapt_window(agent, batch)
    assert modes.window_length(agent) == (16 if grows else 1)


def test_an_adaptive_window_is_logged_saved_and_resumed():
    train(modes, recurrent_mode="truncated", bptt_steps=3, adaptive_bptt=True, total_timesteps=400)
    lengths, saved = logged("train/bptt_steps"), checkpoint()["facts"]["bptt_steps"]
    assert lengths[0] == 3 != saved
    modes.train(modes.saved_args("run", resume=True, total_timesteps=600))
    assert logged("train/bptt_steps")[len(lengths)] == saved


@pytest.mark.parametrize(
    ("core", "low", "high"), [("lstm", 0.9, 1), ("ssm", 0.9, 1), ("none", -0.2, 0.2)]
)
def test_a_short_delay_is_learned_only_with_memory(core, low, high):
    settings = dict(num_envs=32, total_timesteps=15_000, learning_rate=0.01, eval_episodes=400)
    assert (
        low
        <= train(modes, env_id="DelayedCue-v0", env_kwargs={"delay": 3}, core=core, **settings)[
            "eval"
        ]["mean"]
        <= high
    )
