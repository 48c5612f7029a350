"""A record, in any shape, to a `Conversation`, with an account of the keys that it did not use."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from hf_plm.conversation import Conversation, Media, Message
from hf_plm.conversation.fields import Fields, as_text
from hf_plm.conversation.messages import MediaPart, audio_error, with_clip
from hf_plm.data.cache import downloads_folder
from hf_plm.data.files import Shard
from hf_plm.data.sources import ReadOptions
from hf_plm.data.text import KnownColumns, Record
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.media.remote import fetch, is_url, needs_opt_in
from hf_plm.rows.boxes import as_regions, read_boxes
from hf_plm.rows.column_mapping import COLUMNS, ColumnMapping
from hf_plm.rows.media import match_media
from hf_plm.rows.media_values import as_media, media_list
from hf_plm.rows.shapes import (
    CAPTION,
    PAIR_COLUMNS,
    QUESTION_ANSWER,
    TEXT_COLUMNS,
    add_blank_answer,
    read_messages,
    refuse_if_marked_bad,
    refuse_tools,
    shape_of,
    with_system_text,
)
from hf_plm.rows.unused import Review, answer_list_warning, refuse_question_as_caption
from hf_plm.rows.values import as_bbox_map, as_list, mapping_hint, parse_cell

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

_DOWNLOADS_AT_ONCE = 16


class ParsedRow(NamedTuple):
    conversation: Conversation
    shape: str
    number: int  # in its file
    unused_keys: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class RowParser:
    """Parses the records of some shards. A row that cannot be used comes out as its `DataError`."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.mapping = ColumnMapping(options.columns, options.ignore_columns)
        mapped = self.mapping.mapped_columns
        self.known_columns = KnownColumns(COLUMNS | mapped, TEXT_COLUMNS | {*PAIR_COLUMNS, *mapped})

    def parse_shards(self, shards: Iterable[Shard]) -> Iterator[ParsedRow | DataError]:
        """Every row of the shards, in order."""
        shards = list(shards)
        records = ((shard, record) for shard in shards for record in self._read(shard))
        yield from self.parse_records(records, any(shard.fetch for shard in shards))
        if unseen := self.mapping.unseen_columns:
            raise DataError(f"columns maps {unseen}, which no row has", "Check the spelling.", cause="unknown shape")

    def _read(self, shard: Shard) -> Iterator[Record]:
        try:
            yield from shard.read(self.known_columns)
        except DataError as error:
            if not self._options.skip_broken_files:
                raise
            yield Record(shard.name, 0, error)

    def parse_records(
        self, records: Iterator[tuple[Shard, Record]], may_download: bool = False
    ) -> Iterator[ParsedRow | DataError]:
        if not (self._options.allow_urls or may_download):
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
            row = self.parse(record, str(shard.media_root))
            media = row.conversation.media
            if shard.fetch:
                media = tuple(
                    item if item.data is not None else item.with_paths(map(shard.fetch, item.paths)) for item in media
                )
            if self._options.allow_urls:
                media = tuple(fetch(item, downloads_folder()) for item in media)
            for item in media:
                if item.data is None and any(map(is_url, item.paths)):
                    raise needs_opt_in(f"the {item.name} is remote")
        except DataError as error:
            return error.at(record.origin)
        if media is row.conversation.media:
            return row
        return row._replace(conversation=row.conversation._replace(media=media))

    def parse(self, record: Record, media_root: str) -> ParsedRow:
        """Raises `DataError` for a row that cannot be used."""
        given = record.value
        if not isinstance(given, Mapping):
            raise DataError(f"the row is {quoted(given)}", "Write each row as a JSON object.", cause="unknown shape")
        row = self.mapping.apply(given)
        if self._options.for_prompts:
            add_blank_answer(row)
        if "media" in given and given.keys() >= set(Conversation._fields):
            shape, conversation = "messages", _saved_conversation(row, record.origin, media_root)
        else:
            shape, conversation = _conversation(row, record.origin, media_root)
            if not self._options.for_prompts:
                refuse_if_marked_bad(row, shape, conversation.messages)
        unused, warnings = self.mapping.unused_in(row), row.warnings
        if unused and shape == CAPTION:
            caption_key = row.spelling(row.find("text", "caption", "captions") or "cls")
            refuse_question_as_caption(unused, caption_key, conversation.messages[-1].content)
        if unused:
            review = Review(conversation, shape, media_root, self._options.refuse_blind_rows)
            warnings += review.warnings(unused, self.mapping.is_ignored)
        if shape == CAPTION and not conversation.media:
            raise DataError(
                f"the row has a caption but no image or video among its keys {quoted(list(given))}",
                f"Add an image. {mapping_hint('image')}",
                cause="unknown shape",
            )
        if shape == QUESTION_ANSWER and (warning := answer_list_warning(conversation.messages[-1].content)):
            warnings.append(warning)
        unused_keys = tuple(dict.fromkeys([key.path for key in unused]))
        return ParsedRow(conversation, shape, record.number, unused_keys, tuple(dict.fromkeys(warnings)))


def _conversation(row: Fields, origin: str, media_root: str) -> tuple[str, Conversation]:
    """The name of the row's shape, and what it says."""
    for name in row.find_all(("audio", "audios")):
        if media_list(row.take(name)):
            raise audio_error(f"the row has the {name} {quoted(row.peek(name))}")
    refuse_tools(row)
    shape = shape_of(row)
    parsed, answers = shape.read(row)
    messages, media = match_media(row, with_system_text(row, parsed), media_root)
    messages, regions = read_boxes(row, messages)
    return shape.name, Conversation(messages, media, regions, answers, origin)


def _saved_conversation(row: Fields, origin: str, media_root: str) -> Conversation:
    """A row that `read_conversations` made, and that the user has saved or changed since."""
    messages = []
    for role, parts, loss in read_messages(row, "messages"):
        text = "".join(as_text(part, "a message beside the column media") for part in parts)
        messages.append(Message(role, text, loss))
    media = [_saved_media(row, item, media_root) for item in as_list(row.take("media") or [], "media")]
    regions = None
    if boxes := parse_cell(row.take("regions")):
        if not isinstance(boxes, Mapping):
            raise bad_value("regions", boxes, 'JSON such as {"bbox": [[20, 10, 40, 30]]}')
        regions = as_regions(row.child(boxes, "regions"))
    answers = [as_text(answer, "an item of answers") for answer in as_list(row.take("answers") or [], "answers")]
    origin = as_text(row.take("origin") or origin, "origin")
    return Conversation(tuple(messages), tuple(media), regions, tuple(answers), origin)


def _saved_media(row: Fields, item: object, media_root: str) -> Media:
    if not isinstance(item, Mapping) or item.get("kind") not in ("image", "video"):
        raise bad_value("an item of media", item, '{"kind": "image" or "video", "path": …}')
    fields = row.child(item, "media")
    fields.take("kind")
    path, data = fields.take("path"), fields.take("data")
    if isinstance(path, str) and path.endswith("\n"):
        path = Media("video", path).paths
    media = as_media(path if data is None else {"bytes": data, "path": path}, item["kind"], media_root)
    clip = with_clip(MediaPart(media.kind), fields)
    boxes = as_bbox_map(fields.take("bbox_map") or {})
    return media._replace(start_time=clip.start_time, end_time=clip.end_time, bbox_map=boxes)
