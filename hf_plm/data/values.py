"""Single values in a row: lists, boxes and media."""

import ast
import base64
import io
import json
import os
from collections.abc import Mapping
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from PIL import Image

from hf_plm.conversation import Media, MediaKind, as_number, as_text, is_missing
from hf_plm.data.json_rows import Number, parse_json
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.media.images import to_upright_rgb
from hf_plm.media.remote import is_url

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".flv", ".wmv"})
_LONGEST_PATH = 4096


def mapping_hint(ours: str, theirs: str = "my_column") -> str:
    return (
        f"To use another name, map it: --columns '{{{ours}: {theirs}}}', or columns={{{ours!r}: {theirs!r}}} in Python."
    )


def parse_cell(value: object) -> object:
    """The list or object that a table holds as text; any other value as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except DataError as error:
        try:
            return ast.literal_eval(value)  # pandas writes a list as Python would.
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise error from None


def as_list(value: object, name: str) -> list[object]:
    value = parse_cell(value)
    if isinstance(value, Mapping) and value and all(isinstance(column, list) for column in value.values()):
        # Older `datasets` stored a list of objects as an object of lists.
        if len({len(column) for column in value.values()}) == 1:
            return [dict(zip(value, item, strict=True)) for item in zip(*value.values(), strict=True)]
    elif isinstance(value, list | tuple):
        return list(value)
    raise bad_value(name, value, "a list")


def as_box(value: object, name: str) -> list[float]:
    if not isinstance(value, list | tuple) or len(value) != 4:
        raise bad_value(name, value, "a list of four numbers")
    return [as_number(number, f"a number in {name}") for number in value]


def as_bbox_map(value: object) -> str | None:
    value = parse_cell(value)
    if not isinstance(value, Mapping) or not all(str(key).isdecimal() and len(str(key)) < 10 for key in value):
        raise bad_value("bbox_map", value, 'frame indices with corners, such as {"0": [10, 10, 50, 40]}')
    boxes = {str(int(key)): as_box(box, f"bbox_map[{key}]") for key, box in value.items() if box is not None}
    for key, (left, top, right, bottom) in boxes.items():
        if right < left or bottom < top or max(map(abs, boxes[key])) > 1e6:
            raise bad_value(f"bbox_map[{key}]", boxes[key], "pixel corners [left, top, right, bottom]")
    return json.dumps(boxes) if boxes else None


def media_list(value: object) -> list[object]:
    """A media column's items, whether it holds none, one or several."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = parse_cell(value)
    if isinstance(value, list | tuple):
        return [] if all(item is None for item in value) else list(value)
    return [] if is_missing(value) or (isinstance(value, str) and not value.strip()) else [value]


def as_media(value: object, kind: MediaKind, root: str) -> Media:
    if isinstance(value, Mapping):
        if isinstance(value.get("bytes"), bytes):
            return Media(kind, as_text(value.get("path") or "", "the path"), value["bytes"])
        value = next((value[key] for key in ("path", "url", kind) if value.get(key) is not None), value)
    if isinstance(value, bytes | bytearray | memoryview):
        return Media(kind, data=bytes(value))
    if isinstance(value, Image.Image):
        return Media(kind, data=_png(value))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or isinstance(value, Number) or not value.strip() or "\0" in value:
        raise bad_value(f"the {kind}", value, "a path, bytes or a data URL")
    text = as_text(value, f"the {kind}").strip()
    if text[:5].lower() == "data:":
        return Media(kind, data=_data_url(text, kind))
    if len(text) > _LONGEST_PATH:
        raise bad_value(f"the {kind}", text, "a path, or as a data URL that starts with data:image/png;base64,")
    return Media(kind, text if is_url(text) else _local_path(text, root))


def _png(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    try:
        to_upright_rgb(image).save(stream, "PNG", compress_level=1, exif=b"")
    except (OSError, ValueError) as error:
        raise DataError(f"the image cannot be read ({error})", "Replace it.", cause="unreadable image") from None
    return stream.getvalue()


def _data_url(text: str, kind: str) -> bytes:
    header, _, payload = text.partition(",")
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except ValueError:
        raise bad_value(f"the {kind}", text, "a data URL with valid base64") from None


def _local_path(text: str, root: str) -> str:
    # os.path, because this runs once a row and pathlib takes ten times as long.
    if text.startswith("file:///"):
        text = unquote(urlsplit(text).path)
    elif "://" in text[:16]:
        raise DataError(f"the address {quoted(text)} is not http or https", "Use a local file.", cause="remote media")
    path = os.path.join(root, os.path.expanduser(text))  # noqa: PTH111, PTH118
    if "\\" in path and not os.path.exists(path):  # noqa: PTH110
        path = os.path.join(root, text.replace("\\", "/"))  # noqa: PTH118
    return os.path.realpath(path) if ".." in text else os.path.normpath(path)  # After a link, .. leads elsewhere.
