"""What the readers of files share: `Record`, and opening a file however it is compressed and encoded."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from hf_plm.data.cache import warn_about_source
from hf_plm.errors import DataError

CountKnownColumns = Callable[[list[str]], int]
"""Says how many of some names are columns that we read, which tells a table's header from a title."""

MAX_ROW_CHARACTERS = 64 * 2**20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNDECODED_WORD = re.compile("[\udc80-\udcff]{4}")
_DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
_CHUNK = 2**20


class Record(NamedTuple):
    """A row as its file holds it."""

    origin: str
    number: int  # counting from 1
    value: object  # a `DataError`, if the row cannot be parsed


def format_origin(name: str, number: int, line: int | None = None) -> str:
    """Where a row is, with its line if that is another number."""
    return f"{name}, row {number}" if line in (None, number) else f"{name}, row {number} (line {line})"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


@contextmanager
def file_errors(name: str) -> Iterator[None]:
    """Report a file that cannot be read to its end as a fault of the data."""
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        problem = f"the file cannot be read ({getattr(error, 'strerror', None) or error})"
        raise DataError(problem, "Check that it is whole and readable.", cause="unreadable file", origin=name) from None


def open_text(path: Path, name: str) -> IO[str]:
    """Line ends are kept as they are. Bytes that do not decode are left for `check_decoded` to find, row by row."""
    encoding = _encoding(path, name)
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding, errors, newline="")


def _encoding(path: Path, name: str) -> str:
    with open_bytes(path) as stream:
        head = stream.read(4)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) == 2 and (head[0] == head[2] or head[1] == head[3]):
        return "utf-16-le" if head[0] else "utf-16-be"
    # The first stretch that is not ASCII decides: UTF-8's sequences do not arise by chance.
    with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as text:
        while (chunk := text.read(_CHUNK)) and chunk.isascii():
            pass
    if not chunk or len(_DECODED.findall(chunk)) * 4 >= len(_UNDECODED.findall(chunk)):
        return "utf-8"
    if _UNDECODED_WORD.search(chunk) or "\0" in chunk:
        raise DataError(
            "the file is not text in UTF-8, UTF-16 or Windows-1252",
            "Save it as UTF-8, in JSON, JSON Lines or CSV.",
            cause="unknown encoding",
            origin=name,
        )
    warn_about_source(
        f"{name} is not UTF-8, so it is read as Windows-1252. If its letters look wrong, save it as UTF-8."
    )
    return "cp1252"


def check_decoded(text: str) -> None:
    if not text.isascii() and (match := _UNDECODED.search(text)):
        raise DataError(
            f"the byte 0x{ord(match[0]) - 0xDC00:02x} is not in the encoding of the rest of the file",
            "Save the whole file as UTF-8.",
            cause="unknown encoding",
        )


def row_too_large() -> DataError:
    return DataError(
        f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters",
        "Keep large media in files, and check for a quote or bracket that is never closed.",
        cause="row over the size limit",
    )
