"""Run a suite of training runs, here or on Slurm: python -m benchmark.run basics

Each finished run leaves one line in its suite's file, and is skipped until its command or its script changes.
"""

import importlib
import multiprocessing
import shlex
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import tyro

from benchmark.results import RESULTS, SCRIPTS, add_to_suite, script_hash
from benchmark.suites import SUITES, Job
from distppo_tools.interface import having
from distppo_tools.plots import thinned
from distppo_tools.runs import read_curves

CURVES = ("charts/episodic_return", "train/bptt_steps", "train/cvar_multiplier", "eval/mean")
AVERAGES = ("train/vf_clip_fraction",)


def refuse(reason: str) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(2)


def condense(summary: dict[str, Any], run_dir: str) -> dict[str, Any]:
    """What the report needs of a run: the summary without its long lists, and a few thinned curves."""
    evaluation = summary["eval"]
    discounted = np.array(evaluation["discounted_returns"])
    result = {key: summary[key] for key in ("global_step", "train_seconds", "train_return", "skipped_minibatches")}
    result |= {key: value for key, value in evaluation.items() if not isinstance(value, list)}
    result["discounted_mean"] = discounted.mean()

    for tag, points in read_curves(run_dir).items():
        if tag in CURVES + AVERAGES:
            result[tag] = thinned(points, 20).tolist() if tag in CURVES else points[:, 1].mean()
    return result


def judge(script: Any, run_dir: str, limit: float, summary: dict[str, Any]) -> dict[str, Any]:
    """What a user is told of a limit, and that policy on 20,000 episodes that nothing has seen."""
    if summary["args"]["cvar_limit"] != limit:
        summary = script.train(script.saved_args(run_dir, eval_only=True, cvar_limit=limit))
    agent = having(script.load_policy(run_dir).agent, cvar_limit=limit, eval_episodes=20_000, num_envs=500, seed=1000)
    agent.select()
    returns = script.play_episodes(agent).discounted_returns
    cvar, stderr = script.sample_cvar(returns, agent.args.cvar_alpha)
    return {"cvar": cvar, "cvar_stderr": stderr, "mean": returns.mean(), "told": summary["eval"]["cvar_verdict"]}


def run_job(job: Job, folder: Path) -> None:
    """A run keeps its folder until its result is saved, so that an interrupted one goes on where it was."""
    script = importlib.import_module(SCRIPTS[job.script])
    origin = {"name": job.file_name, "command": job.command, "script_hash": script_hash(job.script)}
    run_dir = folder / f"{job.file_name}_{zlib.crc32(str(origin).encode()):x}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(log := Path(f"{run_dir}.log"), "a") as output, redirect_stdout(output), redirect_stderr(output):
        try:
            args = tyro.cli(script.Args, args=[*shlex.split(job.command)[2:], "--run-dir", str(run_dir)])
        except SystemExit:
            raise ValueError(f"bad flags in: {job.command}") from None
        args.resume = (run_dir / "checkpoint.pt").exists()
        summary = script.train(args)
        result = condense(summary, str(run_dir))
        if job.limits:
            result["limits"] = {f"{limit:g}": judge(script, str(run_dir), limit, summary) for limit in job.limits}
    add_to_suite(folder.with_suffix(".jsonl"), origin | result)
    shutil.rmtree(run_dir)
    log.unlink()


class Requeued:
    """run_job for submitit, which calls `checkpoint` and requeues when a job is preempted or out of time."""

    def __call__(self, job: Job, folder: Path) -> None:
        run_job(job, folder)

    def checkpoint(self, job: Job, folder: Path) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job, folder)


def run_here(jobs: list[Job], folder: Path, workers: int) -> None:
    """One process for each job, so that a crash takes nothing else down. They fork from one that has imported torch."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([*SCRIPTS.values(), "torch._dynamo"])

    def run_process(job: Job) -> None:
        process = context.Process(target=run_job, args=(job, folder))
        process.start()
        process.join()
        print("failed:" if process.exitcode else "done:", job.command, flush=True)

    pool = ThreadPoolExecutor(workers)
    try:
        list(pool.map(run_process, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def run_with_submitit(jobs: list[Job], folder: Path, options: "Options") -> None:
    import submitit

    if options.submitit == "slurm" and not shutil.which("srun"):
        refuse("--submitit slurm needs a Slurm cluster, and srun is not on the PATH; try --submitit local")
    executor = submitit.AutoExecutor(options.submitit_logs, cluster=options.submitit)
    executor.update_parameters(timeout_min=options.minutes, slurm_array_parallelism=options.workers)
    if options.partition:
        executor.update_parameters(slurm_partition=options.partition)
    for job, submitted in zip(jobs, executor.map_array(Requeued(), jobs, [folder] * len(jobs)), strict=True):
        error = submitted.exception()
        print("failed:" if error else "done:", job.command, error or "", flush=True)


@dataclass
class Options:
    suite: tyro.conf.Positional[str]
    """a name from benchmark/suites.py"""
    only: str = ""
    """run just the commands that contain this text"""
    workers: int = 2
    """runs at a time; submitit's local executor starts all at once"""
    results: Path = RESULTS
    """where the result files go"""
    dry_run: bool = False
    """print the commands that are still to run"""
    submitit: Literal["slurm", "local"] | None = None
    """hand the runs to submitit"""
    partition: str | None = None
    """Slurm partition"""
    minutes: int = 60
    """submitit's time limit for one run"""
    submitit_logs: Path = Path("runs/submitit")
    """where submitit keeps its logs"""


def run_suite(jobs: list[Job], options: Options) -> list[Job]:
    """Run what is not finished yet, and return the jobs that failed."""
    folder = (options.results / options.suite).resolve()
    todo = [job for job in jobs if not job.is_current(folder)]
    print(f"{len(jobs) - len(todo)} of {len(jobs)} runs are finished already", flush=True)
    if options.dry_run:
        print(*(job.command for job in todo), sep="\n")
        return []
    if options.submitit and todo:
        run_with_submitit(todo, folder, options)
    else:
        run_here(todo, folder, options.workers)
    return [job for job in todo if not job.is_current(folder)]


def main() -> None:
    options = tyro.cli(Options)
    jobs = [job for job in SUITES.get(options.suite, []) if options.only in job.command]
    if not jobs or options.workers < 1:
        refuse(f"give one of {', '.join(SUITES)}, an --only that matches, and --workers above 0")
    if failed := run_suite(jobs, options):
        sys.exit(f"{len(failed)} runs failed; the same command tries them again")


if __name__ == "__main__":
    importlib.import_module("benchmark.run").main()  # under its own name, so that other processes can find run_job
