"""Random rows, for a run that only shows whether its settings fit."""

import numpy as np

from hf_plm.batching.budget import BatchBudget
from hf_plm.conversation import IGNORE_INDEX, Media
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.processor.visuals import Visual
from hf_plm.tasks.base import noise_picture
from hf_plm.tasks.conversation.memory import MIN_TEXT_TOKENS


def worst_case_examples(budget: BatchBudget, processor: PLMProcessor) -> list[Example]:
    """Random examples that fill a microbatch to its limits, with as many tiles as fit and loss on all their text."""
    tokens = budget.max_tokens or (budget.max_rows or 1) * processor.max_length
    longest = min(processor.max_length, tokens)
    lengths = [longest] * (tokens // longest)
    if budget.packing and tokens % longest > 1:
        lengths.append(tokens % longest)
    random = np.random.default_rng(0)
    tiles_left = budget.max_batch_tiles or tokens
    examples = []
    for length in lengths[: budget.max_rows]:
        tiles = min(max(length - MIN_TEXT_TOKENS, 0) // processor.tokens_per_tile, tiles_left)
        tiles_left -= tiles
        visuals = [Visual(Media("image", data=noise_picture(random)), (32, 32)) for _ in range(tiles)]
        text = random.integers(processor.tokenizer.vocab_size, size=length - tiles * processor.tokens_per_tile).tolist()
        ids, labels = [processor.tokenizer.image_token_id] * tiles + text, [IGNORE_INDEX] * tiles + text
        examples.append(Example(ids, labels, visuals, length, "random data", processor.fingerprint))
    return examples
