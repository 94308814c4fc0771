"""The scripts are there to be read and copied: each stands alone, and repeats
the others exactly.
"""

import ast
import sys
import tomllib

import pytest
from support import ROOT, categorical, modes, quantile, short_name

# The definitions that differ from the quantile script's on purpose. All others that both have must
# be the same text.
DIFFERENT = {
    categorical: """SCRIPT Args.vf_clip_mode fit_defaults fit_horizon Targets.returns make_targets
        popart Critics.__init__ Critics.forward Critics.means Critics.lower Critics.losses RANGES
        checked_size Run.check_health""",
    modes: """SCRIPT Args.core train Targets.returns Targets.old_predictions make_targets update
        ppo_loss Critics.__init__ Critics.forward Critics.lower Critics.losses Agent.__init__
        Agent.replay Agent.predict RANGES make_agent checked_size describe_episodes Run.__init__
        Run.record Run.count load_policy check_args""",
}


def definitions(script):
    """The text of each function, method and constant."""
    source = script.SOURCE.read_text()
    lines, found = source.splitlines(), {}
    for top in ast.parse(source).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign):
                name = getattr(node, "name", None) or ast.unparse(
                    getattr(node, "target", None) or node.targets[0]
                )
                found[name if node is top else f"{top.name}.{name}"] = lines[
                    node.lineno - 1 : node.end_lineno
                ]
    return found


@pytest.mark.parametrize("script", DIFFERENT, ids=short_name)
def test_shared_definitions_are_equal(script):
    ours, theirs = definitions(script), definitions(quantile)
    assert {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]} == set(
        DIFFERENT[script].split()
    )


def test_a_script_imports_and_states_only_the_projects_dependencies(script):
    source = script.SOURCE.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names.remove("distppo_tools.policy")  # for a type checker only
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert packages == {"torch", "numpy", "gymnasium", "tyro", "filelock"}  # torch brings filelock
    header = source.split("# ///")[1].removeprefix(" script").replace("\n# ", "\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tomllib.loads(header)["dependencies"] == project["dependencies"]
