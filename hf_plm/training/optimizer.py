"""AdamW, its schedule, and its state in a checkpoint."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError


def make_optimizer(
    model: nn.Module, config: TrainConfig, rate_of: Callable[[str], float | None], device: torch.device
) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = config.learning_rate if (own := rate_of(name)) is None else own
            decay = config.weight_decay if parameter.ndim > 1 and name.endswith("weight") else 0.0
            groups.setdefault((rate, decay), []).append((name, parameter))
    if not groups:
        raise UsageError("No parameter of the model requires a gradient, so there is nothing to train. Unfreeze some.")
    return torch.optim.AdamW(
        [
            {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in groups.items()
        ],
        betas=(0.9, 0.95),
        fused=device.type in ("cuda", "cpu"),
    )


def rate_share(step: int, total_steps: int, config: TrainConfig) -> float:
    """A linear rise and a cosine fall. A function of the step has no state to save, and wastes no step at rate 0."""
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    progress = (step - config.warmup_steps) / max(total_steps - config.warmup_steps - 1, 1)
    return config.final_rate_share + (1 - config.final_rate_share) * (1 + math.cos(math.pi * progress)) / 2


def gather_state(accelerator: Accelerator, optimizer: Any) -> dict[str, Any]:
    """On the first rank, each parameter's whole state by its name: the same with and without sharding."""

    def whole(tensor: Any) -> torch.Tensor | None:
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return tensor.cpu() if accelerator.is_main_process else None

    names = list(_parameters(optimizer))
    states = {
        names[number]: {key: whole(value) for key, value in state.items()}
        for number, state in optimizer.state_dict()["state"].items()
    }
    return {"optimizer": states, "scaler": accelerator.scaler and accelerator.scaler.state_dict()}


def load_state(accelerator: Accelerator, optimizer: Any, path: Path) -> None:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    states, parameters = saved["optimizer"], _parameters(optimizer)
    # There are no states until a step has been taken, which loss scaling may put off.
    if states and (strangers := sorted(states.keys() ^ parameters.keys())):
        raise UsageError(
            f"{path} is of a run that trained other parameters, such as {strangers[0]}. "
            "Freeze the same ones as then, or start a new run."
        )

    def like(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
        if not (tensor.ndim and hasattr(parameter, "device_mesh")):
            return tensor.clone()
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor.to(parameter.device), mesh, placements, src_data_rank=None)

    numbered = {
        number: {key: like(value, parameter) for key, value in states[name].items()}
        for number, (name, parameter) in enumerate(parameters.items() if states else ())
    }
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})
    if accelerator.scaler and saved["scaler"]:
        accelerator.scaler.load_state_dict(saved["scaler"])


def _parameters(optimizer: Any) -> dict[str, Any]:
    """By name, in the order in which the optimizer numbers them."""
    return {
        name: parameter
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }
