"""`hf-plm convert`: a checkpoint in the other layout."""

from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_plm.config.base import required
from hf_plm.config.commands import ConvertConfig
from hf_plm.config.shared import SAVE_DTYPES
from hf_plm.errors import UsageError, quoted, require_choice
from hf_plm.hub import find_file, find_meta_checkpoint
from hf_plm.log import say
from hf_plm.models.adapters import attach_adapter
from hf_plm.models.bases import find_base
from hf_plm.models.devices import DTYPES
from hf_plm.models.families import family_of
from hf_plm.models.load import load_base, load_model
from hf_plm.models.save import save_model
from hf_plm.processor import PLMProcessor
from hf_plm.storage import atomic_folder


def run(config: ConvertConfig) -> int:
    source, target = required(config.source, "source"), Path(required(config.target, "target"))
    layout = convert(source, target, config.to, config.dtype, config.trained_in_4bit)
    owner = "Meta's" if layout == "meta" else "transformers'"
    say(f"Wrote {config.target} in {owner} layout.")
    return 0


def convert(
    source: str, target: Path, to: str | None = None, dtype: str | None = None, trained_in_4bit: bool = False
) -> str:
    """Write `source` to `target` in the `meta` or `transformers` layout, by default the one it is not in.

    `dtype`, such as `bf16`, is in place of the source's.
    """
    checkpoint = None if find_file(source, "config.json") else find_meta_checkpoint(source)
    if to:
        require_choice("The layout", to, ("meta", "transformers"))
    if dtype:
        require_choice("The dtype", dtype, SAVE_DTYPES)
    new_dtype = DTYPES[dtype] if dtype else None
    with atomic_folder(target) as folder:
        processor = PLMProcessor.from_pretrained(source)
        model = _load_qlora(source, processor) if trained_in_4bit else load_model(source, dtype="auto")
        family = family_of(model)
        to = to or (not checkpoint and family.native_layout) or "transformers"
        if to == family.native_layout:
            if prompt := processor.task_defaults.prompt:
                say(f"That layout has no place for the model's question, {quoted(prompt)}, or its classes. Give them.")
            family.write_native(processor.image_layout, processor.settings, folder, new_dtype)
            return to
        if to != "transformers":
            raise UsageError(f"{source} is a {family.image_layout.name}, which Meta's code cannot run. Leave out to.")
        processor.vouching().save_pretrained(folder)
        if checkpoint:
            _set_token_ids(model, processor)
        save_model(model, folder, new_dtype or model.dtype)
    return to


def _load_qlora(source: str, processor: PLMProcessor) -> PreTrainedModel:
    if not (base := find_base(source, for_4_bits=True)):
        raise UsageError(f"trained_in_4bit is for an adapter, and {source} is none. Give a run's adapter folder.")
    base = base._replace(rounding=base.rounding or "fp32")
    model = load_base(base, source, torch.float32, pooling_ratio=processor.pooling_ratio)
    return attach_adapter(model, source).merge_and_unload()


def _set_token_ids(model: PreTrainedModel, processor: PLMProcessor) -> None:
    """Meta's layout leaves them to the tokenizer."""
    tokenizer = processor.tokenizer
    model.config.image_token_id, model.config.video_token_id = tokenizer.image_token_id, tokenizer.video_token_id
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=processor.stop_tokens, pad_token_id=tokenizer.pad_token_id
    )
