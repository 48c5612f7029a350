"""The model under a LoRA adapter: the record that an adapter keeps of it, and finding it again.

An adapter that was trained on 4-bit weights corrects those, and is wrong on the originals. Its base is their
dequantised copy or, where that is missing, the originals once they are rounded in the same way.
"""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from hf_plm.errors import UsageError
from hf_plm.formats import ROUNDING_KEY, unrecorded_rounding
from hf_plm.hub import NO_OPTIONS, HubOptions, find_file, read_json
from hf_plm.models.weights import weights_fingerprint
from hf_plm.run_folder import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FOLDER,
    ADAPTER_RECORD_FILE,
    BASE_FOLDERS,
)
from hf_plm.storage import JsonDict, read_record, write_record

FORMAT_VERSION = 1


class Base(NamedTuple):
    source: str  # a folder or a Hub name
    fingerprint: str | None  # None for an adapter that peft saved alone
    rounding: str | None = None  # If the adapter was trained on these weights in 4 bits: the precision of that run.


def adapter_record(run: Path, base: Base, original: Base | None) -> JsonDict:
    """For the adapters of a run. If they are trained in 4 bits, `base` is the dequantised copy of `original`."""

    def entry(one: Base) -> JsonDict:
        is_local = Path(one.source).is_absolute()
        relative = Path(os.path.relpath(one.source, run.resolve() / ADAPTER_FOLDER)).as_posix() if is_local else None
        return {"base_weights": one.fingerprint, "base_from_here": relative}

    if original is None:
        return entry(base) | {ROUNDING_KEY: None}
    name = None if Path(original.source).is_absolute() else original.source
    return entry(base) | {ROUNDING_KEY: entry(original) | {"name": name, "precision": original.rounding}}


def write_adapter_record(record: JsonDict, folder: Path) -> None:
    write_record(folder / ADAPTER_RECORD_FILE, FORMAT_VERSION, record)


def read_adapter_record(source: str, hub_options: HubOptions = NO_OPTIONS) -> JsonDict:
    """Empty for an adapter that peft saved alone."""
    path = find_file(source, ADAPTER_RECORD_FILE, hub_options)
    return read_record(path, FORMAT_VERSION) if path else {}


def without_local_paths(record: JsonDict) -> JsonDict:
    original = record.get(ROUNDING_KEY)
    return record | {"base_from_here": None} | ({ROUNDING_KEY: without_local_paths(original)} if original else {})


def first_fingerprint(adapter: str) -> str | None:
    """That of an adapter's base, before any quantisation."""
    record = read_adapter_record(adapter)
    return (record.get(ROUNDING_KEY) or record).get("base_weights")


def was_trained_in_4_bits(adapter: str) -> bool:
    return bool(read_adapter_record(adapter).get(ROUNDING_KEY) or unrecorded_rounding(adapter))


def find_base(source: str, hub_options: HubOptions = NO_OPTIONS, for_4_bits: bool = False) -> Base | None:
    """The model that an adapter was trained on, also if the two have moved together; None if it is no adapter.

    `for_4_bits` prefers weights that have not been quantised once already.
    """
    if not (adapter := read_json(source, ADAPTER_CONFIG_FILE, hub_options)):
        return None
    name, record = adapter["base_model_name_or_path"] or "", read_adapter_record(source, hub_options)
    entries = [(name, record, unrecorded_rounding(source, hub_options))]
    if original := record.get(ROUNDING_KEY):
        entries.insert(0 if for_4_bits else 1, (original["name"] or "", original, original["precision"]))
    folder = Path(source, hub_options.get("subfolder") or "")
    for own_name, entry, rounding in entries:
        if found := _locate(own_name, entry.get("base_from_here"), folder):
            return Base(found, entry.get("base_weights"), rounding)
    raise UsageError(
        f"{source} is an adapter for the model {name!r}, which is not there. "
        f"Give its place as base_model_name_or_path in {ADAPTER_CONFIG_FILE}."
    )


def _locate(name: str, relative: str | None, adapter: Path) -> str | None:
    if name and not (Path(name).is_absolute() or name.startswith(("/", ".."))):
        return name
    # A base that was written beside the adapter goes with every copy of the run's folder.
    locations = (relative, name) if relative in [f"../{folder}" for folder in BASE_FOLDERS] else (name, relative)
    return next((str(adapter / location) for location in locations if location and (adapter / location).is_dir()), None)


def require_same_weights(model: PreTrainedModel, base: Base, adapter: str) -> None:
    # Other types round the weights otherwise, and offloaded ones cannot be read.
    comparable = all(one.dtype in (torch.float32, torch.bfloat16) and not one.is_meta for one in model.parameters())
    if base.fingerprint and comparable and base.fingerprint != weights_fingerprint(model):
        raise UsageError(
            f"{base.source} has other weights than when the adapter {adapter} was trained on it. Restore them or, "
            f"to merge the two all the same, set base_weights to null in the adapter's {ADAPTER_RECORD_FILE}."
        )
