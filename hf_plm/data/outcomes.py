"""Each row of some sources as a conversation, or as the reason why it is none."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hf_plm.conversation import Conversation
from hf_plm.data.cache import downloads_folder
from hf_plm.data.mixes import Ingredient
from hf_plm.data.parse import RowReader
from hf_plm.data.schema import saved_conversation
from hf_plm.data.shards import Part, parts_of
from hf_plm.errors import DataError
from hf_plm.media.remote import fetch, is_url, needs_opt_in

_DOWNLOADS_AT_ONCE = 16
Outcome = tuple[str, Conversation] | DataError  # a row's shape and conversation, or why it has none


@dataclass(frozen=True)
class ReadOptions:
    media_root: str | os.PathLike[str] | None = None
    columns: Mapping[str, str] | None = None
    split: str | None = None
    allow_urls: bool = False
    past_broken_files: bool = False  # Count a file that cannot be read to its end as one more bad row, for a report.


def parts_in(mix: Iterable[Ingredient], options: ReadOptions, streaming: bool = False) -> list[Part]:
    """The parts of all the sources. Media paths start at the source's own root, or the options', or the data file."""
    parts = []
    for source, _, own_root in mix:
        name = own_root or options.media_root
        root = Path(name).expanduser().resolve() if name else None
        if root and not root.is_dir():
            raise DataError("media_root is not a folder", "Check the path.", origin=str(name))
        parts += [part._replace(root=root or part.root) for part in parts_of(source, options.split, streaming)]
    return parts


def outcomes(parts: list[Part], options: ReadOptions) -> Iterator[Outcome]:
    """Every row of the parts, in order."""
    reader = RowReader(options.columns)

    def records() -> Iterator[tuple[Part, str, Any]]:
        for part in parts:
            try:
                yield from ((part, *record) for record in part.records(reader.known_columns))
            except DataError as error:
                if not options.past_broken_files:
                    raise
                yield part, part.name, error

    yield from parse_records(records(), reader, options)
    if unseen := reader.unseen_columns:
        raise DataError(f"columns maps {unseen}, which no row has", "Check the spelling.", cause="unknown shape")


def parse_records(
    records: Iterable[tuple[Part, str, Any]], reader: RowReader, options: ReadOptions
) -> Iterator[Outcome]:
    def parse(record: tuple[Part, str, Any]) -> Outcome:
        part, origin, value = record
        try:
            if isinstance(value, DataError):
                raise value
            if isinstance(value, dict) and value.keys() >= set(Conversation._fields):
                return "messages", saved_conversation(value)
            shape, conversation = reader.read(value, origin, str(part.root))
            if options.allow_urls:
                fetched = tuple(fetch(media, downloads_folder()) for media in conversation.media)
                return shape, conversation._replace(media=fetched)
            for media in conversation.media:
                if media.data is None and is_url(media.path):
                    raise needs_opt_in(f"the {media.name} is remote")
        except DataError as error:
            return error.at(origin)
        return shape, conversation

    if not options.allow_urls:
        yield from map(parse, records)
        return
    pending = iter(records)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        while group := list(islice(pending, 8 * _DOWNLOADS_AT_ONCE)):
            yield from pool.map(parse, group)
