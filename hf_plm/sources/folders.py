"""Which of a folder's files hold its rows. Where that is in doubt, it is an error."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hf_plm.cache import warn_about_source
from hf_plm.errors import DataError, first_few
from hf_plm.media.files import MEDIA_SUFFIXES, VIDEO_SUFFIXES, natural_order
from hf_plm.sources.charades import lists_moments
from hf_plm.sources.coco import require_one_task
from hf_plm.sources.spec import DATA_FILE, is_prepared, matching_paths
from hf_plm.sources.splits import TRAIN, normal_split, split_named_in

_SIDECAR_SUFFIXES = (".txt", ".caption", ".cls", ".json")
_SPREADSHEET = re.compile(r"(?!~\$).*\.(xls[xmb]?|ods)", re.IGNORECASE)  # Excel's lock files start with ~$.
NO_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|sample_submission\.).*|thumbs\.db|desktop\.ini|.*\.(md|py|sh)", re.IGNORECASE
)


class FolderContent(NamedTuple):
    """One of the two is empty."""

    data_files: list[Path]
    sidecars: list[list[Path]]  # each an image or video, then the text files of its name
    split: str  # the one that their names give them
    splits: set[str]  # all that the folder has


class Listing(NamedTuple):
    folder: Path
    media: list[Path]
    others: list[Path]
    # These are among the others.
    sidecars: set[Path]
    data: list[Path]

    @staticmethod
    def of(folder: Path) -> "Listing":
        media: list[Path] = []
        others: list[Path] = []
        for path in sorted(files_in(folder)):
            (media if _is_media(path) else others).append(path)
        stems = {path.with_suffix("") for path in media}
        texts = {path for path in others if path.suffix.lower() in _SIDECAR_SUFFIXES and path.with_suffix("") in stems}
        data = list(filter(_may_be_data, others))
        if any(path.suffix.lower() in VIDEO_SUFFIXES for path in media) and not (data or texts):
            data = list(filter(lists_moments, others))
        return Listing(folder, media, others, texts, data)


def folder_content(listing: Listing, split: str | None, holds_rows: Callable[[Path], bool]) -> FolderContent:
    """An image folder's metadata, or else its data files, or else its media with their texts; those of one split."""
    folder, media, others, sidecars, data = listing
    data = [path for path in data if not _SPREADSHEET.fullmatch(path.name)]
    if has_sidecars := bool(sidecars) and not any(_may_hold_rows(one, holds_rows) for one in set(data) - sidecars):
        found = sorted(media, key=natural_order)
    else:
        data = data or [path for path in others if _SPREADSHEET.fullmatch(path.name)]
        found = [path for path in data if path.name.lower().startswith("metadata.")] or data
    chosen, own_split, splits = _of_split(found, folder, split)
    read = sidecars | set(chosen) if has_sidecars else set(chosen)
    left_out = [
        path
        for path in (*others, *(found if has_sidecars else ()))
        if path not in read
        and not NO_DATA.fullmatch(path.name)
        and _split_named_in(path.relative_to(folder)) in (None, own_split)
    ]
    if not chosen:
        problem = f"the folder holds no file of the split {own_split}" if found else "the folder holds no data file"
        raise DataError(
            f"{problem}, but only {_listed(others, folder)}" if others else problem,
            "Name the file itself, or add a metadata.csv with the columns file_name, question and answer. To teach "
            "classes, put the images in a folder for each.",
            cause="missing file",
            origin=str(folder),
        )
    # A file that names no split may well be more to train on, and is hardly more to test on.
    in_doubt = [path for path in left_out if own_split == TRAIN or _split_named_in(path.relative_to(folder))]
    unread = [path for path in in_doubt if _is_media(path) or (_may_be_data(path) and holds_rows(path))]
    if unread:
        raise DataError(
            f"it is unclear whether {_listed(unread, folder)} should be read along with {_listed(chosen, folder)}",
            "Give the files or folders to read, or a glob, in place of this folder.",
            cause="unread rows",
            origin=str(folder),
        )
    if in_doubt:
        warn_about_source(f"{folder}: no rows were found in {_listed(in_doubt, folder)}.")
    if not has_sidecars:
        require_one_task(chosen, folder)
        return FolderContent(chosen, [], own_split, splits)
    texts: dict[Path, list[Path]] = {}
    for path in sorted(sidecars):
        texts.setdefault(path.with_suffix(""), []).append(path)
    return FolderContent([], [[path, *texts.get(path.with_suffix(""), ())] for path in chosen], own_split, splits)


def _may_hold_rows(path: Path, holds_rows: Callable[[Path], bool]) -> bool:
    """A lone JSON file is as often a schema, or an export's record."""
    return path.suffix.lower() != ".json" or holds_rows(path)


def _listed(paths: list[Path], folder: Path) -> str:
    return first_few([str(path.relative_to(folder)) for path in paths[:6]])


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def _may_be_data(path: Path) -> bool:
    return bool(DATA_FILE.fullmatch(path.name)) and not path.name.lower().startswith(("~$", "sample_submission."))


def data_files_in(folder: Path) -> list[Path]:
    return list(filter(_may_be_data, files_in(folder)))


def bare_media(name: str, has_question: bool, holds_rows: Callable[[Path], bool] = bool) -> list[Path]:
    """The images and videos that a folder, file or glob holds, if no file beside them says what to ask of each."""
    paths = matching_paths(name)
    files = [file for path in paths for file in (files_in(path) if path.is_dir() else [path])]
    media = sorted((file for file in files if file.suffix.lower() in MEDIA_SUFFIXES), key=natural_order)
    data = [file for file in files if DATA_FILE.fullmatch(file.name)]
    # With a question, the folder's other files may be anything, such as the predictions themselves.
    has_rows = any(
        file.name.lower().startswith("metadata.") if has_question else _may_hold_rows(file, holds_rows) for file in data
    )
    return [] if has_rows else media


def _of_split(files: list[Path], folder: Path, split: str | None) -> tuple[list[Path], str, set[str]]:
    """Where files are named by several splits, those of one; its name; and theirs."""
    splits = {file: _split_named_in(file.relative_to(folder)) for file in files}
    if len(names := set(splits.values())) <= 1:  # Their rows may still name other splits.
        return files, next(iter(names), None) or TRAIN, set()
    wanted = normal_split(split or TRAIN)
    return [file for file in files if splits[file] == wanted], wanted, set(filter(None, names))


def _split_named_in(path: Path) -> str | None:
    """A data file's name wins over its folder's. An image's name says nothing."""
    return split_named_in(str(path.parent if _is_media(path) else path))


def files_in(folder: Path) -> Iterator[Path]:
    """Links are followed, but no folder is read twice."""
    top, seen = folder.resolve(), set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        kept = []
        for name in sorted(folders):
            path = Path(parent, name)
            real = path.resolve()
            leads_back = path.is_symlink() and (real.is_relative_to(top) or top.is_relative_to(real))
            if not (name.startswith(".") or leads_back or real in seen or is_prepared(path)):
                seen.add(real)
                kept.append(name)
        folders[:] = kept
        yield from (Path(parent, name) for name in names if not name.startswith("."))
