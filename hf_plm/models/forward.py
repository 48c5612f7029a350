"""The one forward pass: a `PackedBatch` to the language model's last hidden states."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.batching.batch import PackedBatch
from hf_plm.errors import UsageError
from hf_plm.media.images import normalize
from hf_plm.models.attention import uses_packed_attention


def unwrap_plm(model: nn.Module) -> PerceptionLMForConditionalGeneration:
    """The transformers model, inside whatever peft, DDP or `torch.compile` put around it."""
    for module in model.modules():
        if isinstance(module, PerceptionLMForConditionalGeneration):
            return module
    raise UsageError(f"The model is a {type(model).__name__}, not a PLM. Use load_model or compose_model.")


def hidden_states(model: nn.Module, batch: PackedBatch) -> torch.Tensor:
    """The states that the head takes, [tokens, channels], with the batch's rows end to end.

    The batch must be on the model's device. `model` may be wrapped.
    """
    plm = unwrap_plm(model)
    inputs: dict[str, object] = {"input_ids": batch.input_ids, "use_cache": False}
    if batch.packing is None:
        inputs["attention_mask"] = batch.attention_mask
    else:
        if batch.packing.shares_prefix and not uses_packed_attention(plm):
            # Any other attention would take the second answer for a new sample, which cannot see its picture.
            raise UsageError(
                "The batch shares prefixes, but the model does not use hf_plm's attention, so its loss would be wrong. "
                "Turn share_prefix off."
            )
        inputs |= {"position_ids": batch.position_ids, "packing": batch.packing}
    if len(batch.tiles):
        inputs["pixel_values"] = normalize(batch.tiles, batch.image_mean, batch.image_std).unsqueeze(0)

    # DDP, FSDP and peft work only if the call passes through them, and that call returns nothing but logits. So it is
    # asked for none of them, and the states are picked up on the way.
    states: list[torch.Tensor] = []
    with plm.model.register_forward_hook(lambda module, args, output: states.append(output[0])):
        no_logits = model(**inputs, logits_to_keep=batch.target_positions[:0]).logits
    if isinstance(plm.lm_head, FSDPModule):
        # FSDP learns that the head's backward pass has begun from the logits' gradient, so the loss must reach them.
        return states[0].flatten(0, 1) + no_logits.sum()
    return states[0].flatten(0, 1)
