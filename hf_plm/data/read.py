"""`read_conversations`: any source to a cached `Dataset` of conversations."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from filelock import FileLock

from hf_plm.config import Data
from hf_plm.conversation import Conversation
from hf_plm.data.cache import cache_folder, cache_key, record_warnings, warn_about_source
from hf_plm.data.files import list_shards
from hf_plm.data.parse import CONVERSATION_SCHEMA, ParsedRow, RowParser
from hf_plm.data.rejects import Summary, nothing_usable, read_rejects, reject_line, should_skip, write_rejects
from hf_plm.data.sources import DataSource, ReadOptions, require_no_split
from hf_plm.errors import DataError
from hf_plm.run_folder import REJECTS_FILE
from hf_plm.storage import PathLike, atomic_folder

logger = logging.getLogger(__name__)

_ROWS_FILE, _NUMBERS_FILE, _INFO_FILE = "rows.arrow", "numbers.int64", "info.json"
_ROWS_PER_WRITE, _BYTES_PER_WRITE = 4096, 2**24


class Rows(NamedTuple):
    """The usable rows of some sources, and an account of the others."""

    dataset: Dataset
    name: str
    shapes: Counter[str]
    warnings: tuple[str, ...] = ()
    cache: Path | None = None  # None for a dataset that was given as conversations already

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
    split: str | None = None,
    allow_urls: bool = False,
    rejects: PathLike | None = None,
) -> Dataset:
    """Read conversations in any known shape. The result is cached until the source changes.

    Args:
        source (`str`, `os.PathLike`, `Dataset` or `list`):
            A file, folder, glob or Hub dataset, a list of those, a `Dataset`, or a list of rows.
        media_root (`str` or `os.PathLike`, *optional*): Where media paths start; by default, at the data file.
        on_error (`str`, *optional*, defaults to `"raise"`): `"raise"` stops at a bad row, and `"skip"` leaves it out.
        columns (`dict[str, str]`, *optional*): Our column names and yours, as in `{"question": "q"}`.
        split (`str`, *optional*): The split to take from a source that has several; by default, `"train"`.
        allow_urls (`bool`, *optional*, defaults to `False`): Whether to fetch media from http and https addresses.
        rejects (`str` or `os.PathLike`, *optional*):
            The file that lists skipped rows. By default it lies in the cache, and a warning names it.

    Returns:
        `Dataset`: With the columns `messages`, `media`, `regions`, `answers` and `origin`.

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
        media_root=media_root, columns=columns, split=split, allow_urls=allow_urls, skip_bad_rows=should_skip(on_error)
    )
    rows = read_rows([DataSource(source)], options)
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    summary = Summary(len(rows.dataset), skipped=Counter(error.cause for error in rows.errors()))
    if rejects:
        write_rejects(Path(rejects), "read", rows.errors())
    if summary.skipped and rows.cache:
        logger.warning("%s: %s. The skipped rows are in %s", rows.name, summary, rejects or rows.cache / REJECTS_FILE)
    return rows.dataset


def read_rows(sources: Sequence[DataSource], options: ReadOptions) -> Rows:
    """The rows of all the sources, end to end."""
    data = sources[0].data
    if len(sources) == 1 and isinstance(data, Dataset) and set(Conversation._fields) <= set(data.column_names):
        require_no_split(options.split, "the dataset")
        return Rows(data, "the dataset", Counter())
    with record_warnings() as warnings:
        shards = list_shards(sources, options)
    folder = cache_folder() / cache_key([(shard.name, shard.media_root, shard.version) for shard in shards], options)
    with FileLock(f"{folder}.lock"):
        # A download that failed last time may work now.
        if folder.exists() and any(error.cause == "failed download" for error in read_rejects(folder / REJECTS_FILE)):
            shutil.rmtree(folder)
        was_cached = folder.exists()
        if not was_cached:
            _write_cache(RowParser(options).parse_shards(shards), folder, options.skip_bad_rows)
    info = json.loads((folder / _INFO_FILE).read_text())
    if was_cached:
        for text in info["warnings"]:
            warn_about_source(text)
    name = ", ".join(source.path or shards[0].name for source in sources)
    dataset = Dataset.from_file(str(folder / _ROWS_FILE))
    rows = Rows(dataset, name, Counter(info["shapes"]), (*warnings, *info["warnings"]), folder)
    if not options.skip_bad_rows and (error := next(rows.errors(), None)):
        raise error
    return rows


def _write_cache(rows: Iterable[ParsedRow | DataError], folder: Path, skip: bool) -> None:
    shapes: Counter[str] = Counter()
    with (
        atomic_folder(folder) as partial,
        record_warnings() as warnings,
        pa.ipc.new_stream(str(partial / _ROWS_FILE), CONVERSATION_SCHEMA) as writer,
        (partial / _NUMBERS_FILE).open("wb") as numbers,
        (partial / REJECTS_FILE).open("w", encoding="utf-8") as rejects,
    ):

        def write(batch: list[ParsedRow]) -> None:
            # Arrow takes a named tuple as a struct, field by field.
            structs = pa.array([row.conversation for row in batch], pa.struct(CONVERSATION_SCHEMA))
            writer.write_batch(pa.RecordBatch.from_struct_array(structs))
            numbers.write(np.array([row.number for row in batch], np.int64).tobytes())
            shapes.update(row.shape for row in batch)

        batch: list[ParsedRow] = []
        size = 0
        for row in datasets.utils.tqdm(rows, desc="Reading", unit=" rows", delay=1):
            if isinstance(row, DataError):
                if not skip:
                    raise row
                rejects.write(reject_line(row, "read"))
                continue
            batch.append(row)
            size += sum([len(message.content) for message in row.conversation.messages])
            size += sum([len(media.data or b"") for media in row.conversation.media])
            if len(batch) == _ROWS_PER_WRITE or size > _BYTES_PER_WRITE:
                write(batch)
                batch, size = [], 0
        write(batch)
        (partial / _INFO_FILE).write_text(json.dumps({"shapes": shapes, "warnings": warnings}))
