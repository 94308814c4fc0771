"""The benchmark's runner: what it saves, skips and survives."""

import shlex
from pathlib import Path

import pytest
import tyro
from support import command_line

from benchmark import run, storage, suites
from benchmark.measure import load_script
from benchmark.suites import SUITES, Job

SMALL = (
    "--env-id benchmark.envs:Endless-v0 --num-envs 2 --num-steps 6 --total-timesteps 20 "
    "--eval-episodes 2"
)


@pytest.mark.usefixtures("forked_jobs")
def test_a_suite_survives_a_failed_run_and_skips_a_finished_one_until_its_script_changes(
    monkeypatch, capsys
):
    bad, good = Job("bad", "modes", "--gamma 2", 1), Job("good", "quantile", SMALL, 1)
    options = run.Options(suite="suite", results=Path("results"))
    assert run.run_suite([bad, good], options) == [bad]
    result = good.result(Path("results/suite"))
    assert (result["mean"], result["global_step"]) == (5, 20)
    assert result["charts/episodic_return"] == [[10, 5], [20, 5]]
    capsys.readouterr()
    assert run.run_suite([good], options) == []
    assert capsys.readouterr().out.startswith("1 of 1 runs have a current result")
    assert good._replace(flags=f"{SMALL} --gamma 0.5").result(Path("results/suite")) is None
    monkeypatch.setattr(suites, "script_hash", lambda name: "new")
    assert not good.is_current(Path("results/suite"))


def test_the_hash_follows_the_code_and_not_its_wording():
    plain = storage.code_hash('def f():\n    """One."""\n    return 1')
    assert plain == storage.code_hash('def f():  # why\n\n    """Two."""\n    return (1)')
    assert plain != storage.code_hash('def f():\n    """One."""\n    return 2')


@pytest.mark.parametrize("suite", SUITES)
def test_every_job_has_its_own_file_and_valid_flags(suite):
    jobs = SUITES[suite]
    assert len({job.file_name for job in jobs}) == len(jobs)
    for job in [job for job in jobs if job.seed == 1]:
        assert tyro.cli(load_script(job.script).Args, args=shlex.split(job.flags)).seed == 1


@pytest.mark.parametrize("flags", ["nope", "basics --only nothing", "basics --workers 0"])
def test_a_bad_request_exits_with_2(flags):
    assert command_line(run, *flags.split()) == 2
