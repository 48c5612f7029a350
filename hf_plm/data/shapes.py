"""The ways in which people write a conversation as a row: one function each."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hf_plm.conversation import LOSS_FLAGS, MediaKind, standard_role, tool_call_error
from hf_plm.data.values import as_list, as_number, as_text, bad_value, from_cell, mapping_hint, media_list
from hf_plm.errors import DataError, quoted

Row = dict[str, Any]  # with lower-case keys, and no null values


class Attachment(NamedTuple):
    """A picture or video among a message's parts. With no source, it is the next one in the row's column."""

    kind: MediaKind
    source: Any = None
    place: Any = None  # in that column, where the part names it


class Draft(NamedTuple):
    role: str
    parts: list[str | Attachment]
    loss: bool = True


_CHATS = ("conversations", "messages", "conversation")
_QUESTIONS = ("question", "query", "input")
ANSWERS = ("answer", "response", "output", "answers")
_CAPTIONS = ("text", "caption")
_PART_KINDS: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    return next(((name, row[name]) for name in names if row.get(name) is not None), (names[0], None))


def _exchange(question: Any, answer: Any, names: tuple[str, str]) -> list[Draft]:
    return [Draft("user", [as_text(question, names[0])]), Draft("assistant", [as_text(answer, names[1])])]


def _chat(row: Row) -> list[Draft]:
    name, messages = _first(row, _CHATS)
    return _messages(messages, name)


def _cauldron(row: Row) -> list[Draft]:
    drafts = []
    for pair in as_list(row["texts"], "texts"):
        if not isinstance(pair, Mapping):
            raise bad_value("an item of texts", pair, '{"user": …, "assistant": …}')
        drafts += _exchange(pair.get("user"), pair.get("assistant"), ("a user text", "an assistant text"))
    return drafts


def _prompt_completion(row: Row) -> list[Draft]:
    name, completion = _first(row, ("completion", *ANSWERS[:3]))
    if isinstance(row.get("prompt"), list):
        prompt = [draft._replace(loss=False) for draft in _messages(row["prompt"], "prompt")]
    else:
        prompt = _asking(row, "prompt")
    return prompt + (
        _messages(completion, name)
        if isinstance(completion, list)
        else [Draft("assistant", [as_text(completion, name)])]
    )


def _asking(row: Row, name: str) -> list[Draft]:
    """The row's history, then its question with any instruction before it and any input after it."""
    drafts = []
    for pair in as_list(row.get("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise bad_value("an item of history", pair, "[question, answer]")
        drafts += _exchange(pair[0], pair[1], ("a question in history", "an answer in history"))
    keys = [key for key in dict.fromkeys(("instruction", name, "input")) if key in row] or [name]
    return [*drafts, Draft("user", ["\n".join(filter(None, (as_text(row.get(key), key) for key in keys)))])]


def _question_answer(row: Row) -> list[Draft]:
    """Alpaca's rows too."""
    name, answer = _first(row, ("output", *ANSWERS) if "instruction" in row else ANSWERS)
    if name == "answers":
        answer = next(iter(accepted_answers(row)), answer)
    elif isinstance(answer, list | tuple) and len(answer) == 1:
        (answer,) = answer
    elif isinstance(answer, list | tuple):
        remedy = f"Write it as text. If these are alternatives, call them answers. {mapping_hint('answers', name)}"
        raise DataError(f"{name} is the list {quoted(answer)}", remedy, cause="bad value")
    return [*_asking(row, _first(row, _QUESTIONS)[0]), Draft("assistant", [as_text(answer, name)])]


def _caption(row: Row) -> list[Draft]:
    name, caption = _first(row, _CAPTIONS)
    return _exchange("", caption, ("the question", name))


def accepted_answers(row: Row) -> tuple[str, ...]:
    """Where a row lists its answers, as DocVQA and VQA do, all of them. Training uses the first."""
    answers = from_cell(row.get("answers"))
    answers = answers.get("text") if isinstance(answers, Mapping) else answers  # as in SQuAD
    if not isinstance(answers, list | tuple):
        return ()
    return tuple(
        as_text(one.get("answer") if isinstance(one, Mapping) else one, "an item of answers") for one in answers
    )


CAPTION = "caption"
QUESTION_ANSWER = "question and answer"
SHAPES: list[tuple[str, tuple[str, ...], Callable[[Row], list[Draft]]]] = [
    ("conversations", _CHATS[::2], _chat),
    ("messages", ("messages",), _chat),
    ("texts", ("texts",), _cauldron),
    ("alpaca", ("instruction",), _question_answer),
    (QUESTION_ANSWER, _QUESTIONS[:2], _question_answer),
    ("prompt and completion", ("prompt", "completion"), _prompt_completion),
    (QUESTION_ANSWER, ("input", *ANSWERS), _question_answer),
    (CAPTION, _CAPTIONS, _caption),
]
"""Each shape's name, the keys that announce it, and its reader. The first that fits is used."""


def _messages(value: Any, name: str) -> list[Draft]:
    drafts = []
    for index, message in enumerate(as_list(value, name)):
        label = f"message {index + 1}"
        if not isinstance(message, Mapping):
            raise bad_value(label, message, '{"role": …, "content": …} or {"from": …, "value": …}')
        message = lower_keys(message)
        if message.get("tool_calls") or message.get("function_call"):
            raise tool_call_error(f"{label} calls a tool")
        role = standard_role(_first(message, ("role", "from"))[1], index)
        content = _first(message, ("content", "value", "text"))[1]
        label = f"the {role}'s {label}"
        parts: list[str | Attachment] = (
            list(_parts(content, label)) if isinstance(content, list | tuple) else [as_text(content, label)]
        )
        parts[:0] = [Attachment("image", source) for source in media_list(message.get("images"))]
        drafts.append(Draft(role, parts, role != "assistant" or _has_loss(message, label)))
    return drafts


def lower_keys(row: Mapping[Any, Any]) -> Row:
    return {str(key).strip("\ufeff\xa0 \t").lower(): value for key, value in row.items() if value is not None}


def _parts(content: list[Any] | tuple[Any, ...], label: str) -> Iterator[str | Attachment]:
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else "text"
        if kind is None:
            kind = next((name for name in ("text", *_PART_KINDS, "audio") if part.get(name) is not None), None)
        if kind in ("text", "input_text", "output_text"):
            yield as_text(
                _first(part, ("text", "value"))[1] if isinstance(part, Mapping) else part, f"a part of {label}"
            )
        elif isinstance(kind, str) and kind in _PART_KINDS:
            own = _PART_KINDS[kind]
            yield Attachment(own, _first(part, (own, f"{own}_url", "path", "url", "value"))[1], part.get("index"))
        elif "audio" in str(kind):
            raise audio_error(f"{label} has the part {quoted(part)}")
        elif "tool" in str(kind):
            raise tool_call_error(f"{label} has the part {quoted(part)}")
        else:
            raise bad_value(f"a part of {label}", part, "a text, image or video part")


def audio_error(problem: str) -> DataError:
    return DataError(f"{problem}, but PLM takes no audio", "Remove the audio, or the row.", cause="audio")


def _has_loss(message: Row, label: str) -> bool:
    for name in LOSS_FLAGS:
        value = message.get(name, True)
        weight = value if isinstance(value, bool) else as_number(value, f"{name} of {label}")
        if weight not in (0, 1):
            raise bad_value(f"{name} of {label}", value, "0 or 1; other weights are not supported")
        if not weight:
            return False
    return True


def with_blank_answer(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A question's row, with an empty answer if it has none, so that it reads like any other."""
    return row if lower_keys(row).keys() & {*ANSWERS, "completion"} else {**row, "answer": ""}
