"""A LoRA adapter's folder: peft's files, and a record of the weights that it was trained on."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from hf_plm.errors import UsageError
from hf_plm.hub import NO_OPTIONS, HubOptions, find_file, read_json
from hf_plm.models.weights import tensor_mismatch, weights_fingerprint
from hf_plm.processor import PLMProcessor
from hf_plm.storage import JsonDict, atomic_folder, fix_weight_permissions, read_record, write_record

if TYPE_CHECKING:
    from peft import PeftModel

FORMAT_VERSION = 1
_RECORD_FILE = "plm_adapter.json"


def has_adapter(model: object) -> bool:
    return hasattr(model, "peft_config")


def save_base(model: PreTrainedModel, processor: PLMProcessor, folder: Path) -> None:
    """An adapter names its base, so one that exists only in memory is written out."""
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as partial:
        model.save_pretrained(partial)
        processor.save_pretrained(partial)
        fix_weight_permissions(partial)


def save_adapter(model: "PeftModel", weights: dict[str, torch.Tensor], base_fingerprint: str, folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft writes a blank form.
    base = Path(model.peft_config["default"].base_model_name_or_path or "")
    relative = os.path.relpath(base, folder.resolve()) if base.is_absolute() else None
    write_record(folder / _RECORD_FILE, FORMAT_VERSION, {"base_weights": base_fingerprint, "base_from_here": relative})


def base_of(source: str, hub_options: HubOptions = NO_OPTIONS) -> str | None:
    """The model that an adapter was trained on, also if the two have moved together; None if it is no adapter."""
    if not (adapter := read_json(source, "adapter_config.json", hub_options)):
        return None
    base = adapter["base_model_name_or_path"] or ""
    if base and not base.startswith(("/", "..")):
        return base
    for location in filter(None, (base, _read_record(source, hub_options).get("base_from_here"))):
        if (path := Path(source, hub_options.get("subfolder") or "", location)).is_dir():
            return str(path)
    raise UsageError(
        f"{source} is an adapter for the model {base!r}, which is not there. "
        "Give its place as base_model_name_or_path in adapter_config.json."
    )


def merge_adapter(base: PreTrainedModel, source: str, hub_options: HubOptions = NO_OPTIONS) -> PreTrainedModel:
    """The base model, with the adapter added into its weights."""
    from peft import PeftModel

    trained_on = _read_record(source, hub_options).get("base_weights")
    # Other types round the weights otherwise, and offloaded ones cannot be read.
    comparable = all(one.dtype in (torch.float32, torch.bfloat16) and not one.is_meta for one in base.parameters())
    if trained_on and comparable and trained_on != weights_fingerprint(base):
        raise UsageError(
            f"{base.name_or_path} has other weights than when the adapter {source} was trained on it. "
            f"Restore them or, to merge the two all the same, delete the adapter's {_RECORD_FILE}."
        )
    model = PeftModel.from_pretrained(base, source, **hub_options)
    _read_weights(model, source, hub_options)
    return model.merge_and_unload().requires_grad_()


def load_adapter(model: "PeftModel", source: str) -> None:
    """Set the weights of a model's adapter."""
    from peft import set_peft_model_state_dict

    _read_record(source, {})  # It refuses a newer format.
    set_peft_model_state_dict(model, _read_weights(model, source, {}))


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
