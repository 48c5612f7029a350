"""`read_conversations`: any source to a cached `Dataset` of conversations."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset

from hf_plm.cache import (
    INFO_FILE,
    cache_entry,
    cache_folder,
    cache_key,
    downloads_folder,
    record_warnings,
    warn_about_source,
)
from hf_plm.config.values import Data
from hf_plm.core.conversation import OPTIONAL_COLUMNS, Conversation, Media
from hf_plm.core.origin import Origin
from hf_plm.data.other_conventions import refuse_other_conventions
from hf_plm.data.rejects import Summary, nothing_usable, read_rejects, reject_line, should_skip, write_rejects
from hf_plm.data.shared_media import conversations_with_media, share
from hf_plm.errors import DataError
from hf_plm.log import get_logger
from hf_plm.media.remote import fetch
from hf_plm.rows.parser import ParsedRow, RowNotes, RowParser, describe_left_out, describe_unused, local_only
from hf_plm.rows.paths import NOT_FOUND
from hf_plm.rows.shared_images import SharedImages
from hf_plm.run_folder import REJECTS_FILE
from hf_plm.sources.arrow import dataset_fingerprint, without_empty_columns
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.shards import Shard, list_shards
from hf_plm.sources.spec import DataSource
from hf_plm.sources.splits import names_split
from hf_plm.sources.text import Record
from hf_plm.storage import JsonDict, PathLike, read_json_file

logger = get_logger(__name__)

_ROWS_FILE, _NUMBERS_FILE, _MEDIA_FILE = "rows.arrow", "numbers.int64", "media.arrow"
_ROWS_PER_WRITE, _BYTES_PER_WRITE = 4096, 2**24

_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string(), "loss": pa.bool_()}))
_MEDIA = pa.list_(
    pa.struct(
        {
            "kind": pa.string(),
            "path": pa.string(),
            "data": pa.large_binary(),
            "start_time": pa.float64(),
            "end_time": pa.float64(),
            "bbox_map": pa.string(),
        }
    )
)
_SCHEMA = pa.schema(
    {
        "messages": _MESSAGES,
        "media": _MEDIA,
        "regions": pa.string(),
        "answers": pa.list_(pa.string()),
        "origin": pa.string(),
        "rejected": pa.struct({"messages": _MESSAGES, "media": _MEDIA, "regions": pa.string(), "error": pa.string()}),
        "row_columns": pa.string(),
        "annotation": pa.string(),
    }
)

_DOWNLOADS_AT_ONCE = 16


class Conversations(NamedTuple):
    """The usable rows of some sources, and an account of the others."""

    dataset: Dataset
    name: str
    row_formats: Counter[str]
    warnings: tuple[str, ...] = ()
    unused_keys: Mapping[str, int] = {}  # the number of rows that have each
    cache: Path | None = None  # None for a dataset that was given as conversations already
    media_file: Path | None = None  # in the cache, if the rows embed any media

    def errors(self) -> Iterator[DataError]:
        return read_rejects(self.cache / REJECTS_FILE) if self.cache else iter(())

    def numbers(self) -> np.ndarray:
        """Each row's number in its file."""
        return np.fromfile(self.cache / _NUMBERS_FILE, np.int64) if self.cache else np.arange(1, len(self.dataset) + 1)


def read_conversations(
    source: Data,
    media_root: PathLike | None = None,
    on_error: str = "raise",
    *,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Sequence[str] = (),
    box_format: str = "xywh",
    prompt: str | None = None,
    system: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    allow_urls: bool = False,
    rejects: PathLike | None = None,
) -> Dataset:
    """Read conversations in any known row format. The result is cached until the source changes.

    Args:
        source (`str`, `os.PathLike`, `Dataset` or `list`):
            A file, folder, glob or Hub dataset, a list of those, a `Dataset`, or a list of rows.
        media_root (`str` or `os.PathLike`, *optional*): Where media paths start; by default, at the data file.
        on_error (`str`, *optional*, defaults to `"raise"`): `"raise"` stops at a bad row, and `"skip"` leaves it out.
        columns (`dict[str, str]`, *optional*): Our column names and yours, as in `{"question": "q"}`.
        ignore_columns (`list[str]`, *optional*): Keys to pass over. Any other unused key is named in a warning.
        box_format (`str`, *optional*, defaults to `"xywh"`):
            What `bbox` holds: `"xywh"`, `"xyxy"` or `"cxcywh"`, in pixels; or one of those with `_fractions` or
            `_thousandths` after it.
        prompt (`str`, *optional*): The question for rows that have none.
        system (`str`, *optional*): The system text for rows that have none.
        encoding (`str`, *optional*): That of the text files; by default, UTF-8, UTF-16 or UTF-32.
        split (`str`, *optional*): The split to read, also of a column `split`; by default, `"train"`.
        allow_urls (`bool`, *optional*, defaults to `False`): Whether to fetch media from http and https addresses.
        rejects (`str` or `os.PathLike`, *optional*):
            The file that lists skipped rows. By default it lies in the cache, and a warning names it.

    Returns:
        `Dataset`: With the columns `messages`, `media`, `regions`, `answers` and `origin`; `rejected`, if any
        row is a preference pair; and `annotation`, if any has options, a class, objects or moments.

    Raises:
        `DataError`: For the first bad row, unless skipping, and if no row can be used.

    Example:

    ```python
    >>> rows = read_conversations([{"q": "Two and two?", "answer": 4}], columns={"question": "q"})
    >>> [message["content"] for message in rows[0]["messages"]]
    ['Two and two?', '4']
    ```
    """
    options = ReadOptions(
        media_root=media_root,
        columns=columns,
        ignore_columns=ignore_columns,
        box_format=box_format,
        prompt=prompt,
        system=system,
        encoding=encoding,
        split=split,
        allow_urls=allow_urls,
        skip_bad_rows=should_skip(on_error),
    )
    rows = read_rows([DataSource(source)], options)
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    refuse_other_conventions(rows.dataset, rows.errors())
    warn_of_unused_keys(rows)
    summary = Summary(len(rows.dataset), skipped=Counter(error.cause for error in rows.errors()))
    if rejects:
        write_rejects(Path(rejects), "read", rows.errors())
    if summary.skipped and rows.cache:
        logger.warning("%s: %s. The skipped rows are in %s", rows.name, summary, rejects or rows.cache / REJECTS_FILE)
    return rows.dataset


def read_rows(sources: Sequence[DataSource], options: ReadOptions) -> Conversations:
    """The rows of all the sources, end to end."""
    data = sources[0].data
    is_as_read = not options.media_root and options.box_format == "xywh" and options.system is None
    if len(sources) == 1 and isinstance(data, Dataset) and is_as_read and (folder := _cache_of(data)):
        options.require_no_reading("the dataset")
        return Conversations(data, "the dataset", Counter(), media_file=_media_file(_read_info(folder)))
    with record_warnings() as warnings:
        shards = list_shards(sources, options)
    splits = [source.split for source in sources]
    name = ", ".join((one.path or shards[0].name) + (f" ({one.split})" if one.split else "") for one in sources)
    folder, is_new = cache_entry(
        cache_key([(shard.name, shard.media_root, shard.version) for shard in shards], options, splits),
        write=partial(_write_rows, shards, name, options),
        is_usable=partial(_is_usable, retry_downloads=options.retry_downloads),
    )
    info = _read_info(folder)
    if not is_new:
        for text in info["warnings"]:
            warn_about_source(text)
    dataset = conversations_with_media(folder / _ROWS_FILE, cache_folder() / info["media_file"], folder.name)
    rows = Conversations(
        dataset=without_empty_columns(dataset, OPTIONAL_COLUMNS),
        name=name,
        row_formats=Counter(info["row_formats"]),
        warnings=(*warnings, *info["warnings"]),
        unused_keys=info["unused_keys"],
        cache=folder,
        media_file=_media_file(info),
    )
    if not options.skip_bad_rows and (error := next((error for error in rows.errors() if error.is_fault), None)):
        raise error
    return rows


def warn_of_unused_keys(rows: Conversations) -> None:
    if rows.unused_keys:
        logger.warning("%s: %s", rows.name, describe_unused(rows.unused_keys))


def _cache_of(dataset: Dataset) -> Path | None:
    """Its folder, if the dataset is just as `read_conversations` gave it. Any other must be read again, to check it."""
    folder = cache_folder() / dataset_fingerprint(dataset)
    return folder if (folder / INFO_FILE).is_file() and dataset.format["type"] is None else None


def _read_info(folder: Path) -> JsonDict:
    return read_json_file(folder / INFO_FILE)


def _media_file(info: JsonDict) -> Path | None:
    return cache_folder() / info["media_file"] if info["embeds_media"] else None


def _is_usable(folder: Path, retry_downloads: bool) -> bool:
    if retry_downloads and any(
        error.cause in ("failed download", NOT_FOUND) for error in read_rejects(folder / REJECTS_FILE)
    ):
        return False
    return (cache_folder() / _read_info(folder)["media_file"]).exists()


def _write_rows(shards: list[Shard], name: str, options: ReadOptions, folder: Path) -> None:
    rows = RecordParser(options).parse_shards(shards)
    row_formats: Counter[str] = Counter()
    notes, embedded_bytes = RowNotes(), 0
    media_field = _SCHEMA.field("media")
    with record_warnings() as warnings:
        with (
            pa.ipc.new_stream(str(folder / _ROWS_FILE), _SCHEMA) as rows_writer,
            pa.ipc.new_stream(str(folder / _MEDIA_FILE), pa.schema([media_field])) as media_writer,
            (folder / _NUMBERS_FILE).open("wb") as numbers,
            (folder / REJECTS_FILE).open("w", encoding="utf-8") as rejects,
        ):
            for batch in _in_batches(_usable(rows, rejects, options.skip_bad_rows)):
                # Arrow takes a named tuple as a struct, field by field.
                structs = pa.array([row.conversation for row in batch], pa.struct(_SCHEMA))
                columns = pa.RecordBatch.from_struct_array(structs)
                media_writer.write_batch(columns.select(["media"]))
                index = _SCHEMA.get_field_index("media")
                rows_writer.write_batch(columns.set_column(index, media_field, pa.nulls(len(batch), media_field.type)))
                numbers.write(np.array([row.read_at.number for row in batch], np.int64).tobytes())
                embedded_bytes += columns["media"].values.field("data").total_values_length
                row_formats.update(row.row_format for row in batch)
                for row in batch:
                    notes.add(row)
        if notes.left_out:
            warn_about_source(f"{name}: {describe_left_out(notes.left_out)}")
        info = {
            "name": name,
            "row_formats": row_formats,
            "warnings": warnings,
            "unused_keys": notes.unused_keys,
            "media_file": share(folder / _MEDIA_FILE).name,
            "embeds_media": embedded_bytes > 0,
        }
        (folder / INFO_FILE).write_text(json.dumps(info))


def _usable(rows: Iterable[ParsedRow | DataError], rejects: IO[str], skip: bool) -> Iterator[ParsedRow]:
    for row in datasets.utils.tqdm(rows, desc="Reading", unit=" rows", delay=1):
        if not isinstance(row, DataError):
            yield row
        elif skip or not row.is_fault:
            rejects.write(reject_line(row, "read"))
        else:
            raise row


def _in_batches(rows: Iterable[ParsedRow]) -> Iterator[list[ParsedRow]]:
    batch: list[ParsedRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum([len(message.content) for message in row.conversation.messages])
        size += sum([len(media.data or b"") for media in row.conversation.media])
        if len(batch) == _ROWS_PER_WRITE or size > _BYTES_PER_WRITE:
            yield batch
            batch.clear()  # The caller still refers to it.
            size = 0
    yield batch


class RecordParser:
    """Takes the records of some shards through a `RowParser`. A row that cannot be used comes out as its error."""

    def __init__(self, options: ReadOptions) -> None:
        self._options, self._parser = options, RowParser(options)
        self.mapping, self._shared_images = self._parser.mapping, SharedImages()
        self.known_columns = options.known_columns

    def parse_shards(self, shards: Iterable[Shard]) -> Iterator[ParsedRow | DataError]:
        """Every row of the shards, in order."""
        shards = list(shards)
        records = ((shard, record) for shard in shards for record in self._read(shard))
        yield from self.parse_records(records, any(shard.fetch for shard in shards))
        self.require_mapped_columns()

    def require_mapped_columns(self) -> None:
        if unseen := self.mapping.unseen_columns:
            remedy = f"Check the spelling.{self.mapping.swap_hint()}"
            raise DataError(f"columns maps {unseen}, which no row has", remedy, cause="unknown row format")

    def _read(self, shard: Shard) -> Iterator[Record]:
        try:
            yield from shard.read(self.known_columns)
        except DataError as error:
            if not self._options.skip_broken_files:
                raise
            yield Record(Origin(shard.name), error)

    def parse_records(
        self, records: Iterator[tuple[Shard, Record]], may_download: bool = False
    ) -> Iterator[ParsedRow | DataError]:
        records = ((shard, self._with_shared_image(shard, record)) for shard, record in records)
        if not (self._options.allow_urls or may_download):
            for shard, record in records:
                yield self._try_parse(shard, record)
            return
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            while group := list(islice(records, 8 * _DOWNLOADS_AT_ONCE)):
                yield from pool.map(lambda pair: self._try_parse(*pair), group)

    def _with_shared_image(self, shard: Shard, record: Record) -> Record:
        if not shard.read_all_splits:
            return record
        whole = shard._replace(read=shard.read_all_splits)
        file = f"{shard.name} {shard.version}"
        row = self._shared_images.follow(record.value, file, lambda: (one.value for one in self._read(whole)))
        return record if row is record.value else record._replace(value=row)

    def _try_parse(self, shard: Shard, record: Record) -> ParsedRow | DataError:
        fetch_media = partial(self._fetch, shard) if shard.fetch or self._options.allow_urls else local_only
        try:
            row = self._parser.parse(record.value, record.origin, str(shard.media_root), fetch_media)
        except DataError as error:
            return error
        if row.unused_keys and isinstance(given := record.value, Mapping):  # The shard has used the split's column.
            row = row._replace(
                unused_keys=tuple(key for key in row.unused_keys if not names_split(key, given.get(key)))
            )
        return row

    def _fetch(self, shard: Shard, media: Media) -> Media:
        if shard.fetch and media.data is None:
            media = media.with_paths(map(shard.fetch, media.paths))
        return fetch(media, downloads_folder()) if self._options.allow_urls else local_only(media)


def conversations_of(rows: Data, options: ReadOptions) -> Iterator[Conversation]:
    """For rows that are used once, and so are not cached. A bad row raises, and the notes are logged at the end."""
    notes = RowNotes()
    for row in RecordParser(options).parse_shards(list_shards([DataSource(rows)], options)):
        if isinstance(row, DataError):
            raise row
        notes.add(row)
        yield row.conversation
    if notes.unused_keys:
        logger.warning("%s", describe_unused(notes.unused_keys))
