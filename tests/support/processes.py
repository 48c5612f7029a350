"""Real processes that start at once: they are forked from a server that has done the slow imports.

They have their own ids, process groups, signals and exit statuses. They skip Python's start and shutdown, which the
test of an interrupted launcher covers with new interpreters.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from unittest.mock import patch

from helpers import saved

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Python:
    """`python ARGUMENTS`, in a process group of its own."""

    def __init__(self, *arguments, **variables):
        with patch.dict(os.environ, {"PYTHONPATH": os.pathsep.join(sys.path)}):  # The server imports from there.
            multiprocessing.forkserver.ensure_running()
        self._log = tempfile.NamedTemporaryFile("r", encoding="utf-8")  # noqa: SIM115
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        self._process = _CONTEXT.Process(target=_start, args=(list(map(str, arguments)), environment, self._log.name))
        self._process.start()
        self.pid = self._process.pid

    def is_running(self):
        return self._process.is_alive()

    def kill(self):
        os.killpg(self.pid, signal.SIGKILL)
        self.finish(None)

    def finish(self, status=0):
        """Wait, expect a status unless that is None, and return all that it printed."""
        self._process.join(240)
        self._process.kill()
        with self._log:
            output = self._log.read()
        assert status in (None, self._process.exitcode), output
        return output


def run_ranks(count, *arguments):
    """Run a program on the CPU with the variables that torchrun would set, and return all that it printed."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = [Python(*arguments, RANK=rank, LOCAL_RANK=rank, CUDA_VISIBLE_DEVICES="", **shared) for rank in range(count)]
    return "".join(rank.finish() for rank in ranks)


def _start(arguments, environment, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, which would inherit the server's
    subprocess.Popen = _ForkingPopen
    _run(arguments, environment)


def _run(arguments, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = list(arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class _ForkingPopen(subprocess.Popen):
    """So that the ranks that a launcher starts are forked too, as its children."""

    def _execute_child(self, arguments, executable, preexec_fn, close_fds, pass_fds, cwd, environment, *others):
        if arguments[0] != sys.executable or "hf_plm" not in arguments[:4]:
            super()._execute_child(arguments, executable, preexec_fn, close_fds, pass_fds, cwd, environment, *others)
            return
        self.pid, self._child_created = os.fork(), True
        if not self.pid:
            _run(arguments[arguments.index("-m") :], environment)


def start(settings, *flags):
    return Python("-m", "hf_plm", "train", "--config", saved(settings), *flags)


def wait_for(process, condition):
    while not condition():
        assert process.is_running(), process.finish()
        time.sleep(0.001)
