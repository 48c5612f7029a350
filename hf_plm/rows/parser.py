"""A row, in any format, to a `Conversation`, with the keys that it did not use."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from hf_plm.core.annotation import Annotation, LabelKind, TaskDefaults
from hf_plm.core.conversation import BOX_FORMATS, CONVERSATION_COLUMNS, Conversation, Media, Message, Rejected
from hf_plm.core.origin import NO_ORIGIN, Origin
from hf_plm.errors import DataError, bad_value, first_few, plural, quoted, require_choice
from hf_plm.media.moments import TIME_TAG
from hf_plm.media.regions import BOX_TAG
from hf_plm.media.remote import require_local
from hf_plm.rows.answers import ALL_ANSWERS, ANSWERS, holds_boxes, lists_nothing, refuse_class_number, take_answer
from hf_plm.rows.boxes import add_box_format, as_bbox_map, as_regions, as_saved_regions, marked_as_written, read_boxes
from hf_plm.rows.choices import ANSWER_TEXT
from hf_plm.rows.clips import refuse_unused_clip
from hf_plm.rows.columns import ColumnMapping
from hf_plm.rows.fields import (
    Fields,
    UnusedKey,
    as_list,
    as_text,
    is_empty,
    mapping_hint,
    parse_cell,
    parse_cell_if_valid,
)
from hf_plm.rows.json_labels import Sidecar, fields_as_answer, is_json_label, unwrap_donut
from hf_plm.rows.kto import marked_bad, marking_key
from hf_plm.rows.labels import ID_COLUMNS, take_intervals
from hf_plm.rows.media import as_media, match_media, media_list, refuse_misplaced_media
from hf_plm.rows.messages import MediaPart, ParsedMessage, audio_error, with_clip
from hf_plm.rows.objects import refuse_class_numbers
from hf_plm.rows.paths import require_found
from hf_plm.rows.prompts import is_caption, label_and_prompt, require_prompt_to_serve, with_system
from hf_plm.rows.row_columns import MediaReferences, RowColumns
from hf_plm.rows.row_formats import (
    CAPTION,
    CAPTIONS,
    PAIR_COLUMNS,
    QUESTIONS,
    TEXT_COLUMNS,
    is_chat,
    read_messages,
    read_rejected,
    refuse_tools,
    row_format_of,
    with_system_text,
)
from hf_plm.rows.unused import UnusedKeyCheck, refuse_question_as_caption, refuse_two_spellings

_KEYS_NAMED = 30
_ANSWERING = (*TEXT_COLUMNS - {*QUESTIONS, "prompt", "instruction"}, *PAIR_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    columns: Mapping[str, str] | None = None
    ignore_columns: Sequence[str] = ()
    box_format: str = "xywh"
    used_columns: Sequence[str] = ()  # by a score or a reward; unlike ignored ones, readers still see them
    for_prompts: bool = False  # Rows need no answer.
    prompt: str | None = None  # for rows that have no question
    system: str | None = None  # for rows that have no system text
    keep_columns: bool = False  # for scores and rewards
    lacks_features: bool = False  # The rows may have left a dataset, and their classes' names with it.
    from_model: Sequence[str] = ()  # the settings that the user left to the model
    prompt_is_for: Sequence[str] | None = None  # If it is set, a row with any other label is not asked `prompt`.

    def __post_init__(self) -> None:
        require_choice("box_format", self.box_format, BOX_FORMATS)
        if isinstance(self.ignore_columns, str):
            object.__setattr__(self, "ignore_columns", [self.ignore_columns])

    def asking_as(self, task: TaskDefaults) -> Self:
        """Rows are asked as the model's training rows were, unless a setting says otherwise."""
        own: dict[str, Any] = {
            name: value
            for name in ("prompt", "system")
            if getattr(self, name) is None and (value := getattr(task, name)) is not None
        }
        labels = (task.kind, *task.also_for) if "prompt" in own else None
        return replace(self, from_model=tuple(own), prompt_is_for=labels, **own)


class ParsedRow(NamedTuple):
    conversation: Conversation
    row_format: str
    read_at: Origin  # A saved conversation keeps the origin that it was first read with.
    unused_keys: tuple[str, ...] = ()
    left_out: Sequence[str] = ()  # why, for each box that is not taught
    is_label: bool = False  # Whether it has no question of its own, and is no caption.


Fetch = Callable[[Media], Media]
"""Gives the media as a local file or as bytes, or raises `DataError`."""


def local_only(media: Media) -> Media:
    require_local(media)
    return media


class RowParser:
    """The one way from a row to a `Conversation`. Its callers bring the rows, and decide where the notes go."""

    def __init__(self, options: ParseOptions) -> None:
        self._options = options
        self.mapping = ColumnMapping(options.columns, options.ignore_columns, options.used_columns)

    def parse(
        self, given: object, origin: Origin = NO_ORIGIN, media_root: str = "", fetch: Fetch = local_only
    ) -> ParsedRow:
        """Raises `DataError`, with the origin, for a row that cannot be used. A reader may give one for the row."""
        if isinstance(given, DataError):
            raise given.at(origin)
        if not isinstance(given, Mapping):
            remedy = "Write each row as a JSON object."
            raise DataError(f"the row is {quoted(given)}", remedy, cause="unknown row format", origin=origin)
        try:
            return self._parse(given, origin, media_root, fetch)
        except DataError as error:
            if error.cause in ("missing text", "unknown row format"):
                error.remedy += self.mapping.swap_hint(given)
            raise error.at(origin) from None

    def _parse(self, given: Mapping[str, object], origin: Origin, media_root: str, fetch: Fetch) -> ParsedRow:
        options, row = self._options, self.mapping.apply(given)
        if isinstance(given, Sidecar) and given.is_among_documents and not options.columns:
            row = fields_as_answer(given, self.mapping.hidden) or row
        if ("ground_truth" in row or isinstance(given, Sidecar)) and not row.find(*_ANSWERING):
            unwrap_donut(row)
            if isinstance(given, Sidecar) and not (row.find(*TEXT_COLUMNS) or options.columns):
                row = fields_as_answer(given, self.mapping.hidden) or row
        add_box_format(row, options.box_format)
        label, prompt = label_and_prompt(row, options.prompt, options.prompt_is_for, options.for_prompts, media_root)
        asks_for_caption = prompt is not None and is_caption(row)
        if prompt is not None and not asks_for_caption:
            row.put("question", prompt, "question")
        if options.for_prompts and not asks_for_caption:
            _add_blank_answer(row)
        if "media" in given and given.keys() >= set(CONVERSATION_COLUMNS):
            row_format, conversation = "messages", _saved_conversation(row, origin, media_root)
        else:
            row_format, conversation = _conversation(row, origin, media_root, prompt if asks_for_caption else None)
            if options.for_prompts and conversation.messages and conversation.messages[-1].role == "user":
                conversation = _with_answers_beside_chat(conversation, row)
            conversation = _annotated(conversation, row, label.annotation)
            if row.is_taken(ANSWER_TEXT) and not label.annotation.kind:
                conversation = conversation._replace(regions=marked_as_written(conversation.regions))
            if not label.annotation.kind and (key := marking_key(row, row_format, conversation, options.used_columns)):
                if not options.for_prompts:
                    raise marked_bad(row, key)
                conversation = conversation._replace(messages=conversation.prompt_messages, answers=())
            if options.lacks_features and not options.for_prompts and conversation.messages:
                refuse_class_number(row, conversation.messages[-1].content)
                refuse_class_numbers(row, label.annotation.labels)
        unused = self.mapping.unused_in(row)
        self._judge(row, row_format, conversation, unused, media_root)
        if prompt is not None:
            require_prompt_to_serve(conversation, prompt, unused)
        if options.system is not None:
            conversation = with_system(conversation, options.system)
        if options.keep_columns:  # before fetching, as the columns name the media by its first paths
            others = [key for key in given if key in ID_COLUMNS or not self.mapping.is_used(row, key)]
            references = MediaReferences(conversation.media, media_root, options.used_columns)
            kept = RowColumns.of(given, others, conversation, is_chat(row), references)
            conversation = conversation._replace(row_columns=kept.to_json())
        conversation = _fetched(conversation, fetch)
        if unused:  # after fetching, as a video's length may settle it
            refuse_unused_clip(unused, conversation, self.mapping.is_ignored)
        unused_keys = tuple(dict.fromkeys([key.path for key in unused]))
        is_label = bool(label.annotation.kind) or (prompt is not None and not asks_for_caption)
        row_format = str(label.annotation.kind or row_format)
        return ParsedRow(conversation, row_format, origin, unused_keys, label.left_out, is_label)

    def _judge(
        self, row: Fields, row_format: str, conversation: Conversation, unused: list[UnusedKey], media_root: str
    ) -> None:
        """Raises `DataError` if the row may not have been read as its author meant."""
        if unused and row_format == CAPTION:
            caption_key = row.spelling(row.find(*CAPTIONS) or CAPTIONS[0])
            refuse_question_as_caption(unused, caption_key, conversation.messages[-1].content)
        if unused:
            refuse_two_spellings(row, unused)
            UnusedKeyCheck(conversation, row_format, media_root).refuse(unused, self.mapping.is_ignored)
        if row_format == CAPTION and not conversation.media:
            raise DataError(
                f"the row has a caption but no image or video among its keys {quoted(row.given_keys)}",
                f"Add an image. {mapping_hint('image')}",
                cause="unknown row format",
            )


def _fetched(conversation: Conversation, fetch: Fetch) -> Conversation:
    if (media := tuple(map(fetch, conversation.media))) != conversation.media:
        conversation = conversation._replace(media=media)
    for item in media:
        require_found(item)
    if (rejected := conversation.rejected) and rejected.media:
        try:
            rejected = rejected._replace(media=tuple(map(fetch, rejected.media)))
        except DataError as error:
            rejected = Rejected.unreadable(error)
        conversation = conversation._replace(rejected=rejected)
    return conversation


def _conversation(row: Fields, origin: Origin, media_root: str, caption_prompt: str | None) -> tuple[str, Conversation]:
    """The name of the row's format, and what it says."""
    for name in row.find_all(("audio", "audios")):
        if media_list(row.take(name)):
            raise audio_error(f"the row has the {name} {quoted(row.peek(name))}")
    refuse_tools(row)
    row_format = row_format_of(row)
    parsed, answers, annotation = row_format.read(row)
    if caption_prompt is not None:
        parsed = [ParsedMessage("user", [caption_prompt]), *parsed[1:]]
    messages, media = match_media(row, with_system_text(row, parsed), media_root)
    messages, regions = read_boxes(row, messages)
    rejected = read_rejected(row, row_format.name, parsed, media, media_root)
    stored = annotation.to_json() if annotation.kind else None
    return row_format.name, Conversation(messages, media, regions, answers, origin, rejected, annotation=stored)


def _annotated(conversation: Conversation, row: Fields, label: Annotation) -> Conversation:
    """With its label, and the intervals that its text names."""
    if label.kind == LabelKind.OBJECTS and not conversation.regions:  # It has none to teach.
        conversation = conversation._replace(regions=as_regions(row))
    if label.kind or label.image_id is not None:
        return conversation._replace(annotation=label.to_json())
    texts = [message.content for message in conversation.messages]
    if not any("<|time" in text and TIME_TAG.search(text) for text in (*texts, *conversation.answers)):
        return conversation
    annotation = Annotation.from_json(conversation.annotation)._replace(intervals=take_intervals(row))
    if any(map(TIME_TAG.search, conversation.expected_answers)):
        annotation = annotation._replace(kind=LabelKind.MOMENTS)
    return conversation._replace(annotation=annotation.to_json())


def _add_blank_answer(row: Fields) -> None:
    """So that a question without one reads like any other row."""
    if "answers" in row and lists_nothing(row.peek("answers")):
        row.remove("answers")
    is_asked = row.find(*QUESTIONS, "instruction") and row.find(*ALL_ANSWERS)
    if not (is_asked or row.find(*ANSWERS, ANSWER_TEXT, "completion", "suffix", "contents")):
        row.put("suffix" if "prefix" in row else "answer", "", "answer")


def _with_answers_beside_chat(conversation: Conversation, row: Fields) -> Conversation:
    """For a row whose messages end on a question. Any other list or object may be for a reward."""
    name = next((one for one in row.find_all((*ANSWERS, ANSWER_TEXT)) if _is_answer(one, row.peek(one))), None)
    answers: tuple[str, ...] = ()
    if name:
        answer = take_answer(row, name)
        answers = answer.accepted or (as_text(answer.taught, name),)
    if not conversation.regions and "bbox" in row and any(map(BOX_TAG.search, answers)):
        conversation = conversation._replace(regions=as_regions(row))
    return conversation._replace(answers=answers)


def _is_answer(name: str, value: object) -> bool:
    if name == ANSWER_TEXT or holds_boxes(value):
        return True
    if name == "answer" and is_json_label(value):
        return True
    if isinstance(value, Mapping):
        return name == "answers" and not value.keys().isdisjoint(("text", "answer"))
    return not is_empty(value) and (name == "answers" or not isinstance(value, list))


def _saved_conversation(row: Fields, origin: Origin, media_root: str) -> Conversation:
    """A row that `read_conversations` made, and that the user has saved or changed since."""
    messages, media, regions = _saved_side(row, media_root)
    rejected = None
    if side := row.take_object("rejected"):
        if error := side.take("error"):
            rejected = Rejected(error=as_text(error, "rejected.error"))
        else:
            add_box_format(side, row.peek("box_format"))
            rejected = Rejected(*_saved_side(side, media_root))
            rejected = rejected if "media" in side else rejected._replace(media=None)
    answers = [as_text(answer, "an item of answers") for answer in as_list(row.take("answers") or [], "answers")]
    origin = Origin(as_text(row.take("origin") or origin, "origin"))
    return Conversation(messages, media, regions, tuple(answers), origin, rejected, annotation=_saved_annotation(row))


def _saved_annotation(row: Fields) -> str | None:
    stored = parse_cell_if_valid(text := row.peek("annotation"))
    if not (isinstance(text, str) and isinstance(stored, Mapping) and stored.keys() <= set(Annotation._fields)):
        return None  # It is a column of the user's.
    return str(row.take("annotation"))


def _saved_side(row: Fields, media_root: str) -> tuple[tuple[Message, ...], tuple[Media, ...], str | None]:
    messages = []
    for role, parts, loss in read_messages(row, "messages", is_saved=True):
        text = "".join(as_text(part, "a message beside the column media") for part in parts)
        messages.append(Message(role, text, loss))
    media = [_saved_media(row, item, media_root) for item in as_list(row.take("media") or [], "media")]
    regions = None
    if boxes := parse_cell(row.take("regions")):
        if not isinstance(boxes, Mapping):
            raise bad_value("regions", boxes, 'JSON such as {"bbox": [[20, 10, 40, 30]]}')
        regions = as_saved_regions(row.child(boxes, "regions"), row.peek("box_format"))
    refuse_misplaced_media(messages, media)
    return tuple(messages), tuple(media), regions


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


@dataclass
class RowNotes:
    """What reading some rows has to report."""

    unused_keys: Counter[str] = field(default_factory=Counter)  # the rows that have each
    left_out: Counter[str] = field(default_factory=Counter)  # boxes, by their reason

    def __bool__(self) -> bool:
        return bool(self.unused_keys or self.left_out)

    def add(self, row: ParsedRow) -> None:
        for key in row.unused_keys:
            self.unused_keys[key] += 1
        for reason in row.left_out:
            self.left_out[reason] += 1


def describe_unused(counts: Mapping[str, int]) -> str:
    keys = [f"{quoted(key)} ({plural(count, 'row')})" for key, count in Counter(counts).most_common()]
    return f"Unused keys: {first_few(keys, _KEYS_NAMED)}. columns puts one to use, and ignore_columns silences it."


def describe_left_out(counts: Mapping[str, int]) -> str:
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    return f"boxes that are not taught, though their images are: {reasons}."


def warn_about_row(row: ParsedRow, remedy: str = "") -> None:
    """For a row in someone else's loop. The text names no row, so that `warnings` says it once."""
    if row.unused_keys:
        warnings.warn(f"These keys are not used: {first_few(list(row.unused_keys))}. {remedy}".strip(), stacklevel=1)
