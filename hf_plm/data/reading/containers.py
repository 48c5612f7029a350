"""The records in a file or dataset. What a file is comes from its content, not from its name."""

import copy
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from hf_plm.data.reading.csv_rows import csv_rows
from hf_plm.data.reading.json_rows import json_rows, parse_json
from hf_plm.data.reading.text import open_bytes, open_text, place, reading
from hf_plm.data.reading.values import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from hf_plm.errors import DataError

Records = Iterator[tuple[str, Any]]  # each row's place, and its value or a DataError
ROWS_PER_READ = 64
_JSON_START = re.compile(r'{|\[\s*([][{"]|$)')  # and not a title in brackets


def file_records(path: Path, name: str, known_columns: Callable[[list[str]], int]) -> Records:
    with reading(name):
        with open_bytes(path) as stream:
            head = stream.read(512)
        if head.startswith(b"PAR1"):
            yield from _parquet_records(path, name)
        elif head[257:262] == b"ustar":
            yield from _tar_records(path, name)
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
    rows = (row for batch in batches for row in batch.to_pylist())
    return numbered_records(map(features.decode_example, rows) if features else rows, features, name)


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


def _tar_records(path: Path, name: str) -> Records:
    """WebDataset: neighbouring files that share a name up to its first dot make one row."""

    def key(member: tuple[PurePosixPath, bytes]) -> PurePosixPath:
        return member[0].with_name(member[0].name.partition(".")[0])

    for number, (stem, members) in enumerate(groupby(_tar_files(path), key), start=1):
        try:
            value = _tar_row(dict(members))
        except DataError as error:
            value = error
        yield f"{place(name, number)} ({str(stem)!r})", value


class _WholeHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        after_end_mark, archive.at_end_mark = getattr(archive, "at_end_mark", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.at_end_mark = type(error).__name__ == "EOFHeaderError"
            if archive.at_end_mark or (after_end_mark and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise OSError(f"the archive is damaged or cut short at byte {archive.offset}") from None


def _tar_files(path: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    try:
        with tarfile.open(path, "r|*", tarinfo=_WholeHeader, ignore_zeros=True) as archive:  # Archives may be joined.
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would remember every file.
                inner = PurePosixPath(member.name)
                if member.isfile() and not inner.name.startswith(".") and (stream := archive.extractfile(member)):
                    yield inner, stream.read()
    except tarfile.TarError as error:
        raise OSError(error) from None


def _tar_row(files: dict[PurePosixPath, bytes]) -> Any:
    row: dict[str, Any] = {}
    media: dict[str, dict[str, Any]] = {"images": {}, "videos": {}}
    for path, content in sorted(files.items(), key=lambda item: (len(item[0].name), item[0].name)):
        suffix = path.suffix.lower()
        if suffix in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            media["images" if suffix in IMAGE_SUFFIXES else "videos"][path.name] = {"bytes": content, "path": str(path)}
        elif suffix == ".json":
            value = parse_json(content.decode("utf-8-sig", "surrogateescape"))
            row |= value if isinstance(value, dict) else {"conversations": value}
        elif suffix == ".txt":
            field = path.name.partition(".")[2].removesuffix("txt").rstrip(".") or "text"
            row[field] = _member_text(content)
    for plural, members in media.items():
        if members:
            # Where the JSON names members, its order holds.
            named = row.pop(plural.removesuffix("s"), None) or row.pop(plural, None)
            names = [PurePosixPath(str(one)).name for one in (named if isinstance(named, list) else [named])]
            row[plural] = [members[one] for one in (names if set(names) <= set(members) else members)]
    return row


def _member_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError as error:
        raise DataError(
            f"a text file is not UTF-8 ({error.reason})", "Save it as UTF-8.", cause="unknown encoding"
        ) from None
