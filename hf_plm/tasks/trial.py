"""The rows of `--data random`."""

from typing import Any

import numpy as np

from hf_plm.config import BatchConfig
from hf_plm.conversation import IGNORE_INDEX, Media
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, store_visuals
from hf_plm.processor.visuals import Visual
from hf_plm.tasks.base import batch_limits


def worst_case_examples(config: BatchConfig, processor: PLMProcessor) -> list[Example]:
    """Random examples that fill a microbatch to its limits, with as many tiles as fit and loss on all their text."""
    limits = batch_limits(config, processor.max_length)
    tokens = limits["max_tokens"] or limits["max_rows"] * processor.max_length
    length = min(processor.max_length, tokens)
    lengths = [length] * (tokens // length) + ([tokens % length] if config.packing and tokens % length > 1 else [])
    random = np.random.default_rng(0)
    tiles_left = config.max_batch_tiles or tokens
    examples: list[Example] = []
    for length in lengths[: limits["max_rows"]]:
        tiles = min(max(length - 16, 0) // processor.tokens_per_tile, tiles_left)
        tiles_left -= tiles
        visuals = [Visual(Media("image", data=_noise_picture(random)), (32, 32))] * tiles
        text = random.integers(processor.tokenizer.vocab_size, size=length - tiles * processor.tokens_per_tile).tolist()
        stored = store_visuals(visuals, "random data", processor.stamp)
        ids = [processor.tokenizer.image_token_id] * tiles + text
        examples.append({"input_ids": ids, "labels": [IGNORE_INDEX] * tiles + text, "pixel_values": stored})
    return examples


def random_pictures(count: int, classes: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    return [
        {"image": _noise_picture(random), "label": int(random.integers(classes)), "row": row + 1}
        for row in range(count)
    ]


def random_sequences(count: int, length: int, vocabulary_size: int) -> list[dict[str, Any]]:
    rows = np.random.default_rng(0).integers(vocabulary_size, size=(count, length))
    return [{"input_ids": ids, "origin": "random data"} for ids in rows]


def _noise_picture(random: np.random.Generator) -> bytes:
    """A 32 × 32 picture file."""
    return b"P6 32 32 255\n" + random.bytes(32 * 32 * 3)
