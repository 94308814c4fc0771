"""The benchmark's runner: what it saves, skips and survives."""

import os
import shlex
import signal
import time
from pathlib import Path

import pytest
import submitit
import tyro
from support import (
    CHILD_ENV,
    command_line,
)

from benchmark import results, run, suites
from benchmark.measure import load_script
from benchmark.suites import SUITES, Job

SMALL = "--env-id benchmark.envs:Endless-v0 --num-envs 2 --num-steps 6 --total-timesteps 20 --eval-episodes 2"


@pytest.mark.parametrize("cluster", [None, "local"])
def test_a_suite_survives_a_failed_run_and_skips_a_finished_one(cluster, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", CHILD_ENV["PYTHONPATH"])
    bad, good = Job("bad", "modes", "--gamma 2", 1), Job("good", "quantile", SMALL, 1)
    options = run.Options("suite", results=Path("results"), submitit=cluster)
    assert run.run_suite([bad, good], options) == [bad]
    result = good.result(Path("results/suite"))
    assert (result["mean"], result["global_step"]) == (5, 20)
    assert result["charts/episodic_return"] == [[10, 5], [20, 5]]
    capsys.readouterr()
    assert run.run_suite([good], options) == []
    assert capsys.readouterr().out == "1 of 1 runs are finished already\n"
    assert good._replace(flags=f"{SMALL} --gamma 0.5").result(Path("results/suite")) is None


def test_a_suite_is_one_file_and_a_changed_script_makes_just_its_runs_stale(monkeypatch, capsys):
    jobs = [Job("case", script, SMALL, 1) for script in ("quantile", "modes")]
    for job in jobs:
        run.run_job(job, Path("results/suite"))
    assert list(Path("results").glob("*.json*")) == [Path("results/suite.jsonl")]
    monkeypatch.setattr(suites, "script_hash", lambda name: "new" if name == "modes" else results.script_hash(name))
    run.run_suite(jobs, run.Options("suite", results=Path("results"), dry_run=True))
    assert capsys.readouterr().out == f"1 of 2 runs are finished already\n{jobs[1].command}\n"


def test_the_hash_follows_the_code_and_not_its_wording():
    plain = results.code_hash('def f():\n    """One."""\n    return 1')
    assert plain == results.code_hash('def f():  # why\n\n    """Two."""\n    return (1)')
    assert plain != results.code_hash('def f():\n    """One."""\n    return 2')


@pytest.mark.parametrize("suite", SUITES)
def test_every_job_has_its_own_file_and_valid_flags(suite):
    jobs = SUITES[suite]
    assert len({job.file_name for job in jobs}) == len(jobs)
    for job in (job for job in jobs if job.seed == 1):
        assert tyro.cli(load_script(job.script).Args, args=shlex.split(job.command)[2:]).seed == 1


@pytest.mark.parametrize("flags", ["nope", "basics --only nothing", "basics --workers 0"])
def test_a_bad_request_exits_with_2(flags):
    assert command_line(run, *flags.split()) == 2


def test_slurm_is_refused_where_there_is_none(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert command_line(run, "basics", "--submitit", "slurm", "--results", "results") == 2
    assert "srun" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_job_that_is_preempted_under_submitit_is_requeued_and_resumed(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", CHILD_ENV["PYTHONPATH"])
    job = Job("case", "modes", f"{SMALL} --total-timesteps 300", 1)
    submitted = submitit.AutoExecutor("logs", cluster="local").submit(run.Requeued(), job, tmp_path / "suite")
    while not list(Path().glob("suite/*/checkpoint.pt")):
        assert not submitted.done()
        time.sleep(0.01)
    os.kill(int(submitted.job_id), signal.SIGUSR2)
    submitted.result()
    assert job.result(Path("suite"))["global_step"] == 300
    assert "requeue" in submitted.stdout().lower() and not list(Path("suite").iterdir())
