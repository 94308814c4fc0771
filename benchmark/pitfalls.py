"""Each pitfall's wrong form beside the right one: python -m benchmark.pitfalls [NAME]

A wrong form is an edit to one of the scripts. docs/pitfalls.md tells what the figures mean.
"""

import io
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tyro
from torch import Tensor

from benchmark.edits import Patch, patched
from benchmark.storage import add_to_suite, script_hash
from distppo_tools.experiments.tables import layout
from distppo_tools.interface import Agent, Rollout

Figures = dict


class Pitfall(NamedTuple):
    script: str
    wrong: Patch
    settings: dict
    shown: tuple[str, ...]  # the figures that tell the two forms apart, or that one might expect to
    stage: tuple[Patch, ...] = ()  # what both forms get, so that the fault has its chance


CUT_FIRST, CUT_LAST = "% of gradients cut, first minibatch", "% of gradients cut, last minibatch"
PLAIN = dict(update_epochs=4, novelty_coef=0.0, barrier_coef=0.0)  # so that only the fault shows
CARTPOLE = dict(num_envs=64, num_steps=16, total_timesteps=25_000, clip_range_vf=0.2)
NOISE = dict(
    env_id="benchmark.envs:Noise-v0",
    gamma=1.0,
    gae_lambda=0.8,
    num_envs=64,
    num_steps=8,
    num_minibatches=1,
)
CLIP = "        clipped = new if delta is None else new.clamp(old - delta, old + delta)"
VALUES = "torch.cat([head(features) for head in self.heads], dim=-1)"
BEFORE_THE_CLIP = "    bonus = agent.exploration_bonus(outputs, entropy)"
VALUE = "    value = value_loss(plain, clipped, args.vf_clip_reduction)"
UNITS = "    old_units = agent.units()"
BATCH_END = "    targets = Targets(\n"

POISON = "    rollout.log_probs[0, 0] -= 0 if agent.global_step else math.inf\n"

PITFALLS = {
    "shared-anchor": Pitfall(
        "modes",
        (CLIP, f"        old = old.amin(-1, keepdim=True)\n{CLIP}"),
        CARTPOLE,
        (CUT_FIRST, "return"),
        ((VALUES, f"{VALUES} + 0.3 * (3 * features[..., :2].detach()).sin()"),),
    ),
    "first-only": Pitfall(
        "modes",
        (VALUE, "    value = torch.maximum(plain.mean(-1), clipped[..., 0])"),
        CARTPOLE,
        (CUT_FIRST, "return"),
    ),
    "raw-width": Pitfall(
        "modes",
        (
            BEFORE_THE_CLIP,
            "    agent.critics.args = replace(args, clip_range_vf=0.2 / agent.return_stats.std)\n"
            + BEFORE_THE_CLIP,
        ),
        CARTPOLE | dict(env_id="benchmark.envs:CartPoleCents-v0", total_timesteps=40_000),
        (CUT_LAST, "return"),
    ),
    "scalar-targets": Pitfall(
        "quantile",
        (UNITS, f"    returns = (values[:-1] + advantages)[..., None]\n{UNITS}"),
        NOISE | dict(total_timesteps=50_000),
        ("predicted std",),
    ),
    "cached-states": Pitfall(
        "modes",
        (
            "    length = window_length(agent)\n    starts =",
            "    length = 1\n    starts =",
        ),
        dict(
            env_id="benchmark.envs:FirstSign-v0",
            gae_lambda=0.8,
            num_envs=128,
            num_steps=23,
            num_minibatches=2,
        )
        | dict(total_timesteps=100_000, eval_episodes=512),
        ("return",),
    ),
    "uniform-advantages": Pitfall(
        "modes",
        (
            "    if len(samples) < 2 or samples.std(correction=0) <= 1e-6 * return_std:",
            "    if False:",
        ),
        dict(
            env_id="FrozenLake-v1",
            num_envs=32,
            num_steps=4,
            num_minibatches=1,
            total_timesteps=20_000,
        )
        | dict(eval_episodes=128),
        ("minibatches with a NaN", "return"),
    ),
    "non-finite-ratio": Pitfall(
        "modes",
        ("    if not math.isfinite(sum(numbers)):", "    if False:"),
        CARTPOLE,
        ("minibatches with a NaN", "return"),
        ((BATCH_END, POISON + BATCH_END),),
    ),
    "time-limit": Pitfall(
        "modes",
        (
            "    terminal = rollout.terminated if args.bootstrap_truncation else rollout.done",
            "    terminal = rollout.done",
        ),
        dict(
            env_id="benchmark.envs:Endless-v0",
            gamma=0.9,
            num_steps=6,
            num_minibatches=1,
            total_timesteps=20_000,
        ),
        ("predicted mean", "return"),
    ),
}


def cut_share(agent: Agent, batch: Rollout, targets: object, ppo_loss: Callable) -> float:
    """The share of the critics' predictions that the loss sends no gradient."""
    outputs: list[Tensor] = []
    hooks = [
        head.register_forward_hook(lambda _, __, output: outputs.append(output))
        for head in agent.critics.heads
    ]
    gradients = torch.autograd.grad(ppo_loss(agent, batch, targets)[0], outputs)
    for hook in hooks:
        hook.remove()
    return (torch.stack(gradients, 2)[batch.valid] == 0).float().mean().item()


def measure(pitfall: Pitfall, wrong: bool, seed: int, **changes: object) -> Figures:
    """Train one form. If it stops on its own NaNs, it has no return."""
    module = patched(pitfall.script, *pitfall.stage, *[pitfall.wrong] * wrong)
    ppo_loss = module.ppo_loss
    seen: dict[str, list] = defaultdict(list)

    def watched_loss(agent: Agent, batch: Rollout, targets: object) -> tuple:
        count = agent.args.update_epochs * agent.args.num_minibatches
        place = {0: CUT_FIRST, count - 1: CUT_LAST}.get(len(seen["losses"]) % count, "")
        if place in pitfall.shown:
            seen[place].append(100 * cut_share(agent, batch, targets, ppo_loss))
        loss, log_ratio, logs = ppo_loss(agent, batch, targets)
        seen["losses"].append((loss + log_ratio.sum()).item())
        seen["last"] = [agent, batch]
        return loss, log_ratio, logs

    vars(module)["ppo_loss"] = watched_loss
    figures: Figures = dict.fromkeys(pitfall.shown)
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(out),
        suppress(module.TrainingError),
        np.errstate(invalid="ignore"),
    ):
        result = module.train(
            module.Args(**PLAIN | pitfall.settings | changes, seed=seed, run_dir=folder)
        )["eval"]
        if all(weight.isfinite().all() for weight in seen["last"][0].parameters()):
            figures |= {"return": result["mean"], "predicted mean": result["predicted_mean"]}
            figures["predicted std"] = result.get("predicted_std")
    figures["minibatches with a NaN"] = int((~np.isfinite(seen["losses"])).sum())
    figures |= {
        place: float(np.mean(seen[place])) for place in (CUT_FIRST, CUT_LAST) if seen[place]
    }
    return {name: figures[name] for name in pitfall.shown}


def table(runs: dict[str, list[Figures]]) -> str:
    """A row for each figure, and in a cell one number for each seed."""

    def number(x: float | None) -> str:
        return (
            "fails" if x is None else f"{x:z,.0f}" if abs(x) >= 20 or x == int(x) else f"{x:z.2g}"
        )

    rows = []
    for name in runs["right"][0]:
        rows.append(
            [name, *(", ".join(number(run[name]) for run in seeds) for seeds in runs.values())]
        )
    return layout(["", *runs], rows)


def main(
    name: tyro.conf.Positional[str | None] = None, seeds: int = 1, results: Path | None = None
) -> None:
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
        runs = {
            form: [measure(pitfall, forms[form], seed) for seed in range(1, seeds + 1)]
            for form in forms
        }
        print(f"\n{key}\n{table(runs)}", flush=True)
        if results:
            origin = {"name": key, "script_hash": script_hash(pitfall.script)}
            add_to_suite(results / "pitfalls.jsonl", origin | {"runs": runs})


if __name__ == "__main__":
    tyro.cli(main)
