"""Opening stored weights, strictly and without running a folder's code, and their fingerprint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.utils import logging

from hf_plm.errors import UsageError, quoted, tensor_mismatch
from hf_plm.hub import (
    NO_OPTIONS,
    HubOptions,
    cache_only_in_outage,
    find_file,
    hub_options_in,
    read_json,
)
from hf_plm.model_config import keep_older_rotary_keys
from hf_plm.run_folder import ADAPTER_CONFIG_FILE
from hf_plm.storage import JsonDict

_VALUES_PER_TENSOR = 64

# With these, peft imports a module, opens a tokenizer on the file's terms, or opens further adapters.
_ADAPTER_KEYS = ("megatron_config", "tokenizer_kwargs", "adapters")


def require_plain_model(source: str, hub_options: HubOptions = NO_OPTIONS) -> None:
    """Call this before a model is built from the source's config, even without weights."""
    _require_plain_config(source, hub_options)
    # transformers also loads an adapter that lies beside a model. On the Hub, it then takes that adapter's base.
    adapter = _plain_adapter_config(source, hub_options)
    if adapter and not Path(source, "config.json").exists() and (base := adapter.get("base_model_name_or_path")):
        _require_plain_config(base, hub_options)


def plain_adapter_folder(source: str, hub_options: HubOptions = NO_OPTIONS) -> str:
    """The local folder to give to peft, which would ask the Hub about an adapter even if it is cached."""
    _plain_adapter_config(source, hub_options)
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if weights := find_file(source, name, hub_options):
            return str(weights.parent)
    raise UsageError(f"{source} has no adapter_model.safetensors. Copy the whole adapter again.")


def _plain_adapter_config(source: str, hub_options: HubOptions) -> JsonDict:
    adapter = read_json(source, ADAPTER_CONFIG_FILE, hub_options) or {}
    for key in _ADAPTER_KEYS:
        if adapter.get(key):
            raise _refusal(f"The adapter_config.json of {source}", key, adapter[key], "Use a plain LoRA adapter.")
    return adapter


def _require_plain_config(source: str, hub_options: HubOptions) -> None:
    if read_json(source, "config.json", hub_options) is None:
        return
    # As transformers reads it, because config.json may name another file to be read in its place.
    config, _ = PreTrainedConfig.get_config_dict(source, **hub_options)
    place = f"The config.json of {source}"
    for section in _sections(config):
        # For a type that transformers has, its own code is used, and auto_map is passed over.
        if section.get("auto_map") and section.get("model_type") not in MODEL_MAPPING_NAMES:
            raise _refusal(place, "auto_map", section["auto_map"], "Use a type of model that transformers has.")
        for key, value in section.items():
            is_kernel = key.endswith(("attn_implementation", "experts_implementation")) and "/" in str(value)
            if is_kernel or (key == "model_args" and isinstance(value, dict) and value.get("checkpoint_path")):
                raise _refusal(place, key, value, f"Remove {key if is_kernel else 'checkpoint_path'} from that file.")


def _sections(config: JsonDict) -> Iterator[JsonDict]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _refusal(place: str, key: str, value: object, remedy: str) -> UsageError:
    return UsageError(
        f"{place} sets {key} to {quoted(value)}, which would load code or a pickle. "
        f"Opening a model never runs its code. {remedy}"
    )


WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which transformers looks for them."""


def load_strictly(
    model_class: Any,
    source: str,
    optional: tuple[str, ...] | None = None,
    weights: dict[str, torch.Tensor] | None = None,
    **options: object,
) -> PreTrainedModel:
    """`from_pretrained`, but a missing or misshapen tensor is an error, where it would be left random.

    Extra tensors are an error too, unless `optional` is given: then they are allowed, and names that hold one of its
    words may be missing or of another shape. `weights` are loaded in place of the source's files.
    """
    hub_options = hub_options_in(options)
    require_plain_model(source, hub_options)
    # transformers takes a failure to fetch one of these files for its absence.
    if hasattr(model_class, "generate"):
        find_file(source, "generation_config.json", hub_options)
    if not options.keys() & {"variant", "use_safetensors"}:
        any(find_file(source, name, hub_options) for name in WEIGHTS_FILES)
    options = {"trust_remote_code": False, **options, **cache_only_in_outage(source, hub_options)}
    if options.get("local_files_only"):  # An Auto class does not pass it on when it looks for an adapter.
        options.setdefault("adapter_kwargs", {"local_files_only": True})
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its table of these tensors would come before our message.
    try:
        model, report = model_class.from_pretrained(
            None if weights else source,
            state_dict=weights,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)

    def needed(name: str) -> bool:
        return not any(word in name for word in optional or ())

    if error := tensor_mismatch(
        source,
        missing=filter(needed, report["missing_keys"]),
        extra=report["unexpected_keys"] if optional is None else (),
        misshapen=[item for item in report["mismatched_keys"] if needed(item[0])],
    ):
        raise error
    keep_older_rotary_keys(model.config)
    return model


def weights_fingerprint(model: torch.nn.Module) -> str:
    """A digest of the shapes and a sample of the values. Checkpoints and adapters store it, so it may not change.

    It leaves out what differs between machines and library versions: the tensors' names, their order and their last
    bits.
    """
    digests = []
    for tensor in model.parameters():
        flat = tensor.detach().flatten()
        sample = flat[:: max(len(flat) // _VALUES_PER_TENSOR, 1)].bfloat16().float().cpu()
        digests.append(xxhash.xxh3_64_digest(repr(tuple(tensor.shape)).encode() + sample.numpy().tobytes()))
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(digests)))
