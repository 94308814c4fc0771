"""Other environments with one thing changed."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv


def CartPoleNoVel() -> gym.Env:
    """CartPole-v1 that shows the cart's position and the pole's angle, but no velocity."""
    env = gym.make("CartPole-v1")
    assert isinstance(env.observation_space, spaces.Box)
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def ScaledReward(env_id: str = "CartPole-v1", scale: float = 1.0) -> gym.Env:
    """Any environment, with its rewards multiplied by `scale`."""
    return gym.wrappers.TransformReward(gym.make(env_id), lambda reward: scale * float(reward))


class SparsePendulum(PendulumEnv):
    """It starts hanging, and earns 1 for each step within 30 degrees of upright."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed, options={"x_init": 0.1, "y_init": 0.1})
        self.state = self.state + np.array([np.pi, 0])
        return self._get_obs(), {}

    def step(self, u: np.ndarray) -> tuple:
        observation, *_ = super().step(u)
        return observation, float(observation[0] > np.cos(np.pi / 6)), False, False, {}


class NoisyCartPole(CartPoleEnv):
    """Normal noise of this std is added to each reward."""

    def __init__(self, noise: float = 5.0) -> None:
        super().__init__()
        self.noise = noise

    def step(self, action: int | np.ndarray) -> tuple:
        observation, reward, *rest = super().step(action)
        return observation, reward + self.noise * self.np_random.normal(), *rest


class NoisyCartPoleVector(CartPoleVectorEnv):
    def __init__(self, num_envs: int, max_episode_steps: int, noise: float = 5.0) -> None:
        super().__init__(num_envs, max_episode_steps)
        self.noise = noise

    def step(self, action: np.ndarray) -> tuple:
        observations, rewards, *rest = super().step(action)  # a reset step earns 0, and any other 1
        return observations, rewards * self.np_random.normal(1, self.noise, self.num_envs), *rest
