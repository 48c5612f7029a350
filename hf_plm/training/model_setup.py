"""What training a PLM needs, in our loop and in `PLMTrainer` alike: its parts, and its loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hf_plm.processor import PLMProcessor
from hf_plm.training.loss import head_loss

_NEVER_USED = ("mask_token", "pooler.", "attn_pool.", "head.")  # in a tower, of which PLM reads the last states alone


def part_of(parameter_name: str) -> str:
    """`vision`, `projector` or `language`."""
    if "vision_tower" in parameter_name:
        return "vision"
    return "projector" if "multi_modal_projector" in parameter_name else "language"


def trained_parts(model: nn.Module) -> set[str]:
    return {part_of(name) for name, parameter in model.named_parameters() if parameter.requires_grad}


def plain_model(model: Any) -> Any:
    """The transformers model, inside its peft wrapper if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def freeze_unused(model: nn.Module) -> None:
    """Ranks would wait for ever for the gradient of a parameter that takes no part."""
    for name, parameter in model.named_parameters():
        if part_of(name) == "vision" and any(f".{word}" in name for word in _NEVER_USED):
            parameter.requires_grad_(False)


def needs_tiles_always(model: nn.Module, ranks: int) -> bool:
    """Whether a batch of text alone would leave other ranks waiting for gradients, or reach no trained weight."""
    trained = trained_parts(model)
    return "language" not in trained or (ranks > 1 and trained != {"language"})


def with_normalized_pixels(inputs: Mapping[str, Any], processor: PLMProcessor) -> dict[str, Any]:
    return {name: processor.normalize(value) if name == "pixel_values" else value for name, value in inputs.items()}


def labelled_loss(
    model: Any, hidden: torch.Tensor, targets: Mapping[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss and the predicted tokens, from the language model's last states."""
    return head_loss(hidden.flatten(0, 1).index_select(0, targets["positions"]), model.lm_head, targets["labels"])
