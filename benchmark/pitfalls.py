"""Each pitfall's wrong form beside the right one: python -m benchmark.pitfalls [NAME]

A wrong form is a patch on a short script. docs/pitfalls.md tells what the figures mean.
"""

import io
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor

from benchmark.results import ROOT, add_to_suite, code_hash

Patch = tuple[str, str]  # the right text, which occurs once in the script, and what takes its place
Figures = dict[str, Any]


class Pitfall(NamedTuple):
    script: str
    wrong: Patch
    settings: dict[str, Any]
    shown: tuple[str, ...]  # the figures that tell the two forms apart, or that one might expect to
    stage: tuple[Patch, ...] = ()  # what both forms get, so that the fault has its chance


CUT_FIRST, CUT_LAST = "% of gradients cut, first minibatch", "% of gradients cut, last minibatch"
CARTPOLE = dict(num_envs=64, num_steps=16, total_timesteps=25_000, clip_range_vf=0.2)
NOISE = dict(env_id="benchmark.envs:Noise-v0", gamma=1.0, gae_lambda=0.8, num_envs=64, num_steps=8, num_minibatches=1)
CLIP = "clipped = new.clamp(old - args.clip_range_vf, old + args.clip_range_vf)"
VALUES = "torch.cat([critic(features) for critic in self.critics], dim=-1)"

PITFALLS = {
    "shared-anchor": Pitfall(
        "modes",
        ("    old = batch.old_predictions", "    old = batch.old_predictions.amin(-1, keepdim=True)"),
        CARTPOLE,
        (CUT_FIRST, "return"),
        ((VALUES, f"{VALUES} + 0.3 * (3 * features[..., :2].detach()).sin()"),),
    ),
    "first-only": Pitfall(
        "modes",
        (
            "        losses = torch.maximum(losses, (clipped - batch.targets[..., None]).square())",
            "        losses = losses.mean(-1, keepdim=True)\n"
            "        losses = torch.maximum(losses, (clipped[..., :1] - batch.targets[..., None]).square())",
        ),
        CARTPOLE,
        (CUT_FIRST, "return"),
    ),
    "raw-width": Pitfall(
        "modes",
        (
            f"        {CLIP}",
            "        width = args.clip_range_vf / float(agent.return_stats.std)\n"
            "        clipped = new.clamp(old - width, old + width)",
        ),
        CARTPOLE | dict(env_id="benchmark.envs:CartPoleCents-v0", total_timesteps=40_000),
        (CUT_LAST, "return"),
    ),
    "scalar-targets": Pitfall(
        "quantile",
        (
            "    returns = sr_lambda(rollout.rewards, draws, rollout.terminated, rollout.ended, args.gamma, "
            "args.gae_lambda)",
            "    returns = (values[:-1] + advantages)[..., None]",
        ),
        NOISE | dict(total_timesteps=50_000),
        ("predicted std",),
    ),
    "cached-states": Pitfall(
        "modes",
        (
            "        h, c = agent.lstm(x_t, (h, c))",
            "        h, c = agent.lstm(x_t, (h.detach(), c.detach()))",
        ),
        dict(env_id="benchmark.envs:FirstSign-v0", gae_lambda=0.8, num_envs=128, num_steps=23, num_minibatches=2)
        | dict(total_timesteps=100_000, eval_episodes=512),
        ("return",),
    ),
    "uniform-advantages": Pitfall(
        "modes",
        ("    if spread > 1e-6 * stats.std:", "    if True:"),
        dict(env_id="FrozenLake-v1", num_envs=32, num_steps=4, num_minibatches=1, total_timesteps=20_000)
        | dict(eval_episodes=128),
        ("minibatches with a NaN", "return"),
    ),
    "non-finite-ratio": Pitfall(
        "modes",
        ('            if torch.isfinite(loss + norm + terms["approx_kl"].sum()):', "            if True:"),
        CARTPOLE,
        ("minibatches with a NaN", "return"),
        (
            (
                "    skipped = 0\n",
                "    skipped = 0\n    batch.log_probs[0, 0] -= math.inf if agent.annealing == 1 else 0\n",
            ),
        ),
    ),
    "time-limit": Pitfall(
        "modes",
        (
            "    advantages = gae(rollout.rewards, values, rollout.terminated, rollout.ended, args.gamma, "
            "args.gae_lambda)",
            "    advantages = gae(rollout.rewards, values, rollout.ended, rollout.ended, args.gamma, args.gae_lambda)",
        ),
        dict(env_id="benchmark.envs:Endless-v0", gamma=0.9, num_steps=6, num_minibatches=1, total_timesteps=20_000),
        ("predicted mean", "return"),
    ),
    # No bug, but the price of the twins: the "wrong" form takes their mean instead of the lower one.
    "twins": Pitfall(
        "modes",
        ("agent.predict(features).amin(-1)", "agent.predict(features).mean(-1)"),
        NOISE | dict(total_timesteps=30_000),
        ("predicted mean", "twin gap, visited states", "twin gap, strange states"),
    ),
}


def patched(script: str, *patches: Patch) -> Any:
    path = ROOT / "minimal" / f"{script}.py"
    source = path.read_text("utf-8")
    for right, wrong in patches:
        if source.count(right) != 1:
            raise ValueError(f"{path.name} no longer has this once: {right}")
        source = source.replace(right, wrong)
    module = sys.modules["pitfall"] = ModuleType("pitfall")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def cut_share(args: Any, agent: Any, batch: Any, state: Tensor, ppo_loss: Any) -> float:
    """The share of the critics' predictions that the loss sends no gradient."""
    outputs: list[Tensor] = []
    hooks = [critic.register_forward_hook(lambda _, __, output: outputs.append(output)) for critic in agent.critics]
    gradients = torch.autograd.grad(ppo_loss(args, agent, batch, state)[0], outputs)
    for hook in hooks:
        hook.remove()
    return (torch.stack(gradients, 2)[batch.real] == 0).float().mean().item()


@torch.no_grad()
def predictions(module: Any, agent: Any) -> Figures:
    """At an episode's start; and the twins' gap along some episodes, and on inputs that no episode has."""
    player = module.Player(agent, gym.make_vec(agent.args.env_id, 16), 0)
    steps = [player.step() for _ in range(40)]
    inputs = torch.cat([step.inputs for step in steps])
    strange = agent.step(torch.randn_like(inputs), torch.zeros(len(inputs), player.state.shape[1]))[0]
    visited = torch.cat([step.features for step in steps])
    outputs = [agent.predict(features).reshape(len(features), 2, -1) for features in (visited, strange)]
    gaps = [x.mean(-1).diff().abs().mean().item() for x in outputs]
    first = agent.return_stats.mean + agent.return_stats.std * outputs[0][:16]
    figures = {"predicted mean": first.mean().item(), "predicted std": first.std(-1, correction=0).mean().item()}
    return figures | {"twin gap, visited states": gaps[0], "twin gap, strange states": gaps[1]}


def measure(pitfall: Pitfall, wrong: bool, seed: int, **changes: Any) -> Figures:
    """Train one form. If it crashes on its own NaNs, it has no return."""
    module = patched(pitfall.script, *pitfall.stage, *[pitfall.wrong] * wrong)
    ppo_loss = module.ppo_loss
    seen: dict[str, list[Any]] = defaultdict(list)

    def watched_loss(args: Any, agent: Any, batch: Any, state: Tensor) -> Any:
        count = args.update_epochs * args.num_minibatches
        place = {0: CUT_FIRST, count - 1: CUT_LAST}.get(len(seen["losses"]) % count, "")
        if place in pitfall.shown:
            seen[place].append(100 * cut_share(args, agent, batch, state, ppo_loss))
        loss, terms = ppo_loss(args, agent, batch, state)
        seen["losses"].append((loss + terms["approx_kl"].sum()).item())
        seen["agent"] = [agent]
        return loss, terms

    module.ppo_loss = watched_loss
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        try:
            summary = module.train(module.Args(**pitfall.settings | changes, seed=seed, run_dir=folder))
            figures = {"return": summary["eval"]["mean"]} | predictions(module, seen["agent"][0])
        except RuntimeError:
            if all(weight.isfinite().all() for weight in seen["agent"][0].parameters()):
                raise
            figures = {"return": None}
    figures["minibatches with a NaN"] = int((~np.isfinite(seen["losses"])).sum())
    figures |= {place: float(np.mean(seen[place])) for place in (CUT_FIRST, CUT_LAST) if seen[place]}
    return {name: figures[name] for name in pitfall.shown}


def table(runs: dict[str, list[Figures]]) -> str:
    """A row for each figure, and in a cell one number for each seed."""

    def number(x: float | None) -> str:
        return "crash" if x is None else f"{x:z,.0f}" if abs(x) >= 20 or x == int(x) else f"{x:z.2g}"

    rows = [["", *runs], ["---"] * (1 + len(runs))]
    for name in runs["right"][0]:
        rows.append([name, *(", ".join(number(run[name]) for run in seeds) for seeds in runs.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(name: tyro.conf.Positional[str | None] = None, seeds: int = 1, results: Path | None = None) -> None:
    """Run one pitfall, or all.

    Args:
        name: as in docs/pitfalls.md
        seeds: of each form; the docs have 5
        results: a folder in which to keep the figures, as pitfalls.jsonl
    """
    if name not in (None, *PITFALLS) or seeds < 1:
        print(f"error: give one of {', '.join(PITFALLS)}, and --seeds above 0", file=sys.stderr)
        sys.exit(2)
    for key in [name] if name else PITFALLS:
        pitfall = PITFALLS[key]
        forms = {"right": False, "wrong": True}
        runs = {form: [measure(pitfall, forms[form], seed) for seed in range(1, seeds + 1)] for form in forms}
        print(f"\n{key}\n{table(runs)}", flush=True)
        if results:
            source = (ROOT / "minimal" / f"{pitfall.script}.py").read_text("utf-8")
            add_to_suite(results / "pitfalls.jsonl", {"name": key, "script_hash": code_hash(source), "runs": runs})


if __name__ == "__main__":
    tyro.cli(main)
