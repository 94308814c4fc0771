"""--resume and --init-from. A resumed run changes no file until it has trained a step."""

import itertools
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

from filelock import Timeout

from ..interface import Args, Callback, FittedArgs, Run, Script, changed
from ..saved import migrations
from ..saved.checkpoints import changed_settings, given_settings, read_checkpoint, with_saved
from ..saved.runs import RESUMES, read_json, script_copies
from ..saved.weights import load_into

RESULT_FILES = ("checkpoint.pt", "survey.json", "settings.json", RESUMES, "summary.json")


class WarmStart(Callback):
    def __init__(self, script: Script, args: Args) -> None:
        super().__init__(script)
        self.checkpoint = read_checkpoint(script, args.init_from)
        inherited = migrations.inherited_settings(self.checkpoint)
        self.args = changed(args, inherited | given_settings(script, args))

    def on_start(self, run: Run) -> None:
        load_into(self.script, run.agent, self.checkpoint, same_run=False)


class Resume(Callback):
    def __init__(self, script: Script, args: Args, cleanup: ExitStack) -> None:
        super().__init__(script)
        # first, so that no other folder is locked
        checkpoint = read_checkpoint(script, args.run_dir)
        cure = "use --init-from"
        script.require(
            "optimizer" in checkpoint, f"{args.run_dir} has no optimiser to resume; {cure}"
        )
        try:
            cleanup.enter_context(
                script.folder_lock(Path(str(args.run_dir)).expanduser().absolute())
            )
        except Timeout:
            message = f"another run is using {args.run_dir}; wait until it has ended"
            raise script.SettingError(message) from None
        # Another run may have saved meanwhile.
        self.checkpoint = read_checkpoint(script, args.run_dir)
        self.args = with_saved(script, self.checkpoint, args.run_dir, given_settings(script, args))
        self.first_step = self.checkpoint["counters"]["global_step"]

    def on_start(self, run: Run) -> None:
        script = self.script
        load_into(script, run.agent, self.checkpoint)
        self.changes = changed_settings(script, self.checkpoint, run.agent.args)
        run.counters |= self.checkpoint["counters"]
        del run.counters["global_step"]
        run.counters["fitted"] = [
            name for name in run.counters["fitted"] if name not in self.changes
        ]
        self.restore_optimizer(run)
        run.reopen = partial(self.reopen, run)

        if self.first_step >= run.agent.args.total_timesteps:
            cure = "raise --total-timesteps for more"
            script.say(f"note: nothing to train, as the run has {self.first_step:,} steps; {cure}")
            self.only_finish(run)
        elif self.changes:
            script.say(f"note: changing {', '.join(self.changes.values())}")

    def restore_optimizer(self, run: Run) -> None:
        saved = self.checkpoint["optimizer"]
        groups = run.optimizer.state_dict()["param_groups"]
        pairs = itertools.zip_longest(saved["param_groups"], groups, fillvalue={"params": None})
        for old, new in pairs:
            if any(new.get(name) != old[name] for name in old.keys() - {"lr", "initial_lr"}):
                self.script.say("note: make_optimizer has changed, so its averages start afresh")
                return
        run.optimizer.load_state_dict(saved | {"param_groups": groups})

    def only_finish(self, run: Run) -> None:
        if (run.folder / "summary.json").exists():
            self.script.say("note: the run is finished, and stays as it is; see --eval-only")
            return
        # It was stopped after its last update, and ends under the settings that trained it.
        args = run.agent.args
        kept = {name: x for name, x in vars(args).items() if name.startswith("eval_")}
        kept |= {"device": args.device, "resume": True}
        trained = with_saved(self.script, self.checkpoint, args.run_dir, kept)
        run.agent.args = cast(FittedArgs, trained)
        run.agent.task.time_limit = self.checkpoint.get("time_limit", run.agent.task.time_limit)
        self.changes = {}
        self.reopen(run)

    def reopen(self, run: Run) -> None:
        """Keep a finished result in a folder of its own, and only then write into this one."""
        script = self.script
        if run.failures:
            message = "every minibatch of the first update was non-finite; nothing has changed"
            raise script.TrainingError(message)
        folder = run.folder
        copies = script_copies(folder)
        if (folder / "summary.json").exists():
            kept = folder / f"finished_{self.first_step}"
            kept.mkdir(exist_ok=True)
            # The summary comes last, as it marks a whole copy.
            for path in [*copies, *(folder / name for name in RESULT_FILES)]:
                if path.exists():
                    script.write(kept / path.name, path.read_bytes())
            (folder / "summary.json").unlink()
            script.say(f"note: the finished run stays in {kept}")

        if self.changes and self.first_step:
            resumes = read_json(folder / RESUMES) | {str(self.first_step): self.changes}
            script.write(folder / RESUMES, resumes)
        name = f"{script.SOURCE.stem}_from_step_{self.first_step}.py"
        if not copies:
            name = script.SOURCE.name
        elif copies[-1].read_bytes() == script.SOURCE_CODE:
            name = copies[-1].name
        run.open(self.first_step + 1, name)
