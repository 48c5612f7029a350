"""The model, processor and data that a config names.

Model code is imported where it is needed, because `check`, `inspect` and `prepare` mostly do without it.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_plm.config import DataConfig, ModelConfig, SkippingConfig
from hf_plm.data.mixes import Ingredient, ingredients
from hf_plm.data.outcomes import ReadOptions
from hf_plm.data.prepare import load_examples
from hf_plm.data.read import Rows, read_rows
from hf_plm.data.rejects import Prepared, skips
from hf_plm.errors import UsageError
from hf_plm.hub import find_file
from hf_plm.processor import PLMProcessor
from hf_plm.tokenizer import PLMTokenizer

logger = logging.getLogger(__name__)

_STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_processor(config: ModelConfig, for_weights: bool = False) -> PLMProcessor:
    """The processor, checked against the model without loading it. Unless it is `for_weights`, there may be none."""
    source, settings = config.required("model"), config.processor_settings()
    if config.tokenizer:
        settings["tokenizer"] = _open_tokenizer(config.tokenizer)
        _require_same_vocabulary(settings["tokenizer"], source)
    if config.vision_model:
        from hf_plm.models.compose import compose_processor

        return compose_processor(source, config.vision_model, **settings)
    processor = PLMProcessor.from_pretrained(source, **settings)
    if for_weights or config.tokenizer or config.tile_size:
        from hf_plm.models.load import load_config, no_model_in
        from hf_plm.models.pairing import check_config

        if model_config := load_config(source):
            check_config(model_config, processor)
        elif for_weights:
            raise no_model_in(source)
    return processor


def processor_for_reports(config: ModelConfig) -> PLMProcessor:
    """The model's processor; with no model, one with PLM's settings."""
    if config.model:
        return open_processor(config)
    if not config.tokenizer:
        logger.warning("With no --model or --tokenizer, %s counts the text, so lengths are a little off.", _STAND_IN)
    settings: dict[str, Any] = {"conversation_format": "plm_sft", **config.processor_settings()}
    return PLMProcessor(_open_tokenizer(config.tokenizer or _STAND_IN), **settings)


def _open_tokenizer(source: str) -> PLMTokenizer:
    if not Path(source).is_file():
        find_file(source, "tokenizer.json")  # Its errors are plainer than those of transformers.
    return PLMTokenizer.from_pretrained(source)


def _require_same_vocabulary(tokenizer: PLMTokenizer, model: str) -> None:
    try:
        own = _open_tokenizer(model)
    except UsageError:  # A model that has none is what the setting is for.
        return
    if own.vocabulary.joined_names != tokenizer.vocabulary.joined_names:
        raise UsageError(
            f"{tokenizer.name_or_path} has another vocabulary ({tokenizer.vocab_size:,} tokens) than {model} "
            f"({own.vocab_size:,}), so the tokenizer belongs to another model. Leave it out to use the model's own."
        )


def open_model(config: ModelConfig, processor: PLMProcessor, seed: int | None = None, **options: Any) -> Any:
    """The model for a processor from `open_processor(config, for_weights=True)`. Training gives a `seed`."""
    from hf_plm.models.compose import join_models
    from hf_plm.models.load import load_model
    from hf_plm.models.pairing import set_stops

    if config.vision_model:
        if seed is None:
            logger.warning("The projector between these two models is new: until it is trained, the model cannot see.")
        return join_models(config.required("model"), config.vision_model, processor, seed or 0)
    model = load_model(config.required("model"), pooling_ratio=processor.pooling_ratio, **options)
    set_stops(model, processor)
    return model


def data_sources(config: DataConfig) -> list[Ingredient]:
    """Call this first: it finds a wrong path."""
    return ingredients(config.required("data"), config.datasets_yaml)


def read_options(config: DataConfig) -> ReadOptions:
    return ReadOptions(config.media_root, config.columns, config.split, config.allow_urls)


def rows_for_reports(config: DataConfig, mix: Sequence[Ingredient]) -> Rows:
    """All the rows that can be read, whatever is wrong with the others."""
    return read_rows(mix, replace(read_options(config), past_broken_files=True), skip=True)


def open_examples(
    config: SkippingConfig,
    mix: Sequence[Ingredient],
    processor: PLMProcessor,
    rejects: Path | None,
    quiet: bool = False,
) -> Prepared:
    return load_examples(mix, processor, read_options(config), config.num_proc, skips(config.on_error), rejects, quiet)
