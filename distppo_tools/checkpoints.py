"""Reading a checkpoint: its settings, its spaces, and its weights."""

import io
import json
import zipfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces

from . import old_agents, old_formats
from .interface import Json, Script, is_risky

NETWORK_SETTINGS = (
    *("core", "hidden_size", "initial_std", "twin_critics", "normalize_returns", "normalize_observations"),
    *("observe_reward", "num_quantiles", "num_atoms", "v_min", "v_max"),
)
TASK_SETTINGS = ("env_id", "env_kwargs", "env_wrappers")
PERSONAL_SETTINGS = ("run_dir", "resume", "eval_only", "device", "threads")  # they say nothing about the experiment


def read_file(folder: Path) -> Json:
    """The checkpoint in a folder, as it was written. It holds no code. Raises ValueError with the cause."""
    path = folder / "checkpoint.pt"
    is_minimal = not path.exists() and (folder / "agent.pt").exists()
    path = folder / "agent.pt" if is_minimal else path
    try:
        data = io.BytesIO(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"there is no checkpoint at {path}; check --run-dir, or start a new run there") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    try:
        if part := zipfile.ZipFile(data).testzip():  # torch does not look at the checksums
            raise zipfile.BadZipFile(f"{part} has a wrong checksum")
        data.seek(0)
        with torch.serialization.safe_globals(old_formats.NUMPY_SCALARS):
            checkpoint = torch.load(data, map_location="cpu", weights_only=True)
        if is_minimal:
            return old_formats.from_minimal(checkpoint, json.loads((folder / "summary.json").read_text()))
        return checkpoint | {"format_version": int(checkpoint["format_version"])}
    except Exception as error:  # torch raises many kinds, depending on where the file is broken
        raise ValueError(f"{path} is damaged or is no checkpoint; restore a copy, or start a new run") from error


def read_checkpoint(script: Script, run_dir: str | Path | None) -> Json:
    """A checkpoint that this script can open. All but its weights are in today's format; load_into sees to those."""
    script.require(run_dir, "--resume and --eval-only need --run-dir")
    folder = Path(str(run_dir)).expanduser()
    try:
        checkpoint = read_file(folder)
    except ValueError as error:
        raise script.SettingError(str(error)) from error
    version = checkpoint["format_version"]
    script.require(version <= script.FORMAT_VERSION, f"{folder} has the newer format {version}; update this script")
    author = checkpoint["script"]
    script.require(author == script.SCRIPT, f"{folder} was written by {author}; open it with that script")
    unknown = ", ".join(script.flag(name) for name in checkpoint["args"] if not hasattr(script.Args, name))
    script.require(not unknown, f"{folder} was written by a changed copy, with {unknown}; open it with that copy")
    if (finer := folder / "survey.json").exists():  # from --eval-only, which leaves the checkpoint as it is
        checkpoint |= json.loads(finer.read_text()).get(str(checkpoint["counters"]["global_step"]), {})
    return old_formats.upgrade(checkpoint)


def with_saved(script: Script, checkpoint: Json, run_dir: str | Path, changes: Json) -> Any:
    """The saved settings with changes. New --env-kwargs are laid over the saved ones."""
    saved = script.Args(**checkpoint["args"])
    args = replace(saved, **{"run_dir": str(run_dir), "resume": False, "eval_only": False} | changes)
    both = script.env_kwargs(saved.env_kwargs, args.env_kwargs)
    args.env_kwargs = saved.env_kwargs if both == script.env_kwargs(saved.env_kwargs) else json.dumps(both)
    return args


def saved_args(script: Script, run_dir: str | Path, **changes: Any) -> Any:
    args = with_saved(script, read_checkpoint(script, run_dir), run_dir, changes)
    args.given = frozenset(asdict(args)) - ({"eval_episodes", "gamma"} - changes.keys())  # see evaluate_saved
    return args


def given_settings(args: Any) -> Json:
    """Those that the user has named, or has set to something other than their default."""
    names = [x.name for x in fields(args) if x.name in args.given or getattr(args, x.name) != x.default]
    return {name: getattr(args, name) for name in names}


def changed_settings(script: Script, checkpoint: Json, args: Any) -> dict[str, str]:
    """For each setting that differs from the saved one, the change in words."""
    saved = asdict(script.Args(**checkpoint["args"]))
    changed = {name: x for name, x in asdict(args).items() if x != saved[name] and name not in PERSONAL_SETTINGS}
    return {name: f"{script.flag(name)} from {saved[name]} to {x}" for name, x in changed.items()}


def rebuild_space(description: Json) -> gym.Space:
    """A simple space, from the attributes that a checkpoint keeps of it."""
    arrays: Json = {name: x.numpy()[()] for name, x in description.items()}
    if "low" in arrays:
        return spaces.Box(np.asarray(arrays["low"]), np.asarray(arrays["high"]), dtype=arrays["low"].dtype)
    if "start" not in arrays:
        return spaces.MultiBinary(arrays["n"].tolist())
    kind = spaces.MultiDiscrete if "nvec" in arrays else spaces.Discrete
    return kind(**arrays, dtype=arrays["start"].dtype)


def saved_env(script: Script, checkpoint: Json, args: Any) -> Any:
    """A stand-in with the saved spaces and time limit. The oldest checkpoints lack them, and need the environment."""
    if not checkpoint.get("spaces"):
        return script.inspect_env(args)
    parts = {path: rebuild_space(description) for path, description in checkpoint["spaces"].items()}
    action_space = parts.pop("action")
    blank: gym.Env = gym.Env()
    blank.observation_space = spaces.Tuple(parts.values())
    blank.action_space = action_space
    env = script.CheckedEnv(blank, args)
    env.parts = parts
    env.time_limit = checkpoint["time_limit"]
    return env


def as_seen(agent: Any) -> object:
    """What the weights depend on. The parts' order counts, and a Box's bounds only if they scale an image."""
    encoder = agent.observation_encoder
    parts = zip(encoder.spaces.items(), encoder.parts, strict=True)
    seen = [(path, (x.shape, part.scale) if isinstance(x, spaces.Box) else x) for (path, x), part in parts]
    return seen, agent.actions.space


def check_fit(script: Script, agent: Any, checkpoint: Json) -> None:
    changes = changed_settings(script, checkpoint, agent.args)
    misfits = ", ".join(change for name, change in changes.items() if name in NETWORK_SETTINGS)
    script.require(not misfits, f"the saved network cannot take a change of {misfits}; start a new run")
    if checkpoint.get("spaces"):
        with script.isolated(agent.args):
            saved = script.make_agent(replace(agent.args, eval_only=True), saved_env(script, checkpoint, agent.args))
        if checkpoint["facts"].get("hard_clip") and not changes.keys() & set(TASK_SETTINGS):
            old_agents.keep_unbounded_actions(agent.actions, saved.actions)
        ours, theirs = ((list(x.observation_encoder.spaces.items()), x.actions.space) for x in (agent, saved))
        message = f"--env-id {agent.args.env_id} has the spaces {ours}, but they are {theirs} in the checkpoint"
        script.require(as_seen(agent) == as_seen(saved), message)


def fresh_parts(agent: Any, weights: Json, same_task: bool) -> Json:
    """What a new run does not take from another: small noise, and on another task, anything in units of reward."""
    own = agent.state_dict()
    fresh = {}
    if "actions.log_std" in own.keys() & weights.keys():
        fresh["actions.log_std"] = weights["actions.log_std"].maximum(own["actions.log_std"].cpu())
    if not same_task:
        outputs = [f"critics.heads.{i}.{len(head) - 1}." for i, head in enumerate(agent.critics.heads)]
        names = ("return_stats.", "reward_stats.", "advantage_stats.", "critics.atoms", *outputs)
        fresh |= {name: x for name, x in own.items() if name.startswith(names)}
    return fresh


def load_into(script: Script, agent: Any, checkpoint: Json, same_run: bool = True) -> None:
    """Give an agent the saved weights and statistics, and unless they start a new run, the saved progress too."""
    check_fit(script, agent, checkpoint)
    old_formats.upgrade_weights(script, checkpoint, agent)
    weights = dict(checkpoint["agent"])
    same_task = not changed_settings(script, checkpoint, agent.args).keys() & set(TASK_SETTINGS)
    if same_run:
        if is_risky(checkpoint["args"]):
            gamma = checkpoint["args"]["gamma"]
            script.require(agent.args.gamma == gamma, f"--gamma must stay {gamma:g}: the limit concerns that return")
        if same_task:
            agent.time_limit = checkpoint.get("time_limit", agent.time_limit)  # the clock that it has learned
        agent.global_step = checkpoint["counters"]["global_step"]
        agent.anneal(checkpoint["annealing"])
        agent.facts |= checkpoint["facts"]
        agent.kept |= checkpoint["kept"]
    else:
        agent.facts |= {name: x for name, x in checkpoint["facts"].items() if name in old_agents.OF_THE_NETWORK}
        weights |= fresh_parts(agent, weights, same_task)
    if not same_run and is_risky(vars(agent.args)):  # steering starts afresh
        weights["_extra_state"] = agent.get_extra_state()
        if not is_risky(checkpoint["args"]):  # the inputs of risk are new, and start with no effect
            weights["encoder.weight"] = F.pad(weights["encoder.weight"], (0, agent.EXTRA_INPUTS))
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:  # torch names each weight that does not fit, with both sizes
        changes = changed_settings(script, checkpoint, agent.args)
        causes = ", ".join(change for name, change in changes.items() if name.startswith(("env", "encoder", "cvar")))
        raise script.SettingError(f"the saved network does not fit {causes or 'this script'}. {error}") from error
    old_agents.adapt(agent, checkpoint["format_version"])
