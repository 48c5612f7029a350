"""The ways in which people write a conversation as a row: one function each."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hf_plm.conversation import (
    MediaPart,
    ParsedMessage,
    as_text,
    first_key,
    normalize_keys,
    parse_message,
)
from hf_plm.data.values import as_list, mapping_hint, media_list, parse_cell
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.storage import JsonDict

ANSWERS = ("answer", "response", "output", "answers")
_CHATS = ("conversations", "messages", "conversation")
_QUESTIONS = ("question", "query", "input")
_CAPTIONS = ("text", "caption")


class Shape(NamedTuple):
    name: str
    keys: tuple[str, ...]  # any of which marks a row as having this shape
    read: Callable[[JsonDict], list[ParsedMessage]]  # takes a row that has been through `normalize_keys`


def _lookup(row: JsonDict, names: tuple[str, ...]) -> tuple[str, object]:
    """The first of these keys that the row has, and its value; or else the first key, for an error to name."""
    name = first_key(row, names) or names[0]
    return name, row.get(name)


def _exchange(question: object, answer: object, names: tuple[str, str]) -> list[ParsedMessage]:
    return [
        ParsedMessage("user", [as_text(question, names[0])]),
        ParsedMessage("assistant", [as_text(answer, names[1])]),
    ]


def _chat(row: JsonDict) -> list[ParsedMessage]:
    name, messages = _lookup(row, _CHATS)
    return _messages(messages, name)


def _cauldron(row: JsonDict) -> list[ParsedMessage]:
    messages = []
    for pair in as_list(row["texts"], "texts"):
        if not isinstance(pair, Mapping):
            raise bad_value("an item of texts", pair, '{"user": …, "assistant": …}')
        messages += _exchange(pair.get("user"), pair.get("assistant"), ("a user text", "an assistant text"))
    return messages


def _prompt_completion(row: JsonDict) -> list[ParsedMessage]:
    name, completion = _lookup(row, ("completion", "answer", "response", "output"))
    if isinstance(row.get("prompt"), list):
        prompt = [message._replace(loss=False) for message in _messages(row["prompt"], "prompt")]
    else:
        prompt = _question(row, "prompt")
    if isinstance(completion, list):
        return prompt + _messages(completion, name)
    return [*prompt, ParsedMessage("assistant", [as_text(completion, name)])]


def _question(row: JsonDict, name: str) -> list[ParsedMessage]:
    """The row's history, then its question with any instruction before it and any input after it."""
    messages = []
    for pair in as_list(row.get("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise bad_value("an item of history", pair, "[question, answer]")
        messages += _exchange(pair[0], pair[1], ("a question in history", "an answer in history"))
    keys = [key for key in dict.fromkeys(("instruction", name, "input")) if key in row] or [name]
    texts = [as_text(row.get(key), key) for key in keys]
    return [*messages, ParsedMessage("user", ["\n".join(text for text in texts if text)])]


def _question_answer(row: JsonDict) -> list[ParsedMessage]:
    """Alpaca's rows too."""
    name, answer = _lookup(row, ("output", *ANSWERS) if "instruction" in row else ANSWERS)
    if name == "answers":
        answer = next(iter(accepted_answers(row)), answer)
    elif isinstance(answer, list | tuple) and len(answer) == 1:
        (answer,) = answer
    elif isinstance(answer, list | tuple):
        remedy = f"Write it as text. If these are alternatives, call them answers. {mapping_hint('answers', name)}"
        raise DataError(f"{name} is the list {quoted(answer)}", remedy, cause="bad value")
    return [*_question(row, _lookup(row, _QUESTIONS)[0]), ParsedMessage("assistant", [as_text(answer, name)])]


def _caption(row: JsonDict) -> list[ParsedMessage]:
    name, caption = _lookup(row, _CAPTIONS)
    return _exchange("", caption, ("the question", name))


def accepted_answers(row: JsonDict) -> tuple[str, ...]:
    """Where a row lists its answers, as DocVQA and VQA do, all of them. Training uses the first."""
    answers = parse_cell(row.get("answers"))
    answers = answers.get("text") if isinstance(answers, Mapping) else answers  # as in SQuAD
    if not isinstance(answers, list | tuple):
        return ()
    return tuple(
        as_text(one.get("answer") if isinstance(one, Mapping) else one, "an item of answers") for one in answers
    )


CAPTION = "caption"
QUESTION_ANSWER = "question and answer"
SHAPES = [
    Shape("conversations", ("conversations", "conversation"), _chat),
    Shape("messages", ("messages",), _chat),
    Shape("texts", ("texts",), _cauldron),
    Shape("alpaca", ("instruction",), _question_answer),
    Shape(QUESTION_ANSWER, ("question", "query"), _question_answer),
    Shape("prompt and completion", ("prompt", "completion"), _prompt_completion),
    Shape(QUESTION_ANSWER, ("input", *ANSWERS), _question_answer),
    Shape(CAPTION, _CAPTIONS, _caption),
]
"""The first shape that fits a row is used."""


def _messages(value: object, name: str) -> list[ParsedMessage]:
    messages = []
    for index, item in enumerate(as_list(value, name)):
        message = parse_message(item, index)
        message.parts[:0] = [MediaPart("image", source) for source in media_list(message.images)]
        messages.append(message)
    return messages


def with_blank_answer(row: Mapping[str, object]) -> Mapping[str, object]:
    """A question's row, with an empty answer if it has none, so that it reads like any other."""
    if normalize_keys(row).keys() & {*ANSWERS, "completion"}:
        return row
    return {**row, "answer": ""}
