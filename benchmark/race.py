"""Wall time to a fixed return, our defaults against the peers' tuned settings: python -m
benchmark.race

Both sides train on the same environment class, and one judge reads both: the mean of the last 20
training episodes.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch
import tyro
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmark.measure import origin, train_quietly
from benchmark.storage import RESULTS, save

EPISODES = 20
PATIENCE = 4  # the peer is stopped when it has taken this many times as long as we did


class Course(NamedTuple):
    """A goal, and the task's settings in hyperparams/ppo.yml or ppo_lstm.yml of
    RL Baselines3 Zoo.
    """

    goal: float
    peer: Callable
    envs: int
    steps: int
    normalize: bool


MLP = partial(PPO, "MlpPolicy")
CARTPOLE: dict = dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
CARTPOLE |= dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left)
LSTM = dict(
    ortho_init=False,
    activation_fn=torch.nn.ReLU,
    lstm_hidden_size=64,
    net_arch=dict(pi=[64], vf=[64]),
)
PENDULUM: dict = dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)
COURSES = {
    "CartPole-v1": Course(475, partial(MLP, **CARTPOLE), 8, 100_000, False),
    "Acrobot-v1": Course(
        -100, partial(MLP, n_steps=256, gae_lambda=0.94, n_epochs=4), 16, 1_000_000, True
    ),
    "Pendulum-v1": Course(-200, partial(MLP, **PENDULUM), 4, 100_000, False),
    "benchmark.envs:CartPoleNoVel-v0": Course(
        475,
        partial(RecurrentPPO, "MlpLstmPolicy", policy_kwargs=LSTM, **CARTPOLE),
        8,
        100_000,
        True,
    ),
}


class Over(Exception):
    pass


class Judge:
    """Watches every environment of one run, from its first step, and ends the run at the goal or
    out of patience.
    """

    def __init__(self, goal: float, patience: float) -> None:
        self.goal, self.patience = goal, patience
        self.returns: deque[float] = deque([-math.inf] * EPISODES, maxlen=EPISODES)
        self.steps, self.start = 0, 0.0

    def result(self) -> dict[str, float]:
        solved = sum(self.returns) >= self.goal * EPISODES
        return {"seconds": time.perf_counter() - self.start, "steps": self.steps, "solved": solved}


class Judged(gym.Wrapper):
    def __init__(self, env_id: str, judge: Judge) -> None:
        super().__init__(gym.make(env_id, disable_env_checker=True))
        self.judge, self.total = judge, 0.0

    def step(self, action: object) -> tuple:
        judge = self.judge
        judge.start, judge.steps = judge.start or time.perf_counter(), judge.steps + 1
        _, reward, terminated, truncated, _ = step = self.env.step(action)
        self.total += float(reward)
        if terminated or truncated:
            judge.returns.append(self.total)
            self.total = 0.0
            if (result := judge.result())["solved"] or result["seconds"] > judge.patience:
                raise Over
        return step


def race(env_id: str, seed: int, peer: bool, patience: float = math.inf) -> dict[str, float]:
    course = COURSES[env_id]
    judge = Judge(course.goal, patience)
    make = partial(Judged, env_id, judge)
    with suppress(Over):
        if peer:
            envs = make_vec_env(make, course.envs, seed)
            model = course.peer(
                VecNormalize(envs) if course.normalize else envs, seed=seed, device="cpu"
            )
            if course.normalize:
                model.env.gamma = model.gamma
            model.learn(course.steps)
        else:
            gym.registry.pop("Judged-v0", None)
            spec = make().spec
            limit = spec.max_episode_steps if spec else None
            gym.register("Judged-v0", lambda **_: make(), max_episode_steps=limit)
            train_quietly("quantile", env_id="Judged-v0", seed=seed)
    return judge.result()


def main(seeds: int = 5, results: Path = RESULTS) -> None:
    """Race the quantile script and the peer, in turns.

    Args:
        seeds: runs of each contender
        results: where race.json goes
    """
    torch.set_num_threads(1)
    runs: dict[str, list[dict]] = {env_id: [] for env_id in COURSES}
    for seed in range(1, seeds + 1):
        for env_id in COURSES:
            ours = race(env_id, seed, peer=False)
            runs[env_id].append(
                {"ours": ours, "peer": race(env_id, seed, True, PATIENCE * ours["seconds"])}
            )
            print(env_id, seed, runs[env_id][-1], flush=True)
    goals = {name: x.goal for name, x in COURSES.items()}
    save(results / "race.json", origin("sb3-contrib") | {"goals": goals, "runs": runs})


if __name__ == "__main__":
    tyro.cli(main)
