"""The model and processor that a config names.

Model code is imported where it is needed, because `check`, `inspect` and `prepare` mostly do without it.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hf_plm.config.base import required
from hf_plm.config.commands import ChatConfig
from hf_plm.config.shared import ModelConfig
from hf_plm.config.train import EvaluateConfig
from hf_plm.errors import UsageError
from hf_plm.formats import model_as_trained
from hf_plm.hub import find_file
from hf_plm.log import get_logger
from hf_plm.models.devices import dtype_of
from hf_plm.processor import PLMProcessor
from hf_plm.processor.folder import read_settings, require_supported
from hf_plm.storage import JsonDict
from hf_plm.tokenizer import PLMTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from hf_plm.families.family import ModelFamily
    from hf_plm.models.bases import Base

logger = get_logger(__name__)

_DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_processor(config: ModelConfig, for_weights: bool = False) -> PLMProcessor:
    """The processor, checked against the model without loading it. Unless it is `for_weights`, there may be none."""
    source, settings = required(config.model, "model"), config.processor_settings()
    if config.tokenizer:
        settings["tokenizer"] = _load_tokenizer(config.tokenizer)
        _require_same_vocabulary(settings["tokenizer"], source)
    if config.vision_model:
        from hf_plm.models.compose import compose_processor

        return compose_processor(source, config.vision_model, **settings)
    require_supported(source, {})
    processor = PLMProcessor.from_pretrained(source, **settings)
    if for_weights or config.tokenizer or config.tile_size or config.pooling_ratio:
        from hf_plm.models.families import skeleton_of
        from hf_plm.models.load import load_config, no_model_in

        if model_config := load_config(source):
            skeleton_of(model_config, processor.pooling_ratio).require_inputs(processor.image_layout)
        elif for_weights:
            raise no_model_in(source)
    return processor


def processor_for_reports(config: ModelConfig) -> PLMProcessor:
    """The model's processor; with no model, one with PLM's settings."""
    if config.model:
        return load_processor(config)
    if not config.tokenizer:
        logger.warning(
            "With no --model or --tokenizer, %s counts the text, so lengths are a little off.", _DEFAULT_TOKENIZER
        )
    settings: JsonDict = {"conversation_format": "plm_sft", **config.processor_settings()}
    return PLMProcessor(_load_tokenizer(config.tokenizer or _DEFAULT_TOKENIZER), **settings)


def _load_tokenizer(source: str) -> PLMTokenizer:
    if not Path(source).is_file():
        find_file(source, "tokenizer.json")  # Its errors are plainer than those of transformers.
    return PLMTokenizer.from_pretrained(source)


def _require_same_vocabulary(tokenizer: PLMTokenizer, model: str) -> None:
    find_file(model, "tokenizer.json")  # An outage of the Hub must not pass for a model that has none.
    try:
        own = _load_tokenizer(model)
    except UsageError:  # A model that has none is what the setting is for.
        return
    if own.vocabulary.joined_names != tokenizer.vocabulary.joined_names:
        raise UsageError(
            f"{tokenizer.name_or_path} has another vocabulary ({tokenizer.vocab_size:,} tokens) than {model} "
            f"({own.vocab_size:,}), so the tokenizer belongs to another model. Leave it out to use the model's own."
        )


def load_configured(
    config: ModelConfig,
    processor: PLMProcessor,
    *,
    seed: int | None = None,
    base: "Base | None" = None,
) -> "PreTrainedModel":
    """The model for a processor from `load_processor(config, for_weights=True)`. Training gives a `seed`.

    The weights stay mapped from their files, and take no memory of their own. If `config.model` is an adapter, its
    `base` may be loaded in its place.
    """
    from hf_plm.models.compose import join_models
    from hf_plm.models.families import set_stop_tokens
    from hf_plm.models.load import load_base, load_stored

    source = required(config.model, "model")
    if config.vision_model:
        if seed is None:
            logger.warning("The projector between these two models is new: until it is trained, the model cannot see.")
        return join_models(source, config.vision_model, processor, seed or 0, "auto")
    if base:
        model = load_base(base, source, "auto", pooling_ratio=processor.pooling_ratio)
    else:
        model = load_stored(source, pooling_ratio=processor.pooling_ratio, dtype="auto")
    set_stop_tokens(model, processor)
    return model


def load_skeleton(config: ModelConfig) -> tuple["ModelFamily", JsonDict]:
    """The model without weights, and its processor's settings. It needs no file but its `config.json`."""
    from hf_plm.models.compose import composed_config
    from hf_plm.models.families import skeleton_of
    from hf_plm.models.load import load_config, no_model_in

    source = required(config.model, "model")
    if config.vision_model:
        processor = load_processor(config)
        return skeleton_of(composed_config(source, config.vision_model, processor)), processor.settings
    if (model_config := load_config(source)) is None:
        raise no_model_in(source)
    family = skeleton_of(model_config)
    settings = {name: getattr(PLMProcessor, name) for name in ("tile_size", "patch_size", "max_length")}
    settings |= {"model_type": model_config.model_type, **family.processor_settings(model_config)}
    if find_file(source, "processor_config.json") or family.native_config(source, {}):
        settings |= read_settings(source, {})[0]
    return family, settings | config.processor_settings()


def base_to_load(source: str, load_in_4bit: bool) -> "Base | None":
    """That of an adapter, for `load_configured`. Weights that are about to be quantised need no rounding first."""
    from hf_plm.models.bases import find_base

    base = find_base(source, for_4_bits=load_in_4bit)
    return base._replace(rounding=None) if base and load_in_4bit else base


def load_for_inference(
    config: EvaluateConfig | ChatConfig, processor: PLMProcessor, device: torch.device
) -> "PreTrainedModel":
    """The model on the device, held as training holds a frozen one. Run it under `inference`, in that precision."""
    from hf_plm.models.adapters import attach_adapter, merged_adapter, unmerge_adapter
    from hf_plm.models.bases import was_trained_in_4_bits
    from hf_plm.models.placement import ModelSetup
    from hf_plm.models.quantization import require_to_survive_4_bits

    config = replace(config, model=(source := model_as_trained(required(config.model, "model"))))
    dtype, load_in_4bit = dtype_of(config.precision), config.load_in_4bit
    # Only in float32 does an adapter that is merged compute what it did in training.
    stays_merged = dtype == torch.float32 and not load_in_4bit
    base = None if stays_merged else base_to_load(source, load_in_4bit)
    model = load_configured(config, processor, base=base)
    merged = None if stays_merged or base else merged_adapter(source)
    if merged:
        unmerge_adapter(model, merged, dtype)
    if load_in_4bit and not (merged and was_trained_in_4_bits(merged)):  # Taking that out leaves a trace of it.
        require_to_survive_4_bits(model, source)
    if base:
        attach_adapter(model, source)
    ModelSetup(model.requires_grad_(False), device, dtype, keep_originals=False).place(load_in_4bit)
    return model.eval()
