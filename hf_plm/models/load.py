"""Opening a PLM, and checking that it and a processor belong together."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import PerceptionLMForConditionalGeneration, PreTrainedModel

from hf_plm.errors import UsageError, tensor_mismatch
from hf_plm.hub import HUB_OPTIONS, find_meta_checkpoint, read_json
from hf_plm.models.meta_layout import read_meta_checkpoint
from hf_plm.processor import PLMProcessor


def load_model(
    source: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    pooling_ratio: int | None = None,
    **options: Any,
) -> PerceptionLMForConditionalGeneration:
    """Open a PLM in transformers' layout or Meta's, or a LoRA adapter merged into its base.

    Weights are float32 whatever the checkpoint holds, because small updates vanish in bf16; `dtype="auto"` keeps the
    checkpoint's. The pooling has no weights, so `pooling_ratio` may change it. Other options go to `from_pretrained`.
    """
    source = os.fspath(source)
    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    config = read_json(source, "config.json", **hub_options)
    if config is not None:
        if config.get("model_type") != "perception_lm":
            raise UsageError(
                f"{source} is a {config.get('model_type')} model, not a PLM. To give a language model a vision tower, "
                "use compose_model (--vision-model on the command line)."
            )
        if pooling_ratio:
            options["projector_pooling_ratio"] = pooling_ratio
        return load_whole(PerceptionLMForConditionalGeneration, source, dtype=dtype, **options)
    if adapter := read_json(source, "adapter_config.json", **hub_options):
        from peft import PeftModel

        base = adapter["base_model_name_or_path"]
        base = Path(source, base) if base.startswith("..") else base
        pooling_ratio = pooling_ratio or (read_json(source, "processor_config.json", **hub_options) or {}).get(
            "pooling_ratio"
        )
        model = load_model(base, dtype=dtype, pooling_ratio=pooling_ratio, **options)
        return PeftModel.from_pretrained(model, source, **hub_options).merge_and_unload().requires_grad_()
    if (checkpoint := find_meta_checkpoint(source, **hub_options)) is None:
        raise UsageError(
            f"{source} holds no model: no config.json, adapter_config.json or params.json. Check the folder."
        )
    meta_config, weights = read_meta_checkpoint(checkpoint)
    meta_config.projector_pooling_ratio = pooling_ratio or meta_config.projector_pooling_ratio
    options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    model = PerceptionLMForConditionalGeneration.from_pretrained(
        None, config=meta_config, state_dict=weights, dtype=dtype, **options
    )
    model.config.name_or_path = model.name_or_path = source
    return model


def load_whole(model_class: Any, source: str, spare: tuple[str, ...] | None = None, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, but a missing or misshapen tensor is an error, where it would be filled with noise.

    Extra tensors are an error too, unless `spare` is given: then they are allowed, and names that hold one of its
    words may be missing or of another shape.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its table of these tensors would come before our message.
    try:
        model, report = model_class.from_pretrained(
            str(Path(source).expanduser()), output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)

    def needed(name: str) -> bool:
        return not any(word in name for word in spare or ())

    if error := tensor_mismatch(
        source,
        missing=filter(needed, report["missing_keys"]),
        extra=report["unexpected_keys"] if spare is None else (),
        misshapen=[item for item in report["mismatched_keys"] if needed(item[0])],
    ):
        raise error
    return model


def check_pair(model: PerceptionLMForConditionalGeneration, processor: PLMProcessor) -> None:
    """Refuse a processor whose tokens or tiles the model cannot take, and tell `generate` where to stop."""
    tokenizer, config = processor.tokenizer, model.config
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer.image_token_id != config.image_token_id:
        raise UsageError(
            f"The tokenizer's image token is {tokenizer.image_token_id} and the model's is {config.image_token_id}, so "
            "the tokenizer belongs to another model. Use the model's own."
        )
    if len(tokenizer) > rows:
        raise UsageError(
            f"The tokenizer has {len(tokenizer)} tokens and the model has {rows}. Use the model's own tokenizer or, "
            "if you added tokens, call model.resize_token_embeddings(len(tokenizer))."
        )
    if processor.pooling_ratio != config.projector_pooling_ratio:
        raise UsageError(
            f"The processor's pooling_ratio is {processor.pooling_ratio} and the model's is "
            f"{config.projector_pooling_ratio}. Pass the same to both, as in load_model(…, pooling_ratio=…)."
        )
    patches = tower_tokens(model.model.vision_tower, processor.tile_size) - config.vision_use_cls_token
    if patches != (processor.tile_size // processor.patch_size) ** 2:
        raise UsageError(f"The tower cuts a tile into {patches} patches, so patch_size is not {processor.patch_size}.")
    model.generation_config.eos_token_id = processor.stop_tokens
    model.generation_config.pad_token_id = tokenizer.pad_token_id


def tower_tokens(tower: PreTrainedModel, tile_size: int) -> int:
    """How many tokens the tower makes of one tile."""
    was_training = tower.training
    try:
        with torch.no_grad():
            tile = torch.zeros(1, 3, tile_size, tile_size, device=tower.device, dtype=tower.dtype)
            return tower.eval()(tile, return_dict=True).last_hidden_state.shape[1]
    except (AssertionError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The vision tower cannot take tile_size {tile_size} ({error}). Use the size it was built for."
        ) from None
    finally:
        tower.train(was_training)
