"""What a release stored opens whole. The files in tests/checkpoints are never rewritten."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import (
    ALL,
    FIXTURES,
    categorical,
    checkpoint,
    command_line,
    folder_content,
    logged,
    modes,
    quantile,
)

FORMATS = {f"format_{version}": version for version in range(1, quantile.FORMAT_VERSION + 1)} | {
    "5e3fa94": 2
}
MINIMAL = {"quantile": quantile, "categorical": categorical, "modes": modes, "cvar": quantile}
NATIVE = ("CartPole-v1", "benchmark.envs:Hedge-v0", "benchmark.envs:Machine-v0")
every_fixture = pytest.mark.parametrize(
    ("script", "folder"),
    [pytest.param(s, folder, id=f"{s.__name__}-{folder}") for s in ALL for folder in FORMATS],
)


def assert_evaluates_as_recorded(script, monkeypatch):
    """With the random numbers and the form of the task that the recording had."""
    recorded = json.loads(Path("run/eval.json").read_text())
    saved = checkpoint()
    native = saved["args"]["env_id"] in NATIVE and saved["format_version"] < 7
    rngs = []

    def sample(actions, outputs, greedy):
        if isinstance(actions, script.BoxActions):
            noise = torch.tensor(rngs[-1].standard_normal(outputs.shape, np.float32))
            return outputs + actions.distribution(outputs).scale * noise
        noisy = outputs + torch.tensor(rngs[-1].gumbel(size=outputs.shape))
        return torch.stack([part.argmax(-1) for part in noisy.split(actions.sizes, -1)], -1)

    def reset(collector, envs, original=script.Collector.reset):
        rngs.append(np.random.default_rng(collector.seed + envs.num_envs))
        original(collector, envs)

    with monkeypatch.context() as patch:
        if saved["format_version"] < 6:
            patch.setattr(script.Collector, "reset", reset)
            patch.setattr(script.BoxActions, "sample", sample)
            patch.setattr(script.DiscreteActions, "sample", sample)
        result = script.train(script.saved_args("run", eval_only=True, native_envs=native))["eval"]
    # Continuous actions round by machine.
    assert result["returns"] == pytest.approx(recorded["returns"], rel=1e-4)
    assert result["predicted_mean"] == pytest.approx(recorded["predicted_mean"], rel=1e-4)


def test_an_old_run_under_clip_action_keeps_its_unscaled_actions(monkeypatch):
    shutil.copytree(FIXTURES / "format_5/distppo_quantile_clip_action", "run")
    assert_evaluates_as_recorded(quantile, monkeypatch)


def test_an_old_run_on_an_image_that_is_padded_today_acts_as_it_did_and_resumes(monkeypatch):
    shutil.copytree(FIXTURES / "format_6/distppo_quantile_image", "run")
    assert_evaluates_as_recorded(quantile, monkeypatch)
    summary = quantile.train(quantile.saved_args("run", resume=True, total_timesteps=200))
    assert quantile.train(quantile.saved_args("run", eval_only=True))["eval"] == summary["eval"]


@pytest.mark.parametrize("kind", ["short", "long"])
@pytest.mark.usefixtures("brief_selection")
def test_an_old_limit_keeps_the_inputs_and_the_noise_that_its_episodes_gave_it(kind, monkeypatch):
    shutil.copytree(FIXTURES / f"format_6/distppo_quantile_{kind}_limit", "run")
    assert_evaluates_as_recorded(quantile, monkeypatch)
    quantile.train(quantile.saved_args("run", resume=True))  # which writes today's format
    assert_evaluates_as_recorded(quantile, monkeypatch)


@every_fixture
@pytest.mark.usefixtures("brief_selection")
def test_a_checkpoint_acts_as_it_did_and_resumes(script, folder, monkeypatch):
    shutil.copytree(FIXTURES / folder / script.__name__, "run")
    saved = checkpoint()
    assert saved["format_version"] == FORMATS[folder]
    assert_evaluates_as_recorded(script, monkeypatch)
    brief = dict(
        eval_only=True, eval_greedy=True, eval_episodes=2, eval_env_kwargs={"max_episode_steps": 15}
    )
    greedy = script.train(script.saved_args("run", **brief))["eval"]

    # Which has nothing to train, and writes today's format.
    script.train(script.saved_args("run", resume=True))
    converted = checkpoint()
    assert converted["format_version"] == script.FORMAT_VERSION
    assert script.train(script.saved_args("run", **brief))["eval"] == greedy
    assert saved["counters"].items() <= converted["counters"].items()
    unchanged = saved["args"].keys() - {
        "run_dir",
        "resume",
        "device",
        "gae_lambda",
        "bootstrap_truncation",
        "env_wrappers",
        "log_info",
    }
    assert all(converted["args"][name] == saved["args"][name] for name in unchanged)
    if "threshold" in (saved.get("controller") or ()):
        assert (
            saved["controller"].items() <= converted["agent"]["_extra_state"]["constraint"].items()
        )
    for old, new in zip(
        *(x["optimizer"]["state"].values() for x in (saved, converted)), strict=True
    ):
        assert old["step"] == new["step"]
        assert old["exp_avg_sq"].sum().item() == pytest.approx(
            new["exp_avg_sq"].sum().item(), rel=1e-4
        )

    more = saved["counters"]["global_step"] + 100
    summary = script.train(
        script.saved_args("run", resume=True, total_timesteps=more, num_envs=16, eval_episodes=0)
    )
    assert summary["global_step"] >= more and max(logged("train/replay_error")) < 1e-3


@pytest.mark.usefixtures("brief_selection")
def test_an_old_run_keeps_its_defaults_and_its_activation(script):
    shutil.copytree(FIXTURES / "5e3fa94" / script.__name__, "run")
    saved = checkpoint()["args"]
    args = script.train(
        script.Args(resume=True, run_dir="run", total_timesteps=saved["total_timesteps"] + 100)
    )["args"]
    assert (args["encoder"], args["action_masks"], args["learning_rate"]) == (
        "mlp",
        False,
        saved["learning_rate"],
    )
    assert isinstance(script.load_policy("run").agent.actor[2], torch.nn.Tanh)


@pytest.mark.usefixtures("brief_selection")
def test_an_old_limit_resumes_with_one_pair_of_risk_parameters():
    shutil.copytree(FIXTURES / "5e3fa94/distppo_quantile", "run")
    steps = checkpoint()["counters"]["global_step"]
    quantile.train(quantile.saved_args("run", resume=True, total_timesteps=steps + 200))
    state = checkpoint()["agent"]["_extra_state"]
    assert not state["selection"]["returns"] and not state["constraint"]["others"]


def test_a_finer_selection_beside_an_old_checkpoint_holds():
    shutil.copytree(FIXTURES / "format_5/distppo_quantile", "run")
    survey = dict(attitudes=[[7.0, 3.0]], shares=[1.0], returns=[[20.0] * 9], wariness=1)
    Path("run/survey.json").write_text(
        json.dumps({checkpoint()["counters"]["global_step"]: {"survey": survey}})
    )
    assert quantile.load_policy("run").agent.selection.pairs == [[7, 3]]


def test_numpy_scalars_in_an_old_checkpoint_are_numbers():
    shutil.copytree(FIXTURES / "format_2/recurrent_ppo_modes", "run")
    torch.save(checkpoint() | {"recent_returns": [np.float64(0.125)]}, "run/checkpoint.pt")
    assert modes.train(modes.saved_args("run", resume=True))["train_return"] == 0.125


@pytest.mark.parametrize("name", MINIMAL)
def test_a_folder_of_the_former_minimal_scripts_opens(name, capsys):
    """greedy_steps.json has what the script itself computed over the first steps from seed 0."""
    script = MINIMAL[name]
    shutil.copytree(FIXTURES / "minimal" / name, "run")
    policy = script.load_policy("run", greedy=True)
    if name == "cvar":
        policy.collector.risk[0, :2] = policy.agent.selection.pairs[0]
    env, reward = gym.make(policy.agent.args.env_id), 0.0
    observation, _ = env.reset(seed=0)
    for expected in json.loads(Path("run/greedy_steps.json").read_text())["probabilities"]:
        observation, reward, *_ = env.step(policy.act(observation, reward))
        assert np.hstack(policy.probabilities()) == pytest.approx(expected, abs=1e-4)

    before = folder_content()
    assert command_line(script, "--eval-only", "--run-dir", "run") == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 4
    assert (
        command_line(script, "--resume", "--run-dir", "run") == 2
        and "--init-from" in capsys.readouterr().err
    )
    assert folder_content() == before
    args = script.saved_args(
        "run", init_from="run", learning_rate=1e-9, total_timesteps=1, eval_episodes=0
    )
    args.run_dir = "next"
    script.train(args)
    torch.testing.assert_close(
        checkpoint("next")["agent"]["actor.0.weight"], policy.agent.actor[0].weight.data
    )
