"""All that a script calls."""

from contextlib import ExitStack

from .cvar.agent import cvar_agent
from .cvar.callback import SelectPolicy
from .interface import Args, Callback, Script, is_risky
from .saved.checkpoints import saved_args
from .saved.evaluation import evaluate_saved, print_evaluation
from .saved.loading import load_policy
from .training.best import KeepBest
from .training.resuming import Resume, WarmStart
from .training.single_env import make_single_env
from .training.tracking import Track
from .training.video import Film
from .training.workers import make_async_envs

__all__ = [
    "cvar_agent",
    "evaluate_saved",
    "load_policy",
    "make_async_envs",
    "make_callbacks",
    "make_single_env",
    "print_evaluation",
    "saved_args",
]


def make_callbacks(script: Script, args: Args, cleanup: ExitStack) -> tuple[Args, list[Callback]]:
    """The settings to train with, and the callbacks that they ask for. Loading comes first."""
    callbacks: list[Callback] = []
    if args.resume:
        resume = Resume(script, args, cleanup)
        args = resume.args
        callbacks.append(resume)
    elif args.init_from:
        warm_start = WarmStart(script, args)
        args = warm_start.args
        callbacks.append(warm_start)
    if is_risky(vars(args)):
        callbacks.append(SelectPolicy(script))
    if args.eval_every:
        callbacks.append(KeepBest(script, args))
    if args.capture_video:
        callbacks.append(Film(script, args))
    if args.track:
        callbacks.append(Track(script))
    return args, callbacks
