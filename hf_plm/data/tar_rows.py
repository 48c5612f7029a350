"""WebDataset tars."""

import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, Self

from hf_plm.data.json_rows import parse_json
from hf_plm.data.text import Record, format_origin
from hf_plm.data.values import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from hf_plm.errors import DataError
from hf_plm.storage import JsonDict


def tar_rows(path: Path, name: str) -> Iterator[Record]:
    """Neighbouring files that share a name up to its first dot make one row."""

    def key(member: tuple[PurePosixPath, bytes]) -> PurePosixPath:
        return member[0].with_name(member[0].name.partition(".")[0])

    for number, (stem, members) in enumerate(groupby(_tar_files(path), key), start=1):
        try:
            value: object = _tar_row(dict(members))
        except DataError as error:
            value = error
        yield Record(f"{format_origin(name, number)} ({str(stem)!r})", number, value)


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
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
        with tarfile.open(path, "r|*", tarinfo=_StrictTarInfo, ignore_zeros=True) as archive:  # Archives may be joined.
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would remember every file.
                inner = PurePosixPath(member.name)
                if member.isfile() and not inner.name.startswith(".") and (stream := archive.extractfile(member)):
                    yield inner, stream.read()
    except tarfile.TarError as error:
        raise OSError(error) from None


def _tar_row(files: dict[PurePosixPath, bytes]) -> JsonDict:
    row: JsonDict = {}
    media: dict[str, JsonDict] = {"images": {}, "videos": {}}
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
