"""Rows from Arrow's batches, with their media left as paths or bytes and their classes named."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features


def arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None) -> Iterator[object]:
    features = Features(copy.deepcopy(dict(features or {})))
    _turn_off_media_decoding(features)
    classes = class_names(features)
    for batch in batches:
        for row in widen_float32(batch).to_pylist():
            yield with_class_names(features.decode_example(row) if features else row, classes)


def widen_float32(batch: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Go through text: cast directly, a float32 answer of 1.1 would read 1.100000023841858."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_float32(field.type):
            batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
        elif field.type == pa.list_(pa.float32()):
            as_text = batch[index].cast(pa.list_(pa.string()))
            batch = batch.set_column(index, field.name, as_text.cast(pa.list_(pa.float64())))
    return batch


def _turn_off_media_decoding(feature: Any) -> None:
    if isinstance(feature, Mapping):
        for child in feature.values():
            _turn_off_media_decoding(child)
    elif hasattr(feature, "feature"):
        _turn_off_media_decoding(feature.feature)
    elif hasattr(feature, "decode") and pa.types.is_struct(feature.pa_type):
        feature.decode = False


def class_names(features: Features | None) -> dict[str, list[str]]:
    return {column: feature.names for column, feature in (features or {}).items() if isinstance(feature, ClassLabel)}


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
