"""Getting a model ready to train: what is frozen, adapters, dtypes, activation checkpointing and sharding.

The loop and `PLMTrainer` both come here for these.
"""

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError

_UNUSED_IN_TOWER = ("mask_token", "pooler.", "attn_pool.", "head.")  # PLM reads only the tower's last states.


def part_of(parameter_name: str) -> str:
    """`vision`, `projector` or `language`."""
    if "vision_tower" in parameter_name:
        return "vision"
    return "projector" if "multi_modal_projector" in parameter_name else "language"


def freeze_parts(model: nn.Module, parts: list[str]) -> None:
    """Freeze these parts of a PLM, and whatever it never uses: ranks would wait for ever for that gradient."""
    for name, parameter in model.named_parameters():
        is_unused = part_of(name) == "vision" and any(f".{word}" in name for word in _UNUSED_IN_TOWER)
        if is_unused or part_of(name) in parts:
            parameter.requires_grad_(False)


def needs_tiles_always(model: nn.Module, world_size: int) -> bool:
    """Whether a batch of text alone would leave other ranks waiting for gradients, or reach no trained weight."""
    trained = {part_of(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    return "language" not in trained or (world_size > 1 and trained != {"language"})


def add_lora(model: PreTrainedModel, config: TrainConfig, base: str | None) -> PreTrainedModel:
    """The model inside peft's wrapper, with adapters in its language model. `base` is where its weights are stored."""
    from peft import LoraConfig, get_peft_model

    layer_names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if "language_model" in name and isinstance(module, nn.Linear)
    }
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=rf".*language_model.*\.({'|'.join(sorted(layer_names))})",
        modules_to_save=None if "projector" in (config.freeze or ()) else ["multi_modal_projector"],
    )
    torch.manual_seed(config.seed)
    adapted = get_peft_model(model, lora)
    adapted.peft_config["default"].base_model_name_or_path = base
    return adapted


def prepare_for_training(model: PreTrainedModel, config: TrainConfig, accelerator: Accelerator) -> None:
    """The last steps before the optimizer is made, for a model of any task."""
    model.train()
    if accelerator.is_fsdp2:
        # FSDP shards by these classes: those of repeated blocks, which timm's models do not declare.
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
        blocks = {type(stack[0]).__name__ for stack in stacks if list(stack[0].children())}
        accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = sorted(blocks)
    elif accelerator.mixed_precision == "bf16":
        cast_frozen_to_bf16(model)
    if config.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"A {model.config.model_type} model has no activation checkpointing. Turn it off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
        checkpoint_timm_towers(model)


def cast_frozen_to_bf16(model: nn.Module) -> None:
    """Hold in bf16 each frozen linear layer that loses nothing by it: autocast would round it so at every step."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight not in embeddings:
            halved = module.weight.data.bfloat16()
            if torch.equal(halved.float(), module.weight.data):
                module.weight.data = halved


def checkpoint_timm_towers(model: nn.Module) -> None:
    """transformers' switch for activation checkpointing does not reach them."""
    for module in model.modules():
        if hasattr(module, "timm_model"):
            module.get_submodule("timm_model").set_grad_checkpointing(True)  # type: ignore[operator]
