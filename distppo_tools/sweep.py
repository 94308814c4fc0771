"""A grid of commands, tasks and seeds, as jobs."""

import hashlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from .jobs import Job, Runner, run_jobs
from .runs import ToolError, code_hash

MAX_RUNS = 100_000


@dataclass(kw_only=True)
class Sweep(Runner):
    commands: list[str]
    """each a script with its flags, in quotes; --env-id, --seed and --run-dir are added"""
    env_ids: tuple[str, ...] = ()
    """the tasks; by default each command's own"""
    num_seeds: int = 3
    """runs of each command on each task"""
    start_seed: int = 1
    """the first seed"""
    output: Path = Path("runs/sweep")
    """gets a folder for each run, and their output under logs/"""


def words_of(command: str, added: list[str]) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise ToolError(f"cannot read the command {command!r}: {error}") from error
    if not words:
        raise ToolError("a command is empty")
    if clash := [word for word in words if word.split("=")[0].replace("_", "-") in added]:
        raise ToolError(f"leave {clash[0]} out of {command!r}: the sweep sets it")
    return words


def folder_name(words: list[str], env_id: str, seed: int) -> str:
    """It follows the command and the code of its script, so that a run of an earlier edit is never taken for done."""
    files = [Path(word) for word in words if word.endswith(".py") and Path(word).is_file()]
    identity = repr([words, env_id, [code_hash(file.read_bytes()) for file in files]])
    name = f"{files[0].stem if files else Path(words[0]).name}__{env_id.split(':')[-1]}".rstrip("_")
    return re.sub(r"[^\w.-]|^\.", "-", f"{name[:100]}__{hashlib.sha256(identity.encode()).hexdigest()[:8]}__{seed}")


def make_jobs(options: Sweep) -> list[Job]:
    """Seed by seed, so that a sweep that is cut short has some runs of everything."""
    count = len(options.commands) * max(1, len(options.env_ids)) * options.num_seeds
    if not 0 < count <= MAX_RUNS or options.start_seed < 0:
        raise ToolError(f"give --commands, --num-seeds above 0 and --start-seed from 0, for at most {MAX_RUNS:,} runs")
    added = ["--seed", "--run-dir", "--resume", "--eval-only", *["--env-id"] * bool(options.env_ids)]
    commands = [words_of(command, added) for command in options.commands]
    jobs = {}
    for seed in range(options.start_seed, options.start_seed + options.num_seeds):
        for env_id in options.env_ids or [""]:
            for words in commands:
                folder = options.output.expanduser() / folder_name(words, env_id, seed)
                jobs[folder] = Job([*words, *["--env-id", env_id] * bool(env_id), "--seed", str(seed)], folder)
    return list(jobs.values())


def sweep(options: Sweep) -> list[Job]:
    """Returns the jobs that failed."""
    return [job for job, succeeded in run_jobs(make_jobs(options), options) if not succeeded]
