"""Microbatches: `Batch` is what the loop needs from any task, and `PackedBatch` is a PLM's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import torch

from hf_plm.errors import DataError, UsageError
from hf_plm.rows.findings import Findings


@dataclass(kw_only=True)
class Batch:
    """The bookkeeping of a microbatch. A task's subclass adds its tensors as fields."""

    num_targets: int  # the `count` that its loss will give; the loop needs it before the first backward pass
    num_tokens: int
    origins: tuple[str, ...] = ()  # of its rows
    errors: tuple[DataError, ...] = ()  # of rows that are missing from it because they could not be loaded
    fatal_error: UsageError | None = None  # why a stream cannot go on
    findings: Findings | None = None  # from reading the rows of a stream
    num_shortened: int = 0  # rows of a stream that are not whole; stored rows were counted when they were prepared

    def to(self, device: torch.device) -> Self:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        """Called by `DataLoader`."""
        return self._map_tensors(torch.Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        tensors = {name: function(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


class KernelIndices(NamedTuple):
    """A packing, as a variable-length attention kernel takes it."""

    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    key_index: torch.Tensor | None  # which keys to gather, if any prefix is shared


class Packing:
    """How a packed row divides into segments, and which other segment each one may attend to.

    It is given as groups of lengths: a group's prefix, then what each of its samples adds. A sample that shares nothing
    is a prefix alone.
    """

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self.lengths: list[int] = []
        self.key_lengths: list[int] = []  # of each segment together with its prefix
        self._prefix_of: list[int | None] = []
        for prefix_length, *own_lengths in groups:
            self._prefix_of += [None] + [len(self.lengths)] * len(own_lengths)
            self.lengths += [prefix_length, *own_lengths]
            self.key_lengths += [prefix_length, *(prefix_length + length for length in own_lengths)]
        self._kernel_indices: dict[torch.device, KernelIndices] = {}

    @staticmethod
    def from_positions(position_ids: torch.Tensor) -> "Packing":
        """A new sample starts wherever the positions do not go up by one."""
        starts = (position_ids.diff() != 1).nonzero().flatten().add(1).tolist()
        return Packing([[end - start] for start, end in zip([0, *starts], [*starts, len(position_ids)], strict=True)])

    @property
    def shares_prefix(self) -> bool:
        return any(prefix is not None for prefix in self._prefix_of)

    def keys_by_segment(self, states: torch.Tensor, dim: int) -> list[torch.Tensor]:
        """For each segment, the states that it attends to: its prefix's, then its own."""
        # One split, because the gradient of each separate slice would be as large as the whole.
        pieces = states.split(self.lengths, dim)
        return [
            piece if prefix is None else torch.cat([pieces[prefix], piece], dim)
            for piece, prefix in zip(pieces, self._prefix_of, strict=True)
        ]

    def kernel_indices(self, device: torch.device) -> KernelIndices:
        """Made once, and used by every layer."""

        def offsets(lengths: list[int]) -> torch.Tensor:
            return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)

        if device not in self._kernel_indices:
            key_index = None
            if self.shares_prefix:
                key_index = torch.cat(self.keys_by_segment(torch.arange(sum(self.lengths)), 0))
                key_index = key_index.to(device, non_blocking=True)
            self._kernel_indices[device] = KernelIndices(offsets(self.lengths), offsets(self.key_lengths), key_index)
        return self._kernel_indices[device]


@dataclass(kw_only=True)
class PackedBatch(Batch):
    """Examples as a PLM takes them: one row with a `packing` or, with packing turned off, padded rows with a mask."""

    input_ids: torch.Tensor  # [rows, length]
    position_ids: torch.Tensor | None = None  # [1, length]
    packing: Packing | None = None
    attention_mask: torch.Tensor | None = None  # [rows, length]

    tiles: torch.Tensor  # uint8 [tiles, 3, S, S], perhaps none; a quarter of the floats' size to copy to the device
    image_mean: Sequence[float]
    image_std: Sequence[float]

    # One entry for each token that carries loss.
    target_positions: torch.Tensor  # of the state that predicts it, among the flattened ids
    target_ids: torch.Tensor
    target_rows: torch.Tensor  # the index of its example
