"""Where measurements are kept, and in what form."""

import json
from functools import cache
from pathlib import Path

from filelock import FileLock

from distppo_tools.saved.runs import code_hash

SCRIPTS = {
    "quantile": "distppo_quantile",
    "categorical": "distppo_categorical",
    "modes": "recurrent_ppo_modes",
}
ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmark" / "results"


@cache
def script_hash(name: str) -> str:
    return code_hash((ROOT / f"{SCRIPTS[name]}.py").read_text("utf-8"))


def rounded(result: object) -> str:
    """JSON with six significant digits."""
    return json.dumps(
        json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
    )


def write(path: Path, text: str) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)


def save(path: Path, result: object) -> None:
    write(path, rounded(result) + "\n")


def load(name: str) -> dict:
    return json.loads((RESULTS / name).read_text())


def read_suite(path: Path) -> dict[str, dict]:
    """A suite's file has one line for each run."""
    return parse_suite(path.read_text()) if path.exists() else {}


@cache
def parse_suite(text: str) -> dict[str, dict]:
    return {run["name"]: run for run in map(json.loads, text.splitlines())}


def add_to_suite(path: Path, run: dict) -> None:
    """Add a run, or replace the one of that name. Runs may finish at the same time."""
    with FileLock(path.with_suffix(".lock")):
        runs = read_suite(path) | {run["name"]: run}
        write(path, "".join(rounded(runs[name]) + "\n" for name in sorted(runs)))
