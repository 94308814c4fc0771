"""Finding the script that can load a run. Nothing in a folder is executed unless it is named."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from .checkpoints import read_file
from .policy import Policy
from .runs import ToolError, code_hash

SCRIPTS = {"quantile": "distppo_quantile", "categorical": "distppo_categorical", "modes": "recurrent_ppo_modes"}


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


def was_trained_by(run: Path, file: Path) -> bool:
    return code_hash(file.read_bytes()) in (code_hash(copy.read_bytes()) for copy in run.glob("*.py"))


def load_policy(run: Path, script: Any, **options: Any) -> Policy:
    try:
        return script.load_policy(run, **options)
    except script.SettingError as error:
        raise ToolError(str(error).replace("open it with that", "give --script that")) from error
