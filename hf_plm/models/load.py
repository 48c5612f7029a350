"""Opening a model: in transformers' layout or its makers', sharded, or as a LoRA adapter."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from hf_plm.errors import UsageError, quoted
from hf_plm.families.family import ModelFamily
from hf_plm.formats import model_as_trained
from hf_plm.hub import HubOptions, hub_options_in, read_json, without_hub_options
from hf_plm.log import get_logger
from hf_plm.models.adapters import attach_adapter
from hf_plm.models.bases import Base, find_base, require_same_weights
from hf_plm.models.devices import dtype_of
from hf_plm.models.families import FAMILIES, family_named, family_of
from hf_plm.models.quantization import quantizable_layers, require_bitsandbytes, rounded_weight
from hf_plm.models.sharded import is_sharded_checkpoint, read_sharded_weights
from hf_plm.models.weights import load_strictly, require_plain_model
from hf_plm.processor.folder import unsupported
from hf_plm.run_folder import require_finished
from hf_plm.storage import JsonDict, PathLike, expand_user

logger = get_logger(__name__)


def load_model(
    source: PathLike,
    *,
    dtype: torch.dtype | str = torch.float32,
    pooling_ratio: int | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a PLM or a SmolVLM: a model, Meta's checkpoint, a sharded one, or a LoRA adapter merged into its base.

    Args:
        source (`str` or `os.PathLike`): A folder or a Hub name.
        dtype (`torch.dtype` or `str`, *optional*, defaults to `torch.float32`):
            `"auto"` keeps the checkpoint's, which for an adapter is float32. In bf16, small updates vanish.
        pooling_ratio (`int`, *optional*): In place of a PLM's own. Its pooling has no weights, so it may change.
        **options: Passed to `from_pretrained`.

    Returns:
        `PreTrainedModel`: transformers' own class for it.

    Raises:
        `UsageError`: If a tensor is missing, extra or of the wrong shape.

    Example:

    ```python
    >>> model = load_model("facebook/Perception-LM-1B", dtype="auto")
    ```
    """
    model = load_stored(model_as_trained(expand_user(source)), dtype=dtype, pooling_ratio=pooling_ratio, **options)
    if pooling_ratio not in (None, own := family_of(model).processor_settings(model.config)["pooling_ratio"]):
        raise UsageError(f"pooling_ratio is {pooling_ratio}, and the weights of {source} need {own}. Leave it out.")
    return model


def load_stored(
    source: str, *, dtype: torch.dtype | str, pooling_ratio: int | None = None, **options: Any
) -> PreTrainedModel:
    """The weights at that very place, as an adapter or a run that began on them needs them."""
    hub_options = hub_options_in(options)
    if family := _family_in(source, hub_options):
        overrides, folder = family.config_overrides(pooling_ratio), Path(source, options.get("subfolder") or "")
        if is_sharded_checkpoint(folder):
            return _load_sharded(family, folder, dtype, overrides, options)
        return load_strictly(family.model_class, source, dtype=dtype, **options | overrides)
    if base := find_base(source, hub_options):
        processor = read_json(source, "processor_config.json", hub_options) or {}
        options = {name: value for name, value in options.items() if name not in ("subfolder", "revision")}
        options["pooling_ratio"] = pooling_ratio or processor.get("pooling_ratio")
        model = load_base(base, source, torch.float32 if dtype == "auto" else dtype, **options)
        own_dtype = model.dtype
        model = attach_adapter(model, source, hub_options).merge_and_unload().requires_grad_()
        family_of(model).projector.to(own_dtype)
        return model
    for family in FAMILIES:
        if family.native_config(source, hub_options):
            config, weights = family.native_weights(source, hub_options)
            config.update(family.config_overrides(pooling_ratio))
            options = without_hub_options(options)
            model = family.model_class.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, **options)
            model.config.name_or_path = model.name_or_path = source
            return model
    require_finished(source)
    raise no_model_in(source)


def load_base(base: Base, adapter: str, dtype: torch.dtype | str, **options: Any) -> PreTrainedModel:
    """The weights that the adapter was trained on."""
    model = load_stored(base.source, dtype=dtype, **options)
    require_same_weights(model, base, adapter)
    if base.rounding:
        require_bitsandbytes(f"{adapter} was trained on 4-bit weights, and so")
        # They were quantised in the dtype that they are stored in. Loaded so, they stay in their files.
        stored = load_stored(base.source, dtype="auto", **hub_options_in(options))
        for name, layer in quantizable_layers(stored).items():
            weight = model.get_submodule(name).weight
            rounded = rounded_weight(layer, weight.device, dtype_of(base.rounding))
            weight.data = rounded.to(weight.device, rounded.dtype if dtype == "auto" else weight.dtype)
    return model


def _load_sharded(
    family: type[ModelFamily], folder: Path, dtype: torch.dtype | str, overrides: JsonDict, options: JsonDict
) -> PreTrainedModel:
    config = family.model_class.config_class.from_pretrained(folder)
    config.update(overrides)
    options = without_hub_options(options)
    weights = read_sharded_weights(folder, dtype if isinstance(dtype, torch.dtype) else torch.float32)
    model = load_strictly(family.model_class, str(folder), weights=weights, config=config, dtype=dtype, **options)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    model.config.name_or_path = model.name_or_path = str(folder)
    return model


def load_config(source: str) -> PreTrainedConfig | None:
    """The config of the model that `load_model` would open, without any weights; None if there is no model."""
    if family := _family_in(source, {}):
        return family.model_class.config_class.from_pretrained(source)
    if base := find_base(source):
        return load_config(base.source)
    return next(filter(None, (family.native_config(source, {}) for family in FAMILIES)), None)


def no_model_in(source: str) -> UsageError:
    return UsageError(f"{source} holds no model: no config.json, adapter_config.json or params.json. Check the folder.")


def _family_in(source: str, hub_options: HubOptions) -> type[ModelFamily] | None:
    """None if the source has no config of its own."""
    if (config := read_json(source, "config.json", hub_options)) is None:
        return None
    if not (family := family_named(config.get("model_type"))):
        raise unsupported(source, config.get("model_type"))
    inner = (config.get("text_config") or {}).get("model_type")
    if inner and family.language_models and inner not in family.language_models:
        raise UsageError(
            f"The language model of {source} is a {quoted(inner)}, and a {family.image_layout.name} is supported only "
            f"with {' or '.join(family.language_models)}. Use another model."
        )
    require_plain_model(source, hub_options)
    return family
