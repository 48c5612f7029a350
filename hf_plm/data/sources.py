"""What a name given as data points to: files, a folder's files, a saved dataset or a Hub dataset."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_plm.data.notes import note
from hf_plm.errors import DataError

PREPARED_RECORD = "plm_dataset.json"
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|tar|tgz)(\.gz)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]+))?")
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|validation|valid|val|dev|eval)(?:set|data)?(?![a-z])")


def matching_files(name: str) -> list[Path]:
    """The file of this name, or those that it matches as a glob."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [match for match in matches if match.is_file()]


def file_version(path: Path) -> str:
    """Changes whenever the content may have."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def require_present(source: Any) -> None:
    """Catch a wrong path before any long work."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if not (Path(name).expanduser().exists() or _hub_name(name) or matching_files(name)):
            raise missing(name)


def missing(name: str, remedy: str = "Check the path.") -> DataError:
    return DataError("there is no such file or folder", remedy, cause="missing file", origin=name)


def no_rows(name: str) -> DataError:
    remedy = "Check that it is the right file."
    return DataError("the data is empty: it holds no rows", remedy, cause="no rows", origin=name)


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_RECORD).is_file()


def open_dataset(name: str, streaming: bool = False) -> Any:
    """A `save_to_disk` folder, or the Hub dataset `owner/name` or `owner/name:subset`. None for files and folders."""
    import datasets  # The command line checks paths with this module, and should not wait for that one.

    path = Path(name).expanduser()
    if (path / "dataset_dict.json").is_file() or all(
        (path / one).is_file() for one in ("state.json", "dataset_info.json")
    ):
        return datasets.load_from_disk(str(path))
    require_present(name)
    if not (match := _hub_name(name)):
        return None
    try:
        return datasets.load_dataset(match[1], match[2], streaming=streaming)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise missing(name, f"Check the path. As a Hub dataset it cannot be opened: {reason}") from None


def _hub_name(name: str) -> re.Match[str] | None:
    return None if _DATA_FILE.fullmatch(name) or Path(name.partition("/")[0]).exists() else _HUB_NAME.fullmatch(name)


def choose_split(dataset: Any, split: str | None, name: str) -> Any:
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
    # The last split in a path decides, so a file's name wins over its folder's.
    splits = {file: "".join(_SPLIT.findall(str(file.relative_to(folder)).lower())[-1:]) for file in files}
    if not any(splits.values()):
        require_no_split(split, str(folder))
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
        folders[:] = [name for name in folders if not name.startswith(".") and not is_prepared(Path(parent, name))]
        yield from (Path(parent, name) for name in names if _DATA_FILE.fullmatch(name) and not name.startswith("."))
