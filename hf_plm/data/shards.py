"""Any source, named or in memory, as parts whose records can be read."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import datasets

from hf_plm.data.files import ROWS_PER_READ, arrow_records, file_records, numbered_records
from hf_plm.data.sources import (
    choose_split,
    file_version,
    folder_files,
    is_prepared,
    matching_files,
    open_dataset,
    require_no_split,
)
from hf_plm.data.text import Records
from hf_plm.errors import DataError

Source: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Iterable[Any]


class Part(NamedTuple):
    """One file or dataset."""

    name: str
    root: Path  # what its media paths are relative to
    version: str  # changes whenever the content may have
    records: Callable[[Callable[[list[str]], int]], Records]  # takes the test that finds a CSV's header
    size: int | None = None  # a file's bytes


def parts_of(source: Source, split: str | None = None, streaming: bool = False) -> list[Part]:
    if isinstance(
        source, datasets.DatasetDict | datasets.IterableDatasetDict | datasets.Dataset | datasets.IterableDataset
    ):
        return _dataset_parts(source, split, "the dataset", Path.cwd())
    if isinstance(source, str | os.PathLike):
        return _named_parts(os.fspath(source), split, streaming)
    if hasattr(source, "iterrows") and hasattr(source, "to_dict"):  # a pandas table
        return parts_of(source.to_dict("records"), split)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise DataError(f"the data is a {type(source).__name__}", "Give a path, a Dataset or a list of rows.")
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        return [part for item in source for part in parts_of(item, split, streaming)]
    require_no_split(split, "the data")
    return [Part("the data", Path.cwd(), uuid4().hex, partial(_memory_records, source, "the data"))]


def _named_parts(name: str, split: str | None, streaming: bool) -> list[Part]:
    path = Path(name).expanduser()
    if is_prepared(path):
        raise DataError("the folder is a prepared dataset", "Give the data that it was made from.", origin=name)
    if (dataset := open_dataset(name, streaming)) is not None:
        return _dataset_parts(dataset, split, name, path.resolve() if path.exists() else Path.cwd())
    if not path.is_dir():
        require_no_split(split, name)
    return [_file_part(file) for file in (folder_files(path, split) if path.is_dir() else matching_files(name))]


def _file_part(path: Path) -> Part:
    records = partial(file_records, path, str(path))
    return Part(str(path), path.parent.resolve(), file_version(path), records, path.stat().st_size)


def _dataset_parts(dataset: Any, split: str | None, name: str, root: Path) -> list[Part]:
    dataset = choose_split(dataset, split, name)
    shards = {name: dataset}
    if isinstance(dataset, datasets.IterableDataset) and (count := dataset.num_shards) > 1:
        shards = {f"{name}, shard {index}": dataset.shard(count, index) for index in range(count)}
    return [
        Part(label, root, getattr(shard, "_fingerprint", None) or uuid4().hex, partial(_dataset_records, shard, label))
        for label, shard in shards.items()
    ]


def _dataset_records(dataset: Any, name: str, _: Any) -> Records:
    if isinstance(dataset, datasets.Dataset):
        if dataset.format["type"] == "custom":  # `with_transform` makes its rows as they are read.
            return numbered_records(dataset, None, name)
        return arrow_records(dataset.with_format("arrow").iter(ROWS_PER_READ), dataset.features, name)
    return numbered_records(_unsharded(dataset.decode(False) if dataset.features else dataset), dataset.features, name)


def _unsharded(dataset: Any) -> Iterator[Any]:
    # Iterated directly in a loader worker, it would take that worker's share of what is already a share.
    for batch in dataset.iter(ROWS_PER_READ):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _memory_records(rows: Iterable[Any], name: str, _: Any) -> Records:
    return numbered_records(rows, None, name)
