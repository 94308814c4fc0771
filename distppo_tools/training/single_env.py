"""An environment that is registered in vector form alone, as a single one that takes wrappers."""

import gymnasium as gym
import numpy as np
from torch import Tensor


def make_single_env(name: str, disable_env_checker: bool, **kwargs: object) -> gym.Env:
    """Takes what gym.make does."""
    limit = kwargs.get("max_episode_steps")
    if limit == -1:  # a vector form would take that for a limit that has been reached
        raise gym.error.Error("a vector form's time limit cannot be lifted; give a large one")
    vector = gym.make_vec(name, 1, **dict(kwargs))  # type: ignore[arg-type]
    for space in ("single_observation_space", "single_action_space"):
        if not hasattr(vector, space):
            raise gym.error.Error(f"the vector form has no {space}")
    if vector.spec and isinstance(limit, int):
        vector.spec.max_episode_steps = limit
    return OneOfVector(vector)


def first(value: object) -> object:
    """The entry of environment 0 in a batch of arrays or tensors, which may be nested."""
    if isinstance(value, dict):
        present = [key for key in value if np.all(first(value.get(f"_{key}", True)))]  # type: ignore
        return {key: first(value[key]) for key in present if not str(key).startswith("_")}
    if isinstance(value, tuple):
        return tuple(map(first, value))
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return value[0]
    return value


class OneOfVector(gym.Env):
    def __init__(self, vector: gym.vector.VectorEnv) -> None:
        self.vector = vector
        self.spec = vector.spec
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        if hasattr(vector, "action_masks"):
            self.action_masks = lambda: first(vector.action_masks())

    def unbatch(self, observations: object, infos: dict) -> tuple[object, dict]:
        """A form that resets in the step that ends has put that step's results aside."""
        info = first(infos)
        assert isinstance(info, dict)
        observation = info.pop("final_obs", first(observations))
        return observation, info.get("final_info", info)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.unbatch(*self.vector.reset(seed=seed, options=options))

    def step(self, action: object) -> tuple:
        observations, *outcome, infos = self.vector.step(np.array([action]))
        observation, info = self.unbatch(observations, infos)
        return observation, *map(first, outcome), info

    def close(self) -> None:
        self.vector.close()
