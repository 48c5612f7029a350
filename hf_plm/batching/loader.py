"""A rank's microbatches, step by step, loaded ahead by worker processes."""

import math
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.planning import Step

Collate = Callable[[list[Any], int], Microbatch]  # takes rows, and a seed for what it does at random
Steps = Generator[list[Microbatch], None, None]


@dataclass(frozen=True)
class Placement:
    """A process's share of each step."""

    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    workers: int = 0
    pin_memory: bool = False
    seed: int = 0

    @property
    def slots(self) -> int:
        """A step's microbatches over all ranks. Plans depend on this alone, so ranks and accumulation can be traded."""
        return self.ranks * self.accumulation

    @property
    def own_slots(self) -> range:
        return range(self.rank, self.slots, self.ranks)

    def seed_for(self, *place: int) -> int:
        return int(np.random.SeedSequence([self.seed, *place]).generate_state(1)[0])


class Feed(Protocol):
    total_steps: int
    num_rows: int | None  # unknown for a stream

    def steps(self, start: int = 0, position: Any = None) -> Steps: ...

    def position(self) -> Any:
        """What `steps` needs, beside the step, to go on after the last step that it gave."""


class PlannedFeed:
    """Rows of a dataset, in the steps that `plan` gives for each epoch."""

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        plan: Callable[[int], Sequence[Step]],
        place: Placement,
        epochs: float = 1,
        total_steps: int | None = None,
    ) -> None:
        self._batches, self._plan, self._place = Batches(dataset, collate), plan, place
        self.num_rows: int | None = len(dataset)
        self.total_steps = total_steps or sum(
            math.ceil(len(plan(epoch)) * min(epochs - epoch, 1)) for epoch in range(math.ceil(epochs))
        )

    def steps(self, start: int = 0, position: Any = None) -> Steps:
        place = self._place
        planned = islice(enumerate(chain.from_iterable(map(self._plan, count()))), start, self.total_steps)
        requests = ((step[slot], place.seed_for(number, slot)) for number, step in planned for slot in place.own_slots)
        with closing(loaded(self._batches, place, requests)) as microbatches:
            while step := list(islice(microbatches, place.accumulation)):
                yield step

    def position(self) -> None:
        return None


class Batches(torch.utils.data.Dataset[Any]):
    """Indexed by some rows and a seed, it gives what `collate` makes of them."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any], int], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, request: tuple[list[int], int]) -> Any:
        indices, seed = request
        fetch = getattr(self._dataset, "__getitems__", None)
        return self._collate(fetch(indices) if fetch and indices else [self._dataset[index] for index in indices], seed)


def loaded(
    dataset: torch.utils.data.Dataset[Any], place: Placement, requests: Iterable[Any] | None = None
) -> Generator[Any, None, None]:
    """The dataset's items, in order. Close the generator to end its workers."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=place.workers,
        pin_memory=place.pin_memory,
        # A step takes all its microbatches at once, so a whole step must be ready.
        prefetch_factor=max(2, math.ceil(place.accumulation / place.workers) + 1) if place.workers else None,
        worker_init_fn=_outlive_signals,
        generator=torch.Generator(),
    )
    iterator: Iterator[Any] = iter(loader)
    try:
        yield from iterator
    finally:
        # Left to the end of the process, they would be sent the SIGTERM that they ignore.
        getattr(iterator, "_shutdown_workers", lambda: None)()


def _unchanged(item: Any) -> Any:
    return item


def _outlive_signals(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the loop needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
