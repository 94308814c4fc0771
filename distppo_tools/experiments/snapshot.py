"""A frozen copy of the user's code, so that an edit during a sweep changes and mislabels no run.

The user's code is every module that a command can import, unless it lies in Python's own folders
or in site-packages. It is found by reading, and nothing is executed.
"""

import ast
import importlib.util
import os
import re
import shutil
import site
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import pairwise
from pathlib import Path

from ..saved.runs import code_hash, digest

INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
REFERENCE = re.compile(r"([A-Za-z_]\w*)[\w.]*:[\w./-]+")  # module:name, as in an id or entry point
Files = dict[Path, Path]  # from a file's place in the snapshot to the user's file


def named_modules(words: Iterable[str]) -> list[str]:
    matches = (REFERENCE.fullmatch(word.rpartition("=")[2]) for word in words)
    return [match[1] for match in matches if match]


def imported_by(file: Path) -> Iterator[str]:
    """Top-level names, also from entry points and from calls such as import_module("x")."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # the run will report that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from named_modules([node.value])
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            names = (x.value for x in node.args[:1] if isinstance(x, ast.Constant))
            yield from (str(name).split(".")[0] for name in names)


def files_of(name: str, folders: list[str]) -> Files:
    """Of one top-level module or package, if it is the user's."""
    spec = None
    with suppress(ValueError):  # an empty name, or __main__
        spec = PathFinder.find_spec(name, folders) or importlib.util.find_spec(name)
    if spec is None:
        return {}
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    files: Files = {}
    for place in (Path(place).absolute() for place in places):
        if not any(place.is_relative_to(installed) for installed in INSTALLED):
            found = sorted(place.rglob("*.py")) if place.is_dir() else [place]
            files |= {x.relative_to(place.parent): x for x in found if x.suffix == ".py"}
    return files


def closure(names: Iterable[str], folders: list[str]) -> Files:
    """These modules, and all of the user's that they import."""
    files: Files = {}
    waiting = list(names)
    seen = set()
    while waiting:
        name = waiting.pop()
        if name not in seen:
            seen.add(name)
            found = files_of(name, folders)
            files |= found
            for file in found.values():
                # The tools import the scripts only for a type checker.
                waiting += imported_by(file) if name != "distppo_tools" else ()
    return files


def modules_run(words: list[str]) -> list[str]:
    return [name.split(".")[0] for option, name in pairwise(words) if option == "-m"]


class Snapshots:
    """One Snapshot for all commands that name the same code."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.known: dict[tuple, Snapshot] = {}

    def of(self, words: list[str]) -> "Snapshot":
        scripts = tuple(word for word in words if word.endswith(".py") and Path(word).is_file())
        key = (scripts, tuple(modules_run(words)), tuple(named_modules(words)))
        if key not in self.known:
            self.known[key] = Snapshot(self.root, *key)
        return self.known[key]


class Snapshot:
    """The code as it is now: of script files, of modules run with -m, and of a task's modules."""

    def __init__(
        self, root: Path, scripts: Sequence[str], modules: Sequence[str], task: Sequence[str]
    ) -> None:
        files = [Path(script).absolute() for script in scripts]
        folders = [*(str(file.parent) for file in files), os.getcwd()]
        imported = [name for file in files for name in imported_by(file)]
        parts = {
            "scripts": {Path(file.name): file for file in files},
            "helpers": closure([*imported, *modules], folders),
            "task": closure(task, folders),
        }
        self.sources = {place: file for found in parts.values() for place, file in found.items()}
        self.contents = {place: file.read_bytes() for place, file in self.sources.items()}
        self.hashes = {kind: self.hash_of(found) for kind, found in parts.items()}
        self.hash = digest(repr(self.hashes))
        self.folder = root / self.hash
        self.scripts = scripts

    def redirect(self, words: list[str]) -> list[str]:
        """The command, with its scripts in the snapshot."""
        return [str(self.folder / Path(x).name) if x in self.scripts else x for x in words]

    def hash_of(self, files: Files) -> str:
        hashes = sorted((place.as_posix(), code_hash(self.contents[place])) for place in files)
        return digest(repr(hashes)) if hashes else ""

    def write(self) -> None:
        """Whole or not at all. Whatever else lies beside the code, such as data, is linked."""
        # A job that goes to a cluster needs them no more.
        contents, self.contents = self.contents, {}
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self.folder.parent))
        for place, content in contents.items():
            (draft / place).parent.mkdir(parents=True, exist_ok=True)
            (draft / place).write_bytes(content)
        beside = {place.parent: file.parent for place, file in self.sources.items()}
        for inner, original in beside.items():
            for entry in original.iterdir():
                if entry.name != "__pycache__":
                    with suppress(OSError):  # it is there already, or links are not allowed
                        (draft / inner / entry.name).symlink_to(entry)
        try:
            draft.rename(self.folder)
        except OSError:  # another sweep was faster
            shutil.rmtree(draft)
