"""Peak memory against the rollout's length, with and without gradient checkpointing: python -m
benchmark.scaling

Each measurement has a fresh process. Memory is read from /proc, so this needs Linux.
"""

import multiprocessing
import re
import time
from pathlib import Path
from unittest import mock

import tyro

from benchmark.measure import load_script, origin, train_quietly
from benchmark.storage import RESULTS, SCRIPTS, save

LENGTHS = (256, 1024, 4096)
SETTINGS = dict(num_envs=4, hidden_size=256, num_minibatches=1, update_epochs=1, total_timesteps=1)


def megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def measure(length: int, checkpointing: bool) -> dict[str, float]:
    """The peak of a run of one update above a warmed-up process, and the seconds of that update."""
    script = load_script("modes")
    settings = SETTINGS | {"gradient_checkpointing": checkpointing}
    train_quietly("modes", num_steps=4, **settings)
    update, found = script.update, {"length": length, "checkpointing": checkpointing}

    def timed_update(*args: object) -> dict:
        start = time.perf_counter()
        logs = update(*args)
        found["seconds"] = time.perf_counter() - start  # type: ignore
        return logs

    baseline = megabytes("VmRSS")
    with mock.patch.object(script, "update", timed_update):
        train_quietly("modes", num_steps=length, **settings)
    return found | {"megabytes": megabytes("VmHWM") - baseline}


def main(repeats: int = 3, results: Path = RESULTS) -> None:
    """Measure the modes script's LSTM at each length.

    Args:
        repeats: measurements of each case, in turns
        results: where scaling.json goes
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([SCRIPTS["modes"], "torch._dynamo"])
    cases = [(length, on) for _ in range(repeats) for length in LENGTHS for on in (False, True)]
    with context.Pool(1, maxtasksperchild=1) as pool:
        runs = [pool.apply(measure, case) for case in cases]
    save(results / "scaling.json", origin() | {"runs": runs})
    print(*runs, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
