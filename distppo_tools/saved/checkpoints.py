"""Reading a checkpoint, its settings and its task."""

import ast
import datetime
import io
import json
import zipfile
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from ..interface import Args, Script, Task, changed
from . import migrations
from .runs import read_json

TASK_SETTINGS = ("env_id", "env_kwargs", "env_wrappers")
PERSONAL_SETTINGS = ("run_dir", "resume", "eval_only", "device", "threads", "image_memory")


def read_file(folder: Path) -> dict:
    """The checkpoint in a folder, as it was written. Raises ValueError with the cause."""
    path = migrations.checkpoint_path(folder)
    try:
        data = io.BytesIO(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cure = "check --run-dir, or start a new run there"
        raise ValueError(f"there is no checkpoint at {path}; {cure}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    try:
        damaged = zipfile.ZipFile(data).testzip()  # torch does not look at the checksums
        if damaged:
            raise zipfile.BadZipFile(f"{damaged} has a wrong checksum")
        data.seek(0)
        with torch.serialization.safe_globals(migrations.SAFE_GLOBALS):
            content = torch.load(data, map_location="cpu", weights_only=True)
        return migrations.as_checkpoint(path, content)
    except Exception as error:  # torch raises many kinds, depending on where the file is broken
        cure = "restore a copy, or start a new run"
        raise ValueError(f"{path} is damaged or is no checkpoint; {cure}") from error


def read_checkpoint(script: Script, run_dir: str | Path | None) -> dict:
    """A checkpoint that this script can open. All but its weights are in today's format."""
    script.require(run_dir, "--resume and --eval-only need --run-dir")
    folder = Path(str(run_dir)).expanduser()
    try:
        checkpoint = read_file(folder)
    except ValueError as error:
        raise script.SettingError(str(error)) from error
    author = checkpoint["script"]
    script.require(author == script.SCRIPT, f"{folder} was written by {author}; use that script")
    # --eval-only leaves the checkpoint as it is, and keeps a finer selection beside it.
    step = str(checkpoint["counters"]["global_step"])
    checkpoint |= read_json(folder / "survey.json").get(step, {})
    try:
        checkpoint = migrations.upgrade(checkpoint, script.FORMAT_VERSION)
    except ValueError as error:
        raise script.SettingError(f"{folder} {error}") from error

    unknown = [
        script.flag(name) for name in checkpoint["args"] if name not in script.setting_types()
    ]
    problem = f"{folder} was written by a changed copy, with {', '.join(unknown)}"
    script.require(not unknown, f"{problem}; open it with that copy")
    return checkpoint


def restored(hint: object, value: object) -> object:  # noqa: C901
    """A setting in its own type, from the JSON that a run keeps of it."""
    origin = get_origin(hint) or hint
    inner = get_args(hint)
    if origin in (Union, UnionType):
        if value is None or type(value) in inner:
            return value
        return restored(inner[0], value)
    if origin is Literal or not isinstance(origin, type):
        return value
    if isinstance(value, dict) and is_dataclass(origin):
        hints = get_type_hints(origin)
        return origin(**{name: restored(hints[name], x) for name, x in value.items()})
    if isinstance(value, dict) and inner:
        return {restored(inner[0], key): restored(inner[1], x) for key, x in value.items()}
    if isinstance(value, str) and origin in (set, frozenset):
        value = list(ast.literal_eval(value.removeprefix("frozenset").replace("set()", "()")))
    if isinstance(value, list):
        kinds = inner if origin is tuple and ... not in inner else inner[:1] * len(value)
        items = list(map(restored, kinds, value)) if kinds else value
        return origin(items) if origin in (tuple, set, frozenset) else items
    if issubclass(origin, Enum):
        return next(member for member in origin if value in (member, str(member)))
    if isinstance(value, str) and issubclass(origin, datetime.date | datetime.time):
        return origin.fromisoformat(value)
    if isinstance(value, str) and issubclass(origin, PurePath | float | int):
        return origin(value)
    return value


def restored_args(script: Script, saved: dict) -> Args:
    hints = script.setting_types()
    values: dict = {name: restored(hints[name], value) for name, value in saved.items()}
    return script.Args(**values)


def with_saved(script: Script, checkpoint: dict, run_dir: str | Path | None, changes: dict) -> Args:
    """The saved settings with changes. New --env-kwargs are laid over the saved ones."""
    saved = restored_args(script, checkpoint["args"])
    fresh = {"run_dir": str(run_dir), "resume": False, "eval_only": False}
    if "device" in checkpoint["counters"].get("fitted", ()):
        fresh["device"] = "auto"  # this may be another machine
    args = changed(saved, fresh | changes)
    both = script.env_kwargs(saved.env_kwargs, args.env_kwargs)
    is_same = both == script.env_kwargs(saved.env_kwargs)
    args.env_kwargs = saved.env_kwargs if is_same else json.dumps(both)
    return args


def saved_args(script: Script, run_dir: str | Path, **changes: object) -> Args:
    args = with_saved(script, read_checkpoint(script, run_dir), run_dir, changes)
    # An evaluation under a new CVaR limit chooses these two anew, unless they are named.
    args.given = frozenset(vars(args)) - ({"eval_episodes", "gamma"} - changes.keys())
    return args


def given_settings(script: Script, args: Args) -> dict:
    """Those that the user has named, or has set to something other than their default."""
    defaults = script.Args()
    given = {}
    for field in fields(args):
        value = getattr(args, field.name)
        if field.name in args.given or value != getattr(defaults, field.name):
            given[field.name] = value
    return given


def changed_settings(script: Script, checkpoint: dict, args: Args) -> dict[str, str]:
    """For each setting that differs from the saved one, the change in words."""
    saved = script.settings(restored_args(script, checkpoint["args"]))
    return {
        name: f"{script.flag(name)} from {saved[name]} to {value}"
        for name, value in script.settings(args).items()
        if value != saved[name] and name not in PERSONAL_SETTINGS
    }


def rebuild_space(description: dict) -> gym.Space:
    """A simple space, from the attributes that a checkpoint keeps of it."""
    arrays = {name: x.numpy()[()] for name, x in description.items()}
    if "low" in arrays:
        low = np.asarray(arrays["low"])
        return spaces.Box(low, np.asarray(arrays["high"]), dtype=low.dtype.type)
    if "start" not in arrays:
        return spaces.MultiBinary(arrays["n"].tolist())
    kind = spaces.MultiDiscrete if "nvec" in arrays else spaces.Discrete
    return kind(**arrays, dtype=arrays["start"].dtype)


def saved_task(script: Script, checkpoint: dict, args: Args) -> Task:
    """From the checkpoint, or else from the environment."""
    if not checkpoint.get("spaces"):
        return script.read_task(args)
    parts = {path: rebuild_space(saved) for path, saved in checkpoint["spaces"].items()}
    action_space = parts.pop("action")
    return script.Task(parts, action_space, checkpoint["time_limit"])
