"""`replication_factor`: the same command as several ranks on this machine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hf_plm.config import BatchConfig
from hf_plm.errors import RanksFailed, UsageError
from hf_plm.processes import LAUNCHER_VARIABLE, usable_cores

_SECONDS_TO_FOLLOW = 20  # for the others to end by themselves, once one rank has failed


def is_launched() -> bool:
    return "RANK" in os.environ


def launch(subcommand: str, config: BatchConfig, in_memory: bool = False) -> None:
    """Run a command of `hf-plm` as `config.replication_factor` processes.

    torchrun would do, but it follows a one-line error with a page of traceback, and kills ranks 30 seconds after a
    signal, which may be before they have saved.
    """
    settings, ranks = config.as_dict(), config.replication_factor
    if in_memory or any(value is None and getattr(config, name) is not None for name, value in settings.items()):
        raise UsageError("replication_factor starts new processes, so the model and the data must be given as paths.")
    if 0 < torch.cuda.device_count() < ranks:
        raise UsageError(f"replication_factor is {ranks}, but there are {torch.cuda.device_count()} GPUs. Lower it.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": max(usable_cores() // ranks, 1),
        **os.environ,
        **{
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            LAUNCHER_VARIABLE: os.getpid(),
        },
    }
    command = [sys.executable, "-m", "hf_plm", subcommand, "--config", json.dumps(settings)]
    processes = []
    for rank in range(ranks):
        environment = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        # In a session of its own, a rank gets Ctrl-C once, from here.
        processes.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True))

    def forward(number: int, _: Any) -> None:
        for process in processes:
            process.send_signal(number)

    with handling_signals(forward):
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
        deadline = time.monotonic() + _SECONDS_TO_FOLLOW
        for process in processes:
            with process:
                try:
                    process.wait(max(deadline - time.monotonic(), 0))
                except subprocess.TimeoutExpired:
                    process.kill()
    if code := next(filter(None, codes), 0):
        raise RanksFailed(code)


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send Ctrl-C and SIGTERM to the handler for a while. Python lets only the main thread do that."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
