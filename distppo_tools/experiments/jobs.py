"""One training command, run to its end however often it is interrupted."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from ..saved.runs import SNAPSHOT
from .snapshot import Snapshot

POLL_SECONDS = 0.5
LOCK_SECONDS = 10  # as in the scripts
FOLDER_IN_USE = 2  # an exit status


class Job:
    """The command takes --run-dir and --resume. It has finished once there is a summary.json."""

    def __init__(self, words: list[str], folder: Path, snapshot: Snapshot | None = None) -> None:
        self.words = words
        self.folder = folder.absolute()
        self.snapshot = snapshot
        self.process: subprocess.Popen | None = None
        self.stopped = False

    def __str__(self) -> str:
        return shlex.join(self.words)

    def note(self, kind: str) -> Path:
        """A file about this job, beside its folder."""
        return self.folder.parent / "logs" / f"{self.folder.name}.{kind}"

    def is_finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    def wait_until_free(self) -> bool:
        """Whether it had to wait. A run can outlive a sweep that was killed."""
        lock = SoftFileLease(self.folder / ".running", lease_duration=LOCK_SECONDS, timeout=0)
        waited = False
        while self.folder.exists() and not self.stopped:
            with suppress(Timeout), lock:
                break
            waited = True
            time.sleep(POLL_SECONDS)
        return waited

    def __call__(self) -> bool:
        """Whether the run has finished."""
        self.wait_until_free()
        while not (self.stopped or self.is_finished()):
            status = self.launch()
            self.note("status").write_text(str(status))
            if status != FOLDER_IN_USE or not (self.wait_until_free() or self.is_finished()):
                return status == 0 and self.is_finished()
        return self.is_finished()

    def launch(self) -> int:
        words = [*self.words, "--run-dir", str(self.folder)]
        environment = dict(os.environ)
        if self.snapshot:
            words = self.snapshot.redirect(words)
            paths = [str(self.snapshot.folder), *filter(None, [environment.get("PYTHONPATH")])]
            environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / SNAPSHOT).write_text(json.dumps(self.snapshot.hashes))
        if words[0] in ("python", "python3"):
            words[0] = sys.executable  # the one that has torch
        if (self.folder / "checkpoint.pt").exists():
            words.append("--resume")

        self.note("log").parent.mkdir(parents=True, exist_ok=True)
        with self.note("log").open("a") as log:
            try:
                self.process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
                )
            except OSError as error:
                print(error, file=log)
                return 1
        return self.process.wait()

    def stop(self) -> None:
        self.stopped = True
        if self.process:
            self.process.terminate()  # it saves on its way out

    def checkpoint(self) -> object:
        """submitit calls this when a job is out of time or warned, and queues the result."""
        from submitit.helpers import DelayedSubmission

        self.stop()
        again = Job(self.words, self.folder, self.snapshot)
        again.wait_until_free()
        return DelayedSubmission(again)

    def last_words(self) -> str:
        log = self.note("log")
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        return "".join(f"\n    {line}" for line in [*lines[-5:], f"(all of it is in {log})"])
