import gymnasium as gym
import pytest
import torch
from support import ALL, DISTRIBUTIONAL, categorical, quantile, short_name

PLUMBING = "environments evaluation experiments faults hosts pixels_and_masks processes seams spaces wild_envs"
SHARED = "advantages cvar frontier non_finite reports rollout settings"  # by the two distributional scripts


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Much of the other long scripts is a checked copy of the quantile script. `-m copies` tests that again."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        script = given.get("script", given.get("distributional", quantile))
        topic = item.path.stem.removeprefix("test_")
        if (topic in PLUMBING.split() and script is not quantile) or (
            topic in SHARED.split() and script is categorical
        ):
            item.add_marker("copies")


@pytest.fixture(params=ALL, ids=short_name)
def script(request):
    return request.param


@pytest.fixture(params=DISTRIBUTIONAL, ids=short_name)
def distributional(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    ours = gym.spec("Venture-v0")
    yield
    gym.registry["Venture-v0"] = ours  # importing ale_py gives that name to an Atari game
