"""All that a script calls."""

from .best import KeepingBest
from .checkpoints import saved_args
from .cvar.agent import cvar_agent
from .cvar.run import CvarRun
from .evaluation import evaluate_saved, print_evaluation
from .interface import Script, extend
from .policy import load_policy
from .resuming import Resuming
from .single_env import make_single_env
from .tracking import Tracking
from .video import Filming
from .workers import make_async_envs

__all__ = [
    "cvar_agent",
    "evaluate_saved",
    "extended_run",
    "load_policy",
    "make_async_envs",
    "make_single_env",
    "print_evaluation",
    "saved_args",
]


def extended_run(script: Script) -> type:
    """The script's Run, with --capture-video, --eval-every, --resume, --init-from, --track and CVaR."""
    return extend(script.Run, Filming, KeepingBest, Resuming, CvarRun, Tracking, script=script)
