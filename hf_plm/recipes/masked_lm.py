"""Training a masked language model on proteins, DNA or text."""

from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForMaskedLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_plm.conversation import IGNORE_INDEX
from hf_plm.data.columns import list_lengths
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.samplers import TokenBudgetSampler
from hf_plm.data.sequence_files import read_sequences, sequence_files
from hf_plm.data.sequences import SequenceCollator
from hf_plm.data.splitting import columns_digest
from hf_plm.errors import UsageError
from hf_plm.hub import read_json
from hf_plm.models.load import load_whole
from hf_plm.recipes.setting import Setting, batch_limits, evaluation_feed, weights_digest
from hf_plm.training.job import Job
from hf_plm.training.loss import Sums, logits_loss


def build(setting: Setting, model: Any, tokenizer: Any) -> Job:
    config = setting.config
    files, eval_files = (
        [] if config.is_trial else sequence_files(source) for source in (config.data, config.eval_data)
    )
    if model is None:
        model, tokenizer = _open(config.model or "")
    # ESM and RoBERTa count positions from after the padding id, so two of their positions cannot be used.
    positions = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1026))
    if model.config.model_type in ("esm", "roberta", "xlm-roberta", "camembert"):
        positions = min(positions, model.config.max_position_embeddings - 2)
    if (config.max_length or 0) > positions and getattr(model.config, "position_embedding_type", None) != "rotary":
        raise UsageError(f"max_length is {config.max_length}, but the model has {positions} positions. Lower it.")
    max_length = config.max_length or positions
    limits = batch_limits(config, max_length)
    collate = partial(
        _collate, SequenceCollator(tokenizer, max_seq_len=max_length, objective="masked", mask_share=config.mask_share)
    )
    _freeze_unused(model, tokenizer)

    def planner(rows: Dataset, slots: int, seed: int) -> TokenBudgetSampler:
        return TokenBudgetSampler(
            list_lengths(rows, "input_ids").clip(max=max_length), packing=False, num_replicas=slots, seed=seed, **limits
        )

    identity = {"the model": weights_digest(model)}
    if config.is_trial:
        shape = (limits["max_rows"] or max(limits["max_tokens"] // max_length, 1), max_length)
        rows = [
            {"input_ids": ids, "origin": "random data"}
            for ids in np.random.default_rng(0).integers(len(tokenizer), size=shape)
        ]
        return Job(model, tokenizer, _loss, setting.trial_feed(rows, collate), None, identity)
    read = partial(
        read_sequences,
        tokenizer=tokenizer,
        max_length=max_length,
        skip=config.on_error == "skip",
        rejects=setting.rejects if setting.is_first_rank else None,
    )
    training, held_out = setting.hold_out(read(files), read(eval_files) if eval_files else None)
    identity |= {
        "the data": columns_digest(training, "input_ids"),
        "the held-out data": columns_digest(held_out, "input_ids"),
    }
    feed = setting.training_feed(training, collate, planner(training, setting.place.slots, config.seed).steps)
    return Job(model, tokenizer, _loss, feed, evaluation_feed(held_out, collate, planner, setting.place), identity)


def _open(source: str) -> tuple[Any, Any]:
    model_type = (read_json(source, "config.json") or {}).get("model_type")
    if model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise UsageError(f"{source} is a {model_type} model. The task masked-lm needs one like ESM-2 or BERT.")
    return load_whole(
        AutoModelForMaskedLM, source, spare=("contact_head",), dtype=torch.float32
    ), AutoTokenizer.from_pretrained(source)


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
    return Microbatch(
        inputs,
        {"positions": positions, "labels": labels[positions]},
        len(positions),
        int(inputs["attention_mask"].sum()),
        origins,
    )
