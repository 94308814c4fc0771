"""The scripts as real processes: alone in a folder, signalled, stuck, killed
and picked up again.
"""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from forking import LAUNCHER
from support import (
    ALL,
    CHILD_ENV,
    checkpoint,
    command_line,
    edited,
    events,
    folder_content,
    modes,
    quantile,
    short_name,
    tiny_flags,
    train,
)

ENDLESS = [
    *tiny_flags(),
    "--total-timesteps",
    "1e9",
    "--num-envs",
    "2",
    "--env-id",
    "faulty_envs:Faulty-v0",
]


@pytest.mark.parametrize("script", ALL, ids=short_name)
def test_a_copy_alone_in_a_folder_trains_and_names_the_tools_where_it_needs_them(
    script, monkeypatch, capsys
):
    copy = edited(script)
    monkeypatch.setitem(sys.modules, "distppo_tools", None)
    for name in [name for name in sys.modules if name.startswith(("distppo_tools.", "benchmark"))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert command_line(copy, *tiny_flags(), "--clip-range-vf", 0.2, "--twin-critics") == 0
    assert len(json.loads(Path("run/summary.json").read_text())["eval"]["returns"]) == 4
    needing = [
        "--resume",
        "--eval-only",
        "--init-from run",
        "--eval-every 9",
        "--capture-video",
        "--async-envs",
    ]
    for flags in [
        *needing,
        "--track",
        *["--cvar-limit 0", "--cvar-frontier"] * (script is not modes),
    ]:
        capsys.readouterr()
        assert command_line(copy, *tiny_flags("other"), *flags.split()) == 2
        assert "pip install" in capsys.readouterr().err and not Path("other").exists()


def test_a_copy_in_its_own_process_evaluates_a_checkpoint_the_same(script):
    expected = train(script)["eval"]
    before = folder_content()
    shutil.copy(script.__file__, "renamed.py")
    command = [sys.executable, "renamed.py", "--eval-only", "--run-dir", "run"]
    assert (
        json.loads(subprocess.run(command, capture_output=True, check=True, env=CHILD_ENV).stdout)
        == expected
    )
    assert folder_content() == before


def main(name, flags, start_method):
    os.setsid()
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    multiprocessing.set_start_method(start_method, force=True)
    sys.argv = [name, *flags]
    sys.modules[name].main()


@contextmanager
def started(script, *flags, start_method="fork", **kwargs):
    flags = [*ENDLESS, *flags, "--env-kwargs", json.dumps(kwargs)]
    process = LAUNCHER.Process(target=main, args=(script.__name__, flags, start_method))
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, Path("stderr").read_text()
        time.sleep(0.02)


def is_training():
    return sum(path.stat().st_size for path in Path().glob("run/events*")) > 6000


def status(process):
    """The exit status, once no process of its group is running."""

    def members():
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group, *_ = path.read_text().rpartition(")")[2].split()
                yield state != "Z" and int(group) == process.pid

    wait_for(lambda: process.exitcode is not None and not any(members()))
    return process.exitcode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signalled_run_can_be_resumed(script, number):
    with started(script, "--async-envs") as process:
        wait_for(is_training)
        # A group, as Ctrl-C and Slurm do.
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        assert status(process) == (-number if number == signal.SIGKILL else 128 + number)
    step, stderr = checkpoint()["counters"]["global_step"], Path("stderr").read_text()
    if number != signal.SIGKILL:
        assert "Traceback" not in stderr
        # The signal may come just before a log.
        assert 0 <= step - events().Scalars("charts/SPS")[-1].step <= 32
    for path in Path().glob("run/events*"):  # TensorBoard orders files by the second in their names
        path.rename(path.with_name("events.out.tfevents.0"))
    assert (
        command_line(script, "--resume", "--run-dir", "run", "--total-timesteps", step + 100) == 0
    )
    steps = [event.step for event in events().Scalars("charts/SPS")]
    assert steps == sorted(set(steps)) and steps[-1] >= step + 100


def test_closing_dead_workers_does_not_hide_why_the_run_ends(script):
    envs = script.make_envs(script.Args(async_envs=True), 2)
    for worker in envs.processes:
        worker.kill()
        worker.join()
    with pytest.raises(SystemExit), closing(envs):
        raise SystemExit(143)


def stop_a_stuck_run(script, *flags, **options):
    with started(script, *flags, fault="block", at=20, **options) as process:
        wait_for(Path("blocked").exists)
        os.kill(process.pid, signal.SIGTERM)
        assert status(process) == 128 + signal.SIGTERM
    assert checkpoint()["counters"]["updates"] == 1


@pytest.mark.parametrize("flags", [[], ["--async-envs"]])
def test_a_signal_ends_a_stuck_step(script, flags):
    stop_a_stuck_run(script, *flags)


def test_a_stuck_worker_ends_with_a_killed_main_process(script):
    with started(script, "--async-envs", fault="block", at=20) as process:
        wait_for(Path("blocked").exists)
        os.kill(process.pid, signal.SIGKILL)
        assert status(process) == -signal.SIGKILL


def test_under_spawn_a_signal_ends_a_stuck_worker():
    stop_a_stuck_run(quantile, "--async-envs", "--num-envs", "1", start_method="spawn")


@pytest.mark.parametrize(("fault", "words"), [("exit", "has died"), ("reset", "my own words")])
def test_under_spawn_a_workers_fault_ends_the_run(fault, words):
    with started(
        quantile, "--async-envs", "--num-envs", "1", start_method="spawn", fault=fault, at=20
    ) as process:
        assert status(process) == 1
    assert words in Path("stderr").read_text()


def test_under_spawn_the_folder_is_locked_and_workers_end_with_the_main_process():
    with started(quantile, "--async-envs", "--num-envs", "1", start_method="spawn") as process:
        wait_for(is_training)
        assert command_line(quantile, "--resume", "--run-dir", "run", "--no-async-envs") == 2
        os.kill(process.pid, signal.SIGKILL)
        assert status(process) == -signal.SIGKILL


def test_a_forked_worker_may_use_torch_under_several_threads():
    flags = ["--async-envs", "--threads", "2", "--hidden-size", "256", "--total-timesteps", "1"]
    with started(quantile, *flags, fault="torch") as process:
        assert status(process) == 0


def test_a_folder_serves_one_run_at_a_time(script, capsys):
    with started(script):
        wait_for(is_training)
        assert [
            command_line(script, *flags) for flags in (ENDLESS, ["--resume", "--run-dir", "run"])
        ] == [2, 2]
        assert re.search(
            "not an empty folder.*another run is using run", capsys.readouterr().err, re.DOTALL
        )


def test_a_closed_stderr_does_not_stop_the_run():
    os.mkfifo("stderr")
    with started(quantile, "--total-timesteps", "150") as process:
        open("stderr").close()  # the pipe's only reader
        process.join(90)
    assert process.exitcode == 0
    assert json.loads(Path("run/summary.json").read_text())["global_step"] >= 150
