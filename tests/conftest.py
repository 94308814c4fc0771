import gc
import io
import signal
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from forking import Forked
from support import ALL, DISTRIBUTIONAL, short_name
from torch.utils._pytree import tree_map_only

from distppo_tools import jobs
from distppo_tools.cvar import budget, selection

# What these folders and files test is the same text in each script, as test_scripts.py shows, or lies in the tools.
# So each of their tests gets one script, which its name picks.
SHARED = {"environments", "runs", "cvar", "changes", "tools", "defaults", "test_exploration.py"}


def pytest_generate_tests(metafunc):
    marked = str([mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")])
    for name, scripts in {"script": ALL, "distributional": DISTRIBUTIONAL}.items():
        if name in metafunc.fixturenames and name not in marked:
            if SHARED & set(metafunc.definition.path.parts[-2:]):
                scripts = [scripts[zlib.crc32(metafunc.definition.name.encode()) % len(scripts)]]
            metafunc.parametrize(name, scripts, ids=short_name)


def pytest_collection_finish():
    """By now torch and the rest have made a million lasting objects, which each garbage collection would go through."""
    gc.freeze()
    gc.set_threshold(50_000)


for script in ALL:  # the tests make thousands of Args, and each would compile the annotations again
    hints = script.get_type_hints(script.Args)
    script.get_type_hints = lambda *_, hints=hints: hints


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # a script adds its working folder
    monkeypatch.setattr("os.fsync", lambda file: None)  # waiting for the disk guards only against a power cut
    ours = gym.spec("Venture-v0")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    gym.registry["Venture-v0"] = ours  # importing ale_py gives that name to an Atari game
    for number, handler in handlers.items():  # a script's main() sets its own
        signal.signal(number, handler)


@pytest.fixture
def each_checkpoint_parsed_once(monkeypatch):
    """For a test that opens the same files again and again: torch's safe unpickler is written in Python, and slow."""
    load, parsed = torch.load, {}

    def remembering(file, **options):
        data = file.read_bytes() if isinstance(file, Path) else file.read()
        if data not in parsed:
            parsed[data] = load(io.BytesIO(data), **options)
        return tree_map_only(torch.Tensor, torch.clone, parsed[data])

    monkeypatch.setattr(torch, "load", remembering)


@pytest.fixture
def brief_selection(monkeypatch):
    """For a test that runs under a CVaR limit, and does not care how good the selected policy is."""
    monkeypatch.setattr(selection, "ROUNDS", 2)
    monkeypatch.setattr(budget, "PROBE_STEPS", 8)


@pytest.fixture
def native_evaluation(monkeypatch):
    """For a task whose episodes end by themselves. Without a step limit, an evaluation can take its vector form."""
    for script in ALL:
        monkeypatch.setattr(script, "EVAL_STEP_LIMIT", 0)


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
