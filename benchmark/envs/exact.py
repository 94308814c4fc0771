"""Small environments whose values and risks can be worked out exactly."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple
Outcomes = list[tuple[float, float]]  # (probability, reward)


class Counted(gym.Env):
    """A fixed number of steps with two actions. The observation is the number of steps taken."""

    def __init__(self, length: int) -> None:
        self.length, self.t = length, 0
        self.observation_space, self.action_space = spaces.Discrete(length + 1), spaces.Discrete(2)

    def reward(self, action: int) -> float:
        raise NotImplementedError

    def observe(self) -> int:
        return self.t

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action: int) -> Step:
        reward = self.reward(action)
        self.t += 1
        return self.observe(), reward, self.t == self.length, False, {}


class Endless(Counted):
    """Pays 1 for ever, but is cut off after five steps. With gamma 0.9 the value is 10."""

    def __init__(self) -> None:
        super().__init__(5)

    def observe(self) -> int:
        return 0

    def step(self, action: int) -> Step:
        self.t += 1
        return self.observe(), 1.0, False, self.t == self.length, {}


class Noise(Counted):
    """Standard normal rewards, whatever the action. With gamma 1 the return is N(0, length)."""

    def __init__(self, length: int = 40) -> None:
        super().__init__(length)

    def reward(self, action: int) -> float:
        return self.np_random.normal()


class Gamble(Counted):
    """Draws each reward from `rounds[step][action]`, the same table that
    benchmark.linear solves.
    """

    def __init__(self, rounds: list[list[Outcomes]]) -> None:
        super().__init__(len(rounds))
        self.rounds = rounds

    def reward(self, action: int) -> float:
        luck = self.np_random.random()
        for probability, reward in self.rounds[self.t][action]:
            if (luck := luck - probability) < 0:
                return reward
        return reward  # the probabilities summed to a hair under 1


class GambleVector(gym.vector.VectorEnv):
    """Many copies of a Gamble at the cost of one.

    All have the same length, so they end and reset together.
    """

    def __init__(self, gamble: Gamble, num_envs: int) -> None:
        self.rounds, self.num_envs, self.t = gamble.rounds, num_envs, 0
        self.single_observation_space, self.single_action_space = (
            gamble.observation_space,
            gamble.action_space,
        )
        self.observation_space = gym.vector.utils.batch_space(gamble.observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(gamble.action_space, num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(self.num_envs, int), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards, everyone = np.zeros(self.num_envs), np.ones(self.num_envs, bool)
        for action, outcomes in enumerate(self.rounds[self.t] if self.t < len(self.rounds) else []):
            probabilities, payouts = zip(*outcomes, strict=True)
            rewards[actions == action] = self.np_random.choice(
                payouts, (actions == action).sum(), p=probabilities
            )
        self.t = (self.t + 1) % (len(self.rounds) + 1)
        return self.t * everyone, rewards, everyone & (self.t == len(self.rounds)), ~everyone, {}


class Venture(Gamble):
    """In each round, action 0 pays 1, and action 1 pays 3 nine times in ten and -10 otherwise; all
    times `scale`.
    """

    def __init__(self, rounds: int = 6, scale: float = 1.0) -> None:
        super().__init__([[[(1.0, scale)], [(0.9, 3 * scale), (0.1, -10 * scale)]]] * rounds)


class OneBet(Venture):
    def __init__(self) -> None:
        super().__init__(rounds=1)


class HiddenLuck(Gamble):
    """A coin pays 0 or 1, and only the reward shows which.

    Then take 0.5, or bet on 1.5 at odds of three to one.
    """

    def __init__(self) -> None:
        coin = [(0.5, 0.0), (0.5, 1.0)]
        super().__init__([[coin, coin], [[(1.0, 0.5)], [(0.75, 1.5), (0.25, 0.0)]]])


class RareOutcome(Gamble):
    """After `delay` empty steps, pays `payout` once in `odds` episodes and 1 otherwise, whatever
    the action.
    """

    def __init__(self, payout: float = -200.0, odds: int = 100, delay: int = 0) -> None:
        outcomes = [(1 / odds, payout), (1 - 1 / odds, 1.0)]
        super().__init__([[[(1.0, 0.0)]] * 2] * delay + [[outcomes] * 2])


class Switch(Counted):
    """Name one of four cues, eight times. After `after` steps, the next cue's name is right."""

    def __init__(self, after: int = 1250) -> None:
        super().__init__(8)
        self.observation_space, self.action_space = spaces.Discrete(4), spaces.Discrete(4)
        self.steps_left = after

    def observe(self) -> int:
        self.cue = int(self.np_random.integers(4))
        return self.cue

    def reward(self, action: int) -> float:
        self.steps_left -= 1
        return float(action == (self.cue + (self.steps_left < 0)) % 4) / self.length


class RareRuin(Counted):
    """A bet pays 1, but once in `odds` it loses three times what all those paid. Waiting pays 0."""

    def __init__(self, odds: int = 2000) -> None:
        super().__init__(8)
        self.observation_space, self.action_space = spaces.Discrete(1), spaces.Discrete(2)
        self.odds = odds

    def observe(self) -> int:
        return 0

    def reward(self, action: int) -> float:
        is_ruined = self.np_random.random() < 1 / self.odds
        return action * (1 - 3 * self.odds * is_ruined) / self.length
