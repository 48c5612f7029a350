"""A LoRA adapter's tensors: saving them in peft's format, loading them, and merging them into their base."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from hf_plm.errors import tensor_mismatch
from hf_plm.hub import NO_OPTIONS, HubOptions, find_file, read_json
from hf_plm.models.bases import read_adapter_record, write_adapter_record
from hf_plm.models.families import family_of
from hf_plm.models.save import LazyWeights, gather
from hf_plm.models.weights import plain_adapter_folder
from hf_plm.run_folder import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER
from hf_plm.storage import JsonDict, fix_weight_permissions

if TYPE_CHECKING:
    from peft import PeftModel


def has_adapter(model: object) -> bool:
    """Whether this is peft's wrapper."""
    return hasattr(model, "get_base_model")


def without_wrapper(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside peft's wrapper, with its adapters still in its layers."""
    return model.get_base_model() if has_adapter(model) else model


def gather_adapter(model: "PeftModel") -> dict[str, torch.Tensor]:
    """What `save_adapter` takes. If the model is sharded, every rank must call this."""
    return {name: gather(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if tensor.requires_grad}


def save_adapter(model: "PeftModel", weights: dict[str, torch.Tensor], record: JsonDict, folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    fix_weight_permissions(folder)
    (folder / "README.md").unlink(missing_ok=True)  # peft writes a blank form.
    write_adapter_record(record, folder)


def merged_weights(model: "PeftModel", tensors: LazyWeights) -> LazyWeights:
    """The weights that `merge_and_unload` would give, each summed in float32 when it is asked for.

    `tensors` is the state dict of `without_wrapper(model)`, which is left as it is.
    """
    lora = model.peft_config["default"]

    def add_update(layer: str) -> torch.Tensor:
        down, up = (tensors[f"{layer}.{name}.default.weight"].load() for name in ("lora_A", "lora_B"))
        weight = tensors[f"{layer}.base_layer.weight"].load().to(down.device)
        return (up @ down).mul_(lora.lora_alpha / lora.r).add_(weight)

    def replace_rows(layer: str) -> torch.Tensor:
        rows = tensors[f"{layer}.trainable_tokens_delta.default"].load()
        table = tensors[f"{layer}.base_layer.weight"].load().to("cpu", torch.float32, copy=True)
        table[trained_tokens(lora.to_dict())] = rows.cpu()
        return table

    weights = {}
    for name, weight in tensors.items():
        if any(word in name for word in (".lora_", ".trainable_tokens_", ".original_module.")):
            continue
        layer = name.removesuffix(".base_layer.weight")
        if layer != name:
            weight = weight._replace(load=partial(replace_rows if "token_adapter" in layer else add_update, layer))
        weights[re.sub(r"\.(base_layer|token_adapter|modules_to_save\.default)", "", name)] = weight
    return weights


def read_adapter_config(source: str, hub_options: HubOptions = NO_OPTIONS) -> JsonDict | None:
    """None if the source is no adapter."""
    return read_json(source, ADAPTER_CONFIG_FILE, hub_options)


def trained_tokens(adapter_config: JsonDict) -> list[int]:
    """The ids whose rows of the embedding and the head are part of an adapter."""
    ids = adapter_config.get("trainable_token_indices") or []
    return next(iter(ids.values())) if isinstance(ids, dict) else ids


def attach_adapter(base: PreTrainedModel, source: str, hub_options: HubOptions = NO_OPTIONS) -> "PeftModel":
    from peft import PeftModel

    family_of(base).projector.float()  # peft loads the trained one in the dtype of this.
    model = PeftModel.from_pretrained(base, plain_adapter_folder(source, hub_options))
    _read_weights(model, source, hub_options)
    return model


def merged_adapter(run: str) -> str | None:
    """The local folder of the adapter that was merged into a run's model, if any."""
    options = {"subfolder": ADAPTER_FOLDER}
    # The first file has been asked for already, and so another's model needs no more of the Hub.
    has_one = find_file(run, "plm_processor.json") and read_adapter_record(run, options)
    return plain_adapter_folder(run, options) if has_one else None


def unmerge_adapter(model: PreTrainedModel, folder: str, dtype: torch.dtype) -> None:
    """Take an adapter back out of the model that it was merged into, and leave it in the layers.

    In 16 or 4 bits, most of a small update would be rounded away from the sum. Training never made that sum.
    """
    from peft import LoraConfig, PeftModel
    from peft.tuners.lora import LoraLayer

    config = LoraConfig.from_pretrained(folder)
    config.modules_to_save = config.trainable_token_indices = None  # These replace weights, and add to none.
    _read_weights(PeftModel.from_pretrained(model, folder, config=config), folder, NO_OPTIONS)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            weight = layer.get_base_layer().weight
            weight.data = (weight.data - layer.get_delta_weight("default").data).to(dtype)


def adapter_tensors(model: "PeftModel", source: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each trained tensor of the model, with the stored one. Unlike peft's loading, this suits a sharded model."""
    read_adapter_record(source)  # It refuses a newer format.
    stored, own = _read_weights(model, source, NO_OPTIONS), _by_stored_name(model)
    covered = set(map(id, own.values()))
    left = [name for name, one in model.named_parameters() if one.requires_grad and id(one) not in covered]
    misshapen = [(name, stored[name].shape, one.shape) for name, one in own.items() if stored[name].shape != one.shape]
    if error := tensor_mismatch(source, left, (), misshapen):
        raise error
    return [(tensor.detach(), stored[name]) for name, tensor in own.items()]


def _by_stored_name(model: "PeftModel") -> dict[str, torch.Tensor]:
    """The adapter's own tensors. peft is only asked for their names, as it would gather sharded ones into copies."""
    from peft import get_peft_model_state_dict

    tensors = model.state_dict(keep_vars=True)
    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    own = {id(blank): tensors[name] for name, blank in blanks.items()}
    renamed = get_peft_model_state_dict(model, blanks, save_embedding_layers=False)
    return {name: own[id(blank)] for name, blank in renamed.items()}


def _read_weights(model: "PeftModel", source: str, hub_options: HubOptions) -> dict[str, torch.Tensor]:
    """The stored tensors, if none is missing; peft would leave those as they started."""
    from peft import load_peft_weights

    weights = load_peft_weights(plain_adapter_folder(source, hub_options), device="cpu")
    if error := tensor_mismatch(source, _by_stored_name(model).keys() - weights.keys(), (), ()):
        raise error
    return weights
