"""Any source as shards, each a file or dataset that yields records. A file's content tells its type, not its name."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict

from hf_plm.config import Data
from hf_plm.data.columns import dataset_fingerprint
from hf_plm.data.csv_rows import csv_rows
from hf_plm.data.json_rows import json_rows
from hf_plm.data.sources import (
    DataSource,
    ReadOptions,
    choose_split,
    file_version,
    folder_files,
    is_prepared,
    matching_files,
    open_dataset,
    require_no_split,
)
from hf_plm.data.tar_rows import tar_rows
from hf_plm.data.text import CountKnownColumns, Record, file_errors, format_origin, open_bytes, open_text
from hf_plm.errors import DataError
from hf_plm.storage import JsonDict

_ROWS_PER_READ = 64
_JSON_START = re.compile(r'{|\[\s*([][{"]|$)')  # and not a title in brackets


class Shard(NamedTuple):
    """One file or dataset."""

    name: str
    media_root: Path
    version: str  # changes whenever the content may have
    read: Callable[[CountKnownColumns], Iterator[Record]]
    size: int | None = None  # a file's bytes


def list_shards(sources: Iterable[DataSource], options: ReadOptions, streaming: bool = False) -> list[Shard]:
    """Media paths start at the source's own root, or else the options', or else the data file."""
    shards = []
    for source in sources:
        name = source.media_root or options.media_root
        root = Path(name).expanduser().resolve() if name else None
        if root and not root.is_dir():
            raise DataError("media_root is not a folder", "Check the path.", origin=str(name))
        for shard in _shards_of(source.data, options.split, streaming):
            shards.append(shard._replace(media_root=root or shard.media_root))
    return shards


def _shards_of(data: Data, split: str | None, streaming: bool) -> list[Shard]:
    if isinstance(data, Dataset | DatasetDict | IterableDataset | IterableDatasetDict):
        return _dataset_shards(choose_split(data, split, "the dataset"), "the dataset", Path.cwd())
    if isinstance(data, str | os.PathLike):
        return _named_shards(os.fspath(data), split, streaming)
    if hasattr(data, "iterrows") and hasattr(data, "to_dict"):  # a pandas table
        return _shards_of(data.to_dict("records"), split, streaming)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise DataError(f"the data is a {type(data).__name__}", "Give a path, a Dataset or a list of rows.")
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return [shard for item in data for shard in _shards_of(item, split, streaming)]
    require_no_split(split, "the data")
    return [Shard("the data", Path.cwd(), uuid4().hex, partial(_read_rows_in_memory, data, "the data"))]


def _named_shards(name: str, split: str | None, streaming: bool) -> list[Shard]:
    path = Path(name).expanduser()
    if is_prepared(path):
        raise DataError("the folder is a prepared dataset", "Give the data that it was made from.", origin=name)
    if (dataset := open_dataset(name, streaming)) is not None:
        root = path.resolve() if path.exists() else Path.cwd()
        return _dataset_shards(choose_split(dataset, split, name), name, root)
    if path.is_dir():
        files = folder_files(path, split)
    else:
        require_no_split(split, name)
        files = matching_files(name)
    return [
        Shard(str(file), file.parent.resolve(), file_version(file), partial(_read_file, file), file.stat().st_size)
        for file in files
    ]


def _dataset_shards(dataset: Dataset | IterableDataset, name: str, root: Path) -> list[Shard]:
    if isinstance(dataset, Dataset):
        return [Shard(name, root, dataset_fingerprint(dataset), partial(_read_dataset, dataset, name))]
    pieces = {name: dataset}
    if (count := dataset.num_shards) > 1:
        pieces = {f"{name}, shard {index}": dataset.shard(count, index) for index in range(count)}
    return [Shard(label, root, uuid4().hex, partial(_read_iterable, piece, label)) for label, piece in pieces.items()]


def _read_file(path: Path, count_known: CountKnownColumns) -> Iterator[Record]:
    name = str(path)
    with file_errors(name):
        with open_bytes(path) as stream:
            head = stream.read(512)
        if head.startswith(b"PAR1"):
            yield from _read_parquet(path, name)
        elif head[257:262] == b"ustar":
            yield from tar_rows(path, name)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            problem = "the file is a spreadsheet or a zip archive"
            raise DataError(problem, "Save it as CSV, or unpack it.", cause="unreadable file", origin=name)
        else:
            with open_text(path, name) as text:
                start = text.read(4096).lstrip("\ufeff \t\r\n")
                text.seek(0)
                if _JSON_START.match(start) or (".json" in path.name and not _has_header(start, count_known)):
                    yield from json_rows(text, name)
                elif start:
                    yield from csv_rows(text, name, count_known)


def _has_header(start: str, count_known: CountKnownColumns) -> bool:
    first_line = start.partition("\n")[0]
    return any(count_known(first_line.split(delimiter)) > 1 for delimiter in ",;\t")


def _read_parquet(path: Path, name: str) -> Iterator[Record]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            yield from _read_arrow(file.iter_batches(_ROWS_PER_READ), features, name)
    except pa.ArrowException as error:
        raise OSError(error) from None


def _read_dataset(dataset: Dataset, name: str, _: CountKnownColumns) -> Iterator[Record]:
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows as they are read.
        return _numbered(dataset, None, name)
    return _read_arrow(dataset.with_format("arrow").iter(_ROWS_PER_READ), dataset.features, name)


def _read_iterable(dataset: IterableDataset, name: str, _: CountKnownColumns) -> Iterator[Record]:
    undecoded = dataset.decode(False) if dataset.features else dataset

    def rows() -> Iterator[JsonDict]:
        # Iterated directly in a loader worker, it would take that worker's share of what is already a share.
        for batch in undecoded.iter(_ROWS_PER_READ):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))

    return _numbered(rows(), dataset.features, name)


def _read_rows_in_memory(rows: Iterable[object], name: str, _: CountKnownColumns) -> Iterator[Record]:
    return _numbered(rows, None, name)


def _read_arrow(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None, name: str) -> Iterator[Record]:
    """Rows with their media left as paths or bytes."""
    features = Features(copy.deepcopy(dict(features or {})))
    _turn_off_media_decoding(features)
    rows = (row for batch in batches for row in _widen_float32(batch).to_pylist())
    return _numbered(map(features.decode_example, rows) if features else rows, features, name)


def _widen_float32(batch: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Go through text: cast directly, a float32 answer of 1.1 would read 1.100000023841858."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_float32(field.type):
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
    return batch


def _turn_off_media_decoding(feature: Any) -> None:
    if isinstance(feature, Mapping):
        for child in feature.values():
            _turn_off_media_decoding(child)
    elif hasattr(feature, "feature"):
        _turn_off_media_decoding(feature.feature)
    elif hasattr(feature, "decode") and pa.types.is_struct(feature.pa_type):
        feature.decode = False


def _numbered(rows: Iterable[Any], features: Features | None, name: str) -> Iterator[Record]:
    """The rows as records, with class numbers turned into their names."""
    classes = {column: feature.names for column, feature in (features or {}).items() if isinstance(feature, ClassLabel)}
    for number, row in enumerate(rows, start=1):
        for column, names in classes.items():
            row[column] = names[row[column]] if row[column] is not None and row[column] >= 0 else None
        yield Record(format_origin(name, number), number, row)
