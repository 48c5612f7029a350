"""The model, processor and data that a config names."""

from pathlib import Path
from typing import Any

from hf_plm.config import DataConfig, ModelConfig, SkippingConfig
from hf_plm.data.mixtures import Ingredient
from hf_plm.data.prepare import Prepared, load_examples
from hf_plm.data.read import ReadOptions
from hf_plm.hub import find_file
from hf_plm.processor import PLMProcessor
from hf_plm.tokenizer import PLMTokenizer


def open_tokenizer(source: str) -> PLMTokenizer:
    if not Path(source).is_file():
        find_file(source, "tokenizer.json")  # Its errors are plainer than those of transformers.
    return PLMTokenizer.from_pretrained(source)


def open_processor(config: ModelConfig) -> PLMProcessor:
    """Needs no weights."""
    config.require("model")
    assert config.model
    settings = config.processor_settings()
    if config.tokenizer:
        settings["tokenizer"] = open_tokenizer(config.tokenizer)
    if config.vision_model:
        from hf_plm.models.compose import compose_processor

        return compose_processor(config.model, config.vision_model, **settings)
    return PLMProcessor.from_pretrained(config.model, **settings)


def open_model(config: ModelConfig, processor: PLMProcessor, seed: int = 0, **options: Any) -> Any:
    from hf_plm.models.compose import compose_model
    from hf_plm.models.load import check_pair, load_model

    assert config.model
    if config.vision_model:
        return compose_model(
            config.model, config.vision_model, seed=seed, tokenizer=processor.tokenizer, **processor.settings
        )[0]
    model = load_model(config.model, pooling_ratio=processor.pooling_ratio, **options)
    check_pair(model, processor)
    return model


def read_options(config: DataConfig, ingredient: Ingredient | None = None) -> ReadOptions:
    media_root = (ingredient and ingredient.media_root) or config.media_root
    return ReadOptions(media_root, config.columns, config.split, config.allow_urls)


def open_examples(
    config: SkippingConfig, ingredient: Ingredient, processor: PLMProcessor, rejects: Path | None, quiet: bool = False
) -> Prepared:
    skip = config.on_error == "skip"
    return load_examples(
        ingredient.source, processor, read_options(config, ingredient), config.num_proc, skip, rejects, quiet
    )
