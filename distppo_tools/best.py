"""--eval-every: evaluate during training, and keep the best checkpoint in best/."""

import json
import math
import time
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from .checkpoints import read_checkpoint
from .interface import Base, Json, Script
from .policy import load_policy

CHOOSING_STREAM = 4  # other episodes than those of a final score
SCORE_SETTINGS = (  # a score under other values of these cannot be compared
    *("env_id", "env_kwargs", "env_wrappers", "eval_env_kwargs", "eval_greedy", "action_masks"),
    *("cvar_limit", "cvar_alpha"),
)


class KeepingBest(Base):
    script: Script

    def __init__(self, args: Any, cleanup: ExitStack) -> None:
        super().__init__(args, cleanup)
        self.best = self.folder / "best"
        self.evaluated_at = self.agent.global_step
        args = self.agent.args
        if args.eval_every:
            self.script.require(args.eval_episodes != 0, "--eval-every needs --eval-episodes above 0")
            message = f"--eval-every opens a second {args.env_id}, which it does not bear; leave the flag out"
            self.script.require(args.num_envs > 1 or bears_a_second_instance(self.script, args), message)

    def open(self, *given: Any) -> None:
        """A best/ that was scored on another task is set aside."""
        if (self.best / "checkpoint.pt").exists():
            saved = self.script.Args(**read_checkpoint(self.script, self.best)["args"])
            names = [*SCORE_SETTINGS, *["gamma"] * (getattr(saved, "cvar_limit", None) is not None)]
            if any(getattr(saved, name, None) != getattr(self.agent.args, name, None) for name in names):
                names = [f"best_until_{self.first_step}", f"best_until_{self.first_step}_{time.time_ns()}"]
                aside = self.best.rename(next(path for name in names if not (path := self.folder / name).exists()))
                self.script.say(f"note: best/ was scored under other settings, and is now {aside}")
        super().open(*given)

    def record(self, episodes: Any, logs: Json) -> None:
        super().record(episodes, logs)
        every = self.agent.args.eval_every
        if every and self.evaluated_at // every < self.agent.global_step // every:
            logs |= self.evaluate()

    def evaluate(self) -> Json:
        """Meeting a CVaR limit ranks first. An evaluation takes none of training's time."""
        started = time.perf_counter()
        agent = self.agent
        self.evaluated_at = agent.global_step
        result = self.script.describe_episodes(agent, self.script.play_episodes(agent, CHOOSING_STREAM))
        limit = getattr(agent.args, "cvar_limit", None)
        met = limit is None or result["cvar"] >= limit or math.isclose(result["cvar"], limit)
        rank = [1, result["mean"]] if met else [0, result["cvar"]]
        if not (self.best / "checkpoint.pt").exists() or rank > read_checkpoint(self.script, self.best).get("rank", []):
            self.best.mkdir(exist_ok=True)
            (self.best / "summary.json").unlink(missing_ok=True)
            self.script.write(self.best / "checkpoint.pt", checkpoint := self.snapshot() | {"rank": rank})
            self.write_summary(checkpoint, None)
        logs = {f"eval/{key}": result[key] for key in ("mean", "cvar") if key in result}
        self.log(logs)
        self.clock += time.perf_counter() - started
        return logs

    def write_summary(self, checkpoint: Json, result: Json | None) -> None:
        counters = checkpoint["counters"]
        summary = {name: counters[name] for name in ("global_step", "train_seconds", "skipped_minibatches")}
        summary["args"] = checkpoint["args"] | {"run_dir": f"{self.agent.args.run_dir}/best"}
        summary["train_return"] = float(np.mean(counters["recent_returns"])) if counters["recent_returns"] else None
        self.script.write(self.best / "summary.json", summary | {"eval": result})

    def finish(self) -> Json:
        if self.agent.args.eval_every and self.agent.global_step > self.evaluated_at:
            self.evaluate()
        unscored = self.best / "summary.json"
        if self.agent.args.eval_every and unscored.exists() and not json.loads(unscored.read_text())["eval"]:
            agent = load_policy(self.script, self.best).agent  # scored on episodes that did not pick it
            self.write_summary(read_checkpoint(self.script, self.best), agent.evaluate()["eval"])
        return super().finish()


def bears_a_second_instance(script: Script, args: Any) -> bool:
    """One environment may have been asked for because its simulator allows no other beside it."""

    def trial(beside_another: bool) -> list:
        with script.isolated(args), closing(script.make_envs(args, 1)) as envs:
            envs.reset(seed=0)
            envs.action_space.seed(0)
            if beside_another:
                trial(False)
            return [envs.step(envs.action_space.sample())[:4] for _ in range(100)]

    alone = trial(False)
    try:
        return data_equivalence(alone, trial(True)) or not data_equivalence(alone, trial(False))
    except Exception:  # each simulator refuses in its own way
        return False
