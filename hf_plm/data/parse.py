"""A record, in any shape, to a `Conversation`: its columns are renamed, and its messages matched with its media."""

import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

import pyarrow as pa
from PIL import Image

from hf_plm.conversation import (
    Conversation,
    Media,
    MediaKind,
    MediaPart,
    Message,
    ParsedMessage,
    as_number,
    as_text,
    audio_error,
    conversations_in,
    normalize_keys,
    tool_call_error,
)
from hf_plm.data.cache import downloads_folder, warn_about_source
from hf_plm.data.files import Shard
from hf_plm.data.shapes import ANSWERS, CAPTION, QUESTION_ANSWER, SHAPES, Shape, accepted_answers
from hf_plm.data.sources import ReadOptions
from hf_plm.data.text import Record
from hf_plm.data.values import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    as_bbox_map,
    as_box,
    as_list,
    as_media,
    mapping_hint,
    media_list,
)
from hf_plm.errors import DataError, UsageError, bad_value, quoted
from hf_plm.media.regions import BOX_TAG
from hf_plm.media.remote import fetch, is_url, needs_opt_in
from hf_plm.storage import JsonDict

CONVERSATION_SCHEMA = pa.schema(
    {
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string(), "loss": pa.bool_()})),
        "media": pa.list_(
            pa.struct(
                {
                    "kind": pa.string(),
                    "path": pa.string(),
                    "data": pa.large_binary(),
                    "start_time": pa.float64(),
                    "end_time": pa.float64(),
                    "bbox_map": pa.string(),
                }
            )
        ),
        "regions": pa.string(),
        "answers": pa.list_(pa.string()),
        "origin": pa.string(),
    }
)

_MEDIA_COLUMNS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("images", "image", "image_path", "image_file_name", "image_file_names"),
    "video": ("videos", "video", "video_path", "video_file_name", "video_file_names"),
}
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_TEXT_COLUMNS = frozenset(key for shape in SHAPES for key in shape.keys)
COLUMNS = _TEXT_COLUMNS | {
    *(name for names in _MEDIA_COLUMNS.values() for name in names),
    *("file_name", "file_names", "system", "history", "start_time", "end_time", "bbox_map", "bbox", "width", "height"),
}
_DOWNLOADS_AT_ONCE = 16


class ParsedRow(NamedTuple):
    conversation: Conversation
    shape: str
    number: int  # in its file


class RowParser:
    """Parses the records of some shards. A row that cannot be used comes out as its `DataError`."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        # Our name → the user's.
        columns = {ours.strip().lower(): theirs.strip().lower() for ours, theirs in (options.columns or {}).items()}
        if columns.keys() - COLUMNS and set(columns.values()) <= COLUMNS:  # It can only be meant in reverse.
            columns = {ours: theirs for theirs, ours in columns.items()}
        if unknown := columns.keys() - COLUMNS:
            raise UsageError(f"columns maps {sorted(unknown)}. Its keys must be among: {', '.join(sorted(COLUMNS))}.")
        self._columns = columns
        self._never_seen = set(columns.values())
        self._has_read = False
        self._warned_keys: set[str] = set()
        # A mapped column wins over other spellings of the same thing, and over other shapes.
        self._hidden = {*columns, *columns.values()}
        for rivals in (*_MEDIA_COLUMNS.values(), ANSWERS, _TEXT_COLUMNS - {"input", "completion", *ANSWERS}):
            if not columns.keys().isdisjoint(rivals):
                self._hidden.update(rivals)

    def count_known_columns(self, names: list[str]) -> int:
        return len(_normalized_names(names) & {*COLUMNS, *self._columns.values()})

    @property
    def unseen_columns(self) -> list[str]:
        """The mapped columns that no row so far has had; a misspelt one would go unnoticed otherwise."""
        return sorted(self._never_seen) if self._has_read else []

    def parse_shards(self, shards: Iterable[Shard]) -> Iterator[ParsedRow | DataError]:
        """Every row of the shards, in order."""
        yield from self.parse_records((shard, record) for shard in shards for record in self._read(shard))
        if unseen := self.unseen_columns:
            raise DataError(f"columns maps {unseen}, which no row has", "Check the spelling.", cause="unknown shape")

    def _read(self, shard: Shard) -> Iterator[Record]:
        try:
            yield from shard.read(self.count_known_columns)
        except DataError as error:
            if not self._options.skip_broken_files:
                raise
            yield Record(shard.name, 0, error)

    def parse_records(self, records: Iterator[tuple[Shard, Record]]) -> Iterator[ParsedRow | DataError]:
        if not self._options.allow_urls:
            for shard, record in records:
                yield self._try_parse(shard, record)
            return
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            while group := list(islice(records, 8 * _DOWNLOADS_AT_ONCE)):
                yield from pool.map(lambda pair: self._try_parse(*pair), group)

    def _try_parse(self, shard: Shard, record: Record) -> ParsedRow | DataError:
        try:
            if isinstance(record.value, DataError):
                raise record.value
            if isinstance(record.value, dict) and record.value.keys() >= set(Conversation._fields):
                return ParsedRow(_saved_conversation(record.value), "messages", record.number)
            row = self.parse(record, str(shard.media_root))
            if self._options.allow_urls:
                fetched = tuple(fetch(media, downloads_folder()) for media in row.conversation.media)
                return row._replace(conversation=row.conversation._replace(media=fetched))
            for media in row.conversation.media:
                if media.data is None and is_url(media.path):
                    raise needs_opt_in(f"the {media.name} is remote")
        except DataError as error:
            return error.at(record.origin)
        return row

    def parse(self, record: Record, media_root: str) -> ParsedRow:
        """Raises `DataError` for a row that cannot be used."""
        given = record.value
        if not isinstance(given, Mapping):
            raise DataError(f"the row is {quoted(given)}", "Write each row as a JSON object.", cause="unknown shape")
        row = self._rename_columns(given)
        self._has_read = True
        for name in ("audio", "audios"):
            if media_list(row.get(name)):
                raise audio_error(f"the row has the {name} {quoted(row[name])}")
        if row.get("tools") not in (None, "", "[]", []):
            raise tool_call_error(f"the row has the tools {quoted(row['tools'])}")

        shape = _shape_of(row, list(given))
        parsed = shape.read(row)
        if row.get("system") not in (None, "") and not (parsed and parsed[0].role == "system"):
            parsed.insert(0, ParsedMessage("system", [as_text(row["system"], "system")]))
        media = _match_media(row, parsed, media_root)
        if not media:
            self._warn_of_ignored_media(given, record.origin)
        if shape.name == CAPTION and not media:
            raise DataError(
                f"the row has a caption but no image or video among its keys {quoted(list(given))}",
                f"Add an image. {mapping_hint('image')}",
                cause="unknown shape",
            )
        messages = tuple([_with_media_tags(message, single_media=len(media) == 1) for message in parsed])
        answers = accepted_answers(row) if shape.name == QUESTION_ANSWER else ()
        conversation = Conversation(messages, media, _regions(row, messages), answers, record.origin)
        return ParsedRow(conversation, shape.name, record.number)

    def _warn_of_ignored_media(self, given: Mapping[str, object], origin: str) -> None:
        for key, value in given.items():
            looks_like_media = isinstance(value, Image.Image) or (
                isinstance(value, str) and value[-6:].lower().endswith(_MEDIA_SUFFIXES)
            )
            if looks_like_media and key not in self._warned_keys and not self.count_known_columns([key]):
                self._warned_keys.add(key)
                warn_about_source(
                    f"{origin}: {quoted(key)} holds {quoted(value)}, but is no known key, so such rows have no media. "
                    f"{mapping_hint('image', key)}"
                )

    def _rename_columns(self, given: Mapping[str, object]) -> JsonDict:
        row = normalize_keys(given)
        if not self._columns:
            return row
        present = _normalized_names(given) & set(self._columns.values())
        if not present:
            return row
        self._never_seen -= present
        mapped = {ours: row[theirs] for ours, theirs in self._columns.items() if theirs in row}
        return {name: value for name, value in row.items() if name not in self._hidden} | mapped


def _normalized_names(names: Iterable[str]) -> set[str]:
    return set(normalize_keys(dict.fromkeys(names, True)))


def _saved_conversation(row: JsonDict) -> Conversation:
    """A row that `read_conversations` made, and the user saved."""
    try:
        (conversation,) = conversations_in(pa.Table.from_pylist([row], CONVERSATION_SCHEMA).to_pydict())
    except (pa.ArrowException, TypeError) as error:
        problem = f"the row has the columns of read_conversations, but not their types ({error})"
        raise DataError(problem, "Store such rows with save_to_disk or to_parquet.", cause="bad value") from None
    return conversation


def _shape_of(row: JsonDict, given_keys: list[str]) -> Shape:
    for shape in SHAPES:
        if not row.keys().isdisjoint(shape.keys):
            return shape
    if empty := _normalized_names(given_keys) & _TEXT_COLUMNS:
        raise DataError(
            f"{' and '.join(sorted(empty))} hold(s) null", "Give the row text, or remove it.", cause="missing text"
        )
    raise DataError(
        f"the row's keys {quoted(given_keys)} fit no known shape",
        f"Use conversations, messages, or question and answer. {mapping_hint('question')}",
        cause="unknown shape",
    )


def _media_in_columns(row: JsonDict) -> dict[MediaKind, list[object]]:
    found: dict[MediaKind, list[object]] = {"image": [], "video": []}
    for kind, names in _MEDIA_COLUMNS.items():
        for name in names:
            if name in row and not found[kind]:
                found[kind] = media_list(row[name])
    if not any(found.values()):  # An image folder's metadata names pictures and videos alike.
        for file in media_list(row.get("file_name", row.get("file_names"))):
            found["video" if PurePosixPath(str(file)).suffix.lower() in VIDEO_SUFFIXES else "image"].append(file)
    return found


def _match_media(row: JsonDict, messages: list[ParsedMessage], media_root: str) -> tuple[Media, ...]:
    """The row's pictures, then its videos, each in the order of its part in the messages if it has one."""
    parts = []
    for message in messages:
        for part in message.parts:
            if isinstance(part, MediaPart):
                if message.role != "user":
                    problem = f"a message of the {message.role} holds media"
                    raise DataError(problem, "Move it to a user turn.", cause="misplaced media")
                parts.append(part)
    media = []
    for kind, column in _media_in_columns(row).items():
        sources = _fill_parts([part for part in parts if part.kind == kind], column, kind) if parts else column
        media += [as_media(source, kind, media_root) for source in sources]
    return tuple([item if item.kind == "image" else _with_clip(item, row) for item in media])


def _fill_parts(parts: list[MediaPart], column: list[object], kind: MediaKind) -> list[object]:
    """Each part's source: its own, or else an item of the row's column."""
    if not parts:
        return column
    blanks = [part for part in parts if part.source is None]
    if len(blanks) == len(column):
        indices = [str(part.column_index) for part in blanks]
        if set(indices) == {str(index) for index in range(len(column))}:
            column = [column[int(index)] for index in indices]
        unused = iter(column)
        return [next(unused) if part.source is None else part.source for part in parts]
    if not blanks and len(column) == len(parts):  # The column repeats what the parts carry.
        return [part.source for part in parts]
    raise DataError(
        f"the messages have {len(parts)} {kind} part(s), {len(blanks)} without a source, and the row's "
        f"{kind} column holds {len(column)}",
        f"Give one {kind} for each part.",
        cause="tags do not match media",
    )


def _with_clip(video: Media, row: JsonDict) -> Media:
    def seconds(name: str) -> float | None:
        return None if row.get(name, "") == "" else as_number(row[name], name)

    start, end = seconds("start_time"), seconds("end_time")
    return video._replace(start_time=start, end_time=end, bbox_map=as_bbox_map(row.get("bbox_map") or {}))


def _with_media_tags(message: ParsedMessage, single_media: bool) -> Message:
    """The parts as one text. A row's only picture or video opens its turn; several stay where their parts are."""
    text = ""
    for part in message.parts:
        if isinstance(part, str):
            text += part
        elif single_media:
            text = f"<{part.kind}>\n{text}"  # This newline is removed with the tag, so the text keeps its own.
        else:
            text += f"<{part.kind}>"
    return Message(message.role, text, message.loss or message.role != "assistant")


def _regions(row: JsonDict, messages: tuple[Message, ...]) -> str | None:
    # Without a tag, bbox is an extra key like any other.
    if "bbox" not in row or not any(BOX_TAG.search(message.content) for message in messages):
        return None
    regions: JsonDict = {"bbox": [as_box(box, "a box in bbox") for box in as_list(row["bbox"], "bbox")]}
    for name in ("width", "height"):
        if name in row:
            regions[name] = as_number(row[name], name)
            if regions[name] <= 0:
                raise bad_value(name, row[name], "a number of pixels above 0")
    return json.dumps(regions)
