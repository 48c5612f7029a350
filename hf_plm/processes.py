"""This process and its machine."""

import os
import threading
import time

LAUNCHER_VARIABLE = "HF_PLM_LAUNCHER"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def end_with_launcher() -> None:
    """In a rank that `replication_factor` started: exit if the launcher dies, even by `kill -9`."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if launcher := os.environ.pop(LAUNCHER_VARIABLE, None):
        threading.Thread(target=watch, args=(int(launcher),), daemon=True).start()
