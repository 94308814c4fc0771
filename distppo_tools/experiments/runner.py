"""Runs many jobs: in local workers, or through submitit."""

import importlib.util
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Literal

from ..saved.runs import ToolError
from . import slurm
from .jobs import POLL_SECONDS, Job

GRACE_SECONDS = 3  # for a run that has had Ctrl-C itself to save, before a second signal


@dataclass(kw_only=True)
class Runner(slurm.Resources):
    dry_run: bool = False
    """only print the commands that are still to run"""
    submitit: Literal["slurm", "local"] | None = None
    """hand the runs to submitit; its local executor starts all at once"""


def run_here(jobs: Sequence[Job], workers: int) -> Iterator[tuple[Job, bool]]:
    previous = None
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    pool = ThreadPoolExecutor(workers)
    try:
        futures = {pool.submit(job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for job in jobs:
            job.stopped = True
        running = [job.process for job in jobs if job.process]
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(x.returncode is None for x in running):
            time.sleep(0.05)
        for job in jobs:
            job.stop()
        pool.shutdown()
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def run_with_local_executor(jobs: Sequence[Job], minutes: int) -> Iterator[tuple[Job, bool]]:
    import submitit

    executor = submitit.LocalExecutor(jobs[0].note("log").parent / "submitit")
    executor.update_parameters(timeout_min=minutes)
    submitted = dict(zip(executor.submit_array(jobs), jobs, strict=True))
    for done in submitit.helpers.as_completed(list(submitted), poll_frequency=POLL_SECONDS):
        yield submitted[done], not done.exception() and done.result()


def check(runner: Runner) -> None:
    if min(runner.workers, runner.minutes, runner.cpus, runner.max_array) < 1:
        raise ToolError("--workers, --minutes, --cpus and --max-array must be at least 1")
    if runner.gpus < 0 or not 0 <= runner.memory_gb < float("inf"):
        raise ToolError("--gpus and --memory-gb must be at least 0")
    if runner.dry_run:
        return
    if runner.submitit and not importlib.util.find_spec("submitit"):
        raise ToolError("--submitit needs that package: pip install submitit")
    if runner.submitit == "slurm" and not shutil.which("srun"):
        raise ToolError("--submitit slurm needs a Slurm cluster, and srun is not on the PATH")


def run_jobs(jobs: Sequence[Job], runner: Runner) -> Iterator[tuple[Job, bool]]:
    """Each job with whether it succeeded: first the finished ones, then the others as they end."""
    check(runner)
    finished: list[Job] = []
    todo: list[Job] = []
    for job in jobs:
        (finished if job.is_finished() else todo).append(job)
    print(f"{len(finished)} of {len(jobs)} runs are finished already", flush=True)
    if runner.dry_run:
        print(*todo, sep="\n")
        return
    for snapshot in {job.snapshot for job in todo if job.snapshot}:
        snapshot.write()
    yield from ((job, True) for job in finished)

    started = time.monotonic()
    if runner.submitit == "slurm":
        ended = slurm.run(todo, runner)
    elif runner.submitit == "local" and todo:
        ended = run_with_local_executor(todo, runner.minutes)
    else:
        ended = run_here(todo, runner.workers)
    for count, (job, succeeded) in enumerate(ended, start=len(finished) + 1):
        outcome = f"done: {job}" if succeeded else f"failed: {job}{job.last_words()}"
        print(f"[{count}/{len(jobs)}, {time.monotonic() - started:,.0f} s] {outcome}", flush=True)
        yield job, succeeded
