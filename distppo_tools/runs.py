"""Finding run folders and reading what they say of themselves. Nothing in a folder is executed unless it is named."""

import ast
import hashlib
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
    """The script in `file`, or else the installed one. Another's weights may well fit it, and yet act otherwise."""
    if file:
        return import_file(file)
    try:
        checkpoint = read_file(run)
    except ValueError as error:
        raise ToolError(str(error)) from error
    script = importlib.import_module(checkpoint["script"]) if checkpoint["script"] in SCRIPTS.values() else None
    copies = list(run.glob("*.py"))
    is_older = script and checkpoint["format_version"] < script.FORMAT_VERSION and (run / script.SOURCE.name).exists()
    if not script or (copies and not is_older and not was_trained_by(run, script.SOURCE)):
        raise ToolError(f"{run} was trained by other code than the installed script; name that file with --script")
    return script


def code_hash(source: str) -> str:
    """A hash of what the code does. Comments, docstrings and layout do not enter, so rewording changes nothing."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return hashlib.sha256("".join(ast.unparse(tree).split()).encode()).hexdigest()[:12]


def was_trained_by(run: Path, file: Path) -> bool:
    return code_hash(file.read_text("utf-8")) in (code_hash(copy.read_text("utf-8")) for copy in run.glob("*.py"))


def load_policy(run: Path, script: Any, **options: Any) -> Policy:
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
