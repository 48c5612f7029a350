"""A LoRA adapter's folder: peft's files, and a record of the weights that it was trained on."""

import os
import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from hf_plm.errors import UsageError
from hf_plm.hub import NO_OPTIONS, HubOptions, find_file, read_json
from hf_plm.models.save import LazyTensor, LazyWeights, gather, save_model
from hf_plm.models.weights import tensor_mismatch, weights_fingerprint
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import BASE_FOLDER
from hf_plm.storage import JsonDict, atomic_folder, fix_weight_permissions, read_record, write_record

if TYPE_CHECKING:
    from peft import PeftModel

FORMAT_VERSION = 1
_RECORD_FILE = "plm_adapter.json"


def has_adapter(model: object) -> bool:
    """Whether this is peft's wrapper."""
    return hasattr(model, "get_base_model")


def without_wrapper(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside peft's wrapper, with its adapters still in its layers."""
    return model.get_base_model() if has_adapter(model) else model


def save_base(model: PreTrainedModel, processor: PLMProcessor, folder: Path) -> None:
    """An adapter names its base, so one that exists only in memory is written out."""
    shutil.rmtree(folder, ignore_errors=True)
    dtypes = {parameter.dtype for parameter in model.parameters()}
    with atomic_folder(folder) as unfinished:
        save_model(model, unfinished, dtypes.pop() if len(dtypes) == 1 else torch.float32)
        processor.save_pretrained(unfinished)


def gather_adapter(model: "PeftModel") -> dict[str, torch.Tensor]:
    """What `save_adapter` takes. If the model is sharded, every rank must call this."""
    return {name: gather(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if tensor.requires_grad}


def save_adapter(model: "PeftModel", weights: dict[str, torch.Tensor], base_fingerprint: str, folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    fix_weight_permissions(folder)
    (folder / "README.md").unlink(missing_ok=True)  # peft writes a blank form.
    base = Path(model.peft_config["default"].base_model_name_or_path or "")
    relative = os.path.relpath(base, folder.resolve()) if base.is_absolute() else None
    write_record(folder / _RECORD_FILE, FORMAT_VERSION, {"base_weights": base_fingerprint, "base_from_here": relative})


def merged_weights(model: "PeftModel", tensors: Mapping[str, torch.Tensor]) -> LazyWeights:
    """The weights that `merge_and_unload` would give, each summed in float32 when it is asked for.

    `tensors` is the state dict of `without_wrapper(model)`, which is left as it is.
    """
    lora = model.peft_config["default"]

    def add_update(layer: str) -> torch.Tensor:
        down, up = (gather(tensors[f"{layer}.{name}.default.weight"]) for name in ("lora_A", "lora_B"))
        weight = gather(tensors[f"{layer}.base_layer.weight"]).to(down.device)
        return (up @ down).mul_(lora.lora_alpha / lora.r).add_(weight)

    def replace_rows(layer: str) -> torch.Tensor:
        rows = gather(tensors[f"{layer}.trainable_tokens_delta.default"])
        table = gather(tensors[f"{layer}.base_layer.weight"]).to("cpu", torch.float32, copy=True)
        table[trained_tokens(lora.to_dict())] = rows.cpu()
        return table

    weights = {}
    for name, tensor in tensors.items():
        if any(word in name for word in (".lora_", ".trainable_tokens_", ".original_module.")):
            continue
        weight, layer = LazyTensor.of(tensor), name.removesuffix(".base_layer.weight")
        if layer != name:
            weight = weight._replace(load=partial(replace_rows if "token_adapter" in layer else add_update, layer))
        weights[re.sub(r"\.(base_layer|token_adapter|modules_to_save\.default)", "", name)] = weight
    return weights


def read_adapter_config(source: str, hub_options: HubOptions = NO_OPTIONS) -> JsonDict | None:
    """None if the source is no adapter."""
    return read_json(source, "adapter_config.json", hub_options)


def trained_tokens(adapter_config: JsonDict) -> list[int]:
    """The ids whose rows of the embedding and the head are part of an adapter."""
    ids = adapter_config.get("trainable_token_indices") or []
    return next(iter(ids.values())) if isinstance(ids, dict) else ids


def base_of(source: str, hub_options: HubOptions = NO_OPTIONS) -> str | None:
    """The model that an adapter was trained on, also if the two have moved together; None if it is no adapter."""
    if not (adapter := read_adapter_config(source, hub_options)):
        return None
    base = adapter["base_model_name_or_path"] or ""
    if base and not base.startswith(("/", "..")):
        return base
    relative = _read_record(source, hub_options).get("base_from_here")
    # A base that was written beside the adapter goes with every copy of the run's folder.
    locations = (relative, base) if relative == f"../{BASE_FOLDER}" else (base, relative)
    for location in filter(None, locations):
        if (path := Path(source, hub_options.get("subfolder") or "", location)).is_dir():
            return str(path)
    raise UsageError(
        f"{source} is an adapter for the model {base!r}, which is not there. "
        "Give its place as base_model_name_or_path in adapter_config.json."
    )


def require_own_base(base: PreTrainedModel, source: str, hub_options: HubOptions = NO_OPTIONS) -> None:
    trained_on = _read_record(source, hub_options).get("base_weights")
    # Other types round the weights otherwise, and offloaded ones cannot be read.
    comparable = all(one.dtype in (torch.float32, torch.bfloat16) and not one.is_meta for one in base.parameters())
    if trained_on and comparable and trained_on != weights_fingerprint(base):
        raise UsageError(
            f"{base.name_or_path} has other weights than when the adapter {source} was trained on it. "
            f"Restore them or, to merge the two all the same, delete the adapter's {_RECORD_FILE}."
        )


def attach_adapter(base: PreTrainedModel, source: str, hub_options: HubOptions = NO_OPTIONS) -> "PeftModel":
    from peft import PeftModel

    require_own_base(base, source, hub_options)
    model = PeftModel.from_pretrained(base, source, **hub_options)
    _read_weights(model, source, hub_options)
    return model


def load_adapter(model: "PeftModel", source: str) -> None:
    """Set the weights of a model's adapter."""
    from peft import set_peft_model_state_dict

    _read_record(source, {})  # It refuses a newer format.
    set_peft_model_state_dict(model, _read_weights(model, source, {}))


def adapter_tensors(model: "PeftModel", source: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor of the model's adapter, with the stored one. Unlike peft's loading, this suits a sharded model."""
    from peft import get_peft_model_state_dict

    _read_record(source, {})
    stored = _read_weights(model, source, {})
    own = get_peft_model_state_dict(model, model.state_dict(), save_embedding_layers=False)
    return [(tensor, stored[name]) for name, tensor in own.items()]


def _read_weights(model: "PeftModel", source: str, hub_options: HubOptions) -> dict[str, torch.Tensor]:
    """The stored tensors, if none is missing; peft would leave those as they started."""
    from peft import get_peft_model_state_dict, load_peft_weights

    weights = load_peft_weights(source, device="cpu", **hub_options)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    if error := tensor_mismatch(source, expected.keys() - weights.keys(), (), ()):
        raise error
    return weights


def _read_record(source: str, hub_options: HubOptions) -> JsonDict:
    """Empty for an adapter that peft saved alone."""
    path = find_file(source, _RECORD_FILE, hub_options)
    return read_record(path, FORMAT_VERSION) if path else {}
