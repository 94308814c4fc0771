"""From a run's folder to a Policy."""

from pathlib import Path
from typing import cast

import numpy as np

from ..cvar.agent import CvarAgent
from ..interface import Script, having, is_risky
from ..policy import Policy
from .checkpoints import read_checkpoint, saved_task, with_saved
from .runs import code_hash, trained_with
from .weights import load_into


def check_author(script: Script, run_dir: str | Path) -> None:
    """A changed copy's weights may well fit the stock script, and yet act otherwise in it."""
    copy = trained_with(Path(run_dir).expanduser())
    if copy is None or script.SOURCE.stem != script.SCRIPT or copy.name.startswith(script.SCRIPT):
        return
    is_same = code_hash(copy.read_bytes()) == code_hash(script.SOURCE_CODE)
    script.require(is_same, f"{run_dir} was trained by {copy.name}; open it with that copy")


def load_policy(
    script: Script,
    run_dir: str | Path,
    greedy: bool | None = None,
    seed: int = 0,
    cvar_limit: float | None = None,
) -> Policy:
    """It samples its actions, unless `greedy` or the run's --eval-greedy.

    With a `cvar_limit`, it is the best for that limit among the risk parameters that were measured.
    """
    checkpoint = read_checkpoint(script, run_dir)
    check_author(script, run_dir)
    changes: dict = {"eval_only": True, "device": "cpu"}
    if greedy is not None:
        changes["eval_greedy"] = greedy
    args = with_saved(script, checkpoint, run_dir, changes)
    with script.isolated(args):
        agent = script.make_agent(args, saved_task(script, checkpoint, args))
        load_into(script, agent, checkpoint)
        if is_risky(vars(args)) and cast(CvarAgent, agent).selection.returns:
            agent = selected(script, cast(CvarAgent, agent), cvar_limit)
        elif cvar_limit is not None:
            cure = "to choose by a limit, finish a --cvar-frontier run"
            script.require(cvar_limit == args.cvar_limit, f"{run_dir} has one policy only; {cure}")
        return Policy(script, agent, seed)


def selected(script: Script, agent: CvarAgent, limit: float | None) -> CvarAgent:
    if limit is not None:
        safest = agent.estimate(agent.selection.returns).floors.max()
        problem = f"nothing measured meets the CVaR limit of {limit:g}"
        is_met = safest >= limit or np.isclose(safest, limit, atol=0)
        script.require(is_met, f"{problem}; the safest reaches {safest:.4g}")
        agent = having(agent, cvar_limit=limit)
    agent.select()
    return agent
