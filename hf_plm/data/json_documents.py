"""A JSON file that is one object with rows inside it: under one key, by their ids, or as COCO's annotations."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO

from hf_plm.data.cache import warn_about_source
from hf_plm.data.json_rows import ValueReader
from hf_plm.data.sources import require_no_split
from hf_plm.data.text import KnownColumns, Record, format_origin
from hf_plm.errors import DataError, plural, quoted
from hf_plm.rows.media_values import kind_of
from hf_plm.storage import JsonDict

_SHORT_LIST = 100


@dataclass
class Outline:
    """What the object holds."""

    row_lists: list[str] = field(default_factory=list)  # the keys of lists of rows
    num_row_members: int = 0  # of members that are each a row
    shared: JsonDict = field(default_factory=dict)  # the other members, which apply to every row
    long_lists: list[str] = field(default_factory=list)  # but for these
    is_coco: bool = False


def find_outline(stream: IO[str], name: str, known: KnownColumns) -> Outline | None:
    """None if the file's first object is itself a row, or if others follow it."""
    reader, outline = ValueReader(stream, name), Outline()
    try:
        for key, value in reader.members():
            if known.is_row({key: value}):
                return None
            if isinstance(value, Iterator):
                _note_list(outline, key, list(islice(value, _SHORT_LIST + 1)), known)
            elif known.is_row(value):
                outline.num_row_members += 1
            else:
                outline.shared[key] = value
    except DataError as error:
        if not (outline.row_lists or outline.num_row_members > 1):
            return None  # The reader of rows will say what is wrong.
        raise error.at(f"{name}, line {reader.line}") from None
    return outline if reader.is_at_end() and (outline.row_lists or outline.num_row_members) else None


def _note_list(outline: Outline, key: str, items: list[object], known: KnownColumns) -> None:
    first = items[0] if items else None
    if known.is_row(first):
        outline.row_lists.append(key)
    elif key == "images" and isinstance(first, dict) and first.keys() >= {"id", "file_name"}:
        outline.is_coco = True
    elif len(items) > _SHORT_LIST:
        outline.long_lists.append(key)
    else:
        outline.shared[key] = items


def document_rows(
    stream: IO[str], name: str, known: KnownColumns, outline: Outline, split: str | None
) -> Iterator[Record]:
    """`split` chooses among several lists of rows."""
    by_media = all(map(kind_of, outline.row_lists))  # or there are no lists
    is_by_key = outline.num_row_members > 1 or by_media
    if is_by_key:
        require_no_split(split, name)
        # Among rows by id, another object is a row that lacks its text.
        broken = [value for value in outline.shared.values() if isinstance(value, dict)]
        shared = {key: value for key, value in outline.shared.items() if not isinstance(value, dict)}
        yield from _records(name, shared, chain(_rows_by_key(stream, name, known, outline), broken))
        unread = [key for key in outline.row_lists if not kind_of(key)] + outline.long_lists
    else:
        key = _choose_list(outline.row_lists, split, name)
        items = _with_pictures(stream, name, key) if outline.is_coco else _items_under(stream, name, key)
        yield from _records(name, outline.shared, items)
        unread = [one for one in outline.row_lists + outline.long_lists if one != key]
    if unread:
        remedy = "Give them a file of their own." if is_by_key else "To choose a list of rows, set split."
        warn_about_source(f"{name}: the lists under {quoted(unread)} are not read. {remedy}")


def _rows_by_key(stream: IO[str], name: str, known: KnownColumns, outline: Outline) -> Iterator[object]:
    """A key is an id, or the name of the picture or video that its row, or its list of rows, is about."""
    stream.seek(0)
    row_lists = set(outline.row_lists)
    for key, value in ValueReader(stream, name).members():
        media = {"file_name": key} if kind_of(key) else {}
        if isinstance(value, Iterator) and media and key in row_lists:
            yield from (media | row if isinstance(row, dict) else row for row in value)
        elif isinstance(value, dict) and known.is_row(value):
            yield media | value


def _records(name: str, shared: JsonDict, rows: Iterator[object]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        yield Record(format_origin(name, number), number, shared | row if isinstance(row, dict) else row)


def _choose_list(keys: list[str], split: str | None, name: str) -> str:
    if split in (None, "train") and len(keys) == 1:
        return keys[0]
    if (split or "train") not in keys:
        problem = f"the file has rows under {quoted(keys)}, and none under {split or 'train'!r}"
        raise DataError(problem, "Set split to one of those keys.", origin=name)
    return split or "train"


def _items_under(stream: IO[str], name: str, key: str) -> Iterator[object]:
    stream.seek(0)
    for member, value in ValueReader(stream, name).members():
        if member == key and isinstance(value, Iterator):
            yield from value


def _with_pictures(stream: IO[str], name: str, key: str) -> Iterator[object]:
    """COCO's annotations, each with its picture's file and all of that picture's captions."""
    files = {
        str(one.get("id")): one.get("file_name")
        for one in _items_under(stream, name, "images")
        if isinstance(one, dict)
    }
    captions: defaultdict[str, list[object]] = defaultdict(list)
    for row in _items_under(stream, name, key):
        if isinstance(row, dict):
            captions[str(row.get("image_id"))] += [row["caption"]] if row.get("caption") else []
    for row in _items_under(stream, name, key):
        if not isinstance(row, dict):
            yield row
        elif (picture := str(row.pop("image_id", None))) in files:
            yield {"file_name": files[picture], "captions": captions[picture] or None, **row}
        else:
            yield DataError(f"image_id is {picture}, which is not among the images", "Add it.", cause="missing image")
    if unused := files.keys() - captions.keys():
        warn_about_source(f"{name}: nothing under {key!r} refers to {plural(len(unused), 'picture')}.")
