"""The scripts are there to be read, so each has a cap on its lines."""

import re
import tomllib

import pytest
from support import ROOT

CAPS = {
    "minimal/quantile.py": 450,
    "minimal/categorical.py": 450,
    "minimal/modes.py": 450,
    "minimal/cvar.py": 550,
    "distppo_quantile.py": 3241,
    "distppo_categorical.py": 3303,
    "recurrent_ppo_modes.py": 2852,
}


@pytest.mark.parametrize("path", CAPS)
def test_a_script_keeps_to_its_cap(path):
    text = (ROOT / path).read_text()
    assert text.count("\n") <= CAPS[path] and len(re.findall(r"\bAny\b", text)) <= 60


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]) <= 11_000


def test_a_script_states_the_projects_dependencies(script):
    header = (ROOT / f"{script.__name__}.py").read_text().split("# ///")[1].removeprefix(" script")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tomllib.loads(header.replace("\n# ", "\n"))["dependencies"] == project["dependencies"]
