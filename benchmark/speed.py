"""Steps per second beside Stable-Baselines3, on the same work: python -m benchmark.speed

All contenders take turns in one process, on one thread, so that a slow spell of the machine hits
them alike.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import tyro
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmark.measure import origin, train_quietly
from benchmark.storage import RESULTS, SCRIPTS, save

ENVS, STEPS, MINIBATCHES, EPOCHS, WIDTH = 16, 128, 4, 4, 64
OURS = dict(
    num_envs=ENVS,
    num_steps=STEPS,
    num_minibatches=MINIBATCHES,
    update_epochs=EPOCHS,
    hidden_size=WIDTH,
)
FASTEST = dict(lstm_hidden_size=WIDTH, shared_lstm=True, enable_critic_lstm=False, net_arch=[WIDTH])
PEERS: dict[str, Callable] = {
    "peer fastest": partial(RecurrentPPO, "MlpLstmPolicy", policy_kwargs=FASTEST),
    "peer default": partial(
        RecurrentPPO, "MlpLstmPolicy", policy_kwargs=dict(lstm_hidden_size=WIDTH)
    ),
    "feed-forward": partial(PPO, "MlpPolicy"),
}


def time_peer(name: str, env_id: str, steps: int, seed: int) -> dict[str, float]:
    sizes = dict(n_steps=STEPS, batch_size=ENVS * STEPS // MINIBATCHES, n_epochs=EPOCHS)
    model = PEERS[name](make_vec_env(env_id, ENVS, seed), **sizes, seed=seed, device="cpu")
    start = time.perf_counter()
    model.learn(steps)
    return {"total": (time.perf_counter() - start) / model.num_timesteps}


def time_script(name: str, env_id: str, steps: int, seed: int) -> dict[str, float]:
    summary = train_quietly(
        name, env_id=env_id, total_timesteps=steps, seed=seed, clip_range_vf=0.2, **OURS
    )
    return {"total": summary["train_seconds"] / summary["global_step"]}


def main(steps: int = 10_240, repeats: int = 5, results: Path = RESULTS) -> None:
    """Time every contender on CartPole and Pendulum.

    Args:
        steps: transitions in each timed run
        repeats: timed runs of each contender; the median is kept
        results: where speed.json goes
    """
    torch.set_num_threads(1)
    contenders = {name: time_script for name in SCRIPTS} | {name: time_peer for name in PEERS}
    for name, contender in contenders.items():
        contender(name, "CartPole-v1", 1, 0)  # warm up
    table: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        rounds = [
            {name: run(name, env_id, steps, seed) for name, run in contenders.items()}
            for seed in range(repeats)
        ]
        for name in contenders:
            row = {
                phase: 1e6 * median(times[name][phase] for times in rounds)
                for phase in rounds[0][name]
            }
            ratios = [times["peer fastest"]["total"] / times[name]["total"] for times in rounds]
            row |= {
                "ratio": median(ratios),
                "lowest ratio": min(ratios),
                "highest ratio": max(ratios),
            }
            table[env_id][name] = row
            print(env_id, name, {key: round(value, 2) for key, value in row.items()}, flush=True)
    save(
        results / "speed.json",
        origin("sb3-contrib") | {"steps": steps, "repeats": repeats, "microseconds": table},
    )


if __name__ == "__main__":
    tyro.cli(main)
