"""This process: its cores, its rank, its signals and its garbage collector."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

LAUNCHER_VARIABLE = "HF_PLM_LAUNCHER"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_launched_rank() -> bool:
    """Whether a launcher started this process, as one of several."""
    return "RANK" in os.environ


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def exit_with_launcher() -> None:
    """In a rank that `replication_factor` started: exit if the launcher dies, even by `kill -9`."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if launcher := os.environ.pop(LAUNCHER_VARIABLE, None):
        threading.Thread(target=watch, args=(int(launcher),), daemon=True).start()


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Send Ctrl-C and SIGTERM to the handler for a while. Python lets only the main thread do that."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
