"""Every training run behind the docs, as the command that a user would type."""

import json
import re
import shlex
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.results import RESULTS, SCRIPTS, read_suite, script_hash


class Job(NamedTuple):
    case: str
    script: str
    flags: str
    seed: int
    limits: tuple[float, ...] = ()  # each is picked after training, and judged on 20,000 fresh episodes

    @property
    def command(self) -> str:
        return " ".join(f"python {SCRIPTS[self.script]}.py {self.flags} --seed {self.seed}".split())

    @property
    def file_name(self) -> str:
        """Its name in the suite's file, and that of its run folder."""
        return re.sub(r"[^\w.=-]+", "_", f"{self.case} {self.script} {self.seed}")

    def result(self, suite: Path) -> dict[str, Any] | None:
        """What this job left in a suite's file, if it has finished with its present command."""
        result = read_suite(suite.with_suffix(".jsonl")).get(self.file_name)
        return result if result and result["command"] == self.command else None

    def is_current(self, suite: Path) -> bool:
        """Whether that result also comes from the script as it is now."""
        return (self.result(suite) or {}).get("script_hash") == script_hash(self.script)


def jobs(cases: dict[str, str], scripts: tuple[str, ...], seeds: int = 3) -> list[Job]:
    return [
        Job(case, script, flags, seed)
        for seed in range(1, seeds + 1)
        for case, flags in cases.items()
        for script in scripts
    ]


def results(suite: str, case: str, script: str) -> list[dict[str, Any]]:
    """The committed results of one case, in the order of their seeds."""
    chosen = (job for job in SUITES[suite] if (job.case, job.script) == (case, script))
    return [result for job in chosen if (result := job.result(RESULTS / suite))]


def ours(name: str, **kwargs: Any) -> str:
    """The flags that select one of the environments in benchmark.envs."""
    return f"--env-id benchmark.envs:{name}-v0" + f" --env-kwargs {shlex.quote(json.dumps(kwargs))}" * bool(kwargs)


DISTRIBUTIONAL, MODES = ("quantile", "categorical"), ("modes",)
MAIN = "--clip-range-vf 0.2 --twin-critics"


CONTROL = {
    "Acrobot-v1": "1e5",
    "LunarLander-v3": "5e5",
    "Taxi-v4": "2e5",
    "popgym:popgym-RepeatPreviousEasy-v0": "2e5",
    "InvertedPendulum-v5": "1e5",
    "InvertedDoublePendulum-v5": "2e5",
    "MountainCarContinuous-v0": "2e5",
    "minigrid:MiniGrid-DoorKey-5x5-v0": "1e5",
}


def basics() -> list[Job]:
    """No flags but the task's; and the main job in each script."""
    suite = jobs({"CartPole-v1": ""}, ("quantile",), seeds=20) + jobs({"main": MAIN}, tuple(SCRIPTS), seeds=1)
    for env_id, steps in CONTROL.items():
        flags = f"--env-id {env_id} --total-timesteps {steps}"
        suite += jobs({env_id: flags}, ("quantile",), seeds=3 if env_id.endswith("v5") else 5)
    return suite


CORES = ("lstm", "gru", "ssm")
RECALL = "--gae-lambda 0.8 --num-envs 16 --num-steps 256 --eval-episodes 200"
EVERY_CORE = "--gae-lambda 0.8 --num-steps 128 --update-epochs 2 --eval-episodes 100"
BLIND_CARTPOLE = "PositionOnlyCartPoleEasy"
EASY = [
    *("Autoencode", "Battleship", "Concentration", "CountRecall", "HigherLower", "MineSweeper", "MultiarmedBandit"),
    *("RepeatFirst", "RepeatPrevious", "PositionOnlyCartPole", "VelocityOnlyCartpole", "NoisyPositionOnlyCartPole"),
]


def popgym() -> list[Job]:
    """Every core on POPGym's Easy tasks with discrete actions."""
    cases = {
        f"{task} {core}": f"--env-id popgym:popgym-{task}Easy-v0 {EVERY_CORE} --total-timesteps 1e6 --core {core}"
        for task, core in product(EASY, (*CORES, "lru", "attention"))
    }
    return jobs(cases, MODES, seeds=1)


FIRST_SIGN = {
    "cached": f"{ours('FirstSign')} --recurrent-mode cached",
    "truncated, 4 steps": f"{ours('FirstSign')} --recurrent-mode truncated --bptt-steps 4",
    "full": ours("FirstSign"),
    "cached, without the noise": f"{ours('FirstSign', noise=0)} --recurrent-mode cached",
}


def memory() -> list[Job]:
    """A task that separates the modes."""
    common = "--gae-lambda 0.8 --total-timesteps 1e5 --eval-episodes 1000"
    return jobs({case: f"{flags} {common}" for case, flags in FIRST_SIGN.items()}, MODES, seeds=5)


# For each task: its flags, its steps and its seeds.
LOOKUPS = {
    "AutoencodeEasy": ("--env-id popgym:popgym-AutoencodeEasy-v0", 500_000, 3),
    "AutoencodeMedium": ("--env-id popgym:popgym-AutoencodeMedium-v0", 1_000_000, 3),
    "RepeatPreviousMedium": ("--env-id popgym:popgym-RepeatPreviousMedium-v0", 1_000_000, 3),
    "CountRecallEasy": ("--env-id popgym:popgym-CountRecallEasy-v0", 2_000_000, 1),
    "ConcentrationEasy": ("--env-id popgym:popgym-ConcentrationEasy-v0", 2_000_000, 1),
    "a cue 200 steps back": (ours("DelayedCue", delay=200), 300_000, 3),
    "CartPole": ("--env-id CartPole-v1", 200_000, 3),
}


def attention() -> list[Job]:
    return [
        job
        for case, (task, steps, seeds) in LOOKUPS.items()
        for job in jobs({case: f"{task} --core attention {RECALL} --total-timesteps {steps}"}, MODES, seeds)
    ]


CLIFF = """--env-id CliffWalking-v1 --env-kwargs '{"is_slippery": true, "max_episode_steps": 200}'"""
LIMITS, FAINT_LIMITS, BETTING_LIMITS = (-2, 0, 3, 5), (-137.1, -274.2), (0, 3)
MACHINE_LIMIT = 17
# For each task: its alpha, its steps, and the limits that each get a run.
RISKS: dict[str, tuple[float, str, tuple[float, ...]]] = {
    "Venture": (0.2, "4e5", (3,)),
    "FaintEdge": (0.05, "2e6", FAINT_LIMITS),
    "Betting": (0.2, "2e6", BETTING_LIMITS),
    "Machine": (0.05, "2e6", (MACHINE_LIMIT,)),
    "CliffWalking": (0.1, "1e6", (-140,)),
    "Newsvendor": (0.05, "1e6", (2,)),
    "Hedge": (0.05, "4e5", (-1,)),
    "Portfolio": (0.05, "4e5", (-3,)),
    "Forecast": (0.1, "4e5", (-1,)),
}


def cvar() -> list[Job]:
    """No flags but the task's. A case is a task, then its limit or `frontier`."""
    frontier = f"{ours('Venture')} --gamma 1 --cvar-alpha 0.2 --total-timesteps 2e6 --cvar-frontier"
    suite = [job._replace(limits=LIMITS) for job in jobs({"Venture frontier": frontier}, DISTRIBUTIONAL)]
    for name, (alpha, steps, limits) in RISKS.items():
        task = f"{CLIFF if name == 'CliffWalking' else ours(name)} --gamma 1 --cvar-alpha {alpha}"
        for limit in limits:
            case = {f"{name} {limit}": f"{task} --total-timesteps {steps} --cvar-limit {limit}"}
            suite += [job._replace(limits=(limit,)) for job in jobs(case, DISTRIBUTIONAL)]
    return [job for job in suite if job.script == "quantile" or job.seed == 1]


ABLATION_TASKS = {
    "Acrobot": "--env-id Acrobot-v1 --core none --total-timesteps 1e5",
    "slippery CliffWalking": f"{CLIFF} --core none --total-timesteps 1e5",
    BLIND_CARTPOLE: f"--env-id popgym:popgym-{BLIND_CARTPOLE}-v0 --total-timesteps 6e4",
}
VARIANTS = {
    "single": "--no-twin-critics",
    "single, clipped": "--no-twin-critics --clip-range-vf 0.2",
    "twin": "--twin-critics",
    "twin, clipped": MAIN,
}


def ablations() -> list[Job]:
    pairs = product(ABLATION_TASKS.items(), VARIANTS.items())
    return jobs({f"{task} {name}": f"{flags} {more}" for (task, flags), (name, more) in pairs}, ("quantile",), seeds=10)


MUJOCO = ("HalfCheetah", "Hopper", "Walker2d")
GAMES = ("Breakout", "Asterix", "SpaceInvaders")
MINATAR = "--core none --total-timesteps 2e6 --hidden-size 128 --ent-coef 0.01 --gae-lambda 0.9 --eval-episodes 100"
MINIGRID = (
    "--env-id minigrid:MiniGrid-MemoryS9-v0 --env-wrappers benchmark.envs.wrappers:minigrid_memory "
    """--env-kwargs '{"agent_view_size": 3}' """
    "--gamma 0.995 --gae-lambda 0.9 --ent-coef 0.06 --learning-rate 2e-3 --eval-episodes 200"
)


def pixels() -> list[Job]:
    """Images, wrappers and masks."""
    games = {game: f"--env-id benchmark.envs.grids:MinAtar/{game}-v1 {MINATAR}" for game in GAMES}
    budgets = {"lstm": "2e6", "none": "4e5"}
    grids = {f"MiniGrid {core}": f"{MINIGRID} --core {core} --total-timesteps {n}" for core, n in budgets.items()}
    taxi = "--env-id Taxi-v4 --core none --total-timesteps 4e5 --learning-rate 3e-3 --gae-lambda 0.9"
    masks = {"Taxi": taxi, "Taxi unmasked": f"{taxi} --no-action-masks"}
    quantile = ("quantile",)
    brief = {f"{game}, default flags": f"--env-id benchmark.envs.grids:MinAtar/{game}-v1" for game in GAMES}
    return jobs(games, quantile, seeds=2) + jobs(grids, quantile, seeds=1) + jobs(masks | brief, quantile, seeds=2)


SUITES: dict[str, list[Job]] = {
    "basics": basics(),
    "memory": memory(),
    "popgym": popgym(),
    "attention": attention(),
    "cvar": cvar(),
    "pixels": pixels(),
    "ablations": ablations(),
    "mujoco": jobs({x: f"--env-id {x}-v5 --total-timesteps 1e6 --eval-episodes 1" for x in MUJOCO}, ("quantile",)),
}
