"""Finding run folders, and reading their settings and summaries. Nothing here executes any code."""

import ast
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

MARKS = ("summary.json", "settings.json", "checkpoint.pt")
RESUMES = "resumes.json"  # for each step at which a run was resumed, the settings that changed
SNAPSHOT = ".snapshot.json"  # the hashes of the code that a sweep ran


class ToolError(Exception):
    """The request cannot be served: exit status 2."""


class SavedRun:
    """`summary` is empty for a run that has not finished."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = read_summary(folder)
        self.args: dict = (self.summary or read_json(folder / "settings.json")).get("args") or {}
        if not isinstance(self.args, dict) or "env_id" not in self.args:
            raise ToolError(f"{folder} has no settings of a run, in summary.json or settings.json")
        for name in ("returns", "discounted_returns", "lengths"):  # too long to hold for all runs
            (self.summary.get("eval") or {}).pop(name, None)
        self.env_id = str(self.args["env_id"])
        self.exp_name = str(self.args.get("exp_name", "unnamed"))
        self.resumes = read_json(folder / RESUMES)

        # A sweep knows of all modules that a run imports. Any other run has copies of the main
        # ones.
        snapshot = read_json(folder / SNAPSHOT)
        self.code = joined_hash(script_copies(folder), snapshot.get("helpers", ""))
        self.task_code = joined_hash(sorted(folder.glob("*.task")), snapshot.get("task", ""))


def read_json(path: Path) -> dict:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ToolError(f"{path} is damaged: {error}") from error


def read_summary(run: Path) -> dict:
    return read_json(run / "summary.json")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def canonical(node: object) -> object:
    """A syntax tree without docstrings, and without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return [canonical(item) for item in node if not is_idle(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return [canonical(x) for x in node.values if getattr(x, "value", None) != ""]
    if isinstance(node, ast.AST):
        fields = [(name, canonical(value)) for name, value in sorted(ast.iter_fields(node))]
        return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]
    return node


def is_idle(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def code_hash(source: str | bytes) -> str:
    """A hash of what the code does. Comments, docstrings and line breaks do not enter."""
    try:
        return digest(json.dumps(canonical(ast.parse(source))))
    except (SyntaxError, ValueError):  # as from a newer Python
        return digest(repr(source))


def joined_hash(files: Iterable[Path], more: str) -> str:
    hashes = [code_hash(path.read_bytes()) for path in files] + [more]
    return "+".join(dict.fromkeys(x[:6] for x in hashes if x))


def first_step_of(copy: Path) -> int:
    resumed = re.search(r"_from_step_(\d+)$", copy.stem)
    return int(resumed[1]) if resumed else -1


def script_copies(run: Path) -> list[Path]:
    """In the order in which they trained."""
    return sorted(run.glob("*.py"), key=lambda copy: (first_step_of(copy), copy.name))


def trained_with(run: Path) -> Path | None:
    """The copy of the script that wrote a folder's checkpoint, if there is one."""
    copies = script_copies(run)
    outer = run.resolve().parent
    if not copies and (outer / "settings.json").exists():  # such as best/, within a run
        step = read_summary(run).get("global_step", 0)
        copies = [copy for copy in script_copies(outer) if first_step_of(copy) < step]
    return copies[-1] if copies else None


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """The run folders at or below these. What lies within a run, such as best/, is no other run."""

    def below(folder: Path) -> Iterator[Path]:
        if any((folder / name).is_file() for name in MARKS):
            yield folder
        else:
            for inner in sorted(folder.glob("[!.]*/")):
                yield from below(inner)

    found: dict[Path, Path] = {}
    for folder in map(Path.expanduser, folders):
        runs = list(below(folder))
        if not runs:
            raise ToolError(f"there is no run in {folder}: no checkpoint, summary or settings")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())
