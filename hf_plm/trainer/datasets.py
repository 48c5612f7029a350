"""`PLMTrainer`'s data loaders, for any kind of dataset."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, TypedDict

import datasets
import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset
from transformers import TrainingArguments

from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.budget import BatchBudget
from hf_plm.batching.collator import Packer, PLMCollator
from hf_plm.batching.loader import CollatedDataset, Microbatch, MicrobatchLoader
from hf_plm.batching.sampler import TokenBudgetSampler
from hf_plm.data.dataset import prepare_dataset
from hf_plm.data.prepared import PromptReader
from hf_plm.errors import UsageError
from hf_plm.finetuning.survey import Survey
from hf_plm.processor.example import Example, Row, is_example
from hf_plm.processor.in_memory import as_file
from hf_plm.sources.arrow import iterable_rows

_STREAM_BUFFER = 256  # rows that are packed together


class Inputs(TypedDict, total=False):
    """`Trainer` wants a dictionary, and counts tokens by the usual keys."""

    batch: PackedBatch
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor
    token_losses: torch.Tensor  # left by `prediction_step`


def as_examples(dataset: Any, collator: PLMCollator) -> Sequence[Row]:
    """Prepared examples as they are, and raw rows through `prepare_dataset`."""
    if dataset is None:
        raise UsageError("There is no dataset. Pass train_dataset or eval_dataset.")
    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UsageError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    indices = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices)[slice(None) if indices is None else indices]
        dataset = dataset.dataset
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        rows = dataset if indices is None else dataset.select(indices, keep_in_memory=True)
    elif isinstance(dataset, IterableDataset):
        rows = list(_rows_of_stream(dataset))
    else:
        if not isinstance(dataset, list | tuple):
            warnings.warn(
                "PLMTrainer reads each row once, to learn its length. To augment at each read, pass transform.",
                stacklevel=1,
            )
        rows = [dataset[int(index)] for index in (range(len(dataset)) if indices is None else indices)]
    if len(rows) and is_example(rows[0]):
        return rows.with_format(None) if isinstance(rows, datasets.Dataset) else rows
    names = ("media_root", "columns", "ignore_columns", "box_format", "prompt", "system")
    options = {name: getattr(collator, name) for name in names}
    rows = rows if isinstance(rows, datasets.Dataset) else [as_file(row, keeps_pil=True) for row in rows]
    return prepare_dataset(rows, collator.processor, **options)


def _rows_of_stream(dataset: IterableDataset[Row]) -> Iterator[Any]:
    if isinstance(dataset, datasets.IterableDataset):  # Its images need not be decoded.
        return (record.value for record in iterable_rows(dataset, ""))
    return iter(dataset)


def _microbatch(rows: list[Any], *position: int) -> Microbatch:
    return Microbatch(rows, int(np.random.SeedSequence(position).generate_state(1)[0]))


@dataclass
class StoredBatches:
    sampler: TokenBudgetSampler
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Microbatch]:
        for number, indices in enumerate(self.sampler):
            yield _microbatch(indices, self.sampler.seed, self.epoch, number, self.sampler.rank)


@dataclass
class StreamedBatches:
    """Without end, so that the count of batches alone says where to resume. Each rank reads every row."""

    dataset: IterableDataset[Row]
    collator: PLMCollator
    budget: BatchBudget
    world_size: int
    rank: int
    seed: int
    survey: Survey  # It is filled with the rows of the first pass.

    def __iter__(self) -> Iterator[Microbatch]:
        for number, examples in enumerate(self._buffers()):
            sampler = self.budget.sampler(examples, self.world_size, self.seed + number, self.rank)
            for index, indices in enumerate(sampler):
                yield _microbatch([examples[row] for row in indices], self.seed, number, index, self.rank)

    def _buffers(self) -> Iterator[list[Example]]:
        reader = PromptReader(self.collator.processor)
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            rows, is_empty = _rows_of_stream(self.dataset), True
            while examples := self.collator.encode(list(islice(rows, _STREAM_BUFFER))):
                is_empty = False
                for example in () if self.survey.is_whole else examples:
                    self.survey.add_example(self.collator.processor, reader, example)
                yield examples
            self.survey.is_whole = True
            if is_empty:
                raise UsageError("train_dataset gives no rows, or gives them only once. Lower max_steps, or check it.")


def as_inputs(batch: PackedBatch) -> Inputs:
    inputs = Inputs(batch=batch, input_ids=batch.input_ids, labels=batch.target_ids)
    if batch.attention_mask is not None:
        inputs["attention_mask"] = batch.attention_mask
    return inputs


def _collate(pack: Packer, rows: Sequence[Row], seed: int) -> Inputs:
    batch = pack(rows, seed)
    if batch.errors:
        raise batch.errors[0]
    return as_inputs(batch)


def trainer_loader(
    examples: Sequence[Row] | None, pack: Packer, batches: StoredBatches | StreamedBatches, args: TrainingArguments
) -> MicrobatchLoader:
    """A stream has no `examples`."""
    return MicrobatchLoader(
        CollatedDataset(examples, partial(_collate, pack)),
        batches,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        prefetch_factor=args.dataloader_prefetch_factor,
        persistent_workers=args.dataloader_persistent_workers,
        multiprocessing_context=args.dataloader_multiprocessing_context,
    )
