"""Getting a batch out of a loader worker when shared memory is short, as it is in Docker's default 64 MB.

torch moves a batch's tensors there in a background thread. If that fails, the batch is lost and the loader hangs.
"""

import io
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from hf_plm.errors import UsageError

T = TypeVar("T")

_SHARED_MEMORY = Path("/dev/shm")
_RESERVE = 2**28  # left for others: NCCL and the loaders' own locks live there too


def for_main_process(item: T) -> T:
    """Return this from a worker. The main process gets the item, through the loader's pipe if there is no room."""
    return item if get_worker_info() is None else cast(T, _Parcel(item))


def share_or_explain(tensor: torch.Tensor) -> None:
    """For a loader that is not ours: in a worker, fail now, where the error reaches the main process."""
    if get_worker_info() is not None and not _try_to_share(tensor, reserve=2**20):
        raise UsageError(
            f"A batch of {tensor.nbytes / 2**20:,.0f} MiB does not fit in shared memory (/dev/shm). Enlarge it, as "
            "with docker run --shm-size 8g; or use no loader workers; or train with PLMTrainer, which does without it."
        )


def _try_to_share(tensor: torch.Tensor, reserve: int) -> bool:
    if _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < tensor.nbytes + reserve:
        return False
    try:
        tensor.share_memory_()
    except RuntimeError:  # Another worker took the room.
        return False
    return True


class _Pickler(ForkingPickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor) and not _try_to_share(value, _RESERVE):
            bits = value.view(torch.int16) if value.dtype == torch.bfloat16 else value  # numpy has no bf16.
            return _as_tensor, (bits.numpy(), value.dtype)
        return NotImplemented


def _as_tensor(bits: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(bits).view(dtype)


class _Parcel:
    """It unpickles as its content. That is pickled at once, so that an error is raised in the worker and not lost."""

    def __init__(self, item: object) -> None:
        stream = io.BytesIO()
        _Pickler(stream).dump(item)
        self._content = stream.getvalue()

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._content,)
