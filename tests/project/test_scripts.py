"""The scripts are there to be read and copied: each is short, stands alone, and repeats the others exactly."""

import ast
import sys
import tomllib

import pytest
from support import (
    ROOT,
    categorical,
    modes,
    quantile,
    short_name,
)

CAPS = {quantile: 1350, categorical: 1450, modes: 1600}
# The definitions that differ from the quantile script's on purpose. All others that both have must be the same text.
DIFFERENT = {
    categorical: """SCRIPT USUAL Args.gae_lambda Args.vf_coef Args.vf_clip_mode make_batch fit_horizon popart RANGES
        Critics.__init__ Critics.forward Critics.lower Critics.losses describe_loss Run.record""",
    modes: """SCRIPT Args.core train make_batch update Critics.__init__ Critics.forward Critics.lower Critics.losses
        Agent.__init__ Agent.features Agent.predict NEED_TOOLS RANGES make_agent describe_episodes describe_loss
        Run.record load_policy""",
}


def definitions(script):
    """The text of each function, method and constant."""
    source = script.SOURCE.read_text()
    lines, found = source.splitlines(), {}
    for top in ast.parse(source).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign):
                name = getattr(node, "name", None) or ast.unparse(getattr(node, "target", None) or node.targets[0])
                found[name if node is top else f"{top.name}.{name}"] = lines[node.lineno - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize("script", DIFFERENT, ids=short_name)
def test_shared_definitions_are_equal(script):
    ours, theirs = definitions(script), definitions(quantile)
    assert {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]} == set(
        DIFFERENT[script].split()
    )


def test_a_script_keeps_to_its_cap(script):
    assert script.SOURCE.read_text().count("\n") <= CAPS[script]


def test_a_module_of_the_tools_keeps_to_its_cap():
    assert max(path.read_text().count("\n") for path in ROOT.glob("distppo_tools/**/*.py")) <= 350


def test_a_script_imports_and_states_only_the_projects_dependencies(script):
    source = script.SOURCE.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert packages == {"torch", "numpy", "gymnasium", "tyro", "filelock"}  # torch brings filelock
    header = source.split("# ///")[1].removeprefix(" script").replace("\n# ", "\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tomllib.loads(header)["dependencies"] == project["dependencies"]
