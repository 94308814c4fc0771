"""--async-envs: a process for each environment, and no hang when one fails, dies or sticks.

The main process never builds an environment, because some simulators start only once in a process.
"""

import multiprocessing
import os
import random
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper, concatenate, create_empty_array

from ..interface import Args, Script

Maker = Callable[[], gym.Env]


def make_async_envs(
    script: Script, args: Args, count: int, step_limit: int
) -> gym.vector.VectorEnv:
    in_pool = multiprocessing.current_process().daemon
    cure = "use a ProcessPoolExecutor instead"
    script.require(not in_pool, f"--async-envs cannot start workers inside a Pool; {cure}")
    spec = gym.registry.get(script.registered_id(args.env_id))
    make = partial(make_in_worker, partial(script.make_env, args, step_limit), spec)
    blank = read_spaces(script, partial(make, 0))
    main_pid = os.getpid()

    def make_one(seed: int) -> gym.Env:
        # Gymnasium also calls this in the main process, only to read the spaces.
        return blank if os.getpid() == main_pid else make(seed)

    makers: list[Maker] = [partial(make_one, random.getrandbits(32)) for _ in range(count)]
    return Workers(makers, script.TrainingError)


def make_in_worker(make: Maker, spec: EnvSpec | None, seed: int) -> gym.Env:
    """A worker outlives Ctrl-C, until the main process has saved, but never the main process."""
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # a forked process would wait for torch's lost threads for ever
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)  # or all would draw the same global numbers
    if spec:  # a spawned worker lacks what the caller's code has registered
        gym.registry.setdefault(spec.id, spec)
    return InWorker(make())


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def read_spaces(script: Script, make: Maker) -> gym.Env:
    """An empty environment with the spaces of a real one, which a short-lived process builds."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=send_spaces, args=(CloudpickleWrapper(make), sender))
    process.start()
    sender.close()
    try:
        kind, content = cloudpickle.loads(receiver.recv_bytes())
    except EOFError:
        raise script.TrainingError("a worker process has died") from None
    finally:
        process.kill()
        process.join()
    if kind == script.SettingError.__name__:
        raise script.SettingError(f"in a worker process, {content}")
    if kind != "spaces":
        raise script.TrainingError(f"a worker could not make its environment:\n{content}")
    blank: gym.Env = gym.Env()
    blank.observation_space, blank.action_space = content
    return blank


def send_spaces(make: Maker, sender: Connection) -> None:
    message: tuple[str, object]
    try:
        with make() as env:
            message = "spaces", (env.observation_space, env.action_space)
    except Exception as error:  # the main process raises it
        kind = type(error).__name__
        message = kind, str(error) if kind == "SettingError" else traceback.format_exc()
    sender.send_bytes(cloudpickle.dumps(message))


def without_text(space: gym.Space) -> gym.Space:
    """The scripts ignore text, and shared memory cannot hold it."""
    if isinstance(space, spaces.Dict):
        kept = [(key, part) for key, part in space.items() if part.dtype != np.dtype(str)]
        return spaces.Dict([(key, without_text(part)) for key, part in kept])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(without_text, space))
    return space


class InWorker(gym.Wrapper):
    """Raises every error as text, because one that cannot be pickled would hang the run."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = without_text(env.observation_space)
        self.batch = cast(np.ndarray, create_empty_array(self.observation_space, 1))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.guarded("reset", partial(self.env.reset, seed=seed, options=options))

    def step(self, action: object) -> tuple:
        return self.guarded("step", partial(self.env.step, action))

    def guarded(self, name: str, method: Callable[[], tuple]) -> tuple:
        try:
            result = method()
            # Shared memory takes any shape and dtype, so check them as a single process does.
            concatenate(self.observation_space, result[:1], self.batch)
        except Exception:
            raise gym.error.Error(f"a worker's {name}() raised\n{traceback.format_exc()}") from None
        return result


class Workers(gym.vector.AsyncVectorEnv):
    def __init__(self, makers: list[Maker], failure: type[Exception]) -> None:
        self.failure = failure
        with self.guard():
            super().__init__(makers, daemon=False)  # a daemon may start no process of its own

    @contextmanager
    def guard(self) -> Iterator[None]:
        """After any fault or signal, kill the workers: a dead or stuck one would never close."""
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

    def reset(self, *, seed: int | list | None = None, options: dict | None = None) -> tuple:
        with self.guard():
            return super().reset(seed=seed, options=options)

    def step(self, actions: object) -> tuple:
        with self.guard():
            return super().step(actions)

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        with self.guard():
            return super().call(name, *args, **kwargs)

    def set_attr(self, name: str, values: object) -> None:
        with self.guard():
            super().set_attr(name, values)

    def close(self, **kwargs: object) -> None:
        # A signal to the whole group may have ended the workers already.
        with suppress(self.failure), self.guard():
            super().close(**kwargs)
