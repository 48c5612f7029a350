"""Using less memory, and measuring it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hf_plm.config import CONVERSATION, TrainConfig
from hf_plm.errors import UsageError


def halve_frozen_matrices(model: nn.Module) -> None:
    """Hold in bf16 each frozen linear layer that loses nothing by it: autocast would round it so at every step."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight not in embeddings:
            halved = module.weight.data.bfloat16()
            if torch.equal(halved.float(), module.weight.data):
                module.weight.data = halved


def recompute_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UsageError(f"A {model.config.model_type} model has no activation checkpointing. Turn it off.")
    model.activation_checkpointing_enable({"use_reentrant": False})
    recompute_in_timm_towers(model)


def recompute_in_timm_towers(model: nn.Module) -> None:
    """transformers' switch for activation checkpointing does not reach them."""
    for module in model.modules():
        if hasattr(module, "timm_model"):
            module.get_submodule("timm_model").set_grad_checkpointing(True)  # type: ignore[operator]


def peak_memory(device: torch.device) -> int:
    """In bytes: the GPU's, or this process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def naming_memory_settings(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        batch = "micro_batch_size" if config.micro_batch_size and not config.max_tokens else "max_tokens"
        advice = [f"lower {batch} and raise gradient_accumulation to match"]
        advice += ["set activation_checkpointing"] * (not config.activation_checkpointing)
        advice += ["lower max_length, max_tiles or max_frames", "set lora_rank or fsdp"] * (config.task == CONVERSATION)
        raise UsageError(
            f"The run is out of memory: {'; or '.join(advice)}. Try a setting with --data random. ({str(error)[:200]})"
        ) from None
