"""`generate`: answers from Python; and from the command line, to one question or to a file of them."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from hf_plm.commands.chat import open_chat
from hf_plm.commands.predict import predict
from hf_plm.config.base import required
from hf_plm.config.commands import GenerateConfig
from hf_plm.config.schema import read_schema
from hf_plm.config.shared import require_classes
from hf_plm.data.conversations import conversations_of
from hf_plm.data.labels import Labels
from hf_plm.decoding import masked_decode
from hf_plm.errors import UsageError, escape, require_at_least
from hf_plm.extras.classifier import Classifier, is_classifier, refuse_language_settings
from hf_plm.extras.labelled_images import unlabelled
from hf_plm.extras.masked_lm import is_masked_model, load_masked_model, load_masked_tokenizer
from hf_plm.generation.engine import Engine
from hf_plm.generation.sampling import Completion, Sampling
from hf_plm.log import get_logger, say
from hf_plm.models.devices import default_device, dtype_of, inference
from hf_plm.models.families import family_of
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, is_example
from hf_plm.processor.folder import task_defaults_in
from hf_plm.processor.in_memory import as_file
from hf_plm.processor.processor import own_processor
from hf_plm.ranks import ParallelLayout
from hf_plm.reports.console import print_details
from hf_plm.rows.prompts import question_about
from hf_plm.sources.options import ReadOptions
from hf_plm.storage import PathLike

logger = get_logger(__name__)


def generate(
    model: nn.Module,
    processor: PLMProcessor,
    questions: Sequence[Any],
    *,
    batch_size: int = 8,
    max_new_tokens: int | None = None,
    media_root: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Sequence[str] = (),
    box_format: str = "xywh",
    prompt: str | None = None,
    system: str | None = None,
    json_schema: PathLike | Mapping[str, Any] | type[BaseModel] | None = None,
    classes: Sequence[str] = (),
    likelihood: bool = True,
    share_prefix: bool = True,
    max_tokens: int | None = None,
    compile: bool = False,
    seed: int | None = None,
    return_details: bool = False,
    **options: object,
) -> list[str] | list[Completion]:
    """Answer questions about text, images or videos.

    Args:
        model (`PreTrainedModel`): The model, on any device, with or without peft's wrapper.
        processor (`PLMProcessor`): Its processor.
        questions (`list` or `Dataset`):
            Each a string, a list of messages, a row in any known format or a prepared example. A row's last answer, if
            it has one, is left out of its prompt. A bare list of messages is one question.
        batch_size (`int`, *optional*, defaults to 8): The most questions answered at once.
        max_new_tokens (`int`, *optional*):
            The longest answer; by default, 256, or room for the longest one that the model was trained on.
        media_root (`str` or `os.PathLike`, *optional*): Where media paths start; by default, the working folder.
        columns (`dict[str, str]`, *optional*): As in `read_conversations`.
        ignore_columns (`list[str]`, *optional*): As in `read_conversations`.
        box_format (`str`, *optional*, defaults to `"xywh"`): As in `read_conversations`.
        prompt (`str`, *optional*): The question for rows that have none; by default, that of all the training rows.
        system (`str`, *optional*): As in `read_conversations`.
        json_schema (`str`, `os.PathLike`, `dict` or a pydantic model, *optional*):
            A JSON schema, or its file. Every answer that `max_new_tokens` does not cut off is valid under it.
        classes (`list[str]`, *optional*):
            Those to choose among, for rows that have a class or no answer; by default, those of the training rows.
        likelihood (`bool`, *optional*, defaults to `True`):
            Answer a row that has classes or options with the likeliest of them, unless it asks for reasoning.
        share_prefix (`bool`, *optional*, defaults to `True`):
            Bring the questions about an image together, so that it is computed once. The answers are the same.
        max_tokens (`int`, *optional*): The most prompt tokens in one pass; by default, the processor's `max_length`.
        compile (`bool`, *optional*, defaults to `False`): Compile the step that decodes a token.
        seed (`int`, *optional*): Decides what is sampled; by default, it is drawn from torch's global generator.
        return_details (`bool`, *optional*, defaults to `False`): Return a `Completion` in place of each string.
        **options:
            Those of `model.generate`. Answers are greedy unless `do_sample` is set. Any option but that, `temperature`,
            `top_k` and `top_p` sends the questions to `model.generate`, one at a time.

    Returns:
        `list[str]` or `list[Completion]`: An answer to each question.

    Example:

    ```python
    >>> name = "facebook/Perception-LM-1B"
    >>> model, processor = load_model(name), PLMProcessor.from_pretrained(name)
    >>> (answer,) = generate(model, processor, [{"question": "What is this?", "image": "a.jpg"}], max_new_tokens=8)
    ```
    """
    require_at_least(1, max_tokens=max_tokens)
    require_at_least(0, seed=seed)
    if isinstance(questions, str | Mapping):
        raise UsageError("questions is one question. Put it in a list.")
    require_classes(classes)
    family_of(model).require_tokens_of(own_processor(processor, "generate").image_layout)
    if max_new_tokens is None:
        max_new_tokens = processor.task_defaults.max_new_tokens
    sampling = Sampling.from_options(
        model, max_new_tokens, batch_size, options, None if json_schema is None else read_schema(json_schema)
    )
    reading = ReadOptions(
        media_root=media_root,
        columns=columns,
        ignore_columns=ignore_columns,
        box_format=box_format,
        prompt=prompt,
        system=system,
        for_prompts=True,
    ).asking_as(processor.task_defaults)
    prompts: list[Any] = _prompts(processor, questions, reading)
    if seed is None:
        seed = int(torch.randint(2**62, ())) if options.get("do_sample") else 0
    engine = Engine(
        model,
        processor,
        sampling,
        share_prefix=share_prefix,
        max_tokens=max_tokens,
        compile=compile,
        likelihood=likelihood,
        classes=classes,
        known_classes=Labels.of(prompts).classes_beside(processor.task_defaults.classes),
    )
    answers = []
    with inference(model):
        for batch in engine.answer(prompts, seed_of=lambda index: (seed, index)):
            if batch.errors:
                raise batch.errors[0]
            answers += batch.answers
    completions = [answer.completion for answer in sorted(answers, key=lambda answer: answer.index)]
    return completions if return_details else [completion.text for completion in completions]


def _prompts(processor: PLMProcessor, questions: Sequence[Any], options: ReadOptions) -> list[Example]:
    if not isinstance(questions, Sized):
        questions = list(questions)
    if not len(questions):
        return []
    if is_example(questions[0]):
        return list(map(Example.from_row, questions))
    if all(_is_message(one) for one in questions):
        questions = [list(questions)]
    rows = (
        [_as_row(one) for one in questions]
        if isinstance(questions, list | tuple) or isinstance(questions[0], str)
        else questions
    )
    return list(map(replace(processor.encoder(), teaches=False).encode_prompt, conversations_of(rows, options)))


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _as_row(question: object) -> object:
    if isinstance(question, str):
        return {"question": question}
    return as_file({"messages": question} if isinstance(question, list | tuple) else question)


def run(config: GenerateConfig) -> int:
    source = required(config.model, "model")
    config.warn_of_idle_settings()
    if config.data is not None:
        return predict(config)
    if is_masked_model(source):
        say(_fill_masks(config, source, required(config.prompt, "prompt"), default_device()))
        return 0
    if is_classifier(source):
        _classify(config, source)
        return 0
    prompt = task_defaults_in(source).prompt if config.prompt is None else config.prompt
    question, annotation = question_about(bool(config.video), prompt, config.caption)
    with open_chat(config, question, annotation) as ask:
        ask(question)
    return 0


def _classify(config: GenerateConfig, source: str) -> None:
    refuse_language_settings(config)
    images = unlabelled([Path(name).expanduser() for name in required(config.image, "image")])
    classifier = Classifier.load(source, default_device())
    with inference(classifier.model, dtype_of(config.precision)):
        for answers, errors, *_ in classifier.answer(images, range(len(images.rows)), 1, ParallelLayout()):
            if errors:
                raise errors[0]
            print(escape(answers[0].completion.text), flush=True)
            print_details(answers[0].completion.details)


def _fill_masks(config: GenerateConfig, source: str, prompt: str, device: torch.device) -> str:
    if config.image or config.video:
        raise UsageError(f"{source} is a masked language model, and takes no images. Leave them out.")
    if config.json_schema is not None:
        raise UsageError(f"{source} is a masked language model, and cannot follow a json_schema. Leave it out.")
    if config.load_in_4bit or config.precision not in ("auto", "fp32"):
        raise UsageError(f"{source} is a masked model, and runs in float32. Leave out precision and load_in_4bit.")
    tokenizer = load_masked_tokenizer(source)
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
