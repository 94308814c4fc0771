"""What a CVaR limit or frontier adds to a run's folder."""

from contextlib import ExitStack
from typing import Any

from ..interface import Base, Json, Script, is_risky
from . import selection
from .budget import check_budget
from .verdict import frontier_table


class CvarRun(Base):
    script: Script

    def __init__(self, args: Any, cleanup: ExitStack) -> None:
        super().__init__(args, cleanup)
        if is_risky(vars(self.agent.args)) and self.agent.global_step < self.agent.args.total_timesteps:
            check_budget(self.script, self.agent)

    def finish(self) -> Json:
        """Select a policy, and save it before the verdict, which may take long and be interrupted."""
        agent = self.agent
        if is_risky(vars(agent.args)) and agent.constraint.returns and not agent.selection.returns:
            self.save()
            agent.selection = selection.measure(self.script, agent) or agent.selection
            if agent.selection.returns:
                agent.select()
            self.unsaved = self.snapshot()
        summary = super().finish()
        if "frontier" in summary:
            self.writer.add_text("frontier", frontier_table(summary["frontier"]), agent.global_step)
        return summary
