"""`hf-plm chat`: a conversation about an image or video, with each answer streamed to the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from hf_plm.config.commands import ChatConfig
from hf_plm.core.annotation import NO_ANNOTATION, Annotation
from hf_plm.core.conversation import Message
from hf_plm.errors import DataError, escape
from hf_plm.generation.dialogue import Chat
from hf_plm.generation.engine import Engine
from hf_plm.generation.sampling import Sampling
from hf_plm.log import get_logger
from hf_plm.models.configured import load_for_inference, load_processor
from hf_plm.models.devices import default_device, dtype_of, inference
from hf_plm.models.quantization import require_bitsandbytes
from hf_plm.reports.console import print_details
from hf_plm.rows.parser import ParseOptions, RowParser

logger = get_logger(__name__)

_RESET, _EXIT = "/reset", "/exit"


def run(config: ChatConfig) -> int:
    config.warn_of_idle_settings()
    is_typed = sys.stdin.isatty()
    with open_chat(config, "?") as say:
        if is_typed:
            with suppress(ImportError):
                import readline  # noqa: F401  # Importing it lets `input` edit lines.
            print(f"Ask a question. {_RESET} starts again, and {_EXIT} or Ctrl-D ends.", file=sys.stderr)
        with suppress(EOFError):
            while (line := input("> " if is_typed else "").strip()) != _EXIT:
                try:
                    if line:
                        say(line)
                except DataError as error:
                    print(escape(f"Error: {error} {_RESET} starts again."), file=sys.stderr)
                    if not is_typed:
                        return 1
    return 0


@contextmanager
def open_chat(
    config: ChatConfig, first_question: str, annotation: Annotation = NO_ANNOTATION
) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints the answer to a question. `first_question` is tried before the weights load."""
    if config.load_in_4bit:
        require_bitsandbytes("load_in_4bit")
    device = default_device()
    processor = load_processor(config, for_weights=True)
    row = {name: getattr(config, name) for name in ("image", "video", "start_time", "end_time", "system")}
    try:
        conversation = RowParser(ParseOptions(for_prompts=True)).parse({"question": first_question, **row}).conversation
        conversation = conversation._replace(annotation=annotation.to_json())
        processor.load_tiles(processor.encoder().encode_prompt(conversation).visuals)
    except DataError as error:
        if error.cause.startswith("unreadable"):  # Its remedy speaks of rows.
            error.remedy = "Give images with --image, and a video with --video."
        raise
    model = load_for_inference(config, processor, device)
    max_new_tokens = config.max_new_tokens or processor.task_defaults.max_new_tokens
    sampling = Sampling.from_options(model, max_new_tokens, 1, config.sampling_options(), config.json_schema)
    text = processor.task_defaults.system if config.system is None else config.system
    engine = Engine(
        model, processor, sampling, compile=config.compile, likelihood=config.likelihood, classes=config.classes or ()
    )
    chat = Chat(engine, conversation._replace(messages=() if text is None else (Message("system", text),)), config.seed)
    torch.manual_seed(config.seed)

    def say(question: str) -> None:
        printed = 0

        def show(text: str) -> None:
            nonlocal printed
            print(escape(text[printed:]), end="", flush=True)
            printed = max(len(text), printed)

        if question == _RESET:
            chat.reset()
            return
        completion = chat.ask(question, show)
        print(flush=True)
        print_details(completion.details)
        if completion.stop_reason == "length":
            logger.warning("The answer reached max_new_tokens, %s.", max_new_tokens)

    with inference(model, dtype_of(config.precision)):
        yield say
