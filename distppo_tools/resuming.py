"""--resume and --init-from. A resumed run changes no file until it has trained a step."""

import itertools
import json
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .checkpoints import changed_settings, given_settings, load_into, read_checkpoint, with_saved
from .interface import Base, Json, Script

RESULT_FILES = ("checkpoint.pt", "survey.json", "settings.json", "summary.json")  # the summary marks a whole copy


class Resuming(Base):
    script: Script

    def __init__(self, args: Any, cleanup: ExitStack) -> None:
        script = self.script
        self.is_open = False
        self.unsaved: Json = {}
        if args.resume:
            self.checkpoint = self.lock_and_read(args.run_dir, cleanup)
            super().__init__(with_saved(script, self.checkpoint, args.run_dir, given_settings(args)), cleanup)
            self.restore()
        elif args.init_from:
            checkpoint = read_checkpoint(script, args.init_from)
            names = ("initial_std", "encoder", "action_masks")  # which an earlier format had other defaults for
            kept = {name: checkpoint["args"][name] for name in names if name not in given_settings(args)}
            super().__init__(replace(args, **kept if checkpoint["format_version"] < 4 else {}), cleanup)
            load_into(script, self.agent, checkpoint, same_run=False)
        else:
            super().__init__(args, cleanup)
        self.first_step = self.agent.global_step

    def lock_and_read(self, run_dir: str, cleanup: ExitStack) -> Json:
        checkpoint = read_checkpoint(self.script, run_dir)  # first, so that no other folder gets a lock file
        self.script.require("optimizer" in checkpoint, f"{run_dir} has no optimiser to resume; use --init-from")
        try:
            cleanup.enter_context(FileLock(Path(run_dir).expanduser() / ".lock", timeout=0))
        except Timeout:
            raise self.script.SettingError(f"another run is using {run_dir}; wait until it has ended") from None
        return read_checkpoint(self.script, run_dir)  # again, as another run may have saved meanwhile

    def restore(self) -> None:
        script = self.script
        checkpoint = self.checkpoint
        load_into(script, self.agent, checkpoint)
        self.counters |= {name: x for name, x in checkpoint["counters"].items() if name != "global_step"}
        changes = changed_settings(script, checkpoint, self.agent.args)
        self.counters["fitted"] = [name for name in self.counters["fitted"] if name not in changes]
        if self.agent.global_step >= self.agent.args.total_timesteps:
            steps = f"{self.agent.global_step:,}"
            script.say(f"note: nothing to train, as the run has {steps} steps; raise --total-timesteps for more")
        elif changes:
            script.say(f"note: changing {', '.join(changes.values())}")

        saved, now = (state["param_groups"] for state in (checkpoint["optimizer"], self.optimizer.state_dict()))
        pairs = itertools.zip_longest(saved, now, fillvalue={"params": None})
        if all(new.get(name) == x for old, new in pairs for name, x in old.items() if name not in ("lr", "initial_lr")):
            self.optimizer.load_state_dict(checkpoint["optimizer"] | {"param_groups": now})
        else:
            script.say("note: make_optimizer has changed; its new settings hold, and its running averages start afresh")

    def start(self) -> None:
        if self.agent.args.resume:
            self.clock = time.perf_counter()
        else:
            super().start()
            self.is_open = True

    def reopen(self) -> None:
        """Keep a finished result in a folder of its own, and only then write into this one."""
        if (self.folder / "summary.json").exists():
            (kept := self.folder / f"finished_{self.first_step}").mkdir(exist_ok=True)
            for path in filter(Path.exists, (self.folder / name for name in RESULT_FILES)):
                self.script.write(kept / path.name, path.read_bytes())
            (self.folder / "summary.json").unlink()
            self.script.say(f"note: the finished run stays in {kept}")
        source = self.script.SOURCE
        copy = self.folder / source.name
        if copy.exists() and not (source.exists() and copy.read_bytes() == source.read_bytes()):
            copy = copy.with_stem(f"{copy.stem}_from_step_{self.first_step}")
        self.open(self.first_step + 1, copy.name)
        self.is_open = True

    def record(self, episodes: Any, logs: Json) -> None:
        if self.is_open:
            return super().record(episodes, logs)
        if "train/grad_norm" not in logs:
            raise self.script.TrainingError("every minibatch of the first update was non-finite; nothing has changed")
        self.reopen()
        super().record(episodes, logs)
        self.save()

    def finish(self) -> Json:
        if self.is_open:
            return super().finish()
        if (path := self.folder / "summary.json").exists():
            self.script.say("note: the run is finished, and stays as it is; --eval-only evaluates it anew")
            return json.loads(path.read_text())

        # The run was stopped after its last update. It ends under the settings that trained it.
        args = self.agent.args
        evaluation = {name: x for name, x in vars(args).items() if name.startswith("eval_") or name == "device"}
        self.agent.args = with_saved(self.script, self.checkpoint, args.run_dir, evaluation)
        self.agent.time_limit = self.checkpoint.get("time_limit", self.agent.time_limit)
        self.reopen()
        return super().finish()
