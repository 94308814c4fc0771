"""Processes that are forked from one server, so that torch is imported once and not by each of
them.
"""

import multiprocessing
import os
import runpy
import sys

LAUNCHER = multiprocessing.get_context("forkserver")
LAUNCHER.set_forkserver_preload(
    ["distppo_quantile", "distppo_categorical", "recurrent_ppo_modes", "torch._dynamo"]
)


def python(words, log, env):
    """What `python WORDS >> log 2>&1` does."""
    if log:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env or {})
    sys.path[:0] = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), os.getcwd()]
    run, sys.argv = (runpy.run_module, words[1:]) if words[0] == "-m" else (runpy.run_path, words)
    run(sys.argv[0], run_name="__main__")


class Forked:
    """Stands in for a subprocess.Popen of Python."""

    def __init__(self, words, stdout=None, env=None, **streams):
        self.process = LAUNCHER.Process(
            target=python, args=(words[1:], stdout and stdout.name, env)
        )
        self.process.start()
        self.terminate = self.close = self.process.terminate
        self.returncode = None

    def wait(self, timeout=None):
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        return self.returncode
