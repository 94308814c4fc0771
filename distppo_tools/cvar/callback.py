"""What a CVaR limit or frontier adds at the start and the end of a run."""

from functools import partial
from typing import cast

from ..interface import Callback, Run
from ..saved.runs import read_summary
from . import selection
from .agent import CvarAgent
from .budget import check_budget
from .verdict import frontier_table


class SelectPolicy(Callback):
    def on_start(self, run: Run) -> None:
        if run.agent.global_step < run.agent.args.total_timesteps:
            check_budget(self.script, run.agent, run.envs)

    def on_end(self, run: Run) -> None:
        """Select a policy, and save it before the verdict, which may be long and interrupted."""
        agent = cast(CvarAgent, run.agent)
        if agent.constraint.returns and not agent.selection.returns:
            run.save()
            agent.selection = selection.measure(self.script, agent) or agent.selection
            if agent.selection.returns:
                agent.select()
            run.unsaved = self.script.serialize(run.checkpoint())
        run.cleanup.callback(partial(log_frontier, run))


def log_frontier(run: Run) -> None:
    summary = read_summary(run.folder)
    if run.writer and "frontier" in summary:
        run.writer.add_text("frontier", frontier_table(summary["frontier"]), run.agent.global_step)
