"""Ways to drive any of the three scripts from a test."""

import dataclasses
import importlib.util
import itertools
import os
import re
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch
import toy_envs  # noqa: F401
import wild_envs  # noqa: F401
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import benchmark.envs  # noqa: F401
import distppo_categorical as categorical
import distppo_quantile as quantile
import recurrent_ppo_modes as modes

ROOT = Path(__file__).resolve().parent.parent
ALL, DISTRIBUTIONAL = (quantile, categorical, modes), (quantile, categorical)
CLIP_MODES = ("per_quantile", "mean_only", "mean_and_variance")
FIXTURES = ROOT / "tests" / "checkpoints"
TINY = dict(
    num_envs=4, num_steps=16, hidden_size=16, num_minibatches=2, update_epochs=2, device="cpu"
)
CHILD_ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
    "OMP_NUM_THREADS": "1",
}
VARIED_RUNS = [
    (
        quantile,
        dict(
            env_id="BothEndsBox-v0",
            cvar_limit=0.0,
            cvar_alpha=1.0,
            vf_clip_mode="mean_and_variance",
        ),
    ),
    (
        quantile,
        dict(env_id="Corner-v0", env_kwargs={"beside": True}, core="none", num_minibatches=8),
    ),
    (categorical, dict(env_id="Masked-v0", vf_clip_mode="per_quantile", observe_reward=True)),
    *(
        (
            modes,
            dict(
                env_id="Toy-v0",
                core=core,
                recurrent_mode="truncated",
                bptt_steps=5,
                burn_in_steps=2,
            ),
        )
        for core in ("gru", "lru", "attention")
    ),
    (modes, dict(env_id="Toy-v0", recurrent_mode="truncated", bptt_steps=5, adaptive_bptt=True)),
]


def short_name(script):
    return script.__name__.split("_")[-1]


def train(script, **settings):
    """Two updates, into the folder `run` unless the settings say otherwise."""
    return script.train(
        script.Args(**TINY | dict(total_timesteps=100, eval_episodes=4, run_dir="run") | settings)
    )


def command_line(script, *flags):
    """Call main() in this process, and return the exit status."""
    with mock.patch.object(sys, "argv", [script.__file__, *map(str, flags)]):
        try:
            script.main()
        except SystemExit as stop:
            return stop.code
    return 0


def tiny_flags(run_dir="run"):
    flags = [
        word for name, value in TINY.items() for word in ("--" + name.replace("_", "-"), str(value))
    ]
    return [*flags, "--total-timesteps", "100", "--eval-episodes", "4", "--run-dir", str(run_dir)]


def fresh_agent(script, **settings):
    args = script.Args(**{"device": "cpu"} | settings)
    torch.manual_seed(args.seed)
    return script.make_agent(args, script.read_task(args))


def make_agent(script, **settings):
    """A small agent whose every layer matters: the heads of a fresh one are nearly zero."""
    agent = fresh_agent(script, **TINY | settings)
    perturb(agent, 0.1)
    return agent


def perturb(module, size):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += size * torch.randn_like(parameter)


def rollouts(script, agent, count=1, evaluating=False):
    """Each as a pair: the rollout, and the features of the step that would come next."""
    args = agent.args
    with closing(script.make_envs(args, args.num_envs)) as envs:
        collector = agent.Collector(agent, args.num_envs, 0, evaluating)
        collector.reset(envs)
        return [
            (collector.collect(envs, args.num_steps), collector.next_features())
            for _ in range(count)
        ]


def play(script, agent, **options):
    return rollouts(script, agent, **options)[0][0]


def make_batch(script, agent, rollout, next_features):
    """The rollout and its targets in one object, which serves as either."""
    targets, _ = script.make_targets(agent, rollout, next_features)
    fields = vars(rollout) | vars(targets)
    return dataclasses.make_dataclass("Batch", fields)(**fields)


def prepared(script, **settings):
    """An agent, and the batch of its second rollout, which starts in mid-episode."""
    agent = make_agent(script, **settings)
    _, batch = (make_batch(script, agent, *pair) for pair in rollouts(script, agent, 2))
    return agent, batch


def update(script, agent, optimizer, batch):
    return script.update(agent, optimizer, batch, batch)


def loss_of(script, agent, batch):
    """The loss, the log-ratios and the logs of a whole batch."""
    loss, log_ratio, logs = script.ppo_loss(agent, batch, batch)
    return loss, log_ratio, {name: float(x) for name, x in logs.items()}


def means(agent, features):
    predicted = agent.predict(torch.as_tensor(features))
    return (predicted[0] * predicted[1]).sum(-1) if isinstance(predicted, tuple) else predicted


def fit_returns(agent, mean, std):
    agent.return_stats.update(torch.tensor([mean - std, mean + std]))


def adam(agent):
    return torch.optim.Adam(agent.parameters(), 1e-3, fused=True)


def folder_content(folder="run"):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != ".running"
    }


def gradient(loss, module):
    parts = torch.autograd.grad(
        loss, list(module.parameters()), retain_graph=True, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])


def checkpoint(run_dir="run"):
    return torch.load(Path(run_dir) / "checkpoint.pt", weights_only=True)


def weights(run_dir="run"):
    return torch.cat(
        [
            x.flatten()
            for name, x in checkpoint(run_dir)["agent"].items()
            if not re.search("stats|_extra", name)
        ]
    )


def events(run_dir="run"):
    """TensorBoard reads files in the order of their names, which within one second would put number
    10 before 9.
    """
    for path in list(Path(run_dir).glob("events.out.*")):
        path.rename(path.with_suffix(f".{int(path.suffix[1:]):06}"))
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def logged(tag, run_dir="run"):
    return [event.value for event in events(run_dir).Scalars(tag)]


COPIES = itertools.count()


def edited(script, *edits):
    """A copy of a script, imported from the working folder, with each (old, new) replaced at its
    one place.
    """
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
