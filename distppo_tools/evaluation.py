"""--eval-only."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .checkpoints import changed_settings, given_settings, load_into, read_checkpoint, with_saved
from .cvar import selection, verdict
from .interface import Json, Script, is_risky
from .video import check_video, record_video

RISK_SETTINGS = ("cvar_limit", "cvar_frontier")


def evaluate_saved(script: Script, args: Any) -> Json:
    """All that is printed meanwhile goes to stderr, so that stdout holds only the JSON."""
    checkpoint = read_checkpoint(script, args.run_dir)
    folder = Path(args.run_dir).expanduser().absolute()  # before a simulator can change the working folder
    trained = with_saved(script, checkpoint, args.run_dir, {"eval_only": True})
    given = given_settings(args)
    named = args.given
    args = with_saved(script, checkpoint, args.run_dir, given)
    if args.eval_env_kwargs == trained.eval_env_kwargs != "{}":  # a keyword given now wins over a saved held-out one
        before = script.env_kwargs(trained.env_kwargs)
        typed = script.env_kwargs(given.get("env_kwargs", "{}"))
        typed = {} if typed == before and "eval_env_kwargs" in given else typed  # those came from saved_args
        args.eval_env_kwargs = json.dumps(script.env_kwargs(args.eval_env_kwargs) | typed)
    if changes := changed_settings(script, checkpoint, args):
        script.say(f"note: changing {', '.join(changes.values())}")

    with script.isolated(args), redirect_stdout(sys.stderr):
        risk = {name: getattr(trained, name) for name in RISK_SETTINGS if hasattr(trained, name)}
        agent = script.make_agent(replace(args, **risk), script.inspect_env(args))
        load_into(script, agent, checkpoint)
        if args.eval_env_kwargs != "{}":
            held_out = replace(args, env_kwargs=json.dumps(script.env_kwargs(args.env_kwargs, args.eval_env_kwargs)))
            same = script.inspect_env(held_out).outline == script.inspect_env(args).outline
            script.require(same, "--eval-env-kwargs must leave the spaces as they are")
        if args.capture_video:
            check_video(script, args)
        if risk:
            agent.args = replace(agent.args, cvar_limit=args.cvar_limit)
        if is_risky(risk):
            selection.refine(script, agent, trained, folder)
        if not is_risky(risk) and is_risky(vars(agent.args)):  # a run without a limit can still be judged by one
            usual = "eval_episodes" not in named and args.eval_episodes == script.USUAL["eval_episodes"]
            agent.args.eval_episodes = None if usual else args.eval_episodes
            if "gamma" not in named and "gamma" in checkpoint["counters"].get("fitted", ["gamma"]):
                agent.args.gamma = 1.0  # a limit is on the plain sum, unless the user has given a discount
            result = verdict.judge(script, agent)
        else:
            result = agent.evaluate()["eval"]
        if result:
            print(f"Evaluation: return {result['mean']:.4g} +/- {result['std']:.3g} (std)")
            if result["stopped_episodes"]:
                print(f"warning: {result['stopped_episodes']} episodes were cut off by the evaluation's step limit")
        if args.capture_video:
            record_video(script, agent, folder)
    return {"args": asdict(agent.args), "global_step": agent.global_step, "eval": result}


def print_evaluation(script: Script, args: Any) -> None:
    result = evaluate_saved(script, args)["eval"]
    if result and sys.stdout.isatty():  # only a pipe gets every episode
        result = {key: x for key, x in result.items() if not isinstance(x, list)}
    print(json.dumps(result))
