import gc
import json
import signal
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from forking import Forked
from support import ALL, DISTRIBUTIONAL, short_name

from distppo_tools.cvar import agent, budget, settings
from distppo_tools.experiments import jobs


def pytest_generate_tests(metafunc):
    """A test that asks for a `script` runs on each, unless it names its own."""
    marked = str([mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")])
    for name, scripts in {"script": ALL, "distributional": DISTRIBUTIONAL}.items():
        if name in metafunc.fixturenames and name not in marked:
            metafunc.parametrize(name, scripts, ids=short_name)


def pytest_collection_finish():
    """By now there are a million lasting objects, which each garbage collection would visit."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # a script adds its working folder
    # Waiting for the disk guards only against a power cut.
    monkeypatch.setattr("os.fsync", lambda file: None)
    ours = gym.spec("Venture-v0")
    handlers = {
        number: signal.getsignal(number)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    yield
    gym.registry["Venture-v0"] = ours  # importing ale_py gives that name to an Atari game
    for number, handler in handlers.items():  # a script's main() sets its own
        signal.signal(number, handler)


@pytest.fixture
def brief_selection(monkeypatch):
    """For a test that runs under a CVaR limit, and does not care how good the
    selected policy is.
    """
    brief = partial(settings.CvarSettings, selection_rounds=2)
    monkeypatch.setattr(agent, "read_settings", lambda _, text: brief(**json.loads(text)))
    monkeypatch.setattr(budget, "PROBE_STEPS", 8)


@pytest.fixture
def forked_jobs(monkeypatch):
    """A sweep forks its runs. test_sweep.py starts them as a user's sweep does."""
    monkeypatch.setattr(jobs, "subprocess", SimpleNamespace(Popen=Forked, DEVNULL=None))


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    yield wandb
    wandb.teardown()
