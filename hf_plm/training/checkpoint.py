"""Checkpoints: a model folder, the optimizer's state and a record of the run, written whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.utils import logging

from hf_plm.batching.loader import B, LoaderState
from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError, describe_changes
from hf_plm.models.adapters import has_adapter, load_adapter, save_adapter
from hf_plm.models.weights import load_strictly
from hf_plm.run_folder import OPTIMIZER_FILE, STATE_FILE, list_checkpoints
from hf_plm.storage import JsonDict, atomic_folder, fix_weight_permissions, read_record, remove_folder, write_record
from hf_plm.training.distributed import sync_errors
from hf_plm.training.optimizer import named_parameters
from hf_plm.training.task import Task

Weights = dict[str, torch.Tensor]

FORMAT_VERSION = 1
_STORED_NAMES = {  # of the fields of `TrainingState`, in `training_state.json`
    "settings": "settings",
    "fingerprints": "inputs",
    "step": "step",
    "best_step": "best_step",
    "best_loss": "best_loss",
    "loader_states": "positions",
}


class StateKey(StrEnum):
    """Keys in `training_state.json`. They also read as phrases in messages, but they are stored: never reword one."""

    MODEL = "the model"
    DATA = "the data"
    EVAL_DATA = "the held-out data"
    MIXTURE = "the mixture"
    CLASSES = "the classes"
    FIRST_PICTURES = "the first pictures"
    PROCESSOR_PREFIX = "the processor's "
    WORLD_SIZE = "the number of ranks"
    NUM_WORKERS = "num_workers"
    MICROBATCHES_PER_STEP = "ranks × gradient_accumulation"


@dataclass
class TrainingState:
    """With the weights and the optimizer, all that a run needs to go on: randomness follows from seed and step."""

    settings: JsonDict  # those that decide the result
    fingerprints: JsonDict  # of the data, the processor and the starting weights, by `StateKey`
    step: int = 0  # steps done
    best_step: int | None = None
    best_loss: float | None = None
    loader_states: list[LoaderState] = field(default_factory=list)  # one for each rank

    def write(self, folder: Path) -> None:
        values = {stored: getattr(self, name) for name, stored in _STORED_NAMES.items()}
        write_record(folder / STATE_FILE, FORMAT_VERSION, values)

    @staticmethod
    def read(folder: Path) -> "TrainingState":
        values = read_record(folder / STATE_FILE, FORMAT_VERSION)
        return TrainingState(**{name: values[stored] for name, stored in _STORED_NAMES.items()})

    def require_same_settings(self, settings: JsonDict, folder: Path) -> None:
        # A setting that is newer than the checkpoint was at its default.
        _require_same(TrainConfig().fixed_settings() | self.settings, settings, folder)

    def require_same_fingerprints(self, fingerprints: JsonDict, folder: Path) -> None:
        _require_same(self.fingerprints, fingerprints, folder)


def _require_same(before: JsonDict, now: JsonDict, folder: Path) -> None:
    as_stored = json.loads(json.dumps(now))  # Tuples become lists.
    if changed := describe_changes(before, as_stored):
        raise UsageError(f"{folder} cannot be resumed, because {changed}. Put that back, or start a new run.")


def save_checkpoint(
    accelerator: Accelerator,
    task: Task[B],
    optimizer: torch.optim.Optimizer,
    state: TrainingState,
    folder: Path,
    keep: int,
) -> None:
    """Write `folder`, and remove its older siblings but for the last `keep` and the best. All ranks must call this."""
    state.loader_states = gather_object([task.train_loader.state()])
    weights = gather_weights(accelerator, task.model)
    optimizer_state = _gather_optimizer(accelerator, optimizer)
    with sync_errors():
        if not accelerator.is_main_process:
            return
        try:
            with atomic_folder(folder) as partial:
                save_model(task, weights, partial)
                torch.save(optimizer_state, partial / OPTIMIZER_FILE)
                state.write(partial)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"{folder} could not be written ({error}). Earlier checkpoints are whole; if the disk is full, "
                "make room and run again with --resume."
            ) from None
        for step, path in list(list_checkpoints(folder.parent).items())[:-keep]:
            if step != state.best_step:
                remove_folder(path)


def gather_weights(accelerator: Accelerator, model: PreTrainedModel) -> Weights:
    """The whole weights, on the first rank. Under FSDP, every rank must call this."""
    return accelerator.get_state_dict(model) if accelerator.is_fsdp2 else model.state_dict()


def save_model(task: Task[B], weights: Weights, folder: Path) -> None:
    """Write the processor and the model, or its adapter alone."""
    task.processor.save_pretrained(folder)
    with no_progress_bars():
        if has_adapter(task.model):
            save_adapter(task.model, weights, task.model_fingerprint, folder)
        else:
            task.model.save_pretrained(folder, state_dict=_as_saved(task.model, weights), max_shard_size="4GB")
    fix_weight_permissions(folder)


def _as_saved(model: PreTrainedModel, weights: Weights) -> Weights:
    weights = {
        name: tensor.to("cpu", torch.float32) if tensor.dtype == torch.bfloat16 else tensor
        for name, tensor in weights.items()
    }
    # Gathering from shards gives tied weights a copy each.
    for copy, original in getattr(model, "all_tied_weights_keys", {}).items():
        weights[copy] = weights[original]
    return weights


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """transformers would draw one among the steps at every checkpoint."""
    before = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def load_weights(model: PreTrainedModel, folder: Path) -> None:
    if has_adapter(model):
        load_adapter(model, str(folder))
    else:
        model.load_state_dict(load_strictly(type(model), str(folder), dtype=torch.float32).state_dict())


def _gather_optimizer(accelerator: Accelerator, optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """On the first rank, each parameter's whole state by its name: the same with and without sharding."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        return tensor.cpu() if accelerator.is_main_process else None

    names = list(named_parameters(optimizer))
    states = {
        names[number]: {key: gather(value) for key, value in state.items()}
        for number, state in optimizer.state_dict()["state"].items()
    }
    return {"optimizer": states, "scaler": accelerator.scaler.state_dict() if accelerator.scaler else None}


def load_optimizer(accelerator: Accelerator, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    path = folder / OPTIMIZER_FILE
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    states, parameters = saved["optimizer"], named_parameters(optimizer)
    # There are no states until a step has been taken, which loss scaling may put off.
    if states and (unexpected_keys := sorted(states.keys() ^ parameters.keys())):
        raise UsageError(
            f"{path} is of a run that trained other parameters, such as {unexpected_keys[0]}. "
            "Freeze the same ones as then, or start a new run."
        )

    def shard_like(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if not (tensor.ndim and isinstance(parameter, DTensor)):
            return tensor.clone()
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor.to(parameter.device), mesh, placements, src_data_rank=None)

    numbered = {
        number: {key: shard_like(value, parameter) for key, value in states[name].items()}
        for number, (name, parameter) in enumerate(parameters.items() if states else ())
    }
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})
    if accelerator.scaler and saved["scaler"]:
        accelerator.scaler.load_state_dict(saved["scaler"])
