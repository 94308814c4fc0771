"""What a CVaR limit or frontier adds to a run's folder."""

from ..interface import Base, Json, Script, is_risky
from . import selection
from .verdict import frontier_table


class CvarRun(Base):
    script: Script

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
