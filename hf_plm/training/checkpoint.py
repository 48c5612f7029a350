"""Checkpoints: a model folder, the optimizer's state and a record of the run, written whole or not at all."""

import json
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch import nn

from hf_plm.errors import UsageError, differences
from hf_plm.folders import new_folder
from hf_plm.training.job import Job
from hf_plm.training.ranks import together
from hf_plm.training.weights import gather_weights, save_weights

FORMAT_VERSION = 1
RECORD = "training_state.json"
_OPTIMIZER = "optimizer.pt"


@dataclass
class Progress:
    """With the weights and the optimizer, all that a run needs to go on: randomness follows from seed and step."""

    identity: dict[str, Any]
    step: int = 0  # steps done
    best_step: int | None = None
    best_loss: float | None = None
    positions: list[Any] = field(default_factory=list)  # of each rank's feed
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @staticmethod
    def read(folder: Path) -> "Progress":
        record = json.loads((folder / RECORD).read_text())
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {record['format_version']}, from a newer hf_plm. Upgrade hf_plm."
            )
        return Progress(**record)

    def require_same(self, identity: dict[str, Any], folder: Path) -> None:
        now = json.loads(json.dumps(identity))
        if changed := differences({name: value for name, value in self.identity.items() if name in now}, now):
            raise UsageError(f"{folder} cannot be resumed, because {changed}. Put that back, or start a new run.")


def checkpoints(output_dir: Path) -> dict[int, Path]:
    """The folders by step, oldest first."""
    matches = (
        re.fullmatch(r"checkpoint-(\d+)", path.parent.name) for path in output_dir.glob(f"checkpoint-*/{RECORD}")
    )
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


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
    state = {
        "optimizer": _optimizer_state(accelerator, optimizer),
        "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
    }

    def write() -> None:
        try:
            with new_folder(folder) as partial:
                save_weights(job.model, weights, partial)
                job.processor.save_pretrained(partial)
                torch.save(state, partial / _OPTIMIZER)
                progress.write(partial)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"{folder} could not be written ({error}). Earlier checkpoints are whole; if the disk is full, "
                "make room "
                "and run again with --resume."
            ) from None
        for step, path in list(checkpoints(output_dir).items())[:-keep]:
            if step != progress.best_step:
                remove(path)

    together(write, accelerator.is_main_process)
    return folder


def _optimizer_state(accelerator: Accelerator, optimizer: Any) -> dict[Any, Any]:
    """Each parameter's whole state, by its number in the optimizer: the same with and without sharding."""

    def whole(tensor: Any) -> torch.Tensor | None:
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return tensor.cpu() if accelerator.is_main_process else None

    return {
        number: {name: whole(value) for name, value in state.items()}
        for number, state in optimizer.state_dict()["state"].items()
    }


def load_optimizer(accelerator: Accelerator, optimizer: Any, folder: Path) -> None:
    saved = torch.load(folder / _OPTIMIZER, map_location="cpu", weights_only=True, mmap=True)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def like(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
        if not (tensor.ndim and hasattr(parameter, "device_mesh")):
            return tensor.clone()
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(
            tensor.to(parameter.device), parameter.device_mesh, parameter.placements, src_data_rank=None
        )

    state = {
        number: {name: like(value, parameters[number]) for name, value in values.items()}
        for number, values in saved["optimizer"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    if accelerator.scaler and saved["scaler"]:
        accelerator.scaler.load_state_dict(saved["scaler"])
