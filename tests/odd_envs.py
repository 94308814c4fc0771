"""Environments that are ordinary to their authors, and odd to a script."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from toy_envs import Toy, box


class EndingEarly(gym.Wrapper):
    """Ends four episodes of five at their second step."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes, self.t = self.episodes + 1, 0
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, terminated, *rest = self.env.step(action)
        self.t += 1
        return observation, reward, terminated or (self.t == 2 and self.episodes % 5 > 0), *rest


def ending_early(env):
    return EndingEarly(gym.wrappers.RecordEpisodeStatistics(env))


class LastCorner(gym.Env):
    """Name which channel is lit in the last four rows and columns."""

    observation_space, action_space = box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour, self.image = self.np_random.integers(2), self.observation_space.low.copy()
        self.image[-4:, -4:, self.colour] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.colour), True, False, {}


class Batched(gym.vector.VectorEnv):
    """Has no single form. One of four actions is allowed, and an episode has three steps."""

    def __init__(self, num_envs, where, tensors):
        self.num_envs, self.where, self.wrap = (
            num_envs,
            where,
            torch.tensor if tensors else np.array,
        )
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Dict(x=box(0, 9, (1,)))
        self.single_action_space = spaces.Discrete(4)
        if where == "observation":
            self.single_observation_space["action_mask"] = spaces.MultiBinary(4)
        if where == "method":
            self.action_masks = lambda: self.wrap(self.mask)

    def show(self):
        self.mask = np.eye(4, dtype=np.int8)[self.np_random.integers(4, size=self.num_envs)]
        observation, info = {"x": self.wrap(np.full((self.num_envs, 1), self.t, np.float32))}, {}
        if self.where != "method":
            (info if self.where == "info" else observation)["action_mask"] = self.wrap(self.mask)
        return observation, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, actions):
        assert self.t == 3 or self.mask[range(self.num_envs), actions].all(), "a masked action"
        self.t = (self.t + 1) % 4
        observation, info = self.show()
        done = np.full(self.num_envs, self.t == 3)
        info |= {"episode": {"r": self.wrap(70.0 * done)}, "_episode": self.wrap(done)}
        outcome = np.full(self.num_envs, float(self.t > 0)), done, done & False
        return observation, *map(self.wrap, outcome), info


class Spaceless(gym.vector.VectorEnv):
    def __init__(self, num_envs):
        self.num_envs = num_envs


class Costly(Toy):
    def step(self, action):
        *result, _ = super().step(action)
        others = {"contacts": np.zeros(2 + self.odd), "nothing": None}
        return *result, {"cost": 0.5 if self.odd else 0, "parts": {"fuel": np.array([7])}, **others}


class Once(Toy):
    started = False

    def __init__(self):
        assert not Once.started, "the simulator has been started in this process before"
        Once.started = True
        super().__init__()


class OnlyText(Toy):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(story=spaces.Text(8))


class OldStyle(Toy):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32)


class Typo(Toy):
    def __init__(self, code):
        exec(code)


class Unaskable(Toy):
    def action_masks(self):
        raise NotImplementedError


class OwnLuck(Toy):
    """One N(0, 1) reward, from a generator that ignores the seed, unless it is `seeded`."""

    def __init__(self, seeded=False):
        super().__init__(observe="discrete", length=1)
        self.own = None if seeded else np.random.default_rng(42)

    def step(self, action):
        return 0, (self.own or self.np_random).normal(), True, False, {}


class Scarred(Toy):
    """Pays 0, but its 20th step loses 15,000."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0 if seed is not None else self.steps
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        return self.observe(), -15_000.0 * (self.steps == 20), True, False, {}


for kind in (LastCorner, Costly, Once, OnlyText, OldStyle, Typo, Unaskable, OwnLuck, Scarred):
    gym.register(f"{kind.__name__}-v0", kind)
gym.register("Batched-v0", vector_entry_point=Batched)
gym.register("Spaceless-v0", vector_entry_point=Spaceless)
