"""Finding a picture's or video's bytes."""

import io
import os
import unicodedata
from pathlib import Path
from typing import BinaryIO

from hf_plm.conversation import Media
from hf_plm.errors import DataError


def spellings(path: str) -> list[str]:
    """macOS stores accents decomposed, so a name in a data file and the name on disk may differ unseen."""
    return [path] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]


def open_media(media: Media) -> BinaryIO:
    if media.data is not None:
        return io.BytesIO(media.data)
    try:
        for path in spellings(media.path):
            if os.path.isfile(path):  # noqa: PTH113  # pathlib would take as long as reading the header.
                return open(path, "rb")  # noqa: PTH123
    except OSError as error:
        raise unreadable(media, error.strerror) from None
    raise DataError(
        f"the {media.name} is not a file" if Path(media.path).exists() else f"the {media.name} does not exist",
        "Paths are relative to the data file; correct this one, or set media_root (--media-root).",
        cause=f"missing {media.kind}",
    )


def unreadable(media: Media, reason: object) -> DataError:
    return DataError(
        f"the {media.name} cannot be read ({reason})",
        "Replace the file, or remove the row.",
        cause=f"unreadable {media.kind}",
    )
