"""Every combination of commands, flag values, tasks and seeds, as jobs."""

import itertools
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from ..saved.runs import ToolError, digest
from .jobs import Job
from .runner import Runner, run_jobs
from .snapshot import Snapshots

MAX_RUNS = 100_000


@dataclass(kw_only=True)
class Sweep(Runner):
    commands: list[str]
    """each a script with its flags, in quotes; --env-id, --seed and --run-dir are added"""
    grid: tuple[str, ...] = ()
    """flags with several values, such as learning-rate=1e-3,3e-3; every combination is run"""
    env_ids: tuple[str, ...] = ()
    """the tasks; by default each command's own"""
    num_seeds: int = 3
    """runs of each combination"""
    start_seed: int = 1
    """the first seed"""
    output: Path = Path("runs/sweep")
    """gets a folder for each run, and their output under logs/"""


def split_command(command: str) -> list[str]:
    """As a shell does, but a backslash escapes only a space or a quote, so Windows paths keep
    theirs.
    """
    quoted_or_lone = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\[\s"']|(\\)"""
    text = command.replace("\\\n", " ")
    text = re.sub(quoted_or_lone, lambda found: "\\\\" if found[1] else found[0], text)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ToolError(f"cannot read the command {command!r}: {error}") from error
    if not words:
        raise ToolError("a command is empty")
    return words


def flag_of(word: str) -> str:
    return word.split("=")[0].replace("_", "-").replace("--no-", "--")


def split_values(text: str) -> list[str]:
    """At the commas outside of brackets, so that a JSON object is one value."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[{(") - (character in "]})")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values if value.strip()]


def read_grid(entries: tuple[str, ...]) -> dict[str, list[list[str]]]:
    """For each flag, the words that give it each of its values."""
    joined = re.sub(r",\s*\0(?![\w-]+=)|\0\s*,", ",", "\0".join(entries))  # as from "a=1, 2"
    grid = {}
    for entry in joined.split("\0") if entries else ():
        name, _, text = entry.partition("=")
        flag = flag_of(f"--{name.strip().lstrip('-')}")
        values = split_values(text)
        if not values or flag in grid:
            raise ToolError(f"--grid takes each flag once, like gamma=0.9,0.99, and got {entry!r}")
        switches = {"true": [flag], "false": [f"--no-{flag[2:]}"]}
        grid[flag] = [switches.get(x.lower(), [flag, x]) for x in dict.fromkeys(values)]
    return grid


def folder_name(words: list[str], label: str, code: str, seed: int) -> str:
    """It follows the command and its code, so that a run of other code is never taken for done."""
    program = next((word for word in words if word.endswith(".py")), words[0])
    name = f"{Path(program).stem}__{label.split(':')[-1]}".rstrip("_")
    return re.sub(r"[^\w.-]|^\.", "-", f"{name[:100]}__{digest(repr([words, code]))[:8]}__{seed}")


def check_request(options: Sweep, commands: list[list[str]], grid: dict) -> None:
    count = len(commands) * max(1, len(options.env_ids)) * options.num_seeds
    count *= math.prod(map(len, grid.values()))
    if not 0 < count <= MAX_RUNS or options.start_seed < 0:
        needs = "--commands, --num-seeds above 0 and --start-seed from 0"
        raise ToolError(f"give {needs}, for at most {MAX_RUNS:,} runs")
    added = {"--seed", "--run-dir", "--resume", "--eval-only"}
    if options.env_ids:
        added.add("--env-id")
    for flag in added & grid.keys():
        raise ToolError(f"leave {flag} out of --grid: the sweep sets it")
    for words in commands:
        for word in words:
            if flag_of(word) in added | grid.keys():
                raise ToolError(f"leave {word} out of {shlex.join(words)!r}: the sweep sets it")


def make_jobs(options: Sweep) -> list[Job]:
    """Seed by seed, so that a sweep that is cut short has some runs of everything."""
    commands = list(map(split_command, options.commands))
    grid = read_grid(options.grid)
    check_request(options, commands, grid)
    output = options.output.expanduser().absolute()
    snapshots = Snapshots(output / ".code")
    variants = []
    for env_id, command in itertools.product(options.env_ids or [""], commands):
        task = ["--env-id", env_id] if env_id else []
        for values in itertools.product(*grid.values()):
            words = [*command, *itertools.chain(*values), *task]
            variants.append((words, env_id, snapshots.of(words)))

    jobs = {}
    for seed in range(options.start_seed, options.start_seed + options.num_seeds):
        for words, env_id, snapshot in variants:
            folder = output / folder_name(words, env_id, snapshot.hash, seed)
            jobs[folder] = Job([*words, "--seed", str(seed)], folder, snapshot)
    return list(jobs.values())


def sweep(options: Sweep) -> list[Job]:
    """Returns the jobs that failed."""
    return [job for job, succeeded in run_jobs(make_jobs(options), options) if not succeeded]
