"""`Conversation`, which every row becomes whatever its shape, and the parser of a single message."""

import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.storage import JsonDict

IGNORE_INDEX = -100
"""The label of a position that carries no loss."""

TILINGS = ("thumb+tile", "vanilla", "fit")
OVERFLOWS = ("cut", "shrink")
FORMAT_NAMES = ("plm_sft", "warmup", "chatml")

MediaKind = Literal["image", "video"]

_LOSS_FLAGS = ("loss", "weight", "loss_weight")  # Any of these keeps an answer out of the loss when it is false or 0.
_ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "system": "system",
    "developer": "system",
}
_TOOL_ROLES = {"tool", "function", "function_call", "tool_call", "tool_response", "observation", "ipython"}
_PART_KINDS: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}


class Message(NamedTuple):
    """One turn. `<image>` and `<video>` in a user's content mark where media goes."""

    role: str
    content: str
    loss: bool = True


class Media(NamedTuple):
    """A picture or video: a file at `path`, or its bytes in `data`."""

    kind: MediaKind
    path: str = ""
    data: bytes | None = None
    start_time: float | None = None
    end_time: float | None = None
    bbox_map: str | None = None  # JSON, frame index → corners; text keeps it hashable and flat in Arrow

    @property
    def name(self) -> str:
        return f"{self.kind} {self.path!r}" if self.path else f"embedded {self.kind}"


class Conversation(NamedTuple):
    """One row. The fields are also the columns of `read_conversations`."""

    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    regions: str | None = None  # JSON with bbox, width and height
    answers: tuple[str, ...] = ()  # every accepted form of the last answer, where the row gives several
    origin: str = ""  # the file and row, for messages


def conversations_in(batch: Mapping[str, list[Any]]) -> Iterator[Conversation]:
    """The conversations in a batch of rows from `read_conversations`."""
    if not all(column in batch for column in Conversation._fields):
        raise DataError(f"these rows have the columns {list(batch)}", "Pass them through read_conversations first.")
    for messages, media, regions, answers, origin in zip(*(batch[name] for name in Conversation._fields), strict=True):
        yield Conversation(
            tuple([Message(**message) for message in messages]),
            tuple([Media(**item) for item in media]),
            regions,
            tuple(answers),
            origin,
        )


class MediaPart(NamedTuple):
    """A picture or video among a message's parts. With no source, it is the next one in the row's media column."""

    kind: MediaKind
    source: object = None
    column_index: object = None  # its index in that column, if the part gives one


class ParsedMessage(NamedTuple):
    """A message whose media has not yet been matched with the row's."""

    role: str
    parts: list[str | MediaPart]
    loss: bool = True
    images: object = None  # Ollama's messages list their pictures beside the content.


def parse_message(message: object, index: int) -> ParsedMessage:
    """Parse `{"role", "content"}` or `{"from", "value"}`, whose content is text or a list of parts."""
    label = f"message {index + 1}"
    if not isinstance(message, Mapping):
        raise bad_value(label, message, '{"role": …, "content": …} or {"from": …, "value": …}')
    fields = normalize_keys(message)
    if fields.get("tool_calls") or fields.get("function_call"):
        raise tool_call_error(f"{label} calls a tool")
    role = _parse_role(first_value(fields, ("role", "from")), label)
    label = f"the {role}'s {label}"
    content = first_value(fields, ("content", "value", "text"))
    parts: list[str | MediaPart]
    if isinstance(content, list | tuple):
        parts = [_parse_part(part, label) for part in content]
    else:
        parts = [as_text(content, label)]
    return ParsedMessage(role, parts, role != "assistant" or _has_loss(fields, label), fields.get("images"))


def _parse_role(role: object, label: str) -> str:
    name = role.strip().lower() if isinstance(role, str) else ""
    if name in _ROLES:
        return _ROLES[name]
    if name in _TOOL_ROLES:
        raise tool_call_error(f"{label} has the role {quoted(role)}")
    raise DataError(
        f"{label} has the unknown role {quoted(role)}",
        "Use user (or human), assistant (or gpt) or system.",
        cause="unknown role",
    )


def _parse_part(part: object, label: str) -> str | MediaPart:
    if not isinstance(part, Mapping):
        return as_text(part, f"a part of {label}")
    kind = part.get("type")
    if kind is None:
        kind = first_key(part, ("text", *_PART_KINDS, "audio"))
    if kind in ("text", "input_text", "output_text"):
        return as_text(first_value(part, ("text", "value")), f"a part of {label}")
    if isinstance(kind, str) and kind in _PART_KINDS:
        media_kind = _PART_KINDS[kind]
        source = first_value(part, (media_kind, f"{media_kind}_url", "path", "url", "value"))
        return MediaPart(media_kind, source, part.get("index"))
    if "audio" in str(kind):
        raise audio_error(f"{label} has the part {quoted(part)}")
    if "tool" in str(kind):
        raise tool_call_error(f"{label} has the part {quoted(part)}")
    raise bad_value(f"a part of {label}", part, "a text, image or video part")


def _has_loss(fields: JsonDict, label: str) -> bool:
    for name in _LOSS_FLAGS:
        value = fields.get(name, True)
        weight = value if isinstance(value, bool) else as_number(value, f"{name} of {label}")
        if weight not in (0, 1):
            raise bad_value(f"{name} of {label}", value, "0 or 1; other weights are not supported")
        if not weight:
            return False
    return True


def normalize_keys(fields: Mapping[str, object]) -> JsonDict:
    """Lower-case keys without stray spaces, and no null values: Arrow fills absent keys with null."""
    return {str(key).strip("\ufeff\xa0 \t").lower(): value for key, value in fields.items() if value is not None}


def first_key(fields: Mapping[str, object], names: Sequence[str]) -> str | None:
    """The first of these names that has a value."""
    for name in names:
        if fields.get(name) is not None:
            return name
    return None


def first_value(fields: Mapping[str, object], names: Sequence[str]) -> object:
    name = first_key(fields, names)
    return None if name is None else fields[name]


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell.


def as_text(value: object, name: str) -> str:
    if isinstance(value, str):
        # Arrow stores UTF-8, which has no lone surrogates; the tokenizer would read them as U+FFFD too.
        return str(value) if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if is_missing(value):
        raise DataError(f"{name} is null or missing", "Give it text, or remove the row.", cause="missing text")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Real | Decimal):
        return str(value)
    raise bad_value(name, value, "text")


def as_number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise bad_value(name, value, "a number, such as 1.5")
    return number


def tool_call_error(problem: str) -> DataError:
    return DataError(
        f"{problem}, but PLM has no tool calls",
        "Write the call as the text of an assistant turn, or remove the row.",
        cause="tool call",
    )


def audio_error(problem: str) -> DataError:
    return DataError(f"{problem}, but PLM takes no audio", "Remove the audio, or the row.", cause="audio")
