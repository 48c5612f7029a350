"""The records in a file or dataset. What a file is comes from its content, not from its name."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from hf_plm.data.csv_rows import csv_rows
from hf_plm.data.json_rows import json_rows
from hf_plm.data.tar_rows import tar_rows
from hf_plm.data.text import Records, open_bytes, open_text, place, reading
from hf_plm.errors import DataError

ROWS_PER_READ = 64
_JSON_START = re.compile(r'{|\[\s*([][{"]|$)')  # and not a title in brackets


def file_records(path: Path, name: str, known_columns: Callable[[list[str]], int]) -> Records:
    with reading(name):
        with open_bytes(path) as stream:
            head = stream.read(512)
        if head.startswith(b"PAR1"):
            yield from _parquet_records(path, name)
        elif head[257:262] == b"ustar":
            yield from tar_rows(path, name)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            problem = "the file is a spreadsheet or a zip archive"
            raise DataError(problem, "Save it as CSV, or unpack it.", cause="unreadable file", origin=name)
        else:
            with open_text(path, name) as text:
                start = text.read(4096).lstrip("\ufeff \t\r\n")
                text.seek(0)
                if _JSON_START.match(start) or (".json" in path.name and not _has_header(start, known_columns)):
                    yield from json_rows(text, name)
                elif start:
                    yield from csv_rows(text, name, known_columns)


def _has_header(start: str, known_columns: Callable[[list[str]], int]) -> bool:
    return any(known_columns(start.partition("\n")[0].split(delimiter)) > 1 for delimiter in ",;\t")


def _parquet_records(path: Path, name: str) -> Records:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from arrow_records(
                file.iter_batches(ROWS_PER_READ), Features.from_arrow_schema(file.schema_arrow), name
            )
    except pa.ArrowException as error:
        raise OSError(error) from None


def arrow_records(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None, name: str) -> Records:
    """Rows with their media left as paths or bytes."""
    features = Features(_without_media_decoding(copy.deepcopy(dict(features or {}))))
    rows = (row for batch in batches for row in _as_written(batch).to_pylist())
    return numbered_records(map(features.decode_example, rows) if features else rows, features, name)


def _as_written(batch: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Widened as it is, a float32 answer of 1.1 would read 1.100000023841858."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_float32(field.type):
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
    return batch


def numbered_records(rows: Iterable[Any], features: Features | None, name: str) -> Records:
    """Rows with their places, and with class numbers turned into their names."""
    classes = {column: feature.names for column, feature in (features or {}).items() if isinstance(feature, ClassLabel)}
    for number, row in enumerate(rows, start=1):
        for column, names in classes.items():
            row[column] = names[row[column]] if row[column] is not None and row[column] >= 0 else None
        yield place(name, number), row


def _without_media_decoding(feature: Any) -> Any:
    if isinstance(feature, Mapping):
        for child in feature.values():
            _without_media_decoding(child)
    elif hasattr(feature, "feature"):
        _without_media_decoding(feature.feature)
    elif hasattr(feature, "decode") and pa.types.is_struct(feature.pa_type):
        feature.decode = False
    return feature
