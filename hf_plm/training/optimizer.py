"""AdamW, its schedule, and the precision in which weights are held."""

import math
from collections.abc import Callable

import torch
from torch import nn

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError


def make_optimizer(
    model: nn.Module, config: TrainConfig, rate_of: Callable[[str], float | None], device: torch.device
) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = config.learning_rate if (own := rate_of(name)) is None else own
            decay = config.weight_decay if parameter.ndim > 1 and name.endswith("weight") else 0.0
            groups.setdefault((rate, decay), []).append(parameter)
    if not groups:
        raise UsageError("Every part is frozen, so there is nothing to train. Take one out of freeze.")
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


def halve_frozen_matrices(model: nn.Module) -> None:
    """Hold in bf16 each frozen linear layer that loses nothing by it: autocast would round it so at every step."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight not in embeddings:
            halved = module.weight.data.bfloat16()
            if torch.equal(halved.float(), module.weight.data):
                module.weight.data = halved
