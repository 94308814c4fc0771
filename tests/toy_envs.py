"""Awkward environments. Each is registered under a fixed name, so that other processes can import it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(low, high, shape, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


SPACES = {
    "box": lambda: box(-1, 1, (3,)),
    "discrete": lambda: spaces.Discrete(2),
    "discrete_start": lambda: spaces.Discrete(3, start=-1),
    "multi_discrete": lambda: spaces.MultiDiscrete([2, 5, 3], start=[1, -2, 0]),
    "multi_discrete_2d": lambda: spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "multi_binary": lambda: spaces.MultiBinary(3),
    "multi_binary_2d": lambda: spaces.MultiBinary([2, 2]),
    "wide": lambda: box(0, 100, (2,)),
    "matrix": lambda: box(-1, 1, (2, 3)),
    "unbounded": lambda: box(-np.inf, np.inf, (2,)),
    "half_bounded": lambda: box(5, np.inf, (2,)),
    "float64": lambda: box(-0.1, 0.3, (2,), np.float64),
    "integer": lambda: box(-2, 3, (2,), np.int64),
    "scalar": lambda: box(-1, 1, ()),
    "image": lambda: box(0, 255, (6, 6, 3), np.uint8),
    "nested": lambda: spaces.Dict(
        a=box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.Dict(c=spaces.MultiBinary(2))])
    ),
    "with_text": lambda: spaces.Dict(position=box(-1, 1, (2,)), story=spaces.Text(8)),
    "text": lambda: spaces.Text(8),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]),
}


class Toy(gym.Env):
    """Random observations. Pays offset + scale * (the action's first entry), and insists on legal actions."""

    def __init__(self, observe="box", act="discrete", length=5, offset=0, scale=1, quirk=None, end="terminated"):
        self.observation_space, self.action_space = SPACES[observe](), SPACES[act]()
        self.length, self.offset, self.scale, self.quirk, self.end = length, offset, scale, quirk, end
        self.reused, self.steps = np.zeros(3, np.float32), 0
        if quirk == "broken_constructor":
            raise TypeError("the user's own bug")

    def observe(self):
        observation = self.observation_space.sample()
        if self.quirk == "same_array":
            self.reused[:] = observation
            return self.reused
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
            self.odd = seed % 2
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert np.asarray(action).dtype == self.action_space.dtype
        self.t, self.steps = self.t + 1, self.steps + 1
        observation, reward, info = self.observe(), self.offset + self.scale * float(np.ravel(action)[0]), {}
        match self.quirk:
            case "int_reward":
                reward = int(reward)
            case "numpy_reward":
                reward = np.float32(reward)
            case "array_reward":
                reward = np.array([reward])
            case "mixed_info":
                info = {"level": None if self.odd else 1}
            case "nan_reward" if self.steps == 30 and self.odd:
                reward = np.nan
            case "inf_observation" if self.steps == 30 and self.odd:
                observation[1] = np.inf
            case "outside":
                observation = -1
            case "broken_step":
                raise ValueError("the user's own bug")
        done = self.t == self.length
        return observation, reward, done and self.end != "truncated", done and self.end != "terminated", info


class Uneven(gym.Env):
    """Pays 1 a step. Episodes last 1 step under an even seed and 9 under an odd one."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.length = 9 if seed % 2 else 1
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 1.0, self.t == self.length, False, {}


gym.register("Toy-v0", Toy)
gym.register("Uneven-v0", Uneven)
