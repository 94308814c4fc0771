"""Environments, copies and callers that invite a wrong figure or a crash."""

import json
import math
import multiprocessing
import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs  # noqa: F401
import pytest
import torch
from support import TINY, command_line, edited, logged, make_agent, play, tiny_flags, train, weights

from distppo_tools import __main__ as tools


def test_an_end_above_the_recorder_is_an_episode(script):
    """Of every five episodes, four earn 2 and one earns 10."""
    settings = dict(env_id="Toy-v0", env_kwargs={"length": 10, "offset": 1, "scale": 0})
    result = train(script, **settings, env_wrappers="odd_envs:ending_early", eval_episodes=20)
    assert result["eval"]["mean"] == pytest.approx(3.6)


def test_a_wrapper_that_replaces_the_environment_loses_no_lives(script, monkeypatch):
    monkeypatch.setattr(script, "wrap_env", lambda env, args: gym.make("Scored-v0"))
    assert train(script)["eval"]["returns"] == [20] * 4


@pytest.mark.parametrize("shape", [(36, 36), (40, 40), (43, 37), (84, 84), (210, 160), (9, 12)])
def test_every_pixel_reaches_the_network(script, shape):
    encoder, images = script.ImageEncoder(shape), torch.rand(4, *shape, requires_grad=True)
    encoder(images).sum().backward()
    assert images.grad.any(0).all()


def test_the_last_corner_of_an_image_is_learned(script):
    settings = dict(total_timesteps=500, learning_rate=1e-3, eval_episodes=32, eval_greedy=True)
    assert train(script, env_id="LastCorner-v0", core="none", **settings)["eval"]["mean"] == 1


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("where", ["info", "observation", "method"])
@pytest.mark.parametrize("tensors", [False, True])
def test_masks_and_scores_of_a_vector_only_environment_are_read(script, native, where, tensors):
    """It fails on a forbidden action, pays 1 three times, and reports a score of 70."""
    kwargs = dict(where=where, tensors=tensors)
    summary = train(script, env_id="Batched-v0", env_kwargs=kwargs, native_envs=native)
    assert set(summary["eval"]["returns"]) == set(logged("charts/episodic_return")) == {70}


@pytest.mark.parametrize("steps", [1, 100])
def test_a_misspelt_key_is_refused_with_the_keys(script, steps, capsys):
    flags = ["--env-id", "Costly-v0", "--log-info", "cots", "--total-timesteps", steps]
    assert command_line(script, *tiny_flags(), *flags) == 2
    assert "['cost', 'parts.fuel']" in capsys.readouterr().err
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize("workers", [False, True])
def test_a_nested_number_is_logged_and_a_fraction_after_a_whole_number_is_kept(script, workers):
    """The cost is 0 in half of the environments, and 0.5 in the others."""
    settings = dict(env_id="Costly-v0", log_info=["cost", "parts.fuel"], async_envs=workers)
    result = train(script, **settings)["eval"]
    assert (result["info/cost"], result["final_info/parts.fuel"]) == (0.25, 7)


@pytest.mark.parametrize("workers", [False, True])
def test_a_callback_changes_the_task_that_is_trained_on(script, workers):
    class Raise(script.Callback):
        def on_update(self, run, logs):
            run.envs.set_attr("offset", 100)

    settings = dict(env_id="Toy-v0", env_kwargs={"length": 1, "scale": 0}, async_envs=workers)
    script.train(
        script.Args(**TINY, **settings, total_timesteps=64, run_dir="run"), None, [Raise()]
    )
    assert logged("charts/episodic_return") == [0, 100]


FLAGS = """\
    data: Path = Path("a")
    sizes: list[int] | None = None
    kind: Literal["x", "y"] | None = None
    cap: float = math.inf
    pair: tuple[int, Path] = (1, Path("p"))
    colour: Colour = Colour.RED
    inner: Inner = field(default_factory=Inner)
    tags: frozenset[str] = frozenset()
    seed: int = 1
"""
TYPES = """
import enum
from dataclasses import field
Colour = enum.Enum("Colour", "RED BLUE")
@dataclass
class Inner:
    place: Path = Path("i")
Logs = dict["""


@pytest.mark.parametrize(
    "flags",
    ["", "--data b --sizes 1 2 --kind y --cap 3 --pair 2 q --colour BLUE --inner.place j --tags t"],
)
def test_a_flag_of_any_type_is_parsed_saved_and_restored(script, flags, monkeypatch, capsys):
    copy = edited(script, ("    seed: int = 1\n", FLAGS), ("\nLogs = dict[", TYPES))
    seen, original = [], copy.make_optimizer
    monkeypatch.setattr(copy, "make_optimizer", lambda x: seen.append(x.args) or original(x))
    assert command_line(copy, *tiny_flags(), *flags.split()) == 0
    json.loads(Path("run/summary.json").read_text(), parse_constant=pytest.fail)
    assert command_line(copy, "--resume", "--run-dir", "run", "--total-timesteps", 200) == 0
    assert "changing --total-timesteps from 100.0 to 200.0\n" in capsys.readouterr().err
    names = ("data", "sizes", "kind", "cap", "pair", "colour", "inner", "tags")
    first, resumed = ([getattr(args, name) for name in names] for args in seen)
    assert first == resumed and first[3] == (3 if flags else math.inf)


def torch_state():
    backends = torch.backends
    precisions = backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv
    defaults = torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()
    return *defaults, [x.fp32_precision for x in precisions]


def with_odd_defaults(name, setup):
    script = sys.modules[name]
    exec(setup)
    before = torch_state()
    train(script, env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 9}, run_dir="odd")
    script.load_policy("odd").act(np.zeros(3))
    assert torch_state() == before


@pytest.mark.parametrize(
    "setup",
    [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('meta')",
        "torch.set_grad_enabled(False)",
        "torch.set_autocast_enabled('cpu', True)",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_the_callers_torch_has_no_say_and_stays_as_it_was(script, setup):
    train(script, env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 9})
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=with_odd_defaults, args=(script.__name__, setup))
    process.start()
    process.join()
    assert process.exitcode == 0 and torch.equal(weights(), weights("odd"))


def test_a_callback_may_export_and_set_cudnns_flags(script):
    def callback(step, logs):
        with torch.backends.cudnn.flags(enabled=False):
            programs.append(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))

    programs = []
    script.train(script.Args(**TINY, total_timesteps=1, eval_episodes=0), callback)
    assert len(programs) == 1


def test_a_simulator_that_starts_once_in_a_process_trains_and_evaluates_in_workers(script):
    summary = train(script, env_id="Once-v0", async_envs=True, num_envs=2, eval_every=64)
    assert summary["eval"]["lengths"] == [5] * 4


def test_a_wrapper_that_a_spawned_worker_cannot_import_is_refused_by_name(script, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "mine", gym.Wrapper, raising=False)
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    with pytest.raises(ValueError, match="in a worker process, --env-wrappers __main__:mine"):
        train(script, env_wrappers="__main__:mine", async_envs=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(env_id="Spaceless-v0"), "single_observation_space"),
        (dict(env_id="Spaceless-v0", native_envs=True), "single_observation_space"),
        (dict(env_id="SameStep-v0", native_envs=True), "autoreset_mode"),
        (dict(env_id="Pendulum-v1", native_envs=True), "vector entry point"),
        (dict(env_wrappers="toy_envs:doubled", native_envs=True), "takes no wrappers"),
        (dict(env_id="OnlyText-v0"), "cannot observe Dict"),
        (dict(env_id="OldStyle-v0"), r"reset must return \(observation, info\)"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_with_the_cause(script, settings, cause):
    with pytest.raises(ValueError, match=cause):
        train(script, **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("typo", "error"),
    [
        ("np.zeroes(3)", AttributeError),
        ("np.zeros(shap=3)", TypeError),
        ("import nump", ImportError),
    ],
)
def test_a_misspelt_name_in_a_constructor_keeps_its_traceback(script, typo, error):
    with pytest.raises(error):
        command_line(script, "--env-id", "Typo-v0", "--env-kwargs", json.dumps({"code": typo}))


def test_without_masks_their_method_is_not_called(script):
    assert train(script, env_id="Unaskable-v0", action_masks=False)["eval"]["lengths"] == [5] * 4


def test_too_many_quantiles_for_the_memory_are_refused_at_once(distributional, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**23, "SC_PAGE_SIZE": 4096}.get)
    size = "num_quantiles" if hasattr(distributional.Args, "num_quantiles") else "num_atoms"
    with pytest.raises(ValueError, match="GiB of memory"):
        distributional.train(distributional.Args(num_envs=16384, **{size: 4096}))


@pytest.mark.parametrize("number", [38, 37, 95])  # ENOSYS, ENOLCK, EOPNOTSUPP
def test_a_file_system_without_flock(script, number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    train(script)
    assert script.train(script.saved_args("run", resume=True, total_timesteps=200))["eval"]


@pytest.mark.parametrize(
    "folder", ["run", "run/best", "run/finished_*", "run/best without its copy"]
)
def test_no_part_of_a_changed_copys_run_is_opened_with_the_stock_code(script, folder, capsys):
    copy = edited(script, ("context], -1)).relu()", "context], -1)).tanh()"))
    train(copy, eval_every=64)
    copy.train(copy.saved_args("run", resume=True, total_timesteps=200))
    if "without" in folder:
        Path("run/best", copy.SOURCE.name).unlink()
    (path,) = Path().glob(folder.split()[0])
    assert command_line(tools, "export", path) == 2 and "--script" in capsys.readouterr().err
    with pytest.raises(ValueError, match="open it with that copy"):
        script.load_policy(path)
    assert isinstance(copy.load_policy(path).agent, copy.Agent)


def test_half_precision_sees_nearly_the_same_image_and_learns(script):
    full, half = (make_agent(script, env_id="Corner-v0", bfloat16_images=x) for x in (False, True))
    observation = play(script, full).observation
    seen = [agent.observation_encoder(observation) for agent in (full, half)]
    torch.testing.assert_close(*seen, atol=0.03, rtol=0)
    assert not torch.equal(*seen)
    settings = dict(total_timesteps=500, learning_rate=0.005, eval_greedy=True)
    assert train(script, env_id="Corner-v0", bfloat16_images=True, **settings)["eval"]["mean"] == 1
