"""One record, in any shape, to one `Conversation`."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from PIL import Image

from hf_plm.conversation import Conversation, Media, MediaKind, Message, tool_call_error
from hf_plm.data import shapes
from hf_plm.data.notes import note
from hf_plm.data.shapes import SHAPES, Attachment, Draft, Row, lower_keys
from hf_plm.data.values import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    as_bbox_map,
    as_box,
    as_list,
    as_media,
    as_number,
    as_text,
    bad_value,
    mapping_hint,
    media_list,
)
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.media.regions import BOX_TAG

_MEDIA_COLUMNS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("images", "image", "image_path", "image_file_name", "image_file_names"),
    "video": ("videos", "video", "video_path", "video_file_name", "video_file_names"),
}
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_TEXT_COLUMNS = frozenset(key for _, keys, _ in SHAPES for key in keys)
COLUMNS = _TEXT_COLUMNS | {
    *(name for names in _MEDIA_COLUMNS.values() for name in names),
    *("file_name", "file_names", "system", "history", "start_time", "end_time", "bbox_map", "bbox", "width", "height"),
}


class RowReader:
    """`columns` maps our column names to the user's, as in `{"question": "q"}`."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self._columns = {ours.strip().lower(): theirs.strip().lower() for ours, theirs in (columns or {}).items()}
        if self._columns.keys() - COLUMNS and set(self._columns.values()) <= COLUMNS:
            self._columns = {ours: theirs for theirs, ours in self._columns.items()}  # It can only be meant in reverse.
        if unknown := self._columns.keys() - COLUMNS:
            raise UsageError(f"columns maps {sorted(unknown)}. Its keys must be among: {', '.join(sorted(COLUMNS))}.")
        self._never_seen = set(self._columns.values())
        self._has_read = False
        self._noted: set[Any] = set()
        # A mapped column wins over other spellings of the same thing, and over other shapes.
        self._hidden = {*self._columns, *self._columns.values()}
        for rivals in (
            *_MEDIA_COLUMNS.values(),
            shapes.ANSWERS,
            _TEXT_COLUMNS - {"input", "completion", *shapes.ANSWERS},
        ):
            if not self._columns.keys().isdisjoint(rivals):
                self._hidden.update(rivals)

    def known_columns(self, names: list[str]) -> int:
        return len(lower_keys(dict.fromkeys(names, True)).keys() & {*COLUMNS, *self._columns.values()})

    def read(self, record: Any, origin: str, root: str) -> tuple[str, Conversation]:
        """The record's shape and conversation. Relative media paths start from `root`."""
        if not isinstance(record, Mapping):
            raise DataError(f"the row is {quoted(record)}", "Write each row as a JSON object.", cause="unknown shape")
        row = self._renamed(record)
        self._has_read = True
        if name := next((name for name in ("audio", "audios") if media_list(row.get(name))), None):
            raise shapes.audio_error(f"the row has the {name} {quoted(row[name])}")
        if row.get("tools") not in (None, "", "[]", []):
            raise tool_call_error(f"the row has the tools {quoted(row['tools'])}")

        shape, drafts = _drafts(row, record)
        if row.get("system") not in (None, "") and not any(draft.role == "system" for draft in drafts[:1]):
            drafts.insert(0, Draft("system", [as_text(row["system"], "system")]))
        media = _media(row, drafts, root)
        if not media:
            self._note_ignored_media(record, origin)
        if shape == shapes.CAPTION and not media:
            raise DataError(
                f"the row has a caption but no image or video among its keys {quoted(list(record))}",
                f"Add an image. {mapping_hint('image')}",
                cause="unknown shape",
            )
        messages = tuple(_message(draft, alone=len(media) == 1) for draft in drafts)
        answers = shapes.accepted_answers(row) if shape == shapes.QUESTION_ANSWER else ()
        return shape, Conversation(messages, media, _regions(row, messages), answers, origin)

    @property
    def unseen_columns(self) -> list[str]:
        """The mapped columns that no row so far has had; a misspelt one would go unnoticed otherwise."""
        return sorted(self._never_seen) if self._has_read else []

    def _note_ignored_media(self, record: Mapping[Any, Any], origin: str) -> None:
        for key, value in record.items():
            looks_like_media = isinstance(value, Image.Image) or (
                isinstance(value, str) and value[-6:].lower().endswith(_MEDIA_SUFFIXES)
            )
            if looks_like_media and key not in self._noted and not self.known_columns([key]):
                self._noted.add(key)
                note(
                    f"{origin}: {quoted(key)} holds {quoted(value)}, but is no known key, so such rows have no media. "
                    f"{mapping_hint('image', key)}"
                )

    def _renamed(self, record: Mapping[Any, Any]) -> Row:
        row = lower_keys(record)
        present = self._columns and lower_keys(dict.fromkeys(record, True)).keys() & self._columns.values()
        if not present:
            return row
        self._never_seen -= present
        mapped = {ours: row[theirs] for ours, theirs in self._columns.items() if theirs in row}
        return {name: value for name, value in row.items() if name not in self._hidden} | mapped


def _drafts(row: Row, record: Mapping[Any, Any]) -> tuple[str, list[Draft]]:
    for shape, keys, read in SHAPES:
        if not row.keys().isdisjoint(keys):
            return shape, read(row)
    if empty := lower_keys(dict.fromkeys(record, True)).keys() & _TEXT_COLUMNS:
        raise DataError(
            f"{' and '.join(sorted(empty))} hold(s) null", "Give the row text, or remove it.", cause="missing text"
        )
    raise DataError(
        f"the row's keys {quoted(list(record))} fit no known shape",
        f"Use conversations, messages, or question and answer. {mapping_hint('question')}",
        cause="unknown shape",
    )


def _columns_media(row: Row) -> dict[MediaKind, list[Any]]:
    found = {
        kind: next((items for name in names if name in row and (items := media_list(row[name]))), [])
        for kind, names in _MEDIA_COLUMNS.items()
    }
    if not any(found.values()):
        for name in media_list(row.get("file_name", row.get("file_names"))):
            found["video" if PurePosixPath(str(name)).suffix.lower() in VIDEO_SUFFIXES else "image"].append(name)
    return found


def _media(row: Row, drafts: list[Draft], root: str) -> tuple[Media, ...]:
    attached = [(draft.role, part) for draft in drafts for part in draft.parts if isinstance(part, Attachment)]
    if role := next((role for role, _ in attached if role != "user"), None):
        raise DataError(f"a message of the {role} holds media", "Move it to a user turn.", cause="misplaced media")
    media = []
    for kind, column in _columns_media(row).items():
        parts = [part for _, part in attached if part.kind == kind]
        sources = [part.source for part in parts]
        blanks = sum(source is None for source in sources)
        if not sources:
            sources = column
        elif blanks == len(column):
            places = [str(part.place) for part in parts if part.source is None]
            rest = iter(
                [column[int(place)] for place in places] if set(places) == set(map(str, range(blanks))) else column
            )
            sources = [next(rest) if source is None else source for source in sources]
        elif blanks or len(column) != len(sources):  # A column may repeat what the parts carry.
            raise DataError(
                f"the messages have {len(sources)} {kind} part(s), {blanks} without a source, and the row's "
                f"{kind} column holds {len(column)}",
                f"Give one {kind} for each part.",
                cause="tags do not match media",
            )
        media += [as_media(source, kind, root) for source in sources]
    return tuple(item if item.kind == "image" else _clip(item, row) for item in media)


def _clip(video: Media, row: Row) -> Media:
    start, end = (
        None if row.get(name, "") == "" else as_number(row[name], name) for name in ("start_time", "end_time")
    )
    return video._replace(start_time=start, end_time=end, bbox_map=as_bbox_map(row.get("bbox_map") or {}))


def _message(draft: Draft, alone: bool) -> Message:
    text = "".join([part if isinstance(part, str) else "" if alone else f"<{part.kind}>" for part in draft.parts])
    if alone and (attachment := next((part for part in draft.parts if isinstance(part, Attachment)), None)):
        text = f"<{attachment.kind}>\n{text}"  # The newline goes with the tag, so the text keeps its own.
    return Message(draft.role, text, draft.loss or draft.role != "assistant")


def _regions(row: Row, messages: tuple[Message, ...]) -> str | None:
    # Without a tag, bbox is an extra key like any other.
    if "bbox" not in row or not any(BOX_TAG.search(message.content) for message in messages):
        return None
    regions: dict[str, Any] = {"bbox": [as_box(box, "a box in bbox") for box in as_list(row["bbox"], "bbox")]}
    for name in ("width", "height"):
        if name in row:
            regions[name] = as_number(row[name], name)
            if regions[name] <= 0:
                raise bad_value(name, row[name], "a number of pixels above 0")
    return json.dumps(regions)
