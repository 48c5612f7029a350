"""Checkpoint format 2: tensors that all ranks write together, with `torch.distributed.checkpoint`.

Each is stored under `model/NAME` or `optimizer/NAME/KEY`. Any number of ranks can read them, with or without sharding.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from hf_plm.errors import UsageError
from hf_plm.run_folder import STATE_FILE
from hf_plm.storage import read_record

FORMAT_VERSION = 2
MODEL_PREFIX, OPTIMIZER_PREFIX = "model/", "optimizer/"


def is_sharded_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.distcp"))


def write_shards(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """All ranks must call this. If it fails on one, all raise `OSError`."""
    from torch.distributed import checkpoint

    try:
        checkpoint.save(dict(tensors), checkpoint_id=folder)
    except checkpoint.CheckpointException as error:
        raise OSError(_first_failure(error.failures)) from None


def stored_shapes(folder: Path, prefix: str) -> dict[str, torch.Size]:
    """The shape of each tensor whose name starts with the prefix, by the rest of its name."""
    from torch.distributed import checkpoint

    if not (folder / ".metadata").is_file():
        raise UsageError(f"{folder} lacks its hidden file .metadata. Copy the whole folder again.")
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {
        name.removeprefix(prefix): entry.size
        for name, entry in entries.items()
        if name.startswith(prefix) and isinstance(entry, checkpoint.TensorStorageMetadata)
    }


def read_shards(tensors: Mapping[str, torch.Tensor], folder: Path, prefix: str) -> None:
    """Fill the tensors in place. Of a sharded one, this rank reads only its own part."""
    from torch.distributed import checkpoint

    if missing := sorted(tensors.keys() - stored_shapes(folder, prefix).keys()):
        raise UsageError(f"{folder} has no tensor {missing[0]}. Check that it is a checkpoint of this model.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Ranks need not agree to read.
            named = {prefix + name: tensor for name, tensor in tensors.items()}
            checkpoint.load(named, checkpoint_id=folder, no_dist=True)
    except checkpoint.CheckpointException as error:
        raise UsageError(
            f"{folder} cannot be read ({_first_failure(error.failures)}). Check that it has the files of every rank."
        ) from None


def read_sharded_weights(folder: Path, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if (folder / STATE_FILE).exists():
        read_record(folder / STATE_FILE, FORMAT_VERSION)  # It refuses a newer format.
    weights = {name: torch.empty(shape, dtype=dtype) for name, shape in stored_shapes(folder, MODEL_PREFIX).items()}
    read_shards(weights, folder, MODEL_PREFIX)
    return weights


def _first_failure(failures: Mapping[int, tuple[BaseException, object]]) -> str:
    return str(failures[min(failures)][0])
