"""`TokenBudgetSampler`: which rows travel together."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from datasets import Dataset
from torch.utils.data import Sampler

from hf_plm.batching.planning import Limits, Sizes, Step, packed_steps, padded_steps, steps_in_order, stretched
from hf_plm.data.columns import as_integers, column
from hf_plm.errors import UsageError, require_at_least
from hf_plm.processes import no_garbage_collection


class TokenBudgetSampler(Sampler[list[int]]):
    """Batches of row indices that hold at most `max_tokens`, for a `DataLoader`'s `batch_sampler`.

    Each row appears once an epoch, and every rank takes the same number of steps; in the last one, a rank's batch may
    be empty. The order follows `seed` and `set_epoch`, and so may `len`. Without `packing`, padding counts as tokens.

    `max_batch_tiles` caps the sum of `tiles`, and `max_rows` the rows, in a batch. With `max_tokens=None`, batches are
    simply `max_rows` long. Rows with the same non-zero key in `prefixes` travel together, up to `max_group_size` at a
    time, and their first `prefix_lengths` tokens and their tiles count once.

    The sampler already deals batches among ranks, so do not pass its loader to `accelerator.prepare`.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int | None = 16384,
        packing: bool = True,
        num_replicas: int = 1,
        rank: int = 0,
        seed: int = 0,
        *,
        tiles: Iterable[int] | None = None,
        max_batch_tiles: int | None = None,
        max_rows: int | None = None,
        prefixes: Iterable[int] | None = None,
        prefix_lengths: Iterable[int] | None = None,
        max_group_size: int | None = None,
    ) -> None:
        require_at_least(1, max_tokens=max_tokens, num_replicas=num_replicas, max_batch_tiles=max_batch_tiles)
        require_at_least(1, max_rows=max_rows, max_group_size=max_group_size)
        require_at_least(0, seed=seed)
        if not 0 <= rank < num_replicas:
            raise UsageError(
                f"rank is {rank}. With num_replicas={num_replicas} it must be from 0 to {num_replicas - 1}."
            )
        if max_tokens is None and max_rows is None:
            raise UsageError("Nothing limits a batch. Set max_tokens or max_rows.")
        if max_batch_tiles and tiles is None:
            raise UsageError('max_batch_tiles needs each row\'s tile count. Pass tiles=examples["tiles"].')
        if prefixes is not None and (prefix_lengths is None or not packing):
            raise UsageError("Sharing prefixes needs prefix_lengths, and packing.")
        self.packing, self.num_replicas, self.rank, self.seed = packing, num_replicas, rank, seed
        self._lengths = as_integers(lengths)
        self._tiles, self._prefixes, self._prefix_lengths = (
            self._per_row(one) for one in (tiles, prefixes, prefix_lengths)
        )
        self._limits = Limits(*(limit or sys.maxsize for limit in (max_tokens, max_batch_tiles, max_rows)))
        self._max_group_size = min(max_group_size or sys.maxsize, self._limits.rows)
        self._has_budget = max_tokens is not None
        self._epoch, self._min_steps = 0, 0
        self._planned: tuple[int, list[Step]] | None = None
        require_at_least(0, **{"The shortest length": self._lengths.min(initial=0)})
        _require_within(self._lengths, self._limits.tokens, "tokens", "max_tokens", "max_length")
        _require_within(self._tiles, self._limits.tiles, "tiles", "max_batch_tiles", "max_tiles and max_frames")

    def _per_row(self, values: Iterable[int] | None) -> np.ndarray:
        array = np.zeros_like(self._lengths) if values is None else as_integers(values)
        if len(array) != len(self._lengths):
            raise UsageError(f"There are {len(self._lengths)} lengths, but {len(array)} values of another column.")
        return array

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def equalize(self, epochs: int) -> None:
        """Give the first `epochs` epochs one length, the longest, for a caller that reads `len` only once."""
        self._min_steps = max(len(self._plan(epoch)) for epoch in range(epochs))
        self._planned = None

    def __len__(self) -> int:
        return len(self.steps(self._epoch))

    def __iter__(self) -> Iterator[list[int]]:
        return (list(step[self.rank]) for step in self.steps(self._epoch))

    def steps(self, epoch: int) -> list[Step]:
        """An epoch's steps, each with the batches of all ranks."""
        if self._planned is None or self._planned[0] != epoch:
            self._planned = epoch, self._plan(epoch)
        return self._planned[1]

    def _plan(self, epoch: int) -> list[Step]:
        random = np.random.default_rng([self.seed, epoch])
        # A plan is a million small lists and no cycles; scanning them again and again would double the time.
        with no_garbage_collection():
            rows, starts = self._groups(random)
            sizes = self._sizes(rows, starts)
            if not self._has_budget:
                steps = steps_in_order(sizes, self._limits, self.num_replicas, list(range(len(starts) - 1)))
            elif self.packing:
                steps = packed_steps(sizes, self._limits, self.num_replicas)
            else:
                steps = padded_steps(sizes, self._limits, self.num_replicas, random)
            if steps:
                steps = stretched(steps, self._min_steps)
            indices, edges = rows.tolist(), starts.tolist()
            if len(indices) == len(edges) - 1:  # Groups of one; this is a second quicker for a million.
                return [[[indices[group] for group in batch] for batch in step] for step in steps]
            return [
                [[row for group in batch for row in indices[edges[group] : edges[group + 1]]] for batch in step]
                for step in steps
            ]

    def tokens_computed(self) -> int:
        """The tokens in the first epoch, without padding and with each shared prefix once."""
        return int(self._sizes(*self._groups(np.random.default_rng([self.seed, 0]))).tokens.sum())

    def _sizes(self, rows: np.ndarray, starts: np.ndarray) -> Sizes:
        first, size = rows[starts[:-1]], np.diff(starts)
        total = np.diff(np.append(0, self._lengths[rows].cumsum())[starts])
        return Sizes(total - (size - 1) * self._prefix_lengths[first], self._tiles[first], size)

    def _groups(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """All rows, in shuffled groups, and where each group starts and the last one ends."""
        rows = random.permutation(len(self._lengths))
        if not self._prefixes.any():
            return rows, np.arange(len(rows) + 1)
        groups: list[list[int]] = []
        unfilled: dict[int, tuple[list[int], int]] = {}  # by key: the group being filled, and its tokens
        columns = (rows, self._prefixes[rows], self._lengths[rows], self._prefix_lengths[rows])
        for row, key, length, shared in zip(*(values.tolist() for values in columns), strict=True):
            group, tokens = unfilled.get(key, ([], 0))
            tokens += length - shared
            if not (key and group) or len(group) == self._max_group_size or tokens > self._limits.tokens:
                group, tokens = [], length
                groups.append(group)
            group.append(row)
            unfilled[key] = group, tokens
        # Shuffled again, or large groups, whose first row comes sooner, would lead the epoch.
        groups = [groups[index] for index in random.permutation(len(groups))]
        return np.array([row for group in groups for row in group]), np.cumsum([0, *map(len, groups)])


def example_columns(examples: Any, share_prefix: bool) -> dict[str, Any]:
    """The sampler's per-row arguments, from a prepared dataset or a list of examples."""
    if isinstance(examples, list):
        slim = [
            {"length": one["length"], "tiles": one["tiles"], "pixel_values": {**one["pixel_values"], "data": None}}
            for one in examples
        ]
        examples = Dataset.from_list(slim)
    if "length" not in getattr(examples, "column_names", ()):
        raise UsageError("The dataset has no length column. Pass it through prepare_dataset first.")
    columns = {"lengths": column(examples, "length"), "tiles": column(examples, "tiles")}
    if share_prefix:
        columns["prefixes"] = column(examples, "pixel_values", "prefix")
        columns["prefix_lengths"] = column(examples, "pixel_values", "prefix_length")
    return {name: values.to_numpy() for name, values in columns.items()}


def _require_within(values: np.ndarray, limit: int, unit: str, setting: str, alternative: str) -> None:
    if over := int((values > limit).sum()):
        index = int(values.argmax())
        raise UsageError(
            f"{over} sample(s) exceed {setting}={limit}; the largest, at index {index}, has {values[index]} {unit}. "
            f"Raise {setting} to {values[index]}, or lower {alternative}."
        )
