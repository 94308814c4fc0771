"""Each core's fast sequence form against its plain step."""

import pytest
import torch
from support import modes, perturb

every_core = pytest.mark.parametrize("make", modes.CORES.values(), ids=modes.CORES)


def step_loop(step, x, state, reset):
    outputs = []
    for x_t, reset_t in zip(x, reset[..., None], strict=True):
        output, state = step(x_t, state)
        outputs.append(output * (1 - reset_t))
        state = state * (1 - reset_t)
    return torch.stack(outputs), state


def random_inputs(core, steps=23):
    x, state = (
        torch.randn(steps, 3, 8, requires_grad=True),
        torch.randn(3, core.state_size, requires_grad=True),
    )
    return x, state, (torch.rand(steps, 3) < 0.15).float()


def assert_same_outputs_and_gradients(first, second, leaves):
    directions = [torch.randn_like(part) for part in first]
    gradients = []
    for result in (first, second):
        torch.autograd.backward(result, directions)
        gradients.append([leaf.grad for leaf in leaves])
        for leaf in leaves:
            leaf.grad = None
    torch.testing.assert_close(first, second, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@every_core
def test_a_sequence_equals_a_step_loop_with_resets(make):
    core = make(8, 16)
    perturb(core, 0.2)
    x, state, reset = random_inputs(core)
    leaves = [x, state, *core.parameters()]
    assert_same_outputs_and_gradients(
        core(x, state, reset), step_loop(core.step, x, state, reset), leaves
    )


def test_the_lstm_step_is_the_textbook_one(script):
    core, x, h, c = script.LSTMCore(8, 16), *torch.randn(3, 5, 8)
    w_x, w_h, b_x, b_h = core.parameters()
    i, f, g, o = (x @ w_x[:, :8].T + h @ w_h.T + b_x + b_h).chunk(4, -1)
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    torch.testing.assert_close(
        core.step(x, torch.cat([h, c], -1))[1], torch.cat([o.sigmoid() * new_c.tanh(), new_c], -1)
    )


@every_core
def test_a_reset_leaves_exactly_nothing_forwards_or_backwards(make):
    core, reset = make(8, 16), (torch.arange(10) == 4).float()[:, None].expand(10, 3)
    x, state, _ = random_inputs(core, 10)
    assert not core(100 * x[:5], 100 * state, reset[:5])[1].any()
    core(x, state, reset)[0][5:].sum().backward()
    assert x.grad.flatten(1).any(1).tolist() == [False] * 5 + [True] * 5
    assert not state.grad.any()


@every_core
def test_checkpointed_gradients_equal_plain_ones(make):
    core = make(8, 16)
    x, state, reset = random_inputs(core)
    leaves = [x, state, *core.parameters()]
    assert_same_outputs_and_gradients(
        modes.run_checkpointed(core, x, state, reset), core(x, state, reset), leaves
    )


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 5000])
def test_the_scan_equals_a_loop(steps):
    a, b, state = 1 - 0.01 * torch.rand(steps, 4), 0.1 * torch.randn(steps, 4), torch.randn(4)
    a[1000::1700] = 0
    h, expected = state.double(), []
    for a_t, b_t in zip(a.double(), b.double(), strict=True):
        expected.append(h := a_t * h + b_t)
    torch.testing.assert_close(
        modes.linear_scan(a, b, state), torch.stack(expected).float(), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("length", [1, 2, 3, 6, 7])
def test_the_scans_gradient_is_that_of_finite_differences(length, dtype):
    torch.manual_seed(length)
    a, state = (
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(length, 1, 3), (2, 3)]
    )
    b = torch.randn(length, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(modes.linear_scan, (a, b, state))


def test_attention_equals_its_steps_across_chunks_and_stays_bounded_in_a_long_episode():
    core = modes.AttentionCore(8, 16)
    x, state, reset = torch.randn(3000, 2, 8), torch.zeros(2, core.state_size), torch.zeros(3000, 2)
    reset[[127, 128, 700], 0] = 1
    with torch.no_grad():
        found, expected = core(x.abs(), state, reset), step_loop(core.step, x.abs(), state, reset)
        earlier = core(x[:2000].abs(), state, reset[:2000])[1]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    assert found[1][:, -1].tolist() == [2299, 3000]
    # Without forgetting, it would be 1.5 times.
    assert found[1][1, :-1].norm() < 1.1 * earlier[1, :-1].norm()


def test_the_clock_tells_128_steps_apart():
    core = modes.AttentionCore(8, 16)
    clocks = core.project(torch.zeros(128, 8), 500 + torch.arange(128.0)[:, None])[1][
        :, : core.CLOCK
    ]
    torch.testing.assert_close(clocks @ clocks.T, torch.eye(128), atol=1e-3, rtol=0)


def test_the_oscillators_tell_how_long_ago_something_came():
    """Their answers to one input, 1 to 20 steps later, are nearly orthogonal.

    Decay alone would keep them parallel.
    """
    core = modes.LRUCore(64, 64)
    core.write.weight.data.fill_(1)
    state, states = core.step(torch.ones(1, 64), torch.zeros(1, core.state_size))[1], []
    for _ in range(20):
        state = core.step(torch.zeros(1, 64), state)[1]
        states.append(torch.nn.functional.normalize(state[:, : -core.gated.state_size]))
    assert (torch.cat(states) @ torch.cat(states).T - torch.eye(20)).abs().max() < 0.3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_reset_is_exact_in_any_precision_and_for_any_weights(script, dtype):
    core = script.LSTMCore(8, 16)
    perturb(core, 3)
    x, state, reset = (
        50 * torch.randn(3, 2, 8),
        torch.randn(2, 16),
        torch.tensor([[0.0, 0], [0, 0], [1, 0]]),
    )
    with torch.backends.mkldnn.flags(enabled=False):
        _, state = core.to(dtype)(x.to(dtype), state.to(dtype), reset)
    assert state.isfinite().all() and state.any(-1).tolist() == [False, True]
