"""The scripts as real processes: alone in a folder, signalled, killed and picked up again."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import CHILD_ENV, checkpoint, command_line, events, tiny_flags, train


def test_a_copy_alone_in_a_folder_evaluates_a_checkpoint_the_same(script):
    expected = train(script)["eval"]
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    shutil.copy(script.__file__, "renamed.py")
    command = [sys.executable, "-I", "renamed.py", "--eval-only", "--run-dir", "run"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == expected
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_run_can_be_resumed(script, number):
    flags = [*tiny_flags(), "--total-timesteps", "1e9", "--async-envs", "--env-id", "toy_envs:Toy-v0"]
    command = [sys.executable, script.__file__, *flags]
    with subprocess.Popen(command, env=CHILD_ENV, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_for(lambda: sum(path.stat().st_size for path in Path().glob("run/events*")) > 5000, process)
            os.killpg(process.pid, number)  # to the workers too, as Ctrl-C and Slurm do
            stderr = process.communicate(timeout=60)[1]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    step = checkpoint()["counters"]["global_step"]
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "--resume" in stderr and "Traceback" not in stderr
        assert step == events().Scalars("charts/SPS")[-1].step
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    assert command_line(script, "--resume", "--run-dir", "run", "--total-timesteps", step + 100) == 0
    steps = [event.step for event in events().Scalars("charts/SPS")]
    assert steps == sorted(set(steps)) and steps[-1] >= step + 100
