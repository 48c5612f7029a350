"""Sources that are read round and round, in shares, from a place that can be saved."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hf_plm.data.mixes import Ingredient
from hf_plm.data.outcomes import Outcome, ReadOptions, parse_records, parts_in
from hf_plm.data.parse import RowReader
from hf_plm.data.shards import Part
from hf_plm.data.sources import no_rows

logger = logging.getLogger(__name__)

_MAY_BE_EMPTY_BYTES = 2**14


@dataclass
class Cursor:
    """How far one reader is through one source."""

    lap: int = 0
    part: int = 0
    record: int = 0


class EndlessSources:
    """Weighted sources or, without weights, all of them joined into one."""

    def __init__(self, mix: Sequence[Ingredient], options: ReadOptions, seed: int) -> None:
        self._options, self._seed = options, seed
        groups = [[one] for one in mix] if all(one.weight for one in mix) else [list(mix)]
        self.weights = [group[0].weight or 1 for group in groups]
        self._reader = RowReader(options.columns)
        self._parts = [list(filter(self._has_rows, parts_in(group, options, streaming=True))) for group in groups]
        if not all(self._parts):
            raise no_rows("the stream")

    def _has_rows(self, part: Part) -> bool:
        """An empty file would starve its reader."""
        return part.size is None or part.size > _MAY_BE_EMPTY_BYTES or any(part.records(self._reader.known_columns))

    @property
    def description(self) -> list[Any]:
        """What a resumed run recognises them by, without reading them."""
        return [[part.name.rpartition("/")[2], part.size] for parts in self._parts for part in parts] + self.weights

    def take(self, records: Iterator[tuple[Part, str, Any]], count: int) -> Iterator[Outcome]:
        return parse_records(islice(records, count), self._reader, self._options)

    def warn_of_unseen_columns(self) -> None:
        """Not an error, as it is for stored data: they may be in files that are still to come."""
        if unseen := self._reader.unseen_columns:
            logger.warning("columns maps %s, which none of the stream's first rows has. Check the spelling.", unseen)

    def records(self, source: int, cursor: Cursor, shard: int, shards: int) -> Iterator[tuple[Part, str, Any]]:
        """A shard's records of a source, for ever: whole files where they divide evenly, else every n-th row."""
        parts = self._parts[source]
        by_file = len(parts) % shards == 0 or len(parts) >= 8 * shards
        while True:
            order = np.random.default_rng([self._seed, source, cursor.lap]).permutation(len(parts)).tolist()
            own = order[shard::shards] if by_file else order
            empty = cursor.part == cursor.record == 0
            for number in own[cursor.part :]:
                for origin, value in islice(parts[number].records(self._reader.known_columns), cursor.record, None):
                    cursor.record += 1
                    empty = False
                    # The lap shifts the turns, so that with fewer rows than readers each still gets some.
                    if by_file or (cursor.record + cursor.part + cursor.lap) % shards == shard:
                        yield parts[number], origin, value
                cursor.part, cursor.record = cursor.part + 1, 0
            if empty:
                raise no_rows(parts[own[0]].name)
            cursor.lap, cursor.part = cursor.lap + 1, 0
