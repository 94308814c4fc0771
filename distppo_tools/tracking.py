"""--track: send the settings and every logged number to Weights & Biases."""

import importlib.util
import os
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from .interface import Base, Json, Script


class Tracking(Base):
    script: Script

    def __init__(self, args: Any, cleanup: ExitStack) -> None:
        installed = not args.track or importlib.util.find_spec("wandb")
        self.script.require(installed, "--track needs Weights & Biases: pip install wandb")
        super().__init__(args, cleanup)
        self.tracker: Any = None

    def open(self, *given: Any) -> None:
        args = self.agent.args
        run_id = self.counters.setdefault("run_id", os.urandom(4).hex())  # saved, so that a resumed run continues it
        if args.track:
            import wandb

            names: Json = dict(project=args.wandb_project_name, entity=args.wandb_entity, group=args.exp_name)
            names |= dict(name=self.folder.name, id=run_id, dir=self.folder)
            self.tracker = wandb.init(**names, config=asdict(args), resume="allow", reinit="create_new")
            self.cleanup.push(self.close_tracker)
        super().open(*given)

    def close_tracker(self, kind: type[BaseException] | None, *_: object) -> None:
        self.tracker.finish(exit_code=int(kind is not None))

    def log(self, logs: Json) -> None:
        super().log(logs)
        if self.tracker:
            self.tracker.log(logs | {"global_step": self.agent.global_step})
