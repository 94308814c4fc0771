"""An environment that is registered in vector form alone, as a single one that can take wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np

from .interface import Json


def make_single_env(name: str, disable_env_checker: bool, **kwargs: Any) -> gym.Env:
    """Takes what gym.make does."""
    limit = kwargs.get("max_episode_steps")
    if limit == -1:  # to gym.make that lifts the limit, but a vector form would take it for one that has been reached
        raise gym.error.Error("it has a vector form only, whose time limit cannot be lifted; give a large one")
    return OneOfVector(gym.make_vec(name, 1, **kwargs), limit)


class OneOfVector(gym.Env):
    def __init__(self, vector: gym.vector.VectorEnv, time_limit: int | None) -> None:
        self.vector = vector
        self.spec = vector.spec
        if self.spec and time_limit:
            self.spec.max_episode_steps = time_limit
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def first(self, observations: object, infos: Json) -> tuple[object, Json]:
        arrays = {key: x for key, x in infos.items() if isinstance(x, np.ndarray)}
        info = {key: x[0] for key, x in arrays.items() if np.all(infos.get(f"_{key}", True))}
        if isinstance(infos.get("episode"), dict):
            info["episode"] = infos["episode"]
        return info.get("final_obs", next(gym.vector.utils.iterate(self.vector.observation_space, observations))), info

    def reset(self, **kwargs: Any) -> tuple[object, Json]:
        return self.first(*self.vector.reset(**kwargs))

    def step(self, action: object) -> tuple[object, float, bool, bool, Json]:
        observations, rewards, terminated, truncated, infos = self.vector.step(np.array([action]))
        observation, info = self.first(observations, infos)
        return observation, rewards[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self.vector.close()
