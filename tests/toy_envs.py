"""Awkward environments.

Each is registered under a fixed name, so that other processes can import it.
"""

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
        a=box(-1, 1, (2,)),
        b=spaces.Tuple([spaces.Discrete(3), spaces.Dict(c=spaces.MultiBinary(2))]),
    ),
    "with_text": lambda: spaces.Dict(position=box(-1, 1, (2,)), story=spaces.Text(8)),
    "text": lambda: spaces.Text(8),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]),
}


class Toy(gym.Env):
    """Random observations.

    Pays offset + scale * (the action's first entry), and insists on legal actions.
    """

    def __init__(
        self,
        observe="box",
        act="discrete",
        length=5,
        offset=0,
        scale=1,
        quirk=None,
        end="terminated",
    ):
        self.observation_space, self.action_space = SPACES[observe](), SPACES[act]()
        self.length, self.offset, self.scale, self.quirk, self.end = (
            length,
            offset,
            scale,
            quirk,
            end,
        )
        self.reused, self.steps = np.zeros(3, np.float32), 0
        if quirk == "broken_constructor":
            raise TypeError("the user's own bug")

    def observe(self):
        space = self.observation_space
        # The usual one: what sample() draws, but faster.
        if isinstance(space, spaces.Box) and space.shape == (3,):
            observation = space.np_random.uniform(space.low, space.high).astype(space.dtype)
        else:
            observation = space.sample()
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
        observation, reward, info = (
            self.observe(),
            self.offset + self.scale * float(np.ravel(action)[0]),
            {},
        )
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
        return (
            observation,
            reward,
            done and self.end != "truncated",
            done and self.end != "terminated",
            info,
        )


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


class Masked(gym.Env):
    """Forbids actions at random, and fails if one is sent.

    The mask comes in the info or the observation.
    """

    def __init__(self, where="info", act="discrete_start", mask=None):
        self.where, self.fixed, self.action_space = where, mask, SPACES[act]()
        self.sizes = np.ravel(getattr(self.action_space, "nvec", 3))
        mask_space = spaces.MultiBinary(int(self.sizes.sum()))
        self.observation_space = (
            spaces.Dict(action_mask=mask_space) if where == "observation" else spaces.Discrete(1)
        )

    def show(self, done):
        self.parts = [
            (self.np_random.permutation(n) < 2 - (n == 2)).astype(np.int8) * (not done)
            for n in self.sizes
        ]
        mask = np.concatenate(self.parts) if self.fixed is None else self.fixed
        if self.where == "observation":
            return {"action_mask": mask}, {}
        return 0, {"action_mask": tuple(self.parts) if self.where == "tuple" else mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(False)

    def step(self, action):
        indices = np.ravel(action - self.action_space.start)
        assert all(part[i] for part, i in zip(self.parts, indices, strict=True)), "a masked action"
        self.t += 1
        observation, info = self.show(self.t == 5)
        return observation, float(indices[0]), self.t == 5, False, info


class Corner(gym.Env):
    """One step: a patch lights up on the left or the right of an image, and
    naming its side pays 1.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(8, 8, 3), axis=1, dtype="uint8", beside=False):
        self.image, self.axis, self.beside = (
            spaces.Box(0, 255 if dtype == "uint8" else 1, shape, dtype),
            axis,
            beside,
        )
        self.observation_space = (
            spaces.Dict(image=self.image, speed=box(-9, 9, (2,))) if beside else self.image
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, image = self.np_random.integers(2), self.image.low.copy()
        np.array_split(image, 2, self.axis)[self.side][:] = self.image.high.max()
        self.seen = (
            {"image": image, "speed": np.float32([3, self.np_random.random()])}
            if self.beside
            else image
        )
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.side), True, False, {}


class Scored(Toy):
    """Pays 10 twice. Its info has `step` always, and `success` at the end."""

    def __init__(self):
        super().__init__(length=2, offset=10, scale=0)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"step": self.t, "text": "hello"} | ({"success": True} if result[2] else {})


def clipped(env):
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(env), -1, 1)


class Lives(gym.Wrapper):
    """Calls every step an end, and resets only after a real one."""

    over = True

    def reset(self, **kwargs):
        self.last = self.env.reset(**kwargs)[0] if self.over else self.last
        return self.last, {}

    def step(self, action):
        self.last, reward, self.over, truncated, info = self.env.step(action)
        return self.last, reward, True, truncated, info


def plus_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


class Three(gym.Env):
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, self.pay, self.t == 3, False, {}


def same_step(num_envs, **_):
    """A native form that resets in the step that ends, and does not say so."""
    vector = gym.vector.SyncVectorEnv([Three] * num_envs, autoreset_mode="SameStep")
    vector.metadata = {}
    return vector


gym.register("Masked-v0", Masked)
gym.register("Corner-v0", Corner)
gym.register("Scored-v0", Scored)
gym.register("SameStep-v0", Three, vector_entry_point=same_step)
gym.register("VectorOnly-v0", vector_entry_point=same_step)
gym.register(
    "Lacking-v0",
    Three,
    vector_entry_point=lambda num_envs: gym.vector.SyncVectorEnv([Three] * num_envs),
)
SPEC = gym.envs.registration.WrapperSpec(
    "ClipReward", "gymnasium.wrappers:ClipReward", {"max_reward": 0.5}
)
gym.register("WrappedSpec-v0", Three, vector_entry_point=same_step, additional_wrappers=(SPEC,))


class BothEnds(Toy):
    """Ends by chance, unless its time limit comes first."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return (
            observation,
            reward + self.np_random.normal(),
            self.np_random.random() < 0.15,
            False,
            {},
        )


class Late(Toy):
    """Pays nothing in its first 35 steps."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (self.steps > 35), *rest


gym.register(
    "BothEnds-v0",
    BothEnds,
    max_episode_steps=6,
    kwargs={"observe": "discrete_start", "act": "discrete_start"},
)
gym.register(
    "BothEndsBox-v0", BothEnds, max_episode_steps=6, kwargs={"observe": "matrix", "act": "wide"}
)
gym.register("Late-v0", Late)
