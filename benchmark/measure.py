"""Helpers that the timing benchmarks share."""

import importlib
import io
import os
import platform
import re
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from benchmark.storage import SCRIPTS, script_hash


def load_script(name: str) -> ModuleType:
    return importlib.import_module(SCRIPTS[name])


def train_quietly(name: str, callback: Callable | None = None, /, **settings: object) -> dict:
    """Train without evaluation, in a folder that is thrown away."""
    script = load_script(name)
    with (
        tempfile.TemporaryDirectory() as run_dir,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        return script.train(
            script.Args(run_dir=run_dir, **{"device": "cpu", "eval_episodes": 0} | settings),
            callback,
        )


def machine(*peers: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "gymnasium", *peers))
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores; {packages}"


def origin(*peers: str) -> dict:
    """What every timing records of where it came from.

    `peers` are the packages that it compares with.
    """
    return {
        "machine": machine(*peers),
        "script_hashes": {name: script_hash(name) for name in SCRIPTS},
    }
