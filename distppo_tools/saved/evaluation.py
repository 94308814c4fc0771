"""--eval-only."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import cast

from ..cvar import selection, verdict
from ..cvar.agent import CvarAgent
from ..interface import Agent, Args, Script, changed, is_risky
from ..training.video import check_video, record_video
from .checkpoints import changed_settings, given_settings, read_checkpoint, with_saved
from .loading import check_author
from .runs import read_summary
from .weights import load_into

RISK_SETTINGS = ("cvar_limit", "cvar_frontier")
POLICY_SETTINGS = (  # a selection holds only under the values of these that it was made with
    *("env_id", "env_kwargs", "env_wrappers", "eval_env_kwargs", "eval_greedy", "action_masks"),
    *("cvar_alpha", "cvar_limit"),
)


def evaluation_args(script: Script, checkpoint: dict, asked: Args, trained: Args) -> Args:
    """The saved settings with the user's. A keyword given now wins over a saved held-out one."""
    given = given_settings(script, asked)
    args = with_saved(script, checkpoint, asked.run_dir, given)
    if args.eval_env_kwargs == trained.eval_env_kwargs != "{}":
        typed = script.env_kwargs(given.get("env_kwargs", "{}"))
        if typed == script.env_kwargs(trained.env_kwargs) and "eval_env_kwargs" in given:
            typed = {}  # both came from saved_args
        args.eval_env_kwargs = json.dumps(script.env_kwargs(args.eval_env_kwargs) | typed)
    return args


def evaluate_saved(script: Script, asked: Args) -> dict:
    """All that is printed meanwhile goes to stderr, so that stdout holds only the JSON."""
    checkpoint = read_checkpoint(script, asked.run_dir)
    folder = Path(str(asked.run_dir)).expanduser().absolute()  # a simulator may change the folder
    check_author(script, folder)
    trained = with_saved(script, checkpoint, asked.run_dir, {"eval_only": True})
    args = evaluation_args(script, checkpoint, asked, trained)
    changes = changed_settings(script, checkpoint, args)
    if changes:
        script.say(f"note: changing {', '.join(changes.values())}")

    with script.isolated(args), redirect_stdout(sys.stderr):
        risk = {name: getattr(trained, name) for name in RISK_SETTINGS if hasattr(trained, name)}
        agent = script.make_agent(changed(args, risk), script.read_task(args))
        script.check_held_out(agent.args, agent.task)
        load_into(script, agent, checkpoint)
        if args.capture_video:
            check_video(script, args)
        if risk:
            agent.args.cvar_limit = args.cvar_limit

        if is_risky(risk):
            result = evaluate_risky(script, cast(CvarAgent, agent), trained, folder, checkpoint)
        elif is_risky(vars(agent.args)):
            result = judge_plain_run(script, agent, asked, folder, checkpoint)
        else:
            result = agent.evaluate()["eval"]
        if result:
            script.print_result(result)
        if args.capture_video:
            record_video(script, agent, folder)
    return {"args": script.settings(agent.args), "global_step": agent.global_step, "eval": result}


def worst_seen(checkpoint: dict, folder: Path, gamma: float) -> float:
    """The lowest return of training and of the run's own evaluations."""
    counters = checkpoint["counters"]
    result = read_summary(folder).get("eval") or {}
    plain, discounted = counters["worst_returns"]
    plain = min([plain, *result.get("returns", ())])
    discounted = min([discounted, *result.get("discounted_returns", ())])
    if gamma == checkpoint["args"]["gamma"] and discounted < float("inf"):
        return discounted
    return plain if gamma == 1 else min(plain, discounted)


def judge_plain_run(
    script: Script, agent: Agent, asked: Args, folder: Path, checkpoint: dict
) -> dict | None:
    """A run that was trained without a limit can still be judged by one."""
    args = agent.args
    if "eval_episodes" not in asked.given and args.eval_episodes == script.EVAL_EPISODES:
        args.eval_episodes = None  # as many as the verdict needs
    if "gamma" not in asked.given and "gamma" in checkpoint["counters"].get("fitted", ["gamma"]):
        args.gamma = 1.0  # a limit is on the plain sum, unless the user has given a discount
    return verdict.judge(script, agent, worst_seen(checkpoint, folder, args.gamma))


def evaluate_risky(
    script: Script, agent: CvarAgent, trained: Args, folder: Path, checkpoint: dict
) -> dict | None:
    """More episodes than were measured so far buy a finer selection.

    It is kept in survey.json, with its verdict, only if it is for the run's own task and limit.
    """
    args = agent.args
    constraint = agent.constraint
    constraint.worst = min(constraint.worst, worst_seen(checkpoint, folder, args.gamma))
    differing = {name for name in POLICY_SETTINGS if getattr(args, name) != getattr(trained, name)}
    measured = sum(map(len, agent.selection.returns)) + agent.settings.selection_rounds
    known = max(trained.eval_episodes or script.EVAL_EPISODES, measured)
    episodes = args.eval_episodes or 0
    affordable = agent.selection.pairs and episodes >= known and episodes != trained.eval_episodes
    if differing - {"cvar_limit"} or not affordable:
        return agent.evaluate()["eval"]

    script.say(f"note: measuring the risk parameters anew, on {episodes:,} episodes")
    found = selection.measure(script, agent, episodes)
    agent.selection = found or agent.selection
    result = agent.evaluate()["eval"]
    if found and not differing:
        judged = {key: result.get(key) for key in verdict.KEYS}
        survey = {agent.global_step: {"survey": vars(found), "verdict": judged}}
        script.write(folder / "survey.json", survey)
        script.say("note: survey.json keeps that selection, and loading and export follow it")
    return result


def print_evaluation(script: Script, args: Args) -> None:
    result = evaluate_saved(script, args)["eval"]
    if result and sys.stdout.isatty():  # only a pipe gets every episode
        result = {key: x for key, x in result.items() if not isinstance(x, list)}
    print(json.dumps(result))
