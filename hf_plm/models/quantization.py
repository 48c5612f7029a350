"""A language model's linear layers in 4 bits (NF4), and the weights that those layers compute with."""

from copy import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from hf_plm.errors import UsageError
from hf_plm.models.families import family_of

_BLOCK = 64  # Each so many weights share a scale: the largest of them.
_WEIGHTS_SAMPLED = 2**14  # of each layer
# SmolVLM's own weights have a nearness under 0.01. Rounding loses about twice the nearness, as a share of an update.
_MOST_NEARNESS, _LEAST_UPDATE = 0.08, 1e-5


def require_bitsandbytes(setting: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise UsageError(f"{setting} needs bitsandbytes, which is not installed. Run: pip install bitsandbytes")


def is_quantization_state(name: str) -> bool:
    """bitsandbytes puts its scales in a state dict, under names like `weight.absmax`."""
    return ".weight." in name


def quantizable_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The language model's own linear layers. The tower, the embedding, the head and adapters stay as they are."""
    inside = set(family_of(model).language_model.modules())
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and type(module) is nn.Linear and ".lora_" not in name
    }


def require_to_survive_4_bits(model: nn.Module, name: str) -> None:
    """Refuse a model that was once in 4 bits and has learned a little since: it would be rounded back to what it was.

    Ordinary weights lie anywhere between two of NF4's levels, so that an update survives rounding on average. Those
    of a merged QLoRA model lie near the levels, wherever it came from.
    """
    measures = torch.tensor([_beside_levels(layer.weight) for layer in quantizable_layers(model).values()])
    nearness, update = measures.nanmedian(0).values
    if nearness > _MOST_NEARNESS and update > _LEAST_UPDATE:
        raise would_be_rounded_away(name, "If a QLoRA run made it, give that run's folder as model")


def _beside_levels(weight: torch.Tensor) -> tuple[float, float]:
    """The weights' nearness to the levels, from 0 by chance to 1; and how far they have left the level 0.

    Only that level is exact in every dtype.
    """
    from bitsandbytes.functional import get_4bit_type

    sample = weight.detach().flatten()[:_WEIGHTS_SAMPLED].float().cpu()
    blocks = sample[: len(sample) // _BLOCK * _BLOCK].view(-1, _BLOCK)
    scaled = blocks / blocks.abs().amax(1, keepdim=True)
    scaled, levels = scaled[scaled.abs() < 1], get_4bit_type("nf4", device="cpu")
    above = torch.bucketize(scaled, levels)
    phase = (scaled - levels[above - 1]) / (levels[above] - levels[above - 1])
    at_zero = levels[torch.where(phase < 0.5, above - 1, above)] == 0
    return float(torch.cos(2 * torch.pi * phase).mean()), float(scaled[at_zero].abs().median())


def would_be_rounded_away(name: str, remedy: str) -> UsageError:
    return UsageError(
        f"{name} was trained on top of 4-bit weights, and load_in_4bit would round away what it learned. {remedy}; "
        "or turn load_in_4bit off."
    )


def quantize(linear: nn.Linear, device: torch.device, compute_dtype: torch.dtype) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = Linear4bit(linear.in_features, linear.out_features, bias=False, compute_dtype=compute_dtype, device="meta")
    layer.weight = Params4bit(linear.weight.data, quant_type="nf4", module=layer).to(device)
    if linear.bias is not None:
        layer.bias = nn.Parameter(linear.bias.data.to(device, compute_dtype), requires_grad=False)
    # In evaluation, this would repack the weights into a form that has no backward pass.
    layer.support_avx512bf16_for_cpu = False
    return layer


def dequantize(layer: Any) -> torch.Tensor:
    """The weight that the layer computes with. bitsandbytes would give it in the dtype that it was quantised from."""
    from bitsandbytes.functional import dequantize_4bit

    state = copy(layer.weight.quant_state)
    state.dtype = layer.compute_dtype
    return dequantize_4bit(layer.weight.data, state)


def rounded_weight(linear: nn.Linear, device: torch.device, compute_dtype: torch.dtype) -> torch.Tensor:
    """The weight that the layer would compute with in 4 bits."""
    return dequantize(quantize(linear, device, compute_dtype)).to(linear.weight.device)
