"""--async-envs: a process for each environment, and no hang when one fails, dies or sticks."""

import multiprocessing
import os
import random
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .interface import Json, Script


def make_async_envs(script: Script, args: Any, count: int, step_limit: int) -> gym.vector.VectorEnv:
    in_pool = multiprocessing.current_process().daemon
    script.require(not in_pool, "--async-envs cannot start workers inside a Pool; use a ProcessPoolExecutor instead")
    make = partial(script.make_env, args, step_limit)
    spec = gym.registry.get(args.env_id)
    makers = [partial(make_in_worker, make, os.getpid(), random.getrandbits(32), spec) for _ in range(count)]
    return Workers(makers, script.TrainingError)


def make_in_worker(make: Callable[[], gym.Env], main_pid: int, seed: int, spec: Any) -> gym.Env:
    """A worker outlives Ctrl-C, until the main process has saved, but never the main process."""
    if os.getpid() == main_pid:  # Gymnasium makes one here, to read its spaces
        return make()
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()
    torch.set_num_threads(1)  # a forked process has lost torch's other threads, and would wait for them for ever
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):  # or all would draw the same global numbers
        set_seed(seed)
    if spec:  # a spawned worker lacks what the caller's code has registered
        gym.registry.setdefault(spec.id, spec)
    return ErrorsAsText(make())


class ErrorsAsText(gym.Wrapper):
    """A worker that raises what cannot be pickled would hang the run."""

    def reset(self, **kwargs: Any) -> tuple[Any, Json]:
        return self.as_text(self.env.reset, **kwargs)

    def step(self, action: Any) -> Any:
        return self.as_text(self.env.step, action)

    def as_text(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception:
            raise gym.error.Error(f"a worker's {method.__name__}() raised\n{traceback.format_exc()}") from None


class Workers(gym.vector.AsyncVectorEnv):
    def __init__(self, makers: list, failure: type[Exception]) -> None:
        self.failure = failure
        with self.guard():
            super().__init__(makers, daemon=False)  # a daemon may start no process of its own

    @contextmanager
    def guard(self) -> Iterator[None]:
        """After any fault or signal, kill the workers: asked to close, a dead or a stuck one would never answer."""
        try:
            yield
        except BaseException as error:
            self.closed = True
            for process in getattr(self, "processes", ()):
                process.kill()
                process.join()
            if isinstance(error, EOFError | ConnectionError):
                raise self.failure("a worker process has died") from None
            if type(error) is gym.error.Error:
                raise self.failure(str(error)) from None
            raise

    def reset(self, **kwargs: Any) -> Any:
        with self.guard():
            return super().reset(**kwargs)

    def step(self, actions: Any) -> Any:
        with self.guard():
            return super().step(actions)

    def close(self, **kwargs: Any) -> None:
        with suppress(self.failure), self.guard():  # a signal to the whole group has ended the workers already
            super().close(**kwargs)
