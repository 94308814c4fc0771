"""Run a suite of training runs as a sweep: python -m benchmark.run basics

Each finished run leaves one line in its suite's file, and is skipped until its command or its
script changes.
"""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import tyro

from benchmark.edits import EDITS, patched
from benchmark.measure import load_script
from benchmark.storage import RESULTS, ROOT, add_to_suite, script_hash
from benchmark.suites import SUITES, Job
from benchmark.values import value_errors
from distppo_tools.experiments import jobs, runner, sweep
from distppo_tools.experiments.plots import thinned
from distppo_tools.interface import having
from distppo_tools.saved.curves import read_curves
from distppo_tools.saved.runs import ToolError, read_summary

CURVES = ("charts/episodic_return", "train/bptt_steps", "train/cvar_multiplier", "eval/mean")


def condense(summary: dict, run_dir: Path) -> dict:
    """What the report needs of a run: the summary without its long lists, and a
    few thinned curves.
    """
    evaluation = summary["eval"]
    result = {
        key: summary[key]
        for key in ("global_step", "train_seconds", "train_return", "skipped_minibatches")
    }
    result |= {key: value for key, value in evaluation.items() if not isinstance(value, list)}
    result["discounted_mean"] = np.mean(evaluation["discounted_returns"])
    curves = read_curves(run_dir, *CURVES)
    if "eval/mean" in curves:
        result["evaluations"] = curves["eval/mean"][:, 1].tolist()
    return result | {tag: thinned(points, 20).tolist() for tag, points in curves.items()}


def judge(script: ModuleType, run_dir: Path, limit: float, summary: dict) -> dict:
    """What a user is told of a limit, and that policy on 20,000 episodes that nothing has seen."""
    if summary["args"]["cvar_limit"] != limit:
        summary = script.train(script.saved_args(run_dir, eval_only=True, cvar_limit=limit))
    agent = having(
        script.load_policy(run_dir).agent,
        cvar_limit=limit,
        eval_episodes=20_000,
        num_envs=500,
        seed=1000,
    )
    agent.select()
    returns = script.play_episodes(agent).discounted_returns
    cvar, stderr = script.sample_cvar(returns, agent.args.cvar_alpha)
    return {
        "cvar": cvar,
        "cvar_stderr": stderr,
        "mean": returns.mean(),
        "told": summary["eval"]["cvar_verdict"],
    }


def keep_result(job: Job, run_dir: Path, suite: Path) -> None:
    summary = read_summary(run_dir)
    result: dict = {
        "name": job.file_name,
        "command": job.command,
        "script_hash": script_hash(job.script),
    }
    result |= condense(summary, run_dir)
    if job.case.startswith("exact values"):
        script = patched(*EDITS[job.edit]) if job.edit else load_script(job.script)
        result |= value_errors(script.load_policy(run_dir))
    if job.limits:
        result["limits"] = {
            f"{limit:g}": judge(load_script(job.script), run_dir, limit, summary)
            for limit in job.limits
        }
    add_to_suite(suite.with_suffix(".jsonl"), result)
    shutil.rmtree(run_dir)


@dataclass(kw_only=True)
class Options(runner.Runner):
    suite: tyro.conf.Positional[str]
    """a name from benchmark/suites.py"""
    only: str = ""
    """run just the commands that contain this text"""
    results: Path = RESULTS
    """where the result files go"""


def run_suite(suite: list[Job], options: Options) -> list[Job]:
    """Run what has no current result, and return the jobs that failed."""
    folder = (options.results / options.suite).resolve()
    todo = {}
    for job in (job for job in suite if not job.is_current(folder)):
        python, script, *flags = shlex.split(job.command)
        words = [python, script if job.edit else str(ROOT / script), *flags]
        todo[
            jobs.Job(
                words,
                folder / sweep.folder_name(words, job.file_name, script_hash(job.script), job.seed),
            )
        ] = job
    print(f"{len(suite) - len(todo)} of {len(suite)} runs have a current result", flush=True)
    failed = []
    for run, succeeded in runner.run_jobs(list(todo), options):
        if succeeded:
            keep_result(todo[run], run.folder, folder)
        else:
            failed.append(todo[run])
    return failed


def main() -> None:
    options = tyro.cli(Options)
    suite = [job for job in SUITES.get(options.suite, []) if options.only in job.command]
    try:
        if not suite:
            raise ToolError(f"give one of {', '.join(SUITES)}, and an --only that matches")
        failed = run_suite(suite, options)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    if failed:
        sys.exit(f"{len(failed)} runs failed; the same command tries them again")


if __name__ == "__main__":
    main()
