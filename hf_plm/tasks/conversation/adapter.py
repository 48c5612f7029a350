"""Where a LoRA run starts: its base, an earlier adapter to train further, and the tokens that it must learn."""

import logging
from pathlib import Path

import torch
from transformers import PerceptionLMForConditionalGeneration

from hf_plm.errors import describe_changes
from hf_plm.models.adapters import base_of, read_adapter_config, save_base, trained_tokens
from hf_plm.models.load import load_config
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import ADAPTER_FOLDER, BASE_FOLDER
from hf_plm.tasks.base import TaskContext
from hf_plm.training.lora import lora_settings

logger = logging.getLogger(__name__)

_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def continues_adapter(context: TaskContext, source: str) -> bool:
    """Whether the source is an adapter that the run trains further. Any other is merged, and becomes the base."""
    config, stored = context.config, read_adapter_config(source)
    if not (stored and config.lora_rank):
        return False
    own = _resumed_adapter(context)
    if own and Path(base_of(own) or "").resolve() != Path(base_of(source) or "").resolve():
        return False  # This run began by merging it.
    with torch.device("meta"):
        wanted = lora_settings(PerceptionLMForConditionalGeneration(load_config(source)), config)
    changes = describe_changes({name: stored.get(name) for name in wanted}, wanted)
    if not changes and any(stored.get(name) for name in _VARIANTS):
        changes = "it is a variant of LoRA"
    if changes and context.is_main_process:
        logger.warning("The adapter %s is merged into a new base, and not trained further: %s.", source, changes)
    return not changes


def tokens_to_train(context: TaskContext, processor: PLMProcessor, adapter: str | None) -> list[int]:
    """Under LoRA the embedding and the head are frozen, so an added token could never be learned without its rows."""
    if "language" not in context.config.lora_parts:
        return []
    if adapter := _resumed_adapter(context) or adapter:  # An adapter keeps the rows that it began with.
        return trained_tokens(read_adapter_config(adapter) or {})
    return processor.tokenizer.new_token_ids(processor.conversation_format)


def _resumed_adapter(context: TaskContext) -> str | None:
    if context.checkpoint is None:
        return None
    return str(context.checkpoint / ADAPTER_FOLDER if context.checkpoint == context.output_dir else context.checkpoint)


def stored_base(
    context: TaskContext, model: PerceptionLMForConditionalGeneration, processor: PLMProcessor, source: str | None
) -> str | None:
    """The folder or Hub name that an adapter gives as its base. A model that has none is saved beside it."""
    folder = context.output_dir / BASE_FOLDER if context.output_dir else None
    if source and not read_adapter_config(source):
        return str(Path(source).resolve()) if Path(source).exists() else source
    if folder is None:
        return None
    if context.is_main_process and not (context.checkpoint and folder.exists()):
        save_base(model, processor, folder)
    return str(folder.resolve())
