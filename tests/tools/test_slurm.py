"""What a sweep asks of Slurm, and what it makes of the answers. The cluster is a stand-in."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit

from distppo_tools.experiments import slurm
from distppo_tools.experiments.jobs import Job


class Cluster:
    """Each job that is asked about `delay` times meets the next of `fates`, or else finishes."""

    def __init__(self, monkeypatch, fates=(), delay=1):
        self.arrays, self.states, self.running, self.ids = [], {}, {}, itertools.count()
        self.fates, self.delay = list(fates), delay
        monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
        monkeypatch.setattr(slurm, "queue", self.queue)
        monkeypatch.setattr(submitit, "SlurmExecutor", lambda *_: self)

    def update_parameters(self, **parameters):
        self.parameters = parameters

    def submit_array(self, jobs):
        self.arrays.append(len(jobs))
        ids = [str(next(self.ids)) for _ in jobs]
        self.running |= {name: [job, self.delay] for name, job in zip(ids, jobs, strict=True)}
        return [SimpleNamespace(job_id=name) for name in ids]

    def queue(self):
        for name, entry in list(self.running.items()):
            entry[1] -= 1
            if entry[1] < 0:
                job, _ = self.running.pop(name)
                self.states[name], status = self.fates.pop(0) if self.fates else ("COMPLETED", 0)
                job.note("status").write_text(str(status))
                if status == 0:
                    job.folder.mkdir()
                    (job.folder / "summary.json").touch()
        return self.states | dict.fromkeys(self.running, "RUNNING")


def jobs(count):
    Path("logs").mkdir(exist_ok=True)
    return [Job(["python"], Path(str(number))) for number in range(count)]


def outcomes(count, **resources):
    return [succeeded for _, succeeded in slurm.run(jobs(count), slurm.Resources(**resources))]


def test_the_resources_reach_slurm(monkeypatch):
    cluster = Cluster(monkeypatch)
    outcomes(1, memory_gb=1.5, cpus=4, gpus=1, minutes=30, account="lab", partition="p")
    wanted = dict(mem="1536M", cpus_per_task=4, gpus_per_node=1, time=30, account="lab")
    assert wanted.items() <= cluster.parameters.items() and cluster.parameters["partition"] == "p"


def test_an_array_above_the_limit_is_split(monkeypatch):
    cluster = Cluster(monkeypatch)
    assert outcomes(1002) == [True] * 1002 and cluster.arrays == [1000, 2]


@pytest.mark.parametrize(
    ("state", "status", "resumed"),
    [
        ("PREEMPTED", 143, True),
        ("COMPLETED", 143, True),
        ("NODE_FAIL", -9, True),
        ("CANCELLED", 143, False),
        ("COMPLETED", 1, False),
        ("OUT_OF_MEMORY", -9, False),
    ],
)
def test_only_an_interrupted_run_is_queued_again(state, status, resumed, monkeypatch):
    cluster = Cluster(monkeypatch, [(state, status)])
    assert outcomes(1) == [resumed] and len(cluster.arrays) == 1 + resumed


def test_a_second_start_watches_the_jobs_of_the_first(monkeypatch):
    cluster = Cluster(monkeypatch, delay=5)
    slurm.top_up(jobs(3), slurm.Resources(max_array=2))
    assert outcomes(3) == [True] * 3 and cluster.arrays == [2, 1]
