"""Greedy answers to conversations that end on a question."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.conversation import Conversation
from hf_plm.errors import DataError, require_at_least
from hf_plm.processor import PLMProcessor
from hf_plm.processor.encoder import Encoder
from hf_plm.processor.example import Example


class Prompt(NamedTuple):
    row: int
    origin: str
    text: str
    answers: list[str]


def prompt_batch(processor: PLMProcessor, prompts: Sequence[Conversation]) -> dict[str, torch.Tensor]:
    """`generate`'s arguments: ids padded on the left, and the uint8 tiles of all rows in one run."""
    encoder, rows, tiles = Encoder(processor), [], []
    for prompt in prompts:
        example = encoder.example(prompt, as_prompt=True)
        try:
            if not 0 < example["length"] < processor.max_length:
                raise DataError(
                    f"the prompt has {example['length']} tokens, and must have from 1 to {processor.max_length - 1}",
                    "Raise max_length, or lower max_tiles or max_frames.",
                    cause="too long",
                )
            ids, _, visuals = processor.unfold(example)
            tiles.append(processor.load_tiles(visuals))
        except DataError as error:
            raise error.at(prompt.origin) from None
        rows.append(torch.from_numpy(ids))
    return _stacked(processor, rows, tiles)


def last_prompts(processor: PLMProcessor, examples: Sequence[Example]) -> tuple[dict[str, torch.Tensor], list[Prompt]]:
    """Prepared examples up to their last answers, as a `prompt_batch`, and what those answers should be.

    Rows whose media cannot be loaded are left out: taking their loss, which comes first, has reported them.
    """
    tokenizer, layout = processor.tokenizer, Encoder(processor).layout
    rows, tiles, prompts = [], [], []
    for index, example in enumerate(examples):
        ids, labels, visuals = processor.unfold(example)
        asked, answer = layout.last_answer(ids.tolist(), labels.tolist())
        asked_tiles = asked.count(tokenizer.image_token_id) // processor.tokens_per_tile
        try:
            tiles.append(processor.load_tiles(visuals)[:asked_tiles])
        except DataError:
            continue
        rows.append(torch.tensor(asked))
        expected = tokenizer.decode(answer, skip_special_tokens=True).removeprefix(layout.answer_lead).strip()
        text = tokenizer.decode([token for token in asked if token != tokenizer.image_token_id])
        answers = json.loads(example["answers"] or "[]") or [expected]
        prompts.append(Prompt(index, example["pixel_values"]["origin"], text, answers))
    return _stacked(processor, rows, tiles) if rows else {}, prompts


def _stacked(processor: PLMProcessor, rows: list[torch.Tensor], tiles: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    def padded(values: list[torch.Tensor], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=filler, padding_side="left")

    batch = {
        "input_ids": padded(rows, processor.tokenizer.pad_token_id),
        "attention_mask": padded([torch.ones_like(row) for row in rows], 0),
    }
    return batch | ({"pixel_values": torch.cat(tiles).unsqueeze(0)} if any(map(len, tiles)) else {})


def answer_batch(
    model: PerceptionLMForConditionalGeneration,
    processor: PLMProcessor,
    batch: dict[str, torch.Tensor],
    max_new_tokens: int,
    **options: Any,
) -> list[str]:
    """Greedy answers to a `prompt_batch`, unless `options` for `model.generate` say otherwise."""
    require_at_least(1, max_new_tokens=max_new_tokens)
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    if "pixel_values" in batch:
        batch["pixel_values"] = processor.normalize(batch["pixel_values"]).to(model.dtype)
    tokenizer, stops = processor.tokenizer, processor.stop_tokens
    captions = processor.conversation_format == "warmup"
    if captions:  # A caption ends with its line.
        stops = stops + [index for index, piece in enumerate(tokenizer.vocabulary.pieces) if b"\n" in piece]
    defaults = {"do_sample": False, "use_cache": True, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    was_training = model.training
    try:
        output = model.eval().generate(**batch, max_new_tokens=max_new_tokens, **defaults | options)
    finally:
        model.train(was_training)
    answers = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return [answer.partition("\n")[0] for answer in answers] if captions else answers
