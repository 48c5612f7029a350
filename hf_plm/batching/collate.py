"""`PLMCollator`: examples to a batch, with their pixels loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_plm.batching.batch import Microbatch
from hf_plm.conversation import IGNORE_INDEX
from hf_plm.errors import DataError
from hf_plm.models.attention import Packing
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.processor.visuals import Visual


class _Sample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    origin: str = ""
    row: int = -1  # its place among the examples


class _Group(NamedTuple):
    """Samples with the same media and the same first `shared` tokens. Mostly, it is one sample."""

    samples: list[_Sample]
    visuals: list[Visual]
    shared: int = 0

    def lengths(self) -> list[int]:
        """Those of the prefix and of what each sample adds to it."""
        if len(self.samples) == 1:
            return [len(self.samples[0].ids)]
        return [self.shared, *(len(sample.ids) - self.shared for sample in self.samples)]


@dataclass
class PLMCollator:
    """A data collator whose batches are the keyword arguments of `PerceptionLMForConditionalGeneration`.

    Rows are padded on the right or, with `packing`, joined into one row in which they cannot see each other. The tiles
    of all rows come as one normalised float tensor, `[1, tiles, 3, S, S]`.
    """

    processor: PLMProcessor
    packing: bool = False

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        groups, tiles, errors = self._load(examples, share_prefix=False)
        if errors:
            raise errors[0]
        groups = groups or [self._filler(0)]
        batch, starts = self._lay_out(groups)
        labels = np.full(batch["input_ids"].numel(), IGNORE_INDEX)
        for group, start in zip(groups, starts, strict=True):
            # A first token's label would be predicted from the sample before it.
            own = group.samples[0].labels
            labels[start + 1 : start + len(own)] = own[1:]
        batch["labels"] = torch.from_numpy(labels).view_as(batch["input_ids"])
        if len(tiles):
            batch["pixel_values"] = self.processor.normalize(tiles).unsqueeze(0)
        return batch

    def microbatch(
        self, examples: Sequence[Example], share_prefix: bool = False, always_tiles: bool = False
    ) -> Microbatch:
        """The lean form for our own loss: uint8 pixels, and each labelled token's row and predicting position.

        With `always_tiles`, a batch without media gets a blank tile that carries no loss, so that the tower runs.
        """
        groups, tiles, errors = self._load(examples, share_prefix)
        origins = tuple(sample.origin for group in groups for sample in group.samples)
        num_tokens = sum(sum(group.lengths()) for group in groups)
        if always_tiles and not len(tiles):
            groups, tiles = [*groups, self._filler(1)], self.processor.empty_tiles(1).zero_()
        groups = groups or [self._filler(0)]
        inputs, starts = self._lay_out(groups)
        inputs["use_cache"] = False
        if self.packing:
            inputs["packing"] = Packing([group.lengths() for group in groups])
        if len(tiles):
            inputs["pixel_values"] = tiles.unsqueeze(0)

        positions, labels, rows = [], [], []
        for group, start in zip(groups, starts, strict=True):
            skipped = 0  # the own tokens of the samples before this one
            for sample in group.samples:
                predicting = np.flatnonzero(sample.labels[1:] != IGNORE_INDEX)
                labels.append(sample.labels[predicting + 1])
                positions.append(start + predicting + skipped * (predicting >= group.shared))
                rows.append(np.full_like(predicting, sample.row))
                skipped += len(sample.ids) - group.shared
        targets = {"positions": _joined(positions), "labels": _joined(labels), "rows": _joined(rows)}
        return Microbatch(inputs, targets, len(targets["labels"]), num_tokens, origins, tuple(errors))

    def _load(
        self, examples: Sequence[Example], share_prefix: bool
    ) -> tuple[list[_Group], torch.Tensor, list[DataError]]:
        groups: dict[int, _Group] = {}
        for index, example in enumerate(examples):
            ids, labels, visuals = self.processor.unfold(example)
            stored = example["pixel_values"]
            key = (share_prefix and int(stored["prefix"])) or -1 - index
            group = groups.setdefault(key, _Group([], visuals, int(stored["prefix_length"])))
            group.samples.append(_Sample(ids, labels, stored["origin"], index))

        tiles = self.processor.empty_tiles(sum(visual.tiles for group in groups.values() for visual in group.visuals))
        loaded, errors, filled = [], [], 0
        for group in groups.values():
            count = sum(visual.tiles for visual in group.visuals)
            try:
                self.processor.load_tiles(group.visuals, tiles[filled : filled + count])
            except DataError as error:
                errors += [DataError(**error.to_dict() | {"origin": sample.origin}) for sample in group.samples]
            else:
                loaded.append(group)
                filled += count
        return loaded, tiles[:filled], errors

    def _filler(self, tiles: int) -> _Group:
        """A sample that counts for nothing."""
        tokenizer = self.processor.tokenizer
        ids = np.array(
            [tokenizer.image_token_id] * tiles * self.processor.tokens_per_tile + [tokenizer.pad_token_id] * 2
        )
        return _Group([_Sample(ids, np.full_like(ids, IGNORE_INDEX))], [])

    def _lay_out(self, groups: list[_Group]) -> tuple[dict[str, Any], list[int]]:
        """The text arguments, and where each group starts among the flattened ids."""
        if self.packing:
            # A group is its first sample, then what each other sample adds, at the positions it would have alone.
            pieces = [
                (sample.ids, group.shared if index else 0)
                for group in groups
                for index, sample in enumerate(group.samples)
            ]
            batch = {
                "input_ids": _joined([ids[start:] for ids, start in pieces]).unsqueeze(0),
                "position_ids": _joined([np.arange(start, len(ids)) for ids, start in pieces]).unsqueeze(0),
                # With a cache or an attention mask, transformers lets packed samples see each other.
                "use_cache": False,
            }
            return batch, np.cumsum([0, *(sum(group.lengths()) for group in groups[:-1])]).tolist()
        rows = [group.samples[0].ids for group in groups]
        width = max(map(len, rows))
        mask = torch.arange(width) < torch.tensor([[len(row)] for row in rows])
        ids = torch.full(mask.shape, self.processor.tokenizer.pad_token_id).masked_scatter(mask, _joined(rows))
        return {"input_ids": ids, "attention_mask": mask.long()}, list(range(0, mask.numel(), width))


def _joined(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64, copy=False))
