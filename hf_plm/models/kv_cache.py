"""Keys and values for generation, in which a prefix is stored once however many rows go on from it."""

from collections.abc import Sequence

import numpy as np
import torch

_STEPS_PER_GROWTH = 64


class KVCache:
    """Each layer has one run of slots: the packed prompts, then each lane's first new token, its second, and so on.

    A lane holds one row while it is decoded. Its row of a mask says which slots are its own.
    """

    def __init__(self, num_prompt_tokens: int, num_lanes: int, device: torch.device) -> None:
        self._start, self._num_lanes = num_prompt_tokens, num_lanes
        self._layers: dict[int, torch.Tensor] = {}  # [keys and values, heads, slots, channels]
        # For each lane and slot: the token's position in that lane's row, or -1 if it is not part of it.
        self._positions = torch.full((num_lanes, num_prompt_tokens + num_lanes), -1, dtype=torch.int32, device=device)
        self._slots = self._visible = self._now = torch.empty(0)

    def store_prompts(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._layers[layer] = torch.cat([key, value])

    def start_row(self, lane: int, token_indices: np.ndarray) -> None:
        """Give a lane to the row whose prompt is at these places among the packed ones."""
        positions = torch.full((self._positions.shape[1],), -1, dtype=torch.int32)
        positions[token_indices] = torch.arange(len(token_indices), dtype=torch.int32)
        self._positions[lane] = positions

    def start_step(self, lanes: Sequence[int], steps: Sequence[int], positions: torch.Tensor) -> None:
        """Make room for one token in each of these lanes, to come after `steps` new ones."""
        end = self._start + (max(steps) + 1) * self._num_lanes
        if end > self._positions.shape[1]:
            room = end - self._positions.shape[1] + _STEPS_PER_GROWTH * self._num_lanes
            self._positions = torch.nn.functional.pad(self._positions, (0, room), value=-1)
        own_lanes, own_steps = torch.tensor([lanes, steps], device=positions.device)
        self._slots, self._now = self._start + own_steps * self._num_lanes + own_lanes, positions[:, None]
        self._positions[own_lanes, self._slots] = positions.int()
        self._visible = self._positions[own_lanes, :end]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store one token for each row, and attend from it. All three are [1, heads, rows, channels]."""
        stored, end = self._layers[layer], self._visible.shape[1]
        if end > stored.shape[2]:
            room = end - stored.shape[2] + _STEPS_PER_GROWTH * self._num_lanes
            stored = self._layers[layer] = torch.nn.functional.pad(stored, (0, 0, 0, room))
        stored.index_copy_(2, self._slots, torch.cat([key, value]))
        earliest = (self._now - window + 1).clamp(min=0) if window else 0
        mask = (self._visible >= earliest) & (self._visible <= self._now)
        # The heads that share a key are taken as more rows, so that no kernel needs a copy of the keys for each.
        groups = query.shape[1] // key.shape[1]
        output = torch.nn.functional.scaled_dot_product_attention(
            query.reshape(1, key.shape[1], -1, query.shape[3]),
            stored[:1, :, :end],
            stored[1:, :, :end],
            mask.repeat(groups, 1),
            scale=scale,
        )
        return output.reshape(query.shape).transpose(1, 2)
