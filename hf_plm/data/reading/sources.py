"""What a user may name as data: files, folders, globs, Hub datasets, or rows in memory."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import datasets

from hf_plm.data.reading.containers import ROWS_PER_READ, Records, arrow_records, file_records, numbered_records
from hf_plm.data.reading.notes import note
from hf_plm.errors import DataError

Source: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Iterable[Any]

PREPARED_RECORD = "plm_dataset.json"

_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|tar|tgz)(\.gz)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]+))?")
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|validation|valid|val|dev|eval)(?:set|data)?(?![a-z])")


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
        return parts_of(source.to_dict("records"))
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise DataError(f"the data is a {type(source).__name__}", "Give a path, a Dataset or a list of rows.")
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        return [part for item in source for part in parts_of(item, split, streaming)]
    return [Part("the data", Path.cwd(), uuid4().hex, partial(_memory_records, source, "the data"))]


def _named_parts(name: str, split: str | None, streaming: bool) -> list[Part]:
    path = Path(name).expanduser()
    if path.is_file():
        _require_no_split(split, name)
        return [_file_part(path)]
    if (path / PREPARED_RECORD).is_file():
        raise DataError("the folder is a prepared dataset", "Give the data that it was made from.", origin=name)
    if is_saved_dataset(path):
        return _dataset_parts(datasets.load_from_disk(str(path)), split, name, path.resolve())
    if path.is_dir():
        return [_file_part(file) for file in _folder_files(path, split)]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        _require_no_split(split, name)
        return [_file_part(Path(match)) for match in matches if Path(match).is_file()]
    return _dataset_parts(hub_dataset(name, streaming), split, name, Path.cwd())


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _hub_name(name: str) -> re.Match[str] | None:
    return None if _DATA_FILE.fullmatch(name) or Path(name.partition("/")[0]).exists() else _HUB_NAME.fullmatch(name)


def hub_dataset(name: str, streaming: bool = False) -> Any:
    """The dataset `owner/name` or `owner/name:subset`, for a name that is no path."""
    remedy = "Check the path."
    if match := _hub_name(name):
        try:
            return datasets.load_dataset(match[1], match[2], streaming=streaming)
        except (OSError, ValueError) as error:
            remedy += f" As a Hub dataset it cannot be opened: {str(error).splitlines()[0]}"
    raise DataError("there is no such file or folder", remedy, cause="missing file", origin=name)


def require_present(source: Any) -> None:
    """Catch a wrong path before any long work."""
    if isinstance(source, str) and not Path(source).expanduser().exists() and not _hub_name(source):
        parts_of(source)


def _file_part(path: Path) -> Part:
    status = path.stat()
    version = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Part(str(path), path.parent.resolve(), version, partial(file_records, path, str(path)), status.st_size)


def _require_no_split(split: str | None, name: str) -> None:
    if split not in (None, "train"):
        raise DataError(f"it has no splits, so none named {split!r}", "Name that split's own file.", origin=name)


def choose_split(dataset: Any, split: str | None, name: str) -> Any:
    if not isinstance(dataset, Mapping):
        _require_no_split(split, name)
        return dataset
    chosen = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
    if chosen not in dataset:
        raise DataError(f"there is no split {chosen!r}", f"Choose one of {list(dataset)}.", origin=name)
    return dataset[chosen]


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


def _folder_files(folder: Path, split: str | None) -> list[Path]:
    """An image folder's metadata or else every data file; where files are named by split, those of one split."""
    found = sorted(_data_files(folder))
    files = [file for file in found if file.name.lower().startswith("metadata.")] or found
    # The last split in a path decides, so a file's name wins over its folder's.
    splits = {file: "".join(_SPLIT.findall(str(file.relative_to(folder)).lower())[-1:]) for file in files}
    if not any(splits.values()):
        _require_no_split(split, str(folder))
    elif split or len(set(splits.values())) > 1:
        files = [file for file in files if splits[file] in ({split} if split else {"train", "training"})]
    if files and (left_out := sorted(set(found) - set(files))):
        names = ", ".join(str(file.relative_to(folder)) for file in left_out[:5]) + ", …" * (len(left_out) > 5)
        note(
            f"{folder}: {len(files)} of its {len(found)} data files are read, and not {names}. To choose others, "
            "set split or give a glob."
        )
    if not files:
        raise DataError(
            f"the folder holds no file of the split {split or 'train'}" if splits else "the folder holds no data file",
            "Name the file itself, or add a metadata.csv with the columns file_name, question and answer.",
            cause="missing file",
            origin=str(folder),
        )
    return files


def _data_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not name.startswith(".") and not Path(parent, name, PREPARED_RECORD).exists()
        ]
        yield from (Path(parent, name) for name in names if _DATA_FILE.fullmatch(name) and not name.startswith("."))
