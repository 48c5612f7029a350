"""Batches of prompts, and the model's answers to them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.conversation import Conversation
from hf_plm.errors import DataError, require_at_least
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, Row


class Prompt(NamedTuple):
    """Tokens up to where an answer starts, and their pixels."""

    input_ids: torch.Tensor  # [length]
    tiles: torch.Tensor  # uint8 [tiles, 3, S, S]


class Question(NamedTuple):
    """The last question of an example."""

    row: int  # the example's index among those given
    origin: str
    text: str  # the prompt without its image tokens
    prompt: Prompt
    answers: list[str]  # those that are accepted


def encode_prompts(processor: PLMProcessor, conversations: Sequence[Conversation]) -> list[Prompt]:
    """Prompts for conversations that end on a question."""
    encoder, prompts = processor.encoder(), []
    for conversation in conversations:
        example = encoder.encode(conversation, as_prompt=True)
        try:
            if not 0 < example.length < processor.max_length:
                raise DataError(
                    f"the prompt has {example.length} tokens, and must have from 1 to {processor.max_length - 1}",
                    "Raise max_length, or lower max_tiles or max_frames.",
                    cause="too long",
                )
            tiles = processor.load_tiles(example.visuals)
        except DataError as error:
            raise error.at(conversation.origin) from None
        ids, _ = processor.unfold(example)
        prompts.append(Prompt(torch.from_numpy(ids), tiles))
    return prompts


def last_questions(processor: PLMProcessor, rows: Sequence[Row]) -> list[Question]:
    """Prepared examples, each cut before its last answer.

    Rows whose media cannot be loaded are left out: taking their loss, which comes first, has reported them.
    """
    tokenizer = processor.tokenizer
    layout, questions = tokenizer.layout(processor.conversation_format), []
    for index, row in enumerate(rows):
        example = Example.from_row(row)
        ids, labels = processor.unfold(example)
        prompt_ids, answer_ids = layout.last_answer(ids.tolist(), labels.tolist())
        num_tiles = prompt_ids.count(tokenizer.image_token_id) // processor.tokens_per_tile
        try:
            prompt = Prompt(torch.tensor(prompt_ids), processor.load_tiles(example.visuals)[:num_tiles])
        except DataError:
            continue
        answer = tokenizer.decode(answer_ids, skip_special_tokens=True).removeprefix(layout.answer_lead).strip()
        text = tokenizer.decode([token for token in prompt_ids if token != tokenizer.image_token_id])
        questions.append(Question(index, example.origin, text, prompt, list(example.answers) or [answer]))
    return questions


def generate_answers(
    model: PerceptionLMForConditionalGeneration,
    processor: PLMProcessor,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    **options: object,
) -> list[str]:
    """Answer the prompts as one batch: greedily, unless `options` for `model.generate` say otherwise."""
    require_at_least(1, max_new_tokens=max_new_tokens)
    if not prompts:
        return []
    tokenizer = processor.tokenizer

    def pad_left(rows: list[torch.Tensor], value: int) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left").to(model.device)

    inputs = {
        "input_ids": pad_left([prompt.input_ids for prompt in prompts], tokenizer.pad_token_id),
        "attention_mask": pad_left([torch.ones_like(prompt.input_ids) for prompt in prompts], 0),
    }
    tiles = torch.cat([prompt.tiles for prompt in prompts])
    if len(tiles):
        inputs["pixel_values"] = processor.normalize(tiles.to(model.device)).to(model.dtype).unsqueeze(0)
    stops = processor.stop_tokens
    is_caption = processor.conversation_format == "warmup"
    if is_caption:  # A caption ends with its line.
        stops = stops + [index for index, piece in enumerate(tokenizer.vocabulary.pieces) if b"\n" in piece]
    defaults = {"do_sample": False, "use_cache": True, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    was_training = model.training
    try:
        output = model.eval().generate(**inputs, max_new_tokens=max_new_tokens, **defaults | options)
    finally:
        model.train(was_training)
    answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [answer.partition("\n")[0] for answer in answers] if is_caption else answers
