import signal
import zlib

import gymnasium as gym
import pytest
import torch
from support import ALL, DISTRIBUTIONAL, short_name

# What these folders and files test is the same text in each script, as test_scripts.py shows, or lies in the tools.
# So each of their tests gets one script, which its name picks.
SHARED = {"environments", "runs", "cvar", "changes", "tools", "defaults"}


def pytest_generate_tests(metafunc):
    marked = str([mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")])
    for name, scripts in {"script": ALL, "distributional": DISTRIBUTIONAL}.items():
        if name in metafunc.fixturenames and name not in marked:
            if SHARED & set(metafunc.definition.path.parts[-2:]):
                scripts = [scripts[zlib.crc32(metafunc.definition.name.encode()) % len(scripts)]]
            metafunc.parametrize(name, scripts, ids=short_name)


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    ours = gym.spec("Venture-v0")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    gym.registry["Venture-v0"] = ours  # importing ale_py gives that name to an Atari game
    for number, handler in handlers.items():  # a script's main() sets its own
        signal.signal(number, handler)


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    yield wandb
    wandb.teardown()
