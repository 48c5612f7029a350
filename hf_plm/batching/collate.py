"""`PLMCollator`: examples to a batch, with their pixels loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from hf_plm.batching.batch import PackedBatch, Packing
from hf_plm.batching.shared_memory import share_or_explain
from hf_plm.conversation import IGNORE_INDEX
from hf_plm.errors import DataError
from hf_plm.media.images import empty_tiles
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, Row
from hf_plm.processor.visuals import Visual


class _Sample(NamedTuple):
    """An example, unfolded."""

    ids: np.ndarray
    labels: np.ndarray
    origin: str = ""
    row: int = -1  # its index among the examples


class _Group(NamedTuple):
    """Samples with the same media and the same first `prefix_length` tokens. Mostly, it is one sample."""

    samples: list[_Sample]
    visuals: list[Visual]
    prefix_length: int = 0

    @property
    def num_tiles(self) -> int:
        return sum(visual.tiles for visual in self.visuals)

    @property
    def lengths(self) -> list[int]:
        """Those of the prefix and of what each sample adds to it."""
        if len(self.samples) == 1:
            return [len(self.samples[0].ids)]
        return [self.prefix_length, *(len(sample.ids) - self.prefix_length for sample in self.samples)]


@dataclass
class PLMCollator:
    """A data collator whose batches are the keyword arguments of `PerceptionLMForConditionalGeneration`.

    Args:
        processor (`PLMProcessor`): The processor that prepared the examples.
        packing (`bool`, *optional*, defaults to `False`):
            Join the examples into one row, in which they cannot see each other, instead of padding them on the right.

    Example:

    ```python
    >>> processor = PLMProcessor.from_pretrained("facebook/Perception-LM-1B")
    >>> examples = prepare_dataset("train.jsonl", processor)
    >>> batch = PLMCollator(processor)([examples[0], examples[1]])
    >>> sorted(batch)
    ['attention_mask', 'input_ids', 'labels', 'pixel_values']
    ```
    """

    processor: PLMProcessor
    packing: bool = False

    def __call__(self, examples: Sequence[Row | Example]) -> dict[str, torch.Tensor | bool]:
        """Load the examples' pixels, and make a batch.

        Args:
            examples (`list[dict]`): Rows of the dataset from `prepare_dataset`.

        Returns:
            `dict`: `input_ids` and `labels`, with `attention_mask` or, if packed, `position_ids` and `use_cache`. If
            there is media, `pixel_values` holds all rows' tiles as floats, of shape `(1, tiles, 3, size, size)`.

        Raises:
            `DataError`: If a picture or video cannot be loaded.
        """
        batch = self.pack(examples)
        if batch.errors:
            raise batch.errors[0]
        labels = torch.full_like(batch.input_ids, IGNORE_INDEX)
        labels.view(-1)[batch.target_positions + 1] = batch.target_ids
        inputs: dict[str, torch.Tensor | bool] = {"input_ids": batch.input_ids}
        if batch.attention_mask is not None:
            inputs["attention_mask"] = batch.attention_mask
        if batch.position_ids is not None:
            # With a cache or an attention mask, transformers lets packed samples see each other.
            inputs |= {"position_ids": batch.position_ids, "use_cache": False}
        inputs["labels"] = labels
        if len(batch.tiles):
            inputs["pixel_values"] = pixels = self.processor.normalize(batch.tiles).unsqueeze(0)
            share_or_explain(pixels)
        return inputs

    def pack(
        self, examples: Sequence[Row | Example], share_prefix: bool = False, always_tiles: bool = False
    ) -> PackedBatch:
        """The batch for our own forward pass and loss. Rows that cannot be loaded are left out, and listed in it.

        With `always_tiles`, a batch without media gets a blank tile that carries no loss, so that the tower runs.
        """
        groups, tiles, errors = self._load_media(self._group(examples, share_prefix))
        origins = tuple(sample.origin for group in groups for sample in group.samples)
        num_tokens = sum(sum(group.lengths) for group in groups)
        if always_tiles and not len(tiles):
            groups.append(self._filler(num_tiles=1))
            tiles = empty_tiles(1, self.processor.tile_size).zero_()
        if not groups:
            groups.append(self._filler(num_tiles=0))

        position_ids = packing = attention_mask = None
        if self.packing:
            input_ids, position_ids = _pack_ids(groups)
            packing = Packing([group.lengths for group in groups])
            starts = list(accumulate((sum(group.lengths) for group in groups[:-1]), initial=0))
        else:
            input_ids, attention_mask = _pad_ids(groups, self.processor.tokenizer.pad_token_id)
            starts = list(range(0, input_ids.numel(), input_ids.shape[1]))
        target_positions, target_ids, target_rows = _targets(groups, starts)
        return PackedBatch(
            input_ids=input_ids,
            position_ids=position_ids,
            packing=packing,
            attention_mask=attention_mask,
            tiles=tiles,
            image_mean=self.processor.image_mean,
            image_std=self.processor.image_std,
            target_positions=target_positions,
            target_ids=target_ids,
            target_rows=target_rows,
            num_targets=len(target_ids),
            num_tokens=num_tokens,
            origins=origins,
            errors=tuple(errors),
        )

    def _group(self, rows: Sequence[Row | Example], share_prefix: bool) -> list[_Group]:
        groups: list[_Group] = []
        by_prefix: dict[int, _Group] = {}
        for index, row in enumerate(rows):
            example = Example.from_row(row)
            group = by_prefix.get(example.prefix_key)
            if group is None:
                group = _Group([], example.visuals, example.prefix_length)
                groups.append(group)
                if share_prefix and example.prefix_key:
                    by_prefix[example.prefix_key] = group
            group.samples.append(_Sample(*self.processor.unfold(example), example.origin, index))
        return groups

    def _load_media(self, groups: list[_Group]) -> tuple[list[_Group], torch.Tensor, list[DataError]]:
        """The groups whose media could be loaded, their tiles, and an error for each sample of the others."""
        tiles = empty_tiles(sum(group.num_tiles for group in groups), self.processor.tile_size)
        loaded, errors, filled = [], [], 0
        for group in groups:
            try:
                self.processor.load_tiles(group.visuals, tiles[filled : filled + group.num_tiles])
            except DataError as error:
                errors += [DataError(**error.to_dict() | {"origin": sample.origin}) for sample in group.samples]
            else:
                loaded.append(group)
                filled += group.num_tiles
        return loaded, tiles[:filled], errors

    def _filler(self, num_tiles: int) -> _Group:
        """A sample that counts for nothing."""
        tokenizer = self.processor.tokenizer
        image_tokens = [tokenizer.image_token_id] * (num_tiles * self.processor.tokens_per_tile)
        ids = np.array([*image_tokens, tokenizer.pad_token_id, tokenizer.pad_token_id])
        return _Group([_Sample(ids, np.full_like(ids, IGNORE_INDEX))], [])


def _pack_ids(groups: list[_Group]) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and positions. A group is its first sample, then what each other adds, at the positions it has alone."""
    ids, positions = [], []
    for group in groups:
        for index, sample in enumerate(group.samples):
            start = group.prefix_length if index else 0
            ids.append(sample.ids[start:])
            positions.append(np.arange(start, len(sample.ids)))
    return _concatenate(ids).unsqueeze(0), _concatenate(positions).unsqueeze(0)


def _pad_ids(groups: list[_Group], pad_id: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and their mask, which comes from the lengths because the pad token is also a real one."""
    rows = [group.samples[0].ids for group in groups]
    mask = torch.arange(max(map(len, rows))) < torch.tensor([[len(row)] for row in rows])
    return torch.full(mask.shape, pad_id).masked_scatter(mask, _concatenate(rows)), mask.long()


def _targets(groups: list[_Group], starts: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each labelled token: the flat position that predicts it, its id and its row. `starts` are the groups'."""
    positions, ids, rows = [], [], []
    for group, start in zip(groups, starts, strict=True):
        gap = 0  # Earlier samples' own tokens lie between the prefix and this sample's.
        for sample in group.samples:
            predicting = np.flatnonzero(sample.labels[1:] != IGNORE_INDEX)  # Nothing predicts a first token.
            positions.append(start + np.where(predicting < group.prefix_length, predicting, predicting + gap))
            ids.append(sample.labels[predicting + 1])
            rows.append(np.full_like(predicting, sample.row))
            gap += len(sample.ids) - group.prefix_length
    return _concatenate(positions), _concatenate(ids), _concatenate(rows)


def _concatenate(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64, copy=False))
