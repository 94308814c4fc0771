"""Finding the script that can load a run. Nothing in a folder is executed unless it is named."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..policy import Policy
from . import migrations
from .checkpoints import read_file
from .runs import ToolError, code_hash, trained_with

SCRIPTS = ("distppo_quantile", "distppo_categorical", "recurrent_ppo_modes")


def import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"script_{file.stem}", file)
    if not (file.is_file() and spec and spec.loader):
        raise ToolError(f"--script {file} is no Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def script_for(run: Path, file: Path | None = None) -> ModuleType:
    """The script in `file`, or else the installed one, if that is the code that trained the run."""
    if file:
        script = import_file(file)
        if not hasattr(script, "Task"):
            raise ToolError(
                f"--script {file} does not fit these tools; apply its edits to a new copy"
            )
        return script
    try:
        name = read_file(run)["script"]
    except ValueError as error:
        raise ToolError(str(error)) from error
    copy = trained_with(run)
    if name in SCRIPTS:
        script = importlib.import_module(name)
        if copy is None or is_same_code(copy, script.SOURCE):
            return script
        if migrations.is_released(code_hash(copy.read_bytes())):
            return script
    problem = f"{run} was trained by other code than the installed script"
    raise ToolError(f"{problem}; name that file with --script")


def is_same_code(file: Path, other: Path) -> bool:
    return code_hash(file.read_bytes()) == code_hash(other.read_bytes())


def load_policy(run: Path, script: ModuleType, cvar_limit: float | None = None) -> Policy:
    try:
        options = {} if cvar_limit is None else {"cvar_limit": cvar_limit}
        return script.load_policy(run, **options)
    except script.SettingError as error:
        raise ToolError(str(error).replace("open it with that", "give --script that")) from error
