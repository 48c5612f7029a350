"""Data that Arrow holds, in Parquet files, pandas and `datasets`: as rows with undecoded media, or as whole columns.

`datasets` has no quick public way to get a dataset's fingerprint or its order of rows. Only this module uses the
private ones.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from datasets import ClassLabel, Column, Dataset, Features, IterableDataset

from hf_plm.core.conversation import Media
from hf_plm.core.origin import Origin
from hf_plm.sources.shuffling import Shuffle
from hf_plm.sources.text import Record
from hf_plm.storage import JsonDict

_ROWS_PER_READ = 64
_OBJECTS = "objects."
_WINDOW_BYTES = 2**26  # of a Parquet file, shuffled at once. A stream's order follows from it, so it may not change.


def parquet_rows(path: Path, name: str, shuffle: Shuffle = None) -> Iterator[Record]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            if shuffle is None:
                yield from numbered(arrow_rows(file.iter_batches(_ROWS_PER_READ), features), name)
                return
            for table, numbers in _windows(file, shuffle):
                order = shuffle.permutation(len(table))
                rows = arrow_rows(table.take(order).to_batches(_ROWS_PER_READ), features)
                yield from numbered(rows, name, numbers=(numbers[index] for index in order))
    except pa.ArrowException as error:
        raise OSError(error) from None


def parquet_columns(path: Path, is_wanted: Callable[[str], bool]) -> Iterator[Record]:
    """Its rows with only some columns, whose bytes alone are read."""
    with pq.ParquetFile(path) as file:
        names = list(filter(is_wanted, file.schema_arrow.names))
        rows = arrow_rows(file.iter_batches(columns=names), None) if names else ()
        yield from numbered(rows, str(path), Features.from_arrow_schema(file.schema_arrow))


def _windows(file: pq.ParquetFile, shuffle: np.random.Generator) -> Iterator[tuple[pa.Table, list[int]]]:
    """Tables, with their rows' numbers. Parquet can seek only to a row group, and one may be the whole file."""
    starts = list(accumulate((file.metadata.row_group(one).num_rows for one in range(file.num_row_groups)), initial=1))
    batches, numbers, size = [], list[int](), 0
    for group in shuffle.permutation(file.num_row_groups).tolist():
        own_numbers = count(starts[group])
        for batch in file.iter_batches(_ROWS_PER_READ, [group]):
            batches.append(batch)
            numbers += islice(own_numbers, len(batch))
            size += batch.nbytes
            if size > _WINDOW_BYTES:
                yield pa.Table.from_batches(batches), numbers
                batches, numbers, size = [], [], 0
    if batches:
        yield pa.Table.from_batches(batches), numbers


def dataset_rows(dataset: Dataset, name: str, shuffle: Shuffle = None) -> Iterator[Record]:
    numbers = None
    if shuffle is not None:
        order = shuffle.permutation(len(dataset))
        dataset, numbers = dataset.select(order, keep_in_memory=True), map(int, order + 1)
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows as they are read.
        return numbered(dataset, name, dataset.features, numbers)
    rows = arrow_rows(dataset.with_format("arrow").iter(_ROWS_PER_READ), dataset.features)
    return numbered(rows, name, numbers=numbers)


def listed_rows(rows: Iterable[object], name: str, shuffle: Shuffle = None) -> Iterator[Record]:
    if shuffle is None or not isinstance(rows, Sequence):
        return numbered(rows, name)
    order = shuffle.permutation(len(rows))
    return numbered((rows[index] for index in map(int, order)), name, numbers=map(int, order + 1))


def iterable_rows(dataset: IterableDataset, name: str, shuffle: Shuffle = None) -> Iterator[Record]:
    """It cannot seek, and so keeps its order."""
    undecoded = dataset.decode(False) if dataset.features else dataset
    schema = dataset.features.arrow_schema if dataset.features else ()
    narrow = pa.schema([field for field in schema if field.type in (pa.float32(), pa.list_(pa.float32()))])

    def rows() -> Iterator[JsonDict]:
        # Iterated directly in a loader worker, it would take that worker's share of what is already a share.
        for batch in undecoded.iter(_ROWS_PER_READ):
            batch |= _widen_float32(pa.table({name: batch[name] for name in narrow.names}, narrow)).to_pydict()
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))

    return numbered(rows(), name, dataset.features)


def pandas_rows(table: Any) -> list[object]:
    return [_plain(row) for row in table.to_dict("records")]


def _plain(value: object) -> object:
    """pandas holds Arrow's lists as NumPy arrays."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return [_plain(item) for item in value.tolist()]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


def numbered(
    rows: Iterable[object], name: str, features: Features | None = None, numbers: Iterable[int] | None = None
) -> Iterator[Record]:
    classes = class_names(features)
    for number, row in zip(numbers or count(1), rows, strict=False):
        yield Record(Origin.of(name, number), with_class_names(row, classes))


def arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None) -> Iterator[object]:
    features = Features(copy.deepcopy(dict(features or {})))
    _turn_off_media_decoding(features)
    classes = class_names(features)
    for batch in batches:
        for row in _widen_float32(batch).to_pylist():
            yield with_class_names(features.decode_example(row) if features else row, classes)


def _widen_float32(batch: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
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
    """By their column; those of a row's objects, as in `objects.category`."""
    columns: JsonDict = dict(features or {})
    objects = getattr(columns.get("objects"), "feature", columns.get("objects"))
    for key, inner in objects.items() if isinstance(objects, Mapping) else ():
        columns[f"{_OBJECTS}{key}"] = getattr(inner, "feature", inner)
    return {column: feature.names for column, feature in columns.items() if isinstance(feature, ClassLabel)}


def with_class_names(row: object, classes: Mapping[str, list[str]]) -> object:
    """The row, with names in place of class numbers. -1 stands for no class."""
    if not (classes and isinstance(row, dict)):
        return row
    named = dict(row)
    for column, names in classes.items():
        key, objects = column.removeprefix(_OBJECTS), named.get("objects")
        if column in row:
            named[column] = _class_name(row[column], names)
        elif key != column and isinstance(objects, list):
            named["objects"] = [with_class_names(one, {key: names}) for one in objects]
        elif key != column and isinstance(objects, dict) and isinstance(objects.get(key), list):
            named["objects"] = objects | {key: [_class_name(one, names) for one in objects[key]]}
    return named


def _class_name(value: object, names: list[str]) -> object:
    number = str(value)
    if number.isdecimal() and int(number) < len(names) and (number not in names or isinstance(value, int)):
        return names[int(number)]
    return None if number == "-1" else value


def dataset_fingerprint(dataset: Dataset) -> str:
    """The key under which `datasets` caches what is made from this dataset."""
    return dataset._fingerprint


def column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    """A column, or a field named as `column.field`, in the dataset's order."""
    if name in dataset.column_names:
        return _in_order(dataset, dataset.data.column(name))
    name, _, field = name.partition(".")
    return _in_order(dataset, pc.struct_field(dataset.data.column(name), field))


def media_paths(rows: Dataset) -> Iterator[str]:
    """The files that a dataset of conversations names."""
    names = [name for name in ("media", "rejected") if name in rows.column_names]
    for batch in rows.select_columns(names).with_format("arrow").iter(4096):
        for name in names:
            media = pc.list_flatten(batch[name] if name == "media" else pc.struct_field(batch[name], "media"))
            files = pc.struct_field(media, "path").filter(pc.struct_field(media, "data").is_null())
            for path in files.unique().to_pylist():
                yield from Media("video", path).paths


def without_empty_columns(dataset: Dataset, names: Iterable[str]) -> Dataset:
    """The dataset, with its fingerprint, without those of these columns that hold only null."""
    empty = [name for name in names if dataset.data.column(name).null_count == len(dataset.data)]
    return dataset.remove_columns(empty, new_fingerprint=dataset_fingerprint(dataset)) if empty else dataset


def list_lengths(dataset: Dataset, name: str) -> np.ndarray:
    """The length of each list or string in a column."""
    values = dataset.data.column(name)
    lengths = pc.utf8_length(values) if _is_text(values) else pc.list_value_length(values)
    return _in_order(dataset, lengths).fill_null(0).to_numpy()


def as_integers(values: Iterable[int]) -> np.ndarray:
    """An array from a list, an array or `dataset["name"]`."""
    if isinstance(values, Column) and isinstance(values.source, Dataset):
        return column(values.source, values.column_name).to_numpy().astype(np.int64)
    return np.asarray(values if hasattr(values, "__array__") else list(values), dtype=np.int64)


def _in_order(dataset: Dataset, values: pa.ChunkedArray) -> pa.ChunkedArray:
    # After `select` or `shuffle`, the public way gathers whole rows, one at a time.
    return values if dataset._indices is None else values.take(dataset._indices.column(0))


def _is_text(values: pa.ChunkedArray) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def columns_fingerprint(rows: Dataset | None, *names: str) -> str:
    """A digest of the values in these columns, or in fields named as `column.field`.

    Checkpoints store it, so it may not change. It stays the same when the files that the values name move to another
    folder, and whatever width the integers are stored in.
    """
    digests: defaultdict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    columns = sorted({name.partition(".")[0] for name in names})
    for batch in rows.select_columns(columns).with_format("arrow").iter(256) if rows else ():
        flat = batch.flatten()
        for leaf in flat.column_names:
            if leaf in names or leaf.partition(".")[0] in names:
                digests[leaf].update(_as_bytes(flat[leaf]))
    return xxhash.xxh3_64_hexdigest(b"".join(digests[leaf].digest() for leaf in sorted(digests)))


def _as_bytes(values: pa.ChunkedArray) -> bytes:
    if pa.types.is_list(values.type):
        return _as_bytes(pc.list_flatten(values))
    if pa.types.is_integer(values.type):
        return values.cast(pa.int64()).to_numpy().tobytes()
    if _is_text(values):
        folders = r'[^"]*/'  # of a bare path, or of one in JSON
        values = pc.replace_substring_regex(values, folders, "").cast(pa.large_binary())
    return b"".join(values.drop_null().to_pylist())
