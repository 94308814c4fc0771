"""The time and memory of `compare` on many runs: python -m benchmark.many_runs

The runs are copies of one real run of the main job, under other seeds, settings and scores.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import distppo_quantile as script
from benchmark.measure import origin
from benchmark.storage import RESULTS, ROOT, save

TASKS = 2
GROUPS = 2


def copy_run(original: Path, folder: Path, number: int, rng: np.random.Generator) -> None:
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("checkpoint.pt"))
    changes = dict(seed=number, env_id=f"Task{number % TASKS}-v0")
    changes["learning_rate"] = 10.0 ** -(2 + number // TASKS % GROUPS)
    for name in ("settings.json", "summary.json"):
        content = json.loads((folder / name).read_text())
        content["args"] |= changes
        if "eval" in content:
            content["eval"]["mean"] = rng.normal(400, 50)
        (folder / name).write_text(json.dumps(content))


def main(runs: int = 1000, results: Path = RESULTS) -> None:
    """Compare so many runs in a process of its own.

    Args:
        runs: in two groups, on two tasks
        results: where many_runs.json goes
    """
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script.train(script.Args(clip_range_vf=0.2, run_dir=str(folder / "original")))
        for number in range(runs):
            copy_run(folder / "original", folder / "runs" / str(number), number, rng)
        command = [sys.executable, "-m", "distppo_tools", "compare", str(folder / "runs")]
        start = time.perf_counter()
        subprocess.run([*command, "--output", str(folder / "out")], cwd=ROOT, check=True)
        seconds = time.perf_counter() - start
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024  # on Linux
    found = {"runs": runs, "seconds": seconds, "megabytes": megabytes}
    save(results / "many_runs.json", origin() | found)
    print(found)


if __name__ == "__main__":
    tyro.cli(main)
