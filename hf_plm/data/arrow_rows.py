"""Rows from Parquet files and from `datasets`, with their media left undecoded."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, Features, IterableDataset

from hf_plm.data.text import Record, format_origin
from hf_plm.storage import JsonDict

_ROWS_PER_READ = 64


def parquet_rows(path: Path, name: str) -> Iterator[Record]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            yield from _read_arrow(file.iter_batches(_ROWS_PER_READ), features, name)
    except pa.ArrowException as error:
        raise OSError(error) from None


def dataset_rows(dataset: Dataset, name: str) -> Iterator[Record]:
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows as they are read.
        return numbered(dataset, name)
    return _read_arrow(dataset.with_format("arrow").iter(_ROWS_PER_READ), dataset.features, name)


def iterable_rows(dataset: IterableDataset, name: str) -> Iterator[Record]:
    undecoded = dataset.decode(False) if dataset.features else dataset

    def rows() -> Iterator[JsonDict]:
        # Iterated directly in a loader worker, it would take that worker's share of what is already a share.
        for batch in undecoded.iter(_ROWS_PER_READ):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))

    return numbered(rows(), name, dataset.features)


def _read_arrow(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None, name: str) -> Iterator[Record]:
    """Rows with their media left as paths or bytes."""
    features = Features(copy.deepcopy(dict(features or {})))
    _turn_off_media_decoding(features)
    rows = (row for batch in batches for row in _widen_float32(batch).to_pylist())
    return numbered(map(features.decode_example, rows) if features else rows, name, features)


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


def numbered(rows: Iterable[object], name: str, features: Features | None = None) -> Iterator[Record]:
    classes = {column: feature.names for column, feature in (features or {}).items() if isinstance(feature, ClassLabel)}
    for number, row in enumerate(rows, start=1):
        yield Record(format_origin(name, number), number, with_class_names(row, classes))


def with_class_names(row: object, classes: Mapping[str, list[str]]) -> object:
    """The row, with names in place of class numbers. -1 stands for no class."""
    if not (classes and isinstance(row, dict)):
        return row
    named = dict(row)
    for column, names in classes.items():
        number = str(row.get(column))
        if number == "-1":
            named[column] = None
        elif number.isdecimal() and int(number) < len(names) and (number not in names or isinstance(row[column], int)):
            named[column] = names[int(number)]
    return named
