"""Finding run folders, and reading their summaries and curves. That needs no script, and executes nothing."""

import ast
import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy import ndarray as Array
from tensorboard.compat.proto.event_pb2 import Event

from .interface import Json

MARKS = ("summary.json", "settings.json", "checkpoint.pt")
PERSONAL = (  # runs that differ only in these, and in their task, are one group
    *("seed", "run_dir", "resume", "eval_only", "device", "threads", "async_envs", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity", "env_id", "exp_name"),
)


class ToolError(Exception):
    """The request cannot be served: exit status 2."""


class Run:
    """`summary` is empty for a run that has not finished."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = read_summary(folder)
        self.args: Json = (self.summary or read_json(folder / "settings.json")).get("args") or {}
        if not isinstance(self.args, dict) or "env_id" not in self.args:
            raise ToolError(f"{folder} has no settings of a run, in summary.json or settings.json")
        self.env_id = str(self.args["env_id"])
        self.exp_name = str(self.args.get("exp_name", "unnamed"))
        self.code = "+".join(sorted({code_hash(path.read_bytes())[:6] for path in folder.glob("*.py")}))


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ToolError(f"{path} is damaged: {error}") from error


def read_summary(run: Path) -> Json:
    return read_json(run / "summary.json")


@cache
def code_hash(source: str | bytes) -> str:
    """A hash of what the code does. Comments, docstrings and layout do not enter, so rewording changes nothing."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # as from a newer Python
        return hashlib.sha256(repr(source).encode()).hexdigest()[:12]
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return hashlib.sha256("".join(ast.unparse(tree).split()).encode()).hexdigest()[:12]


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """The run folders at or below these, each once. What lies within a run, such as best/, is no further run."""

    def below(folder: Path) -> Iterator[Path]:
        if any((folder / name).is_file() for name in MARKS):
            yield folder
        else:
            for inner in sorted(folder.glob("[!.]*/")):
                yield from below(inner)

    found: dict[Path, Path] = {}
    for folder in map(Path.expanduser, folders):
        if not (runs := list(below(folder))):
            raise ToolError(f"there is no run in {folder}: no checkpoint, summary or settings")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def group_names(runs: Sequence[Run]) -> list[str]:
    """For each run, its experiment and the settings in which that experiment's runs of one task differ.

    What differs only from task to task sets no group apart. Nor does a value that each task has fitted for itself.
    """
    knows_fitted = all("fitted" in run.summary for run in runs)

    def settings_of(run: Run) -> dict[str, str]:
        fitted = run.summary.get("fitted", ()) if knows_fitted else ()
        shown = {name: "default" if name in fitted else as_text(x) for name, x in run.args.items()}
        return {name: x for name, x in shown.items() if name not in PERSONAL} | ({"code": run.code} if run.code else {})

    settings = [settings_of(run) for run in runs]
    values = defaultdict(set)
    for run, own in zip(runs, settings, strict=True):
        for name, x in own.items():
            values[run.exp_name, name, run.env_id].add(x)
    differing = {(experiment, name) for (experiment, name, _), seen in values.items() if len(seen) > 1}
    one_experiment = len({run.exp_name for run in runs}) == 1
    names = []
    for run, own in zip(runs, settings, strict=True):
        parts = [f"{name}={x}" for name, x in own.items() if (run.exp_name, name) in differing]
        names.append(" ".join(parts if one_experiment and parts else [run.exp_name, *parts]))
    return names


def as_text(value: object) -> str:
    """200000 and 200000.0 are one setting."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_curves(run: Path, *tags: str) -> dict[str, Array]:
    """For each of these TensorBoard tags that the run has, its (step, value) rows.

    TensorBoard's own reader decodes every record in Python, which would take most of a second for each run.
    """
    rows: dict[str, list[tuple[int, float]]] = defaultdict(list)
    wanted = [tag.encode() for tag in tags]
    files = [[Event.FromString(x) for x in records(path, wanted)] for path in run.glob("events.out.tfevents.*")]
    for events in sorted(filter(None, files), key=lambda events: events[0].wall_time):
        for event in events:
            for value in (value for value in event.summary.value if value.tag in tags):
                while rows[value.tag] and rows[value.tag][-1][0] >= event.step:  # a resumed run has done these again
                    rows[value.tag].pop()
                rows[value.tag].append((event.step, value.simple_value))
    return {tag: np.array(points) for tag, points in rows.items()}


def records(path: Path, wanted: list[bytes]) -> Iterator[bytes]:
    """Each is a length of 8 bytes, a checksum of 4, the data and another checksum. A kill may cut the last short."""
    data = path.read_bytes()
    start = 0
    while start + 12 <= len(data):
        end = start + 12 + struct.unpack_from("<Q", data, start)[0]
        record = data[start + 12 : end]
        if end <= len(data) and any(tag in record for tag in wanted):
            yield record
        start = end + 4
