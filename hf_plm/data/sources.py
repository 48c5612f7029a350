"""What a `data` setting names: its sources, their weights, and the files or dataset that each one points to.

This module imports nothing slow, so that the command line can refuse a wrong path at once.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from hf_plm.config import Data, DataConfig, OnErrorConfig
from hf_plm.data.cache import warn_about_source
from hf_plm.errors import DataError, UsageError, first_few, quoted
from hf_plm.storage import PathLike, parse_yaml

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDatasetDict

T = TypeVar("T")

PREPARED_RECORD = "plm_dataset.json"
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|tar|tgz)(\.gz)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]+))?")
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|validation|valid|val|dev|eval)(?:set|data)?(?![a-z])")
_WEIGHTED = re.compile(r"(.+):(\d*\.?\d+(?:e-?\d+)?)")


class DataSource(NamedTuple):
    data: Data
    weight: float | None = None
    media_root: str | None = None

    @property
    def path(self) -> str | None:
        """The path, glob or Hub name; None for rows in memory."""
        return os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How sources are read. The repr is part of the cache key, so it leaves out what cannot change the cache."""

    media_root: PathLike | None = None
    columns: Mapping[str, str] | None = None
    split: str | None = None
    allow_urls: bool = False
    skip_broken_files: bool = False  # Count a file that cannot be read to its end as one more bad row, for a report.
    skip_bad_rows: bool = field(default=False, repr=False)
    num_proc: int | None = field(default=None, repr=False)

    @staticmethod
    def from_config(config: DataConfig) -> "ReadOptions":
        """A command with no `on_error` is a report, and reads all that it can."""
        return ReadOptions(
            media_root=config.media_root,
            columns=config.columns,
            split=config.split,
            allow_urls=config.allow_urls,
            skip_broken_files=not isinstance(config, OnErrorConfig),
            skip_bad_rows=not isinstance(config, OnErrorConfig) or config.on_error == "skip",
            num_proc=config.num_proc,
        )


def parse_sources(data: Data, datasets_yaml: str | None = None) -> list[DataSource]:
    """The sources in `data`: paths, or names from `datasets_yaml`, each with an optional `:weight`. All must exist."""
    entries = data if isinstance(data, list | tuple) else [data]
    paths = [os.fspath(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    if not paths or len(paths) < len(entries):  # These are rows.
        return [DataSource(data)]
    known = _read_datasets_yaml(Path(datasets_yaml)) if datasets_yaml else {}
    sources = []
    for entry in paths:
        for name, weight in _names_and_weights(entry, known):
            if known and name not in known and re.fullmatch(r"[\w-]+", name) and not Path(name).exists():
                raise UsageError(f"{datasets_yaml} has no dataset {name!r}. It has: {', '.join(known)}.")
            sources.append(known.get(name, DataSource(name))._replace(weight=weight))
    weights = [source.weight for source in sources]
    if any(weight is not None for weight in weights) and not all(weights):
        raise UsageError(f"The data is {quoted(data)}. Give every source a weight above 0, or give none a weight.")
    for source in sources:
        _require_present(str(source.path))
    return sources


def _names_and_weights(entry: str, known: Mapping[str, DataSource]) -> list[tuple[str, float | None]]:
    """Meta writes a mixture as one string, with commas; but a file's name may hold commas and colons too."""
    pieces = [piece.strip() for piece in entry.split(",")]
    if Path(entry).exists() or not all(piece in known or _WEIGHTED.fullmatch(piece) for piece in pieces):
        return [(entry, None)]
    found: list[tuple[str, float | None]] = []
    for piece in pieces:
        weighted = _WEIGHTED.fullmatch(piece)
        found.append((weighted[1], float(weighted[2])) if weighted else (piece, None))
    return found


def _read_datasets_yaml(path: Path) -> dict[str, DataSource]:
    def locate(name: str) -> str:
        # Meta's paths start from the working folder; failing that, from the file.
        if name and not Path(name).exists() and (path.parent / name).exists():
            return str(path.parent / name)
        return name

    if not path.is_file():
        raise _no_such_file(str(path))
    sources = {}
    for name, entry in parse_yaml(path.read_bytes(), str(path)).items():
        match entry:
            case {"annotation": str(annotation), "root_dir": str(root)}:
                sources[name] = DataSource(locate(annotation), media_root=locate(root))
            case {"annotation": str(annotation), **others} if others.get("root_dir") is None:
                sources[name] = DataSource(locate(annotation))
            case _:
                raise UsageError(
                    f"In {path}, {name} is {quoted(entry)}. Give it an annotation and, optionally, a root_dir."
                )
    return sources


def matching_files(name: str) -> list[Path]:
    """The file of this name, or those that it matches as a glob."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [match for match in matches if match.is_file()]


def file_version(path: Path) -> str:
    """Changes whenever the content may have."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _require_present(name: str) -> None:
    if not (Path(name).expanduser().exists() or _hub_name(name) or matching_files(name)):
        raise _no_such_file(name)


def _no_such_file(name: str, remedy: str = "Check the path.") -> DataError:
    return DataError("there is no such file or folder", remedy, cause="missing file", origin=name)


def no_rows(name: str) -> DataError:
    remedy = "Check that it is the right file."
    return DataError("the data is empty: it holds no rows", remedy, cause="no rows", origin=name)


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_RECORD).is_file()


def open_dataset(name: str, streaming: bool = False) -> "Dataset | DatasetDict | IterableDatasetDict | None":
    """A `save_to_disk` folder, or the Hub dataset `owner/name` or `owner/name:subset`. None for files and folders."""
    import datasets

    path = Path(name).expanduser()
    if (path / "dataset_dict.json").is_file() or all(
        (path / one).is_file() for one in ("state.json", "dataset_info.json")
    ):
        return datasets.load_from_disk(str(path))
    _require_present(name)
    if not (match := _hub_name(name)):
        return None
    try:
        return datasets.load_dataset(match[1], match[2], streaming=streaming)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise _no_such_file(name, f"Check the path. As a Hub dataset it cannot be opened: {reason}") from None


def _hub_name(name: str) -> re.Match[str] | None:
    if _DATA_FILE.fullmatch(name) or Path(name.partition("/")[0]).exists():
        return None
    return _HUB_NAME.fullmatch(name)


def choose_split(dataset: T | Mapping[str, T], split: str | None, name: str) -> T:
    if not isinstance(dataset, Mapping):
        require_no_split(split, name)
        return dataset
    chosen = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
    if chosen not in dataset:
        raise DataError(f"there is no split {chosen!r}", f"Choose one of {list(dataset)}.", origin=name)
    return dataset[chosen]


def require_no_split(split: str | None, name: str) -> None:
    if split not in (None, "train"):
        raise DataError(f"it has no splits, so none named {split!r}", "Name that split's own file.", origin=name)


def folder_files(folder: Path, split: str | None) -> list[Path]:
    """An image folder's metadata or else every data file; where files are named by split, those of one split."""
    found = sorted(_data_files(folder))
    files = [file for file in found if file.name.lower().startswith("metadata.")] or found
    splits = {file: _split_named_in(file.relative_to(folder)) for file in files}
    if not any(splits.values()):
        require_no_split(split, str(folder))
    elif split or len(set(splits.values())) > 1:
        files = [file for file in files if splits[file] in ({split} if split else {"train", "training"})]
    if files and (left_out := sorted(set(found) - set(files))):
        names = first_few([str(file.relative_to(folder)) for file in left_out])
        warn_about_source(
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


def _split_named_in(path: Path) -> str | None:
    """The last split in a path decides, so a file's name wins over its folder's."""
    names = _SPLIT.findall(str(path).lower())
    return names[-1] if names else None


def _data_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and not is_prepared(Path(parent, name))]
        yield from (Path(parent, name) for name in names if _DATA_FILE.fullmatch(name) and not name.startswith("."))
