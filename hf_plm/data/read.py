"""`read_conversations`: any source to a cached `Dataset` of conversations."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset, Features, List, Value
from filelock import FileLock

from hf_plm.conversation import Conversation, conversations_in
from hf_plm.data.reading.notes import note, recording_notes
from hf_plm.data.reading.rows import RowReader
from hf_plm.data.reading.sources import Part, Source, parts_of
from hf_plm.data.rejects import Summary, nothing_usable, reject_line, rejects_in, skips, write_rejects
from hf_plm.errors import DataError
from hf_plm.media.remote import fetch, is_url, needs_opt_in
from hf_plm.version import __version__

logger = logging.getLogger(__name__)

ROW_FEATURES = Features(
    messages=List({"role": Value("string"), "content": Value("string"), "loss": Value("bool")}),
    media=List(
        {
            "kind": Value("string"),
            "path": Value("string"),
            "data": Value("large_binary"),
            "start_time": Value("float64"),
            "end_time": Value("float64"),
            "bbox_map": Value("string"),
        }
    ),
    regions=Value("string"),
    answers=List(Value("string")),
    origin=Value("string"),
)
_ROWS_PER_WRITE, _BYTES_PER_WRITE = 4096, 2**24
_DOWNLOADS_AT_ONCE = 16

Outcome = tuple[str, Conversation] | DataError  # a row's shape and conversation, or why it has none


@dataclass(frozen=True)
class ReadOptions:
    media_root: str | os.PathLike[str] | None = None
    columns: Mapping[str, str] | None = None
    split: str | None = None
    allow_urls: bool = False
    past_broken_files: bool = False  # Count a file that cannot be read to its end as one more bad row, for a report.

    @property
    def root(self) -> Path | None:
        return Path(self.media_root).expanduser().resolve() if self.media_root else None


class Rows(NamedTuple):
    """The usable rows of a source, and an account of the others."""

    dataset: Dataset
    name: str
    shapes: Counter[str]
    notes: tuple[str, ...] = ()
    rejects_file: Path | None = None

    def errors(self) -> Iterator[DataError]:
        return rejects_in(self.rejects_file) if self.rejects_file else iter(())


def read_conversations(
    source: Source,
    media_root: str | os.PathLike[str] | None = None,
    on_error: str = "raise",
    *,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    allow_urls: bool = False,
    rejects: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read a file, folder, glob, Hub dataset, `Dataset` or list of rows, in any known shape.

    Media paths are relative to `media_root`, or else to the data file. `columns` maps our column names to yours. The
    first bad row raises `DataError`; with `on_error="skip"`, bad rows go to the `rejects` file, which by default lies
    in the cache and is named in a warning.
    """
    rows = read_rows(source, ReadOptions(media_root, columns, split, allow_urls), skips(on_error))
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    summary = Summary(len(rows.dataset), skipped=Counter(error.cause for error in rows.errors()))
    if rejects:
        write_rejects(Path(rejects), "read", rows.errors())
    if summary.skipped:
        logger.warning("%s: %s. The skipped rows are in %s", rows.name, summary, rejects or rows.rejects_file)
    return rows.dataset


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / "hf_plm"


def is_conversations(source: Any) -> bool:
    return isinstance(source, Dataset) and set(Conversation._fields) <= set(source.column_names)


def read_rows(source: Source, options: ReadOptions, skip: bool) -> Rows:
    if is_conversations(source):
        return Rows(source, "the dataset", Counter())
    with recording_notes() as notes:
        parts = parts_of(source, options.split)
    identity = (__version__, [part[:3] for part in parts], replace(options, media_root=options.root))
    folder = cache_folder() / xxhash.xxh3_128_hexdigest(repr(identity).encode())
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        # A download that failed last time may work now.
        if folder.exists() and any(error.cause == "failed download" for error in rejects_in(folder / "rejects.jsonl")):
            shutil.rmtree(folder)
        if not (was_cached := folder.exists()):
            _write(outcomes(parts, options), folder, skip)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else parts[0].name
    facts = json.loads((folder / "facts.json").read_text())
    for text in facts["notes"] if was_cached else ():
        note(text)
    dataset = Dataset.from_file(str(folder / "rows.arrow"))
    rows = Rows(dataset, name, Counter(facts["shapes"]), (*notes, *facts["notes"]), folder / "rejects.jsonl")
    if not skip and (error := next(rows.errors(), None)):
        raise error
    return rows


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
    reader.require_mapped_columns()


def parse_records(
    records: Iterable[tuple[Part, str, Any]], reader: RowReader, options: ReadOptions
) -> Iterator[Outcome]:
    root = options.root
    if root and not root.is_dir():
        raise DataError("media_root is not a folder", "Check the path.", origin=str(options.media_root))

    def parse(record: tuple[Part, str, Any]) -> Outcome:
        part, origin, value = record
        try:
            if isinstance(value, DataError):
                raise value
            if isinstance(value, dict) and value.keys() >= set(Conversation._fields):
                return "messages", _our_own(value)
            shape, conversation = reader.read(value, origin, str(root or part.root))
            if options.allow_urls:
                fetched = tuple(fetch(media, cache_folder() / "downloads") for media in conversation.media)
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


def _our_own(row: dict[str, Any]) -> Conversation:
    """A row that `read_conversations` made, and the user saved."""
    try:
        (conversation,) = conversations_in(pa.Table.from_pylist([row], ROW_FEATURES.arrow_schema).to_pydict())
    except (pa.ArrowException, TypeError) as error:
        problem = f"the row has the columns of read_conversations, but not their types ({error})"
        raise DataError(problem, "Store such rows with save_to_disk or to_parquet.", cause="bad value") from None
    return conversation


def _write(results: Iterable[Outcome], folder: Path, skip: bool) -> None:
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    shapes: Counter[str] = Counter()
    schema = ROW_FEATURES.arrow_schema
    try:
        with (
            recording_notes() as notes,
            pa.ipc.new_stream(str(partial / "rows.arrow"), schema) as writer,
            (partial / "rejects.jsonl").open("w", encoding="utf-8") as rejects,
        ):
            waiting: list[Conversation] = []
            size = 0
            for result in datasets.utils.tqdm(results, desc="Reading", unit=" rows", delay=1):
                if isinstance(result, DataError):
                    if not skip:
                        raise result
                    rejects.write(reject_line(result, "read"))
                    continue
                shape, conversation = result
                shapes[shape] += 1
                waiting.append(conversation)
                size += sum([len(message.content) for message in conversation.messages])
                size += sum([len(media.data or b"") for media in conversation.media])
                if len(waiting) == _ROWS_PER_WRITE or size > _BYTES_PER_WRITE:
                    writer.write_batch(_record_batch(waiting, schema))
                    waiting, size = [], 0
            writer.write_batch(_record_batch(waiting, schema))
        (partial / "facts.json").write_text(json.dumps({"shapes": shapes, "notes": notes}))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _record_batch(conversations: list[Conversation], schema: pa.Schema) -> pa.RecordBatch:
    # Arrow takes a named tuple as a struct, field by field.
    return pa.RecordBatch.from_struct_array(pa.array(conversations, pa.struct(schema)))
