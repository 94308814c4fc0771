"""Giving an agent a checkpoint's weights, if they fit it."""

from dataclasses import replace

import torch.nn.functional as F
from gymnasium import spaces

from ..interface import Agent, Script, is_risky
from . import migrations
from .checkpoints import TASK_SETTINGS, changed_settings, saved_task

NETWORK_SETTINGS = (
    *("core", "hidden_size", "initial_std", "twin_critics", "normalize_returns", "observe_reward"),
    *("normalize_observations", "num_quantiles", "num_atoms", "v_min", "v_max"),
)


def as_seen(agent: Agent) -> object:
    """What the weights depend on. A Box's bounds count only if they scale an image."""
    pairs = zip(agent.task.parts.items(), agent.observation_encoder.parts, strict=True)
    seen = [
        (path, (space.shape, part.scale) if isinstance(space, spaces.Box) else space)
        for (path, space), part in pairs
    ]
    return seen, agent.task.action_space


def check_fit(script: Script, agent: Agent, checkpoint: dict, changes: dict[str, str]) -> None:
    misfits = ", ".join(change for name, change in changes.items() if name in NETWORK_SETTINGS)
    cure = "start a new run"
    script.require(not misfits, f"the saved network cannot take a change of {misfits}; {cure}")
    if not checkpoint.get("spaces"):
        return
    with script.isolated(agent.args):
        args = replace(agent.args, eval_only=True)
        saved = script.make_agent(args, saved_task(script, checkpoint, args))
    if not changes.keys() & set(TASK_SETTINGS):
        migrations.restore_action_space(checkpoint, agent, saved)
    ours, theirs = ((x.task.parts, x.task.action_space) for x in (agent, saved))
    problem = (
        f"--env-id {args.env_id} has the spaces {ours}, but they are {theirs} in the checkpoint"
    )
    script.require(as_seen(agent) == as_seen(saved), problem)


def fresh_parts(agent: Agent, weights: dict, same_task: bool) -> dict:
    """What a new run does not inherit: small noise, and on another task, all in units of reward."""
    own = agent.state_dict()
    fresh = {}
    if "actions.log_std" in own.keys() & weights.keys():
        fresh["actions.log_std"] = weights["actions.log_std"].maximum(own["actions.log_std"].cpu())
    if not same_task:
        layers = agent.critics.output_layers()
        outputs = [f"{name}." for name, module in agent.named_modules() if module in layers]
        names = ("return_stats.", "reward_stats.", "advantage_stats.", "critics.atoms", *outputs)
        fresh |= {name: x for name, x in own.items() if name.startswith(names)}
    return fresh


def load_into(script: Script, agent: Agent, checkpoint: dict, same_run: bool = True) -> None:
    """The saved weights and statistics, and unless they start a new run, the progress too."""
    changes = changed_settings(script, checkpoint, agent.args)
    same_task = not changes.keys() & set(TASK_SETTINGS)
    check_fit(script, agent, checkpoint, changes)
    migrations.prepare(agent, checkpoint)
    weights = dict(checkpoint["agent"])
    if same_run:
        restore_progress(script, agent, checkpoint, same_task)
    else:
        weights |= fresh_parts(agent, weights, same_task)
    if not same_run and is_risky(vars(agent.args)):
        weights["_extra_state"] = agent.get_extra_state()  # steering starts afresh
        if not is_risky(checkpoint["args"]):  # the inputs of risk are new, and start with no effect
            weights["encoder.weight"] = F.pad(weights["encoder.weight"], (0, agent.EXTRA_INPUTS))

    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:  # torch names each weight that does not fit, with both sizes
        causes = [x for name, x in changes.items() if name.startswith(("env", "encoder", "cvar"))]
        problem = f"the saved network does not fit {', '.join(causes) or 'this script'}"
        raise script.SettingError(f"{problem}. {error}") from error
    migrations.adapt(agent)


def restore_progress(script: Script, agent: Agent, checkpoint: dict, same_task: bool) -> None:
    if is_risky(checkpoint["args"]):
        gamma = checkpoint["args"]["gamma"]
        reason = "the limit concerns that return"
        script.require(agent.args.gamma == gamma, f"--gamma must stay {gamma:g}: {reason}")
    if same_task:  # the clock that it has learned
        agent.task.time_limit = checkpoint.get("time_limit", agent.task.time_limit)
    agent.global_step = checkpoint["counters"]["global_step"]
    agent.anneal(checkpoint["progress"])
    agent.facts |= checkpoint["facts"]
    if not same_task:
        agent.facts.pop("rescored", None)
    agent.kept |= checkpoint["kept"]
