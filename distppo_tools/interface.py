"""What the tools use of a script. A changed copy works as long as it keeps these names.

The tools never import a script: they are handed one. A type checker reads the quantile script's
classes in place of those of whichever script that is.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

import gymnasium as gym
from gymnasium.vector import VectorEnv
from numpy import ndarray as Array
from torch import Tensor

if TYPE_CHECKING:
    from distppo_quantile import (
        Agent,
        Args,
        BoxActions,
        Collector,
        Episodes,
        FittedArgs,
        Rollout,
        Run,
        RunningStats,
        Task,
    )
else:
    # A class of the tools that derives from one of these gets its real base from `extend`.
    Agent = Args = BoxActions = Collector = Episodes = FittedArgs = object
    Rollout = Run = RunningStats = Task = object

Logs = dict[str, float]
Values = TypeVar("Values", Array, Tensor)
Record = TypeVar("Record")
Extension = TypeVar("Extension")
SomeAgent = TypeVar("SomeAgent", bound=Agent)


class Script(Protocol):
    """A script's module."""

    SCRIPT: str
    SOURCE: Path
    SOURCE_CODE: bytes
    FORMAT_VERSION: int
    EVAL_EPISODES: int
    SettingError: type[Exception]
    TrainingError: type[Exception]

    # Settings and messages
    def require(self, holds: object, message: str) -> None: ...
    def say(self, message: str) -> None: ...
    def flag(self, name: str) -> str: ...
    def setting_types(self) -> dict: ...
    def settings(self, args: Args) -> dict: ...
    def env_kwargs(self, *layers: str) -> dict: ...
    def for_evaluation(self, args: FittedArgs) -> FittedArgs: ...
    def fit_defaults(self, args: Args, task: Task) -> FittedArgs: ...
    def checked_size(self, args: FittedArgs, task: Task) -> FittedArgs: ...
    def check_held_out(self, args: FittedArgs, task: Task) -> None: ...

    # Environments and playing
    def registered_id(self, env_id: str) -> str: ...
    def read_task(self, args: Args) -> Task: ...
    def make_env(self, args: Args, step_limit: int = 0) -> gym.Env: ...
    def make_envs(self, args: Args, count: int, step_limit: int = 0) -> VectorEnv: ...
    def make_agent(self, args: Args, task: Task) -> Agent: ...
    def isolated(self, args: Args, *keys: int) -> AbstractContextManager[int]: ...
    def as_array(self, value: object) -> Array: ...
    def find_mask(self, observation: object, info: dict, method: None) -> object: ...
    def map_fields(self, function: Callable, *records: Record) -> Record: ...
    def evaluation_rollouts(self, agent: Agent, stream: int) -> Iterator[Rollout]: ...
    def play_episodes(self, agent: Agent, stream: int = 2) -> Episodes: ...
    def describe_episodes(self, agent: Agent, episodes: Episodes) -> dict: ...
    def print_result(self, result: dict) -> None: ...

    # The run's folder
    def folder_lock(self, folder: Path) -> AbstractContextManager: ...
    def serialize(self, checkpoint: dict) -> bytes: ...
    def write(self, path: Path, data: bytes | dict) -> None: ...

    # Equations; only the distributional scripts have the second
    def gae(
        self,
        rewards: Values,
        values: Values,
        terminal: Values,
        done: Values,
        gamma: float,
        lam: float,
    ) -> Values: ...
    def sample_cvar(self, returns: Array, alpha: float) -> tuple[float, float]: ...

    # Classes; last, as they hide the types of the same names
    Args: type[Args]
    Agent: type[Agent]
    BoxActions: type[BoxActions]
    Rollout: type[Rollout]
    RunningStats: type[RunningStats]
    Task: type[Task]


class Callback:
    """Like a script's own Callback, and it knows that script."""

    def __init__(self, script: Script) -> None:
        self.script = script

    def on_start(self, run: Run) -> None: ...
    def on_update(self, run: Run, logs: Logs) -> None: ...
    def on_end(self, run: Run) -> None: ...


def extend(base: type, extension: type[Extension], **members: object) -> type[Extension]:
    """`extension` as a subclass of one of the script's classes."""
    return cast(type[Extension], type(base.__name__, (extension, base), members))


def having(agent: SomeAgent, **changes: object) -> SomeAgent:
    """The same network and statistics, under other settings."""
    other = copy.copy(agent)
    other.args = changed(agent.args, changes)
    return other


def changed(args: Record, changes: dict) -> Record:
    return cast(Record, replace(cast(Args, args), **changes))


def is_risky(settings: dict) -> bool:
    return settings.get("cvar_limit") is not None or bool(settings.get("cvar_frontier"))
