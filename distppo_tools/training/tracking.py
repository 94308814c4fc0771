"""--track: send the settings and every logged number to Weights & Biases."""

import importlib.util
import os
from functools import partial
from typing import TYPE_CHECKING

from ..interface import Callback, Logs, Run, Script

if TYPE_CHECKING:
    import wandb


class Track(Callback):
    def __init__(self, script: Script) -> None:
        super().__init__(script)
        installed = importlib.util.find_spec("wandb")
        script.require(installed, "--track needs Weights & Biases: pip install wandb")
        self.tracker: wandb.Run | None = None

    def on_start(self, run: Run) -> None:
        run.counters.setdefault("run_id", os.urandom(4).hex())  # so that a resume continues it
        run.listeners.append(partial(self.send, run))

    def send(self, run: Run, logs: Logs) -> None:
        """It connects only now, because a resumed run writes nothing before it has trained."""
        import wandb

        if self.tracker is None:
            args = run.agent.args
            self.tracker = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                group=args.exp_name,
                name=run.folder.name,
                id=run.counters["run_id"],
                dir=run.folder,
                config=self.script.settings(args),
                resume="allow",
                reinit="create_new",
            )
            run.cleanup.push(self.close)
        self.tracker.log(logs | {"global_step": run.agent.global_step})

    def close(self, error: type[BaseException] | None, *_: object) -> None:
        assert self.tracker
        self.tracker.finish(exit_code=int(error is not None))
