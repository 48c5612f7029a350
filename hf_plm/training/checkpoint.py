"""Checkpoints: a model folder, the optimizer's state and a record of the run, written whole or not at all."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch import nn

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError, differences
from hf_plm.records import read_record, write_record
from hf_plm.run_folder import OPTIMIZER, RECORD, checkpoints
from hf_plm.storage import new_folder
from hf_plm.training.distributed import together
from hf_plm.training.optimizer import gather_state
from hf_plm.training.task import Job
from hf_plm.training.weights import gather_weights, save_model

FORMAT_VERSION = 1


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
class Progress:
    """With the weights and the optimizer, all that a run needs to go on: randomness follows from seed and step."""

    settings: dict[str, Any]  # those that decide the result
    inputs: dict[str, Any]  # what the data, the processor and the starting weights are recognised by
    step: int = 0  # steps done
    best_step: int | None = None
    best_loss: float | None = None
    positions: list[Any] = field(default_factory=list)  # of each rank's feed

    def write(self, folder: Path) -> None:
        write_record(folder / RECORD, FORMAT_VERSION, asdict(self))

    @staticmethod
    def read(folder: Path) -> "Progress":
        return Progress(**read_record(folder / RECORD, FORMAT_VERSION))

    def require_same_settings(self, settings: dict[str, Any], folder: Path) -> None:
        # A setting that is newer than the checkpoint was at its default.
        _require_same(TrainConfig().deciding_settings() | self.settings, settings, folder)

    def require_same_inputs(self, inputs: dict[str, Any], folder: Path) -> None:
        _require_same(self.inputs, inputs, folder)


def _require_same(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    if changed := differences(before, json.loads(json.dumps(now))):
        raise UsageError(f"{folder} cannot be resumed, because {changed}. Put that back, or start a new run.")


def remove(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))


def save_checkpoint(
    accelerator: Accelerator,
    job: Job,
    objective: nn.Module,
    optimizer: Any,
    progress: Progress,
    output_dir: Path,
    keep: int,
) -> Path:
    folder = output_dir / f"checkpoint-{progress.step}"
    progress.positions = gather_object([job.feed.position()])
    weights = gather_weights(accelerator, objective)
    state = gather_state(accelerator, optimizer)

    def write() -> None:
        try:
            with new_folder(folder) as partial:
                save_model(job, weights, partial)
                torch.save(state, partial / OPTIMIZER)
                progress.write(partial)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"{folder} could not be written ({error}). Earlier checkpoints are whole; if the disk is full, "
                "make room and run again with --resume."
            ) from None
        for step, path in list(checkpoints(output_dir).items())[:-keep]:
            if step != progress.best_step:
                remove(path)

    together(write, accelerator.is_main_process)
    return folder
