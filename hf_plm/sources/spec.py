"""What a `data` setting names: its sources, their weights, and the files or dataset that each one points to.

This module imports nothing slow, so that the command line can refuse a wrong path at once.
"""

import glob
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from hf_plm.cache import warn_about_source
from hf_plm.config.values import Data
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.storage import parse_yaml

T = TypeVar("T")

PREPARED_RECORD = "plm_dataset.json"
DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|tar|tgz|xls[xmb]?|ods)(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(?:subset=)?([^:]+))?")
_LISTING_KEYS, _LARGEST_LISTING = ("annotation", "root", "root_dir", "repeat_time"), 2**20
_WEIGHTED = re.compile(r"(.+):(\d*\.?\d+(?:e-?\d+)?)")


class DataSource(NamedTuple):
    data: Data
    weight: float | None = None
    media_root: str | None = None
    repeat: float = 1  # how many times its rows are read; of a fraction, the first ones
    others: tuple[str, ...] = ()  # all the sources that it was given with, whose files may have the same names
    split: str | None = None  # in place of the setting

    @property
    def path(self) -> str | None:
        """The path, glob or Hub name; None for rows in memory."""
        return os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None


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
        require_present(str(source.path))
    together = tuple(str(source.path) for source in sources) if len(sources) > 1 else ()
    return [source._replace(others=together) for source in sources]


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
    if not path.is_file():
        raise no_such_file(str(path))
    return _listed_sources(parse_yaml(path.read_bytes(), str(path)), path)


def expand_listing(source: DataSource) -> list[DataSource]:
    """The sources in InternVL's meta file, which lists datasets as Meta's datasets.yaml does; or else this source."""
    path = Path(source.path or "").expanduser()
    if path.suffix != ".json" or not path.is_file() or path.stat().st_size > _LARGEST_LISTING:
        return [source]
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return [source]
    if not (isinstance(entries, dict) and entries and all(map(_is_listing_entry, entries.values()))):
        return [source]
    if unused := {key for entry in entries.values() for key in entry} - set(_LISTING_KEYS):
        warn_about_source(f"{path}: the keys {quoted(sorted(unused))} are not used.")
    return list(_listed_sources(entries, path).values())


def _is_listing_entry(entry: object) -> bool:
    return isinstance(entry, dict) and "annotation" in entry and not entry.keys().isdisjoint(_LISTING_KEYS[1:])


def _listed_sources(entries: Mapping[str, object], path: Path) -> dict[str, DataSource]:
    def locate(name: str) -> str:
        # Their paths start from the working folder; failing that, from the file.
        if name and not Path(name).exists() and (path.parent / name).exists():
            return str(path.parent / name)
        return name

    sources = {}
    for name, entry in entries.items():
        values = entry if isinstance(entry, dict) else {}
        annotation, root = values.get("annotation"), values.get("root_dir") or values.get("root") or ""
        repeat = "1" if values.get("repeat_time") in (None, "") else str(values["repeat_time"])
        if not (isinstance(annotation, str) and isinstance(root, str) and re.fullmatch(r"\d{0,4}\.?\d+", repeat)):
            raise UsageError(
                f"In {path}, {name} is {quoted(entry)}. Give it an annotation and, optionally, a root_dir and a "
                "repeat_time."
            )
        sources[name] = DataSource(locate(annotation), media_root=locate(root) or None, repeat=float(repeat))
    return sources


def matching_paths(name: str) -> list[Path]:
    """The path of this name, or those that it matches as a glob."""
    path = Path(name).expanduser()
    return [path] if path.exists() else list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207


def input_paths(data: Data, datasets_yaml: str | None) -> list[Path]:
    """The files and folders of this machine that a `data` setting names."""
    sources = [listed for source in parse_sources(data, datasets_yaml) for listed in (source, *expand_listing(source))]
    return [path for source in sources if source.path for path in matching_paths(source.path)]


def matching_files(name: str) -> list[Path]:
    return [path for path in matching_paths(name) if path.is_file()]


def file_version(path: Path) -> str:
    """Changes whenever the content may have."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def require_present(name: str) -> None:
    if not (Path(name).expanduser().exists() or hub_name(name) or matching_files(name)):
        raise no_such_file(name)


def no_such_file(name: str, remedy: str = "Check the path.") -> DataError:
    return DataError("there is no such file or folder", remedy, cause="missing file", origin=name)


def no_rows(name: str) -> DataError:
    remedy = "Check that it is the right file."
    return DataError("the data is empty: it holds no rows", remedy, cause="no rows", origin=name)


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_RECORD).is_file()


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and subset in `owner/name` or `owner/name:subset`. None for a name that can only be a path."""
    match = _HUB_NAME.fullmatch(name)
    if not match or DATA_FILE.fullmatch(name) or Path(name.partition("/")[0]).exists():
        return None
    return match[1], match[2]


def choose_split(dataset: T | Mapping[str, T], split: str | None, name: str) -> T:
    if not isinstance(dataset, Mapping):
        require_no_split(split, name)
        return dataset
    return dataset[split_name(dataset, split, name)]


def split_name(splits: Collection[str], split: str | None, name: str) -> str:
    chosen = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if chosen not in splits:
        raise DataError(f"there is no split {chosen!r}", f"Choose one of {list(splits)}.", origin=name)
    return chosen


def require_no_split(split: str | None, name: str) -> None:
    if split not in (None, "train"):
        raise DataError(f"it has no splits, so none named {split!r}", "Name that split's own file.", origin=name)
