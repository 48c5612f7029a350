"""Training on data that is never stored: each loader worker reads its share, and packs it a buffer at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from hf_plm.data.feeds import Collate, Placement, Steps, loaded
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.mixtures import Ingredient
from hf_plm.data.read import ReadOptions, parse_records
from hf_plm.data.reading.rows import RowReader
from hf_plm.data.reading.sources import Part, parts_of
from hf_plm.data.rejects import nothing_usable
from hf_plm.data.samplers import TokenBudgetSampler
from hf_plm.errors import DataError, UsageError
from hf_plm.processor import PLMProcessor
from hf_plm.processor.processor import Example

_FRUITLESS_BUFFERS = 10
_MAY_BE_EMPTY_BYTES = 2**14


@dataclass
class _Cursor:
    """How far one reader is through one source, which it reads round and round."""

    lap: int = 0
    part: int = 0
    record: int = 0


class StreamFeed:
    """The order depends on the number of ranks and workers, so a run resumes only with the same of each.

    A position holds, for each worker, where its current buffer starts and how many of its batches were given. Resuming
    reads that buffer again, and skips whole files before it.
    """

    def __init__(
        self,
        mix: list[Ingredient],
        options: ReadOptions,
        processor: PLMProcessor,
        collate: Collate,
        make_sampler: Callable[..., TokenBudgetSampler],
        place: Placement,
        buffer_size: int,
        total_steps: int,
    ) -> None:
        self.total_steps = total_steps
        self._place = place
        sources = [_parts(one, options) for one in mix]
        if not all(one.weight for one in mix):  # Without weights, sources are simply joined.
            sources = [[part for parts in sources for part in parts]]
        if not all(sources):
            raise nothing_usable("the stream", ())
        weights = np.array([one.weight or 1 for one in mix[: len(sources)]])
        self.description = [
            [part.name.rpartition("/")[2], part.size] for parts in sources for part in parts
        ] + weights.tolist()
        self._stream = _Stream(
            sources,
            weights / weights.sum(),
            replace(options, media_root=None),
            processor,
            collate,
            make_sampler,
            place,
            buffer_size,
        )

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


def _parts(ingredient: Ingredient, options: ReadOptions) -> list[Part]:
    """The source's parts, with their media root, and without empty files, which would starve their reader."""
    root = replace(options, media_root=ingredient.media_root or options.media_root).root
    known_columns = RowReader(options.columns).known_columns
    return [
        part._replace(root=root or part.root)
        for part in parts_of(ingredient.source, options.split, streaming=True)
        if part.size is None or part.size > _MAY_BE_EMPTY_BYTES or next(part.records(known_columns), None)
    ]


@dataclass
class _Stream(torch.utils.data.IterableDataset[Any]):
    sources: list[list[Part]]
    shares: np.ndarray
    options: ReadOptions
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
        state = self.states[reader] or {"buffer": 0, "given": 0, "cursors": [{} for _ in self.sources]}
        buffer, given = state["buffer"], state["given"]
        cursors = [_Cursor(**cursor) for cursor in state["cursors"]]
        records = [self._records(index, cursor, shard) for index, cursor in enumerate(cursors)]
        errors: list[DataError] = []
        fruitless = 0
        while True:
            start = [copy.copy(vars(cursor)) for cursor in cursors]
            seed = self.place.seed_for(shard, buffer)
            examples = self._fill(records, seed, errors)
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
        conversations = []
        counts = np.random.default_rng(seed).multinomial(self.buffer_size, self.shares)
        for source, count in zip(records, counts, strict=True):
            for outcome in parse_records(islice(source, count), RowReader(self.options.columns), self.options):
                if isinstance(outcome, DataError):
                    errors.append(outcome)
                else:
                    conversations.append(outcome[1])
        results = list(self.processor.encode_each(conversations))
        errors += [result for result in results if isinstance(result, DataError)]
        return [result for result in results if not isinstance(result, DataError)]

    def _records(self, index: int, cursor: _Cursor, shard: int) -> Iterator[tuple[Part, str, Any]]:
        """This shard's records of a source, for ever: whole files where they divide evenly, else every n-th row."""
        parts = self.sources[index]
        shards = self.place.ranks * self.readers
        by_file = len(parts) % shards == 0 or len(parts) >= 8 * shards
        known_columns = RowReader(self.options.columns).known_columns
        while True:
            order = np.random.default_rng([self.place.seed, index, cursor.lap]).permutation(len(parts)).tolist()
            own = order[shard::shards] if by_file else order
            empty = cursor.part == cursor.record == 0
            for number in own[cursor.part :]:
                for origin, value in islice(parts[number].records(known_columns), cursor.record, None):
                    cursor.record += 1
                    empty = False
                    # The lap shifts the turns, so that with fewer rows than readers each still gets some.
                    if by_file or (cursor.record + cursor.part + cursor.lap) % shards == shard:
                        yield parts[number], origin, value
                cursor.part, cursor.record = cursor.part + 1, 0
            if empty:
                raise nothing_usable(parts[own[0]].name, ())
            cursor.lap, cursor.part = cursor.lap + 1, 0
