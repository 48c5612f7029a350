"""Training a masked language model on proteins, DNA or text."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.samplers import TokenBudgetSampler
from hf_plm.batching.sequences import SequenceCollator
from hf_plm.config import TrainConfig
from hf_plm.conversation import IGNORE_INDEX
from hf_plm.data.columns import list_lengths
from hf_plm.data.digest import columns_digest
from hf_plm.data.rejects import skips
from hf_plm.errors import UsageError
from hf_plm.models.digest import weights_digest
from hf_plm.models.masked import load_masked_model
from hf_plm.tasks.base import RunContext, batch_limits
from hf_plm.tasks.masked_lm.data import read_sequences, sequence_files
from hf_plm.tasks.trial import random_sequences
from hf_plm.training.checkpoint import StateKey
from hf_plm.training.loss import Sums, logits_loss
from hf_plm.training.task import Job


def build(run: RunContext, model: Any, tokenizer: Any) -> Job:
    config = run.config
    files, eval_files = ([] if config.is_trial else sequence_files(one) for one in (config.data, config.eval_data))
    if model is None:
        model, tokenizer = load_masked_model(config.required("model")), AutoTokenizer.from_pretrained(config.model)
    max_length = _max_length(config, model, tokenizer)
    limits = batch_limits(config, max_length)
    collator = SequenceCollator(tokenizer, max_seq_len=max_length, objective="masked", mask_share=config.mask_share)
    collate = partial(_collate, collator)
    _freeze_unused(model, tokenizer)
    if config.is_trial:
        rows = random_sequences(
            limits["max_rows"] or max(limits["max_tokens"] // max_length, 1), max_length, len(tokenizer)
        )
        return Job(model, tokenizer, _loss, run.trial_feed(rows, collate), None, weights_digest(model))

    def read(files: list[Path]) -> Dataset:
        rejects = run.rejects if run.is_first_rank else None
        return read_sequences(files, tokenizer, max_length, skips(config.on_error), rejects)

    def planner(rows: Dataset, slots: int, seed: int) -> TokenBudgetSampler:
        lengths = list_lengths(rows, "input_ids").clip(max=max_length)
        return TokenBudgetSampler(lengths, packing=False, num_replicas=slots, seed=seed, **limits)

    training, held_out = run.hold_out(read(files), read(eval_files) if eval_files else None)
    return Job(
        model,
        tokenizer,
        _loss,
        run.training_feed(training, planner(training, run.place.slots, config.seed).steps, collate),
        run.held_out_feed(held_out, collate, planner),
        weights_digest(model),
        {
            StateKey.DATA: columns_digest(training, "input_ids"),
            StateKey.EVAL_DATA: columns_digest(held_out, "input_ids"),
        },
    )


def _max_length(config: TrainConfig, model: Any, tokenizer: Any) -> int:
    positions = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1026))
    # These count positions from after the padding id, so two of their positions cannot be used.
    if model.config.model_type in ("esm", "roberta", "xlm-roberta", "camembert"):
        positions = min(positions, model.config.max_position_embeddings - 2)
    if (config.max_length or 0) > positions and getattr(model.config, "position_embedding_type", None) != "rotary":
        raise UsageError(f"max_length is {config.max_length}, but the model has {positions} positions. Lower it.")
    return config.max_length or positions


def _freeze_unused(model: Any, tokenizer: Any) -> None:
    """Ranks would wait for ever for the gradient of a part that the loss does not reach, such as ESM's contact head."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    logits = model(input_ids=torch.full((1, 4), tokenizer.mask_token_id or 0, device=model.device)).logits
    for parameter, gradient in zip(trained, torch.autograd.grad(logits.sum(), trained, allow_unused=True), strict=True):
        parameter.requires_grad_(gradient is not None)


def _loss(model: Any, inputs: dict[str, Any], targets: dict[str, Any]) -> Sums:
    return logits_loss(model(**inputs).logits.flatten(0, 1)[targets["positions"]], targets["labels"])


def _collate(collator: SequenceCollator, rows: list[dict[str, Any]], seed: int) -> Microbatch:
    blank = {"input_ids": [collator.tokenizer.pad_token_id or 0] * 2}  # special, so it has no loss
    inputs = collator(rows or [blank], torch.Generator().manual_seed(seed))
    labels = inputs.pop("labels").flatten()
    positions = (labels != IGNORE_INDEX).nonzero()[:, 0]
    origins = tuple(row["origin"] for row in rows)
    targets = {"positions": positions, "labels": labels[positions]}
    return Microbatch(inputs, targets, len(positions), int(inputs["attention_mask"].sum()), origins)
