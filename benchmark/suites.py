"""Every training run behind the docs, as the command that a user would type."""

import re
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmark import study
from benchmark.storage import RESULTS, SCRIPTS, read_suite, script_hash


class Job(NamedTuple):
    case: str
    script: str
    flags: str
    seed: int
    # Each is picked after training, and judged on 20,000 fresh episodes.
    limits: tuple[float, ...] = ()
    edit: str = ""  # of the script, from benchmark.edits

    @property
    def command(self) -> str:
        program = f"-m benchmark.edits {self.edit}" if self.edit else f"{SCRIPTS[self.script]}.py"
        return " ".join(f"python {program} {self.flags} --seed {self.seed}".split())

    @property
    def file_name(self) -> str:
        """Its name in the suite's file, and that of its run folder."""
        return re.sub(r"[^\w.=-]+", "_", f"{self.case} {self.script} {self.seed}")

    def result(self, suite: Path) -> dict | None:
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


def results(suite: str, case: str, script: str) -> list[dict]:
    """The committed results of one case, in the order of their seeds."""
    chosen = (job for job in SUITES[suite] if (job.case, job.script) == (case, script))
    return [result for job in chosen if (result := job.result(RESULTS / suite))]


def ours(name: str) -> str:
    """The flags that select one of the vector forms in benchmark.envs."""
    return f"--env-id benchmark.envs:{name}-v0 --native-envs"


DISTRIBUTIONAL, MODES = ("quantile", "categorical"), ("modes",)
MAIN = "--clip-range-vf 0.2 --twin-critics"


ACROBOT = "--env-id Acrobot-v1 --total-timesteps 5e4"
MOUNTAIN_CAR = "--env-id MountainCarContinuous-v0 --noise-correlation 0.97"


def basics() -> list[Job]:
    """The main job in each script, and two tasks on which an unlucky seed never finds the goal."""
    suite = jobs({"CartPole": MAIN}, tuple(SCRIPTS))
    suite += jobs({"Acrobot": ACROBOT}, ("quantile",), seeds=20)
    return suite + jobs({"MountainCarContinuous": MOUNTAIN_CAR}, ("quantile",), seeds=5)


CORES = ("lstm", "gru", "ssm", "lru", "attention")
EVERY_CORE = "--gae-lambda 0.8 --num-steps 128 --num-envs 16 --update-epochs 2 --eval-episodes 100"
EASY = ("Autoencode", "RepeatPrevious", "NoisyPositionOnlyCartPole")


def popgym() -> list[Job]:
    """Every core on three of POPGym's Easy tasks."""
    cases = {}
    for task, core in product(EASY, CORES):
        flags = f"--env-id popgym:popgym-{task}Easy-v0 --total-timesteps 5e5"
        cases[f"{task} {core}"] = f"{flags} {EVERY_CORE} --core {core}"
    return jobs(cases, MODES, seeds=1)


CLIFF = (
    """--env-id CliffWalking-v1 --env-kwargs '{"is_slippery": true, "max_episode_steps": 200}'"""
)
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
    "Trade": (0.05, "1e6", (-500,)),
    "Insure": (0.05, "6e5", (-10,)),
    "Carry": (0.05, "6e5", (-10,)),
    "Dive": (0.05, "4e5", (0,)),
    "Harvest": (0.05, "6e5", (-6,)),
}
UNTUNED = ("Dive", "Harvest")  # every other task has had a part in tuning, or in checking a change


def limited(name: str, steps: str, limit: float) -> list[Job]:
    """Two seeds of the quantile script and one of the categorical; on Insure, one more."""
    task = CLIFF if name == "CliffWalking" else ours(name)
    flags = f"{task} --cvar-alpha {RISKS[name][0]} --total-timesteps {steps} --cvar-limit {limit}"
    case = {f"{name} {steps} {limit}": flags}
    runs = jobs(case, ("quantile",), 3 if name == "Insure" else 2) + jobs(case, ("categorical",), 1)
    return [job._replace(limits=(limit,)) for job in runs]


def cvar() -> list[Job]:
    """No flags but the task's. A case is a task, its steps, and its limit or `frontier`."""
    flags = f"{ours('Venture')} --cvar-alpha 0.2 --total-timesteps 2e6 --cvar-frontier"
    case = {"Venture 2e6 frontier": flags}
    frontier = jobs(case, ("quantile",), 2) + jobs(case, ("categorical",), 1)
    suite = [job._replace(limits=LIMITS) for job in frontier]
    for name, (_, steps, limits) in RISKS.items():
        for limit in limits:
            suite += limited(name, steps, limit)
        if name == "Insure":
            suite += limited(name, "2e6", limit)
    return suite


def arms(
    tasks: dict[str, str], variants: dict[str, study.Arm], seeds: int = study.SEEDS
) -> list[Job]:
    """Part of the study. A case is a task, a colon and an arm."""
    return [
        Job(f"{task}: {name}", arm.script, f"{flags} {arm.flags}", seed, edit=arm.edit)
        for seed in range(1, seeds + 1)
        for task, flags in tasks.items()
        for name, arm in variants.items()
    ]


def critics() -> list[Job]:
    """The categorical script has a lambda of its own, which would be a second change."""
    suite = []
    for name, task in study.TASKS.items():
        for job in arms({name: task.flags}, study.CRITICS):
            if job.script == "categorical":
                job = job._replace(flags=f"{job.flags} --gae-lambda {task.gae_lambda}")
            suite.append(job)
    return suite


def mechanisms() -> list[Job]:
    """Each on the ground where it should win."""
    return [
        *arms({"overfitting": study.OVERFITTING}, study.CLIPPING),
        *arms({"exact values": f"--env-id FrozenLake-v1 {study.SMALL}"}, study.TWINS),
        *arms({"rare loss": f"{study.RARE} {study.SMALL}"}, study.LOSSES),
    ]


MUJOCO = ("HalfCheetah", "Hopper", "Walker2d")
# As Tianshou's; they leave training as it is.
TESTS = "--eval-every 1e5 --eval-episodes 10 --eval-greedy"


def mujoco() -> list[Job]:
    return jobs(
        {x: f"--env-id {x}-v5 --total-timesteps 1e6 {TESTS}" for x in MUJOCO}, ("quantile",)
    )


SUITES: dict[str, list[Job]] = {
    "basics": basics(),
    "popgym": popgym(),
    "cvar": cvar(),
    "critics": critics(),
    "mechanisms": mechanisms(),
    "modes": arms(
        {name: f"{x} {study.RECALL}" for name, x in study.MEMORY_TASKS.items()},
        study.MODES,
    ),
    "mujoco": mujoco(),
}
