"""Finding run folders and reading what they say of themselves. Nothing in a folder is executed unless it is named."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray as Array
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .checkpoints import read_file
from .interface import Json
from .policy import Policy

SCRIPTS = {"quantile": "distppo_quantile", "categorical": "distppo_categorical", "modes": "recurrent_ppo_modes"}


class ToolError(Exception):
    """The request cannot be served: exit status 2."""


def import_file(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"script_{file.stem}", file)
    if not (file.is_file() and spec and spec.loader):
        raise ToolError(f"--script {file} is no Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def script_for(run: Path, file: Path | None = None) -> Any:
    """The installed script that wrote the run, or the one in `file`."""
    if file:
        return import_file(file)
    try:
        name = read_file(run)["script"]
    except ValueError as error:
        raise ToolError(str(error)) from error
    if name not in SCRIPTS.values():
        raise ToolError(f"{run} was written by {name}; give --script that file")
    return importlib.import_module(name)


def load_policy(run: Path, script: Any, **options: Any) -> Policy:
    """Says so if the run's own copy of the script is not the one that loads it."""
    source = script.SOURCE.read_bytes()
    copies = list(run.glob("*.py"))
    if copies and source not in (copy.read_bytes() for copy in copies):
        print(f"note: {run} was trained by other code than {script.SOURCE.name}; see --script", file=sys.stderr)
    try:
        return script.load_policy(run, **options)
    except script.SettingError as error:
        raise ToolError(str(error).replace("open it with that", "give --script that")) from error


def read_summary(run: Path) -> Json:
    """Empty for a run that has not finished."""
    path = run / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def read_curves(run: Path | str) -> dict[str, Array]:
    """For each TensorBoard tag, its (step, value) rows."""
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {tag: np.array([(e.step, e.value) for e in events.Scalars(tag)]) for tag in events.Tags()["scalars"]}
