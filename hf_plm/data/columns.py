"""Whole columns of a `Dataset`, read from Arrow without making a Python object for each row."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def column(dataset: Any, name: str, field: str | None = None) -> pa.ChunkedArray:
    """The column, or one field of it, in the dataset's order."""
    values = dataset.data.column(name)
    return _in_order(dataset, pc.struct_field(values, field) if field else values)


def list_lengths(dataset: Any, name: str) -> np.ndarray:
    """The length of each list or string in a column."""
    values = dataset.data.column(name)
    is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
    return (
        _in_order(dataset, pc.utf8_length(values) if is_text else pc.list_value_length(values)).fill_null(0).to_numpy()
    )


def _in_order(dataset: Any, values: pa.ChunkedArray) -> pa.ChunkedArray:
    # After `select` or `shuffle`, the public way gathers whole rows, one at a time.
    return values if dataset._indices is None else values.take(dataset._indices.column(0))


def as_integers(values: Iterable[int]) -> np.ndarray:
    """An array from a list, an array or `dataset["name"]`."""
    source: Any = getattr(values, "source", None)
    name = getattr(values, "column_name", "")
    if hasattr(source, "_indices") and name in source.data.column_names:
        return column(source, name).to_numpy().astype(np.int64)
    return np.asarray(values if hasattr(values, "__array__") else list(values), dtype=np.int64)
