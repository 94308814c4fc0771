"""Every training run behind the docs, as the command that a user would type."""

import json
import re
import shlex
from typing import Any, NamedTuple

from benchmark.results import SCRIPTS


class Job(NamedTuple):
    case: str
    script: str
    flags: str
    seed: int

    @property
    def command(self) -> str:
        return " ".join(f"python {SCRIPTS[self.script]}.py {self.flags} --seed {self.seed}".split())

    @property
    def file_name(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", f"{self.case} {self.script} {self.seed}") + ".json"


def jobs(cases: dict[str, str], scripts: tuple[str, ...], seeds: int = 3) -> list[Job]:
    return [
        Job(case, script, flags, seed)
        for seed in range(1, seeds + 1)
        for case, flags in cases.items()
        for script in scripts
    ]


def ours(name: str, **kwargs: Any) -> str:
    """The flags that select one of the environments in benchmark.envs."""
    return f"--env-id benchmark.envs:{name}-v0" + f" --env-kwargs {shlex.quote(json.dumps(kwargs))}" * bool(kwargs)


DISTRIBUTIONAL = ("quantile", "categorical")
MUJOCO = "--core none --total-timesteps 1e6 --update-epochs 8 --learning-rate 1e-3 --ent-coef 0 --eval-episodes 4"

SUITES: dict[str, list[Job]] = {
    "mujoco": jobs({env: f"--env-id {env}-v5 {MUJOCO}" for env in ("HalfCheetah", "Hopper", "Walker2d")}, DISTRIBUTIONAL),
}
