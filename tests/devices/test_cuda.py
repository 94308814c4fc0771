"""A real GPU, against the CPU. Skipped where there is none."""

import copy

import pytest
import torch
from support import (
    ALL,
    VARIED_RUNS,
    categorical,
    logged,
    modes,
    perturb,
    quantile,
    train,
    weights,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MORE_RUNS = [
    *((script, dict(env_id="Pendulum-v1")) for script in ALL),
    (quantile, dict(env_id="Toy-v0", async_envs=True, eval_every=40)),
    (
        categorical,
        dict(env_id="Venture-v0", cvar_frontier=True, cvar_alpha=0.5, total_timesteps=300),
    ),
    (modes, dict(env_id="Toy-v0", gradient_checkpointing=True)),
    (modes, dict(env_id="Corner-v0", core="ssm", recurrent_mode="cached")),
]


@pytest.mark.parametrize(("script", "settings"), VARIED_RUNS + MORE_RUNS)
def test_learning_replays_what_was_played(script, settings):
    summary = train(script, **settings, clip_range_vf=0.2, device="cuda")
    assert summary["skipped_minibatches"] == 0 and len(summary["eval"]["returns"]) == 4
    assert max(logged("train/replay_error")) < 1e-4


@pytest.mark.parametrize("make", modes.CORES.values(), ids=modes.CORES)
def test_a_core_gives_the_cpus_outputs_and_gradients(make, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    core = make(8, 16)
    perturb(core, 0.2)
    x, state = (
        torch.randn(23, 3, 8, requires_grad=True),
        torch.randn(3, core.state_size, requires_grad=True),
    )
    reset = (torch.rand(23, 3) < 0.15).float()
    reset[-1, 0] = 1
    results = []
    for device in ("cpu", "cuda"):
        there = copy.deepcopy(core).to(device)
        outputs, last = there(x.to(device), state.to(device), reset.to(device))
        assert not last[0].any()
        gradients = torch.autograd.grad(outputs.square().sum(), [x, state, *there.parameters()])
        results.append([part.cpu() for part in (outputs, last, *gradients)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("script", [quantile, modes])
def test_a_seed_repeats_a_run(script):
    for name in "ab":
        train(script, env_id="Pendulum-v1", device="cuda", run_dir=name)
    assert torch.equal(weights("a"), weights("b"))


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_run_resumes_on_either_device(script, first, second, capsys):
    steps = train(script, device=first)["global_step"]
    summary = script.train(
        script.saved_args("run", resume=True, total_timesteps=300, device=second)
    )
    assert summary["global_step"] > steps and summary["skipped_minibatches"] == 0
    assert "afresh" not in capsys.readouterr().err


def test_a_policy_from_a_gpu_evaluates_the_same_on_the_cpu(script):
    on_gpu = train(script, device="cuda", eval_greedy=True)["eval"]
    on_cpu = script.train(script.saved_args("run", eval_only=True, device="cpu"))["eval"]
    assert on_cpu["predicted_mean"] == pytest.approx(on_gpu["predicted_mean"], rel=1e-4)
