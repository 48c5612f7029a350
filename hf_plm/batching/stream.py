"""Training on data that is never stored: each loader worker reads its share, and packs it a buffer at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.loader import Collate, Placement, Steps, loaded
from hf_plm.batching.samplers import TokenBudgetSampler
from hf_plm.data.infinite import Cursor, EndlessSources
from hf_plm.data.rejects import nothing_usable
from hf_plm.errors import DataError, UsageError
from hf_plm.processor import PLMProcessor
from hf_plm.processor.encoder import Encoder
from hf_plm.processor.example import Example

_FRUITLESS_BUFFERS = 10


class StreamFeed:
    """The order depends on the number of ranks and workers, so a run resumes only with the same of each.

    A position holds, for each worker, where its current buffer starts and how many of its batches were given. Resuming
    reads that buffer again, and skips whole files before it.
    """

    def __init__(
        self,
        sources: EndlessSources,
        processor: PLMProcessor,
        make_sampler: Callable[..., TokenBudgetSampler],
        place: Placement,
        buffer_size: int,
        total_steps: int,
        collate: Collate,
    ) -> None:
        self.total_steps = total_steps
        self.num_rows: int | None = None
        self._place = place
        self._stream = _Stream(sources, processor, collate, make_sampler, place, buffer_size)

    def steps(self, start: int = 0, position: Any = None) -> Steps:
        stream = self._stream
        stream.states = position or [None] * stream.readers
        stream.first_reader = start * self._place.accumulation % stream.readers
        self._states = list(stream.states)
        with closing(loaded(stream, self._place)) as items:
            for _ in range(start, self.total_steps):
                step = []
                for microbatch, reader, state in islice(items, self._place.accumulation):
                    self._states[reader] = state
                    step.append(microbatch)
                yield step

    def position(self) -> Any:
        return list(self._states)


@dataclass
class _Stream(torch.utils.data.IterableDataset[Any]):
    sources: EndlessSources
    processor: PLMProcessor
    collate: Collate
    make_sampler: Callable[..., TokenBudgetSampler]
    place: Placement
    buffer_size: int
    states: Any = None
    first_reader: int = 0  # A loader always asks its first worker first, so a resumed run renumbers them.

    @property
    def readers(self) -> int:
        return max(self.place.workers, 1)

    def __iter__(self) -> Iterator[tuple[Microbatch, int, Any]]:
        worker = torch.utils.data.get_worker_info()
        reader = (self.first_reader + (worker.id if worker else 0)) % self.readers
        try:
            for microbatch, state in self._microbatches(reader):
                yield microbatch, reader, state
        except UsageError as error:
            # Sent, not raised, so that the loop can stop every rank together.
            while True:
                yield Microbatch({}, {}, 0, 0, fatal=error), reader, None

    def _microbatches(self, reader: int) -> Iterator[tuple[Microbatch, Any]]:
        shard = self.place.rank * self.readers + reader
        state = self.states[reader] or {"buffer": 0, "given": 0, "cursors": [{} for _ in self.sources.weights]}
        buffer, given = state["buffer"], state["given"]
        cursors = [Cursor(**cursor) for cursor in state["cursors"]]
        shards = self.place.ranks * self.readers
        records = [self.sources.records(index, cursor, shard, shards) for index, cursor in enumerate(cursors)]
        errors: list[DataError] = []
        fruitless = 0
        while True:
            start = [asdict(cursor) for cursor in cursors]
            seed = self.place.seed_for(shard, buffer)
            examples = self._fill(records, seed, errors)
            if shard == buffer == 0:
                self.sources.warn_of_unseen_columns()
            fruitless = 0 if examples else fruitless + 1
            if fruitless == _FRUITLESS_BUFFERS:
                raise nothing_usable("the stream", errors)
            for index, batch in enumerate(self.make_sampler(examples, 1, seed) if examples else ()):
                if index >= given:
                    rows = [examples[row] for row in batch]
                    microbatch = self.collate(rows, seed)
                    shortened = sum(bool(row["shortened"]) for row in rows)
                    yield (
                        microbatch._replace(errors=(*errors, *microbatch.errors), shortened=shortened),
                        {"buffer": buffer, "given": index + 1, "cursors": start},
                    )
                errors = []
            buffer, given = buffer + 1, 0

    def _fill(self, records: list[Iterator[Any]], seed: int, errors: list[DataError]) -> list[Example]:
        encoder, weights, examples = Encoder(self.processor), np.array(self.sources.weights), []
        counts = np.random.default_rng(seed).multinomial(self.buffer_size, weights / weights.sum())
        for source, count in zip(records, counts, strict=True):
            for outcome in self.sources.take(source, count):
                result = outcome if isinstance(outcome, DataError) else encoder.example_or_error(outcome[1])
                if isinstance(result, DataError):
                    errors.append(result)
                else:
                    examples.append(result)
        return examples
