"""A language model's linear layers in 4 bits (NF4), and the weights that those layers compute with."""

from copy import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from hf_plm.errors import UsageError
from hf_plm.models.families import family_of

_BLOCK, _ROUNDED_TO_ZERO = 64, 0.04  # NF4's
_WEIGHTS_SAMPLED = 2**14  # of each layer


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

    NF4 rounds to 0 all within 4% of a block's largest weight. Of ordinary weights, those lie evenly, and so 2% from
    it; of 4-bit ones, at 0 exactly. In between lie those of a merged QLoRA model, wherever it came from.
    """
    medians = []
    for layer in quantizable_layers(model).values():
        sample = layer.weight.detach().flatten()[:_WEIGHTS_SAMPLED].float().abs()
        blocks = sample[: len(sample) // _BLOCK * _BLOCK].view(-1, _BLOCK)
        shares = blocks / blocks.amax(1, keepdim=True)
        medians.append(float(shares[shares < _ROUNDED_TO_ZERO].median()))
    if 0 < torch.tensor(medians).nanmedian() < _ROUNDED_TO_ZERO / 4:
        raise would_be_rounded_away(name, "If a QLoRA run made it, give that run's folder as model")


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
