"""What `PLMTrainer` does with the `TrainingArguments` that `Trainer` reads only in the methods that it replaces."""

import os
import warnings
from dataclasses import asdict, fields
from pathlib import Path

from transformers import GenerationConfig, Trainer, TrainingArguments

from hf_plm.batching.budget import BatchBudget
from hf_plm.config.shared import LEAST_NEW_TOKENS
from hf_plm.errors import UsageError, describe_changes, quoted
from hf_plm.storage import JsonDict, read_record, write_record

_BY_TOKENS = "batches are planned by their tokens, and hold every row once"
IDLE = {
    "dataloader_drop_last": _BY_TOKENS,
    "train_sampling_strategy": _BY_TOKENS,
    "length_column_name": _BY_TOKENS,
    "sortish_sampler": _BY_TOKENS,
    "dataloader_in_order": "batches always come in order",
    "label_names": "the labels are those of the examples",
    "average_tokens_across_devices": "the loss is always the mean over all ranks' tokens",
    "eval_do_concat_batches": "predictions always have one row for each example",
    "use_liger_kernel": "Liger has no kernels for PLM, and the loss already keeps no logits",
}
"""Those that draw a warning, and why they do nothing."""

REFUSED = ("label_smoothing_factor", "batch_eval_metrics", "parallelism_config")
_IDLE_IN_ACCELERATOR = {
    "split_batches": False,
    "dispatch_batches": None,
    "even_batches": True,
    "use_seedable_sampler": True,
}


def check_arguments(trainer: Trainer) -> None:
    args = trainer.args
    if args.n_gpu > 1:
        raise UsageError(
            "One process sees several GPUs. Start it with accelerate launch, or set CUDA_VISIBLE_DEVICES to one."
        )
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    refused = {
        "compute_loss_func": trainer.compute_loss_func,
        "preprocess_logits_for_metrics": trainer.preprocess_logits_for_metrics,
        **{name: getattr(args, name) for name in REFUSED},
        "auto_find_batch_size on several ranks": args.auto_find_batch_size and args.world_size > 1,
        "peft's prompt learning": getattr(
            getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False
        ),
        "deepspeed with ZeRO stage 3": deepspeed and deepspeed.zero_stage == 3,
        "predict_with_generate under fsdp or deepspeed": is_sharded and getattr(args, "predict_with_generate", False),
    }
    if given := [name for name, value in refused.items() if value]:
        raise UsageError(
            f"PLMTrainer makes its own batches and keeps no logits, so it cannot use {given[0]}. Leave it out, "
            "or use Trainer with PLMCollator."
        )
    for item in fields(args):
        if item.name in IDLE and getattr(args, item.name) != item.default:
            _warn(item.name, getattr(args, item.name), IDLE[item.name])
    for name, default in _IDLE_IN_ACCELERATOR.items():
        if getattr(args.accelerator_config, name) != default:
            _warn(f"accelerator_config's {name}", getattr(args.accelerator_config, name), _BY_TOKENS)


def _warn(name: str, value: object, reason: str) -> None:
    warnings.warn(f"{name} is {quoted(value)}, but does nothing in PLMTrainer: {reason}.", stacklevel=4)


def generation_options(args: TrainingArguments, given: JsonDict) -> JsonDict:
    """Those of `Seq2SeqTrainingArguments`, under the caller's. A length limits the answer alone."""
    config = getattr(args, "generation_config", None)
    if isinstance(config, str | os.PathLike):
        config = GenerationConfig.from_pretrained(config)
    options = config.to_diff_dict() if config else {}
    options = {name: value for name, value in options.items() if not name.endswith(("_version", "_from_model_config"))}
    stated = {
        "max_length": getattr(args, "generation_max_length", None),
        "num_beams": getattr(args, "generation_num_beams", None),
    }
    for source in (stated, given):
        options |= {name: value for name, value in source.items() if value is not None}
    length = options.pop("max_length", LEAST_NEW_TOKENS)
    if options.get("num_return_sequences", 1) > 1:
        raise UsageError("Predictions have one row for each example, so num_return_sequences must be 1.")
    return {"max_new_tokens": length} | options


BATCHES_FILE = "plm_batches.json"
FORMAT_VERSION = 1
_RECORDED = ("max_tokens", "max_rows", "max_batch_tiles", "packing", "share_prefix", "max_group_size")


def row_limit(batch_size: int, has_max_tokens: bool) -> int | None:
    """`TrainingArguments` cannot tell its default from the same number given, so only `max_tokens` sets it aside."""
    return None if has_max_tokens and batch_size == TrainingArguments.per_device_train_batch_size else batch_size


def write_limits(budget: BatchBudget, checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    write_record(checkpoint / BATCHES_FILE, FORMAT_VERSION, _limits(budget))


def has_limits(checkpoint: Path) -> bool:
    """A checkpoint without them is of a run whose batches had no limit on rows."""
    return (checkpoint / BATCHES_FILE).is_file()


def require_same_limits(budget: BatchBudget, checkpoint: Path, finds_max_tokens: bool) -> None:
    """`Trainer` resumes by skipping a number of batches, so with other batches it would repeat and miss rows."""
    before, now = read_record(checkpoint / BATCHES_FILE, FORMAT_VERSION), _limits(budget)
    if finds_max_tokens:  # `Trainer` restores it.
        now["max_tokens"] = before["max_tokens"]
    if before != now:
        raise UsageError(
            f"{checkpoint} was trained on other batches: {describe_changes(before, now)}. Restore the settings "
            "(max_rows follows per_device_train_batch_size), or set ignore_data_skip to start the epoch again."
        )


def _limits(budget: BatchBudget) -> JsonDict:
    return {name: value for name, value in asdict(budget).items() if name in _RECORDED}
