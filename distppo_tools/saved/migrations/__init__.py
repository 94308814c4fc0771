"""Turns what an earlier release stored into today's format. No other code asks for a version.

to_format_6.py   formats 1 to 5, and the folders of the former scripts in minimal/
to_format_7.py   format 6
agents.py        what makes an old network act as it did
releases.txt     the hash of each script that was ever released, unchanged
"""

import json
from pathlib import Path

from ...interface import Agent
from . import agents, to_format_6, to_format_7
from .agents import adapt, restore_action_space
from .to_format_6 import SAFE_GLOBALS

__all__ = ["SAFE_GLOBALS", "adapt", "restore_action_space"]

MINIMAL_FILE = "agent.pt"


def checkpoint_path(folder: Path) -> Path:
    path = folder / "checkpoint.pt"
    return folder / MINIMAL_FILE if not path.exists() and (folder / MINIMAL_FILE).exists() else path


def as_checkpoint(path: Path, content: dict) -> dict:
    if path.name == MINIMAL_FILE:
        summary = json.loads(path.with_name("summary.json").read_text())
        return to_format_6.from_minimal(content, summary)
    return content | {"format_version": int(content["format_version"])}


def upgrade(checkpoint: dict, newest: int) -> dict:
    """Convert all but the weights, which wait for `prepare`."""
    version = checkpoint["format_version"]
    if version > newest:
        raise ValueError(f"has the newer format {version}; update this script")
    checkpoint = to_format_6.upgrade(checkpoint)
    return to_format_7.upgrade(checkpoint) if version < 7 else checkpoint


def prepare(agent: Agent, checkpoint: dict) -> None:
    """Make the checkpoint's weights and the agent's layers fit each other, in place."""
    if checkpoint["format_version"] < 6:
        to_format_6.upgrade_weights(checkpoint, agent)
    agents.inherit(agent, checkpoint)


def inherited_settings(checkpoint: dict) -> dict:
    """Those that --init-from takes over, because the format had other defaults for them."""
    is_old = checkpoint["format_version"] < 4
    names = ["initial_std", "encoder", "action_masks"] if is_old else []
    return {name: checkpoint["args"][name] for name in names}


def is_released(script_hash: str) -> bool:
    return script_hash in Path(__file__).with_name("releases.txt").read_text().split()
