"""The scripts repeat their common parts on purpose, and dev.sync keeps the copies the same."""

import ast
import shutil
import sys
from pathlib import Path

import pytest
from support import ALL, ROOT

from dev import sync

QUANTILE, CATEGORICAL, MODES = (Path(Path(script.__file__).name) for script in ALL)


@pytest.fixture
def scripts():
    shutil.copytree(ROOT / "dev", "dev")
    return {path: Path(shutil.copy(ROOT / path, path)).read_text() for path in (QUANTILE, CATEGORICAL, MODES)}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_scripts_differ_only_as_recorded_and_copying_changes_nothing(scripts):
    sync.main(check=True, root=Path())
    sync.main(root=Path())
    assert {path: path.read_text() for path in scripts} == scripts


@pytest.mark.parametrize(
    ("path", "old", "new", "complaint"),
    [
        (CATEGORICAL, "gae(", "advantage(", "gae is missing"),
        (QUANTILE, "gae(", "advantage(", "gae is not in"),
        (MODES, "+= int(rollout.real.sum())", "+= rollout.real.size", "Run.record differs"),
        (QUANTILE, "+= int(rollout.real.sum())", "+= rollout.real.size", "Run.record differs"),
        (MODES, "(1 - progress if", "(1 - progress**2 if", "ppo differs"),
        (CATEGORICAL, "# passes over each rollout", "# epochs", "Args.update_epochs differs"),
        (MODES, "def linear_scan(", "def scan(", "linear_scan is not where"),
    ],
)
def test_the_check_names_a_change_to_one_script_and_writes_nothing(scripts, path, old, new, complaint):
    edit(path, old, new)
    before = {path: path.read_text() for path in scripts}
    with pytest.raises(SystemExit, match=complaint):
        sync.main(check=True, root=Path())
    assert {path: path.read_text() for path in scripts} == before


def test_changed_and_new_definitions_are_copied_and_nothing_else_moves(scripts):
    edits = [("~ended\n", "~ended  # changed\n"), ("def policy_loss(", "NEW = 1\n\n\ndef policy_loss(")]
    for old, new in edits:
        edit(QUANTILE, old, new)
    sync.main(root=Path())
    for path in (CATEGORICAL, MODES):
        assert path.read_text() == scripts[path].replace(*edits[0]).replace(*edits[1])


def test_a_new_definition_among_the_originals_own_is_named_and_not_copied(scripts):
    edit(QUANTILE, "def clip_quantiles(", "NEW = 1\n\n\ndef clip_quantiles(")
    with pytest.raises(SystemExit, match="NEW is missing"):
        sync.main(root=Path())
    assert MODES.read_text() == scripts[MODES]


def test_an_intended_difference_can_be_recorded_and_is_then_left_alone(scripts):
    edit(MODES, "~ended\n", "~ended  # its own\n")
    sync.main(accept=True, root=Path())
    sync.main(root=Path())
    assert "# its own" in MODES.read_text()


def test_a_script_imports_only_its_five_dependencies_and_the_standard_library(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    # Torch brings filelock and imports tensorboard. Only --track imports wandb, as another test shows.
    assert packages == {"torch", "numpy", "gymnasium", "tyro", "filelock", "wandb"}
