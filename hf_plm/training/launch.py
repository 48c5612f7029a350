"""`replication_factor`: the same command as several ranks on this machine."""

import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from hf_plm.config.shared import RanksConfig
from hf_plm.errors import RanksFailed, UsageError
from hf_plm.processes import LAUNCHER_VARIABLE, handling_signals, is_launched_rank, is_main_process, usable_cores

_RESULT_VARIABLE = "HF_PLM_RESULT"
_GRACE_SECONDS = 20  # for the others to end by themselves, once one rank has failed


def should_launch(config: RanksConfig) -> bool:
    return config.replication_factor > 1 and not is_launched_rank()


def launch(subcommand: str, config: RanksConfig, in_memory: bool = False) -> Any:
    """Run a command of `hf-plm` as several processes, and return what the first gives to `hand_to_launcher`.

    torch's elastic launcher kills ranks 30 seconds after a signal, which may be before they have saved, and torch 2.11
    has no setting for that.
    """
    settings, ranks = config.as_dict(), config.replication_factor
    functions = [one for name in ("metrics", "rewards") for one in getattr(config, name, None) or () if callable(one)]
    if (
        in_memory
        or functions
        or any(value is None and getattr(config, name) is not None for name, value in settings.items())
    ):
        raise UsageError(
            "replication_factor starts new processes, so the model, the data and any scores must be given as paths, "
            "and there can be no callbacks or transform. Or start your script with accelerate launch."
        )
    if 0 < torch.cuda.device_count() < ranks:
        raise UsageError(f"replication_factor is {ranks}, but there are {torch.cuda.device_count()} GPUs. Lower it.")
    command = [sys.executable, "-m", "hf_plm", subcommand, "--config", json.dumps(settings, ensure_ascii=False)]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        # In a session of its own, a rank gets Ctrl-C once, from here.
        processes = [
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
            for environment in _environments(ranks, result)
        ]
        status = _wait_for(processes)
        if not result.exists():
            raise RanksFailed(status or 1)
        return pickle.loads(result.read_bytes())


def hand_to_launcher(result: object) -> bool:
    """Returns whether `launch` started this process, and so will report the result."""
    path = os.environ.get(_RESULT_VARIABLE)
    if path and is_main_process():
        Path(path).write_bytes(pickle.dumps(result))
    return bool(path)


def _environments(ranks: int, result: Path) -> Iterator[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": max(usable_cores() // ranks, 1),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        LAUNCHER_VARIABLE: os.getpid(),
        _RESULT_VARIABLE: result,
    }
    for rank in range(ranks):
        yield {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}


def _wait_for(processes: list[subprocess.Popen[bytes]]) -> int:
    """Pass signals on until all have ended. Returns the status of the first that failed, or 0."""

    def forward(number: int, frame: FrameType | None) -> None:
        for process in processes:
            process.send_signal(number)

    with handling_signals(forward):
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
        killed = [code for code in codes if code and code < 0]  # Then the others have nothing to add.
        deadline = time.monotonic() + (0 if killed else _GRACE_SECONDS)
        for process in processes:
            with process:
                try:
                    process.wait(max(deadline - time.monotonic(), 0))
                except subprocess.TimeoutExpired:
                    process.kill()
    return next(filter(None, [*killed, *codes]), 0)
