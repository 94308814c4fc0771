"""Images beside Stable-Baselines3: python -m benchmark.images speed, or returns"""

import time
from functools import partial
from itertools import product
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector import AutoresetMode
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torch import Tensor, nn

from benchmark.measure import origin, train_quietly
from benchmark.storage import RESULTS, add_to_suite, save, script_hash

gym.register_envs(ale_py)

PONG = dict(env_id="ale_py:ALE/Pong-v5", native_envs=True, env_kwargs={"reward_clipping": False})
GAMES = ("Breakout", "Asterix", "SpaceInvaders")
EPOCHS = 4
MINIBATCHES = 4
# On MinAtar. These were the best of three trials on Asterix, with seed 101.
OURS: dict = dict(core="none", hidden_size=128, num_steps=32, learning_rate=1e-3)
OURS |= dict(novelty_coef=0.0, barrier_coef=0.0)
# The Atari settings of RL Baselines3 Zoo, but for the learning rate.
PEER: dict = dict(n_steps=128, batch_size=256, n_epochs=4, ent_coef=0.01)
PEER_RATE = 1e-3


def minatar(game: str) -> str:
    return f"benchmark.envs.grids:MinAtar/{game}-v1"


class GridEncoder(BaseFeaturesExtractor):
    """The scripts' convolution and first layer for a small grid."""

    def __init__(self, space: gym.spaces.Box, features_dim: int) -> None:
        super().__init__(space, features_dim)
        height, width, channels = space.shape
        self.convolution = nn.Conv2d(channels, 16, 3)
        self.layer = nn.Linear(16 * (height - 2) * (width - 2), features_dim)

    def forward(self, grids: Tensor) -> Tensor:
        return self.layer(self.convolution(grids.movedim(-1, 1)).relu().flatten(1)).relu()


class NativePong(DummyVecEnv):
    """ALE's vector form for the peer too, so that only the learners differ."""

    def __init__(self, count: int) -> None:
        self.form = gym.make_vec("ALE/Pong-v5", count, autoreset_mode=AutoresetMode.SAME_STEP)
        blank: gym.Env = gym.Env()
        blank.observation_space = self.form.single_observation_space
        blank.action_space = self.form.single_action_space
        super().__init__([partial(gym.Wrapper, gym.Wrapper(blank))])
        self.num_envs = count

    def reset(self) -> np.ndarray:
        return self.form.reset(seed=0)[0]

    def close(self) -> None:
        self.form.close()

    def step_wait(self) -> tuple:
        observations, rewards, terminated, truncated, _ = self.form.step(self.actions)
        return observations, rewards, terminated | truncated, [{} for _ in rewards]


def peer_speed(task: str, device: str, sizes: dict, updates: int) -> float:
    """After one update to warm up. One LSTM serves actor and critic, which is its fastest form."""
    count, steps, width = sizes["num_envs"], sizes["num_steps"], sizes["hidden_size"]
    network: dict = dict(lstm_hidden_size=width, shared_lstm=True, enable_critic_lstm=False)
    network |= dict(net_arch=[width], features_extractor_kwargs={"features_dim": width})
    envs: VecEnv = NativePong(count) if task == "Pong" else make_vec_env(minatar(task), count)
    if task != "Pong":
        network["features_extractor_class"] = GridEncoder
    work: dict = dict(n_steps=steps, batch_size=count * steps // MINIBATCHES, n_epochs=EPOCHS)
    model = RecurrentPPO("CnnLstmPolicy", envs, policy_kwargs=network, device=device, **work)
    model.learn(1)
    start = time.perf_counter()
    model.learn(updates * count * steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    envs.close()
    return updates * count * steps / seconds


def our_speed(task: str, device: str, sizes: dict, updates: int) -> float:
    marks = []

    def mark(step: int, logs: dict) -> bool:
        marks.append(np.array([step, time.perf_counter()]))
        return len(marks) > updates

    settings = (PONG if task == "Pong" else {"env_id": minatar(task)}) | sizes
    work = dict(update_epochs=EPOCHS, num_minibatches=MINIBATCHES, total_timesteps=1e9)
    train_quietly("quantile", mark, device=device, clip_range_vf=0.2, **settings, **work)
    steps, seconds = marks[-1] - marks[0]
    return steps / seconds


def speed(
    device: str = "cpu",
    num_envs: int = 8,
    num_steps: int = 64,
    hidden_size: int = 64,
    updates: int = 3,
    repeats: int = 3,
    results: Path = RESULTS,
) -> None:
    """Steps a second on equal work, in turns with RecurrentPPO. The medians are kept."""
    torch.set_num_threads(1)
    sizes = dict(num_envs=num_envs, num_steps=num_steps, hidden_size=hidden_size)
    table = {}
    for task in ("Pong", "Breakout"):
        work = (task, device, sizes, updates if task == "Pong" else 4 * updates)
        half = (task, device, sizes | {"bfloat16_images": True}, work[-1])
        rounds = [(our_speed(*work), our_speed(*half), peer_speed(*work)) for _ in range(repeats)]
        speeds = map(float, np.median(rounds, axis=0))
        table[task] = dict(zip(("ours", "ours in bfloat16", "peer"), speeds, strict=True))
        print(task, table[task], flush=True)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    found = origin("sb3-contrib") | {"device": name, "sizes": sizes, "steps_per_second": table}
    save(results / f"images_on_{device}.json", found)


def final_return(learner: str, game: str, seed: int, steps: int) -> float:
    """The mean of 100 episodes with sampled actions."""
    if learner == "ours":
        settings = dict(env_id=minatar(game), total_timesteps=steps, seed=seed, eval_episodes=100)
        return train_quietly("quantile", **settings, **OURS)["eval"]["mean"]
    width = OURS["hidden_size"]
    network = dict(features_extractor_class=GridEncoder, net_arch=[width], activation_fn=nn.ReLU)
    model = PPO(
        "CnnPolicy",
        make_vec_env(minatar(game), 8, seed),
        learning_rate=lambda left: PEER_RATE * left,
        clip_range=lambda left: 0.1 * left,
        policy_kwargs=network | {"features_extractor_kwargs": {"features_dim": width}},
        seed=seed,
        device="cpu",
        **PEER,
    )
    model.learn(steps)
    fresh = make_vec_env(minatar(game), 10, 1000 + seed)
    return float(np.mean(evaluate_policy(model, fresh, 100, deterministic=False)[0]))


def returns(
    learners: tuple[str, ...] = ("ours", "peer"),
    games: tuple[str, ...] = GAMES,
    seeds: tuple[int, ...] = (1, 2, 3),
    steps: int = 1_000_000,
    results: Path = RESULTS,
) -> None:
    """Final returns on MinAtar, beside feed-forward PPO with the same encoder and width."""
    torch.set_num_threads(1)
    for learner, game, seed in product(learners, games, seeds):
        record: dict = {"name": f"{learner}: {game} {seed}", "script_hash": script_hash("quantile")}
        record |= {"steps": steps, "mean": final_return(learner, game, seed, steps)}
        add_to_suite(results / "minatar.jsonl", record)
        print(record, flush=True)


def main() -> None:
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "returns": returns})


if __name__ == "__main__":
    main()
