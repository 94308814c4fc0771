"""Jobs on a Slurm cluster. submitit submits them, and squeue tells what has become of them.

Each job's Slurm id is written down, so a second start watches the jobs of the first.
"""

import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from filelock import SoftFileLease

from ..saved.runs import ToolError
from .jobs import LOCK_SECONDS, Job

POLL_SECONDS = 5.0
MAX_TRIES = 100
INTERRUPTED = {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"}
ENDED = INTERRUPTED | {"COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "GONE"}
TERMINATED = {str(128 + signal.SIGTERM), str(-signal.SIGTERM)}  # exit statuses


@dataclass(kw_only=True)
class Resources:
    workers: int = 2
    """runs at a time"""
    partition: str | None = None
    """on Slurm"""
    account: str | None = None
    """on Slurm"""
    minutes: int = 60
    """on Slurm: the time limit, after which a run is queued again and resumed"""
    cpus: int = 1
    """on Slurm: for each run"""
    gpus: int = 0
    """on Slurm: for each run"""
    memory_gb: float = 0
    """on Slurm: for each run; 0 is the cluster's default"""
    max_array: int = 1000
    """on Slurm: runs in the queue at a time; at most the cluster's MaxArraySize"""


def queue() -> dict[str, str] | None:
    """The state of each of the user's jobs that Slurm still knows, or None if
    it does not answer.
    """
    command = ["squeue", "--me", "--noheader", "--array", "--states=all", "--format=%i %T"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        print(f"squeue failed, and will be asked again: {answer.stderr.strip()}", flush=True)
        return None
    return {job_id: state for job_id, state in map(str.split, answer.stdout.splitlines())}


def noted(job: Job, kind: str) -> str:
    return job.note(kind).read_text() if job.note(kind).exists() else ""


def submit(jobs: Sequence[Job], resources: Resources) -> None:
    import submitit

    executor = submitit.SlurmExecutor(jobs[0].note("log").parent / "submitit", MAX_TRIES)
    wanted = {
        "job_name": "distppo",
        "time": resources.minutes,
        "signal_delay_s": min(90, 20 * resources.minutes),
        "array_parallelism": resources.workers,
        "partition": resources.partition,
        "account": resources.account,
        "cpus_per_task": resources.cpus,
        "gpus_per_node": resources.gpus,
        "mem": resources.memory_gb and f"{resources.memory_gb * 1024:.0f}M",
    }
    executor.update_parameters(**{name: value for name, value in wanted.items() if value})
    for job in jobs:
        job.note("status").unlink(missing_ok=True)
    # A Ctrl-C between submitting and writing the ids down would lose track of the jobs.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        for job, submitted in zip(jobs, executor.submit_array(jobs), strict=True):
            job.note("slurm").write_text(submitted.job_id)
    except submitit.core.utils.FailedJobError as error:
        raise ToolError(f"Slurm refused the jobs: {error}") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def was_interrupted(job: Job, state: str) -> bool:
    """Preemption sends SIGTERM. So does scancel, but that leaves the state CANCELLED."""
    return state in INTERRUPTED or (state != "CANCELLED" and noted(job, "status") in TERMINATED)


def top_up(waiting: Sequence[Job], resources: Resources) -> list[Job]:
    """The jobs to watch: those that Slurm has, or if there are none, a new array."""
    logs = waiting[0].note("log").parent
    with SoftFileLease(logs / ".submitting", lease_duration=LOCK_SECONDS):
        states = queue()
        if states is None:
            return []
        live = [job for job in waiting if states.get(noted(job, "slurm"), "GONE") not in ENDED]
        if live:
            return live
        array = list(waiting[: resources.max_array])
        unfinished = [job for job in array if not job.is_finished()]
        if unfinished:
            submit(unfinished, resources)
        return array


def run(jobs: Sequence[Job], resources: Resources) -> Iterator[tuple[Job, bool]]:
    """One array at a time, so that neither its size nor a user's limit on jobs is exceeded."""
    waiting = dict.fromkeys(jobs)
    watched: list[Job] = []
    tries: Counter[Job] = Counter()
    while waiting:
        watched = watched or top_up(list(waiting), resources)
        time.sleep(POLL_SECONDS)
        states = queue()
        if states is None:
            continue
        for job in list(watched):
            state = states.get(noted(job, "slurm"), "GONE")
            if state not in ENDED:
                continue
            watched.remove(job)
            tries[job] += 1
            if job.is_finished() or not was_interrupted(job, state) or tries[job] == MAX_TRIES:
                del waiting[job]
                yield job, job.is_finished()
