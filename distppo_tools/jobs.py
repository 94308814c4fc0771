"""Runs training commands to their end, in local workers or through submitit."""

import importlib.util
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from .runs import ToolError

GRACE_SECONDS = 3  # for a run that has had Ctrl-C itself to save, before a second signal would cut that short
POLL_SECONDS = 0.5


@dataclass(kw_only=True)
class Runner:
    workers: int = 2
    """runs at a time; submitit's local executor starts all at once"""
    dry_run: bool = False
    """only print the commands that are still to run"""
    submitit: Literal["slurm", "local"] | None = None
    """hand the runs to submitit"""
    partition: str | None = None
    """Slurm partition"""
    minutes: int = 60
    """submitit's time limit, after which a run is queued again and resumed"""
    gpus: int = 0
    """for each run on Slurm"""


class Job:
    """One command, which takes --run-dir and --resume, and has finished once its folder holds summary.json."""

    def __init__(self, words: list[str], folder: Path) -> None:
        self.words = words
        self.folder = folder.absolute()
        self.log = self.folder.parent / "logs" / f"{folder.name}.log"
        self.process: subprocess.Popen | None = None
        self.stopped = False

    def __str__(self) -> str:
        return shlex.join(self.words)

    def is_finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    def is_busy(self) -> bool:
        """A run can outlive a sweep that was killed."""
        if not self.folder.exists():
            return False
        with suppress(Timeout), FileLock(self.folder / ".lock", timeout=0):
            return False
        return True

    def __call__(self) -> bool:
        """Whether the run has finished."""
        while not self.stopped:
            if self.is_busy():
                time.sleep(POLL_SECONDS)
            elif self.is_finished():
                return True
            elif (status := self.launch()) != 2 or not (self.is_busy() or self.is_finished()):  # 2: a folder in use
                return status == 0 and self.is_finished()
        return False

    def launch(self) -> int:
        program = sys.executable if self.words[0] in ("python", "python3") else self.words[0]  # the one that has torch
        resume = ["--resume"] * (self.folder / "checkpoint.pt").exists()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            words = [program, *self.words[1:], "--run-dir", str(self.folder), *resume]
            try:
                self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            except OSError as error:
                print(error, file=log)
                return 1
        return self.process.wait()

    def stop(self) -> None:
        self.stopped = True
        if self.process:
            self.process.terminate()  # it saves on its way out

    def checkpoint(self) -> Any:
        """submitit calls this when a job is preempted or out of time, and queues the result. scancel does not."""
        from submitit.helpers import DelayedSubmission

        self.stop()
        while self.is_busy():
            time.sleep(POLL_SECONDS)
        return DelayedSubmission(Job(self.words, self.folder))

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        return "".join(f"\n    {line}" for line in [*lines[-5:], f"(all of it is in {self.log})"])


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
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(job.process and job.process.returncode is None for job in jobs):
            time.sleep(0.05)
        for job in jobs:
            job.stop()
        pool.shutdown()
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def run_with_submitit(jobs: Sequence[Job], runner: Runner) -> Iterator[tuple[Job, bool]]:
    import submitit

    executor = submitit.AutoExecutor(jobs[0].log.parent / "submitit", runner.submitit, slurm_max_num_timeout=100)
    executor.update_parameters(timeout_min=runner.minutes, slurm_array_parallelism=runner.workers)
    optional = {"slurm_partition": runner.partition, "slurm_gpus_per_node": runner.gpus}
    executor.update_parameters(**{name: x for name, x in optional.items() if x})
    submitted = dict(zip(executor.submit_array(jobs), jobs, strict=True))
    for done in submitit.helpers.as_completed(list(submitted), poll_frequency=POLL_SECONDS):
        yield submitted[done], not done.exception() and done.result()


def run_jobs(jobs: Sequence[Job], runner: Runner) -> Iterator[tuple[Job, bool]]:
    """Each job with whether it succeeded: first the finished ones, and then the others as they end."""
    if runner.workers < 1 or runner.minutes < 1:
        raise ToolError("--workers and --minutes must be at least 1")
    todo = [job for job in jobs if not job.is_finished()]
    print(f"{len(jobs) - len(todo)} of {len(jobs)} runs are finished already", flush=True)
    if runner.dry_run:
        print(*todo, sep="\n")
        return
    if runner.submitit and not importlib.util.find_spec("submitit"):
        raise ToolError("--submitit needs that package: pip install submitit")
    if runner.submitit == "slurm" and not shutil.which("srun"):
        raise ToolError("--submitit slurm needs a Slurm cluster, and srun is not on the PATH; try --submitit local")
    yield from ((job, True) for job in jobs if job not in todo)
    started = time.monotonic()
    ended = run_with_submitit(todo, runner) if runner.submitit and todo else run_here(todo, runner.workers)
    for count, (job, succeeded) in enumerate(ended, start=len(jobs) - len(todo) + 1):
        progress = f"[{count}/{len(jobs)}, {time.monotonic() - started:,.0f} s]"
        print(progress, f"done: {job}" if succeeded else f"failed: {job}{job.last_words()}", flush=True)
        yield job, succeeded
