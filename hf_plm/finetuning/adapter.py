"""Where a LoRA run starts: its base, an earlier adapter to train further, and the tokens that it must learn."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_plm.config.train import TrainConfig
from hf_plm.errors import UsageError, describe_changes
from hf_plm.log import get_logger
from hf_plm.models.adapters import merged_adapter, read_adapter_config, trained_tokens
from hf_plm.models.bases import Base, adapter_record, find_base, first_fingerprint, was_trained_in_4_bits
from hf_plm.models.devices import DTYPES
from hf_plm.models.families import skeleton_of
from hf_plm.models.load import load_config, load_model
from hf_plm.models.lora import lora_settings
from hf_plm.models.quantization import quantizable_layers, rounded_weight, would_be_rounded_away
from hf_plm.models.save import LazyTensor, save_model
from hf_plm.models.weights import weights_fingerprint
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import (
    ADAPTER_FOLDER,
    BASE_FOLDER,
    DEQUANTIZED_FOLDER,
    MODEL_FILES,
    run_holding,
)
from hf_plm.runs.settings import stored_settings
from hf_plm.runs.state import StateKey
from hf_plm.storage import JsonDict, link_or_copy
from hf_plm.training.context import TaskContext

logger = get_logger(__name__)

_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def as_it_began(context: TaskContext) -> TrainConfig:
    """The config to load the model by. A run resumes on its own `base/`, as the model that it names may be replaced."""
    config, run = context.config, context.run
    if not config.model or config.vision_model:
        return config
    has_own_base = run and _began_on_its_base(context) and (run.path / BASE_FOLDER).exists()
    if run and has_own_base and config.model == stored_settings(run.path).get("model"):
        return replace(config, model=str(run.path / BASE_FOLDER))
    return replace(config, model=context.conventions.model_at(config.model))


def adapter_to_continue(context: TaskContext, source: str) -> str | None:
    """The source, or the adapter in it, that the run trains further. Any other is merged, and becomes the base."""
    config = context.config
    if _began_on_its_base(context):
        return None
    fragile = _adapter_lost_in_4_bits(context, source)
    stored = read_adapter_config(adapter := fragile or source)
    if not (stored and (config.lora_rank or fragile)):
        return None
    wanted = lora_settings(skeleton_of(load_config(source)).model, config)
    changes = describe_changes({name: stored.get(name) for name in wanted}, wanted)
    if not changes and any(stored.get(name) for name in _VARIANTS):
        changes = "it is a variant of LoRA"
    if changes and fragile:
        own = f"lora_rank {stored['r']}, lora_alpha {stored['lora_alpha']}, and its run's lora_targets and freeze"
        raise would_be_rounded_away(source, f"Train its adapter further, with {own}")
    if fragile and fragile != source:
        try:
            find_base(fragile, for_4_bits=True)
        except UsageError:
            raise would_be_rounded_away(source, "Give the run's folder where its adapter finds its base") from None
    if changes:
        logger.warning("The adapter %s is merged into a new base, and not trained further: %s.", source, changes)
    return None if changes else adapter


def _adapter_lost_in_4_bits(context: TaskContext, source: str) -> str | None:
    """QLoRA's base is exact in 4 bits, so its sum with a small update is rounded back to the base."""
    config = context.config
    if not config.load_in_4bit or (context.opening.checkpoint and not config.lora_rank):
        return None
    adapter = source if read_adapter_config(source) else merged_adapter(source)
    return adapter if adapter and was_trained_in_4_bits(adapter) else None


def tokens_to_train(context: TaskContext, processor: PLMProcessor, adapter: str | None) -> list[int]:
    """Under LoRA the embedding and the head are frozen, so an added token could never be learned without its rows."""
    if "language" not in context.config.lora_parts:
        return []
    if adapter := _resumed_adapter(context) or adapter:  # An adapter keeps the rows that it began with.
        return trained_tokens(read_adapter_config(adapter) or {})
    return processor.tokenizer.new_token_ids(processor.conversation_format)


def _resumed_adapter(context: TaskContext) -> str | None:
    checkpoint = context.opening.checkpoint
    if not (checkpoint and context.run and context.config.lora_rank):
        return None
    return str(checkpoint / ADAPTER_FOLDER if checkpoint == context.run.path else checkpoint)


def _began_on_its_base(context: TaskContext) -> bool:
    """Whether this resumes a run whose adapter was new."""
    own = _resumed_adapter(context)
    return own is not None and first_fingerprint(own) == context.opening.state.fingerprints[StateKey.MODEL]


def store_base(
    context: TaskContext, model: PreTrainedModel, processor: PLMProcessor, source: str | None
) -> tuple[str | None, JsonDict]:
    """The folder or Hub name that the run's adapters give as their base, and their record of it.

    `source` is where the model's weights are stored as they are now, if anywhere.
    """
    run = context.run
    if not (run and context.is_main_process):  # Only that rank saves adapters.
        return None, {}

    def is_missing(name: str) -> bool:
        return not (context.opening.checkpoint and (run.path / name).exists())

    def save(name: str, weights: dict[str, LazyTensor]) -> None:
        dtypes = {one.dtype for one in (*model.parameters(), *weights.values())}
        with run.staging(name) as folder:
            own = {name: LazyTensor.of(tensor) for name, tensor in model.state_dict().items()}
            save_model(model, folder, dtypes.pop() if len(dtypes) == 1 else torch.float32, own | weights)
            processor.save_pretrained(folder)

    # A run's model does not last: it may be extended, overwritten or pruned.
    if source is None or run_holding(Path(source).resolve()):
        if is_missing(BASE_FOLDER) and source and any(Path(source).glob("*.safetensors")):
            with run.staging(BASE_FOLDER) as folder:
                for path in (path for pattern in MODEL_FILES for path in Path(source).glob(pattern)):
                    link_or_copy(path, folder / path.name)
        elif is_missing(BASE_FOLDER):
            save(BASE_FOLDER, {})
        source = str(run.path.resolve() / BASE_FOLDER)
    elif Path(source).exists():
        source = str(Path(source).resolve())
    base = Base(source, weights_fingerprint(model))
    if not context.config.load_in_4bit:
        return base.source, adapter_record(run.path, base, None)

    stored = folder = run.path.resolve() / DEQUANTIZED_FOLDER
    if is_missing(DEQUANTIZED_FOLDER):
        device, dtype = context.device, context.dtype
        rounded = {
            f"{name}.weight": LazyTensor(layer.weight.shape, dtype, partial(rounded_weight, layer, device, dtype))
            for name, layer in quantizable_layers(model).items()
        }
        save(DEQUANTIZED_FOLDER, rounded)
        stored = run.staged(DEQUANTIZED_FOLDER)
    dequantized = Base(str(folder), weights_fingerprint(load_model(stored, dtype="auto")))
    precision = next(name for name, one in DTYPES.items() if one == context.dtype)
    return dequantized.source, adapter_record(run.path, dequantized, base._replace(rounding=precision))
