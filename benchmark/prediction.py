"""The returns that the main job predicts, beside real ones: python -m benchmark.prediction"""

import tempfile
from pathlib import Path

import numpy as np
import tyro

import distppo_quantile as script
from benchmark.measure import origin
from benchmark.storage import RESULTS, save

# No episode reaches this time limit. A prediction would look past it, and a real return would not.
TASK: dict = dict(env_id="FrozenLake-v1", env_kwargs={"max_episode_steps": 5000})


def main(results: Path = RESULTS) -> None:
    """Train on slippery FrozenLake, and compare the first prediction with 2,000 fresh episodes.

    Args:
        results: where prediction.json goes
    """
    with tempfile.TemporaryDirectory() as folder:
        args = script.Args(**TASK, clip_range_vf=0.2, total_timesteps=5e5, eval_episodes=2000)
        args.run_dir = folder
        real = script.train(args)["eval"]["discounted_returns"]
        policy = script.load_policy(folder)
    policy.act(0)  # the state in which every episode starts
    predicted = np.sort(policy.agent.predict(policy.last_features())[0].numpy())
    levels = np.linspace(0, 1, 201)
    found = {"predicted": predicted.tolist(), "real": np.quantile(real, levels).tolist()}
    save(results / "prediction.json", origin() | found)


if __name__ == "__main__":
    tyro.cli(main)
