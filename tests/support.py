"""Ways to drive any of the three scripts from a test."""

import importlib.util
import itertools
import os
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch
import toy_envs  # noqa: F401
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import benchmark.envs  # noqa: F401
import distppo_categorical as categorical
import distppo_quantile as quantile
import minimal.categorical
import minimal.modes
import minimal.quantile
import recurrent_ppo_modes as modes

ROOT = Path(__file__).resolve().parent.parent
ALL, DISTRIBUTIONAL = (quantile, categorical, modes), (quantile, categorical)
SHORT = {quantile: minimal.quantile, categorical: minimal.categorical, modes: minimal.modes}
CLIP_MODES = ("per_quantile", "mean_only", "mean_and_variance")
TINY = dict(num_envs=4, num_steps=16, hidden_size=16, num_minibatches=2, update_epochs=2, device="cpu")
CHILD_ENV = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]), "OMP_NUM_THREADS": "1"}


def short_name(script):
    return script.__name__.split("_")[-1]


def train(script, **settings):
    """A very short run, into the folder `run` unless the settings say otherwise."""
    return script.train(script.Args(**TINY | dict(total_timesteps=150, eval_episodes=4, run_dir="run") | settings))


def command_line(script, *flags):
    """Call main() in this process, and return the exit status."""
    with mock.patch.object(sys, "argv", [script.__file__, *map(str, flags)]):
        try:
            script.main()
        except SystemExit as stop:
            return stop.code
    return 0


def tiny_flags(run_dir="run"):
    flags = [word for name, value in TINY.items() for word in ("--" + name.replace("_", "-"), str(value))]
    return [*flags, "--total-timesteps", "150", "--eval-episodes", "4", "--run-dir", str(run_dir)]


def make_agent(script, **settings):
    """An agent whose every layer matters: the heads of a fresh one are nearly zero."""
    agent = script.new_agent(script.Args(**TINY | settings))
    perturb(agent, 0.1)
    return agent


def perturb(module, size):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += size * torch.randn_like(parameter)


def rollouts(script, agent, count=1):
    args = agent.args
    with closing(script.Envs(agent, args.num_envs, 0, [])) as envs:
        player = script.Player(agent, args.num_envs, 0)
        return [script.collect_rollout(player, envs, args.num_steps) for _ in range(count)]


def make_batch(script, agent, rollout, constraint=None):
    return script.make_batch(agent, rollout, *(() if script is modes else (constraint,)))[0]


def first_state(rollout):
    return (rollout.states[0] if hasattr(rollout, "states") else rollout.first_state).clone()


def prepared(script, **settings):
    """An agent, its second rollout (which starts in mid-episode), and that rollout's batch."""
    agent = make_agent(script, **settings)
    earlier, rollout = rollouts(script, agent, 2)
    make_batch(script, agent, earlier)
    return agent, rollout, make_batch(script, agent, rollout)


def adam(agent):
    return torch.optim.Adam(agent.parameters(), 1e-3, fused=True)


def update(script, agent, optimizer, batch, rollout):
    if script is modes:
        return script.update(agent, optimizer, batch, rollout.states, script.window_length(agent.args))
    return script.update(agent, optimizer, batch, rollout.first_state)


def gradient(loss, module):
    parts = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def checkpoint(run_dir="run"):
    return torch.load(Path(run_dir) / "checkpoint.pt", weights_only=True)


def weights(run_dir="run"):
    return torch.cat([x.flatten() for x in checkpoint(run_dir)["agent"].values() if isinstance(x, torch.Tensor)])


def events(run_dir="run"):
    """TensorBoard reads files in the order of their names, which within one second would put number 10 before 9."""
    for path in list(Path(run_dir).glob("events.out.*")):
        path.rename(path.with_suffix(f".{int(path.suffix[1:]):06}"))
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def logged(tag, run_dir="run"):
    return [event.value for event in events(run_dir).Scalars(tag)]


COPIES = itertools.count()


def edited(script, *edits):
    """A copy of a script, imported from the working folder, with each (old, new) replaced at its one place."""
    source, name = Path(script.__file__).read_text(), f"copy_{next(COPIES)}"
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(f"{name}.py").write_text(source)
    return load_module(Path(f"{name}.py").resolve())


def load_module(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
