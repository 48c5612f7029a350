"""`generate`: answers from Python, and one streamed to the terminal."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from transformers import AutoTokenizer, PerceptionLMForConditionalGeneration, TextStreamer

from hf_plm.commands.configs import GenerateConfig
from hf_plm.config.base import required
from hf_plm.conversation import Conversation
from hf_plm.data.files import list_shards
from hf_plm.data.parse import RowParser
from hf_plm.data.sources import DataSource, ReadOptions
from hf_plm.decoding import masked_decode
from hf_plm.errors import DataError, UsageError, escape, require_at_least
from hf_plm.generation.answers import encode_prompts, generate_answers
from hf_plm.models.precision import DTYPES, fast_products, resolve_precision
from hf_plm.processor import PLMProcessor
from hf_plm.rows.findings import Findings, describe_unused
from hf_plm.storage import PathLike
from hf_plm.tasks.loading import load_for_inference, load_processor
from hf_plm.tasks.masked_lm import is_masked_model, load_masked_model
from hf_plm.training.model_setup import require_bitsandbytes

logger = logging.getLogger(__name__)


def generate(
    model: PerceptionLMForConditionalGeneration,
    processor: PLMProcessor,
    questions: Sequence[str | Mapping[str, object]],
    *,
    batch_size: int = 8,
    max_new_tokens: int = 256,
    media_root: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Sequence[str] = (),
    **options: object,
) -> list[str]:
    """Answer questions about text, pictures or videos.

    Args:
        model (`PerceptionLMForConditionalGeneration`): The model, on any device.
        processor (`PLMProcessor`): Its processor.
        questions (`list[str | dict]`):
            Each a string, or a row in any known shape. A row's last answer, if it has one, is left out of its prompt.
        batch_size (`int`, *optional*, defaults to 8): The questions answered at once.
        max_new_tokens (`int`, *optional*, defaults to 256): The longest answer.
        media_root (`str` or `os.PathLike`, *optional*): Where media paths start; by default, the working folder.
        columns (`dict[str, str]`, *optional*): As in `read_conversations`.
        ignore_columns (`list[str]`, *optional*): As in `read_conversations`.
        **options: Passed to `model.generate`. Answers are greedy unless these say otherwise.

    Returns:
        `list[str]`: An answer to each question.

    Example:

    ```python
    >>> name = "facebook/Perception-LM-1B"
    >>> model, processor = load_model(name), PLMProcessor.from_pretrained(name)
    >>> (answer,) = generate(model, processor, [{"question": "What is this?", "image": "a.jpg"}], max_new_tokens=8)
    ```
    """
    require_at_least(1, batch_size=batch_size)
    if isinstance(questions, str | Mapping):
        raise UsageError("questions is one question. Put it in a list.")
    reading = ReadOptions(media_root=media_root, columns=columns, ignore_columns=ignore_columns, for_prompts=True)
    conversations, answers = _parse_questions(questions, reading), []
    for start in range(0, len(conversations), batch_size):
        prompts = encode_prompts(processor, conversations[start : start + batch_size])
        answers += generate_answers(model, processor, prompts, max_new_tokens, **options)
    return answers


def _parse_questions(questions: Sequence[str | Mapping[str, object]], options: ReadOptions) -> list[Conversation]:
    rows = [{"question": one} if isinstance(one, str) else one for one in questions]
    conversations, findings = [], Findings()
    for row in RowParser(options).parse_shards(list_shards([DataSource(rows)], options)):
        if isinstance(row, DataError):
            raise row
        findings.add(row.unused_keys, row.warnings, row.conversation.origin)
        messages = list(row.conversation.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        conversations.append(row.conversation._replace(messages=tuple(messages)))
    for warning in findings.describe_warnings():
        logger.warning("%s", warning)
    if findings.unused_keys:
        logger.warning("%s", describe_unused(findings.unused_keys))
    return conversations


def run(config: GenerateConfig) -> int:
    source, question = required(config.model, "model"), required(config.prompt, "prompt")
    config.warn_of_idle_settings()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if is_masked_model(source):
        print(escape(_fill_masks(config, source, question, device)))
        return 0
    if config.load_in_4bit:
        require_bitsandbytes("load_in_4bit")
    processor = load_processor(config, for_weights=True)
    row = {name: getattr(config, name) for name in ("image", "video", "start_time", "end_time", "system")}
    (conversation,) = _parse_questions([{"question": question, **row}], ReadOptions(for_prompts=True))
    try:
        prompts = encode_prompts(processor, [conversation._replace(origin="")])  # before the weights load
    except DataError as error:
        if error.cause.startswith("unreadable"):  # Its remedy speaks of rows.
            error.remedy = "Give pictures with --image, and a video with --video."
        raise
    dtype = DTYPES[resolve_precision(config.precision)]
    model = load_for_inference(config, processor, device, dtype, config.load_in_4bit)
    torch.manual_seed(config.seed)
    sampling = {"do_sample": True, "temperature": config.temperature} if config.temperature else {}
    streamer = _EscapingStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    with nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype), fast_products(device, dtype):
        generate_answers(model, processor, prompts, config.max_new_tokens, streamer=streamer, **sampling)
    return 0


class _EscapingStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escape(text), stream_end)


def _fill_masks(config: GenerateConfig, source: str, prompt: str, device: torch.device) -> str:
    if config.image or config.video:
        raise UsageError(f"{source} is a masked language model, and takes no pictures. Leave them out.")
    if config.load_in_4bit or config.precision not in ("auto", "fp32"):
        raise UsageError(f"{source} is a masked model, and runs in float32. Leave out precision and load_in_4bit.")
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
