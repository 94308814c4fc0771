"""--eval-every: evaluate during training, and keep the best checkpoint in best/."""

import copy
import time
from contextlib import closing
from functools import partial

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from ..interface import Args, Callback, Logs, Run, Script
from ..saved.checkpoints import read_checkpoint, restored_args
from ..saved.loading import load_policy
from ..saved.runs import read_summary

CHOOSING_STREAM = 4  # other episodes than those of a final score
SCORE_SETTINGS = (  # a score under other values of these cannot be compared
    *("env_id", "env_kwargs", "env_wrappers", "eval_env_kwargs", "eval_greedy", "action_masks"),
    *("cvar_limit", "cvar_alpha"),
)


class KeepBest(Callback):
    """Under a CVaR limit, best/ is the final policy: a few episodes cannot rank tails."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__(script)
        script.require(args.eval_episodes != 0, "--eval-every needs --eval-episodes above 0")
        if args.num_envs == 1:
            problem = f"--eval-every opens a second {args.env_id}, which it does not bear"
            script.require(bears_a_second_instance(script, args), f"{problem}; leave the flag out")
        self.has_limit = getattr(args, "cvar_limit", None) is not None
        self.every = args.eval_every or 1

    def on_start(self, run: Run) -> None:
        self.best = run.folder / "best"
        self.first_step = run.agent.global_step
        self.evaluated_at = run.agent.global_step

    def on_update(self, run: Run, logs: Logs) -> None:
        is_due = self.evaluated_at // self.every < run.agent.global_step // self.every
        if is_due and not run.failures:
            started = time.perf_counter()
            logs |= self.evaluate(run)
            run.clock += time.perf_counter() - started  # it takes none of training's time

    def on_end(self, run: Run) -> None:
        if run.agent.global_step > self.evaluated_at:
            self.evaluate(run)
        if self.has_limit:
            run.cleanup.push(partial(self.copy_final, run))
        elif self.best.exists() and not read_summary(self.best).get("eval"):
            agent = load_policy(self.script, self.best).agent
            checkpoint = read_checkpoint(self.script, self.best)
            self.write_summary(run, checkpoint, agent.evaluate()["eval"])  # on fresh episodes

    def evaluate(self, run: Run) -> Logs:
        script = self.script
        self.evaluated_at = run.agent.global_step
        episodes = script.play_episodes(run.agent, CHOOSING_STREAM)
        result = script.describe_episodes(run.agent, episodes)
        if "cvar" in result:
            run.remember_worst(episodes)
        rank = [1, result["mean"]]
        if not self.has_limit and rank > self.rank_to_beat(run):
            checkpoint = run.checkpoint() | {"rank": rank}
            self.write_checkpoint(script.serialize(checkpoint))
            self.write_summary(run, checkpoint, None)
        logs = {f"eval/{key}": result[key] for key in ("mean", "cvar") if key in result}
        run.log(logs)
        return logs

    def rank_to_beat(self, run: Run) -> list[float]:
        """A best/ that was scored on another task is set aside."""
        if not (self.best / "checkpoint.pt").exists():
            return []
        checkpoint = read_checkpoint(self.script, self.best)
        saved = vars(restored_args(self.script, checkpoint["args"]))
        if all(saved.get(name) == vars(run.agent.args).get(name) for name in SCORE_SETTINGS):
            return checkpoint.get("rank", [])
        aside = run.folder / f"best_until_{self.first_step}"
        if aside.exists():
            aside = aside.with_name(f"{aside.name}_{time.time_ns()}")
        self.best.rename(aside)
        self.script.say(f"note: best/ was scored under other settings, and is now {aside}")
        return []

    def write_checkpoint(self, checkpoint: bytes) -> None:
        self.best.mkdir(exist_ok=True)
        for stale in [
            self.best / "summary.json",
            self.best / "survey.json",
            *self.best.glob("*.py"),
        ]:
            stale.unlink(missing_ok=True)
        self.script.write(self.best / self.script.SOURCE.name, self.script.SOURCE_CODE)
        self.script.write(self.best / "checkpoint.pt", checkpoint)

    def write_summary(self, run: Run, checkpoint: dict, result: dict | None) -> None:
        counters = checkpoint["counters"]
        recent = counters["recent_returns"]
        summary = {
            "args": checkpoint["args"] | {"run_dir": f"{run.agent.args.run_dir}/best"},
            "global_step": counters["global_step"],
            "train_return": float(np.mean(recent)) if recent else None,
            "train_seconds": counters["train_seconds"],
            "skipped_minibatches": counters["skipped_minibatches"],
            "eval": result,
        }
        self.script.write(self.best / "summary.json", summary)

    def copy_final(self, run: Run, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.rank_to_beat(run)
            self.write_checkpoint((run.folder / "checkpoint.pt").read_bytes())
            self.write_summary(run, run.checkpoint(), read_summary(run.folder)["eval"])


def bears_a_second_instance(script: Script, args: Args) -> bool:
    """One environment may have been asked for because its simulator allows no other beside it."""

    def trial(beside_another: bool) -> list:
        with script.isolated(args), closing(script.make_envs(args, 1)) as envs:
            envs.reset(seed=0)
            envs.action_space.seed(0)
            if beside_another:
                trial(False)
            return [copy.deepcopy(envs.step(envs.action_space.sample())[:4]) for _ in range(100)]

    alone = trial(False)
    try:
        return data_equivalence(alone, trial(True)) or not data_equivalence(alone, trial(False))
    except Exception:  # each simulator refuses in its own way
        return False
