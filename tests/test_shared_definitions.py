"""The scripts repeat their common parts on purpose. These tests keep the copies identical."""

import ast
import sys
from pathlib import Path

import pytest
from support import categorical, modes, quantile

# What may differ, and why. A class is compared method by method, and Args field by field.
ITS_OWN = {
    "__doc__": "each script introduces itself",
    "Args.__doc__": "likewise in --help",
    "Args.__post_init__": "checks of the script's own flags",
    "(SCRIPT, FORMAT_VERSION)": "names the script in its checkpoints",
    "NETWORK_SETTINGS": "the flags that shape the critics' output",
    **{f"Critics.{name}": "the kind of critic" for name in ("__doc__", "__init__", "forward", "losses")},
    "make_batch": "targets take the critics' form",
}
CATEGORICAL_DIFFERS = ITS_OWN | {
    "Args.vf_clip_mode": "another default",
    "Args.gae_lambda": "another default",
    "Critics.distribution": "fixed values instead of fixed probabilities",
    "popart": "moves logits between atoms",
    "Run.__init__": "remembers whether it has warned about the support",
    "Run.warn": "warns about targets outside the support",
}
MODES_DIFFERS = ITS_OWN | {
    "Args.core": "more cores",
    "CORES": "more cores",
    "Agent.__init__": "no inputs for a CVaR limit",
    **{f"Player.{name}": "no inputs for a CVaR limit" for name in ("__init__", "inputs", "receive", "forget")},
    "Agent.replay": "gradient checkpointing",
    "Agent.predict": "a number instead of a distribution",
    "Policy.predict": "a number instead of a distribution",
    "collect_rollout": "keeps every state, and no return so far",
    "update": "minibatches of windows",
    "train": "adapts a window instead of a multiplier",
    "Run.__init__": "saves a window instead of a multiplier",
    "idle_settings": "the script's own flags",
    "Run.record": "no histograms",
    "describe_episodes": "no spread and no CVaR",
    "report": "no CVaR",
}


def definitions(script):
    """The text of each top-level definition and of each class member, with its decorators and comments."""
    source = Path(script.__file__).read_text()
    lines, found = source.splitlines(), {}

    def text(node):
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[first - 1 : node.end_lineno])

    def visit(body, prefix):
        name = prefix + "__doc__"
        for node in body:
            if isinstance(node, ast.ClassDef):
                found[node.name] = lines[node.lineno - 1]
                visit(node.body, node.name + ".")
            elif isinstance(node, ast.FunctionDef):
                found[prefix + node.name] = text(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                name = prefix + ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                found[name] = text(node)
            elif isinstance(node, ast.Expr):  # the docstring of the module, of a class, or of the field above
                found[name] = found.get(name, "") + text(node)

    visit(ast.parse(source).body, "")
    return found


@pytest.mark.parametrize(
    ("first", "second", "exceptions"),
    [
        (quantile, categorical, CATEGORICAL_DIFFERS),
        (quantile, modes, MODES_DIFFERS),
        (categorical, modes, MODES_DIFFERS),
    ],
    ids=["quantile-categorical", "quantile-modes", "categorical-modes"],
)
def test_shared_names_have_the_same_text_but_for_the_exceptions(first, second, exceptions):
    ours, theirs = definitions(first), definitions(second)
    different = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    if first is categorical:  # it inherits its differences from the quantile script
        assert different <= exceptions.keys() | CATEGORICAL_DIFFERS.keys()
    else:
        assert different == exceptions.keys()


def test_a_script_imports_only_its_five_dependencies_and_the_standard_library(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert packages == {"torch", "numpy", "gymnasium", "tyro"}  # tensorboard comes in through torch
