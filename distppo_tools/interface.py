"""What the tools use of a script. They are handed one, so a changed copy works as long as it keeps these names."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from numpy import ndarray as Array

Json = dict[str, Any]
Base: Any = object  # stands for the script's class, over which `extend` lays a class of the tools


class Script(Protocol):
    """A script's module. Of its classes, the tools use the public members of Agent, Collector and Run."""

    SCRIPT: str
    SOURCE: Path
    FORMAT_VERSION: int
    NARROWING: float
    USUAL: Json
    Args: Any
    Agent: Any
    Batch: Any
    BoxActions: Any
    CheckedEnv: Any
    Run: Any
    RunningStats: Any
    SettingError: type[Exception]
    TrainingError: type[Exception]

    def require(self, holds: object, message: str) -> None: ...
    def say(self, message: str) -> None: ...
    def flag(self, name: str) -> str: ...
    def write(self, path: Path, data: bytes | Json) -> None: ...
    def isolated(self, args: Any, *keys: int) -> AbstractContextManager[int]: ...
    def fit(self, args: Any, **defaults: Any) -> Any: ...
    def env_kwargs(self, *layers: str) -> Json: ...
    def inspect_env(self, args: Any) -> Any: ...
    def make_env(self, args: Any, step_limit: int = 0) -> Any: ...
    def make_envs(self, args: Any, count: int, step_limit: int = 0) -> Any: ...
    def make_agent(self, args: Any, env: Any) -> Any: ...
    def finished_episodes(self, rollout: Any, gamma: float) -> Any: ...
    def play_episodes(self, agent: Any, stream: int = 2, summarize: Callable = ...) -> Any: ...
    def describe_episodes(self, agent: Any, episodes: Any) -> Json: ...
    def gae(self, rewards: Array, values: Array, terminal: Array, done: Array, gamma: float, lam: float) -> Array: ...
    def sample_cvar(self, returns: Array, alpha: float) -> tuple[float, float]: ...  # of the distributional scripts


def extend(base: type, *extensions: type, **members: object) -> Any:
    """A subclass of one of the script's classes. The first of the extensions overrides all others."""
    return type(base.__name__, (*extensions, base), members)


def having(agent: Any, **changes: object) -> Any:
    """The same network and statistics, under other settings."""
    other = copy.copy(agent)
    other.args = replace(agent.args, **changes)
    return other


def is_risky(settings: Json) -> bool:
    return settings.get("cvar_limit") is not None or bool(settings.get("cvar_frontier"))
