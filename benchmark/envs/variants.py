"""Other environments with one thing changed."""

import gymnasium as gym
from gymnasium import spaces


def CartPoleNoVel() -> gym.Env:
    """CartPole-v1 that shows the cart's position and the pole's angle, but no velocity."""
    env = gym.make("CartPole-v1")
    assert isinstance(env.observation_space, spaces.Box)
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def ScaledReward(env_id: str = "CartPole-v1", scale: float = 1.0) -> gym.Env:
    """Any environment, with its rewards multiplied by `scale`."""
    return gym.wrappers.TransformReward(gym.make(env_id), lambda reward: scale * float(reward))
