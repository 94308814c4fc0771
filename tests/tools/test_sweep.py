"""sweep ends with every run done once.

A stand-in with a script's contract spares most tests the import of torch.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit
from support import (
    CHILD_ENV,
    ROOT,
    TINY,
    command_line,
    logged,
    quantile,
    tiny_flags,
)

from distppo_tools import __main__ as tools
from distppo_tools.experiments import sweep
from distppo_tools.experiments.jobs import Job

STAND_IN = """
import pathlib, sys, time
from filelock import SoftFileLease, Timeout
flags = dict(zip(sys.argv, sys.argv[1:]))
folder = pathlib.Path(flags["--run-dir"])
if flags.get("--env-id") == "Broken":
    sys.exit("my own words")
try:
    with SoftFileLease(folder / ".running", lease_duration=10, timeout=0):
        assert ("--resume" in sys.argv) == (folder / "checkpoint.pt").exists()
        (folder / "checkpoint.pt").touch()
        while pathlib.Path("hold").exists():
            time.sleep(0.01)
        with open(folder / "summary.json", "a") as file:
            print(*sys.argv[1:], file=file)
except Timeout:
    sys.exit(2)
"""
GRID = [
    "sweep",
    "--commands",
    "python a.py",
    "python a.py --name 'x y'",
    "--env-ids",
    "A",
    "m:B/C",
    "--num-seeds",
    "1",
]


@pytest.fixture(autouse=True)
def stand_in(seeded_in_an_empty_folder, monkeypatch):
    Path("a.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", CHILD_ENV["PYTHONPATH"])
    monkeypatch.setattr("distppo_tools.experiments.jobs.POLL_SECONDS", 0.05)


def summaries():
    return sorted(
        line
        for path in Path().glob("runs/sweep/*/summary.json")
        for line in path.read_text().splitlines()
    )


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("flags", [[], ["--submitit", "local"]])
def test_a_sweep_goes_on_past_a_failure_and_skips_what_is_done(flags, capsys):
    grid = [
        "sweep",
        "--commands",
        "python a.py --name 'x y'",
        "--env-ids",
        "Broken",
        "A",
        "--num-seeds",
        2,
        *flags,
    ]
    assert "2 of the runs failed" in command_line(tools, *grid)
    out = capsys.readouterr().out
    assert (
        "failed: python a.py --name 'x y' --env-id Broken --seed 2\n    my own words" in out
        and "[4/4" in out
    )
    assert [line.split(" --run-dir")[0] for line in summaries()] == [
        f"--name x y --env-id A --seed {x}" for x in (1, 2)
    ]
    command_line(tools, *grid)
    assert "2 of 4 runs are finished already" in capsys.readouterr().out and len(summaries()) == 2


@pytest.mark.parametrize(
    ("kill", "number"),
    [
        (os.killpg, signal.SIGKILL),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
    ],
)
def test_a_killed_sweep_ends_with_every_run_done_once(kill, number):
    Path("hold").touch()
    command = [sys.executable, "-m", "distppo_tools", *GRID]
    with subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        wait_for(lambda: len(list(Path().glob("runs/sweep/*/checkpoint.pt"))) == 2)
        kill(first.pid, number)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as second:
        second.stdout.readline()
        Path("hold").unlink()
        second.communicate()
    orphans = (kill, number) == (os.kill, signal.SIGKILL)
    assert second.returncode == 0 and len(summaries()) == len(set(summaries())) == 4
    assert sum("--resume" in line for line in summaries()) == (0 if orphans else 2)


@pytest.mark.parametrize(("edit", "runs"), [("# a remark", 1), ("x = 1", 2)])
def test_an_edit_of_the_code_gets_runs_of_its_own(edit, runs):
    for text in (STAND_IN, STAND_IN + edit):
        Path("a.py").write_text(text)
        assert (
            command_line(
                tools, "sweep", "--commands", "python a.py", "python  a.py", "--num-seeds", 1
            )
            == 0
        )
    assert len(summaries()) == runs


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["python a.py --seed 3"], "leave --seed out"),
        (["python 'a.py"], "cannot read"),
        ([" "], "empty"),
        (["python a.py", "--num-seeds", 10**9], "at most 100,000"),
        (["python a.py", "--workers", 0], "--workers"),
        (["python a.py", "--grid", "gamma"], "like gamma=0.9,0.99"),
        (["python a.py", "--grid", "a=1", "a=2"], "each flag once"),
        (["python a.py", "--grid", "seed=1,2"], "leave --seed out"),
        (["python a.py --no-twin", "--grid", "twin=true"], "leave --no-twin out"),
        (["python a.py", "--submitit", "slurm"], "srun"),
    ],
)
def test_a_bad_request_starts_nothing(flags, words, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert command_line(tools, "sweep", "--commands", *flags) == 2
    assert words in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize("preempted", [True, False])
def test_only_preemption_queues_a_job_again(preempted):
    """Slurm warns with SIGUSR2. A plain scancel sends SIGTERM to all of the job's processes."""
    Path("hold").touch()
    submitted = submitit.AutoExecutor("logs", cluster="local").submit(
        Job(["python", "a.py"], Path("runs/sweep/one"))
    )
    wait_for(Path("runs/sweep/one/checkpoint.pt").exists)
    (task,) = Path(f"/proc/{submitted.job_id}/task/{submitted.job_id}/children").read_text().split()
    if preempted:
        os.kill(int(task), signal.SIGUSR2)
        wait_for(lambda: "requeued" in submitted.stdout().lower())
        Path("hold").unlink()
    else:
        for pid in [task, *Path(f"/proc/{task}/task/{task}/children").read_text().split()]:
            os.kill(int(pid), signal.SIGTERM)
    assert (
        submitted.result() == preempted
        and ["--resume" in line for line in summaries()] == [True] * preempted
    )


@pytest.mark.usefixtures("forked_jobs")
def test_a_real_run_that_was_interrupted_is_resumed_once():
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantile.train(quantile.Args(**TINY, total_timesteps=100, run_dir="run"), interrupt)
    assert Job(["python", str(quantile.SOURCE), *tiny_flags()[:-2]], Path("run"))()
    assert (
        json.loads(Path("run/summary.json").read_text())["args"]["resume"]
        and len(logged("charts/SPS")) == 2
    )


@pytest.mark.parametrize(
    "grid",
    [
        ["lr=1,2", "twin=true,false"],
        ["--lr=1,", "2", "twin=True, False,"],
        ["lr=1,2,2", "twin=true,false"],
    ],
)
def test_a_grid_runs_every_combination(grid):
    jobs = sweep.make_jobs(sweep.Sweep(commands=["python a.py"], grid=tuple(grid), num_seeds=1))
    assert [str(job) for job in jobs] == [
        f"python a.py --lr {rate} {switch} --seed 1"
        for rate in "12"
        for switch in ("--twin", "--no-twin")
    ]


def test_a_json_object_is_one_value_of_a_grid():
    (values,) = sweep.read_grid(('env_kwargs={"a": 1, "b": [2, 3]},{}',)).values()
    assert values == [["--env-kwargs", '{"a": 1, "b": [2, 3]}'], ["--env-kwargs", "{}"]]


def test_a_windows_path_keeps_its_backslashes():
    command = r"""python C:\new\a.py "D:\my runs\b" 'c\d' e\ f "{\"g\": 1}" """
    expected = ["python", r"C:\new\a.py", r"D:\my runs\b", r"c\d", "e f", '{"g": 1}']
    assert sweep.split_command(command) == expected


def test_an_edit_during_a_sweep_reaches_no_run():
    """Each run rewrites the script, its helper and the task's module, and reads a file of data."""
    Path("tasks").mkdir()
    for name in ("helper.py", "tasks/__init__.py", "tasks/data.txt"):
        Path(name).write_text("age = 'old'")
    lines = """
import importlib, helper
task = importlib.import_module(flags["--env-id"].split(":")[0])
data = pathlib.Path(task.__file__).with_name("data.txt").read_text()
sys.argv += [helper.age, task.age, data[-4:-1]]
for name in ("a.py", "helper.py", "tasks/__init__.py"):
    pathlib.Path(name).write_text("age = 'new'")
try:"""
    Path("a.py").write_text(STAND_IN.replace("\ntry:", lines))
    flags = ["--env-ids", "tasks:A", "--workers", 1]
    assert command_line(tools, "sweep", "--commands", "python a.py", *flags) == 0
    assert [line.split()[-3:] for line in summaries()] == [["old"] * 3] * 3


TASK = """
import gymnasium, toy_envs, pay
gymnasium.register("Mine-v0", toy_envs.Toy, kwargs=dict(length=1, scale=0, offset=pay.PAY))
"""


@pytest.mark.usefixtures("forked_jobs")
def test_an_edit_of_the_task_gets_new_runs_and_a_group_of_its_own(capsys):
    Path("my_task.py").write_text(TASK)
    command = shlex.join(["python", str(ROOT / "distppo_quantile.py"), *tiny_flags()[:-2]])
    for pay in (1, 100):
        Path("pay.py").write_text(f"PAY = {pay}")
        flags = ["--env-ids", "my_task:Mine-v0", "--num-seeds", 1]
        assert command_line(tools, "sweep", "--commands", command, *flags) == 0
    assert command_line(tools, "compare", "runs/sweep") == 0
    rows = [line.split(",") for line in Path("comparison/table.csv").read_text().splitlines()[1:]]
    assert sorted(row[3] for row in rows) == ["1.0", "100.0"]
    assert all(row[0].startswith("task_code=") for row in rows)
