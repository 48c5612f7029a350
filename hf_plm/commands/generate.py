"""`generate`: answers from Python, and one streamed to the terminal."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

from hf_plm.config import GenerateConfig
from hf_plm.conversation import Conversation
from hf_plm.data.mixes import Ingredient
from hf_plm.data.outcomes import ReadOptions, outcomes, parts_in
from hf_plm.data.shapes import with_blank_answer
from hf_plm.decoding import masked_decode
from hf_plm.errors import DataError, UsageError, require_at_least
from hf_plm.generation.prompts import answer_batch, prompt_batch
from hf_plm.models.masked import is_masked_model, load_masked_model
from hf_plm.processor import PLMProcessor
from hf_plm.tasks.loading import open_model, open_processor
from hf_plm.terminal import inert


def generate(
    model: Any,
    processor: PLMProcessor,
    questions: Sequence[str | Mapping[str, Any]],
    *,
    batch_size: int = 8,
    max_new_tokens: int = 256,
    media_root: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[str]:
    """An answer to each question: a string, or a row in any shape, such as `{"question": …, "image": …}`.

    A row's last answer, if it has one, is left out of its prompt. Answers are greedy unless `options`, which go to
    `model.generate`, say otherwise.
    """
    require_at_least(1, batch_size=batch_size)
    if isinstance(questions, str | Mapping):
        raise UsageError("questions is one question. Put it in a list.")
    prompts = _prompts(questions, media_root)
    batches = (
        prompt_batch(processor, prompts[start : start + batch_size]) for start in range(0, len(prompts), batch_size)
    )
    return [answer for batch in batches for answer in answer_batch(model, processor, batch, max_new_tokens, **options)]


def _prompts(
    questions: Sequence[str | Mapping[str, Any]], media_root: str | os.PathLike[str] | None = None
) -> list[Conversation]:
    rows = [with_blank_answer({"question": one} if isinstance(one, str) else one) for one in questions]
    reading, prompts = ReadOptions(media_root), []
    for outcome in outcomes(parts_in([Ingredient(rows)], reading), reading):
        if isinstance(outcome, DataError):
            raise outcome
        messages = list(outcome[1].messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        prompts.append(outcome[1]._replace(messages=tuple(messages)))
    return prompts


def run(config: GenerateConfig) -> int:
    source, question = config.required("model"), config.required("prompt")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if is_masked_model(source):
        print(inert(_fill_masks(config, source, question, device)))
        return 0
    processor = open_processor(config, for_weights=True)
    row = {name: getattr(config, name) for name in ("image", "video", "start_time", "end_time", "system")}
    (prompt,) = _prompts([{"question": question, **row}])
    try:
        batch = prompt_batch(processor, [prompt._replace(origin="")])  # before the weights load
    except DataError as error:
        if error.cause.startswith("unreadable"):  # Its remedy speaks of rows.
            error.remedy = "Give pictures with --image, and a video with --video."
        raise
    model = open_model(config, processor, dtype="auto" if device == "cuda" else torch.float32).to(device)
    torch.manual_seed(config.seed)
    sampling = {"do_sample": True, "temperature": config.temperature} if config.temperature else {}
    streamer = _InertStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    answer_batch(model, processor, batch, config.max_new_tokens, streamer=streamer, **sampling)
    return 0


class _InertStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(inert(text), stream_end)


def _fill_masks(config: GenerateConfig, source: str, prompt: str, device: str) -> str:
    if config.image or config.video:
        raise UsageError(f"{source} is a masked language model, and takes no pictures. Leave them out.")
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    if tokenizer.mask_token_id not in ids:
        raise UsageError(f"The prompt has no {tokenizer.mask_token}. Write one for each token to fill in.")
    model = load_masked_model(source).to(device)
    filled = masked_decode(
        model, ids.to(device), tokenizer, num_steps=config.steps, temperature=config.temperature, seed=config.seed
    )
    text: str = tokenizer.decode(filled[0], skip_special_tokens=True)
    # A tokenizer of single letters puts spaces between them, which a sequence typed without any does not want.
    return text if " " in prompt else text.replace(" ", "")
