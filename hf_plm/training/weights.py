"""A model under training, to a folder and back. Checkpoints and the final output are both ordinary model folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers.utils import logging

from hf_plm.models.adapters import has_adapter, load_adapter, save_adapter
from hf_plm.models.strict import load_whole
from hf_plm.storage import open_up_weights
from hf_plm.training.task import Job

Weights = dict[str, torch.Tensor]


def gather_weights(accelerator: Accelerator, objective: nn.Module) -> Weights:
    """The whole weights of an `Objective`'s model, on the first rank. Under FSDP, every rank must call this."""
    weights = (
        accelerator.get_state_dict(objective)
        if accelerator.is_fsdp2
        else accelerator.unwrap_model(objective).state_dict()
    )
    return {name.removeprefix("model."): tensor for name, tensor in weights.items()}


def save_model(job: Job, weights: Weights, folder: Path) -> None:
    """Write the processor and the model, or its adapter alone."""
    job.processor.save_pretrained(folder)
    with no_progress_bars():
        if has_adapter(job.model):
            save_adapter(job.model, weights, job.starting_weights, folder)
        else:
            job.model.save_pretrained(folder, state_dict=_as_saved(job.model, weights), max_shard_size="4GB")
    open_up_weights(folder)


def _as_saved(model: Any, weights: Weights) -> Weights:
    weights = {
        name: tensor.to("cpu", torch.float32) if tensor.dtype == torch.bfloat16 else tensor
        for name, tensor in weights.items()
    }
    # Gathering from shards gives tied weights a copy each.
    for copy, original in getattr(model, "all_tied_weights_keys", {}).items():
        weights[copy] = weights[original]
    return weights


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """transformers would draw one among the steps at every checkpoint."""
    before = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def load_weights(model: Any, folder: Path) -> None:
    if has_adapter(model):
        load_adapter(model, str(folder))
    else:
        model.load_state_dict(load_whole(type(model), str(folder), dtype=torch.float32).state_dict())
