"""`Packing`: which tokens of a packed row belong to which sample."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch


class Segment(NamedTuple):
    """A sample's own tokens, which may be none. Its first `prefix_length` are those of an earlier sample."""

    length: int
    prefix_length: int = 0
    parent: int = 0  # the segment of that earlier sample


class KernelIndices(NamedTuple):
    """A packing, as a variable-length attention kernel takes it."""

    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    key_index: torch.Tensor | None  # which keys to gather, if any prefix is shared


class Packing:
    """A packed row as segments, one for each sample."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.lengths: list[int] = []
        self.key_lengths: list[int] = []  # of each segment together with its prefix
        self._pieces: list[list[tuple[int, int]]] = []  # each sample, as segments and how much of each it takes
        for index, (length, prefix_length, parent) in enumerate(segments):
            pieces, missing = [], prefix_length
            for segment, taken in self._pieces[parent] if prefix_length else ():
                if min(taken, missing):
                    pieces.append((segment, min(taken, missing)))
                    missing -= pieces[-1][1]
            self._pieces.append([*pieces, (index, length)])
            self.lengths.append(length)
            self.key_lengths.append(prefix_length + length)
        self._kernel_indices: dict[torch.device, KernelIndices] = {}

    @staticmethod
    def from_positions(position_ids: torch.Tensor) -> "Packing":
        """A new sample starts wherever the positions do not go up by one."""
        starts = (position_ids.diff() != 1).nonzero().flatten().add(1).tolist()
        ends = [*starts, len(position_ids)]
        return Packing(Segment(end - start) for start, end in zip([0, *starts], ends, strict=True))

    @property
    def shares_prefix(self) -> bool:
        return self.lengths != self.key_lengths

    def token_indices(self) -> list[np.ndarray]:
        """For each sample, where its tokens are in the packed row."""
        starts = [0, *accumulate(self.lengths)]
        return [
            np.concatenate([np.arange(starts[segment], starts[segment] + taken) for segment, taken in pieces])
            for pieces in self._pieces
        ]

    def keys_by_segment(self, states: torch.Tensor, dim: int) -> list[torch.Tensor]:
        """For each segment that has tokens, the states that it attends to: its prefix's, then its own."""
        # One split, because the gradient of each separate slice would be as large as the whole.
        own = states.split(self.lengths, dim)
        return [
            torch.cat([own[segment].narrow(dim, 0, taken) for segment, taken in pieces], dim)
            if pieces[1:]
            else own[index]
            for index, pieces in enumerate(self._pieces)
            if self.lengths[index]
        ]

    def kernel_indices(self, device: torch.device) -> KernelIndices:
        """Made once, and used by every layer."""

        def offsets(lengths: list[int]) -> torch.Tensor:
            used = [length for length, own in zip(lengths, self.lengths, strict=True) if own]
            return torch.tensor([0, *accumulate(used)], dtype=torch.int32).to(device, non_blocking=True)

        if device not in self._kernel_indices:
            key_index = None
            if self.shares_prefix:
                key_index = torch.cat(self.keys_by_segment(torch.arange(sum(self.lengths)), 0))
                key_index = key_index.to(device, non_blocking=True)
            self._kernel_indices[device] = KernelIndices(offsets(self.lengths), offsets(self.key_lengths), key_index)
        return self._kernel_indices[device]
